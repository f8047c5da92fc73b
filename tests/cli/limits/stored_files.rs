//! The limits on the files that vgpuctl itself stores.

use std::fs;

use serde_json::json;

use super::{edit_json, fill_one_mib, run_capped, with_each_endless_file, write_linked_files};
use crate::harness::{MIG_GPU, REFERENCE_CONFIG, TestHost, definition, gpu_states};

const RECORD_FILE: &str = "var/lib/vgpuctl/gpus/0000:17:00.0.json";

#[test]
fn an_endless_stored_file_is_refused_or_passed_over() {
    let host = TestHost::with_reference_layout();
    host.configure(&format!(
        "{REFERENCE_CONFIG}[nova]\nconfig_file = '/etc/nova/a.conf'"
    ));
    host.delete_copies();
    for (path, verb, status) in [
        (RECORD_FILE, "plan", 1),
        ("var/lib/vgpuctl/cordons.json", "plan", 1),
        ("var/lib/vgpuctl/nova.json", "plan", 1),
        ("var/lib/vgpuctl/adoption.json", "adopt --undo", 1),
        ("var/lib/vgpuctl/host.json", "plan --config /dev/null", 1),
    ] {
        with_each_endless_file(&host, path, |cause| {
            run_capped(&host, verb)
                .exits(status)
                .stderr_has(path)
                .stderr_has(cause);
        });
    }
    for name in [
        "failures.v1/0000:65:00.0.json",
        "last-busy.v1.json",
        "interfaces.v1/0000:65:00.0.json",
    ] {
        with_each_endless_file(&host, &format!("run/vgpuctl/{name}"), |_| {
            run_capped(&host, "plan").exits(0);
        });
    }
    with_each_endless_file(&host, "sim/host.json", |cause| {
        run_capped(&host, "plan").exits(2).stderr_has(cause);
    });
}

#[test]
fn records_are_limited() {
    let host = TestHost::with_reference_layout();
    edit_json(&host, RECORD_FILE, |_| {});
    let record = fs::read_to_string(host.path(RECORD_FILE)).unwrap();
    let padded = |head: &str, piece: &str, tail: &str| {
        fill_one_mib(head, piece, &format!("{tail},{}", &record[1..]))
    };
    host.write(RECORD_FILE, padded("{\"a\":[", "[0],", "0]"));
    assert_eq!(
        gpu_states(&run_capped(&host, "--json plan").exits(0).json()),
        ["converged"; 2]
    );
    host.write(RECORD_FILE, padded("{\"a\":", "[", ""));
    run_capped(&host, "plan").exits(1).stderr_has(RECORD_FILE);

    host.write(RECORD_FILE, &record);
    let plan_with_vgpus = |count: usize| {
        edit_json(&host, RECORD_FILE, |record| {
            let vgpu = |n| json!({"vf": n, "parent": "0000:17:00.4", "type": "nvidia-699", "uuid": format!("{n:032x}"), "params": {}, "start": null});
            record["applied"]["vgpus"] = (0..count).map(vgpu).collect();
        });
        run_capped(&host, "plan --config /dev/null")
    };
    plan_with_vgpus(1024)
        .exits(3)
        .stdout_has("cannot be restored");
    plan_with_vgpus(1025)
        .exits(1)
        .stderr_has("no layout that this GPU could have");

    write_linked_files(
        &host,
        1023,
        |n| format!("var/lib/vgpuctl/gpus/{n:04x}:01:00.0.json"),
        "",
    );
    run_capped(&host, "plan")
        .exits(1)
        .stderr_has("gpus: it has more than 1024 records");
}

#[test]
fn a_catalogue_that_no_driver_could_give_is_passed_over() {
    // Only the record can say what a GPU on vfio-pci offers.
    let host = TestHost::converged("", &definition(MIG_GPU, "passthrough = true"));
    host.configure(REFERENCE_CONFIG);
    run_capped(&host, "plan")
        .exits(0)
        .stdout_has("create MIG instance");
    let record = fs::read(host.path(RECORD_FILE)).unwrap();
    for (pointer, value) in [
        ("types/0/framebuffer_mib", u64::MAX),
        ("profiles/0/placements/0/size", 0),
    ] {
        host.write(RECORD_FILE, &record);
        edit_json(&host, RECORD_FILE, |record| {
            *record
                .pointer_mut(&format!("/catalogue/{pointer}"))
                .unwrap() = json!(value)
        });
        run_capped(&host, "plan")
            .exits(0)
            .stderr_has("known only once it is with its driver");
    }
}

#[test]
fn a_stored_path_does_not_lead_out_of_its_place() {
    let host = TestHost::with_reference_layout();
    for (dir, unit) in [
        ("../../../outside", "a"),
        ("a.wants", "../../../../outside"),
    ] {
        let link = json!({"dir": dir, "unit": unit, "target": "/a"});
        host.write(
            "var/lib/vgpuctl/adoption.json",
            json!({"version": 1, "links": [link], "files": [], "gpus": []}).to_string(),
        );
        run_capped(&host, "adopt --undo")
            .exits(1)
            .stderr_has("adoption.json: it has a link outside systemd's directory");
        assert!(host.path("outside").symlink_metadata().is_err());
    }
    let nova_state =
        json!({"version": 1, "files": ["/../a.conf"], "providers": {}, "in_placement": false});
    host.write("var/lib/vgpuctl/nova.json", nova_state.to_string());
    host.configure(&format!(
        "{REFERENCE_CONFIG}[nova]\nconfig_file = '/etc/nova/a.conf'"
    ));
    run_capped(&host, "apply")
        .exits(1)
        .stderr_has("nova.json: it names a file that no config could have");
    for (key, value) in [
        ("domain_dirs", json!(["/.."])),
        ("stop_units", json!(["*"])),
        ("deadline_ms", json!(0)),
    ] {
        let mut settings =
            json!({"version": 1, "domain_dirs": [], "stop_units": [], "deadline_ms": null});
        settings[key] = value;
        host.write("var/lib/vgpuctl/host.json", settings.to_string());
        run_capped(&host, "plan --config /dev/null")
            .exits(1)
            .stderr_has("host.json: it has settings that no config could have");
    }
}
