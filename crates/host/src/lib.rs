//! Everything that reads or changes a host: sysfs and `/proc`, the GPUs' drivers, state files, and
//! the files in which libvirt, Proxmox VE and mdevctl keep their guests and devices.
//!
//! Start at [`Host`]. It reaches the machine through three traits ([`KernelAccess`], [`Nvml`] and
//! [`ProgramRunner`]), which both Linux and the simulator implement. Ordinary files are under a
//! [`HostRoot`].
//!
//! [`discover`] lists the GPUs from sysfs. A [`DriverSession`] gives a [`GpuConnection`] to each,
//! which observes the GPU and performs a plan's steps through its vendor's [`GpuBackend`], in a worker
//! process and under a deadline. [`claims`] reads which devices guests name, and [`scan_holders`]
//! finds who has one open.

pub mod accounts;
mod backend;
mod binding;
mod catalogue;
pub mod cgroup;
pub mod charges;
pub mod claims;
pub mod clients;
pub mod config_source;
pub mod containers;
pub mod cuda;
pub mod definitions;
pub mod disk;
mod drm;
pub mod fabric;
pub mod files;
pub mod freezer;
pub mod guest_moves;
mod holders;
mod interfaces;
mod kernel_log;
pub mod libvirt;
mod linux;
mod load;
pub mod loader;
mod mig;
mod mig_mode;
mod modes;
pub mod mps;
mod nvidia_proc;
pub mod nvml;
mod observe;
pub mod owners;
pub mod pci;
pub mod platforms;
pub mod programs;
pub mod proxmox;
mod reset;
mod session;
pub mod share_libraries;
pub mod share_sockets;
mod sriov;
mod step;
pub mod stored_file;
mod units;
mod version;
mod vfio_driver;
mod vgpu;
mod worker;
pub mod xid;

use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use vgpuctl_core::model::{PciAddress, PciDeviceId};
use vgpuctl_core::paths::HostRoot;

pub use backend::{GpuBackend, backend_of};
pub use claims::hostdev_xml;
pub use config_source::ConfigSource;
pub use holders::{arguments_of, find_process, has_only_groups_open, scan_holders};
pub use interfaces::{
    KernelAccess, ProcessIdentity, ProgramOutput, ProgramRunner, last_line, why_failed,
};
pub use kernel_log::KernelLog;
pub use linux::{real_boot_id, real_process, real_uptime};
pub use nvidia_proc::driver_version;
pub use nvml::Nvml;
pub use observe::{discover, find_gpus, is_gpu_class, read_from_sysfs};
pub use programs::HungPrograms;
pub use reset::{find_driver_client, find_reset_blocker};
pub use session::{DriverAccessMode, DriverSession, GpuConnection};
pub use units::{may_stop, restart_stopped_units, systemctl, unit_of};
pub use version::SoftwareVersion;
pub use vgpu::mdevs;
pub use worker::{WORKER_VERB, run_worker};

/// The machine that vgpuctl manages, real or simulated.
#[derive(Clone)]
pub struct Host {
    pub root: HostRoot,
    pub kernel: Arc<dyn KernelAccess>,
    pub nvml: Arc<dyn Nvml>,
    pub programs: Arc<dyn ProgramRunner>,
    /// Calls into the driver can hang for real, so they are made in worker processes.
    pub uses_worker_processes: bool,
    pub hung_programs: HungPrograms,
}

impl Host {
    /// Gives the Linux host under `root`. Any root but `/` brings its own NVML and programs.
    pub fn linux(root: &Path) -> Self {
        let root = HostRoot::new(root);
        let linux = Arc::new(linux::LinuxSystem::new(root.clone()));
        let nvml = Arc::new(nvml::NvmlLibrary::new(&root));
        Self {
            root,
            kernel: linux.clone(),
            nvml,
            programs: linux,
            uses_worker_processes: true,
            hung_programs: HungPrograms::default(),
        }
    }

    pub fn hostname(&self) -> String {
        self.read_trimmed("/proc/sys/kernel/hostname")
            .unwrap_or_default()
    }

    /// Reads one of the kernel's files, without the white space around its value.
    fn read_trimmed(&self, path: &str) -> Option<String> {
        Some(self.kernel.read(path).ok()?.trim().to_owned())
    }

    /// Says whether one of the kernel's files can be read, and has this value.
    fn file_says(&self, path: &str, value: &str) -> bool {
        self.read_trimmed(path).as_deref() == Some(value)
    }

    /// Gives the id of the device at an address, whether or not it is a GPU.
    pub fn device_at(&self, address: PciAddress) -> Option<PciDeviceId> {
        pci::device_id(self, address).ok()
    }

    /// Gives the GPU that a VF belongs to.
    pub fn gpu_of_vf(&self, vf: PciAddress) -> Option<PciAddress> {
        pci::link_name(self, &pci::path(vf, "physfn"))?.parse().ok()
    }

    /// Gives a device's NUMA node, or `None` on a host that has no such nodes.
    pub fn numa_node(&self, address: PciAddress) -> Option<u32> {
        pci::number(self, &pci::path(address, "numa_node")).ok()
    }

    pub fn has_mdev(&self, parent: PciAddress, uuid: uuid::Uuid) -> bool {
        self.kernel.exists(&pci::path(parent, &format!("{uuid}/")))
    }

    /// Polls until `done`, and says whether that came before the clock read `until`.
    pub fn wait_until(&self, until: Duration, mut done: impl FnMut() -> bool) -> bool {
        let mut interval = Duration::from_millis(5);
        while !done() {
            let left = until.saturating_sub(self.kernel.now());
            if left.is_zero() {
                return false;
            }
            self.kernel.pause(interval.min(left));
            interval = (interval * 2).min(Duration::from_millis(500));
        }
        true
    }
}
