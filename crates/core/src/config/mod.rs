//! Reads TOML files into definitions and settings, and finds every problem in one pass.

mod api;
mod cluster;
mod definition;
mod kubernetes;
mod nova;
mod pool;
mod reader;
mod settings;
mod text;
mod values;
pub mod yaml;

use reader::{ConfigReader, TOO_MANY_REMEDY};
use toml::de::DeTable;
use uuid::Uuid;

use crate::model::{GpuDefinition, Problem, ProblemCode};

pub use api::{ApiRole, ApiSettings, LocalAccount};
pub use cluster::ClusterSettings;
pub use kubernetes::KubernetesSettings;
pub use nova::{FlavorSettings, NovaRelease, NovaSettings};
pub use pool::{GuestAssignment, LONGEST_HOLD, MAX_INST, PRIORITIES, PoolConfig, UserQuota};
pub use reader::MAX_ENTRIES;
pub use settings::{GlobalSettings, HostSettings};
pub use text::{ConfigSyntax, decode, repair_syntax};
pub use values::is_absolute;

pub const MAX_DEFINITIONS: usize = 1024;
const MAX_TOTAL_BYTES: usize = 4 << 20;
/// More syntax errors than this in one file are echoes of the first few.
const MAX_SYNTAX_ERRORS: usize = 10;

#[derive(Clone, Debug, Default)]
pub struct Config {
    /// These files were read.
    pub files: Vec<String>,
    /// The digest is the same for two configs whose files have the same bytes.
    pub digest: Uuid,
    /// Invalid definitions are here too, each with its problems, so that they hold their own GPUs.
    pub definitions: Vec<GpuDefinition>,
    pub pools: Vec<PoolConfig>,
    pub settings: GlobalSettings,
    /// These problems are outside any definition. Each holds every GPU at its last applied layout.
    pub problems: Vec<Problem>,
}

impl Config {
    /// Reads files, each given by its name and its bytes, and takes none after the one that passes the limit.
    pub fn from_files(files: impl Iterator<Item = Result<(String, Vec<u8>), Problem>>) -> Self {
        let mut config = Self::default();
        let mut total_bytes = 0;
        for file in files {
            match file {
                Ok((name, bytes)) => {
                    total_bytes += bytes.len();
                    if total_bytes > MAX_TOTAL_BYTES {
                        let message = format!("with {name} the config is larger than 4 MiB");
                        let remedy = "cover many GPUs with one definition by `match`, or leave out those of other hosts";
                        config.add_unread_file(Problem::invalid(
                            ProblemCode::Limit,
                            message,
                            remedy,
                        ));
                        break;
                    }
                    config.add_file(&name, &bytes);
                }
                Err(problem) => config.add_unread_file(problem),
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
            self.problems = self.settings.api.cross_file_problems();
            let of_pools = self.pools.iter();
            self.problems
                .extend(of_pools.filter_map(|pool| pool.missing_table(&self.settings)));
        }
        for pool in &mut self.pools {
            pool.holds_for_pods = self.settings.kubernetes.is_some() && !pool.is_of_kubernetes;
        }
    }

    pub fn is_absent(&self) -> bool {
        self.files.is_empty() && self.problems.is_empty()
    }

    /// Gives every problem that can be found without a host.
    pub fn all_problems(&self) -> impl Iterator<Item = &Problem> {
        let of_definitions = self
            .definitions
            .iter()
            .filter_map(|definition| definition.spec.as_ref().err());
        self.problems.iter().chain(of_definitions.flatten())
    }

    /// Holds the lists that add up across files to the same limit as a list in one file.
    fn limit_lists(&mut self, file: &str) {
        fn truncate<T>(list: &mut Vec<T>) -> bool {
            let is_too_long = list.len() > MAX_ENTRIES;
            list.truncate(MAX_ENTRIES);
            is_too_long
        }
        let GlobalSettings {
            host, nova, api, ..
        } = &mut self.settings;
        let lists = [
            ("pools", truncate(&mut self.pools)),
            ("domain_dirs", truncate(&mut host.domain_dirs)),
            ("stop_units", truncate(&mut host.stop_units)),
            ("administrators", truncate(&mut api.administrators)),
            ("readers", api.readers.as_mut().is_some_and(truncate)),
            ("clients", truncate(&mut api.clients)),
            (
                "classes",
                nova.as_mut()
                    .is_some_and(|nova| truncate(&mut nova.classes)),
            ),
            (
                "flavors",
                nova.as_mut()
                    .is_some_and(|nova| truncate(&mut nova.flavors)),
            ),
            (
                "extra_specs",
                nova.as_ref()
                    .is_some_and(|nova| nova.flavor_defaults.extra_specs.len() > MAX_ENTRIES),
            ),
        ];
        for (key, _) in lists.into_iter().filter(|(_, is_too_long)| *is_too_long) {
            let message = format!("with {file}, `{key}` has more than {MAX_ENTRIES} entries");
            self.problems.push(Problem::invalid(
                ProblemCode::Limit,
                message,
                TOO_MANY_REMEDY,
            ));
        }
    }

    fn add_unread_file(&mut self, problem: Problem) {
        self.digest = Uuid::new_v5(&self.digest, problem.message.as_bytes());
        self.problems.push(problem);
    }

    fn add_file(&mut self, name: &str, bytes: &[u8]) {
        self.files.push(name.to_owned());
        self.digest = Uuid::new_v5(&self.digest, bytes);
        let mut text = decode(bytes);
        if DeTable::parse(&text).is_err() {
            text = repair_syntax(&text, ConfigSyntax::Toml);
        }
        let mut reader = ConfigReader::new(name, &text, self.all_problems().count());
        let (document, errors) = DeTable::parse_recoverable(&text);
        if !errors.is_empty() {
            let mut problems: Vec<Problem> = errors
                .iter()
                .take(1000)
                .map(|error| reader.syntax_error(error))
                .collect();
            problems.sort_by_key(|problem| problem.places.first().map(|place| place.line));
            problems.dedup_by_key(|problem| problem.places.first().map(|place| place.line));
            self.problems
                .extend(problems.into_iter().take(MAX_SYNTAX_ERRORS));
            return;
        }
        let top_level = reader.known_keys(
            document.get_ref(),
            &[
                "vgpu_definitions",
                "host",
                "daemon",
                "nova",
                "api",
                "pools",
                "cluster",
                "kubernetes",
            ],
        );
        self.settings.read(&mut reader, &top_level);
        let pools = top_level.get("pools").map(|item| reader.tables(item));
        for (item, table) in pools.unwrap_or_default() {
            self.pools
                .extend(pool::read(&mut reader, item, table, &self.pools));
        }
        self.limit_lists(name);
        let tables = top_level
            .get_or_mistyped("vgpu_definitions")
            .map(|item| reader.tables(item))
            .unwrap_or_default();
        self.problems.extend(reader.take_problems());
        for (item, table) in tables {
            if self.definitions.len() == MAX_DEFINITIONS {
                let message = format!("the config has more than {MAX_DEFINITIONS} definitions");
                let remedy = "cover many GPUs with one definition by `match`";
                self.problems.push(
                    Problem::invalid(ProblemCode::Limit, message, remedy)
                        .at(&reader.location(item.span())),
                );
                break;
            }
            self.definitions
                .push(definition::read(&mut reader, item, table));
        }
    }
}
