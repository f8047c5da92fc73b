//! Keeps the CDI files, the passes and MPS in line with the book. A container can start with a share only while it
//! would get its limits.

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};
use std::time::Duration;

use uuid::Uuid;
use vgpuctl_core::model::{
    Name, PciAddress, Problem, ProblemCode, ProblemKind, ShareMechanism, ShareMount, Time,
};
use vgpuctl_core::paths;
use vgpuctl_host::{Host, cgroup, containers, cuda, files, mps};

use super::cdi::{self, CdiSpec};
use super::{Share, percent_limit};
use crate::pool::{DeviceForm, DeviceStage, Partition, PoolContext, PoolDevice, PoolState};

const MPS_RETRY: Duration = Duration::from_secs(30);
const PODMAN: [&str; 2] = ["/usr/bin/podman", "/usr/local/bin/podman"];

pub type PublishedShares = BTreeMap<Uuid, Result<ShareMechanism, Problem>>;

#[derive(Default)]
pub struct CdiPublisher {
    /// When MPS last failed to start on a GPU, on the host's clock.
    failures: BTreeMap<PciAddress, (Duration, Problem)>,
    /// Those that are no one share's.
    pub problems: Vec<Problem>,
}

/// One pass over the shares.
struct PublishPass<'a> {
    host: &'a Host,
    book: &'a PoolState,
    sight: &'a PoolContext,
    /// The card of each GPU on which MPS is up.
    mps: BTreeMap<PciAddress, Result<Name, Problem>>,
    written: BTreeSet<PathBuf>,
    /// Why a share has no copy in `/etc/cdi`. Few runtimes need one, so the share does not fail.
    copy_failure: Option<Problem>,
}

impl CdiPublisher {
    /// Something may be left to stop or to withdraw, even if the book has nothing.
    pub fn has_traces(host: &Host) -> bool {
        let copies = files::list(&host.root.path(cdi::STATIC_DIR)).unwrap_or_default();
        containers::passes(&host.root).is_ok_and(|all| !all.is_empty())
            || !mps::started(host).is_empty()
            || copies.iter().any(|path| has_prefix(path, cdi::FILE_PREFIX))
    }

    pub fn deliver(
        &mut self,
        host: &Host,
        book: &PoolState,
        sight: &PoolContext,
        now: Time,
    ) -> PublishedShares {
        self.problems.clear();
        // The driver may be on its way out. What has been handed out stays, and nobody vouches for it.
        if sight.report.observed.paused || book.shares().next().is_none() && !Self::has_traces(host)
        {
            return PublishedShares::new();
        }
        let is_ready = |device: &PoolDevice| {
            let is_ours = sight
                .found(device.gpu)
                .is_some_and(|found| found.observed.is_pooled && !found.hangs());
            device.stage == DeviceStage::Made
                && device.fault.is_none()
                && is_ours
                && sight.exists(device)
        };
        let ready: Vec<_> = book
            .shares()
            .filter(|(_, _, device)| is_ready(device))
            .collect();
        let wanted: BTreeSet<PciAddress> = ready
            .iter()
            .filter(|(_, _, device)| device.form == DeviceForm::Mps)
            .map(|(_, _, device)| device.gpu)
            .collect();
        let mps = wanted
            .into_iter()
            .map(|gpu| (gpu, self.keep_up(host, sight, gpu)))
            .collect();
        let mut round = PublishPass {
            host,
            book,
            sight,
            mps,
            written: BTreeSet::new(),
            copy_failure: None,
        };
        let (overdue, ready): (Vec<_>, Vec<_>) = ready
            .into_iter()
            .partition(|(_, share, _)| share.is_past_its_deadline(now));
        let mut deliveries: PublishedShares = ready
            .into_iter()
            .map(|(own, share, device)| (device.uuid, round.deliver(own, share, device)))
            .collect();
        deliveries.extend(
            overdue
                .iter()
                .map(|(own, _, device)| (device.uuid, Err(super::overdue_warning(&own.name)))),
        );
        self.problems.extend(round.withdraw_the_rest());
        self.problems.extend(
            round
                .copy_failure
                .map(|failure| failure.with_kind(ProblemKind::Warning)),
        );
        self.stop_unneeded(host, book, sight);
        deliveries
    }

    fn keep_up(
        &mut self,
        host: &Host,
        sight: &PoolContext,
        gpu: PciAddress,
    ) -> Result<Name, Problem> {
        let card = sight
            .gpu(gpu)
            .and_then(|own| own.serial.as_ref()?.parse().ok());
        let card: Name = card.ok_or_else(|| {
            Problem::failed(
                ProblemCode::MpsDown,
                format!("the driver gives {gpu} no UUID to run MPS by"),
                "check that `nvidia-smi -L` works",
            )
        })?;
        let (now, failure) = (host.kernel.now(), self.failures.remove(&gpu));
        if mps::is_up(host, &card) && mps::started(host).contains(&gpu) {
            return Ok(card);
        }
        let recent = failure.filter(|(when, _)| now < *when + MPS_RETRY);
        let Some((when, problem)) = recent.or_else(|| {
            mps::start(host, gpu, &card)
                .err()
                .map(|problem| (now, problem))
        }) else {
            return Ok(card);
        };
        self.failures.insert(gpu, (when, problem.clone()));
        Err(problem)
    }

    /// Stopping MPS would end its clients' work, so any container keeps it, even one whose share is forgotten.
    fn stop_unneeded(&mut self, host: &Host, book: &PoolState, sight: &PoolContext) {
        let has_share = |gpu| {
            book.shares()
                .any(|(_, _, device)| (device.gpu, device.form) == (gpu, DeviceForm::Mps))
        };
        let has_container = |gpu| {
            sight
                .report
                .observed
                .usage
                .containers
                .iter()
                .any(|own| own.ticket.gpu == gpu)
        };
        // MPS has its GPU open, which would keep a failed one from being reset.
        let is_needed = |gpu| has_share(gpu) && sight.failure(gpu).is_none() || has_container(gpu);
        for gpu in mps::started(host)
            .into_iter()
            .filter(|gpu| !is_needed(*gpu))
        {
            // Its passes are gone by now, so this scan misses none.
            let scan = containers::scan(host);
            if scan.error.is_none() && scan.containers.iter().all(|own| own.ticket.gpu != gpu) {
                self.failures.remove(&gpu);
                self.problems.extend(mps::stop(host, gpu).err());
            }
        }
    }
}

/// After an upgrade the kernel adds a word to it.
fn own_path() -> String {
    let path = std::env::current_exe().ok();
    let path = path
        .as_deref()
        .and_then(Path::to_str)
        .unwrap_or("/usr/bin/vgpuctl");
    path.trim_end_matches(" (deleted)").to_owned()
}

fn has_prefix(path: &Path, prefix: &str) -> bool {
    files::name_as(path).is_some_and(|name: String| name.starts_with(prefix))
}

impl PublishPass<'_> {
    fn deliver(
        &mut self,
        partition: &Partition,
        share: &Share,
        device: &PoolDevice,
    ) -> Result<ShareMechanism, Problem> {
        let (host, gpu) = (self.host, device.gpu);
        let unseen = || {
            Problem::failed(
                ProblemCode::DriverNotReady,
                format!("the driver of {gpu} is not ready"),
                "wait for it",
            )
        };
        let minor = self
            .sight
            .gpu(gpu)
            .and_then(|own| own.cuda)
            .ok_or_else(unseen)?
            .minor;
        let userland = self
            .sight
            .userland
            .as_ref()
            .ok_or_else(unseen)?
            .as_ref()
            .map_err(Problem::clone)?;
        let (instance, mps) = match self
            .mps
            .get(&gpu)
            .filter(|_| device.form == DeviceForm::Mps)
        {
            Some(card) => (None, Some(card.clone()?)),
            None => {
                let ids = self
                    .sight
                    .instance(device)
                    .and_then(|live| Some((live.id, *live.compute_ids.first()?)));
                (Some(ids.ok_or_else(unseen)?), None)
            }
        };
        let nodes = cuda::device_nodes(host, minor, instance)?;
        let ticket = ShareMount {
            gpu,
            start: device.start,
            uuid: device.uuid,
            percent: percent_limit(self.book, share, device),
        };
        let pass = containers::pass_for(&ticket, &nodes);
        let caps_memory = mps.is_some() && cgroup::region(host, gpu).is_some();
        let capability = instance.map(|ids| cuda::capability_file(minor, ids));
        let name = &partition.name;
        let parcel = CdiSpec {
            partition,
            share,
            ticket,
            pass: &pass,
            nodes: &nodes,
            userland,
            capability: capability.as_deref(),
            mps: mps.as_ref(),
            program: &own_path(),
            caps_memory,
        };
        let spec = format!("{:#}\n", parcel.spec());
        let pass_dir = containers::issue(
            &host.root,
            &pass,
            partition.owner.uid(),
            &format!("{name}\n"),
        )?;
        self.written.insert(pass_dir);
        self.write(&cdi::path(cdi::DIR, name), &spec)?;
        // The copy outlasts a reboot, but starts no container until its pass is back.
        if PODMAN.iter().any(|path| host.programs.is_installed(path))
            && let Err(failure) = self.write(&cdi::path(cdi::STATIC_DIR, name), &spec)
        {
            self.copy_failure = Some(failure);
        }
        Ok(match mps {
            None => ShareMechanism::Mig,
            Some(_) if caps_memory => ShareMechanism::MpsCgroup,
            Some(_) => ShareMechanism::Mps,
        })
    }

    fn write(&mut self, path: &str, text: &str) -> Result<(), Problem> {
        let path = self.host.root.path(path);
        if files::read(&path, text.len() as u64)
            .ok()
            .is_none_or(|old| old != text.as_bytes())
        {
            files::replace(&path, text.as_bytes())
                .map_err(|error| files::cannot_write(&path, &error))?;
        }
        self.written.insert(path);
        Ok(())
    }

    /// The passes go last, since they show that there is something to withdraw.
    fn withdraw_the_rest(&self) -> Vec<Problem> {
        let mut problems = Vec::new();
        for dir in [cdi::DIR, cdi::STATIC_DIR] {
            let dir = self.host.root.path(dir);
            let is_stale = |path: &&PathBuf| {
                !self.written.contains(*path) && has_prefix(path, cdi::FILE_PREFIX)
            };
            let withdrawn = files::list(&dir).and_then(|all| {
                all.iter()
                    .filter(is_stale)
                    .try_for_each(|path| files::remove(path))
            });
            problems.extend(
                withdrawn
                    .err()
                    .map(|error| files::cannot_write(&dir, &error)),
            );
        }
        let root = &self.host.root;
        if let Err(error) = containers::withdraw_where(root, |pass| !self.written.contains(pass)) {
            problems.push(files::cannot_write(&root.path(paths::PASSES), &error));
        }
        problems
    }
}
