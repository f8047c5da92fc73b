//! The VM that is measured. Its config asks for a vGPU on every VF of every GPU.

use std::fmt::Write;

use crate::machine::{TestVm, VmHardware};

pub const VFS_PER_GPU: u32 = 32;
const VGPU_TYPE: &str = "nvidia-9999";
const BUSES: [u8; 8] = [0x17, 0x31, 0x4b, 0x65, 0x98, 0xb1, 0xca, 0xe3];
const DEVICES: &str = "/sys/bus/pci/devices";
const DRIVERS: &str = "/sys/bus/pci/drivers";

pub struct ConfiguredVgpu {
    pub parent: String,
    pub uuid: String,
}

impl ConfiguredVgpu {
    fn create_path(&self) -> String {
        format!(
            "{DEVICES}/{}/mdev_supported_types/{VGPU_TYPE}/create",
            self.parent
        )
    }

    fn remove_path(&self) -> String {
        format!("/sys/bus/mdev/devices/{}/remove", self.uuid)
    }
}

pub struct BenchmarkVm {
    pub machine: TestVm,
    /// Each entry has a GPU's address, and the vGPUs that vgpuctl gives it.
    pub gpus: Vec<(String, Vec<ConfiguredVgpu>)>,
}

impl BenchmarkVm {
    /// Boots a VM, installs the package, stops the service and applies the layout.
    pub fn boot(gpus: usize) -> Self {
        let machine = TestVm::boot_on(
            VmHardware {
                buses: &BUSES[..gpus],
                vfs: VFS_PER_GPU,
            },
            None,
        );
        // QEMU translates a program's code anew at each new address, which would be most of what is timed.
        machine.sh("sysctl kernel.randomize_va_space=0");
        machine.sh("dpkg --install /share/vgpuctl.deb; systemctl stop vgpuctl");
        let config = format!(
            "[[vgpu_definitions]]\nmatch = {{ model = '*A100*' }}\nvgpus = {{ {VGPU_TYPE} = {VFS_PER_GPU} }}"
        );
        machine.write("/etc/vgpuctl/config.toml", &config);
        let status = machine
            .run("vgpuctl apply >&2; vgpuctl status --json")
            .exits(0)
            .json();
        let text = |value: &serde_json::Value| value.as_str().unwrap().to_owned();
        let gpu = |gpu: &serde_json::Value| {
            let vgpus = gpu["vgpus"].as_array().unwrap().iter();
            let vgpus = vgpus.map(|vgpu| ConfiguredVgpu {
                parent: text(&vgpu["parent"]),
                uuid: text(&vgpu["uuid"]),
            });
            (text(&gpu["pci_address"]), vgpus.collect())
        };
        let vm = Self {
            gpus: status["gpus"].as_array().unwrap().iter().map(gpu).collect(),
            machine,
        };
        vm.write_baseline_steps();
        vm
    }

    pub fn vgpus(&self) -> impl Iterator<Item = &ConfiguredVgpu> {
        self.gpus.iter().flat_map(|(_, vgpus)| vgpus)
    }

    /// Writes the steps with which the two baselines build the layout. One baseline is mdevctl. The
    /// other is `floor`, a program that makes only the necessary writes, with files of the sizes
    /// that vgpuctl has written.
    fn write_baseline_steps(&self) {
        let size = |pattern| {
            self.machine
                .sh(&format!("set -- {pattern}; stat --format %s $1"))
        };
        let record_size = size("/var/lib/vgpuctl/gpus/*");
        let definition_size = size("/etc/mdevctl.d/0000*/*");
        for with_vfs in [true, false] {
            let mut steps = "mkdir /var/lib/vgpuctl/gpus -\n".to_owned();
            for (gpu, vgpus) in &self.gpus {
                let store_record =
                    format!("store /var/lib/vgpuctl/gpus/{gpu}.json {record_size}\n");
                if with_vfs {
                    steps += &(store_record.clone() + &steps_to_enable_vfs(gpu));
                }
                steps += &store_record;
                for vgpu @ ConfiguredVgpu { parent, uuid } in vgpus {
                    let dir = format!("/etc/mdevctl.d/{parent}");
                    writeln!(steps, "write {} {uuid}", vgpu.create_path()).unwrap();
                    writeln!(steps, "mkdir {dir} -\nstore {dir}/{uuid} {definition_size}").unwrap();
                }
                steps += &store_record;
            }
            let path = if with_vfs {
                "/run/floor-with-vfs"
            } else {
                "/run/floor"
            };
            self.machine.write(path, &steps);
        }
        let commands = self.vgpus().map(|ConfiguredVgpu { parent, uuid }| {
            format!(
                "mdevctl define -u {uuid} -p {parent} -t {VGPU_TYPE}\nmdevctl start -u {uuid}\n"
            )
        });
        self.machine
            .write("/run/with-mdevctl", &commands.collect::<String>());
    }

    /// Removes every vGPU, record and mdevctl definition.
    pub fn remove_layout(&self, keep_vfs: bool) {
        let lines: String = if keep_vfs {
            let remove = |vgpu: &ConfiguredVgpu| format!("echo 1 >{}\n", vgpu.remove_path());
            self.vgpus().map(remove).collect()
        } else {
            self.gpus
                .iter()
                .map(|(gpu, _)| format!("/usr/lib/nvidia/sriov-manage -d {gpu}\n"))
                .collect()
        };
        self.machine
            .sh(&(lines + "rm -r /var/lib/vgpuctl/gpus /etc/mdevctl.d/0000* || true; sync"));
    }

    /// Checks that the timed command has created every vGPU and its mdevctl definition.
    pub fn assert_layout_is_complete(&self) {
        let counts = self
            .machine
            .sh("ls /sys/bus/mdev/devices | wc -l; ls /etc/mdevctl.d/0000*/* | wc -l");
        assert_eq!(
            counts,
            format!("{0}\n{0}", self.gpus.len() * VFS_PER_GPU as usize)
        );
    }

    /// Waits until udev is idle, and gives the seconds that the script takes by the VM's clock.
    pub fn time(&self, script: &str) -> f64 {
        let timed = format!(
            "began=$EPOCHREALTIME\n{{ {script}\n}} >/dev/null 2>&1\necho $began $EPOCHREALTIME"
        );
        self.wait_for_udev();
        let [began, ended] = parse_numbers(&self.machine.sh(&timed));
        ended - began
    }

    fn wait_for_udev(&self) {
        self.machine.sh("udevadm settle --timeout 230");
    }
}

fn parse_numbers<const N: usize>(text: &str) -> [f64; N] {
    text.split_whitespace()
        .map(|word| word.parse().unwrap())
        .collect::<Vec<_>>()
        .try_into()
        .unwrap()
}

/// Gives the writes that `sriov-manage -e` makes, as steps for `floor`.
fn steps_to_enable_vfs(gpu: &str) -> String {
    format!(
        "write /proc/driver/nvidia/gpus/{gpu}/unbindLock 1
         write {DRIVERS}/nvidia/unbind {gpu}
         write {DEVICES}/{gpu}/driver_override pci-pf-stub
         write {DRIVERS}/pci-pf-stub/bind {gpu}
         write {DEVICES}/{gpu}/sriov_numvfs {VFS_PER_GPU}
         write {DRIVERS}/pci-pf-stub/unbind {gpu}
         write {DEVICES}/{gpu}/driver_override -
         write {DRIVERS}/nvidia/bind {gpu}\n"
    )
}
