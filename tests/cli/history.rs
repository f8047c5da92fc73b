//! Tests of `history`.

use serde_json::{Value, json};

use crate::harness::{
    MIG_GPU, REFERENCE_CONFIG, SLICED_GPU, TestHost, array_items, field_of_each,
    reference_with_sliced_type,
};
use crate::http::TestApiClient;
use crate::running::{CONVERGED, DaemonProcess};

fn history_entries(host: &TestHost, options: &str) -> Value {
    host.run_json(&format!("history {options}"), 0)["entries"].take()
}

#[test]
fn each_verb_that_changes_something_leaves_an_entry_and_no_other_does() {
    let host = TestHost::simulated("");
    host.run_ok("history").stdout_has("No change is on record.");
    host.configure(REFERENCE_CONFIG);
    for verb in [
        "plan",
        "apply",
        "apply",
        "cordon 0000:65:00.4",
        "cordon 0000:65:00.4",
        "pause",
        "resume",
        "reset 17:00.0",
    ] {
        host.run_ok(verb);
    }
    host.configure(&reference_with_sliced_type("nvidia-694"));
    host.run_ok("sim fault fail create-vgpu --times 1");
    host.run("apply").exits(1);
    host.run_ok(&format!("unmanage {SLICED_GPU}"));

    let entries = history_entries(&host, "");
    assert_eq!(
        field_of_each(&entries, "why"),
        [
            "unmanage", "apply", "reset", "resume", "pause", "cordon", "apply", "apply"
        ]
    );
    assert_eq!(
        (
            &entries[1]["outcome"],
            field_of_each(&entries[1]["problems"], "code")
        ),
        (&json!("failed"), vec!["driver-refused"])
    );
    let user = nix::unistd::User::from_uid(nix::unistd::getuid())
        .unwrap()
        .unwrap()
        .name;
    assert!(
        field_of_each(&entries, "who")
            .iter()
            .all(|who| who.ends_with(&user)),
        "{entries}"
    );
    let oldest = &entries[7];
    assert_eq!(
        (
            &oldest["gpu"],
            &oldest["outcome"],
            array_items(&oldest["changes"]).len()
        ),
        (&json!(MIG_GPU), &json!("done"), 10)
    );
    assert!(
        oldest["definition"]
            .as_str()
            .unwrap()
            .contains("config.toml:")
    );
    assert_eq!(
        field_of_each(&history_entries(&host, "--gpu 17:00.0 --limit 1"), "why"),
        ["reset"]
    );
    host.run_ok("history --limit 2")
        .stdout_has("0000:65:00.0  unmanage, by ")
        .stdout_has("  forget the GPU\n")
        .stdout_has("failed");
}

#[test]
fn the_daemon_says_why_it_acted() {
    let host = TestHost::simulated("");
    host.configure(REFERENCE_CONFIG);
    let daemon = DaemonProcess::start(&host, "", CONVERGED);
    let api = TestApiClient::on_socket(&host);
    host.configure(&reference_with_sliced_type("nvidia-694"));
    daemon.reload();
    daemon.wait_for_log(CONVERGED);
    host.run_ok("sim write /sys/bus/mdev/devices/dd6fb582-c587-5602-8c50-5145c69f3074/remove 1");
    daemon.wait_for_log("create vGPU");
    host.configure("");
    host.run_ok("apply");
    let job = api.run_job(
        "GpuCreatePartition",
        json!({"partitionCount": 2, "gpus": [SLICED_GPU]}),
    );

    let entries = api.get("/v1/history").expect_status(200)["value"].take();
    assert_eq!(
        field_of_each(&entries, "why"),
        ["job", "repair", "reload", "start", "start"]
    );
    assert_eq!(
        (&entries[0]["job"], &entries[0]["who"]),
        (&job["jobId"], &job["createdBy"])
    );
    assert_eq!(field_of_each(&entries, "who")[1..], ["daemon"; 4]);
    assert_eq!(history_entries(&host, ""), entries);
    let page = api
        .get(&format!(
            "/v1/history?gpu={SLICED_GPU}&before={}&limit=1",
            entries[0]["id"]
        ))
        .expect_status(200);
    assert_eq!(page["value"], json!([entries[2]]));
}

#[test]
fn a_run_that_was_killed_leaves_an_entry() {
    let host = TestHost::simulated("");
    host.configure(REFERENCE_CONFIG);
    host.run_ok("sim fault kill create-vgpu");
    assert_eq!(host.run("apply").status.code(), None);
    host.run_ok(&format!("history --gpu {SLICED_GPU}"))
        .stdout_has("unfinished")
        .stdout_has("0000:17:00.0: turn MIG mode on");
}

#[test]
fn each_repair_says_what_has_caused_it_and_since_leaves_out_what_came_before() {
    let host = TestHost::converged(
        "",
        &format!("{REFERENCE_CONFIG}[daemon]\npoll = 1\nsettle = 0\n"),
    );
    let _daemon = DaemonProcess::start(&host, "", CONVERGED);
    let uuid = host.run_json("status", 0)["gpus"][1]["vgpus"][0]["uuid"].take();
    for (damage, cause) in [
        (
            format!(
                "sim write /sys/bus/mdev/devices/{}/remove 1",
                uuid.as_str().unwrap()
            ),
            "a vGPU was missing",
        ),
        (format!("sim fault xid 119 --gpu {SLICED_GPU}"), "Xid 119"),
        ("sim reload-driver".to_owned(), "its VFs were gone"),
    ] {
        let options = format!("--gpu {SLICED_GPU} --since {:.3}", jiff::Timestamp::now());
        assert_eq!(history_entries(&host, &options), json!([]));
        host.run_ok(&damage);
        let is_done = |entries: &Value| entries[0]["outcome"] == "done";
        let entries = crate::api::poll_until(|| history_entries(&host, &options), is_done);
        assert!(
            entries[0]["why"] == "repair" && entries[0]["cause"].as_str().unwrap().contains(cause),
            "{entries}"
        );
    }
    host.run_ok("history --since 1h")
        .stdout_has("  because a vGPU was missing\n");
}
