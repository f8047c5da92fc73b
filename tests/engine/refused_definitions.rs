//! Tests of definitions that get an error or a warning, each beside the nearest one that gets none.

use vgpuctl_agent::reconcile::ReconcileReport;
use vgpuctl_core::config::Config;
use vgpuctl_core::plan::{certain_conflicts, nova_objection};
use vgpuctl_sim::DriverBranch::{R535, R580};
use vgpuctl_sim::SimDriverInterface::{Mdev, Vfio};

use crate::{
    GpuState, SimTestRig, error_codes, expect_problem, first_gpu, gpu_config, gpu_config_for,
    gpu_states, second_gpu,
};

const WITH_UUID: &str = "virtual_functions = [{ mdev_type = 697, index = 0, uuid = '44444444-4444-4444-4444-444444444444' }]";

/// Returns the codes of all problems, warnings included.
fn all_codes(report: &ReconcileReport) -> Vec<&str> {
    report
        .all_problems()
        .map(|problem| problem.code.name())
        .collect()
}

#[test]
fn what_a_card_cannot_do_is_refused_before_anything_is_changed() {
    for (model, body, code) in [
        (
            "a100-80gb",
            "mig_devices = { '1g.10gb+me' = 2 }",
            "does-not-fit",
        ),
        (
            "a30",
            "mig_devices = { '1g.6gb+me' = 1, '2g.12gb+me' = 1 }",
            "does-not-fit",
        ),
        (
            "a40",
            "vgpus = { A40-24Q = 3 }\nscheduler.policy = 'fixed-share'",
            "does-not-fit",
        ),
        (
            "a30",
            "vgpus = { A30-4-24C = 1 }\nscheduler.policy = 'equal-share'",
            "conflict",
        ),
        (
            "gvt-g",
            "equal_vgpus = 4\nscheduler.policy = 'equal-share'",
            "unsupported",
        ),
        ("gvt-g", "equal_vgpus = 4\nparams.a = 1", "unsupported"),
    ] {
        assert_eq!(
            gpu_states(&SimTestRig::with_gpu(model).assert_refused(&gpu_config(body), &[code])),
            [GpuState::Invalid],
            "{body}"
        );
    }
}

#[test]
fn there_are_no_more_vgpus_than_vfs() {
    let rig = SimTestRig::with_gpu("a40");
    rig.alter_card(|card| card.total_vfs = 3);
    let report = rig.assert_refused(&gpu_config("equal_vgpus = 4"), &["does-not-fit"]);
    assert_eq!(
        expect_problem(&report, "does-not-fit").remedy,
        "at most 3 × A40-12Q would fit"
    );
}

#[test]
fn a_layout_with_no_room_is_spelled_out_and_the_driver_is_blamed_only_if_it_is_the_cause() {
    for (model, branch, counts, ending) in [
        (
            "a40",
            R535,
            "A40-24Q = 1, A40-24A = 1",
            "A40-24A: its driver allows one type at a time",
        ),
        ("a40", R535, "A40-24Q = 3", "no room for 3 × A40-24Q"),
        (
            "a40",
            R580,
            "A40-24Q = 2, A40-24A = 1",
            "no room for 2 × A40-24Q, 1 × A40-24A",
        ),
        (
            "a40",
            R580,
            "A40-24Q = 2, A40-12Q = 1",
            "no room for 2 × A40-24Q, 1 × A40-12Q",
        ),
    ] {
        let report = SimTestRig::new(&[model], Mdev, branch)
            .plan(&gpu_config(&format!("vgpus = {{ {counts} }}")));
        let message = &expect_problem(&report, "does-not-fit").message;
        assert!(message.ends_with(ending), "{message}");
    }
}

#[test]
fn a_plan_warns_of_what_it_cannot_know_or_honour_and_of_nothing_else() {
    for (model, interface, branch, body, expected) in [
        (
            "a100-80gb",
            Mdev,
            R535,
            "mig_devices = { '2g.20gb' = 1 }",
            &["plan-incomplete"][..],
        ),
        (
            "a100-80gb",
            Mdev,
            R580,
            "mig_devices = { '2g.20gb' = 1 }",
            &[],
        ),
        ("a100-80gb", Mdev, R535, "equal_vgpus = 2", &[]),
        ("a100-80gb", Vfio, R580, WITH_UUID, &["uuid-unused"]),
        ("a100-80gb", Mdev, R580, WITH_UUID, &[]),
        (
            "a40",
            Vfio,
            R580,
            "equal_vgpus = 2\n[nova]\nrelease = 30",
            &["nova-unsupported"],
        ),
        (
            "a40",
            Vfio,
            R580,
            "equal_vgpus = 2\n[nova]\nrelease = 31",
            &[],
        ),
        (
            "a40",
            Vfio,
            R580,
            "virtual_functions = []\n[nova]\nrelease = 30",
            &[],
        ),
        ("a40", Mdev, R580, "vgpus = { A40-12Q = 3 }\n[nova]", &[]),
        (
            "t4",
            Mdev,
            R580,
            "vgpus = { T4-4Q = 3 }\n[nova]",
            &["nova-overfills"],
        ),
        ("t4", Mdev, R580, "vgpus = { T4-4Q = 4 }\n[nova]", &[]),
    ] {
        let report = SimTestRig::new(&[model], interface, branch).plan(&gpu_config(body));
        assert_eq!(
            all_codes(&report),
            expected,
            "{body} on {interface:?} {branch:?}"
        );
    }
}

#[test]
fn a_hostname_matches_with_or_without_its_domain() {
    for (glob, expected) in [
        ("gpu01", GpuState::Pending),
        ("*.example.org", GpuState::Pending),
        ("example", GpuState::Unmanaged),
    ] {
        let rig = SimTestRig::with_gpu("t4");
        rig.edit_sim(|state| state.hostname = "gpu01.example.org".into());
        assert_eq!(
            gpu_states(&rig.plan(&gpu_config(&format!(
                "hostname = '{glob}'\nequal_vgpus = 2"
            )))),
            [expected]
        );
    }
}

#[test]
fn a_match_may_name_a_uuid_only_if_one_gpu_follows_it() {
    let matching = format!("[[vgpu_definitions]]\nmatch.model = '*A100*'\n{WITH_UUID}\n");
    for (other, rest, expected) in [
        ("a100-80gb", String::new(), &["conflict"; 2][..]),
        (
            "a100-80gb",
            gpu_config_for(second_gpu(), "equal_vgpus = 2"),
            &[],
        ),
        ("a40", String::new(), &[]),
    ] {
        let report =
            SimTestRig::new(&["a100-80gb", other], Mdev, R580).plan(&(matching.clone() + &rest));
        assert_eq!(error_codes(&report), expected, "{other} {rest}");
    }
}

#[test]
fn a_tie_is_certain_without_a_host_only_if_selector_and_hostname_are_the_same() {
    let two = "equal_vgpus = 2";
    let two_on_this_host = "equal_vgpus = 2\nhostname = 'gpu01'";
    let matching = |model| format!("[[vgpu_definitions]]\nmatch.model = '{model}'\n{two}\n");
    for (config, ties) in [
        (gpu_config(two) + &gpu_config_for(first_gpu(), two), 1),
        (gpu_config(two) + &gpu_config_for(second_gpu(), two), 0),
        (gpu_config(two) + &gpu_config(two_on_this_host), 0),
        (matching("*T4") + &matching("*T4"), 1),
        (matching("*T4") + &matching("*A40"), 0),
    ] {
        assert_eq!(
            certain_conflicts(&Config::from_text(&config)).len(),
            ties,
            "{config}"
        );
    }
}

#[test]
fn nova_can_name_a_gpu_in_any_pci_domain_of_four_digits() {
    let vgpu_type = "nvidia-233".parse().unwrap();
    for (address, expected) in [
        ("ffff:17:00.0", None),
        ("10000:17:00.0", Some("nova-unsupported")),
    ] {
        let objection = nova_objection(address.parse().unwrap(), None, &[&vgpu_type].into(), None);
        assert_eq!(objection.map(|problem| problem.code.name()), expected);
    }
}

#[test]
fn a_uuid_that_another_gpu_has_live_or_on_record_is_refused() {
    let rig = SimTestRig::reference_host();
    let before = gpu_config_for(second_gpu(), WITH_UUID);
    rig.converge(&before);
    let moved = gpu_config(WITH_UUID);
    assert!(
        expect_problem(&rig.assert_refused(&moved, &["uuid-taken"]), "uuid-taken")
            .message
            .ends_with("0000:65:00.0")
    );
    rig.reboot();
    assert_eq!(error_codes(&rig.plan(&moved)), ["uuid-taken"]);
    // The GPU that has it live may keep it, though the other's record still names it.
    rig.enable_vfs_by_hand();
    rig.create_by_hand("0000:17:00.4", "nvidia-697", 4);
    assert_eq!(rig.plan(&moved).gpus[0].state, GpuState::Pending);
}

#[test]
fn advice_lists_only_the_types_of_which_some_would_fit() {
    let report =
        SimTestRig::with_gpu("a40").plan(&gpu_config("vgpus = { A40-48Q = 2, A40-24Q = 3 }"));
    assert_eq!(
        expect_problem(&report, "does-not-fit").remedy,
        "this much would fit: 1 × A40-48Q"
    );
}
