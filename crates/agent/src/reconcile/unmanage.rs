//! Forgets a GPU.

use vgpuctl_core::config::Config;
use vgpuctl_core::model::{Code, PciAddress, Problem, Record, State, Usage, VfioNodes, listed};
use vgpuctl_host::{Host, definitions};

use super::store::Store;
use super::{Intent, Progress, Report, Request, job_definitions, memory, run_locked, take_lock};

pub fn unmanage(
    host: &Host,
    config: &Config,
    address: PciAddress,
    remove_devices: bool,
    ignore_stopped: bool,
    progress: Progress<'_>,
) -> Report {
    let forget = || {
        let _lock = take_lock(host, progress)?;
        let store = Store::new(&host.root);
        let stored = store.load_all()?.remove(&address);
        let request = Request { intent: Intent::Look, gpus: vec![address], ignore_stopped, unasked: None };
        let is_same_card = |id| {
            stored
                .as_ref()
                .is_some_and(|stored| stored.as_ref().map_or(true, |record| record.device_id == id))
        };
        let mut notes = Vec::new();
        if remove_devices && host.device_at(address).is_some_and(|id| !is_same_card(id)) {
            let message =
                format!("the card at {address} has never been managed, so nothing on it is removed");
            return Err(Problem::invalid(Code::NotManaged, message, "leave out --remove-devices"));
        }
        let mut report = Report::default();
        if remove_devices && host.device_at(address).is_some() {
            // A config that is bad is no reason not to, and none of this verb's business.
            report =
                run_locked(host, config, &Request { intent: Intent::Empty, ..request.clone() }, progress)?;
            report.problems.retain(|problem| !config.problems.contains(problem));
            if report.all_problems().any(|problem| problem.is_error() && problem.code != Code::StateCorrupt) {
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
                Code::StateSetAside,
                message,
                "delete it when you no longer need it",
            ));
        }
        // First, or a kill in between would have the job's definition take the GPU on anew.
        let had_job = job_definitions::exists(&host.root, address);
        job_definitions::write(&host.root, address, None)?;
        store.forget(address)?;
        memory::note_failure(&host.root, address, &[]);

        let after = run_locked(host, config, &request, progress)?.gpus.pop();
        if stored.is_none() && !had_job && after.as_ref().is_none_or(|gpu| gpu.observed.gpu.is_none()) {
            return Err(Problem::invalid(
                Code::GpuMissing,
                format!("there is no GPU at {address}, and no record of one"),
                "`vgpuctl status` lists them",
            ));
        }
        if after.as_ref().is_some_and(|gpu| gpu.state != State::Unmanaged) {
            let message = format!("the config still selects {address}, so the next `apply` takes it on anew");
            notes.push(Problem::warning(
                Code::StillSelected,
                message,
                "to prevent that, remove its definition or set `unmanaged = true`",
            ));
        }
        let mut gpu =
            report.gpus.pop().or(after).unwrap_or_else(|| super::GpuReport::new(address, State::Unmanaged));
        gpu.steps.retain(|_| remove_devices);
        (gpu.state, gpu.problems, gpu.blocked_steps) = (State::Unmanaged, notes, Vec::new());
        Ok(Report { changed: stored.is_some() || had_job, gpus: vec![gpu], ..Report::default() })
    };
    forget().unwrap_or_else(Report::of_problem)
}

/// Of a card that is gone only the mdevctl definitions are left, and one of those stops nova-compute.
fn undefine(host: &Host, record: &Record, usage: &Usage, ignore_stopped: bool) -> Result<(), Problem> {
    let vgpus = || record.pending.iter().chain([&record.applied]).flat_map(|layout| &layout.vgpus);
    for vgpu in vgpus() {
        let found = usage.of_device(&vgpu.refs(), &VfioNodes::default(), false);
        if found.is_busy(ignore_stopped) {
            let names = found.guests.iter().map(|guest| &guest.name);
            let cause = found.doubt.unwrap_or_else(|| format!("guest {} claims it", listed(names)));
            let message =
                format!("the mdevctl definition of {} would have to be deleted, and {cause}", vgpu.uuid);
            return Err(Problem::blocked(
                Code::DeviceClaimed,
                message,
                "detach the device, or pass --ignore-stopped-guests",
            ));
        }
    }
    vgpus().try_for_each(|vgpu| definitions::delete(&host.root, vgpu.parent, vgpu.uuid))
}
