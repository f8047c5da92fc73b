//! A config in the making, with what had to be left out of it.

use serde_json::Value;
use vgpuctl_core::config::{Config, MAX_DEFINITIONS};
use vgpuctl_core::model::{Problem, ProblemCode, escape_line, is_control_character};
use vgpuctl_host::config_source::MAX_FILE_BYTES;

/// The result must load as one config file. These two leave room for a `[nova]`.
const MAX_TABLES_BYTES: usize = MAX_FILE_BYTES as usize / 8 * 6;
const MAX_NOTES_BYTES: usize = MAX_FILE_BYTES as usize / 8;
/// A GPU that is left out is always told of.
const MAX_WARNINGS: usize = 1024;

#[derive(Default)]
pub struct Draft {
    /// Each is one table, as TOML.
    tables: Vec<String>,
    pub problems: Vec<Problem>,
}

/// A null has no TOML. It becomes a value that the config's reader takes for no table or list.
fn inline(value: &Value) -> String {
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
    let line = |(key, value): (&String, &Value)| match value
        .as_array()
        .filter(|items| !items.is_empty())
    {
        Some(items) => format!(
            "{key} = [\n{}]\n",
            items
                .iter()
                .map(|item| format!("  {},\n", inline(item)))
                .collect::<String>()
        ),
        None => format!("{key} = {}\n", inline(value)),
    };
    format!(
        "{header}\n{}",
        fields
            .as_object()
            .into_iter()
            .flatten()
            .map(line)
            .collect::<String>()
    )
}

fn comment(text: &str) -> String {
    format!("# {}\n", escape_line(text))
}

impl Draft {
    /// For what has no effect on a layout.
    pub fn pass_over(&mut self, message: impl Into<String>, remedy: impl Into<String>) {
        if self.problems.len() < MAX_WARNINGS {
            self.problems
                .push(Problem::warning(ProblemCode::NotImported, message, remedy));
        }
    }

    /// For a GPU that gets no definition. Half of one would have the other half's vGPUs removed.
    pub fn lose(&mut self, what: &str, cause: impl std::fmt::Display, remedy: impl Into<String>) {
        self.problems.push(Problem::invalid(
            ProblemCode::NotImported,
            format!("{what} is left out: {cause}"),
            remedy,
        ));
    }

    /// Only if the config's own reader takes it. The keys of `fields` are ours, and its values are anybody's.
    pub fn define(&mut self, what: &str, fields: &Value, remarks: &[String]) {
        let text = remarks
            .iter()
            .map(|remark| comment(remark))
            .collect::<String>()
            + &table("[[vgpu_definitions]]", fields);
        if self
            .tables
            .iter()
            .chain([&text])
            .map(|table| table.len() + 1)
            .sum::<usize>()
            > MAX_TABLES_BYTES
        {
            return self.lose(
                what,
                "the definitions would come to more than 768 KiB",
                "use `match`",
            );
        }
        match Config::from_text(&text).all_problems().next() {
            Some(problem) => self.lose(what, &problem.message, &problem.remedy),
            None if self.tables.len() == MAX_DEFINITIONS => self.lose(
                what,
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

    /// What was left out is in it too, since stderr is soon forgotten.
    pub fn text(&self) -> String {
        let mut notes = String::new();
        for note in self
            .problems
            .iter()
            .map(|problem| comment(&format!("Note: {}", problem.message)))
        {
            if notes.len() + note.len() > MAX_NOTES_BYTES {
                notes += &comment("Note: the other notes are too long for a config");
                break;
            }
            notes += &note;
        }
        [notes]
            .iter()
            .chain(&self.tables)
            .filter(|part| !part.is_empty())
            .cloned()
            .collect::<Vec<_>>()
            .join("\n")
    }
}
