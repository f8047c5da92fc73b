//! Tests of what holds for every verb: flags, streams, colour, JSON on failure, and empty hosts.

use std::fs::File;

use crate::harness::{BINARY, REFERENCE_CONFIG, TestHost, field_of_each, problem_codes, run};

const ESCAPE: char = '\x1b';

#[test]
fn global_flags_may_stand_before_or_after_the_verb() {
    let host = TestHost::simulated("");
    host.write("other.toml", REFERENCE_CONFIG);
    host.run_ok("--config host/other.toml apply");
    let flags = "--sim host --json --config host/other.toml";
    for verb in [
        "status",
        "plan --check",
        "validate",
        "nova config",
        "sim log",
    ] {
        let run_json = |line: String| {
            let mut command = host.program(BINARY);
            run(command.args(line.split(' '))).exits(0).json()
        };
        let before = run_json(format!("{flags} {verb}"));
        let after = run_json(format!("{verb} {flags}"));
        assert_eq!(before, after, "{verb}");
        assert!(
            !after.to_string().contains("orphaned"),
            "{verb} did not read the named config"
        );
    }
}

#[test]
fn bad_usage_exits_2_with_a_message_or_with_one_json_document() {
    let host = TestHost::simulated("");
    for (arguments, cause) in [
        ("--sim host aply", "unrecognized subcommand 'aply'"),
        ("--sim host plan --force", "--force"),
        ("--sim host reset", "<ADDRESS>"),
        ("--sim host types 17", "17"),
        ("--sim host inventory --nova-release soon", "soon"),
        ("--sim host --root host status", "--sim and --root"),
        ("--sim nowhere status", "holds no simulated host"),
        ("--root nowhere status", "is not a directory"),
        ("--root host sim reboot", "which simulated host"),
        ("--sim host sim init", "already holds a host"),
        ("--sim new sim init --gpu a101@0000:01:00.0", "a101"),
        (
            "--sim host sim stop-guest nobody",
            "there is no guest nobody",
        ),
        (
            "--sim host --config nothing.toml apply",
            "cannot read nothing.toml",
        ),
        ("--sim host --config - daemon", "standard input"),
    ] {
        run(host.program(BINARY).args(arguments.split(' ')))
            .exits(2)
            .stderr_has(cause);
        let mut command = host.program(BINARY);
        command.args(arguments.split(' ')).arg("--json");
        let report = run(&mut command).exits(2).json();
        let problems = &report["problems"];
        assert!(
            field_of_each(problems, "message")[0].contains(cause),
            "{arguments}: {report}"
        );
        assert!(
            !field_of_each(problems, "remedy")[0].is_empty()
                && !problem_codes(&report)[0].is_empty(),
            "{report}"
        );
    }
}

#[test]
fn a_missing_verb_is_called_that_in_json() {
    let host = TestHost::simulated("");
    for arguments in ["", "nova", "sim", "sim fault"] {
        let report = host.run_json(arguments, 2);
        assert!(
            field_of_each(&report["problems"], "message")[0].contains("requires a subcommand"),
            "{report}"
        );
    }
}

#[test]
fn a_mistyped_verb_gets_its_correction_in_json_too() {
    let report = TestHost::simulated("").run_json("aply", 2);
    assert!(
        field_of_each(&report["problems"], "remedy")[0].contains("'apply'"),
        "{report}"
    );
}

#[test]
fn help_and_version_go_to_stdout_and_exit_0() {
    let host = TestHost::empty("--root");
    let help = host.run_ok("--help").stdout_has("3 blocked by a guest");
    assert!(!help.stdout.contains("worker"), "{help}");
    host.run_ok("--version")
        .stdout_has(env!("CARGO_PKG_VERSION"));
}

#[test]
fn results_go_to_stdout_and_progress_to_stderr() {
    let host = TestHost::simulated("");
    host.configure(REFERENCE_CONFIG);
    let applied = host
        .run_ok("apply")
        .stderr_has("simulated")
        .stderr_has("0000:65:00.0: enable 20 VFs\n");
    assert_eq!(
        applied.stdout,
        "0000:17:00.0  NVIDIA A100 80GB PCIe  converged  (10 steps)\n\
         0000:65:00.0  NVIDIA A100 80GB PCIe  converged  (3 steps)\n"
    );
    host.run_ok("sim reboot");
    assert_eq!(
        host.run_ok("apply --json")
            .stderr_has("0000:65:00.0: enable 20 VFs\n")
            .json()["changed"],
        true
    );
}

#[test]
fn there_is_colour_only_on_a_terminal() {
    let host = TestHost::simulated("");
    host.configure(&REFERENCE_CONFIG.replace("nvidia-699", "nvidia-6990"));
    let run_on_terminal = |arguments: &str, no_colour: &str| {
        let line = format!("\"$VGPUCTL\" --sim host {arguments}");
        let mut script = host.program("script");
        script.args(["-qec", &line, "/dev/null"]);
        run(script.envs([
            ("VGPUCTL", BINARY),
            ("SHELL", "/bin/sh"),
            ("NO_COLOR", no_colour),
        ]))
    };
    for (verb, status) in [
        ("status", 0),
        ("types", 0),
        ("plan", 2),
        ("validate", 2),
        ("apply", 2),
    ] {
        let piped = host.run(verb).exits(status);
        assert!(
            !piped.stdout.contains(ESCAPE) && !piped.stderr.contains(ESCAPE),
            "{piped}"
        );
        // The test shows one stream at a time, so that the other stream's colour cannot make it pass.
        let hide_other_stream = if verb == "validate" {
            ">/dev/null"
        } else {
            "2>/dev/null"
        };
        run_on_terminal(&format!("{verb} {hide_other_stream}"), "")
            .exits(status)
            .stdout_has("\x1b[");
        let with_no_color = run_on_terminal(verb, "1").exits(status);
        assert!(!with_no_color.stdout.contains(ESCAPE), "{with_no_color}");
    }
    assert!(
        run_on_terminal("status --json 2>/dev/null", "")
            .exits(0)
            .json()
            .is_object()
    );
}

#[test]
fn a_closed_pipe_is_no_error_but_a_full_disk_is() {
    let host = TestHost::simulated("");
    let (reader, writer) = std::io::pipe().unwrap();
    drop(reader);
    run(host.command("types").stdout(writer)).exits(0);
    let full_disk = File::options().write(true).open("/dev/full").unwrap();
    run(host.command("types").stdout(full_disk))
        .exits(1)
        .stderr_has("cannot write the result");
}

#[test]
fn a_host_with_no_gpu_gets_a_plain_message() {
    let host = TestHost::empty("--root");
    for verb in ["status", "status --check", "types", "plan", "apply"] {
        host.run_ok(verb)
            .stdout_has("There is no GPU on this host.\n");
        assert_eq!(
            host.run_json(verb, 0)["gpus"],
            serde_json::json!([]),
            "{verb}"
        );
    }
    for verb in ["inventory", "nova config"] {
        assert_eq!(
            host.run_ok(verb)
                .stderr_has("there is no GPU on this host")
                .stdout,
            ""
        );
    }
}

#[test]
fn a_host_with_no_config_gets_a_plain_message_and_no_change() {
    let host = TestHost::simulated("");
    for verb in [
        "status",
        "validate",
        "validate --offline",
        "plan",
        "plan --check",
        "apply",
    ] {
        host.run_ok(verb)
            .stdout_has("There is no config in host/etc/vgpuctl.\n");
    }
    assert_eq!(host.driver_log(), serde_json::json!([]));
}
