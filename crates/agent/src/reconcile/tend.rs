//! One GPU's part of a run: which goal it has, and what there is to tell about it.

use std::collections::BTreeSet;

use vgpuctl_core::model::{
    Blind, Code, Cure, Defined, DeviceId, Event, Gpu, Kind, Part, Problem, Record, Selector, State, Step,
    Usage, VgpuWish, Wish,
};
use vgpuctl_core::plan::{self, Choice, Goal, Plan, Situation};
use vgpuctl_host::{Link, backend_of, stored_file};

use super::execute::{Outcome, execute};
use super::health::HealthTracker;
use super::vigil::{Leeway, Outline};
use super::{GpuReport, Intent, Run, interface, job_definitions, memory, recovery};

/// A GPU, and everything that its plan is made from.
pub struct Subject<'a> {
    pub run: &'a Run<'a>,
    pub link: Link<'a>,
    pub gpu: Gpu,
    pub record: Option<Record>,
    /// The record on disk cannot be read, and must not be written over.
    pub corrupt: bool,
    pub defined: Vec<Defined>,
    pub usage: Usage,
    pub health: HealthTracker<'a>,
    /// `None` if someone asked for this run.
    leeway: Option<&'a Leeway>,
    /// What this run has made, which no guest can have had before.
    pub made: BTreeSet<Part>,
    /// The last applied layout is a pool's.
    pub pooled: bool,
}

impl<'a> Subject<'a> {
    fn situation(&self) -> Situation<'_> {
        let Self { gpu, defined, usage, .. } = self;
        let ignore_stopped = self.run.request.ignore_stopped && self.run.request.gpus.contains(&gpu.address);
        Situation {
            gpu,
            record: self.record.as_ref(),
            defined,
            usage,
            ignore_stopped,
            owners: &self.run.owners,
            nova: self.run.config.settings.nova.as_ref(),
        }
    }

    pub fn plan(&self, goal: Goal<'_>) -> Plan {
        plan::plan(goal, &self.situation())
    }

    pub fn observe(&mut self) -> Result<(), Problem> {
        let seen = plan::fill_in(self.link.observe()?, self.record.as_ref());
        self.gpu = interface::correct_guess(self.run, &self.gpu, seen);
        self.gpu.note_containers(&self.usage.containers);
        self.health.observe(&self.gpu);
        if let Some(Leeway { settled, recent, spent, .. }) = self.leeway {
            let new = self.gpu.parts().filter(|part| !settled.contains(part) && !self.made.contains(part));
            self.usage.unsettled.extend(new.chain(recent.iter().copied()));
            self.usage.unsettled.retain(|part| !spent.contains(part));
        }
        Ok(())
    }

    fn choose(&self) -> Choice<'a> {
        let (Run { config, of_jobs, of_pools, hostname, gpus, .. }, address) = (self.run, &self.gpu.address);
        let stored = plan::Stored { of_job: of_jobs.get(address), of_pool: of_pools.get(address) };
        plan::select(config, stored, hostname, &self.gpu, gpus)
    }

    /// Replaces a record that has no whole copy. A pool's layout says all that it did.
    fn begin_a_pool_s_record(&mut self) -> Result<Problem, Problem> {
        let gpu = &self.gpu;
        let record = Record {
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
        let damage = format!("the layout of {}, kept as {}, is damaged", gpu.address, aside.display());
        self.record = Some(record);
        self.corrupt = false;
        self.pooled = true;
        Ok(stored_file::mended(&damage))
    }

    /// Whether a `match` cannot be judged until the driver has described the GPU.
    fn match_awaits_driver(&self) -> bool {
        let config = self.run.config;
        let of_pools = config.pools.iter().flat_map(|pool| &pool.selectors);
        let mut selectors = config.definitions.iter().map(|definition| &definition.selector).chain(of_pools);
        selectors
            .any(|selector| matches!(selector, Selector::Match(matcher) if matcher.awaits_driver(&self.gpu)))
    }

    /// At boot the module, its device nodes and its vGPU types may each still be on their way.
    fn awaits_driver(&self) -> bool {
        let gpu = &self.gpu;
        let needs_it = match (self.choose().wish, &self.record) {
            (Some(wish), _) => wish.vgpus.value != VgpuWish::Passthrough,
            (None, Some(record)) => !record.applied.passthrough,
            (None, None) => self.match_awaits_driver(),
        };
        let is_loading = !gpu.is_driver_loaded || matches!(&gpu.blind, Some(Blind::Starting));
        gpu.requires_a_driver()
            && needs_it
            && (gpu.lacks_types() || is_loading && backend_of(gpu.id).is_installed(self.run.host))
    }

    fn observe_when_ready(&mut self) -> Result<(), Problem> {
        let run = self.run;
        self.observe()?;
        let is_patient = run.request.unasked.as_ref().is_none_or(|unasked| unasked.patient);
        if run.request.intent == Intent::Look || !is_patient || !self.awaits_driver() {
            return Ok(());
        }
        (run.progress)(Event::Waiting { gpu: Some(self.gpu.address), on: "the NVIDIA driver".into() });
        let mut observed = Ok(());
        run.host.wait_until(run.host.kernel.now() + run.session.settings.deadline(), || {
            observed = self.observe();
            observed.is_err() || !self.awaits_driver()
        });
        observed
    }
}

pub fn card_changed(record: &Record, found: DeviceId) -> Problem {
    let address = record.pci_address;
    let was = record
        .model
        .as_ref()
        .map_or_else(|| record.device_id.to_string(), |model| format!("{model} ({})", record.device_id));
    let message = format!("{address} was {was} and is now {found}, so it is left alone");
    Problem::failed(
        Code::CardChanged,
        message,
        format!("if the new card is to stay, run `vgpuctl unmanage {address}`"),
    )
}

pub fn tend(run: &Run<'_>, glance: &Gpu) -> GpuReport {
    let address = glance.address;
    let stored = run.records.get(&address);
    let (record, corrupt) =
        (stored.and_then(|stored| stored.as_ref().ok()), stored.and_then(|stored| stored.as_ref().err()));
    let swapped =
        record.filter(|record| record.device_id != glance.id).map(|record| card_changed(record, glance.id));
    let record = record.filter(|_| swapped.is_none()).cloned();
    let mut subject = Subject {
        run,
        link: run.session.link(glance),
        gpu: plan::fill_in(glance.clone(), record.as_ref()),
        pooled: record.as_ref().is_some_and(|record| record.pooled),
        record,
        corrupt: corrupt.is_some(),
        defined: Vec::new(),
        usage: run.usage.clone(),
        health: HealthTracker::new(run.host, address, &run.xids),
        leeway: run.request.unasked.as_ref().map(|unasked| unasked.leeway(address)),
        made: BTreeSet::new(),
    };
    let mut observed = subject.observe_when_ready();
    if run.request.intent == Intent::ConfirmReset && observed.is_ok() {
        observed = recovery::confirm_reset(&mut subject);
    }
    if observed.is_err() {
        // What can be seen without the driver still shows who is on a GPU that hangs.
        let seen =
            vgpuctl_host::glance(run.host, address).map(|gpu| plan::fill_in(gpu, subject.record.as_ref()));
        subject.gpu = seen.filter(|_| subject.gpu.vgpus.is_empty()).unwrap_or(subject.gpu);
    }
    subject.defined = run.defined_on(&subject.gpu);
    // What `unmanage` has let go, the daemon takes on again only when it is asked to.
    let is_let_go = stored.is_none() && subject.leeway.is_some_and(|leeway| leeway.was_managed);
    let choice = if is_let_go { Choice::default() } else { subject.choose() };
    let mut corrupt = corrupt.cloned();
    if subject.corrupt
        && observed.is_ok()
        && run.request.intent == Intent::Apply
        && choice.wish.is_some_and(Wish::is_pooled)
        && let Ok(warning) = subject.begin_a_pool_s_record()
    {
        corrupt = Some(warning);
    }
    let config_is_bad = !run.config.problems.is_empty();
    let is_at_fault = choice.problems.iter().any(Problem::is_error);
    let goal = match (run.request.intent, choice.wish) {
        _ if swapped.is_some() => None,
        (Intent::Look | Intent::Apply, wish) if subject.corrupt => wish.map(Goal::Salvage),
        (Intent::Look | Intent::Apply, Some(wish)) => Some(Goal::Wish(wish)),
        // A bad definition may have been meant to leave the GPU out, so it takes on none that is new.
        (Intent::Look | Intent::Apply, None) | (Intent::Restore | Intent::ConfirmReset, _) => {
            subject.record.is_some().then_some(Goal::Hold)
        }
        (Intent::Reset, _) if recovery::can_be_reset(&subject) => Some(Goal::Recover),
        // A teardown can hang on a GPU that only a reboot cures.
        (Intent::Reset, _) if subject.health.cure() == Some(Cure::Reboot) => None,
        (Intent::Reset, _) => subject.record.is_some().then_some(Goal::Reset),
        (Intent::Empty, _) => Some(Goal::Empty),
    };
    let is_ours =
        stored.is_some() || choice.wish.is_some() || is_at_fault || config_is_bad && choice.winner.is_some();

    let mut report = GpuReport::new(address, State::Unmanaged);
    report.definition = choice.winner.map(ToString::to_string);
    report.pool =
        choice.pool.filter(|_| choice.wish.is_some_and(Wish::is_pooled)).map(|pool| pool.name.clone());
    report.shadows = choice.shadowed.iter().map(ToString::to_string).collect();
    report.problems.extend(swapped.into_iter().chain(corrupt));
    if matches!(run.request.intent, Intent::Look | Intent::Apply) {
        report.problems.extend(choice.problems.iter().cloned());
    }
    let might_be_ours = subject.gpu.requires_a_driver() && subject.match_awaits_driver();
    match (observed, goal) {
        (Err(problem), _) => {
            report.problems.push(if is_ours || might_be_ours || problem.kind == Kind::Blocked {
                problem
            } else {
                problem.with_kind(Kind::Warning)
            })
        }
        // Its first layout is made from those definitions, and one of them may be a stopped guest's.
        (Ok(()), Some(_))
            if stored.is_none() && run.overfull.iter().any(|on| subject.gpu.has_function(*on)) =>
        {
            let message =
                format!("{address} is not taken on, as its mdevctl definitions are too many to read");
            report.problems.push(Problem::failed(
                Code::MdevctlUnreadable,
                message,
                "delete those of mdevs that are gone",
            ));
        }
        (Ok(()), Some(goal)) => {
            let reset = recovery::recover(&mut subject, &mut report);
            if matches!(goal, Goal::Wish(_)) && recovery::keeps_its_layout(&subject) {
                await_cure(&mut subject, goal, &mut report);
            } else {
                pursue(&mut subject, goal, &mut report);
            }
            if run.request.intent == Intent::Look && !reset.is_empty() {
                report.steps = reset;
            } else {
                report.steps.splice(..0, reset);
            }
        }
        (Ok(()), None) if run.request.intent == Intent::Reset && stored.is_none() => {
            report.problems.push(Problem::invalid(
                Code::NotManaged,
                format!("{address} has no layout to rebuild"),
                "give it a definition, and `apply`",
            ));
        }
        (Ok(()), None) if might_be_ours && !is_ours => {
            let message = format!(
                "the model of {address} is not known without its driver, so a `match` that asks for more than its ids cannot find it"
            );
            let problem =
                Problem::failed(Code::ModelUnknown, message, "load NVIDIA's driver, or match by `device_id`");
            // Somebody may have put it on another driver on purpose.
            report.problems.push(if subject.gpu.driver.is_some() {
                problem.with_kind(Kind::Warning)
            } else {
                problem
            });
        }
        (Ok(()), None) => report
            .problems
            .extend(plan::sight_problem(&subject.gpu).map(|problem| problem.with_kind(Kind::Warning))),
    }

    report.state = match report.problems.iter().map(|problem| problem.kind).min() {
        Some(Kind::Failed) => State::Failed,
        _ if !is_ours => State::Unmanaged,
        _ if config_is_bad => State::Invalid,
        Some(Kind::Invalid) => State::Invalid,
        Some(Kind::Blocked) => State::Blocked,
        _ if choice.wish.is_none() && !is_at_fault => State::Orphaned,
        _ if run.request.intent == Intent::Look && !report.steps.is_empty() => State::Pending,
        _ if !report.blocked_steps.is_empty() => State::Pending,
        _ => State::Converged,
    };
    if report.state == State::Orphaned && run.request.intent != Intent::Empty {
        let message = format!(
            "the config asks nothing of {address} any longer, so it stays at its last applied layout"
        );
        let remedy = format!("give it a layout, or run `vgpuctl unmanage {address}` to have it forgotten");
        report.problems.push(Problem::warning(Code::Orphaned, message, remedy));
    }
    // Or an emptied config would hand the GPU back to what a job once asked for.
    let is_superseded = run.of_jobs.get(&address).is_some_and(|own| choice.winner != Some(&own.place));
    if is_superseded && run.request.intent == Intent::Apply && report.state == State::Converged {
        report.problems.extend(job_definitions::write(&run.host.root, address, None).err());
    }
    report.problems.extend(interface::changes(&subject, stored.and_then(|stored| stored.as_ref().ok())));
    // That the daemon has not watched a device for long makes it careful, but the device no less idle.
    subject.usage.unsettled.clone_from(&run.usage.unsettled);
    (report.observed.uses, report.observed.baseline) = plan::survey(&subject.situation());
    recovery::conclude(&mut subject, &mut report);
    report.model = subject.gpu.shown_model().map(str::to_owned);
    report.observed.is_pooled = subject.record.as_ref().is_some_and(|record| record.pooled);
    report.observed.layout = subject.record.map(|record| record.applied).or(report.observed.layout);
    report.observed.gpu = Some(subject.gpu);
    if run.request.intent != Intent::Look && !report.steps.is_empty() {
        (run.progress)(Event::Finished { gpu: address, state: report.state });
    }
    report
}

/// Keeps a failed GPU at its last applied layout, and says so if the config asks for another.
fn await_cure(subject: &mut Subject<'_>, goal: Goal<'_>, report: &mut GpuReport) {
    if subject.record.is_some() {
        pursue(subject, Goal::Hold, report);
    }
    let plan = subject.plan(goal);
    report.problems.extend(plan.problems.into_iter().filter(|problem| problem.kind == Kind::Invalid));
    if plan.blocked_result.unwrap_or(plan.result) != plan.baseline {
        report.blocked_steps = [plan.steps, plan.blocked_steps].concat();
        let message =
            format!("{} has a change waiting, which is not made on a failed GPU", subject.gpu.address);
        report.problems.push(Problem::warning(Code::AwaitsCure, message, "cure the GPU first"));
    }
}

fn pursue(subject: &mut Subject<'_>, goal: Goal<'_>, report: &mut GpuReport) {
    let (root, address) = (&subject.run.host.root, subject.gpu.address);
    if subject.run.request.intent == Intent::Look {
        let plan = subject.plan(goal);
        if !plan.steps.is_empty() {
            report.observed.last_failure = memory::last_failure(root, address);
        }
        report.planned = Some(plan.blocked_result.unwrap_or(plan.result));
        (report.steps, report.blocked_steps, report.observed.layout) =
            (plan.steps, plan.blocked_steps, Some(plan.baseline));
        return report.problems.extend(plan.problems);
    }
    let leeway = subject.leeway;
    let resting = leeway.and_then(|leeway| leeway.resting.as_ref());
    // A pending MIG mode would cost a new guest its device at the next reboot, so cancelling it does not wait.
    let must_cancel =
        subject.gpu.mig_change_pending && subject.plan(goal).steps.contains(&Step::CancelMigModeChange);
    if let Some(failure) = resting.filter(|failure| failure.outline == Outline::of(&subject.gpu))
        && !must_cancel
    {
        report.rested = true;
        for problem in failure.causes.iter().cloned().chain(subject.plan(goal).problems) {
            if !report.problems.contains(&problem) {
                report.problems.push(problem);
            }
        }
        return;
    }
    let holds = matches!(goal, Goal::Wish(_)) && leeway.is_some_and(|leeway| leeway.holds);
    let Outcome { done, mut blocked_steps, failures, mut problems } = match (holds, &subject.record) {
        (true, None) => Outcome::default(),
        _ => execute(subject, if holds { Goal::Hold } else { goal }),
    };
    if holds && failures.is_empty() {
        let plan = subject.plan(goal);
        (blocked_steps, problems) = ([plan.steps, plan.blocked_steps].concat(), plan.problems);
        problems.retain(|problem| problem.code != Code::DeviceSettling);
        if !blocked_steps.is_empty() && !problems.iter().any(Problem::is_error) {
            let message = format!("{address} has a change waiting, which the daemon does not make unasked");
            problems.push(Problem::warning(Code::AwaitsApply, message, "run `vgpuctl apply`"));
        }
    }
    // A run that did not try the change does not know whether it would still fail.
    if !failures.is_empty() || leeway.is_none() || blocked_steps.is_empty() {
        memory::note_failure(root, address, &failures);
    }
    (report.steps, report.blocked_steps) = (done, blocked_steps);
    report.problems.extend(failures.into_iter().chain(problems));
}
