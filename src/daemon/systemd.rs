//! Tells systemd of readiness and the status line, and feeds its watchdog. Outside systemd this
//! module does nothing.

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
pub struct SystemdNotifier {
    is_ready: AtomicBool,
    heartbeat: Mutex<EngineHeartbeat>,
}

#[derive(Default)]
struct EngineHeartbeat {
    timeout: Duration,
    /// This is the time of the engine's last sign of life, while it is expected to give any.
    last: Option<Instant>,
}

fn notify(state: NotifyState<'_>) {
    if let Err(error) = sd_notify::notify(&[state]) {
        tracing::warn!("cannot notify systemd: {error}");
    }
}

/// The status is escaped, since a line break would begin another assignment.
fn set_status(status: &str) {
    notify(NotifyState::Status(&escape_line(status)));
}

impl SystemdNotifier {
    fn heartbeat(&self) -> MutexGuard<'_, EngineHeartbeat> {
        self.heartbeat
            .lock()
            .unwrap_or_else(PoisonError::into_inner)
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
        let mut heartbeat = self.heartbeat();
        let timeout = deadline * SILENT_DEADLINES + SLACK;
        heartbeat.timeout = if heartbeat.last.is_some() {
            timeout.max(heartbeat.timeout)
        } else {
            timeout
        };
        heartbeat.last = Some(Instant::now());
    }

    pub fn progress(&self, event: &ProgressEvent) {
        // How long another writer takes is not the engine's doing.
        self.heartbeat().last =
            (!matches!(event, ProgressEvent::Waiting { gpu: None, .. })).then(Instant::now);
        set_status(&event.to_string());
    }

    pub fn expect_nothing(&self) {
        self.heartbeat().last = None;
    }

    pub fn idle(&self, status: &str) {
        self.expect_nothing();
        set_status(status);
    }

    fn is_alive(&self, now: Instant) -> bool {
        let heartbeat = self.heartbeat();
        heartbeat
            .last
            .is_none_or(|last| now < last + heartbeat.timeout)
    }

    /// Feeds the watchdog whenever the engine is alive, and never returns.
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
        let systemd = SystemdNotifier::default();
        let deadline = Duration::from_secs(90);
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
