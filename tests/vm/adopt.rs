//! Tests of taking over a host from the stackhpc.linux.vgpu role, and of handing it back.

use crate::host::{
    MIG_GPU, MdevsByParent, REFERENCE_VGPUS, SLICED_GPU, domain_xml, identities, parents_and_types,
};
use crate::machine::TestVm;

const UNITS: &str = "/etc/systemd/system";

/// Installs the role's units and mdevctl definitions, with its names and dependencies, and with
/// arbitrary UUIDs.
fn set_up_as_the_role_does(machine: &TestVm) {
    let write_unit = |name: &str, dependencies: &str, command: &str, install: &str| {
        let text = format!(
            "[Unit]\n{dependencies}\n[Service]\nType=oneshot\nRemainAfterExit=yes\nExecStart={command}\n\
             [Install]\nWantedBy=multi-user.target\n{install}"
        );
        machine.write(&format!("{UNITS}/{name}.service"), &text);
        format!("{name}.service ")
    };
    // A copy of vgpuctl, for one GPU and with its own state, stands in for nvidia-mig-parted.
    machine.sh("dpkg-deb --extract /share/vgpuctl.deb /opt/parted");
    machine.write(
        "/opt/parted/mig.toml",
        &format!("[[vgpu_definitions]]\npci_address = '{MIG_GPU}'\nvirtual_functions = []\nmig_devices = {{ '1g.10gb' = 1, '2g.20gb' = 3 }}"),
    );
    let parted = "/opt/parted/usr/bin/vgpuctl apply --config /opt/parted/mig.toml\nTemporaryFileSystem=/var/lib /run/vgpuctl /etc/mdevctl.d";
    let mut names = write_unit(
        "nvidia-mig-manager",
        "After=nvidia-vgpu-mgr.service",
        parted,
        "",
    );
    let mut after = "nvidia-vgpu-mgr.service systemd-modules-load.service".to_owned();
    for gpu in [MIG_GPU, SLICED_GPU] {
        let dependencies = format!("After={after}\nBefore=nvidia-mig-manager.service");
        after = write_unit(
            &format!("nvidia-sriov-{gpu}"),
            &dependencies,
            &format!("/usr/lib/nvidia/sriov-manage -e {gpu}"),
            "RequiredBy=nvidia-mig-manager.service",
        );
        names += &after;
    }
    for (number, (parent, vgpu_type)) in (1..).zip(REFERENCE_VGPUS) {
        let uuid = format!("{number}{number}111111-1111-4111-8111-111111111111");
        machine.write(
            &format!("/etc/mdevctl.d/{parent}/{uuid}"),
            &format!(r#"{{"mdev_type": "{vgpu_type}", "start": "manual", "attrs": []}}"#),
        );
        let dependencies = "Before=docker.service\nAfter=nvidia-mig-manager.service\nRequires=nvidia-mig-manager.service";
        names += &write_unit(
            &format!("nvidia-mdev@{uuid}"),
            dependencies,
            "-/usr/bin/mdevctl start --uuid %i",
            "",
        );
    }
    machine.sh(&format!(
        "systemctl daemon-reload; systemctl enable --now {names}"
    ));
}

#[track_caller]
fn assert_restored_after_reboot(
    machine: &mut TestVm,
    mdevs: &MdevsByParent,
    active_role_units: usize,
) {
    machine.reboot();
    assert_eq!(identities(&machine.mdevs()), identities(mdevs));
    let active = machine.sh(
        "systemctl list-units --no-legend --state=active 'nvidia-mdev@*' 'nvidia-sriov-*' 'nvidia-mig-*'",
    );
    assert_eq!(active.lines().count(), active_role_units, "{active}");
}

#[test]
fn a_host_of_the_role_s_is_adopted_rebooted_and_handed_back_with_the_same_uuids() {
    let mut machine = TestVm::boot();
    set_up_as_the_role_does(&machine);
    let mdevs = machine.mdevs();
    assert_eq!(parents_and_types(&mdevs), REFERENCE_VGPUS);
    let holder = machine.hold_mdev(&mdevs["0000:17:00.2"], "keep-group", "render-1");
    machine.write(
        "/etc/libvirt/qemu/render-1.xml",
        &domain_xml("render-1", &mdevs["0000:17:00.2"]),
    );
    let links = || format!("find {UNITS} -type l -name 'nvidia-*' -printf '%p %l\\n' | sort");
    let before = machine.sh(&links());

    machine.install();
    machine
        .run("vgpuctl doctor")
        .exits(0)
        .prints("warning  rival-units")
        .prints("ok       sriov-firmware");
    machine.sh("vgpuctl adopt --yes");
    assert_eq!(machine.mdevs(), mdevs);
    machine.sh(&format!("test -e /proc/{holder}; vgpuctl status --check"));
    assert!(!machine.sh("vgpuctl doctor").contains("next:"));
    assert_restored_after_reboot(&mut machine, &mdevs, 0);

    machine
        .run("dpkg --remove vgpuctl")
        .exits(0)
        .prints(&format!("{}  render-1", mdevs["0000:17:00.2"].uuid));
    machine.install();
    let rebooted = machine.mdevs();
    machine.sh("vgpuctl adopt --undo");
    assert_eq!((machine.mdevs(), machine.sh(&links())), (rebooted, before));
    assert_restored_after_reboot(&mut machine, &mdevs, 9);
    assert_eq!(machine.sh("ls /var/lib/vgpuctl/gpus"), "");
}
