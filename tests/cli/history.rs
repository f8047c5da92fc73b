//! Tests of `history`.

use serde_json::{Value, json};

use crate::harness::{Host, MIG_GPU, REFERENCE, SLICED_GPU, each, items, retyped};
use crate::http::Api;
use crate::running::{CONVERGED, Daemon};

fn history_entries(host: &Host, options: &str) -> Value {
    host.json(&format!("history {options}"), 0)["entries"].take()
}

#[test]
fn each_verb_that_changes_something_leaves_an_entry_and_no_other_does() {
    let host = Host::simulated("");
    host.ok("history").prints("No change is on record.");
    host.configure(REFERENCE);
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
        host.ok(verb);
    }
    host.configure(&retyped("nvidia-694"));
    host.ok("sim fault fail create-vgpu --times 1");
    host.run("apply").exits(1);
    host.ok(&format!("unmanage {SLICED_GPU}"));

    let entries = history_entries(&host, "");
    assert_eq!(
        each(&entries, "why"),
        [
            "unmanage", "apply", "reset", "resume", "pause", "cordon", "apply", "apply"
        ]
    );
    assert_eq!(
        (
            &entries[1]["outcome"],
            each(&entries[1]["problems"], "code")
        ),
        (&json!("failed"), vec!["driver-refused"])
    );
    let user = nix::unistd::User::from_uid(nix::unistd::getuid())
        .unwrap()
        .unwrap()
        .name;
    assert!(
        each(&entries, "who").iter().all(|who| who.ends_with(&user)),
        "{entries}"
    );
    let oldest = &entries[7];
    assert_eq!(
        (
            &oldest["gpu"],
            &oldest["outcome"],
            items(&oldest["changes"]).len()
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
        each(&history_entries(&host, "--gpu 17:00.0 --limit 1"), "why"),
        ["reset"]
    );
    host.ok("history --limit 2")
        .prints("0000:65:00.0  unmanage, by ")
        .prints("  forget the GPU\n")
        .prints("failed");
}

#[test]
fn the_daemon_says_why_it_acted() {
    let host = Host::simulated("");
    host.configure(REFERENCE);
    let daemon = Daemon::start(&host, "", CONVERGED);
    let api = Api::on_socket(&host);
    host.configure(&retyped("nvidia-694"));
    daemon.reload();
    daemon.logs(CONVERGED);
    host.ok("sim write /sys/bus/mdev/devices/dd6fb582-c587-5602-8c50-5145c69f3074/remove 1");
    daemon.logs("create vGPU");
    host.configure("");
    host.ok("apply");
    let job = api.run_job(
        "GpuCreatePartition",
        json!({"partitionCount": 2, "gpus": [SLICED_GPU]}),
    );

    let entries = api.get("/v1/history").is(200)["value"].take();
    assert_eq!(
        each(&entries, "why"),
        ["job", "repair", "reload", "start", "start"]
    );
    assert_eq!(
        (&entries[0]["job"], &entries[0]["who"]),
        (&job["jobId"], &job["createdBy"])
    );
    assert_eq!(each(&entries, "who")[1..], ["daemon"; 4]);
    assert_eq!(history_entries(&host, ""), entries);
    let page = api
        .get(&format!(
            "/v1/history?gpu={SLICED_GPU}&before={}&limit=1",
            entries[0]["id"]
        ))
        .is(200);
    assert_eq!(page["value"], json!([entries[2]]));
}

#[test]
fn a_run_that_was_killed_leaves_an_entry() {
    let host = Host::simulated("");
    host.configure(REFERENCE);
    host.ok("sim fault kill create-vgpu");
    assert_eq!(host.run("apply").status.code(), None);
    host.ok(&format!("history --gpu {SLICED_GPU}"))
        .prints("unfinished")
        .prints("0000:17:00.0: turn MIG mode on");
}
