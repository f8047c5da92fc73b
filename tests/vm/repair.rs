//! Tests of the repairs that the daemon makes by itself, and of pausing them.

use crate::host::{MIG_GPU, NO_POLLING, gpu, problem};
use crate::machine::TestVm;

#[test]
fn a_removed_device_a_reloaded_driver_and_a_late_one_are_repaired_with_no_command() {
    let (mut machine, mdevs) = TestVm::boot_reference(NO_POLLING);

    let removed = &mdevs["0000:17:00.2"];
    machine.remove_by_hand(removed);
    machine.wait_for_mdevs(&mdevs);
    let after = machine.mdevs();
    let remade: Vec<&String> = mdevs
        .keys()
        .filter(|parent| after[*parent] != mdevs[*parent])
        .collect();
    assert_eq!(remade, ["0000:17:00.2"]);
    machine.wait_for_journal_entry(&format!("GPU={MIG_GPU} VGPU={}", removed.uuid));

    machine.unload_driver();
    assert!(machine.mdevs().is_empty());
    machine.wait_for("systemctl show --property StatusText vgpuctl | grep '2 failed'");
    machine.sh("modprobe nvidia");
    machine.wait_for_mdevs(&mdevs);
    assert_eq!(machine.unit_property("NRestarts"), "0");

    // The boot goes on without the driver. These units would fail with no mdev bus to list.
    machine.sh("rm /etc/modules-load.d/nvidia.conf");
    for unit in ["docker", "tenant", "nvidia-dcgm", "nvidia-fabricmanager"] {
        machine.sh(&format!("rm /etc/systemd/system/*.wants/{unit}.service"));
    }
    machine.write(
        "/etc/vgpuctl/config.d/boot.toml",
        "[daemon]\nboot_deadline = \"2s\"",
    );
    machine.reboot();
    assert_eq!(machine.unit_property("ActiveState"), "active");
    assert!(machine.mdevs().is_empty());
    machine.sh("modprobe nvidia");
    machine.wait_for_mdevs(&mdevs);
}

#[test]
fn a_pause_outlasts_a_driver_upgrade_and_a_restart_but_not_a_reboot() {
    let (mut machine, mdevs) = TestVm::boot_reference(NO_POLLING);

    machine.sh("vgpuctl pause");
    machine.unload_driver();
    machine.sh("modprobe nvidia; udevadm settle");
    // The apply and the restart each return only after a run that would have repaired the GPUs.
    problem(
        &machine.run("vgpuctl apply --json").exits(1).json(),
        "paused",
    );
    machine.sh("systemctl restart vgpuctl");
    assert_eq!(machine.status()["paused"], true);
    machine
        .run("vgpuctl status")
        .exits(0)
        .prints("vgpuctl resume");
    assert_eq!(machine.unit_property("StatusText"), "paused");
    assert_eq!(
        machine.sh("cat /sys/bus/pci/drivers/nvidia/0*/sriov_numvfs"),
        "0\n0"
    );
    assert_eq!(
        gpu(&machine.status(), MIG_GPU)["mig_instances"],
        serde_json::json!([])
    );

    machine.sh("vgpuctl resume");
    machine.wait_for_mdevs(&mdevs);
    assert_ne!(machine.status()["paused"], true);

    machine.sh("vgpuctl pause");
    machine.reboot();
    assert_ne!(machine.status()["paused"], true);
    machine.sh("vgpuctl status --check");
}
