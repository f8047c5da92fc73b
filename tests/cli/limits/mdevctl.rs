//! The limits on mdevctl's definitions and callouts.

use std::fs;
use std::os::unix::fs::PermissionsExt;

use super::{capped_command, fill_one_mib, run_capped, with_each_endless_file, write_linked_files};
use crate::fake_root::{FIRST_GPU, host_with_mdev_parents};
use crate::harness::{TestHost, definition, run};

const UUID: &str = "11111111-1111-4111-8111-111111111111";

const MDEVCTL_DEFINITION: &str = r#"{"mdev_type": "nvidia-230", "start": "manual"}"#;

#[test]
fn an_mdevctl_definition_beyond_a_limit_is_named_by_both_readers() {
    let host = TestHost::simulated("");
    let path = format!("etc/mdevctl.d/0000:17:00.4/{UUID}");
    with_each_endless_file(&host, &path, |cause| {
        run_capped(&host, "plan")
            .exits(0)
            .stderr_has(UUID)
            .stderr_has(cause);
        // Like the original mdevctl, the stand-in passes over what is not a file.
        let listing = run_capped(&host, "mdevctl list --defined").exits(0);
        assert_eq!(listing.stdout.as_str(), "");
        assert_eq!(listing.stderr.contains(cause), cause == "larger than");
    });
    host.write(&path, "[".repeat(60_000));
    run_capped(&host, "plan").exits(0).stderr_has(UUID);
    run_capped(&host, "mdevctl list --defined")
        .exits(0)
        .stderr_has("recursion limit");
    host.write(
        &path,
        fill_one_mib(
            r#"{"mdev_type": "a", "start": "manual", "attrs": ["#,
            r#"{"":""},"#,
            r#"{"":""}]}"#,
        ),
    );
    run_capped(&host, "plan")
        .exits(0)
        .stderr_has("larger than 65536 bytes");
    run_capped(&host, "mdevctl list --defined --dumpjson")
        .exits(0)
        .stdout_has(UUID);
    run_capped(&host, "mdevctl define -p a --jsonfile /dev/zero")
        .exits(1)
        .stderr_has("larger than 1048576 bytes");
}

#[test]
fn the_number_of_mdevctl_definitions_is_limited() {
    let host = TestHost::simulated("--gpu t4@0000:3b:00.0");
    let paths_under = |parent: String| move |n| format!("etc/mdevctl.d/{parent}/{n:032x}");
    host.configure(&definition("0000:3b:00.0", "vgpus = { T4-1Q = 99 }"));
    write_linked_files(
        &host,
        256,
        paths_under("0000:3b:00.0".into()),
        MDEVCTL_DEFINITION,
    );
    run_capped(&host, "plan")
        .exits(2)
        .stdout_has("0000000000ff) cannot be restored");
    host.write(&paths_under("0000:3b:00.0".into())(256), MDEVCTL_DEFINITION);
    let refused = run_capped(&host, "apply")
        .exits(1)
        .stderr_has("0000:3b:00.0: there are more than 256 files here");
    refused.stderr_has("0000:3b:00.0 is not taken on");
    for bus in 0..17 {
        write_linked_files(
            &host,
            256,
            paths_under(format!("0000:{bus:02x}:00.0")),
            MDEVCTL_DEFINITION,
        );
    }
    run_capped(&host, "plan")
        .exits(1)
        .stderr_has("0000:10:00.0: there are more than 256 files here, or 4096 in all");
}

#[test]
fn among_too_many_definitions_that_of_an_absent_vgpu_is_still_set_aside() {
    let host = TestHost::converged(
        "--gpu t4@0000:3b:00.0",
        &definition("0000:3b:00.0", "equal_vgpus = 1"),
    );
    write_linked_files(
        &host,
        256,
        |n| format!("etc/mdevctl.d/0000:3b:00.0/{n:032x}"),
        MDEVCTL_DEFINITION,
    );
    host.run_ok("sim fault wrong-driver");
    run_capped(&host, "apply")
        .exits(1)
        .stderr_has("its mdevctl definition is set aside");
}

#[test]
fn a_callout_that_never_stops_printing_has_failed() {
    let host = host_with_mdev_parents(&[FIRST_GPU]);
    let script = "etc/mdevctl.d/scripts.d/callouts/a";
    for body in ["exec /usr/bin/yes", "exec /usr/bin/yes >&2"] {
        host.write(script, format!("#!/bin/sh\n{body}\n"));
        fs::set_permissions(host.path(script), fs::Permissions::from_mode(0o755)).unwrap();
        let mut define = capped_command(
            &host,
            "--root",
            &format!("mdevctl define -u {UUID} -p {FIRST_GPU} -t a"),
        );
        run(&mut define)
            .exits(1)
            .stderr_has("a: it printed more than 1048576 bytes");
        assert!(
            !host
                .path(&format!("etc/mdevctl.d/{FIRST_GPU}/{UUID}"))
                .exists()
        );
    }
}
