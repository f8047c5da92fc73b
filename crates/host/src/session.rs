//! One run's way into the driver: deadlines, hung GPUs, and the rule that no NVML client may be open
//! while a GPU is rebound.

use std::collections::BTreeMap;
use std::fs::File;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Mutex, OnceLock, PoisonError, RwLock};
use std::time::Duration;

use vgpuctl_core::config::HostSettings;
use vgpuctl_core::model::{DeviceId, Gpu, GpuLoad, PciAddress, Problem, ProblemCode, Step};
use vgpuctl_core::paths;

use crate::step::StepContext;
use crate::worker::{Worker, WorkerMarker, WorkerReply, WorkerRequest, WorkerResult, WorkerTask};
use crate::{Host, files, sriov};

/// How long readers and the writer wait for one another. Anyone can take the lock, so it is short.
const GATE_PATIENCE: Duration = Duration::from_secs(2);

#[derive(Clone, Copy, PartialEq)]
pub enum DriverAccess {
    Read,
    /// The caller holds the writer's lock.
    Write,
}

pub struct DriverSession<'a> {
    pub host: &'a Host,
    pub settings: &'a HostSettings,
    access: DriverAccess,
    /// Shared while NVML is open, and exclusive while a GPU is rebound. Each holder has a deadline.
    gate: RwLock<()>,
    hung: Mutex<BTreeMap<PciAddress, WorkerMarker>>,
    /// One deadline for all GPUs, since they wait for the same process.
    manager_due: OnceLock<Duration>,
    /// One GPU's VFs never became ready. The cause is likely the host's, so no other keeps the gate for that.
    vfs_failed: AtomicBool,
}

/// The way to one GPU.
pub struct GpuConnection<'a> {
    session: &'a DriverSession<'a>,
    gpu: PciAddress,
    device_id: DeviceId,
    worker: Option<Worker>,
}

impl<'a> DriverSession<'a> {
    pub fn new(host: &'a Host, settings: &'a HostSettings, access: DriverAccess) -> Self {
        Self {
            host,
            settings,
            access,
            gate: RwLock::new(()),
            hung: Mutex::default(),
            manager_due: OnceLock::new(),
            vfs_failed: AtomicBool::new(false),
        }
    }

    pub fn link(&self, gpu: &Gpu) -> GpuConnection<'_> {
        GpuConnection {
            session: self,
            gpu: gpu.address,
            device_id: gpu.id,
            worker: None,
        }
    }

    /// Readers get the whole of it too. Without persistence mode, opening NVML can take seconds for each GPU of
    /// the host, and a GPU that is only slow must not be taken for one that hangs.
    fn deadline(&self) -> Duration {
        self.settings.deadline()
    }

    /// How long a step may wait for something. It is short of the deadline, so that the cause can be told.
    fn patience(&self) -> Duration {
        self.deadline() * 3 / 4
    }

    fn hung(&self) -> std::sync::MutexGuard<'_, BTreeMap<PciAddress, WorkerMarker>> {
        self.hung.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// What the GPU is stuck in. The writer first lets a worker of an earlier run use up its deadline.
    fn stuck(&self, gpu: PciAddress) -> Option<WorkerMarker> {
        if let Some(marker) = self.hung().get(&gpu) {
            return Some(marker.clone());
        }
        let marker = WorkerMarker::find(self.host, gpu)?;
        let due = marker.since + self.settings.deadline();
        let is_stuck = match self.access {
            DriverAccess::Read => self.host.kernel.now() > due,
            DriverAccess::Write => !self
                .host
                .wait_until(due, || WorkerMarker::find(self.host, gpu).is_none()),
        };
        is_stuck.then_some(marker)
    }

    /// A GPU that hangs while it is rebound holds a kernel lock that every other rebind needs.
    fn clear_to_rebind(&self, gpu: PciAddress) -> Result<(), Problem> {
        let mut suspects: Vec<PciAddress> = self
            .hung()
            .iter()
            .filter(|(_, marker)| marker.rebinds)
            .map(|(other, _)| *other)
            .collect();
        let is_rebinding = |other: &PciAddress| {
            WorkerMarker::find(self.host, *other).is_some_and(|marker| marker.rebinds)
        };
        suspects.extend(
            WorkerMarker::marked_gpus(self.host)
                .into_iter()
                .filter(is_rebinding),
        );
        match suspects
            .into_iter()
            .filter(|other| *other != gpu)
            .find_map(|other| Some((other, self.stuck(other)?)))
        {
            Some((other, marker)) => Err(Problem::failed(
                ProblemCode::BehindHungGpu,
                format!(
                    "{gpu} has to wait for {other}, which hangs since it was asked to {}",
                    marker.doing
                ),
                format!("see to {other} first; it may take a reboot"),
            )),
            None => Ok(()),
        }
    }

    /// The gate as other processes see it. `Err` if the lock was not had in time.
    fn lock_gate_file(&self) -> Result<Option<File>, ()> {
        let path = self.host.root.run_path(paths::NVML_LOCK);
        let file = if self.access == DriverAccess::Write {
            files::open_lock(&path, 0o644)
        } else {
            files::open(&path)
        };
        let Ok(file) = file else { return Ok(None) };
        let take = || {
            if self.access == DriverAccess::Write {
                file.try_lock()
            } else {
                file.try_lock_shared()
            }
            .is_ok()
        };
        if self
            .host
            .wait_until(self.host.kernel.now() + GATE_PATIENCE, take)
        {
            Ok(Some(file))
        } else {
            Err(())
        }
    }
}

impl GpuConnection<'_> {
    pub fn is_hung(&self) -> bool {
        self.session.hung().contains_key(&self.gpu)
    }

    pub fn observe(&mut self) -> Result<Gpu, Problem> {
        let session = self.session;
        self.require_alive()?;
        let _shared = session.gate.read().unwrap_or_else(PoisonError::into_inner);
        let gate_file = if session.access == DriverAccess::Read {
            session.lock_gate_file()
        } else {
            Ok(None)
        };
        match self.ask(WorkerTask::Observe {
            with_nvml: gate_file.is_ok(),
        })? {
            WorkerResult::Gpu(gpu) => Ok(*gpu),
            _ => Err(self.worker_failed("it gave no GPU")),
        }
    }

    /// For readers. `None` while a GPU is being rebound.
    pub fn measure(&mut self) -> Result<Option<GpuLoad>, Problem> {
        self.require_alive()?;
        let Ok(_gate_file) = self.session.lock_gate_file() else {
            return Ok(None);
        };
        Ok(
            if let WorkerResult::Load(load) = self.ask(WorkerTask::Measure)? {
                Some(load)
            } else {
                None
            },
        )
    }

    /// Fails now if a step is bound to, so that a GPU is not torn down only to wait behind a hung one,
    /// or for a manager that does not run.
    pub fn check_ahead(&self, steps: &[Step]) -> Result<(), Problem> {
        if let Some(step) = steps
            .iter()
            .find(|step| matches!(step, Step::EnableVfs { .. }))
        {
            let DriverSession {
                host, manager_due, ..
            } = self.session;
            let until = *manager_due.get_or_init(|| host.kernel.now() + self.session.patience());
            sriov::await_manager(&StepContext {
                host,
                gpu: self.gpu,
                step,
                stop_units: &[],
                until,
            })?;
        }
        if !steps.iter().any(Step::rebinds) {
            return Ok(());
        }
        let _no_rebind_of_ours = self
            .session
            .gate
            .read()
            .unwrap_or_else(PoisonError::into_inner);
        self.session.clear_to_rebind(self.gpu)
    }

    pub fn perform(&mut self, step: &Step) -> Result<(), Problem> {
        let session = self.session;
        self.require_alive()?;
        let (stop_units, patience) = (session.settings.stop_units.clone(), session.patience());
        let task = WorkerTask::Perform {
            step: step.clone(),
            stop_units,
            patience,
        };
        if !step.rebinds() {
            let _shared = step
                .uses_nvml()
                .then(|| session.gate.read().unwrap_or_else(PoisonError::into_inner));
            return self.ask(task).map(drop);
        }
        let exclusive = session.gate.write().unwrap_or_else(PoisonError::into_inner);
        session.clear_to_rebind(self.gpu)?;
        let gate_file = session.lock_gate_file();
        let mut reply = self.ask(task);
        if reply.is_ok() && matches!(step, Step::EnableVfs { .. }) {
            let _gate =
                (!session.vfs_failed.load(Ordering::Relaxed)).then_some((exclusive, gate_file));
            reply = self.ask(WorkerTask::AwaitVfs {
                step: step.clone(),
                patience,
            });
            session
                .vfs_failed
                .fetch_or(reply.is_err(), Ordering::Relaxed);
        }
        reply.map(drop).map_err(|mut problem| {
            if let Some(other) = session.hung().keys().find(|other| **other != self.gpu) {
                problem.message += &format!("; {other} hangs, which may be why");
            }
            problem
        })
    }

    fn require_alive(&self) -> Result<(), Problem> {
        self.session
            .stuck(self.gpu)
            .map_or(Ok(()), |marker| Err(self.give_up(marker)))
    }

    fn ask(&mut self, task: WorkerTask) -> WorkerReply {
        let (host, deadline) = (self.session.host, self.session.deadline());
        let request = WorkerRequest {
            gpu: self.gpu,
            device_id: self.device_id,
            marked: self.session.access == DriverAccess::Write,
            task,
        };
        let marker = request.marker(host);
        let reply = if host.isolated {
            let asked = self
                .worker
                .take()
                .map_or_else(|| Worker::start(host), Ok)
                .and_then(|mut worker| {
                    let reply = worker.ask(&request, deadline)?;
                    self.worker = reply.is_some().then_some(worker);
                    Ok(reply)
                });
            asked.map_err(|error| self.worker_failed(&error.to_string()))?
        } else {
            // A simulated hang does return, with the clock far ahead.
            Some(request.answer(host)).filter(|_| host.kernel.now() <= marker.since + deadline)
        };
        reply.unwrap_or_else(|| Err(self.give_up(marker)))
    }

    fn give_up(&self, marker: WorkerMarker) -> Problem {
        let limit = humantime::format_duration(self.session.deadline());
        let message = format!(
            "{} hangs: it was asked to {}, and did not come back within {limit}",
            self.gpu, marker.doing
        );
        self.session.hung().insert(self.gpu, marker);
        Problem::failed(
            ProblemCode::GpuHung,
            message,
            "look in `dmesg`, and for processes in state D; if it stays so, reboot the host",
        )
    }

    fn worker_failed(&self, cause: &str) -> Problem {
        let message = format!("the worker process for {} failed: {cause}", self.gpu);
        Problem::failed(
            ProblemCode::WorkerFailed,
            message,
            "look in the journal for a crash in libnvidia-ml, and try again",
        )
    }
}
