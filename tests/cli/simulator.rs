//! Tests of the `sim` verbs and of `snapshot`.

use std::os::unix::process::ExitStatusExt;

use nix::sys::signal::Signal;

use crate::harness::{
    BINARY, MIG_GPU, REFERENCE_CONFIG, SLICED_GPU, TestHost, definition, field_of_each, gpu_states,
    problem_codes, reference_with_sliced_type, run,
};
use crate::reference::{REFERENCE_VGPUS, listed_vgpus, reference_mdevs};

#[test]
fn every_model_can_be_simulated_and_split() {
    for (model, name) in [
        ("a100-80gb", "80GB"),
        ("a100-40gb", "40GB"),
        ("a30", "A30"),
        ("h100-80gb", "H100"),
        ("l40s", "L40S"),
        ("a40", "A40"),
        ("t4", "T4"),
    ] {
        let host = TestHost::converged(
            &format!("--gpu {model}@{MIG_GPU}"),
            &definition(MIG_GPU, "equal_vgpus = 2"),
        );
        assert!(
            field_of_each(&host.run_json("status --check", 0)["gpus"], "model")[0].contains(name),
            "{model}"
        );
        assert_eq!(listed_vgpus(&host).len(), 2, "{model}");
    }
}

#[test]
fn the_compute_driver_has_mig_and_no_vgpus() {
    let host = TestHost::converged(
        "--interface compute",
        &definition(MIG_GPU, "mig_devices = { \"3g.40gb\" = 2 }"),
    );
    assert_eq!(
        field_of_each(
            &host.run_json("status", 0)["gpus"][0]["mig_instances"],
            "profile"
        ),
        ["3g.40gb"; 2]
    );
    host.run_ok("types").stdout_has("offers no vGPU types");
}

#[test]
fn after_sigkill_the_next_apply_converges() {
    for trigger in [
        "set-mig-mode",
        "enable-vfs",
        "create-compute-instance --after 1",
        "create-vgpu --after 2",
    ] {
        let host = TestHost::simulated("");
        host.configure(REFERENCE_CONFIG);
        host.run_ok(&format!("sim fault kill {trigger}"));
        let killed = host.run("apply");
        assert_eq!(
            killed.status.signal(),
            Some(Signal::SIGKILL as i32),
            "{killed}"
        );
        assert_ne!(listed_vgpus(&host), reference_mdevs(), "{trigger}");

        host.run_ok("apply");
        host.run_ok("plan --check");
        assert_eq!(listed_vgpus(&host), reference_mdevs(), "{trigger}");
        host.assert_no_harm();
    }
}

#[test]
fn a_fault_on_one_gpu_is_reported_and_spares_the_other() {
    for (fault, code) in [
        ("fail", "driver-refused"),
        ("ignore", "no-effect"),
        ("hang", "gpu-hung"),
    ] {
        let host = TestHost::simulated("");
        host.configure(REFERENCE_CONFIG);
        host.run_ok(&format!("sim fault {fault} create-vgpu --gpu {SLICED_GPU}"));
        let report = host.run_json("apply", 1);
        assert_eq!(
            (gpu_states(&report), problem_codes(&report)[0]),
            (vec!["converged", "failed"], code)
        );

        host.run_ok("sim fault clear");
        host.run_ok("sim reboot");
        host.run_ok("apply");
        assert_eq!(listed_vgpus(&host), reference_mdevs(), "{fault}");
    }
}

#[test]
fn apply_succeeds_with_a_slow_or_unreliable_driver() {
    for fault in ["late-driver", "late-types", "strand"] {
        let host = TestHost::simulated("");
        host.configure(REFERENCE_CONFIG);
        host.run_ok(&format!("sim fault {fault}"));
        host.run_ok("apply");
        assert_eq!(listed_vgpus(&host), reference_mdevs(), "{fault}");
    }
}

#[test]
fn a_process_that_libvirt_does_not_know_blocks_by_its_name() {
    let host = TestHost::with_reference_layout();
    host.run_ok(&format!(
        "sim start-process stray --vgpu {}",
        REFERENCE_VGPUS[4][2]
    ));
    host.configure(&reference_with_sliced_type("nvidia-694"));
    host.run("apply").exits(3).stderr_has("stray");
    host.run_ok("sim stop-process stray");
    host.run_ok("apply");
}

#[test]
fn sysfs_can_be_read_and_written_outside_vgpuctl() {
    let host = TestHost::with_reference_layout();
    let [parent, vgpu_type, uuid] = REFERENCE_VGPUS[5];
    let mdev = format!("/sys/bus/pci/devices/{parent}/{uuid}");
    host.run_ok(&format!("sim read {mdev}/mdev_type"))
        .stdout_has(vgpu_type);
    host.run_ok(&format!("sim write {mdev}/remove 1"));
    host.run(&format!("sim read {mdev}/mdev_type"))
        .exits(1)
        .stderr_has("No such file");
    host.run_ok("sim log")
        .stdout_has(&format!("remove {vgpu_type} from {parent}\n"));
    assert_eq!(
        field_of_each(
            &host.run_json("plan --check", 4)["gpus"][1]["steps"],
            "uuid"
        ),
        [uuid]
    );
}

#[test]
fn a_snapshot_gives_the_same_status_and_plan_as_its_host() {
    for interface in ["mdev", "vfio"] {
        let host = TestHost::converged(&format!("--interface {interface}"), REFERENCE_CONFIG);
        host.run_ok("sim start-guest render-1 --vgpu 0000:65:00.4");
        host.run_ok("sim start-guest resting --vgpu 0000:17:00.7");
        host.run_ok("sim stop-guest resting");
        host.configure(&reference_with_sliced_type("nvidia-694"));
        let before = host.files();
        host.run_ok("snapshot copy").stdout_has("Captured 2 GPUs");
        host.run("snapshot copy")
            .exits(2)
            .stderr_has("already holds a host");

        let run_on_copy = |verb: &str| {
            let mut command = host.program(BINARY);
            run(command.args(["--sim", "copy"]).args(verb.split(' ')))
        };
        for (verb, status) in [
            ("status --json", 0),
            ("status", 0),
            ("plan --json", 3),
            ("types --json", 0),
        ] {
            let copied = run_on_copy(verb)
                .exits(status)
                .stdout
                .replace("copy/etc", "host/etc");
            assert_eq!(
                copied,
                host.run(verb).exits(status).stdout,
                "{interface}: {verb}"
            );
        }
        run_on_copy("sim delete-guest render-1").exits(0);
        run_on_copy("apply").exits(0);
        assert!(
            host.files() == before,
            "{interface}: the rehearsal changed the original"
        );
    }
}
