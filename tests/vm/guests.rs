//! Devices that are held or claimed, and the other tools that see them.

use crate::host::{NO_POLLING, SLICED_GPU, domain, gpu, kinds, retyped};
use crate::machine::Machine;

#[test]
fn a_held_device_is_not_retyped_until_its_guest_leaves() {
    let (machine, mdevs) = Machine::reference(NO_POLLING);
    let held = &mdevs["0000:65:00.2"];
    let refusal = || {
        let report = machine.run("vgpuctl apply --json").exits(3).json();
        assert_eq!(gpu(&report, SLICED_GPU)["state"], "blocked");
        machine.run("systemctl reload vgpuctl").exits(1);
        assert_eq!(machine.mdevs(), mdevs);
        machine.assert_nothing_is_stuck();
        gpu(&report, SLICED_GPU)["problems"].to_string()
    };

    let holder = machine.hold_mdev(held, "keep-group", "render-1");
    machine.configure(&format!("{}{NO_POLLING}", retyped()));
    let said = refusal();
    assert!(
        said.contains("render-1") && said.contains(&held.uuid),
        "{said}"
    );
    assert_eq!(
        gpu(&machine.status(), SLICED_GPU)["vgpus"][1]["use"],
        "held"
    );
    machine.wait_for_entry(&format!(
        "GPU={SLICED_GPU} VGPU={} GUEST=render-1",
        held.uuid
    ));
    machine.end(&holder);

    // Now /proc shows that each has some device, and not which.
    let holder = machine.hold_mdev(held, "close-group", "render-2");
    let bystander = machine.hold_mdev(&mdevs["0000:17:00.1"], "close-group", "render-3");
    let said = refusal();
    assert!(
        said.contains("render-2") && said.contains("render-3"),
        "{said}"
    );
    machine.end(&bystander);

    // A guest that leaves sends no event, so this takes the poll.
    machine.configure(&format!(
        "{}[daemon]\npoll = \"2s\"\nsettle = \"1s\"",
        retyped()
    ));
    refusal();
    machine.end(&holder);
    machine.wait_until_converged();
    assert_eq!(
        kinds(&machine.mdevs())[4..],
        [
            ("0000:65:00.1", "nvidia-696"),
            ("0000:65:00.2", "nvidia-696")
        ]
    );
    machine.assert_nothing_is_stuck();
}

#[test]
fn mdevctl_and_libvirt_see_the_devices_and_a_domain_is_a_claim() {
    let (machine, mdevs) = Machine::reference(NO_POLLING);
    let (running, defined) = (
        machine.sh("mdevctl list"),
        machine.sh("mdevctl list --defined"),
    );
    for (parent, mdev) in &mdevs {
        let line = format!("{} {parent} {}", mdev.uuid, mdev.kind);
        assert!(
            running.contains(&line) && defined.contains(&line),
            "{line}\n{running}\n{defined}"
        );
        let name = format!("mdev_{}_{parent}", mdev.uuid).replace(['-', ':', '.'], "_");
        machine.wait_for(&format!("virsh nodedev-list --cap mdev | grep -x {name}"));
    }

    machine.write(
        "/root/domain.xml",
        &domain("render-1", &mdevs["0000:65:00.1"]),
    );
    machine.sh("virsh define /root/domain.xml");
    let status = machine.status();
    let claimed = &gpu(&status, SLICED_GPU)["vgpus"][0];
    assert_eq!(claimed["use"], "claimed");
    assert_eq!(
        claimed["guests"][0]["uuid"],
        machine.sh("virsh domuuid render-1")
    );

    machine.configure(&retyped());
    machine
        .run("vgpuctl apply --json")
        .exits(3)
        .prints("render-1");
    assert_eq!(machine.mdevs(), mdevs);

    machine.sh("virsh undefine render-1");
    machine.reload(&retyped());
    assert_eq!(machine.mdevs()["0000:65:00.1"].kind, "nvidia-696");
}
