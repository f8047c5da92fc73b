//! A test of the package that replaces mdevctl, under libvirt and udev.

use crate::host::SLICED_GPU;
use crate::machine::TestVm;

const UUID: &str = "5c1d9f04-6b7a-4e83-9d25-0a3f8e61c7b2";
const PARENT: &str = "0000:65:00.1";
const SRIOV_MANAGE: &str = "/usr/lib/nvidia/sriov-manage";

#[test]
fn libvirt_and_udev_work_through_the_stand_in_for_mdevctl() {
    let machine = TestVm::boot();
    machine.install();
    check_package_replaces_mdevctl(&machine);
    machine.sh(&format!("{SRIOV_MANAGE} -e {SLICED_GPU}"));
    machine.wait_for(&format!("mdevctl types -p {PARENT} | grep nvidia-697"));
    check_libvirt(&machine);
    check_udev(&machine);
    check_holders(&machine);

    machine.sh("dpkg --purge vgpuctl-mdevctl; test ! -e /usr/bin/mdevctl; vgpuctl --version");
    machine.sh(&format!("test -s /etc/mdevctl.d/{PARENT}/{UUID}"));
}

fn check_package_replaces_mdevctl(machine: &TestVm) {
    machine.sh(&format!(
        "mdevctl define -u {UUID} -p {PARENT} -t nvidia-697"
    ));
    machine.sh("dpkg --install /share/vgpuctl-mdevctl.deb; udevadm control --reload");
    assert_ne!(
        machine
            .run("dpkg-query --show --showformat '${db:Status-Status}' mdevctl")
            .stdout,
        "installed"
    );
    for program in [
        "/usr/bin/mdevctl list",
        "/usr/sbin/mdevctl list",
        "/usr/bin/lsmdev",
        "/usr/sbin/lsmdev",
    ] {
        assert_eq!(
            machine.sh(&format!("{program} -d")),
            format!("{UUID} {PARENT} nvidia-697 manual")
        );
    }
    machine.run("mdevctl --help").exits(0).prints("vgpuctl");
    machine.sh(&format!("mdevctl undefine -u {UUID}"));

    // The guest's dpkg leaves most man pages out.
    machine.sh("dpkg-deb --extract /share/vgpuctl-mdevctl.deb /root/package");
    machine
        .run("man /root/package/usr/share/man/man8/mdevctl.8.gz")
        .exits(0)
        .prints("--addattr");
}

fn check_libvirt(machine: &TestVm) {
    let parent = format!("pci_{PARENT}").replace([':', '.'], "_");
    let name = format!("mdev_{UUID}_{PARENT}").replace(['-', ':', '.'], "_");
    let xml = |uuid: &str| {
        format!(
            "<device><parent>{parent}</parent><capability type='mdev'><type id='nvidia-697'/>{uuid}
               <attr name='nvidia/vgpu_params' value='enable_uvm=1 '/></capability></device>"
        )
    };
    let wait_until =
        |state: &str| machine.wait_for(&format!("virsh nodedev-info {name} | grep -E '{state}'"));
    machine.wait_for(&format!(
        "virsh nodedev-list --cap mdev_types | grep -x {parent}"
    ));

    machine.write("/root/device.xml", &xml(&format!("<uuid>{UUID}</uuid>")));
    machine
        .run("virsh nodedev-define /root/device.xml")
        .exits(0)
        .prints(&name);
    machine.sh(&format!("virsh nodedev-autostart {name}"));
    assert_eq!(
        machine.sh("mdevctl list --defined"),
        format!("{UUID} {PARENT} nvidia-697 auto")
    );

    machine.sh(&format!("virsh nodedev-start {name}"));
    assert_eq!(machine.mdevs()[PARENT].uuid, UUID);
    machine.sh(&format!(
        "grep enable_uvm=1 /sys/bus/mdev/devices/{UUID}/nvidia/vgpu_params"
    ));
    wait_until("Active: +yes");

    // libvirt has the VFIO group open while it destroys the device.
    machine.sh(&format!("virsh nodedev-destroy {name}"));
    assert!(machine.mdevs().is_empty());
    wait_until("Active: +no");
    machine.sh(&format!("virsh nodedev-undefine {name}"));
    assert_eq!(machine.sh("mdevctl list --defined"), "");
    machine.wait_for(&format!("! virsh nodedev-info {name}"));

    // libvirt learns the UUID of a transient device from our output.
    machine.write("/root/device.xml", &xml(""));
    let created = machine.sh("virsh nodedev-create /root/device.xml");
    let name = name.replace(
        &UUID.replace('-', "_"),
        &machine.mdevs()[PARENT].uuid.replace('-', "_"),
    );
    assert!(created.contains(&name), "{created}");
    machine.sh(&format!("virsh nodedev-destroy {name}"));
    assert!(machine.mdevs().is_empty());
    // Under emulation, libvirtd would take seconds over each VF that comes or goes from here on.
    machine.sh("systemctl stop 'libvirtd*'");
}

fn check_udev(machine: &TestVm) {
    machine.sh(&format!("{SRIOV_MANAGE} -d {SLICED_GPU}"));
    machine.sh(&format!(
        "mdevctl define -u {UUID} -p {PARENT} -t nvidia-697 --auto"
    ));
    machine.sh("mdevctl define -p 0000:65:00.2 -t nvidia-697");
    machine.sh(&format!("{SRIOV_MANAGE} -e {SLICED_GPU}"));
    machine.wait_for(&format!("test -e /sys/bus/mdev/devices/{UUID}/mdev_type"));
    machine.sh("udevadm settle");
    assert_eq!(
        machine.sh("lsmdev"),
        format!("{UUID} {PARENT} nvidia-697 auto (defined)")
    );
}

fn check_holders(machine: &TestVm) {
    let mdevs = machine.mdevs();
    let stop = format!("mdevctl stop --force -u {UUID} 2>&1");
    for group in ["keep-group", "close-group"] {
        let holder = machine.hold_mdev(&mdevs[PARENT], group, "render-1");
        machine
            .run(&stop)
            .exits(1)
            .prints("is in use")
            .prints("guest render-1");
        assert_eq!(machine.mdevs(), mdevs);
        machine.stop_process(&holder);
    }

    // A guest opens the group before the device. Only a caller's open group is taken for a guard.
    let group =
        format!("/dev/vfio/$(basename \"$(readlink /sys/bus/mdev/devices/{UUID}/iommu_group)\")");
    let starting_guest = machine.sh(&format!(
        "exec 4<{group}; sleep infinity >/dev/null 2>&1 & echo $!"
    ));
    machine
        .run(&stop)
        .exits(1)
        .prints(&format!("pid {starting_guest}"));
    machine.stop_process(&starting_guest);
    machine.sh(&stop);
    assert!(machine.mdevs().is_empty());
    machine.assert_nothing_is_stuck();
}
