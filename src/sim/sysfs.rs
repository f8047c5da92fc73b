//! The simulated `/sys`, `/proc` and `/dev`, as a reader sees them.

use std::io;
use std::time::Duration;

use nix::errno::Errno;

use super::Sim;
use super::cards::Type;
use super::state::{Branch, Flavour, Gpu, Process, State, Vgpu, own_driver};
use crate::host::Kernel;
use crate::model::{DeviceRef, PciAddress};

pub(super) enum Node {
    Dir(Vec<String>),
    File(String),
    /// A file whose `show` runs in the vendor's driver, and so hangs with it.
    DriverFile(PciAddress, Result<String, Errno>),
    Link(String),
    WriteOnly,
}

fn file(content: impl std::fmt::Display) -> Option<Node> {
    Some(Node::File(format!("{content}\n")))
}

fn dir<T: ToString>(names: impl IntoIterator<Item = T>) -> Option<Node> {
    Some(Node::Dir(names.into_iter().map(|name| name.to_string()).collect()))
}

pub(super) fn parts(path: &str) -> Vec<&str> {
    path.split('/').filter(|part| !part.is_empty()).collect()
}

/// A PCI function that exists.
#[derive(Clone, Copy)]
struct Function<'a> {
    state: &'a State,
    address: PciAddress,
    gpu: &'a Gpu,
    vf: Option<u16>,
}

impl State {
    /// Rewrites the paths that lead to a PCI device through a link to the one under `/sys/bus/pci`.
    pub(super) fn canonical(&self, path: &str) -> String {
        match parts(path)[..] {
            ["sys", "class", "mdev_bus", parent, ref rest @ ..]
                if self.mdev_parents().any(|p| p.to_string() == parent) =>
            {
                format!("/sys/bus/pci/devices/{parent}/{}", rest.join("/"))
            }
            ["sys", "bus", "mdev", "devices", uuid, ref rest @ ..] => {
                let found = uuid.parse().ok().and_then(|uuid| self.find_vgpu(DeviceRef::Mdev(uuid)));
                found.map_or_else(
                    || path.to_owned(),
                    |(gpu, vgpu)| {
                        format!(
                            "/sys/bus/pci/devices/{}/{uuid}/{}",
                            self.parent_of(gpu, vgpu),
                            rest.join("/")
                        )
                    },
                )
            }
            _ => path.to_owned(),
        }
    }

    fn functions(&self) -> impl Iterator<Item = PciAddress> {
        self.gpus.iter().flat_map(|(address, gpu)| {
            let count = if gpu.vfs.is_some() { self.card(gpu).total_vfs } else { 0 };
            [*address].into_iter().chain((0..count).filter_map(|vf| self.vf_address(*address, vf)))
        })
    }

    fn mdev_parents(&self) -> impl Iterator<Item = PciAddress> {
        self.functions().filter(|function| {
            self.locate(*function).is_some_and(|(_, gpu, vf)| self.offers(gpu, vf) == Some(Flavour::Mdev))
        })
    }

    fn has_mdev_bus(&self) -> bool {
        self.flavour == Flavour::Mdev && self.nvidia_loaded() || self.mdev_parents().next().is_some()
    }

    pub(super) fn has_driver(&self, name: &str) -> bool {
        match name {
            "nvidia" => self.nvidia_loaded(),
            "vfio-pci" => self.vfio_pci_loaded,
            "pci-pf-stub" => true,
            _ => self
                .gpus
                .values()
                .any(|gpu| own_driver(self.card(gpu)) == name || gpu.driver.as_deref() == Some(name)),
        }
    }

    pub(super) fn node(&self, path: &str) -> Option<Node> {
        match parts(&self.canonical(path))[..] {
            ["sys", "bus", "pci", "devices"] => dir(self.functions()),
            ["sys", "bus", "pci", "devices", name, ref rest @ ..] => {
                let own = name.parse::<PciAddress>().ok().filter(|address| address.to_string() == name)?;
                let (address, gpu, vf) = self.locate(own)?;
                Function { state: self, address, gpu, vf }.node(rest)
            }
            ["sys", "bus", "pci", "drivers", name] if self.has_driver(name) => dir(["bind", "unbind"]),
            ["sys", "bus", "pci", "drivers", name, "bind" | "unbind"] if self.has_driver(name) => {
                Some(Node::WriteOnly)
            }
            ["sys", "bus", "pci", "drivers_probe"] => Some(Node::WriteOnly),
            ["sys", "bus", "mdev"] if self.has_mdev_bus() => dir(["devices"]),
            ["sys", "bus", "mdev", "devices"] if self.has_mdev_bus() => {
                dir(self.gpus.values().flat_map(|gpu| &gpu.vgpus).filter_map(|v| v.uuid))
            }
            ["sys", "class", "mdev_bus"] if self.has_mdev_bus() => dir(self.mdev_parents()),
            ["proc", ref rest @ ..] => self.proc_node(rest),
            ["dev", "vfio", group] => self.has_group(group.parse().ok()?).then_some(Node::WriteOnly),
            _ => None,
        }
    }

    fn has_group(&self, group: u32) -> bool {
        let is_passed_through = |gpu: &Gpu| gpu.group == group && gpu.is_on_vfio();
        self.gpus
            .values()
            .any(|gpu| is_passed_through(gpu) || gpu.vgpus.iter().any(|vgpu| vgpu.group == group))
    }

    pub(super) fn is_group_busy(&mut self, group: u32) -> bool {
        let is_alive = |pid: &u32| {
            i32::try_from(*pid)
                .is_ok_and(|pid| nix::sys::signal::kill(nix::unistd::Pid::from_raw(pid), None).is_ok())
        };
        self.open_groups.retain(|_, pid| is_alive(pid));
        self.open_groups.contains_key(&group)
            || self
                .running()
                .flat_map(|process| &process.holds)
                .any(|device| self.group_of(*device) == Some(group))
    }

    fn system_processes(&self) -> impl Iterator<Item = Process> + use<> {
        let process = |pid, name: &str| Process { pid, name: name.into(), ..Process::default() };
        let has_manager = !self.manager_down && self.flavour != Flavour::Compute && self.nvidia_loaded();
        [process(1, "systemd")].into_iter().chain(has_manager.then(|| process(5_000_000, "nvidia-vgpu-mgr")))
    }

    fn proc_node(&self, path: &[&str]) -> Option<Node> {
        match *path {
            [] => dir(self.system_processes().chain(self.running().cloned()).map(|process| process.pid)),
            ["sys", "kernel", "hostname"] => file(&self.hostname),
            ["driver", "nvidia", "version"] if self.nvidia_loaded() => {
                let version = if self.branch == Branch::R535 { "535.161.05" } else { "580.65.05" };
                file(format!("NVRM version: NVIDIA UNIX x86_64 Kernel Module  {version}"))
            }
            ["driver", "nvidia", "gpus", address, name] => {
                let address: PciAddress = address.parse().ok()?;
                let gpu = self.gpus.get(&address).filter(|gpu| gpu.driver.as_deref() == Some("nvidia"))?;
                let text = match name {
                    "unbindLock" if self.flavour != Flavour::Compute => {
                        format!("{}\n", u8::from(gpu.unbind_locked))
                    }
                    "information" => format!(
                        "Model: \t\t {}\nBus Location: \t {address}\nDevice Minor: \t {}\n",
                        self.card(gpu).name,
                        self.minor(address)
                    ),
                    _ => return None,
                };
                Some(Node::DriverFile(address, Ok(text)))
            }
            [pid, ref rest @ ..] => {
                let pid: u32 = pid.parse().ok()?;
                let process = self
                    .running()
                    .find(|p| p.pid == pid)
                    .cloned()
                    .or_else(|| self.system_processes().find(|p| p.pid == pid))?;
                match *rest {
                    ["comm"] => file(process.name.chars().take(15).collect::<String>()),
                    ["cmdline"] => {
                        let name = process.guest.map(|name| {
                            format!("-name\0guest={},debug-threads=on\0", name.replace(',', ",,"))
                        });
                        Some(Node::File(format!("{}\0{}", process.name, name.unwrap_or_default())))
                    }
                    ["fd"] => dir(0..self.open_files(&process).len()),
                    ["fd", number] => {
                        self.open_files(&process).into_iter().nth(number.parse().ok()?).map(Node::Link)
                    }
                    _ => None,
                }
            }
        }
    }

    fn minor(&self, address: PciAddress) -> usize {
        self.gpus.range(..address).count()
    }

    fn open_files(&self, process: &Process) -> Vec<String> {
        let mut files = vec!["/dev/null".to_owned()];
        for group in process.holds.iter().filter_map(|device| self.group_of(*device)) {
            files.push("anon_inode:[vfio-device]".into());
            if !process.closed_group {
                files.extend(["/dev/vfio/vfio".into(), format!("/dev/vfio/{group}")]);
            }
        }
        files.extend(
            process
                .client_of
                .into_iter()
                .flat_map(|gpu| ["/dev/nvidiactl".into(), format!("/dev/nvidia{}", self.minor(gpu))]),
        );
        files
    }
}

impl Function<'_> {
    fn driver(&self) -> Option<&str> {
        match (self.vf, &self.gpu.vfs) {
            (Some(_), Some(vfs)) => (vfs.bound_in == Some(Duration::ZERO)).then_some("nvidia"),
            _ => self.gpu.driver.as_deref(),
        }
    }

    fn vgpus(&self) -> impl Iterator<Item = &Vgpu> {
        self.gpu.vgpus.iter().filter(|vgpu| vgpu.vf == self.vf)
    }

    fn entries(&self) -> Vec<String> {
        let plain = "class device driver driver_override iommu_group mdev_supported_types nvidia physfn sriov_numvfs sriov_offset sriov_stride sriov_totalvfs vendor";
        let count =
            if self.vf.is_none() && self.gpu.vfs.is_some() { self.state.card(self.gpu).total_vfs } else { 0 };
        let present = plain.split(' ').filter(|name| self.node(&[name]).is_some()).map(str::to_owned);
        // Like readdir, in no useful order.
        present
            .chain((0..count).rev().map(|vf| format!("virtfn{vf}")))
            .chain(self.vgpus().filter_map(|v| v.uuid).map(|u| u.to_string()))
            .collect()
    }

    fn node(&self, path: &[&str]) -> Option<Node> {
        let Self { state, gpu, address, .. } = *self;
        let card = state.card(gpu);
        let has_sriov = self.vf.is_none() && card.total_vfs > 0;
        let offers = state.offers(gpu, self.vf);
        match *path {
            [] => Some(Node::Dir(self.entries())),
            ["vendor"] => file(format!("{:#06x}", card.id.vendor)),
            ["device"] => file(format!("{:#06x}", card.id.device)),
            ["class"] => file(if card.id.is_nvidia() { "0x030200" } else { "0x030000" }),
            ["driver"] => {
                self.driver().map(|driver| Node::Link(format!("../../../../bus/pci/drivers/{driver}")))
            }
            ["driver_override"] => {
                file(gpu.driver_override.as_deref().filter(|_| self.vf.is_none()).unwrap_or("(null)"))
            }
            ["iommu_group"] if state.iommu => {
                Some(group_link(gpu.group + self.vf.map_or(0, |vf| u32::from(vf) + 1)))
            }
            ["physfn"] if self.vf.is_some() => Some(Node::Link(format!("../{address}"))),
            ["sriov_totalvfs"] if has_sriov => file(card.total_vfs),
            ["sriov_offset"] if has_sriov => file(card.vf_offset),
            ["sriov_stride"] if has_sriov => file(card.vf_stride),
            ["sriov_numvfs"] if has_sriov => Some(Node::DriverFile(
                address,
                Ok(format!("{}\n", gpu.vfs.as_ref().map_or(0, |_| card.total_vfs))),
            )),
            [name] if name.starts_with("virtfn") && has_sriov && gpu.vfs.is_some() => {
                let vf = name["virtfn".len()..].parse().ok().filter(|vf| *vf < card.total_vfs)?;
                Some(Node::Link(format!("../{}", state.vf_address(address, vf)?)))
            }
            ["mdev_supported_types"] if offers == Some(Flavour::Mdev) => {
                dir(card.types.iter().map(|kind| &kind.dir))
            }
            ["mdev_supported_types", kind, ref rest @ ..] if offers == Some(Flavour::Mdev) => {
                self.type_node(card.type_by_dir(kind)?, rest)
            }
            ["nvidia", ref rest @ ..] if offers == Some(Flavour::Vfio) => self.vendor_node(rest),
            [name, ref rest @ ..] => self.mdev_node(
                self.vgpus()
                    .find(|v| v.uuid.is_some_and(|uuid| name.len() == 36 && uuid.to_string() == name))?,
                rest,
            ),
        }
    }

    fn type_node(&self, kind: &Type, path: &[&str]) -> Option<Node> {
        let from_driver = |text: String| Some(Node::DriverFile(self.address, Ok(text + "\n")));
        match *path {
            [] => dir(["available_instances", "create", "description", "device_api", "devices", "name"]),
            ["create"] => Some(Node::WriteOnly),
            ["name"] => file(&kind.name),
            ["device_api"] => file("vfio-pci"),
            ["devices"] => {
                dir(self.vgpus().filter(|vgpu| vgpu.kind == kind.dir).filter_map(|vgpu| vgpu.uuid))
            }
            ["available_instances"] => from_driver(self.state.available(self.gpu, self.vf, kind).to_string()),
            ["description"] if !self.state.card(self.gpu).id.is_nvidia() => file(format!(
                "low_gm_size: {}MB\nhigh_gm_size: {}MB\nfence: 4\nresolution: 1920x1200",
                kind.framebuffer_mib / 2,
                kind.framebuffer_mib * 2
            )),
            ["description"] => {
                let (heads, limit, resolution) =
                    match kind.name.trim_end_matches(['4', 'M', 'E']).chars().last() {
                        Some('Q') if kind.framebuffer_mib > 1024 => (4, 60, "7680x4320"),
                        Some('Q') => (4, 60, "5120x2880"),
                        Some('B') => (4, 45, "5120x2880"),
                        Some('A') => (1, 60, "1280x1024"),
                        _ => (1, 60, "4096x2160"),
                    };
                let (size, max) = (kind.framebuffer_mib, kind.max);
                from_driver(format!(
                    "num_heads={heads}, frl_config={limit}, framebuffer={size}M, max_resolution={resolution}, max_instance={max}"
                ))
            }
            _ => None,
        }
    }

    fn vendor_node(&self, path: &[&str]) -> Option<Node> {
        let card = self.state.card(self.gpu);
        let vgpu = self.vgpus().next();
        let text = match *path {
            [] => {
                return dir([
                    "creatable_vgpu_types",
                    "current_vgpu_type",
                    "gpu_instance_id",
                    "placement_id",
                    "vgpu_params",
                ]);
            }
            ["current_vgpu_type"] => format!(
                "{}\n",
                vgpu.and_then(|vgpu| card.type_by_dir(&vgpu.kind)).map_or(0, |kind| kind.number)
            ),
            ["creatable_vgpu_types"] => {
                let creatable =
                    card.types.iter().filter(|kind| self.state.available(self.gpu, self.vf, kind) > 0);
                creatable.fold("ID    : vGPU Name\n".to_owned(), |text, kind| {
                    text + &format!("{:<6}: {}\n", kind.number, kind.name)
                })
            }
            [name] => return self.vgpu_file(vgpu, name),
            _ => return None,
        };
        Some(Node::DriverFile(self.address, Ok(text)))
    }

    fn mdev_node(&self, vgpu: &Vgpu, path: &[&str]) -> Option<Node> {
        let is_nvidia = self.state.card(self.gpu).id.is_nvidia();
        match *path {
            [] => {
                dir(["iommu_group", "mdev_type", "remove"].into_iter().chain(is_nvidia.then_some("nvidia")))
            }
            ["remove"] => Some(Node::WriteOnly),
            ["mdev_type"] => Some(Node::Link(format!("../mdev_supported_types/{}", vgpu.kind))),
            ["iommu_group"] => Some(group_link(vgpu.group)),
            ["nvidia"] if is_nvidia => dir(["gpu_instance_id", "placement_id", "vgpu_params"]
                .into_iter()
                .filter(|name| self.vgpu_file(Some(vgpu), name).is_some())),
            ["nvidia", name] if is_nvidia => self.vgpu_file(Some(vgpu), name),
            _ => None,
        }
    }

    fn vgpu_file(&self, vgpu: Option<&Vgpu>, name: &str) -> Option<Node> {
        // Vendor VFIO has these two from its first release on.
        let tells_binding =
            self.state.branch == Branch::R580 || self.state.offers(self.gpu, self.vf) == Some(Flavour::Vfio);
        let text = match name {
            "vgpu_params" => Some(vgpu.map(|vgpu| vgpu.params.replace(',', ", ")).unwrap_or_default()),
            "gpu_instance_id" if tells_binding => {
                vgpu.map(|vgpu| vgpu.instance.unwrap_or(u32::MAX).to_string())
            }
            "placement_id" if tells_binding => vgpu.map(|vgpu| vgpu.slot.unwrap_or(0xffff).to_string()),
            _ => return None,
        };
        Some(Node::DriverFile(self.address, text.map(|text| text + "\n").ok_or(Errno::ENXIO)))
    }
}

fn group_link(group: u32) -> Node {
    Node::Link(format!("../../../../kernel/iommu_groups/{group}"))
}

/// A VFIO group that this process has open.
struct OpenGroup(Sim, u32);

impl Drop for OpenGroup {
    fn drop(&mut self) {
        _ = self.0.change(|state| state.open_groups.remove(&self.1));
    }
}

impl Sim {
    fn node(&self, path: &str) -> io::Result<Node> {
        self.enter();
        Ok(self.view(|state| state.node(path)).ok_or(Errno::ENOENT)?)
    }
}

impl Kernel for Sim {
    fn read(&self, path: &str) -> io::Result<String> {
        match self.node(path)? {
            Node::File(text) => Ok(text),
            Node::DriverFile(gpu, _)
                if self.view(|state| state.gpus.get(&gpu).is_some_and(|gpu| gpu.hung.is_some())) =>
            {
                self.hang();
                Err(Errno::ETIMEDOUT.into())
            }
            Node::DriverFile(_, text) => Ok(text?),
            Node::Dir(_) | Node::Link(_) => Err(Errno::EISDIR.into()),
            Node::WriteOnly => Err(Errno::EACCES.into()),
        }
    }

    fn write(&self, path: &str, text: &str) -> io::Result<()> {
        match self.node(path)? {
            Node::Dir(_) | Node::Link(_) => Err(Errno::EISDIR.into()),
            _ => Ok(self.write_node(path, text)?),
        }
    }

    fn list(&self, path: &str) -> io::Result<Vec<String>> {
        if let Node::Dir(names) = self.node(path)? { Ok(names) } else { Err(Errno::ENOTDIR.into()) }
    }

    fn read_link(&self, path: &str) -> io::Result<String> {
        if let Node::Link(target) = self.node(path)? { Ok(target) } else { Err(Errno::EINVAL.into()) }
    }

    fn exists(&self, path: &str) -> bool {
        self.node(path).is_ok()
    }

    fn open_group(&self, path: &str) -> io::Result<Box<dyn Send>> {
        self.node(path)?;
        let group =
            path.strip_prefix("/dev/vfio/").and_then(|group| group.parse().ok()).ok_or(Errno::EINVAL)?;
        let opened = self.change(|state| {
            !state.is_group_busy(group) && state.open_groups.insert(group, std::process::id()).is_none()
        });
        if opened.map_err(io::Error::other)? {
            Ok(Box::new(OpenGroup(self.clone(), group)))
        } else {
            Err(Errno::EBUSY.into())
        }
    }

    fn now(&self) -> Duration {
        self.lock().clock
    }

    fn pause(&self, duration: Duration) {
        self.lock().clock += duration;
        if self.view(State::is_waiting) {
            _ = self.change(|state| state.pass_time(duration));
        }
    }
}
