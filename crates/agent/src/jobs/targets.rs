//! Decides which GPUs a job is for, and whether it may have them. The decision goes by the last
//! observation, and asks no driver.

use vgpuctl_core::config::Config;
use vgpuctl_core::model::{
    GpuSelector, ObservedGpu, PciAddress, Problem, ProblemCode, comma_separated,
};
use vgpuctl_core::plan;

use super::{GpuMode, JobGoal};
use crate::reconcile::{ReconcileReport, pause_refusal};

/// Returns whether the problem means that the request is sound, and something else is in its way.
pub fn is_conflict(problem: &Problem) -> bool {
    matches!(
        problem.code,
        ProblemCode::DefinedInConfig | ProblemCode::ConfigInvalid | ProblemCode::Paused
    )
}

/// Returns whether the GPU offers equal vGPUs, or `None` if neither the driver nor a record says.
pub fn can_be_partitioned(gpu: &ObservedGpu) -> Option<bool> {
    if gpu.catalogue.is_none() || gpu.lacks_types() {
        return None;
    }
    Some(!plan::equal_counts(gpu, None).is_empty())
}

pub struct JobTargetGpuFinder<'a> {
    pub report: &'a ReconcileReport,
    /// These are the config in force and the one on disk, which would shadow the job at the next
    /// reload or boot.
    pub configs: &'a [&'a Config],
    pub hostname: &'a str,
}

impl JobTargetGpuFinder<'_> {
    /// Returns the job's GPUs. A job without `names` is for every capable GPU that the config does
    /// not exclude.
    pub fn gpus_for(
        &self,
        goal: JobGoal,
        names: Option<&[String]>,
    ) -> Result<Vec<PciAddress>, Vec<Problem>> {
        self.check_host()?;
        let mut gpus = Vec::new();
        let mut problems = Vec::new();
        for name in names.unwrap_or_default() {
            match self
                .report
                .find_gpu(name)
                .and_then(|gpu_report| gpu_report.observed.gpu.as_ref())
            {
                Some(gpu) => gpus.push(gpu),
                None => problems.push(self.no_such_gpu(name)),
            }
        }
        if names.is_none() {
            // A GPU that wrongly lacks its driver fails its step, and is not skipped in silence.
            let is_capable = |gpu: &&ObservedGpu| match goal {
                JobGoal::Cut { .. } => can_be_partitioned(gpu).unwrap_or(!gpu.is_passed_through()),
                JobGoal::Switch(_) => why_unsuitable(gpu, goal).is_none(),
            };
            let capable: Vec<&ObservedGpu> = self
                .report
                .observed_gpus()
                .filter(|gpu| gpu.can_be_partitioned())
                .filter(is_capable)
                .collect();
            gpus.extend(capable.iter().filter(|gpu| !self.is_excluded(gpu)));
            if gpus.is_empty() {
                problems.extend(capable.iter().filter_map(|gpu| self.conflict(gpu)));
                let message = "this host has no GPU that the job could be for";
                problems.push(Problem::invalid(
                    ProblemCode::GpuMissing,
                    message,
                    "`vgpuctl types` shows what each offers",
                ));
            }
        }
        gpus.sort_by_key(|gpu| gpu.address);
        gpus.dedup_by_key(|gpu| gpu.address);
        problems.extend(
            gpus.iter()
                .filter_map(|gpu| self.conflict(gpu).or_else(|| why_unsuitable(gpu, goal))),
        );
        problems.sort_by_key(|problem| !is_conflict(problem));
        if problems.is_empty() {
            Ok(gpus.iter().map(|gpu| gpu.address).collect())
        } else {
            Err(problems)
        }
    }

    pub(super) fn check_host(&self) -> Result<(), Problem> {
        if self.report.observed.paused {
            return Err(pause_refusal());
        }
        let mut mistakes = self.configs.iter().flat_map(|config| {
            let unreadable = config
                .definitions
                .iter()
                .filter(|definition| definition.selector == GpuSelector::Unknown);
            config.problems.iter().chain(
                unreadable
                    .filter_map(|definition| definition.spec.as_ref().err())
                    .flatten(),
            )
        });
        let Some(mistake) = mistakes.next() else {
            return Ok(());
        };
        let message = format!(
            "there is no telling which GPUs the config selects: {}",
            mistake.message_with_location()
        );
        Err(Problem::invalid(
            ProblemCode::ConfigInvalid,
            message,
            "fix it, and run `vgpuctl apply`",
        ))
    }

    fn choices(&self, gpu: &ObservedGpu) -> impl Iterator<Item = plan::WinningDefinition<'_>> {
        self.configs.iter().map(move |config| {
            plan::select(
                config,
                plan::JobAndPoolDefinitions::default(),
                self.hostname,
                gpu,
                &[],
            )
        })
    }

    /// Returns whether the GPU is in a pool, or has `unmanaged = true`.
    fn is_excluded(&self, gpu: &ObservedGpu) -> bool {
        self.choices(gpu).any(|choice| {
            choice.pool.is_some()
                || choice.winner.is_some() && choice.spec.is_none() && choice.problems.is_empty()
        })
    }

    pub(super) fn conflict(&self, gpu: &ObservedGpu) -> Option<Problem> {
        let place = self
            .choices(gpu)
            .find_map(|choice| choice.pool.map(|pool| &pool.location).or(choice.winner))?;
        let message = format!(
            "{} is selected at {place}, which shadows any job",
            gpu.address
        );
        let remedy = "change the GPU there, or take it out of that file and reload; `gpus` limits a job to others";
        Some(Problem::invalid(ProblemCode::DefinedInConfig, message, remedy).at(place))
    }

    fn no_such_gpu(&self, name: &str) -> Problem {
        let present = self
            .report
            .gpus
            .iter()
            .filter(|gpu_report| gpu_report.observed.gpu.is_some())
            .map(|gpu_report| gpu_report.pci_address);
        let shown: String = name.chars().take(64).collect();
        let remedy = format!(
            "name one by its PCI address; this host has [{}]",
            comma_separated(present)
        );
        Problem::invalid(
            ProblemCode::GpuMissing,
            format!("there is no GPU {shown:?}"),
            remedy,
        )
    }
}

/// Returns why the GPU cannot meet the goal. What is not known yet is left to the job's step.
fn why_unsuitable(gpu: &ObservedGpu, goal: JobGoal) -> Option<Problem> {
    let unsupported = || {
        let message = format!("the driver offers no equal vGPUs on {}", gpu.address);
        Problem::invalid(
            ProblemCode::NoVgpuSupport,
            message,
            "`vgpuctl types` shows what it offers",
        )
    };
    let JobGoal::Cut { count, series } = goal else {
        // The switch is also the way out of passthrough for a GPU that has no partitions to go to.
        let is_futile = goal == JobGoal::Switch(GpuMode::Partitions)
            && !gpu.is_passed_through()
            && !gpu.is_half_unbound();
        return (is_futile && can_be_partitioned(gpu) == Some(false)).then(unsupported);
    };
    let Some(is_capable) = can_be_partitioned(gpu) else {
        let message = format!("no GPU can be cut into {count} partitions");
        return (!(1..=256).contains(&count))
            .then(|| Problem::invalid(ProblemCode::DoesNotFit, message, "use 1 to 256"));
    };
    let address = gpu.address;
    let counts = plan::equal_counts(gpu, series);
    let offered = plan::offered_series(gpu.catalogue.as_ref()?);
    if !is_capable {
        return Some(unsupported());
    }
    if let Some(series) = series
        && counts.is_empty()
    {
        let message = format!("{address} has no {series}-series types");
        return Some(Problem::invalid(
            ProblemCode::UnknownSeries,
            message,
            format!("it offers {}", comma_separated(offered)),
        ));
    }
    if counts.contains(&count) {
        return None;
    }
    let valid = comma_separated(counts.iter().rev());
    let message =
        format!("{address} cannot be cut into {count} partitions; the valid counts are {valid}");
    let other = offered
        .into_iter()
        .find(|other| plan::equal_counts(gpu, Some(*other)).contains(&count));
    let remedy = match other {
        Some(other) => format!("use one of those, or the series {other}"),
        None => "use one of those".to_owned(),
    };
    Some(Problem::invalid(ProblemCode::DoesNotFit, message, remedy))
}
