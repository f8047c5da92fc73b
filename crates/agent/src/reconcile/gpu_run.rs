//! One GPU's part of a run: which goal it has, and what there is to tell about it.

use std::collections::BTreeSet;

use vgpuctl_core::model::{
    Cure, DeviceId, Gpu, GpuPart, GpuRecord, GpuSelector, GpuState, HostUsers, LayoutSpec,
    MdevctlDefinition, NvmlUnavailable, Problem, ProblemCode, ProblemKind, ProgressEvent, Step,
    VgpuSpec,
};
use vgpuctl_core::plan::{self, DefinitionChoice, Plan, PlanGoal, PlannerInput};
use vgpuctl_host::{GpuConnection, backend_of, stored_file};

use super::drift::{GpuFingerprint, GpuRepairPolicy};
use super::execute::{ExecutionOutcome, execute};
use super::health::HealthTracker;
use super::{GpuReport, HostRun, RunMode, boot_notes, interface, job_definitions, recovery};

/// A GPU, and everything that its plan is made from.
pub struct GpuRun<'a> {
    pub run: &'a HostRun<'a>,
    pub link: GpuConnection<'a>,
    pub gpu: Gpu,
    pub record: Option<GpuRecord>,
    /// The record on disk cannot be read, and must not be written over.
    pub corrupt: bool,
    pub defined: Vec<MdevctlDefinition>,
    pub usage: HostUsers,
    pub health: HealthTracker<'a>,
    /// `None` if someone asked for this run.
    leeway: Option<&'a GpuRepairPolicy>,
    /// What this run has made, which no guest can have had before.
    pub made: BTreeSet<GpuPart>,
    /// The last applied layout is a pool's.
    pub pooled: bool,
}

impl<'a> GpuRun<'a> {
    fn situation(&self) -> PlannerInput<'_> {
        let Self {
            gpu,
            defined,
            usage,
            ..
        } = self;
        let ignore_stopped =
            self.run.request.ignore_stopped && self.run.request.gpus.contains(&gpu.address);
        PlannerInput {
            gpu,
            record: self.record.as_ref(),
            defined,
            usage,
            ignore_stopped,
            owners: &self.run.owners,
            nova: self.run.config.settings.nova.as_ref(),
        }
    }

    pub fn plan(&self, goal: PlanGoal<'_>) -> Plan {
        plan::plan(goal, &self.situation())
    }

    pub fn observe(&mut self) -> Result<(), Problem> {
        let seen = plan::fill_in(self.link.observe()?, self.record.as_ref());
        self.gpu = interface::correct_guess(self.run, &self.gpu, seen);
        self.gpu.note_containers(&self.usage.containers);
        self.health.observe(&self.gpu);
        if let Some(GpuRepairPolicy {
            settled,
            recent,
            spent,
            ..
        }) = self.leeway
        {
            let new = self
                .gpu
                .parts()
                .filter(|part| !settled.contains(part) && !self.made.contains(part));
            self.usage
                .unsettled
                .extend(new.chain(recent.iter().copied()));
            self.usage.unsettled.retain(|part| !spent.contains(part));
        }
        Ok(())
    }

    fn choose(&self) -> DefinitionChoice<'a> {
        let (
            HostRun {
                config,
                of_jobs,
                of_pools,
                hostname,
                gpus,
                ..
            },
            address,
        ) = (self.run, &self.gpu.address);
        let stored = plan::StoredDefinitions {
            of_job: of_jobs.get(address),
            of_pool: of_pools.get(address),
        };
        plan::select(config, stored, hostname, &self.gpu, gpus)
    }

    /// Replaces a record that has no whole copy. A pool's layout says all that it did.
    fn begin_a_pool_s_record(&mut self) -> Result<Problem, Problem> {
        let gpu = &self.gpu;
        let record = GpuRecord {
            pci_address: gpu.address,
            device_id: gpu.id,
            model: gpu.model.clone(),
            serial: gpu.serial.clone(),
            interface: gpu.interface,
            applied: plan::survey(&self.situation()).1,
            pending: None,
            catalogue: None,
            pooled: true,
        };
        let aside = self.run.store.set_aside(gpu.address)?;
        self.run.store.save(&record)?;
        let damage = format!(
            "the layout of {}, kept as {}, is damaged",
            gpu.address,
            aside.display()
        );
        self.record = Some(record);
        self.corrupt = false;
        self.pooled = true;
        Ok(stored_file::mended(&damage))
    }

    /// Whether a `match` cannot be judged until the driver has described the GPU.
    fn match_awaits_driver(&self) -> bool {
        let config = self.run.config;
        let of_pools = config.pools.iter().flat_map(|pool| &pool.selectors);
        let mut selectors = config
            .definitions
            .iter()
            .map(|definition| &definition.selector)
            .chain(of_pools);
        selectors
            .any(|selector| matches!(selector, GpuSelector::Match(matcher) if matcher.awaits_driver(&self.gpu)))
    }

    /// At boot the module, its device nodes and its vGPU types may each still be on their way.
    fn awaits_driver(&self) -> bool {
        let gpu = &self.gpu;
        let needs_it = match (self.choose().wish, &self.record) {
            (Some(wish), _) => wish.vgpus.value != VgpuSpec::Passthrough,
            (None, Some(record)) => !record.applied.passthrough,
            (None, None) => self.match_awaits_driver(),
        };
        let is_loading =
            !gpu.is_driver_loaded || matches!(&gpu.blind, Some(NvmlUnavailable::Starting));
        gpu.requires_a_driver()
            && needs_it
            && (gpu.lacks_types() || is_loading && backend_of(gpu.id).is_installed(self.run.host))
    }

    fn observe_when_ready(&mut self) -> Result<(), Problem> {
        let run = self.run;
        self.observe()?;
        let is_patient = run
            .request
            .unasked
            .as_ref()
            .is_none_or(|unasked| unasked.patient);
        if run.request.intent == RunMode::Look || !is_patient || !self.awaits_driver() {
            return Ok(());
        }
        (run.progress)(ProgressEvent::Waiting {
            gpu: Some(self.gpu.address),
            on: "the NVIDIA driver".into(),
        });
        let mut observed = Ok(());
        run.host.wait_until(
            run.host.kernel.now() + run.session.settings.deadline(),
            || {
                observed = self.observe();
                observed.is_err() || !self.awaits_driver()
            },
        );
        observed
    }
}

pub fn card_changed(record: &GpuRecord, found: DeviceId) -> Problem {
    let address = record.pci_address;
    let was = record.model.as_ref().map_or_else(
        || record.device_id.to_string(),
        |model| format!("{model} ({})", record.device_id),
    );
    let message = format!("{address} was {was} and is now {found}, so it is left alone");
    Problem::failed(
        ProblemCode::CardChanged,
        message,
        format!("if the new card is to stay, run `vgpuctl unmanage {address}`"),
    )
}

pub fn tend(run: &HostRun<'_>, glance: &Gpu) -> GpuReport {
    let address = glance.address;
    let stored = run.records.get(&address);
    let (record, corrupt) = (
        stored.and_then(|stored| stored.as_ref().ok()),
        stored.and_then(|stored| stored.as_ref().err()),
    );
    let swapped = record
        .filter(|record| record.device_id != glance.id)
        .map(|record| card_changed(record, glance.id));
    let record = record.filter(|_| swapped.is_none()).cloned();
    let mut subject = GpuRun {
        run,
        link: run.session.link(glance),
        gpu: plan::fill_in(glance.clone(), record.as_ref()),
        pooled: record.as_ref().is_some_and(|record| record.pooled),
        record,
        corrupt: corrupt.is_some(),
        defined: Vec::new(),
        usage: run.usage.clone(),
        health: HealthTracker::new(run.host, address, &run.xids),
        leeway: run
            .request
            .unasked
            .as_ref()
            .map(|unasked| unasked.leeway(address)),
        made: BTreeSet::new(),
    };
    let mut observed = subject.observe_when_ready();
    if run.request.intent == RunMode::ConfirmReset && observed.is_ok() {
        observed = recovery::confirm_reset(&mut subject);
    }
    if observed.is_err() {
        // What can be seen without the driver still shows who is on a GPU that hangs.
        let seen = vgpuctl_host::glance(run.host, address)
            .map(|gpu| plan::fill_in(gpu, subject.record.as_ref()));
        subject.gpu = seen
            .filter(|_| subject.gpu.vgpus.is_empty())
            .unwrap_or(subject.gpu);
    }
    subject.defined = run.defined_on(&subject.gpu);
    // What `unmanage` has let go, the daemon takes on again only when it is asked to.
    let is_let_go = stored.is_none() && subject.leeway.is_some_and(|leeway| leeway.was_managed);
    let choice = if is_let_go {
        DefinitionChoice::default()
    } else {
        subject.choose()
    };
    let mut corrupt = corrupt.cloned();
    if subject.corrupt
        && observed.is_ok()
        && run.request.intent == RunMode::Apply
        && choice.wish.is_some_and(LayoutSpec::is_pooled)
        && let Ok(warning) = subject.begin_a_pool_s_record()
    {
        corrupt = Some(warning);
    }
    let config_is_bad = !run.config.problems.is_empty();
    let is_at_fault = choice.problems.iter().any(Problem::is_error);
    let goal = match (run.request.intent, choice.wish) {
        _ if swapped.is_some() => None,
        (RunMode::Look | RunMode::Apply, wish) if subject.corrupt => wish.map(PlanGoal::Salvage),
        (RunMode::Look | RunMode::Apply, Some(wish)) => Some(PlanGoal::Wish(wish)),
        // A bad definition may have been meant to leave the GPU out, so it takes on none that is new.
        (RunMode::Look | RunMode::Apply, None) | (RunMode::Restore | RunMode::ConfirmReset, _) => {
            subject.record.is_some().then_some(PlanGoal::Hold)
        }
        (RunMode::Reset, _) if recovery::can_be_reset(&subject) => Some(PlanGoal::Recover),
        // A teardown can hang on a GPU that only a reboot cures.
        (RunMode::Reset, _) if subject.health.cure() == Some(Cure::Reboot) => None,
        (RunMode::Reset, _) => subject.record.is_some().then_some(PlanGoal::Reset),
        (RunMode::Empty, _) => Some(PlanGoal::Empty),
    };
    let is_ours = stored.is_some()
        || choice.wish.is_some()
        || is_at_fault
        || config_is_bad && choice.winner.is_some();

    let mut report = GpuReport::new(address, GpuState::Unmanaged);
    report.definition = choice.winner.map(ToString::to_string);
    report.pool = choice
        .pool
        .filter(|_| choice.wish.is_some_and(LayoutSpec::is_pooled))
        .map(|pool| pool.name.clone());
    report.shadows = choice.shadowed.iter().map(ToString::to_string).collect();
    report.problems.extend(swapped.into_iter().chain(corrupt));
    if matches!(run.request.intent, RunMode::Look | RunMode::Apply) {
        report.problems.extend(choice.problems.iter().cloned());
    }
    let might_be_ours = subject.gpu.requires_a_driver() && subject.match_awaits_driver();
    match (observed, goal) {
        (Err(problem), _) => report.problems.push(
            if is_ours || might_be_ours || problem.kind == ProblemKind::Blocked {
                problem
            } else {
                problem.with_kind(ProblemKind::Warning)
            },
        ),
        // Its first layout is made from those definitions, and one of them may be a stopped guest's.
        (Ok(()), Some(_))
            if stored.is_none() && run.overfull.iter().any(|on| subject.gpu.has_function(*on)) =>
        {
            let message = format!(
                "{address} is not taken on, as its mdevctl definitions are too many to read"
            );
            report.problems.push(Problem::failed(
                ProblemCode::MdevctlUnreadable,
                message,
                "delete those of mdevs that are gone",
            ));
        }
        (Ok(()), Some(goal)) => {
            let reset = recovery::recover(&mut subject, &mut report);
            if matches!(goal, PlanGoal::Wish(_)) && recovery::keeps_its_layout(&subject) {
                await_cure(&mut subject, goal, &mut report);
            } else {
                pursue(&mut subject, goal, &mut report);
            }
            if run.request.intent == RunMode::Look && !reset.is_empty() {
                report.steps = reset;
            } else {
                report.steps.splice(..0, reset);
            }
        }
        (Ok(()), None) if run.request.intent == RunMode::Reset && stored.is_none() => {
            report.problems.push(Problem::invalid(
                ProblemCode::NotManaged,
                format!("{address} has no layout to rebuild"),
                "give it a definition, and `apply`",
            ));
        }
        (Ok(()), None) if might_be_ours && !is_ours => {
            let message = format!(
                "the model of {address} is not known without its driver, so a `match` that asks for more than its ids cannot find it"
            );
            let problem = Problem::failed(
                ProblemCode::ModelUnknown,
                message,
                "load NVIDIA's driver, or match by `device_id`",
            );
            // Somebody may have put it on another driver on purpose.
            report.problems.push(if subject.gpu.driver.is_some() {
                problem.with_kind(ProblemKind::Warning)
            } else {
                problem
            });
        }
        (Ok(()), None) => report.problems.extend(
            plan::sight_problem(&subject.gpu)
                .map(|problem| problem.with_kind(ProblemKind::Warning)),
        ),
    }

    report.state = match report.problems.iter().map(|problem| problem.kind).min() {
        Some(ProblemKind::Failed) => GpuState::Failed,
        _ if !is_ours => GpuState::Unmanaged,
        _ if config_is_bad => GpuState::Invalid,
        Some(ProblemKind::Invalid) => GpuState::Invalid,
        Some(ProblemKind::Blocked) => GpuState::Blocked,
        _ if choice.wish.is_none() && !is_at_fault => GpuState::Orphaned,
        _ if run.request.intent == RunMode::Look && !report.steps.is_empty() => GpuState::Pending,
        _ if !report.blocked_steps.is_empty() => GpuState::Pending,
        _ => GpuState::Converged,
    };
    if report.state == GpuState::Orphaned && run.request.intent != RunMode::Empty {
        let message = format!(
            "the config asks nothing of {address} any longer, so it stays at its last applied layout"
        );
        let remedy =
            format!("give it a layout, or run `vgpuctl unmanage {address}` to have it forgotten");
        report
            .problems
            .push(Problem::warning(ProblemCode::Orphaned, message, remedy));
    }
    // Or an emptied config would hand the GPU back to what a job once asked for.
    let is_superseded = run
        .of_jobs
        .get(&address)
        .is_some_and(|own| choice.winner != Some(&own.place));
    if is_superseded && run.request.intent == RunMode::Apply && report.state == GpuState::Converged
    {
        report
            .problems
            .extend(job_definitions::write(&run.host.root, address, None).err());
    }
    report.problems.extend(interface::changes(
        &subject,
        stored.and_then(|stored| stored.as_ref().ok()),
    ));
    // That the daemon has not watched a device for long makes it careful, but the device no less idle.
    subject.usage.unsettled.clone_from(&run.usage.unsettled);
    (report.observed.uses, report.observed.baseline) = plan::survey(&subject.situation());
    recovery::conclude(&mut subject, &mut report);
    report.model = subject.gpu.shown_model().map(str::to_owned);
    report.observed.is_pooled = subject.record.as_ref().is_some_and(|record| record.pooled);
    report.observed.layout = subject
        .record
        .map(|record| record.applied)
        .or(report.observed.layout);
    report.observed.gpu = Some(subject.gpu);
    if run.request.intent != RunMode::Look && !report.steps.is_empty() {
        (run.progress)(ProgressEvent::Finished {
            gpu: address,
            state: report.state,
        });
    }
    report
}

/// Keeps a failed GPU at its last applied layout, and says so if the config asks for another.
fn await_cure(subject: &mut GpuRun<'_>, goal: PlanGoal<'_>, report: &mut GpuReport) {
    if subject.record.is_some() {
        pursue(subject, PlanGoal::Hold, report);
    }
    let plan = subject.plan(goal);
    report.problems.extend(
        plan.problems
            .into_iter()
            .filter(|problem| problem.kind == ProblemKind::Invalid),
    );
    if plan.blocked_result.unwrap_or(plan.result) != plan.baseline {
        report.blocked_steps = [plan.steps, plan.blocked_steps].concat();
        let message = format!(
            "{} has a change waiting, which is not made on a failed GPU",
            subject.gpu.address
        );
        report.problems.push(Problem::warning(
            ProblemCode::AwaitsCure,
            message,
            "cure the GPU first",
        ));
    }
}

fn pursue(subject: &mut GpuRun<'_>, goal: PlanGoal<'_>, report: &mut GpuReport) {
    let (root, address) = (&subject.run.host.root, subject.gpu.address);
    if subject.run.request.intent == RunMode::Look {
        let plan = subject.plan(goal);
        if !plan.steps.is_empty() {
            report.observed.last_failure = boot_notes::last_failure(root, address);
        }
        report.planned = Some(plan.blocked_result.unwrap_or(plan.result));
        (report.steps, report.blocked_steps, report.observed.layout) =
            (plan.steps, plan.blocked_steps, Some(plan.baseline));
        return report.problems.extend(plan.problems);
    }
    let leeway = subject.leeway;
    let resting = leeway.and_then(|leeway| leeway.resting.as_ref());
    // A pending MIG mode would cost a new guest its device at the next reboot, so cancelling it does not wait.
    let must_cancel = subject.gpu.mig_change_pending
        && subject
            .plan(goal)
            .steps
            .contains(&Step::CancelMigModeChange);
    if let Some(failure) =
        resting.filter(|failure| failure.outline == GpuFingerprint::of(&subject.gpu))
        && !must_cancel
    {
        report.rested = true;
        for problem in failure
            .causes
            .iter()
            .cloned()
            .chain(subject.plan(goal).problems)
        {
            if !report.problems.contains(&problem) {
                report.problems.push(problem);
            }
        }
        return;
    }
    let holds = matches!(goal, PlanGoal::Wish(_)) && leeway.is_some_and(|leeway| leeway.holds);
    let ExecutionOutcome {
        done,
        mut blocked_steps,
        failures,
        mut problems,
    } = match (holds, &subject.record) {
        (true, None) => ExecutionOutcome::default(),
        _ => execute(subject, if holds { PlanGoal::Hold } else { goal }),
    };
    if holds && failures.is_empty() {
        let plan = subject.plan(goal);
        (blocked_steps, problems) = ([plan.steps, plan.blocked_steps].concat(), plan.problems);
        problems.retain(|problem| problem.code != ProblemCode::DeviceSettling);
        if !blocked_steps.is_empty() && !problems.iter().any(Problem::is_error) {
            let message =
                format!("{address} has a change waiting, which the daemon does not make unasked");
            problems.push(Problem::warning(
                ProblemCode::AwaitsApply,
                message,
                "run `vgpuctl apply`",
            ));
        }
    }
    // A run that did not try the change does not know whether it would still fail.
    if !failures.is_empty() || leeway.is_none() || blocked_steps.is_empty() {
        boot_notes::note_failure(root, address, &failures);
    }
    (report.steps, report.blocked_steps) = (done, blocked_steps);
    report.problems.extend(failures.into_iter().chain(problems));
}
