//! The usage of one host, or of all. Each host keeps its own accounts, and answers with the caller's rights there.

use std::time::Duration;

use futures_util::StreamExt;
use tokio::time::{Instant, timeout_at};
use vgpuctl_agent::pool::AuthenticatedUser;
use vgpuctl_agent::service::ServiceError;
use vgpuctl_agent::usage::{UsageAmounts, UsageSums};
use vgpuctl_api::error::ErrorResponse;
use vgpuctl_api::usage::{UsageGrouping, UsageQuery, UsageReport};
use vgpuctl_core::config::ApiRole;
use vgpuctl_core::model::{Problem, ProblemCode};

use super::ClusterService;
use crate::calls::{self, HostCall, HostCallAnswer};
use crate::member::ClusterMember;
use crate::objects::{HostReport, ObjectKind};
use crate::store::ObjectFilter;

const MAX_CALLS_AT_ONCE: usize = 64;
/// The hosts have this long in all, which is less than a read has.
const ANSWER_TIMEOUT: Duration = Duration::from_secs(12);

fn no_answer(message: &str) -> Problem {
    Problem::failed(
        ProblemCode::HostSilent,
        message,
        "see `vgpuctl cluster status`, and try again",
    )
}

async fn ask_host(
    member: &ClusterMember,
    user: &AuthenticatedUser,
    host: &str,
    query: &UsageQuery,
) -> Result<UsageReport, Problem> {
    let call = HostCall::read(user, member.name.clone(), query.route());
    let answer: HostCallAnswer = calls::call(member, user, host, true, &call)
        .await
        .map_err(|mut error| error.problems.swap_remove(0))?;
    if let Ok(ErrorResponse { error }) = serde_json::from_str(&answer.body)
        && let Some(problem) = error.details.into_iter().next()
    {
        return Err(problem);
    }
    serde_json::from_str(&answer.body).map_err(|_| no_answer("its answer cannot be read"))
}

impl ClusterService {
    pub async fn usage(
        &self,
        user: &AuthenticatedUser,
        role: Option<ApiRole>,
        query: UsageQuery,
    ) -> Result<UsageReport, ServiceError> {
        self.service
            .usage(user.clone(), role, query, self.shown_name())
            .await
    }

    /// A host that gives no answer is named in the report's problems.
    pub async fn usage_of_all_hosts(
        &self,
        user: &AuthenticatedUser,
        role: Option<ApiRole>,
        mut query: UsageQuery,
    ) -> Result<UsageReport, ServiceError> {
        let deadline = Instant::now() + ANSWER_TIMEOUT;
        // Many hosts have a GPU at the same address.
        if let Some(position) = query
            .by
            .iter()
            .position(|grouping| *grouping == UsageGrouping::Gpu)
            && !query.by.contains(&UsageGrouping::Host)
        {
            query.by.insert(position, UsageGrouping::Host);
        }
        let mut report = self.usage(user, role, query.clone()).await?;
        let Some(member) = self.member().await? else {
            return Ok(report);
        };
        let listing = member
            .store
            .list::<HostReport>(ObjectKind::GpuHost, ObjectFilter::All)
            .await?;
        let mut hosts = Vec::new();
        for object in listing
            .objects
            .into_iter()
            .filter(|object| object.name != member.name.as_str())
        {
            let age = object.age_at(listing.now);
            hosts.push((
                object.name,
                object.value.is_some_and(|report| report.is_silent_at(age)),
            ));
        }
        let ask = |(host, is_silent): (String, bool)| {
            let member = &member;
            let query = &query;
            async move {
                if is_silent {
                    return (host, Err(no_answer("it is silent")));
                }
                let answer = timeout_at(deadline, ask_host(member, user, &host, query)).await;
                (
                    host,
                    answer.unwrap_or_else(|_| Err(no_answer("it has not answered in time"))),
                )
            }
        };
        let answers: Vec<_> = futures_util::stream::iter(hosts)
            .map(ask)
            .buffer_unordered(MAX_CALLS_AT_ONCE)
            .collect()
            .await;

        let mut rows = std::mem::take(&mut report.rows);
        for (host, answer) in answers {
            match answer {
                Ok(other) => {
                    rows.extend(other.rows);
                    let on_host = |problem: Problem| Problem {
                        message: format!("on {host}: {}", problem.message),
                        ..problem
                    };
                    report
                        .problems
                        .extend(other.problems.into_iter().map(on_host));
                }
                Err(problem) => {
                    let message = format!("the figures lack the host {host}: {}", problem.message);
                    report
                        .problems
                        .push(Problem::failed(problem.code, message, problem.remedy));
                }
            }
        }
        report
            .problems
            .sort_by(|one, other| one.message.cmp(&other.message));
        let mut sums = UsageSums::default();
        for row in rows {
            let amounts = UsageAmounts::of_row(&row);
            sums.add(row.key, amounts);
        }
        report.rows = sums.into_rows();
        Ok(report)
    }
}
