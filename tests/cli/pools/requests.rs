//! Requests, in real time. The soak test has the cases that need a virtual clock.

use nix::sys::signal::Signal;
use serde_json::{Value, json};

use super::{LAB_POOL_CONFIG, start_daemon, start_lab_pool};
use crate::api::poll_until;
use crate::harness::{TestHost, array_items, definition, field_of_each, wait_for_output};

const T4: &str = "--gpu t4@0000:17:00.0";

#[track_caller]
fn wait_for_state(host: &TestHost, id: u32, state: &str) -> Value {
    poll_until(
        || host.run_json(&format!("request show {id}"), 0),
        |request| request["state"] == state,
    )
}

#[test]
fn an_evicted_guest_keeps_its_device_until_it_is_detached_and_all_views_show_the_queue() {
    let (host, _daemon, api) =
        start_lab_pool(T4, "grace = 0\nstop = ['/usr/local/bin/detach', '--now']");
    let uuid =
        host.run_json("request create --duration 2h --priority low", 0)["devices"][0]["uuid"]
            .take();
    host.run_ok(&format!(
        "sim start-guest $(reboot) --vgpu {}",
        uuid.as_str().unwrap()
    ));
    let queued = host.run_json(
        "request create --memory 4 --duration 1h --priority 1 --may-evict",
        0,
    );
    assert_eq!(queued["position"], 1);
    assert_eq!(
        queued["estimated_start"],
        host.run_json("request show 1", 0)["expires"]
    );
    let waiting_command = host
        .command("request create --memory 4 --duration 1h --priority 1 --wait")
        .spawn()
        .unwrap();
    wait_for_state(&host, 2, "queued");
    poll_until(|| api.get("/v1/requests/3").status, |status| *status == 200);
    host.run_ok("status")
        .stdout_has("1 holding, 2 queued")
        .stdout_has("queued (#2)");
    let sample = r#"vgpuctl_pool_requests{pool="lab",state="queued"} 2"#;
    poll_until(
        || api.get("/metrics").text,
        |metrics| metrics.contains(sample),
    );

    host.run_ok("request priority 2 high");
    let overdue = wait_for_state(&host, 1, "overdue");
    assert_eq!(overdue["evicted_by"], 2);
    assert_eq!(
        field_of_each(&overdue["problems"], "code"),
        vec!["device-held"]
    );
    let log = host.driver_log().to_string();
    assert!(
        log.contains(r#"VGPUCTL_GUESTS=\"$(reboot)\""#)
            && log.contains("/usr/local/bin/detach --now"),
        "{log}"
    );
    host.run("request release 1").exits(3);
    host.run("request priority 1 5")
        .exits(1)
        .stderr_has("only in the queue");

    host.run_ok("sim delete-guest $(reboot)");
    wait_for_output(waiting_command, "request create --wait".into())
        .exits(0)
        .stdout_has("vgpuctl partition config request-3");
    assert_eq!(
        field_of_each(&host.run_json("request list --all", 0)["requests"], "state"),
        ["holding", "holding", "ended"]
    );
    host.run_ok("history --limit 50")
        .stdout_has("request 1: evicted by request 2");
    host.assert_no_harm();
}

#[test]
fn a_request_that_can_never_start_or_that_brings_a_command_is_refused_at_once() {
    let (host, _daemon, api) = start_lab_pool(T4, "types = ['T4-4Q', 'T4-8Q']");
    for (body, status, code, text) in [
        (
            json!({"duration": "1h", "memory_gb": 9}),
            422,
            "never-fits",
            "up to 8 GB",
        ),
        (
            json!({"duration": "1h", "type": "T4-4Q", "size": 5}),
            422,
            "never-fits",
            "4 at most",
        ),
        (
            json!({"duration": "1h", "model": "H100"}),
            422,
            "never-fits",
            "Tesla T4",
        ),
        (
            json!({"duration": "1h", "nodes": 2}),
            422,
            "never-fits",
            "2 nodes",
        ),
        (
            json!({"duration": "1h", "priority": 0}),
            422,
            "bad-value",
            "priority",
        ),
        (json!({}), 422, "missing-key", "`duration`"),
        (
            json!({"duration": "1h", "stop": ["reboot"]}),
            400,
            "bad-request",
            "`stop`",
        ),
    ] {
        let message = api.post("/v1/requests", body).expect_error(status, code);
        assert!(message.contains(text), "{message}");
    }
    assert_eq!(
        host.run_json("request list --all", 0)["requests"],
        json!([])
    );
}

#[test]
fn a_kill_in_the_middle_of_a_start_loses_no_request() {
    let (host, daemon, api) = start_lab_pool(T4, "");
    host.run_ok("sim fault delay 1h create-vgpu --after 1");
    let first = api
        .post(
            "/v1/requests",
            json!({"duration": "1h", "size": 2, "memory_gb": 8}),
        )
        .expect_status(201);
    assert_eq!(first["state"], "starting");
    api.post("/v1/requests", json!({"duration": "1h"}))
        .expect_status(201);
    daemon.stop(Signal::SIGKILL);
    host.run_ok("sim fault clear");
    let (_daemon, _) = start_daemon(&host);
    assert_eq!(
        field_of_each(&wait_for_state(&host, 1, "holding")["devices"], "uuid"),
        field_of_each(&first["devices"], "uuid")
    );
    assert_eq!(host.run_json("request release 1", 0)["reason"], "released");
    assert_eq!(
        array_items(&wait_for_state(&host, 2, "holding")["devices"]).len(),
        1
    );
}

#[test]
fn the_stop_action_never_gets_a_guest_of_a_gpu_that_has_left_the_pool() {
    let (host, _daemon, api) = start_lab_pool("--interface vfio", "");
    let pool =
        |gpus| format!("[[pools]]\nname = 'lab'\ngpus = {gpus}\ngrace = 2\nstop = ['/stop']\n");
    host.configure(&pool("['0000:17:00.0']"));
    host.run_ok("apply");
    host.run_ok("request create --type A100D-20C --duration 1h --wait")
        .stdout_has("0000:17:00.4");
    host.configure(
        &(pool("['0000:65:00.0']") + &definition("0000:17:00.0", "vgpus.A100D-20C = 4")),
    );
    host.run_ok("apply");
    host.run_ok("sim start-guest of-nova --vgpu 0000:17:00.4");
    let ended = poll_until(
        || api.get("/v1/requests/1").expect_status(200),
        |request| request["state"] == "ended",
    );
    assert_eq!(ended["reason"], "failed");
    assert_eq!(ended["problems"][0]["code"], "not-in-pool");
    let log = host.driver_log().to_string();
    assert!(
        log.contains("/stop") && !log.contains("of-nova") && !log.contains("DEVICES=\\\"0000"),
        "{log}"
    );
}

#[test]
fn a_request_goes_to_a_pool_whose_quota_has_room_and_may_override_a_template_s_type() {
    let host = TestHost::simulated("");
    host.configure("[[pools]]\nname = 'a'\ngpus = ['0000:17:00.0']\nquota.devices = 1\n[[pools]]\nname = 'b'\ngpus = ['0000:65:00.0']");
    let _daemon = start_daemon(&host);
    host.run_ok("template create small --type A100D-1-10C --duration 1h --pool c")
        .stderr_has("there is no pool");
    for (pool, options, type_name) in [
        ("a", "", "GRID A100D-1-10C"),
        ("b", "--memory 20", "GRID A100D-20C"),
    ] {
        let request = host.run_json(
            &format!("request create --template small {options} --wait"),
            0,
        );
        assert_eq!(request["pool"], json!(pool));
        assert_eq!(request["devices"][0]["type_name"], json!(type_name));
    }
}

#[test]
fn a_pool_whose_driver_has_not_come_yet_does_not_say_never() {
    let host = TestHost::simulated("");
    host.run_ok("sim fault late-driver 600s");
    host.configure(&format!("daemon.boot_deadline = 1\n{}", LAB_POOL_CONFIG));
    let _daemon = start_daemon(&host);
    let refused = poll_until(
        || host.run("request create --duration 1h"),
        |output| !output.stderr.contains("starting"),
    );
    assert!(!refused.exits(1).stderr.contains("never"));
}
