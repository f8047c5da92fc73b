//! Reads the values that several tables have: durations, paths and commands.

use std::ops::RangeInclusive;
use std::path::{Component, Path};
use std::time::Duration;

use toml::de::DeValue;

use super::reader::{ConfigReader, TomlItem};
use crate::model::{ProblemCode, format_duration};

const MAX_PATH_BYTES: usize = 4095;

/// Reads a duration such as `"10m"` or `"1h 30min"`, or a number of seconds.
pub fn read_duration<'a>(
    reader: &mut ConfigReader<'a>,
    item: TomlItem<'a>,
    seconds: RangeInclusive<u32>,
) -> Option<Duration> {
    if matches!(item.value(), DeValue::Integer(_) | DeValue::Float(_)) {
        return reader
            .number(item, seconds)
            .map(|seconds| Duration::from_secs(seconds.into()));
    }
    let shortest = Duration::from_secs((*seconds.start()).into());
    let longest = Duration::from_secs((*seconds.end()).into());
    reader.parsed(item, "write a time such as \"90s\" or \"10m\"", |text| {
        let duration = text
            .parse()
            .map(Duration::from_secs)
            .or_else(|_| humantime::parse_duration(text))
            .ok();
        duration
            .filter(|duration| (shortest..=longest).contains(duration))
            .ok_or_else(|| {
                format!(
                    "{text:?} is not a time from {} to {}",
                    format_duration(shortest),
                    format_duration(longest)
                )
            })
    })
}

/// Says whether the path is absolute and stays under the root.
pub fn is_absolute(path: &str) -> bool {
    let has_parent_dir = Path::new(path)
        .components()
        .any(|part| part == Component::ParentDir);
    path.starts_with('/') && !path.contains('\0') && !has_parent_dir
}

pub fn read_path<'a>(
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
            item,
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
            item,
            ProblemCode::Limit,
            message,
            "Linux opens no such path; correct it",
        );
        return None;
    }
    if !is_absolute(path) {
        let remedy = format!("write it from the root, with no `..`, such as {example}");
        reader.note(
            item,
            ProblemCode::BadValue,
            format!("`{}` takes only absolute paths", item.key),
            remedy,
        );
        return None;
    }
    Some(path.to_owned())
}

/// Reads a command. A list is run as it stands, and a text is run by the shell.
pub fn read_command<'a>(reader: &mut ConfigReader<'a>, item: TomlItem<'a>) -> Vec<String> {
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
            item,
            ProblemCode::BadValue,
            format!("`{}` is not a command", item.key),
            remedy,
        );
    }
    match item.value() {
        DeValue::Array(_) => words,
        _ => [vec!["/bin/sh".into(), "-c".into()], words].concat(),
    }
}
