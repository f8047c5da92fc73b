//! Bookings, extensions, guests, the usage and a drain, from whichever host they are asked.

use serde_json::{Value, json};

use crate::harness::{array_items, field_of_each, problem_codes};
use crate::rig::{POOL_GPU, TestCluster, hosts_of, member_config, until};

#[test]
fn a_booking_of_several_hosts_keeps_its_room_through_a_new_leader_and_an_extension_reaches_every_part()
 {
    let mut cluster = TestCluster::start(&member_config("", ""));
    let hold = cluster.hold(0, "--nodes 2 --duration 1h");
    let booking =
        cluster.hosts[1].run_json("request create --nodes 3 --duration 1h --start-at +3h", 0);
    assert_eq!(
        [&booking["promised"], &booking["estimated_start"]],
        [&json!(true), &booking["start_at"]]
    );
    assert_eq!(
        problem_codes(&cluster.json(2, "request create --duration 1h --start-at +3h")),
        ["no-room"]
    );

    let extend = |index: usize, options: &str| {
        cluster.json(index, &format!("request extend {} {options}", hold["id"]))
    };
    for index in [1, 2] {
        assert_eq!(
            extend(index, "--duration 1h --idempotency-key a")["duration_seconds"],
            7200
        );
    }
    assert_eq!(
        problem_codes(&extend(0, "--duration 1h")),
        ["reserved-for-queue"]
    );
    for index in hosts_of(&hold) {
        until(
            || cluster.json(index, "history"),
            |history| history.to_string().contains("extend until"),
        );
    }

    let leader = cluster.leader(0);
    cluster.kill(leader);
    cluster.start_daemon(leader);
    cluster.await_all();
    let preview = |duration: &str| {
        cluster.json(
            0,
            &format!("request create --dry-run --duration {duration}"),
        )
    };
    until(|| preview("2h"), |short| short["state"] == "starting");
    let long = preview("4h");
    assert!(
        long["state"] == "queued"
            && long["estimated_start"].as_str() > booking["start_at"].as_str(),
        "{long}"
    );
    let free_host = 3 - hosts_of(&hold).iter().sum::<usize>();
    assert_eq!(
        problem_codes(&cluster.json(free_host, "partition create endless")),
        ["reserved-for-queue"]
    );
    assert_eq!(
        hosts_of(&cluster.hold(0, "--duration 10m --start-at +2s")),
        [free_host]
    );
}

#[test]
fn a_guest_s_request_starts_on_its_own_host_and_the_usage_and_a_drain_span_the_cluster() {
    let user = nix::unistd::User::from_uid(nix::unistd::getuid())
        .unwrap()
        .unwrap()
        .name;
    let mut cluster = TestCluster::start(&member_config(
        "",
        &format!("start = ['/start']\nguests = {{ '{user}' = ['vm'] }}"),
    ));
    assert_eq!(
        problem_codes(&cluster.json(0, "request create --duration 1h --guest other")),
        ["forbidden"]
    );
    let with_guest = cluster.hold(0, "--duration 1h --guest vm --host c");
    assert_eq!(hosts_of(&with_guest), [2]);
    cluster.daemon(2).wait_for_log("VGPUCTL_GUEST=\"vm\"");
    assert_eq!(hosts_of(&cluster.hold(1, "--duration 1h --guest vm")), [1]);

    let has_rows = |count: usize| {
        move |usage: &Value| {
            usage["rows"]
                .as_array()
                .is_some_and(|rows| rows.len() == count)
        }
    };
    let by_gpu = until(|| cluster.json(0, "usage --cluster --by gpu"), has_rows(2));
    assert_eq!(field_of_each(&by_gpu["rows"], "host"), ["c", "b"]);
    assert_eq!(
        field_of_each(&cluster.json(0, "usage --cluster")["rows"], "user"),
        [&user]
    );
    assert_eq!(array_items(&cluster.json(0, "usage")["rows"]).len(), 0);

    let drain = cluster.hosts[0].run_json(&format!("--host c drain {POOL_GPU}"), 3);
    assert_eq!(
        field_of_each(&drain["users"], "name"),
        [with_guest["id"].to_string()]
    );
    cluster.hosts[0].run_ok(&format!("request release {}", with_guest["id"]));
    cluster.hosts[0].run_ok(&format!("--host c drain {POOL_GPU} --wait"));

    cluster.kill(2);
    let is_silent = |status: &Value| status["hosts"][2]["silent"] == true;
    until(|| cluster.json(0, "cluster status"), is_silent);
    let partial = cluster.hosts[0].run_json("usage --cluster --by host", 1);
    assert_eq!(
        (
            field_of_each(&partial["rows"], "host"),
            problem_codes(&partial)
        ),
        (vec!["b"], vec!["host-silent"])
    );
    cluster
        .api(0)
        .get("/v1/usage?cluster=true&format=csv")
        .expect_error(503, "host-silent");
}
