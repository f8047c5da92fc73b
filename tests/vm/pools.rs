//! Tests of a pool on a real kernel, with real users, real libvirt, and the kernel's own log.

use crate::host::{DRIVER_PARAMETERS, GuestKernelMdev, NO_POLLING, identities, problem};
use crate::machine::TestVm;

const POOL: &str = "[[pools]]
name = 'lab'
match.model = '*'
groups = ['ml']
grace = 1
stop = ['/usr/share/vgpuctl/detach-guests']
";
/// This script stands in for a GPU reset, which loses the MIG instances as an unbind does.
const NVIDIA_SMI: &str = r#"#!/bin/sh -e
test ! -e "/sys/bus/pci/devices/$3/virtfn0"
echo "$3" >/sys/bus/pci/drivers/nvidia/unbind
echo "$3" >/sys/bus/pci/drivers/nvidia/bind
echo "$@" >>/run/resets
"#;

#[test]
fn a_partition_is_created_held_refused_a_reset_released_and_reset_under_the_same_uuids() {
    let mut machine = TestVm::boot();
    machine.sh("groupadd ml; useradd --groups ml alice; useradd --groups ml bob");
    machine.configure(&format!("{NO_POLLING}settle = '2s'\n{POOL}"));
    machine.install();
    machine.wait_for("vgpuctl pool devices | grep A100D");
    let create = "partition create render --type A100D-2-20C --size 2";
    problem(
        &machine.vgpuctl_as("nobody", create).exits(1).json(),
        "forbidden",
    );
    machine
        .vgpuctl_as("alice", create)
        .exits(0)
        .prints("PS_ACTIVE");
    problem(
        &machine
            .vgpuctl_as("bob", "partition remove render")
            .exits(2)
            .json(),
        "not-found",
    );
    let mdevs = machine.mdevs();
    let [held, other]: [&GuestKernelMdev; 2] = Vec::from_iter(mdevs.values()).try_into().unwrap();

    // vgpuctl finds a holder that has closed the VFIO group only by opening that group.
    for group in ["keep-group", "close-group"] {
        let holder = machine.hold_mdev(held, group, "render-1");
        for verb in ["reset render", "remove render --force"] {
            problem(
                &machine
                    .vgpuctl_as("alice", &format!("partition {verb}"))
                    .exits(3)
                    .json(),
                "device-held",
            );
        }
        assert_eq!(machine.mdevs(), mdevs);
        machine.assert_nothing_is_stuck();
        machine.stop_process(&holder);
    }
    machine
        .vgpuctl_as("alice", "partition reset render")
        .exits(0)
        .prints("PS_ACTIVE");
    let recreated = machine.mdevs();
    assert_eq!(identities(&recreated), identities(&mdevs));
    assert!(
        recreated
            .values()
            .zip(mdevs.values())
            .all(|(new, old)| new.inode != old.inode)
    );

    let wait_until_repaired = |resets: u32| {
        machine.wait_for(&format!(
            "vgpuctl partition status render >/run/status; grep 'render  active  (' /run/status; grep 'resets: {resets} of' /run/status"
        ));
        assert_eq!(identities(&machine.mdevs()), identities(&mdevs));
    };
    machine.remove_by_hand(other);
    wait_until_repaired(1);

    // The GPU is reset once its guest has gone, and no sooner. Neither event comes from udev.
    machine.write("/usr/bin/nvidia-smi", NVIDIA_SMI);
    machine.sh("chmod +x /usr/bin/nvidia-smi");
    let holder = machine.hold_mdev(held, "keep-group", "render-1");
    machine.sh(&format!(
        "echo '(PCI:0000:17:00): 119, pid=1, name=a, Timeout' >{DRIVER_PARAMETERS}/xid"
    ));
    machine.wait_for_journal_entry("CODE=gpu-failed GPU=0000:17:00.0");
    machine
        .run("vgpuctl status --check")
        .exits(1)
        .prints("Xid 119");
    machine.sh("test ! -e /run/resets");
    machine.stop_process(&holder);
    machine.wait_for("test -e /run/resets");
    machine.wait_for_mdevs(&mdevs);
    wait_until_repaired(1);
    assert_eq!(machine.sh("cat /run/resets"), "-r -i 0000:17:00.0");

    machine.reboot();
    machine.wait_for_mdevs(&mdevs);
}

#[test]
fn a_hold_ends_when_the_packaged_stop_action_has_detached_its_device() {
    let machine = TestVm::boot();
    machine.configure(&format!("{NO_POLLING}{POOL}"));
    machine.install();
    machine.wait_for("vgpuctl pool devices | grep A100D");
    machine.sh("vgpuctl request create --size 2 --type A100D-40C --duration 1h --wait");
    machine.write(
        "/root/domain.xml",
        "<domain type='qemu'><name>a b</name><memory>65536</memory><os><type>hvm</type></os></domain>",
    );
    machine.sh("virsh define /root/domain.xml
        vgpuctl partition config request-1 | sed '/<.hostdev>/q' | virsh attach-device --config 'a b' /dev/stdin");
    assert!(machine.sh("virsh dumpxml 'a b'").contains("hostdev"));

    machine.sh("vgpuctl request create --size 2 --duration 1h --priority high --may-evict --wait");
    assert_eq!(
        machine.run("vgpuctl request show 1 --json").json()["reason"],
        "evicted"
    );
    assert!(!machine.sh("virsh dumpxml 'a b'").contains("hostdev"));

    // The stop action also detaches a VF, which is how a guest names a vGPU under vendor VFIO.
    let address = "<address domain='0' bus='0x65' slot='0' function='2'/>";
    machine.write(
        "/root/vf.xml",
        &format!("<hostdev mode='subsystem' type='pci'><source>{address}</source></hostdev>"),
    );
    machine.sh("virsh attach-device --config 'a b' /root/vf.xml
        VGPUCTL_GUEST_UUIDS=$(virsh domuuid 'a b') VGPUCTL_DEVICES=0000:65:00.2 /usr/share/vgpuctl/detach-guests");
    assert!(!machine.sh("virsh dumpxml 'a b'").contains("hostdev"));
}
