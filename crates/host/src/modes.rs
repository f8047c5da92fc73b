//! Reads and sets mixed-size mode and the vGPU scheduler.

use vgpuctl_core::model::{
    Problem, VgpuSchedulerLimits, VgpuSchedulerPolicy, VgpuSchedulerSettings,
};

use crate::nvml::{NvmlCode, NvmlGpu, NvmlResult, NvmlResultExt};
use crate::step::StepExecutionContext;

const NANOS_PER_MILLI: u32 = 1_000_000;
const POLICY_NUMBERS: [(VgpuSchedulerPolicy, u32); 3] = [
    (VgpuSchedulerPolicy::BestEffort, 1),
    (VgpuSchedulerPolicy::EqualShare, 2),
    (VgpuSchedulerPolicy::FixedShare, 3),
];

fn policy(number: u32) -> Option<VgpuSchedulerPolicy> {
    POLICY_NUMBERS
        .iter()
        .find(|(_, known)| *known == number)
        .map(|(policy, _)| *policy)
}

/// Reads the scheduler's settings. The result is `None` with MIG on, and on a driver with no
/// scheduler.
pub fn scheduler(nvml: &dyn NvmlGpu) -> NvmlResult<Option<VgpuSchedulerSettings>> {
    let Some((number, nanos)) = nvml.scheduler_state().or_unsupported_or_denied()? else {
        return Ok(None);
    };
    let millis = nanos.map(|nanos| nanos.saturating_add(NANOS_PER_MILLI / 2) / NANOS_PER_MILLI);
    Ok(policy(number).map(|policy| VgpuSchedulerSettings {
        policy,
        time_slice_ms: millis.filter(|ms| *ms > 0 && policy != VgpuSchedulerPolicy::BestEffort),
    }))
}

pub fn scheduler_limits(nvml: &dyn NvmlGpu) -> NvmlResult<Option<VgpuSchedulerLimits>> {
    let capabilities = nvml.scheduler_capabilities().or_unsupported_or_denied()?;
    Ok(capabilities.map(|(policies, nanos)| VgpuSchedulerLimits {
        policies: policies.into_iter().filter_map(policy).collect(),
        min_time_slice_ms: nanos.start().div_ceil(NANOS_PER_MILLI),
        max_time_slice_ms: nanos.end() / NANOS_PER_MILLI,
    }))
}

pub fn set_scheduler(
    context: &StepExecutionContext<'_>,
    wanted: VgpuSchedulerSettings,
) -> Result<(), Problem> {
    let nvml = context.nvml()?;
    let number = POLICY_NUMBERS
        .iter()
        .find(|(policy, _)| *policy == wanted.policy)
        .map_or(0, |(_, number)| *number);
    let nanos = wanted
        .time_slice_ms
        .map(|ms| ms.saturating_mul(NANOS_PER_MILLI));
    nvml.set_scheduler_state(number, nanos)
        .map_err(|error| context.refused(error))?;
    context.confirm(|| {
        scheduler(&*nvml)
            .is_ok_and(|current| current.is_some_and(|current| wanted.is_met_by(current)))
    })
}

pub fn set_mixed_size(context: &StepExecutionContext<'_>, enabled: bool) -> Result<(), Problem> {
    let nvml = context.nvml()?;
    nvml.set_heterogeneous_mode(enabled)
        .map_err(|error| context.refused(error))?;
    // Where the mode cannot be read, the driver still refuses each vGPU that does not suit it.
    context.confirm(|| match nvml.heterogeneous_mode() {
        Ok(current) => current == enabled,
        Err(error) => error.is(NvmlCode::UNKNOWN),
    })
}
