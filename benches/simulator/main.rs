//! This benchmark measures, on the simulator, how planning grows with the host and what the daemon
//! costs.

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

use host::BenchmarkHost;
use table::RatioTarget::AtMost;
use table::{MeasurementUnit, ResultTable};

/// This layout puts a vGPU on each of an L40S's 32 VFs.
const FULL_LAYOUT: &str = "vgpus = { L40S-1Q = 32 }";

fn main() -> ExitCode {
    let mut table = ResultTable::begin();
    let small = LazyLock::new(|| BenchmarkHost::new("l40s", 8, FULL_LAYOUT));
    let large = LazyLock::new(|| BenchmarkHost::new("l40s", 80, FULL_LAYOUT));
    let of_size = |is_large| if is_large { &*large } else { &*small };
    table.compare(
        "`plan` for 80 GPUs, against 8",
        15,
        MeasurementUnit::Seconds,
        AtMost(Some(12.0)),
        |ours| of_size(ours).time(&["plan"]),
    );
    table.compare(
        "`plan` for 80 GPUs, against 8: memory",
        5,
        MeasurementUnit::Mebibytes,
        AtMost(Some(12.0)),
        |ours| of_size(ours).peak_memory("plan"),
    );
    let booting = LazyLock::new(|| {
        [
            boot::HostWithDomains::new(8, 100),
            boot::HostWithDomains::new(80, 1000),
        ]
    });
    table.compare(
        "A boot with 80 GPUs and 1,000 domains, against 8 and 100",
        15,
        MeasurementUnit::Seconds,
        AtMost(Some(12.0)),
        |ours| booting[usize::from(ours)].time_boot(),
    );
    let mut footnotes = Vec::new();
    for (sharing, models) in [
        ("MIG", ["a100-80gb", "h100-80gb"]),
        ("mixed-size", ["l40s", "h100-80gb"]),
    ] {
        let name = format!("The hardest {sharing} placement, against `plan` for 8 GPUs");
        if table.wants(&name) {
            let case = placement::hardest(&models, sharing == "MIG");
            table.compare(
                &name,
                15,
                MeasurementUnit::Seconds,
                AtMost(Some(0.1)),
                |ours| {
                    if ours {
                        case.time()
                    } else {
                        small.time(&["plan"])
                    }
                },
            );
            footnotes.push(format!(
                "The hardest {sharing} placement: {}",
                case.description
            ));
        }
    }
    let queues = LazyLock::new(|| [1000, 10_000].map(queue::pool_with_queue));
    table.compare(
        "A scheduling pass over 10,000 requests, against 1,000",
        15,
        MeasurementUnit::Seconds,
        AtMost(Some(15.0)),
        |ours| queue::time_pass(&queues[usize::from(ours)]),
    );
    if table.wants("scheduling: admissions") {
        footnotes.push(queue::admissions());
    }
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
    for footnote in footnotes {
        println!("\n{footnote}");
    }
    table.finish()
}
