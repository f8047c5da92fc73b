//! From TOML files to definitions and settings, with every problem found in one pass.

mod api;
mod definition;
mod nova;
mod pool;
mod reader;
mod settings;
mod text;
pub mod yaml;

use reader::{ConfigReader, TOO_MANY};
use toml::de::DeTable;

use crate::model::{Definition, Problem, ProblemCode};

pub use api::{Account, ApiSettings, Role};
pub use nova::{FlavorSettings, NovaRelease, NovaSettings};
pub use pool::{LONGEST_HOLD, PRIORITIES, PoolConfig, Quota};
pub use reader::MAX_ENTRIES;
pub use settings::{HostSettings, Settings, is_absolute};
pub use text::{Syntax, decode, repair_syntax};

pub const MAX_DEFINITIONS: usize = 1024;
const MAX_TOTAL_BYTES: usize = 4 << 20;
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
    pub pools: Vec<PoolConfig>,
    pub settings: Settings,
    /// Problems outside any definition. Each holds every GPU at its last applied layout.
    pub problems: Vec<Problem>,
}

impl Config {
    /// Reads files, each given by its name and its bytes, and takes none after the one that passes the limit.
    pub fn from_files(files: impl Iterator<Item = Result<(String, Vec<u8>), Problem>>) -> Self {
        let (mut config, mut total_bytes) = (Self::default(), 0);
        for file in files {
            total_bytes += file.as_ref().map_or(0, |(_, bytes)| bytes.len());
            let is_too_large = total_bytes > MAX_TOTAL_BYTES;
            let file = file.and_then(|(name, bytes)| match is_too_large {
                true => Err(Problem::invalid(
                    ProblemCode::Limit,
                    format!("with {name} the config is larger than 4 MiB"),
                    "cover many GPUs with one definition by `match`, or leave out those of other hosts",
                )),
                false => Ok((name, bytes)),
            });
            match file {
                Ok((name, bytes)) => config.add_file(&name, &bytes),
                Err(problem) => {
                    config.digest = uuid::Uuid::new_v5(&config.digest, problem.message.as_bytes());
                    config.problems.push(problem);
                }
            }
            if is_too_large {
                break;
            }
        }
        config.check_as_a_whole();
        config
    }

    pub fn from_text(text: impl AsRef<[u8]>) -> Self {
        let mut config = Self::default();
        config.add_file("config.toml", text.as_ref());
        config.check_as_a_whole();
        config
    }

    pub fn with_file(mut self, name: &str, text: &str) -> Self {
        self.add_file(name, text.as_bytes());
        self
    }

    fn check_as_a_whole(&mut self) {
        definition::refuse_repeated_uuids(&mut self.definitions);
        // A key that is there but wrong would be reported twice.
        if self.problems.is_empty() {
            self.problems = self.settings.api.gaps();
        }
    }

    pub fn is_absent(&self) -> bool {
        self.files.is_empty() && self.problems.is_empty()
    }

    /// Every problem that needs no host to be found.
    pub fn all_problems(&self) -> impl Iterator<Item = &Problem> {
        self.problems.iter().chain(
            self.definitions
                .iter()
                .filter_map(|d| d.wish.as_ref().err())
                .flatten(),
        )
    }

    /// What adds up across files has the same limit as in one.
    fn limit_lists(&mut self, file: &str) {
        fn cut<T>(list: &mut Vec<T>) -> bool {
            let is_too_long = list.len() > MAX_ENTRIES;
            list.truncate(MAX_ENTRIES);
            is_too_long
        }
        let Settings {
            host, nova, api, ..
        } = &mut self.settings;
        let lists = [
            ("pools", cut(&mut self.pools)),
            ("domain_dirs", cut(&mut host.domain_dirs)),
            ("stop_units", cut(&mut host.stop_units)),
            ("administrators", cut(&mut api.administrators)),
            ("readers", api.readers.as_mut().is_some_and(cut)),
            ("clients", cut(&mut api.clients)),
            (
                "classes",
                nova.as_mut().is_some_and(|nova| cut(&mut nova.classes)),
            ),
            (
                "flavors",
                nova.as_mut().is_some_and(|nova| cut(&mut nova.flavors)),
            ),
            (
                "extra_specs",
                nova.as_ref()
                    .is_some_and(|nova| nova.flavor_defaults.extra_specs.len() > MAX_ENTRIES),
            ),
        ];
        for (key, _) in lists.into_iter().filter(|(_, is_too_long)| *is_too_long) {
            let message = format!("with {file}, `{key}` has more than {MAX_ENTRIES} entries");
            self.problems
                .push(Problem::invalid(ProblemCode::Limit, message, TOO_MANY));
        }
    }

    fn add_file(&mut self, name: &str, bytes: &[u8]) {
        self.files.push(name.to_owned());
        self.digest = uuid::Uuid::new_v5(&self.digest, bytes);
        let mut text = text::decode(bytes);
        if DeTable::parse(&text).is_err() {
            text = repair_syntax(&text, Syntax::Toml);
        }
        let mut reader = ConfigReader::new(name, &text, self.all_problems().count());
        let (document, errors) = DeTable::parse_recoverable(&text);
        if !errors.is_empty() {
            let mut problems: Vec<Problem> = errors
                .iter()
                .take(1000)
                .map(|e| reader.syntax_error(e))
                .collect();
            problems.sort_by_key(|problem| problem.places.first().map(|place| place.line));
            problems.dedup_by_key(|problem| problem.places.first().map(|place| place.line));
            self.problems
                .extend(problems.into_iter().take(MAX_SYNTAX_ERRORS));
            return;
        }
        let top = reader.known_keys(
            document.get_ref(),
            &["vgpu_definitions", "host", "daemon", "nova", "api", "pools"],
        );
        self.settings.read(&mut reader, &top);
        for (item, table) in top
            .get("pools")
            .map(|item| reader.tables(item))
            .unwrap_or_default()
        {
            self.pools
                .extend(pool::read(&mut reader, item, table, &self.pools));
        }
        self.limit_lists(name);
        let tables = top
            .meant("vgpu_definitions")
            .map(|item| reader.tables(item))
            .unwrap_or_default();
        self.problems.extend(reader.take_problems());
        for (item, table) in tables {
            if self.definitions.len() == MAX_DEFINITIONS {
                let message = format!("the config has more than {MAX_DEFINITIONS} definitions");
                let remedy = "cover many GPUs with one definition by `match`";
                self.problems.push(
                    Problem::invalid(ProblemCode::Limit, message, remedy)
                        .at(&reader.place(item.span())),
                );
                break;
            }
            self.definitions
                .push(definition::read(&mut reader, item, table));
        }
    }
}
