//! Reads a YAML file that may hold secrets, so no error quotes it.

use std::path::Path;

use serde_json::Value;
use serde_saphyr::options::{DuplicateKeyPolicy, NonFiniteFloatPolicy};

use super::Draft;
use crate::config::{decode, read_named, tidy, yaml};
use crate::model::Problem;

const EXCERPT: &str = "copy the part about GPUs to a file of its own";

pub struct Document {
    pub name: String,
    pub value: Value,
    /// The line of the first key that is given twice.
    repeated: Option<String>,
}

fn parse(text: &str, duplicate_keys: DuplicateKeyPolicy) -> Result<Value, Box<serde_saphyr::Error>> {
    let mut options = yaml::options();
    (options.duplicate_keys, options.non_finite_float_policy) =
        (duplicate_keys, NonFiniteFloatPolicy::AsString);
    serde_saphyr::from_str_with_options(text, options).map_err(Box::new)
}

impl Document {
    /// `-` is standard input.
    pub fn read(path: &Path) -> Result<Self, Problem> {
        let file = Some(path).filter(|path| *path != Path::new("-"));
        let (name, bytes) = read_named(file, EXCERPT)?;
        let text = decode(&bytes);
        // What `ansible -m debug` prints is JSON after the host's name.
        let text = text
            .split_once(" | SUCCESS => ")
            .filter(|(host, _)| !host.contains(char::is_whitespace))
            .map_or(&*text, |(_, json)| json)
            .to_owned();
        if text.starts_with("$ANSIBLE_VAULT") {
            let remedy = "run `ansible-vault view FILE | vgpuctl import ansible -`";
            return Err(Problem::invalid("syntax", format!("{name} is encrypted"), remedy));
        }
        // YAML takes a no-break space for part of a word, but straightening a quote can also break a sound file.
        let text = Some(tidy(&text))
            .filter(|tidied| parse(tidied, DuplicateKeyPolicy::LastWins).is_ok())
            .unwrap_or(text);
        let repeated = match parse(&text, DuplicateKeyPolicy::Error) {
            Ok(value) => return Ok(Self { name, value, repeated: None }),
            Err(error) => Some(yaml::line_of(&error)),
        };
        let value = parse(&text, DuplicateKeyPolicy::LastWins).map_err(|error| {
            let line = yaml::line_of(&error);
            if yaml::is_beyond_limits(&error) {
                return Problem::invalid("limit", format!("{name}{line}: {}", yaml::BEYOND_LIMITS), EXCERPT);
            }
            Problem::invalid(
                "syntax",
                format!("{name}{line}: this is not one YAML document"),
                "check the indentation and the quotes",
            )
        })?;
        Ok(Self { name, value, repeated })
    }

    pub(super) fn draft(&self) -> Draft {
        let mut draft = Draft::default();
        if let Some(line) = &self.repeated {
            draft.pass_over(
                format!("{}{line}: a key is given twice, and only its last value counts", self.name),
                "check that this is meant",
            );
        }
        draft
    }
}
