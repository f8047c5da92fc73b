//! Runs the host's programs under a deadline, so that none of them can freeze the daemon.

use std::collections::BTreeMap;
use std::io;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use crate::{Host, ProgramOutput};

/// The deadline is twice the time that the MPS unit may take to start, which is the longest task
/// that is waited for.
pub const PROGRAM_DEADLINE: Duration = Duration::from_secs(30);
/// A program that missed its deadline is not run for this long. Otherwise each call would cost a
/// deadline, and might leave one more process stuck in the driver.
pub const RETRY_DELAY: Duration = Duration::from_secs(120);

/// The programs that have missed their deadline, each with the time at which it may be run again.
#[derive(Clone, Default)]
pub struct HungPrograms(Arc<Mutex<BTreeMap<String, Duration>>>);

impl HungPrograms {
    fn lock(&self) -> MutexGuard<'_, BTreeMap<String, Duration>> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl Host {
    /// Runs a program by its absolute path. The error is `TimedOut` if it hangs, or hung a moment
    /// ago.
    pub fn run(&self, path: &str, arguments: &[&str]) -> io::Result<ProgramOutput> {
        let hung = || {
            let limit = humantime::format_duration(PROGRAM_DEADLINE);
            io::Error::new(
                io::ErrorKind::TimedOut,
                format!("it hangs, and was killed after {limit}"),
            )
        };
        let retry_at = self.hung_programs.lock().get(path).copied();
        if retry_at.is_some_and(|time| self.kernel.now() < time) {
            return Err(hung());
        }
        match self.programs.run(path, arguments, PROGRAM_DEADLINE) {
            Err(error) if error.kind() == io::ErrorKind::TimedOut => {
                self.hung_programs
                    .lock()
                    .insert(path.to_owned(), self.kernel.now() + RETRY_DELAY);
                Err(hung())
            }
            other => other,
        }
    }
}

#[cfg(test)]
mod tests {
    use std::path::Path;

    use super::*;

    #[test]
    fn a_real_program_is_killed_at_its_limit_and_is_not_waited_for_through_its_children() {
        let programs = Host::linux(Path::new("/")).programs;
        let hung = programs.run(
            "/bin/sh",
            &["-c", "sleep 100000"],
            Duration::from_millis(50),
        );
        assert_eq!(
            hung.err().map(|error| error.kind()),
            Some(io::ErrorKind::TimedOut)
        );
        // The child keeps the output open until the test has ended it.
        let output = programs
            .run("/bin/sh", &["-c", "sleep 100000 & echo $!"], Duration::MAX)
            .unwrap();
        let child = nix::unistd::Pid::from_raw(output.text.trim().parse().unwrap());
        nix::sys::signal::kill(child, nix::sys::signal::Signal::SIGKILL).unwrap();
    }
}
