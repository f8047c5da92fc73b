//! Tests of devices that are held or claimed, and of the other tools that see them.

use crate::host::{NO_POLLING, SLICED_GPU, domain_xml, gpu, parents_and_types, retyped_config};
use crate::machine::TestVm;

#[test]
fn a_held_device_is_not_retyped_until_its_guest_leaves() {
    let (machine, mdevs) = TestVm::boot_reference(NO_POLLING);
    let held = &mdevs["0000:65:00.2"];
    let assert_blocked = || {
        let report = machine.run("vgpuctl apply --json").exits(3).json();
        assert_eq!(gpu(&report, SLICED_GPU)["state"], "blocked");
        machine.run("systemctl reload vgpuctl").exits(1);
        assert_eq!(machine.mdevs(), mdevs);
        machine.assert_nothing_is_stuck();
        gpu(&report, SLICED_GPU)["problems"].to_string()
    };

    let holder = machine.hold_mdev(held, "keep-group", "render-1");
    machine.configure(&format!("{}{NO_POLLING}", retyped_config()));
    let problems = assert_blocked();
    assert!(
        problems.contains("render-1") && problems.contains(&held.uuid),
        "{problems}"
    );
    assert_eq!(
        gpu(&machine.status(), SLICED_GPU)["vgpus"][1]["use"],
        "held"
    );
    machine.wait_for_journal_entry(&format!(
        "GPU={SLICED_GPU} VGPU={} GUEST=render-1",
        held.uuid
    ));
    machine.stop_process(&holder);

    // These holders close the VFIO group, so /proc shows that each has some device, but not which.
    let holder = machine.hold_mdev(held, "close-group", "render-2");
    let other_holder = machine.hold_mdev(&mdevs["0000:17:00.1"], "close-group", "render-3");
    let problems = assert_blocked();
    assert!(
        problems.contains("render-2") && problems.contains("render-3"),
        "{problems}"
    );
    machine.stop_process(&other_holder);

    // A guest that leaves sends no event, so only the poll notices it.
    machine.configure(&format!(
        "{}[daemon]\npoll = \"2s\"\nsettle = \"1s\"",
        retyped_config()
    ));
    assert_blocked();
    machine.stop_process(&holder);
    machine.wait_until_converged();
    assert_eq!(
        parents_and_types(&machine.mdevs())[4..],
        [
            ("0000:65:00.1", "nvidia-696"),
            ("0000:65:00.2", "nvidia-696")
        ]
    );
    machine.assert_nothing_is_stuck();
}

#[test]
fn mdevctl_and_libvirt_see_the_devices_and_a_domain_is_a_claim() {
    let (machine, mdevs) = TestVm::boot_reference(NO_POLLING);
    let running = machine.sh("mdevctl list");
    let defined = machine.sh("mdevctl list --defined");
    for (parent, mdev) in &mdevs {
        let line = format!("{} {parent} {}", mdev.uuid, mdev.vgpu_type);
        assert!(
            running.contains(&line) && defined.contains(&line),
            "{line}\n{running}\n{defined}"
        );
        let name = format!("mdev_{}_{parent}", mdev.uuid).replace(['-', ':', '.'], "_");
        machine.wait_for(&format!("virsh nodedev-list --cap mdev | grep -x {name}"));
    }

    machine.write(
        "/root/domain.xml",
        &domain_xml("render-1", &mdevs["0000:65:00.1"]),
    );
    machine.sh("virsh define /root/domain.xml");
    let status = machine.status();
    let claimed = &gpu(&status, SLICED_GPU)["vgpus"][0];
    assert_eq!(claimed["use"], "claimed");
    assert_eq!(
        claimed["guests"][0]["uuid"],
        machine.sh("virsh domuuid render-1")
    );

    machine.configure(&retyped_config());
    machine
        .run("vgpuctl apply --json")
        .exits(3)
        .prints("render-1");
    assert_eq!(machine.mdevs(), mdevs);

    machine.sh("virsh undefine render-1");
    machine.reload(&retyped_config());
    assert_eq!(machine.mdevs()["0000:65:00.1"].vgpu_type, "nvidia-696");
}
