//! The simulated `/sys`, `/proc` and `/dev`, as a reader sees them.

mod function;
mod proc;

use std::io;
use std::time::{Duration, SystemTime};

use function::Function;
use nix::errno::Errno;
use vgpuctl_core::model::{DeviceRef, PciAddress};
use vgpuctl_host::Kernel;

use crate::Sim;
use crate::setup::{NvidiaDrm, VARIANT_DRIVER};
use crate::state::{DriverInterface, SimGpu, SimState, own_driver};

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
    Some(Node::Dir(
        names.into_iter().map(|name| name.to_string()).collect(),
    ))
}

pub(super) fn parts(path: &str) -> Vec<&str> {
    path.split('/').filter(|part| !part.is_empty()).collect()
}

impl SimGpu {
    /// The driver of the GPU itself, or of one of its VFs.
    pub(super) fn driver_of(&self, vf: Option<u16>) -> Option<&str> {
        match (vf, &self.vfs) {
            (Some(vf), Some(vfs)) => (vfs.bound_in == Some(Duration::ZERO)
                && !vfs.wedged.contains(&vf))
            .then_some("nvidia"),
            _ => self.driver.as_deref(),
        }
    }
}

impl SimState {
    /// Rewrites the paths that lead to a PCI device through a link to the one under `/sys/bus/pci`.
    fn canonical(&self, path: &str) -> String {
        match parts(path)[..] {
            ["sys", "class", "mdev_bus", parent, ref rest @ ..]
                if self.mdev_parents().any(|p| p.to_string() == parent) =>
            {
                format!("/sys/bus/pci/devices/{parent}/{}", rest.join("/"))
            }
            ["sys", "bus", "mdev", "devices", uuid, ref rest @ ..] => {
                let found = uuid
                    .parse()
                    .ok()
                    .and_then(|uuid| self.find_vgpu(DeviceRef::Mdev(uuid)));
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
                self.look_up(&format!(
                    "/{}",
                    [&names[..kept], &[below], &names[depth..]]
                        .concat()
                        .join("/")
                ))
            }
            Some(_) => Err(Errno::ENOTDIR),
        }
    }

    fn functions(&self) -> impl Iterator<Item = PciAddress> {
        self.gpus.iter().flat_map(|(address, gpu)| {
            let count = if gpu.vfs.is_some() {
                self.card(gpu).total_vfs
            } else {
                0
            };
            [*address]
                .into_iter()
                .chain((0..count).filter_map(|vf| self.vf_address(*address, vf)))
        })
    }

    fn mdev_parents(&self) -> impl Iterator<Item = PciAddress> {
        self.functions().filter(|function| {
            self.locate(*function)
                .is_some_and(|(_, gpu, vf)| self.offers(gpu, vf) == Some(DriverInterface::Mdev))
        })
    }

    fn has_mdev_bus(&self) -> bool {
        self.flavour == DriverInterface::Mdev && self.is_driver_loaded()
            || self.mdev_parents().next().is_some()
    }

    pub(super) fn has_driver(&self, name: &str) -> bool {
        match name {
            "nvidia" => self.is_driver_loaded(),
            "vfio-pci" => self.vfio_pci_loaded,
            VARIANT_DRIVER => self.variant_loaded,
            "pci-pf-stub" => true,
            _ => self.gpus.values().any(|gpu| {
                own_driver(self.card(gpu)) == name || gpu.driver.as_deref() == Some(name)
            }),
        }
    }

    fn node(&self, path: &str) -> Option<Node> {
        match parts(path)[..] {
            ["sys", "bus", "pci", "devices"] => dir(self.functions()),
            ["sys", "bus", "pci", "devices", name, ref rest @ ..] => {
                let own = name
                    .parse::<PciAddress>()
                    .ok()
                    .filter(|address| address.to_string() == name)?;
                let (address, gpu, vf) = self.locate(own)?;
                Function {
                    state: self,
                    address,
                    gpu,
                    vf,
                }
                .node(rest)
            }
            ["sys", "bus", "pci", "drivers", name] if self.has_driver(name) => {
                dir(["bind", "unbind"])
            }
            ["sys", "bus", "pci", "drivers", name, "bind" | "unbind"] if self.has_driver(name) => {
                Some(Node::WriteOnly)
            }
            ["sys", "bus", "pci", "drivers_probe"] => Some(Node::WriteOnly),
            ["sys", "bus", "mdev"] if self.has_mdev_bus() => dir(["devices"]),
            ["sys", "bus", "mdev", "devices"] if self.has_mdev_bus() => dir(self
                .gpus
                .values()
                .flat_map(|gpu| &gpu.vgpus)
                .filter_map(|v| v.uuid)),
            ["sys", "class", "mdev_bus"] if self.has_mdev_bus() => dir(self.mdev_parents()),
            ["sys", "module", "nvidia_drm", ref rest @ ..]
                if self.setup.nvidia_drm != NvidiaDrm::Absent =>
            {
                match rest {
                    [] => dir(["parameters"]),
                    ["parameters", "modeset"] if self.setup.nvidia_drm == NvidiaDrm::Modeset => {
                        file("Y")
                    }
                    ["parameters", "modeset"] => file("N"),
                    _ => None,
                }
            }
            ["sys", "module", VARIANT_DRIVER, "drivers"] if self.variant_loaded => {
                dir([format!("pci:{VARIANT_DRIVER}")])
            }
            ["proc", ref rest @ ..] => self.proc_node(rest),
            ["sys", "fs", "cgroup", ..] => self
                .dmem(path.strip_prefix("/sys/fs/cgroup")?)
                .map(Node::File),
            ["dev", ..] if self.nodes.contains(path) => Some(Node::WriteOnly),
            ["dev", "vfio", group] => self
                .has_group(group.parse().ok()?)
                .then_some(Node::WriteOnly),
            _ => None,
        }
    }

    fn has_group(&self, group: u32) -> bool {
        let is_passed_through = |gpu: &SimGpu| gpu.group == group && gpu.is_on_vfio();
        self.gpus
            .values()
            .any(|gpu| is_passed_through(gpu) || gpu.vgpus.iter().any(|vgpu| vgpu.group == group))
    }

    pub(super) fn is_group_busy(&mut self, group: u32) -> bool {
        let is_alive = |pid: &u32| {
            i32::try_from(*pid).is_ok_and(|pid| {
                nix::sys::signal::kill(nix::unistd::Pid::from_raw(pid), None).is_ok()
            })
        };
        self.open_groups.retain(|_, pid| is_alive(pid));
        self.open_groups.contains_key(&group)
            || self
                .running()
                .flat_map(|process| &process.holds)
                .any(|device| self.group_of(*device) == Some(group))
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
                if self
                    .view(|state| state.gpus.get(&gpu).is_some_and(|gpu| gpu.hung.is_some())) =>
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
        if let Node::Dir(names) = self.node(path)? {
            Ok(names)
        } else {
            Err(Errno::ENOTDIR.into())
        }
    }

    fn read_link(&self, path: &str) -> io::Result<String> {
        let (found, node) = self.look_up(path)?;
        match (node, &parts(path)[..], &parts(&found)[..]) {
            (Node::Link(target), ..) => Ok(target),
            // On Linux the bridges above the parent are in there too.
            (_, ["sys", "bus", "mdev", "devices", _], [.., parent, uuid])
                if !path.ends_with('/') =>
            {
                Ok(format!("../../../devices/pci0000:00/{parent}/{uuid}"))
            }
            _ => Err(Errno::EINVAL.into()),
        }
    }

    fn exists(&self, path: &str) -> bool {
        self.node(path).is_ok()
    }

    fn device_numbers(&self, path: &str) -> io::Result<(u32, u32)> {
        self.enter();
        Ok(self
            .view(|state| state.node_numbers(path))
            .ok_or(Errno::ENOENT)?)
    }

    fn open_group(&self, path: &str) -> io::Result<Box<dyn Send>> {
        self.node(path)?;
        let group = path
            .strip_prefix("/dev/vfio/")
            .and_then(|group| group.parse().ok())
            .ok_or(Errno::EINVAL)?;
        let opened = self.change(|state| {
            !state.is_group_busy(group)
                && state
                    .open_groups
                    .insert(group, std::process::id())
                    .is_none()
        });
        if opened.map_err(io::Error::other)? {
            Ok(Box::new(OpenGroup(self.clone(), group)))
        } else {
            Err(Errno::EBUSY.into())
        }
    }

    fn read_log(&self, visit: &mut dyn FnMut(&str)) -> io::Result<()> {
        // The processes on a stored host share no clock, so each record has the time at which it is read.
        let micros = self.now().as_micros();
        self.view(|state| {
            state
                .kernel_log
                .iter()
                .for_each(|(sequence, text)| visit(&format!("4,{sequence},{micros},-;{text}")))
        });
        Ok(())
    }

    fn now(&self) -> Duration {
        self.lock().clock
    }

    fn uptime(&self) -> Duration {
        self.time_since_boot()
    }

    fn boot_id(&self) -> String {
        self.name_of_boot()
    }

    fn date(&self) -> SystemTime {
        self.time_of_day()
    }

    fn pause(&self, duration: Duration) {
        self.lock().clock += duration;
        if self.view(SimState::is_waiting) {
            _ = self.change(|state| state.pass_time(duration));
        }
    }
}
