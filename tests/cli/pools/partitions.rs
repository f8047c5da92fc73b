//! The creation, repair and removal of a pool's partitions.

use reqwest::Method;
use serde_json::json;

use super::{LAB_POOL_CONFIG, start_daemon, start_lab_pool};
use crate::harness::{
    MIG_GPU, SLICED_GPU, TestHost, array_items, definition, field_of_each, problem_codes,
};
use crate::http::eventually;

#[test]
fn a_partition_is_created_held_refused_reset_and_removed() {
    for interface in ["mdev", "vfio"] {
        let (host, _daemon, api) = start_lab_pool(&format!("--interface {interface}"), "");
        let partition = host.run_json(
            "partition create render --type a100d-2-20c --size 4 --groups 2",
            0,
        );
        assert_eq!(partition["ready_state"], "PS_ACTIVE");
        assert_eq!(partition["operation_state"], "POS_IDLE");
        let vfs = field_of_each(&partition["devices"], "parent");
        let config = host.run_json("partition config render", 0);
        let count_hostdevs = |xml: &str| {
            roxmltree::Document::parse(&format!("<a>{xml}</a>"))
                .unwrap()
                .root_element()
                .children()
                .filter(|node| node.has_tag_name("hostdev"))
                .count()
        };
        let group_xmls = field_of_each(&config["groups"], "xml");
        let group_sizes: Vec<_> = group_xmls.into_iter().map(count_hostdevs).collect();
        assert_eq!(group_sizes, [2, 2]);
        assert_eq!(
            host.run_ok("partition config render --group 1").stdout,
            config["groups"][1]["xml"]
        );

        host.run_ok(&format!("sim start-guest render-1 --vgpu {}", vfs[3]));
        let log = host.driver_log();
        for verb in ["reset render", "remove render", "remove render --force"] {
            host.run(&format!("partition {verb}"))
                .exits(3)
                .stderr_has("guest render-1 is running on it");
        }
        host.run_ok("sim stop-guest render-1");
        api.send(Method::DELETE, "/v1/partitions/render?force=true", "")
            .expect_error(409, "device-claimed");
        assert_eq!(host.driver_log(), log);

        host.run_ok("sim delete-guest render-1");
        assert_eq!(
            host.run_json("partition reset render", 0)["devices"],
            partition["devices"]
        );
        assert_ne!(host.driver_log(), log);
        host.run_ok("status --check").stdout_has("pool lab");
        host.run_ok("partition remove render");
        assert_eq!(host.run_json("partition list", 0)["partitions"], json!([]));
        assert!(
            array_items(&host.run_json("status", 0)["gpus"])
                .iter()
                .all(|gpu| gpu["vgpus"] == json!([]))
        );
        host.assert_no_harm();
    }
}

#[test]
fn devices_can_be_named_and_what_cannot_be_had_is_refused_with_its_reason() {
    let (host, _daemon, api) = start_lab_pool("", "");
    let partition = host.run_json(
        &format!("partition create a --type A100D-20C --device 0000:65:00.6 --device {MIG_GPU}=A100D-3-40C"),
        0,
    );
    assert_eq!(
        field_of_each(&partition["devices"], "parent"),
        ["0000:65:00.6", "0000:17:00.4"]
    );
    for (requirements, status, code, text) in [
        (json!({"id": "a"}), 409, "name-taken", "already"),
        (json!({"id": "b"}), 409, "no-room", "no room"),
        (
            json!({"id": "b", "devices": ["0000:65:00.6=A100D-20C"]}),
            409,
            "no-room",
            "0000:65:00.6",
        ),
        (
            json!({"id": "b", "type": "A100D-7-80C", "size": 3}),
            422,
            "never-fits",
            "2 at most",
        ),
        (
            json!({"id": "b", "type": "T4-4Q"}),
            422,
            "never-fits",
            "no such type",
        ),
        (
            json!({"id": "b", "memory_gb": 81}),
            422,
            "never-fits",
            "up to 80 GB",
        ),
        (
            json!({"id": "b", "size": 3, "num_gcds": 2}),
            422,
            "bad-value",
            "equal groups",
        ),
        (
            json!({"id": "b", "allocation_id": "other"}),
            422,
            "no-pool",
            "other",
        ),
        (json!({"id": "request-1"}), 422, "bad-value", "request"),
        (
            json!({"id": "b", "sync_type": "POD_NATIVE_DEFAULT"}),
            400,
            "unsupported",
            "`sync_type`",
        ),
    ] {
        let message = api
            .post("/v1/partitions", json!({"requirements": requirements}))
            .expect_error(status, code);
        assert!(message.contains(text), "{message}");
    }
    let offered_types = api.get("/v1/devices").expect_status(200)["entries"][1]["types"].take();
    assert!(
        array_items(&offered_types)
            .iter()
            .any(|vgpu_type| vgpu_type["type_name"] == "GRID A100D-20C"
                && vgpu_type["available"] == 3),
        "{offered_types}"
    );
}

#[test]
fn a_partition_heals_and_its_status_counts_the_resets() {
    let (host, _daemon, api) = start_lab_pool("", "max_auto_resets = 1\nfatal_xids = [31]");
    let device = host.run_json("partition create a --type A100D-1-10C", 0)["devices"][0].take();
    let wait_for_status = |ready: &str, resets: u32| {
        eventually(|| {
            let status = api.get("/v1/partitions/a/status").expect_status(200)["status"].take();
            let is_expected =
                status["ready_state"] == ready && status["auto_reset_retry_count"] == resets;
            if is_expected && status["operation_state"] != "POS_RESETTING" {
                Ok(status)
            } else {
                Err(status)
            }
        })
    };
    host.run_ok(&format!(
        "sim write /sys/bus/mdev/devices/{}/remove 1",
        device["uuid"].as_str().unwrap()
    ));
    assert_eq!(wait_for_status("PS_ACTIVE", 1)["max_auto_reset_retries"], 1);
    host.run_ok(&format!("sim fault xid 31 --gpu {MIG_GPU}"));
    assert!(
        wait_for_status("PS_ERROR", 1)["errors"]
            .to_string()
            .contains("Xid 31")
    );
    host.run_ok("pool devices")
        .stdout_has("and with it the GPU, is in quarantine");
    assert_eq!(
        host.run_json("partition create b --type A100D-1-10C", 0)["devices"][0]["gpu"],
        SLICED_GPU
    );
    host.run_ok(&format!("pool unquarantine {MIG_GPU}"));
    assert_eq!(host.run_json("partition reset a", 0)["devices"][0], device);
}

#[test]
fn a_pool_s_devices_return_at_boot_without_the_daemon_and_nova_never_sees_them() {
    let host = TestHost::simulated("");
    host.configure(&format!(
        "{}[[pools]]\nname = 'lab'\ngpus = ['{MIG_GPU}']",
        definition(SLICED_GPU, "equal_vgpus = 2")
    ));
    let (daemon, _) = start_daemon(&host);
    let uuid = host.run_json("partition create a --memory 40 --type A100D-3-40C", 0)["devices"][0]
        ["uuid"]
        .take();
    drop(daemon);
    host.run("partition list")
        .exits(1)
        .stderr_has("none is running");
    host.run_ok("sim reboot");
    host.run_ok("apply");
    assert_eq!(
        host.run_json("status", 0)["gpus"][0]["vgpus"][0]["uuid"],
        uuid
    );
    let inventory = host.run_ok("inventory").stdout_has("0000_65_00");
    assert!(!inventory.stdout.contains("0000_17_00"));
}

#[test]
fn a_mistake_in_the_config_or_a_pool_that_has_left_it_costs_no_partition_its_devices() {
    let (host, _daemon, _) = start_lab_pool("", "");
    host.run_ok("partition create a --type A100D-20C");
    let log = host.driver_log();
    host.configure(&format!("{LAB_POOL_CONFIG}oops = 1"));
    host.run("apply").exits(2);
    assert_eq!(
        problem_codes(&host.run_json("partition create b --type A100D-20C", 2)),
        ["config-invalid"]
    );
    host.configure("");
    host.run_ok("apply");
    assert_eq!(
        host.run_json("partition status a", 0)["devices"][0]["exists"].take(),
        json!(true)
    );
    assert_eq!(host.driver_log(), log);
    host.configure(LAB_POOL_CONFIG);
    host.run_ok("apply");
    host.run_ok("partition remove a");
    assert_eq!(host.run_json("status", 0)["gpus"][0]["vgpus"], json!([]));
}

#[test]
fn no_partition_is_made_on_what_is_cordoned_or_beyond_the_quota() {
    let (host, _daemon, _) = start_lab_pool("", "quota.memory_gb = 80");
    host.run_ok(&format!("cordon {MIG_GPU}"));
    host.run_ok("cordon 0000:65:00.4");
    assert_eq!(
        host.run_json("partition create a --memory 20", 0)["devices"][0]["parent"],
        "0000:65:00.5"
    );
    host.run("partition create b --size 3 --memory 40")
        .exits(2)
        .stderr_has("allows a user 80 GB")
        .stderr_has("ask the operator");
    host.run_ok(&format!("uncordon {MIG_GPU}"));
    host.run("partition create b")
        .exits(2)
        .stderr_has("give something back");
    host.run_ok("request create --duration 1h")
        .stdout_has("waits for its owner's quota");
}
