//! What nova-compute makes of its config files, whoever wrote them.

mod mdevs;
mod oslo;
mod pci;

use std::path::{Path, PathBuf};

use oslo::{At, Conf};
pub use pci::Spec;

use crate::config::NovaRelease;
use crate::host::{self, Host, files};
use crate::model::Problem;

/// Kolla-Ansible's copy on the host, which the container takes in when it starts.
const KOLLA_FILE: &str = "/etc/kolla/nova-compute/nova.conf";

pub fn is_kolla(host: &Host) -> bool {
    // Without root, Kolla's directory shows but not the file in it.
    !host.root.path("/etc/nova/nova.conf").exists()
        && host.root.path(KOLLA_FILE).parent().is_some_and(Path::exists)
}

/// Config files and directories, in the order that oslo.config reads them.
pub struct Sources(Vec<Source>);

enum Source {
    File(PathBuf),
    Dir(PathBuf),
}

impl Sources {
    pub fn named(files: Vec<PathBuf>, dirs: Vec<PathBuf>) -> Self {
        Self(files.into_iter().map(Source::File).chain(dirs.into_iter().map(Source::Dir)).collect())
    }

    /// Those that the running nova-compute was given, after the default ones that it reads besides.
    pub fn of_host(host: &Host) -> Self {
        let path = |path: &str| host.root.path(path);
        if is_kolla(host) {
            return Self(vec![Source::File(path(KOLLA_FILE))]);
        }
        let arguments = host::arguments_of(host, "nova-compute").unwrap_or_default();
        let (mut words, mut given) = (arguments.iter().flat_map(|word| word.splitn(2, '=')), Vec::new());
        while let Some(word) = words.next() {
            match word {
                "--config-file" => given.extend(words.next().map(path).map(Source::File)),
                "--config-dir" => given.extend(words.next().map(path).map(Source::Dir)),
                _ => {}
            }
        }
        let defaults = |ending: &str, is_wanted: bool| {
            let paths = ["nova", "nova-compute"].map(|name| path(&format!("/etc/nova/{name}{ending}")));
            paths.into_iter().filter(move |path| is_wanted && path.try_exists().unwrap_or(true))
        };
        let files = defaults(".conf", !given.iter().any(|source| matches!(source, Source::File(_))));
        let dirs = defaults(".conf.d", !given.iter().any(|source| matches!(source, Source::Dir(_))));
        Self(files.map(Source::File).chain(dirs.map(Source::Dir)).chain(given).collect())
    }

    fn files(&self) -> Result<Vec<PathBuf>, Problem> {
        let is_drop_in = |path: &PathBuf| {
            files::name_as::<String>(path)
                .is_some_and(|name| name.ends_with(".conf") && !name.starts_with('.'))
        };
        let mut paths = Vec::new();
        for source in &self.0 {
            match source {
                Source::File(path) => paths.push(path.clone()),
                Source::Dir(dir) => {
                    let listed = dir.metadata().and_then(|_| files::list(dir));
                    paths.extend(
                        listed.map_err(|error| oslo::unreadable(dir, &error))?.into_iter().filter(is_drop_in),
                    );
                }
            }
        }
        match paths.is_empty() {
            true => Err(Problem::failed(
                "nova-conf-unreadable",
                "there is no nova.conf in /etc/nova or /etc/kolla",
                oslo::NAME_IT,
            )),
            false => Ok(paths),
        }
    }
}

pub struct Reading {
    pub files: Vec<PathBuf>,
    pub mdevs: mdevs::Mdevs,
    pub pci: pci::Pci,
}

impl Reading {
    /// A mistake that would stop nova-compute is an error of the kind `Difference`.
    pub fn load(sources: &Sources, release: Option<NovaRelease>) -> Result<Self, Problem> {
        let files = sources.files()?;
        let conf = Conf::load(&files)?;
        Ok(Self { mdevs: mdevs::Mdevs::read(&conf, release)?, pci: pci::Pci::read(&conf)?, files })
    }
}
