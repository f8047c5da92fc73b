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

use host::{Host, VFS};
use table::Unit::Seconds;
use table::{Samples, Table, Target};

const REPAIR_ROUNDS: usize = 15;
const REPAIR_LIMIT_SECONDS: f64 = 1.0;
const MDEVCTL: &str = "mdevctl list; mdevctl types";

/// The name of a row, and what measures it.
type Work = (&'static str, fn(&Host, &mut Table, &str));

const WORKS: [Work; 7] = [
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
        with_daemon(host, || {
            against_mdevctl(host, table, name, "vgpuctl apply", 2.0)
        });
    }),
    ("A repair of a removed mdev, median of 15", repair),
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

fn with_daemon(host: &Host, action: impl FnOnce()) {
    host.machine.sh("systemctl start vgpuctl");
    action();
    host.machine.sh("systemctl stop vgpuctl");
}

/// Times the daemon from the removal of an mdev until the kernel has bound it again. The limit
/// applies only on KVM, since an emulated time says little about a real host.
fn repair(host: &Host, table: &mut Table, name: &str) {
    let vgpu = host.vgpus().last().unwrap();
    let remove_and_wait = format!("time-mdev {}", vgpu.uuid);
    let time_one_repair = |_| {
        // `apply` returns once the daemon has finished the work that the last sample left it.
        host.time("sleep 0.5; vgpuctl apply");
        let microseconds: f64 = host.machine.sh(&remove_and_wait).parse().unwrap();
        microseconds / 1e6
    };
    with_daemon(host, || {
        let seconds = Samples::of((0..REPAIR_ROUNDS).map(time_one_repair)).median();
        if *machine::KVM_WORKS {
            table.limit(name, Seconds, seconds, REPAIR_LIMIT_SECONDS);
        } else {
            table::report(name, Seconds, seconds);
        }
    });
}
