//! `vgpuctl mdevctl` beside the rest of vgpuctl, on the simulator.

use std::fs::{self, File};
use std::os::unix::fs::PermissionsExt;

use crate::harness::{REFERENCE_CONFIG, SLICED_GPU, TestHost, definition};
use crate::reference::REFERENCE_VGPUS;

const UNPLANNED_UUID: &str = "5c1d9f04-6b7a-4e83-9d25-0a3f8e61c7b2";
const MANAGED_UUID: &str = REFERENCE_VGPUS[4][2];

/// The host is one that the stackhpc.linux.vgpu role laid out while it still drew UUIDs at random.
#[test]
fn mdevs_that_were_defined_beforehand_are_listed_as_mdevctl_listed_them() {
    let uuids = [
        "73269d0f-b2c9-438d-8f28-f9e4bc6c6995",
        "dc352ef3-efeb-4a5d-a48e-912eb230bc76",
        "a464fbae-1f89-419a-a7bd-3a79c7b2eef4",
        "f3b823d3-97c8-4e0a-ae1b-1f102dcb3bce",
        "330be289-ba3f-4416-8c8a-b46ba7e51284",
        "1ba5392c-c61f-4f48-8fb1-4c6b2bbb0673",
    ];
    let host = TestHost::simulated("");
    let mut listing = String::new();
    for (uuid, [parent, type_id, _]) in uuids.iter().zip(REFERENCE_VGPUS) {
        host.run_ok(&format!(
            "mdevctl define --uuid {uuid} --parent {parent} --type {type_id}"
        ));
        listing += &format!("{uuid} {parent} {type_id} manual (defined)\n");
    }
    assert_eq!(host.run_ok("mdevctl list").stdout, "");
    host.configure(REFERENCE_CONFIG);
    host.run_ok("apply");
    assert_eq!(host.run_ok("mdevctl list").stdout, listing);
}

#[test]
fn a_held_device_is_not_stopped_even_by_force() {
    let host = TestHost::with_reference_layout();
    host.run_ok(&format!("sim start-guest render-1 --vgpu {MANAGED_UUID}"));
    let log = host.driver_log();
    for force in ["", "--force"] {
        host.run(&format!("mdevctl stop -u {MANAGED_UUID} {force}"))
            .exits(1)
            .stderr_has("is in use")
            .stderr_has("guest render-1");
    }
    assert_eq!(host.driver_log(), log);
    host.assert_no_harm();

    host.run_ok("sim stop-guest render-1");
    host.run_ok(&format!("mdevctl stop -u {MANAGED_UUID}"))
        .stderr_has("guest \"render-1\" names");
    assert_eq!(
        host.run_ok(&format!("mdevctl list -u {MANAGED_UUID}"))
            .stdout,
        ""
    );
}

/// A process that is killed in its write leaves the simulator's note of what it had open just then.
#[test]
fn the_group_is_still_open_when_the_device_is_removed() {
    let host = TestHost::with_reference_layout();
    let link = host
        .run_ok(&format!(
            "sim read /sys/bus/mdev/devices/{MANAGED_UUID}/iommu_group"
        ))
        .stdout;
    host.run_ok("sim fault kill remove-vgpu");
    assert_eq!(
        host.run(&format!("mdevctl stop -u {MANAGED_UUID}"))
            .status
            .code(),
        None
    );
    let state = fs::read_to_string(host.path("sim/host.json")).unwrap();
    let state: serde_json::Value = serde_json::from_str(&state).unwrap();
    let open_groups: Vec<_> = state["host"]["open_groups"]
        .as_object()
        .unwrap()
        .keys()
        .collect();
    assert_eq!(open_groups, [link.trim().rsplit('/').next().unwrap()]);
}

#[test]
fn a_holder_that_proc_does_not_tie_to_the_device_is_found_too() {
    let host = TestHost::with_reference_layout();
    host.run_ok(&format!(
        "sim start-process dpdk --vgpu {MANAGED_UUID} --closed-group"
    ));
    host.run(&format!("mdevctl stop -u {MANAGED_UUID}"))
        .exits(1)
        .stderr_has("likely one of: dpdk");
    host.run_ok(&format!("mdevctl stop -u {}", REFERENCE_VGPUS[5][2]));
    host.assert_no_harm();
}

#[test]
fn the_stand_in_warns_of_exactly_those_changes_that_the_next_apply_undoes() {
    let host = TestHost::with_reference_layout();
    let listings = || {
        [
            host.run_ok("mdevctl list").stdout,
            host.run_ok("mdevctl list --defined --verbose").stdout,
        ]
    };
    for (command, undoing_verb) in [
        (format!("stop -u {MANAGED_UUID}"), Some("create")),
        (format!("undefine -u {MANAGED_UUID}"), Some("define")),
        (format!("modify -u {MANAGED_UUID} --auto"), Some("set")),
        (
            format!("modify -u {MANAGED_UUID} --manual -t nvidia-696"),
            Some("set"),
        ),
        (
            format!("define -u {UNPLANNED_UUID} -p 0000:65:00.6 -t nvidia-697"),
            Some("delete"),
        ),
        (
            format!("modify -u {MANAGED_UUID} --addattr note --value 1"),
            None,
        ),
    ] {
        let before = listings();
        let output = host.run_ok(&format!("mdevctl {command}"));
        let changed = listings();
        assert_ne!(changed, before, "{output}");
        host.run_ok("apply");
        if let Some(verb) = undoing_verb {
            output.stderr_has(&format!(
                "manages {SLICED_GPU}: its daemon, or the next `vgpuctl apply`, will {verb} "
            ));
            assert_eq!(listings(), before, "{command}");
        } else {
            assert!(!output.stderr.contains("WARN"), "{output}");
            assert_eq!(listings(), changed, "{command}");
        }
    }
}

#[test]
fn a_started_mdev_is_warned_of_unless_the_layout_has_a_place_for_it() {
    let host = TestHost::converged("", &definition(SLICED_GPU, "vgpus = { A100D-20C = 1 }"));
    let start = |parent: &str| {
        host.run_ok(&format!(
            "mdevctl start -u {UNPLANNED_UUID} -p {parent} -t nvidia-696"
        ))
    };
    start("0000:65:00.5").stderr_has(&format!("will remove {UNPLANNED_UUID}"));
    host.run_ok("apply");
    assert!(!host.run_ok("mdevctl list").stdout.contains(UNPLANNED_UUID));

    host.run_ok(&format!("mdevctl stop -u {MANAGED_UUID}"));
    assert!(!start("0000:65:00.4").stderr.contains("WARN"));
    host.run_ok("apply");
    host.run_ok("mdevctl list").stdout_has(UNPLANNED_UUID);

    host.run_ok(&format!("unmanage {SLICED_GPU}"));
    let stopped = host.run_ok(&format!("mdevctl stop -u {UNPLANNED_UUID}"));
    assert!(!stopped.stderr.contains("WARN"));
}

#[test]
fn attributes_reach_the_driver_and_a_bad_one_takes_the_mdev_away_again() {
    let host = TestHost::simulated("--gpu t4@0000:3b:00.0");
    let types = host.run_ok("mdevctl types --dumpjson").json();
    let type_id = types[0]["0000:3b:00.0"][0]
        .as_object()
        .unwrap()
        .keys()
        .next()
        .unwrap();
    host.run_ok(&format!(
        "mdevctl define -u {UNPLANNED_UUID} -p 0000:3b:00.0 -t {type_id}"
    ));
    host.run_ok(&format!(
        "mdevctl modify -u {UNPLANNED_UUID} --addattr nvidia/vgpu_params --value enable_uvm=1,"
    ));
    host.run_ok(&format!("mdevctl start -u {UNPLANNED_UUID}"));
    host.run_ok(&format!(
        "sim read /sys/bus/mdev/devices/{UNPLANNED_UUID}/nvidia/vgpu_params"
    ))
    .stdout_has("enable_uvm=1");

    host.run_ok(&format!("mdevctl stop -u {UNPLANNED_UUID}"));
    host.run_ok(&format!(
        "mdevctl modify -u {UNPLANNED_UUID} --addattr absent --value 1"
    ));
    host.run(&format!("mdevctl start -u {UNPLANNED_UUID}"))
        .exits(1)
        .stderr_has("Invalid attribute 'absent'");
    assert_eq!(host.run_ok("mdevctl list").stdout, "");
}

#[test]
fn on_the_550_branch_an_mdev_that_is_started_from_its_definition_has_its_slot() {
    let config = definition(
        "17:00.0",
        "vgpus = { L40S-24Q = 1, L40S-12Q = 1, L40S-4Q = 2 }\nparams.enable_uvm = 1",
    );
    let host = TestHost::converged("--gpu l40s@17:00.0 --driver 550", &config);
    let listing = host.run_ok("mdevctl list").stdout;
    let uuids: Vec<&str> = listing
        .lines()
        .filter_map(|line| line.split(' ').next())
        .collect();
    let params = |uuid| {
        host.run_ok(&format!(
            "sim read /sys/bus/mdev/devices/{uuid}/nvidia/vgpu_params"
        ))
        .stdout
    };
    assert_eq!(uuids.len(), 4);
    // The first mdev is the 24Q, whose guest starts last.
    for uuid in uuids[1..].iter().rev() {
        let before = params(uuid);
        assert!(
            before.contains("enable_uvm=1") && before.contains("vgpu-placement-id="),
            "{before}"
        );
        host.run_ok(&format!("mdevctl stop -u {uuid}"));
        host.run_ok(&format!("mdevctl start -u {uuid}"));
        assert_eq!(params(uuid), before);
        host.run_ok(&format!("sim start-guest on-{uuid} --vgpu {uuid}"));
    }
    host.run_ok(&format!("sim start-guest big --vgpu {}", uuids[0]));
    host.run_ok("plan --check");
}

#[test]
fn scripts_are_logged_and_never_run() {
    let host = TestHost::simulated("");
    for script in [
        "etc/mdevctl.d/scripts.d/callouts/veto",
        "usr/lib/mdevctl/scripts.d/notifiers/tell",
    ] {
        host.write(script, "#!/bin/sh\n: >host/ran\nexit 1\n");
        fs::set_permissions(host.path(script), fs::Permissions::from_mode(0o755)).unwrap();
    }
    host.run_ok("mdevctl define -p 0000:17:00.4 -t nvidia-700")
        .stderr_has("callouts/veto -t nvidia-700 -e pre -a define -s none")
        .stderr_has("notifiers/tell -t nvidia-700 -e notify -a define -s success");
    assert!(!host.path("ran").exists());
}

#[test]
fn the_stand_in_neither_waits_for_the_writer_nor_lists_what_was_set_aside() {
    let host = TestHost::with_reference_layout();
    let writer = File::open(host.path("run/vgpuctl/writer.lock")).unwrap();
    writer.lock().unwrap();
    let set_aside_file = format!("var/lib/vgpuctl/mdevctl-aside.v1/0000:65:00.6/{UNPLANNED_UUID}");
    host.write(
        &set_aside_file,
        r#"{"mdev_type": "nvidia-697", "start": "manual"}"#,
    );
    assert_eq!(
        host.run_ok("mdevctl list --defined").stdout.lines().count(),
        REFERENCE_VGPUS.len()
    );
    host.run(&format!("mdevctl undefine -u {UNPLANNED_UUID}"))
        .exits(1);
    for verb in ["stop", "start", "modify --auto", "undefine"] {
        host.run_ok(&format!("mdevctl {verb} -u {MANAGED_UUID}"));
    }
    assert!(host.path(&set_aside_file).exists());
}

#[test]
fn json_is_asked_for_in_mdevctl_s_way() {
    let refused = TestHost::simulated("").run_json("mdevctl list", 2);
    assert_eq!(refused["problems"][0]["remedy"], "use its --dumpjson");
}
