//! A boot of a host whose guests are all defined and shut off.

use std::time::Instant;

use crate::in_memory::HostInMemory;
use tempfile::TempDir;

use crate::host::config;

const LAYOUT: &str = "vgpus = { L40S-3Q = 16 }";
/// This many disks bring a domain to about 3 KiB, as a real one has.
const DISKS: usize = 40;

pub struct HostWithDomains {
    simulated: HostInMemory,
    _dir: TempDir,
}

impl HostWithDomains {
    /// Builds a host on which each domain names a vGPU of its own.
    pub fn new(gpus: u32, domains: usize) -> Self {
        let dir = tempfile::tempdir_in("/dev/shm")
            .or_else(|_| tempfile::tempdir())
            .unwrap();
        let simulated = HostInMemory::new(dir.path(), "l40s", gpus, &config(LAYOUT)).unwrap();
        let hostdevs = simulated.apply().unwrap();
        let directory = dir.path().join("etc/libvirt/qemu");
        std::fs::create_dir_all(&directory).unwrap();
        let disks = "<disk type='file'><source file='/srv/disk'/><target dev='vda'/></disk>\n"
            .repeat(DISKS);
        for (number, hostdev) in hostdevs[..domains].iter().enumerate() {
            let xml = format!(
                "<domain><name>guest-{number}</name><devices>{disks}{hostdev}</devices></domain>"
            );
            std::fs::write(directory.join(format!("guest-{number}.xml")), xml).unwrap();
        }
        simulated.apply().unwrap();
        Self {
            simulated,
            _dir: dir,
        }
    }

    /// Gives the seconds that the first run after a reboot takes.
    pub fn time_boot(&self) -> f64 {
        self.simulated.reboot().unwrap();
        let began = Instant::now();
        self.simulated.apply().unwrap();
        began.elapsed().as_secs_f64()
    }
}
