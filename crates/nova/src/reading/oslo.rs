//! INI files as oslo.config reads them. They hold passwords, so no error quotes a line.

use std::cell::{Cell, OnceCell};
use std::collections::BTreeMap;
use std::fmt;
use std::io::{self, ErrorKind};
use std::path::{Path, PathBuf};

use vgpuctl_core::model::{Problem, ProblemCode};
use vgpuctl_host::files;

/// Nova's sample config, with all its comments, has a quarter of this.
const MAX_FILE_BYTES: u64 = 1 << 20;
const MAX_FILES: usize = 256;
/// Of the files together, and again of the values that are looked at, with their variables filled in.
const MAX_TOTAL_BYTES: usize = 4 << 20;
const MAX_SETTINGS: usize = 65_536;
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
            ProblemCode::NovaConfInvalid,
            format!("{self}: {cause}, so nova-compute cannot start"),
            remedy,
        )
    }
}

/// A value for a message. Lines that were indented by mistake become part of it, whatever they hold.
pub fn shown(value: &str) -> String {
    value.split_once('\n').map_or_else(
        || value.to_owned(),
        |(first, _)| format!("{first} and the indented lines below"),
    )
}

pub struct Setting {
    pub text: String,
    pub at: At,
}

impl Setting {
    pub fn list(&self) -> Vec<&str> {
        let text = self.text.trim().trim_end_matches(',');
        text.split(',')
            .map(str::trim)
            .filter(|_| !text.is_empty())
            .collect()
    }

    pub fn flag(&self) -> Result<bool, Problem> {
        match self.text.to_ascii_lowercase().as_str() {
            "true" | "1" | "on" | "yes" => Ok(true),
            "false" | "0" | "off" | "no" => Ok(false),
            _ => Err(self.at.fatal(
                "this is neither true nor false",
                "a comment needs a line of its own",
            )),
        }
    }
}

struct Entry {
    value: String,
    /// An index into `Conf::files`.
    file: usize,
    line: usize,
}

/// By section and key, each in the order of reading.
type Sections = BTreeMap<String, BTreeMap<String, Vec<Entry>>>;

/// A section and a key. An option has several: its own, and then those that it used to have.
type Name<'a> = (&'a str, &'a str);

pub struct Conf {
    files: Vec<String>,
    sections: Sections,
    /// The bytes that values may still come to.
    room: Cell<usize>,
    /// The first value for which there was none. It reads as empty.
    overflow: OnceCell<At>,
}

pub fn unreadable(path: &Path, error: &io::Error) -> Problem {
    let remedy = if error.kind() == ErrorKind::PermissionDenied {
        "run this as root"
    } else {
        NAME_IT
    };
    Problem::failed(
        ProblemCode::NovaConfUnreadable,
        format!("cannot read {}: {error}", path.display()),
        remedy,
    )
}

pub fn beyond_limit(at: impl fmt::Display, cause: impl fmt::Display, remedy: &str) -> Problem {
    Problem::failed(
        ProblemCode::NovaConfUnreadable,
        format!("{at}: {cause}"),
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

/// Adds a file's settings, and says how many it has.
fn parse(text: &str, file: usize, sections: &mut Sections) -> Result<usize, (usize, &'static str)> {
    let (mut section, mut open_key, mut count) =
        (None::<&mut BTreeMap<String, Vec<Entry>>>, None, 0);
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
            (section, count) = (Some(sections.entry(name).or_default()), count + 1);
        } else if !line.is_empty() && !line.starts_with(['#', ';']) {
            let pair = line
                .split_once(['=', ':'])
                .filter(|(key, _)| !key.trim().is_empty());
            let (key, value) = pair.ok_or((number, "this is not `key = value`"))?;
            let section = section
                .as_mut()
                .ok_or((number, "this comes before any section"))?;
            let (key, value) = (key.trim(), value.trim());
            let quoted = ['"', '\'']
                .into_iter()
                .find_map(|quote| value.strip_prefix(quote)?.strip_suffix(quote));
            let entry = Entry {
                value: quoted.unwrap_or(value).to_owned(),
                file,
                line: number,
            };
            section.entry(key.to_owned()).or_default().push(entry);
            (open_key, count) = (Some(key), count + 1);
        }
        if count > MAX_SETTINGS {
            break;
        }
    }
    Ok(count)
}

impl Conf {
    pub fn load(paths: &[PathBuf], replaced: &[(PathBuf, &str)]) -> Result<Self, Problem> {
        if let Some(path) = paths.get(MAX_FILES) {
            return Err(unreadable(
                path,
                &io::Error::other(format!("Nova has more than {MAX_FILES} config files")),
            ));
        }
        let (mut sections, mut total_bytes, mut count) = (Sections::new(), 0, 0);
        for (file, path) in paths.iter().enumerate() {
            let given = replaced
                .iter()
                .find(|(own, _)| own == path)
                .map(|(_, text)| Ok(text.as_bytes().to_vec()));
            let bytes = given.unwrap_or_else(|| files::read(path, MAX_FILE_BYTES));
            let (name, bytes) = (
                path.display(),
                bytes.map_err(|error| unreadable(path, &error))?,
            );
            count += parse(&String::from_utf8_lossy(&bytes), file, &mut sections)
                .map_err(|(line, cause)| At(format!("{name}:{line}")).fatal(cause, "correct it"))?;
            total_bytes += bytes.len();
            if total_bytes > MAX_TOTAL_BYTES || count > MAX_SETTINGS {
                let cause =
                    format!("with it Nova's files have more than 4 MiB or {MAX_SETTINGS} settings");
                return Err(beyond_limit(name, cause, NAME_IT));
            }
        }
        let files = paths
            .iter()
            .map(|path| path.display().to_string())
            .collect();
        Ok(Self {
            files,
            sections,
            room: Cell::new(MAX_TOTAL_BYTES),
            overflow: OnceCell::new(),
        })
    }

    /// Whatever was made of the values counts only if this passes.
    pub fn check_growth(&self) -> Result<(), Problem> {
        let cause =
            "with their variables filled in, the values up to this one have more than 4 MiB";
        self.overflow
            .get()
            .map_or(Ok(()), |at| Err(beyond_limit(at, cause, "write them out")))
    }

    fn under(&self, (section, key): Name<'_>) -> &[Entry] {
        self.sections
            .get(&normalised(section))
            .and_then(|keys| keys.get(key))
            .map_or(&[], Vec::as_slice)
    }

    /// Of an option that may be repeated: file by file, and within a file the old names first.
    pub fn all(&self, names: &[Name<'_>]) -> Vec<Setting> {
        let named = names
            .iter()
            .rev()
            .flat_map(|name| self.under(*name).iter().map(|entry| (name.0, entry)));
        let mut found: Vec<_> = named.collect();
        found.sort_by_key(|(_, entry)| entry.file);
        found.into_iter().map(|found| self.setting(found)).collect()
    }

    /// The last of `all`, which is the one that wins.
    pub fn last(&self, names: &[Name<'_>]) -> Option<Setting> {
        let lasts = names
            .iter()
            .rev()
            .filter_map(|name| Some((name.0, self.under(*name).last()?)));
        lasts
            .max_by_key(|(_, entry)| entry.file)
            .map(|found| self.setting(found))
    }

    fn setting(&self, (section, entry): (&str, &Entry)) -> Setting {
        let at = At(format!("{}:{}", self.files[entry.file], entry.line));
        let text = self.substituted(section, entry, &mut { MAX_SUBSTITUTIONS });
        if text.is_none() {
            self.overflow.get_or_init(|| at.clone());
        }
        Setting {
            text: text.unwrap_or_default(),
            at,
        }
    }

    /// Fills in `$key`, `${key}` and `${section.key}` from the files. Nova's defaults are not known here.
    fn substituted(&self, section: &str, entry: &Entry, budget: &mut usize) -> Option<String> {
        self.room
            .set(self.room.get().checked_sub(entry.value.len())?);
        let value = entry.value.replace("\\$", "$$");
        let (mut text, mut rest) = (String::new(), value.as_str());
        while let Some((before, after)) = rest.split_once('$') {
            let is_in_name = |c: char| c.is_ascii_alphanumeric() || c == '_' || c == '.';
            let braced = after
                .strip_prefix('{')
                .and_then(|inner| inner.split_at_checked(inner.find(|c| !is_in_name(c))?));
            let bare = || after.split_at(after.find(|c| !is_in_name(c)).unwrap_or(after.len()));
            let (name, tail) = braced
                .and_then(|(name, tail)| Some((name, tail.strip_prefix('}')?)))
                .unwrap_or_else(bare);
            let own = name.split_once('.').unwrap_or((section, name));
            // A secret would come out in a message about the value.
            let may_fill = *budget > 0
                && !["password", "secret", "token", "connection", "url"]
                    .iter()
                    .any(|word| name.contains(word));
            *budget = budget.saturating_sub(1);
            let last = |name| Some((name, self.under(name).last()?));
            let found = may_fill.then(|| last(own).or_else(|| last(("DEFAULT", name))));
            text += before;
            rest = match found.flatten() {
                Some(((section, _), other)) => {
                    text += &self.substituted(section, other, budget)?;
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
