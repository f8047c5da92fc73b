//! `top`, in a terminal and without one.

use std::fs::File;
use std::io::{Read, Write};
use std::process::Child;
use std::sync::{Arc, Mutex};

use nix::pty::{Winsize, openpty};
use nix::sys::signal::Signal;
use nix::sys::termios::{LocalFlags, tcgetattr};
use serde_json::json;

use crate::harness::{BINARY, Host, finish, signal};
use crate::http::eventually;

struct Terminal {
    keys: File,
    screen: Arc<Mutex<vt100::Parser>>,
    child: Option<Child>,
}

impl Terminal {
    fn with_top(host: &Host, rows: u16, columns: u16) -> Self {
        let pair = openpty(
            &Winsize {
                ws_row: rows,
                ws_col: columns,
                ws_xpixel: 0,
                ws_ypixel: 0,
            },
            None,
        )
        .unwrap();
        // In a session of its own, so that the terminal that it finds is this one.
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
            .stdin(pair.slave.try_clone().unwrap())
            .stdout(pair.slave)
            .spawn()
            .unwrap();
        let (keys, screen) = (
            File::from(pair.master),
            Arc::new(Mutex::new(vt100::Parser::new(
                rows.try_into().unwrap(),
                columns.try_into().unwrap(),
                0,
            ))),
        );
        let (mut output, shared, mut bytes) =
            (keys.try_clone().unwrap(), screen.clone(), [0; 4096]);
        std::thread::spawn(move || {
            while let Ok(count @ 1..) = output.read(&mut bytes) {
                shared.lock().unwrap().process(&bytes[..count]);
            }
        });
        Self {
            keys,
            screen,
            child: Some(child),
        }
    }

    #[track_caller]
    fn shows(&self, parts: &[&str]) -> String {
        eventually(|| {
            let text = self.screen.lock().unwrap().screen().contents();
            if parts.iter().all(|part| text.contains(part)) {
                Ok(text)
            } else {
                Err(text)
            }
        })
    }

    #[track_caller]
    fn ends_as_it_was(mut self) {
        finish(self.child.take().unwrap(), "top".into()).exits(0);
        assert!(
            tcgetattr(&self.keys)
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

impl Drop for Terminal {
    fn drop(&mut self) {
        self.child
            .iter_mut()
            .for_each(|child| _ = (child.kill(), child.wait()));
    }
}

#[test]
fn it_follows_guests_and_their_load_until_q() {
    let host = Host::reference();
    let mut terminal = Terminal::with_top(&host, 24, 80);
    terminal.shows(&[
        "gpu01  2 GPUs: 2 converged",
        "│ 2g.20gb",
        "─┐",
        "4 idle vGPUs",
        "2 idle vGPUs",
    ]);
    host.ok("sim start-guest render-1 --vgpu 0000:65:00.4");
    host.ok("sim load-guest render-1 --percent 35 --framebuffer-mib 3584 --unlicensed");
    terminal.shows(&[
        "0000:65:00.4  A100D-40C  ████░░░░░░  35%  3.5/40  restricted  render-1",
        "1 idle vGPU",
    ]);
    terminal.keys.write_all(b"q").unwrap();
    terminal.ends_as_it_was();
}

#[test]
fn it_scrolls_and_answers_keys_while_a_gpu_does_not() {
    let host = Host::reference();
    let mut terminal = Terminal::with_top(&host, 8, 40);
    assert!(
        !terminal
            .shows(&["0000:17:00.0", "4 idle vGPUs"])
            .contains("0000:65:00.0")
    );
    host.ok("sim fault delay 1h query");
    terminal.shows(&["2 s ago"]);
    terminal.keys.write_all(b"G").unwrap();
    terminal.shows(&["0000:65:00.0", "2 idle vGPUs"]);
    signal(terminal.child.as_ref().unwrap().id(), Signal::SIGTERM);
    terminal.ends_as_it_was();
}

#[test]
fn without_a_terminal_it_prints_one_frame_and_a_name_stays_text() {
    let host = Host::reference();
    let name = "a\"b\nc";
    crate::harness::run(
        host.command("sim start-guest --vgpu 0000:65:00.5")
            .arg(name),
    )
    .exits(0);
    crate::harness::run(host.command("sim load-guest --percent 80").arg(name)).exits(0);
    host.ok("top").prints("80%  0.0/40  licensed  a\"b\\nc\n");
    let gpus = host.json("top", 0)["gpus"].take();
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
        .says("from 100ms to 1h");
}
