//! Tests of claim sources that are missing, not mounted, replaced or forgotten.

use std::fs;
use std::path::Path;

use vgpuctl_agent::reconcile;
use vgpuctl_core::model::DeviceRef;
use vgpuctl_sim::{GuestDeviceNaming, SimDriverInterface};

use crate::claims::{
    EVERY_NAMING, HALVES, NO_VGPUS, WHOLE, claimed_devices, converged_a100, define_stopped_guest,
    problem_messages,
};
use crate::{SimTestRig, expect_problem, first_gpu, gpu_config};

#[test]
fn a_source_that_should_exist_is_unknown_though_it_has_never_been_read() {
    for (is_proxmox, settings, remedy) in [
        (true, "", "pve-cluster"),
        (
            false,
            "[host]\ndomain_dirs = ['/srv/domains']",
            "`domain_dirs`",
        ),
    ] {
        let rig = converged_a100(SimDriverInterface::Mdev, HALVES);
        if is_proxmox {
            rig.write_file("/usr/sbin/qm", "");
        }
        let config = gpu_config(WHOLE) + settings;
        assert!(
            expect_problem(
                &rig.assert_refused(&config, &["device-claimed"; 2]),
                "device-claimed"
            )
            .remedy
            .contains(remedy)
        );
        for directory in ["/etc/pve/qemu-server", "/srv/domains"] {
            fs::create_dir_all(rig.host.root.path(directory)).unwrap();
        }
        rig.converge(&config);
    }
}

#[test]
fn a_source_that_is_not_mounted_yet_is_unknown_and_restoring_goes_on() {
    for named_in in EVERY_NAMING {
        let rig = converged_a100(SimDriverInterface::Mdev, HALVES);
        let devices = rig.devices(first_gpu());
        define_stopped_guest(&rig, "tenant", devices[1], named_in);
        rig.assert_refused(&gpu_config(WHOLE), &["device-claimed"]);
        rig.reboot();
        rig.edit_sim(|state| state.unmount_guests(&rig.host.root))
            .unwrap();

        let report = rig.apply(&gpu_config(WHOLE));
        assert_eq!(rig.devices(first_gpu()), devices, "{named_in:?}");
        assert!(
            expect_problem(&report, "claim-source-missing")
                .remedy
                .contains("vgpuctl claims forget /")
        );
        assert_eq!(report.gpus[0].observed.uses[1].guests[0].name, "tenant");

        rig.edit_sim(|state| state.mount_guests(&rig.host.root))
            .unwrap();
        let report = rig.assert_refused(&gpu_config(WHOLE), &["device-claimed"]);
        assert_eq!(problem_messages(&report, "claim-source-missing"), [""; 0]);
    }
}

#[test]
fn a_guest_that_is_deleted_while_vgpuctl_is_down_is_not_taken_for_a_missing_mount() {
    let rig = converged_a100(SimDriverInterface::Mdev, HALVES);
    define_stopped_guest(
        &rig,
        "tenant",
        rig.devices(first_gpu())[1],
        GuestDeviceNaming::Hostdev,
    );
    rig.assert_refused(&gpu_config(WHOLE), &["device-claimed"]);
    rig.delete_guest("tenant");
    rig.reboot();
    rig.converge(&gpu_config(WHOLE));
}

#[test]
fn a_copy_of_a_source_takes_its_place_only_if_it_has_every_claim() {
    let rig = converged_a100(SimDriverInterface::Mdev, HALVES);
    let devices = rig.devices(first_gpu());
    let domains = rig.host.root.path("/etc/libvirt/qemu");
    let replace_by_copy_with = |guests: &[(&str, DeviceRef)], aside: &str| {
        fs::rename(&domains, rig.host.root.path(aside)).unwrap();
        for (name, device) in guests {
            rig.define_guest(name, *device);
        }
    };
    rig.define_guest("a", devices[0]);
    rig.define_guest("b", devices[1]);
    rig.assert_unchanged(&gpu_config(HALVES));

    replace_by_copy_with(&[("a", devices[0]), ("b", devices[1])], "/old");
    assert_eq!(
        problem_messages(&rig.apply(&gpu_config(HALVES)), "claim-source-missing"),
        [""; 0]
    );
    replace_by_copy_with(&[("a", devices[0])], "/older");
    assert!(
        claimed_devices(&rig)
            .unwrap_err()
            .contains("gone or not mounted")
    );
}

#[test]
fn a_source_that_had_no_guest_at_the_last_run_is_missed_too() {
    let rig = SimTestRig::with_gpu("a100-80gb");
    fs::create_dir_all(rig.host.root.path("/etc/libvirt/qemu")).unwrap();
    rig.converge(&gpu_config(HALVES));
    define_stopped_guest(
        &rig,
        "newcomer",
        rig.devices(first_gpu())[1],
        GuestDeviceNaming::Hostdev,
    );
    rig.edit_sim(|state| state.unmount_guests(&rig.host.root))
        .unwrap();
    rig.assert_refused(&gpu_config(WHOLE), &["device-claimed"; 2]);
}

#[test]
fn a_proxmox_guest_that_moved_to_another_node_meanwhile_leaves_no_claim() {
    let rig = converged_a100(SimDriverInterface::Vfio, HALVES);
    rig.write_file("/etc/pve/qemu-server/100.conf", "hostpci0: 0000:17:00.5\n");
    rig.assert_refused(&gpu_config(WHOLE), &["device-claimed"]);
    fs::rename(
        rig.host.root.path("/etc/pve"),
        rig.host.root.path("/last-boot"),
    )
    .unwrap();
    fs::create_dir_all(rig.host.root.path("/etc/pve/qemu-server")).unwrap();
    rig.converge(&gpu_config(WHOLE));
}

#[test]
fn an_administrator_can_forget_a_source_that_is_gone_for_good() {
    let rig = converged_a100(SimDriverInterface::Mdev, HALVES);
    rig.define_guest("tenant", rig.devices(first_gpu())[1]);
    rig.assert_refused(&gpu_config(WHOLE), &["device-claimed"]);
    fs::remove_dir_all(rig.host.root.path("/etc/libvirt")).unwrap();
    rig.assert_refused(&gpu_config(WHOLE), &["device-claimed"; 2]);

    let forget =
        |directory| reconcile::forget_claim_source(&rig.host, Path::new(directory), &|_| {});
    assert!(
        forget("/etc/libvirt")
            .unwrap_err()
            .remedy
            .contains("/etc/libvirt/qemu")
    );
    assert_eq!(
        forget("/etc/libvirt/qemu/").unwrap()[0].guest.name,
        "tenant"
    );
    rig.converge(&gpu_config(WHOLE));
}

#[test]
fn a_damaged_record_of_the_sources_is_unknown_and_is_not_written_over() {
    let rig = converged_a100(SimDriverInterface::Mdev, HALVES);
    let path = rig.write_file("/var/lib/vgpuctl/claims.json", "");
    rig.assert_refused(
        &gpu_config(WHOLE),
        &["state-corrupt", "device-claimed", "device-claimed"],
    );
    assert_eq!(fs::read(&path).unwrap(), b"");
}

#[test]
fn the_vfs_of_a_proxmox_host_stay_until_its_cluster_file_system_is_mounted() {
    let rig = converged_a100(SimDriverInterface::Vfio, NO_VGPUS);
    rig.write_file("/etc/pve/qemu-server/100.conf", "name: no-gpu-yet\n");
    rig.assert_unchanged(&gpu_config(NO_VGPUS));
    rig.edit_sim(|state| state.unmount_guests(&rig.host.root))
        .unwrap();
    let report = rig.assert_refused(&gpu_config("passthrough = true"), &["device-claimed"]);
    assert!(
        expect_problem(&report, "device-claimed")
            .message
            .contains("/etc/pve/qemu-server")
    );
}
