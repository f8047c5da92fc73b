//! Follows the daemon's observations, and saves the usage from time to time.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use uuid::Uuid;
use vgpuctl_api::usage::{UsageGrouping, UsageKey};
use vgpuctl_core::config::Config;
use vgpuctl_core::model::{HostDeviceUsers, Problem, WallTime};

use super::guests::{GuestChanges, GuestDevices};
use super::intervals::HeldDevice;
use super::load::{self, HOUR_MS, LoadReading};
use super::report::key_of;
use super::{HourlyLoad, UsageAmounts, UsageInterval, UsageSums, UsageVisibility, store};
use crate::database::Database;
use crate::pool::{PoolState, SharedPoolState};
use crate::reconcile::{self, ReconcileReport};

/// A daemon that is killed loses the loads of at most this time.
const SAVE_INTERVAL: Duration = Duration::from_secs(300);
/// Both copies are read whole this often.
const CHECK_INTERVAL: Duration = Duration::from_secs(3600);
/// So many ended intervals are saved at once, to keep the pools' state small.
const MAX_UNSAVED_INTERVALS: usize = 512;

/// What the daemon knows of the usage beyond its database.
#[derive(Default)]
pub struct LiveUsage {
    pub unsaved_loads: Vec<HourlyLoad>,
    /// These name no user. The times are since the accounts began, and the loads since the daemon's start.
    pub totals: UsageSums,
    pub problems: Vec<Problem>,
}

pub struct UsageRecorder {
    shared_state: Arc<SharedPoolState>,
    started: WallTime,
    /// These are the loads of this hour, and of any earlier one that has not been saved, by interval and hour.
    loads: BTreeMap<(Uuid, i64), HourlyLoad>,
    /// This map has the uptime of each interval's last reading.
    last_readings: BTreeMap<Uuid, Duration>,
    load_totals: UsageSums,
    /// These are the totals of the database, once it has been read.
    stored_totals: Option<UsageSums>,
    /// These are `None` until the GPUs have been observed.
    guest_devices: Option<GuestDevices>,
    /// All guests have been read since the daemon's start.
    has_seen_guests: bool,
    /// An earlier run of the daemon has last saved at this time.
    earlier_save: Option<WallTime>,
    /// These two are uptimes.
    last_save: Option<Duration>,
    last_check: Option<Duration>,
    needs_readings: bool,
    problems: Vec<Problem>,
}

fn key_of_total(held: &HeldDevice) -> UsageKey {
    let by = [
        UsageGrouping::Project,
        UsageGrouping::Pool,
        UsageGrouping::Gpu,
    ];
    key_of(held, &by, "", UsageVisibility::Everyone).unwrap_or_default()
}

fn add_times<'a>(
    totals: &mut UsageSums,
    intervals: impl IntoIterator<Item = &'a UsageInterval>,
    now: WallTime,
) {
    for interval in intervals {
        let time = interval.end.unwrap_or(now).since(interval.start);
        totals.add(
            key_of_total(&interval.held),
            UsageAmounts::of_time(&interval.held, time),
        );
    }
}

impl UsageRecorder {
    pub fn new(shared_state: Arc<SharedPoolState>) -> Self {
        Self {
            started: shared_state.now(),
            shared_state,
            loads: BTreeMap::new(),
            last_readings: BTreeMap::new(),
            load_totals: UsageSums::default(),
            stored_totals: None,
            guest_devices: None,
            has_seen_guests: false,
            earlier_save: None,
            last_save: None,
            last_check: None,
            needs_readings: false,
            problems: Vec::new(),
        }
    }

    fn state(&self) -> Option<Arc<PoolState>> {
        Some(self.shared_state.snapshot().ok()?.state)
    }

    /// Says whether a device is in use, so that only the driver can tell its load.
    pub fn needs_readings(&self) -> bool {
        self.needs_readings
    }

    /// Takes in an observation. One is made at least once in each `[daemon] poll`.
    pub fn record(&mut self, report: &ReconcileReport, config: &Config) {
        if report.observed.paused {
            if let Some(devices) = &mut self.guest_devices {
                let users = reconcile::claims(&self.shared_state.host, config);
                devices.follow_claims(&users);
                self.follow_guests(&users);
            }
        } else if !report.gpus.is_empty() {
            self.guest_devices = Some(GuestDevices::of(report));
            self.follow_guests(&report.observed.usage);
            self.add_readings(report, config.settings.poll());
        }
        let Some(state) = self.state() else { return };
        let uptime = self.shared_state.host.kernel.uptime();
        let ended = state
            .usage
            .values()
            .filter(|interval| interval.end.is_some());
        if self
            .last_save
            .is_none_or(|last| uptime.abs_diff(last) >= SAVE_INTERVAL)
            || ended.count() >= MAX_UNSAVED_INTERVALS && self.problems.is_empty()
        {
            self.save();
        }
    }

    /// This is first called before this run's first save.
    fn earlier_save(&mut self) -> WallTime {
        let root = &self.shared_state.host.root;
        *self.earlier_save.get_or_insert_with(|| {
            let saved = store::read(root, |connection, _| store::last_saved(connection));
            saved.ok().flatten().unwrap_or_default()
        })
    }

    fn follow_guests(&mut self, users: &HostDeviceUsers) {
        let Some((state, devices)) = self.state().zip(self.guest_devices.as_ref()) else {
            return;
        };
        let changes = GuestChanges::find(&state, devices, users);
        let has_watched = self.has_seen_guests;
        self.has_seen_guests |= users.claims.unknown.is_empty();
        if changes == GuestChanges::default() {
            return;
        }
        // A guest that has left while no daemon ran is not charged for that time.
        let last_seen = (!has_watched).then(|| self.earlier_save());
        let changed = self
            .shared_state
            .change_usage(|state, now| changes.apply(state, last_seen.unwrap_or(now), now));
        self.problems.extend(changed.err());
    }

    /// A reading stands for the time since the one before it. After a gap it stands for one period.
    fn add_readings(&mut self, report: &ReconcileReport, period: Duration) {
        let Some(state) = self.state() else { return };
        let uptime = self.shared_state.host.kernel.uptime();
        let now = self.shared_state.now();
        let hour = now.millis() / HOUR_MS;
        self.last_readings
            .retain(|id, _| state.usage.contains_key(id));
        self.needs_readings = false;
        for interval in state.open_intervals() {
            let reading = load::read(&interval.held, &state, report);
            self.needs_readings |= reading != LoadReading::Unused;
            let percent = match reading {
                LoadReading::Missing => continue,
                LoadReading::Unused => 0,
                LoadReading::Percent(percent) => percent.min(100),
            };
            let last = self.last_readings.insert(interval.id, uptime);
            let age = now.since(interval.start.max(self.started));
            let gap = last.map_or(age, |last| uptime.saturating_sub(last));
            let time = if gap > 2 * period { period } else { gap };
            let measured_ms = i64::try_from(time.as_millis()).unwrap_or(0);
            let percent_ms = measured_ms * i64::from(percent);
            let load = self.loads.entry((interval.id, hour)).or_insert(HourlyLoad {
                interval: interval.id,
                hour,
                run: self.started.millis(),
                measured_ms: 0,
                percent_ms: 0,
            });
            load.measured_ms += measured_ms;
            load.percent_ms += percent_ms;
            self.load_totals.add(
                key_of_total(&interval.held),
                UsageAmounts::of_load(measured_ms, percent_ms, 1.0),
            );
        }
    }

    /// Writes the loads and the ended intervals to the database. They stay here until a copy has taken them.
    pub fn save(&mut self) {
        let Some(state) = self.state() else { return };
        let root = self.shared_state.host.root.clone();
        let uptime = self.shared_state.host.kernel.uptime();
        let now = self.shared_state.now();
        self.last_save = Some(uptime);
        if !self.has_seen_guests {
            self.earlier_save();
        }
        let ended: Vec<&UsageInterval> = state
            .usage
            .values()
            .filter(|interval| interval.end.is_some())
            .collect();
        let loads: Vec<HourlyLoad> = self.loads.values().copied().collect();
        let mut problems = Vec::new();
        let mut counts = Vec::new();
        if state.usage.values().next().is_some() {
            for copy in Database::of_usage(&root) {
                match copy.write(|connection| store::save(connection, &ended, &loads, now)) {
                    Ok(count) => counts.push(count),
                    Err(failure) => problems.push(copy.problem(&failure)),
                }
            }
        }
        let is_check_due = self
            .last_check
            .is_none_or(|last| uptime.abs_diff(last) >= CHECK_INTERVAL);
        if problems.is_empty()
            && (is_check_due || !self.problems.is_empty() || counts.first() != counts.last())
        {
            self.last_check = Some(uptime);
            problems = store::repair(&root);
        }
        if let Some(count) = counts.into_iter().max() {
            self.loads
                .retain(|(_, hour), _| *hour == now.millis() / HOUR_MS);
            let forget = |state: &mut PoolState, _: WallTime| {
                for interval in &ended {
                    state.usage.remove(&interval.id);
                }
                state.note_stored_intervals(count);
            };
            problems.extend(self.shared_state.change_usage(forget).err());
            if !ended.is_empty() {
                self.stored_totals = None;
            }
        }
        self.problems = problems;
    }

    fn read_totals(&self, now: WallTime) -> Option<UsageSums> {
        let all = store::read(&self.shared_state.host.root, |connection, _| {
            store::intervals(connection, WallTime::default(), now + Duration::MAX)
        });
        let mut totals = UsageSums::default();
        add_times(&mut totals, &all.ok()?.unwrap_or_default(), now);
        Some(totals)
    }

    /// The totals are left out unless they are wanted, and while the database cannot be read.
    pub fn live_usage(&mut self, wants_totals: bool) -> LiveUsage {
        let now = self.shared_state.now();
        let mut totals = UsageSums::default();
        if wants_totals && self.last_save.is_some() {
            self.stored_totals = self.stored_totals.take().or_else(|| self.read_totals(now));
            if let Some((stored, state)) = self.stored_totals.as_ref().zip(self.state()) {
                totals = stored.clone();
                add_times(&mut totals, state.usage.values(), now);
                for (key, amounts) in &self.load_totals.0 {
                    totals.add(key.clone(), *amounts);
                }
            }
        }
        LiveUsage {
            unsaved_loads: self.loads.values().copied().collect(),
            totals,
            problems: self.problems.clone(),
        }
    }
}
