//! Tests of changes to a host that is in use: exit statuses, `--gpu`, `reset` and `unmanage`.

use serde_json::json;

use crate::harness::{
    MIG_GPU, REFERENCE_CONFIG, SLICED_GPU, TestHost, array_items, definition, field_of_each,
    gpu_states, problem_codes, reference_with_sliced_type,
};
use crate::reference::{listed_vgpus, reference_mdevs};

const START_GUEST: &str = "sim start-guest render-1 --vgpu 0000:65:00.4";

fn config_for_both_gpus(mig_gpu: &str, sliced_gpu: &str) -> String {
    definition(MIG_GPU, mig_gpu) + &definition(SLICED_GPU, sliced_gpu)
}

#[test]
fn each_situation_has_its_exit_statuses() {
    const VERBS: [&str; 6] = [
        "status",
        "status --check",
        "plan",
        "plan --check",
        "validate",
        "apply",
    ];
    let smaller = "vgpus = { A100D-10C = 1 }";
    let unknown = "vgpus = { A100D-11C = 1 }";
    let inject_failure = "sim fault fail create-vgpu --gpu 0000:17:00.0 --times 1";
    for (name, config, commands, expected) in [
        (
            "converged",
            REFERENCE_CONFIG.to_owned(),
            &[START_GUEST][..],
            [0, 0, 0, 0, 0, 0],
        ),
        (
            "pending",
            reference_with_sliced_type("nvidia-694"),
            &[],
            [0, 4, 0, 4, 0, 0],
        ),
        (
            "blocked",
            reference_with_sliced_type("nvidia-694"),
            &[START_GUEST],
            [0, 3, 3, 3, 0, 3],
        ),
        (
            "blocked and pending",
            config_for_both_gpus(smaller, smaller),
            &[START_GUEST],
            [0, 3, 3, 3, 0, 3],
        ),
        (
            "invalid",
            reference_with_sliced_type("nvidia-6970"),
            &[],
            [0, 2, 2, 2, 2, 2],
        ),
        ("not TOML", "[[".to_owned(), &[], [0, 2, 2, 2, 2, 2]),
        (
            "invalid and blocked",
            config_for_both_gpus(unknown, smaller),
            &[START_GUEST],
            [0, 2, 2, 2, 2, 2],
        ),
        (
            "failing and blocked",
            config_for_both_gpus(smaller, smaller),
            &[START_GUEST, inject_failure],
            [0, 3, 3, 3, 0, 1],
        ),
        (
            "failing and invalid",
            config_for_both_gpus(smaller, unknown),
            &[inject_failure],
            [0, 2, 2, 2, 2, 1],
        ),
    ] {
        let host = TestHost::with_reference_layout();
        for command in commands {
            host.run_ok(command);
        }
        host.configure(&config);
        let statuses = VERBS.map(|verb| {
            let output = host.run(&format!("{verb} --json"));
            assert!(output.json().is_object(), "{name}: {output}");
            output.status.code().unwrap()
        });
        assert_eq!(statuses, expected, "{name}: {VERBS:?}");
        host.assert_no_harm();
    }
}

#[test]
fn a_blocked_change_names_the_guest_and_the_other_gpu_converges() {
    let host = TestHost::with_reference_layout();
    host.run_ok(START_GUEST);
    host.configure(&config_for_both_gpus(
        "vgpus = { A100D-7-80C = 1 }",
        "vgpus = { A100D-80C = 1 }",
    ));
    host.run("plan")
        .exits(3)
        .stdout_has("guest render-1 is running");

    let report = host.run_json("apply", 3);
    assert_eq!(
        (gpu_states(&report), problem_codes(&report)),
        (vec!["converged", "blocked"], vec!["device-held"])
    );
    assert_eq!(
        (&report["changed"], &report["gpus"][1]["steps"]),
        (&json!(true), &json!([]))
    );
    for field in ["message", "remedy"] {
        assert!(
            field_of_each(&report["gpus"][1]["problems"], field)[0].contains("render-1"),
            "{report}"
        );
    }
    host.run("apply").exits(3).stderr_has("render-1");
    assert_eq!(listed_vgpus(&host)[1..], reference_mdevs()[4..]);

    host.run_ok("sim delete-guest render-1");
    host.run_ok("apply");
    assert_eq!(
        field_of_each(
            &host.run_json("status --check", 0)["gpus"][1]["vgpus"],
            "type"
        ),
        ["nvidia-698"]
    );
}

#[test]
fn only_a_stopped_guest_can_be_overruled_and_only_on_a_named_gpu() {
    let host = TestHost::with_reference_layout();
    host.run_ok(START_GUEST);
    host.configure(&reference_with_sliced_type("nvidia-694"));
    let apply_ignoring_stopped = format!("apply --gpu {SLICED_GPU} --ignore-stopped-guests");
    host.run(&apply_ignoring_stopped).exits(3);
    host.run_ok("sim stop-guest render-1");
    host.run("apply").exits(3).stderr_has("render-1");
    host.run("apply --ignore-stopped-guests")
        .exits(2)
        .stderr_has("--gpu");
    assert_eq!(listed_vgpus(&host), reference_mdevs());

    host.run_ok(&apply_ignoring_stopped.replace("apply", "plan"))
        .stdout_has("2 to remove");
    host.run_ok(&apply_ignoring_stopped);
    assert_eq!(listed_vgpus(&host)[4][1], "nvidia-694");
}

#[test]
fn the_gpu_option_narrows_plan_and_apply() {
    let host = TestHost::simulated("");
    host.configure(REFERENCE_CONFIG);
    for verb in ["plan", "apply"] {
        let report = host.run_json(&format!("{verb} --gpu {SLICED_GPU}"), 0);
        assert_eq!(field_of_each(&report["gpus"], "pci_address"), [SLICED_GPU]);
        host.run(&format!("{verb} --gpu 0000:99:00.0"))
            .exits(2)
            .stderr_has("there is no GPU at 0000:99:00.0");
    }
    assert_eq!(
        gpu_states(&host.run_json("status", 0)),
        ["pending", "converged"]
    );
    assert!(!host.driver_log().to_string().contains(MIG_GPU));
    host.run(&format!("plan --check --gpu {SLICED_GPU}"))
        .exits(0);
    host.run(&format!("plan --check --gpu {SLICED_GPU} --gpu {MIG_GPU}"))
        .exits(4);
}

#[test]
fn status_shows_each_state() {
    for (config, commands, expected) in [
        (String::new(), &[][..], ["orphaned", "orphaned"]),
        (
            String::new(),
            &["unmanage 0000:65:00.0"],
            ["orphaned", "unmanaged"],
        ),
        (
            reference_with_sliced_type("nvidia-694"),
            &[],
            ["converged", "pending"],
        ),
        (
            reference_with_sliced_type("nvidia-694"),
            &[START_GUEST],
            ["converged", "blocked"],
        ),
        (
            reference_with_sliced_type("nvidia-6970"),
            &[],
            ["converged", "invalid"],
        ),
        (
            REFERENCE_CONFIG.to_owned(),
            &["sim refit 0000:65:00.0"],
            ["pending", "missing"],
        ),
    ] {
        let host = TestHost::with_reference_layout();
        host.configure(&config);
        for command in commands {
            host.run_ok(command);
        }
        assert_eq!(gpu_states(&host.run_json("status", 0)), expected);
        let mut output = host.run_ok("status");
        for state in expected {
            output = output.stdout_has(&format!("  {state}"));
        }
    }
}

#[test]
fn a_failure_shows_in_status_until_an_apply_succeeds() {
    let host = TestHost::simulated("");
    host.configure(REFERENCE_CONFIG);
    host.run_ok(&format!("sim fault fail create-vgpu --gpu {MIG_GPU}"));
    assert_eq!(
        gpu_states(&host.run_json("apply", 1)),
        ["failed", "converged"]
    );
    assert_eq!(
        gpu_states(&host.run_json("status", 0)),
        ["failed", "converged"]
    );
    host.run("status --check")
        .exits(1)
        .stdout_has("cannot create vGPU");

    host.run_ok("sim fault clear");
    host.run_ok("apply");
    host.run_ok("status --check");
}

#[test]
fn reset_rebuilds_an_idle_gpu_and_refuses_a_busy_one() {
    let host = TestHost::with_reference_layout();
    host.run_ok(START_GUEST);
    let report = host.run_json(&format!("reset {MIG_GPU}"), 0);
    assert_eq!(field_of_each(&report["gpus"], "pci_address"), [MIG_GPU]);
    let actions = field_of_each(&report["gpus"][0]["steps"], "action");
    for action in [
        "remove_vgpu",
        "disable_vfs",
        "enable_vfs",
        "create_mig_instance",
        "create_vgpu",
    ] {
        assert!(actions.contains(&action), "no {action} in {actions:?}");
    }
    assert_eq!(listed_vgpus(&host), reference_mdevs());

    let reset = format!("reset {SLICED_GPU}");
    let log = host.driver_log();
    host.run(&format!("{reset} --ignore-stopped-guests"))
        .exits(3)
        .stderr_has("render-1");
    assert_eq!(host.driver_log(), log);
    host.run_ok("sim stop-guest render-1");
    host.run(&reset).exits(3).stderr_has("render-1");
    host.run_ok(&format!("{reset} --ignore-stopped-guests"));
    host.run_ok("sim start-guest render-1");

    TestHost::simulated("")
        .run(&reset)
        .exits(2)
        .stderr_has("has no layout to rebuild");
}

#[test]
fn unmanage_forgets_a_gpu_and_leaves_its_devices() {
    let host = TestHost::with_reference_layout();
    host.configure("");
    let log = host.driver_log();
    assert_eq!(
        gpu_states(&host.run_json(&format!("unmanage {SLICED_GPU}"), 0)),
        ["unmanaged"]
    );
    assert_eq!(
        (host.driver_log(), listed_vgpus(&host)),
        (log, reference_mdevs())
    );

    host.run_ok("sim reboot");
    host.run_ok("apply");
    assert_eq!(listed_vgpus(&host), reference_mdevs()[..4]);
}

#[test]
fn unmanage_removes_devices_when_asked_but_not_a_guest_s() {
    let host = TestHost::with_reference_layout();
    host.run_ok(START_GUEST);
    host.run(&format!("unmanage {SLICED_GPU} --remove-devices"))
        .exits(3)
        .stderr_has("render-1");
    host.run_ok(&format!("unmanage {MIG_GPU} --remove-devices"))
        .stderr_has("the config still selects 0000:17:00.0");

    let gpu = host.run_json("status", 0)["gpus"][0].take();
    assert_eq!(
        (&gpu["vfs"], array_items(&gpu["mig_instances"]).len()),
        (&json!(0), 0)
    );
    assert_eq!(listed_vgpus(&host), reference_mdevs()[4..]);
    host.assert_no_harm();
}
