//! The API's reports on the host.

use serde_json::json;

use super::{CREATE_PARTITION, partition_count, poll_until, start_daemon};
use crate::harness::{
    Host, MIG_GPU, REFERENCE, SLICED_GPU, definition, each, items, retyped, states,
};
use crate::http::{Api, eventually};
use crate::running::Daemon;

#[test]
fn a_gpu_has_azure_s_fields_and_shows_a_guest_that_takes_a_partition() {
    let host = Host::simulated("");
    let (_daemon, api) = start_daemon(&host);
    api.run_job(
        CREATE_PARTITION,
        json!({"jobType": CREATE_PARTITION, "deploymentMode": "Deploy", "partitionCount": 4}),
    );

    let listed = api.get("/v1/gpus?api-version=2026-03-15-preview").is(200)["value"].take();
    assert_eq!(each(&listed, "name"), [MIG_GPU, SLICED_GPU]);
    for gpu in items(&listed) {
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
            each(&gpu["vgpuctl"]["vgpus"], "type_name"),
            ["GRID A100D-20C"; 4]
        );
        assert_eq!(api.get(gpu["id"].as_str().unwrap()).is(200), *gpu);
        assert_eq!(api.get(&format!("/v1/gpus/{id}")).is(200), *gpu);
    }

    host.ok("sim start-guest render-1 --vgpu 0000:65:00.5");
    let assigned_gpu = poll_until(
        || api.get("/v1/gpus/0000%3A65%3A00.0").is(200),
        |gpu| gpu["properties"]["assignmentStatus"] == "Assigned",
    );
    let details = ["availablePartitions", "assignedPartitions", "availableVram"]
        .map(|key| &assigned_gpu["properties"]["partitionDetails"][key]);
    assert_eq!(details, [&json!(3), &json!(1), &json!("64424509440")]);
    assert_eq!(
        assigned_gpu["vgpuctl"]["vgpus"][1]["guests"][0]["name"],
        "render-1"
    );
    api.get("/v1/gpus/0000:66:00.0").refuses(404, "not-found");
}

#[test]
fn what_cannot_be_known_is_left_out() {
    let host = Host::simulated("--interface compute");
    host.configure(
        &(definition(SLICED_GPU, "passthrough = true")
            + &definition("0000:99:00.0", "equal_vgpus = 2")),
    );
    let (_daemon, api) = start_daemon(&host);
    let gpus = api.get("/v1/gpus").is(200)["value"].take();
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
    let host = Host::reference();
    host.ok("sim start-guest render-1 --vgpu 0000:65:00.4");
    host.configure(&retyped("nvidia-694"));
    let _daemon = Daemon::start(&host, "", "1 blocked");
    let api = Api::on_socket(&host);
    for (verb, status) in [("status", 0), ("plan", 3), ("inventory", 0)] {
        let reply = api.get(&format!("/v1/{verb}"));
        assert!(reply.headers.contains_key("age"));
        assert_eq!(reply.is(200), host.json(verb, status), "{verb}");
    }
}

#[test]
fn reads_are_answered_while_a_gpu_takes_its_time() {
    let host = Host::simulated("");
    let (daemon, api) = start_daemon(&host);
    host.ok("sim fault delay 1h create-vgpu");
    let job = api.put_job(CREATE_PARTITION, partition_count(2)).is(201);
    daemon.logs("create vGPU");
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
        api.get(job["id"].as_str().unwrap()).is(200)["properties"]["status"],
        "InProgress"
    );
    api.put_job(CREATE_PARTITION, partition_count(4)).is(201);
}

#[test]
fn before_the_first_run_is_over_a_client_is_told_to_come_back() {
    let host = Host::simulated("");
    host.configure(REFERENCE);
    host.ok("sim fault delay 1h create-vgpu");
    let _daemon = Daemon::start(&host, "", "create vGPU");
    let api = Api::on_socket(&host);
    let reply = api.get("/v1/gpus");
    assert!(reply.headers.contains_key("retry-after"));
    reply.refuses(503, "starting");
    assert!(api.get("/metrics").text.contains("vgpuctl_build_info"));
}

#[test]
fn no_read_enters_the_driver_during_a_pause() {
    let host = Host::reference();
    host.write("etc/vgpuctl/config.d/api.toml", "api.refresh = 1");
    let (_daemon, api) = start_daemon(&host);
    host.ok("pause");
    host.ok("sim fault kill query");
    // Two observations have been due by the time that the status is three seconds old.
    eventually(|| {
        let reply = api.get("/v1/status");
        let age: u64 = reply.headers["age"].to_str().unwrap().parse().unwrap();
        let status = reply.is(200);
        assert_eq!(status["paused"], true);
        assert_eq!(states(&status), vec!["converged"; 2]);
        if age >= 3 { Ok(()) } else { Err(age) }
    });
    api.put_job(CREATE_PARTITION, partition_count(4))
        .refuses(409, "paused");
}
