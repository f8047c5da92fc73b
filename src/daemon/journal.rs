//! The daemon's log. In the journal each entry has the fields GPU, VGPU, GUEST and CODE, where they apply.

use std::os::fd::AsFd;

use tracing::field::display;
use tracing_journald::{Priority, PriorityMappings};
use tracing_subscriber::layer::SubscriberExt;

use crate::model::{Kind, PciAddress, Problem, listed};
use crate::reconcile::{Event, Report};

/// As systemd.exec(5) says to find out: the variable alone may be inherited by a child with another stderr.
pub fn is_stderr() -> bool {
    let stream =
        nix::sys::stat::fstat(std::io::stderr().as_fd()).map(|s| format!("{}:{}", s.st_dev, s.st_ino));
    stream.is_ok_and(|stream| std::env::var("JOURNAL_STREAM") == Ok(stream))
}

/// Sends the log to the journal, with its fields, if that is where it would go as plain lines.
pub fn connect() -> bool {
    let Some(layer) = is_stderr().then(tracing_journald::layer).and_then(Result::ok) else { return false };
    let priorities = PriorityMappings { info: Priority::Informational, ..PriorityMappings::new() };
    let layer = layer.with_field_prefix(None).with_priority_mappings(priorities);
    let ours = tracing_subscriber::filter::LevelFilter::INFO;
    tracing::subscriber::set_global_default(tracing_subscriber::registry().with(ours).with(layer)).is_ok()
}

/// Remembers what the last run had to say, so that routine runs say only what is new.
#[derive(Default)]
pub struct Journal {
    problems: Vec<(Option<PciAddress>, Problem)>,
    status: String,
}

impl Journal {
    pub fn event(event: &Event) {
        let (gpu, vgpu) = match event {
            Event::Waiting { gpu, .. } => (*gpu, None),
            Event::Starting { gpu, step } => (Some(*gpu), step.vgpu()),
            Event::RollingBack { gpu } | Event::Finished { gpu, .. } => (Some(*gpu), None),
        };
        tracing::info!(gpu = gpu.map(display), vgpu = vgpu.map(display), "{event}");
    }

    pub fn report(&mut self, report: &Report, status: &str, in_full: bool) {
        let of_gpus =
            report.gpus.iter().flat_map(|gpu| gpu.problems.iter().map(|p| (Some(gpu.pci_address), p)));
        let of_host = report.problems.iter().filter(|_| !report.paused).map(|problem| (None, problem));
        let problems: Vec<_> = of_host.chain(of_gpus).map(|(gpu, problem)| (gpu, problem.clone())).collect();
        for (gpu, problem) in problems.iter().filter(|entry| in_full || !self.problems.contains(entry)) {
            log(*gpu, problem);
        }
        report.files.iter().for_each(|path| tracing::info!("rewrote {path}"));
        if in_full || report.changed || status != self.status {
            tracing::info!("{status}");
        }
        (self.problems, self.status) = (problems, status.to_owned());
    }
}

pub fn log(gpu: Option<PciAddress>, problem: &Problem) {
    let line = format!("{} ({})", problem.placed_message(), problem.remedy).replace(char::is_control, " ");
    let about = problem.about.as_deref();
    let (gpu, code, vgpu) =
        (gpu.map(display), &*problem.code, about.and_then(|about| about.vgpu).map(display));
    let guest = about.map(|about| listed(&about.guests)).filter(|names| !names.is_empty());
    match problem.kind {
        Kind::Failed | Kind::Invalid => tracing::error!(gpu, vgpu, guest, code, "{line}"),
        Kind::Blocked | Kind::Difference | Kind::Warning => tracing::warn!(gpu, vgpu, guest, code, "{line}"),
    }
}
