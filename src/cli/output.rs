//! Prints results to stdout and everything else to stderr, in colour only on a terminal.

use std::io::Write;
use std::process::ExitCode;
use std::sync::LazyLock;

use annotate_snippets::{AnnotationKind, Level, Renderer, Snippet};
use anstream::{AutoStream, ColorChoice};
use anstyle::{AnsiColor, Style};
use serde_json::{Value, json};
use unicode_width::UnicodeWidthStr;
use vgpuctl_core::model::{
    GpuState, PciAddress, Problem, ProblemKind, escape_json, escape_line, escape_lines,
    is_control_character,
};

/// Showing more would only push the first ones off the screen. The JSON has them all.
const MAX_SHOWN_PROBLEMS: usize = 100;

pub const BOLD: Style = Style::new().bold();
pub const DIM: Style = Style::new().dimmed();
pub const GREEN: Style = AnsiColor::Green.on_default();
pub const YELLOW: Style = AnsiColor::Yellow.on_default();
pub const RED: Style = AnsiColor::Red.on_default();

/// What a verb prints, as JSON and as text, and the status that it exits with.
pub struct VerbOutput {
    json: Value,
    text: String,
    /// The problems are shown on stderr.
    problems: Vec<Problem>,
    exit_status: u8,
}

pub fn exit_status<'a>(problems: impl IntoIterator<Item = &'a Problem>) -> u8 {
    match problems.into_iter().map(|problem| problem.kind).min() {
        Some(ProblemKind::Failed) => 1,
        Some(ProblemKind::Invalid) => 2,
        Some(ProblemKind::Blocked) => 3,
        Some(ProblemKind::Difference) => 4,
        Some(ProblemKind::Warning) | None => 0,
    }
}

impl VerbOutput {
    /// The problems go into the JSON as `problems`, unless it has that key, and decide the exit status.
    pub fn new(mut json: Value, text: String, problems: Vec<Problem>) -> Self {
        if let Some(fields) = json.as_object_mut() {
            fields.entry("problems").or_insert_with(|| json!(problems));
        }
        Self {
            json,
            text,
            exit_status: exit_status(&problems),
            problems,
        }
    }

    /// Returns a success with no problem to report.
    pub fn success(json: Value, text: String) -> Self {
        Self::new(json, text, Vec::new())
    }

    /// Returns a success that prints nothing.
    pub fn done() -> Self {
        Self::of_problems(Vec::new())
    }

    pub fn of_problem(problem: Problem) -> Self {
        Self::of_problems(vec![problem])
    }

    pub fn of_problems(problems: Vec<Problem>) -> Self {
        Self::new(json!({}), String::new(), problems)
    }

    pub fn with_exit_status(self, exit_status: u8) -> Self {
        Self {
            exit_status,
            ..self
        }
    }

    /// Returns the JSON, and all that a terminal would get.
    pub(super) fn into_json_and_text(self) -> (Value, String) {
        let mut text = self.text;
        text.extend(
            self.problems
                .iter()
                .take(MAX_SHOWN_PROBLEMS)
                .map(render_with_source),
        );
        (self.json, text)
    }

    pub fn print(self, json: bool) -> ExitCode {
        let text = if json {
            escape_json(&format!("{:#}\n", self.json)).into_owned()
        } else {
            escape_except_styles(&self.text)
        };
        let has_controls = text.bytes().fold(false, |found, byte| {
            found | (byte.is_ascii_control() && byte != b'\n')
        });
        let written = if has_controls {
            anstream::stdout().write_all(text.as_bytes())
        } else {
            std::io::stdout().write_all(text.as_bytes())
        };
        let written = written.and_then(|()| std::io::stdout().flush());
        let mut distinct: Vec<&Problem> = Vec::new();
        for problem in &self.problems {
            if distinct.len() < MAX_SHOWN_PROBLEMS && !distinct.contains(&problem) {
                distinct.push(problem);
                _ = writeln!(anstream::stderr(), "{}", render_with_source(problem));
            } else if distinct.len() == MAX_SHOWN_PROBLEMS {
                print_note("there are more problems; --json lists them");
                break;
            }
        }
        match written {
            Err(error) if error.kind() != std::io::ErrorKind::BrokenPipe => {
                print_note(&format!("error: cannot write the result: {error}"));
                ExitCode::from(1)
            }
            _ => ExitCode::from(self.exit_status),
        }
    }
}

/// Prints one line of progress or comment to stderr.
pub fn print_note(line: &str) {
    _ = writeln!(anstream::stderr(), "{}", paint(DIM, line));
}

/// Prints whole lines that have been escaped and painted already.
pub fn print_progress(text: &str) {
    _ = write!(anstream::stderr(), "{text}");
}

/// Escapes control characters. Guests' names and the like come from outside, and must not move the
/// cursor, start a line or reorder one.
pub fn escape_controls(text: &str) -> String {
    if is_printable_ascii(text) {
        text.to_owned()
    } else {
        escape_line(text).into_owned()
    }
}

/// Escapes what is left in a whole answer, other than its line breaks and the styles that `paint` has added.
pub fn escape_except_styles(text: &str) -> String {
    let mut parts = text.split('\x1b');
    let mut escaped = escape_lines(parts.next().unwrap_or_default()).into_owned();
    for part in parts {
        let after_numbers = part
            .strip_prefix('[')
            .map(|rest| rest.trim_start_matches(|c: char| c.is_ascii_digit()));
        let is_style = after_numbers.is_some_and(|rest| rest.starts_with('m'));
        escaped.push_str(if is_style { "\x1b" } else { "\\u{1b}" });
        escaped.push_str(&escape_lines(part));
    }
    escaped
}

fn is_printable_ascii(text: &str) -> bool {
    text.bytes()
        .fold(true, |all, byte| all & (b' '..=b'~').contains(&byte))
}

fn width(text: &str) -> usize {
    if is_printable_ascii(text) {
        text.len()
    } else {
        text.width()
    }
}

/// Pads a text to so many columns. A character may take two.
pub fn padded(text: &str, columns: usize) -> String {
    let mut padded = String::with_capacity(text.len() + columns);
    padded.push_str(text);
    padded.extend(std::iter::repeat_n(
        ' ',
        columns.saturating_sub(width(text)),
    ));
    padded
}

pub fn paint(style: Style, text: &str) -> String {
    // Styles are left out if they would only be stripped again, which takes longer than all the
    // rest of printing.
    static IS_SHOWN: LazyLock<bool> = LazyLock::new(|| {
        [
            AutoStream::choice(&std::io::stdout()),
            AutoStream::choice(&std::io::stderr()),
        ] != [ColorChoice::Never; 2]
    });
    if *IS_SHOWN {
        format!("{style}{}{style:#}", escape_controls(text))
    } else {
        escape_controls(text)
    }
}

fn label(problem: &Problem) -> (&'static str, Style) {
    match problem.kind {
        ProblemKind::Failed | ProblemKind::Invalid => ("error", RED.bold()),
        ProblemKind::Blocked => ("blocked", YELLOW.bold()),
        ProblemKind::Difference => ("difference", YELLOW.bold()),
        ProblemKind::Warning => ("warning", YELLOW),
    }
}

/// Formats a problem in two lines, each after `indent`.
pub fn format_problem(problem: &Problem, indent: &str) -> String {
    let (name, style) = label(problem);
    format!(
        "{indent}{}: {}\n{indent}  help: {}\n",
        paint(style, name),
        escape_controls(&problem.message_with_location()),
        escape_controls(&problem.remedy)
    )
}

/// The renderer replaces only ASCII's control characters. Each stand-in has as many bytes as the character that
/// it replaces, so that spans hold.
fn with_controls_replaced(text: &str) -> String {
    let replace = |c: char| match c.len_utf8() {
        _ if !is_control_character(c) => c,
        1 => c,
        2 => '¿',
        3 => char::REPLACEMENT_CHARACTER,
        _ => '\u{1f6ab}',
    };
    text.chars().map(replace).collect()
}

/// Formats a problem with the lines of the config that it is about.
fn render_with_source(problem: &Problem) -> String {
    let showable =
        |place: &&vgpuctl_core::model::ConfigLocation| place.text.get(place.span.clone()).is_some();
    if !problem.places.iter().any(|place| showable(&place)) {
        return format_problem(problem, "").trim_end().to_owned();
    }
    let snippets = problem.places.iter().filter(showable).map(|place| {
        Snippet::source(with_controls_replaced(&place.text))
            .path(escape_controls(&place.file))
            .line_start(place.line)
            .annotation(AnnotationKind::Primary.span(place.span.clone()))
    });
    let level = if problem.is_error() {
        Level::ERROR
    } else {
        Level::WARNING
    };
    let group = level
        .primary_title(escape_controls(&problem.message))
        .elements(snippets)
        .element(Level::HELP.message(escape_controls(&problem.remedy)));
    Renderer::styled().render(&[group]) + "\n"
}

/// Formats the first line about a GPU.
pub fn gpu_heading(address: PciAddress, model: Option<&str>, state: Option<GpuState>) -> String {
    let style = |state| match state {
        GpuState::Converged => GREEN,
        GpuState::Pending | GpuState::Blocked | GpuState::Orphaned => YELLOW,
        GpuState::Invalid | GpuState::Failed | GpuState::Missing => RED,
        GpuState::Unmanaged => DIM,
    };
    let parts = [
        Some(paint(BOLD, &address.to_string())),
        model.map(escape_controls),
        state.map(|state| paint(style(state), &state.to_string())),
    ];
    parts.into_iter().flatten().collect::<Vec<_>>().join("  ")
}

/// Formats aligned columns, each line after `indent`. A column with nothing in it is left out.
pub fn table(indent: &str, header: &[&str], rows: &[Vec<String>]) -> String {
    let rows: Vec<Vec<String>> = rows
        .iter()
        .map(|row| row.iter().map(|cell| escape_controls(cell)).collect())
        .collect();
    let widest = |column: usize| {
        rows.iter()
            .filter_map(|row| row.get(column))
            .map(|cell| width(cell))
            .max()
            .unwrap_or(0)
    };
    let widths: Vec<Option<usize>> = (0..header.len())
        .map(|column| {
            let width = widest(column);
            (width > 0).then(|| width.max(header[column].len()))
        })
        .collect();
    let line = |cells: Vec<&str>| {
        let cells = cells
            .iter()
            .zip(&widths)
            .filter_map(|(cell, width)| width.map(|width| padded(cell, width + 2)));
        cells.collect::<String>().trim_end().to_owned()
    };
    let body: String = rows
        .iter()
        .map(|row| {
            format!(
                "{indent}{}\n",
                line(row.iter().map(String::as_str).collect())
            )
        })
        .collect();
    if rows.is_empty() {
        body
    } else {
        format!("{indent}{}\n{body}", paint(DIM, &line(header.to_vec())))
    }
}
