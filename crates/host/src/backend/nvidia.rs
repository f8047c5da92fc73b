//! The backend of NVIDIA's GPUs, through NVML, `sriov-manage` and sysfs.

use vgpuctl_core::model::{
    BackendCapabilities, Gpu, GpuLoad, NVIDIA_DRIVER, PciAddress, Problem, Step,
};

use crate::step::StepContext;
use crate::{Backend, Host, load, mig, mig_mode, modes, reset, sriov, vgpu};

pub struct Nvidia;

impl Backend for Nvidia {
    fn capabilities(&self) -> BackendCapabilities {
        BackendCapabilities {
            required_driver: Some(NVIDIA_DRIVER.to_owned()),
            has_size_rules: true,
            has_params: true,
        }
    }

    fn is_installed(&self, host: &Host) -> bool {
        ["/usr/bin/nvidia-smi", "/usr/lib/nvidia/sriov-manage"]
            .iter()
            .any(|path| host.programs.is_installed(path))
    }

    fn describe(&self, host: &Host, gpu: Gpu, with_nvml: bool) -> Gpu {
        super::nvidia_observe::describe_gpu(host, gpu, with_nvml)
    }

    fn measure(&self, host: &Host, gpu: PciAddress) -> GpuLoad {
        load::measure(host, gpu)
    }

    fn perform(&self, job: &StepContext<'_>) -> Result<(), Problem> {
        match job.step {
            Step::EnableVfs { count } => sriov::set_count(job, *count),
            Step::DisableVfs => sriov::set_count(job, 0),
            Step::ResetGpu => reset::reset(job),
            Step::SetMigMode { enabled } => mig_mode::set(job, *enabled),
            Step::CancelMigModeChange => mig_mode::cancel_change(job),
            Step::CreateMigInstance(instance) => mig::create(job, instance),
            Step::SetComputeInstances(instance) => mig::recut(job, instance),
            Step::DestroyMigInstance(instance) => mig::destroy(job, instance),
            Step::SetMixedSize { enabled } => modes::set_mixed_size(job, *enabled),
            Step::SetScheduler(scheduler) => modes::set_scheduler(job, *scheduler),
            Step::SetParams { vgpu, params } => vgpu::set_params(job, vgpu, params),
            Step::BindDriver { .. }
            | Step::CreateVgpu(_)
            | Step::RemoveVgpu(_)
            | Step::DefineVgpu(_)
            | Step::UndefineVgpu(_) => super::mdev::PlainMdev.perform(job),
        }
    }
}
