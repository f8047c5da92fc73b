//! The real mdevctl reads the definitions that we write, and our stand-in behaves as it does.

mod differences;
mod original;
mod sequences;
mod simulated;
mod test_host;

use crate::harness::{MIG_GPU, SLICED_GPU, TestHost, definition, run};
use crate::reference::REFERENCE_VGPUS;

/// Lists the host's definitions with Debian's mdevctl. That program has its directory built in, so
/// ours is mounted there, in a namespace of its own.
fn definitions_listed_by_mdevctl(host: &TestHost) -> Vec<String> {
    let script = "mount --bind host/etc/mdevctl.d /etc/mdevctl.d && PATH=$PATH:/usr/sbin mdevctl list --defined";
    let listed = run(host.program("unshare").args(["-rm", "sh", "-c", script]));
    assert!(
        listed.status.success(),
        "this test needs mdevctl, and user namespaces allowed: {listed}"
    );
    let mut lines: Vec<String> = listed
        .stdout
        .lines()
        .filter(|line| !line.is_empty())
        .map(Into::into)
        .collect();
    lines.sort();
    lines
}

fn expected_lines(vgpus: &[[&str; 3]]) -> Vec<String> {
    let mut lines: Vec<_> = vgpus
        .iter()
        .map(|[parent, type_id, uuid]| format!("{uuid} {parent} {type_id} manual"))
        .collect();
    lines.sort();
    lines
}

#[test]
fn each_mdev_has_a_manual_definition_until_it_is_removed() {
    let host = TestHost::with_reference_layout();
    assert_eq!(
        definitions_listed_by_mdevctl(&host),
        expected_lines(&REFERENCE_VGPUS)
    );

    host.configure(
        &(definition(MIG_GPU, "vgpus = {}") + &definition(SLICED_GPU, "vgpus = { A100D-80C = 1 }")),
    );
    host.run_ok("apply");
    assert_eq!(
        definitions_listed_by_mdevctl(&host),
        expected_lines(&[["0000:65:00.4", "nvidia-698", REFERENCE_VGPUS[4][2]]])
    );
}
