//! The backend of any GPU whose driver offers mdevs through the kernel's interface alone, such as Intel's GVT-g.

use vgpuctl_core::model::{BackendCapabilities, Gpu, Problem, Step};

use crate::step::StepContext;
use crate::{Backend, Host, binding, catalogue, definitions, vgpu};

pub struct PlainMdev;

impl Backend for PlainMdev {
    fn capabilities(&self) -> BackendCapabilities {
        BackendCapabilities::default()
    }

    fn describe(&self, host: &Host, mut gpu: Gpu, _with_nvml: bool) -> Gpu {
        if !gpu.is_passed_through() && !gpu.is_stranded() {
            gpu.catalogue = Some(catalogue::from_sysfs(host, &gpu).unwrap_or_default());
        }
        gpu
    }

    fn perform(&self, job: &StepContext<'_>) -> Result<(), Problem> {
        match job.step {
            Step::BindDriver { driver } => binding::bind(job, driver),
            Step::CreateVgpu(name) => vgpu::create(job, name),
            Step::RemoveVgpu(name) => vgpu::remove(job, name),
            Step::DefineVgpu(name) => vgpu::define(job, name),
            Step::UndefineVgpu(name) => name.uuid.map_or(Ok(()), |uuid| {
                definitions::delete(&job.host.root, name.parent, uuid)
            }),
            _ => Err(job.refused("its driver has no such operation")),
        }
    }
}
