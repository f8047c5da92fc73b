//! A job for a whole cluster. It is validated on every host, and then deployed on one host after another, as a job of
//! that host's own. This module is pure.

use serde::{Deserialize, Serialize};
use uuid::Uuid;
use vgpuctl_agent::jobs::{DeploymentMode, Job, JobGoal, StepStatus};
use vgpuctl_core::model::{HostName, PciAddress, Problem, ProblemCode, WallTime, derived_uuid};

/// The cluster stores its latest job under this name.
pub const JOB_NAME: &str = "latest";
/// A job for more would not fit in one object.
const MAX_HOSTS: usize = 1000;
const MAX_GPUS: usize = 4096;
const MAX_MESSAGE_CHARACTERS: usize = 200;

/// The `GpuJob`. A caller creates or cancels it, and the leader advances it.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct ClusterJob {
    pub id: Uuid,
    pub who: String,
    pub goal: JobGoal,
    pub mode: DeploymentMode,
    pub started: WallTime,
    pub ended: Option<WallTime>,
    pub is_cancelled: bool,
    /// The leader lists the hosts when it first sees the job.
    pub hosts: Vec<JobHost>,
    pub error: Option<Problem>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct JobHost {
    pub name: HostName,
    pub validation: HostJobProgress,
    pub deployment: Option<HostJobProgress>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct HostJobProgress {
    pub started: Option<String>,
    pub ended: Option<String>,
    /// A host with no GPU that the job could be for ends with none here.
    pub gpus: Vec<(PciAddress, StepStatus)>,
    /// This is the first of its errors.
    pub error: Option<Problem>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct HostJobOrder {
    /// The host's own job has this id, so an order that comes again makes no second one.
    pub id: Uuid,
    pub who: String,
    pub goal: JobGoal,
    pub mode: DeploymentMode,
}

/// What the leader knows of one host's work on a job.
pub enum HostJobNews<'a> {
    Reporting(Option<&'a (Uuid, HostJobProgress)>),
    Silent,
    Lost,
}

fn shortened(problem: &Problem) -> Problem {
    let short = |text: &str| -> String { text.chars().take(MAX_MESSAGE_CHARACTERS).collect() };
    // A host's own remedy names `gpus`, which a cluster's job does not take.
    let remedy = if problem.code == ProblemCode::DefinedInConfig {
        "take the GPU out of that file, or give it `unmanaged = true`, and reload"
    } else {
        &problem.remedy
    };
    Problem::failed(problem.code, short(&problem.message), short(remedy)).with_kind(problem.kind)
}

impl HostJobProgress {
    pub fn of(job: &Job) -> Self {
        Self {
            started: Some(job.started.clone()),
            ended: job.ended.clone(),
            gpus: job
                .steps
                .iter()
                .map(|step| (step.gpu, step.status))
                .collect(),
            error: job.errors().next().map(shortened),
        }
    }

    pub fn ended_with(error: Option<&Problem>, now: WallTime) -> Self {
        Self {
            ended: Some(now.to_string()),
            error: error.map(shortened),
            ..Self::default()
        }
    }

    fn follow(
        &mut self,
        order_id: Uuid,
        news: HostJobNews<'_>,
        waits_if_silent: bool,
        now: WallTime,
    ) {
        match news {
            _ if self.ended.is_some() => {}
            HostJobNews::Reporting(Some((id, progress))) if *id == order_id => {
                self.clone_from(progress)
            }
            HostJobNews::Reporting(_) => {}
            HostJobNews::Silent if waits_if_silent => {}
            HostJobNews::Silent | HostJobNews::Lost => {
                let silence = Problem::failed(
                    ProblemCode::HostSilent,
                    "it is silent",
                    "bring it back, or delete its GpuHost, and run the job again",
                );
                self.ended = Some(now.to_string());
                self.error = Some(silence);
            }
        }
    }
}

impl ClusterJob {
    pub fn new(who: String, goal: JobGoal, mode: DeploymentMode, now: WallTime) -> Self {
        Self {
            id: Uuid::new_v4(),
            who,
            goal,
            mode,
            started: now,
            ended: None,
            is_cancelled: false,
            hosts: Vec::new(),
            error: None,
        }
    }

    /// Describes the job of a host that is a cluster of one.
    pub fn of_one_host(name: HostName, job: &Job) -> Self {
        let time = |text: &str| text.parse().unwrap_or_default();
        let progress = HostJobProgress::of(job);
        let is_deployment = job.mode == DeploymentMode::Deploy;
        Self {
            id: job.id,
            ended: job.ended.as_deref().map(time),
            error: job.ended.as_ref().and(progress.error.clone()),
            hosts: vec![JobHost {
                name,
                deployment: is_deployment.then(|| progress.clone()),
                validation: if is_deployment {
                    HostJobProgress::default()
                } else {
                    progress
                },
            }],
            ..Self::new(job.who.clone(), job.task, job.mode, time(&job.started))
        }
    }

    fn order_id(&self, mode: DeploymentMode) -> Uuid {
        derived_uuid(&format!("{} {mode:?}", self.id))
    }

    /// Gives the order of each host that has work to do.
    pub fn orders(&self) -> impl Iterator<Item = (&HostName, HostJobOrder)> {
        self.hosts.iter().filter_map(|host| {
            let (mode, progress) = match &host.deployment {
                Some(deployment) => (DeploymentMode::Deploy, deployment),
                None => (DeploymentMode::Validate, &host.validation),
            };
            if self.ended.is_some() || progress.ended.is_some() {
                return None;
            }
            Some((
                &host.name,
                HostJobOrder {
                    id: self.order_id(mode),
                    who: self.who.clone(),
                    goal: self.goal,
                    mode,
                },
            ))
        })
    }

    fn end(&mut self, error: Option<Problem>, now: WallTime) {
        self.ended = Some(now);
        self.error = error;
    }

    fn first_error(&self) -> Option<Problem> {
        self.hosts.iter().find_map(|host| {
            let error = host
                .deployment
                .as_ref()
                .unwrap_or(&host.validation)
                .error
                .clone()?;
            Some(Problem {
                message: format!("on {}: {}", host.name, error.message),
                ..error
            })
        })
    }

    pub fn gpu_count(&self) -> usize {
        self.hosts
            .iter()
            .map(|host| host.validation.gpus.len())
            .sum()
    }

    pub fn advance<'a>(
        &mut self,
        all_hosts: &[&HostName],
        news_of: impl Fn(&HostName) -> HostJobNews<'a>,
        now: WallTime,
    ) {
        let too_large = || {
            let message = format!("a job is for at most {MAX_HOSTS} hosts and {MAX_GPUS} GPUs");
            Some(Problem::invalid(
                ProblemCode::Limit,
                message,
                "run a job on each host with --host",
            ))
        };
        if self.ended.is_some() {
            return;
        }
        if all_hosts.len() > MAX_HOSTS {
            return self.end(too_large(), now);
        }
        if self.hosts.is_empty() {
            let new = |name: &&HostName| JobHost {
                name: (*name).clone(),
                validation: HostJobProgress::default(),
                deployment: None,
            };
            self.hosts = all_hosts.iter().map(new).collect();
        }
        let validation_id = self.order_id(DeploymentMode::Validate);
        let deployment_id = self.order_id(DeploymentMode::Deploy);
        for host in &mut self.hosts {
            host.validation
                .follow(validation_id, news_of(&host.name), false, now);
            if let Some(deployment) = &mut host.deployment {
                deployment.follow(deployment_id, news_of(&host.name), true, now);
            }
        }
        if self.gpu_count() > MAX_GPUS {
            self.hosts.clear();
            return self.end(too_large(), now);
        }
        let mut deployments = self
            .hosts
            .iter()
            .filter_map(|host| host.deployment.as_ref());
        // A host's change is never cut short.
        if deployments.any(|deployment| deployment.ended.is_none()) {
            return;
        }
        if self.is_cancelled {
            return self.end(self.first_error(), now);
        }
        if self
            .hosts
            .iter()
            .any(|host| host.validation.ended.is_none())
        {
            return;
        }
        let no_gpu = || {
            Problem::invalid(
                ProblemCode::GpuMissing,
                "no host has a GPU that the job could be for",
                "take the GPUs out of the hosts' configs and pools",
            )
        };
        let error = self
            .first_error()
            .or_else(|| (self.gpu_count() == 0).then(no_gpu));
        let next = self
            .hosts
            .iter_mut()
            .find(|host| host.deployment.is_none() && !host.validation.gpus.is_empty());
        match next {
            Some(host) if error.is_none() && self.mode == DeploymentMode::Deploy => {
                host.deployment = Some(HostJobProgress::default())
            }
            _ => self.end(error, now),
        }
    }
}
