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

#[test]
fn a_queued_request_starts_its_guest_unattended_is_extended_and_expires_and_the_next_guest_starts()
{
    let machine = TestVm::boot();
    machine.sh("groupadd ml; useradd --groups ml alice; useradd --groups ml bob");
    machine.write("/usr/bin/emulator", include_str!("guest/emulator"));
    machine.write(
        "/etc/libvirt/qemu.conf",
        "user = \"root\"\nsecurity_driver = \"none\"\nnamespaces = []\n",
    );
    machine.sh("chmod +x /usr/bin/emulator; systemctl try-restart libvirtd");
    // One name would be an option of virsh's, if it were not kept from that.
    for name in ["--alice vm", "bob-vm"] {
        let domain = format!(
            "<domain type='qemu'><name>{name}</name><memory>32768</memory><os><type>hvm</type></os>
             <devices><emulator>/usr/bin/emulator</emulator></devices></domain>"
        );
        machine.write("/root/domain.xml", &domain);
        machine.sh("virsh define /root/domain.xml");
    }
    let one_gpu = POOL.replace("match.model = '*'", "gpus = ['0000:17:00.0']");
    machine.configure(&format!(
        r#"{NO_POLLING}{one_gpu}start = ['/usr/share/vgpuctl/start-guest']
        guests = {{ alice = ['--alice vm', 'absent'], bob = ['bob-vm'] }}
        notify = 'echo "$VGPUCTL_OWNER $VGPUCTL_EVENT" >>/run/notices'
        notify_at_start = true"#
    ));
    machine.install();
    machine.wait_for("vgpuctl pool devices | grep A100D");
    let create = |user: &str, options: &str| {
        machine.vgpuctl_as(
            user,
            &format!("request create --size 2 --type A100D-40C {options}"),
        )
    };
    let running = || machine.sh("virsh list --name");
    let users_of = |id: u32| {
        let request = machine
            .run(&format!("vgpuctl request show {id} --json"))
            .json();
        let devices = request["devices"].as_array().unwrap().iter();
        Vec::from_iter(
            devices.map(|device| format!("{} {}", device["use"], device["guests"][0]["name"])),
        )
    };

    problem(
        &create("alice", "--duration 1h --guest bob-vm")
            .exits(1)
            .json(),
        "forbidden",
    );
    create("alice", "--duration 1h --guest absent --wait")
        .exits(1)
        .prints("libvirt has no guest absent");
    machine.sh("vgpuctl request create --size 2 --type A100D-40C --duration 1h --wait");
    create("alice", "--duration 45s '--guest=--alice vm'")
        .exits(0)
        .prints("queued");
    assert_eq!(running(), "");

    machine.sh("vgpuctl request release 2");
    machine.vgpuctl_as("alice", "request wait 3").exits(0);
    let extended = machine
        .vgpuctl_as("alice", "request extend 3 --duration 20s")
        .exits(0)
        .json();
    assert_eq!(extended["duration_seconds"], 65);
    assert_eq!(running(), "--alice vm");
    assert_eq!(users_of(3), [r#""held" "--alice vm""#; 2]);

    create("bob", "--duration 1h --guest bob-vm")
        .exits(0)
        .prints("queued");
    problem(
        &machine
            .vgpuctl_as("alice", "request extend 3 --duration 1h")
            .exits(1)
            .json(),
        "reserved-for-queue",
    );
    // This guest has no system that could shut down, so it is stopped by force.
    machine.wait_for("vgpuctl request show 3 | grep expired");
    machine.vgpuctl_as("bob", "request wait 4").exits(0);
    assert_eq!(running(), "bob-vm");
    assert_eq!(users_of(4), [r#""held" "bob-vm""#; 2]);
    assert!(
        !machine
            .sh("virsh dumpxml --domain='--alice vm'")
            .contains("hostdev")
    );
    machine.wait_for("grep 'bob started' /run/notices");
    assert_eq!(
        machine.sh("cat /run/notices"),
        "alice ending\nroot started\nalice started\nalice ending\nbob started"
    );

    let usage = machine.vgpuctl_as("alice", "usage").exits(0).json();
    let rows = usage["rows"].as_array().unwrap();
    let own = rows.iter().find(|row| row["user"] == "alice").unwrap();
    assert!(
        rows.len() == 2 && own["device_seconds"].as_f64().unwrap() > 130.0,
        "{usage}"
    );

    // Another user gets nothing from a console, even with its link.
    machine.sh("setpriv --reuid bob --regid nogroup --clear-groups vgpuctl console --port 8800 >/run/link 2>/dev/null &");
    machine.wait_for("grep code= /run/link");
    let exchange_as = |user: &str| {
        machine.sh(&format!(
r#"setpriv --reuid {user} --regid nogroup --clear-groups python3 -c "import http.client
console = http.client.HTTPConnection('127.0.0.1', 8800)
console.request('POST', '/console/session', headers={{'Authorization': 'Bearer $(cut -d= -f2 /run/link)'}})
print(console.getresponse().read().decode())""#
        ))
    };
    assert!(exchange_as("alice").contains("another user's"));
    assert!(exchange_as("bob").contains("token"));

    // The commands that `drain` prints free the GPU: the release of a hold, and the detachment from a partition's guest.
    let last_command = || {
        let drain = machine
            .run("vgpuctl drain 0000:17:00.0 --json")
            .exits(3)
            .json();
        let users = drain["users"].as_array().unwrap();
        users.last().unwrap()["command"]
            .as_str()
            .unwrap()
            .to_owned()
    };
    assert_eq!(last_command(), "vgpuctl request release 4");
    machine
        .sh("virsh destroy bob-vm; vgpuctl request release 4; vgpuctl drain 0000:17:00.0 --wait");
    machine.sh(
        "vgpuctl uncordon 0000:17:00.0; vgpuctl partition create render --type A100D-40C
        vgpuctl partition config render | virsh attach-device --config bob-vm /dev/stdin",
    );
    machine.sh(&last_command());
    machine.sh(&last_command());
    machine.sh("vgpuctl drain 0000:17:00.0 --wait");
}
