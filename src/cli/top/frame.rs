//! What `top` shows of one observation.

use serde_json::{Value, json};
use vgpuctl_agent::reconcile::{GpuReconcileReport, ReconcileReport};
use vgpuctl_agent::view::host_status;
use vgpuctl_core::model::{
    DeviceUse, DeviceUseState, LiveVgpu, ObservedGpu, VgpuLoad, plural, short_name,
};

use crate::cli::map;
use crate::cli::output::{DIM, YELLOW, format_problem, gpu_heading, paint, table};
use crate::cli::pool::PoolOverview;
use vgpuctl_agent::view::gpu_map;
use vgpuctl_agent::view::user_names;

const BAR_WIDTH: usize = 10;
/// This stands for a value that the driver has not given.
const NO_READING: &str = "-";

fn load_of<'a>(
    gpu_report: &'a GpuReconcileReport,
    live: &LiveVgpu,
    usage: &DeviceUse,
) -> Option<&'a VgpuLoad> {
    gpu_report.observed.load.as_ref()?.of_vgpu(live, usage)
}

/// Returns the JSON of `status`, with the loads and the shares added.
pub fn as_json(report: &ReconcileReport, overview: &PoolOverview) -> Value {
    let mut status = json!(host_status(report, &overview.pools, &[]));
    status["shares"] = json!(overview.shares);
    for (index, gpu_report) in report.gpus.iter().enumerate() {
        let gpu = &mut status["gpus"][index];
        gpu["utilization_percent"] = json!(gpu_report.load_percent());
        for (index, (live, usage)) in gpu_report.vgpus().enumerate() {
            let vgpu = &mut gpu["vgpus"][index];
            let load = load_of(gpu_report, live, usage);
            vgpu["utilization_percent"] = json!(load.and_then(|load| load.percent));
            vgpu["framebuffer_used_bytes"] =
                json!(load.and_then(|load| load.framebuffer_used_bytes));
            vgpu["license"] = json!(load.and_then(|load| load.license));
        }
    }
    status
}

/// Formats one frame. `width` is the width of the GPUs' maps.
pub fn as_text(report: &ReconcileReport, overview: &PoolOverview, width: u64) -> String {
    let mut parts: Vec<String> = report
        .gpus
        .iter()
        .map(|gpu_report| gpu_text(gpu_report, report, width))
        .collect();
    if report.observed.paused {
        parts.insert(
            0,
            paint(
                YELLOW,
                "Paused: `top` does not look at the GPUs until `vgpuctl resume`.",
            ) + "\n",
        );
    } else if parts.is_empty() {
        parts.push("There is no GPU on this host.\n".to_owned());
    }
    parts.extend(
        report
            .problems
            .iter()
            .map(|problem| format_problem(problem, "")),
    );
    parts.join("\n") + &overview.text
}

fn bar(percent: u32) -> String {
    let full = (percent.min(100) as usize * BAR_WIDTH).div_ceil(100);
    format!(
        "{}{} {percent:>3}%",
        "█".repeat(full),
        "░".repeat(BAR_WIDTH - full)
    )
}

fn gpu_text(gpu_report: &GpuReconcileReport, report: &ReconcileReport, width: u64) -> String {
    let (state, problems) = gpu_report.state_and_problems();
    let mut text = gpu_heading(
        gpu_report.pci_address,
        gpu_report.model.as_deref(),
        Some(state),
    );
    if let Some(percent) = gpu_report.load_percent() {
        text += &format!("  {}", bar(percent));
    }
    text += "\n";
    if let Some(gpu) = &gpu_report.observed.gpu {
        text += &map::draw(&gpu_map(gpu_report, report), width);
        let (idle, used): (Vec<_>, Vec<_>) = gpu_report
            .vgpus()
            .partition(|(_, usage)| usage.kind == DeviceUseState::Idle);
        let rows: Vec<_> = used
            .into_iter()
            .map(|(live, usage)| row(gpu_report, gpu, live, usage))
            .collect();
        text += &table(
            "  ",
            &["PARENT", "TYPE", "LOAD", "GIB", "LICENCE", "GUEST"],
            &rows,
        );
        if !idle.is_empty() {
            text += &format!("  {}\n", paint(DIM, &plural(idle.len(), "idle vGPU")));
        }
    }
    text.extend(problems.map(|problem| format_problem(problem, "  ")));
    text
}

fn row(
    gpu_report: &GpuReconcileReport,
    gpu: &ObservedGpu,
    live: &LiveVgpu,
    usage: &DeviceUse,
) -> Vec<String> {
    let load = load_of(gpu_report, live, usage);
    let used = load
        .and_then(|load| load.framebuffer_used_bytes)
        .map(|bytes| format!("{:.1}", bytes as f64 / f64::from(1 << 30)));
    let size = gpu
        .framebuffer_mib(&live.type_id)
        .map(|mib| format!("/{}", mib as f64 / 1024.0));
    let unmeasured = if usage.kind == DeviceUseState::Held {
        NO_READING
    } else {
        usage.kind.name()
    };
    vec![
        live.parent.to_string(),
        short_name(&gpu.type_name(&live.type_id)).to_owned(),
        load.and_then(|load| load.percent)
            .map_or_else(|| unmeasured.to_owned(), |percent| bar(percent.sm)),
        used.unwrap_or_else(|| NO_READING.to_owned()) + &size.unwrap_or_default(),
        load.and_then(|load| load.license)
            .map_or(NO_READING, |license| license.name())
            .to_owned(),
        user_names(usage),
    ]
}
