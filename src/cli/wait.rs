//! Waits for a request or a drain, for a limited time if the user says so.

use std::time::{Duration, Instant};

use clap::Args;
use vgpuctl_core::model::{Problem, ProblemCode, format_duration};

use super::times::parse_duration;

#[derive(Args, Clone, Copy)]
pub struct TimeoutOption {
    /// Stop waiting after this time, such as 30m, and exit with 1 [default: never]
    #[arg(long, value_name = "TIME", value_parser = parse_duration)]
    pub timeout: Option<Duration>,
}

impl TimeoutOption {
    /// Gives a test of whether the time, counted from now, is over.
    pub fn start(self) -> impl Fn() -> bool {
        let began = Instant::now();
        move || {
            self.timeout
                .is_some_and(|timeout| began.elapsed() >= timeout)
        }
    }

    /// `state` says what is still the case, as in "request 7 is queued".
    pub fn problem(self, state: &str) -> Problem {
        let time = format_duration(self.timeout.unwrap_or_default());
        Problem::failed(
            ProblemCode::WaitTimedOut,
            format!("after {time}, {state}"),
            "nothing was undone; wait again",
        )
    }
}
