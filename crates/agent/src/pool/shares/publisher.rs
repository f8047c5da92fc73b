//! Keeps the CDI files, the passes and MPS in line with the pools' state. A container can start
//! with a share only while it would get its limits.

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};
use std::time::Duration;

use uuid::Uuid;
use vgpuctl_core::model::{
    ObjectName, PciAddress, Problem, ProblemCode, ProblemKind, ShareMechanism, ShareMount, WallTime,
};
use vgpuctl_core::paths;
use vgpuctl_host::{Host, cgroup, containers, cuda, files, mps};

use super::cdi::{self, ShareCdiFileInput};
use super::{Share, percent_limit};
use crate::pool::{
    DeviceLifecycleStage, Partition, PoolDevice, PoolDeviceKind, PoolHostContext, PoolState,
};

const MPS_RETRY: Duration = Duration::from_secs(30);
const PODMAN: [&str; 2] = ["/usr/bin/podman", "/usr/local/bin/podman"];

/// The mechanism of each published share, or the reason why it has none, by its device's UUID.
pub type ShareCdiResults = BTreeMap<Uuid, Result<ShareMechanism, Problem>>;

/// Writes and withdraws the shares' CDI files, and starts and stops MPS for them.
#[derive(Default)]
pub struct CdiPublisher {
    /// This map says when, on the host's clock, and why MPS last failed to start on each GPU.
    mps_failures: BTreeMap<PciAddress, (Duration, Problem)>,
    /// These problems belong to no single share.
    pub problems: Vec<Problem>,
}

/// One pass that writes the CDI file of each share, and withdraws the other files.
struct CdiPublishPass<'a> {
    host: &'a Host,
    state: &'a PoolState,
    context: &'a PoolHostContext,
    /// This map has the card's UUID for each GPU on which MPS is up.
    mps: BTreeMap<PciAddress, Result<ObjectName, Problem>>,
    written: BTreeSet<PathBuf>,
    /// This problem says why a share has no copy in `/etc/cdi`. Few runtimes need one, so the share
    /// does not fail.
    copy_failure: Option<Problem>,
}

impl CdiPublisher {
    /// Says whether something may be left to stop or to withdraw, even if the pools' state has no
    /// share.
    pub fn has_leftovers(host: &Host) -> bool {
        let copies = files::list(&host.root.path(cdi::STATIC_DIR)).unwrap_or_default();
        containers::mount_sources(&host.root).is_ok_and(|all| !all.is_empty())
            || !mps::started_gpus(host).is_empty()
            || copies.iter().any(|path| has_prefix(path, cdi::FILE_PREFIX))
    }

    pub fn publish_shares(
        &mut self,
        host: &Host,
        state: &PoolState,
        context: &PoolHostContext,
        now: WallTime,
    ) -> ShareCdiResults {
        self.problems.clear();
        // The driver may be on its way out. What has been handed out stays, and nobody vouches for
        // it.
        if context.report.observed.paused
            || state.shares().next().is_none() && !Self::has_leftovers(host)
        {
            return ShareCdiResults::new();
        }
        let is_ready = |device: &PoolDevice| {
            let is_ours = context
                .gpu_report(device.gpu)
                .is_some_and(|gpu_report| gpu_report.observed.is_pooled && !gpu_report.hangs());
            device.stage == DeviceLifecycleStage::Made
                && device.fault.is_none()
                && is_ours
                && context.exists(device)
        };
        let ready: Vec<_> = state
            .shares()
            .filter(|(_, _, device)| is_ready(device))
            .collect();
        let wanted: BTreeSet<PciAddress> = ready
            .iter()
            .filter(|(_, _, device)| device.form == PoolDeviceKind::Mps)
            .map(|(_, _, device)| device.gpu)
            .collect();
        let mps = wanted
            .into_iter()
            .map(|gpu| (gpu, self.ensure_mps_is_up(host, context, gpu)))
            .collect();
        let mut publish_pass = CdiPublishPass {
            host,
            state,
            context,
            mps,
            written: BTreeSet::new(),
            copy_failure: None,
        };
        let mut published = ShareCdiResults::new();
        for (partition, share, device) in ready {
            let result = if share.is_past_its_deadline(now) {
                Err(super::overdue_warning(&partition.name))
            } else {
                publish_pass.publish_share(partition, share, device)
            };
            published.insert(device.uuid, result);
        }
        self.problems.extend(publish_pass.withdraw_stale_files());
        self.problems.extend(
            publish_pass
                .copy_failure
                .map(|failure| failure.with_kind(ProblemKind::Warning)),
        );
        self.stop_unneeded_mps(host, state, context);
        published
    }

    fn ensure_mps_is_up(
        &mut self,
        host: &Host,
        context: &PoolHostContext,
        gpu: PciAddress,
    ) -> Result<ObjectName, Problem> {
        let card = context
            .gpu(gpu)
            .and_then(|gpu| gpu.serial.as_ref()?.parse().ok());
        let card: ObjectName = card.ok_or_else(|| {
            Problem::failed(
                ProblemCode::MpsDown,
                format!("the driver gives {gpu} no UUID to run MPS by"),
                "check that `nvidia-smi -L` works",
            )
        })?;
        let now = host.kernel.now();
        let failure = self.mps_failures.remove(&gpu);
        if mps::is_up(host, &card) && mps::started_gpus(host).contains(&gpu) {
            return Ok(card);
        }
        let (when, problem) = match failure {
            Some((when, problem)) if now < when + MPS_RETRY => (when, problem),
            _ => match mps::start(host, gpu, &card) {
                Ok(()) => return Ok(card),
                Err(problem) => (now, problem),
            },
        };
        self.mps_failures.insert(gpu, (when, problem.clone()));
        Err(problem)
    }

    /// Stopping MPS would end its clients' work, so any container keeps it, even one whose share is
    /// forgotten.
    fn stop_unneeded_mps(&mut self, host: &Host, state: &PoolState, context: &PoolHostContext) {
        let has_share = |gpu| {
            state
                .shares()
                .any(|(_, _, device)| device.gpu == gpu && device.form == PoolDeviceKind::Mps)
        };
        let has_container = |gpu| {
            context
                .host_users()
                .containers
                .iter()
                .any(|container| container.mount.gpu == gpu)
        };
        // MPS has its GPU open, which would keep a failed one from being reset.
        let is_needed =
            |gpu| has_share(gpu) && context.gpu_failure(gpu).is_none() || has_container(gpu);
        for gpu in mps::started_gpus(host)
            .into_iter()
            .filter(|gpu| !is_needed(*gpu))
        {
            // The GPU's passes are gone by now, so this scan misses no container.
            let scan = containers::scan(host);
            if scan.error.is_none()
                && scan
                    .containers
                    .iter()
                    .all(|container| container.mount.gpu != gpu)
            {
                self.mps_failures.remove(&gpu);
                self.problems.extend(mps::stop(host, gpu).err());
            }
        }
    }
}

/// Gives the path of this program. After an upgrade the kernel adds a word to it, which is dropped.
fn current_program() -> String {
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

impl CdiPublishPass<'_> {
    fn publish_share(
        &mut self,
        partition: &Partition,
        share: &Share,
        device: &PoolDevice,
    ) -> Result<ShareMechanism, Problem> {
        let host = self.host;
        let gpu = device.gpu;
        let driver_not_ready = || {
            Problem::failed(
                ProblemCode::DriverNotReady,
                format!("the driver of {gpu} is not ready"),
                "wait for it",
            )
        };
        let minor = self
            .context
            .gpu(gpu)
            .and_then(|gpu| gpu.cuda)
            .ok_or_else(driver_not_ready)?
            .minor;
        let driver_files = self
            .context
            .cuda_driver_files
            .as_ref()
            .ok_or_else(driver_not_ready)?
            .as_ref()
            .map_err(Problem::clone)?;
        let (instance, mps) = match self.mps.get(&gpu) {
            Some(card) if device.form == PoolDeviceKind::Mps => (None, Some(card.clone()?)),
            _ => {
                let ids = self
                    .context
                    .live_instance(device)
                    .and_then(|live| Some((live.id, *live.compute_ids.first()?)));
                (Some(ids.ok_or_else(driver_not_ready)?), None)
            }
        };
        let nodes = cuda::device_nodes(host, minor, instance)?;
        let mount = ShareMount {
            gpu,
            start: device.start,
            uuid: device.uuid,
            percent: percent_limit(self.state, share, device),
        };
        let pass = containers::mount_source_for(&mount, &nodes);
        let caps_memory = mps.is_some() && cgroup::region(host, gpu).is_some();
        let capability = instance.map(|ids| cuda::capability_file(minor, ids));
        let name = &partition.name;
        let cdi_spec = ShareCdiFileInput {
            partition,
            share,
            mount,
            pass: &pass,
            nodes: &nodes,
            driver_files,
            capability: capability.as_deref(),
            mps: mps.as_ref(),
            program: &current_program(),
            caps_memory,
        };
        let json = format!("{:#}\n", cdi_spec.to_json());
        let pass_dir = containers::create_mount_source(
            &host.root,
            &pass,
            partition.owner.uid(),
            &format!("{name}\n"),
        )?;
        self.written.insert(pass_dir);
        self.write(&cdi::path(cdi::DIR, name), &json)?;
        // The copy outlasts a reboot, but starts no container until its pass is back.
        if PODMAN.iter().any(|path| host.programs.is_installed(path))
            && let Err(failure) = self.write(&cdi::path(cdi::STATIC_DIR, name), &json)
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
            files::replace(&path, text.as_bytes()).map_err(files::write_problem(&path))?;
        }
        self.written.insert(path);
        Ok(())
    }

    /// The passes go last, since they show that there is something to withdraw.
    fn withdraw_stale_files(&self) -> Vec<Problem> {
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
            if let Err(error) = withdrawn {
                problems.push(files::cannot_write(&dir, &error));
            }
        }
        let root = &self.host.root;
        if let Err(error) =
            containers::remove_mount_sources_where(root, |pass| !self.written.contains(pass))
        {
            problems.push(files::cannot_write(
                &root.path(paths::SHARE_MOUNT_SOURCES),
                &error,
            ));
        }
        problems
    }
}
