//! A daemon that a test has started.

use std::io::{BufRead, BufReader};
use std::process::{Child, Command};
use std::sync::mpsc::{self, Receiver};
use std::time::Instant;

use nix::sys::signal::Signal;

use crate::harness::{DEADLINE, Host, Ran, finish, signal};

pub const CONVERGED: &str = "2 GPUs: 2 converged";

pub struct Daemon {
    child: Option<Child>,
    log: Receiver<String>,
}

impl Daemon {
    /// Returns once it has logged a line with this text.
    pub fn start(host: &Host, arguments: &str, ready: &str) -> Self {
        Self::spawn(&mut host.command(&format!("daemon {arguments}")), ready)
    }

    pub fn spawn(command: &mut Command, ready: &str) -> Self {
        let mut child = command.spawn().unwrap();
        let (stderr, (sender, log)) = (
            BufReader::new(child.stderr.take().unwrap()),
            mpsc::channel(),
        );
        std::thread::spawn(move || {
            stderr
                .lines()
                .map_while(Result::ok)
                .try_for_each(|line| sender.send(line))
        });
        let daemon = Self {
            child: Some(child),
            log,
        };
        daemon.logs(ready);
        daemon
    }

    /// Waits for the next line with this text, and gives all up to its end.
    #[track_caller]
    pub fn logs(&self, text: &str) -> String {
        let (due, mut seen) = (Instant::now() + DEADLINE, String::new());
        while !seen.contains(text) {
            match self
                .log
                .recv_timeout(due.saturating_duration_since(Instant::now()))
            {
                Ok(line) => seen += &(line + "\n"),
                Err(error) => panic!("the daemon did not log {text:?} ({error}), but:\n{seen}"),
            }
        }
        assert!(!seen.contains('\x1b'), "colour in a pipe:\n{seen}");
        seen
    }

    pub fn reload(&self) {
        signal(self.child.as_ref().unwrap().id(), Signal::SIGHUP);
    }

    pub fn stop(mut self, with: Signal) -> Ran {
        let child = self.child.take().unwrap();
        signal(child.id(), with);
        finish(child, "the daemon".into())
    }
}

impl Drop for Daemon {
    fn drop(&mut self) {
        if let Some(child) = &mut self.child {
            _ = child.kill();
            _ = child.wait();
        }
    }
}
