//! The calls that cordon one GPU, and say what is still on it.

use std::sync::Arc;

use vgpuctl_api::gpu::{CordonResult, DrainStatus};
use vgpuctl_core::model::{PciAddress, Problem, ProblemCode};

use crate::drain::drain_status;
use crate::pool::AuthenticatedUser;
use crate::reconcile::{GpuReconcileReport, change_cordon};
use crate::service::queue::off_thread;
use crate::service::{HostSnapshot, ReconcileMessage, Service, ServiceError, ServiceErrorKind};

impl HostSnapshot {
    /// Finds a GPU by its PCI address, or by NVML's UUID of the card.
    pub fn gpu(&self, name: &str) -> Result<&GpuReconcileReport, ServiceError> {
        self.report.find_gpu(name).ok_or_else(|| {
            let problem = Problem::invalid(
                ProblemCode::NotFound,
                "there is no GPU of that name",
                "/v1/gpus lists them",
            );
            ServiceError::new(ServiceErrorKind::NotFound, problem)
        })
    }
}

impl Service {
    /// Cordons or uncordons a GPU or VF, and waits for the run that tells Nova and the pools. Also gives the host as it
    /// was before.
    pub async fn set_cordon(
        &self,
        user: &AuthenticatedUser,
        address: PciAddress,
        wanted: bool,
    ) -> Result<(CordonResult, Arc<HostSnapshot>), ServiceError> {
        let before = self.host_snapshot().await?;
        let snapshot = before.clone();
        let host = self.shared_state.host.clone();
        let who = user.owner.name.clone();
        let mut result = off_thread(move || {
            change_cordon(
                &host,
                &snapshot.report,
                address,
                wanted,
                Some(&who),
                &|_| {},
            )
            .map_err(ServiceError::refusal)
        })
        .await?;
        let mut messages = self.recheck();
        while let Some(message) = messages.recv().await {
            if let ReconcileMessage::Report(report) = message {
                result.files = report.files;
                if !report.observed.paused {
                    result.problems.extend(report.problems);
                }
            }
        }
        Ok((result, before))
    }

    /// The answer names the owners of what is on the GPU, so only an administrator gets it.
    pub async fn drain_status(
        &self,
        user: &AuthenticatedUser,
        name: &str,
    ) -> Result<DrainStatus, ServiceError> {
        if !user.is_administrator {
            return Err(ServiceError::forbidden(format!(
                "{} is no administrator",
                user.owner.name
            )));
        }
        self.note_read();
        let snapshot = self.host_snapshot().await?;
        let pools = self.pool_snapshot().await?;
        let host = self.shared_state.host.clone();
        let name = name.to_owned();
        off_thread(move || {
            let gpu_report = snapshot.gpu(&name)?;
            Ok(drain_status(
                &host,
                &snapshot.config,
                gpu_report,
                &snapshot.report,
                &pools.state,
            )?)
        })
        .await
    }
}
