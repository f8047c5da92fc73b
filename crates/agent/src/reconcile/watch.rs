//! Looking again and again, for the API and for `top`.

use vgpuctl_core::config::Config;
use vgpuctl_core::model::{GpuState, PciAddress};
use vgpuctl_host::{DriverAccess, DriverSession, Host};

use super::{GpuReport, RunReport, RunRequest, each_gpu, pause, run};

/// A look, with each GPU's load. It leaves a GPU that hung as it was in `earlier`, since each query would
/// leave one more process stuck in the driver, and during a pause it leaves them all.
pub fn look_again(host: &Host, config: &Config, earlier: &RunReport) -> RunReport {
    let (hung, well): (Vec<_>, Vec<_>) = earlier.gpus.iter().partition(|found| found.hangs());
    let paused = pause::is_paused(host);
    if paused || well.is_empty() && !hung.is_empty() {
        return without_loads(earlier, paused);
    }
    let gpus: Vec<PciAddress> = well
        .iter()
        .filter(|_| !hung.is_empty())
        .map(|found| found.pci_address)
        .collect();
    let mut report = run(
        host,
        config,
        &RunRequest {
            gpus: gpus.clone(),
            ..RunRequest::default()
        },
        &|_| {},
    );
    measure(host, config, &mut report);
    in_place_of(earlier, &gpus, report)
}

fn without_loads(report: &RunReport, paused: bool) -> RunReport {
    let mut report = report.clone();
    report.observed.paused = paused;
    report
        .gpus
        .iter_mut()
        .for_each(|found| found.observed.load = None);
    report
}

fn measure(host: &Host, config: &Config, report: &mut RunReport) {
    let session = DriverSession::new(host, &config.settings.host, DriverAccess::Read);
    let answers = |found: &&mut GpuReport| {
        let gpu = found.observed.gpu.as_ref().filter(|_| !found.hangs());
        gpu.is_some_and(|gpu| gpu.is_on_required_driver() && !gpu.unbind_locked)
    };
    each_gpu(host, report.gpus.iter_mut().filter(answers), |found| {
        let Some(gpu) = &found.observed.gpu else {
            return;
        };
        match session.link(gpu).measure() {
            Ok(load) => found.observed.load = load,
            Err(problem) => {
                found.problems.push(problem);
                found.state = GpuState::Failed;
            }
        }
    });
}

/// What a look would find just after a run over these `gpus`, or over all if there are none. It has the
/// earlier loads if those `are_fresh`.
pub fn after_run(
    earlier: &RunReport,
    gpus: &[PciAddress],
    run: &RunReport,
    are_fresh: bool,
) -> RunReport {
    if run.observed.paused {
        return without_loads(earlier, true);
    }
    let mut report = RunReport {
        changed: false,
        files: Vec::new(),
        ..run.clone()
    };
    for found in &mut report.gpus {
        let before = earlier
            .gpus
            .iter()
            .find(|before| before.pci_address == found.pci_address);
        found.observed.load = before
            .filter(|_| are_fresh && found.steps.is_empty() && !found.hangs())
            .and_then(|before| before.observed.load.clone());
        found.steps.clear();
    }
    in_place_of(earlier, gpus, report)
}

fn in_place_of(earlier: &RunReport, gpus: &[PciAddress], mut report: RunReport) -> RunReport {
    if !gpus.is_empty() {
        let is_kept = |before: &&GpuReport| {
            report
                .gpus
                .iter()
                .all(|new| new.pci_address != before.pci_address)
        };
        let kept: Vec<GpuReport> = earlier.gpus.iter().filter(is_kept).cloned().collect();
        report.gpus.extend(kept);
        report.gpus.sort_by_key(|found| found.pci_address);
        report.problems.clone_from(&earlier.problems);
        report.changed = report.gpus.iter().any(|found| !found.steps.is_empty());
    }
    report
}
