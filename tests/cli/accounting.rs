//! Tests of `usage`. The soak checks its figures for pools against a count of its own.

use nix::sys::signal::Signal;
use serde_json::{Value, json};

use crate::api::poll_until;
use crate::harness::{REFERENCE_CONFIG, TestHost, array_items, field_of_each, problem_codes, run};
use crate::http::{READER_TOKEN, TcpDaemon};
use crate::pools::{start_daemon, start_lab_pool};

const FORMULA: &str = "=HYPERLINK(\"x\");@A1,<b>";

fn nova_host() -> TestHost {
    TestHost::converged("", &format!("{REFERENCE_CONFIG}[daemon]\npoll = 1\n"))
}

fn start_instance(host: &TestHost, domain: &str, vf: &str, project: &str) {
    run(host
        .command(&format!(
            "sim start-guest {domain} --vgpu {vf} --instance web --project"
        ))
        .arg(project))
    .exits(0);
}

fn rows(host: &TestHost, options: &str) -> Value {
    host.run_json(&format!("usage {options}"), 0)["rows"].take()
}

fn await_rows(host: &TestHost, options: &str, count: usize) -> Value {
    poll_until(
        || rows(host, options),
        |rows| array_items(rows).len() == count,
    )
}

#[test]
fn nova_s_guests_count_for_their_project_with_their_load_as_text_json_csv_and_metrics() {
    let host = nova_host();
    start_instance(&host, "instance-1", "0000:65:00.4", FORMULA);
    host.run_ok("sim load-guest instance-1 --percent 40");
    host.run_ok("sim start-guest plain --vgpu 0000:65:00.5");
    let (_daemon, api) = start_daemon(&host);
    let is_measured = |rows: &Value| {
        array_items(rows)
            .iter()
            .any(|row| row["mean_load_percent"].is_number())
    };
    let by_user = poll_until(|| rows(&host, ""), is_measured);
    assert_eq!(
        field_of_each(&by_user, "user"),
        ["guest plain", &format!("project {FORMULA}")]
    );
    let [plain, project] = [&by_user[0], &by_user[1]];
    // The plain guest runs and has not loaded its driver, so it has no reading.
    assert_eq!(plain["mean_load_percent"], Value::Null);
    assert_eq!(
        project["mean_load_percent"].as_f64().map(f64::round),
        Some(40.0)
    );
    assert_eq!(
        (project["gb_hours"].as_f64().unwrap() / project["device_hours"].as_f64().unwrap()).round(),
        40.0
    );

    host.run_ok("usage --by project")
        .stdout_has(FORMULA)
        .stdout_has("40%");
    let cell = r#""'=HYPERLINK(""x"");'@A1,<b>","#;
    host.run_ok("usage --by project --csv")
        .stdout_has(&format!("\n{cell}"));
    assert!(
        api.get("/v1/usage?by=project&format=csv")
            .text
            .contains(cell)
    );
    let label = r#"project="=HYPERLINK(\"x\");@A1,<b>""#;
    assert!(
        api.get("/v1/usage?by=project&format=metrics")
            .text
            .contains(label)
    );
    let metrics = poll_until(
        || api.get("/metrics").text,
        |text| text.contains("vgpuctl_usage_device_seconds_total"),
    );
    assert!(metrics.contains(label), "{metrics}");
}

#[test]
fn a_guest_counts_on_through_a_restart_and_one_that_left_meanwhile_is_not_charged_for_that_time() {
    let host = nova_host();
    start_instance(&host, "instance-1", "0000:65:00.4", "stays");
    start_instance(&host, "instance-2", "0000:65:00.5", "leaves");
    let (daemon, _) = start_daemon(&host);
    await_rows(&host, "--by project", 2);
    daemon.stop(Signal::SIGTERM);
    let stopped = jiff::Timestamp::now();
    host.run_ok("sim delete-guest instance-2");
    host.run_ok("sim reboot");

    let _daemon = start_daemon(&host);
    let restarted = jiff::Timestamp::now();
    let period = format!("--by project --since {stopped:.3} --until {restarted:.3}");
    let meanwhile = await_rows(&host, &period, 1);
    let expected = (restarted.as_millisecond() - stopped.as_millisecond()) as f64 / 1000.0;
    assert_eq!(
        [&meanwhile[0]["project"], &meanwhile[0]["device_seconds"]],
        [&json!("stays"), &json!(expected)]
    );
    assert_eq!(
        field_of_each(&rows(&host, "--by project"), "project"),
        ["stays", "leaves"]
    );
}

#[test]
fn a_device_changes_hands_during_a_pause_and_while_another_guest_cannot_be_read() {
    let host = nova_host();
    start_instance(&host, "instance-1", "0000:65:00.4", "first");
    let (_daemon, _) = start_daemon(&host);
    await_rows(&host, "--by project", 1);
    let hand_over = |from: &str, to: &str, project: &str, count: usize| {
        host.run_ok(&format!("sim delete-guest {from}"));
        start_instance(&host, to, "0000:65:00.4", project);
        await_rows(&host, "--by project", count);
        let since = format!("--by project --since {:.3}", jiff::Timestamp::now());
        assert_eq!(await_rows(&host, &since, 1)[0]["project"], project);
    };
    host.run_ok("pause");
    hand_over("instance-1", "instance-2", "second", 2);
    host.run_ok("resume");
    host.write("etc/libvirt/qemu/broken.xml", "<domain");
    hand_over("instance-2", "instance-3", "third", 3);
    assert_eq!(
        problem_codes(&host.run_json("usage", 0)),
        ["domains-unreadable"]
    );
}

#[test]
fn the_usage_outlives_the_history_and_comes_back_from_a_backup() {
    let (host, daemon, _) = start_lab_pool("", "");
    host.run_ok("request create --memory 20 --duration 1h --wait");
    host.run_ok("request release 1");
    host.run_ok("request wait 1 --ended");
    let before = await_rows(&host, "--by user,pool,gpu", 1);
    daemon.stop(Signal::SIGTERM);
    host.run_ok("state backup saved");
    let history = rusqlite::Connection::open(host.path("var/lib/vgpuctl/vgpuctl.db")).unwrap();
    history.execute("DELETE FROM history", []).unwrap();
    let (daemon, _) = start_daemon(&host);
    assert_eq!(rows(&host, "--by user,pool,gpu"), before);
    daemon.stop(Signal::SIGTERM);

    std::fs::remove_dir_all(host.path("var/lib/vgpuctl")).unwrap();
    host.run_ok("state restore saved")
        .stdout_has("the usage has");
    let _daemon = start_daemon(&host);
    assert_eq!(rows(&host, "--by user,pool,gpu"), before);
}

#[test]
fn neither_a_reader_s_usage_nor_the_metrics_name_a_pool_s_user() {
    let host = TestHost::simulated("");
    let served = TcpDaemon::start(&host, crate::pools::LAB_POOL_CONFIG);
    host.run_ok("partition create render");
    let reader = served.anonymous_client().with_token(READER_TOKEN);
    let usage = reader
        .get("/v1/usage?by=user,gpu&cluster=true")
        .expect_status(200);
    assert_eq!(field_of_each(&usage["rows"], "user"), ["(others)"]);
    let metrics = poll_until(
        || reader.get("/metrics").text,
        |text| text.contains("vgpuctl_usage_device_seconds_total"),
    );
    assert!(!metrics.contains("user="), "{metrics}");
}

#[test]
fn each_day_begins_at_midnight_in_the_machine_s_zone_also_after_a_change_of_its_clocks() {
    let host = nova_host();
    start_instance(&host, "instance-1", "0000:65:00.4", "physics");
    let _daemon = start_daemon(&host);
    await_rows(&host, "", 1);
    // In Berlin, one of the two first days has another offset than today has.
    let last_year = jiff::Timestamp::now().in_tz("UTC").unwrap().year() - 1;
    for zone in ["Europe/Berlin", "Etc/GMT+1"] {
        for first_day in ["01-01", "07-01"] {
            let line = format!("usage --since {last_year}-{first_day} --step 1d --json");
            let report = run(host.command(&line).env("TZ", zone)).exits(0).json();
            let start = field_of_each(&report["rows"], "start")[0];
            let start: jiff::Timestamp = start.parse().unwrap();
            let time_of_day = start.in_tz(zone).unwrap().time();
            assert_eq!(time_of_day.to_string(), "00:00:00", "{zone}, {first_day}");
        }
    }
}

#[test]
fn a_period_that_makes_no_sense_is_refused() {
    let (host, _daemon, api) = start_lab_pool("", "");
    for options in [
        "--since 1h --until 2h",
        "--since 30d --step 1m",
        "--since 1h --step 1s",
    ] {
        assert_eq!(
            problem_codes(&host.run_json(&format!("usage {options}"), 2)),
            ["bad-value"],
            "{options}"
        );
    }
    for query in [
        "by=colour",
        "since=yesterday",
        "step=1h",
        "time_zone=Berlin",
        "time_zone=../../etc/passwd",
        "since=2027-01-01T00:00:00+01:00",
    ] {
        api.get(&format!("/v1/usage?{query}"))
            .expect_error(422, "bad-value");
    }
}
