//! What `top` shows of one look.

use serde_json::{Value, json};
use vgpuctl_agent::reconcile::{GpuReport, RunReport};
use vgpuctl_agent::view::host_status;
use vgpuctl_core::model::{DeviceUse, Gpu, LiveVgpu, UseKind, VgpuLoad, plural, short_name};

use crate::cli::map;
use crate::cli::output::{DIM, YELLOW, brief, heading, paint, table};
use crate::cli::pool::Overview;
use crate::cli::status::users;

const BAR: usize = 10;
/// The driver has not said.
const NO_READING: &str = "-";

fn load_of<'a>(found: &'a GpuReport, live: &LiveVgpu, usage: &DeviceUse) -> Option<&'a VgpuLoad> {
    found.observed.load.as_ref()?.of(live, usage)
}

/// That of `status`, with the loads and the shares.
pub fn as_json(report: &RunReport, overview: &Overview) -> Value {
    let mut status = json!(host_status(report, &overview.pools, &[]));
    status["shares"] = json!(overview.shares);
    for (at, found) in report.gpus.iter().enumerate() {
        let gpu = &mut status["gpus"][at];
        gpu["utilization_percent"] =
            json!(found.observed.load.as_ref().and_then(|load| load.percent));
        for (at, (live, usage)) in found.vgpus().enumerate() {
            let (vgpu, load) = (&mut gpu["vgpus"][at], load_of(found, live, usage));
            vgpu["utilization_percent"] = json!(load.and_then(|load| load.percent));
            vgpu["framebuffer_used_bytes"] =
                json!(load.and_then(|load| load.framebuffer_used_bytes));
            vgpu["license"] = json!(load.and_then(|load| load.license));
        }
    }
    status
}

/// `width` is that of the maps.
pub fn as_text(report: &RunReport, overview: &Overview, width: u64) -> String {
    let mut parts: Vec<String> = report
        .gpus
        .iter()
        .map(|found| of_gpu(found, report, width))
        .collect();
    match report.observed.paused {
        true => parts.insert(
            0,
            paint(
                YELLOW,
                "Paused: `top` does not look at the GPUs until `vgpuctl resume`.",
            ) + "\n",
        ),
        false if parts.is_empty() => parts.push("There is no GPU on this host.\n".to_owned()),
        false => {}
    }
    parts.extend(report.problems.iter().map(|problem| brief(problem, "")));
    parts.join("\n") + &overview.text
}

fn bar(percent: u32) -> String {
    let full = (percent.min(100) as usize * BAR).div_ceil(100);
    format!(
        "{}{} {percent:>3}%",
        "█".repeat(full),
        "░".repeat(BAR - full)
    )
}

fn of_gpu(found: &GpuReport, report: &RunReport, width: u64) -> String {
    let (state, problems) = found.standing();
    let mut text = heading(found.pci_address, found.model.as_deref(), Some(state));
    text.extend(
        found
            .observed
            .load
            .as_ref()
            .and_then(|load| load.percent)
            .map(|percent| format!("  {}", bar(percent))),
    );
    text += "\n";
    if let Some(gpu) = &found.observed.gpu {
        text += &map::draw(gpu, &found.observed.uses, report, width);
        let (idle, used): (Vec<_>, Vec<_>) = found
            .vgpus()
            .partition(|(_, usage)| usage.kind == UseKind::Idle);
        let rows: Vec<_> = used
            .into_iter()
            .map(|(live, usage)| row(found, gpu, live, usage))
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
    text.extend(problems.map(|problem| brief(problem, "  ")));
    text
}

fn row(found: &GpuReport, gpu: &Gpu, live: &LiveVgpu, usage: &DeviceUse) -> Vec<String> {
    let load = load_of(found, live, usage);
    let used = load
        .and_then(|load| load.framebuffer_used_bytes)
        .map(|bytes| format!("{:.1}", bytes as f64 / f64::from(1 << 30)));
    let size = gpu
        .framebuffer_mib(&live.type_id)
        .map(|mib| format!("/{}", mib as f64 / 1024.0));
    let unmeasured = if usage.kind == UseKind::Held {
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
        users(usage),
    ]
}
