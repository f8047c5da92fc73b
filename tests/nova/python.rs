//! Runs the Python programs beside this file, each in the environment of a Nova release.

use std::ffi::OsStr;
use std::io::{BufRead, BufReader, Write};
use std::path::Path;
use std::process::{Child, ChildStdout, Command, Stdio};

use serde_json::{Value, json};

use crate::harness::{BINARY, TestHost, repository_root};

pub const NOVA_CONF: &str = "etc/nova/nova.conf";
pub const PROVIDER_YAML: &str = "etc/nova/provider_config/vgpuctl.yaml";

/// Gives the config table that makes vgpuctl write both of Nova's files.
pub fn nova_files_config() -> String {
    format!("[nova]\nconfig_file = '/{NOVA_CONF}'\nprovider_config_file = '/{PROVIDER_YAML}'\n")
}

/// A Python program that answers in lines of JSON. It ends when its standard input is closed.
pub struct PythonProcess {
    child: Child,
    answers: BufReader<ChildStdout>,
}

impl PythonProcess {
    pub fn start(release: u32, script: &str, arguments: &[&OsStr]) -> Self {
        let environments =
            std::env::var_os("VGPUCTL_TEST_NOVA").expect("run these tests with `make test-nova`");
        let mut command =
            Command::new(Path::new(&environments).join(format!("{release}/bin/python")));
        // An empty environment keeps the developer's proxy and cloud out of the test.
        command
            .env_clear()
            .env("PATH", "/usr/bin:/bin")
            .env("PYTHONDONTWRITEBYTECODE", "1");
        command
            .arg(repository_root().join("tests/nova").join(script))
            .args(arguments);
        let mut child = command
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .spawn()
            .unwrap();
        Self {
            answers: BufReader::new(child.stdout.take().unwrap()),
            child,
        }
    }

    pub fn nova(release: u32) -> Self {
        Self::start(release, "ask_nova.py", &[])
    }

    pub fn answer(&mut self) -> Value {
        let mut line = String::new();
        self.answers.read_line(&mut line).unwrap();
        serde_json::from_str(&line).expect("the Python program has died")
    }

    /// Asks Nova a question, which is about nova-compute on this host unless `overrides` says
    /// otherwise. The answer has `error` if Nova raised an exception.
    pub fn try_ask(&mut self, host: &TestHost, overrides: &Value) -> Value {
        let mut question = json!({
            "vgpuctl": [BINARY, "--sim", host.path("")],
            "node": "gpu01",
            "arguments": ["--config-file", host.path(NOVA_CONF)],
            "provider_config": host.path(PROVIDER_YAML).parent(),
        });
        question
            .as_object_mut()
            .unwrap()
            .extend(overrides.as_object().unwrap().clone());
        writeln!(self.child.stdin.as_mut().unwrap(), "{question}").unwrap();
        self.answer()
    }

    #[track_caller]
    pub fn ask(&mut self, host: &TestHost, overrides: &Value) -> Value {
        let answer = self.try_ask(host, overrides);
        assert!(
            answer["error"].is_null(),
            "{}",
            answer["error"].as_str().unwrap()
        );
        answer
    }
}

impl Drop for PythonProcess {
    fn drop(&mut self) {
        _ = self.child.wait();
    }
}
