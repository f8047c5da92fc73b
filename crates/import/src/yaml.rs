//! Reads a YAML file that may hold secrets, so no error quotes it.

use std::path::Path;

use serde_json::Value;
use serde_saphyr::options::{DuplicateKeyPolicy, NonFiniteFloatPolicy};
use vgpuctl_core::config::{ConfigSyntax, decode, repair_syntax, yaml};
use vgpuctl_core::model::{Problem, ProblemCode, as_typed, is_invisible};
use vgpuctl_host::config_source::read_named;

use crate::ConfigDraft;

const EXCERPT_REMEDY: &str = "copy the part about GPUs to a file of its own";

/// YAML that has not been parsed yet, with the name that messages call it by.
pub struct YamlText {
    pub name: String,
    pub text: String,
}

/// Parsed YAML. The value of a file with several documents is the list of them.
pub struct YamlDocument {
    pub name: String,
    pub value: Value,
    /// The line of the first key that is given twice, as a message shows it.
    repeated_key_line: Option<String>,
}

/// Reads the file, or standard input for `-`, and converts it as it is written.
///
/// A text that was pasted from a web page can be valid YAML with another structure than its author saw. So if
/// there are problems, and fewer once its quotes and indentation are repaired, the repaired text counts.
pub fn import_yaml(
    path: &Path,
    convert: impl Fn(&YamlText) -> Result<ConfigDraft, Problem>,
) -> Result<ConfigDraft, Problem> {
    let written = YamlText::read(path)?;
    let as_written = convert(&written);
    let text = repair_syntax(&written.text, ConfigSyntax::Yaml);
    if text == written.text {
        return as_written;
    }
    let repaired = convert(&YamlText {
        name: written.name,
        text,
    });
    let is_better = match (&repaired, &as_written) {
        (Ok(repaired), Ok(as_written)) => count_problems(repaired) < count_problems(as_written),
        (Ok(_), Err(_)) => true,
        (Err(problem), Err(_)) => problem.code != ProblemCode::Syntax,
        (Err(_), Ok(_)) => false,
    };
    if is_better { repaired } else { as_written }
}

/// Returns the number of errors, and then of all problems.
fn count_problems(draft: &ConfigDraft) -> (usize, usize) {
    let errors = draft.problems.iter().filter(|problem| problem.is_error());
    (errors.count(), draft.problems.len())
}

impl YamlText {
    fn read(path: &Path) -> Result<Self, Problem> {
        let file = if path == Path::new("-") {
            None
        } else {
            Some(path)
        };
        let (name, bytes) = read_named(file, EXCERPT_REMEDY)?;
        let mut text = decode(&bytes);
        // What `ansible -m debug` prints is JSON after the host's name.
        if let Some((host, json)) = text.split_once(" | SUCCESS => ")
            && !host.contains(char::is_whitespace)
        {
            text = json.to_owned();
        }
        if text.starts_with("$ANSIBLE_VAULT") {
            let remedy = "run `ansible-vault view FILE | vgpuctl import ansible -`";
            return Err(Problem::invalid(
                ProblemCode::Syntax,
                format!("{name} is encrypted"),
                remedy,
            ));
        }
        Ok(Self { name, text })
    }

    pub fn parse(&self) -> Result<YamlDocument, Problem> {
        let name = self.name.clone();
        let mut repeated_key_line = None;
        let value = self.parse_with(DuplicateKeyPolicy::Error).or_else(|error| {
            repeated_key_line = Some(yaml::line_suffix(&error));
            self.parse_with(DuplicateKeyPolicy::LastWins)
        });
        let value = value.map_err(|error| self.parse_problem(&error))?;
        Ok(YamlDocument {
            name,
            value,
            repeated_key_line,
        })
    }

    fn parse_with(
        &self,
        duplicate_keys: DuplicateKeyPolicy,
    ) -> Result<Value, Box<serde_saphyr::Error>> {
        let mut options = yaml::options();
        options.duplicate_keys = duplicate_keys;
        options.non_finite_float_policy = NonFiniteFloatPolicy::AsString;
        let mut documents: Vec<Value> =
            serde_saphyr::from_multiple_with_options(&self.text, options)?;
        Ok(if documents.len() == 1 {
            documents.remove(0)
        } else {
            Value::Array(documents)
        })
    }

    fn parse_problem(&self, error: &serde_saphyr::Error) -> Problem {
        let place = format!("{}{}", self.name, yaml::line_suffix(error));
        if yaml::is_beyond_limits(error) {
            return Problem::invalid(
                ProblemCode::Limit,
                format!("{place}: {}", yaml::BEYOND_LIMITS),
                EXCERPT_REMEDY,
            );
        }
        let remedy = if self.text.contains('\0') {
            "the file is damaged or is not UTF-8; save it as UTF-8"
        } else if self.text.lines().any(|line| line.starts_with('\t')) {
            "YAML cannot be indented with tabs; use spaces"
        } else {
            "check the indentation and the quotes"
        };
        Problem::invalid(
            ProblemCode::Syntax,
            format!("{place}: this is not valid YAML"),
            remedy,
        )
    }
}

impl YamlDocument {
    /// Adds a warning for each way in which the file may not say what it seems to.
    pub(super) fn warn_of_ambiguous_keys(&self, draft: &mut ConfigDraft) {
        if let Some(line) = &self.repeated_key_line {
            draft.warn(
                format!(
                    "{}{line}: a key is given twice, and only its last value counts",
                    self.name
                ),
                "check that this is meant",
            );
        }
        if let Some(odd) = odd_start_of_a_key(&self.value) {
            draft.warn(
                format!(
                    "{} has a key that begins with U+{:04X}, as text from a web page may",
                    self.name,
                    u32::from(odd)
                ),
                "indent with plain spaces, and use straight quotes and hyphens",
            );
        }
    }
}

/// To YAML a no-break space or a typographic dash is part of a key, where a reader sees indentation or a list.
fn odd_start_of_a_key(value: &Value) -> Option<char> {
    match value {
        Value::Object(fields) => {
            let mut starts = fields.keys().filter_map(|key| key.chars().next());
            let odd = starts.find(|c| as_typed(*c) != *c || is_invisible(*c));
            odd.or_else(|| fields.values().find_map(odd_start_of_a_key))
        }
        Value::Array(items) => items.iter().find_map(odd_start_of_a_key),
        _ => None,
    }
}
