//! The changes that jobs make, and the jobs that are refused.

use reqwest::Method;
use serde_json::json;

use super::{
    CREATE_PARTITION, SWITCH_MODE, deployment_steps, partition_count, start_daemon, vgpu_counts,
};
use crate::harness::{
    MIG_GPU, SLICED_GPU, TestHost, array_items, definition, field_of_each, gpu_states,
    problem_codes,
};

const JOB_DEFINITION_FILE: &str = "var/lib/vgpuctl/definitions.v1/0000:65:00.0.toml";

#[test]
fn a_job_has_a_step_for_each_gpu_and_can_be_fetched_and_listed() {
    let host = TestHost::simulated("");
    let (_daemon, api) = start_daemon(&host);
    api.get("/v1/jobs/GpuCreatePartition")
        .expect_error(404, "not-found");
    let reply = api.put_job(CREATE_PARTITION, partition_count(4));
    let location = reply.headers["location"].to_str().unwrap().to_owned();
    let job = api.wait_for_job(&reply.expect_status(201));

    let summary = [
        "jobType",
        "deploymentMode",
        "partitionCount",
        "provisioningState",
        "status",
        "error",
    ]
    .map(|key| &job[key]);
    assert_eq!(
        json!(summary),
        json!([
            CREATE_PARTITION,
            "Deploy",
            4,
            "Succeeded",
            "Succeeded",
            null
        ])
    );
    let reported = &job["reportedProperties"];
    assert_eq!(reported["percentComplete"], 100);
    assert_eq!(reported["validationStatus"], json!({}));
    assert_eq!(reported["deploymentStatus"]["status"], "DeploymentSuccess");
    assert_eq!(
        field_of_each(deployment_steps(&job), "name"),
        ["/v1/gpus/0000:17:00.0", "/v1/gpus/0000:65:00.0"]
    );
    assert_eq!(
        field_of_each(deployment_steps(&job), "status"),
        ["Success"; 2]
    );
    for step in array_items(deployment_steps(&job)) {
        let times = [
            &job["startTimeUtc"],
            &step["startTimeUtc"],
            &step["endTimeUtc"],
            &job["endTimeUtc"],
        ];
        let times = times.map(|time| humantime::parse_rfc3339(time.as_str().unwrap()).unwrap());
        assert!(times.is_sorted(), "{job}");
        assert_eq!(array_items(&step["vgpuctl"]["steps"]).len(), 5);
    }
    assert_eq!(vgpu_counts(&host), [4, 4]);

    let later = api.run_job(SWITCH_MODE, json!({"mode": "GPUP"}));
    assert_eq!(api.get(&location).expect_status(200)["properties"], job);
    assert_eq!(
        api.get("/v1/jobs/GpuCreatePartition").expect_status(200)["properties"],
        job
    );
    let listed = api.get("/v1/jobs").expect_status(200)["value"].take();
    assert_eq!(listed[0]["properties"], later);
    assert_eq!(listed[1]["properties"], job);
    assert_eq!(
        array_items(&api.get("/v1/jobs?limit=1").expect_status(200)["value"]).len(),
        1
    );
    assert_eq!(vgpu_counts(&host), [4, 4]);
}

#[test]
fn validate_plans_and_writes_nothing() {
    let host = TestHost::simulated("");
    let (_daemon, api) = start_daemon(&host);
    let job = api.run_job(
        CREATE_PARTITION,
        json!({"deploymentMode": "Validate", "partitionCount": 2, "gpus": ["65:00.0"]}),
    );
    let stage = &job["reportedProperties"]["validationStatus"];
    assert_eq!(stage["status"], "ValidationSuccess");
    assert_eq!(job["reportedProperties"]["deploymentStatus"], json!({}));
    assert_eq!(
        field_of_each(&stage["steps"][0]["vgpuctl"]["steps"], "action"),
        ["enable_vfs", "create_vgpu", "create_vgpu"]
    );
    assert_eq!(host.driver_log(), json!([]));
    assert_eq!(gpu_states(&host.run_json("plan", 0)), vec!["unmanaged"; 2]);
}

#[test]
fn an_invalid_count_lists_the_valid_ones_and_no_gpu_is_partitioned() {
    let host = TestHost::simulated("--gpu a40@0000:17:00.0 --gpu a100-80gb@0000:65:00.0");
    let (_daemon, api) = start_daemon(&host);
    let message = api
        .put_job(CREATE_PARTITION, partition_count(3))
        .expect_error(422, "does-not-fit");
    assert_eq!(
        message,
        "0000:65:00.0 cannot be cut into 3 partitions; the valid counts are 20, 10, 8, 5, 4, 2, 1"
    );
    api.put_job(CREATE_PARTITION, partition_count(0))
        .expect_error(422, "does-not-fit");
    api.put_job(
        CREATE_PARTITION,
        json!({"partitionCount": 2, "series": "Q"}),
    )
    .expect_error(422, "unknown-series");
    api.put_job(
        CREATE_PARTITION,
        json!({"partitionCount": 2, "gpus": [MIG_GPU, "0000:17:00.4"]}),
    )
    .expect_error(422, "gpu-missing");
    assert_eq!(host.driver_log(), json!([]));
    assert_eq!(api.get("/v1/jobs").expect_status(200), json!({"value": []}));

    api.run_job(
        CREATE_PARTITION,
        json!({"partitionCount": 3.0, "series": "A", "gpus": [MIG_GPU]}),
    );
    assert_eq!(
        field_of_each(&host.run_json("status", 0)["gpus"][0]["vgpus"], "type_name"),
        ["NVIDIA A40-16A"; 3]
    );
}

#[test]
fn a_request_that_could_be_misread_is_refused() {
    let host = TestHost::simulated("");
    let (_daemon, api) = start_daemon(&host);
    for body in [
        r#"{"properties": {"partitionCount": 4, "gpu": ["0000:17:00.0"]}}"#,
        r#"{"properties": {"partitionCount": 4, "gpus": []}}"#,
        r#"{"properties": {"partitionCount": 4, "deploymentMode": "Validate", "deploymentMode": "Deploy"}}"#,
        r#"{"properties": {"partitionCount": 4, "deploymentMode": "DryRun"}}"#,
        r#"{"properties": {"partitionCount": 4, "jobType": "GpuSwitchMode"}}"#,
        r#"{"properties": {"partitionCount": 4}, "deploymentMode": "Validate"}"#,
        r#"{"properties": {"partitionCount": 4.5}}"#,
        r#"{"properties": {"partitionCount": 4294967300}}"#,
        r#"{"properties": [null, "Deploy", 4, null, null]}"#,
        "",
    ] {
        api.send(Method::PUT, "/v1/jobs/GpuCreatePartition", body)
            .expect_error(400, "bad-request");
    }
}

#[test]
fn a_blocked_job_says_whose_guest_it_is_and_leaves_that_gpu_as_it_was_for_good() {
    let host = TestHost::simulated("");
    host.configure("daemon.settle = 0");
    let (_daemon, api) = start_daemon(&host);
    api.run_job(CREATE_PARTITION, partition_count(4));
    host.run_ok("sim start-guest render-1 --vgpu 0000:65:00.5");
    let gpu_before = host.run_json("status", 0)["gpus"][1].take();
    let definition_before = std::fs::read(host.path(JOB_DEFINITION_FILE)).unwrap();

    let job = api.run_job(CREATE_PARTITION, partition_count(2));
    assert_eq!(job["status"], "Failed");
    assert_eq!(job["error"]["code"], "device-held");
    assert_eq!(
        field_of_each(deployment_steps(&job), "status"),
        ["Success", "Failed"]
    );
    assert!(
        field_of_each(deployment_steps(&job), "description")[1]
            .contains("guest render-1 is running on it"),
        "{job}"
    );
    assert_eq!(host.run_json("status", 0)["gpus"][1].take(), gpu_before);
    assert_eq!(
        std::fs::read(host.path(JOB_DEFINITION_FILE)).unwrap(),
        definition_before
    );

    host.run_ok("sim delete-guest render-1");
    host.run_ok("apply");
    assert_eq!(vgpu_counts(&host), [2, 4]);
    host.assert_no_harm();
}

#[test]
fn a_job_that_the_driver_fails_is_rolled_back_with_its_definition() {
    let host = TestHost::simulated("");
    let (_daemon, api) = start_daemon(&host);
    api.run_job(CREATE_PARTITION, partition_count(2));
    host.run_ok(&format!(
        "sim fault fail create-vgpu --gpu {SLICED_GPU} --after 2 --times 1"
    ));
    let job = api.run_job(CREATE_PARTITION, partition_count(4));
    assert_eq!(
        field_of_each(deployment_steps(&job), "status"),
        vec!["Success", "Failed"]
    );
    assert_eq!(job["error"]["code"], "driver-refused");
    assert_eq!(vgpu_counts(&host), [4, 2]);
    host.run_ok("plan --check");
}

#[test]
fn switching_goes_to_passthrough_and_back_to_the_same_count() {
    let host = TestHost::simulated("");
    let (_daemon, api) = start_daemon(&host);
    api.run_job(
        CREATE_PARTITION,
        json!({"partitionCount": 5, "gpus": [SLICED_GPU]}),
    );
    assert_eq!(
        api.run_job(SWITCH_MODE, json!({"jobType": SWITCH_MODE, "mode": "DDA"}))["status"],
        "Succeeded"
    );
    let passthrough_gpu = api.get("/v1/gpus/0000:65:00.0").expect_status(200);
    assert_eq!(passthrough_gpu["properties"]["gpuMode"], "DDA");
    assert_eq!(passthrough_gpu["vgpuctl"]["driver"], "vfio-pci");
    assert_eq!(
        passthrough_gpu["properties"]["partitionDetails"]["validPartitionCount"],
        json!([20, 10, 8, 5, 4, 2, 1])
    );

    host.run_ok(&format!("sim start-guest render-1 --vgpu {SLICED_GPU}"));
    let job = api.run_job(SWITCH_MODE, json!({"mode": "GPUP"}));
    assert_eq!(
        field_of_each(deployment_steps(&job), "status"),
        vec!["Success", "Failed"]
    );
    assert_eq!(job["error"]["code"], "device-held");
    host.run_ok("sim delete-guest render-1");
    assert_eq!(
        api.run_job(SWITCH_MODE, json!({"mode": "GPUP"}))["status"],
        "Succeeded"
    );
    assert_eq!(
        field_of_each(&host.run_json("status", 0)["gpus"], "driver"),
        ["nvidia"; 2]
    );
    assert_eq!(vgpu_counts(&host), [0, 5]);
    host.assert_no_harm();
}

#[test]
fn a_gpu_that_the_operator_s_files_select_is_refused_by_the_file_s_name() {
    let host = TestHost::simulated(
        "--gpu t4@0000:17:00.0 --gpu t4@0000:18:00.0 --gpu t4@0000:19:00.0 --gpu t4@0000:65:00.0",
    );
    host.configure(
        &(definition("0000:18:00.0", "unmanaged = true")
            + "[[pools]]\nname = 'lab'\ngpus = ['0000:19:00.0']"),
    );
    let (_daemon, api) = start_daemon(&host);
    for gpu in ["0000:18:00.0", "0000:19:00.0"] {
        let message = api
            .put_job(SWITCH_MODE, json!({"mode": "DDA", "gpus": [gpu]}))
            .expect_error(409, "defined-in-config");
        assert!(message.contains("etc/vgpuctl/config.toml:"), "{message}");
    }
    assert_eq!(
        api.run_job(CREATE_PARTITION, partition_count(2))["gpus"],
        json!([MIG_GPU, SLICED_GPU])
    );

    // The operator's new file counts before it is reloaded, and no job applies it.
    host.write(
        "etc/vgpuctl/config.d/mine.toml",
        definition(MIG_GPU, "equal_vgpus = 1"),
    );
    assert!(
        api.put_job(CREATE_PARTITION, partition_count(4))
            .expect_error(409, "defined-in-config")
            .contains("config.d/mine.toml:1")
    );
    api.run_job(
        CREATE_PARTITION,
        json!({"partitionCount": 4, "gpus": [SLICED_GPU]}),
    );
    assert_eq!(vgpu_counts(&host), [2, 0, 0, 4]);

    host.write("etc/vgpuctl/config.d/mine.toml", "[[");
    api.put_job(
        CREATE_PARTITION,
        json!({"partitionCount": 2, "gpus": [SLICED_GPU]}),
    )
    .expect_error(409, "config-invalid");
}

#[test]
fn plan_names_a_job_s_definition_the_operator_s_shadow_it_and_unmanage_deletes_it() {
    let host = TestHost::simulated("");
    let (daemon, api) = start_daemon(&host);
    api.run_job(CREATE_PARTITION, partition_count(4));
    drop(daemon);
    host.run_ok("sim reboot");
    host.run_ok("plan")
        .stdout_has(&format!("{JOB_DEFINITION_FILE}:2"));
    host.run_ok("apply");
    assert_eq!(vgpu_counts(&host), [4, 4]);

    for (config, state) in [
        (
            "[[vgpu_definitions]]\nmatch.model = '*'\nequal_vgpus = 2",
            "pending",
        ),
        ("[[pools]]\nname = 'lab'\nmatch.model = '*'", "pending"),
    ] {
        host.configure(config);
        let gpu = host.run_json("plan", 0)["gpus"][1].take();
        assert!(
            gpu["state"] == state
                && gpu["shadows"][0]
                    .as_str()
                    .unwrap()
                    .contains(JOB_DEFINITION_FILE),
            "{gpu}"
        );
    }
    // A definition with an invalid address may have been meant for either GPU.
    host.configure("[[vgpu_definitions]]\npci_address = 'oops'\nequal_vgpus = 2");
    assert_eq!(gpu_states(&host.run_json("plan", 2)), ["invalid"; 2]);

    host.configure("");
    assert_eq!(
        problem_codes(&host.run_json(&format!("unmanage {SLICED_GPU}"), 0)),
        [""; 0]
    );
    assert!(!host.path(JOB_DEFINITION_FILE).exists());
    assert_eq!(
        gpu_states(&host.run_json("apply", 0)),
        ["converged", "unmanaged"]
    );
}

#[test]
fn a_damaged_definition_holds_its_own_gpu_until_the_next_job() {
    let host = TestHost::simulated("");
    let (_daemon, api) = start_daemon(&host);
    api.run_job(CREATE_PARTITION, partition_count(4));
    for damage in [
        String::new(),
        "[[".into(),
        definition(MIG_GPU, "vgpus = {}"),
        "#".repeat(70_000),
    ] {
        host.delete_copies();
        host.write(JOB_DEFINITION_FILE, damage);
        let report = host.run_json("apply", 2);
        assert_eq!(gpu_states(&report), vec!["converged", "invalid"]);
        assert_eq!(problem_codes(&report), vec!["state-corrupt"]);
        assert_eq!(vgpu_counts(&host), [4, 4]);
    }
    assert_eq!(
        api.run_job(CREATE_PARTITION, partition_count(2))["status"],
        "Succeeded"
    );
}

#[test]
fn the_command_line_runs_jobs_and_exits_as_apply_does() {
    let host = TestHost::simulated("");
    assert_eq!(
        problem_codes(&host.run_json("job list", 1)),
        ["daemon-absent"]
    );
    let _daemon = start_daemon(&host);
    host.run_ok("job list").stdout_has("No job is on record.");
    host.run("job create-partition 3")
        .exits(2)
        .stderr_has("the valid counts are 20, 10");
    host.run_ok("job create-partition 4 --validate")
        .stdout_has("0000:65:00.0 can be cut into 4 partitions\n  + enable 20 VFs");
    let output = host.run_json("job create-partition 4 --series c", 0);
    assert_eq!(output["changed"], true);
    assert_eq!(vgpu_counts(&host), vec![4, 4]);
    assert_eq!(host.run_json("job create-partition 4", 0)["changed"], false);

    host.run_ok("sim start-guest render-1 --vgpu 0000:65:00.5");
    host.run(&format!("job switch-mode dda --gpu {SLICED_GPU}"))
        .exits(3)
        .stderr_has("render-1");
    let id = output["job"]["properties"]["jobId"].as_str().unwrap();
    host.run_ok("job list")
        .stdout_has(id)
        .stdout_has("GpuSwitchMode")
        .stdout_has("Failed");
    host.run_ok(&format!("job show {id}"))
        .stdout_has("0000:17:00.0 is cut into 4 partitions");
}

#[test]
fn a_definition_that_the_operator_s_has_replaced_does_not_return_with_an_emptied_config() {
    let host = TestHost::simulated("");
    let (_daemon, api) = start_daemon(&host);
    api.run_job(SWITCH_MODE, json!({"mode": "DDA", "gpus": [SLICED_GPU]}));
    host.configure(&definition(SLICED_GPU, "equal_vgpus = 2"));
    host.run_ok("apply");
    host.configure("");
    assert_eq!(
        gpu_states(&host.run_json("apply", 0)),
        vec!["unmanaged", "orphaned"]
    );
    assert_eq!(vgpu_counts(&host), vec![0, 2]);
}

#[test]
fn a_gpu_without_partitions_can_only_leave_passthrough() {
    let host = TestHost::simulated("--interface compute");
    let (_daemon, api) = start_daemon(&host);
    let leave_passthrough = json!({"mode": "GPUP", "gpus": [SLICED_GPU]});
    api.put_job(SWITCH_MODE, leave_passthrough.clone())
        .expect_error(422, "no-vgpu-support");
    api.put_job(CREATE_PARTITION, partition_count(2))
        .expect_error(422, "gpu-missing");
    api.run_job(SWITCH_MODE, json!({"mode": "DDA"}));
    api.run_job(SWITCH_MODE, leave_passthrough);
    assert_eq!(
        field_of_each(&host.run_json("status", 0)["gpus"], "driver"),
        ["vfio-pci", "nvidia"]
    );
}
