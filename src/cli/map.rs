//! Draws a GPU's MIG slices or framebuffer, and who uses each part.

use std::ops::Range;

use anstyle::Style;
use unicode_width::UnicodeWidthStr;
use vgpuctl_agent::reconcile::RunReport;
use vgpuctl_core::model::{Container, DeviceUse, Gpu, Process, TypeCatalogue, UseKind, listed};

use super::output::{DIM, GREEN, YELLOW, gibibytes, padded, paint, plain};
use super::status::users;

pub const WIDTH: u64 = 80;
const UNPLACED: &str = "?";

/// A part of the GPU. Its start and size are in slices, slots or MiB, the same for all.
struct Cell {
    start: u64,
    size: u64,
    what: String,
    who: String,
    style: Style,
}

impl Cell {
    fn used(start: u64, size: u64, what: String, uses: &[&DeviceUse]) -> Self {
        let who = listed(uses.iter().map(|usage| {
            Some(users(usage))
                .filter(|names| !names.is_empty())
                .unwrap_or_else(|| usage.kind.name().into())
        }));
        let style = match uses
            .iter()
            .map(|usage| usage.kind)
            .find(|kind| *kind != UseKind::Idle)
        {
            Some(UseKind::Held) => GREEN.bold(),
            Some(UseKind::Claimed) => YELLOW,
            _ => Style::new(),
        };
        Self {
            start,
            size,
            what,
            who,
            style,
        }
    }

    /// Under the compute driver. A container has its share even while it runs no CUDA.
    fn run_by(self, processes: &[Process], containers: &[&Container]) -> Self {
        let others = processes
            .iter()
            .filter(|own| containers.iter().all(|it| !it.pids.contains(&own.pid)));
        let who = listed(
            containers
                .iter()
                .map(|own| &own.id)
                .chain(others.map(|own| &own.name)),
        );
        if who.is_empty() {
            Self {
                who: "idle".to_owned(),
                ..self
            }
        } else {
            Self {
                who,
                style: GREEN.bold(),
                ..self
            }
        }
    }
}

/// Empty if not enough is known about the GPU.
pub fn draw(gpu: &Gpu, uses: &[DeviceUse], report: &RunReport, columns: u64) -> String {
    let (cells, total) = match (report.whole_use(gpu), &gpu.catalogue) {
        (Some(usage), _) => (
            vec![Cell::used(0, 1, "passed through".into(), &[&usage])],
            1,
        ),
        (None, Some(catalogue)) if gpu.mig_mode => {
            let total = catalogue.memory_slices().into();
            let label = |gap| {
                (
                    if fits_an_instance(catalogue, &gap) {
                        "free"
                    } else {
                        "unusable"
                    },
                    String::new(),
                )
            };
            (
                with_gaps(instance_cells(gpu, catalogue, uses, report), total, label),
                total,
            )
        }
        (None, Some(_)) if gpu.cuda.is_some() => {
            let cell = Cell::used(0, 1, "not cut".into(), &[]);
            (
                vec![cell.run_by(&gpu.processes, &containers_on(gpu, None, report))],
                1,
            )
        }
        (None, Some(catalogue)) => {
            let (cells, total) = framebuffer_cells(gpu, catalogue, uses);
            (
                with_gaps(cells, total, |gap| ("free", gibibytes(gap.end - gap.start))),
                total,
            )
        }
        (None, None) => (Vec::new(), 0),
    };
    if total == 0 {
        return String::new();
    }
    let legend = cells.iter().any(|cell| cell.who == UNPLACED).then(|| {
        format!(
            "  {}\n",
            paint(
                DIM,
                "? = the driver does not say which vGPU, if any, sits here"
            )
        )
    });
    boxes(&cells, total, columns) + &legend.unwrap_or_default()
}

/// An A100 has eight slices of memory for seven of compute, and no instance starts at the last.
fn fits_an_instance(catalogue: &TypeCatalogue, gap: &Range<u64>) -> bool {
    let mut placements = catalogue
        .profiles
        .iter()
        .flat_map(|profile| &profile.placements);
    placements.any(|span| gap.start <= span.start.into() && u64::from(span.end()) <= gap.end)
}

fn containers_on<'a>(gpu: &Gpu, start: Option<u32>, report: &'a RunReport) -> Vec<&'a Container> {
    let all = report.observed.usage.containers.iter();
    all.filter(|own| (own.ticket.gpu, own.ticket.start) == (gpu.address, start))
        .collect()
}

fn instance_cells(
    gpu: &Gpu,
    catalogue: &TypeCatalogue,
    uses: &[DeviceUse],
    report: &RunReport,
) -> Vec<Cell> {
    let cell = |live: &vgpuctl_core::model::LiveMigInstance| {
        let (span, profile) = (live.instance.span, &live.instance.profile);
        let vgpus = || {
            gpu.vgpus.iter().zip(uses).filter(|(vgpu, _)| {
                catalogue
                    .profile_under(&vgpu.type_id)
                    .is_some_and(|p| p.name == *profile)
            })
        };
        let mut seated: Vec<&DeviceUse> = vgpus()
            .filter(|(vgpu, _)| vgpu.start == Some(span.start))
            .map(|(_, usage)| usage)
            .collect();
        let unplaced: Vec<&DeviceUse> = vgpus()
            .filter(|(vgpu, _)| vgpu.start.is_none())
            .map(|(_, usage)| usage)
            .collect();
        let is_only_one = gpu
            .mig_instances
            .iter()
            .filter(|other| other.instance.profile == *profile)
            .count()
            == 1;
        seated.extend(unplaced.iter().filter(|_| is_only_one));
        let cell = Cell::used(
            span.start.into(),
            span.size.into(),
            profile.to_string(),
            &seated,
        );
        if gpu.cuda.is_some() {
            return cell.run_by(
                &live.processes,
                &containers_on(gpu, Some(span.start), report),
            );
        }
        let who = match (seated.is_empty(), unplaced.is_empty()) {
            (false, _) => cell.who,
            (true, false) => UNPLACED.to_owned(),
            (true, true) if live.processes.is_empty() => "no vGPU".to_owned(),
            (true, true) => listed(live.processes.iter().map(|process| &process.name)),
        };
        Cell { who, ..cell }
    };
    gpu.mig_instances.iter().map(cell).collect()
}

/// In MiB. Only mixed-size mode gives vGPUs a place that can be read; otherwise they are drawn in a row.
fn framebuffer_cells(gpu: &Gpu, catalogue: &TypeCatalogue, uses: &[DeviceUse]) -> (Vec<Cell>, u64) {
    let total = catalogue.framebuffer_mib().unwrap_or(0);
    let are_placed = gpu.vgpus.iter().all(|live| live.start.is_some());
    let mut next = 0;
    let mut cells = Vec::new();
    for (live, usage) in gpu.vgpus.iter().zip(uses) {
        let Some((kind, size)) = catalogue
            .vgpu_type(&live.type_id)
            .and_then(|kind| Some((kind, kind.framebuffer_mib?)))
        else {
            return (cells, 0);
        };
        let mib_per_slot = size
            / kind
                .slots
                .first()
                .map_or(1, |slot| u64::from(slot.size.max(1)));
        let start = live
            .start
            .filter(|_| are_placed)
            .map_or(next, |slot| u64::from(slot) * mib_per_slot);
        next = start + size;
        cells.push(Cell::used(
            start,
            size,
            kind.name.rsplit('-').next().unwrap_or_default().to_owned(),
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
    mut cells: Vec<Cell>,
    total: u64,
    label: impl Fn(Range<u64>) -> (&'static str, String),
) -> Vec<Cell> {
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
        let (what, who) = label(start..end);
        cells.push(Cell {
            start,
            size: end - start,
            what: what.into(),
            who,
            style: DIM,
        });
    }
    cells.sort_by_key(|cell| cell.start);
    cells
}

/// As much of the text as fits in so many columns.
fn cut(text: &str, columns: usize) -> String {
    let prefixes = text.char_indices().map(|(at, _)| &text[..at]);
    prefixes
        .take_while(|prefix| prefix.width() <= columns)
        .last()
        .unwrap_or_default()
        .to_owned()
}

fn boxes(cells: &[Cell], total: u64, columns: u64) -> String {
    let width = |cell: &Cell| {
        usize::try_from((cell.start + cell.size) * columns / total - cell.start * columns / total)
            .unwrap_or(0)
            .max(2)
            - 1
    };
    let fitted = |cell: &Cell, text: &str| {
        let (width, text) = (width(cell), plain(text));
        let text = match text.width() {
            length if length < width => format!(" {text}"),
            length if length == width => text,
            _ if width < 3 => cut(&text, width),
            _ => cut(&text, width - 1) + "…",
        };
        paint(cell.style, &padded(&text, width))
    };
    let row = |[left, middle, right]: [&str; 3], content: &dyn Fn(&Cell) -> String| {
        format!(
            "  {left}{}{right}\n",
            cells.iter().map(content).collect::<Vec<_>>().join(middle)
        )
    };
    let rule = |cell: &Cell| "─".repeat(width(cell));
    [
        row(["┌", "┬", "┐"], &rule),
        row(["│"; 3], &|cell| fitted(cell, &cell.what)),
        row(["│"; 3], &|cell| fitted(cell, &cell.who)),
        row(["└", "┴", "┘"], &rule),
    ]
    .concat()
}
