//! The `status` verb.

use serde_json::json;
use vgpuctl_agent::reconcile::{GpuReconcileReport, ReconcileReport, ReconcileRequest};
use vgpuctl_agent::view::host_status;
use vgpuctl_core::model::{DeviceUse, LiveVgpu, ObservedGpu, PciAddress, comma_separated, plural};

use super::output::{
    DIM, VerbOutput, YELLOW, escape_controls, exit_status, format_problem, gpu_heading, paint,
    table,
};
use super::pool::{PoolOverview, database_damage};
use super::{VerbContext, change, map};
use vgpuctl_agent::view::{gpu_map, user_names};

/// Shows these `gpus`, or all if there are none.
pub fn status(context: &VerbContext, check: bool, gpus: Vec<PciAddress>) -> VerbOutput {
    let request = ReconcileRequest {
        gpus,
        ..ReconcileRequest::default()
    };
    let (config, mut report) = context.plan_with_nova_files(&request);
    if check {
        report
            .problems
            .extend(database_damage(&context.host.root, &config));
    }
    let shows_pools = request.gpus.is_empty() || report.gpus.iter().any(|gpu| gpu.pool.is_some());
    let overview = if shows_pools {
        PoolOverview::fetch(&context.host.root, &config)
    } else {
        PoolOverview::default()
    };
    // The summary counts the states that are shown.
    for gpu in &mut report.gpus {
        let (state, _) = gpu.state_and_problems();
        gpu.state = state;
    }
    let mut text = String::new();
    if report.observed.paused {
        text += &paint(
            YELLOW,
            "Paused: vgpuctl changes no GPU until `vgpuctl resume` or a reboot.",
        );
        text += "\n\n";
    } else if !report.gpus.is_empty() {
        text += &format!("{}\n\n", report.summary());
    }
    let gpu_texts: Vec<String> = report
        .gpus
        .iter()
        .map(|gpu| as_text(gpu, &report))
        .collect();
    text += &gpu_texts.join("\n");
    text += &overview.text;
    for path in &report.files {
        text += &format!(
            "\n{} is out of date; `vgpuctl apply` rewrites it.\n",
            escape_controls(path)
        );
    }
    text += &change::missing_gpu_or_config_notes(context, &config, &report);
    let status = if check {
        check_status(&report, &overview)
    } else if request
        .gpus
        .iter()
        .any(|address| report.gpus.iter().all(|gpu| gpu.pci_address != *address))
        || report.gpus.is_empty() && exit_status(&report.problems) == 1
    {
        // What was asked for cannot be shown.
        exit_status(&report.problems)
    } else {
        0
    };
    let json = json!(context.json.then(|| host_status(
        &report,
        &overview.pools,
        &overview.problems
    )));
    VerbOutput::new(json, text, report.problems).with_exit_status(status)
}

fn check_status(report: &ReconcileReport, overview: &PoolOverview) -> u8 {
    // A failed GPU that is not managed has only a warning.
    if report
        .gpus
        .iter()
        .any(|gpu| gpu.observed.health.is_failed())
    {
        return 1;
    }
    let of_gpus = report
        .gpus
        .iter()
        .flat_map(|gpu| gpu.state_and_problems().1);
    match exit_status(
        report
            .problems
            .iter()
            .chain(of_gpus)
            .chain(&overview.problems),
    ) {
        0 if report.changed => 4,
        status => status,
    }
}

/// Names a device's guests, or else its processes.
fn modes(gpu: &ObservedGpu) -> String {
    let driver = gpu.driver.as_ref().map_or_else(
        || "no driver".to_owned(),
        |driver| format!("driver {driver}"),
    );
    let scheduler = if gpu.vgpus.is_empty() {
        None
    } else {
        gpu.scheduler
    };
    let parts = [
        Some(driver),
        (!gpu.vfs.is_empty()).then(|| plural(gpu.vfs.len(), "VF")),
        gpu.mig_mode.then(|| "MIG".to_owned()),
        gpu.mixed_size.then(|| "mixed sizes".to_owned()),
        scheduler.map(|scheduler| scheduler.to_string()),
    ];
    comma_separated(parts.into_iter().flatten())
}

fn as_text(report: &GpuReconcileReport, all: &ReconcileReport) -> String {
    let (state, problems) = report.state_and_problems();
    let mut text = gpu_heading(report.pci_address, report.model.as_deref(), Some(state));
    if let Some(gpu) = &report.observed.gpu {
        let allocator = report
            .pool
            .as_ref()
            .map(|name| format!("pool {name}, "))
            .or_else(|| {
                report
                    .observed
                    .baseline
                    .prepare_only
                    .then(|| "prepare only, ".to_owned())
            })
            .unwrap_or_default();
        text += &format!(
            "  {}\n",
            paint(DIM, &format!("({allocator}{})", modes(gpu)))
        );
        text += &map::draw(&gpu_map(report, all), map::WIDTH);
        let row = |(live, usage): (&LiveVgpu, &DeviceUse)| {
            let uuid = live.uuid.map(|uuid| uuid.to_string()).unwrap_or_default();
            vec![
                live.parent.to_string(),
                gpu.type_name(&live.type_id),
                uuid,
                usage.kind.name().to_owned(),
                user_names(usage),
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
    let cordoned = comma_separated(all.observed.cordoned.iter().filter(is_its));
    if !cordoned.is_empty() {
        text += &format!(
            "  {}\n",
            paint(
                YELLOW,
                &format!("cordoned, and so kept from Nova: {cordoned}")
            )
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
