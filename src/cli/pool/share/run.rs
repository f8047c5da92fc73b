//! The `share run` verb. The share has a lease, so it is freed even if this process is killed, or the container outlives it.

use std::ffi::OsString;
use std::io::{self, IsTerminal};
use std::os::unix::process::ExitStatusExt;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::Duration;

use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;
use serde::de::IgnoredAny;
use vgpuctl_api::client::{self, Method};
use vgpuctl_api::share::ShareState;
use vgpuctl_core::model::{ObjectName, Problem, ProblemCode, ProblemKind};
use vgpuctl_core::paths::HostRoot;

use super::command::ContainerRunCommand;
use super::{IsolationOption, ShareOptions, VerbResult, create, remove, route};
use crate::cli::output::{VerbOutput, escape_controls, print_note};

const LEASE: Duration = Duration::from_secs(30);
const RENEWAL: Duration = Duration::from_secs(10);
const TICK: Duration = Duration::from_millis(50);

/// Runs the container on a new share, and exits with the command's own status.
pub fn run(
    root: &HostRoot,
    pool: Option<ObjectName>,
    isolation: IsolationOption,
    words: Vec<OsString>,
    only_prints: bool,
) -> VerbResult {
    let command = ContainerRunCommand::parse(words, |name| std::env::var(name).ok())?;
    let options = ShareOptions {
        pool,
        isolation,
        ..command.share_options()?
    };
    let name = ObjectName::of_run(uuid::Uuid::new_v4());
    let renewal_root = root.clone();
    let renewal_route = route(&name) + "/renew";
    // An image may take long to pull.
    _ = std::thread::Builder::new().spawn(move || {
        loop {
            std::thread::sleep(RENEWAL);
            _ = client::send::<IgnoredAny>(&renewal_root, Method::POST, &renewal_route, &());
        }
    });
    let share = create(
        root,
        &name,
        &options,
        Some(humantime::format_duration(LEASE).to_string()),
    )?;
    let ended = if share.state == ShareState::Active {
        let words = command.with_device(
            &share.cdi_device,
            &share.environment,
            share.mig_instance.is_none(),
        );
        let start = |words: Vec<OsString>| {
            if only_prints {
                print_note(
                    "the host is simulated, so the command is only printed; --execute runs it on this machine",
                );
                let words: Vec<_> = words.iter().map(|word| word.to_string_lossy()).collect();
                // Only a word with a NUL cannot be quoted, and no argument has one.
                let line = shlex::try_join(words.iter().map(|word| &**word)).unwrap_or_default();
                return Ok(VerbOutput::success(
                    serde_json::Value::Null,
                    escape_controls(&line) + "\n",
                ));
            }
            wait_for(&words)
                .map(|status| VerbOutput::done().with_exit_status(status))
                .map_err(|error| {
                    let message = format!("cannot run {}: {error}", words[0].display());
                    Problem::failed(
                        ProblemCode::RunFailed,
                        message,
                        "check that it is installed",
                    )
                })
        };
        words.and_then(start).map_err(Vec::from)
    } else {
        Err(share.problems)
    };
    match remove(root, &name, false)
        .err()
        .and_then(|problems| problems.into_iter().next())
    {
        Some(problem) if problem.kind == ProblemKind::Blocked => {
            print_note(&format!("share {name} is freed when its container ends"))
        }
        Some(problem) => print_note(&format!(
            "share {name} is freed when its lease ends, as it cannot be now: {problem}"
        )),
        None => {}
    }
    ended
}

fn wait_for(words: &[OsString]) -> io::Result<u8> {
    let caught = Arc::new(AtomicUsize::new(0));
    for signal in [
        Signal::SIGTERM,
        Signal::SIGHUP,
        Signal::SIGINT,
        Signal::SIGQUIT,
    ] {
        // A terminal sends the last two to the command itself, and a second one may mean more than the first.
        let is_sent_by_terminal =
            matches!(signal, Signal::SIGINT | Signal::SIGQUIT) && io::stdin().is_terminal();
        let flag = if is_sent_by_terminal {
            Arc::default()
        } else {
            caught.clone()
        };
        signal_hook::flag::register_usize(signal as i32, flag, signal as usize)?;
    }
    let mut child = std::process::Command::new(&words[0])
        .args(&words[1..])
        .spawn()?;
    let pid = Pid::from_raw(i32::try_from(child.id()).map_err(io::Error::other)?);
    loop {
        if let Some(status) = child.try_wait()? {
            let code = status.code().or(status.signal().map(|signal| 128 + signal));
            return Ok(code.and_then(|code| u8::try_from(code).ok()).unwrap_or(1));
        }
        if let Ok(signal) = Signal::try_from(caught.swap(0, Ordering::Relaxed) as i32) {
            _ = kill(pid, signal);
        }
        std::thread::sleep(TICK);
    }
}
