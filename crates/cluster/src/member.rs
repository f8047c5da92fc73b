//! A host's own side of its cluster: it reports, follows its assignment, and answers other hosts' calls.

use std::sync::Arc;
use std::time::Duration;

use futures_util::future::BoxFuture;
use tokio::sync::watch;
use tokio::time::{Instant, sleep, sleep_until};
use uuid::Uuid;
use vgpuctl_agent::pool::cluster_orders::{PoolOrders, follow_orders};
use vgpuctl_agent::pool::cluster_report::PoolsReport;
use vgpuctl_agent::pool::{AuthenticatedUser, IdempotencyKey, ResourceOwner};
use vgpuctl_agent::service::{EngineAction, JobSpec, Service, ServiceErrorKind};
use vgpuctl_agent::view::host_status;
use vgpuctl_core::config::ClusterSettings;
use vgpuctl_core::model::{HostName, Problem, ProblemCode};

use crate::call_budget::CallBudgets;
use crate::calls::{self, HostCall, HostCallAnswer};
use crate::job::{HostJobOrder, HostJobProgress};
use crate::objects::{HostAssignment, HostReport, ObjectKind, ObjectVersion};
use crate::store::{ClusterStore, ObjectFilter, StoreError, StoredObject};

/// Changes that come within this time share one report.
const REPORT_DELAY: Duration = Duration::from_millis(20);
const JOB_POLL_PERIOD: Duration = Duration::from_millis(250);

/// Answers a call from another host, as the daemon's HTTP server would. An answer that is too large is `None`.
pub type HostCallHandler =
    Arc<dyn Fn(HostCall) -> BoxFuture<'static, Option<HostCallAnswer>> + Send + Sync>;

/// One host in its cluster, with a way to the store.
pub struct ClusterMember {
    pub service: Arc<Service>,
    pub settings: ClusterSettings,
    pub name: HostName,
    pub store: ClusterStore,
    pub(crate) call_budgets: CallBudgets,
}

/// Describes the host as it is now.
pub fn report_of(
    service: &Service,
    heartbeat: Duration,
    orders: &PoolOrders,
) -> Result<HostReport, Problem> {
    let snapshot = service.cache.snapshot();
    let now = service.shared_state.now();
    let mut status = host_status(&snapshot.report, &[], &snapshot.daemon_problems);
    status
        .problems
        .retain(|problem| problem.code != ProblemCode::ClusterUnavailable);
    Ok(HostReport {
        time: now,
        boot_id: service.shared_state.host.kernel.boot_id(),
        heartbeat,
        is_paused: status.paused,
        has_readers: snapshot.config.settings.api.readers.is_some()
            || !snapshot.config.problems.is_empty(),
        gpus: status
            .gpus
            .iter()
            .filter_map(|gpu| serde_json::to_value(gpu).ok())
            .collect(),
        problems: status.problems,
        pools: PoolsReport::of(&service.shared_state.snapshot()?, orders, now),
        job: None,
    })
}

impl ClusterMember {
    /// Works until the store fails. `on_report` is called after each report that it has taken.
    pub async fn run(&self, answer_call: &HostCallHandler, on_report: impl Fn()) -> Problem {
        let (sender, assignment) = watch::channel(HostAssignment::default());
        let receive = |object: StoredObject<HostAssignment>| {
            _ = sender.send_replace(object.value.unwrap_or_default())
        };
        let name = self.name.as_str();
        tokio::select! {
            error = self.store.follow(ObjectKind::GpuAssignment, ObjectFilter::Named(name), receive) => error.into(),
            error = calls::serve(&self.store, name, async |call: HostCall| answer_call(call).await.ok_or(StoreError::TooLarge.into())) => error.into(),
            Err(problem) = self.follow_and_report(assignment, on_report) => problem,
        }
    }

    /// Gives the version of the host's own object, unless another host is writing to that.
    async fn claim_name(&self, boot_id: &str) -> Result<Option<ObjectVersion>, Problem> {
        let mut listing = self
            .store
            .list::<HostReport>(ObjectKind::GpuHost, ObjectFilter::Named(self.name.as_str()))
            .await?;
        let Some(object) = listing.objects.pop() else {
            return Ok(None);
        };
        let age = object.age_at(listing.now);
        if object
            .value
            .is_some_and(|report| report.boot_id != boot_id && !report.is_silent_at(age))
        {
            let message = format!(
                "another host, or this one before its reboot, has just reported as {}",
                self.name
            );
            return Err(Problem::failed(
                ProblemCode::ClusterUnavailable,
                message,
                "if this lasts, give each host a name of its own with `host` in `[cluster]`",
            ));
        }
        Ok(Some(object.version))
    }

    async fn follow_and_report(
        &self,
        mut assignments: watch::Receiver<HostAssignment>,
        on_report: impl Fn(),
    ) -> Result<(), Problem> {
        let mut version = self
            .claim_name(&self.service.shared_state.host.kernel.boot_id())
            .await?;
        let mut pools = self.service.shared_state.subscribe();
        let mut snapshots = self.service.cache.subscribe();
        let mut last_report: Option<HostReport> = None;
        let mut next_heartbeat = Instant::now();
        let mut job = None;
        loop {
            let assignment = assignments.borrow_and_update().clone();
            self.follow_orders(&assignment.pools).await;
            job = self.job_progress(assignment.job.as_ref(), job).await;
            pools.mark_unchanged();
            snapshots.mark_unchanged();
            let mut report = report_of(&self.service, self.settings.heartbeat, &assignment.pools)?;
            report.job.clone_from(&job);
            let is_same = last_report.as_mut().is_some_and(|last| {
                last.time = report.time;
                *last == report
            });
            if !is_same || Instant::now() >= next_heartbeat {
                version = Some(self.write_report(version, &report).await?);
                next_heartbeat = Instant::now() + self.settings.heartbeat;
                last_report = Some(report);
                on_report();
            }
            let is_job_running = assignment.job.is_some()
                && job
                    .as_ref()
                    .is_none_or(|(_, progress)| progress.ended.is_none());
            tokio::select! {
                _ = assignments.changed() => {}
                _ = pools.changed() => sleep(REPORT_DELAY).await,
                _ = snapshots.changed() => sleep(REPORT_DELAY).await,
                () = sleep(JOB_POLL_PERIOD), if is_job_running => {}
                () = sleep_until(next_heartbeat) => {}
            }
        }
    }

    /// A report that is too large goes without its GPUs' status, which the leader does not need.
    async fn write_report(
        &self,
        base: Option<ObjectVersion>,
        report: &HostReport,
    ) -> Result<ObjectVersion, StoreError> {
        let put = async |report: &HostReport| {
            self.store
                .put_report(self.name.as_str(), base, report)
                .await
        };
        match put(report).await {
            Err(StoreError::TooLarge) => {
                let problem = Problem::warning(
                    ProblemCode::Limit,
                    "its GPUs' status is too large for the cluster's store",
                    "run `vgpuctl status` on it",
                );
                put(&HostReport {
                    gpus: Vec::new(),
                    problems: vec![problem],
                    ..report.clone()
                })
                .await
            }
            result => result,
        }
    }

    /// Orders that cannot be stored are tried again with the next report. The pools report a disk that fails.
    /// Even without orders, this brings the stored times up to a clock that has been stepped.
    async fn follow_orders(&self, orders: &PoolOrders) {
        let commits = || {
            self.service
                .shared_state
                .snapshot()
                .map(|snapshot| snapshot.state.commit_count())
        };

        self.service
            .shared_state
            .note_cluster_quotas(&orders.quotas);
        let before = commits();
        let shared_state = self.service.shared_state.clone();
        let orders = orders.clone();
        let starts_a_part = shared_state
            .snapshot()
            .is_ok_and(|snapshot| orders.starts_a_part(&snapshot.state));
        let users = if starts_a_part {
            self.service.current_users().await.ok()
        } else {
            None
        };
        let follow = move || {
            shared_state.change(|state, context, now| {
                let current = users.map(|users| context.with_users(users));
                follow_orders(state, current.as_ref().unwrap_or(context), now, &orders);
                Ok(())
            })
        };
        _ = tokio::task::spawn_blocking(follow).await;
        if commits() != before {
            self.service.tell_engine(EngineAction::Pools);
        }
    }

    /// Has the host's own job run, and gives its progress. A failure of the daemon's own leaves that as it was.
    async fn job_progress(
        &self,
        order: Option<&HostJobOrder>,
        earlier: Option<(Uuid, HostJobProgress)>,
    ) -> Option<(Uuid, HostJobProgress)> {
        let order = order?;
        let earlier = earlier.filter(|(id, _)| *id == order.id);
        if earlier
            .as_ref()
            .is_some_and(|(_, progress)| progress.ended.is_some())
        {
            return earlier;
        }
        let user = AuthenticatedUser {
            owner: ResourceOwner {
                id: order.id.to_string(),
                name: order.who.clone(),
            },
            is_administrator: true,
            accounts: Vec::new(),
        };
        let key = IdempotencyKey {
            id: order.id,
            id_in_cluster: order.id,
            call: order.id,
        };
        let spec = JobSpec {
            goal: order.goal,
            mode: order.mode,
            gpus: None,
        };
        let now = self.service.shared_state.now();
        let progress = match self.service.submit_job(&user, Some(key), spec).await {
            Ok(job) => HostJobProgress::of(&job),
            Err(error)
                if error
                    .problems
                    .iter()
                    .any(|problem| problem.code == ProblemCode::GpuMissing) =>
            {
                HostJobProgress::ended_with(None, now)
            }
            Err(error)
                if error.kind == ServiceErrorKind::Unavailable
                    && error
                        .problems
                        .iter()
                        .all(|problem| problem.code != ProblemCode::Paused) =>
            {
                return earlier;
            }
            Err(error) => HostJobProgress::ended_with(error.problems.first(), now),
        };
        Some((order.id, progress))
    }
}
