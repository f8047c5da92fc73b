//! Jobs across kills and a damaged database.

use nix::sys::signal::Signal;
use serde_json::json;

use super::{
    CREATE_PARTITION, deployment_steps, partition_count, poll_until, start_daemon, vgpu_counts,
};
use crate::harness::{MIG_GPU, SLICED_GPU, TestHost, array_items, definition, field_of_each};
use crate::http::TestApiClient;
use crate::running::DaemonProcess;

const DATABASE: &str = "var/lib/vgpuctl/vgpuctl.db";

#[test]
fn a_daemon_that_is_killed_at_any_step_of_a_job_finishes_it_and_the_next() {
    // The change takes six steps on each GPU.
    for (after, reboots) in (0..12).zip([false, true].into_iter().cycle()) {
        let host = TestHost::simulated("");
        let (daemon, api) = start_daemon(&host);
        api.run_job(CREATE_PARTITION, partition_count(2));
        host.run_ok(&format!("sim fault delay 1h --after {after} --times 1"));
        let job = api
            .put_job(CREATE_PARTITION, partition_count(4))
            .expect_status(201);
        let next_job = api
            .put_job(
                CREATE_PARTITION,
                json!({"partitionCount": 1, "gpus": [SLICED_GPU]}),
            )
            .expect_status(201);
        // The simulator removes the fault from its file once the job has reached the delayed step.
        poll_until(
            || std::fs::read_to_string(host.path("sim/host.json")).unwrap(),
            |sim_state| !sim_state.contains("delay"),
        );
        daemon.stop(Signal::SIGKILL);
        if reboots {
            host.run_ok("sim reboot");
        }

        let (_daemon, api) = start_daemon(&host);
        assert_eq!(
            field_of_each(deployment_steps(&api.wait_for_job(&job)), "status"),
            ["Success"; 2],
            "after {after}"
        );
        assert_eq!(api.wait_for_job(&next_job)["status"], "Succeeded");
        assert_eq!(vgpu_counts(&host), [4, 1]);
        assert!(
            field_of_each(&host.run_json("history", 0)["entries"], "outcome")
                .contains(&"unfinished")
        );
    }
}

#[test]
fn a_job_shows_its_progress_and_waits_out_a_pause() {
    let host = TestHost::simulated("");
    let (daemon, api) = start_daemon(&host);
    host.run_ok(&format!(
        "sim fault delay 1h create-vgpu --gpu {SLICED_GPU}"
    ));
    let job = api
        .put_job(CREATE_PARTITION, partition_count(4))
        .expect_status(201);
    daemon.wait_for_log("0000:65:00.0: create vGPU");
    let halfway = api.get(job["id"].as_str().unwrap()).expect_status(200)["properties"].take();
    assert_eq!(
        field_of_each(deployment_steps(&halfway), "status"),
        ["Success", "InProgress"]
    );
    let percent = halfway["reportedProperties"]["percentComplete"]
        .as_u64()
        .unwrap();
    assert!((50..100).contains(&percent), "{halfway}");

    drop(daemon);
    host.run_ok("sim fault clear");
    host.run_ok("pause");
    let daemon = DaemonProcess::start(&host, "", "jobs have to wait");
    let api = TestApiClient::on_socket(&host);
    assert_eq!(vgpu_counts(&host), [4, 0]);
    host.run_ok("resume");
    assert!(
        !daemon.wait_for_log("create vGPU").contains("paused"),
        "the daemon kept retrying during the pause"
    );
    assert_eq!(api.wait_for_job(&job)["status"], "Succeeded");
    assert_eq!(vgpu_counts(&host), vec![4, 4]);
}

/// Submits a job for four partitions on the first GPU, and kills the daemon in the job's first
/// `create`. The result is the job.
fn kill_daemon_during_job(host: &TestHost) -> serde_json::Value {
    let (daemon, api) = start_daemon(host);
    host.run_ok("sim fault delay 1h create-vgpu");
    let job = api
        .put_job(
            CREATE_PARTITION,
            json!({"partitionCount": 4, "gpus": [MIG_GPU]}),
        )
        .expect_status(201);
    daemon.wait_for_log("create vGPU");
    daemon.stop(Signal::SIGKILL);
    host.run_ok("sim fault clear");
    job
}

#[test]
fn a_job_that_is_finished_after_a_kill_asks_nothing_of_another_gpu() {
    let config = |count| {
        format!(
            "daemon.finish_blocked = false\n{}",
            definition(SLICED_GPU, &format!("equal_vgpus = {count}"))
        )
    };
    let host = TestHost::converged("", &config(2));
    host.run_ok("sim start-guest render-1 --vgpu 0000:65:00.4");
    host.configure(&config(1));
    drop(start_daemon(&host));
    host.run_ok("sim delete-guest render-1");
    let job = kill_daemon_during_job(&host);
    let (_daemon, api) = start_daemon(&host);
    assert_eq!(api.wait_for_job(&job)["status"], "Succeeded");
    assert_eq!(vgpu_counts(&host), vec![4, 2]);
    poll_until(
        || api.get("/v1/plan").expect_status(200),
        |plan| *plan == host.run_json("plan", 0),
    );
}

#[test]
fn a_job_that_has_begun_does_not_undo_unmanage() {
    let host = TestHost::simulated("");
    let job = kill_daemon_during_job(&host);
    host.run_ok(&format!("unmanage {MIG_GPU} --remove-devices"));
    let (_daemon, api) = start_daemon(&host);
    assert_eq!(api.wait_for_job(&job)["error"]["code"], "changed-meanwhile");
    assert_eq!(vgpu_counts(&host), vec![0, 0]);
}

#[test]
fn a_job_whose_result_cannot_be_stored_is_not_run_again() {
    let host = TestHost::simulated("");
    let (daemon, api) = start_daemon(&host);
    host.run_ok("sim fault delay 2s enable-vfs");
    host.run_ok("sim fault fail create-vgpu --times 1");
    let job = api
        .put_job(
            CREATE_PARTITION,
            json!({"partitionCount": 4, "gpus": [MIG_GPU]}),
        )
        .expect_status(201);
    daemon.wait_for_log("enable 20 VFs");
    let locking_connection = rusqlite::Connection::open(host.path(DATABASE)).unwrap();
    locking_connection.execute_batch("BEGIN IMMEDIATE").unwrap();
    daemon.wait_for_log("jobs have to wait");
    drop(locking_connection);
    host.run_ok("resume");
    assert_eq!(api.wait_for_job(&job)["status"], "Failed");
    assert_eq!(vgpu_counts(&host), vec![0, 0]);
}

/// Builds a host on which a job has given each GPU four partitions, and reboots it.
fn partitioned_and_rebooted_host() -> TestHost {
    let host = TestHost::simulated("");
    let (daemon, api) = start_daemon(&host);
    api.run_job(CREATE_PARTITION, partition_count(4));
    daemon.stop(Signal::SIGTERM);
    host.run_ok("sim reboot");
    host
}

#[test]
fn with_a_damaged_database_the_gpus_converge_at_boot_and_a_new_one_is_begun() {
    type DamageDatabaseBytes = fn(&mut Vec<u8>);
    let damages: [DamageDatabaseBytes; 3] = [
        |bytes| bytes.fill(b'x'),
        |bytes| bytes.truncate(5000),
        |bytes| {
            let last_page = bytes.len() - 4096;
            bytes[last_page - 4096..last_page + 100].fill(0xff)
        },
    ];
    for damage in damages {
        let host = partitioned_and_rebooted_host();
        let mut bytes = std::fs::read(host.path(DATABASE)).unwrap();
        damage(&mut bytes);
        host.write(DATABASE, &bytes);
        let _daemon = DaemonProcess::start(&host, "", "What can be read of it is kept");
        let api = TestApiClient::on_socket(&host);
        host.run_ok("apply");
        assert_eq!(vgpu_counts(&host), [4, 4]);
        assert!(host.path("var/lib/vgpuctl/vgpuctl.db.corrupt-1").exists());
        assert_eq!(
            api.run_job(CREATE_PARTITION, partition_count(2))["status"],
            "Succeeded"
        );
    }
}

#[test]
fn a_database_that_cannot_be_used_is_left_alone_and_holds_up_no_gpu() {
    type MakeDatabaseUnusable = fn(&std::path::Path);
    let cases: [(MakeDatabaseUnusable, &str); 2] = [
        (
            |path| {
                rusqlite::Connection::open(path)
                    .unwrap()
                    .pragma_update(None, "user_version", 99)
                    .unwrap()
            },
            "schema version 99",
        ),
        (
            |path| {
                std::fs::remove_file(path).unwrap();
                nix::unistd::mkfifo(path, nix::sys::stat::Mode::S_IRWXU).unwrap();
            },
            "not a regular file",
        ),
    ];
    for (make_unusable, cause) in cases {
        let host = partitioned_and_rebooted_host();
        make_unusable(&host.path(DATABASE));
        let before = host.files().remove(&host.path(DATABASE));
        let (_daemon, api) = start_daemon(&host);
        assert_eq!(vgpu_counts(&host), [4, 4]);
        assert!(
            api.put_job(CREATE_PARTITION, partition_count(2))
                .expect_error(503, "database-failed")
                .contains(cause)
        );
        assert_eq!(api.get("/v1/gpus").status, 200);
        host.run("history").exits(1).stderr_has(cause);
        assert_eq!(host.files().remove(&host.path(DATABASE)), before);
    }
}

/// Every later release must read exactly this stored text.
#[test]
fn version_1_of_the_database_and_of_a_job_s_definition_is_read() {
    let host = TestHost::simulated("");
    host.write(
        "var/lib/vgpuctl/definitions.v1/0000:17:00.0.toml",
        "[[vgpu_definitions]]\npci_address = \"0000:17:00.0\"\nequal_vgpus = 2\n",
    );
    rusqlite::Connection::open(host.path(DATABASE))
        .unwrap()
        .execute_batch(include_str!("version-1.sql"))
        .unwrap();
    let (_daemon, api) = start_daemon(&host);
    let finished =
        api.wait_for_job(&json!({"id": "/v1/jobs/22222222-2222-4222-8222-222222222222"}));
    assert_eq!(finished["status"], "Succeeded");
    assert_eq!(vgpu_counts(&host), vec![2, 4]);
    let earlier = api.get("/v1/jobs/GpuSwitchMode").expect_status(200)["properties"].take();
    assert_eq!(earlier["mode"], "DDA");
    assert_eq!(earlier["error"]["code"], "device-held");
    let entries = host.run_json("history", 0)["entries"].take();
    assert_eq!(
        array_items(&entries).last().unwrap()["who"],
        "alice as root"
    );
}
