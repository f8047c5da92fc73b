//! Forgets a GPU.

use vgpuctl_core::config::Config;
use vgpuctl_core::model::{
    GpuRecord, GpuState, HostUsers, PciAddress, Problem, ProblemCode, VfioNodes, listed,
};
use vgpuctl_host::{Host, definitions};

use super::store::RecordStore;
use super::{
    ProgressCallback, RunMode, RunReport, RunRequest, boot_notes, job_definitions, run_locked,
    take_lock,
};

pub fn unmanage(
    host: &Host,
    config: &Config,
    address: PciAddress,
    remove_devices: bool,
    ignore_stopped: bool,
    progress: ProgressCallback<'_>,
) -> RunReport {
    let forget = || {
        let _lock = take_lock(host, progress)?;
        let store = RecordStore::new(&host.root);
        let stored = store.load_all()?.remove(&address);
        let request = RunRequest {
            intent: RunMode::Look,
            gpus: vec![address],
            ignore_stopped,
            unasked: None,
        };
        let is_same_card = |id| {
            stored.as_ref().is_some_and(|stored| {
                stored
                    .as_ref()
                    .map_or(true, |record| record.device_id == id)
            })
        };
        let mut notes = Vec::new();
        if remove_devices && host.device_at(address).is_some_and(|id| !is_same_card(id)) {
            let message = format!(
                "the card at {address} has never been managed, so nothing on it is removed"
            );
            return Err(Problem::invalid(
                ProblemCode::NotManaged,
                message,
                "leave out --remove-devices",
            ));
        }
        let mut report = RunReport::default();
        if remove_devices && host.device_at(address).is_some() {
            // A config that is bad is no reason not to, and none of this verb's business.
            report = run_locked(
                host,
                config,
                &RunRequest {
                    intent: RunMode::Empty,
                    ..request.clone()
                },
                progress,
            )?;
            report
                .problems
                .retain(|problem| !config.problems.contains(problem));
            if report
                .all_problems()
                .any(|problem| problem.is_error() && problem.code != ProblemCode::StateCorrupt)
            {
                return Ok(report);
            }
        }
        if let (Some(Ok(record)), true, None) = (&stored, remove_devices, host.device_at(address)) {
            undefine(
                host,
                record,
                &run_locked(host, config, &request, progress)?.observed.usage,
                ignore_stopped,
            )?;
        }
        if let Some(Err(_)) = &stored {
            let message = format!(
                "the stored layout that could not be read is kept as {}",
                store.set_aside(address)?.display()
            );
            notes.push(Problem::warning(
                ProblemCode::StateSetAside,
                message,
                "delete it when you no longer need it",
            ));
        }
        // First, or a kill in between would have the job's definition take the GPU on anew.
        let had_job = job_definitions::exists(&host.root, address);
        job_definitions::write(&host.root, address, None)?;
        store.forget(address)?;
        boot_notes::note_failure(&host.root, address, &[]);

        let after = run_locked(host, config, &request, progress)?.gpus.pop();
        if stored.is_none()
            && !had_job
            && after.as_ref().is_none_or(|gpu| gpu.observed.gpu.is_none())
        {
            return Err(Problem::invalid(
                ProblemCode::GpuMissing,
                format!("there is no GPU at {address}, and no record of one"),
                "`vgpuctl status` lists them",
            ));
        }
        if after
            .as_ref()
            .is_some_and(|gpu| gpu.state != GpuState::Unmanaged)
        {
            let message =
                format!("the config still selects {address}, so the next `apply` takes it on anew");
            notes.push(Problem::warning(
                ProblemCode::StillSelected,
                message,
                "to prevent that, remove its definition or set `unmanaged = true`",
            ));
        }
        let mut gpu = report
            .gpus
            .pop()
            .or(after)
            .unwrap_or_else(|| super::GpuReport::new(address, GpuState::Unmanaged));
        gpu.steps.retain(|_| remove_devices);
        (gpu.state, gpu.problems, gpu.blocked_steps) = (GpuState::Unmanaged, notes, Vec::new());
        Ok(RunReport {
            changed: stored.is_some() || had_job,
            gpus: vec![gpu],
            ..RunReport::default()
        })
    };
    forget().unwrap_or_else(RunReport::of_problem)
}

/// Of a card that is gone only the mdevctl definitions are left, and one of those stops nova-compute.
fn undefine(
    host: &Host,
    record: &GpuRecord,
    usage: &HostUsers,
    ignore_stopped: bool,
) -> Result<(), Problem> {
    let vgpus = || {
        record
            .pending
            .iter()
            .chain([&record.applied])
            .flat_map(|layout| &layout.vgpus)
    };
    for vgpu in vgpus() {
        let found = usage.of_device(&vgpu.refs(), &VfioNodes::default(), false);
        if found.is_busy(ignore_stopped) {
            let names = found.guests.iter().map(|guest| &guest.name);
            let cause = found
                .doubt
                .unwrap_or_else(|| format!("guest {} claims it", listed(names)));
            let message = format!(
                "the mdevctl definition of {} would have to be deleted, and {cause}",
                vgpu.uuid
            );
            return Err(Problem::blocked(
                ProblemCode::DeviceClaimed,
                message,
                "detach the device, or pass --ignore-stopped-guests",
            ));
        }
    }
    vgpus().try_for_each(|vgpu| definitions::delete(&host.root, vgpu.parent, vgpu.uuid))
}
