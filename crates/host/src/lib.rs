//! The driver layer: everything that reads or changes a host.
//!
//! It reaches the machine through three seams ([`Kernel`], [`Nvml`] and [`Programs`]), behind which
//! stands either Linux or the simulator. Ordinary files are under a [`Root`].

pub mod accounts;
mod backend;
mod binding;
mod catalogue;
pub mod cgroup;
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
mod holders;
mod kernel_log;
pub mod libvirt;
mod linux;
mod load;
pub mod loader;
mod mig;
mod mig_mode;
mod modes;
pub mod mps;
pub mod nvml;
mod observe;
pub mod owners;
pub mod pci;
pub mod programs;
mod reset;
mod seams;
mod session;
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

use vgpuctl_core::model::{DeviceId, PciAddress};
use vgpuctl_core::paths::Root;

pub use backend::{Backend, backend_of};
pub use claims::hostdev_xml;
pub use config_source::ConfigSource;
pub use holders::{arguments_of, find_process, has_only_groups_open, scan_holders};
pub use kernel_log::KernelLog;
pub use linux::{real_boot_id, real_uptime};
pub use load::driver_version;
pub use nvml::Nvml;
pub use observe::{discover, find_gpus, glance, is_gpu_class};
pub use programs::HungPrograms;
pub use reset::reset_holder;
pub use seams::{Kernel, ProgramOutput, Programs, last_line, why_failed};
pub use session::{DriverAccess, DriverSession, GpuConnection};
pub use units::{may_stop, restart_stopped_units, systemctl, unit_of};
pub use version::Version;
pub use vgpu::mdevs;
pub use worker::{WORKER_VERB, serve};

#[derive(Clone)]
pub struct Host {
    pub root: Root,
    pub kernel: Arc<dyn Kernel>,
    pub nvml: Arc<dyn Nvml>,
    pub programs: Arc<dyn Programs>,
    /// Calls into the driver can hang for real, so they are made in worker processes.
    pub isolated: bool,

    pub hung_programs: HungPrograms,
}

impl Host {
    /// The Linux host under `root`. Any root but `/` brings its own NVML and programs.
    pub fn linux(root: &Path) -> Self {
        let root = Root::new(root);
        let linux = Arc::new(linux::Linux::new(root.clone()));
        let nvml = Arc::new(nvml::Library::new(&root));
        Self {
            root,
            kernel: linux.clone(),
            nvml,
            programs: linux,
            isolated: true,

            hung_programs: HungPrograms::default(),
        }
    }

    pub fn hostname(&self) -> String {
        self.kernel
            .read("/proc/sys/kernel/hostname")
            .map(|name| name.trim().to_owned())
            .unwrap_or_default()
    }

    /// What sits at an address, GPU or not.
    pub fn device_at(&self, address: PciAddress) -> Option<DeviceId> {
        pci::device_id(self, address).ok()
    }

    /// The GPU that a VF belongs to.
    pub fn gpu_of_vf(&self, vf: PciAddress) -> Option<PciAddress> {
        pci::link_name(self, &pci::path(vf, "physfn"))?.parse().ok()
    }

    /// `None` on a host that has no such nodes.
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
            let Some(left) = until
                .checked_sub(self.kernel.now())
                .filter(|left| !left.is_zero())
            else {
                return false;
            };
            self.kernel.pause(interval.min(left));
            interval = (interval * 2).min(Duration::from_millis(500));
        }
        true
    }
}
