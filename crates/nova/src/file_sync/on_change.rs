//! Runs the `on_change` command, through which Nova takes in changed files.

use std::path::PathBuf;

use vgpuctl_agent::reconcile::{self, ProgressCallback};
use vgpuctl_core::config::{Config, NovaSettings};
use vgpuctl_core::model::{Problem, ProblemCode};
use vgpuctl_core::paths;
use vgpuctl_host::{Host, files};

use super::trusted_settings;

/// Returns the path of the marker file. The file exists from before one of Nova's files is replaced
/// until `on_change` has succeeded, so a crash loses no restart.
fn marker_path(host: &Host) -> PathBuf {
    host.root.state_path(paths::ON_CHANGE_DUE)
}

/// Marks `on_change` as due. The caller holds the writer's lock.
pub(super) fn make_due(host: &Host, settings: &NovaSettings) -> Result<(), Problem> {
    if settings.on_change.is_empty() {
        return Ok(());
    }
    let path = marker_path(host);
    let now = format!("{:.9}\n", jiff::Timestamp::now());
    files::replace(&path, now.as_bytes()).map_err(files::write_problem(&path))
}

/// Returns the settings with the command to run, if the files have changed since `on_change` last
/// succeeded.
pub fn due_on_change<'a>(host: &Host, config: &'a Config) -> Option<&'a NovaSettings> {
    trusted_settings(config)
        .filter(|settings| !settings.on_change.is_empty() && marker_path(host).exists())
}

/// Runs `on_change` if it is due, and says whether it was. The writer's lock is not held meanwhile, so the
/// command may call vgpuctl.
pub fn run_on_change(
    host: &Host,
    settings: &NovaSettings,
    progress: ProgressCallback<'_>,
) -> Result<bool, Problem> {
    let marker = marker_path(host);
    let path = host.root.run_path(paths::ON_CHANGE_LOCK);
    let command_lock = files::open_lock(&path, 0o600).map_err(files::write_problem(&path))?;
    // The process that holds this lock reads the marker again when its command has ended.
    if command_lock.try_lock().is_err() {
        return Ok(false);
    }
    let mut handled = None;
    loop {
        let lock = reconcile::take_writer_lock(host, progress)?;
        let marked_at = files::read(&marker, 100).ok();
        if marked_at.is_none() || marked_at == handled {
            drop(command_lock);
            files::remove(&marker).map_err(files::write_problem(&marker))?;
            return Ok(handled.is_some());
        }
        drop(lock);
        progress(vgpuctl_core::model::ProgressEvent::Waiting {
            gpu: None,
            on: "`on_change`".into(),
        });
        let deadline = settings.on_change_deadline();
        let output = host
            .programs
            .run_command(&settings.on_change, &[], deadline);
        if let Some(cause) = vgpuctl_host::why_failed(output, deadline) {
            return Err(Problem::failed(
                ProblemCode::OnChangeFailed,
                format!("Nova has a change to take in, and `on_change` {cause}"),
                "fix it or `on_change_deadline`; the next `apply` runs it again",
            ));
        }
        handled = marked_at;
    }
}
