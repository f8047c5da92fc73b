//! From TOML files to definitions and settings, with every problem found in one pass.

mod definition;
mod files;
mod nova;
mod reader;
mod settings;
#[cfg(test)]
mod tests;
mod text;

use toml::de::DeTable;

pub use files::{MAX_FILE_BYTES, Source, read_named};
pub use nova::{FlavorSettings, NovaRelease, NovaSettings};
pub use settings::{HostSettings, Settings, is_absolute};
pub use text::{decode, tidy};

use crate::model::{Definition, Pool, Problem};
use reader::Reader;

pub const MAX_DEFINITIONS: usize = 1024;
/// More syntax errors than this in one file are echoes of the first few.
const MAX_SYNTAX_ERRORS: usize = 10;

#[derive(Clone, Debug, Default)]
pub struct Config {
    /// The files that were read.
    pub files: Vec<String>,
    /// The same for two configs whose files have the same bytes.
    pub digest: uuid::Uuid,
    /// Bad ones too, each with its problems, so that they hold their own GPUs.
    pub definitions: Vec<Definition>,
    pub pools: Vec<Pool>,
    pub settings: Settings,
    /// Problems outside any definition. Each holds every GPU at its last applied layout.
    pub problems: Vec<Problem>,
}

impl Config {
    pub fn load(source: &Source) -> Self {
        let mut config = Self::default();
        for file in source.read() {
            match file {
                Ok((name, bytes)) => config.add_file(&name, &bytes),
                Err(problem) => {
                    config.digest = uuid::Uuid::new_v5(&config.digest, problem.message.as_bytes());
                    config.problems.push(problem);
                }
            }
        }
        definition::refuse_repeated_uuids(&mut config.definitions);
        config
    }

    pub fn from_text(text: impl AsRef<[u8]>) -> Self {
        let mut config = Self::default();
        config.add_file("config.toml", text.as_ref());
        definition::refuse_repeated_uuids(&mut config.definitions);
        config
    }

    pub fn is_absent(&self) -> bool {
        self.files.is_empty() && self.problems.is_empty()
    }

    /// Every problem that needs no host to be found.
    pub fn all_problems(&self) -> impl Iterator<Item = &Problem> {
        self.problems.iter().chain(self.definitions.iter().filter_map(|d| d.wish.as_ref().err()).flatten())
    }

    fn add_file(&mut self, name: &str, bytes: &[u8]) {
        self.files.push(name.to_owned());
        self.digest = uuid::Uuid::new_v5(&self.digest, bytes);
        let mut text = text::decode(bytes);
        if DeTable::parse(&text).is_err() {
            text = tidy(&text);
        }
        let mut reader = Reader::new(name, &text);
        let (document, errors) = DeTable::parse_recoverable(&text);
        if !errors.is_empty() {
            let mut problems: Vec<Problem> =
                errors.iter().take(1000).map(|e| reader.syntax_error(e)).collect();
            problems.sort_by_key(|problem| problem.places.first().map(|place| place.line));
            problems.dedup_by_key(|problem| problem.places.first().map(|place| place.line));
            self.problems.extend(problems.into_iter().take(MAX_SYNTAX_ERRORS));
            return;
        }
        let top = reader
            .known_keys(document.get_ref(), &["vgpu_definitions", "host", "daemon", "nova", "api", "pools"]);
        self.settings.read(&mut reader, &top);
        for (item, table) in top.get("pools").map(|item| reader.tables(item)).unwrap_or_default() {
            self.pools.extend(definition::read_pool(&mut reader, item, table));
        }
        let tables = top.meant("vgpu_definitions").map(|item| reader.tables(item)).unwrap_or_default();
        self.problems.extend(reader.take_problems());
        for (item, table) in tables {
            if self.definitions.len() == MAX_DEFINITIONS {
                let message = format!("the config has more than {MAX_DEFINITIONS} definitions");
                let remedy = "cover many GPUs with one definition by `match`";
                self.problems.push(Problem::invalid("limit", message, remedy).at(&reader.place(item.span())));
                break;
            }
            self.definitions.push(definition::read(&mut reader, item, table));
        }
    }
}
