//! This benchmark times the packaged vgpuctl in the VM of the tests. It compares vgpuctl with
//! mdevctl and with the floor, which is the time that the necessary writes alone take.

#![allow(clippy::expect_used, clippy::unwrap_used)]

mod host;
#[allow(dead_code, reason = "the VM tests use the rest")]
#[path = "../../tests/vm/machine.rs"]
mod machine;
#[allow(dead_code, reason = "the simulator's benchmark uses the rest")]
#[path = "../table.rs"]
mod table;

use std::process::ExitCode;

use host::{BenchmarkVm, VFS_PER_GPU};
use table::MeasurementUnit::Seconds;
use table::{RatioTarget, ResultTable, SortedSamples};

const REPAIR_ROUNDS: usize = 15;
const REPAIR_LIMIT_SECONDS: f64 = 1.0;
const MDEVCTL: &str = "mdevctl list; mdevctl types";

/// The name of a row, and the function that measures it.
type BenchmarkRow = (&'static str, fn(&BenchmarkVm, &mut ResultTable, &str));

/// A command that builds the same layout as `vgpuctl apply`, and how the two are compared.
#[derive(Clone, Copy)]
struct BaselineCommand {
    command: &'static str,
    rounds: usize,
    target: RatioTarget,
}

const ROWS: [BenchmarkRow; 7] = [
    (
        "`status`, against `mdevctl list` and `types`",
        |vm, table, name| {
            compare_with_mdevctl(vm, table, name, "vgpuctl status --check", 3.0);
        },
    ),
    (
        "`apply` with nothing to do, against the same",
        |vm, table, name| {
            compare_with_mdevctl(vm, table, name, "vgpuctl apply", 2.0);
        },
    ),
    ("The same through the daemon", |vm, table, name| {
        with_daemon(vm, || {
            compare_with_mdevctl(vm, table, name, "vgpuctl apply", 2.0)
        });
    }),
    ("A repair of a removed mdev, median of 15", measure_repair),
    (
        "Empty host to all vGPUs, against the floor",
        |vm, table, name| {
            let baseline = BaselineCommand {
                command: "floor </run/floor-with-vfs",
                rounds: 3,
                target: RatioTarget::AtMost(Some(1.5)),
            };
            measure_build(vm, table, name, false, baseline);
        },
    ),
    (
        "Enabled VFs to all vGPUs, against the floor",
        |vm, table, name| {
            let baseline = BaselineCommand {
                command: "floor </run/floor",
                rounds: 5,
                target: RatioTarget::AtMost(Some(1.5)),
            };
            measure_build(vm, table, name, true, baseline);
        },
    ),
    (
        "Enabled VFs to all vGPUs, against mdevctl",
        |vm, table, name| {
            let baseline = BaselineCommand {
                command: ". /run/with-mdevctl",
                rounds: 3,
                target: RatioTarget::Faster(None),
            };
            measure_build(vm, table, name, true, baseline);
        },
    ),
];

fn main() -> ExitCode {
    machine::prepared_file("");
    let mut table = ResultTable::begin();
    for gpus in [2, 8] {
        let mut vm = None;
        for (row_name, measure) in ROWS {
            let name = format!("{gpus}×{VFS_PER_GPU}: {row_name}");
            if table.wants(&name) {
                measure(
                    vm.get_or_insert_with(|| BenchmarkVm::boot(gpus)),
                    &mut table,
                    &name,
                );
            }
        }
    }
    table.finish()
}

fn compare_with_mdevctl(
    vm: &BenchmarkVm,
    table: &mut ResultTable,
    name: &str,
    command: &str,
    factor: f64,
) {
    // Both commands run once beforehand, so that neither pays for a cold cache.
    vm.time(&format!("{command}; {MDEVCTL}"));
    table.compare(
        name,
        15,
        Seconds,
        RatioTarget::Faster(Some(factor)),
        |ours| vm.time(if ours { command } else { MDEVCTL }),
    );
}

fn measure_build(
    vm: &BenchmarkVm,
    table: &mut ResultTable,
    name: &str,
    keep_vfs: bool,
    baseline: BaselineCommand,
) {
    table.compare(name, baseline.rounds, Seconds, baseline.target, |ours| {
        vm.remove_layout(keep_vfs);
        let seconds = vm.time(if ours {
            "vgpuctl apply"
        } else {
            baseline.command
        });
        vm.assert_layout_is_complete();
        seconds
    });
    // The floor's files have the right size but no valid content, so vgpuctl writes them again.
    vm.machine
        .sh("rm -rf /var/lib/vgpuctl/gpus /etc/mdevctl.d/0000*; vgpuctl apply");
}

fn with_daemon(vm: &BenchmarkVm, action: impl FnOnce()) {
    vm.machine.sh("systemctl start vgpuctl");
    action();
    vm.machine.sh("systemctl stop vgpuctl");
}

/// Times the daemon from the removal of an mdev until the kernel has bound it again. The limit
/// applies only on KVM, since an emulated time says little about a real host.
fn measure_repair(vm: &BenchmarkVm, table: &mut ResultTable, name: &str) {
    let vgpu = vm.vgpus().last().unwrap();
    let remove_and_wait = format!("time-mdev {}", vgpu.uuid);
    let time_one_repair = |_| {
        // `apply` returns once the daemon has finished the work that the last sample left it.
        vm.time("sleep 0.5; vgpuctl apply");
        let microseconds: f64 = vm.machine.sh(&remove_and_wait).parse().unwrap();
        microseconds / 1e6
    };
    with_daemon(vm, || {
        let seconds = SortedSamples::of((0..REPAIR_ROUNDS).map(time_one_repair)).median();
        if *machine::KVM_WORKS {
            table.limit(name, Seconds, seconds, REPAIR_LIMIT_SECONDS);
        } else {
            table::report(name, Seconds, seconds);
        }
    });
}
