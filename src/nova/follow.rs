//! Keeps the files that `[nova]` names up to date with the last applied layouts, and runs `on_change`.

use std::io::{self, ErrorKind};
use std::path::PathBuf;
use std::time::SystemTime;

use super::offer::{Offer, View, offers, recorded_offers};
use super::reading::{Reading, Sources};
use super::{compute_conf, node_name, provider_config};
use crate::config::{Config, NovaSettings};
use crate::host::{self, Host, files};
use crate::model::{Interface, Kind, Problem, Usage, VfioNodes, listed};
use crate::reconcile::{self, Progress, Report};

/// A file without it is somebody else's.
const HEADER: &str = "# Written by vgpuctl, which replaces this file whenever the layout changes.\n";
const MAX_FILE_BYTES: u64 = 4 << 20;

/// It exists from before a file is replaced until `on_change` has succeeded, so a crash loses no restart.
fn mark(host: &Host) -> PathBuf {
    host.root.path("/var/lib/vgpuctl/on-change-due.v1")
}

/// A config that cannot be read says nothing reliable about classes or files.
fn settings(config: &Config) -> Option<&NovaSettings> {
    config.settings.nova.as_ref().filter(|_| config.problems.is_empty())
}

fn keeps_files(settings: &&NovaSettings) -> bool {
    settings.config_file.is_some() || settings.provider_config_file.is_some()
}

/// The files that are not as they should be, each with what it should hold.
fn outdated<'a>(
    host: &Host,
    settings: &'a NovaSettings,
    offers: &[Offer],
) -> Result<Vec<(&'a str, String)>, Problem> {
    let conf = settings.config_file.as_deref().map(|path| (path, compute_conf(offers, settings)));
    let yaml = settings
        .provider_config_file
        .as_deref()
        .map(|path| (path, provider_config(offers, &node_name(host, settings))));
    let mut outdated = Vec::new();
    for (path, text) in conf.into_iter().chain(yaml) {
        let old = match files::read(&host.root.path(path), MAX_FILE_BYTES) {
            Err(error) if error.kind() == ErrorKind::NotFound => Vec::new(),
            other => other.map_err(|error| files::cannot_write(&host.root.path(path), &error))?,
        };
        if !old.is_empty() && !old.starts_with(HEADER.as_bytes()) && old != text.as_bytes() {
            let message = format!(
                "{path} is named in [nova], but vgpuctl did not write it, and would lose what it holds"
            );
            return Err(Problem::invalid(
                "nova-file-foreign",
                message,
                "name a file of its own, or move that one away",
            ));
        }
        let text = format!("{HEADER}{text}");
        outdated.extend((old != text.as_bytes()).then_some((path, text)));
    }
    Ok(outdated)
}

/// nova-compute does not start if a provider that has allocations is to change its class.
fn keep_classes(
    host: &Host,
    config: &Config,
    settings: &NovaSettings,
    offers: &[Offer],
    was_asked: bool,
) -> Result<(), Problem> {
    let Some(own) = &settings.config_file else { return Ok(()) };
    let own = Sources::named(vec![host.root.path(own)], Vec::new());
    let readings: Vec<Reading> = [own, Sources::of_host(host)]
        .iter()
        .filter_map(|sources| Reading::load(sources, settings.release).ok())
        .collect();
    let mut usage = None;
    for offer in offers {
        let class_in = |reading: &Reading| match offer.interface {
            Interface::Mdev => reading.mdevs.of_parent(offer.address).map(|entry| entry.class.to_string()),
            Interface::Vfio => {
                let spec = offer
                    .vgpus
                    .iter()
                    .find_map(|vgpu| reading.pci.spec_for(vgpu.parent, offer.gpu, offer.device_id));
                spec.filter(|_| reading.pci.in_placement).map(|spec| spec.class(offer.device_id))
            }
        };
        let Some(old) = readings.iter().find_map(class_in).filter(|old| old != offer.class.as_str()) else {
            continue;
        };
        let usage = usage.get_or_insert_with(|| {
            let mut usage = Usage::default();
            host::read_domains(&host.root, &config.settings.host, &mut usage);
            usage
        });
        let refs: Vec<_> = offer.vgpus.iter().flat_map(|vgpu| vgpu.refs()).collect();
        let found = usage.of_device(&refs, &VfioNodes::default(), false);
        let change = format!("{} would go from the class {old} to {}", offer.address, offer.class);
        if found.is_busy(false) {
            let names = found.guests.iter().map(|guest| guest.name.clone());
            let who =
                found.doubt.clone().unwrap_or_else(|| format!("guest {} has it", listed(names.clone())));
            let message = format!(
                "Nova's files are left as they are: {change}, and {who}, which would stop nova-compute"
            );
            let remedy = format!(
                "keep the class with `classes` in [nova], as \"{}\" = \"{old}\", or move the guest",
                offer.type_id
            );
            return Err(Problem::blocked("nova-class-in-use", message, remedy).about(None, names));
        }
        if !was_asked && !config.settings.finish_blocked() {
            let message = format!("{change}, which the daemon does not tell Nova unasked");
            return Err(Problem::warning("awaits-apply", message, "run `vgpuctl apply`"));
        }
    }
    Ok(())
}

/// Adds to the report of a look at every GPU what `update` would do after an `apply`.
pub fn foresee(host: &Host, config: &Config, report: &mut Report) {
    let Some(settings) = settings(config).filter(keeps_files) else { return };
    let records = reconcile::records(host).unwrap_or_default().into_iter().flatten();
    let is_seen = |address| report.gpus.iter().any(|gpu| gpu.pci_address == address && gpu.planned.is_some());
    let stays =
        |address| report.gpus.iter().any(|gpu| gpu.pci_address == address && !gpu.blocked_steps.is_empty());
    let unchanged: Vec<_> =
        records.filter(|record| !is_seen(record.pci_address) || stays(record.pci_address)).collect();
    let mut all = offers(report, View::Planned, settings).0;
    all.retain(|offer| !unchanged.iter().any(|record| record.pci_address == offer.gpu));
    all.extend(recorded_offers(&unchanged, settings).0);
    all.sort_by_key(|offer| offer.gpu);
    match to_write(host, config, settings, &all, true) {
        Ok(files) => report.files.extend(files.into_iter().map(|(path, _)| path.to_owned())),
        Err(problem) if problem.code == "needs-root" => {
            report.problems.push(problem.with_kind(Kind::Warning))
        }
        Err(problem) => report.problems.push(problem),
    }
    report.changed |= !report.files.is_empty();
    if due(host, config).is_some() {
        let message = "Nova's files have changed, and `on_change` has not succeeded since";
        report.problems.push(Problem::warning("on-change-due", message, "`vgpuctl apply` runs it again"));
    }
}

fn to_write<'a>(
    host: &Host,
    config: &Config,
    settings: &'a NovaSettings,
    offers: &[Offer],
    was_asked: bool,
) -> Result<Vec<(&'a str, String)>, Problem> {
    let files = outdated(host, settings, offers)?;
    if !files.is_empty() {
        keep_classes(host, config, settings, offers, was_asked)?;
    }
    Ok(files)
}

/// Rewrites the files that differ, and adds that to the report of a run that wrote.
pub fn update(host: &Host, config: &Config, report: &mut Report, progress: Progress<'_>) {
    let Some(settings) = settings(config).filter(|settings| keeps_files(settings) && !report.paused) else {
        return;
    };
    let mut update = || {
        let _lock = reconcile::take_lock(host, progress)?;
        // With a record unreadable, its GPU would drop out of Nova.
        let records = reconcile::records(host)?.into_iter().collect::<Result<Vec<_>, _>>()?;
        let (offers, objections) = recorded_offers(&records, settings);
        let is_told = |problem: &Problem| report.all_problems().any(|other| other.message == problem.message);
        report
            .problems
            .extend(objections.into_iter().filter(|problem| !is_told(problem)).collect::<Vec<_>>());
        let replace = |path: PathBuf, text: &str| {
            files::replace(&path, text.as_bytes()).map_err(|error| files::cannot_write(&path, &error))
        };
        for (path, text) in to_write(host, config, settings, &offers, !report.unasked)? {
            if !settings.on_change.is_empty() {
                replace(mark(host), &format!("{}\n", humantime::format_rfc3339_nanos(SystemTime::now())))?;
            }
            replace(host.root.path(path), &text)?;
            report.files.push(path.to_owned());
            report.changed = true;
        }
        Ok(())
    };
    if let Err(problem) = update()
        && !report.all_problems().any(|other| *other == problem)
    {
        report.problems.push(problem);
    }
}

/// What to run, if the files have changed since `on_change` last succeeded.
pub fn due<'a>(host: &Host, config: &'a Config) -> Option<&'a NovaSettings> {
    settings(config).filter(|settings| !settings.on_change.is_empty() && mark(host).exists())
}

/// Runs `on_change` if it is due, and says whether it was. The writer's lock is not held meanwhile, so the
/// command may call vgpuctl.
pub fn run_on_change(host: &Host, settings: &NovaSettings, progress: Progress<'_>) -> Result<bool, Problem> {
    let (mark, path) = (mark(host), host.root.run_path("on-change.lock"));
    let running = files::open_lock(&path, 0o600).map_err(|error| files::cannot_write(&path, &error))?;
    // Whoever has it looks at the mark again when its command has ended.
    if running.try_lock().is_err() {
        return Ok(false);
    }
    let mut served = None;
    loop {
        let lock = reconcile::take_lock(host, progress)?;
        let due = files::read(&mark, 100).ok();
        if due.is_none() || due == served {
            drop(running);
            return files::remove(&mark)
                .map(|()| served.is_some())
                .map_err(|error| files::cannot_write(&mark, &error));
        }
        drop(lock);
        progress(reconcile::Event::Waiting { gpu: None, on: "`on_change`".into() });
        let ran = host.programs.run_command(&settings.on_change, settings.on_change_deadline());
        judge(ran, settings)?;
        served = due;
    }
}

fn judge(ran: io::Result<host::Output>, settings: &NovaSettings) -> Result<(), Problem> {
    let cause = match ran {
        Ok(output) if output.success => return Ok(()),
        Ok(output) => format!("failed, and said: {}", host::last_line(&output.text)),
        Err(error) if error.kind() == ErrorKind::TimedOut => {
            format!("was killed after {}", humantime::format_duration(settings.on_change_deadline()))
        }
        Err(error) => format!("cannot be run: {error}"),
    };
    let message = format!("Nova's files have changed, and `on_change` {cause}");
    Err(Problem::failed(
        "on-change-failed",
        message,
        "mend it or `on_change_deadline`; the next `apply` runs it again",
    ))
}
