//! Tests of where the config comes from, how its problems are shown, its limits, and the shipped
//! examples.

use std::fs::{self, File};
use std::path::Path;

use serde_json::json;

use crate::harness::{
    MIG_GPU, REFERENCE_CONFIG, SLICED_GPU, TestHost, definition, gpu_states, problem_codes,
    reference_with_sliced_type, repository_root, run,
};
use crate::reference::{listed_vgpus, reference_mdevs};

#[test]
fn every_example_converges_on_both_interfaces_or_says_which_it_needs() {
    let mut examples: Vec<_> = fs::read_dir(repository_root().join("config"))
        .unwrap()
        .map(|entry| entry.unwrap().path())
        .collect();
    examples.retain(|path| {
        path.extension()
            .is_some_and(|extension| extension == "toml")
    });
    assert!(examples.iter().any(|path| path.ends_with("reference.toml")));
    for path in examples {
        let name = path.display();
        let text = fs::read_to_string(&path).unwrap();
        let mut header = text
            .lines()
            .take_while(|line| line.starts_with('#') || line.is_empty());
        let init_arguments =
            header.find_map(|line| line.strip_prefix("# Try it: vgpuctl --sim DIR sim init"));
        let init_arguments =
            init_arguments.unwrap_or_else(|| panic!("{name} opens with no `Try it` line"));
        if init_arguments.contains("--interface") {
            assert!(
                text.starts_with("# Needs "),
                "{name} does not say in its first line which driver it needs"
            );
            assert_converges(&path, init_arguments);
        } else {
            assert_converges(&path, &format!("{init_arguments} --interface mdev"));
            assert_converges(&path, &format!("{init_arguments} --interface vfio"));
        }
    }
}

fn assert_converges(example: &Path, init_arguments: &str) {
    let name = format!("{} on {init_arguments}", example.display());
    let host = TestHost::simulated(init_arguments);
    let run_with_example =
        |verb: &str| run(host.command(verb).arg("--config").arg(example)).exits(0);
    run_with_example("validate --offline").stdout_has("The config is valid");
    run_with_example("validate").stdout_has("The config is valid");
    // A pool of compute GPUs needs no VFs, and no GPU is partitioned before a share needs it.
    let has_work = !example.ends_with("shares.toml");
    assert_eq!(
        run_with_example("apply --json").json()["changed"],
        has_work,
        "{name}"
    );
    let status = run_with_example("status --check --json").json();
    assert!(
        gpu_states(&status).contains(&"converged"),
        "{name}: {status}"
    );
    assert_eq!(
        run_with_example("apply --json").json()["changed"],
        false,
        "{name}"
    );
}

#[test]
fn the_config_may_be_drop_ins_a_file_a_directory_or_standard_input() {
    let first = definition(MIG_GPU, "vgpus = { A100D-40C = 1 }");
    let second = definition(SLICED_GPU, "vgpus = { A100D-40C = 1 }");
    let combined = format!("{first}{second}");
    for (arguments, files) in [
        (
            "",
            vec![
                ("etc/vgpuctl/config.toml", &first),
                ("etc/vgpuctl/config.d/b.toml", &second),
            ],
        ),
        (
            "--config host/mine",
            vec![("mine/a.toml", &first), ("mine/b.toml", &second)],
        ),
        ("--config host/mine.toml", vec![("mine.toml", &combined)]),
        ("--config -", vec![("input", &combined)]),
    ] {
        let host = TestHost::simulated("");
        host.write("input", "");
        for (path, text) in files {
            host.write(path, text);
        }
        let input = File::open(host.path("input")).unwrap();
        let mut command = host.command(&format!("apply --json {arguments}"));
        let report = run(command.stdin(input)).exits(0).json();
        assert_eq!(gpu_states(&report), ["converged"; 2], "{arguments}");
    }
}

#[test]
fn all_problems_are_shown_in_one_pass_with_their_lines() {
    let host = TestHost::simulated("");
    host.configure(
        &(definition(MIG_GPU, "vgpus = { A100-40C = 1 }") + &definition(SLICED_GPU, "vgpu = {}")),
    );
    let output = host
        .run("validate")
        .exits(2)
        .stderr_has("config.toml:3:")
        .stderr_has("3 | vgpus = { A100-40C = 1 }");
    assert_eq!(
        output
            .stderr_has("did you mean `A100D-40C`")
            .stderr_has("config.toml:6:")
            .stderr_has("`vgpus`")
            .stdout,
        ""
    );

    let report = host.run_json("validate", 2);
    assert_eq!(report["valid"], false);
    let location = &report["problems"][0]["places"][0];
    assert_eq!(
        (&location["file"], &location["line"]),
        (&json!("host/etc/vgpuctl/config.toml"), &json!(3))
    );
}

#[test]
fn offline_validation_checks_only_what_needs_no_host() {
    let host = TestHost::simulated("");
    for (config, offline_status, online_status) in [
        (REFERENCE_CONFIG.to_owned(), 0, 0),
        (reference_with_sliced_type("nvidia-6970"), 0, 2),
        (definition(MIG_GPU, "vgpus = { A100D-40C = 3 }"), 0, 2),
        (definition("0000:99:00.0", "vgpus = {}"), 0, 2),
        (definition(MIG_GPU, "vgpus = {}").repeat(2), 2, 2),
        (definition(MIG_GPU, ""), 2, 2),
    ] {
        host.configure(&config);
        for (verb, status) in [
            ("validate --offline", offline_status),
            ("validate", online_status),
        ] {
            assert_eq!(
                host.run_json(verb, status)["valid"],
                status == 0,
                "{verb}: {config}"
            );
        }
    }
}

#[test]
fn the_plan_names_the_winning_definition_and_what_it_shadows() {
    let host = TestHost::simulated("");
    let fleet = "[[vgpu_definitions]]\nmatch = { model = \"*a100*\" }\nequal_vgpus = 2\n";
    host.configure(&(fleet.to_owned() + &definition(SLICED_GPU, "passthrough = true")));
    host.run_ok("plan").stdout_has(
        "at host/etc/vgpuctl/config.toml:4, which shadows host/etc/vgpuctl/config.toml:1\n",
    );
}

fn reference_padded_to(bytes: usize) -> String {
    format!(
        "{REFERENCE_CONFIG}#{}\n",
        "x".repeat(bytes - REFERENCE_CONFIG.len() - 2)
    )
}

fn definitions_for_other_hosts(count: usize) -> String {
    let for_host = |index| {
        definition(
            MIG_GPU,
            &format!("hostname = \"other-{index}\"\nvgpus = {{}}"),
        )
    };
    (0..count).map(for_host).collect()
}

#[test]
fn a_config_at_the_limits_is_accepted() {
    let host = TestHost::simulated("");
    for config in [
        reference_padded_to(1 << 20),
        definitions_for_other_hosts(1024),
    ] {
        host.configure(&config);
        host.run_ok("validate --offline");
        host.run_ok("validate");
    }
}

#[test]
fn a_config_beyond_a_limit_exits_2_and_changes_nothing() {
    let host = TestHost::with_reference_layout();
    let log = host.driver_log();
    for (config, cause) in [
        (reference_padded_to((1 << 20) + 1), "1 MiB"),
        (definitions_for_other_hosts(1025), "1024"),
        (
            format!("a = {}{}", "[".repeat(100_000), "]".repeat(100_000)),
            "config.toml:1",
        ),
        (
            format!("a = {}1{}", "{a=".repeat(100_000), "}".repeat(100_000)),
            "config.toml:1",
        ),
        (format!("{}a = 1", "a.".repeat(100_000)), "config.toml"),
        (
            definition(SLICED_GPU, "vgpus = { A100D-4C = 4000000000 }"),
            "config.toml:3",
        ),
        (
            definition(SLICED_GPU, "equal_vgpus = 9223372036854775807"),
            "config.toml:3",
        ),
    ] {
        host.configure(&config);
        for verb in ["validate --offline", "plan", "apply"] {
            let refused = host.run(verb).exits(2).stderr_has(cause);
            assert!(
                refused.stderr.len() < 4096,
                "the message buries its point: {refused}"
            );
        }
        assert_eq!(host.driver_log(), log);
    }
    assert_eq!(
        problem_codes(&host.run_json("validate --config /dev/zero", 2)),
        ["limit"]
    );
}

#[test]
fn a_broken_config_costs_no_vgpu_at_the_next_boot() {
    let host = TestHost::with_reference_layout();
    host.configure("[[vgpu_definitions]\n");
    host.run_ok("sim reboot");
    host.run("apply").exits(2).stderr_has("config.toml:1");
    assert_eq!(listed_vgpus(&host), reference_mdevs());
}
