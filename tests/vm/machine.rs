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

/// Only turns a hang into a failure. It is longer than the agent gives a script.
const DEADLINE: Duration = Duration::from_secs(300);
const POLL_INTERVAL: Duration = Duration::from_millis(500);

#[derive(Clone, Copy)]
pub struct Hardware {
    /// One GPU on each.
    pub buses: &'static [u8],
    pub vfs: u32,
}

/// A file that `prepare.sh` has made.
pub fn rig(relative: &str) -> PathBuf {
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
        .arg(rig("initramfs/vmlinuz"));
    let ran = trial.stdin(Stdio::null()).output().unwrap();
    let works = ran.status.success()
        && String::from_utf8_lossy(&ran.stdout).contains("Unable to mount root");
    // Past the test runner, which would keep it from being seen.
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

/// One boot.
struct Qemu {
    process: Child,
    /// What the agent sends, split at each NUL.
    fields: Receiver<String>,
}

impl Qemu {
    fn start(dir: &Path, Hardware { buses, vfs }: Hardware) -> Self {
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
            let (expander, queues, interrupts) = (bus - 1, 2 * vfs, vfs);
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
        // QEMU must not outlive a test run that is killed.
        let mut process = Command::new("setpriv")
            .args(["--pdeathsig", "KILL", "qemu-system-x86_64"])
            .args(options.split_whitespace())
            // Without random addresses, an emulator reuses what it has translated for each new process.
.args([ "-append", "console=ttyS0 quiet intel_iommu=on mitigations=off norandmaps no_timer_check panic=-1",
            ])
            .current_dir(dir)
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .stderr(File::create(dir.join("qemu-errors")).unwrap())
            .spawn()
            .unwrap();
        let (output, (sender, fields)) = (
            BufReader::new(process.stdout.take().unwrap()),
            mpsc::channel(),
        );
        thread::spawn(move || {
            let mut fields = output.split(0).map_while(Result::ok);
            fields.try_for_each(|field| sender.send(String::from_utf8_lossy(&field).into_owned()))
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

    fn ask(&self, script: &str) -> Option<Ran> {
        self.send(script)?;
        let next = || self.fields.recv_timeout(DEADLINE).ok();
        Some(Ran {
            script: script.to_owned(),
            status: next()?.parse().ok()?,
            stdout: next()?,
            stderr: next()?,
        })
    }
}

impl Drop for Qemu {
    fn drop(&mut self) {
        _ = self.process.kill();
        _ = self.process.wait();
    }
}

pub struct Machine {
    qemu: Qemu,
    dir: TempDir,
    hardware: Hardware,
    /// Each script is printed with the time since then.
    logged_since: Option<Instant>,
}

impl Machine {
    /// The simulator's reference host.
    pub fn boot() -> Self {
        Self::boot_on(
            Hardware {
                buses: &[0x17, 0x65],
                vfs: 20,
            },
            Some(Instant::now()),
        )
    }

    /// A fresh disk, with the driver loaded and without vgpuctl.
    pub fn boot_on(hardware: Hardware, logged_since: Option<Instant>) -> Self {
        let dir = TempDir::new_in(rig("machines")).unwrap();
        let mut copy = Command::new("cp");
        copy.args(["--sparse=always", "--reflink=auto"])
            .arg(rig("debian/disk.img"))
            .arg(dir.path());
        assert!(copy.status().unwrap().success());
        // Short names keep the checkout's path, with its spaces and commas, out of QEMU's options.
        for target in ["initramfs/vmlinuz", "initramfs/initramfs", "share"].map(rig) {
            std::os::unix::fs::symlink(&target, dir.path().join(target.file_name().unwrap()))
                .unwrap();
        }
        let machine = Self {
            qemu: Qemu::start(dir.path(), hardware),
            dir,
            hardware,
            logged_since,
        };
        machine.finish_boot();
        machine
    }

    /// QEMU is started anew, which is several times quicker than a reset under emulation.
    pub fn reboot(&mut self) {
        self.check_kernel_log();
        self.qemu.send("systemctl poweroff").unwrap();
        loop {
            match self.qemu.fields.recv_timeout(DEADLINE) {
                Ok(_) => {}
                Err(RecvTimeoutError::Disconnected) => break,
                Err(RecvTimeoutError::Timeout) => panic!("the guest did not power off"),
            }
        }
        self.qemu.process.wait().unwrap();
        self.qemu = Qemu::start(self.dir.path(), self.hardware);
        self.finish_boot();
    }

    fn finish_boot(&self) {
        // With cloud-init, the agent is late and so is the rest. Each gets its own deadline.
        self.sh("true");
        self.run("systemctl is-system-running --wait").exits(0);
        self.sh("mkdir -p /share; mount -t 9p -o ro,trans=virtio,msize=512000 share /share");
    }

    /// Runs a bash script as root, under `-e` and `pipefail`.
    #[track_caller]
    pub fn run(&self, script: &str) -> Ran {
        let Some(ran) = self.qemu.ask(script) else {
            panic!("the guest did not answer: {script}")
        };
        if let Some(start) = self.logged_since {
            let first_line = script.lines().next().unwrap_or_default();
            println!(
                "[{:5.1}] exit {}: {first_line}",
                start.elapsed().as_secs_f32(),
                ran.status
            );
        }
        ran
    }

    /// What a script that must succeed prints, less the last newline.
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
        let until = Instant::now() + DEADLINE;
        loop {
            let ran = self.run(script);
            if ran.status == 0 {
                return;
            }
            assert!(Instant::now() < until, "waited in vain for:\n{ran}");
            thread::sleep(POLL_INTERVAL);
        }
    }

    fn check_kernel_log(&self) {
        let complaints = self.sh("dmesg | sed -nE '/nvml: misuse|BUG:|WARNING:|Oops/p'");
        assert_eq!(complaints, "", "the kernel or the NVML stand-in complained");
    }
}

impl Drop for Machine {
    fn drop(&mut self) {
        let report = || {
            let script = "journalctl --no-pager --no-hostname -o short-monotonic | grep -v ' kernel: pci ' |
                          tail -n 300; systemctl --failed; ps -eo pid,stat,wchan:20,args | grep -v '\\[.*]$'";
            let journal = self
                .qemu
                .ask(script)
                .map_or_else(|| "no answer".to_owned(), |ran| ran.stdout);
            let file = |name| fs::read_to_string(self.dir.path().join(name)).unwrap_or_default();
            eprintln!(
                "-- journal\n{journal}\n-- console\n{}{}",
                file("console"),
                file("qemu-errors")
            );
        };
        if thread::panicking() {
            report();
        } else {
            self.check_kernel_log();
        }
    }
}

/// A script that has ended.
pub struct Ran {
    script: String,
    pub status: i32,
    pub stdout: String,
    pub stderr: String,
}

impl fmt::Display for Ran {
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

impl Ran {
    #[track_caller]
    pub fn exits(self, status: i32) -> Self {
        assert_eq!(self.status, status, "{self}");
        self
    }

    /// Finds the text on stdout.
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
