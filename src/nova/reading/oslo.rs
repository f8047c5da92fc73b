//! INI files as oslo.config reads them. They hold passwords, so no error quotes a line.

use std::fmt;
use std::io::{self, ErrorKind};
use std::path::{Path, PathBuf};

use crate::host::files;
use crate::model::Problem;

/// Nova's sample config, with all its comments, has a quarter of this.
const MAX_FILE_BYTES: u64 = 1 << 20;
const MAX_FILES: usize = 256;
/// For one value. Variables that refer to one another could otherwise grow without end.
const MAX_SUBSTITUTIONS: usize = 64;
pub const NAME_IT: &str = "name Nova's files with --nova-conf and --nova-conf-dir";

/// Where a value is set.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct At(String);

impl fmt::Display for At {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0)
    }
}

impl At {
    pub fn fatal(&self, cause: impl fmt::Display, remedy: &str) -> Problem {
        Problem::difference(
            "nova-conf-invalid",
            format!("{self}: {cause}, so nova-compute cannot start"),
            remedy,
        )
    }
}

/// A value for a message. Lines that were indented by mistake become part of it, whatever they hold.
pub fn shown(value: &str) -> String {
    value
        .split_once('\n')
        .map_or_else(|| value.to_owned(), |(first, _)| format!("{first} and the indented lines below"))
}

pub struct Setting {
    pub text: String,
    pub at: At,
}

impl Setting {
    pub fn list(&self) -> Vec<&str> {
        let text = self.text.trim().trim_end_matches(',');
        text.split(',').map(str::trim).filter(|_| !text.is_empty()).collect()
    }

    pub fn flag(&self) -> Result<bool, Problem> {
        match self.text.to_ascii_lowercase().as_str() {
            "true" | "1" | "on" | "yes" => Ok(true),
            "false" | "0" | "off" | "no" => Ok(false),
            _ => Err(self.at.fatal("this is neither true nor false", "a comment needs a line of its own")),
        }
    }
}

struct Entry {
    section: String,
    key: String,
    value: String,
    line: usize,
}

/// A section and a key. An option has several: its own, and then those that it used to have.
type Name<'a> = (&'a str, &'a str);

pub struct Conf(Vec<(String, Vec<Entry>)>);

pub fn unreadable(path: &Path, error: &io::Error) -> Problem {
    let remedy = if error.kind() == ErrorKind::PermissionDenied { "run this as root" } else { NAME_IT };
    Problem::failed("nova-conf-unreadable", format!("cannot read {}: {error}", path.display()), remedy)
}

fn normalised(section: &str) -> String {
    if section == "DEFAULT" { section.to_owned() } else { section.to_lowercase() }
}

fn parse(text: &str) -> Result<Vec<Entry>, (usize, &'static str)> {
    let (mut entries, mut section, mut is_open) = (Vec::<Entry>::new(), None, false);
    for (number, line) in (1..).zip(text.replace("\r\n", "\n").split(['\n', '\r']).map(str::trim_end)) {
        if line.starts_with([' ', '\t']) {
            let entry = entries
                .last_mut()
                .filter(|_| is_open)
                .ok_or((number, "this line is indented, and continues no value"))?;
            entry.value.extend(["\n", line.trim_start()]);
            continue;
        }
        is_open = false;
        if let Some(rest) = line.strip_prefix('[') {
            let name = rest.strip_suffix(']').filter(|name| (1..=1024).contains(&name.len()));
            section = Some(normalised(name.ok_or((number, "this is no section header"))?));
        } else if !line.is_empty() && !line.starts_with(['#', ';']) {
            let pair = line.split_once(['=', ':']).filter(|(key, _)| !key.trim().is_empty());
            let (key, value) = pair.ok_or((number, "this is not `key = value`"))?;
            let section = section.clone().ok_or((number, "this comes before any section"))?;
            let (key, value) = (key.trim().to_owned(), value.trim());
            let quoted =
                ['"', '\''].into_iter().find_map(|quote| value.strip_prefix(quote)?.strip_suffix(quote));
            entries.push(Entry { section, key, value: quoted.unwrap_or(value).to_owned(), line: number });
            is_open = true;
        }
    }
    Ok(entries)
}

impl Conf {
    pub fn load(paths: &[PathBuf], replaced: &[(PathBuf, &str)]) -> Result<Self, Problem> {
        if let Some(path) = paths.get(MAX_FILES) {
            return Err(unreadable(
                path,
                &io::Error::other(format!("Nova has more than {MAX_FILES} config files")),
            ));
        }
        let load = |path: &PathBuf| {
            let given =
                replaced.iter().find(|(own, _)| own == path).map(|(_, text)| Ok(text.as_bytes().to_vec()));
            let bytes = given.unwrap_or_else(|| files::read(path, MAX_FILE_BYTES));
            let (name, bytes) = (path.display(), bytes.map_err(|error| unreadable(path, &error))?);
            let entries = parse(&String::from_utf8_lossy(&bytes));
            Ok((
                name.to_string(),
                entries.map_err(|(line, cause)| At(format!("{name}:{line}")).fatal(cause, "correct it"))?,
            ))
        };
        paths.iter().map(load).collect::<Result<_, _>>().map(Self)
    }

    /// From the weakest to the one that wins: file by file, and within a file the old names first.
    fn entries(&self, names: &[Name<'_>]) -> Vec<(&str, &Entry)> {
        let mut found = Vec::new();
        for (file, entries) in &self.0 {
            for (section, key) in names.iter().rev().map(|(section, key)| (normalised(section), key)) {
                let own = entries.iter().filter(|entry| entry.key == *key && entry.section == section);
                found.extend(own.map(|entry| (file.as_str(), entry)));
            }
        }
        found
    }

    /// Of an option that may be repeated.
    pub fn all(&self, names: &[Name<'_>]) -> Vec<Setting> {
        self.entries(names).into_iter().map(|entry| self.setting(entry)).collect()
    }

    pub fn last(&self, names: &[Name<'_>]) -> Option<Setting> {
        self.entries(names).pop().map(|entry| self.setting(entry))
    }

    fn setting(&self, (file, entry): (&str, &Entry)) -> Setting {
        let text = self.substituted(entry, &mut { MAX_SUBSTITUTIONS });
        Setting { text, at: At(format!("{file}:{}", entry.line)) }
    }

    /// Fills in `$key`, `${key}` and `${section.key}` from the files. Nova's defaults are not known here.
    fn substituted(&self, entry: &Entry, budget: &mut usize) -> String {
        let value = entry.value.replace("\\$", "$$");
        let (mut text, mut rest) = (String::new(), value.as_str());
        while let Some((before, after)) = rest.split_once('$') {
            let is_in_name = |c: char| c.is_ascii_alphanumeric() || c == '_' || c == '.';
            let braced = after
                .strip_prefix('{')
                .and_then(|inner| inner.split_at_checked(inner.find(|c| !is_in_name(c))?));
            let bare = || after.split_at(after.find(|c| !is_in_name(c)).unwrap_or(after.len()));
            let (name, tail) =
                braced.and_then(|(name, tail)| Some((name, tail.strip_prefix('}')?))).unwrap_or_else(bare);
            let own = name.split_once('.').unwrap_or((&entry.section, name));
            // A secret would come out in a message about the value.
            let may_fill = *budget > 0
                && !["password", "secret", "token", "connection", "url"]
                    .iter()
                    .any(|word| name.contains(word));
            *budget = budget.saturating_sub(1);
            let found = may_fill
                .then(|| self.entries(&[own]).pop().or_else(|| self.entries(&[("DEFAULT", name)]).pop()));
            text += before;
            rest = match found.flatten() {
                Some((_, other)) => {
                    text += &self.substituted(other, budget);
                    tail
                }
                None => {
                    text.push('$');
                    after.strip_prefix('$').unwrap_or(after)
                }
            };
        }
        text + rest
    }
}
