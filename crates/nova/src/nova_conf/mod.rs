//! Reads nova-compute's config files as nova-compute does, whoever wrote them.

mod mdevs;
mod oslo;
mod pci;

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};

use oslo::{NovaConfLocation, OsloConfig};
use vgpuctl_core::config::NovaRelease;
use vgpuctl_core::model::{Problem, ProblemCode};
use vgpuctl_host::{Host, files};

pub use pci::PciDeviceSpec;

/// Kolla-Ansible's copy on the host, which the container takes in when it starts.
const KOLLA_FILE: &str = "/etc/kolla/nova-compute/nova.conf";

pub const RELEASE_MATTERS_MESSAGE: &str = "one mdev type alone is enabled, or one has no addresses, and Nova before 29 then ignores every address and class";

pub fn is_kolla(host: &Host) -> bool {
    // Without root, Kolla's directory shows but not the file in it.
    !host.root.path("/etc/nova/nova.conf").exists()
        && host
            .root
            .path(KOLLA_FILE)
            .parent()
            .is_some_and(Path::exists)
}

/// Config files and directories, in the order that oslo.config reads them.
pub struct NovaConfSources(Vec<NovaConfPath>);

enum NovaConfPath {
    File(PathBuf),
    Dir(PathBuf),
    /// A directory that Nova reads by default, and that need not exist.
    DefaultDir(PathBuf),
}

impl NovaConfSources {
    pub fn named(files: Vec<PathBuf>, dirs: Vec<PathBuf>) -> Self {
        Self(
            files
                .into_iter()
                .map(NovaConfPath::File)
                .chain(dirs.into_iter().map(NovaConfPath::Dir))
                .collect(),
        )
    }

    /// Returns the sources that the running nova-compute was given, after the default ones that it
    /// also reads.
    pub fn of_host(host: &Host) -> Self {
        let path = |path: &str| host.root.path(path);
        if is_kolla(host) {
            return Self(vec![NovaConfPath::File(path(KOLLA_FILE))]);
        }
        let arguments = vgpuctl_host::arguments_of(host, "nova-compute").unwrap_or_default();
        let mut words = arguments.iter().flat_map(|word| word.splitn(2, '='));
        let mut given = Vec::new();
        while let Some(word) = words.next() {
            match word {
                "--config-file" => given.extend(words.next().map(path).map(NovaConfPath::File)),
                "--config-dir" => given.extend(words.next().map(path).map(NovaConfPath::Dir)),
                _ => {}
            }
        }
        let defaults = |ending: &str| {
            ["nova", "nova-compute"].map(|name| path(&format!("/etc/nova/{name}{ending}")))
        };
        let mut sources = Vec::new();
        if !given
            .iter()
            .any(|source| matches!(source, NovaConfPath::File(_)))
        {
            for file in defaults(".conf") {
                if file.try_exists().unwrap_or(true) {
                    sources.push(NovaConfPath::File(file));
                }
            }
        }
        if !given
            .iter()
            .any(|source| matches!(source, NovaConfPath::Dir(_)))
        {
            sources.extend(defaults(".conf.d").map(NovaConfPath::DefaultDir));
        }
        sources.extend(given);
        Self(sources)
    }

    fn files(&self, replaced: &[(PathBuf, &str)]) -> Result<Vec<PathBuf>, Problem> {
        let is_drop_in = |path: &PathBuf| {
            files::name_as::<String>(path)
                .is_some_and(|name| name.ends_with(".conf") && !name.starts_with('.'))
        };
        let mut paths = Vec::new();
        for source in &self.0 {
            match source {
                NovaConfPath::File(path) => paths.push(path.clone()),
                NovaConfPath::Dir(dir) | NovaConfPath::DefaultDir(dir) => {
                    let unreadable = |error| oslo::unreadable(dir, &error);
                    if matches!(source, NovaConfPath::Dir(_)) {
                        dir.metadata().map_err(unreadable)?;
                    }
                    let listed = files::list(dir).map_err(unreadable)?;
                    let new = replaced
                        .iter()
                        .map(|(path, _)| path.clone())
                        .filter(|path| path.parent() == Some(dir));
                    let sorted: BTreeSet<_> = listed.into_iter().chain(new).collect();
                    paths.extend(sorted.into_iter().filter(is_drop_in));
                }
            }
        }
        if paths.is_empty() {
            return Err(Problem::failed(
                ProblemCode::NovaConfUnreadable,
                "there is no nova.conf in /etc/nova or /etc/kolla",
                oslo::NAME_FILES_REMEDY,
            ));
        }
        Ok(paths)
    }
}

/// The GPU settings that nova-compute reads from its config files.
pub struct NovaConf {
    pub files: Vec<PathBuf>,
    pub mdevs: mdevs::NovaMdevSettings,
    pub pci: pci::NovaPciSettings,
}

impl NovaConf {
    /// A mistake that would stop nova-compute is an error of the kind `Difference`.
    pub fn load(sources: &NovaConfSources, release: Option<NovaRelease>) -> Result<Self, Problem> {
        Self::load_with(sources, release, &[])
    }

    /// Loads the config as if each file in `replaced` held the text that is given with it.
    pub fn load_with(
        sources: &NovaConfSources,
        release: Option<NovaRelease>,
        replaced: &[(PathBuf, &str)],
    ) -> Result<Self, Problem> {
        let files = sources.files(replaced)?;
        let conf = OsloConfig::load(&files, replaced)?;
        let mdevs = mdevs::NovaMdevSettings::read(&conf, release);
        let pci = pci::NovaPciSettings::read(&conf);
        conf.check_growth()?;
        Ok(Self {
            mdevs: mdevs?,
            pci: pci?,
            files,
        })
    }
}
