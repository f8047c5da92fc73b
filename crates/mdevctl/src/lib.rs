//! The stand-in for mdevctl 1.4: its verbs, files, messages and exit statuses.
//!
//! The ways in are [`run_if_called`], for a program that is called as `mdevctl`, and [`run`].
//! `change.rs` and `listing.rs` hold the verbs, and `guard.rs` refuses to stop an mdev that a guest
//! has.
//!
//! The stand-in does as it is told, on any parent, and takes no lock: libvirt calls it at any time,
//! and also in answer to what a run of ours has just changed. Programs match on the messages, so
//! those that mdevctl has are spelled as it spells them.

mod args;
mod callouts;
mod change;
mod device;
mod guard;
mod listing;
mod managed;
mod messages;
mod scripts;
mod store;
mod sysfs;

use std::io::Write;
use std::path::{Path, PathBuf};

use args::{LsmdevArgs, MdevctlVerb};
use clap::{CommandFactory, Parser};
use messages::{MdevctlError, MdevctlResult};
use scripts::CalloutRunner;
use vgpuctl_host::Host;

pub use args::MdevctlArgs;

/// The host and the scripts that every verb works with.
struct MdevctlContext<'a> {
    host: &'a Host,
    scripts: CalloutRunner<'a>,
}

/// Returns the command lines of `mdevctl` and `lsmdev`.
pub fn commands() -> [clap::Command; 2] {
    [MdevctlArgs::command(), LsmdevArgs::command()]
}

/// Returns the directory that `MDEVCTL_ENV_ROOT` puts in the place of `/`.
pub fn root_from_environment() -> Option<PathBuf> {
    std::env::var_os("MDEVCTL_ENV_ROOT").map(|dir| Path::new(".").join(dir))
}

/// Acts as `mdevctl` or `lsmdev` if the program was called by that name, and returns the exit
/// status.
pub fn run_if_called() -> Option<u8> {
    let called = PathBuf::from(std::env::args_os().next()?);
    let name = called.file_name()?.to_str()?;
    let arguments = match name {
        "mdevctl" => MdevctlArgs::parse(),
        _ if name.ends_with("lsmdev") => MdevctlArgs {
            verb: MdevctlVerb::List(LsmdevArgs::parse().list),
        },
        _ => return None,
    };
    let root = root_from_environment().unwrap_or_else(|| "/".into());
    if !root.is_dir() {
        return Some(
            MdevctlError::new(format!("MDEVCTL_ENV_ROOT {root:?} is not a directory")).report(),
        );
    }
    Some(run(&Host::linux(&root), false, arguments))
}

/// Runs a verb, prints its result, and returns the exit status.
pub fn run(host: &Host, simulated: bool, arguments: MdevctlArgs) -> u8 {
    let context = MdevctlContext {
        host,
        scripts: CalloutRunner::new(host, simulated),
    };
    run_verb(&context, arguments.verb)
        .and_then(|text| print(&text))
        .map_or_else(MdevctlError::report, |()| 0)
}

/// Returns what `run` would print on a simulated host, or `None` if it fails.
pub fn simulated_output(host: &Host, arguments: MdevctlArgs) -> Option<String> {
    let context = MdevctlContext {
        host,
        scripts: CalloutRunner::new(host, true),
    };
    run_verb(&context, arguments.verb).ok()
}

fn run_verb(context: &MdevctlContext<'_>, verb: MdevctlVerb) -> MdevctlResult<String> {
    let silent = |()| String::new();
    match verb {
        MdevctlVerb::Define(arguments) => change::define(context, arguments),
        MdevctlVerb::Undefine {
            uuid,
            parent,
            force,
        } => change::undefine(context, uuid, parent.as_deref(), force.force).map(silent),
        MdevctlVerb::Modify(arguments) => change::modify(context, arguments).map(silent),
        MdevctlVerb::Start(arguments) => change::start(context, arguments),
        MdevctlVerb::Stop { uuid, force } => change::stop(context, uuid, force.force).map(silent),
        MdevctlVerb::List(arguments) => listing::list(context, &arguments),
        MdevctlVerb::Types { parent, dumpjson } => {
            listing::types(context.host, parent.as_deref(), dumpjson)
        }
        MdevctlVerb::StartParentMdevs { parent } => {
            change::start_automatic(context, &parent).map(silent)
        }
    }
}

fn print(text: &str) -> MdevctlResult {
    let mut stdout = std::io::stdout();
    let written = stdout
        .write_all(text.as_bytes())
        .and_then(|()| stdout.flush());
    written.map_err(|error| MdevctlError::caused("Failed to write data", error))
}
