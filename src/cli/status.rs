//! `status`.

use serde_json::json;
use vgpuctl_agent::reconcile::{GpuReport, RunReport, RunRequest};
use vgpuctl_agent::view::host_status;
use vgpuctl_core::model::{DeviceUse, Gpu, LiveVgpu, comma_separated, plural};

use super::output::{
    DIM, VerbOutput, YELLOW, escape_controls, exit_status, format_problem, gpu_heading, paint,
    table,
};
use super::pool::{PoolOverview, database_damage};
use super::{VerbContext, change, map};

pub fn status(context: &VerbContext, check: bool) -> VerbOutput {
    let (config, mut report) = context.look_ahead(&RunRequest::default());
    if check {
        report
            .problems
            .extend(database_damage(&context.host.root, &config));
    }
    let overview = PoolOverview::fetch(&context.host.root, &config);
    let text = report
        .gpus
        .iter()
        .map(|gpu| as_text(gpu, &report))
        .collect::<Vec<_>>()
        .join("\n");
    let could_not_look = report.gpus.is_empty() && exit_status(&report.problems) == 1;
    let of_gpus = report
        .gpus
        .iter()
        .flat_map(|found| found.state_and_problems().1);
    let status = match exit_status(
        report
            .problems
            .iter()
            .chain(of_gpus)
            .chain(&overview.problems),
    ) {
        _ if !check && !could_not_look => 0,
        // A GPU that is not managed has only a warning for that.
        _ if report
            .gpus
            .iter()
            .any(|found| found.observed.health.is_failed()) =>
        {
            1
        }
        0 if report.changed => 4,
        status => status,
    };
    let pause = match report.observed.paused {
        true => {
            paint(
                YELLOW,
                "Paused: vgpuctl changes no GPU until `vgpuctl resume` or a reboot.",
            ) + "\n\n"
        }
        false => String::new(),
    };
    let files = report.files.iter().map(|path| {
        format!(
            "\n{} is out of date; `vgpuctl apply` rewrites it.\n",
            escape_controls(path)
        )
    });
    let text = pause
        + &text
        + &overview.text
        + &files.collect::<String>()
        + &change::missing_gpu_or_config_notes(context, &config, &report);
    let json = json!(context.json.then(|| host_status(
        &report,
        &overview.pools,
        &overview.problems
    )));
    VerbOutput::new(json, text, report.problems).with_exit_status(status)
}

/// The guests, or else the processes.
pub fn users(usage: &DeviceUse) -> String {
    if usage.guests.is_empty() {
        comma_separated(&usage.holders)
    } else {
        comma_separated(usage.guests.iter().map(|guest| &guest.name))
    }
}

fn modes(gpu: &Gpu) -> String {
    let driver = gpu.driver.as_ref().map_or_else(
        || "no driver".to_owned(),
        |driver| format!("driver {driver}"),
    );
    let parts = [
        Some(driver),
        (!gpu.vfs.is_empty()).then(|| plural(gpu.vfs.len(), "VF")),
        gpu.mig_mode.then(|| "MIG".to_owned()),
        gpu.mixed_size.then(|| "mixed sizes".to_owned()),
        gpu.scheduler
            .filter(|_| !gpu.vgpus.is_empty())
            .map(|scheduler| scheduler.to_string()),
    ];
    comma_separated(parts.into_iter().flatten())
}

fn as_text(report: &GpuReport, all: &RunReport) -> String {
    let (state, problems) = report.state_and_problems();
    let mut text = gpu_heading(report.pci_address, report.model.as_deref(), Some(state));
    if let Some(gpu) = &report.observed.gpu {
        let pool = report
            .pool
            .as_ref()
            .map(|name| format!("pool {name}, "))
            .unwrap_or_default();
        text += &format!("  {}\n", paint(DIM, &format!("({pool}{})", modes(gpu))));
        text += &map::draw(gpu, &report.observed.uses, all, map::WIDTH);
        let row = |(live, usage): (&LiveVgpu, &DeviceUse)| {
            let uuid = live.uuid.map(|uuid| uuid.to_string()).unwrap_or_default();
            vec![
                live.parent.to_string(),
                gpu.type_name(&live.type_id),
                uuid,
                usage.kind.name().to_owned(),
                users(usage),
            ]
        };
        text += &table(
            "  ",
            &["PARENT", "TYPE", "UUID", "USE", "GUEST"],
            &report.vgpus().map(row).collect::<Vec<_>>(),
        );
    } else {
        text += "\n";
    }
    let is_its = |address: &&_| {
        **address == report.pci_address
            || report
                .observed
                .gpu
                .as_ref()
                .is_some_and(|gpu| gpu.vf_at(**address).is_some())
    };
    if let Some(own) = Some(comma_separated(all.observed.cordoned.iter().filter(is_its)))
        .filter(|list| !list.is_empty())
    {
        text += &format!(
            "  {}\n",
            paint(YELLOW, &format!("cordoned, and so kept from Nova: {own}"))
        );
    }
    if !report.steps.is_empty() {
        text += &format!(
            "  {} to go; `vgpuctl plan` shows which\n",
            plural(report.steps.len(), "step")
        );
    }
    text.extend(problems.map(|problem| format_problem(problem, "  ")));
    text
}
