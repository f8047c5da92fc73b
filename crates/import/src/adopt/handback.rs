//! Undoes an adoption, and hands the host back to its earlier owners.

use std::io::ErrorKind;
use std::path::{Path, PathBuf};

use vgpuctl_agent::reconcile::{self, ProgressCallback, ReconcileRequest, save_document};
use vgpuctl_core::config::Config;
use vgpuctl_core::model::{
    DeviceRef, HostDeviceUsers, Layout, PciAddress, Problem, ProblemCode, VfioNodes, Vgpu,
    comma_separated,
};
use vgpuctl_core::paths;
use vgpuctl_host::owners::{self, SystemdUnitSymlink};
use vgpuctl_host::{ConfigSource, Host, definitions, files};

use super::{AdoptionRecord, CONFIG_DIR, GpuBeforeAdoption, reload_systemd};

/// The changes that `vgpuctl adopt --undo` has made.
pub struct AdoptUndoReport {
    pub owners: Vec<String>,
    /// The config files, under their new names.
    pub files: Vec<PathBuf>,
    pub gpus: Vec<PciAddress>,
    pub problems: Vec<Problem>,
}

/// Hands the host back, and changes no device. The old owners come back first, so that this can be
/// cut short and run again.
pub fn hand_back(
    host: &Host,
    source: &ConfigSource,
    progress: ProgressCallback<'_>,
) -> Result<AdoptUndoReport, Problem> {
    let Some(adoption) = AdoptionRecord::load(host)? else {
        return Err(Problem::invalid(
            ProblemCode::NotAdopted,
            "this host was not adopted",
            "to let one GPU go, run `vgpuctl unmanage`",
        ));
    };
    let report = reconcile::run(host, &source.load(), &ReconcileRequest::default(), progress);
    let records = reconcile::load_records(host)?
        .into_iter()
        .collect::<Result<Vec<_>, _>>()?;
    let applied = |former: &GpuBeforeAdoption| {
        records
            .iter()
            .find(|record| record.pci_address == former.pci_address)
            .map(|record| &record.applied)
    };
    let mut problems = Vec::new();
    for former in &adoption.gpus {
        if let Some(layout) = applied(former) {
            problems.extend(check_newer_parts(former, layout, &report.observed.usage)?);
        }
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
            .filter(|gpu_report| gpus.contains(&gpu_report.pci_address));
        if let Some(place) = adopted
            .flat_map(|gpu_report| gpu_report.definition.iter().chain(&gpu_report.shadows))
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

    for link in adoption.links.iter().rev() {
        restore_link(host, link)?;
    }
    problems.extend(reload_systemd(host, &adoption.links));
    let files = paths
        .iter()
        .map(|path| files::move_aside(path, "toml.handed-back"))
        .collect::<Result<_, _>>()?;
    let cordoned = reconcile::cordoned(host)?;
    for former in &adoption.gpus {
        if applied(former).is_some() {
            let unmanage_report = reconcile::unmanage(
                host,
                &Config::default(),
                former.pci_address,
                false,
                false,
                progress,
            );
            if let Some(error) = unmanage_report
                .all_problems()
                .find(|problem| problem.is_error())
            {
                return Err(error.clone());
            }
        }
        // The definition of a vGPU that has been removed or retyped since would disagree with the
        // kernel.
        let has_changed = |uuid| {
            former.layout.vgpus.iter().any(|old| {
                old.uuid == uuid && applied(former).is_some_and(|applied| !has_vgpu(applied, old))
            })
        };
        for saved in &former.mdevctl {
            if !has_changed(saved.uuid) {
                definitions::write_text(
                    &host.root,
                    saved.parent,
                    saved.uuid,
                    saved.text.as_bytes(),
                )?;
            }
        }
        let gpu = report
            .gpus
            .iter()
            .find(|gpu_report| gpu_report.pci_address == former.pci_address)
            .and_then(|gpu_report| gpu_report.observed.gpu.as_ref());
        for &address in &cordoned {
            if address == former.pci_address || gpu.is_some_and(|gpu| gpu.vf_at(address).is_some())
            {
                reconcile::set_cordoned(host, address, false, progress)?;
            }
        }
    }
    save_document(&host.root, paths::ADOPTION, None::<&AdoptionRecord>)?;
    Ok(AdoptUndoReport {
        owners: owners::unit_names(&adoption.links),
        files,
        gpus,
        problems,
    })
}

fn has_vgpu(layout: &Layout, vgpu: &Vgpu) -> bool {
    layout.vgpus.iter().any(|other| {
        (other.parent, other.uuid, &other.type_id) == (vgpu.parent, vgpu.uuid, &vgpu.type_id)
    })
}

/// Returns a warning for each part that the old owners know nothing of, or an error if a guest
/// claims one.
fn check_newer_parts(
    former: &GpuBeforeAdoption,
    applied: &Layout,
    usage: &HostDeviceUsers,
) -> Result<Vec<Problem>, Problem> {
    let gpu = former.pci_address;
    let old = &former.layout;
    let mut warnings = Vec::new();
    let mut add_newer = |part: String, refs: &[DeviceRef]| {
        let message =
            format!("{part} is newer than the adoption, so the old owners will not restore it");
        let guests = usage.of_function(refs, &VfioNodes::default()).guests;
        let guests = comma_separated(guests.iter().map(|guest| &guest.name));
        if !guests.is_empty() {
            return Err(Problem::blocked(
                ProblemCode::DeviceClaimed,
                format!("{message}, and guest {guests} claims it"),
                "move that guest first",
            ));
        }
        warnings.push(Problem::warning(
            ProblemCode::LayoutChanged,
            message,
            "teach the old tool the new layout",
        ));
        Ok(())
    };
    for vgpu in applied.vgpus.iter().filter(|vgpu| !has_vgpu(old, vgpu)) {
        add_newer(
            format!("the {} on {}", vgpu.type_id, vgpu.parent),
            &vgpu.refs(),
        )?;
    }
    if applied.passthrough && !old.passthrough {
        add_newer(format!("the passthrough of {gpu}"), &[DeviceRef::Pci(gpu)])?;
    }
    let shapes = |layout: &Layout| {
        let mut shapes: Vec<_> = layout
            .mig_instances
            .iter()
            .map(|instance| (instance.profile.clone(), instance.compute.clone()))
            .collect();
        shapes.sort();
        shapes
    };
    if applied.vgpus.is_empty() && shapes(applied) != shapes(old) {
        add_newer(format!("the MIG layout of {gpu}"), &[])?;
    }
    Ok(warnings)
}

fn restore_link(host: &Host, link: &SystemdUnitSymlink) -> Result<(), Problem> {
    let path = link.path(&host.root);
    let dir = path.parent().unwrap_or(&path);
    let made =
        match files::make_dir(dir).and_then(|()| std::os::unix::fs::symlink(&link.target, &path)) {
            Err(error) if error.kind() != ErrorKind::AlreadyExists => Err(error),
            _ => files::sync_dir(dir),
        };
    made.map_err(files::write_problem(&path))
}
