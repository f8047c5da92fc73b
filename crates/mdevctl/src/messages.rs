//! Writes to stderr in mdevctl's forms: `Error: …`, and log lines that `MDEVCTL_LOG` filters.

use std::fmt::Display;
use std::io::Write;
use std::time::SystemTime;

use tracing::level_filters::LevelFilter;
use vgpuctl_core::model::{WallTime, escape_lines};

pub type MdevctlResult<T = ()> = Result<T, MdevctlError>;

#[derive(Debug)]
pub struct MdevctlError {
    pub message: String,
    cause: Option<String>,
}

impl MdevctlError {
    pub fn new(message: impl Display) -> Self {
        Self {
            message: message.to_string(),
            cause: None,
        }
    }

    pub fn caused(message: impl Display, cause: impl Display) -> Self {
        Self {
            message: message.to_string(),
            cause: Some(cause.to_string()),
        }
    }

    /// Returns the message, and then its cause.
    pub fn lines(&self) -> impl Iterator<Item = &str> {
        [self.message.as_str()]
            .into_iter()
            .chain(self.cause.as_deref())
    }

    /// Prints the error, and returns the exit status.
    pub fn report(self) -> u8 {
        let cause = self
            .cause
            .map(|cause| format!("\n\nCaused by:\n    {cause}"))
            .unwrap_or_default();
        to_stderr(format_args!("Error: {}{cause}\n", self.message));
        1
    }
}

pub fn fail<T>(message: impl Display) -> MdevctlResult<T> {
    Err(MdevctlError::new(message))
}

/// Writes the text and ignores errors, since a closed stderr must not stop a change halfway.
pub fn to_stderr(text: impl Display) {
    _ = std::io::stderr().write_all(escape_lines(&text.to_string()).as_bytes());
}

pub fn warn(message: impl Display) {
    log(LevelFilter::WARN, "WARN ", message);
}

pub fn debug(message: impl Display) {
    log(LevelFilter::DEBUG, "DEBUG", message);
}

fn log(level: LevelFilter, label: &str, message: impl Display) {
    // `debug` and `mdevctl=debug` are the same.
    let asked = std::env::var("MDEVCTL_LOG")
        .ok()
        .and_then(|text| text.rsplit('=').next()?.parse().ok());
    if level <= asked.unwrap_or(LevelFilter::WARN) {
        let now = WallTime::from_system_time(SystemTime::now());
        to_stderr(format_args!("[{now} {label} mdevctl] {message}\n"));
    }
}
