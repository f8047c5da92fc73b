//! Runs the binary against a host in a temporary directory.

use std::collections::BTreeMap;
use std::fs;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, ExitStatus, Stdio};
use std::sync::mpsc;
use std::time::Duration;

use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;
use serde_json::Value;
use tempfile::TempDir;

pub const BINARY: &str = env!("CARGO_BIN_EXE_vgpuctl");
pub const REFERENCE: &str = include_str!("../../config/reference.toml");
pub const MIG_GPU: &str = "0000:17:00.0";
pub const SLICED_GPU: &str = "0000:65:00.0";

/// Only turns a hang into a failure; nothing should come near it.
pub const DEADLINE: Duration = Duration::from_secs(120);

/// Commands run in the temporary directory, and the host is `host` within it.
pub struct Host {
    scratch: TempDir,
    flag: &'static str,
}

impl Host {
    /// An empty directory for `--sim` or `--root`.
    pub fn bare(flag: &'static str) -> Self {
        let scratch = TempDir::new().unwrap();
        fs::create_dir(scratch.path().join("host")).unwrap();
        Self { scratch, flag }
    }

    pub fn simulated(init_arguments: &str) -> Self {
        let host = Self::bare("--sim");
        host.ok(&format!("sim init {init_arguments}"));
        host
    }

    /// A simulated host with this config applied.
    pub fn converged(init_arguments: &str, config: &str) -> Self {
        let host = Self::simulated(init_arguments);
        host.configure(config);
        host.ok("apply");
        host
    }

    pub fn reference() -> Self {
        Self::converged("", REFERENCE)
    }

    pub fn path(&self, relative: &str) -> PathBuf {
        self.scratch.path().join("host").join(relative)
    }

    pub fn write(&self, relative: &str, content: impl AsRef<[u8]>) {
        let path = self.path(relative);
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        fs::write(path, content).unwrap();
    }

    /// Leaves each stored file, bar the databases, with nothing to be mended from.
    pub fn lose_copies(&self) {
        for dir in [
            "var/lib/vgpuctl/copies.v1",
            "run/vgpuctl/copies.v1",
            "run/vgpuctl/run-copies.v1",
        ] {
            _ = fs::remove_dir_all(self.path(dir));
        }
    }

    pub fn lose_databases(&self) {
        for path in [
            "var/lib/vgpuctl/vgpuctl.db",
            "var/lib/vgpuctl/pools.db",
            "run/vgpuctl/pools.db",
        ] {
            _ = fs::remove_file(self.path(path));
        }
    }

    pub fn configure(&self, config: &str) {
        self.write("etc/vgpuctl/config.toml", config);
    }

    /// Any program, in the temporary directory and with no word from the environment on colour.
    pub fn program(&self, name: &str) -> Command {
        let mut command = Command::new(name);
        command
            .current_dir(self.scratch.path())
            .env("TERM", "xterm");
        command
            .env_remove("NO_COLOR")
            .env_remove("CLICOLOR")
            .env_remove("CLICOLOR_FORCE");
        command
            .stdin(Stdio::null())
            .stdout(Stdio::piped())
            .stderr(Stdio::piped());
        command
    }

    /// The arguments are split at spaces.
    pub fn command(&self, arguments: &str) -> Command {
        let mut command = self.program(BINARY);
        command
            .args([self.flag, "host"])
            .args(arguments.split_whitespace());
        command
    }

    pub fn run(&self, arguments: &str) -> Ran {
        run(&mut self.command(arguments))
    }

    /// With no cloud and no proxy of the developer's in sight.
    pub fn nova_check_command(&self, arguments: &str) -> Command {
        let mut command = self.command(&format!("nova check {arguments}"));
        command.env_clear();
        command
    }

    pub fn nova_check(&self, arguments: &str) -> Ran {
        run(&mut self.nova_check_command(arguments))
    }

    #[track_caller]
    pub fn ok(&self, arguments: &str) -> Ran {
        self.run(arguments).exits(0)
    }

    #[track_caller]
    pub fn json(&self, arguments: &str, status: i32) -> Value {
        self.run(&format!("--json {arguments}"))
            .exits(status)
            .json()
    }

    /// The simulator's own record of the writes that reached its driver.
    pub fn driver_log(&self) -> Value {
        self.json("sim log", 0)["changes"].take()
    }

    #[track_caller]
    pub fn assert_no_harm(&self) {
        assert_eq!(self.json("sim log", 0)["harm"], serde_json::json!([]));
    }

    /// Every path under the host, with the content of those that are regular files.
    pub fn files(&self) -> BTreeMap<PathBuf, String> {
        let (mut found, mut dirs) = (BTreeMap::new(), vec![self.path("")]);
        while let Some(dir) = dirs.pop() {
            for entry in fs::read_dir(dir).unwrap().map(Result::unwrap) {
                let (path, kind) = (entry.path(), entry.file_type().unwrap());
                let content = if kind.is_file() {
                    fs::read(&path).unwrap()
                } else {
                    Vec::new()
                };
                dirs.extend(kind.is_dir().then(|| path.clone()));
                found.insert(path, String::from_utf8_lossy(&content).into_owned());
            }
        }
        found
    }
}

/// A command that has ended.
pub struct Ran {
    command: String,
    pub status: ExitStatus,
    pub stdout: String,
    pub stderr: String,
}

pub fn signal(pid: u32, signal: Signal) {
    kill(Pid::from_raw(pid.try_into().unwrap()), signal).unwrap();
}

pub fn run(command: &mut Command) -> Ran {
    let child = command
        .spawn()
        .unwrap_or_else(|error| panic!("cannot start {command:?}: {error}"));
    finish(child, format!("{command:?}"))
}

pub fn finish(child: Child, command: String) -> Ran {
    let (pid, (sender, ended)) = (child.id(), mpsc::channel());
    std::thread::spawn(move || sender.send(child.wait_with_output().unwrap()));
    let Ok(output) = ended.recv_timeout(DEADLINE) else {
        signal(pid, Signal::SIGKILL);
        panic!("{command} did not end");
    };
    let text = |bytes| String::from_utf8(bytes).unwrap();
    Ran {
        command,
        status: output.status,
        stdout: text(output.stdout),
        stderr: text(output.stderr),
    }
}

impl std::fmt::Display for Ran {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let Self {
            command,
            status,
            stdout,
            stderr,
        } = self;
        write!(
            f,
            "{command}\n{status}\n-- stdout\n{stdout}-- stderr\n{stderr}"
        )
    }
}

impl Ran {
    #[track_caller]
    pub fn exits(self, status: i32) -> Self {
        assert_eq!(self.status.code(), Some(status), "{self}");
        self
    }

    /// Finds the text on stdout.
    #[track_caller]
    pub fn prints(self, text: &str) -> Self {
        assert!(self.stdout.contains(text), "stdout lacks:\n{text}\n{self}");
        self
    }

    /// Finds the text on stderr.
    #[track_caller]
    pub fn says(self, text: &str) -> Self {
        assert!(self.stderr.contains(text), "stderr lacks:\n{text}\n{self}");
        self
    }

    /// Fails unless stdout is exactly one document.
    #[track_caller]
    pub fn json(&self) -> Value {
        serde_json::from_str(&self.stdout).unwrap_or_else(|error| panic!("{error}: {self}"))
    }
}

#[track_caller]
pub fn items(array: &Value) -> &[Value] {
    array
        .as_array()
        .unwrap_or_else(|| panic!("{array} is not an array"))
}

/// One text field of each element.
#[track_caller]
pub fn each<'a>(array: &'a Value, key: &str) -> Vec<&'a str> {
    let field = |item: &'a Value| {
        item[key]
            .as_str()
            .unwrap_or_else(|| panic!("{item} has no text {key}"))
    };
    items(array).iter().map(field).collect()
}

pub fn states(report: &Value) -> Vec<&str> {
    each(&report["gpus"], "state")
}

/// Of the problems at the top, and then of each GPU's.
pub fn codes(report: &Value) -> Vec<&str> {
    let gpus = report["gpus"].as_array().into_iter().flatten();
    [report]
        .into_iter()
        .chain(gpus)
        .flat_map(|part| each(&part["problems"], "code"))
        .collect()
}

pub fn definition(address: &str, body: &str) -> String {
    format!("[[vgpu_definitions]]\npci_address = \"{address}\"\n{body}\n")
}

/// The reference layout with another type on the time-sliced GPU.
pub fn retyped(to: &str) -> String {
    assert!(REFERENCE.contains("nvidia-697"));
    REFERENCE.replace("nvidia-697", to)
}

pub fn checkout() -> &'static Path {
    Path::new(env!("CARGO_MANIFEST_DIR"))
}
