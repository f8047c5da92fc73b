//! Keeps a jump of the time of day from ending a hold. This module is pure.
//!
//! Stored times are times of day, so that they outlast a reboot. Within a boot the uptime shows
//! each jump, and every stored time is moved by as much.

use std::time::Duration;

use serde::{Deserialize, Serialize};
use vgpuctl_core::model::{WallTime, format_duration};
use vgpuctl_host::KernelAccess;

use super::{PoolRequest, PoolState};

/// A smaller difference between the two clocks is left until it has grown.
const LEAST_JUMP_MS: i64 = 1000;
/// NTP has had time to correct a wrong hardware clock by then.
const TIME_TO_SYNCHRONISE: Duration = Duration::from_secs(300);

pub struct ClockReading {
    pub now: WallTime,
    uptime: Duration,
    boot_id: String,
}

impl ClockReading {
    pub fn take(kernel: &dyn KernelAccess) -> Self {
        loop {
            let uptime = kernel.uptime();
            let now = WallTime::from_system_time(kernel.date());
            // A process that was held up between the two readings would take the delay for a jump.
            if kernel.uptime().saturating_sub(uptime) < Duration::from_millis(250) {
                return Self {
                    now,
                    uptime,
                    boot_id: kernel.boot_id(),
                };
            }
        }
    }

    fn boot_time_ms(&self) -> i64 {
        self.now
            .millis()
            .saturating_sub(i64::try_from(self.uptime.as_millis()).unwrap_or(i64::MAX))
    }
}

/// What is needed to notice a reboot, or a jump of the time of day, since the last change.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct PoolClockAnchor {
    boot_id: String,
    boot_time_ms: i64,
    /// This is the time of the last change before this boot.
    last_before_boot: WallTime,
    /// Only the hardware clock says that this much time has passed. A jump back is taken to correct
    /// that.
    unproven: Duration,
}

impl PoolClockAnchor {
    /// Gives the time before which nothing that began in an earlier boot is taken back for having
    /// run out.
    pub fn earliest_end(&self, began: WallTime) -> WallTime {
        if began <= self.last_before_boot && !self.unproven.is_zero() {
            WallTime::default().shifted(self.boot_time_ms) + TIME_TO_SYNCHRONISE
        } else {
            WallTime::default()
        }
    }
}

impl PoolState {
    pub(super) fn follow_clock(&mut self, reading: &ClockReading) {
        let boot_time_ms = reading.boot_time_ms();
        if self.clock.boot_id != reading.boot_id {
            let last = self.counters.time;
            if reading.now < last {
                self.shift_times(reading.now, reading.now.millis() - last.millis(), 0);
            }
            self.clock = PoolClockAnchor {
                boot_id: reading.boot_id.clone(),
                boot_time_ms,
                last_before_boot: last.min(reading.now),
                unproven: reading.now.since(last),
            };
            self.mark_guests_uncertain_after_boot();
            return;
        }
        let jump = boot_time_ms.saturating_sub(self.clock.boot_time_ms);
        if jump.saturating_abs() < LEAST_JUMP_MS {
            return;
        }
        let size = Duration::from_millis(jump.unsigned_abs());
        let refund = if jump < 0 {
            size.min(self.clock.unproven)
        } else {
            Duration::ZERO
        };
        let refund_ms = i64::try_from(refund.as_millis()).unwrap_or(0);
        self.shift_times(reading.now, jump, refund_ms);
        self.clock.boot_time_ms = boot_time_ms;
        self.clock.last_before_boot = self
            .clock
            .last_before_boot
            .shifted(jump.saturating_add(refund_ms));
        self.clock.unproven -= refund;
        let direction = if jump < 0 { "back" } else { "forward" };
        let size = format_duration(Duration::from_secs(size.as_secs()));
        self.add_admin_history(format!(
            "the clock has jumped {size} {direction}; each hold keeps its time"
        ));
    }

    /// Moves every time by `jump`, and the beginnings from before this boot by `refund` more. Past usage keeps its dates.
    fn shift_times(&mut self, now: WallTime, jump: i64, refund: i64) {
        let last_before_boot = self.clock.last_before_boot;
        let shift_of_start = |began: WallTime| {
            if began <= last_before_boot {
                jump.saturating_add(refund)
            } else {
                jump
            }
        };
        let requests: Vec<PoolRequest> = self.requests.values().cloned().collect();
        for mut request in requests {
            request.submitted = request.submitted.shifted(shift_of_start(request.submitted));
            request.started = request
                .started
                .map(|time| time.shifted(shift_of_start(time)));
            request.ended = request.ended.map(|time| time.shifted(jump));
            if request.not_before != WallTime::default() {
                request.not_before = request.not_before.shifted(jump);
            }
            if let Some(ending) = &mut request.ending {
                ending.stop_at = ending.stop_at.shifted(jump);
                ending.stopped = ending.stopped.map(|time| time.shifted(jump));
            }
            self.requests.insert(request);
        }
        for partition in self.partitions.values_mut() {
            let shift = shift_of_start(partition.created);
            partition.created = partition.created.shifted(shift);
            partition.last_auto_reset = partition.last_auto_reset.map(|time| time.shifted(jump));
            let Some(share) = &mut partition.share else {
                continue;
            };
            share.deadline = share.deadline.map(|time| time.shifted(shift));
            if let Some(lease) = &mut share.lease {
                lease.renewed = lease.renewed.shifted(shift_of_start(lease.renewed));
            }
        }
        self.split_open_intervals(now, |start| {
            now.shifted(shift_of_start(start).saturating_neg())
        });
        for entry in self.quarantine.values_mut() {
            entry.since = entry.since.shifted(jump);
        }
    }
}
