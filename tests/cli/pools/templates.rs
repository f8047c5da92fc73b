//! The wire format of EGS's GPR templates, with the fields and values of its documented examples.

use reqwest::Method;
use serde_json::{Value, json};

use super::{start_daemon, start_lab_pool};
use crate::harness::{TestHost, field_of_each};

const ROUTE: &str = "/api/v1/gpr-template";

fn example_template(name: &str) -> Value {
    json!({
        "name": name, "clusterName": "worker-1", "numberOfGPUs": 1, "instanceType": "n1-highcpu-2",
        "exitDuration": "0d0h1m", "numberOfGPUNodes": 1, "priority": 201, "memoryPerGPU": 15, "gpuShape": "Tesla-T4",
        "enableEviction": true, "requeueOnFailure": true, "idleTimeOutDuration": "0d0h1m", "enforceIdleTimeOut": true,
    })
}

fn success_reply(data: Value) -> Value {
    json!({"statusCode": 200, "status": "OK", "message": "Success", "data": data})
}

#[track_caller]
fn assert_refusal(mut reply: Value, status: u16, message: &str, reason: &str) {
    let key = "UPSTREAM_REQUEST_ERROR";
    let cause = reply["error"]["data"].take();
    let error = json!({"errorKey": key, "message": message, "data": null});
    assert_eq!(
        reply,
        json!({"statusCode": status, "status": key, "message": message, "data": null, "error": error})
    );
    let cause = cause.as_str().unwrap();
    assert!(
        cause.starts_with("Error: ") && cause.ends_with(&format!("; Reason: {reason}")),
        "{cause}"
    );
}

#[test]
fn the_five_operations_have_the_documented_replies_on_a_host_with_no_pool() {
    let host = TestHost::simulated("");
    let (daemon, api) = start_daemon(&host);
    for name in ["final-tes1", "312", "api-test1"] {
        assert_eq!(
            api.post(ROUTE, example_template(name)).expect_status(200),
            success_reply(json!({"gprTemplateName": name}))
        );
    }
    assert_refusal(
        api.post(ROUTE, example_template("api-test1"))
            .expect_status(409),
        409,
        "Error while creating a GPR Template",
        "AlreadyExists",
    );
    assert_eq!(
        api.send(Method::PUT, ROUTE, &example_template("312").to_string())
            .expect_status(200),
        success_reply(json!({}))
    );
    assert_eq!(
        api.send(Method::PUT, ROUTE, &example_template("absent").to_string())
            .expect_status(404)["statusCode"],
        404
    );
    let delete = || api.send(Method::DELETE, ROUTE, r#"{"gprTemplateName": "api-test1"}"#);
    assert_eq!(delete().expect_status(200), success_reply(json!({})));
    assert_refusal(
        delete().expect_status(404),
        404,
        "Error while deleting GPR template",
        "NotFound",
    );

    // What is read can be written again, with the other spellings.
    let template_as_read = json!({
        "name": "vc-test1-template", "clusterName": "worker-2", "numberOfGPUs": 2, "instanceType": "a2-highgpu-2g",
        "exitDuration": "75h3m0s", "numberOfGPUNodes": 1, "gpuShape": "NVIDIA-A100-SXM4-40GB", "memoryPerGpu": 40,
        "priority": 101, "enableEviction": false, "requeueOnFailure": false, "idleTimeOutDuration": "",
        "enforceIdleTimeOut": false,
    });
    api.post(ROUTE, template_as_read.clone()).expect_status(200);
    daemon.stop(nix::sys::signal::Signal::SIGKILL);
    let (_daemon, api) = start_daemon(&host);
    assert_eq!(
        api.get(&format!("{ROUTE}?gprTemplateName=vc-test1-template"))
            .expect_status(200),
        success_reply(template_as_read)
    );
    assert_eq!(
        api.get(&format!("{ROUTE}?gprTemplateName=api-test1"))
            .expect_status(404)["data"],
        Value::Null
    );
    for route in [ROUTE.to_owned(), format!("{ROUTE}/list")] {
        let items = api.get(&route).expect_status(200)["data"]["items"].take();
        assert_eq!(
            field_of_each(&items, "name"),
            ["312", "final-tes1", "vc-test1-template"]
        );
        assert_eq!(
            field_of_each(&items, "exitDuration"),
            ["0h1m0s", "0h1m0s", "75h3m0s"]
        );
    }
}

#[test]
fn each_spelling_of_a_value_is_read_and_a_wrong_one_is_refused_in_the_envelope() {
    let host = TestHost::simulated("");
    let (_daemon, api) = start_daemon(&host);
    api.post(ROUTE, example_template("t")).expect_status(200);
    let put = |key: &str, value: Value| {
        let mut template = example_template("t");
        template[key] = value;
        api.send(Method::PUT, ROUTE, &template.to_string())
    };
    for (key, given, kept) in [
        ("priority", json!("250"), json!(250)),
        ("priority", json!("Low"), json!(1)),
        ("exitDuration", json!("3d3h3m"), json!("75h3m0s")),
        ("exitDuration", json!("030303"), json!("75h3m0s")),
        ("enforceIdleTimeOut", Value::Null, json!(true)),
    ] {
        put(key, given).expect_status(200);
        assert_eq!(
            api.get(&format!("{ROUTE}?gprTemplateName=t"))
                .expect_status(200)["data"][key],
            kept
        );
    }
    for (key, value) in [
        ("priority", json!(301)),
        ("priority", json!("soon")),
        ("exitDuration", json!("0d0h0m")),
        ("exitDuration", json!("1 fortnight")),
        ("numberOfGPUs", json!(0)),
        ("name", json!("../a")),
    ] {
        assert_refusal(
            put(key, value).expect_status(422),
            422,
            "Error while updating GPR template",
            "Invalid",
        );
    }
    assert!(
        put("stop", json!("reboot")).expect_status(400)["error"]["data"]
            .as_str()
            .unwrap()
            .contains("`stop`")
    );
}

#[test]
fn the_example_template_gets_a_whole_t4_and_the_command_line_keeps_templates_too() {
    let (host, _daemon, api) = start_lab_pool("--gpu t4@0000:17:00.0", "");
    api.post(ROUTE, example_template("whole"))
        .expect_status(200);
    let request = host.run_json("request create --template whole --priority 7", 0);
    assert_eq!(request["state"], "holding");
    assert_eq!(request["priority"], 7);
    assert_eq!(request["idle_timeout_seconds"], 60);
    assert_eq!(request["devices"][0]["type_name"], "GRID T4-16Q");

    host.run_ok("template create small --type T4-2Q --duration 2h --may-evict");
    host.run_ok("template update small --size 2")
        .stdout_has("2h0m0s");
    let small = host.run_json("template show small", 0);
    assert_eq!(small["numberOfGPUs"], 2);
    assert_eq!(small["enableEviction"], true);
    host.run_ok("request create --template small")
        .stdout_has("2 × T4-2Q for 2h");
    host.run("request create --template small --type T4-2Q --memory 3")
        .exits(2)
        .stderr_has("that type has 2 GB");
    host.run_ok("template delete small");
    host.run("request create --template small")
        .exits(2)
        .stderr_has("there is no template small");

    let mut two_node_template = example_template("wide");
    two_node_template["numberOfGPUNodes"] = json!(2);
    api.post(ROUTE, two_node_template).expect_status(200);
    assert!(
        api.post("/v1/requests", json!({"template": "wide"}))
            .expect_error(422, "never-fits")
            .contains("2 nodes")
    );
}
