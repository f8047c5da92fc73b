//! GPUs that fail, and the way back.

use std::time::Duration;

use vgpuctl_agent::reconcile::{DriftController, RunMode, RunReport, RunRequest};
use vgpuctl_core::config::Config;
use vgpuctl_core::model::{GpuState, HealthState, Step};
use vgpuctl_host::ProgramRunner;
use vgpuctl_nova::file_sync;
use vgpuctl_sim::{DriverBranch, DriverInterface, DriverOperation, FaultEffect, GpuBreakage};

use crate::{REFERENCE, Rig, asking, codes, first, problem, second};

const HALVES: &str = "vgpus = { A100D-40C = 2 }";

fn halves() -> (Rig, String) {
    let rig = Rig::of("a100-80gb");
    rig.converge(&asking(HALVES));
    (rig, asking(HALVES))
}

fn faults(report: &RunReport) -> (HealthState, Vec<&'static str>) {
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

fn remedy(report: &RunReport) -> &str {
    &problem(report, "gpu-failed").remedy
}

fn resets(rig: &Rig) -> usize {
    rig.log()
        .iter()
        .filter(|line| line.ends_with("nvidia-smi -r"))
        .count()
}

fn xid(rig: &Rig, code: u32) {
    rig.edit(|state| state.report_xid(first(), None, code));
}

#[test]
fn an_idle_gpu_is_reset_and_gets_its_layout_back() {
    for (model, flavour, body) in [
        (
            "a100-80gb",
            DriverInterface::Mdev,
            "vgpus = { A100D-2-20C = 3, A100D-1-10C = 1 }",
        ),
        (
            "h100-80gb",
            DriverInterface::Vfio,
            "vgpus = { H100-3-40C = 2 }",
        ),
        (
            "h100-80gb",
            DriverInterface::Compute,
            "mig_devices = { '3g.40gb' = 2 }",
        ),
        (
            "l40s",
            DriverInterface::Mdev,
            "vgpus = { L40S-24Q = 1, L40S-12Q = 2 }",
        ),
        ("t4", DriverInterface::Mdev, "vgpus = { T4-4Q = 4 }"),
    ] {
        let rig = Rig::new(&[model], flavour, DriverBranch::R580);
        let config = asking(body);
        rig.converge(&config);
        rig.edit(|state| state.gpus.get_mut(&first()).unwrap().persistence_mode = true);
        let before = (rig.identities(), rig.instances(first()));
        xid(&rig, 119);

        let look = rig.plan(&config);
        assert_eq!(
            (faults(&look), look.gpus[0].state),
            ((HealthState::Failed, vec!["xid-119"]), GpuState::Failed)
        );
        assert!(look.gpus[0].steps.contains(&Step::ResetGpu) && resets(&rig) == 0);

        assert_eq!(
            faults(&rig.converge(&config)),
            (HealthState::Ok, vec![]),
            "{body}"
        );
        assert_eq!(
            (resets(&rig), (rig.identities(), rig.instances(first()))),
            (1, before),
            "{body}"
        );
        assert!(rig.sim.view(|state| state.gpus[&first()].persistence_mode));
    }
}

#[test]
fn an_xid_that_is_an_application_s_fault_changes_nothing() {
    let (rig, config) = halves();
    [13, 31, 43, 63, 92, 94, 151, 154]
        .into_iter()
        .for_each(|code| xid(&rig, code));
    rig.leaves_alone(&config);
    assert_eq!(faults(&rig.plan(&config)), (HealthState::Ok, vec![]));
}

#[test]
fn guests_keep_their_devices_and_the_reset_waits_until_they_have_gone() {
    let (rig, config) = halves();
    rig.start_guest("tenant", rig.devices(first())[0]);
    xid(&rig, 95);
    assert!(
        remedy(&rig.refuses(&config, &["gpu-failed"])).ends_with("`vgpuctl reset 0000:17:00.0`")
    );
    rig.stop_guest("tenant");
    assert!(remedy(&rig.refuses(&config, &["gpu-failed"])).ends_with("--ignore-stopped-guests`"));
    assert_eq!(codes(&rig.reset(&config)), ["gpu-failed", "device-claimed"]);
    rig.delete_guest("tenant");
    rig.converge(&config);
    assert_eq!(resets(&rig), 1);
}

#[test]
fn a_holder_that_no_look_finds_does_not_use_up_the_one_reset() {
    let (rig, config) = halves();
    rig.hold_unseen(rig.devices(first())[0]);
    xid(&rig, 48);
    rig.refuses(&config, &["gpu-failed"]);
    rig.edit(|state| state.stop_processes(|_| true));
    rig.converge(&config);
}

#[test]
fn a_fault_outlasts_the_kernel_s_log_and_a_driver_reload() {
    let (rig, config) = halves();
    rig.edit(|state| state.gpus.get_mut(&first()).unwrap().nvlink = true);
    rig.leaves_alone(&config);
    xid(&rig, 120);
    assert!(remedy(&rig.refuses(&config, &["gpu-failed"])).contains("NVLink peers"));
    (0..1000).for_each(|_| xid(&rig, 13));
    rig.edit(vgpuctl_sim::SimState::reload_driver).unwrap();
    assert_eq!(
        faults(&rig.apply(&config)),
        (HealthState::Failed, vec!["xid-120"])
    );
    assert_eq!((resets(&rig), rig.devices(first()).len()), (0, 2));

    // The operator has seen to the peers.
    assert_eq!((codes(&rig.reset(&config)), resets(&rig)), (vec![], 1));
    assert_eq!(faults(&rig.plan(&config)), (HealthState::Ok, vec![]));
}

#[test]
fn an_xid_of_nvlink_shows_that_there_are_peers_though_the_links_are_down() {
    for code in [74, 155] {
        let (rig, config) = halves();
        xid(&rig, code);
        assert!(remedy(&rig.refuses(&config, &["gpu-failed"])).contains("NVLink peers"));
    }
}

#[test]
fn a_monitor_of_another_gpu_does_not_use_up_the_one_reset() {
    let rig = Rig::at_reference_layout();
    let monitor = vgpuctl_sim::SimProcess {
        name: "monitor".into(),
        client_of: Some(second()),
        ..Default::default()
    };
    rig.edit(|state| state.start_process(monitor)).unwrap();
    xid(&rig, 119);
    assert!(remedy(&rig.refuses(REFERENCE, &["gpu-failed"])).contains("monitor"));
    rig.edit(|state| state.stop_processes(|_| true));
    rig.converge(REFERENCE);
}

#[test]
fn a_gpu_has_not_been_reset_while_a_guest_from_before_its_fault_runs() {
    let (rig, config) = halves();
    rig.start_guest("tenant", rig.devices(first())[0]);
    xid(&rig, 119);
    rig.apply(&config);
    let confirm = RunRequest {
        mode: RunMode::ConfirmReset,
        gpus: vec![first()],
        ..RunRequest::default()
    };
    assert!(
        problem(&rig.run(&config, &confirm), "device-held")
            .message
            .contains("guest tenant")
    );
    assert_eq!(faults(&rig.plan(&config)).0, HealthState::Failed);

    // A guest that was started after a reset by hand is no evidence against that reset.
    rig.stop_guest("tenant");
    rig.apply(&config);
    rig.edit(|state| state.gpus.get_mut(&first()).unwrap().breakage = None);
    rig.start_guest("other", rig.devices(first())[1]);
    assert_eq!(faults(&rig.run(&config, &confirm)).0, HealthState::Ok);
}

#[test]
fn a_failed_gpu_keeps_its_layout_until_the_cure() {
    for (code, body) in [
        (79, "vgpus = { A100D-40C = 1 }"),
        (74, "passthrough = true"),
    ] {
        let (rig, _) = halves();
        xid(&rig, code);
        let (report, changes) = rig.changes(|| rig.apply(&asking(body)));
        problem(&report, "awaits-cure");
        assert!(
            changes.is_empty() && report.gpus[0].steps.is_empty(),
            "{changes:?}"
        );
        rig.reboot();
        rig.converge(&asking(body));
    }
}

#[test]
fn a_hard_reboot_on_a_failed_gpu_meets_neither_a_reset_nor_a_withdrawal() {
    let (rig, config) = halves();
    let mut daemon = DriftController::new(rig.host.clone(), Config::from_text(&config));
    let mut repair_after = |seconds| {
        rig.host.kernel.pause(Duration::from_secs(seconds));
        daemon.repair(false, &|_| {}).gpus[0]
            .observed
            .withdrawn
            .clone()
    };
    rig.start_guest("tenant", rig.devices(first())[0]);
    xid(&rig, 119);
    let free = repair_after(0);
    assert!(!free.contains(&first()) && !free.is_empty());
    rig.delete_guest("tenant");
    assert_eq!((repair_after(5), resets(&rig)), (free, 0));
    assert_eq!((repair_after(120), resets(&rig)), ([first()].into(), 0));
    assert_eq!((repair_after(600), resets(&rig)), ([].into(), 1));
}

#[test]
fn the_daemon_wakes_for_a_reset_as_soon_as_the_vacated_gpu_has_settled() {
    let (rig, config) = halves();
    let config = Config::from_text(&config);
    let settle = config.settings.settle();
    let mut daemon = DriftController::new(rig.host.clone(), config);
    rig.start_guest("tenant", rig.devices(first())[0]);
    xid(&rig, 119);
    daemon.repair(false, &|_| {});
    rig.host.kernel.pause(settle * 2);
    rig.delete_guest("tenant");
    daemon.repair(false, &|_| {});

    let now = rig.host.kernel.now();
    assert_eq!(daemon.next_due(now), Some(now + settle));
    assert_eq!(resets(&rig), 0);
    rig.host.kernel.pause(settle);
    daemon.repair(false, &|_| {});
    assert_eq!(resets(&rig), 1);
}

#[test]
fn a_gpu_is_reset_unasked_only_once() {
    let (rig, config) = halves();
    xid(&rig, 109);
    rig.converge(&config);
    xid(&rig, 109);
    assert!(remedy(&rig.refuses(&config, &["gpu-failed"])).contains("only once"));
    assert_eq!(codes(&rig.reset(&config)), [""; 0]);
    xid(&rig, 109);
    rig.converge(&config);
}

#[test]
fn a_reset_that_fails_or_hangs_leaves_the_gpu_failed_with_its_layout() {
    for hangs in [false, true] {
        let (rig, config) = halves();
        let before = rig.identities();
        xid(&rig, 62);
        if hangs {
            rig.edit(|state| state.hung_programs.insert("nvidia-smi".into()));
        } else {
            rig.fault(FaultEffect::Fail, DriverOperation::ResetGpu, first(), None);
        }
        let report = rig.apply(&config);
        assert_eq!(codes(&report), ["gpu-failed", "reset-failed"]);
        assert!(problem(&report, "reset-failed").remedy.contains("power"));
        assert_eq!(rig.identities(), before);
        rig.edit(vgpuctl_sim::SimState::clear_faults);
        rig.refuses(&config, &["gpu-failed"]);
    }
}

#[test]
fn a_run_that_is_killed_in_the_teardown_leads_to_no_second_reset() {
    let (rig, config) = halves();
    let before = rig.identities();
    xid(&rig, 140);
    rig.apply_until(&config, 1, "remove");
    assert_eq!(codes(&rig.apply(&config)), ["gpu-failed"]);
    assert_eq!((resets(&rig), rig.identities()), (0, before));
}

#[test]
fn a_gpu_that_has_been_reset_is_offered_only_with_its_layout() {
    let (rig, config) = halves();
    xid(&rig, 64);
    rig.fault(
        FaultEffect::Fail,
        DriverOperation::CreateVgpu,
        first(),
        None,
    );
    let report = rig.apply(&config);
    assert_eq!((faults(&report).0, resets(&rig)), (HealthState::Failed, 1));
    assert!(remedy(&report).starts_with("it has been reset"));
    rig.edit(vgpuctl_sim::SimState::clear_faults);
    assert_eq!(
        (faults(&rig.converge(&config)).0, resets(&rig)),
        (HealthState::Ok, 1)
    );
}

#[test]
fn a_monitor_is_named_unless_vgpuctl_may_stop_its_unit() {
    let (rig, config) = halves();
    let unit = Some("nvidia-dcgm.service".to_owned());
    let monitor = vgpuctl_sim::SimProcess {
        name: "nv-hostengine".into(),
        client_of: Some(first()),
        unit,
        ..Default::default()
    };
    rig.edit(|state| state.start_process(monitor)).unwrap();
    xid(&rig, 110);
    assert!(remedy(&rig.refuses(&config, &["gpu-failed"])).contains("nv-hostengine"));
    rig.converge(&format!(
        "{config}[host]\nstop_units = ['nvidia-dcgm.service']"
    ));
    assert!(rig.sim.view(|state| !state.processes[0].stopped));
}

#[test]
fn no_gpu_is_reset_unasked_while_a_process_cannot_be_read() {
    let rig = Rig::new(&["h100-80gb"], DriverInterface::Compute, DriverBranch::R580);
    let config = asking("mig_devices = { '3g.40gb' = 2 }");
    rig.converge(&config);
    let confined = vgpuctl_sim::SimProcess {
        client_of: Some(first()),
        has_unreadable_files: true,
        ..Default::default()
    };
    rig.edit(|state| state.start_process(confined)).unwrap();
    xid(&rig, 110);
    assert!(remedy(&rig.refuses(&config, &["gpu-failed"])).contains("cannot be read"));
}

#[test]
fn only_a_reboot_cures_a_gpu_that_is_off_the_bus() {
    for (is_logged, expected) in [
        (true, vec!["xid-79", "off-the-bus"]),
        (false, vec!["off-the-bus"]),
    ] {
        let (rig, config) = halves();
        if is_logged {
            xid(&rig, 79);
        } else {
            rig.edit(|state| state.break_gpu(first(), GpuBreakage::OffTheBus));
        }
        let confirm = RunRequest {
            mode: RunMode::ConfirmReset,
            gpus: vec![first()],
            ..RunRequest::default()
        };
        let (reports, changes) = rig.changes(|| {
            [
                rig.apply(&config),
                rig.reset(&config),
                rig.run(&config, &confirm),
            ]
        });
        for report in &reports {
            assert_eq!(faults(report), (HealthState::Failed, expected.clone()));
            assert!(remedy(report).contains("reboot"));
        }
        assert_eq!(changes, [""; 0]);
        rig.reboot();
        assert_eq!(faults(&rig.converge(&config)).0, HealthState::Ok);
    }
}

#[test]
fn a_gpu_that_is_passed_through_shows_that_it_is_off_the_bus() {
    let rig = Rig::of("l40s");
    rig.converge(&asking("passthrough = true"));
    rig.edit(|state| state.break_gpu(first(), GpuBreakage::OffTheBus));
    assert_eq!(
        faults(&rig.plan(&asking("passthrough = true"))),
        (HealthState::Failed, vec!["off-the-bus"])
    );
}

#[test]
fn the_recovery_action_is_followed_in_both_directions() {
    let (rig, config) = halves();
    rig.start_guest("tenant", rig.devices(first())[0]);
    for (action, state) in [
        (3, HealthState::Degraded),
        (0, HealthState::Ok),
        (4, HealthState::Failed),
    ] {
        rig.edit(|state| state.set_recovery_action(first(), action));
        assert_eq!(faults(&rig.apply(&config)).0, state, "{action}");
    }
    // The operator's word does not count against the driver's.
    let confirm = RunRequest {
        mode: RunMode::ConfirmReset,
        gpus: vec![first()],
        ..RunRequest::default()
    };
    assert_eq!(
        faults(&rig.run(&config, &confirm)),
        (HealthState::Failed, vec!["recovery-action"])
    );
    rig.delete_guest("tenant");
    rig.converge(&config);

    // NVML has the action even if the log does not.
    rig.edit(|state| state.gpus.get_mut(&first()).unwrap().recovery_action = 2);
    assert!(remedy(&rig.refuses(&config, &["gpu-failed"])).contains("reboot"));
}

#[test]
fn a_gpu_that_is_not_managed_is_never_reset_and_its_operator_can_end_the_fault() {
    let rig = Rig::of("a100-80gb");
    xid(&rig, 119);
    let report = rig.refuses("", &[]);
    assert_eq!(
        (faults(&report).0, report.gpus[0].state),
        (HealthState::Failed, GpuState::Unmanaged)
    );
    assert!(remedy(&report).contains("nvidia-smi -r -i 0000:17:00.0"));

    let limit = Duration::MAX;
    assert!(
        rig.sim
            .run("/usr/bin/nvidia-smi", &["-r", "-i", "0000:17:00.0"], limit)
            .unwrap()
            .success
    );
    rig.run(
        "",
        &RunRequest {
            mode: RunMode::ConfirmReset,
            gpus: vec![first()],
            ..RunRequest::default()
        },
    );
    assert_eq!(faults(&rig.plan("")), (HealthState::Ok, vec![]));
}

#[test]
fn a_damaged_record_of_the_faults_does_not_pass_for_health() {
    let (rig, config) = halves();
    rig.put("/run/vgpuctl/health.v1/0000:17:00.0.json", "");
    assert_eq!(
        faults(&rig.refuses(&config, &["gpu-failed"])),
        (HealthState::Failed, vec!["state-corrupt"])
    );
}

#[test]
fn a_gpu_that_is_gone_has_failed() {
    let (rig, config) = halves();
    rig.sim.replace_card(first(), None, None).unwrap();
    assert_eq!(
        faults(&rig.apply(&config)),
        (HealthState::Failed, vec!["gpu-missing"])
    );
}

#[test]
fn the_free_devices_of_a_failed_gpu_leave_nova_s_files_until_the_cure() {
    let rig = Rig::reference_host();
    let path = "/etc/nova/nova.conf.d/vgpu.conf";
    let config = format!("{REFERENCE}\n[nova]\nconfig_file = '{path}'\n");
    let tell_nova = |gpus| {
        let mut report = rig.run(
            &config,
            &RunRequest {
                mode: RunMode::Apply,
                gpus,
                ..RunRequest::default()
            },
        );
        file_sync::update_files(&rig.host, &Config::from_text(&config), &mut report, &|_| {});
        std::fs::read_to_string(rig.host.root.path(path)).unwrap()
    };
    let whole = tell_nova(Vec::new());
    rig.start_guest("tenant", rig.devices(first())[1]);
    xid(&rig, 95);
    // A run for the other GPU alone does not bring them back.
    for conf in [tell_nova(Vec::new()), tell_nova(vec![second()])] {
        let listed =
            ["17:00.4", "17:00.5", "17:00.6", "17:00.7", "65:00.4"].map(|vf| conf.contains(vf));
        assert_eq!(listed, [false, true, false, false, true], "{conf}");
    }
    rig.delete_guest("tenant");
    rig.host.kernel.pause(Duration::from_secs(600));
    assert_eq!(tell_nova(Vec::new()), whole);

    rig.sim.replace_card(first(), None, None).unwrap();
    let conf = tell_nova(Vec::new());
    assert!(
        !conf.contains("17:00.4") && conf.contains("65:00.4"),
        "{conf}"
    );
}
