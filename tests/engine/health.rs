//! Tests of how a failed GPU is detected, reset and returned to service.

use std::time::Duration;

use vgpuctl_agent::reconcile::{DriftController, ReconcileMode, ReconcileReport, ReconcileRequest};
use vgpuctl_core::config::Config;
use vgpuctl_core::model::{GpuState, HealthState, Step};
use vgpuctl_host::ProgramRunner;
use vgpuctl_nova::file_sync;
use vgpuctl_sim::{
    DriverBranch, FaultEffect, SimDriverInterface, SimDriverOperation, SimGpuFailure,
};

use crate::{
    REFERENCE, SimTestRig, error_codes, expect_problem, first_gpu, gpu_config, second_gpu,
};

const HALVES: &str = "vgpus = { A100D-40C = 2 }";

fn a100_in_halves() -> (SimTestRig, String) {
    let rig = SimTestRig::with_gpu("a100-80gb");
    rig.converge(&gpu_config(HALVES));
    (rig, gpu_config(HALVES))
}

fn health_and_faults(report: &ReconcileReport) -> (HealthState, Vec<&'static str>) {
    let health = &report.gpus[0].observed.health;
    (
        health.state,
        health
            .faults
            .iter()
            .map(|fault| &*fault.code.to_string().leak())
            .collect(),
    )
}

fn failure_remedy(report: &ReconcileReport) -> &str {
    &expect_problem(report, "gpu-failed").remedy
}

fn reset_count(rig: &SimTestRig) -> usize {
    rig.driver_log()
        .iter()
        .filter(|line| line.ends_with("nvidia-smi -r"))
        .count()
}

fn report_xid(rig: &SimTestRig, code: u32) {
    rig.edit_sim(|state| state.report_xid(first_gpu(), None, code));
}

#[test]
fn an_idle_gpu_is_reset_and_gets_its_layout_back() {
    for (model, interface, body) in [
        (
            "a100-80gb",
            SimDriverInterface::Mdev,
            "vgpus = { A100D-2-20C = 3, A100D-1-10C = 1 }",
        ),
        (
            "h100-80gb",
            SimDriverInterface::Vfio,
            "vgpus = { H100-3-40C = 2 }",
        ),
        (
            "h100-80gb",
            SimDriverInterface::Compute,
            "mig_devices = { '3g.40gb' = 2 }",
        ),
        (
            "l40s",
            SimDriverInterface::Mdev,
            "vgpus = { L40S-24Q = 1, L40S-12Q = 2 }",
        ),
        ("t4", SimDriverInterface::Mdev, "vgpus = { T4-4Q = 4 }"),
    ] {
        let rig = SimTestRig::new(&[model], interface, DriverBranch::R580);
        let config = gpu_config(body);
        rig.converge(&config);
        rig.edit_sim(|state| state.gpus.get_mut(&first_gpu()).unwrap().persistence_mode = true);
        let before = (rig.vgpu_identities(), rig.mig_instances(first_gpu()));
        report_xid(&rig, 119);

        let plan = rig.plan(&config);
        assert_eq!(
            (health_and_faults(&plan), plan.gpus[0].state),
            ((HealthState::Failed, vec!["xid-119"]), GpuState::Failed)
        );
        assert!(plan.gpus[0].steps.contains(&Step::ResetGpu) && reset_count(&rig) == 0);

        assert_eq!(
            health_and_faults(&rig.converge(&config)),
            (HealthState::Ok, vec![]),
            "{body}"
        );
        assert_eq!(
            (
                reset_count(&rig),
                (rig.vgpu_identities(), rig.mig_instances(first_gpu()))
            ),
            (1, before),
            "{body}"
        );
        assert!(
            rig.sim
                .view(|state| state.gpus[&first_gpu()].persistence_mode)
        );
    }
}

#[test]
fn an_xid_that_is_an_application_s_fault_changes_nothing() {
    let (rig, config) = a100_in_halves();
    for code in [13, 31, 43, 63, 92, 94, 151, 154] {
        report_xid(&rig, code);
    }
    rig.assert_unchanged(&config);
    assert_eq!(
        health_and_faults(&rig.plan(&config)),
        (HealthState::Ok, vec![])
    );
}

#[test]
fn guests_keep_their_devices_and_the_reset_waits_until_they_have_gone() {
    let (rig, config) = a100_in_halves();
    rig.start_guest("tenant", rig.devices(first_gpu())[0]);
    report_xid(&rig, 95);
    assert!(
        failure_remedy(&rig.assert_refused(&config, &["gpu-failed"]))
            .ends_with("`vgpuctl reset 0000:17:00.0`")
    );
    rig.stop_guest("tenant");
    assert!(
        failure_remedy(&rig.assert_refused(&config, &["gpu-failed"]))
            .ends_with("--ignore-stopped-guests`")
    );
    assert_eq!(
        error_codes(&rig.reset(&config)),
        ["gpu-failed", "device-claimed"]
    );
    rig.delete_guest("tenant");
    rig.converge(&config);
    assert_eq!(reset_count(&rig), 1);
}

#[test]
fn a_holder_that_no_observation_finds_does_not_use_up_the_one_reset() {
    let (rig, config) = a100_in_halves();
    rig.start_hidden_holder(rig.devices(first_gpu())[0]);
    report_xid(&rig, 48);
    rig.assert_refused(&config, &["gpu-failed"]);
    rig.edit_sim(|state| state.stop_processes(|_| true));
    rig.converge(&config);
}

#[test]
fn a_fault_outlasts_the_kernel_s_log_and_a_driver_reload() {
    let (rig, config) = a100_in_halves();
    rig.edit_sim(|state| state.gpus.get_mut(&first_gpu()).unwrap().nvlink = true);
    rig.assert_unchanged(&config);
    report_xid(&rig, 120);
    assert!(failure_remedy(&rig.assert_refused(&config, &["gpu-failed"])).contains("NVLink peers"));
    for _ in 0..1000 {
        report_xid(&rig, 13);
    }
    rig.edit_sim(vgpuctl_sim::SimState::reload_driver).unwrap();
    assert_eq!(
        health_and_faults(&rig.apply(&config)),
        (HealthState::Failed, vec!["xid-120"])
    );
    assert_eq!((reset_count(&rig), rig.devices(first_gpu()).len()), (0, 2));

    // An explicit reset means that the operator has dealt with the peers.
    assert_eq!(
        (error_codes(&rig.reset(&config)), reset_count(&rig)),
        (vec![], 1)
    );
    assert_eq!(
        health_and_faults(&rig.plan(&config)),
        (HealthState::Ok, vec![])
    );
}

#[test]
fn an_xid_of_nvlink_shows_that_there_are_peers_though_the_links_are_down() {
    for code in [74, 155] {
        let (rig, config) = a100_in_halves();
        report_xid(&rig, code);
        assert!(
            failure_remedy(&rig.assert_refused(&config, &["gpu-failed"])).contains("NVLink peers")
        );
    }
}

#[test]
fn a_monitor_of_another_gpu_does_not_use_up_the_one_reset() {
    let rig = SimTestRig::at_reference_layout();
    let monitor = vgpuctl_sim::SimProcess {
        name: "monitor".into(),
        client_of: Some(second_gpu()),
        ..Default::default()
    };
    rig.edit_sim(|state| state.start_process(monitor)).unwrap();
    report_xid(&rig, 119);
    assert!(failure_remedy(&rig.assert_refused(REFERENCE, &["gpu-failed"])).contains("monitor"));
    rig.edit_sim(|state| state.stop_processes(|_| true));
    rig.converge(REFERENCE);
}

#[test]
fn a_gpu_has_not_been_reset_while_a_guest_from_before_its_fault_runs() {
    let (rig, config) = a100_in_halves();
    rig.start_guest("tenant", rig.devices(first_gpu())[0]);
    report_xid(&rig, 119);
    rig.apply(&config);
    let confirm_reset = ReconcileRequest {
        mode: ReconcileMode::ConfirmReset,
        gpus: vec![first_gpu()],
        ..ReconcileRequest::default()
    };
    assert!(
        expect_problem(&rig.run(&config, &confirm_reset), "device-held")
            .message
            .contains("guest tenant")
    );
    assert_eq!(health_and_faults(&rig.plan(&config)).0, HealthState::Failed);

    // A guest that was started after a reset by hand is no evidence against that reset.
    rig.stop_guest("tenant");
    rig.apply(&config);
    rig.edit_sim(|state| state.gpus.get_mut(&first_gpu()).unwrap().breakage = None);
    rig.start_guest("other", rig.devices(first_gpu())[1]);
    assert_eq!(
        health_and_faults(&rig.run(&config, &confirm_reset)).0,
        HealthState::Ok
    );
}

#[test]
fn a_failed_gpu_keeps_its_layout_until_it_recovers() {
    for (code, body) in [
        (79, "vgpus = { A100D-40C = 1 }"),
        (74, "passthrough = true"),
    ] {
        let (rig, _) = a100_in_halves();
        report_xid(&rig, code);
        let (report, changes) = rig.changes_during(|| rig.apply(&gpu_config(body)));
        expect_problem(&report, "awaits-cure");
        assert!(
            changes.is_empty() && report.gpus[0].steps.is_empty(),
            "{changes:?}"
        );
        rig.reboot();
        rig.converge(&gpu_config(body));
    }
}

#[test]
fn a_hard_reboot_on_a_failed_gpu_meets_neither_a_reset_nor_a_withdrawal() {
    let (rig, config) = a100_in_halves();
    let mut drift = DriftController::new(rig.host.clone(), Config::from_text(&config));
    let mut repair_after = |seconds| {
        rig.host.kernel.pause(Duration::from_secs(seconds));
        drift.repair(false, &|_| {}).gpus[0]
            .observed
            .withdrawn
            .clone()
    };
    rig.start_guest("tenant", rig.devices(first_gpu())[0]);
    report_xid(&rig, 119);
    let withdrawn_at_first = repair_after(0);
    assert!(!withdrawn_at_first.contains(&first_gpu()) && !withdrawn_at_first.is_empty());
    rig.delete_guest("tenant");
    assert_eq!(
        (repair_after(5), reset_count(&rig)),
        (withdrawn_at_first, 0)
    );
    assert_eq!(
        (repair_after(120), reset_count(&rig)),
        ([first_gpu()].into(), 0)
    );
    assert_eq!((repair_after(600), reset_count(&rig)), ([].into(), 1));
}

#[test]
fn the_daemon_wakes_for_a_reset_as_soon_as_the_vacated_gpu_has_settled() {
    let (rig, config) = a100_in_halves();
    let config = Config::from_text(&config);
    let settle = config.settings.settle();
    let mut drift = DriftController::new(rig.host.clone(), config);
    rig.start_guest("tenant", rig.devices(first_gpu())[0]);
    report_xid(&rig, 119);
    drift.repair(false, &|_| {});
    rig.host.kernel.pause(settle * 2);
    rig.delete_guest("tenant");
    drift.repair(false, &|_| {});

    let now = rig.host.kernel.now();
    assert_eq!(drift.next_due(now), Some(now + settle));
    assert_eq!(reset_count(&rig), 0);
    rig.host.kernel.pause(settle);
    drift.repair(false, &|_| {});
    assert_eq!(reset_count(&rig), 1);
}

#[test]
fn a_gpu_is_reset_automatically_only_once() {
    let (rig, config) = a100_in_halves();
    report_xid(&rig, 109);
    rig.converge(&config);
    report_xid(&rig, 109);
    assert!(failure_remedy(&rig.assert_refused(&config, &["gpu-failed"])).contains("only once"));
    assert_eq!(error_codes(&rig.reset(&config)), [""; 0]);
    report_xid(&rig, 109);
    rig.converge(&config);
}

#[test]
fn a_reset_that_fails_or_hangs_leaves_the_gpu_failed_with_its_layout() {
    for hangs in [false, true] {
        let (rig, config) = a100_in_halves();
        let before = rig.vgpu_identities();
        report_xid(&rig, 62);
        if hangs {
            rig.edit_sim(|state| state.hung_programs.insert("nvidia-smi".into()));
        } else {
            rig.inject_fault(
                FaultEffect::Fail,
                SimDriverOperation::ResetGpu,
                first_gpu(),
                None,
            );
        }
        let report = rig.apply(&config);
        assert_eq!(error_codes(&report), ["gpu-failed", "reset-failed"]);
        assert!(
            expect_problem(&report, "reset-failed")
                .remedy
                .contains("power")
        );
        assert_eq!(rig.vgpu_identities(), before);
        rig.edit_sim(vgpuctl_sim::SimState::clear_faults);
        rig.assert_refused(&config, &["gpu-failed"]);
    }
}

#[test]
fn a_run_that_is_killed_in_the_teardown_leads_to_no_second_reset() {
    let (rig, config) = a100_in_halves();
    let before = rig.vgpu_identities();
    report_xid(&rig, 140);
    rig.apply_and_kill_after(&config, 1, "remove");
    assert_eq!(error_codes(&rig.apply(&config)), ["gpu-failed"]);
    assert_eq!((reset_count(&rig), rig.vgpu_identities()), (0, before));
}

#[test]
fn a_gpu_that_has_been_reset_is_offered_only_with_its_layout() {
    let (rig, config) = a100_in_halves();
    report_xid(&rig, 64);
    rig.inject_fault(
        FaultEffect::Fail,
        SimDriverOperation::CreateVgpu,
        first_gpu(),
        None,
    );
    let report = rig.apply(&config);
    assert_eq!(
        (health_and_faults(&report).0, reset_count(&rig)),
        (HealthState::Failed, 1)
    );
    assert!(failure_remedy(&report).starts_with("it has been reset"));
    rig.edit_sim(vgpuctl_sim::SimState::clear_faults);
    assert_eq!(
        (
            health_and_faults(&rig.converge(&config)).0,
            reset_count(&rig)
        ),
        (HealthState::Ok, 1)
    );
}

#[test]
fn a_monitor_is_named_unless_vgpuctl_may_stop_its_unit() {
    let (rig, config) = a100_in_halves();

    let monitor = vgpuctl_sim::SimProcess {
        name: "nv-hostengine".into(),
        client_of: Some(first_gpu()),
        unit: Some("nvidia-dcgm.service".to_owned()),
        ..Default::default()
    };
    rig.edit_sim(|state| state.start_process(monitor)).unwrap();
    report_xid(&rig, 110);
    assert!(
        failure_remedy(&rig.assert_refused(&config, &["gpu-failed"])).contains("nv-hostengine")
    );
    rig.converge(&format!(
        "{config}[host]\nstop_units = ['nvidia-dcgm.service']"
    ));
    assert!(rig.sim.view(|state| !state.processes[0].stopped));
}

#[test]
fn no_gpu_is_reset_automatically_while_a_process_cannot_be_read() {
    let rig = SimTestRig::new(
        &["h100-80gb"],
        SimDriverInterface::Compute,
        DriverBranch::R580,
    );
    let config = gpu_config("mig_devices = { '3g.40gb' = 2 }");
    rig.converge(&config);
    let confined = vgpuctl_sim::SimProcess {
        client_of: Some(first_gpu()),
        has_unreadable_files: true,
        ..Default::default()
    };
    rig.edit_sim(|state| state.start_process(confined)).unwrap();
    report_xid(&rig, 110);
    assert!(
        failure_remedy(&rig.assert_refused(&config, &["gpu-failed"])).contains("cannot be read")
    );
}

#[test]
fn only_a_reboot_recovers_a_gpu_that_is_off_the_bus() {
    for (is_logged, expected) in [
        (true, vec!["xid-79", "off-the-bus"]),
        (false, vec!["off-the-bus"]),
    ] {
        let (rig, config) = a100_in_halves();
        if is_logged {
            report_xid(&rig, 79);
        } else {
            rig.edit_sim(|state| state.break_gpu(first_gpu(), SimGpuFailure::OffTheBus));
        }
        let confirm_reset = ReconcileRequest {
            mode: ReconcileMode::ConfirmReset,
            gpus: vec![first_gpu()],
            ..ReconcileRequest::default()
        };
        let (reports, changes) = rig.changes_during(|| {
            [
                rig.apply(&config),
                rig.reset(&config),
                rig.run(&config, &confirm_reset),
            ]
        });
        for report in &reports {
            assert_eq!(
                health_and_faults(report),
                (HealthState::Failed, expected.clone())
            );
            assert!(failure_remedy(report).contains("reboot"));
        }
        assert_eq!(changes, [""; 0]);
        rig.reboot();
        assert_eq!(health_and_faults(&rig.converge(&config)).0, HealthState::Ok);
    }
}

#[test]
fn a_gpu_that_is_passed_through_shows_that_it_is_off_the_bus() {
    let rig = SimTestRig::with_gpu("l40s");
    rig.converge(&gpu_config("passthrough = true"));
    rig.edit_sim(|state| state.break_gpu(first_gpu(), SimGpuFailure::OffTheBus));
    assert_eq!(
        health_and_faults(&rig.plan(&gpu_config("passthrough = true"))),
        (HealthState::Failed, vec!["off-the-bus"])
    );
}

#[test]
fn the_recovery_action_is_followed_in_both_directions() {
    let (rig, config) = a100_in_halves();
    rig.start_guest("tenant", rig.devices(first_gpu())[0]);
    for (action, state) in [
        (3, HealthState::Degraded),
        (0, HealthState::Ok),
        (4, HealthState::Failed),
    ] {
        rig.edit_sim(|state| state.set_recovery_action(first_gpu(), action));
        assert_eq!(health_and_faults(&rig.apply(&config)).0, state, "{action}");
    }
    // The operator's confirmation does not override the driver's recovery action.
    let confirm_reset = ReconcileRequest {
        mode: ReconcileMode::ConfirmReset,
        gpus: vec![first_gpu()],
        ..ReconcileRequest::default()
    };
    assert_eq!(
        health_and_faults(&rig.run(&config, &confirm_reset)),
        (HealthState::Failed, vec!["recovery-action"])
    );
    rig.delete_guest("tenant");
    rig.converge(&config);

    // NVML has the action even if the log does not.
    rig.edit_sim(|state| state.gpus.get_mut(&first_gpu()).unwrap().recovery_action = 2);
    assert!(failure_remedy(&rig.assert_refused(&config, &["gpu-failed"])).contains("reboot"));
}

#[test]
fn a_gpu_that_is_not_managed_is_never_reset_and_its_operator_can_end_the_fault() {
    let rig = SimTestRig::with_gpu("a100-80gb");
    report_xid(&rig, 119);
    let report = rig.assert_refused("", &[]);
    assert_eq!(
        (health_and_faults(&report).0, report.gpus[0].state),
        (HealthState::Failed, GpuState::Unmanaged)
    );
    assert!(failure_remedy(&report).contains("nvidia-smi -r -i 0000:17:00.0"));

    let timeout = Duration::MAX;
    assert!(
        rig.sim
            .run(
                "/usr/bin/nvidia-smi",
                &["-r", "-i", "0000:17:00.0"],
                timeout
            )
            .unwrap()
            .success
    );
    rig.run(
        "",
        &ReconcileRequest {
            mode: ReconcileMode::ConfirmReset,
            gpus: vec![first_gpu()],
            ..ReconcileRequest::default()
        },
    );
    assert_eq!(health_and_faults(&rig.plan("")), (HealthState::Ok, vec![]));
}

#[test]
fn a_damaged_record_of_the_faults_does_not_count_as_healthy() {
    let (rig, config) = a100_in_halves();
    rig.write_file("/run/vgpuctl/health.v1/0000:17:00.0.json", "");
    assert_eq!(
        health_and_faults(&rig.assert_refused(&config, &["gpu-failed"])),
        (HealthState::Failed, vec!["state-corrupt"])
    );
}

#[test]
fn a_gpu_that_is_gone_has_failed() {
    let (rig, config) = a100_in_halves();
    rig.sim.replace_card(first_gpu(), None, None).unwrap();
    assert_eq!(
        health_and_faults(&rig.apply(&config)),
        (HealthState::Failed, vec!["gpu-missing"])
    );
}

#[test]
fn the_free_devices_of_a_failed_gpu_leave_nova_s_files_until_it_recovers() {
    let rig = SimTestRig::reference_host();
    let path = "/etc/nova/nova.conf.d/vgpu.conf";
    let config = format!("{REFERENCE}\n[nova]\nconfig_file = '{path}'\n");
    let apply_and_read_nova_conf = |gpus| {
        let mut report = rig.run(
            &config,
            &ReconcileRequest {
                mode: ReconcileMode::Apply,
                gpus,
                ..ReconcileRequest::default()
            },
        );
        file_sync::update_files(&rig.host, &Config::from_text(&config), &mut report, &|_| {});
        std::fs::read_to_string(rig.host.root.path(path)).unwrap()
    };
    let healthy_conf = apply_and_read_nova_conf(Vec::new());
    rig.start_guest("tenant", rig.devices(first_gpu())[1]);
    report_xid(&rig, 95);
    // A run for the other GPU alone does not bring the free devices back.
    for conf in [
        apply_and_read_nova_conf(Vec::new()),
        apply_and_read_nova_conf(vec![second_gpu()]),
    ] {
        let listed =
            ["17:00.4", "17:00.5", "17:00.6", "17:00.7", "65:00.4"].map(|vf| conf.contains(vf));
        assert_eq!(listed, [false, true, false, false, true], "{conf}");
    }
    rig.delete_guest("tenant");
    rig.host.kernel.pause(Duration::from_secs(600));
    assert_eq!(apply_and_read_nova_conf(Vec::new()), healthy_conf);

    rig.sim.replace_card(first_gpu(), None, None).unwrap();
    let conf = apply_and_read_nova_conf(Vec::new());
    assert!(
        !conf.contains("17:00.4") && conf.contains("65:00.4"),
        "{conf}"
    );
}
