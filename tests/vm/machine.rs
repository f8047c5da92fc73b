//! A QEMU guest with SR-IOV GPUs, and a way to run scripts in it.

use std::fs::{self, File};
use std::io::{BufRead, BufReader, Write};
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};
use std::sync::mpsc::{self, Receiver, RecvTimeoutError};
use std::sync::{LazyLock, OnceLock};
use std::time::{Duration, Instant};
use std::{fmt, thread};

use serde_json::Value;
use tempfile::TempDir;

/// The timeout only turns a hang into a failure. It is longer than the VM's agent gives a script.
const TIMEOUT: Duration = Duration::from_secs(300);
const POLL_INTERVAL: Duration = Duration::from_millis(500);

#[derive(Clone, Copy)]
pub struct VmHardware {
    /// The VM has one GPU on each of these PCI buses.
    pub buses: &'static [u8],
    pub vfs: u32,
}

/// Gives the path of a file that `prepare.sh` makes. The first call runs that script.
pub fn prepared_file(relative: &str) -> PathBuf {
    static IS_READY: OnceLock<bool> = OnceLock::new();
    let dir = Path::new(env!("CARGO_TARGET_TMPDIR")).join("vm");
    let script = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/vm/prepare.sh");
    let prepare = || Command::new(script).arg(&dir).status().unwrap().success();
    assert!(
        IS_READY.get_or_init(prepare),
        "the rig did not build; `make test-vm` installs what it needs"
    );
    dir.join(relative)
}

const KVM: &str = "-accel kvm,kernel-irqchip=split -cpu host";
const EMULATION: &str = "-accel tcg -cpu qemu64";

/// Says whether the VMs run on KVM. `/dev/kvm` can exist and not work, so a trial kernel is booted
/// on it. That kernel panics for want of a root file system, which ends QEMU.
pub static KVM_WORKS: LazyLock<bool> = LazyLock::new(|| {
    let mut trial = Command::new("timeout");
    trial
        .args("--signal=KILL 10 qemu-system-x86_64 -machine q35 -nodefaults -no-reboot".split(' '));
    trial
        .args(KVM.split(' '))
        .args("-device intel-iommu,intremap=on -display none -serial stdio".split(' '));
    trial
        .args(["-append", "console=ttyS0 quiet panic=-1", "-kernel"])
        .arg(prepared_file("initramfs/vmlinuz"));
    let output = trial.stdin(Stdio::null()).output().unwrap();
    let works = output.status.success()
        && String::from_utf8_lossy(&output.stdout).contains("Unable to mount root");
    // The line goes straight to stderr, since the test runner would hide that of `eprintln!`.
    _ = writeln!(
        std::io::stderr(),
        "the guests run {}",
        if works {
            "on KVM"
        } else {
            "emulated, without KVM"
        }
    );
    works
});

/// The QEMU process of one boot, and the channel to the agent that runs scripts in the VM.
struct QemuProcess {
    process: Child,
    /// The agent's output arrives here, split at each NUL.
    fields: Receiver<String>,
}

impl QemuProcess {
    fn start(dir: &Path, VmHardware { buses, vfs }: VmHardware) -> Self {
        let accelerator = if *KVM_WORKS { KVM } else { EMULATION };
        let mut options = format!(
            "-machine q35 {accelerator} -smp 1 -m 1024 -nodefaults -no-reboot -display none -nic none
             -serial file:console -kernel vmlinuz -initrd initramfs -device intel-iommu,intremap=on
             -drive file=disk.img,format=raw,cache=unsafe,if=none,id=disk
             -device virtio-blk-pci,drive=disk,bus=pcie.0
             -fsdev local,id=share,path=share,security_model=none,readonly=on
             -device virtio-9p-pci,fsdev=share,mount_tag=share,bus=pcie.0
             -chardev stdio,id=agent,signal=off
             -device virtio-serial-pci,bus=pcie.0 -device virtserialport,chardev=agent,name=agent"
        );
        // NVMe is QEMU 7's only device with SR-IOV. It lands on the bus after its expander's.
        for bus in buses {
            let expander = bus - 1;
            let queues = 2 * vfs;
            let interrupts = vfs;
            options += &format!(
                " -device pxb-pcie,id=expander{bus},bus_nr={expander},bus=pcie.0
                  -device pcie-root-port,id=port{bus},bus=expander{bus},chassis={bus}
                  -device nvme-subsys,id=system{bus}
                  -device nvme,bus=port{bus},subsys=system{bus},serial={bus},sriov_max_vfs={vfs},\
                    sriov_vq_flexible={queues},max_ioqpairs={},sriov_vi_flexible={interrupts},msix_qsize={}",
                queues + 2,
                interrupts + 1,
            );
        }
        // Without random addresses, an emulator reuses what it has translated for each new process.
        let kernel_arguments = "console=ttyS0 quiet intel_iommu=on mitigations=off norandmaps \
                                no_timer_check panic=-1";
        // QEMU must not outlive a test run that is killed.
        let mut process = Command::new("setpriv")
            .args(["--pdeathsig", "KILL", "qemu-system-x86_64"])
            .args(options.split_whitespace())
            .args(["-append", kernel_arguments])
            .current_dir(dir)
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .stderr(File::create(dir.join("qemu-errors")).unwrap())
            .spawn()
            .unwrap();
        let output = BufReader::new(process.stdout.take().unwrap());
        let (sender, fields) = mpsc::channel();
        thread::spawn(move || {
            for field in output.split(0).map_while(Result::ok) {
                let text = String::from_utf8_lossy(&field).into_owned();
                if sender.send(text).is_err() {
                    break;
                }
            }
        });
        Self { process, fields }
    }

    fn send(&self, script: &str) -> Option<()> {
        self.process
            .stdin
            .as_ref()?
            .write_all(format!("{script}\0").as_bytes())
            .ok()
    }

    fn run(&self, script: &str) -> Option<ScriptOutput> {
        self.send(script)?;
        let next = || self.fields.recv_timeout(TIMEOUT).ok();
        Some(ScriptOutput {
            script: script.to_owned(),
            status: next()?.parse().ok()?,
            stdout: next()?,
            stderr: next()?,
        })
    }
}

impl Drop for QemuProcess {
    fn drop(&mut self) {
        _ = self.process.kill();
        _ = self.process.wait();
    }
}

pub struct TestVm {
    qemu: QemuProcess,
    dir: TempDir,
    hardware: VmHardware,
    /// If this is set, each script is printed with the time that has passed since.
    logged_since: Option<Instant>,
}

impl TestVm {
    /// Boots a VM with the GPUs of the simulator's reference host.
    pub fn boot() -> Self {
        Self::boot_on(
            VmHardware {
                buses: &[0x17, 0x65],
                vfs: 20,
            },
            Some(Instant::now()),
        )
    }

    /// Boots a VM from a fresh disk, with the driver loaded and without vgpuctl.
    pub fn boot_on(hardware: VmHardware, logged_since: Option<Instant>) -> Self {
        let dir = TempDir::new_in(prepared_file("machines")).unwrap();
        let mut copy = Command::new("cp");
        copy.args(["--sparse=always", "--reflink=auto"])
            .arg(prepared_file("debian/disk.img"))
            .arg(dir.path());
        assert!(copy.status().unwrap().success());
        // Short names keep the checkout's path, with its spaces and commas, out of QEMU's options.
        for target in ["initramfs/vmlinuz", "initramfs/initramfs", "share"].map(prepared_file) {
            std::os::unix::fs::symlink(&target, dir.path().join(target.file_name().unwrap()))
                .unwrap();
        }
        let machine = Self {
            qemu: QemuProcess::start(dir.path(), hardware),
            dir,
            hardware,
            logged_since,
        };
        machine.finish_boot();
        machine
    }

    /// Powers off and starts QEMU anew, which is several times quicker than a reset under
    /// emulation.
    pub fn reboot(&mut self) {
        self.check_kernel_log();
        self.qemu.send("systemctl poweroff").unwrap();
        loop {
            match self.qemu.fields.recv_timeout(TIMEOUT) {
                Ok(_) => {}
                Err(RecvTimeoutError::Disconnected) => break,
                Err(RecvTimeoutError::Timeout) => panic!("the guest did not power off"),
            }
        }
        self.qemu.process.wait().unwrap();
        self.qemu = QemuProcess::start(self.dir.path(), self.hardware);
        self.finish_boot();
    }

    fn finish_boot(&self) {
        // cloud-init delays both the agent and the rest of the boot, so each gets its own timeout.
        self.sh("true");
        self.run("systemctl is-system-running --wait").exits(0);
        self.sh("mkdir -p /share; mount -t 9p -o ro,trans=virtio,msize=512000 share /share");
    }

    /// Runs a bash script as root, under `-e` and `pipefail`.
    #[track_caller]
    pub fn run(&self, script: &str) -> ScriptOutput {
        let Some(output) = self.qemu.run(script) else {
            panic!("the guest did not answer: {script}")
        };
        if let Some(start) = self.logged_since {
            let first_line = script.lines().next().unwrap_or_default();
            println!(
                "[{:5.1}] exit {}: {first_line}",
                start.elapsed().as_secs_f32(),
                output.status
            );
        }
        output
    }

    /// Runs a script that must succeed, and gives its stdout without the last newline.
    #[track_caller]
    pub fn sh(&self, script: &str) -> String {
        self.run(script).exits(0).stdout
    }

    #[track_caller]
    pub fn write(&self, path: &str, text: &str) {
        self.sh(&format!(
            "mkdir -p \"$(dirname {path})\"; cat >{path} <<'END'\n{text}\nEND"
        ));
    }

    /// Waits until the script succeeds.
    #[track_caller]
    pub fn wait_for(&self, script: &str) {
        let until = Instant::now() + TIMEOUT;
        loop {
            let output = self.run(script);
            if output.status == 0 {
                return;
            }
            assert!(Instant::now() < until, "waited in vain for:\n{output}");
            thread::sleep(POLL_INTERVAL);
        }
    }

    fn check_kernel_log(&self) {
        let complaints = self.sh("dmesg | sed -nE '/nvml: misuse|BUG:|WARNING:|Oops/p'");
        assert_eq!(complaints, "", "the kernel or the NVML stand-in complained");
    }
}

impl Drop for TestVm {
    fn drop(&mut self) {
        let print_diagnostics = || {
            let script = "journalctl --no-pager --no-hostname -o short-monotonic | grep -v ' kernel: pci ' |
                          tail -n 300; systemctl --failed; ps -eo pid,stat,wchan:20,args | grep -v '\\[.*]$'";
            let journal = self
                .qemu
                .run(script)
                .map_or_else(|| "no answer".to_owned(), |output| output.stdout);
            let file = |name| fs::read_to_string(self.dir.path().join(name)).unwrap_or_default();
            eprintln!(
                "-- journal\n{journal}\n-- console\n{}{}",
                file("console"),
                file("qemu-errors")
            );
        };
        if thread::panicking() {
            print_diagnostics();
        } else {
            self.check_kernel_log();
        }
    }
}

/// The exit status and output of a script that ran in the VM.
pub struct ScriptOutput {
    script: String,
    pub status: i32,
    pub stdout: String,
    pub stderr: String,
}

impl fmt::Display for ScriptOutput {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self {
            script,
            status,
            stdout,
            stderr,
        } = self;
        write!(
            f,
            "{script}\nexit status {status}\n-- stdout\n{stdout}\n-- stderr\n{stderr}"
        )
    }
}

impl ScriptOutput {
    #[track_caller]
    pub fn exits(self, status: i32) -> Self {
        assert_eq!(self.status, status, "{self}");
        self
    }

    /// Asserts that stdout contains the text.
    #[track_caller]
    pub fn prints(self, text: &str) -> Self {
        assert!(self.stdout.contains(text), "stdout lacks:\n{text}\n{self}");
        self
    }

    #[track_caller]
    pub fn json(&self) -> Value {
        serde_json::from_str(&self.stdout).unwrap_or_else(|error| panic!("{error}\n{self}"))
    }
}
