//! The daemon's log. In the journal each entry has the fields GPU, VGPU, GUEST and CODE, where they apply.

use std::os::fd::AsFd;

use tracing::field::display;
use tracing_journald::{Priority, PriorityMappings};
use tracing_subscriber::field::MakeExt;
use tracing_subscriber::fmt::format::debug_fn;
use tracing_subscriber::layer::SubscriberExt;
use vgpuctl_agent::reconcile::ReconcileReport;
use vgpuctl_core::model::{
    PciAddress, Problem, ProblemKind, ProgressEvent, comma_separated, escape_line,
};

/// Says whether stderr is the journal, by the test in systemd.exec(5). The variable alone is not
/// enough, since a child with another stderr may inherit it.
pub fn is_stderr() -> bool {
    let stream = nix::sys::stat::fstat(std::io::stderr().as_fd())
        .map(|stat| format!("{}:{}", stat.st_dev, stat.st_ino));
    stream.is_ok_and(|stream| std::env::var("JOURNAL_STREAM") == Ok(stream))
}

/// Sends the log to the journal, with its fields, if that is where it would go as plain lines.
pub fn connect() -> bool {
    let Some(layer) = is_stderr()
        .then(tracing_journald::layer)
        .and_then(Result::ok)
    else {
        return false;
    };
    let priorities = PriorityMappings {
        info: Priority::Informational,
        ..PriorityMappings::new()
    };
    let layer = layer
        .with_field_prefix(None)
        .with_priority_mappings(priorities);
    let level = tracing_subscriber::filter::LevelFilter::INFO;
    tracing::subscriber::set_global_default(tracing_subscriber::registry().with(level).with(layer))
        .is_ok()
}

/// Sends the log to stderr, one line for each entry whatever its fields hold.
pub fn log_to_stderr() {
    let fields = debug_fn(|writer, field, value| {
        if field.name() != "message" {
            write!(writer, "{field}=")?;
        }
        writer.write_str(&escape_line(&format!("{value:?}")))
    });
    let log = tracing_subscriber::fmt()
        .with_writer(std::io::stderr)
        .with_target(false)
        .without_time();
    _ = log
        .fmt_fields(fields.delimited(" "))
        .log_internal_errors(false)
        .try_init();
}

/// Remembers what the last run had to say, so that routine runs say only what is new.
#[derive(Default)]
pub struct ReconcileLogger {
    problems: Vec<(Option<PciAddress>, Problem)>,
    status: String,
}

impl ReconcileLogger {
    pub fn log_report(&mut self, report: &ReconcileReport, status: &str, logs_in_full: bool) {
        let mut problems = Vec::new();
        if !report.observed.paused {
            problems.extend(
                report
                    .problems
                    .iter()
                    .map(|problem| (None, problem.clone())),
            );
        }
        for gpu in &report.gpus {
            for problem in &gpu.problems {
                problems.push((Some(gpu.pci_address), problem.clone()));
            }
        }
        for entry @ (gpu, problem) in &problems {
            if logs_in_full || !self.problems.contains(entry) {
                log(*gpu, problem);
            }
        }
        for path in &report.files {
            tracing::info!("rewrote {}", escape_line(path));
        }
        if logs_in_full || report.changed || status != self.status {
            tracing::info!("{}", escape_line(status));
        }
        self.problems = problems;
        self.status = status.to_owned();
    }
}

pub fn log_event(event: &ProgressEvent) {
    let (gpu, vgpu) = match event {
        ProgressEvent::Waiting { gpu, .. } => (*gpu, None),
        ProgressEvent::Starting { gpu, step } => (Some(*gpu), step.vgpu()),
        ProgressEvent::RollingBack { gpu } | ProgressEvent::Finished { gpu, .. } => {
            (Some(*gpu), None)
        }
    };
    tracing::info!(
        gpu = gpu.map(display),
        vgpu = vgpu.map(display),
        "{}",
        escape_line(&event.to_string())
    );
}

pub fn log_all(problems: &[Problem]) {
    for problem in problems {
        log(None, problem);
    }
}

pub fn log(gpu: Option<PciAddress>, problem: &Problem) {
    let line = format!("{} ({})", problem.message_with_location(), problem.remedy);
    let line = escape_line(&line);
    let about = problem.about.as_deref();
    let gpu = gpu.map(display);
    let code = problem.code.name();
    let vgpu = about.and_then(|about| about.vgpu).map(display);
    let guest = about
        .map(|about| comma_separated(about.guests.iter().map(|name| escape_line(name))))
        .filter(|names| !names.is_empty());
    match problem.kind {
        ProblemKind::Failed | ProblemKind::Invalid => {
            tracing::error!(gpu, vgpu, guest, code, "{line}")
        }
        ProblemKind::Blocked | ProblemKind::Difference | ProblemKind::Warning => {
            tracing::warn!(gpu, vgpu, guest, code, "{line}")
        }
    }
}

#[cfg(test)]
mod tests {
    use std::sync::{Arc, Mutex};

    use tracing::field::Field;
    use tracing_subscriber::layer::{Context, Layer};
    use vgpuctl_core::model::ProblemCode;

    use super::*;

    /// Keeps each field's value as the journal's layer would send it.
    struct LogFieldRecorder(Arc<Mutex<String>>);

    impl tracing::field::Visit for LogFieldRecorder {
        fn record_str(&mut self, field: &Field, value: &str) {
            self.record_debug(field, &format_args!("{value}"));
        }

        fn record_debug(&mut self, field: &Field, value: &dyn std::fmt::Debug) {
            self.0
                .lock()
                .unwrap()
                .push_str(&format!("{field}={value:?};"));
        }
    }

    impl<S: tracing::Subscriber> Layer<S> for LogFieldRecorder {
        fn on_event(&self, event: &tracing::Event<'_>, _: Context<'_, S>) {
            event.record(&mut Self(self.0.clone()));
        }
    }

    #[test]
    fn a_guest_s_name_is_escaped_in_the_message_and_in_its_field() {
        let name = "a\n\u{202e}b";
        let problem =
            Problem::blocked(ProblemCode::Busy, name, "wait").about(None, [name.to_owned()]);
        let sent = Arc::new(Mutex::new(String::new()));
        let subscriber = tracing_subscriber::registry().with(LogFieldRecorder(sent.clone()));
        tracing::subscriber::with_default(subscriber, || log(None, &problem));
        assert_eq!(
            *sent.lock().unwrap(),
            r"message=a\n\u{202e}b (wait);guest=a\n\u{202e}b;code=busy;"
        );
    }
}
