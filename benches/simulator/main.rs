//! How planning grows with the host, and what the daemon costs, on the simulator.

#![allow(clippy::expect_used, clippy::unwrap_used)]

mod boot;
mod burst;
mod daemon;
mod host;
mod in_memory;
mod placement;
mod queue;
mod readers;
#[allow(dead_code, reason = "the VM's benchmark uses the rest")]
#[path = "../table.rs"]
mod table;

use std::process::ExitCode;
use std::sync::LazyLock;

use host::Host;
use table::Target::AtMost;
use table::{Table, Unit};

/// A vGPU on each of an L40S's 32 VFs.
const FULL: &str = "vgpus = { L40S-1Q = 32 }";

fn main() -> ExitCode {
    let mut table = Table::begin();
    let small = LazyLock::new(|| Host::new("l40s", 8, FULL));
    let large = LazyLock::new(|| Host::new("l40s", 80, FULL));
    let of_size = |is_large| if is_large { &*large } else { &*small };
    table.compare(
        "`plan` for 80 GPUs, against 8",
        (15, Unit::Seconds, AtMost(Some(12.0))),
        |ours| of_size(ours).time(&["plan"]),
    );
    table.compare(
        "`plan` for 80 GPUs, against 8: memory",
        (5, Unit::Mebibytes, AtMost(Some(12.0))),
        |ours| of_size(ours).peak_memory("plan"),
    );
    let booting = LazyLock::new(|| [boot::Host::new(8, 100), boot::Host::new(80, 1000)]);
    table.compare(
        "A boot with 80 GPUs and 1,000 domains, against 8 and 100",
        (15, Unit::Seconds, AtMost(Some(12.0))),
        |ours| booting[usize::from(ours)].time_boot(),
    );
    let mut cases = Vec::new();
    for (kind, models) in [
        ("MIG", ["a100-80gb", "h100-80gb"]),
        ("mixed-size", ["l40s", "h100-80gb"]),
    ] {
        let name = format!("The hardest {kind} placement, against `plan` for 8 GPUs");
        if table.wants(&name) {
            let case = placement::hardest(&models, kind == "MIG");
            table.compare(&name, (15, Unit::Seconds, AtMost(Some(0.1))), |ours| {
                if ours {
                    case.time()
                } else {
                    small.time(&["plan"])
                }
            });
            cases.push(format!(
                "The hardest {kind} placement: {}",
                case.description
            ));
        }
    }
    let queues = LazyLock::new(|| [1000, 10_000].map(queue::queued));
    table.compare(
        "A scheduling pass over 10,000 requests, against 1,000",
        (15, Unit::Seconds, AtMost(Some(15.0))),
        |ours| queue::time_pass(&queues[usize::from(ours)]),
    );
    cases.extend(
        table
            .wants("scheduling: admissions")
            .then(queue::admissions),
    );
    let name = "p99 of 64 readers during an apply, against none";
    if table.wants(name) {
        readers::measure(&small, &mut table, name);
    }
    if table.wants("A burst") {
        burst::measure(&mut table);
    }
    if table.wants("daemon") {
        daemon::measure(&small, &mut table);
    }
    cases.iter().for_each(|case| println!("\n{case}"));
    table.finish()
}
