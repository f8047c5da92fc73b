//! The guest as a GPU host: vgpuctl's package and config, and its devices as the kernel shows them.

use std::collections::BTreeMap;

use serde_json::Value;

use crate::machine::{ScriptOutput, TestVm};

pub const REFERENCE: &str = include_str!("../../config/reference.toml");
pub const MIG_GPU: &str = "0000:17:00.0";
pub const SLICED_GPU: &str = "0000:65:00.0";
/// The reference layout has these parents and types. QEMU's VFs start at function 1.
pub const REFERENCE_VGPUS: [(&str, &str); 6] = [
    ("0000:17:00.1", "nvidia-700"),
    ("0000:17:00.2", "nvidia-700"),
    ("0000:17:00.3", "nvidia-700"),
    ("0000:17:00.4", "nvidia-699"),
    ("0000:65:00.1", "nvidia-697"),
    ("0000:65:00.2", "nvidia-697"),
];
/// This setting leaves only an event or a command to start a run.
pub const NO_POLLING: &str = "[daemon]\npoll = \"1h\"\n";
pub const DRIVER_PARAMETERS: &str = "/sys/module/nvidia/parameters";

#[derive(Clone, Debug, PartialEq)]
pub struct GuestKernelMdev {
    pub uuid: String,
    pub vgpu_type: String,
    /// The inode tells a device that stayed from one that was made again under the same UUID.
    pub inode: String,
}

/// The VM's mdevs, by the PCI addresses of their parents.
pub type MdevsByParent = BTreeMap<String, GuestKernelMdev>;

pub fn parents_and_types(mdevs: &MdevsByParent) -> Vec<(&str, &str)> {
    mdevs
        .iter()
        .map(|(parent, mdev)| (parent.as_str(), mdev.vgpu_type.as_str()))
        .collect()
}

/// Gives each mdev's parent, type and UUID, which is all that should outlast a reboot.
pub fn identities(mdevs: &MdevsByParent) -> Vec<(&str, &str, &str)> {
    mdevs
        .iter()
        .map(|(parent, mdev)| (parent.as_str(), mdev.vgpu_type.as_str(), mdev.uuid.as_str()))
        .collect()
}

/// Gives the reference config with another type of vGPU on the time-sliced GPU.
pub fn retyped_config() -> String {
    REFERENCE.replace("nvidia-697", "nvidia-696")
}

/// Gives libvirt's XML for a guest with this vGPU.
pub fn domain_xml(name: &str, GuestKernelMdev { uuid, .. }: &GuestKernelMdev) -> String {
    format!(
        "<domain type='qemu'><name>{name}</name><memory>65536</memory><os><type>hvm</type></os><devices>
           <hostdev mode='subsystem' type='mdev' model='vfio-pci'><source><address uuid='{uuid}'/></source>
           </hostdev></devices></domain>"
    )
}

pub fn gpu<'a>(report: &'a Value, address: &str) -> &'a Value {
    report["gpus"]
        .as_array()
        .unwrap()
        .iter()
        .find(|gpu| gpu["pci_address"] == address)
        .unwrap()
}

/// Finds the problem with this code, of the host or of any GPU, and panics if there is none.
#[track_caller]
pub fn problem<'a>(report: &'a Value, code: &str) -> &'a Value {
    let owners = report["gpus"]
        .as_array()
        .into_iter()
        .flatten()
        .chain([report]);
    let mut problems = owners
        .filter_map(|owner| owner["problems"].as_array())
        .flatten();
    let Some(problem) = problems.find(|problem| problem["code"] == code) else {
        panic!("no {code}: {report:#}")
    };
    problem
}

impl TestVm {
    /// Boots a host, brings it to the reference layout, and gives it with its mdevs.
    pub fn boot_reference(settings: &str) -> (Self, MdevsByParent) {
        let machine = Self::boot();
        machine.configure(&format!("{REFERENCE}{settings}"));
        machine.install();
        machine.wait_until_converged();
        let mdevs = machine.mdevs();
        assert_eq!(parents_and_types(&mdevs), REFERENCE_VGPUS);
        (machine, mdevs)
    }

    pub fn install(&self) {
        self.sh("dpkg --install /share/vgpuctl.deb");
        self.wait_for("systemctl is-active vgpuctl");
    }

    pub fn vgpuctl_as(&self, user: &str, arguments: &str) -> ScriptOutput {
        self.run(&format!(
            "setpriv --reuid {user} --regid nogroup --clear-groups vgpuctl --json {arguments}"
        ))
    }

    pub fn configure(&self, config: &str) {
        self.write("/etc/vgpuctl/config.toml", config);
    }

    #[track_caller]
    pub fn reload(&self, config: &str) {
        self.configure(config);
        self.sh("systemctl reload vgpuctl");
    }

    #[track_caller]
    pub fn wait_until_converged(&self) {
        self.wait_for("vgpuctl status --check");
    }

    #[track_caller]
    pub fn status(&self) -> Value {
        self.run("vgpuctl status --json").exits(0).json()
    }

    /// Reads a property of `vgpuctl.service`.
    pub fn unit_property(&self, property: &str) -> String {
        self.sh(&format!(
            "systemctl show --value --property {property} vgpuctl"
        ))
    }

    pub fn mdevs(&self) -> MdevsByParent {
        let listing = self
            .sh("find /sys/bus/pci/devices/*/ -maxdepth 2 -name mdev_type -printf '%h/%l/%i\\n'");
        let parse = |line: &str| match line.split('/').collect::<Vec<_>>()[..] {
            [
                ..,
                parent,
                uuid,
                "..",
                "mdev_supported_types",
                vgpu_type,
                inode,
            ] => (
                parent.to_owned(),
                GuestKernelMdev {
                    uuid: uuid.into(),
                    vgpu_type: vgpu_type.into(),
                    inode: inode.into(),
                },
            ),
            _ => panic!("not an mdev: {line}"),
        };
        listing.lines().map(parse).collect()
    }

    /// Waits until these devices exist, and until vgpuctl has no more to do.
    #[track_caller]
    pub fn wait_for_mdevs(&self, mdevs: &MdevsByParent) {
        let links = mdevs
            .values()
            .map(|mdev| format!("test -e /sys/bus/mdev/devices/{}/mdev_type\n", mdev.uuid));
        self.wait_for(&links.collect::<String>());
        self.wait_until_converged();
        assert_eq!(identities(&self.mdevs()), identities(mdevs));
    }

    pub fn remove_by_hand(&self, mdev: &GuestKernelMdev) {
        self.sh(&format!(
            "echo 1 >/sys/bus/mdev/devices/{}/remove",
            mdev.uuid
        ));
    }

    /// Retries until the module is unloaded. That fails while vgpuctl has NVML open, which is
    /// brief.
    pub fn unload_driver(&self) {
        self.wait_for("rmmod nvidia");
    }

    /// Starts a process that has the device open, as the guest `name`, and gives its pid.
    /// `group` is `keep-group` or `close-group`.
    pub fn hold(&self, device_dir: &str, group: &str, name: &str) -> String {
        self.sh(&format!(
            "qemu-holder {device_dir} {group} -name guest={name},debug-threads=on"
        ))
    }

    pub fn hold_mdev(&self, mdev: &GuestKernelMdev, group: &str, name: &str) -> String {
        self.hold(&format!("/sys/bus/mdev/devices/{}", mdev.uuid), group, name)
    }

    pub fn stop_process(&self, pid: &str) {
        self.sh(&format!("kill {pid}"));
        self.wait_for(&format!("test ! -e /proc/{pid}"));
    }

    /// Waits until the service has logged, in this boot, a journal entry with all these fields.
    #[track_caller]
    pub fn wait_for_journal_entry(&self, fields: &str) {
        self.wait_for(&format!(
            "test -n \"$(journalctl -qb _SYSTEMD_UNIT=vgpuctl.service {fields})\""
        ));
    }

    /// Fails if a process stays in state D. Any process passes through that state when it reads the
    /// disk.
    #[track_caller]
    pub fn assert_nothing_is_stuck(&self) {
        self.wait_for("! pgrep --list-full --runstates D");
    }
}
