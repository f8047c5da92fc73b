//! Converts a run's report to and from its form in the API, which leaves out what the run observed.

use vgpuctl_api::plan::{GpuPlan, HostPlan};

use crate::reconcile::{GpuReconcileReport, ReconcileReport};

impl From<&ReconcileReport> for HostPlan {
    fn from(report: &ReconcileReport) -> Self {
        let gpu_plan = |gpu: &GpuReconcileReport| GpuPlan {
            pci_address: gpu.pci_address,
            model: gpu.model.clone(),
            state: gpu.state,
            definition: gpu.definition.clone(),
            shadows: gpu.shadows.clone(),
            pool: gpu.pool.clone(),
            steps: gpu.steps.clone(),
            blocked_steps: gpu.blocked_steps.clone(),
            problems: gpu.problems.clone(),
        };
        Self {
            changed: report.changed,
            gpus: report.gpus.iter().map(gpu_plan).collect(),
            files: report.files.clone(),
            problems: report.problems.clone(),
        }
    }
}

impl From<HostPlan> for ReconcileReport {
    fn from(plan: HostPlan) -> Self {
        let gpu_report = |gpu: GpuPlan| GpuReconcileReport {
            model: gpu.model,
            definition: gpu.definition,
            shadows: gpu.shadows,
            pool: gpu.pool,
            steps: gpu.steps,
            blocked_steps: gpu.blocked_steps,
            problems: gpu.problems,
            ..GpuReconcileReport::new(gpu.pci_address, gpu.state)
        };
        Self {
            changed: plan.changed,
            gpus: plan.gpus.into_iter().map(gpu_report).collect(),
            files: plan.files,
            problems: plan.problems,
            ..Self::default()
        }
    }
}
