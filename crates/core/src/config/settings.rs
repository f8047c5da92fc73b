//! Reads the tables that are not about one GPU. A later file's value replaces an earlier one's;
//! lists add up.

use std::ops::RangeInclusive;
use std::path::{Component, Path};
use std::time::Duration;

use serde::{Deserialize, Serialize};
use toml::de::DeValue;

use super::reader::{ConfigReader, TomlItem, TomlKeys};
use super::{ApiSettings, NovaSettings};
use crate::model::ProblemCode;

const MAX_PATH_BYTES: usize = 4095;
const DEADLINE_SECONDS: RangeInclusive<u32> = 1..=3600;

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Settings {
    pub host: HostSettings,
    settle: Option<Duration>,
    finish_blocked: Option<bool>,
    poll: Option<Duration>,
    boot_deadline: Option<Duration>,
    pub nova: Option<NovaSettings>,
    pub api: ApiSettings,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct HostSettings {
    /// Searched as well as the usual places.
    pub domain_dirs: Vec<String>,
    pub stop_units: Vec<String>,
    deadline_ms: Option<u64>,
}

impl HostSettings {
    pub fn with_domain_dir(dir: String) -> Self {
        Self {
            domain_dirs: vec![dir],
            ..Self::default()
        }
    }

    /// For those that were stored: whether a config could have given them.
    pub fn is_sound(&self) -> bool {
        self.domain_dirs.iter().all(|dir| is_absolute(dir))
            && self.stop_units.iter().all(|unit| parse_unit(unit).is_ok())
            && u32::try_from(self.deadline().as_secs())
                .is_ok_and(|seconds| DEADLINE_SECONDS.contains(&seconds))
    }

    /// How long one step may take before its GPU counts as hung.
    pub fn deadline(&self) -> Duration {
        self.deadline_ms
            .map_or(Duration::from_secs(90), Duration::from_millis)
    }
}

impl Settings {
    /// How long a device must have been idle before it is safe to believe that it is.
    pub fn settle(&self) -> Duration {
        self.settle.unwrap_or(Duration::from_secs(600))
    }

    /// Whether the daemon applies a blocked change by itself once the guest has left.
    pub fn finish_blocked(&self) -> bool {
        self.finish_blocked.unwrap_or(self.nova.is_none())
    }

    /// How often the daemon looks for changes that send no event.
    pub fn poll(&self) -> Duration {
        self.poll.unwrap_or(Duration::from_secs(60))
    }

    /// How long the boot waits for the daemon's first run.
    pub fn boot_deadline(&self) -> Duration {
        self.boot_deadline.unwrap_or(Duration::from_secs(300))
    }

    pub(super) fn read<'a>(&mut self, reader: &mut ConfigReader<'a>, top: &TomlKeys<'a>) {
        let mut table = |name: &str, known: &[&'static str]| {
            top.get(name).and_then(|item| reader.table(item, known))
        };
        let host = table("host", &["domain_dirs", "stop_units", "deadline"]);
        let daemon = table(
            "daemon",
            &["settle", "finish_blocked", "poll", "boot_deadline"],
        );
        let nova = table("nova", NovaSettings::KEYS);
        if let Some(keys) = table("api", ApiSettings::KEYS) {
            self.api.read(reader, &keys);
        }
        if let Some(keys) = host {
            self.read_host(reader, &keys);
        }
        if let Some(keys) = daemon {
            let mut time = |key, seconds| {
                keys.get(key)
                    .and_then(|item| read_duration(reader, item, seconds))
            };
            self.settle = time("settle", 0..=86_400).or(self.settle);
            self.poll = time("poll", 1..=86_400).or(self.poll);
            // The unit's TimeoutStartSec is a little longer than the most that this can be.
            self.boot_deadline = time("boot_deadline", 1..=600).or(self.boot_deadline);
            self.finish_blocked = keys
                .get("finish_blocked")
                .and_then(|item| reader.flag(item))
                .or(self.finish_blocked);
        }
        if let Some(keys) = nova {
            self.nova.get_or_insert_default().read(reader, &keys);
        }
    }

    fn read_host<'a>(&mut self, reader: &mut ConfigReader<'a>, keys: &TomlKeys<'a>) {
        for item in keys
            .get("domain_dirs")
            .map(|item| reader.list(item))
            .unwrap_or_default()
        {
            self.host
                .domain_dirs
                .extend(read_path(reader, item, "/etc/libvirt/qemu"));
        }
        for item in keys
            .get("stop_units")
            .map(|item| reader.list(item))
            .unwrap_or_default()
        {
            self.host.stop_units.extend(reader.parsed(
                item,
                "name one unit in each entry, such as nvidia-dcgm.service",
                parse_unit,
            ));
        }
        let deadline = keys
            .get("deadline")
            .and_then(|item| read_duration(reader, item, DEADLINE_SECONDS));
        self.host.deadline_ms = deadline
            .and_then(|d| u64::try_from(d.as_millis()).ok())
            .or(self.host.deadline_ms);
    }
}

/// systemctl expands globs, and takes a leading dash for an option: a unit name has neither.
fn parse_unit(name: &str) -> Result<String, String> {
    let plain = name
        .bytes()
        .all(|b| b.is_ascii_alphanumeric() || b":-_.@\\".contains(&b))
        && !name.starts_with('-');
    if plain {
        Ok(name.to_owned())
    } else {
        Err(format!("{name:?} is not the name of a systemd unit"))
    }
}

/// `"10m"`, `"1h 30min"`, or a number of seconds.
pub(super) fn read_duration<'a>(
    reader: &mut ConfigReader<'a>,
    item: TomlItem<'a>,
    seconds: RangeInclusive<u32>,
) -> Option<Duration> {
    if matches!(item.value(), DeValue::Integer(_) | DeValue::Float(_)) {
        return reader
            .number(item, seconds)
            .map(|seconds| Duration::from_secs(seconds.into()));
    }
    let (least, most) = (
        Duration::from_secs((*seconds.start()).into()),
        Duration::from_secs((*seconds.end()).into()),
    );
    reader.parsed(item, "write a time such as \"90s\" or \"10m\"", |text| {
        let duration = text
            .parse()
            .map(Duration::from_secs)
            .or_else(|_| humantime::parse_duration(text))
            .ok();
        duration
            .filter(|duration| (least..=most).contains(duration))
            .ok_or_else(|| {
                format!(
                    "{text:?} is not a time from {} to {}",
                    crate::model::in_days(least),
                    crate::model::in_days(most)
                )
            })
    })
}

/// Whether the path is one that stays under the root.
pub fn is_absolute(path: &str) -> bool {
    let climbs = Path::new(path)
        .components()
        .any(|part| part == Component::ParentDir);
    path.starts_with('/') && !path.contains('\0') && !climbs
}

pub(super) fn read_path<'a>(
    reader: &mut ConfigReader<'a>,
    item: TomlItem<'a>,
    example: &str,
) -> Option<String> {
    let path = reader.verbatim(item)?;
    if path != path.trim() {
        let message = format!(
            "`{}` has a path that begins or ends with white space",
            item.key
        );
        reader.note(
            item.span(),
            ProblemCode::BadValue,
            message,
            "remove it, or end a directory's name with `/`",
        );
        return None;
    }
    if path.len() > MAX_PATH_BYTES {
        let message = format!(
            "`{}` has a path of more than {MAX_PATH_BYTES} bytes",
            item.key
        );
        reader.note(
            item.span(),
            ProblemCode::Limit,
            message,
            "Linux opens no such path; correct it",
        );
        return None;
    }
    if !is_absolute(path) {
        let remedy = format!("write it from the root, with no `..`, such as {example}");
        reader.note(
            item.span(),
            ProblemCode::BadValue,
            format!("`{}` takes only absolute paths", item.key),
            remedy,
        );
        return None;
    }
    Some(path.to_owned())
}

/// A list is run as it stands, and a text by the shell.
pub(super) fn read_command<'a>(reader: &mut ConfigReader<'a>, item: TomlItem<'a>) -> Vec<String> {
    let words = reader
        .list(item)
        .into_iter()
        .filter_map(|word| reader.verbatim(word));
    let words: Vec<String> = words.map(str::to_owned).collect();
    if words.first().is_some_and(|word| word.trim().is_empty())
        || words.iter().any(|word| word.contains('\0'))
    {
        let remedy = "write one such as \"systemctl try-restart nova-compute\", or [] for none";
        reader.note(
            item.span(),
            ProblemCode::BadValue,
            format!("`{}` is not a command", item.key),
            remedy,
        );
    }
    match item.value() {
        DeValue::Array(_) => words,
        _ => ["/bin/sh", "-c"]
            .map(str::to_owned)
            .into_iter()
            .chain(words)
            .collect(),
    }
}
