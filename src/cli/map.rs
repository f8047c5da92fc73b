//! Draws the map of a GPU in a terminal.

use anstyle::Style;
use unicode_width::UnicodeWidthStr;
use vgpuctl_api::gpu::{GpuMap, GpuMapCell};
use vgpuctl_core::model::DeviceUseState;

use super::output::{DIM, GREEN, YELLOW, escape_controls, padded, paint};

pub const WIDTH: u64 = 80;

/// The result is empty if not enough is known about the GPU.
pub fn draw(map: &GpuMap, columns: u64) -> String {
    if map.total == 0 {
        return String::new();
    }
    let mut text = draw_boxes(&map.cells, map.total, columns);
    if map
        .cells
        .iter()
        .any(|cell| cell.users == GpuMapCell::UNPLACED)
    {
        let legend = "? = the driver does not say which vGPU, if any, sits here";
        text += &format!("  {}\n", paint(DIM, legend));
    }
    text
}

fn style(cell: &GpuMapCell) -> Style {
    match cell.kind {
        None => DIM,
        Some(DeviceUseState::Held) => GREEN.bold(),
        Some(DeviceUseState::Claimed) => YELLOW,
        Some(DeviceUseState::Unknown | DeviceUseState::Idle) => Style::new(),
    }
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
        paint(style(cell), &padded(&text, width))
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
        row(["│"; 3], &|cell| fitted(cell, &cell.users)),
        row(["└", "┴", "┘"], &rule),
    ]
    .concat()
}
