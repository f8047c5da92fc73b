//! The kernel's files, and running a program. The third seam is in `nvml`.

use std::io;
use std::time::{Duration, SystemTime};

/// `/sys`, `/proc` and `/dev`, by their absolute paths, and the clock that waits are measured on.
pub trait Kernel: Send + Sync {
    /// Reads a small file. One that is too large is an error, and is never cut short.
    fn read(&self, path: &str) -> io::Result<String>;
    /// Shows `visit` each line of a file that may be of any length, such as a mount table.
    fn read_lines(&self, path: &str, visit: &mut dyn FnMut(&str)) -> io::Result<()> {
        self.read(path)?.lines().for_each(visit);
        Ok(())
    }
    /// One `write` call on a file that already exists.
    fn write(&self, path: &str, text: &str) -> io::Result<()>;
    fn list(&self, path: &str) -> io::Result<Vec<String>>;
    fn read_link(&self, path: &str) -> io::Result<String>;
    fn exists(&self, path: &str) -> bool;
    /// The major and the minor number of a character device's node.
    fn device_numbers(&self, path: &str) -> io::Result<(u32, u32)>;
    /// Keeps a VFIO group open until the result is dropped. EBUSY means that a device in it is held.
    fn open_group(&self, path: &str) -> io::Result<Box<dyn Send>>;
    /// Shows `visit` each record that the kernel's log still has, as `/dev/kmsg` gives it.
    fn read_log(&self, visit: &mut dyn FnMut(&str)) -> io::Result<()>;
    /// A steady clock for one process's waits.
    fn now(&self) -> Duration;
    /// The time since boot, which every process sees alike. Setting the time of day does not move it.
    fn uptime(&self) -> Duration {
        super::real_uptime()
    }
    /// A text that differs from one boot to the next.
    fn boot_id(&self) -> String {
        super::real_boot_id()
    }
    /// The time of day. It can jump, so it is for showing a time and never for measuring one.
    fn date(&self) -> SystemTime {
        SystemTime::now()
    }
    fn pause(&self, duration: Duration);
}

pub trait Programs: Send + Sync {
    fn is_installed(&self, path: &str) -> bool;
    /// Runs a program by its absolute path, with no shell. At the limit it is killed, and the error is
    /// `TimedOut`. Callers use [`super::Host::run`], which chooses the limit.
    fn run(&self, path: &str, arguments: &[&str], limit: Duration) -> io::Result<ProgramOutput>;
    /// Runs a command from the config. At the limit it is killed, and the error is `TimedOut`.
    fn run_command(
        &self,
        words: &[String],
        variables: &[(&str, String)],
        limit: Duration,
    ) -> io::Result<ProgramOutput>;
}

pub struct ProgramOutput {
    pub success: bool,
    /// The end of what it wrote to standard output and standard error.
    pub text: String,
}

/// Where a program that failed usually says why.
pub fn last_line(text: &str) -> &str {
    text.lines()
        .rev()
        .map(str::trim)
        .find(|line| !line.is_empty())
        .unwrap_or("nothing")
}

/// Of a command from the config that was given `limit`. It reads on from the command's name.
pub fn why_failed(ran: io::Result<ProgramOutput>, limit: Duration) -> Option<String> {
    Some(match ran {
        Ok(output) if output.success => return None,
        Ok(output) => {
            format!(
                "failed, and said: {}",
                last_line(&output.text)
                    .chars()
                    .take(1024)
                    .collect::<String>()
            )
        }
        Err(error) if error.kind() == io::ErrorKind::TimedOut => {
            format!("was killed after {}", humantime::format_duration(limit))
        }
        Err(error) => format!("cannot be run: {error}"),
    })
}
