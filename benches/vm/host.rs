//! A guest whose GPUs are each to have a vGPU on every VF.

use std::fmt::Write;

use crate::machine::{Hardware, Machine};

pub const VFS: u32 = 32;
const TYPE: &str = "nvidia-9999";
const BUSES: [u8; 8] = [0x17, 0x31, 0x4b, 0x65, 0x98, 0xb1, 0xca, 0xe3];
const DEVICES: &str = "/sys/bus/pci/devices";
const DRIVERS: &str = "/sys/bus/pci/drivers";

pub struct Vgpu {
    pub parent: String,
    pub uuid: String,
}

impl Vgpu {
    fn create_path(&self) -> String {
        format!(
            "{DEVICES}/{}/mdev_supported_types/{TYPE}/create",
            self.parent
        )
    }

    fn remove_path(&self) -> String {
        format!("/sys/bus/mdev/devices/{}/remove", self.uuid)
    }
}

pub struct Host {
    pub machine: Machine,
    /// Each GPU's address, and the vGPUs that vgpuctl gives it.
    pub gpus: Vec<(String, Vec<Vgpu>)>,
}

impl Host {
    /// At its layout, with the package installed and the service stopped.
    pub fn boot(gpus: usize) -> Self {
        let machine = Machine::boot_on(
            Hardware {
                buses: &BUSES[..gpus],
                vfs: VFS,
            },
            None,
        );
        // QEMU translates a program's code anew at each new address, which would be most of what is timed.
        machine.sh("sysctl kernel.randomize_va_space=0");
        machine.sh("dpkg --install /share/vgpuctl.deb; systemctl stop vgpuctl");
        let config = format!(
            "[[vgpu_definitions]]\nmatch = {{ model = '*A100*' }}\nvgpus = {{ {TYPE} = {VFS} }}"
        );
        machine.write("/etc/vgpuctl/config.toml", &config);
        let status = machine
            .run("vgpuctl apply >&2; vgpuctl status --json")
            .exits(0)
            .json();
        let text = |value: &serde_json::Value| value.as_str().unwrap().to_owned();
        let gpu = |gpu: &serde_json::Value| {
            let vgpus = gpu["vgpus"].as_array().unwrap().iter();
            let vgpus = vgpus.map(|vgpu| Vgpu {
                parent: text(&vgpu["parent"]),
                uuid: text(&vgpu["uuid"]),
            });
            (text(&gpu["pci_address"]), vgpus.collect())
        };
        let host = Self {
            gpus: status["gpus"].as_array().unwrap().iter().map(gpu).collect(),
            machine,
        };
        host.write_lists();
        host
    }

    pub fn vgpus(&self) -> impl Iterator<Item = &Vgpu> {
        self.gpus.iter().flat_map(|(_, vgpus)| vgpus)
    }

    /// What the floor and mdevctl are to do, with the sizes of the files that vgpuctl has written.
    fn write_lists(&self) {
        let size = |pattern| {
            self.machine
                .sh(&format!("set -- {pattern}; stat --format %s $1"))
        };
        let (record, definition) = (
            size("/var/lib/vgpuctl/gpus/*"),
            size("/etc/mdevctl.d/0000*/*"),
        );
        for with_vfs in [true, false] {
            let mut list = "mkdir /var/lib/vgpuctl/gpus -\n".to_owned();
            for (gpu, vgpus) in &self.gpus {
                let store_record = format!("store /var/lib/vgpuctl/gpus/{gpu}.json {record}\n");
                if with_vfs {
                    list += &(store_record.clone() + &enabling_vfs(gpu));
                }
                list += &store_record;
                for vgpu @ Vgpu { parent, uuid } in vgpus {
                    let dir = format!("/etc/mdevctl.d/{parent}");
                    writeln!(list, "write {} {uuid}", vgpu.create_path()).unwrap();
                    writeln!(list, "mkdir {dir} -\nstore {dir}/{uuid} {definition}").unwrap();
                }
                list += &store_record;
            }
            self.machine.write(
                if with_vfs {
                    "/run/floor-with-vfs"
                } else {
                    "/run/floor"
                },
                &list,
            );
        }
        let commands = self.vgpus().map(|Vgpu { parent, uuid }| {
            format!("mdevctl define -u {uuid} -p {parent} -t {TYPE}\nmdevctl start -u {uuid}\n")
        });
        self.machine
            .write("/run/with-mdevctl", &commands.collect::<String>());
    }

    /// No vGPU, no record and no mdevctl definition.
    pub fn empty(&self, keep_vfs: bool) {
        let lines = match keep_vfs {
            true => self
                .vgpus()
                .map(|vgpu| format!("echo 1 >{}\n", vgpu.remove_path()))
                .collect::<String>(),
            false => self
                .gpus
                .iter()
                .map(|(gpu, _)| format!("/usr/lib/nvidia/sriov-manage -d {gpu}\n"))
                .collect(),
        };
        self.machine
            .sh(&(lines + "rm -r /var/lib/vgpuctl/gpus /etc/mdevctl.d/0000* || true; sync"));
    }

    /// Whatever was timed must have done the work.
    pub fn require_full(&self) {
        let counts = self
            .machine
            .sh("ls /sys/bus/mdev/devices | wc -l; ls /etc/mdevctl.d/0000*/* | wc -l");
        assert_eq!(counts, format!("{0}\n{0}", self.gpus.len() * VFS as usize));
    }

    /// Seconds by the guest's clock, from a moment at which udev has nothing left to do.
    pub fn time(&self, script: &str) -> f64 {
        let timed = format!(
            "began=$EPOCHREALTIME\n{{ {script}\n}} >/dev/null 2>&1\necho $began $EPOCHREALTIME"
        );
        self.settle();
        let [began, ended] = numbers(&self.machine.sh(&timed));
        ended - began
    }

    fn settle(&self) {
        self.machine.sh("udevadm settle --timeout 230");
    }
}

fn numbers<const N: usize>(text: &str) -> [f64; N] {
    text.split_whitespace()
        .map(|word| word.parse().unwrap())
        .collect::<Vec<_>>()
        .try_into()
        .unwrap()
}

/// The writes of `sriov-manage -e`.
fn enabling_vfs(gpu: &str) -> String {
    format!(
        "write /proc/driver/nvidia/gpus/{gpu}/unbindLock 1
         write {DRIVERS}/nvidia/unbind {gpu}
         write {DEVICES}/{gpu}/driver_override pci-pf-stub
         write {DRIVERS}/pci-pf-stub/bind {gpu}
         write {DEVICES}/{gpu}/sriov_numvfs {VFS}
         write {DRIVERS}/pci-pf-stub/unbind {gpu}
         write {DEVICES}/{gpu}/driver_override -
         write {DRIVERS}/nvidia/bind {gpu}\n"
    )
}
