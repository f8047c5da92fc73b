//! The API's reports on the host.

use serde_json::json;

use super::{CREATE_PARTITION, partition_count, poll_until, start_daemon};
use crate::harness::{
    MIG_GPU, REFERENCE_CONFIG, SLICED_GPU, TestHost, array_items, definition, field_of_each,
    gpu_states, reference_with_sliced_type,
};
use crate::http::{TestApiClient, eventually};
use crate::running::DaemonProcess;

#[test]
fn a_gpu_has_azure_s_fields_and_shows_a_guest_that_takes_a_partition() {
    let host = TestHost::simulated("");
    let (_daemon, api) = start_daemon(&host);
    api.run_job(
        CREATE_PARTITION,
        json!({"jobType": CREATE_PARTITION, "deploymentMode": "Deploy", "partitionCount": 4}),
    );

    let listed = api
        .get("/v1/gpus?api-version=2026-03-15-preview")
        .expect_status(200)["value"]
        .take();
    assert_eq!(field_of_each(&listed, "name"), [MIG_GPU, SLICED_GPU]);
    for gpu in array_items(&listed) {
        let name = &gpu["name"];
        let id = gpu["properties"]["gpuId"].as_str().unwrap();
        let expected = json!({
            "gpuId": id, "provisioningState": "Succeeded", "manufacturer": "NVIDIA",
            "model": "NVIDIA A100 80GB PCIe", "status": "OK", "pciLocation": name, "assignable": true,
            "partitionable": true, "hostDriverVersion": "580.65.05", "assignmentStatus": "Unassigned",
            "gpuMode": "GPUP", "ddaDetails": {},
            "partitionDetails": {
                "validPartitionCount": [20, 10, 8, 5, 4, 2, 1],
                "totalPartitions": 4, "availablePartitions": 4, "assignedPartitions": 0,
                "availableVram": "85899345920", "totalVram": "85899345920",
            },
        });
        assert_eq!(gpu["properties"], expected);
        assert_eq!(
            field_of_each(&gpu["vgpuctl"]["vgpus"], "type_name"),
            ["GRID A100D-20C"; 4]
        );
        assert_eq!(
            api.get(gpu["id"].as_str().unwrap()).expect_status(200),
            *gpu
        );
        assert_eq!(api.get(&format!("/v1/gpus/{id}")).expect_status(200), *gpu);
    }

    host.run_ok("sim start-guest render-1 --vgpu 0000:65:00.5");
    let assigned_gpu = poll_until(
        || api.get("/v1/gpus/0000%3A65%3A00.0").expect_status(200),
        |gpu| gpu["properties"]["assignmentStatus"] == "Assigned",
    );
    let details = ["availablePartitions", "assignedPartitions", "availableVram"]
        .map(|key| &assigned_gpu["properties"]["partitionDetails"][key]);
    assert_eq!(details, [&json!(3), &json!(1), &json!("64424509440")]);
    assert_eq!(
        assigned_gpu["vgpuctl"]["vgpus"][1]["guests"][0]["name"],
        "render-1"
    );
    api.get("/v1/gpus/0000:66:00.0")
        .expect_error(404, "not-found");
}

#[test]
fn what_cannot_be_known_is_left_out() {
    let host = TestHost::simulated("--interface compute");
    host.configure(
        &(definition(SLICED_GPU, "passthrough = true")
            + &definition("0000:99:00.0", "equal_vgpus = 2")),
    );
    let (_daemon, api) = start_daemon(&host);
    let gpus = api.get("/v1/gpus").expect_status(200)["value"].take();
    let property = |index: usize, key| gpus[index]["properties"].get(key).cloned();
    assert_eq!(property(0, "partitionable"), Some(json!(false)));
    assert_eq!(property(0, "gpuMode"), None);
    assert_eq!(property(0, "partitionDetails"), None);
    assert_eq!(property(1, "gpuMode"), Some(json!("DDA")));
    assert_eq!(property(1, "hostDriverVersion"), None);
    assert_eq!(property(2, "status"), Some(json!("Error")));
    assert_eq!(property(2, "model"), None);
    assert_eq!(property(2, "partitionable"), None);
}

#[test]
fn status_plan_and_inventory_are_those_of_the_command_line() {
    let host = TestHost::with_reference_layout();
    host.run_ok("sim start-guest render-1 --vgpu 0000:65:00.4");
    host.configure(&reference_with_sliced_type("nvidia-694"));
    let _daemon = DaemonProcess::start(&host, "", "1 blocked");
    let api = TestApiClient::on_socket(&host);
    for (verb, status) in [("status", 0), ("plan", 3), ("inventory", 0)] {
        let reply = api.get(&format!("/v1/{verb}"));
        assert!(reply.headers.contains_key("age"));
        assert_eq!(
            reply.expect_status(200),
            host.run_json(verb, status),
            "{verb}"
        );
    }
}

#[test]
fn reads_are_answered_while_a_gpu_takes_its_time() {
    let host = TestHost::simulated("");
    let (daemon, api) = start_daemon(&host);
    host.run_ok("sim fault delay 1h create-vgpu");
    let job = api
        .put_job(CREATE_PARTITION, partition_count(2))
        .expect_status(201);
    daemon.wait_for_log("create vGPU");
    for route in [
        "/v1/gpus",
        "/v1/gpus/0000:17:00.0",
        "/v1/status",
        "/v1/plan",
        "/v1/inventory",
        "/v1/history",
        "/metrics",
    ] {
        assert_eq!(api.get(route).status, 200, "{route}");
    }
    assert_eq!(
        api.get(job["id"].as_str().unwrap()).expect_status(200)["properties"]["status"],
        "InProgress"
    );
    api.put_job(CREATE_PARTITION, partition_count(4))
        .expect_status(201);
}

#[test]
fn before_the_first_run_is_over_a_client_is_told_to_come_back() {
    let host = TestHost::simulated("");
    host.configure(REFERENCE_CONFIG);
    host.run_ok("sim fault delay 1h create-vgpu");
    let _daemon = DaemonProcess::start(&host, "", "create vGPU");
    let api = TestApiClient::on_socket(&host);
    let reply = api.get("/v1/gpus");
    assert!(reply.headers.contains_key("retry-after"));
    reply.expect_error(503, "starting");
    assert!(api.get("/metrics").text.contains("vgpuctl_build_info"));
}

#[test]
fn no_read_enters_the_driver_during_a_pause() {
    let host = TestHost::with_reference_layout();
    host.write("etc/vgpuctl/config.d/api.toml", "api.refresh = 1");
    let (_daemon, api) = start_daemon(&host);
    host.run_ok("pause");
    host.run_ok("sim fault kill query");
    // Two observations have been due by the time that the status is three seconds old.
    eventually(|| {
        let reply = api.get("/v1/status");
        let age: u64 = reply.headers["age"].to_str().unwrap().parse().unwrap();
        let status = reply.expect_status(200);
        assert_eq!(status["paused"], true);
        assert_eq!(gpu_states(&status), vec!["converged"; 2]);
        if age >= 3 { Ok(()) } else { Err(age) }
    });
    api.put_job(CREATE_PARTITION, partition_count(4))
        .expect_error(409, "paused");
}
