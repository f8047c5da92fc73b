//! The backend of any GPU whose driver offers mdevs through the kernel's interface alone, such as
//! Intel's GVT-g.

use vgpuctl_core::model::{BackendCapabilities, ObservedGpu, Problem, Step};

use crate::step::StepExecutionContext;
use crate::{GpuBackend, Host, binding, catalogue, definitions, vgpu};

pub struct GenericMdevBackend;

impl GpuBackend for GenericMdevBackend {
    fn capabilities(&self) -> BackendCapabilities {
        BackendCapabilities::default()
    }

    fn describe(&self, host: &Host, mut gpu: ObservedGpu, _with_nvml: bool) -> ObservedGpu {
        if !gpu.is_passed_through() && !gpu.is_half_unbound() {
            gpu.catalogue = Some(catalogue::from_sysfs(host, &gpu).unwrap_or_default());
        }
        gpu
    }

    fn perform(&self, context: &StepExecutionContext<'_>) -> Result<(), Problem> {
        match context.step {
            Step::BindDriver { driver } => binding::bind(context, driver),
            Step::CreateVgpu(identity) => vgpu::create(context, identity),
            Step::RemoveVgpu(identity) => vgpu::remove(context, identity),
            Step::DefineVgpu(identity) => vgpu::define(context, identity),
            Step::UndefineVgpu(identity) => match identity.uuid {
                Some(uuid) => definitions::delete(&context.host.root, identity.parent, uuid),
                None => Ok(()),
            },
            _ => Err(context.refused("its driver has no such operation")),
        }
    }
}
