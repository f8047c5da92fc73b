//! Tests of vgpuctl's safety guarantees, in the cases where they are hardest to keep.

use vgpuctl_agent::reconcile::{ReconcileMode, ReconcileRequest, run};
use vgpuctl_core::model::{DeviceRef, DeviceUseState};
use vgpuctl_host::{KernelAccess, ProgramRunner};
use vgpuctl_sim::{DriverBranch, FaultEffect, SimDriverInterface, SimDriverOperation, SimProcess};

use crate::{
    GpuState, REFERENCE, SimTestRig, error_codes, expect_problem, first_gpu, gpu_config,
    gpu_config_for, gpu_states, second_gpu,
};

const HALVES: &str = "vgpus = { A100D-40C = 2 }";
const QUARTERS: &str = "vgpus = { A100D-20C = 4 }";
const RECORD_PATH: &str = "/var/lib/vgpuctl/gpus/0000:17:00.0.json";

fn a100_in_halves() -> (SimTestRig, DeviceRef) {
    let rig = SimTestRig::with_gpu("a100-80gb");
    rig.converge(&gpu_config(HALVES));
    let device = rig.devices(first_gpu())[0];
    (rig, device)
}

#[test]
fn a_holder_that_proc_does_not_show_is_found_by_opening_the_group() {
    let (rig, device) = a100_in_halves();
    let holder = SimProcess {
        name: "vmm".into(),
        holds: vec![device],
        closed_group: true,
        ..SimProcess::default()
    };
    rig.edit_sim(|state| state.start_process(holder)).unwrap();
    assert_eq!(
        rig.plan(&gpu_config(HALVES)).gpus[0].observed.uses[0].kind,
        DeviceUseState::Unknown
    );
    let (report, changes) = rig.changes_during(|| rig.apply_waiving_claims(&gpu_config(QUARTERS)));
    assert_eq!(
        (gpu_states(&report), changes),
        (vec![GpuState::Blocked], Vec::new())
    );
    assert!(
        expect_problem(&report, "device-held")
            .message
            .contains("likely one of: vmm")
    );
}

#[test]
fn a_whole_gpu_is_reported_as_held_by_the_run_that_finds_its_hidden_holder() {
    let rig = SimTestRig::with_gpu("a100-80gb");
    rig.converge(&gpu_config("passthrough = true"));
    rig.start_hidden_holder(DeviceRef::Pci(first_gpu()));
    let report = rig.apply(&gpu_config(HALVES));
    assert_eq!(error_codes(&report), ["device-held"]);
    let gpu = report.gpus[0].observed.gpu.as_ref().unwrap();
    assert_eq!(
        report.passthrough_use(gpu).unwrap().kind,
        DeviceUseState::Held
    );
}

#[test]
fn a_hidden_holder_that_the_driver_reports_is_still_listed() {
    let (rig, device) = a100_in_halves();

    let holder = SimProcess {
        name: "vmm".into(),
        guest: Some("desk-1".into()),
        holds: vec![device],
        closed_group: true,
        ..SimProcess::default()
    };
    rig.edit_sim(|state| state.start_process(holder)).unwrap();
    assert!(
        expect_problem(&rig.apply(&gpu_config(QUARTERS)), "device-held")
            .message
            .contains("likely one of: vmm")
    );
}

#[test]
fn a_guest_cannot_start_on_a_device_that_is_about_to_be_removed() {
    let (rig, _) = a100_in_halves();
    let last = rig.devices(first_gpu())[1];
    let root = rig.host.root.clone();
    let (sender, start_results) = std::sync::mpsc::channel();
    rig.sim.set_call_hook(Some(Box::new(move |state| {
        if state.gpus[&first_gpu()].vgpus.len() == 1
            && state
                .describe_device(last)
                .is_some_and(|description| description.contains("697"))
        {
            sender
                .send(state.start_guest(&root, "late", &[last]).is_ok())
                .unwrap();
        }
        false
    })));
    rig.converge(&gpu_config(QUARTERS));
    let start_results: Vec<bool> = start_results.try_iter().collect();
    assert!(!start_results.is_empty() && !start_results.contains(&true));
}

#[test]
fn observing_never_keeps_a_guest_from_starting() {
    let (rig, device) = a100_in_halves();
    let root = rig.host.root.clone();
    rig.sim.set_call_hook(Some(Box::new(move |state| {
        state.start_guest(&root, "probe", &[device]).unwrap();
        state.delete_guest(&root, "probe").is_err()
    })));
    assert_eq!(
        gpu_states(&rig.plan(&gpu_config(QUARTERS))),
        [GpuState::Pending]
    );
}

#[test]
fn a_stopped_guest_s_claim_protects_a_device_that_a_reboot_took() {
    let (rig, device) = a100_in_halves();
    let before = rig.vgpu_identities();
    rig.start_guest("render-1", device);
    rig.reboot();
    let report = rig.apply(&gpu_config(QUARTERS));
    assert!(
        expect_problem(&report, "device-claimed")
            .message
            .contains("render-1, which is shut off")
    );
    assert_eq!(rig.vgpu_identities(), before);
}

#[test]
fn claims_can_be_waived_and_holders_cannot() {
    let (rig, device) = a100_in_halves();
    rig.start_guest("render-1", device);
    assert_eq!(
        error_codes(&rig.apply_waiving_claims(&gpu_config(QUARTERS))),
        ["device-held"]
    );
    rig.stop_guest("render-1");
    assert_eq!(
        error_codes(&rig.apply(&gpu_config(QUARTERS))),
        ["device-claimed"]
    );
    assert_eq!(
        gpu_states(&rig.apply_waiving_claims(&gpu_config(QUARTERS))),
        [GpuState::Converged]
    );
    assert_eq!(
        rig.take_harm(),
        [format!("{device} was removed while claimed by render-1")]
    );
}

#[test]
fn a_gpu_that_was_never_selected_is_never_written_to() {
    let rig = SimTestRig::new(
        &["a100-80gb", "t4"],
        SimDriverInterface::Mdev,
        DriverBranch::R580,
    );
    let foreign_vgpu = rig.create_by_hand("0000:65:00.0", "nvidia-232", 1);
    for config in [
        gpu_config(HALVES),
        String::new(),
        "[[oops".into(),
        gpu_config_for(second_gpu(), "unmanaged = true"),
    ] {
        let (report, changes) = rig.changes_during(|| rig.apply(&config));
        assert_eq!(report.gpus[1].state, GpuState::Unmanaged);
        assert!(
            !changes.iter().any(|line| line.starts_with("0000:65")),
            "{changes:?}"
        );
    }
    assert!(
        !rig.defined_mdevs().contains(&foreign_vgpu) && rig.devices(second_gpu()) == [foreign_vgpu]
    );
}

#[test]
fn a_gpu_selected_for_the_first_time_keeps_its_live_and_defined_identities() {
    let rig = SimTestRig::with_gpu("a100-80gb");
    rig.sim
        .run(
            "/usr/lib/nvidia/sriov-manage",
            &["-e", "0000:17:00.0"],
            std::time::Duration::MAX,
        )
        .unwrap();
    rig.edit_sim(|state| state.clear_faults());
    let live = rig.create_by_hand("0000:17:00.5", "nvidia-696", 1);
    let defined = rig.create_by_hand("0000:17:01.2", "nvidia-696", 2);
    rig.define_mdev("0000:17:01.2", "nvidia-696", 2);
    rig.remove_by_hand(defined);
    let missing_hostdev = "<hostdev type='mdev'><source><address uuid='33333333-3333-3333-3333-333333333333'/></source></hostdev>";
    rig.write_file(
        "/etc/libvirt/qemu/old.xml",
        &format!("<domain><name>old</name><devices>{missing_hostdev}</devices></domain>"),
    );

    let (report, changes) =
        rig.changes_during(|| rig.converge(&gpu_config("vgpus = { A100D-20C = 2 }")));
    assert_eq!(changes, ["0000:17:00.0: create nvidia-696 on 0000:17:01.2"]);
    assert_eq!(rig.devices(first_gpu()), [live, defined]);
    assert!(
        expect_problem(&report, "guest-device-missing")
            .message
            .contains("guest old names the mdev 33333333-")
    );
}

#[test]
fn a_configured_uuid_overrides_the_live_one_unless_a_guest_has_that() {
    let (rig, device) = a100_in_halves();
    let uuid = "44444444-4444-4444-4444-444444444444";
    let config = gpu_config(&format!(
        "virtual_functions = [{{ mdev_type = 697, index = 0, uuid = {uuid:?} }}]"
    ));
    rig.start_guest("render-1", device);
    assert_eq!(error_codes(&rig.apply(&config)), ["device-held"]);
    rig.delete_guest("render-1");
    rig.converge(&config);
    assert_eq!(
        rig.devices(first_gpu()),
        [DeviceRef::Mdev(uuid.parse().unwrap())]
    );
    assert!(rig.defined_mdevs().into_iter().eq(rig.devices(first_gpu())));
}

#[test]
fn a_busy_vgpu_that_nova_made_joins_the_layout_and_an_idle_one_is_removed() {
    let rig = SimTestRig::with_gpu("a100-80gb");
    let config = gpu_config("virtual_functions = [{ mdev_type = 696, index = 0 }]");
    rig.converge(&config);
    let busy = rig.create_by_hand("0000:17:00.5", "nvidia-696", 1);
    rig.start_guest("nova-1", busy);
    assert_eq!(error_codes(&rig.apply(&config)), ["device-held"]);
    let with_nova_vgpu = rig.vgpu_identities();
    rig.reboot();
    rig.apply(&config);
    assert_eq!(rig.vgpu_identities(), with_nova_vgpu);
    rig.delete_guest("nova-1");
    rig.create_by_hand("0000:17:00.6", "nvidia-696", 2);
    rig.converge(&config);
    assert_eq!(rig.devices(first_gpu()).len(), 1);
}

#[test]
fn domains_that_cannot_be_read_claim_everything() {
    for (path, content) in [
        ("/etc/libvirt/qemu/torn.xml", "<domain><na"),
        ("/run/libvirt/qemu", "not a directory"),
    ] {
        let (rig, _) = a100_in_halves();
        let path = rig.write_file(path, content);
        let (report, changes) = rig.changes_during(|| rig.apply(&gpu_config(QUARTERS)));
        assert_eq!(
            (gpu_states(&report), changes),
            (vec![GpuState::Blocked], Vec::new())
        );
        assert!(
            expect_problem(&report, "device-claimed")
                .message
                .contains(path.to_str().unwrap())
        );
    }
}

#[test]
fn a_broken_config_does_not_hide_the_configured_domain_dirs() {
    let (rig, device) = a100_in_halves();
    rig.converge(&(gpu_config(HALVES) + "[host]\ndomain_dirs = ['/srv/domains']"));
    let hostdev =
        format!("<hostdev type='mdev'><source><address uuid='{device}'/></source></hostdev>");
    rig.write_file(
        "/srv/domains/a.xml",
        &format!("<domain><name>a</name><devices>{hostdev}</devices></domain>"),
    );
    assert_eq!(
        rig.plan("[[oops").gpus[0].observed.uses[0].kind,
        DeviceUseState::Claimed
    );
}

#[test]
fn where_the_driver_hides_an_idle_vgpu_s_instance_its_siblings_are_recreated_and_a_claim_blocks() {
    let rig = SimTestRig::new(&["a100-80gb"], SimDriverInterface::Mdev, DriverBranch::R535);
    rig.converge(&gpu_config("vgpus = { A100D-2-20C = 3 }"));
    let before = rig.devices(first_gpu());
    let smaller = gpu_config("vgpus = { A100D-2-20C = 2, A100D-1-10C = 3 }");
    rig.start_guest("render-1", before[0]);
    rig.stop_guest("render-1");
    assert!(
        expect_problem(&rig.apply(&smaller), "device-claimed")
            .message
            .contains("does not say which MIG instance")
    );
    rig.delete_guest("render-1");
    let (_, changes) = rig.changes_during(|| rig.converge(&smaller));
    assert_eq!(
        changes
            .iter()
            .filter(|line| line.contains("remove nvidia-700"))
            .count(),
        3
    );
    assert_eq!(rig.devices(first_gpu())[..2], before[..2]);
    assert_eq!(rig.vgpu_types(first_gpu())[..2], ["nvidia-700"; 2]);
}

#[test]
fn with_nova_a_device_that_was_just_busy_still_counts_as_claimed() {
    for (nova_settings, expected) in [
        ("", GpuState::Converged),
        ("[nova]", GpuState::Blocked),
        ("[nova]\n[daemon]\nsettle = 0", GpuState::Converged),
    ] {
        let (rig, device) = a100_in_halves();
        rig.start_guest("render-1", device);
        rig.converge(&(gpu_config(HALVES) + nova_settings));
        rig.delete_guest("render-1");
        assert_eq!(
            gpu_states(&rig.apply(&(gpu_config(QUARTERS) + nova_settings))),
            [expected],
            "{nova_settings}"
        );
    }
}

#[test]
fn a_bad_or_emptied_config_costs_no_vgpu_at_the_next_boot() {
    let second_definition = gpu_config_for(second_gpu(), HALVES);
    for (config, expected) in [
        ("[[vgpu_definitions]\n".to_owned(), [GpuState::Invalid; 2]),
        (String::new(), [GpuState::Orphaned; 2]),
        (
            gpu_config("vgpuz = {}") + &second_definition,
            [GpuState::Invalid, GpuState::Converged],
        ),
        (
            gpu_config("vgpus = { A100D-41C = 1 }") + &second_definition,
            [GpuState::Invalid, GpuState::Converged],
        ),
        (
            gpu_config("vgpus = { A100D-40C = 3 }") + &second_definition,
            [GpuState::Invalid, GpuState::Converged],
        ),
        (
            gpu_config(HALVES) + &gpu_config(QUARTERS) + &second_definition,
            [GpuState::Invalid, GpuState::Converged],
        ),
    ] {
        let rig = SimTestRig::at_reference_layout();
        let before = rig.vgpu_identities();
        assert_eq!(
            rig.changes_during(|| rig.apply(&config)).1,
            [""; 0],
            "{config}"
        );
        rig.reboot();
        assert_eq!(gpu_states(&rig.apply(&config)), expected, "{config}");
        assert_eq!(rig.vgpu_identities(), before, "{config}");
    }
}

#[test]
fn a_bad_definition_holds_only_its_own_gpu() {
    let rig = SimTestRig::at_reference_layout();
    let report =
        rig.apply(&(gpu_config("equal_vgpus = 3") + &gpu_config_for(second_gpu(), QUARTERS)));
    assert_eq!(
        gpu_states(&report),
        [GpuState::Invalid, GpuState::Converged]
    );
    assert_eq!(
        (
            rig.vgpu_types(first_gpu())[0].as_str(),
            rig.vgpu_types(second_gpu()).len()
        ),
        ("nvidia-700", 4)
    );
}

#[test]
fn a_profile_that_only_mig_mode_shows_to_be_wrong_is_undone() {
    let rig = SimTestRig::new(&["a100-80gb"], SimDriverInterface::Mdev, DriverBranch::R535);
    rig.converge(&gpu_config(HALVES));
    let before = rig.vgpu_identities();
    assert_eq!(
        error_codes(&rig.apply(&gpu_config("mig_devices = { '2g.21gb' = 1 }"))),
        ["unknown-profile"]
    );
    assert_eq!(rig.vgpu_identities(), before);
    // The profiles are on record now, so the same mistake tears nothing down again.
    assert_eq!(
        rig.changes_during(|| rig.apply(&gpu_config("mig_devices = { '2g.21gb' = 1 }")))
            .1,
        [""; 0]
    );
}

#[test]
fn a_corrupt_layout_is_kept_and_nothing_is_removed_until_it_is_set_aside() {
    for damage in ["", "{\"version\": 1, \"pci_add", "{\"version\": 2}", "[]"] {
        let rig = SimTestRig::at_reference_layout();
        let before = rig.vgpu_identities();
        rig.delete_stored_copies();
        let path = rig.write_file(RECORD_PATH, damage);
        let (report, changes) = rig.changes_during(|| rig.apply(&gpu_config(QUARTERS)));
        assert_eq!(
            (error_codes(&report), changes),
            (vec!["state-corrupt"], Vec::new())
        );
        rig.reboot();
        assert_eq!(
            gpu_states(&rig.apply(REFERENCE)),
            [GpuState::Failed, GpuState::Converged]
        );
        assert_eq!(rig.vgpu_identities(), before);
        assert_eq!(std::fs::read_to_string(&path).unwrap(), damage);

        assert_eq!(error_codes(&rig.unmanage(REFERENCE, false)), [""; 0]);
        assert_eq!(
            std::fs::read_to_string(path.with_extension("json.corrupt-1")).unwrap(),
            damage
        );
        assert_eq!(rig.changes_during(|| rig.converge(REFERENCE)).1, [""; 0]);
    }
}

#[test]
fn a_card_of_the_same_model_inherits_the_layout_and_any_other_is_left_alone() {
    let (rig, _) = a100_in_halves();
    let before = rig.vgpu_identities();
    rig.sim
        .replace_card(first_gpu(), Some("a100-80gb"), None)
        .unwrap();
    rig.converge(&gpu_config("equal_vgpus = 2"));
    assert_eq!(rig.vgpu_identities(), before);

    rig.sim
        .replace_card(first_gpu(), Some("a40"), None)
        .unwrap();
    let (report, changes) = rig.changes_during(|| rig.apply(&gpu_config("equal_vgpus = 2")));
    assert_eq!(
        (error_codes(&report), changes),
        (vec!["card-changed"], Vec::new())
    );
    expect_problem(
        &rig.unmanage(&gpu_config("equal_vgpus = 2"), false),
        "still-selected",
    );
    rig.converge(&gpu_config("equal_vgpus = 2"));
    assert_eq!(rig.vgpu_types(first_gpu()), ["nvidia-565"; 2]);
}

#[test]
fn a_missing_gpu_holds_up_no_other() {
    let rig = SimTestRig::at_reference_layout();
    rig.sim.replace_card(first_gpu(), None, None).unwrap();
    assert_eq!(
        gpu_states(&rig.apply(REFERENCE)),
        [GpuState::Missing, GpuState::Converged]
    );
    assert_eq!(rig.vgpu_types(second_gpu()), ["nvidia-697"; 2]);
}

#[test]
fn a_gpu_that_hangs_in_sriov_manage_is_named_by_one_that_has_to_wait() {
    let rig = SimTestRig::reference_host();
    rig.inject_fault(
        FaultEffect::Hang,
        SimDriverOperation::EnableVfs,
        first_gpu(),
        Some(1),
    );
    let report = rig.apply(REFERENCE);
    assert_eq!(error_codes(&report), ["gpu-hung", "behind-hung-gpu"]);
    assert!(
        report.gpus[1].problems[0]
            .message
            .contains("has to wait for 0000:17:00.0")
    );
}

#[test]
fn a_uuid_is_on_disk_before_its_mdev_exists() {
    let rig = SimTestRig::reference_host();
    let root = rig.host.root.clone();
    rig.sim.set_call_hook(Some(Box::new(move |state| {
        for uuid in state.gpus[&first_gpu()]
            .vgpus
            .iter()
            .filter_map(|vgpu| vgpu.uuid)
        {
            assert!(
                std::fs::read_to_string(root.path(RECORD_PATH))
                    .unwrap()
                    .contains(&uuid.to_string())
            );
        }
        false
    })));
    rig.converge(REFERENCE);
}

#[test]
fn a_layout_that_cannot_be_recorded_is_not_applied() {
    let (rig, _) = a100_in_halves();
    std::fs::create_dir(
        rig.host
            .root
            .path("/var/lib/vgpuctl/gpus/.0000:17:00.0.json.new"),
    )
    .unwrap();
    let (report, changes) = rig.changes_during(|| rig.apply(&gpu_config(QUARTERS)));
    assert_eq!(
        (error_codes(&report), changes),
        (vec!["write-failed"], Vec::new())
    );
}

#[test]
fn a_second_writer_waits_for_the_first() {
    let rig = SimTestRig::with_gpu("t4");
    let lock = vgpuctl_agent::reconcile::take_writer_lock(&rig.host, &|_| {}).unwrap();
    let (sender, events) = std::sync::mpsc::channel();
    let config = vgpuctl_core::config::Config::from_text(gpu_config("equal_vgpus = 2"));
    let request = ReconcileRequest {
        mode: ReconcileMode::Apply,
        ..Default::default()
    };
    std::thread::scope(|scope| {
        scope.spawn(|| {
            run(&rig.host, &config, &request, &|event| {
                sender.send(event).unwrap()
            })
        });
        assert_eq!(
            events.recv().unwrap().to_string(),
            "waiting for another vgpuctl to finish"
        );
        assert!(rig.sim.list("/sys/bus/mdev/devices").unwrap().is_empty());
        drop(lock);
    });
    assert_eq!(rig.devices(first_gpu()).len(), 2);
}

#[test]
fn a_corrupt_layout_stays_where_it_is_if_unmanage_is_blocked() {
    let (rig, device) = a100_in_halves();
    rig.start_guest("render-1", device);
    rig.delete_stored_copies();
    let path = rig.write_file(RECORD_PATH, "torn");
    expect_problem(&rig.unmanage("", true), "device-held");
    assert_eq!(std::fs::read_to_string(&path).unwrap(), "torn");
    rig.delete_guest("render-1");
    expect_problem(&rig.unmanage("", true), "state-set-aside");
    assert!(rig.devices(first_gpu()).is_empty() && !path.exists());
}
