//! What nova-compute makes of its config files, whoever wrote them.

mod mdevs;
mod oslo;
mod pci;

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};

use oslo::{At, Conf};
use vgpuctl_core::config::NovaRelease;
use vgpuctl_core::model::{Problem, ProblemCode};
use vgpuctl_host::{Host, files};

pub use pci::Spec;

/// Kolla-Ansible's copy on the host, which the container takes in when it starts.
const KOLLA_FILE: &str = "/etc/kolla/nova-compute/nova.conf";

pub const RELEASE_MATTERS: &str = "one mdev type alone is enabled, or one has no addresses, and Nova before 29 then ignores every address and class";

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
pub struct NovaConfSources(Vec<Source>);

enum Source {
    File(PathBuf),
    Dir(PathBuf),
    /// It need not exist.
    DefaultDir(PathBuf),
}

impl NovaConfSources {
    pub fn named(files: Vec<PathBuf>, dirs: Vec<PathBuf>) -> Self {
        Self(
            files
                .into_iter()
                .map(Source::File)
                .chain(dirs.into_iter().map(Source::Dir))
                .collect(),
        )
    }

    /// Those that the running nova-compute was given, after the default ones that it reads besides.
    pub fn of_host(host: &Host) -> Self {
        let path = |path: &str| host.root.path(path);
        if is_kolla(host) {
            return Self(vec![Source::File(path(KOLLA_FILE))]);
        }
        let arguments = vgpuctl_host::arguments_of(host, "nova-compute").unwrap_or_default();
        let (mut words, mut given) = (
            arguments.iter().flat_map(|word| word.splitn(2, '=')),
            Vec::new(),
        );
        while let Some(word) = words.next() {
            match word {
                "--config-file" => given.extend(words.next().map(path).map(Source::File)),
                "--config-dir" => given.extend(words.next().map(path).map(Source::Dir)),
                _ => {}
            }
        }
        let defaults = |ending: &str, is_wanted: bool| {
            let paths =
                ["nova", "nova-compute"].map(|name| path(&format!("/etc/nova/{name}{ending}")));
            paths.into_iter().filter(move |_| is_wanted)
        };
        let files = defaults(
            ".conf",
            !given.iter().any(|source| matches!(source, Source::File(_))),
        );
        let dirs = defaults(
            ".conf.d",
            !given.iter().any(|source| matches!(source, Source::Dir(_))),
        );
        let files = files.filter(|path| path.try_exists().unwrap_or(true));
        Self(
            files
                .map(Source::File)
                .chain(dirs.map(Source::DefaultDir))
                .chain(given)
                .collect(),
        )
    }

    fn files(&self, replaced: &[(PathBuf, &str)]) -> Result<Vec<PathBuf>, Problem> {
        let is_drop_in = |path: &PathBuf| {
            files::name_as::<String>(path)
                .is_some_and(|name| name.ends_with(".conf") && !name.starts_with('.'))
        };
        let mut paths = Vec::new();
        for source in &self.0 {
            match source {
                Source::File(path) => paths.push(path.clone()),
                Source::Dir(dir) | Source::DefaultDir(dir) => {
                    let exists = if matches!(source, Source::Dir(_)) {
                        dir.metadata().map(drop)
                    } else {
                        Ok(())
                    };
                    let listed = exists
                        .and_then(|()| files::list(dir))
                        .map_err(|error| oslo::unreadable(dir, &error))?;
                    let new = replaced
                        .iter()
                        .map(|(path, _)| path.clone())
                        .filter(|path| path.parent() == Some(dir));
                    paths.extend(
                        listed
                            .into_iter()
                            .chain(new)
                            .filter(is_drop_in)
                            .collect::<BTreeSet<_>>(),
                    );
                }
            }
        }
        match paths.is_empty() {
            true => Err(Problem::failed(
                ProblemCode::NovaConfUnreadable,
                "there is no nova.conf in /etc/nova or /etc/kolla",
                oslo::NAME_IT,
            )),
            false => Ok(paths),
        }
    }
}

pub struct NovaConf {
    pub files: Vec<PathBuf>,
    pub mdevs: mdevs::Mdevs,
    pub pci: pci::Pci,
}

impl NovaConf {
    /// A mistake that would stop nova-compute is an error of the kind `Difference`.
    pub fn load(sources: &NovaConfSources, release: Option<NovaRelease>) -> Result<Self, Problem> {
        Self::load_with(sources, release, &[])
    }

    /// As if those files had those texts.
    pub fn load_with(
        sources: &NovaConfSources,
        release: Option<NovaRelease>,
        replaced: &[(PathBuf, &str)],
    ) -> Result<Self, Problem> {
        let files = sources.files(replaced)?;
        let conf = Conf::load(&files, replaced)?;
        let (mdevs, pci) = (mdevs::Mdevs::read(&conf, release), pci::Pci::read(&conf));
        conf.check_growth()?;
        Ok(Self {
            mdevs: mdevs?,
            pci: pci?,
            files,
        })
    }
}
