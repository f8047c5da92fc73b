//! Who changed what, when and why.

use serde::{Deserialize, Serialize};
use utoipa::ToSchema;
use vgpuctl_core::model::Problem;

#[derive(Serialize, Deserialize, ToSchema)]
#[schema(as = History)]
pub struct HistoryList {
    /// The newest first.
    pub value: Vec<HistoryEntry>,
}

#[derive(Debug, Serialize, Deserialize, ToSchema)]
pub struct HistoryEntry {
    /// Grows with each entry.
    pub id: i64,
    #[schema(format = DateTime)]
    pub time: String,
    /// A local user, a client of `[api]`, or `daemon`.
    pub who: String,
    /// The verb, or `job`, `pool`, `start`, `reload`, `repair` or `stop`.
    pub why: String,
    /// What the daemon had found, if this is a repair.
    #[serde(default)]
    pub cause: Option<String>,
    pub job: Option<String>,
    pub gpu: Option<String>,
    /// Where the definition was that the GPU followed.
    pub definition: Option<String>,
    /// `done`, `failed`, or `unfinished` for a run that is in progress or was killed.
    pub outcome: String,
    pub changes: Vec<String>,
    pub problems: Vec<Problem>,
}
