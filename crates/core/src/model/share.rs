//! What the layers agree on about shares: their policies, and how a container that has one is known.

use std::fmt;
use std::str::FromStr;

use serde::{Deserialize, Serialize};
use strum::VariantArray;
use uuid::Uuid;

use super::{PciAddress, Problem, ProblemCode, Process};

/// How a GPU's compute is divided among its shares. The numbers are xGPU's.
#[derive(
    Clone,
    Copy,
    Debug,
    PartialEq,
    Eq,
    Serialize,
    Deserialize,
    strum::IntoStaticStr,
    strum::VariantArray,
)]
#[strum(serialize_all = "kebab-case")]
#[serde(try_from = "u32", into = "u32")]
pub enum SharePolicy {
    Native = 0,
    Fixed = 1,
    Average = 2,
    Preemptive = 3,
    Weighted = 4,
    Hybrid = 5,
    WeakWeighted = 6,
}

impl SharePolicy {
    pub fn name(self) -> &'static str {
        self.into()
    }

    /// Neither MIG nor MPS can change the limit of a process that runs.
    pub fn refusal(self) -> Option<Problem> {
        let nearest = match self {
            Self::Preemptive => Self::Average,
            Self::WeakWeighted => Self::Weighted,
            _ => return None,
        };
        let message = format!(
            "policy {self} moves limits while containers run, which neither MIG nor MPS can"
        );
        Some(Problem::invalid(
            ProblemCode::Unsupported,
            message,
            format!("the nearest that they can is policy {nearest}"),
        ))
    }
}

impl fmt::Display for SharePolicy {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} ({})", *self as u32, self.name())
    }
}

impl From<SharePolicy> for u32 {
    fn from(policy: SharePolicy) -> Self {
        policy as Self
    }
}

impl TryFrom<u32> for SharePolicy {
    type Error = String;

    fn try_from(number: u32) -> Result<Self, String> {
        number.to_string().parse()
    }
}

/// By its number or its name.
impl FromStr for SharePolicy {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let is_it = |own: &Self| {
            text.trim().parse() == Ok(*own as u32) || text.trim().eq_ignore_ascii_case(own.name())
        };
        Self::VARIANTS
            .iter()
            .copied()
            .find(is_it)
            .ok_or_else(|| format!("{text:?} is not a policy from 0 to 6"))
    }
}

/// xGPU's settings that take its own kernel driver, each with the nearest thing that there is.
const UNDELIVERABLE: [(&str, &str); 2] = [
    (
        "utilization_line",
        "give the offline share a low priority, and a percentage under policy 1 (fixed)",
    ),
    (
        "uvm_disable",
        "use a GPU with MIG, where managed memory cannot outgrow its instance either",
    ),
];

/// `None` for any other key.
pub fn undeliverable(setting: &str) -> Option<Problem> {
    let (_, nearest) = UNDELIVERABLE.into_iter().find(|(key, _)| *key == setting)?;
    let message = format!("`{setting}` takes xGPU's own kernel driver; neither MIG nor MPS has it");
    Some(Problem::invalid(
        ProblemCode::Unsupported,
        message,
        format!("the nearest is to {nearest}"),
    ))
}

/// What a container was started with. It is the name of a file that is mounted in the container, so `/proc` tells
/// of every container that has a share, whatever has become of the daemon and its database.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct ShareMount {
    pub gpu: PciAddress,
    /// Of its MIG instance. `None` under MPS.
    pub start: Option<u32>,
    /// Of the share's device.
    pub uuid: Uuid,
    pub percent: Option<u32>,
}

impl ShareMount {
    /// Where it is in a container.
    pub const DIR: &str = "/run/vgpuctl-share/";
}

impl fmt::Display for ShareMount {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let [start, percent] = [self.start, self.percent]
            .map(|number| number.map_or("none".to_owned(), |own| own.to_string()));
        write!(f, "v1_{}_{start}_{}_{percent}", self.gpu, self.uuid)
    }
}

impl FromStr for ShareMount {
    type Err = ();

    fn from_str(text: &str) -> Result<Self, ()> {
        let ["v1", gpu, start, uuid, percent] = text.split('_').collect::<Vec<_>>()[..] else {
            return Err(());
        };
        let number = |text: &str| {
            (text != "none")
                .then(|| text.parse().map_err(drop))
                .transpose()
        };
        let (gpu, uuid) = (gpu.parse().map_err(drop)?, uuid.parse().map_err(drop)?);
        Ok(Self {
            gpu,
            start: number(start)?,
            uuid,
            percent: number(percent)?,
        })
    }
}

/// One that is running with a share.
#[derive(Clone, Debug, PartialEq)]
pub struct Container {
    pub ticket: ShareMount,
    /// The runtime's, shortened; or else its first pid.
    pub id: String,
    /// Never empty.
    pub pids: Vec<u32>,
    /// What its cgroups allow it of the GPU's memory.
    pub memory_cap_bytes: Option<u64>,
}

impl Container {
    pub fn as_process(&self) -> Process {
        Process {
            pid: self.pids.first().copied().unwrap_or(0),
            name: format!("container {}", self.id),
            guest: None,
        }
    }
}
