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

use crate::device::Device;
use crate::messages::{debug, to_stderr, warn};

/// In the order of searching.
const DIRS: [&str; 2] = ["/usr/lib/mdevctl/scripts.d", "/etc/mdevctl.d/scripts.d"];
/// The exit status by which a callout says that the device is not of its type.
const NOT_MINE: i32 = 2;
/// On each of its two outputs.
const MAX_OUTPUT_BYTES: u64 = 1 << 20;

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Event {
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
pub enum Action {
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
pub enum State {
    None,
    Success,
    Failure,
}

/// An event, action or state as scripts are told it.
pub fn word(value: impl std::fmt::Debug) -> String {
    format!("{value:?}").to_lowercase()
}

/// The part of the protocol that one side speaks.
#[derive(Clone, Serialize, Deserialize)]
pub struct Capabilities {
    version: u32,
    pub actions: Vec<Action>,
    pub events: Vec<Event>,
}

impl Capabilities {
    pub fn all() -> Self {
        use Action::{Attributes, Capabilities, Define, Modify, Start, Stop, Undefine};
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
                Event::Pre,
                Event::Post,
                Event::Notify,
                Event::Get,
                Event::Live,
            ],
        }
    }
}

#[derive(Clone)]
pub struct Callout {
    pub path: PathBuf,
    pub supports: Capabilities,
}

pub struct Call<'a> {
    pub device: &'a Device,
    pub event: Event,
    pub action: Action,
    pub state: State,
    pub input: &'a str,
}

pub struct Reply {
    pub path: PathBuf,
    /// `None` if a signal ended the script.
    pub status: Option<i32>,
    pub stdout: String,
    stderr: String,
}

impl Reply {
    pub fn relay_stderr(&self) {
        if !self.stderr.is_empty() {
            to_stderr(format_args!(
                "{}: {}",
                self.path.file_name().unwrap_or_default().display(),
                self.stderr
            ));
        }
    }

    /// Some scripts end it as a C string.
    pub fn json<T: serde::de::DeserializeOwned>(&self) -> serde_json::Result<T> {
        serde_json::from_str(self.stdout.trim_end_matches('\0'))
    }
}

/// Closing the pipe ends a script that would write for ever.
fn take_output(pipe: Option<impl Read>) -> io::Result<Vec<u8>> {
    let mut bytes = Vec::new();
    pipe.map(|pipe| pipe.take(MAX_OUTPUT_BYTES + 1).read_to_end(&mut bytes))
        .transpose()?;
    Ok(bytes)
}

pub struct Scripts<'a> {
    host: &'a Host,
    simulated: bool,
    /// The answers of `declared`, by parent and type.
    known: RefCell<BTreeMap<(String, String), Option<Callout>>>,
}

impl<'a> Scripts<'a> {
    pub fn new(host: &'a Host, simulated: bool) -> Self {
        Self {
            host,
            simulated,
            known: RefCell::default(),
        }
    }

    fn paths(&self, kind: &str) -> Vec<PathBuf> {
        DIRS.iter()
            .flat_map(|dir| files::list(&self.host.root.path(dir).join(kind)).unwrap_or_default())
            .collect()
    }

    pub fn run(&self, path: &Path, call: &Call<'_>) -> io::Result<Reply> {
        let Device {
            uuid, parent, kind, ..
        } = call.device;
        let [event, action, state] = [word(call.event), word(call.action), word(call.state)];
        let uuid = uuid.to_string();
        let arguments = [
            "-t", kind, "-e", &event, "-a", &action, "-s", &state, "-u", &uuid, "-p", parent,
        ];
        let reply = |status, stdout: &[u8], stderr: &[u8]| {
            let [stdout, stderr] =
                [stdout, stderr].map(|bytes| String::from_utf8_lossy(bytes).into_owned());
            Reply {
                path: path.to_owned(),
                status,
                stdout,
                stderr,
            }
        };
        if self.simulated {
            // A script would act on the real host. The simulator only logs a command.
            let words: Vec<_> = [path.display().to_string()]
                .into_iter()
                .chain(arguments.map(Into::into))
                .collect();
            self.host
                .programs
                .run_command(&words, &[], Duration::ZERO)?;
            return Ok(reply(Some(NOT_MINE), b"", b""));
        }
        debug(format_args!("running {path:?} {}", arguments.join(" ")));
        let mut command = Command::new(path);
        command
            .args(arguments)
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .stderr(Stdio::piped());
        let mut child = command.spawn()?;
        let (stdin, stdout, stderr) =
            (child.stdin.take(), child.stdout.take(), child.stderr.take());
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
        let (status, [stdout, stderr]) = (child.wait()?, output?);
        if stdout.len().max(stderr.len()) as u64 > MAX_OUTPUT_BYTES {
            let complaint =
                format!("it printed more than {MAX_OUTPUT_BYTES} bytes; mend or remove it\n");
            return Ok(reply(Some(1), b"", complaint.as_bytes()));
        }
        Ok(reply(status.code(), &stdout, &stderr))
    }

    /// The replies of the callouts that take the device for theirs. Each runs only when its reply is asked for.
    pub fn volunteers(&self, call: &Call<'_>) -> impl Iterator<Item = Reply> {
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
            (reply.status? != NOT_MINE).then_some(reply)
        })
    }

    /// The first callout that says what it can do for this type of device. It is preferred to any older one.
    pub fn declared(&self, device: &Device) -> Option<Callout> {
        let key = (device.parent.clone(), device.kind.clone());
        self.known
            .borrow_mut()
            .entry(key)
            .or_insert_with(|| self.negotiate(device))
            .clone()
    }

    fn negotiate(&self, device: &Device) -> Option<Callout> {
        #[derive(Deserialize)]
        struct Answer {
            supports: Capabilities,
        }
        let input = &json!({"provides": Capabilities::all()}).to_string();
        let call = Call {
            device,
            event: Event::Get,
            action: Action::Capabilities,
            state: State::None,
            input,
        };
        let (Answer { supports }, reply) = self
            .volunteers(&call)
            .find_map(|reply| Some((reply.json().ok()?, reply)))?;
        reply.relay_stderr();
        let path = reply.path;
        if supports.actions.contains(&Action::Unknown) {
            warn(format!(
                "Callout script {path:?} provides unknown Action type"
            ));
        }
        if supports.events.contains(&Event::Unknown) {
            warn(format!(
                "Callout script {path:?} provides unknown Event type"
            ));
        }
        Some(Callout { path, supports })
    }

    pub fn notify(&self, device: &Device, action: Action, state: State) {
        for path in self.paths("notifiers") {
            _ = self.run(
                &path,
                &Call {
                    device,
                    event: Event::Notify,
                    action,
                    state,
                    input: "",
                },
            );
        }
    }
}
