//! Performs one step on one GPU, and reads the result back.

use std::fmt::Display;
use std::time::Duration;

use vgpuctl_core::model::{Gpu, PciAddress, Problem, ProblemCode, Step};

use crate::nvml::NvmlGpu;
use crate::{Host, observe, vgpu};

/// How long a write that should act at once is given to show.
const READ_BACK: Duration = Duration::from_secs(10);

pub struct StepContext<'a> {
    pub host: &'a Host,
    pub gpu: PciAddress,
    pub step: &'a Step,
    pub stop_units: &'a [String],
    /// When to give up waiting. It is before the deadline, so that the cause can still be told.
    pub until: Duration,
}

impl StepContext<'_> {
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

    pub fn wait_at_most(&self, limit: Duration, done: impl FnMut() -> bool) -> bool {
        self.host
            .wait_until(self.until.min(self.host.kernel.now() + limit), done)
    }

    /// Succeeds only once the host shows the change.
    pub fn confirm(&self, done: impl FnMut() -> bool) -> Result<(), Problem> {
        let cause = "the driver accepted it, but reading back shows no change";
        self.wait_at_most(READ_BACK, done)
            .then_some(())
            .ok_or_else(|| self.fail(ProblemCode::NoEffect, cause, "`dmesg` may say why"))
    }

    /// Pauses before try number `attempt`, longer each time. False if there is no time for that.
    pub fn back_off(&self, attempt: u32) -> bool {
        let pause = Duration::from_millis(250) * (1 << attempt.min(4));
        let in_time = self.host.kernel.now() + pause < self.until;
        if in_time {
            self.host.kernel.pause(pause);
        }
        in_time
    }

    /// The GPU with its vGPUs as they are at this moment.
    pub fn look(&self) -> Result<Gpu, Problem> {
        let look = || {
            let (mut gpu, _) = observe::survey(self.host, self.gpu)?;
            vgpu::read_details(self.host, &mut gpu)?;
            Ok(gpu)
        };
        look().map_err(|error: std::io::Error| self.refused(error))
    }

    /// Nova makes vGPUs of its own, and may have since the plan was made.
    pub fn require_no_vgpus(&self) -> Result<Gpu, Problem> {
        let gpu = self.look()?;
        gpu.vgpus
            .first()
            .map_or(Ok(()), |live| Err(self.overtaken(live.parent)))?;
        Ok(gpu)
    }

    pub fn overtaken(&self, parent: PciAddress) -> Problem {
        self.fail(
            ProblemCode::ChangedMeanwhile,
            format!("someone has just made a vGPU on {parent}"),
            "run `vgpuctl plan` again",
        )
    }
}
