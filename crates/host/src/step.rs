//! The context in which one step is performed on one GPU, and its result is read back.

use std::fmt::Display;
use std::time::Duration;

use vgpuctl_core::model::{ObservedGpu, PciAddress, Problem, ProblemCode, Step};

use crate::nvml::NvmlGpu;
use crate::{Host, observe, vgpu};

/// A write that should act at once is given this long to show.
const READ_BACK_TIMEOUT: Duration = Duration::from_secs(10);

pub struct StepExecutionContext<'a> {
    pub host: &'a Host,
    pub gpu: PciAddress,
    pub step: &'a Step,
    pub stop_units: &'a [String],
    /// The time at which to give up waiting. It is before the deadline, so that the cause can still
    /// be told.
    pub until: Duration,
}

impl StepExecutionContext<'_> {
    pub fn fail(
        &self,
        code: ProblemCode,
        cause: impl Display,
        remedy: impl Into<String>,
    ) -> Problem {
        Problem::failed(
            code,
            format!("{}: cannot {}: {cause}", self.gpu, self.step),
            remedy,
        )
    }

    pub fn refused(&self, cause: impl Display) -> Problem {
        self.fail(
            ProblemCode::DriverRefused,
            cause,
            "`dmesg` and `journalctl -u nvidia-vgpu-mgr` have the driver's reason",
        )
    }

    pub fn write(&self, path: &str, text: &str) -> Result<(), Problem> {
        self.host
            .kernel
            .write(path, text)
            .map_err(|error| self.refused(format!("writing {path}: {error}")))
    }

    pub fn nvml(&self) -> Result<Box<dyn NvmlGpu>, Problem> {
        self.host.nvml.open(self.gpu).map_err(|error| {
            self.fail(
                ProblemCode::NvmlUnavailable,
                error,
                "check that `nvidia-smi` works",
            )
        })
    }

    /// Succeeds only once the host shows the change.
    pub fn confirm(&self, done: impl FnMut() -> bool) -> Result<(), Problem> {
        let until = self.until.min(self.host.kernel.now() + READ_BACK_TIMEOUT);
        if self.host.wait_until(until, done) {
            return Ok(());
        }
        Err(self.fail(
            ProblemCode::NoEffect,
            "the driver accepted it, but reading back shows no change",
            "`dmesg` may say why",
        ))
    }

    /// Pauses before try number `attempt`, longer each time. The result is false if there is no
    /// time for that.
    pub fn back_off(&self, attempt: u32) -> bool {
        let pause = Duration::from_millis(250) * (1 << attempt.min(4));
        let in_time = self.host.kernel.now() + pause < self.until;
        if in_time {
            self.host.kernel.pause(pause);
        }
        in_time
    }

    /// Reads the GPU with its vGPUs as they are at this moment.
    pub fn read_gpu(&self) -> Result<ObservedGpu, Problem> {
        let refused = |error| self.refused(error);
        let (mut gpu, _) = observe::read_with_vgpus(self.host, self.gpu).map_err(refused)?;
        vgpu::read_details(self.host, &mut gpu).map_err(refused)?;
        Ok(gpu)
    }

    /// Fails if the GPU has a vGPU. Nova makes vGPUs of its own, and may have done so since the
    /// plan was made.
    pub fn require_no_vgpus(&self) -> Result<ObservedGpu, Problem> {
        let gpu = self.read_gpu()?;
        match gpu.vgpus.first() {
            Some(live) => Err(self.changed_meanwhile(live.parent)),
            None => Ok(gpu),
        }
    }

    pub fn changed_meanwhile(&self, parent: PciAddress) -> Problem {
        self.fail(
            ProblemCode::ChangedMeanwhile,
            format!("someone has just made a vGPU on {parent}"),
            "run `vgpuctl plan` again",
        )
    }
}
