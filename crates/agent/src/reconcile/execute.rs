//! The executor: the only code that has a GPU changed.
//!
//! It plans, runs steps, observes and plans again, until a plan is empty. That last plan is the
//! read-back. After a failure it does the same towards the last applied layout.

use std::io::ErrorKind;

use vgpuctl_core::model::{
    Container, DeviceRef, Gpu, GpuPart, GpuRecord, Layout, Problem, ProblemCode, ProblemKind,
    ProgressEvent, Step, StepEffect, VfioNodes, VgpuIdentity,
};
use vgpuctl_core::paths;
use vgpuctl_core::plan::{Plan, PlanGoal};
use vgpuctl_host::{containers, definitions, files};

use super::RunMode;
use super::gpu_run::GpuRun;

/// A change takes a round for each rebind and two more. The rest is for guests that start meanwhile.
const MAX_ROUNDS: usize = 12;

#[derive(Default)]
pub struct ExecutionOutcome {
    pub done: Vec<Step>,
    pub blocked_steps: Vec<Step>,
    /// Steps that failed.
    pub failures: Vec<Problem>,
    /// What the planner had to say.
    pub problems: Vec<Problem>,
}

pub fn execute(subject: &mut GpuRun<'_>, goal: PlanGoal<'_>) -> ExecutionOutcome {
    // With nothing to go back to, as much as can be made is made.
    let restoring = matches!(goal, PlanGoal::Hold | PlanGoal::Salvage(_));
    let mut executor = Executor {
        subject,
        outcome: ExecutionOutcome::default(),
        restoring,
    };
    let Err(failure) = executor.converge(goal) else {
        return executor.outcome;
    };
    executor.note_failure(failure);
    if !restoring && !executor.subject.link.is_hung() && executor.subject.record.is_some() {
        executor.roll_back(goal);
    }
    if !executor.subject.link.is_hung() {
        executor.define_survivors();
    }
    executor.outcome
}

/// What follows must not be done without it. vGPUs made in the wrong mode would keep the other sizes
/// out for as long as a guest claims one.
fn is_prerequisite(step: &Step) -> bool {
    step.removes() || step.rebinds() || matches!(step, Step::SetMixedSize { .. })
}

/// Gives the device file of a device whose group could not be opened.
fn device_file_among<'a>(nodes: &'a VfioNodes, unproven: &[&String]) -> Option<&'a String> {
    if unproven.contains(&nodes.group.as_ref()?) {
        nodes.device.as_ref()
    } else {
        None
    }
}

/// A plan that only puts the last applied layout back, as at boot, takes nothing from anyone. Nor does one that goes
/// on cutting a GPU that had no layout, once the first step has taken that GPU.
fn may_affect_a_new_guest(plan: &Plan, gpu: &Gpu) -> bool {
    let disturbs = !plan.guards.is_empty()
        || plan
            .steps
            .iter()
            .any(|step| step.removes() || *step == Step::ResetGpu);
    let goes_on_cutting =
        plan.baseline == Layout::default() && (gpu.mig_mode || !gpu.vfs.is_empty());
    disturbs || plan.result != plan.baseline && !goes_on_cutting
}

/// The driver chooses a vGPU's slot, and may choose another after a boot.
fn is_same_but_for_places(one: &Layout, other: &Layout) -> bool {
    let without_places = |layout: &Layout| {
        let mut layout = layout.clone();
        layout.vgpus.iter_mut().for_each(|vgpu| vgpu.start = None);
        layout
    };
    without_places(one) == without_places(other)
}

struct Executor<'a, 'b> {
    subject: &'a mut GpuRun<'b>,
    outcome: ExecutionOutcome,
    /// One device that cannot be made must not cost the other guests theirs.
    restoring: bool,
}

impl Executor<'_, '_> {
    fn converge(&mut self, mut goal: PlanGoal<'_>) -> Result<(), Problem> {
        let mut left = Vec::new();
        for _ in 0..MAX_ROUNDS {
            let plan = self.subject.plan(goal);
            self.note_problems(&plan);
            self.outcome.blocked_steps.clone_from(&plan.blocked_steps);
            if plan
                .steps
                .iter()
                .all(|step| matches!(step, Step::DefineVgpu(_) | Step::UndefineVgpu(_)))
            {
                return self.finish(goal, &plan);
            }
            let is_on_the_way = !self.restoring
                && !plan.problems.iter().any(|problem| {
                    matches!(problem.kind, ProblemKind::Invalid | ProblemKind::Blocked)
                });
            self.subject.link.check_ahead(&plan.steps)?;
            if let Some(guards) = self.guard(&plan)? {
                self.write_ahead(&plan, is_on_the_way)?;
                if plan.steps.contains(&Step::ResetGpu) {
                    self.subject.health.begin_reset(self.is_asked_to_reset())?;
                }
                let ran = self.run_steps(&plan, guards);
                ran.and(self.look_again())?;
                let is_torn_down = match goal {
                    PlanGoal::Reset => is_on_the_way,
                    PlanGoal::Recover => self.outcome.done.contains(&Step::ResetGpu),
                    _ => false,
                };
                if is_torn_down {
                    goal = PlanGoal::Hold;
                }
            } else {
                self.look_again()?;
            }
            left = plan.steps;
        }
        let next = left.first().map(ToString::to_string).unwrap_or_default();
        let message = format!(
            "{} does not stay as it is set: it is still necessary to {next}",
            self.subject.gpu.address
        );
        Err(Problem::failed(
            ProblemCode::NoEffect,
            message,
            "check that nothing else manages this GPU",
        ))
    }

    fn is_asked_to_reset(&self) -> bool {
        self.subject.run.request.intent == RunMode::Reset
    }

    /// Only the latest plan's problems count, but a snapshot is named even after its device has gone.
    fn note_problems(&mut self, plan: &Plan) {
        let has_changed = !self.outcome.done.is_empty();
        let problems = &mut self.outcome.problems;
        problems.retain(|old| {
            has_changed && old.code == ProblemCode::SnapshotAffected && !plan.problems.contains(old)
        });
        problems.extend(
            plan.problems
                .iter()
                .filter(|problem| problem.code != ProblemCode::PlanIncomplete)
                .cloned(),
        );
    }

    fn look_again(&mut self) -> Result<(), Problem> {
        let run = self.subject.run;
        self.subject.observe()?;
        self.subject.usage.claims = run.claims.latest();
        self.subject.defined = definitions::read_of(&run.host.root, &self.subject.gpu);
        Ok(())
    }

    /// Opens the VFIO group of each device that the plan disturbs. The kernel refuses that if the
    /// device is held, and from then on refuses any guest. `None` if the plan has to be made again.
    fn guard(&mut self, plan: &Plan) -> Result<Option<Vec<Box<dyn Send>>>, Problem> {
        if self.shut_containers_out(plan)? {
            return Ok(None);
        }
        let (run, usage) = (self.subject.run, &mut self.subject.usage);
        let mut guards = Vec::new();
        let mut unproven = Vec::new();
        for group in &plan.guards {
            match run.host.kernel.open_group(group) {
                Ok(guard) => guards.push(guard),
                // No VFIO driver has the device, or the kernel has only the newer device files.
                Err(error) if error.kind() == ErrorKind::NotFound => unproven.push(group),
                Err(error) if error.kind() == ErrorKind::ResourceBusy => {
                    _ = usage.refused_groups.insert(group.clone())
                }
                Err(error) => {
                    let message = format!(
                        "{}: cannot tell whether a guest has {group}: {error}",
                        self.subject.gpu.address
                    );
                    return Err(Problem::failed(
                        ProblemCode::GuardFailed,
                        message,
                        "let vgpuctl open the files in /dev/vfio",
                    ));
                }
            }
        }
        let refused = plan
            .guards
            .iter()
            .any(|group| usage.refused_groups.contains(group));
        let before = usage.clone();
        if refused || !unproven.is_empty() {
            vgpuctl_host::scan_holders(run.host, usage);
        }
        let own = &self.subject.gpu;
        if usage.scan_incomplete
            && let Some(device) = own
                .vfio_nodes()
                .find_map(|nodes| device_file_among(nodes, &unproven))
        {
            let message = format!(
                "{}: cannot tell whether a guest has {device}: it has no group to open, and some processes cannot be read",
                own.address
            );
            return Err(Problem::failed(
                ProblemCode::GuardFailed,
                message,
                "let vgpuctl read every process in /proc",
            ));
        }
        // A guest may have been defined since the claims were read.
        if may_affect_a_new_guest(plan, own) {
            usage.claims = run.claims.refreshed();
        }
        let functions = own.functions();
        let is_as_planned = !refused
            && usage.concerning(own, &plan.baseline) == before.concerning(own, &plan.baseline)
            && usage.claims.creating_on(&functions) == before.claims.creating_on(&functions)
            && usage.claims.unknown == before.claims.unknown;
        Ok(is_as_planned.then_some(guards))
    }

    /// The same for shares: no container starts on what the plan disturbs until the daemon has handed it out anew.
    /// Says whether one has started since the plan was made.
    fn shut_containers_out(&mut self, plan: &Plan) -> Result<bool, Problem> {
        let (host, gpu) = (self.subject.run.host, self.subject.gpu.address);
        let disturbed = plan.steps.iter().filter_map(|step| match step {
            Step::DestroyMigInstance(own) | Step::SetComputeInstances(own) => {
                Some(Some(own.span.start))
            }
            _ => step.rebinds().then_some(None),
        });
        let withdrawn: Result<Vec<()>, _> = disturbed
            .map(|start| containers::withdraw(&host.root, gpu, start))
            .collect();
        if withdrawn
            .map_err(|error| files::cannot_write(&host.root.path(paths::PASSES), &error))?
            .is_empty()
        {
            return Ok(false);
        }
        let usage = &mut self.subject.usage;
        let known = std::mem::take(&mut usage.containers);
        let was_complete = usage.container_scan_error.is_none();
        containers::scan_into(host, usage);
        let is_new = |own: &Container| {
            own.ticket.gpu == gpu && known.iter().all(|other| other.ticket != own.ticket)
        };
        Ok(usage.containers.iter().any(is_new)
            || was_complete && usage.container_scan_error.is_some())
    }

    /// Puts on disk where the GPU comes from and where it is going, UUIDs included.
    fn write_ahead(&mut self, plan: &Plan, is_on_the_way: bool) -> Result<(), Problem> {
        let gpu = &self.subject.gpu;
        let mut applied = plan.baseline.clone();
        if plan
            .steps
            .iter()
            .any(|step| matches!(step, Step::SetScheduler(_)))
            && !applied.mig_mode
        {
            applied.scheduler = applied.scheduler.or(gpu.scheduler);
        }
        let mut target = plan.result.clone();
        // Until there are VFs their addresses are only foretold, and so are the UUIDs derived from them.
        if target.vfs && gpu.vfs.is_empty() {
            target.vgpus.clear();
        }
        let earlier = self
            .subject
            .record
            .as_ref()
            .and_then(|record| record.pending.clone());
        let pending = if is_on_the_way { Some(target) } else { earlier };
        self.save(applied, pending)
    }

    /// Stops after a rebind, since what follows was planned without seeing its outcome.
    fn run_steps(&mut self, plan: &Plan, mut guards: Vec<Box<dyn Send>>) -> Result<(), Problem> {
        let is_guarded = |step: &Step| {
            step.removes()
                || matches!(
                    step,
                    Step::SetParams { .. } | Step::SetComputeInstances(_) | Step::BindDriver { .. }
                )
        };
        let mut first_failure = Ok(());
        for (position, step) in plan.steps.iter().enumerate() {
            if !plan.steps[position..].iter().any(is_guarded) {
                guards.clear();
            }
            match self.perform(step) {
                Ok(()) if step.rebinds() => break,
                Ok(()) => {}
                Err(failure)
                    if self.restoring && !is_prerequisite(step) && !self.subject.link.is_hung() =>
                {
                    first_failure = first_failure.and(Err(failure.clone()));
                    self.note_failure(failure);
                }
                Err(failure) => return Err(failure),
            }
            // Nova starts every mdev that is defined, and dies if it cannot.
            if let Step::RemoveVgpu(VgpuIdentity {
                uuid: Some(uuid),
                parent,
                ..
            }) = *step
                && !plan
                    .result
                    .vgpus
                    .iter()
                    .any(|new| new.uuid == uuid && new.parent == parent)
            {
                definitions::delete(&self.subject.run.host.root, parent, uuid)?;
            }
        }
        first_failure
    }

    fn perform(&mut self, step: &Step) -> Result<(), Problem> {
        (self.subject.run.progress)(ProgressEvent::Starting {
            gpu: self.subject.gpu.address,
            step: step.clone(),
        });
        self.subject.made.extend(match step {
            Step::CreateVgpu(vgpu) => Some(GpuPart::Device(vgpu.device_ref())),
            Step::CreateMigInstance(instance) => Some(GpuPart::Instance(instance.span)),
            Step::BindDriver { .. } => {
                Some(GpuPart::Device(DeviceRef::Pci(self.subject.gpu.address)))
            }
            _ => None,
        });
        self.subject
            .link
            .perform(step)
            .map_err(|failure| failure.about(step.vgpu(), []))?;
        self.outcome.done.push(step.clone());
        if *step == Step::ResetGpu {
            self.subject.health.note_reset(self.is_asked_to_reset());
            self.subject.health.save()?;
        }
        Ok(())
    }

    /// The devices are right. Brings the mdevctl definitions and the record into line with them.
    fn finish(&mut self, goal: PlanGoal<'_>, plan: &Plan) -> Result<(), Problem> {
        let is_blocked = plan
            .problems
            .iter()
            .any(|problem| problem.kind == ProblemKind::Blocked);
        if self.subject.record.is_none() && !plan.settles && !is_blocked
            || matches!(goal, PlanGoal::Salvage(_))
        {
            return Ok(());
        }
        if let PlanGoal::Wish(wish) = goal
            && !plan.problems.iter().any(Problem::is_error)
        {
            self.subject.pooled = wish.is_pooled();
        }
        // Only an mdev that is on record is defined, wherever this is cut short: any other definition would
        // be left without its mdev by a reboot, and stop nova-compute.
        let (new, stale): (Vec<&Step>, _) = plan
            .steps
            .iter()
            .partition(|step| step.effect() == StepEffect::Creates);
        stale.into_iter().for_each(|step| self.put_in_line(step));
        let earlier = self
            .subject
            .record
            .as_ref()
            .and_then(|record| record.pending.clone());
        self.save(plan.result.clone(), earlier.filter(|_| !plan.settles))?;
        new.into_iter().for_each(|step| self.put_in_line(step));
        Ok(())
    }

    /// The GPU is as wanted, so a definition that cannot be written is no reason to roll back.
    fn put_in_line(&mut self, step: &Step) {
        // They go without saying beside the step that made or removed the mdev.
        let written = if self.outcome.done.iter().any(|done| step.follows_from(done)) {
            self.subject.link.perform(step)
        } else {
            self.perform(step)
        };
        written.unwrap_or_else(|failure| self.note_failure(failure));
    }

    fn save(&mut self, applied: Layout, pending: Option<Layout>) -> Result<(), Problem> {
        let GpuRun {
            gpu,
            record: old,
            run,
            corrupt,
            pooled,
            ..
        } = &mut *self.subject;
        let known = old.as_ref();
        let is_complete = gpu.blind.is_none()
            && gpu
                .catalogue
                .as_ref()
                .is_some_and(|found| !found.vgpu_host || !found.types.is_empty());
        let record = GpuRecord {
            pci_address: gpu.address,
            device_id: gpu.id,
            model: gpu.model.clone(),
            serial: gpu.serial.clone().or_else(|| known?.serial.clone()),
            interface: known
                .filter(|_| !gpu.vfs.iter().any(|vf| vf.ready))
                .map_or(gpu.interface, |known| known.interface),
            applied,
            pending,
            catalogue: gpu
                .catalogue
                .clone()
                .filter(|_| is_complete)
                .or_else(|| known?.catalogue.clone()),
            pooled: *pooled,
        };
        if *corrupt || known == Some(&record) {
            return Ok(());
        }
        let has_its_layouts = known.is_some_and(|known| {
            known.pending == record.pending
                && is_same_but_for_places(&known.applied, &record.applied)
        });
        match run.store.save(&record) {
            Ok(()) => *old = Some(record),
            // Every UUID is on disk already, so a disk that is full or read-only stops no restoring.
            Err(failure) if has_its_layouts => self.note_failure(failure),
            Err(failure) => return Err(failure),
        }
        Ok(())
    }

    /// A run that failed has not come to the mdevctl definitions, and may have deleted some on its way.
    fn define_survivors(&mut self) {
        let GpuRun {
            gpu, record, run, ..
        } = &*self.subject;
        let mut defined = definitions::read_of(&run.host.root, gpu);
        defined.retain(|definition| !definition.aside);
        let recorded = record.iter().flat_map(|record| &record.applied.vgpus);
        let lacking = recorded.filter(|vgpu| {
            gpu.vgpus.iter().any(|live| {
                (live.uuid, live.parent, &live.type_id)
                    == (Some(vgpu.uuid), vgpu.parent, &vgpu.type_id)
            }) && !defined
                .iter()
                .any(|d| (d.uuid, d.parent, &d.type_id) == (vgpu.uuid, vgpu.parent, &vgpu.type_id))
        });
        let failures: Vec<Problem> = lacking
            .filter_map(|vgpu| {
                let live = gpu.vgpus.iter().find(|live| live.uuid == Some(vgpu.uuid));
                let params = live.and_then(|live| live.params.as_ref());
                definitions::write(
                    &run.host.root,
                    vgpu.parent,
                    vgpu.uuid,
                    &vgpu.type_id,
                    params,
                )
                .err()
            })
            .collect();
        failures
            .into_iter()
            .for_each(|failure| self.note_failure(failure));
    }

    fn note_failure(&mut self, failure: Problem) {
        if !self.outcome.failures.contains(&failure) {
            self.outcome.failures.push(failure);
        }
    }

    fn roll_back(&mut self, goal: PlanGoal<'_>) {
        let run = self.subject.run;
        (run.progress)(ProgressEvent::RollingBack {
            gpu: self.subject.gpu.address,
        });
        vgpuctl_host::scan_holders(run.host, &mut self.subject.usage);
        run.claims.refreshed();
        let (mut problems, blocked_steps) = (
            self.outcome.problems.clone(),
            self.outcome.blocked_steps.clone(),
        );
        self.restoring = true;
        let restored = self
            .look_again()
            .and_then(|()| self.converge(PlanGoal::Hold));
        let said = std::mem::take(&mut self.outcome.problems);
        problems.extend(
            said.into_iter()
                .filter(|problem| !problems.contains(problem))
                .collect::<Vec<_>>(),
        );
        (self.outcome.problems, self.outcome.blocked_steps) = (problems, blocked_steps);
        match restored {
            Err(failure) => self.note_failure(failure),
            // Where the last applied layout is the wanted one, going back was a second try, and it worked.
            Ok(())
                if matches!(goal, PlanGoal::Wish(_))
                    && self.subject.plan(goal).steps.is_empty() =>
            {
                let ExecutionOutcome {
                    failures, problems, ..
                } = &mut self.outcome;
                problems.extend(
                    failures
                        .drain(..)
                        .map(|failure| failure.with_kind(ProblemKind::Warning)),
                );
            }
            Ok(()) => {}
        }
    }
}
