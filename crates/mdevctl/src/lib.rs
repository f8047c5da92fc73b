//! The stand-in for mdevctl 1.4: its verbs, files, messages and exit statuses.
//!
//! It does as it is told, on any parent, and takes no lock: libvirt calls it at any time, and also in
//! answer to what a run of ours has just changed. Programs match on the messages, so those that mdevctl
//! has are spelled as it spells them.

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

use args::{Lsmdev, Verb};
use clap::{CommandFactory, Parser};
use messages::{Failure, Outcome};
use scripts::Scripts;
use vgpuctl_host::Host;

pub use args::Mdevctl;

/// What every verb works on.
struct Context<'a> {
    host: &'a Host,
    scripts: Scripts<'a>,
}

/// The command lines of `mdevctl` and `lsmdev`.
pub fn commands() -> [clap::Command; 2] {
    [Mdevctl::command(), Lsmdev::command()]
}

/// The directory that `MDEVCTL_ENV_ROOT` puts in the place of `/`.
pub fn root_from_environment() -> Option<PathBuf> {
    std::env::var_os("MDEVCTL_ENV_ROOT").map(|dir| Path::new(".").join(dir))
}

/// If the program was called as `mdevctl` or `lsmdev`, acts as that and gives the exit status.
pub fn run_if_called() -> Option<u8> {
    let called = PathBuf::from(std::env::args_os().next()?);
    let name = called.file_name()?.to_str()?;
    let arguments = match name {
        "mdevctl" => Mdevctl::parse(),
        _ if name.ends_with("lsmdev") => Mdevctl {
            verb: Verb::List(Lsmdev::parse().list),
        },
        _ => return None,
    };
    let root = root_from_environment().unwrap_or_else(|| "/".into());
    if !root.is_dir() {
        return Some(
            Failure::new(format!("MDEVCTL_ENV_ROOT {root:?} is not a directory")).report(),
        );
    }
    Some(run(&Host::linux(&root), false, arguments))
}

/// Prints the result, and gives the exit status.
pub fn run(host: &Host, simulated: bool, arguments: Mdevctl) -> u8 {
    let context = Context {
        host,
        scripts: Scripts::new(host, simulated),
    };
    answer(&context, arguments.verb)
        .and_then(|text| print(&text))
        .map_or_else(Failure::report, |()| 0)
}

/// What `run` would print on a simulated host, or `None` if it fails.
pub fn rehearse(host: &Host, arguments: Mdevctl) -> Option<String> {
    answer(
        &Context {
            host,
            scripts: Scripts::new(host, true),
        },
        arguments.verb,
    )
    .ok()
}

fn answer(context: &Context<'_>, verb: Verb) -> Outcome<String> {
    let silent = |()| String::new();
    match verb {
        Verb::Define(arguments) => change::define(context, arguments),
        Verb::Undefine {
            uuid,
            parent,
            force,
        } => change::undefine(context, uuid, parent.as_deref(), force.force).map(silent),
        Verb::Modify(arguments) => change::modify(context, arguments).map(silent),
        Verb::Start(arguments) => change::start(context, arguments),
        Verb::Stop { uuid, force } => change::stop(context, uuid, force.force).map(silent),
        Verb::List(arguments) => listing::list(context, &arguments),
        Verb::Types { parent, dumpjson } => {
            listing::types(context.host, parent.as_deref(), dumpjson)
        }
        Verb::StartParentMdevs { parent } => change::start_automatic(context, &parent).map(silent),
    }
}

fn print(text: &str) -> Outcome {
    let mut stdout = std::io::stdout();
    let written = stdout
        .write_all(text.as_bytes())
        .and_then(|()| stdout.flush());
    written.map_err(|error| Failure::caused("Failed to write data", error))
}
