//! `on_change`.

use std::io;
use std::path::PathBuf;

use vgpuctl_agent::reconcile::{self, ProgressCallback};
use vgpuctl_core::config::{Config, NovaSettings};
use vgpuctl_core::model::{Problem, ProblemCode};
use vgpuctl_core::paths;
use vgpuctl_host::{Host, files};

use super::settings;

/// It exists from before a file is replaced until `on_change` has succeeded, so a crash loses no restart.
fn mark(host: &Host) -> PathBuf {
    host.root.state_path(paths::ON_CHANGE_DUE)
}

/// The caller holds the writer's lock.
pub(super) fn make_due(host: &Host, settings: &NovaSettings) -> Result<(), Problem> {
    if settings.on_change.is_empty() {
        return Ok(());
    }
    let (path, now) = (mark(host), format!("{:.9}\n", jiff::Timestamp::now()));
    files::replace(&path, now.as_bytes()).map_err(|error| files::cannot_write(&path, &error))
}

/// What to run, if the files have changed since `on_change` last succeeded.
pub fn due<'a>(host: &Host, config: &'a Config) -> Option<&'a NovaSettings> {
    settings(config).filter(|settings| !settings.on_change.is_empty() && mark(host).exists())
}

/// Runs `on_change` if it is due, and says whether it was. The writer's lock is not held meanwhile, so the
/// command may call vgpuctl.
pub fn run_on_change(
    host: &Host,
    settings: &NovaSettings,
    progress: ProgressCallback<'_>,
) -> Result<bool, Problem> {
    let (mark, path) = (mark(host), host.root.run_path(paths::ON_CHANGE_LOCK));
    let running =
        files::open_lock(&path, 0o600).map_err(|error| files::cannot_write(&path, &error))?;
    // Whoever has it looks at the mark again when its command has ended.
    if running.try_lock().is_err() {
        return Ok(false);
    }
    let mut served = None;
    loop {
        let lock = reconcile::take_lock(host, progress)?;
        let due = files::read(&mark, 100).ok();
        if due.is_none() || due == served {
            drop(running);
            return files::remove(&mark)
                .map(|()| served.is_some())
                .map_err(|error| files::cannot_write(&mark, &error));
        }
        drop(lock);
        progress(vgpuctl_core::model::ProgressEvent::Waiting {
            gpu: None,
            on: "`on_change`".into(),
        });
        let ran =
            host.programs
                .run_command(&settings.on_change, &[], settings.on_change_deadline());
        judge(ran, settings)?;
        served = due;
    }
}

fn judge(
    ran: io::Result<vgpuctl_host::ProgramOutput>,
    settings: &NovaSettings,
) -> Result<(), Problem> {
    let Some(cause) = vgpuctl_host::why_failed(ran, settings.on_change_deadline()) else {
        return Ok(());
    };
    let message = format!("Nova has a change to take in, and `on_change` {cause}");
    Err(Problem::failed(
        ProblemCode::OnChangeFailed,
        message,
        "mend it or `on_change_deadline`; the next `apply` runs it again",
    ))
}
