//! The `state backup` and `state restore` verbs.

use std::path::PathBuf;

use clap::Subcommand;
use serde_json::json;
use vgpuctl_agent::history::{self, ChangeCause};
use vgpuctl_agent::{backup, reconcile};
use vgpuctl_core::model::{Problem, ProblemCode};

use super::VerbContext;
use super::change::show_progress;
use super::output::{VerbOutput, escape_controls};
use crate::daemon;

#[derive(Subcommand)]
pub enum StateBackupVerb {
    /// Write the GPUs' layouts, the pools' state, the jobs and the history to a new file
    Backup { file: PathBuf },
    /// Put back from a backup what is missing or damaged; the daemon must be stopped
    Restore { file: PathBuf },
}

pub fn run(context: &VerbContext, verb: StateBackupVerb) -> Result<VerbOutput, Problem> {
    let host = &context.host;
    match verb {
        StateBackupVerb::Backup { file } => {
            let path = std::path::absolute(&file).unwrap_or(file);
            let _lock = reconcile::take_writer_lock(host, &show_progress)?;
            let problems = backup::back_up(host, &path)?;
            let text = format!(
                "The state is in {}.\n",
                escape_controls(&path.display().to_string())
            );
            Ok(VerbOutput::new(
                json!({"file": path.display().to_string()}),
                text,
                problems,
            ))
        }
        StateBackupVerb::Restore { file } => {
            let _no_daemon = daemon::claim_host(host).map_err(|problem| match problem.code {
                ProblemCode::DaemonRunning => Problem {
                    remedy: "run `systemctl stop vgpuctl` first".into(),
                    ..problem
                },
                _ => problem,
            })?;
            let _lock = reconcile::take_writer_lock(host, &show_progress)?;
            let changes = backup::restore(
                host,
                &context.source.load(),
                &std::path::absolute(&file).unwrap_or(file),
            )?;
            history::record_changes(
                &host.root,
                &ChangeCause::verb("state restore"),
                None,
                changes.clone(),
            );
            let lines: String = changes
                .iter()
                .map(|line| format!("  {}\n", escape_controls(line)))
                .collect();
            Ok(VerbOutput::success(
                json!({"changes": changes}),
                format!("Restored:\n{lines}"),
            ))
        }
    }
}
