//! `vgpuctl mdevctl` beside the rest of vgpuctl, on the simulator.

use std::fs::{self, File};
use std::os::unix::fs::PermissionsExt;

use crate::harness::{Host, REFERENCE, SLICED_GPU, definition};
use crate::reference::VGPUS;

const OTHER: &str = "5c1d9f04-6b7a-4e83-9d25-0a3f8e61c7b2";
const HELD: &str = VGPUS[4][2];

/// A host that the stackhpc.linux.vgpu role laid out while it still drew UUIDs at random.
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
    let (host, mut listing) = (Host::simulated(""), String::new());
    for (uuid, [parent, kind, _]) in uuids.iter().zip(VGPUS) {
        host.ok(&format!(
            "mdevctl define --uuid {uuid} --parent {parent} --type {kind}"
        ));
        listing += &format!("{uuid} {parent} {kind} manual (defined)\n");
    }
    assert_eq!(host.ok("mdevctl list").stdout, "");
    host.configure(REFERENCE);
    host.ok("apply");
    assert_eq!(host.ok("mdevctl list").stdout, listing);
}

#[test]
fn a_held_device_is_not_stopped_even_by_force() {
    let host = Host::reference();
    host.ok(&format!("sim start-guest render-1 --vgpu {HELD}"));
    let log = host.driver_log();
    for force in ["", "--force"] {
        host.run(&format!("mdevctl stop -u {HELD} {force}"))
            .exits(1)
            .says("is in use")
            .says("guest render-1");
    }
    assert_eq!(host.driver_log(), log);
    host.assert_no_harm();

    host.ok("sim stop-guest render-1");
    host.ok(&format!("mdevctl stop -u {HELD}"))
        .says("guest \"render-1\" names");
    assert_eq!(host.ok(&format!("mdevctl list -u {HELD}")).stdout, "");
}

/// A process that is killed in its write leaves the simulator's note of what it had open just then.
#[test]
fn the_group_is_still_open_when_the_device_is_removed() {
    let host = Host::reference();
    let link = host
        .ok(&format!(
            "sim read /sys/bus/mdev/devices/{HELD}/iommu_group"
        ))
        .stdout;
    host.ok("sim fault kill remove-vgpu");
    assert_eq!(
        host.run(&format!("mdevctl stop -u {HELD}")).status.code(),
        None
    );
    let state = fs::read_to_string(host.path("sim/host.json")).unwrap();
    let state: serde_json::Value = serde_json::from_str(&state).unwrap();
    let open: Vec<_> = state["host"]["open_groups"]
        .as_object()
        .unwrap()
        .keys()
        .collect();
    assert_eq!(open, [link.trim().rsplit('/').next().unwrap()]);
}

#[test]
fn a_holder_that_proc_does_not_tie_to_the_device_is_found_too() {
    let host = Host::reference();
    host.ok(&format!(
        "sim start-process dpdk --vgpu {HELD} --closed-group"
    ));
    host.run(&format!("mdevctl stop -u {HELD}"))
        .exits(1)
        .says("likely one of: dpdk");
    host.ok(&format!("mdevctl stop -u {}", VGPUS[5][2]));
    host.assert_no_harm();
}

#[test]
fn it_warns_of_exactly_those_changes_that_the_next_apply_undoes() {
    let host = Host::reference();
    let state = || {
        [
            host.ok("mdevctl list").stdout,
            host.ok("mdevctl list --defined --verbose").stdout,
        ]
    };
    for (command, undoing) in [
        (format!("stop -u {HELD}"), Some("create")),
        (format!("undefine -u {HELD}"), Some("define")),
        (format!("modify -u {HELD} --auto"), Some("set")),
        (
            format!("modify -u {HELD} --manual -t nvidia-696"),
            Some("set"),
        ),
        (
            format!("define -u {OTHER} -p 0000:65:00.6 -t nvidia-697"),
            Some("delete"),
        ),
        (format!("modify -u {HELD} --addattr note --value 1"), None),
    ] {
        let before = state();
        let ran = host.ok(&format!("mdevctl {command}"));
        let changed = state();
        assert_ne!(changed, before, "{ran}");
        host.ok("apply");
        if let Some(verb) = undoing {
            ran.says(&format!(
                "manages {SLICED_GPU}: its daemon, or the next `vgpuctl apply`, will {verb} "
            ));
            assert_eq!(state(), before, "{command}");
        } else {
            assert!(!ran.stderr.contains("WARN"), "{ran}");
            assert_eq!(state(), changed, "{command}");
        }
    }
}

#[test]
fn a_started_mdev_is_warned_of_unless_the_layout_has_a_place_for_it() {
    let host = Host::converged("", &definition(SLICED_GPU, "vgpus = { A100D-20C = 1 }"));
    let start = |parent: &str| {
        host.ok(&format!(
            "mdevctl start -u {OTHER} -p {parent} -t nvidia-696"
        ))
    };
    start("0000:65:00.5").says(&format!("will remove {OTHER}"));
    host.ok("apply");
    assert!(!host.ok("mdevctl list").stdout.contains(OTHER));

    host.ok(&format!("mdevctl stop -u {HELD}"));
    assert!(!start("0000:65:00.4").stderr.contains("WARN"));
    host.ok("apply");
    host.ok("mdevctl list").prints(OTHER);

    host.ok(&format!("unmanage {SLICED_GPU}"));
    assert!(
        !host
            .ok(&format!("mdevctl stop -u {OTHER}"))
            .stderr
            .contains("WARN")
    );
}

#[test]
fn attributes_reach_the_driver_and_a_bad_one_takes_the_mdev_away_again() {
    let host = Host::simulated("--gpu t4@0000:3b:00.0");
    let types = host.ok("mdevctl types --dumpjson").json();
    let kind = types[0]["0000:3b:00.0"][0]
        .as_object()
        .unwrap()
        .keys()
        .next()
        .unwrap();
    host.ok(&format!(
        "mdevctl define -u {OTHER} -p 0000:3b:00.0 -t {kind}"
    ));
    host.ok(&format!(
        "mdevctl modify -u {OTHER} --addattr nvidia/vgpu_params --value enable_uvm=1,"
    ));
    host.ok(&format!("mdevctl start -u {OTHER}"));
    host.ok(&format!(
        "sim read /sys/bus/mdev/devices/{OTHER}/nvidia/vgpu_params"
    ))
    .prints("enable_uvm=1");

    host.ok(&format!("mdevctl stop -u {OTHER}"));
    host.ok(&format!(
        "mdevctl modify -u {OTHER} --addattr absent --value 1"
    ));
    host.run(&format!("mdevctl start -u {OTHER}"))
        .exits(1)
        .says("Invalid attribute 'absent'");
    assert_eq!(host.ok("mdevctl list").stdout, "");
}

#[test]
fn on_the_550_branch_an_mdev_that_is_started_from_its_definition_has_its_slot() {
    let config = definition(
        "17:00.0",
        "vgpus = { L40S-24Q = 1, L40S-12Q = 1, L40S-4Q = 2 }\nparams.enable_uvm = 1",
    );
    let host = Host::converged("--gpu l40s@17:00.0 --driver 550", &config);
    let listing = host.ok("mdevctl list").stdout;
    let uuids: Vec<&str> = listing
        .lines()
        .filter_map(|line| line.split(' ').next())
        .collect();
    let params = |uuid| {
        host.ok(&format!(
            "sim read /sys/bus/mdev/devices/{uuid}/nvidia/vgpu_params"
        ))
        .stdout
    };
    assert_eq!(uuids.len(), 4);
    // The first is the 24Q, whose guest starts last.
    for uuid in uuids[1..].iter().rev() {
        let before = params(uuid);
        assert!(
            before.contains("enable_uvm=1") && before.contains("vgpu-placement-id="),
            "{before}"
        );
        host.ok(&format!("mdevctl stop -u {uuid}"));
        host.ok(&format!("mdevctl start -u {uuid}"));
        assert_eq!(params(uuid), before);
        host.ok(&format!("sim start-guest on-{uuid} --vgpu {uuid}"));
    }
    host.ok(&format!("sim start-guest big --vgpu {}", uuids[0]));
    host.ok("plan --check");
}

#[test]
fn scripts_are_logged_and_never_run() {
    let host = Host::simulated("");
    for script in [
        "etc/mdevctl.d/scripts.d/callouts/veto",
        "usr/lib/mdevctl/scripts.d/notifiers/tell",
    ] {
        host.write(script, "#!/bin/sh\n: >host/ran\nexit 1\n");
        fs::set_permissions(host.path(script), fs::Permissions::from_mode(0o755)).unwrap();
    }
    host.ok("mdevctl define -p 0000:17:00.4 -t nvidia-700")
        .says("callouts/veto -t nvidia-700 -e pre -a define -s none")
        .says("notifiers/tell -t nvidia-700 -e notify -a define -s success");
    assert!(!host.path("ran").exists());
}

#[test]
fn it_neither_waits_for_the_writer_nor_lists_what_was_set_aside() {
    let host = Host::reference();
    let writer = File::open(host.path("run/vgpuctl/writer.lock")).unwrap();
    writer.lock().unwrap();
    let aside = format!("var/lib/vgpuctl/mdevctl-aside.v1/0000:65:00.6/{OTHER}");
    host.write(&aside, r#"{"mdev_type": "nvidia-697", "start": "manual"}"#);
    assert_eq!(
        host.ok("mdevctl list --defined").stdout.lines().count(),
        VGPUS.len()
    );
    host.run(&format!("mdevctl undefine -u {OTHER}")).exits(1);
    for verb in ["stop", "start", "modify --auto", "undefine"] {
        host.ok(&format!("mdevctl {verb} -u {HELD}"));
    }
    assert!(host.path(&aside).exists());
}

#[test]
fn json_is_asked_for_in_mdevctl_s_way() {
    let refused = Host::simulated("").json("mdevctl list", 2);
    assert_eq!(refused["problems"][0]["remedy"], "use its --dumpjson");
}
