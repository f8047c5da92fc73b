//! The call that reports the host's usage.

use vgpuctl_api::usage::{UsageQuery, UsageReport};
use vgpuctl_core::config::ApiRole;

use crate::pool::AuthenticatedUser;
use crate::reconcile::claim_warnings;
use crate::service::queue::off_thread;
use crate::service::{Service, ServiceError};
use crate::usage::{UsageVisibility, host_usage};
use vgpuctl_core::model::Problem;

impl Service {
    /// `host` is the name under which the rows show this host.
    pub async fn usage(
        &self,
        user: AuthenticatedUser,
        role: Option<ApiRole>,
        query: UsageQuery,
        host: String,
    ) -> Result<UsageReport, ServiceError> {
        let state = self.pool_snapshot().await?.state;
        let now = self.shared_state.now();
        let snapshot = self.cache.snapshot();
        let root = self.root.clone();
        off_thread(move || {
            let visibility = match role {
                Some(ApiRole::Administrator) => UsageVisibility::Everyone,
                Some(ApiRole::Reader) => UsageVisibility::Reader(&user),
                None => UsageVisibility::OnlyOwn(&user),
            };
            let unsaved = &snapshot.usage.unsaved_loads;
            let mut report = host_usage(&root, &state, unsaved, &query, &host, visibility, now)
                .map_err(ServiceError::refusal)?;
            let claims = &snapshot.report.observed.usage.claims;
            if role.is_some() {
                for (unknown, warning) in claims.unknown.iter().zip(claim_warnings(claims)) {
                    let message =
                        format!("some guests count as they were last seen, because {unknown}");
                    report.problems.push(Problem { message, ..warning });
                }
            }
            Ok(report)
        })
        .await
    }
}
