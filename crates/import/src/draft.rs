//! A config in the making, with what had to be left out of it.

use serde_json::Value;
use vgpuctl_core::config::{Config, MAX_DEFINITIONS};
use vgpuctl_core::model::{Problem, ProblemCode, escape_line, is_control_character};
use vgpuctl_host::config_source::MAX_FILE_BYTES;

/// The draft must load as one config file. These two limits leave room for a `[nova]`.
const MAX_TABLES_BYTES: usize = MAX_FILE_BYTES as usize / 8 * 6;
const MAX_NOTES_BYTES: usize = MAX_FILE_BYTES as usize / 8;
/// Only warnings are limited. A GPU that is left out is always reported.
const MAX_WARNINGS: usize = 1024;

/// A config that is being written, with the problems of what had to be left out of it.
#[derive(Default)]
pub struct ConfigDraft {
    /// The TOML text of each table.
    tables: Vec<String>,
    pub problems: Vec<Problem>,
}

/// Renders a value as inline TOML. TOML has no null, so that becomes a value that the config's
/// reader takes for no table or list.
fn inline_toml(value: &Value) -> String {
    let Ok(value) = toml::Value::try_from(value) else {
        return "nan".to_owned();
    };
    // TOML allows most of Unicode's control characters as they are, and a terminal would obey them.
    let mut text = String::new();
    for c in value.to_string().chars() {
        if is_control_character(c) && !c.is_ascii() {
            text += &format!("\\U{:08X}", u32::from(c));
        } else {
            text.push(c);
        }
    }
    text
}

fn table(header: &str, fields: &Value) -> String {
    let mut text = format!("{header}\n");
    for (key, value) in fields.as_object().into_iter().flatten() {
        match value {
            Value::Array(items) if !items.is_empty() => {
                text += &format!("{key} = [\n");
                for item in items {
                    text += &format!("  {},\n", inline_toml(item));
                }
                text += "]\n";
            }
            _ => text += &format!("{key} = {}\n", inline_toml(value)),
        }
    }
    text
}

fn comment(text: &str) -> String {
    format!("# {}\n", escape_line(text))
}

impl ConfigDraft {
    /// Adds a warning about something that is ignored and has no effect on a layout.
    pub fn warn(&mut self, message: impl Into<String>, remedy: impl Into<String>) {
        if self.problems.len() < MAX_WARNINGS {
            self.problems
                .push(Problem::warning(ProblemCode::NotImported, message, remedy));
        }
    }

    /// Adds an error for a GPU that gets no definition. Half of a definition would have the other
    /// half's vGPUs removed.
    pub fn leave_out(
        &mut self,
        origin: &str,
        cause: impl std::fmt::Display,
        remedy: impl Into<String>,
    ) {
        self.problems.push(Problem::invalid(
            ProblemCode::NotImported,
            format!("{origin} is left out: {cause}"),
            remedy,
        ));
    }

    /// Adds a definition if the config's own reader takes it. The keys of `fields` are ours, and
    /// its values are untrusted.
    pub fn add_definition(&mut self, origin: &str, fields: &Value, remarks: &[String]) {
        let mut text: String = remarks.iter().map(|remark| comment(remark)).collect();
        text += &table("[[vgpu_definitions]]", fields);
        let tables = self.tables.iter().chain([&text]);
        let total_bytes: usize = tables.map(|table| table.len() + 1).sum();
        if total_bytes > MAX_TABLES_BYTES {
            self.leave_out(
                origin,
                "the definitions would come to more than 768 KiB",
                "use `match`",
            );
            return;
        }
        match Config::from_text(&text).all_problems().next() {
            Some(problem) => self.leave_out(origin, &problem.message, &problem.remedy),
            None if self.tables.len() == MAX_DEFINITIONS => self.leave_out(
                origin,
                "a config has at most 1,024 definitions",
                "use `match`",
            ),
            None => self.tables.push(text),
        }
    }

    pub fn add_nova(&mut self, fields: &Value) {
        self.tables.push(table("[nova]", fields));
    }

    pub fn is_empty(&self) -> bool {
        self.tables.is_empty()
    }

    /// Renders the config. What was left out is noted in it too, since stderr is soon forgotten.
    pub fn text(&self) -> String {
        let mut notes = String::new();
        for problem in &self.problems {
            let note = comment(&format!("Note: {}", problem.message));
            if notes.len() + note.len() > MAX_NOTES_BYTES {
                notes += &comment("Note: the other notes are too long for a config");
                break;
            }
            notes += &note;
        }
        let mut parts = self.tables.clone();
        if !notes.is_empty() {
            parts.insert(0, notes);
        }
        parts.join("\n")
    }
}
