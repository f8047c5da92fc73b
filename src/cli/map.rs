//! Draws a GPU's MIG slices or framebuffer, and who uses each part.

use std::ops::Range;

use anstyle::Style;
use unicode_width::UnicodeWidthStr;
use vgpuctl_agent::reconcile::ReconcileReport;
use vgpuctl_core::model::{
    DeviceUse, DeviceUseState, HostProcess, ObservedGpu, ShareContainer, TypeCatalogue,
    comma_separated,
};

use super::output::{DIM, GREEN, YELLOW, escape_controls, format_memory, padded, paint};
use super::status::users;

pub const WIDTH: u64 = 80;
const UNPLACED: &str = "?";

/// One box in the drawing of a GPU. Its start and size are in slices, slots or MiB, and all the
/// cells of a drawing use the same unit.
struct GpuMapCell {
    start: u64,
    size: u64,
    label: String,
    user_names: String,
    style: Style,
}

impl GpuMapCell {
    fn used(start: u64, size: u64, label: String, uses: &[&DeviceUse]) -> Self {
        let user_names = comma_separated(uses.iter().map(|usage| {
            let names = users(usage);
            if names.is_empty() {
                usage.kind.name().into()
            } else {
                names
            }
        }));
        let style = match uses
            .iter()
            .map(|usage| usage.kind)
            .find(|kind| *kind != DeviceUseState::Idle)
        {
            Some(DeviceUseState::Held) => GREEN.bold(),
            Some(DeviceUseState::Claimed) => YELLOW,
            _ => Style::new(),
        };
        Self {
            start,
            size,
            label,
            user_names,
            style,
        }
    }

    /// Names who runs CUDA in the cell, under the compute driver. A container has its share even
    /// while it runs no CUDA.
    fn run_by(self, processes: &[HostProcess], containers: &[&ShareContainer]) -> Self {
        let others = processes.iter().filter(|process| {
            containers
                .iter()
                .all(|container| !container.pids.contains(&process.pid))
        });
        let user_names = comma_separated(
            containers
                .iter()
                .map(|container| &container.id)
                .chain(others.map(|process| &process.name)),
        );
        if user_names.is_empty() {
            Self {
                user_names: "idle".to_owned(),
                ..self
            }
        } else {
            Self {
                user_names,
                style: GREEN.bold(),
                ..self
            }
        }
    }
}

/// Draws a GPU. The result is empty if not enough is known about it.
pub fn draw(
    gpu: &ObservedGpu,
    uses: &[DeviceUse],
    report: &ReconcileReport,
    columns: u64,
) -> String {
    let (cells, total) = match (report.passthrough_use(gpu), &gpu.catalogue) {
        (Some(usage), _) => (
            vec![GpuMapCell::used(0, 1, "passed through".into(), &[&usage])],
            1,
        ),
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
            let cell = GpuMapCell::used(0, 1, "not cut".into(), &[]);
            (
                vec![cell.run_by(&gpu.processes, &containers_on(gpu, None, report))],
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
    if total == 0 {
        return String::new();
    }
    let mut text = draw_boxes(&cells, total, columns);
    if cells.iter().any(|cell| cell.user_names == UNPLACED) {
        let legend = "? = the driver does not say which vGPU, if any, sits here";
        text += &format!("  {}\n", paint(DIM, legend));
    }
    text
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
        let cell = GpuMapCell::used(
            span.start.into(),
            span.size.into(),
            profile.to_string(),
            &placed,
        );
        if gpu.cuda.is_some() {
            return cell.run_by(
                &live.processes,
                &containers_on(gpu, Some(span.start), report),
            );
        }
        let user_names = match (placed.is_empty(), unplaced.is_empty()) {
            (false, _) => cell.user_names,
            (true, false) => UNPLACED.to_owned(),
            (true, true) if live.processes.is_empty() => "no vGPU".to_owned(),
            (true, true) => comma_separated(live.processes.iter().map(|process| &process.name)),
        };
        GpuMapCell { user_names, ..cell }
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
        cells.push(GpuMapCell::used(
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
        let (label, user_names) = label_gap(start..end);
        cells.push(GpuMapCell {
            start,
            size: end - start,
            label: label.into(),
            user_names,
            style: DIM,
        });
    }
    cells.sort_by_key(|cell| cell.start);
    cells
}

/// Returns as much of the text as fits in so many columns.
fn truncate(text: &str, columns: usize) -> String {
    let prefixes = text.char_indices().map(|(index, _)| &text[..index]);
    prefixes
        .take_while(|prefix| prefix.width() <= columns)
        .last()
        .unwrap_or_default()
        .to_owned()
}

fn draw_boxes(cells: &[GpuMapCell], total: u64, columns: u64) -> String {
    let width = |cell: &GpuMapCell| {
        usize::try_from((cell.start + cell.size) * columns / total - cell.start * columns / total)
            .unwrap_or(0)
            .max(2)
            - 1
    };
    let fitted = |cell: &GpuMapCell, text: &str| {
        let width = width(cell);
        let text = escape_controls(text);
        let text = match text.width() {
            length if length < width => format!(" {text}"),
            length if length == width => text,
            _ if width < 3 => truncate(&text, width),
            _ => truncate(&text, width - 1) + "…",
        };
        paint(cell.style, &padded(&text, width))
    };
    let row = |[left, middle, right]: [&str; 3], content: &dyn Fn(&GpuMapCell) -> String| {
        format!(
            "  {left}{}{right}\n",
            cells.iter().map(content).collect::<Vec<_>>().join(middle)
        )
    };
    let rule = |cell: &GpuMapCell| "─".repeat(width(cell));
    [
        row(["┌", "┬", "┐"], &rule),
        row(["│"; 3], &|cell| fitted(cell, &cell.label)),
        row(["│"; 3], &|cell| fitted(cell, &cell.user_names)),
        row(["└", "┴", "┘"], &rule),
    ]
    .concat()
}
