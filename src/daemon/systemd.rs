//! What systemd is told: readiness, the status line and the watchdog. Outside systemd this does nothing.

use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use sd_notify::NotifyState;
use vgpuctl_core::model::{ProgressEvent, escape_line};

/// A hung GPU costs a run one deadline, and a few can follow one another before the next step. A run
/// that is silent for this many is stuck outside any worker.
const SILENT_DEADLINES: u32 = 10;
const SLACK: Duration = Duration::from_secs(60);

#[derive(Default)]
pub struct Systemd {
    is_ready: AtomicBool,
    pulse: Mutex<Pulse>,
}

#[derive(Default)]
struct Pulse {
    patience: Duration,
    /// The engine's last sign of life, while it is expected to give any.
    last: Option<Instant>,
}

fn notify(state: NotifyState<'_>) {
    if let Err(error) = sd_notify::notify(&[state]) {
        tracing::warn!("cannot notify systemd: {error}");
    }
}

/// A line break would begin another assignment.
fn show(status: &str) {
    notify(NotifyState::Status(&escape_line(status)));
}

impl Systemd {
    fn pulse(&self) -> MutexGuard<'_, Pulse> {
        self.pulse.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub fn is_ready(&self) -> bool {
        self.is_ready.load(Ordering::Relaxed)
    }

    pub fn ready(&self) {
        if !self.is_ready.swap(true, Ordering::Relaxed) {
            notify(NotifyState::Ready);
        }
    }

    pub fn stopping(&self) {
        notify(NotifyState::Stopping);
    }

    pub fn expect_progress(&self, deadline: Duration) {
        let mut pulse = self.pulse();
        let patience = deadline * SILENT_DEADLINES + SLACK;
        pulse.patience = if pulse.last.is_some() {
            patience.max(pulse.patience)
        } else {
            patience
        };
        pulse.last = Some(Instant::now());
    }

    pub fn progress(&self, event: &ProgressEvent) {
        // How long another writer takes is not the engine's doing.
        self.pulse().last =
            (!matches!(event, ProgressEvent::Waiting { gpu: None, .. })).then(Instant::now);
        show(&event.to_string());
    }

    pub fn rest(&self) {
        self.pulse().last = None;
    }

    pub fn idle(&self, status: &str) {
        self.rest();
        show(status);
    }

    fn is_alive(&self, now: Instant) -> bool {
        let pulse = self.pulse();
        pulse.last.is_none_or(|last| now < last + pulse.patience)
    }

    /// Never returns.
    pub async fn feed_watchdog(&self) {
        let Some(timeout) = sd_notify::watchdog_enabled() else {
            return std::future::pending().await;
        };
        loop {
            if self.is_alive(Instant::now()) {
                notify(NotifyState::Watchdog);
            }
            tokio::time::sleep(timeout / 3).await;
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_run_that_is_silent_for_many_deadlines_starves_the_watchdog() {
        let (systemd, deadline) = (Systemd::default(), Duration::from_secs(90));
        let after = |deadlines| systemd.is_alive(Instant::now() + deadline * deadlines);
        assert!(after(100));
        systemd.expect_progress(deadline);
        assert!(after(3) && !after(100));
        systemd.progress(&ProgressEvent::Waiting {
            gpu: None,
            on: "another vgpuctl".into(),
        });
        assert!(after(100));
    }
}
