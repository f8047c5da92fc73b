//! Which GPUs a job is for, and whether it may have them. It goes by the last look, and asks no driver.

use vgpuctl_core::config::Config;
use vgpuctl_core::model::{Gpu, GpuSelector, PciAddress, Problem, ProblemCode, listed};
use vgpuctl_core::plan;

use super::{GpuMode, JobGoal};
use crate::reconcile::{RunReport, pause_refusal};

/// The request is sound, and something else is in its way.
pub fn is_conflict(problem: &Problem) -> bool {
    matches!(
        problem.code,
        ProblemCode::DefinedInConfig | ProblemCode::ConfigInvalid | ProblemCode::Paused
    )
}

/// `None` where neither the driver nor a record says.
pub fn can_be_partitioned(gpu: &Gpu) -> Option<bool> {
    gpu.catalogue
        .as_ref()
        .filter(|_| !gpu.lacks_types())
        .map(|_| !plan::equal_counts(gpu, None).is_empty())
}

pub struct JobTargets<'a> {
    pub report: &'a RunReport,
    /// The one in force, and the one on disk, which would shadow the job at the next reload or boot.
    pub configs: &'a [&'a Config],
    pub hostname: &'a str,
}

impl JobTargets<'_> {
    /// With no `names`, it is for every GPU that is capable, and that the config does not set aside.
    pub fn gpus_for(
        &self,
        task: JobGoal,
        names: Option<&[String]>,
    ) -> Result<Vec<PciAddress>, Vec<Problem>> {
        self.check_host().map_err(|problem| vec![problem])?;
        let all = || {
            self.report
                .gpus
                .iter()
                .filter_map(|found| found.observed.gpu.as_ref())
        };
        let (mut gpus, mut problems): (Vec<&Gpu>, Vec<Problem>) = Default::default();
        for name in names.unwrap_or_default() {
            match self
                .report
                .named(name)
                .and_then(|found| found.observed.gpu.as_ref())
            {
                Some(gpu) => gpus.push(gpu),
                None => problems.push(self.no_such_gpu(name)),
            }
        }
        if names.is_none() {
            // One that should be with its driver and is not fails its step, and is not passed over in silence.
            let is_capable = |gpu: &&Gpu| match task {
                JobGoal::Cut { .. } => can_be_partitioned(gpu).unwrap_or(!gpu.is_passed_through()),
                JobGoal::Switch(_) => misfit(gpu, task).is_none(),
            };
            let capable: Vec<&Gpu> = all()
                .filter(|gpu| gpu.can_be_cut())
                .filter(is_capable)
                .collect();
            gpus.extend(capable.iter().filter(|gpu| !self.is_set_aside(gpu)));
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
                .filter_map(|gpu| self.conflict(gpu).or_else(|| misfit(gpu, task))),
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
        let mistakes = self.configs.iter().flat_map(|config| {
            let unreadable = config
                .definitions
                .iter()
                .filter(|own| own.selector == GpuSelector::Unknown);
            config.problems.iter().chain(
                unreadable
                    .filter_map(|own| own.wish.as_ref().err())
                    .flatten(),
            )
        });
        mistakes.take(1).try_for_each(|mistake| {
            let message = format!(
                "there is no telling which GPUs the config selects: {}",
                mistake.placed_message()
            );
            Err(Problem::invalid(
                ProblemCode::ConfigInvalid,
                message,
                "mend it, and run `vgpuctl apply`",
            ))
        })
    }

    fn choices(&self, gpu: &Gpu) -> impl Iterator<Item = plan::DefinitionChoice<'_>> {
        self.configs.iter().map(move |config| {
            plan::select(
                config,
                plan::StoredDefinitions::default(),
                self.hostname,
                gpu,
                &[],
            )
        })
    }

    /// It is in a pool, or has `unmanaged = true`.
    fn is_set_aside(&self, gpu: &Gpu) -> bool {
        self.choices(gpu).any(|choice| {
            choice.pool.is_some()
                || choice.winner.is_some() && choice.wish.is_none() && choice.problems.is_empty()
        })
    }

    pub(super) fn conflict(&self, gpu: &Gpu) -> Option<Problem> {
        let place = self
            .choices(gpu)
            .find_map(|choice| choice.pool.map(|pool| &pool.place).or(choice.winner))?;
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
            .filter(|found| found.observed.gpu.is_some())
            .map(|found| found.pci_address);
        let shown: String = name.chars().take(64).collect();
        let remedy = format!(
            "name one by its PCI address; this host has [{}]",
            listed(present)
        );
        Problem::invalid(
            ProblemCode::GpuMissing,
            format!("there is no GPU {shown:?}"),
            remedy,
        )
    }
}

/// What is not known yet is left to the job's step.
fn misfit(gpu: &Gpu, task: JobGoal) -> Option<Problem> {
    let unsupported = || {
        let message = format!("the driver offers no equal vGPUs on {}", gpu.address);
        Problem::invalid(
            ProblemCode::NoVgpuSupport,
            message,
            "`vgpuctl types` shows what it offers",
        )
    };
    let JobGoal::Cut { count, series } = task else {
        // It is also the way out of passthrough for a GPU that has no partitions to go to.
        let is_futile = task == JobGoal::Switch(GpuMode::Partitions)
            && !gpu.is_passed_through()
            && !gpu.is_stranded();
        return (is_futile && can_be_partitioned(gpu) == Some(false)).then(unsupported);
    };
    let Some(is_capable) = can_be_partitioned(gpu) else {
        let message = format!("no GPU can be cut into {count} partitions");
        return (!(1..=256).contains(&count))
            .then(|| Problem::invalid(ProblemCode::DoesNotFit, message, "use 1 to 256"));
    };
    let (address, counts) = (gpu.address, plan::equal_counts(gpu, series));
    let offered = plan::series_on_offer(gpu.catalogue.as_ref()?);
    if !is_capable {
        return Some(unsupported());
    }
    if let Some(series) = series.filter(|_| counts.is_empty()) {
        let message = format!("{address} has no {series}-series types");
        return Some(Problem::invalid(
            ProblemCode::UnknownSeries,
            message,
            format!("it offers {}", listed(offered)),
        ));
    }
    let valid = listed(counts.iter().rev());
    let message =
        format!("{address} cannot be cut into {count} partitions; the valid counts are {valid}");
    let other = offered
        .into_iter()
        .find(|other| plan::equal_counts(gpu, Some(*other)).contains(&count));
    let remedy = "use one of those".to_owned()
        + &other
            .map(|other| format!(", or the series {other}"))
            .unwrap_or_default();
    (!counts.contains(&count)).then(|| Problem::invalid(ProblemCode::DoesNotFit, message, remedy))
}
