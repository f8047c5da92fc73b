//! Booking ahead, extending and waiting, as a user types them.

use reqwest::Method;
use serde_json::json;

use super::start_lab_pool;
use crate::harness::{problem_codes, run};

const ONE_T4: &str = "--gpu t4@0000:17:00.0";

#[test]
fn a_booking_is_in_the_user_s_time_zone_and_starts_by_itself() {
    let (host, _daemon, api) = start_lab_pool(ONE_T4, "");
    let day = (jiff::Timestamp::now() + jiff::SignedDuration::from_hours(72))
        .strftime("%F")
        .to_string();
    let book = format!("--json request create --duration 1h --start-at {day}T09:00");
    let booking = run(host.command(&book).env("TZ", "IST-5:30"))
        .exits(0)
        .json();
    assert_eq!(
        [
            &booking["start_at"],
            &booking["estimated_start"],
            &booking["promised"],
            &booking["position"]
        ],
        [
            &json!(format!("{day}T03:30:00Z")),
            &booking["start_at"],
            &json!(true),
            &json!(null)
        ]
    );
    let refused = run(host.command(&book).env("TZ", "IST-5:30"))
        .exits(1)
        .json();
    assert_eq!(
        refused["problems"][0]["remedy"],
        format!("it could start at {day}T04:36:00Z")
    );
    assert_eq!(
        problem_codes(&host.run_json("request wait 1 --timeout 0s", 1)),
        ["wait-timed-out"]
    );

    let soon = host.run_json("request create --duration 1h --start-at +2s --wait", 0);
    assert!(
        soon["started"].as_str() >= soon["start_at"].as_str(),
        "{soon}"
    );
    for (start, code) in [
        ("2020-01-01T00:00:00Z", "bad-value"),
        ("2027-01-31 09:00", "bad-value"),
        ("9999-01-01T00:00:00Z", "over-quota"),
    ] {
        api.post("/v1/requests", json!({"duration": "1h", "start_at": start}))
            .expect_error(422, code);
    }
}

#[test]
fn a_preview_stores_nothing_and_agrees_with_the_request_that_follows_it() {
    let (host, _daemon, api) = start_lab_pool(ONE_T4, "");
    host.run_ok("request create --duration 1h --dry-run")
        .stdout_has("would start at once");
    assert_eq!(
        host.run_json("request create --duration 1h --wait", 0)["id"],
        1
    );
    let body = json!({"duration": "2h"});
    let preview = api
        .post("/v1/requests/preview", body.clone())
        .expect_status(200);
    let request = api.post("/v1/requests", body).expect_status(201);
    assert_eq!(
        [&preview["id"], &request["id"], &preview["position"]],
        [0, 2, 1]
    );
    assert_eq!(
        preview["estimated_start"].as_str().unwrap(),
        request["estimated_start"]
    );
    api.post(
        "/v1/requests/preview",
        json!({"duration": "1h", "size": 99}),
    )
    .expect_error(422, "never-fits");
}

#[test]
fn an_extension_that_is_repeated_under_its_key_is_made_once() {
    let (host, _daemon, api) = start_lab_pool(ONE_T4, "grace = 0");
    host.run_ok("request create --duration 1h --wait");
    for _ in 0..2 {
        let extended = host.run_json("request extend 1 --duration 30m --idempotency-key a", 0);
        assert_eq!(extended["duration_seconds"], 5400);
    }
    assert_eq!(
        problem_codes(&host.run_json("request extend 1 --duration 1m --idempotency-key a", 2)),
        ["key-reused"]
    );
    for duration in ["", "0s", "soon", "400d"] {
        api.post("/v1/requests/1/extend", json!({"duration": duration}))
            .expect_error(422, "bad-value");
    }
    api.send(Method::POST, "/v1/requests/1/release", "")
        .expect_status(200);
    host.run_ok("request wait 1 --ended")
        .stdout_has("ended (released)");
    assert_eq!(
        problem_codes(&host.run_json("request wait 1", 1)),
        ["request-ended"]
    );
}

#[test]
fn a_guest_is_assigned_under_exactly_the_name_that_was_written() {
    let (host, _daemon, _) = start_lab_pool(
        "",
        &format!(
            "start = '/a'\nguests.{} = ['vm\u{2013}1']",
            nix::unistd::getuid()
        ),
    );
    let preview = "request create --memory 10 --duration 1h --dry-run --guest";
    host.run_ok(&format!("{preview} vm\u{2013}1"));
    assert_eq!(
        problem_codes(&host.run_json(&format!("{preview} vm-1"), 1)),
        ["forbidden"]
    );
}

#[test]
fn a_guest_s_name_that_virsh_could_take_for_another_domain_is_refused_in_the_config() {
    let (host, _daemon, _) = start_lab_pool(ONE_T4, "");
    for (keys, cause) in [
        (
            "start = '/a'\nguests.alice = ['3']",
            "another domain's id or UUID",
        ),
        (
            "start = '/a'\nguests.alice = 'dd6fb582c58756028c505145c69f3074'",
            "another domain's id or UUID",
        ),
        ("start = '/a'\nguests.alice = ['alice-*']", "is a pattern"),
        ("start = '/a'\nguests = ['alice-vm']", "a table such as"),
        ("guests.alice = ['alice-vm']", "needs the command `start`"),
        ("notify_before = '10m'", "needs the command `notify`"),
    ] {
        host.configure(&format!("{}{keys}", super::LAB_POOL_CONFIG));
        host.run("validate --offline").exits(2).stderr_has(cause);
    }
}
