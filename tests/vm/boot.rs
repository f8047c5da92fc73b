//! Tests of boots and reloads.

use crate::host::{
    MIG_GPU, MdevsByParent, NO_POLLING, REFERENCE, SLICED_GPU, gpu, identities, parents_and_types,
    retyped_config,
};
use crate::machine::TestVm;

#[track_caller]
fn assert_up_before_later_units(machine: &TestVm, mdevs: &MdevsByParent) {
    let mut uuids: Vec<&str> = mdevs.values().map(|mdev| mdev.uuid.as_str()).collect();
    uuids.sort_unstable();
    assert_eq!(machine.sh("cat /run/seen-by-tenant"), uuids.join("\n"));
    assert_eq!(machine.sh("cat /run/seen-by-docker"), uuids.join("\n"));
    assert_eq!(machine.sh("cat /run/seen-by-dcgm"), uuids.join("\n"));
    assert_eq!(identities(&machine.mdevs()), identities(mdevs));
}

#[test]
fn the_reference_layout_is_up_before_later_units_start_and_keeps_its_uuids() {
    let (mut machine, mdevs) = TestVm::boot_reference("");
    assert!(
        machine
            .unit_property("After")
            .contains("nvidia-fabricmanager.service")
    );
    assert!(
        machine
            .unit_property("Before")
            .contains("nvidia-gpu-reset.target")
    );
    machine.sh("mkdir -p /usr/share/nvidia/nvswitch
        echo FABRIC_MODE=2 >/usr/share/nvidia/nvswitch/fabricmanager.cfg");
    machine.reboot();
    assert_up_before_later_units(&machine, &mdevs);
    machine.wait_for("cmp /run/seen-by-tenant /run/seen-by-fabric-manager");
    machine.sh("vgpuctl status --check");
    let status = machine.status();
    let instances = gpu(&status, MIG_GPU)["mig_instances"].as_array().unwrap();
    let profiles: Vec<_> = instances
        .iter()
        .map(|instance| &instance["profile"])
        .collect();
    assert_eq!(profiles, ["2g.20gb", "2g.20gb", "2g.20gb", "1g.10gb"]);
    machine.wait_for("systemctl show --property StatusText vgpuctl | grep '2 converged'");
    assert_eq!(machine.unit_property("NRestarts"), "0");
}

#[test]
fn a_reload_changes_only_the_difference_and_a_broken_file_costs_no_device() {
    let (mut machine, before) = TestVm::boot_reference(NO_POLLING);
    let daemon_pid = machine.unit_property("MainPID");

    // First a whole GPU changes, then one MIG instance.
    machine.reload(&retyped_config());
    let after = machine.mdevs();
    assert_eq!(
        parents_and_types(&after)[4..],
        [
            ("0000:65:00.1", "nvidia-696"),
            ("0000:65:00.2", "nvidia-696")
        ]
    );
    assert!(
        after.iter().take(4).eq(before.iter().take(4)),
        "{before:#?} became {after:#?}"
    );
    machine.wait_for_journal_entry(&format!(
        "GPU={SLICED_GPU} VGPU={}",
        after["0000:65:00.1"].uuid
    ));

    machine.reload(
        &retyped_config()
            .replace("\"1g.10gb\"", "\"1g.20gb\"")
            .replace("nvidia-699", "nvidia-1054"),
    );
    let last = machine.mdevs();
    let changed: Vec<_> = last
        .iter()
        .filter(|(parent, mdev)| after[*parent] != **mdev)
        .collect();
    assert!(
        matches!(changed[..], [(_, mdev)] if mdev.vgpu_type == "nvidia-1054"),
        "{changed:#?}"
    );
    assert_eq!(last.len(), 6);

    machine.configure(&REFERENCE.replace("]]", "]"));
    machine.run("systemctl reload vgpuctl").exits(1);
    machine.wait_for("journalctl -b -u vgpuctl | grep -F /etc/vgpuctl/config.toml:");
    assert_eq!(machine.mdevs(), last);
    assert_eq!(
        (
            machine.unit_property("ActiveState"),
            machine.unit_property("MainPID")
        ),
        ("active".into(), daemon_pid)
    );

    machine.reboot();
    assert_up_before_later_units(&machine, &last);
    machine.sh("systemctl is-active vgpuctl-passthrough");
}
