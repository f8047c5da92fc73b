//! The real mdevctl reads the definitions that we write, and our stand-in for it does as it does.

mod differences;
mod original;
mod sequences;
mod simulated;
mod tree;

use crate::harness::{Host, MIG_GPU, SLICED_GPU, definition, run};
use crate::reference::VGPUS;

/// Debian's mdevctl has its directory built in, so ours is mounted there, in a namespace of its own.
fn defined(host: &Host) -> Vec<String> {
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

fn lines(vgpus: &[[&str; 3]]) -> Vec<String> {
    let mut lines: Vec<_> = vgpus
        .iter()
        .map(|[parent, kind, uuid]| format!("{uuid} {parent} {kind} manual"))
        .collect();
    lines.sort();
    lines
}

#[test]
fn each_mdev_has_a_manual_definition_until_it_is_removed() {
    let host = Host::reference();
    assert_eq!(defined(&host), lines(&VGPUS));

    host.configure(
        &(definition(MIG_GPU, "vgpus = {}") + &definition(SLICED_GPU, "vgpus = { A100D-80C = 1 }")),
    );
    host.ok("apply");
    assert_eq!(
        defined(&host),
        lines(&[["0000:65:00.4", "nvidia-698", VGPUS[4][2]]])
    );
}
