//! The simulated `/proc`: the driver's files, and the processes with what they have open.

use vgpuctl_core::model::PciAddress;

use super::{SimSysfsNode, dir, file};
use crate::fabric;
use crate::setup::KERNEL_RELEASE;
use crate::state::{SimDriverInterface, SimProcess, SimState};

const FABRIC_MANAGER_PID: u32 = 4_999_999;
/// The pid of a guest's first `vgpu` process is this much above its QEMU's, and so on for each further one.
const PLUGIN_PID_STEP: u32 = 10_000_000;

impl SimState {
    fn system_processes(&self) -> Vec<SimProcess> {
        let process = |pid, name: &str| SimProcess {
            pid,
            name: name.into(),
            ..SimProcess::default()
        };
        let mut processes = vec![process(1, "systemd")];
        if !self.manager_down
            && self.flavour != SimDriverInterface::Compute
            && self.is_driver_loaded()
        {
            processes.push(process(5_000_000, "nvidia-vgpu-mgr"));
        }
        if self.is_fabric_manager_running() {
            processes.push(SimProcess {
                unit: Some(fabric::UNIT.into()),
                ..process(FABRIC_MANAGER_PID, fabric::PROCESS)
            });
        }
        processes
    }

    /// The driver runs a process on the host for each vGPU of a running guest, and NVML lists it as using the GPU.
    pub(crate) fn vgpu_plugin_processes(&self, qemu: &SimProcess) -> Vec<SimProcess> {
        let mut plugins = Vec::new();
        let mut pid = qemu.pid;
        for (gpu, vgpu) in qemu
            .holds
            .iter()
            .filter_map(|device| self.find_vgpu(*device))
        {
            if qemu.guest.is_some() && self.card(&self.gpus[&gpu]).id.is_nvidia() {
                pid = pid.saturating_add(PLUGIN_PID_STEP);
                plugins.push(SimProcess {
                    pid,
                    name: "vgpu".into(),
                    client_of: Some(gpu),
                    instance: vgpu.instance,
                    ..SimProcess::default()
                });
            }
        }
        plugins
    }

    fn process(&self, pid: u32) -> Option<SimProcess> {
        if let Some(process) = self.running_processes().find(|process| process.pid == pid) {
            return Some(process.clone());
        }
        let qemu = self
            .running_processes()
            .find(|process| process.pid == pid % PLUGIN_PID_STEP);
        let others = qemu.map_or_else(
            || self.system_processes(),
            |qemu| self.vgpu_plugin_processes(qemu),
        );
        others.into_iter().find(|process| process.pid == pid)
    }

    pub(super) fn proc_node(&self, path: &[&str]) -> Option<SimSysfsNode> {
        match *path {
            [] => {
                let plugins = self
                    .running_processes()
                    .flat_map(|process| self.vgpu_plugin_processes(process));
                let others = self
                    .system_processes()
                    .into_iter()
                    .chain(plugins)
                    .map(|process| process.pid);
                dir(others.chain(self.running_processes().map(|process| process.pid)))
            }
            ["self", "mountinfo"] => file("2 1 0:1 / /run rw - tmpfs tmpfs rw"),
            ["devices"] => Some(SimSysfsNode::File(self.proc_devices())),
            ["sys", "kernel", "osrelease"] => file(KERNEL_RELEASE),
            ["driver", "nvidia-nvswitch", "devices"] if self.setup.fabric.is_some() => {
                dir(["0000:c4:00.0"])
            }
            ["sys", "kernel", "hostname"] => file(&self.hostname),
            ["driver", "nvidia", "version"] if self.is_driver_loaded() => file(format!(
                "NVRM version: NVIDIA UNIX x86_64 Kernel Module  {}",
                self.driver_version()
            )),
            ["driver", "nvidia-caps", "mig-minors"] if self.is_driver_loaded() => {
                Some(SimSysfsNode::File(
                    self.mig_minors()
                        .map(|(name, minor)| format!("{name} {minor}\n"))
                        .collect(),
                ))
            }
            ["driver", "nvidia", "gpus", address, name] => {
                let address: PciAddress = address.parse().ok()?;
                let gpu = self.gpus.get(&address).filter(|gpu| gpu.is_on_nvidia())?;
                let text = match name {
                    "unbindLock" if self.flavour != SimDriverInterface::Compute => {
                        format!("{}\n", u8::from(gpu.unbind_locked))
                    }
                    "information" => format!(
                        "Model: \t\t {}\nBus Location: \t {address}\nDevice Minor: \t {}\n",
                        self.card(gpu).name,
                        self.minor(address)
                    ),
                    _ => return None,
                };
                Some(SimSysfsNode::DriverFile(address, Ok(text)))
            }
            [pid, ref rest @ ..] => {
                let pid: u32 = pid.parse().ok()?;
                let process = self.process(pid)?;
                match *rest {
                    ["comm"] => file(process.name.chars().take(15).collect::<String>()),
                    ["cmdline"] => {
                        let name = process.guest.map(|name| {
                            format!(
                                "-name\0guest={},debug-threads=on\0",
                                name.replace(',', ",,")
                            )
                        });
                        Some(SimSysfsNode::File(format!(
                            "{}\0{}",
                            process.name,
                            name.unwrap_or_default()
                        )))
                    }
                    ["cgroup"] => file(format!("0::{}", process.cgroup())),
                    ["ns", "mnt"] => Some(SimSysfsNode::Link(format!(
                        "mnt:[{}]",
                        process.container.map_or(1, |_| pid)
                    ))),
                    ["mountinfo"] if self.unreadable_mounts && process.container.is_some() => {
                        Some(SimSysfsNode::WriteOnly)
                    }
                    ["mountinfo"] => Some(SimSysfsNode::File(
                        process
                            .container
                            .iter()
                            .map(|container| container.mount_table())
                            .collect(),
                    )),
                    ["fd"] => dir(0..self.open_files(&process).len()),
                    ["fd", _] if process.has_unreadable_files => Some(SimSysfsNode::WriteOnly),
                    ["fd", number] => self
                        .open_files(&process)
                        .into_iter()
                        .nth(number.parse().ok()?)
                        .map(SimSysfsNode::Link),
                    _ => None,
                }
            }
        }
    }

    pub(crate) fn minor(&self, address: PciAddress) -> usize {
        self.gpus.range(..address).count()
    }

    fn open_files(&self, process: &SimProcess) -> Vec<String> {
        let mut files = vec!["/dev/null".to_owned()];
        for group in process
            .holds
            .iter()
            .filter_map(|device| self.group_of(*device))
        {
            files.push("anon_inode:[vfio-device]".into());
            if !process.closed_group {
                files.extend(["/dev/vfio/vfio".into(), format!("/dev/vfio/{group}")]);
            }
        }
        if let Some(gpu) = process.client_of {
            files.push("/dev/nvidiactl".into());
            files.push(format!("/dev/nvidia{}", self.minor(gpu)));
        }
        if let Some(node) = process.renders_on.and_then(|gpu| self.drm_nodes(gpu).pop()) {
            files.push(format!("/dev/dri/{node}"));
        }
        if process.pid == FABRIC_MANAGER_PID {
            files.extend((0..self.gpus.len()).map(|minor| format!("/dev/nvidia{minor}")));
            files.push("/dev/nvidia-nvswitchctl".into());
        }
        files
    }
}
