//! Jobs across kills and a damaged database.

use nix::sys::signal::Signal;
use serde_json::json;

use super::{CUT, count, serve, steps, vgpu_counts};
use crate::harness::{Host, MIG_GPU, SLICED_GPU, definition, each, items};
use crate::http::{Api, eventually};
use crate::running::Daemon;

const DATABASE: &str = "var/lib/vgpuctl/vgpuctl.db";

#[test]
fn a_daemon_that_is_killed_at_any_step_of_a_job_finishes_it_and_the_next() {
    // The change takes six steps on each GPU.
    for (after, reboots) in (0..12).zip([false, true].into_iter().cycle()) {
        let host = Host::simulated("");
        let (daemon, api) = serve(&host);
        api.run_job(CUT, count(2));
        host.ok(&format!("sim fault delay 1h --after {after} --times 1"));
        let job = api.put_job(CUT, count(4)).is(201);
        let next = api
            .put_job(CUT, json!({"partitionCount": 1, "gpus": [SLICED_GPU]}))
            .is(201);
        eventually(|| {
            if std::fs::read_to_string(host.path("sim/host.json"))
                .unwrap()
                .contains("delay")
            {
                Err(after)
            } else {
                Ok(())
            }
        });
        daemon.stop(Signal::SIGKILL);
        if reboots {
            host.ok("sim reboot");
        }

        let (_daemon, api) = serve(&host);
        assert_eq!(
            each(steps(&api.outcome(&job)), "status"),
            ["Success"; 2],
            "after {after}"
        );
        assert_eq!(api.outcome(&next)["status"], "Succeeded");
        assert_eq!(vgpu_counts(&host), [4, 1]);
        assert!(each(&host.json("history", 0)["entries"], "outcome").contains(&"unfinished"));
    }
}

#[test]
fn a_job_shows_its_progress_and_waits_out_a_pause() {
    let host = Host::simulated("");
    let (daemon, api) = serve(&host);
    host.ok(&format!(
        "sim fault delay 1h create-vgpu --gpu {SLICED_GPU}"
    ));
    let job = api.put_job(CUT, count(4)).is(201);
    daemon.logs("0000:65:00.0: create vGPU");
    let halfway = api.get(job["id"].as_str().unwrap()).is(200)["properties"].take();
    assert_eq!(each(steps(&halfway), "status"), ["Success", "InProgress"]);
    assert!(
        (50..100).contains(
            &halfway["reportedProperties"]["percentComplete"]
                .as_u64()
                .unwrap()
        ),
        "{halfway}"
    );

    drop(daemon);
    host.ok("sim fault clear");
    host.ok("pause");
    let (daemon, api) = (
        Daemon::start(&host, "", "jobs have to wait"),
        Api::on_socket(&host),
    );
    assert_eq!(vgpu_counts(&host), [4, 0]);
    host.ok("resume");
    assert!(
        !daemon.logs("create vGPU").contains("paused"),
        "it has not rested"
    );
    assert_eq!(
        (&api.outcome(&job)["status"], vgpu_counts(&host)),
        (&json!("Succeeded"), vec![4, 4])
    );
}

/// A job to cut the first GPU in four, whose daemon has been killed in its first `create`.
fn killed_in_a_job(host: &Host) -> serde_json::Value {
    let (daemon, api) = serve(host);
    host.ok("sim fault delay 1h create-vgpu");
    let job = api
        .put_job(CUT, json!({"partitionCount": 4, "gpus": [MIG_GPU]}))
        .is(201);
    daemon.logs("create vGPU");
    daemon.stop(Signal::SIGKILL);
    host.ok("sim fault clear");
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
    let host = Host::converged("", &config(2));
    host.ok("sim start-guest render-1 --vgpu 0000:65:00.4");
    host.configure(&config(1));
    drop(serve(&host));
    host.ok("sim delete-guest render-1");
    let job = killed_in_a_job(&host);
    let (_daemon, api) = serve(&host);
    assert_eq!(
        (&api.outcome(&job)["status"], vgpu_counts(&host)),
        (&json!("Succeeded"), vec![4, 2])
    );
    eventually(|| {
        Some(api.get("/v1/plan").is(200))
            .filter(|plan| *plan == host.json("plan", 0))
            .ok_or("another plan")
    });
}

#[test]
fn a_job_that_has_begun_does_not_undo_unmanage() {
    let host = Host::simulated("");
    let job = killed_in_a_job(&host);
    host.ok(&format!("unmanage {MIG_GPU} --remove-devices"));
    let (_daemon, api) = serve(&host);
    assert_eq!(
        (&api.outcome(&job)["error"]["code"], vgpu_counts(&host)),
        (&json!("changed-meanwhile"), vec![0, 0])
    );
}

#[test]
fn a_job_whose_result_cannot_be_stored_is_not_run_again() {
    let host = Host::simulated("");
    let (daemon, api) = serve(&host);
    host.ok("sim fault delay 2s enable-vfs");
    host.ok("sim fault fail create-vgpu --times 1");
    let job = api
        .put_job(CUT, json!({"partitionCount": 4, "gpus": [MIG_GPU]}))
        .is(201);
    daemon.logs("enable 20 VFs");
    let in_the_way = rusqlite::Connection::open(host.path(DATABASE)).unwrap();
    in_the_way.execute_batch("BEGIN IMMEDIATE").unwrap();
    daemon.logs("jobs have to wait");
    drop(in_the_way);
    host.ok("resume");
    assert_eq!(
        (&api.outcome(&job)["status"], vgpu_counts(&host)),
        (&json!("Failed"), vec![0, 0])
    );
}

/// A host that a job has cut in four, after a reboot.
fn cut_and_rebooted() -> Host {
    let host = Host::simulated("");
    let (daemon, api) = serve(&host);
    api.run_job(CUT, count(4));
    daemon.stop(Signal::SIGTERM);
    host.ok("sim reboot");
    host
}

#[test]
fn with_a_damaged_database_the_gpus_converge_at_boot_and_a_new_one_is_begun() {
    type Damage = fn(&mut Vec<u8>);
    let damages: [Damage; 3] = [
        |bytes| bytes.fill(b'x'),
        |bytes| bytes.truncate(5000),
        |bytes| {
            let last_page = bytes.len() - 4096;
            bytes[last_page - 4096..last_page + 100].fill(0xff)
        },
    ];
    for damage in damages {
        let host = cut_and_rebooted();
        let mut bytes = std::fs::read(host.path(DATABASE)).unwrap();
        damage(&mut bytes);
        host.write(DATABASE, &bytes);
        let (_daemon, api) = (
            Daemon::start(&host, "", "What can be read of it is kept"),
            Api::on_socket(&host),
        );
        host.ok("apply");
        assert_eq!(vgpu_counts(&host), [4, 4]);
        assert!(host.path("var/lib/vgpuctl/vgpuctl.db.corrupt-1").exists());
        assert_eq!(api.run_job(CUT, count(2))["status"], "Succeeded");
    }
}

#[test]
fn a_database_that_cannot_be_used_is_left_alone_and_holds_up_no_gpu() {
    type Obstacle = fn(&std::path::Path);
    let obstacles: [(Obstacle, &str); 2] = [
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
    for (obstacle, cause) in obstacles {
        let host = cut_and_rebooted();
        obstacle(&host.path(DATABASE));
        let before = host.files().remove(&host.path(DATABASE));
        let (_daemon, api) = serve(&host);
        assert_eq!(vgpu_counts(&host), [4, 4]);
        assert!(
            api.put_job(CUT, count(2))
                .refuses(503, "database-failed")
                .contains(cause)
        );
        assert_eq!(api.get("/v1/gpus").status, 200);
        host.run("history").exits(1).says(cause);
        assert_eq!(host.files().remove(&host.path(DATABASE)), before);
    }
}

/// Every later release must read this very text.
#[test]
fn version_1_of_the_database_and_of_a_job_s_definition_is_read() {
    let host = Host::simulated("");
    host.write(
        "var/lib/vgpuctl/definitions.v1/0000:17:00.0.toml",
        "[[vgpu_definitions]]\npci_address = \"0000:17:00.0\"\nequal_vgpus = 2\n",
    );
    rusqlite::Connection::open(host.path(DATABASE))
        .unwrap()
        .execute_batch(include_str!("version-1.sql"))
        .unwrap();
    let (_daemon, api) = serve(&host);
    let finished = api.outcome(&json!({"id": "/v1/jobs/22222222-2222-4222-8222-222222222222"}));
    assert_eq!(
        (&finished["status"], vgpu_counts(&host)),
        (&json!("Succeeded"), vec![2, 4])
    );
    let earlier = api.get("/v1/jobs/GpuSwitchMode").is(200)["properties"].take();
    assert_eq!(
        (&earlier["mode"], &earlier["error"]["code"]),
        (&json!("DDA"), &json!("device-held"))
    );
    let entries = host.json("history", 0)["entries"].take();
    assert_eq!(items(&entries).last().unwrap()["who"], "alice as root");
}
