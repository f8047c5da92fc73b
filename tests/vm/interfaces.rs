//! Tests of vendor VFIO and passthrough, under the unit's sandbox.

use crate::host::{MIG_GPU, NO_POLLING, REFERENCE, REFERENCE_VGPUS, SLICED_GPU};
use crate::host::{domain_xml, gpu, parents_and_types, problem, retyped_config};
use crate::machine::TestVm;

const DEVICES: &str = "/sys/bus/pci/devices";

/// vgpuctl reads the versions from libvirt's files. They must be those that the programs print.
fn assert_doctor_finds_the_real_versions(machine: &TestVm) {
    let version_of = |program: &str| {
        machine.sh(&format!(
            "{program} --version | grep -oE '[0-9]+(\\.[0-9]+){{2}}' | sed -n 1p"
        ))
    };
    machine.sh("virsh capabilities >/dev/null");
    machine.write(
        "/root/migratable.toml",
        &format!("{REFERENCE}[nova]\nlive_migratable = true"),
    );
    machine
        .run("vgpuctl --config /root/migratable.toml doctor")
        .prints(&format!("libvirt {}", version_of("virsh")))
        .prints(&format!("QEMU {}", version_of("qemu-system-x86_64")));
}

#[test]
fn a_driver_that_moves_to_vendor_vfio_is_reported_and_served() {
    let (machine, mdevs) = TestVm::boot_reference(NO_POLLING);
    machine.write(
        "/etc/libvirt/qemu/desk-1.xml",
        &domain_xml("desk-1", &mdevs["0000:17:00.1"]),
    );
    let types = format!(
        "cat {DEVICES}/0000:{{17:00.{{1..4}},65:00.{{1,2}}}}/nvidia/current_vgpu_type | xargs"
    );

    machine.unload_driver();
    machine.sh("modprobe nvidia vendor_vfio=1");
    machine.wait_for(&format!("{types} | grep -x '700 700 700 699 697 697'"));
    machine.wait_for_journal_entry(&format!("GPU={MIG_GPU} CODE=interface-changed"));
    machine.wait_for_journal_entry("VGPU=0000:17:00.1 GUEST=desk-1 CODE=interface-changed");
    machine.wait_for_journal_entry(&format!("GPU={SLICED_GPU} VGPU=0000:65:00.2"));
    machine.wait_until_converged();
    let status = machine.status();
    problem(&status, "interface-changed");
    assert!(gpu(&status, SLICED_GPU)["vgpus"][0]["uuid"].is_null());
    assert_doctor_finds_the_real_versions(&machine);

    let holder = machine.hold(&format!("{DEVICES}/0000:65:00.2"), "keep-group", "render-1");
    machine.configure(&retyped_config());
    machine
        .run("vgpuctl apply --json")
        .exits(3)
        .prints("render-1");
    assert_eq!(machine.sh(&types), "700 700 700 699 697 697");
    machine.stop_process(&holder);
    machine.reload(&retyped_config());
    assert_eq!(machine.sh(&types), "700 700 700 699 696 696");

    // A return to mdevs gives the guests their UUIDs again.
    machine.reload(&format!("{REFERENCE}{NO_POLLING}"));
    machine.unload_driver();
    machine.sh("modprobe nvidia");
    machine.wait_for_mdevs(&mdevs);
    machine
        .run("vgpuctl status --json")
        .exits(0)
        .prints("from vendor VFIO to mdevs");
    machine.assert_nothing_is_stuck();
}

#[test]
fn a_gpu_goes_to_vfio_pci_and_comes_back_once_its_guest_has_left() {
    let (machine, before) = TestVm::boot_reference(NO_POLLING);
    let driver = || machine.sh(&format!("basename $(readlink {DEVICES}/{MIG_GPU}/driver)"));
    machine.run("test -e /sys/module/vfio_pci").exits(1);

    machine.reload(include_str!("../../config/passthrough.toml"));
    assert_eq!(driver(), "vfio-pci");
    assert!(machine.mdevs().iter().eq(before.iter().skip(4)));

    let holder = machine.hold(&format!("{DEVICES}/{MIG_GPU}"), "keep-group", "whole-1");
    machine.configure(REFERENCE);
    machine
        .run("vgpuctl apply --json")
        .exits(3)
        .prints("whole-1");
    assert_eq!(driver(), "vfio-pci");

    machine.stop_process(&holder);
    machine.reload(REFERENCE);
    assert_eq!(driver(), "nvidia");
    assert_eq!(parents_and_types(&machine.mdevs()), REFERENCE_VGPUS);
    machine.assert_nothing_is_stuck();
}
