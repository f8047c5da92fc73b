//! What the API says of the host.

use serde_json::json;

use super::{CUT, count, serve};
use crate::harness::{
    Host, MIG_GPU, REFERENCE, SLICED_GPU, definition, each, items, retyped, states,
};
use crate::http::{Api, eventually};
use crate::running::Daemon;

#[test]
fn a_gpu_has_azure_s_fields_and_shows_a_guest_that_takes_a_partition() {
    let host = Host::simulated("");
    let (_daemon, api) = serve(&host);
    api.run_job(
        CUT,
        json!({"jobType": CUT, "deploymentMode": "Deploy", "partitionCount": 4}),
    );

    let listed = api.get("/v1/gpus?api-version=2026-03-15-preview").is(200)["value"].take();
    assert_eq!(each(&listed, "name"), [MIG_GPU, SLICED_GPU]);
    for gpu in items(&listed) {
        let (name, id) = (&gpu["name"], gpu["properties"]["gpuId"].as_str().unwrap());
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
    let taken = eventually(|| {
        let gpu = api.get("/v1/gpus/0000%3A65%3A00.0").is(200);
        if gpu["properties"]["assignmentStatus"] == "Assigned" {
            Ok(gpu)
        } else {
            Err(gpu)
        }
    });
    let details = ["availablePartitions", "assignedPartitions", "availableVram"]
        .map(|key| &taken["properties"]["partitionDetails"][key]);
    assert_eq!(details, [&json!(3), &json!(1), &json!("64424509440")]);
    assert_eq!(
        taken["vgpuctl"]["vgpus"][1]["guests"][0]["name"],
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
    let (_daemon, api) = serve(&host);
    let gpus = api.get("/v1/gpus").is(200)["value"].take();
    let has = |at: usize, key| gpus[at]["properties"].get(key).cloned();
    assert_eq!(
        (
            has(0, "partitionable"),
            has(0, "gpuMode"),
            has(0, "partitionDetails")
        ),
        (Some(json!(false)), None, None)
    );
    assert_eq!(
        (has(1, "gpuMode"), has(1, "hostDriverVersion")),
        (Some(json!("DDA")), None)
    );
    assert_eq!(
        (has(2, "status"), has(2, "model"), has(2, "partitionable")),
        (Some(json!("Error")), None, None)
    );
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
    let (daemon, api) = serve(&host);
    host.ok("sim fault delay 1h create-vgpu");
    let job = api.put_job(CUT, count(2)).is(201);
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
    api.put_job(CUT, count(4)).is(201);
}

#[test]
fn before_the_first_run_is_over_a_client_is_told_to_come_back() {
    let host = Host::simulated("");
    host.configure(REFERENCE);
    host.ok("sim fault delay 1h create-vgpu");
    let (_daemon, api) = (
        Daemon::start(&host, "", "create vGPU"),
        Api::on_socket(&host),
    );
    let reply = api.get("/v1/gpus");
    assert!(reply.headers.contains_key("retry-after"));
    reply.refuses(503, "starting");
    assert!(api.get("/metrics").text.contains("vgpuctl_build_info"));
}

#[test]
fn no_read_enters_the_driver_during_a_pause() {
    let host = Host::reference();
    host.write("etc/vgpuctl/config.d/api.toml", "api.refresh = 1");
    let (_daemon, api) = serve(&host);
    host.ok("pause");
    host.ok("sim fault kill query");
    // Two looks have been due by the time that it is so old.
    eventually(|| {
        let reply = api.get("/v1/status");
        let age: u64 = reply.headers["age"].to_str().unwrap().parse().unwrap();
        let status = reply.is(200);
        assert_eq!(
            (&status["paused"], states(&status)),
            (&json!(true), vec!["converged"; 2])
        );
        if age >= 3 { Ok(()) } else { Err(age) }
    });
    api.put_job(CUT, count(4)).refuses(409, "paused");
}
