//! Finds and reads the files that make up the config.

use std::fs::{self, File};
use std::io::{self, Read};
use std::path::{Path, PathBuf};

use derive_more::Display;
use uuid::Uuid;
use vgpuctl_core::config::Config;
use vgpuctl_core::model::{Problem, ProblemCode};

pub const MAX_FILE_BYTES: u64 = 1 << 20;
pub const MAX_FILES: usize = 1024;
const TOO_LARGE_REMEDY: &str =
    "check that it is the right file, or split it into files under config.d";

/// A file's name and content, or the reason why it cannot be read.
type FileReadResult = Result<(String, Vec<u8>), Problem>;

#[derive(Clone, Debug, PartialEq, Display)]
pub enum ConfigSource {
    /// The files `config.toml` and `config.d/*.toml` in this directory, of which there may be none.
    #[display("{}", _0.display())]
    Standard(PathBuf),
    /// A file or directory named on the command line.
    #[display("{}", _0.display())]
    Named(PathBuf),
    #[display("<stdin>")]
    Stdin,
}

impl ConfigSource {
    pub fn load(&self) -> Config {
        Config::from_files(self.read())
    }

    /// Lists the files in the order in which they are read. Standard input has no path.
    pub fn paths(&self) -> Result<Vec<PathBuf>, Problem> {
        let (dir, mut paths) = match self {
            Self::Stdin => return Ok(Vec::new()),
            Self::Named(path) if !path.is_dir() => return Ok(vec![path.clone()]),
            Self::Named(dir) => (dir, toml_files(dir)?),
            Self::Standard(dir) => {
                let main = dir.join("config.toml");
                let is_absent = fs::symlink_metadata(&main)
                    .is_err_and(|error| error.kind() == io::ErrorKind::NotFound);
                (dir, if is_absent { Vec::new() } else { vec![main] })
            }
        };
        paths.sort_by_key(|path| !path.ends_with("config.toml"));
        paths.extend(toml_files(&dir.join("config.d"))?);
        if paths.len() > MAX_FILES {
            let message = format!("{} holds more than {MAX_FILES} config files", dir.display());
            return Err(Problem::invalid(
                ProblemCode::Limit,
                message,
                "merge them into fewer files",
            ));
        }
        Ok(paths)
    }

    /// Gives an id that is equal for two sources that read the same files, however they are named.
    pub fn identity(&self) -> Uuid {
        let canonical = |path: PathBuf| path.canonicalize().unwrap_or(path).display().to_string();
        let names = match (self, self.paths()) {
            (Self::Stdin, _) | (_, Err(_)) => vec![self.to_string()],
            (_, Ok(paths)) => paths.into_iter().map(canonical).collect(),
        };
        Uuid::new_v5(&Uuid::nil(), names.join("\0").as_bytes())
    }

    /// Gives each file's name and content. A file is read only when the iterator gets to it.
    fn read(&self) -> Box<dyn Iterator<Item = FileReadResult>> {
        if *self == Self::Stdin {
            return Box::new(std::iter::once(read_named(None, TOO_LARGE_REMEDY)));
        }
        // A pipe named on the command line is fine; one lying in a directory would hang the boot.
        let is_named_file = matches!(self, Self::Named(path) if !path.is_dir());
        let read = move |path: PathBuf| match fs::metadata(&path) {
            Ok(metadata) if !is_named_file && !metadata.is_file() => Err(unreadable(
                &path.display().to_string(),
                &io::Error::other("it is not a regular file"),
            )),
            _ => read_named(Some(&path), TOO_LARGE_REMEDY),
        };
        match self.paths() {
            Ok(paths) => Box::new(paths.into_iter().map(read)),
            Err(problem) => Box::new(std::iter::once(Err(problem))),
        }
    }
}

/// Lists the TOML files but for hidden ones, which editors and configuration tools use for work in
/// progress. The listing stops at the first file too many.
fn toml_files(dir: &Path) -> Result<Vec<PathBuf>, Problem> {
    let is_config = |path: &PathBuf| {
        path.extension()
            .is_some_and(|extension| extension.eq_ignore_ascii_case("toml"))
            && path
                .file_name()
                .is_some_and(|name| !name.as_encoded_bytes().starts_with(b"."))
    };
    let list = || {
        let all = fs::read_dir(dir)?.map(|entry| Ok(entry?.path()));
        all.filter(|path| path.as_ref().map_or(true, is_config))
            .take(MAX_FILES + 1)
            .collect::<io::Result<_>>()
    };
    let mut paths: Vec<PathBuf> = match list() {
        Err(error) if error.kind() == io::ErrorKind::NotFound => Vec::new(),
        other => other.map_err(|error| unreadable(&dir.display().to_string(), &error))?,
    };
    paths.sort();
    Ok(paths)
}

/// Reads a file, or else standard input, and gives the name that messages call it by. The file may
/// be a pipe.
pub fn read_named(path: Option<&Path>, remedy_if_large: &str) -> FileReadResult {
    let name = path.map_or("<stdin>".into(), |path| path.display().to_string());
    let mut bytes = Vec::new();
    let mut read = |file: &mut dyn Read| file.take(MAX_FILE_BYTES + 1).read_to_end(&mut bytes);
    let length = match path {
        Some(path) => File::open(path).and_then(|mut file| read(&mut file)),
        None => read(&mut io::stdin()),
    };
    if length.map_err(|error| unreadable(&name, &error))? as u64 > MAX_FILE_BYTES {
        return Err(Problem::invalid(
            ProblemCode::Limit,
            format!("{name} is larger than 1 MiB"),
            remedy_if_large,
        ));
    }
    Ok((name, bytes))
}

fn unreadable(name: &str, error: &io::Error) -> Problem {
    Problem::invalid(
        ProblemCode::ConfigUnreadable,
        format!("cannot read {name}: {error}"),
        "check the path and its permissions",
    )
}
