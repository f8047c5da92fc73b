//! Tests of a daemon that is killed, and of a driver that hangs.

use crate::host::{DRIVER_PARAMETERS, MIG_GPU, NO_POLLING, REFERENCE, REFERENCE_VGPUS, SLICED_GPU};
use crate::host::{gpu, identities, parents_and_types, problem};
use crate::machine::TestVm;

impl TestVm {
    fn stall_on(&self, vf: &str) {
        self.sh(&format!("echo {vf} >{DRIVER_PARAMETERS}/stall_on"));
    }

    fn wait_until_stalled(&self) {
        self.wait_for(&format!("grep Y {DRIVER_PARAMETERS}/stalled"));
    }
}

#[test]
fn a_daemon_killed_in_the_middle_of_an_apply_is_restarted_and_converges() {
    let machine = TestVm::boot();
    machine.install();
    machine.stall_on("0000:17:00.3");
    machine.configure(&format!("{REFERENCE}{NO_POLLING}"));
    machine.sh("systemctl reload --no-block vgpuctl");
    machine.wait_until_stalled();
    let mut created = machine.mdevs();
    created.retain(|parent, _| parent.starts_with("0000:17"));
    assert!((1..4).contains(&created.len()), "{created:#?}");

    let killed_pid = machine.unit_property("MainPID");
    machine.sh(&format!("kill -9 {killed_pid}"));
    // The next daemon finds the old worker still in the kernel.
    machine.wait_for(&format!(
        "systemctl show --value --property MainPID vgpuctl | grep -vx -e 0 -e {killed_pid}"
    ));
    machine.stall_on("none");

    machine.wait_for("systemctl is-active vgpuctl");
    machine.wait_until_converged();
    let mdevs = machine.mdevs();
    assert_eq!(parents_and_types(&mdevs), REFERENCE_VGPUS);
    assert!(
        created.iter().all(|(parent, mdev)| mdevs[parent] == *mdev),
        "{created:#?} became {mdevs:#?}"
    );
    assert_eq!(machine.unit_property("NRestarts"), "1");
    machine.assert_nothing_is_stuck();
}

#[test]
fn a_hung_gpu_holds_up_neither_the_watchdog_nor_the_boot_nor_the_other_gpu() {
    let (mut machine, mdevs) = TestVm::boot_reference("[host]\ndeadline = \"40s\"");
    machine.write(
        "/etc/systemd/system/vgpuctl.service.d/watchdog.conf",
        "[Service]\nWatchdogSec=15",
    );
    machine.sh("systemctl daemon-reload; systemctl restart vgpuctl");

    // The daemon waits out the deadline, which is more than twice the watchdog's.
    machine.stall_on("0000:65:00.2");
    machine.remove_by_hand(&mdevs["0000:65:00.2"]);
    machine.wait_until_stalled();
    machine.wait_for_journal_entry(&format!("GPU={SLICED_GPU} CODE=gpu-hung"));
    assert_eq!(machine.unit_property("NRestarts"), "0");
    machine.stall_on("none");
    machine.wait_for_mdevs(&mdevs);

    machine.write(
        "/etc/modprobe.d/nvidia.conf",
        "options nvidia stall_on=0000:65:00.1",
    );
    machine.reboot();
    machine.wait_until_stalled();
    assert_eq!(identities(&machine.mdevs()), identities(&mdevs)[..4]);
    machine.wait_for("vgpuctl status --json | grep gpu-hung");
    let status = machine.status();
    assert_eq!(gpu(&status, MIG_GPU)["state"], "converged");
    assert_eq!(gpu(&status, SLICED_GPU)["state"], "failed");
    problem(&status, "gpu-hung");

    machine.remove_by_hand(&mdevs["0000:17:00.1"]);
    machine.wait_for(&format!(
        "test -e /sys/bus/mdev/devices/{}/mdev_type",
        mdevs["0000:17:00.1"].uuid
    ));
    assert_eq!(machine.unit_property("NRestarts"), "0");

    machine.sh("systemctl stop vgpuctl");
    assert_eq!(
        (
            machine.unit_property("ActiveState"),
            machine.unit_property("Result")
        ),
        ("inactive".into(), "success".into())
    );
    machine.wait_until_stalled();
}
