//! Finds and runs the scripts in `callouts` and `notifiers`.

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::io::{self, Read, Write};
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::time::Duration;

use serde::{Deserialize, Serialize};
use serde_json::json;
use vgpuctl_host::{Host, files};

use crate::device::Mdev;
use crate::messages::{debug, to_stderr, warn};

/// These directories are searched in this order.
const DIRS: [&str; 2] = ["/usr/lib/mdevctl/scripts.d", "/etc/mdevctl.d/scripts.d"];
/// By this exit status a callout says that the device is not of its type.
const EXIT_NOT_HANDLED: i32 = 2;
/// A script may print this much on each of its two outputs.
const MAX_OUTPUT_BYTES: u64 = 1 << 20;

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum CalloutEvent {
    Pre,
    Post,
    Notify,
    Get,
    Live,
    #[serde(other)]
    Unknown,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum CalloutAction {
    Start,
    Stop,
    Define,
    Undefine,
    Modify,
    Attributes,
    Capabilities,
    #[serde(other)]
    Unknown,
}

/// How the action went.
#[derive(Clone, Copy, Debug)]
pub enum CalloutActionOutcome {
    None,
    Success,
    Failure,
}

/// Spells an event, action or state as scripts are told it.
pub fn protocol_word(value: impl std::fmt::Debug) -> String {
    format!("{value:?}").to_lowercase()
}

/// The part of the protocol that one side speaks.
#[derive(Clone, Serialize, Deserialize)]
pub struct CalloutCapabilities {
    version: u32,
    pub actions: Vec<CalloutAction>,
    pub events: Vec<CalloutEvent>,
}

impl CalloutCapabilities {
    pub fn all() -> Self {
        use CalloutAction::{Attributes, Capabilities, Define, Modify, Start, Stop, Undefine};
        Self {
            version: 2,
            actions: vec![
                Start,
                Stop,
                Define,
                Undefine,
                Modify,
                Attributes,
                Capabilities,
            ],
            events: vec![
                CalloutEvent::Pre,
                CalloutEvent::Post,
                CalloutEvent::Notify,
                CalloutEvent::Get,
                CalloutEvent::Live,
            ],
        }
    }
}

#[derive(Clone)]
pub struct CalloutScript {
    pub path: PathBuf,
    pub supports: CalloutCapabilities,
}

pub struct CalloutInvocation<'a> {
    pub device: &'a Mdev,
    pub event: CalloutEvent,
    pub action: CalloutAction,
    pub state: CalloutActionOutcome,
    pub input: &'a str,
}

pub struct CalloutOutput {
    pub path: PathBuf,
    /// The status is `None` if a signal ended the script.
    pub status: Option<i32>,
    pub stdout: String,
    stderr: String,
}

impl CalloutOutput {
    pub fn relay_stderr(&self) {
        if !self.stderr.is_empty() {
            to_stderr(format_args!(
                "{}: {}",
                self.path.file_name().unwrap_or_default().display(),
                self.stderr
            ));
        }
    }

    /// Parses the script's stdout. Some scripts end it as a C string.
    pub fn json<T: serde::de::DeserializeOwned>(&self) -> serde_json::Result<T> {
        serde_json::from_str(self.stdout.trim_end_matches('\0'))
    }
}

/// Reads a limited amount from the pipe and closes it, which ends a script that would write for
/// ever.
fn take_output(pipe: Option<impl Read>) -> io::Result<Vec<u8>> {
    let mut bytes = Vec::new();
    if let Some(pipe) = pipe {
        pipe.take(MAX_OUTPUT_BYTES + 1).read_to_end(&mut bytes)?;
    }
    Ok(bytes)
}

pub struct CalloutRunner<'a> {
    host: &'a Host,
    simulated: bool,
    /// This map caches the answers of `declared_callout`, by parent and type.
    declared_cache: RefCell<BTreeMap<(String, String), Option<CalloutScript>>>,
}

impl<'a> CalloutRunner<'a> {
    pub fn new(host: &'a Host, simulated: bool) -> Self {
        Self {
            host,
            simulated,
            declared_cache: RefCell::default(),
        }
    }

    fn paths(&self, subdir: &str) -> Vec<PathBuf> {
        DIRS.iter()
            .flat_map(|dir| files::list(&self.host.root.path(dir).join(subdir)).unwrap_or_default())
            .collect()
    }

    pub fn run(&self, path: &Path, call: &CalloutInvocation<'_>) -> io::Result<CalloutOutput> {
        let Mdev {
            uuid,
            parent,
            mdev_type,
            ..
        } = call.device;
        let event = protocol_word(call.event);
        let action = protocol_word(call.action);
        let state = protocol_word(call.state);
        let uuid = uuid.to_string();
        let arguments = [
            "-t", mdev_type, "-e", &event, "-a", &action, "-s", &state, "-u", &uuid, "-p", parent,
        ];
        let reply = |status, stdout: &[u8], stderr: &[u8]| CalloutOutput {
            path: path.to_owned(),
            status,
            stdout: String::from_utf8_lossy(stdout).into(),
            stderr: String::from_utf8_lossy(stderr).into(),
        };
        if self.simulated {
            // A script would act on the real host. The simulator only logs a command.
            let mut words = vec![path.display().to_string()];
            words.extend(arguments.map(String::from));
            self.host
                .programs
                .run_command(&words, &[], Duration::ZERO)?;
            return Ok(reply(Some(EXIT_NOT_HANDLED), b"", b""));
        }
        debug(format_args!("running {path:?} {}", arguments.join(" ")));
        let mut child = Command::new(path)
            .args(arguments)
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .stderr(Stdio::piped())
            .spawn()?;
        let stdin = child.stdin.take();
        let stdout = child.stdout.take();
        let stderr = child.stderr.take();
        // A script may fill its output before it reads its input, and need not read it at all.
        let output = std::thread::scope(|scope| {
            let feed = move || stdin.map(|mut stdin| stdin.write_all(call.input.as_bytes()));
            std::thread::Builder::new().spawn_scoped(scope, feed)?;
            let errors = std::thread::Builder::new().spawn_scoped(scope, || take_output(stderr))?;
            let stdout = take_output(stdout);
            io::Result::Ok([
                stdout?,
                errors
                    .join()
                    .unwrap_or_else(|panic| std::panic::resume_unwind(panic))?,
            ])
        });
        let status = child.wait()?;
        let [stdout, stderr] = output?;
        if stdout.len().max(stderr.len()) as u64 > MAX_OUTPUT_BYTES {
            let message =
                format!("it printed more than {MAX_OUTPUT_BYTES} bytes; fix or remove it\n");
            return Ok(reply(Some(1), b"", message.as_bytes()));
        }
        Ok(reply(status.code(), &stdout, &stderr))
    }

    /// Returns the replies of the callouts that take the device for theirs. Each callout runs only
    /// when its reply is asked for.
    pub fn accepting_callouts(
        &self,
        call: &CalloutInvocation<'_>,
    ) -> impl Iterator<Item = CalloutOutput> {
        self.paths("callouts").into_iter().filter_map(move |path| {
            let reply = self
                .run(&path, call)
                .map_err(|error| debug(format!("cannot run {path:?}: {error}")))
                .ok()?;
            if reply.status.is_none() {
                warn(format!(
                    "callout script {path:?} was terminated by a signal"
                ));
            }
            (reply.status? != EXIT_NOT_HANDLED).then_some(reply)
        })
    }

    /// Returns the first callout that says what it can do for this type of device. It is preferred
    /// to any older one.
    pub fn declared_callout(&self, device: &Mdev) -> Option<CalloutScript> {
        let key = (device.parent.clone(), device.mdev_type.clone());
        self.declared_cache
            .borrow_mut()
            .entry(key)
            .or_insert_with(|| self.negotiate(device))
            .clone()
    }

    fn negotiate(&self, device: &Mdev) -> Option<CalloutScript> {
        #[derive(Deserialize)]
        struct CalloutCapabilitiesReply {
            supports: CalloutCapabilities,
        }
        let input = &json!({"provides": CalloutCapabilities::all()}).to_string();
        let call = CalloutInvocation {
            device,
            event: CalloutEvent::Get,
            action: CalloutAction::Capabilities,
            state: CalloutActionOutcome::None,
            input,
        };
        let (CalloutCapabilitiesReply { supports }, reply) = self
            .accepting_callouts(&call)
            .find_map(|reply| Some((reply.json().ok()?, reply)))?;
        reply.relay_stderr();
        let path = reply.path;
        if supports.actions.contains(&CalloutAction::Unknown) {
            warn(format!(
                "Callout script {path:?} provides unknown Action type"
            ));
        }
        if supports.events.contains(&CalloutEvent::Unknown) {
            warn(format!(
                "Callout script {path:?} provides unknown Event type"
            ));
        }
        Some(CalloutScript { path, supports })
    }

    pub fn notify(&self, device: &Mdev, action: CalloutAction, state: CalloutActionOutcome) {
        let call = CalloutInvocation {
            device,
            event: CalloutEvent::Notify,
            action,
            state,
            input: "",
        };
        for path in self.paths("notifiers") {
            _ = self.run(&path, &call);
        }
    }
}
