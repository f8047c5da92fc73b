//! A simulated host under the release binary.

use std::process::{Command, Stdio};
use std::time::Instant;

use tempfile::TempDir;

/// `make bench` builds it. Cargo's own for a benchmark would be the test profile's.
const BINARY: &str = concat!(env!("CARGO_TARGET_TMPDIR"), "/../release/vgpuctl");

pub struct Host(pub TempDir);

pub fn config(body: &str) -> String {
    format!("[[vgpu_definitions]]\nmatch = {{ model = '*' }}\n{body}\n")
}

impl Host {
    /// Each GPU is at the layout that `body` asks for.
    pub fn new(model: &str, gpus: usize, body: &str) -> Self {
        let host = Self(
            tempfile::tempdir_in("/dev/shm")
                .or_else(|_| tempfile::tempdir())
                .unwrap(),
        );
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
        std::fs::write(self.0.path().join("etc/vgpuctl/config.toml"), config(body)).unwrap();
    }

    pub fn command(&self, arguments: &[&str]) -> Command {
        let mut command = Command::new(BINARY);
        command
            .arg("--sim")
            .arg(self.0.path())
            .args(arguments)
            .stdout(Stdio::null())
            .stderr(Stdio::null());
        command
    }

    /// In seconds. It must succeed.
    pub fn time(&self, arguments: &[&str]) -> f64 {
        let began = Instant::now();
        assert!(
            self.command(arguments).status().unwrap().success(),
            "{arguments:?}"
        );
        began.elapsed().as_secs_f64()
    }

    /// The most that it has resident, in MiB. A child of this process would count ours too.
    pub fn peak_memory(&self, verb: &str) -> f64 {
        let mut timed = Command::new("/usr/bin/time");
        let ran = timed
            .args(["--format=%M", BINARY, verb, "--sim"])
            .arg(self.0.path())
            .output()
            .unwrap();
        assert!(ran.status.success());
        String::from_utf8_lossy(&ran.stderr)
            .lines()
            .last()
            .unwrap()
            .parse::<f64>()
            .unwrap()
            / 1024.0
    }

    /// What the first GPU offers, as `types --json` has it.
    pub fn offer(&self) -> serde_json::Value {
        let listed = self
            .command(&["types", "--json"])
            .stdout(Stdio::piped())
            .output()
            .unwrap()
            .stdout;
        serde_json::from_slice::<serde_json::Value>(&listed).unwrap()["gpus"][0].take()
    }
}
