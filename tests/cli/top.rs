//! Tests of `top`, in a terminal and without one.

use std::fs::File;
use std::io::{Read, Write};
use std::process::Child;
use std::sync::{Arc, Mutex};

use nix::pty::{Winsize, openpty};
use nix::sys::signal::Signal;
use nix::sys::termios::{LocalFlags, tcgetattr};
use serde_json::json;

use crate::harness::{BINARY, TestHost, run, send_signal, wait_for_output};
use crate::http::eventually;

/// A pseudo-terminal in which `top` runs, with the screen that its output draws.
struct TopTerminal {
    keyboard: File,
    screen: Arc<Mutex<vt100::Parser>>,
    child: Option<Child>,
}

impl TopTerminal {
    fn start(host: &TestHost, rows: u16, columns: u16) -> Self {
        let size = Winsize {
            ws_row: rows,
            ws_col: columns,
            ws_xpixel: 0,
            ws_ypixel: 0,
        };
        let pty = openpty(&size, None).unwrap();
        // `top` runs in a session of its own, so that this terminal is its controlling terminal.
        let mut command = host.program("setsid");
        command.args([
            "--ctty",
            BINARY,
            "--sim",
            "host",
            "top",
            "--interval",
            "100ms",
        ]);
        let child = command
            .stdin(pty.slave.try_clone().unwrap())
            .stdout(pty.slave)
            .spawn()
            .unwrap();
        let keyboard = File::from(pty.master);
        let parser = vt100::Parser::new(rows.try_into().unwrap(), columns.try_into().unwrap(), 0);
        let screen = Arc::new(Mutex::new(parser));
        let mut output = keyboard.try_clone().unwrap();
        let shared_screen = screen.clone();
        let mut bytes = [0; 4096];
        std::thread::spawn(move || {
            while let Ok(count @ 1..) = output.read(&mut bytes) {
                shared_screen.lock().unwrap().process(&bytes[..count]);
            }
        });
        Self {
            keyboard,
            screen,
            child: Some(child),
        }
    }

    /// Waits until the screen contains all of these texts, and returns its contents.
    #[track_caller]
    fn wait_for_screen(&self, parts: &[&str]) -> String {
        eventually(|| {
            let text = self.screen.lock().unwrap().screen().contents();
            if parts.iter().all(|part| text.contains(part)) {
                Ok(text)
            } else {
                Err(text)
            }
        })
    }

    /// Asserts that `top` exits with 0, and restores the terminal's modes and its main screen.
    #[track_caller]
    fn assert_clean_exit(mut self) {
        wait_for_output(self.child.take().unwrap(), "top".into()).exits(0);
        assert!(
            tcgetattr(&self.keyboard)
                .unwrap()
                .local_flags
                .contains(LocalFlags::ECHO | LocalFlags::ICANON)
        );
        eventually(|| {
            if self.screen.lock().unwrap().screen().alternate_screen() {
                Err("its own screen")
            } else {
                Ok(())
            }
        });
    }
}

impl Drop for TopTerminal {
    fn drop(&mut self) {
        if let Some(child) = &mut self.child {
            _ = child.kill();
            _ = child.wait();
        }
    }
}

#[test]
fn top_follows_guests_and_their_load_until_q() {
    let host = TestHost::with_reference_layout();
    let mut terminal = TopTerminal::start(&host, 24, 80);
    terminal.wait_for_screen(&[
        "gpu01  2 GPUs: 2 converged",
        "│ 2g.20gb",
        "─┐",
        "4 idle vGPUs",
        "2 idle vGPUs",
    ]);
    host.run_ok("sim start-guest render-1 --vgpu 0000:65:00.4");
    host.run_ok("sim load-guest render-1 --percent 35 --framebuffer-mib 3584 --unlicensed");
    terminal.wait_for_screen(&[
        "0000:65:00.4  A100D-40C  ████░░░░░░  35%  3.5/40  restricted  render-1",
        "1 idle vGPU",
    ]);
    terminal.keyboard.write_all(b"q").unwrap();
    terminal.assert_clean_exit();
}

#[test]
fn top_scrolls_and_answers_keys_while_a_gpu_does_not_answer() {
    let host = TestHost::with_reference_layout();
    let mut terminal = TopTerminal::start(&host, 8, 40);
    assert!(
        !terminal
            .wait_for_screen(&["0000:17:00.0", "4 idle vGPUs"])
            .contains("0000:65:00.0")
    );
    host.run_ok("sim fault delay 1h query");
    terminal.wait_for_screen(&["2 s ago"]);
    terminal.keyboard.write_all(b"G").unwrap();
    terminal.wait_for_screen(&["0000:65:00.0", "2 idle vGPUs"]);
    send_signal(terminal.child.as_ref().unwrap().id(), Signal::SIGTERM);
    terminal.assert_clean_exit();
}

#[test]
fn without_a_terminal_top_prints_one_frame_and_escapes_a_name() {
    let host = TestHost::with_reference_layout();
    let name = "a\"b\nc";
    run(host
        .command("sim start-guest --vgpu 0000:65:00.5")
        .arg(name))
    .exits(0);
    run(host.command("sim load-guest --percent 80").arg(name)).exits(0);
    host.run_ok("top")
        .stdout_has("80%  0.0/40  licensed  a\"b\\nc\n");
    let gpus = host.run_json("top", 0)["gpus"].take();
    assert_eq!(
        (
            &gpus[0]["utilization_percent"],
            &gpus[1]["utilization_percent"]
        ),
        (&json!(null), &json!(80))
    );
    assert_eq!(
        (
            &gpus[1]["vgpus"][0]["license"],
            &gpus[1]["vgpus"][1]["utilization_percent"]["sm"]
        ),
        (&json!(null), &json!(80))
    );
    host.run("top --interval 0")
        .exits(2)
        .stderr_has("from 100ms to 1h");
}
