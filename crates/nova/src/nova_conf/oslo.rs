//! Reads INI files as oslo.config does. The files hold passwords, so no error quotes a line.

use std::cell::{Cell, OnceCell};
use std::collections::BTreeMap;
use std::fmt;
use std::io::{self, ErrorKind};
use std::path::{Path, PathBuf};

use derive_more::Display;
use vgpuctl_core::model::{Problem, ProblemCode};
use vgpuctl_host::files;

/// Nova's sample config, with all its comments, has a quarter of this.
const MAX_FILE_BYTES: u64 = 1 << 20;
const MAX_FILES: usize = 256;
/// This limit holds for the files together, and again for the values that are read, with their
/// variables filled in.
const MAX_TOTAL_BYTES: usize = 4 << 20;
const MAX_SETTINGS: usize = 65_536;
/// This limit holds for one value. Variables that refer to one another could otherwise grow without
/// end.
const MAX_SUBSTITUTIONS: usize = 64;
pub const NAME_FILES_REMEDY: &str = "name Nova's files with --nova-conf and --nova-conf-dir";

/// The file and line at which a value is set.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Display)]
pub struct NovaConfLocation(String);

impl NovaConfLocation {
    /// Returns the problem of a mistake on this line that keeps nova-compute from starting.
    pub fn fatal(&self, cause: impl fmt::Display, remedy: &str) -> Problem {
        Problem::difference(
            ProblemCode::NovaConfInvalid,
            format!("{self}: {cause}, so nova-compute cannot start"),
            remedy,
        )
    }
}

/// Shortens a value for a message. Lines that were indented by mistake become part of the value,
/// whatever they hold.
pub fn first_line(value: &str) -> String {
    value.split_once('\n').map_or_else(
        || value.to_owned(),
        |(first, _)| format!("{first} and the indented lines below"),
    )
}

/// An option's value, with its variables filled in.
pub struct OsloOptionValue {
    pub text: String,
    pub location: NovaConfLocation,
}

impl OsloOptionValue {
    pub fn list(&self) -> Vec<&str> {
        let text = self.text.trim().trim_end_matches(',');
        if text.is_empty() {
            return Vec::new();
        }
        text.split(',').map(str::trim).collect()
    }

    pub fn flag(&self) -> Result<bool, Problem> {
        match self.text.to_ascii_lowercase().as_str() {
            "true" | "1" | "on" | "yes" => Ok(true),
            "false" | "0" | "off" | "no" => Ok(false),
            _ => Err(self.location.fatal(
                "this is neither true nor false",
                "a comment needs a line of its own",
            )),
        }
    }
}

/// An option's value as it is written in a file.
struct RawOsloOptionValue {
    value: String,
    /// An index into `OsloConfig::files`.
    file: usize,
    line: usize,
}

/// The values by section and key, each list in the order of reading.
type IniSections = BTreeMap<String, BTreeMap<String, Vec<RawOsloOptionValue>>>;

/// A section and a key. An option has several such names: its present one, and then those that it
/// used to have.
type OsloOptionName<'a> = (&'a str, &'a str);

pub struct OsloConfig {
    files: Vec<String>,
    sections: IniSections,
    /// The number of bytes that the values still to be read may come to.
    bytes_left: Cell<usize>,
    /// The first value that did not fit in `bytes_left`. Such a value reads as empty.
    overflow: OnceCell<NovaConfLocation>,
}

pub fn unreadable(path: &Path, error: &io::Error) -> Problem {
    let remedy = if error.kind() == ErrorKind::PermissionDenied {
        "run this as root"
    } else {
        NAME_FILES_REMEDY
    };
    Problem::failed(
        ProblemCode::NovaConfUnreadable,
        format!("cannot read {}: {error}", path.display()),
        remedy,
    )
}

pub fn beyond_limit(
    location: impl fmt::Display,
    cause: impl fmt::Display,
    remedy: &str,
) -> Problem {
    Problem::failed(
        ProblemCode::NovaConfUnreadable,
        format!("{location}: {cause}"),
        remedy,
    )
}

fn normalised(section: &str) -> String {
    if section == "DEFAULT" {
        section.to_owned()
    } else {
        section.to_lowercase()
    }
}

/// Adds a file's settings, and returns how many it has. An error is a line's number and what is
/// wrong with the line.
fn parse(
    text: &str,
    file: usize,
    sections: &mut IniSections,
) -> Result<usize, (usize, &'static str)> {
    let mut section: Option<&mut BTreeMap<String, Vec<RawOsloOptionValue>>> = None;
    let mut open_key = None;
    let mut count = 0;
    let text = text.replace("\r\n", "\n");
    for (number, line) in (1..).zip(text.split(['\n', '\r']).map(str::trim_end)) {
        if line.starts_with([' ', '\t']) {
            let entry = open_key.and_then(|key: &str| section.as_mut()?.get_mut(key)?.last_mut());
            let entry = entry.ok_or((number, "this line is indented, and continues no value"))?;
            entry.value.extend(["\n", line.trim_start()]);
            continue;
        }
        open_key = None;
        if let Some(rest) = line.strip_prefix('[') {
            let name = rest
                .strip_suffix(']')
                .filter(|name| (1..=1024).contains(&name.len()));
            let name = normalised(name.ok_or((number, "this is no section header"))?);
            section = Some(sections.entry(name).or_default());
            count += 1;
        } else if !line.is_empty() && !line.starts_with(['#', ';']) {
            let pair = line
                .split_once(['=', ':'])
                .filter(|(key, _)| !key.trim().is_empty());
            let (key, value) = pair.ok_or((number, "this is not `key = value`"))?;
            let section = section
                .as_mut()
                .ok_or((number, "this comes before any section"))?;
            let key = key.trim();
            let value = value.trim();
            let quoted = ['"', '\'']
                .into_iter()
                .find_map(|quote| value.strip_prefix(quote)?.strip_suffix(quote));
            let entry = RawOsloOptionValue {
                value: quoted.unwrap_or(value).to_owned(),
                file,
                line: number,
            };
            section.entry(key.to_owned()).or_default().push(entry);
            open_key = Some(key);
            count += 1;
        }
        if count > MAX_SETTINGS {
            break;
        }
    }
    Ok(count)
}

impl OsloConfig {
    pub fn load(paths: &[PathBuf], replaced: &[(PathBuf, &str)]) -> Result<Self, Problem> {
        if let Some(path) = paths.get(MAX_FILES) {
            return Err(unreadable(
                path,
                &io::Error::other(format!("Nova has more than {MAX_FILES} config files")),
            ));
        }
        let mut sections = IniSections::new();
        let mut total_bytes = 0;
        let mut count = 0;
        for (file, path) in paths.iter().enumerate() {
            let bytes = match replaced.iter().find(|(other, _)| other == path) {
                Some((_, text)) => text.as_bytes().to_vec(),
                None => {
                    files::read(path, MAX_FILE_BYTES).map_err(|error| unreadable(path, &error))?
                }
            };
            let name = path.display();
            count += parse(&String::from_utf8_lossy(&bytes), file, &mut sections).map_err(
                |(line, cause)| {
                    NovaConfLocation(format!("{name}:{line}")).fatal(cause, "correct it")
                },
            )?;
            total_bytes += bytes.len();
            if total_bytes > MAX_TOTAL_BYTES || count > MAX_SETTINGS {
                let cause =
                    format!("with it Nova's files have more than 4 MiB or {MAX_SETTINGS} settings");
                return Err(beyond_limit(name, cause, NAME_FILES_REMEDY));
            }
        }
        let files = paths
            .iter()
            .map(|path| path.display().to_string())
            .collect();
        Ok(Self {
            files,
            sections,
            bytes_left: Cell::new(MAX_TOTAL_BYTES),
            overflow: OnceCell::new(),
        })
    }

    /// Fails if the values that were read grew too large. What was made of them counts only if this
    /// passes.
    pub fn check_growth(&self) -> Result<(), Problem> {
        let cause =
            "with their variables filled in, the values up to this one have more than 4 MiB";
        match self.overflow.get() {
            Some(location) => Err(beyond_limit(location, cause, "write them out")),
            None => Ok(()),
        }
    }

    fn raw_values(&self, (section, key): OsloOptionName<'_>) -> &[RawOsloOptionValue] {
        self.sections
            .get(&normalised(section))
            .and_then(|keys| keys.get(key))
            .map_or(&[], Vec::as_slice)
    }

    /// Returns every value of an option that may be repeated: file by file, and within a file those
    /// under old names first.
    pub fn all(&self, names: &[OsloOptionName<'_>]) -> Vec<OsloOptionValue> {
        let named = names
            .iter()
            .rev()
            .flat_map(|name| self.raw_values(*name).iter().map(|entry| (name.0, entry)));
        let mut values: Vec<_> = named.collect();
        values.sort_by_key(|(_, entry)| entry.file);
        values
            .into_iter()
            .map(|value| self.setting(value))
            .collect()
    }

    /// Returns the last value of [`Self::all`], which is the one that wins.
    pub fn last(&self, names: &[OsloOptionName<'_>]) -> Option<OsloOptionValue> {
        let lasts = names
            .iter()
            .rev()
            .filter_map(|name| Some((name.0, self.raw_values(*name).last()?)));
        lasts
            .max_by_key(|(_, entry)| entry.file)
            .map(|value| self.setting(value))
    }

    fn setting(&self, (section, entry): (&str, &RawOsloOptionValue)) -> OsloOptionValue {
        let location = NovaConfLocation(format!("{}:{}", self.files[entry.file], entry.line));
        let text = self.substitute_variables(section, entry, &mut { MAX_SUBSTITUTIONS });
        if text.is_none() {
            self.overflow.get_or_init(|| location.clone());
        }
        OsloOptionValue {
            text: text.unwrap_or_default(),
            location,
        }
    }

    /// Fills in `$key`, `${key}` and `${section.key}` from the files. Nova's defaults are not known here.
    fn substitute_variables(
        &self,
        section: &str,
        entry: &RawOsloOptionValue,
        budget: &mut usize,
    ) -> Option<String> {
        self.bytes_left
            .set(self.bytes_left.get().checked_sub(entry.value.len())?);
        let value = entry.value.replace("\\$", "$$");
        let mut text = String::new();
        let mut rest = value.as_str();
        while let Some((before, after)) = rest.split_once('$') {
            let is_in_name = |c: char| c.is_ascii_alphanumeric() || c == '_' || c == '.';
            let braced = after
                .strip_prefix('{')
                .and_then(|inner| inner.split_at_checked(inner.find(|c| !is_in_name(c))?));
            let bare = || after.split_at(after.find(|c| !is_in_name(c)).unwrap_or(after.len()));
            let (name, tail) = braced
                .and_then(|(name, tail)| Some((name, tail.strip_prefix('}')?)))
                .unwrap_or_else(bare);
            let option_name = name.split_once('.').unwrap_or((section, name));
            // A secret would come out in a message about the value.
            let may_fill = *budget > 0
                && !["password", "secret", "token", "connection", "url"]
                    .iter()
                    .any(|word| name.contains(word));
            *budget = budget.saturating_sub(1);
            let last = |name| Some((name, self.raw_values(name).last()?));
            let variable = if may_fill {
                last(option_name).or_else(|| last(("DEFAULT", name)))
            } else {
                None
            };
            text += before;
            rest = match variable {
                Some(((section, _), other)) => {
                    text += &self.substitute_variables(section, other, budget)?;
                    tail
                }
                None => {
                    text.push('$');
                    after.strip_prefix('$').unwrap_or(after)
                }
            };
        }
        Some(text + rest)
    }
}
