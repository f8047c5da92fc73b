//! The daemon as a service, on a simulated host: repairs, pauses, and what systemd is told.

use std::os::unix::net::UnixDatagram;

use nix::sys::signal::Signal;

use crate::harness::{DEADLINE, Host, REFERENCE, checkout, codes, definition, run, states};
use crate::reference::{identities, mdev_identities};
use crate::running::{CONVERGED, Daemon};

pub struct Systemd(UnixDatagram);

impl Systemd {
    pub fn start(host: &Host) -> (Self, Daemon) {
        let socket = UnixDatagram::bind(host.path("notify")).unwrap();
        socket.set_read_timeout(Some(DEADLINE)).unwrap();
        let (plain, mut command) = (host.command("daemon"), host.program("sh"));
        command
            .env("NOTIFY_SOCKET", host.path("notify"))
            .env("WATCHDOG_USEC", "300000");
        command
            .args(["-c", "WATCHDOG_PID=$$ exec \"$0\" \"$@\""])
            .arg(plain.get_program())
            .args(plain.get_args());
        (Self(socket), Daemon::spawn(&mut command, ""))
    }

    /// A full socket would hold the daemon up.
    pub fn drain(self) {
        while self.0.recv(&mut [0; 4096]).is_ok() {}
    }

    /// Every line up to and with this one.
    pub fn until(&self, last: &str) -> Vec<String> {
        let (mut lines, mut buffer) = (Vec::new(), [0; 4096]);
        while !lines.iter().any(|line| line == last) {
            assert!(lines.len() < 2000, "no {last} in {lines:?}");
            let length = self.0.recv(&mut buffer).unwrap();
            lines.extend(
                String::from_utf8_lossy(&buffer[..length])
                    .lines()
                    .map(str::to_owned),
            );
        }
        lines
    }
}

#[test]
fn systemd_hears_of_each_step_and_then_of_readiness() {
    let host = Host::simulated("");
    host.configure(REFERENCE);
    let (systemd, daemon) = Systemd::start(&host);
    let lines = systemd.until("READY=1");
    assert!(
        lines.contains(&"STATUS=0000:17:00.0: turn MIG mode on".to_owned()),
        "{lines:?}"
    );
    assert!(lines.contains(&format!("STATUS={CONVERGED}")), "{lines:?}");
    systemd.until("WATCHDOG=1");
    let listener = std::thread::spawn(move || systemd.until("STOPPING=1"));
    daemon.stop(Signal::SIGTERM).exits(0);
    listener.join().unwrap();
}

#[test]
fn a_slow_gpu_holds_the_boot_only_until_the_deadline_and_starves_no_watchdog() {
    let host = Host::simulated("");
    host.configure(&format!("{REFERENCE}[daemon]\nboot_deadline = 1"));
    host.ok("sim fault delay 1h create-vgpu");
    let (systemd, _daemon) = Systemd::start(&host);
    assert!(
        !systemd
            .until("READY=1")
            .contains(&format!("STATUS={CONVERGED}"))
    );
    systemd.until("WATCHDOG=1");
}

#[test]
fn a_reloaded_driver_is_repaired_with_no_command() {
    let host = Host::reference();
    host.configure(&format!("{REFERENCE}[daemon]\npoll = '24h'"));
    let daemon = Daemon::start(&host, "", CONVERGED);
    host.ok("sim reload-driver");
    daemon.logs(CONVERGED);
    assert_eq!(identities(&host), mdev_identities());
}

#[test]
fn a_pause_shows_in_status_and_resume_restores() {
    let host = Host::reference();
    let daemon = Daemon::start(&host, "", CONVERGED);
    assert_eq!(host.json("pause", 0)["changed"], true);
    daemon.logs("paused");
    host.ok("sim reload-driver");
    assert_eq!(codes(&host.json("apply", 1)), ["paused"]);
    host.ok("status").prints("Paused");
    let status = host.json("status", 0);
    assert_eq!(
        (status["paused"].as_bool(), states(&status)),
        (Some(true), vec!["pending"; 2])
    );

    assert_eq!(states(&host.json("resume", 0)), ["converged"; 2]);
    assert_eq!(identities(&host), mdev_identities());
    host.ok("resume").prints("was not paused");
}

#[test]
fn a_pause_needs_no_daemon_and_ends_at_a_reboot() {
    let host = Host::reference();
    host.ok("pause");
    host.ok("resume").prints("No daemon is running");
    host.ok("pause");
    host.ok("sim reboot");
    assert_eq!(host.json("status", 0)["paused"], false);
}

/// The order that the package's generator gives vgpuctl.service for this host.
fn order_against_fabric_manager(host: &Host) -> String {
    let mut generator = host.program(
        checkout()
            .join("systemd/vgpuctl-generator")
            .to_str()
            .unwrap(),
    );
    generator.env(
        "FABRIC_MANAGER_CONFIG",
        host.path("usr/share/nvidia/nvswitch/fabricmanager.cfg"),
    );
    run(generator.arg(host.path("generated"))).exits(0);
    let drop_in =
        std::fs::read_to_string(host.path("generated/vgpuctl.service.d/vgpuctl-fabric.conf"));
    drop_in.unwrap().lines().last().unwrap().to_owned()
}

#[test]
fn for_vgpus_the_vfs_come_before_fabric_manager_and_otherwise_it_comes_first() {
    let host = Host::simulated("");
    host.configure(REFERENCE);
    assert!(!include_str!("../../systemd/vgpuctl.service").contains("fabricmanager"));
    assert_eq!(
        order_against_fabric_manager(&host),
        "After=nvidia-fabricmanager.service"
    );
    host.ok("sim set nvswitch --mode 0");
    assert_eq!(
        order_against_fabric_manager(&host),
        "After=nvidia-fabricmanager.service"
    );
    host.ok("sim set nvswitch --mode 2");
    assert_eq!(
        order_against_fabric_manager(&host),
        "Before=nvidia-fabricmanager.service"
    );

    host.ok("sim start-fabric-manager");
    host.run("apply")
        .exits(1)
        .says("Fabric Manager has the GPU open");
    host.ok("sim reboot");
    host.ok("apply");
    host.ok("sim start-fabric-manager");
    host.ok("sim start-guest on-mig --vgpu 0000:17:00.4");
    host.ok("sim load-guest on-mig");
    host.ok("sim start-guest sliced --vgpu 0000:65:00.4");
    host.run("sim load-guest sliced")
        .exits(1)
        .says("CUDA error 802");
    host.ok("sim activate-partition 0000:65:00.4");
    host.ok("sim load-guest sliced");
}

/// Reboots, and starts what comes before the daemon in Fabric Manager's mode 0.
fn boot_up_to_the_daemon(host: &Host) {
    let unit = include_str!("../../systemd/vgpuctl-passthrough.service");
    assert!(unit.contains("\nBefore=nvidia-fabricmanager.service"));
    let verb = unit
        .lines()
        .find_map(|line| line.strip_prefix("ExecStart=/usr/bin/vgpuctl "))
        .unwrap();
    host.ok("sim reboot");
    host.ok(verb);
    assert_eq!(states(&host.json("plan", 0)), ["converged", "pending"]);
    host.ok("sim start-fabric-manager");
}

#[test]
fn gpus_for_passthrough_and_no_others_are_set_up_before_fabric_manager() {
    let host =
        Host::simulated("--interface compute --gpu h100-80gb@17:00.0 --gpu h100-80gb@65:00.0");
    host.ok("sim set nvswitch --mode 0");
    order_against_fabric_manager(&host);
    let drop_in = host.path("generated/nvidia-fabricmanager.service.d/vgpuctl-fabric.conf");
    assert!(
        std::fs::read_to_string(drop_in)
            .unwrap()
            .ends_with("Wants=vgpuctl-passthrough.service\n")
    );

    let mig = definition("65:00.0", "mig_devices = { '3g.40gb' = 2 }");
    host.configure(&(definition("17:00.0", "passthrough = true") + &mig));
    host.ok("sim start-fabric-manager");
    host.run("apply --gpu 17:00.0")
        .exits(1)
        .says("leave it running, and reboot");
    for _boot in 0..2 {
        boot_up_to_the_daemon(&host);
        Daemon::start(&host, "", CONVERGED)
            .stop(Signal::SIGTERM)
            .exits(0);
    }

    // The last applied layout counts for a GPU that the config no longer names.
    host.configure(&mig);
    host.ok("sim reboot");
    host.ok("__pass-through");
    host.ok("sim start-fabric-manager");
    host.ok("sim read /sys/bus/pci/devices/0000:17:00.0/driver")
        .prints("vfio-pci");
}

#[test]
fn the_unit_for_passthrough_is_confined_as_the_daemon_is() {
    let daemon = include_str!("../../systemd/vgpuctl.service");
    let early = include_str!("../../systemd/vgpuctl-passthrough.service");
    let settings = daemon
        .lines()
        .skip_while(|line| !line.starts_with("KillMode="));
    for line in settings
        .take_while(|line| *line != "[Install]")
        .filter(|line| !line.starts_with('#'))
    {
        assert!(early.lines().any(|own| own == line), "{line}");
    }
}
