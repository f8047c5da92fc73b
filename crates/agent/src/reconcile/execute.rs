//! The executor, which is the only code that has a GPU changed.
//!
//! The executor plans, runs steps, observes and plans again, until a plan is empty. That last plan
//! is the read-back. After a failure it does the same towards the last applied layout.

use std::io::ErrorKind;

use vgpuctl_core::model::{
    DeviceRef, GpuDeviceOrInstance, GpuRecord, Layout, ObservedGpu, Problem, ProblemCode,
    ProblemKind, ProgressEvent, ShareContainer, Step, StepEffect, VfioNodes, VgpuIdentity,
};
use vgpuctl_core::paths;
use vgpuctl_core::plan::{GpuPlan, PlanGoal};
use vgpuctl_host::{containers, definitions, files};

use super::ReconcileMode;
use super::gpu_run::GpuReconcileContext;
use super::interface::has_ready_vf;

/// A change takes a round for each rebind and two more. The rest is for guests that start meanwhile.
const MAX_ROUNDS: usize = 12;

#[derive(Default)]
pub struct ExecutionOutcome {
    pub done: Vec<Step>,
    pub blocked_steps: Vec<Step>,
    /// These are the problems of the steps that failed.
    pub failures: Vec<Problem>,
    /// These are the problems that the planner reported.
    pub problems: Vec<Problem>,
}

pub fn execute(gpu_run: &mut GpuReconcileContext<'_>, goal: PlanGoal<'_>) -> ExecutionOutcome {
    // These goals have no layout to roll back to, so the executor creates as much as it can.
    let restoring = matches!(goal, PlanGoal::LastApplied | PlanGoal::Salvage(_));
    let mut executor = PlanExecutor {
        gpu_run,
        outcome: ExecutionOutcome::default(),
        restoring,
    };
    let Err(failure) = executor.converge(goal) else {
        return executor.outcome;
    };
    executor.note_failure(failure);
    // A self-test goes on to its next trial, and returns to the last applied layout at its end.
    if executor.gpu_run.is_trial {
        return executor.outcome;
    }
    if !restoring && !executor.gpu_run.connection.is_hung() && executor.gpu_run.record.is_some() {
        executor.roll_back(goal);
    }
    if !executor.gpu_run.connection.is_hung() {
        executor.define_remaining_mdevs();
    }
    executor.outcome
}

/// Returns whether the later steps must not run if this one fails. vGPUs made in the wrong mode
/// would keep the other sizes out for as long as a guest claims one.
fn is_prerequisite(step: &Step) -> bool {
    step.removes() || step.rebinds() || matches!(step, Step::SetMixedSize { .. })
}

/// Returns whether the devices are as wanted, and at most their mdevctl definitions are not.
pub fn changes_only_definitions(plan: &GpuPlan) -> bool {
    plan.steps
        .iter()
        .all(|step| matches!(step, Step::DefineVgpu(_) | Step::UndefineVgpu(_)))
}

/// Returns the device file of a device whose group could not be opened.
fn unguarded_device_file<'a>(
    nodes: &'a VfioNodes,
    unopened_groups: &[&String],
) -> Option<&'a String> {
    if unopened_groups.contains(&nodes.group.as_ref()?) {
        nodes.device.as_ref()
    } else {
        None
    }
}

/// Returns whether the plan could take something from a guest that was defined since the claims
/// were read. A plan that only puts the last applied layout back, as at boot, cannot. Nor can one
/// that goes on partitioning a GPU that had no layout, once the first step has taken that GPU.
fn may_affect_a_new_guest(plan: &GpuPlan, gpu: &ObservedGpu) -> bool {
    let disturbs = !plan.guarded_groups.is_empty()
        || plan
            .steps
            .iter()
            .any(|step| step.removes() || *step == Step::ResetGpu);
    let continues_partitioning =
        plan.baseline == Layout::default() && (gpu.mig_mode || !gpu.vfs.is_empty());
    disturbs || plan.result != plan.baseline && !continues_partitioning
}

/// Compares two layouts without their vGPUs' slots, which the driver may choose anew after a boot.
fn is_same_except_for_slots(one: &Layout, other: &Layout) -> bool {
    let without_slots = |layout: &Layout| {
        let mut layout = layout.clone();
        for vgpu in &mut layout.vgpus {
            vgpu.start = None;
        }
        layout
    };
    without_slots(one) == without_slots(other)
}

struct PlanExecutor<'a, 'b> {
    gpu_run: &'a mut GpuReconcileContext<'b>,
    outcome: ExecutionOutcome,
    /// The executor goes on after a failed step, as one device that cannot be made must not cost
    /// the other guests theirs.
    restoring: bool,
}

impl PlanExecutor<'_, '_> {
    fn converge(&mut self, mut goal: PlanGoal<'_>) -> Result<(), Problem> {
        let mut remaining_steps = Vec::new();
        for _ in 0..MAX_ROUNDS {
            let plan = self.gpu_run.plan(goal);
            self.note_problems(&plan);
            self.outcome.blocked_steps.clone_from(&plan.blocked_steps);
            if changes_only_definitions(&plan) {
                return self.finish(goal, &plan);
            }
            let is_heading_for_goal = !self.restoring
                && !plan.problems.iter().any(|problem| {
                    matches!(problem.kind, ProblemKind::Invalid | ProblemKind::Blocked)
                });
            self.gpu_run.connection.check_preconditions(&plan.steps)?;
            if let Some(guards) = self.guard(&plan)? {
                self.write_ahead(&plan, is_heading_for_goal)?;
                if plan.steps.contains(&Step::ResetGpu) {
                    self.gpu_run.health.begin_reset(self.is_asked_to_reset())?;
                }
                let ran = self.run_steps(&plan, guards);
                ran.and(self.observe_again())?;
                let is_torn_down = match goal {
                    PlanGoal::Reset => is_heading_for_goal,
                    PlanGoal::Recover => self.outcome.done.contains(&Step::ResetGpu),
                    _ => false,
                };
                if is_torn_down {
                    goal = PlanGoal::LastApplied;
                }
            } else {
                self.observe_again()?;
            }
            remaining_steps = plan.steps;
        }
        let next = remaining_steps
            .first()
            .map(ToString::to_string)
            .unwrap_or_default();
        let message = format!(
            "{} does not stay as it is set: it is still necessary to {next}",
            self.gpu_run.gpu.address
        );
        Err(Problem::failed(
            ProblemCode::NoEffect,
            message,
            "check that nothing else manages this GPU",
        ))
    }

    fn is_asked_to_reset(&self) -> bool {
        self.gpu_run.run.request.mode == ReconcileMode::Reset
    }

    /// Only the latest plan's problems count, but a snapshot is named even after its device has gone.
    fn note_problems(&mut self, plan: &GpuPlan) {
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

    fn observe_again(&mut self) -> Result<(), Problem> {
        let run = self.gpu_run.run;
        self.gpu_run.observe()?;
        self.gpu_run.usage.claims = run.claims.latest();
        self.gpu_run.defined = definitions::read_for_gpu(&run.host.root, &self.gpu_run.gpu);
        Ok(())
    }

    /// Opens the VFIO group of each device that the plan disturbs. The kernel refuses that if the
    /// device is held, and from then on refuses any guest. The result is `None` if the plan has to
    /// be made again.
    fn guard(&mut self, plan: &GpuPlan) -> Result<Option<Vec<Box<dyn Send>>>, Problem> {
        if self.guard_against_containers(plan)? {
            return Ok(None);
        }
        let run = self.gpu_run.run;
        let usage = &mut self.gpu_run.usage;
        let mut guards = Vec::new();
        let mut unopened_groups = Vec::new();
        for group in &plan.guarded_groups {
            match run.host.kernel.open_group(group) {
                Ok(guard) => guards.push(guard),
                // No VFIO driver has the device, or the kernel has only the newer device files.
                Err(error) if error.kind() == ErrorKind::NotFound => unopened_groups.push(group),
                Err(error) if error.kind() == ErrorKind::ResourceBusy => {
                    _ = usage.refused_groups.insert(group.clone())
                }
                Err(error) => {
                    let message = format!(
                        "{}: cannot tell whether a guest has {group}: {error}",
                        self.gpu_run.gpu.address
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
            .guarded_groups
            .iter()
            .any(|group| usage.refused_groups.contains(group));
        let before = usage.clone();
        if refused || !unopened_groups.is_empty() {
            vgpuctl_host::scan_holders(run.host, usage);
        }
        let gpu = &self.gpu_run.gpu;
        if usage.scan_incomplete
            && let Some(device) = gpu
                .vfio_nodes()
                .find_map(|nodes| unguarded_device_file(nodes, &unopened_groups))
        {
            let message = format!(
                "{}: cannot tell whether a guest has {device}: it has no group to open, and some processes cannot be read",
                gpu.address
            );
            return Err(Problem::failed(
                ProblemCode::GuardFailed,
                message,
                "let vgpuctl read every process in /proc",
            ));
        }
        // A guest may have been defined since the claims were read.
        if may_affect_a_new_guest(plan, gpu) {
            usage.claims = run.claims.refreshed();
        }
        let functions = gpu.functions();
        let is_as_planned = !refused
            && usage.uses_of_gpu(gpu, &plan.baseline) == before.uses_of_gpu(gpu, &plan.baseline)
            && usage.claims.creating_on(&functions) == before.claims.creating_on(&functions)
            && usage.claims.unknown == before.claims.unknown;
        Ok(is_as_planned.then_some(guards))
    }

    /// Keeps new containers off what the plan disturbs, until the daemon has handed it out anew.
    /// Returns whether a container has started since the plan was made.
    fn guard_against_containers(&mut self, plan: &GpuPlan) -> Result<bool, Problem> {
        let host = self.gpu_run.run.host;
        let gpu = self.gpu_run.gpu.address;
        let mut has_withdrawn = false;
        for step in &plan.steps {
            let start = step
                .disturbed_mig_instance()
                .map(|instance| instance.span.start);
            if start.is_none() && !step.rebinds() {
                continue;
            }
            containers::remove_mount_sources(&host.root, gpu, start).map_err(
                files::write_problem(&host.root.path(paths::SHARE_MOUNT_SOURCES)),
            )?;
            has_withdrawn = true;
        }
        if !has_withdrawn {
            return Ok(false);
        }
        let usage = &mut self.gpu_run.usage;
        let known = std::mem::take(&mut usage.containers);
        let was_complete = usage.container_scan_error.is_none();
        containers::scan_into(host, usage);
        let is_new = |container: &ShareContainer| {
            container.mount.gpu == gpu && known.iter().all(|other| other.mount != container.mount)
        };
        Ok(usage.containers.iter().any(is_new)
            || was_complete && usage.container_scan_error.is_some())
    }

    /// Puts on disk where the GPU comes from and where it is going, UUIDs included.
    fn write_ahead(&mut self, plan: &GpuPlan, is_heading_for_goal: bool) -> Result<(), Problem> {
        let gpu = &self.gpu_run.gpu;
        let mut applied = plan.baseline.clone();
        let sets_scheduler = plan
            .steps
            .iter()
            .any(|step| matches!(step, Step::SetScheduler(_)));
        // A trial may lose the scheduler in a rebind.
        if (sets_scheduler || self.gpu_run.is_trial) && !applied.mig_mode {
            applied.scheduler = applied.scheduler.or(gpu.scheduler);
        }
        let mut target = plan.result.clone();
        // Until there are VFs their addresses are only predicted, and so are the UUIDs derived from them.
        if target.vfs && gpu.vfs.is_empty() && !gpu.has_plain_vfs() {
            target.vgpus.clear();
        }
        let pending = if is_heading_for_goal {
            Some(target)
        } else {
            self.stored_pending()
        };
        self.save(applied, pending)
    }

    fn stored_pending(&self) -> Option<Layout> {
        self.gpu_run.record.as_ref()?.pending.clone()
    }

    /// Stops after a rebind, since what follows was planned without seeing its outcome.
    fn run_steps(&mut self, plan: &GpuPlan, mut guards: Vec<Box<dyn Send>>) -> Result<(), Problem> {
        let mut first_failure = Ok(());
        for (index, step) in plan.steps.iter().enumerate() {
            if !plan.steps[index..].iter().any(Step::needs_guard) {
                guards.clear();
            }
            match self.perform(step) {
                Ok(()) if step.rebinds() => break,
                Ok(()) => {}
                Err(failure)
                    if self.restoring
                        && !is_prerequisite(step)
                        && !self.gpu_run.connection.is_hung() =>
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
                definitions::delete(&self.gpu_run.run.host.root, parent, uuid)?;
            }
        }
        first_failure
    }

    fn perform(&mut self, step: &Step) -> Result<(), Problem> {
        (self.gpu_run.run.progress)(ProgressEvent::Starting {
            gpu: self.gpu_run.gpu.address,
            step: step.clone(),
        });
        self.gpu_run.created_parts.extend(match step {
            Step::CreateVgpu(vgpu) => Some(GpuDeviceOrInstance::Device(vgpu.device_ref())),
            Step::CreateMigInstance(instance) => Some(GpuDeviceOrInstance::Instance(instance.span)),
            Step::BindDriver { .. } => Some(GpuDeviceOrInstance::Device(DeviceRef::Pci(
                self.gpu_run.gpu.address,
            ))),
            _ => None,
        });
        if let Step::EnableVfs { types, .. } = step {
            let gpu = &self.gpu_run.gpu;
            let vfs = gpu
                .vf_indexes()
                .take(types.len())
                .filter_map(|vf| gpu.vf_address(vf));
            let devices = vfs.map(|vf| GpuDeviceOrInstance::Device(DeviceRef::Pci(vf)));
            self.gpu_run.created_parts.extend(devices);
        }
        self.gpu_run
            .connection
            .perform(step)
            .map_err(|failure| failure.about(step.vgpu(), []))?;
        self.outcome.done.push(step.clone());
        if *step == Step::ResetGpu {
            self.gpu_run.health.note_reset(self.is_asked_to_reset());
            self.gpu_run.health.save()?;
        }
        Ok(())
    }

    /// Brings the mdevctl definitions and the record into line with the devices, once those are
    /// right.
    fn finish(&mut self, goal: PlanGoal<'_>, plan: &GpuPlan) -> Result<(), Problem> {
        let is_blocked = plan
            .problems
            .iter()
            .any(|problem| problem.kind == ProblemKind::Blocked);
        if self.gpu_run.record.is_none() && !plan.completes_layout && !is_blocked
            || matches!(goal, PlanGoal::Salvage(_))
            || self.gpu_run.is_trial
        {
            return Ok(());
        }
        if let PlanGoal::Spec(spec) = goal
            && !plan.problems.iter().any(Problem::is_error)
        {
            self.gpu_run.pooled = spec.is_pooled();
        }
        // Only an mdev that is on record is defined, wherever this is cut short: any other definition would
        // be left without its mdev by a reboot, and stop nova-compute.
        let (new, stale): (Vec<&Step>, _) = plan
            .steps
            .iter()
            .partition(|step| step.effect() == StepEffect::Creates);
        for step in stale {
            self.sync_definition(step);
        }
        let pending = if plan.completes_layout {
            None
        } else {
            self.stored_pending()
        };
        self.save(plan.result.clone(), pending)?;
        for step in new {
            self.sync_definition(step);
        }
        Ok(())
    }

    /// Writes or deletes one mdevctl definition. The GPU is as wanted, so a failure is no reason to
    /// roll back.
    fn sync_definition(&mut self, step: &Step) {
        // The step is not reported if the step that made or removed the mdev implies it.
        let written = if self.outcome.done.iter().any(|done| step.follows_from(done)) {
            self.gpu_run.connection.perform(step)
        } else {
            self.perform(step)
        };
        if let Err(failure) = written {
            self.note_failure(failure);
        }
    }

    fn save(&mut self, applied: Layout, pending: Option<Layout>) -> Result<(), Problem> {
        let GpuReconcileContext {
            gpu,
            record: old,
            run,
            record_is_corrupt,
            pooled,
            ..
        } = &mut *self.gpu_run;
        let known = old.as_ref();
        let is_complete = gpu.nvml_unavailable.is_none()
            && gpu
                .catalogue
                .as_ref()
                .is_some_and(|catalogue| !catalogue.vgpu_host || !catalogue.types.is_empty());
        let record = GpuRecord {
            is_passed_through_pf: applied.passthrough && gpu.total_vfs > 0,
            pci_address: gpu.address,
            device_id: gpu.id,
            model: gpu.model.clone(),
            serial: gpu.serial.clone().or_else(|| known?.serial.clone()),
            interface: match known {
                Some(known) if !has_ready_vf(gpu) => known.interface,
                _ => gpu.interface,
            },
            applied,
            pending,
            catalogue: if is_complete {
                gpu.catalogue.clone()
            } else {
                known.and_then(|known| known.catalogue.clone())
            },
            pooled: *pooled,
        };
        if *record_is_corrupt || known == Some(&record) {
            return Ok(());
        }
        let has_its_layouts = known.is_some_and(|known| {
            known.pending == record.pending
                && is_same_except_for_slots(&known.applied, &record.applied)
        });
        match run.store.save(&record) {
            Ok(()) => *old = Some(record),
            // Every UUID is on disk already, so a disk that is full or read-only stops no restoring.
            Err(failure) if has_its_layouts => self.note_failure(failure),
            Err(failure) => return Err(failure),
        }
        Ok(())
    }

    /// Defines the live mdevs that lack an mdevctl definition. A run that failed has not come to
    /// the definitions, and may have deleted some on its way.
    fn define_remaining_mdevs(&mut self) {
        let GpuReconcileContext {
            gpu, record, run, ..
        } = &*self.gpu_run;
        let mut defined = definitions::read_for_gpu(&run.host.root, gpu);
        defined.retain(|definition| !definition.aside);
        let mut failures = Vec::new();
        for vgpu in record.iter().flat_map(|record| &record.applied.vgpus) {
            let live = gpu.vgpus.iter().find(|live| {
                live.uuid == Some(vgpu.uuid)
                    && live.parent == vgpu.parent
                    && live.type_id == vgpu.type_id
            });
            let is_defined = defined.iter().any(|definition| {
                definition.uuid == vgpu.uuid
                    && definition.parent == vgpu.parent
                    && definition.type_id == vgpu.type_id
            });
            if let Some(live) = live
                && !is_defined
            {
                let written = definitions::write(
                    &run.host.root,
                    vgpu.parent,
                    vgpu.uuid,
                    &vgpu.type_id,
                    live.params.as_ref(),
                );
                failures.extend(written.err());
            }
        }
        for failure in failures {
            self.note_failure(failure);
        }
    }

    fn note_failure(&mut self, failure: Problem) {
        if !self.outcome.failures.contains(&failure) {
            self.outcome.failures.push(failure);
        }
    }

    /// A plan also has no steps if it is blocked or invalid. That counts only if the outcome already says so, as the
    /// GPU would otherwise pass for converged.
    fn has_done_what_it_may(&self, goal: PlanGoal<'_>) -> bool {
        let plan = self.gpu_run.plan(goal);
        let has_error = |problems: &[Problem]| problems.iter().any(Problem::is_error);
        plan.steps.is_empty() && (!has_error(&plan.problems) || has_error(&self.outcome.problems))
    }

    fn roll_back(&mut self, goal: PlanGoal<'_>) {
        let run = self.gpu_run.run;
        (run.progress)(ProgressEvent::RollingBack {
            gpu: self.gpu_run.gpu.address,
        });
        vgpuctl_host::scan_holders(run.host, &mut self.gpu_run.usage);
        run.claims.refreshed();
        let problems = self.outcome.problems.clone();
        let blocked_steps = self.outcome.blocked_steps.clone();
        self.restoring = true;
        let restored = self
            .observe_again()
            .and_then(|()| self.converge(PlanGoal::LastApplied));
        let mut of_rollback = std::mem::replace(&mut self.outcome.problems, problems);
        of_rollback.retain(|problem| !self.outcome.problems.contains(problem));
        self.outcome.problems.extend(of_rollback);
        self.outcome.blocked_steps = blocked_steps;
        match restored {
            Err(failure) => self.note_failure(failure),
            // Where the last applied layout is the wanted one, going back was a second try, and it worked.
            Ok(()) if matches!(goal, PlanGoal::Spec(_)) && self.has_done_what_it_may(goal) => {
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
