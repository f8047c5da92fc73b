//! Reads the claims of all sources, and remembers the sources across a boot.
//!
//! An unmounted directory looks like one with no guests. So each source that has been read is on record, and one that
//! is then absent, or is another directory, counts as unknown until it is back or an administrator forgets it.

use std::collections::BTreeMap;
use std::path::Path;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::Instant;

use serde::{Deserialize, Serialize};
use vgpuctl_core::config::{Config, HostSettings};
use vgpuctl_core::model::{
    Claim, HostClaims, Problem, ProblemCode, ProblemKind, UnknownClaimsReason, comma_separated,
};
use vgpuctl_core::paths;
use vgpuctl_host::claims::{self, ClaimFileReader, DirectoryIdentity};
use vgpuctl_host::{Host, files};

use super::store::{self, GpuRecordStore};
use super::{ProgressCallback, take_writer_lock};

/// The content of `claims.json`.
#[derive(Clone, Default, PartialEq, Serialize, Deserialize)]
struct RememberedClaimSources {
    /// The keys are the sources' directories.
    sources: BTreeMap<String, RememberedClaimSource>,
}

/// A source as it was when it was last read whole.
#[derive(Clone, PartialEq, Serialize, Deserialize)]
struct RememberedClaimSource {
    identity: DirectoryIdentity,
    claims: Vec<Claim>,
}

impl RememberedClaimSources {
    fn load(host: &Host) -> Result<Self, Problem> {
        Ok(store::load_private(&host.root, paths::CLAIMS)?.unwrap_or_default())
    }

    fn save(&self, host: &Host) -> Result<(), Problem> {
        store::save_document(&host.root, paths::CLAIMS, Some(self))
    }
}

impl RememberedClaimSource {
    /// Returns whether `current`, at `path`, is this source as it is now, and not a directory that
    /// a mount has yet to cover. A copy on another disk is the same source if no claim has been
    /// lost on the way.
    fn continues_as(&self, current: &Self, path: &Path) -> bool {
        if current.identity == self.identity {
            return true;
        }
        let has_left_its_mount =
            current.identity.depth_in_file_system > self.identity.depth_in_file_system;
        let has_files = files::list(path).is_ok_and(|entries| !entries.is_empty());
        !has_left_its_mount
            && has_files
            && self
                .claims
                .iter()
                .all(|claim| current.claims.contains(claim))
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum ClaimSourceState {
    Read,
    /// Some of the source's files cannot be read.
    Unreadable,
    /// The source should exist, and is absent or unmounted.
    Missing,
}

/// One source that exists or is on record, for `vgpuctl claims list`.
#[derive(Clone, Serialize)]
pub struct ClaimSourceReport {
    pub directory: String,
    pub state: ClaimSourceState,
    pub claims: Vec<Claim>,
}

/// The result of reading every source once.
struct HostClaimsScan {
    began: Instant,
    files: ClaimFileReader,
    claims: Arc<HostClaims>,
    sources: Vec<ClaimSourceReport>,
    /// `claims.json` should now hold these sources.
    known: RememberedClaimSources,
}

/// The claims of one run. All of the run's GPUs share one reading, which is repeated only if a file has changed.
pub struct ClaimReader<'a> {
    host: &'a Host,
    settings: &'a HostSettings,
    stored: Result<RememberedClaimSources, Problem>,
    latest: Mutex<HostClaimsScan>,
}

impl<'a> ClaimReader<'a> {
    pub fn read(host: &'a Host, settings: &'a HostSettings) -> Self {
        let stored = RememberedClaimSources::load(host);
        let latest = Mutex::new(read_sources(host, settings, &stored));
        Self {
            host,
            settings,
            stored,
            latest,
        }
    }

    fn lock(&self) -> MutexGuard<'_, HostClaimsScan> {
        self.latest.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Returns the claims as they were last read for any GPU.
    pub fn latest(&self) -> Arc<HostClaims> {
        self.lock().claims.clone()
    }

    /// Returns claims that are no older than this call. GPUs that ask at the same time share one
    /// check of the files.
    pub fn refreshed(&self) -> Arc<HostClaims> {
        let called_at = Instant::now();
        let mut latest = self.lock();
        if latest.began <= called_at {
            latest.began = Instant::now();
            if !latest.files.is_unchanged() {
                *latest = read_sources(self.host, self.settings, &self.stored);
            }
        }
        latest.claims.clone()
    }

    /// Puts the sources on record. The caller holds the writer's lock. A damaged record is never written over.
    pub fn save_sources(&self) -> Option<Problem> {
        let known = &self.lock().known;
        match &self.stored {
            Ok(stored) if stored != known => known
                .save(self.host)
                .err()
                .map(|problem| problem.with_kind(ProblemKind::Warning)),
            _ => None,
        }
    }

    /// Returns the problem of a record that cannot be read.
    pub fn record_problem(&self) -> Option<Problem> {
        self.stored
            .as_ref()
            .err()
            .filter(|problem| problem.is_error())
            .cloned()
    }
}

fn read_sources(
    host: &Host,
    settings: &HostSettings,
    stored: &Result<RememberedClaimSources, Problem>,
) -> HostClaimsScan {
    let began = Instant::now();
    let mut files = ClaimFileReader::new(host);
    let mut earlier = stored.clone().unwrap_or_default().sources;
    let mut known = RememberedClaimSources::default();
    let mut sources = Vec::new();
    let mut unknown = Vec::new();
    if let Err(problem) = stored {
        unknown.push(UnknownClaimsReason::Unreadable(problem.message.clone()));
    }
    let mut unreadable_snapshots = Vec::new();
    for source in claims::sources(settings) {
        let directory = source.directory().to_owned();
        let identity = files.identify(&directory);
        let mut reading = source.read(&mut files);
        let binding = reading
            .claims
            .iter()
            .filter(|claim| claim.is_needed_to_start())
            .cloned()
            .collect();
        let current = identity.map(|identity| RememberedClaimSource {
            identity,
            claims: binding,
        });
        let before = earlier.remove(&directory);
        let remedy = if current.is_none() {
            source.remedy_if_absent(host)
        } else {
            None
        };
        let state = match (&before, &current) {
            _ if !reading.unreadable.is_empty() => ClaimSourceState::Unreadable,
            (None, None) if remedy.is_none() => continue,
            (_, None) => ClaimSourceState::Missing,
            (Some(before), Some(current))
                if source.has_persistent_inode()
                    && !before.continues_as(current, &host.root.path(&directory)) =>
            {
                ClaimSourceState::Missing
            }
            (_, Some(_)) => ClaimSourceState::Read,
        };
        if source.has_only_snapshots() {
            unreadable_snapshots.append(&mut reading.unreadable);
        }
        unknown.extend(
            reading
                .unreadable
                .into_iter()
                .map(UnknownClaimsReason::Unreadable),
        );
        if state == ClaimSourceState::Missing {
            unknown.push(UnknownClaimsReason::Missing {
                directory: directory.clone(),
                remedy,
            });
        }
        // The claims on record stand in for those that cannot be read now.
        if state != ClaimSourceState::Read
            && let Some(before) = &before
        {
            let mut unread = before.claims.clone();
            unread.retain(|claim| !reading.claims.contains(claim));
            reading.claims.extend(unread);
        }
        let kept = if state == ClaimSourceState::Read {
            current
        } else {
            before.or(current)
        };
        if let Some(kept) = kept
            && !source.has_only_snapshots()
            && !claims::is_emptied_by_a_boot(&directory)
        {
            known.sources.insert(directory.clone(), kept);
        }
        sources.push(ClaimSourceReport {
            directory,
            state,
            claims: reading.claims,
        });
    }
    // A directory that has left `domain_dirs` leaves the record, unless those settings themselves may be lost.
    if !unknown.is_empty() {
        known.sources.append(&mut earlier);
    }
    let mut claims = HostClaims::new(
        sources
            .iter()
            .flat_map(|source| source.claims.clone())
            .collect(),
    );
    claims.unknown = unknown;
    claims.unreadable_snapshots = unreadable_snapshots;
    HostClaimsScan {
        began,
        files,
        claims: Arc::new(claims),
        sources,
        known,
    }
}

/// Lists the sources that exist or are on record, and gives the claims of them all.
pub fn claim_sources(host: &Host, config: &Config) -> (Vec<ClaimSourceReport>, Arc<HostClaims>) {
    let settings = GpuRecordStore::new(&host.root).host_settings(config, false, &mut Vec::new());
    let reading = read_sources(host, &settings, &RememberedClaimSources::load(host));
    (reading.sources, reading.claims)
}

/// Takes a source off the record, so that its absence no longer counts as unknown. Returns the claims that it had.
pub fn forget_claim_source(
    host: &Host,
    directory: &Path,
    progress: ProgressCallback<'_>,
) -> Result<Vec<Claim>, Problem> {
    let _lock = take_writer_lock(host, progress)?;
    let mut known = RememberedClaimSources::load(host)?;
    let name = known
        .sources
        .keys()
        .find(|name| Path::new(name) == directory)
        .cloned();
    let Some(forgotten) = name.and_then(|name| known.sources.remove(&name)) else {
        let remedy = if known.sources.is_empty() {
            "no source is on record, so there is nothing to forget".to_owned()
        } else {
            format!(
                "those on record are {}",
                comma_separated(known.sources.keys())
            )
        };
        let message = format!(
            "{} is not on record as a source of claims",
            directory.display()
        );
        return Err(Problem::invalid(ProblemCode::NotFound, message, remedy));
    };
    known.save(host)?;
    Ok(forgotten.claims)
}

/// Returns a warning for each reason why claims are not known.
pub fn claim_warnings(claims: &HostClaims) -> Vec<Problem> {
    let unknown = claims.unknown.iter().map(|unknown| {
        let code = match unknown {
            UnknownClaimsReason::Unreadable(_) => ProblemCode::DomainsUnreadable,
            UnknownClaimsReason::Missing { .. } => ProblemCode::ClaimSourceMissing,
        };
        Problem::warning(
            code,
            format!("every vGPU counts as claimed, because {unknown}"),
            unknown.remedy(),
        )
    });
    let snapshots = claims.unreadable_snapshots.iter().map(|cause| {
        let message = format!("no change can name the snapshots that it affects in {cause}");
        Problem::warning(
            ProblemCode::SnapshotsUnreadable,
            message,
            "run as root, or fix that path",
        )
    });
    unknown.chain(snapshots).collect()
}
