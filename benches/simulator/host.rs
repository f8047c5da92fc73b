//! A simulated host under the release binary.

use std::process::{Command, Stdio};
use std::time::Instant;

use tempfile::TempDir;

/// `make bench` builds this binary. The one that Cargo gives a benchmark has the test profile.
const BINARY: &str = concat!(env!("CARGO_TARGET_TMPDIR"), "/../release/vgpuctl");

pub struct BenchmarkHost {
    pub dir: TempDir,
}

pub fn config(body: &str) -> String {
    format!("[[vgpu_definitions]]\nmatch = {{ model = '*' }}\n{body}\n")
}

impl BenchmarkHost {
    /// Builds a host, and brings each GPU to the layout that `body` asks for.
    pub fn new(model: &str, gpus: usize, body: &str) -> Self {
        let dir = tempfile::tempdir_in("/dev/shm")
            .or_else(|_| tempfile::tempdir())
            .unwrap();
        let host = Self { dir };
        let cards = (1..=gpus).map(|bus| format!("--gpu={model}@0000:{bus:02x}:00.0"));
        assert!(
            host.command(&["sim", "init"])
                .args(cards)
                .status()
                .unwrap()
                .success()
        );
        host.configure(body);
        host.time(&["apply"]);
        host
    }

    pub fn configure(&self, body: &str) {
        std::fs::write(
            self.dir.path().join("etc/vgpuctl/config.toml"),
            config(body),
        )
        .unwrap();
    }

    pub fn command(&self, arguments: &[&str]) -> Command {
        let mut command = Command::new(BINARY);
        command
            .arg("--sim")
            .arg(self.dir.path())
            .args(arguments)
            .stdout(Stdio::null())
            .stderr(Stdio::null());
        command
    }

    /// Runs a command that must succeed, and gives the seconds that it takes.
    pub fn time(&self, arguments: &[&str]) -> f64 {
        let began = Instant::now();
        assert!(
            self.command(arguments).status().unwrap().success(),
            "{arguments:?}"
        );
        began.elapsed().as_secs_f64()
    }

    /// Gives the command's peak resident memory, in MiB. It runs under `time`, since the figure of
    /// a direct child would include this process's memory.
    pub fn peak_memory(&self, verb: &str) -> f64 {
        let mut timed = Command::new("/usr/bin/time");
        let output = timed
            .args(["--format=%M", BINARY, verb, "--sim"])
            .arg(self.dir.path())
            .output()
            .unwrap();
        assert!(output.status.success());
        String::from_utf8_lossy(&output.stderr)
            .lines()
            .last()
            .unwrap()
            .parse::<f64>()
            .unwrap()
            / 1024.0
    }

    /// Gives the first GPU's entry in `types --json`.
    pub fn offered_types(&self) -> serde_json::Value {
        let listed = self
            .command(&["types", "--json"])
            .stdout(Stdio::piped())
            .output()
            .unwrap()
            .stdout;
        serde_json::from_slice::<serde_json::Value>(&listed).unwrap()["gpus"][0].take()
    }
}
