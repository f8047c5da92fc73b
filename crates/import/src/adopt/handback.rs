//! The way back.

use std::io::ErrorKind;
use std::path::{Path, PathBuf};

use vgpuctl_agent::reconcile::{self, ProgressCallback, RunRequest, save_document};
use vgpuctl_core::config::Config;
use vgpuctl_core::model::{
    DeviceRef, HostUsers, Layout, PciAddress, Problem, ProblemCode, VfioNodes, Vgpu, listed,
};
use vgpuctl_core::paths;
use vgpuctl_host::owners::{self, UnitSymlink};
use vgpuctl_host::{ConfigSource, Host, definitions, files};

use super::{Adoption, CONFIG_DIR, Former, reload_systemd};

pub struct Handback {
    pub owners: Vec<String>,
    /// The config files, under their new names.
    pub files: Vec<PathBuf>,
    pub gpus: Vec<PciAddress>,
    pub problems: Vec<Problem>,
}

/// Changes no device. The old owners come back first, so that this too can be cut short and run again.
pub fn hand_back(
    host: &Host,
    source: &ConfigSource,
    progress: ProgressCallback<'_>,
) -> Result<Handback, Problem> {
    let never = || {
        Problem::invalid(
            ProblemCode::NotAdopted,
            "this host was not adopted",
            "to let one GPU go, run `vgpuctl unmanage`",
        )
    };
    let adoption = Adoption::load(host)?.ok_or_else(never)?;
    let report = reconcile::run(host, &source.load(), &RunRequest::default(), progress);
    let records = reconcile::records(host)?
        .into_iter()
        .collect::<Result<Vec<_>, _>>()?;
    let now = |former: &Former| {
        records
            .iter()
            .find(|record| record.pci_address == former.pci_address)
            .map(|record| &record.applied)
    };
    let mut problems = Vec::new();
    for (former, now) in adoption
        .gpus
        .iter()
        .filter_map(|former| Some((former, now(former)?)))
    {
        problems.extend(what_is_newer(former, now, &report.observed.usage)?);
    }
    // GPUs that are vgpuctl's for another reason stay so, and the operator's own files with them.
    let gpus: Vec<PciAddress> = adoption
        .gpus
        .iter()
        .map(|former| former.pci_address)
        .collect();
    let mut paths = source.paths()?;
    if records
        .iter()
        .any(|record| !gpus.contains(&record.pci_address))
    {
        paths.retain(|path| {
            adoption.files.iter().any(|name| {
                path.ends_with(Path::new(CONFIG_DIR.trim_start_matches('/')).join(name))
            })
        });
        let is_ours = |place: &str| {
            paths
                .iter()
                .any(|path| place.starts_with(&format!("{}:", path.display())))
        };
        let adopted = report
            .gpus
            .iter()
            .filter(|found| gpus.contains(&found.pci_address));
        if let Some(place) = adopted
            .flat_map(|found| found.definition.iter().chain(&found.shadows))
            .find(|place| !is_ours(place))
        {
            let message = format!(
                "the definition at {place} selects a GPU that is to be handed back, and others stay managed"
            );
            return Err(Problem::invalid(
                ProblemCode::StillSelected,
                message,
                "remove that definition first; the GPU keeps its layout meanwhile",
            ));
        }
    }

    adoption
        .links
        .iter()
        .rev()
        .try_for_each(|link| enable(host, link))?;
    problems.extend(reload_systemd(host, &adoption.links));
    let files = paths
        .iter()
        .map(|path| files::move_aside(path, "toml.handed-back"))
        .collect::<Result<_, _>>()?;
    let cordoned = reconcile::cordoned(host)?;
    for former in &adoption.gpus {
        if now(former).is_some() {
            let forgotten = reconcile::unmanage(
                host,
                &Config::default(),
                former.pci_address,
                false,
                false,
                progress,
            );
            forgotten
                .all_problems()
                .find(|problem| problem.is_error())
                .map_or(Ok(()), |problem| Err(problem.clone()))?;
        }
        // That of a vGPU which has been removed or retyped since would disagree with the kernel.
        let has_changed = |uuid| {
            former
                .layout
                .vgpus
                .iter()
                .any(|old| old.uuid == uuid && now(former).is_some_and(|now| !has(now, old)))
        };
        for saved in former
            .mdevctl
            .iter()
            .filter(|saved| !has_changed(saved.uuid))
        {
            definitions::write_text(&host.root, saved.parent, saved.uuid, saved.text.as_bytes())?;
        }
        let gpu = report
            .gpus
            .iter()
            .find(|found| found.pci_address == former.pci_address)
            .and_then(|found| found.observed.gpu.as_ref());
        for address in cordoned.iter().filter(|address| {
            **address == former.pci_address || gpu.is_some_and(|gpu| gpu.vf_at(**address).is_some())
        }) {
            reconcile::set_cordoned(host, *address, false, progress)?;
        }
    }
    save_document(&host.root, paths::ADOPTION, None::<&Adoption>)?;
    Ok(Handback {
        owners: owners::unit_names(&adoption.links),
        files,
        gpus,
        problems,
    })
}

fn has(layout: &Layout, vgpu: &Vgpu) -> bool {
    layout
        .vgpus
        .iter()
        .any(|own| (own.parent, own.uuid, &own.type_id) == (vgpu.parent, vgpu.uuid, &vgpu.type_id))
}

/// A warning for each part that the old owners know nothing of, or an error if a guest claims one.
fn what_is_newer(
    former: &Former,
    now: &Layout,
    usage: &HostUsers,
) -> Result<Vec<Problem>, Problem> {
    let (gpu, old) = (former.pci_address, &former.layout);
    let vgpus = now.vgpus.iter().filter(|vgpu| !has(old, vgpu));
    let mut newer: Vec<_> = vgpus
        .map(|vgpu| {
            (
                format!("the {} on {}", vgpu.type_id, vgpu.parent),
                vgpu.refs(),
            )
        })
        .collect();
    newer.extend((now.passthrough && !old.passthrough).then(|| {
        (
            format!("the passthrough of {gpu}"),
            vec![DeviceRef::Pci(gpu)],
        )
    }));
    let shapes = |layout: &Layout| {
        let mut shapes: Vec<_> = layout
            .mig_instances
            .iter()
            .map(|own| (own.profile.clone(), own.compute.clone()))
            .collect();
        shapes.sort();
        shapes
    };
    newer.extend(
        (now.vgpus.is_empty() && shapes(now) != shapes(old))
            .then(|| (format!("the MIG layout of {gpu}"), Vec::new())),
    );
    let judge = |(what, refs): (String, Vec<DeviceRef>)| {
        let message =
            format!("{what} is newer than the adoption, so the old owners will not restore it");
        match listed(
            usage
                .of_function(&refs, &VfioNodes::default())
                .guests
                .iter()
                .map(|guest| &guest.name),
        ) {
            none if none.is_empty() => Ok(Problem::warning(
                ProblemCode::LayoutChanged,
                message,
                "teach the old tool the new layout",
            )),
            guests => Err(Problem::blocked(
                ProblemCode::DeviceClaimed,
                format!("{message}, and guest {guests} claims it"),
                "move that guest first",
            )),
        }
    };
    newer.into_iter().map(judge).collect()
}

fn enable(host: &Host, link: &UnitSymlink) -> Result<(), Problem> {
    let path = link.path(&host.root);
    let dir = path.parent().unwrap_or(&path);
    let made =
        match files::make_dir(dir).and_then(|()| std::os::unix::fs::symlink(&link.target, &path)) {
            Err(error) if error.kind() != ErrorKind::AlreadyExists => Err(error),
            _ => files::sync_dir(dir),
        };
    made.map_err(|error| files::cannot_write(&path, &error))
}
