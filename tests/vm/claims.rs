//! Tests of the files in which real libvirt names a device outside a domain's hostdevs.

use serde_json::Value;

use crate::host::{
    GuestKernelMdev, NO_POLLING, SLICED_GPU, domain_xml, gpu, problem, retyped_config,
};
use crate::machine::TestVm;

/// Gives the XML of a domain, with `devices` after the parts that every domain needs.
fn bare_domain_xml(name: &str, devices: &str) -> String {
    format!(
        "<domain type='qemu' xmlns:qemu='http://libvirt.org/schemas/domain/qemu/1.0'><name>{name}</name>
           <memory>32768</memory><os><type>hvm</type></os>
           <devices><controller type='usb' model='none'/><memballoon model='none'/></devices>{devices}</domain>"
    )
}

fn raw_arguments(mdev: &GuestKernelMdev) -> String {
    format!(
        "<qemu:commandline xmlns:qemu='http://libvirt.org/schemas/domain/qemu/1.0'><qemu:arg value='-device'/>\
         <qemu:arg value='vfio-pci,sysfsdev=/sys/bus/mdev/devices/{},display=off'/></qemu:commandline>",
        mdev.uuid
    )
}

fn claim_message(machine: &TestVm) -> Value {
    let report = machine.run("vgpuctl apply --json").exits(3).json();
    problem(&report, "device-claimed")["message"].clone()
}

#[test]
fn raw_arguments_and_save_images_claim_a_late_mount_is_unknown_and_a_snapshot_is_named() {
    let (machine, mdevs) = TestVm::boot_reference(NO_POLLING);
    let mdev = &mdevs["0000:65:00.1"];
    machine.configure(&format!("{}{NO_POLLING}", retyped_config()));

    machine.write(
        "/root/raw.xml",
        &bare_domain_xml("raw", &raw_arguments(mdev)),
    );
    machine.sh("virsh define /root/raw.xml");
    assert!(
        claim_message(&machine)
            .as_str()
            .unwrap()
            .ends_with("guest raw, which is shut off, claims it")
    );

    // An empty file system stands where the domains were, as a mount point does before its mount.
    machine.sh("mount -t tmpfs none /etc/libvirt/qemu");
    let report = machine.run("vgpuctl apply --json").exits(3).json();
    assert!(
        problem(&report, "claim-source-missing")["message"]
            .as_str()
            .unwrap()
            .contains("/etc/libvirt/qemu")
    );
    assert_eq!(
        gpu(&machine.status(), SLICED_GPU)["vgpus"][0]["guests"][0]["name"],
        "raw"
    );
    machine.sh("umount /etc/libvirt/qemu");

    // No VM boots on the stand-in's vGPU, so libvirt saves one without it, and then writes it into the image.
    machine.write("/root/saved.xml", &bare_domain_xml("saved", ""));
    machine.write("/root/arguments.xml", &raw_arguments(mdev));
    machine.sh("virsh define /root/saved.xml; virsh start --paused saved; virsh managedsave saved
        { virsh managedsave-dumpxml saved | grep -v '^</domain>'; cat /root/arguments.xml; echo '</domain>'; } >/root/image.xml
        virsh managedsave-define saved /root/image.xml
        virsh undefine raw");
    assert!(!machine.sh("virsh dumpxml saved").contains(&mdev.uuid));
    assert!(
        claim_message(&machine)
            .as_str()
            .unwrap()
            .ends_with("the save image of guest saved claims it")
    );
    assert_eq!(machine.mdevs(), mdevs);

    let uuid = machine.sh("virsh domuuid saved");
    let earlier =
        domain_xml("saved", mdev).replace("</name>", &format!("</name><uuid>{uuid}</uuid>"));
    let snapshot = format!(
        "<domainsnapshot><name>monday</name><state>shutoff</state><creationTime>1</creationTime>{earlier}</domainsnapshot>"
    );
    machine.write("/root/snapshot.xml", &snapshot);
    machine.sh(
        "virsh snapshot-create saved /root/snapshot.xml --redefine; virsh managedsave-remove saved",
    );
    let report = machine.run("vgpuctl apply --json").exits(0).json();
    let warning = problem(&report, "snapshot-affected")["message"]
        .as_str()
        .unwrap();
    assert!(
        warning.starts_with("the snapshot monday of guest saved") && warning.contains(&mdev.uuid),
        "{warning}"
    );
    assert_eq!(machine.mdevs()["0000:65:00.1"].vgpu_type, "nvidia-696");
}
