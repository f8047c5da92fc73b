//! The simulated host's clocks: the time since its boot, and the time of day, which can be stepped.

use std::time::{Duration, SystemTime};

use serde::{Deserialize, Serialize};

use crate::{SimHost, SimState};

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct SimClock {
    boots: u64,
    /// The simulator's steady time had this value at the last boot.
    booted: Duration,
    /// The time of day has been stepped forward by this much in all.
    forward: Duration,
    /// The time of day has been stepped back by this much in all.
    back: Duration,
}

impl SimClock {
    pub(super) fn note_boot(&mut self, steady_time: Duration) {
        self.boots = self.boots.wrapping_add(1);
        self.booted = steady_time;
    }
}

impl SimState {
    /// Steps the time of day, as NTP or `date --set` does.
    pub fn step_clock(&mut self, step: Duration, is_back: bool) {
        let sum = if is_back {
            &mut self.clock.back
        } else {
            &mut self.clock.forward
        };
        *sum = sum.saturating_add(step);
    }
}

impl SimHost {
    /// Returns the simulated time of a host in memory. The processes on a stored host share no
    /// simulated clock, so they go by the real ones.
    fn simulated_time(&self) -> Option<Duration> {
        let runtime = self.lock();
        runtime.storage.is_none().then_some(runtime.clock)
    }

    pub(super) fn steady_time(&self) -> Duration {
        self.simulated_time()
            .unwrap_or_else(vgpuctl_host::real_uptime)
    }

    pub(super) fn time_since_boot(&self) -> Duration {
        let steady_time = self.steady_time();
        steady_time
            .checked_sub(self.view(|state| state.clock.booted))
            .unwrap_or(steady_time)
    }

    pub(super) fn current_boot_id(&self) -> String {
        let boots = self.view(|state| state.clock.boots);
        match self.simulated_time() {
            Some(_) => boots.to_string(),
            None => format!("{}-{boots}", vgpuctl_host::real_boot_id()),
        }
    }

    pub(super) fn time_of_day(&self) -> SystemTime {
        let hook = self.lock().clock_hook.clone();
        if let Some(hook) = hook {
            hook(self.steady_time());
        }
        let time = self
            .simulated_time()
            .map_or_else(SystemTime::now, |time| SystemTime::UNIX_EPOCH + time);
        let clock = self.view(|state| state.clock.clone());
        let stepped = time
            .checked_add(clock.forward)
            .and_then(|time| time.checked_sub(clock.back));
        stepped.unwrap_or(time).max(SystemTime::UNIX_EPOCH)
    }
}
