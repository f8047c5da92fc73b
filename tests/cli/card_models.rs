//! Tests of the simulated card models, and of how `match` selects them.

use crate::harness::{TestHost, array_items, definition, field_of_each, gpu_states, problem_codes};
use crate::running::DaemonProcess;

fn definition_matching(keys: &str, body: &str) -> String {
    format!("[[vgpu_definitions]]\nmatch = {{ {keys} }}\n{body}\n")
}

#[test]
fn each_card_takes_the_most_of_a_type_that_nvidia_allows_and_no_more() {
    for (model, name, max_count) in [
        ("l4", "L4-1Q", 24),
        ("a2", "A2-4C", 4),
        ("a16", "A16-2B", 8),
        ("v100", "V100-8Q", 2),
        ("a40", "A40-6C", 8),
        ("l40s", "L40S-16C", 3),
        ("h200-nvl", "H200-8C", 16),
        ("h200-nvl", "H200-3-71C", 2),
        ("rtx-pro-6000", "DC-2B", 32),
        ("rtx-pro-6000", "DC-1-2Q", 48),
    ] {
        let config_for =
            |count: usize| definition("17:00.0", &format!("vgpus = {{ {name} = {count} }}"));
        let host = TestHost::converged(&format!("--gpu {model}@17:00.0"), &config_for(max_count));
        let status = host.run_json("status", 0);
        let type_names = field_of_each(&status["gpus"][0]["vgpus"], "type_name");
        assert!(
            type_names.len() == max_count
                && type_names.iter().all(|type_name| type_name.ends_with(name)),
            "{type_names:?}"
        );
        host.configure(&config_for(max_count + 1));
        assert_eq!(
            problem_codes(&host.run_json("validate", 2)),
            ["does-not-fit"],
            "{name}"
        );
    }
}

#[test]
fn a_subsystem_id_tells_an_a2_from_an_a16_and_beats_a_device_id() {
    let config = definition_matching("device_id = '10de:25b6'", "vgpus = { A16-16Q = 1 }")
        + &definition_matching("subsystem_id = '10de:157e'", "vgpus = { A2-8Q = 2 }");
    let status =
        TestHost::converged("--gpu a16@17:00.0 --gpu a2@65:00.0", &config).run_json("status", 0);
    assert_eq!(
        field_of_each(&status["gpus"][0]["vgpus"], "type_name"),
        ["NVIDIA A16-16Q"]
    );
    assert_eq!(
        field_of_each(&status["gpus"][1]["vgpus"], "type_name"),
        ["NVIDIA A2-8Q"; 2]
    );
}

#[test]
fn a_match_on_a_fact_from_the_driver_waits_for_the_driver() {
    for (fault, keys) in [
        ("late-driver", "mig_capable = true"),
        ("late-types", "offers = 'A100D-40C'"),
    ] {
        let host = TestHost::simulated("--gpu a100-80gb@17:00.0 --gpu t4@3b:00.0");
        host.configure(&definition_matching(keys, "equal_vgpus = 2"));
        host.run_ok(&format!("sim fault {fault} 20s"));
        assert_eq!(
            gpu_states(&host.run_json("apply", 0)),
            ["converged", "unmanaged"],
            "{keys}"
        );
    }
}

#[test]
fn a_part_of_a_match_that_cannot_be_read_does_not_widen_it() {
    let host = TestHost::simulated("--gpu a16@17:00.0");
    for invalid_key in ["subsystem_id = '157e'", "mig_capable = 2", "offers = ''"] {
        host.configure(&definition_matching(
            &format!("model = '*', {invalid_key}"),
            "passthrough = true",
        ));
        assert_eq!(
            array_items(&host.run_json("plan", 2)["gpus"][0]["steps"]).len(),
            0,
            "{invalid_key}"
        );
    }
}

#[test]
fn a_match_that_nearly_selects_a_card_is_reported() {
    let host = TestHost::simulated("--gpu a100-40gb@17:00.0");
    let pool = "[[pools]]\nname = 'lab'\nmatch = { model = 'a100*' }\n".to_owned();
    for config in [
        definition_matching("model = 'A100'", "vgpus = {}"),
        definition_matching("model = '*40GB*A100*'", "vgpus = {}"),
        pool,
    ] {
        host.configure(&config);
        for verb in ["validate", "plan", "apply"] {
            assert_eq!(
                problem_codes(&host.run_json(verb, 0)),
                ["match-selects-nothing"],
                "{verb}: {config}"
            );
        }
    }
    host.run_ok("plan")
        .stderr_has("0000:17:00.0 is called \"NVIDIA A100-PCIE-40GB\"");
    host.configure(&definition_matching("model = 'A100'", "vgpus = {}"));
    host.run_ok("plan")
        .stderr_has("`model = \"A100\"` selects no GPU");
}

#[test]
fn a_match_for_other_cards_or_other_hosts_is_silent() {
    let host = TestHost::simulated("--gpu a100-40gb@17:00.0");
    for config in [
        definition_matching("model = 'A10'", "vgpus = {}"),
        definition_matching("model = '*A100*80GB*'", "vgpus = {}"),
        definition_matching("model = 'A100', device_id = '10de:20b5'", "vgpus = {}"),
        definition_matching("model = 'A100'", "vgpus = {}\nhostname = 'elsewhere'"),
    ] {
        host.configure(&config);
        let plan = host.run_json("plan", 0);
        assert_eq!(
            (gpu_states(&plan), problem_codes(&plan)),
            (vec!["unmanaged"], vec![]),
            "{config}"
        );
    }
}

#[test]
fn a_user_or_group_that_does_not_exist_is_reported() {
    let host = TestHost::simulated("");
    host.configure(
        "api.readers = ['no-such-user-here', 'root']\n\
         [[pools]]\nname = 'lab'\nmatch = { model = '*' }\ngroups = ['root', 'no-such-group-here', 54321]\n",
    );
    for verb in ["validate", "plan", "apply"] {
        assert_eq!(
            problem_codes(&host.run_json(verb, 0)),
            ["unknown-account"; 2],
            "{verb}"
        );
    }
    let warning = "the pool lab names the group `no-such-group-here`";
    host.run_ok("validate").stderr_has(warning);
    host.run_ok("doctor")
        .stdout_has("warning  config")
        .stdout_has(warning);

    let daemon = DaemonProcess::start(&host, "", warning);
    host.configure("api.readers = ['no-such-reader-here']");
    daemon.reload();
    daemon.wait_for_log("names the user `no-such-reader-here`");
}
