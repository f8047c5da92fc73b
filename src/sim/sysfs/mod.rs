//! The simulated `/sys`, `/proc` and `/dev`, as a reader sees them.

mod function;

use std::io;
use std::time::{Duration, SystemTime};

use nix::errno::Errno;

use super::Sim;
use super::state::{Flavour, Gpu, Process, State, own_driver};
use crate::host::Kernel;
use crate::model::{DeviceRef, PciAddress};
use function::Function;

/// The number of names in `/sys/bus/pci/devices/ADDRESS`.
const DEVICE_DEPTH: usize = 5;

enum Node {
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

impl Gpu {
    /// The driver of the GPU itself, or of one of its VFs.
    pub(super) fn driver_of(&self, vf: Option<u16>) -> Option<&str> {
        match (vf, &self.vfs) {
            (Some(vf), Some(vfs)) => {
                (vfs.bound_in == Some(Duration::ZERO) && !vfs.wedged.contains(&vf)).then_some("nvidia")
            }
            _ => self.driver.as_deref(),
        }
    }
}

impl State {
    /// Rewrites the paths that lead to a PCI device through a link to the one under `/sys/bus/pci`.
    fn canonical(&self, path: &str) -> String {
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

    /// What a path leads to, and its name with no link on the way. A link at its end is not followed.
    fn look_up(&self, path: &str) -> Result<(String, Node), Errno> {
        let path = self.canonical(path);
        if let Some(node) = self.node(&path) {
            return Ok((path, node));
        }
        let names = parts(&path);
        let mut ancestors = (DEVICE_DEPTH + 1..names.len()).rev();
        match ancestors.find_map(|depth| Some((depth, self.node(&names[..depth].join("/"))?))) {
            None | Some((_, Node::Dir(_))) => Err(Errno::ENOENT),
            Some((depth, Node::Link(target))) => {
                let below = target.trim_start_matches("../");
                let kept = depth - 1 - (target.len() - below.len()) / "../".len();
                self.look_up(&format!("/{}", [&names[..kept], &[below], &names[depth..]].concat().join("/")))
            }
            Some(_) => Err(Errno::ENOTDIR),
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

    fn node(&self, path: &str) -> Option<Node> {
        match parts(path)[..] {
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
            ["sys", "fs", "cgroup", ..] => self.dmem(path.strip_prefix("/sys/fs/cgroup")?).map(Node::File),
            ["dev", ..] if self.nodes.contains(path) => Some(Node::WriteOnly),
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
                file(format!("NVRM version: NVIDIA UNIX x86_64 Kernel Module  {}", self.driver_version()))
            }
            ["driver", "nvidia-caps", "mig-minors"] if self.nvidia_loaded() => {
                Some(Node::File(self.mig_minors().map(|(name, minor)| format!("{name} {minor}\n")).collect()))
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
                    ["cgroup"] => file(format!("0::{}", process.cgroup())),
                    ["ns", "mnt"] => {
                        Some(Node::Link(format!("mnt:[{}]", process.container.map_or(1, |_| pid))))
                    }
                    ["mountinfo"] => {
                        let points = process.container.iter().flat_map(|own| &own.mounts);
                        Some(Node::File(
                            points.map(|point| format!("2 1 0:1 / {point} ro - tmpfs tmpfs rw\n")).collect(),
                        ))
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

    pub(super) fn minor(&self, address: PciAddress) -> usize {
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

/// A VFIO group that this process has open.
struct OpenGroup(Sim, u32);

impl Drop for OpenGroup {
    fn drop(&mut self) {
        _ = self.0.change(|state| state.open_groups.remove(&self.1));
    }
}

impl Sim {
    fn look_up(&self, path: &str) -> io::Result<(String, Node)> {
        self.enter();
        Ok(self.view(|state| state.look_up(path))?)
    }

    fn node(&self, path: &str) -> io::Result<Node> {
        self.look_up(path).map(|(_, node)| node)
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
        match self.look_up(path)? {
            (_, Node::Dir(_) | Node::Link(_)) => Err(Errno::EISDIR.into()),
            (path, _) => Ok(self.write_node(&path, text)?),
        }
    }

    fn list(&self, path: &str) -> io::Result<Vec<String>> {
        if let Node::Dir(names) = self.node(path)? { Ok(names) } else { Err(Errno::ENOTDIR.into()) }
    }

    fn read_link(&self, path: &str) -> io::Result<String> {
        let (found, node) = self.look_up(path)?;
        match (node, &parts(path)[..], &parts(&found)[..]) {
            (Node::Link(target), ..) => Ok(target),
            // On Linux the bridges above the parent are in there too.
            (_, ["sys", "bus", "mdev", "devices", _], [.., parent, uuid]) if !path.ends_with('/') => {
                Ok(format!("../../../devices/pci0000:00/{parent}/{uuid}"))
            }
            _ => Err(Errno::EINVAL.into()),
        }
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

    fn read_log(&self, visit: &mut dyn FnMut(&str)) -> io::Result<()> {
        self.view(|state| {
            state.kernel_log.iter().for_each(|(sequence, text)| visit(&format!("4,{sequence},0,-;{text}")))
        });
        Ok(())
    }

    fn now(&self) -> Duration {
        self.lock().clock
    }

    /// The processes on a stored host share no simulated clock.
    fn date(&self) -> SystemTime {
        let inner = self.lock();
        if inner.storage.is_some() { SystemTime::now() } else { SystemTime::UNIX_EPOCH + inner.clock }
    }

    fn pause(&self, duration: Duration) {
        self.lock().clock += duration;
        if self.view(State::is_waiting) {
            _ = self.change(|state| state.pass_time(duration));
        }
    }
}
