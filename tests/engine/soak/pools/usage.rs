//! The soak's own count of the usage, and tests of the usage with fixed steps.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::{Arc, Mutex, Weak};
use std::time::Duration;

use uuid::Uuid;
use vgpuctl_agent::pool::{DeviceLifecycleStage, SharedPoolState};
use vgpuctl_agent::usage::{UsageVisibility, host_usage};
use vgpuctl_api::usage::{UsageGrouping, UsageQuery, UsageReport};
use vgpuctl_core::model::WallTime;
use vgpuctl_host::KernelAccess;
use vgpuctl_sim::SimWorkload;

use super::holds::request_spec;
use super::{PoolHarness, user};
use crate::SimTestRig;
use crate::soak::damage::FileDamage;
use crate::soak::events::Crash;
use crate::soak::violation::{CheckResult, require};

/// Device-seconds and GB-seconds, by user.
type UsageByUser = BTreeMap<String, (f64, f64)>;

/// Adds up the steady time for which each user has devices, without the daemon's intervals or its time of day.
///
/// A change to the pools reads the clock first. So what the state shows at one reading has held since the one before.
#[derive(Default)]
pub struct UsageCount {
    pub shared_state: Weak<SharedPoolState>,
    last_reading: Duration,
    made: BTreeSet<Uuid>,
    /// Each device has its user and its MiB.
    held: Vec<(String, u64)>,
    sums: UsageByUser,
}

impl UsageCount {
    fn advance(&mut self, time: Duration) {
        if let Some(Ok(snapshot)) = self.shared_state.upgrade().map(|shared| shared.snapshot()) {
            let state = snapshot.state;
            self.held.clear();
            for partition in state.partitions.values() {
                let request = partition.request.and_then(|id| state.requests.get(&id));
                for device in &partition.devices {
                    if device.stage == DeviceLifecycleStage::Made
                        && request.is_none_or(|request| request.started.is_some())
                    {
                        self.made.insert(device.uuid);
                    }
                    if self.made.contains(&device.uuid) {
                        self.held
                            .push((partition.owner.name.clone(), device.memory_mib));
                    }
                }
            }
        }
        let seconds = (time - std::mem::replace(&mut self.last_reading, time)).as_secs_f64();
        for (user, mib) in &self.held {
            let sum = self.sums.entry(user.clone()).or_default();
            sum.0 += seconds;
            sum.1 += seconds * *mib as f64 / 1024.0;
        }
    }

    pub fn follow(rig: &SimTestRig) -> Arc<Mutex<Self>> {
        let count = Arc::new(Mutex::new(Self::default()));
        let in_hook = count.clone();
        rig.sim.set_clock_hook(Some(Arc::new(move |time| {
            in_hook.lock().unwrap().advance(time)
        })));
        count
    }
}

impl PoolHarness {
    fn usage(&self, query: &UsageQuery, visibility: UsageVisibility<'_>) -> UsageReport {
        let now = self.shared_state.now();
        host_usage(
            &self.rig.host.root,
            &self.snapshot().state,
            &[],
            query,
            "gpu01",
            visibility,
            now,
        )
        .unwrap()
    }

    fn usage_by_user(&self) -> UsageByUser {
        let query = UsageQuery {
            by: vec![UsageGrouping::User, UsageGrouping::Pool],
            ..UsageQuery::default()
        };
        let rows = self
            .usage(&query, UsageVisibility::Everyone)
            .rows
            .into_iter();
        let mut sums = UsageByUser::new();
        for row in rows.filter(|row| row.key.pool.is_some()) {
            let sum = sums.entry(row.key.user.unwrap()).or_default();
            sum.0 += row.device_seconds;
            sum.1 += row.gb_hours * 3600.0;
        }
        sums
    }

    pub(super) fn check_usage(&mut self) -> CheckResult {
        if self.shared_state.snapshot().is_err() {
            return Ok(());
        }
        let reported = self.usage_by_user();
        let counted = self.usage_count.lock().unwrap().sums.clone();
        let agrees = |user: &String| {
            let [reported, counted] =
                [&reported, &counted].map(|sums| sums.get(user).copied().unwrap_or_default());
            (reported.0 - counted.0).abs() < 1.0 && (reported.1 - counted.1).abs() < 1.0
        };
        self.count("checks of the usage");
        require(
            reported.keys().chain(counted.keys()).all(agrees),
            "the usage is right to the second",
            || format!("reported {reported:?}\ncounted {counted:?}"),
        )
    }

    /// After a reboot, a jump back is taken to correct the hardware clock, and the time that it gives back is not charged.
    pub(super) fn accept_refund(&mut self, jump: Duration) -> CheckResult {
        let reported = self.usage_by_user();
        let mut count = self.usage_count.lock().unwrap();
        let most = jump.as_secs_f64() * count.made.len() as f64;
        let is_refund = |(user, counted): (&String, &(f64, f64))| {
            let refund = counted.0 - reported.get(user).map_or(0.0, |sum| sum.0);
            (-1.0..most + 1.0).contains(&refund)
        };
        require(
            count.sums.iter().all(is_refund),
            "the usage is right to the second",
            || format!("reported {reported:?}\ncounted {:?}", count.sums),
        )?;
        count.sums = reported;
        Ok(())
    }

    fn seconds_of(&self, by: u32) -> f64 {
        self.usage_by_user()
            .get(&user(by).owner.name)
            .map_or(0.0, |sum| sum.0)
    }
}

fn t4_pool() -> PoolHarness {
    PoolHarness::started(SimTestRig::with_gpu("t4"), "grace = 30")
}

#[test]
fn a_hold_counts_from_its_start_to_the_end_of_its_grace_through_kills_reboots_and_jumps_of_the_clock()
 {
    let mut harness = t4_pool();
    harness.submit_and_wait(0, request_spec("T4-8Q", 101, 7200));
    harness.advance(1000);
    harness
        .rig
        .edit_sim(|state| state.step_clock(Duration::from_secs(50_000), true));
    harness.advance(1000);
    for crash in [Crash::Kill, Crash::PowerLoss(1)] {
        harness.rig.sim.pause(Duration::from_secs(500));
        let recovered = harness.recover_from(crash);
        harness.assert_no_violation(recovered);
    }
    harness
        .rig
        .edit_sim(|state| state.step_clock(Duration::from_secs(900), false));
    harness.advance(10_000);
    assert_eq!(
        harness.usage_by_user(),
        [("user-0".to_owned(), (7230.0, 7230.0 * 8.0))].into()
    );
}

#[test]
fn a_jump_of_the_clock_leaves_past_usage_at_its_dates() {
    let mut harness = t4_pool();
    let began = harness.after(0);
    harness.submit_and_wait(0, request_spec("T4-8Q", 101, 7200));
    harness.advance(1000);
    harness
        .rig
        .edit_sim(|state| state.step_clock(Duration::from_secs(50_000), false));
    harness.advance(10_000);
    let query = UsageQuery {
        until: Some(began + Duration::from_secs(1000)),
        ..UsageQuery::default()
    };
    assert_eq!(
        harness.usage(&query, UsageVisibility::Everyone).rows[0].device_seconds,
        1000.0
    );
}

#[test]
fn a_period_and_its_steps_get_their_own_seconds_and_the_load_is_a_mean_over_what_was_measured() {
    let mut harness = t4_pool();
    let id = harness.submit_and_wait(0, request_spec("T4-8Q", 101, 6 * 3600));
    let start = harness.request(id).started.unwrap();
    harness.advance(3 * 3600);
    harness.give_to_guest("render", harness.device(id));
    let work = SimWorkload {
        percent: 80,
        framebuffer_mib: 100,
        licensed: true,
    };
    harness
        .rig
        .edit_sim(|state| state.set_guest_workload("render", work))
        .unwrap();
    harness.advance(4 * 3600);

    let after = |seconds: u64| -> Option<WallTime> { Some(start + Duration::from_secs(seconds)) };
    let query = UsageQuery {
        since: after(100),
        until: after(30_000),
        by: Vec::new(),
        step: Some(Duration::from_secs(10_000)),
        time_zone: None,
    };
    let rows = harness.usage(&query, UsageVisibility::Everyone).rows;
    assert_eq!(
        Vec::from_iter(rows.iter().map(|row| row.device_seconds)),
        [10_000.0, 10_000.0, 1530.0]
    );
    assert_eq!(
        rows[1].key.start,
        after(10_100).map(|time| time.to_string())
    );
    assert_eq!(rows[2].mean_load_percent.map(f64::round), Some(80.0));
    let whole = &harness
        .usage(&UsageQuery::default(), UsageVisibility::Everyone)
        .rows[0];
    assert!(
        (whole.mean_load_percent.unwrap() - 40.0).abs() < 3.0,
        "{whole:?}"
    );
}

#[test]
fn one_damaged_copy_costs_nothing_and_the_loss_of_both_is_reported() {
    let mut harness = t4_pool();
    let paths = ["usage.db", "usage-copy.db"].map(|name| harness.rig.host.root.state_path(name));
    let mut holds = 0.0;
    for damage in [
        FileDamage::Delete,
        FileDamage::Empty,
        FileDamage::CutShort,
        FileDamage::ZeroPage(1),
    ] {
        for path in &paths {
            harness.submit_and_wait(0, request_spec("T4-8Q", 101, 70));
            harness.advance(4000);
            holds += 1.0;
            damage.apply(path, &BTreeMap::new());
            assert_eq!(harness.seconds_of(0), holds * 100.0, "{damage:?} {path:?}");
        }
    }
    harness.advance(4000);
    assert_eq!(
        harness
            .usage(&UsageQuery::default(), UsageVisibility::Everyone)
            .problems,
        []
    );
    for path in &paths {
        std::fs::remove_file(path).unwrap();
    }
    let report = harness.usage(&UsageQuery::default(), UsageVisibility::Everyone);
    assert!(
        report.problems[0].message.contains("has lost 8 intervals"),
        "{:?}",
        report.problems
    );
}

#[test]
fn a_caller_who_is_no_administrator_is_told_no_other_user_s_name() {
    let mut harness = t4_pool();
    for by in 0..3 {
        harness.submit_and_wait(by, request_spec("T4-4Q", 101, 70));
    }
    harness.advance(200);
    let query = UsageQuery {
        by: vec![UsageGrouping::User],
        ..UsageQuery::default()
    };
    let shown = |visibility| {
        let rows = harness.usage(&query, visibility).rows.into_iter();
        Vec::from_iter(rows.map(|row| (row.key.user.unwrap(), row.device_seconds)))
    };
    let caller = user(1);
    assert_eq!(
        shown(UsageVisibility::Reader(&caller)),
        [("(others)".into(), 200.0), ("user-1".into(), 100.0)]
    );
    assert_eq!(
        shown(UsageVisibility::OnlyOwn(&caller)),
        [("user-1".into(), 100.0)]
    );
}
