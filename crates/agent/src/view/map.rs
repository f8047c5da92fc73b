//! Makes the map of a GPU's MIG slices or framebuffer, with who uses each part.

use std::ops::Range;

use vgpuctl_api::gpu::{GpuMap, GpuMapCell, VgpuLoadReading};
use vgpuctl_core::model::{
    DeviceUse, DeviceUseState, HostProcess, ObservedGpu, ShareContainer, TypeCatalogue,
    comma_separated, format_memory,
};

use crate::reconcile::{GpuReconcileReport, ReconcileReport};

/// Names a device's guests, or else the processes that hold it.
pub fn user_names(usage: &DeviceUse) -> String {
    if usage.guests.is_empty() {
        comma_separated(&usage.holders)
    } else {
        comma_separated(&usage.guests)
    }
}

fn used_cell(start: u64, size: u64, label: String, uses: &[&DeviceUse]) -> GpuMapCell {
    let users = comma_separated(uses.iter().map(|usage| {
        let names = user_names(usage);
        if names.is_empty() {
            usage.kind.name().into()
        } else {
            names
        }
    }));
    let busy = uses
        .iter()
        .map(|usage| usage.kind)
        .find(|kind| *kind != DeviceUseState::Idle);
    GpuMapCell {
        start,
        size,
        label,
        users,
        kind: Some(busy.unwrap_or_default()),
    }
}

/// Names who runs CUDA in a cell, under the compute driver. A container has its share even while it runs no CUDA.
fn run_by(
    cell: GpuMapCell,
    processes: &[HostProcess],
    containers: &[&ShareContainer],
) -> GpuMapCell {
    let others = processes.iter().filter(|process| {
        containers
            .iter()
            .all(|container| !container.pids.contains(&process.pid))
    });
    let ids = containers.iter().map(|container| &container.id);
    let users = comma_separated(ids.chain(others.map(|process| &process.name)));
    if users.is_empty() {
        GpuMapCell {
            users: "idle".to_owned(),
            ..cell
        }
    } else {
        GpuMapCell {
            users,
            kind: Some(DeviceUseState::Held),
            ..cell
        }
    }
}

pub fn gpu_map(gpu_report: &GpuReconcileReport, report: &ReconcileReport) -> GpuMap {
    let Some(gpu) = &gpu_report.observed.gpu else {
        return GpuMap {
            paused: report.observed.paused,
            ..GpuMap::default()
        };
    };
    let uses = &gpu_report.observed.uses;
    let (cells, total) = match (report.passthrough_use(gpu), &gpu.catalogue) {
        (Some(usage), _) => (vec![used_cell(0, 1, "passed through".into(), &[&usage])], 1),
        (None, Some(catalogue)) if gpu.mig_mode => {
            let total = catalogue.memory_slices().into();
            let label = |gap| {
                let label = if fits_an_instance(catalogue, &gap) {
                    "free"
                } else {
                    "unusable"
                };
                (label, String::new())
            };
            (
                with_gaps(instance_cells(gpu, catalogue, uses, report), total, label),
                total,
            )
        }
        (None, Some(_)) if gpu.cuda.is_some() => {
            let cell = used_cell(0, 1, "not cut".into(), &[]);
            (
                vec![run_by(
                    cell,
                    &gpu.processes,
                    &containers_on(gpu, None, report),
                )],
                1,
            )
        }
        (None, Some(catalogue)) => {
            let (cells, total) = framebuffer_cells(gpu, catalogue, uses);
            (
                with_gaps(cells, total, |gap| {
                    ("free", format_memory(gap.end - gap.start))
                }),
                total,
            )
        }
        (None, None) => (Vec::new(), 0),
    };
    let load = gpu_report.observed.load.as_ref();
    let vgpu_loads = gpu_report.vgpus().filter_map(|(live, usage)| {
        let reading = load?.of_vgpu(live, usage)?;
        Some(VgpuLoadReading {
            device: live.device_ref(),
            percent: reading.percent.map(|percent| percent.sm),
            framebuffer_used_bytes: reading.framebuffer_used_bytes,
        })
    });
    GpuMap {
        paused: report.observed.paused,
        total,
        cells: if total == 0 { Vec::new() } else { cells },
        load_percent: gpu_report.load_percent(),
        vgpu_loads: vgpu_loads.collect(),
    }
}

/// An A100 has eight slices of memory for seven of compute, and no instance starts at the last.
fn fits_an_instance(catalogue: &TypeCatalogue, gap: &Range<u64>) -> bool {
    let mut placements = catalogue
        .profiles
        .iter()
        .flat_map(|profile| &profile.placements);
    placements.any(|span| gap.start <= span.start.into() && u64::from(span.end()) <= gap.end)
}

fn containers_on<'a>(
    gpu: &ObservedGpu,
    start: Option<u32>,
    report: &'a ReconcileReport,
) -> Vec<&'a ShareContainer> {
    let all = report.observed.usage.containers.iter();
    all.filter(|container| (container.mount.gpu, container.mount.start) == (gpu.address, start))
        .collect()
}

fn instance_cells(
    gpu: &ObservedGpu,
    catalogue: &TypeCatalogue,
    uses: &[DeviceUse],
    report: &ReconcileReport,
) -> Vec<GpuMapCell> {
    let cell = |live: &vgpuctl_core::model::LiveMigInstance| {
        let span = live.instance.span;
        let profile = &live.instance.profile;
        let uses_at = |start: Option<u32>| -> Vec<&DeviceUse> {
            gpu.vgpus
                .iter()
                .zip(uses)
                .filter(|(vgpu, _)| {
                    let backing = catalogue.backing_profile(&vgpu.type_id);
                    vgpu.start == start && backing.is_some_and(|backing| backing.name == *profile)
                })
                .map(|(_, usage)| usage)
                .collect()
        };
        let mut placed = uses_at(Some(span.start));
        let unplaced = uses_at(None);
        let is_only_one = gpu
            .mig_instances
            .iter()
            .filter(|other| other.instance.profile == *profile)
            .count()
            == 1;
        if is_only_one {
            placed.extend(&unplaced);
        }
        let cell = used_cell(
            span.start.into(),
            span.size.into(),
            profile.to_string(),
            &placed,
        );
        if gpu.cuda.is_some() {
            return run_by(
                cell,
                &live.processes,
                &containers_on(gpu, Some(span.start), report),
            );
        }
        let users = match (placed.is_empty(), unplaced.is_empty()) {
            (false, _) => cell.users,
            (true, false) => GpuMapCell::UNPLACED.to_owned(),
            (true, true) if live.processes.is_empty() => "no vGPU".to_owned(),
            (true, true) => comma_separated(live.processes.iter().map(|process| &process.name)),
        };
        GpuMapCell { users, ..cell }
    };
    gpu.mig_instances.iter().map(cell).collect()
}

/// Returns the vGPUs' cells and the total, in MiB. Only mixed-size mode gives vGPUs a place that
/// can be read; otherwise they are drawn in a row.
fn framebuffer_cells(
    gpu: &ObservedGpu,
    catalogue: &TypeCatalogue,
    uses: &[DeviceUse],
) -> (Vec<GpuMapCell>, u64) {
    let total = catalogue.framebuffer_mib().unwrap_or(0);
    let are_placed = gpu.vgpus.iter().all(|live| live.start.is_some());
    let mut next = 0;
    let mut cells = Vec::new();
    for (live, usage) in gpu.vgpus.iter().zip(uses) {
        let Some((vgpu_type, size)) = catalogue
            .vgpu_type(&live.type_id)
            .and_then(|vgpu_type| Some((vgpu_type, vgpu_type.framebuffer_mib?)))
        else {
            return (cells, 0);
        };
        let mib_per_slot = size
            / vgpu_type
                .slots
                .first()
                .map_or(1, |slot| u64::from(slot.size.max(1)));
        let start = match live.start {
            Some(slot) if are_placed => u64::from(slot) * mib_per_slot,
            _ => next,
        };
        next = start + size;
        cells.push(used_cell(
            start,
            size,
            vgpu_type
                .name
                .rsplit('-')
                .next()
                .unwrap_or_default()
                .to_owned(),
            &[usage],
        ));
    }
    let total = cells
        .iter()
        .map(|cell| cell.start + cell.size)
        .fold(total, u64::max);
    (cells, total)
}

fn with_gaps(
    mut cells: Vec<GpuMapCell>,
    total: u64,
    label_gap: impl Fn(Range<u64>) -> (&'static str, String),
) -> Vec<GpuMapCell> {
    cells.sort_by_key(|cell| cell.start);
    let ends: Vec<u64> = [0]
        .into_iter()
        .chain(cells.iter().map(|cell| cell.start + cell.size))
        .collect();
    let starts: Vec<u64> = cells.iter().map(|cell| cell.start).chain([total]).collect();
    for (start, end) in ends
        .into_iter()
        .zip(starts)
        .filter(|(start, end)| start < end)
    {
        let (label, users) = label_gap(start..end);
        cells.push(GpuMapCell {
            start,
            size: end - start,
            label: label.into(),
            users,
            kind: None,
        });
    }
    cells.sort_by_key(|cell| cell.start);
    cells
}
