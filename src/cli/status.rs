//! `status`.

use serde_json::{Value, json};

use super::output::{Answer, DIM, YELLOW, brief, exit_status, heading, paint, plain, table};
use super::{Context, change, map};
use crate::model::{Gpu, LiveVgpu, Usage, Use, UseKind, listed, plural};
use crate::reconcile::{GpuReport, Report, Request, State};

pub fn status(context: &Context, check: bool) -> Answer {
    let (config, mut report) = context.look_ahead(&Request::default());
    for gpu in report.gpus.iter_mut().filter(|gpu| !gpu.last_failure.is_empty()) {
        gpu.state = State::Failed;
        gpu.problems.append(&mut gpu.last_failure);
    }
    let gpus: Vec<Value> = report.gpus.iter().map(|gpu| as_json(gpu, &report)).collect();
    let text = report.gpus.iter().map(|gpu| as_text(gpu, &report)).collect::<Vec<_>>().join("\n");
    let could_not_look = report.gpus.is_empty() && exit_status(&report.problems) == 1;
    let status = match exit_status(report.all_problems()) {
        _ if !check && !could_not_look => 0,
        0 if report.changed => 4,
        status => status,
    };
    let pause = match report.paused {
        true => paint(YELLOW, "Paused: vgpuctl changes no GPU until `vgpuctl resume` or a reboot.") + "\n\n",
        false => String::new(),
    };
    let files = report
        .files
        .iter()
        .map(|path| format!("\n{} is out of date; `vgpuctl apply` rewrites it.\n", plain(path)));
    let text = pause + &text + &files.collect::<String>() + &change::absences(context, &config, &report);
    Answer::new(json!({"paused": report.paused, "gpus": gpus}), text, report.problems).exiting(status)
}

fn type_name(gpu: &Gpu, live: &LiveVgpu) -> String {
    gpu.catalogue
        .as_ref()
        .map_or_else(|| live.type_id.to_string(), |catalogue| catalogue.type_name(&live.type_id))
}

/// The use of a GPU that is passed through.
fn whole_use(gpu: &Gpu, usage: &Usage) -> Option<Use> {
    gpu.is_passed_through().then(|| usage.of_whole(gpu))
}

fn as_json(report: &GpuReport, Report { usage, cordoned, .. }: &Report) -> Value {
    let gpu = report.gpu.as_ref();
    let instances: Vec<_> =
        gpu.iter().flat_map(|gpu| &gpu.mig_instances).map(|live| &live.instance).collect();
    let vgpus = gpu.iter().flat_map(|gpu| {
        gpu.vgpus.iter().zip(&report.uses).map(|(live, usage)| {
            json!({
                "uuid": live.uuid,
                "parent": live.parent,
                "type": live.type_id,
                "type_name": type_name(gpu, live),
                "params": live.params.clone().unwrap_or_default(),
                "use": usage.kind,
                "guests": usage.guests,
                "cordoned": cordoned.contains(&live.parent) || cordoned.contains(&gpu.address),
            })
        })
    });
    json!({
        "pci_address": report.pci_address,
        "model": report.model,
        "state": report.state,
        "cordoned": cordoned.contains(&report.pci_address),
        "driver": gpu.and_then(|gpu| gpu.driver.as_ref()),
        "vfs": gpu.map_or(0, |gpu| gpu.vfs.len()),
        "mig_mode": gpu.is_some_and(|gpu| gpu.mig_mode),
        "mixed_size": gpu.is_some_and(|gpu| gpu.mixed_size),
        "scheduler": gpu.and_then(|gpu| gpu.scheduler),
        "passthrough": gpu.and_then(|gpu| whole_use(gpu, usage)).map(|usage| json!({"use": usage.kind, "guests": usage.guests})),
        "mig_instances": instances,
        "vgpus": vgpus.collect::<Vec<_>>(),
        "problems": report.problems,
    })
}

pub fn use_word(usage: &Use) -> &'static str {
    match usage.kind {
        UseKind::Held => "held",
        UseKind::Claimed => "claimed",
        UseKind::Unknown => "unknown",
        UseKind::Idle => "idle",
    }
}

/// The guests, or else the processes.
pub fn users(usage: &Use) -> String {
    if usage.guests.is_empty() {
        listed(&usage.holders)
    } else {
        listed(usage.guests.iter().map(|guest| &guest.name))
    }
}

fn modes(gpu: &Gpu) -> String {
    let driver =
        gpu.driver.as_ref().map_or_else(|| "no driver".to_owned(), |driver| format!("driver {driver}"));
    let parts = [
        Some(driver),
        (!gpu.vfs.is_empty()).then(|| plural(gpu.vfs.len(), "VF")),
        gpu.mig_mode.then(|| "MIG".to_owned()),
        gpu.mixed_size.then(|| "mixed sizes".to_owned()),
        gpu.scheduler.filter(|_| !gpu.vgpus.is_empty()).map(|scheduler| scheduler.to_string()),
    ];
    listed(parts.into_iter().flatten())
}

fn as_text(report: &GpuReport, Report { usage, cordoned, .. }: &Report) -> String {
    let mut text = heading(report.pci_address, report.model.as_deref(), Some(report.state));
    if let Some(gpu) = &report.gpu {
        text += &format!("  {}\n", paint(DIM, &format!("({})", modes(gpu))));
        text += &map::draw(gpu, &report.uses, whole_use(gpu, usage).as_ref());
        let row = |(live, usage): (&LiveVgpu, &Use)| {
            let uuid = live.uuid.map(|uuid| uuid.to_string()).unwrap_or_default();
            vec![
                live.parent.to_string(),
                type_name(gpu, live),
                uuid,
                use_word(usage).to_owned(),
                users(usage),
            ]
        };
        text += &table(
            "  ",
            &["PARENT", "TYPE", "UUID", "USE", "GUEST"],
            &gpu.vgpus.iter().zip(&report.uses).map(row).collect::<Vec<_>>(),
        );
    } else {
        text += "\n";
    }
    let is_its = |address: &&_| {
        **address == report.pci_address
            || report.gpu.as_ref().is_some_and(|gpu| gpu.vf_at(**address).is_some())
    };
    if let Some(own) = Some(listed(cordoned.iter().filter(is_its))).filter(|list| !list.is_empty()) {
        text += &format!("  {}\n", paint(YELLOW, &format!("cordoned, and so kept from Nova: {own}")));
    }
    if !report.steps.is_empty() {
        text += &format!("  {} to go; `vgpuctl plan` shows which\n", plural(report.steps.len(), "step"));
    }
    text.extend(report.problems.iter().map(|problem| brief(problem, "  ")));
    text
}
