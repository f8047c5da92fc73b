//! Times the packaged vgpuctl beside the kernel's floor and mdevctl, in the guest of the VM tests.

#![allow(clippy::expect_used, clippy::unwrap_used)]

mod host;
#[allow(dead_code, reason = "the VM tests use the rest")]
#[path = "../../tests/vm/machine.rs"]
mod machine;
#[allow(dead_code, reason = "the simulator's benchmark uses the rest")]
#[path = "../table.rs"]
mod table;

use std::process::ExitCode;

use host::{Host, VFS, numbers};
use table::Unit::Seconds;
use table::{Table, Target};

/// How long the daemon lets an mdev's events die down before it acts.
const DEBOUNCE: f64 = 0.1;
const MDEVCTL: &str = "mdevctl list; mdevctl types";

/// The name of a row, and what measures it.
type Work = (&'static str, fn(&Host, &mut Table, &str));

const WORKS: [Work; 8] = [
    (
        "`status`, against `mdevctl list` and `types`",
        |host, table, name| {
            against_mdevctl(host, table, name, "vgpuctl status --check", 3.0);
        },
    ),
    (
        "`apply` with nothing to do, against the same",
        |host, table, name| {
            against_mdevctl(host, table, name, "vgpuctl apply", 2.0);
        },
    ),
    ("The same through the daemon", |host, table, name| {
        with_daemon(host, |_| {
            against_mdevctl(host, table, name, "vgpuctl apply", 2.0)
        });
    }),
    (
        "A repair less the debounce, against one create",
        |host, table, name| {
            repair(host, table, name, "ordinary", Target::AtMost(Some(5.0)));
        },
    ),
    (
        "The same, against one at real-time priority",
        |host, table, name| {
            repair(host, table, name, "first", Target::AtMost(None));
        },
    ),
    (
        "Empty host to all vGPUs, against the floor",
        |host, table, name| {
            build(
                host,
                table,
                name,
                false,
                ("floor </run/floor-with-vfs", 3, Target::AtMost(Some(1.5))),
            );
        },
    ),
    (
        "Enabled VFs to all vGPUs, against the floor",
        |host, table, name| {
            build(
                host,
                table,
                name,
                true,
                ("floor </run/floor", 5, Target::AtMost(Some(1.5))),
            );
        },
    ),
    (
        "Enabled VFs to all vGPUs, against mdevctl",
        |host, table, name| {
            build(
                host,
                table,
                name,
                true,
                (". /run/with-mdevctl", 3, Target::Faster(None)),
            );
        },
    ),
];

fn main() -> ExitCode {
    machine::rig("");
    let mut table = Table::begin();
    for gpus in [2, 8] {
        let mut host = None;
        for (work, measure) in WORKS {
            let name = format!("{gpus}×{VFS}: {work}");
            if table.wants(&name) {
                measure(
                    host.get_or_insert_with(|| Host::boot(gpus)),
                    &mut table,
                    &name,
                );
            }
        }
    }
    table.finish()
}

fn against_mdevctl(host: &Host, table: &mut Table, name: &str, command: &str, factor: f64) {
    // Neither side is to pay for a cold cache.
    host.time(&format!("{command}; {MDEVCTL}"));
    table.compare(name, (15, Seconds, Target::Faster(Some(factor))), |ours| {
        host.time(if ours { command } else { MDEVCTL })
    });
}

fn build(host: &Host, table: &mut Table, name: &str, keep_vfs: bool, other: (&str, usize, Target)) {
    let (command, rounds, target) = other;
    table.compare(name, (rounds, Seconds, target), |ours| {
        host.empty(keep_vfs);
        let seconds = host.time(if ours { "vgpuctl apply" } else { command });
        host.require_full();
        seconds
    });
    // The floor's files are of the right size and no more.
    host.machine
        .sh("rm -rf /var/lib/vgpuctl/gpus /etc/mdevctl.d/0000*; vgpuctl apply");
}

/// The action is given the daemon's pid.
fn with_daemon(host: &Host, action: impl FnOnce(&str)) {
    action(
        &host
            .machine
            .sh("systemctl start vgpuctl; systemctl show --value --property MainPID vgpuctl"),
    );
    host.machine.sh("systemctl stop vgpuctl");
}

/// `priority` is that of the raw create. The daemon's is ordinary, so udevd runs in the middle of it.
fn repair(host: &Host, table: &mut Table, name: &str, priority: &str, target: Target) {
    let vgpu = host.vgpus().last().unwrap();
    let (uuid, remove, create) = (&vgpu.uuid, vgpu.remove_path(), vgpu.create_path());
    with_daemon(host, |pid| {
        table.compare(name, (15, Seconds, target), |ours| {
            // It returns once the daemon has done all that the last sample left it.
            host.time("sleep 0.5; vgpuctl apply");
            if ours {
                let [_, until_back] = numbers(
                    &host
                        .machine
                        .sh(&format!("time-mdev {uuid} {remove} 1 first")),
                );
                assert!(until_back / 1e6 > DEBOUNCE);
                return until_back / 1e6 - DEBOUNCE;
            }
            let [until_bound, _] = numbers(&host.machine.sh(&format!(
                "kill -STOP {pid}; echo 1 >{remove}; udevadm settle
                 time-mdev {uuid} {create} {uuid} {priority}; kill -CONT {pid}"
            )));
            until_bound / 1e6
        });
    });
}
