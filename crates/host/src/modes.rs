//! Mixed-size mode and the scheduler.

use vgpuctl_core::model::{Problem, SchedulerLimits, SchedulerPolicy, VgpuScheduler};

use crate::nvml::{NvmlCode, NvmlError, NvmlGpu, OrUnsupported};
use crate::step::StepContext;

const NANOS_PER_MILLI: u32 = 1_000_000;
const POLICY_NUMBERS: [(SchedulerPolicy, u32); 3] = [
    (SchedulerPolicy::BestEffort, 1),
    (SchedulerPolicy::EqualShare, 2),
    (SchedulerPolicy::FixedShare, 3),
];

fn policy(number: u32) -> Option<SchedulerPolicy> {
    POLICY_NUMBERS
        .iter()
        .find(|(_, known)| *known == number)
        .map(|(policy, _)| *policy)
}

/// `None` with MIG on, and on a driver with no scheduler.
pub fn scheduler(nvml: &dyn NvmlGpu) -> Result<Option<VgpuScheduler>, NvmlError> {
    Ok(nvml
        .scheduler_state()
        .or_unseen()?
        .and_then(|(number, nanos)| {
            let time_slice_ms =
                nanos.map(|nanos| nanos.saturating_add(NANOS_PER_MILLI / 2) / NANOS_PER_MILLI);
            let policy = policy(number)?;
            Some(VgpuScheduler {
                policy,
                time_slice_ms: time_slice_ms
                    .filter(|ms| *ms > 0 && policy != SchedulerPolicy::BestEffort),
            })
        }))
}

pub fn scheduler_limits(nvml: &dyn NvmlGpu) -> Result<Option<SchedulerLimits>, NvmlError> {
    Ok(nvml
        .scheduler_capabilities()
        .or_unseen()?
        .map(|(policies, nanos)| SchedulerLimits {
            policies: policies.into_iter().filter_map(policy).collect(),
            min_time_slice_ms: nanos.start().div_ceil(NANOS_PER_MILLI),
            max_time_slice_ms: nanos.end() / NANOS_PER_MILLI,
        }))
}

pub fn set_scheduler(job: &StepContext<'_>, wanted: VgpuScheduler) -> Result<(), Problem> {
    let nvml = job.nvml()?;
    let number = POLICY_NUMBERS
        .iter()
        .find(|(policy, _)| *policy == wanted.policy)
        .map_or(0, |(_, number)| *number);
    let nanos = wanted
        .time_slice_ms
        .map(|ms| ms.saturating_mul(NANOS_PER_MILLI));
    nvml.set_scheduler_state(number, nanos)
        .map_err(|error| job.refused(error))?;
    job.confirm(|| {
        scheduler(&*nvml).is_ok_and(|found| found.is_some_and(|found| wanted.is_met_by(found)))
    })
}

pub fn set_mixed_size(job: &StepContext<'_>, enabled: bool) -> Result<(), Problem> {
    let nvml = job.nvml()?;
    nvml.set_heterogeneous_mode(enabled)
        .map_err(|error| job.refused(error))?;
    // Where the mode cannot be read, the driver still refuses each vGPU that does not suit it.
    job.confirm(|| match nvml.heterogeneous_mode() {
        Ok(found) => found == enabled,
        Err(error) => error.is(NvmlCode::UNKNOWN),
    })
}
