//! Typed access to a TOML document, which notes each problem and carries on.

use std::ops::{Range, RangeInclusive};
use std::time::Duration;

use toml::Spanned;
use toml::de::{DeTable, DeValue};

use super::text::{NOT_UTF8_REMEDY, remedy_for_odd_character};
use super::values::read_duration;
use crate::model::{
    ConfigLocation, Problem, ProblemCode, VgpuTypeRef, WithConfigLocation, closest_match,
    comma_separated, is_control_character, pasted_identifier,
};

const MAX_TEXT_BYTES: usize = 256;
pub const MAX_ENTRIES: usize = 256;
pub const TOO_MANY_REMEDY: &str = "no host needs so many; remove the rest";
/// Each problem copies a piece of the file, so a config of nothing but mistakes must not list them all.
const MAX_PROBLEMS: usize = 100;
/// This much of a long line is shown on each side of a problem.
const CONTEXT_BYTES: usize = 100;

/// A value, with the key that messages call it by.
#[derive(Clone, Copy)]
pub struct TomlItem<'a> {
    pub key: &'a str,
    value: &'a Spanned<DeValue<'a>>,
}

impl<'a> TomlItem<'a> {
    pub fn span(self) -> Range<usize> {
        self.value.span()
    }

    pub fn value(self) -> &'a DeValue<'a> {
        self.value.get_ref()
    }
}

/// The entries of a table whose keys have been checked.
pub struct CheckedTable<'a> {
    items: Vec<TomlItem<'a>>,
    /// These entries have a mistyped key, and each is filed under the key that was probably meant.
    mistyped: Vec<TomlItem<'a>>,
}

impl<'a> CheckedTable<'a> {
    pub fn get(&self, key: &str) -> Option<TomlItem<'a>> {
        self.items.iter().find(|item| item.key == key).copied()
    }

    /// Finds an entry, even under a mistyped key that has been reported, so that the typo causes no second problem.
    pub fn get_or_mistyped(&self, key: &str) -> Option<TomlItem<'a>> {
        self.items
            .iter()
            .chain(&self.mistyped)
            .find(|item| item.key == key)
            .copied()
    }

    pub fn flag(&self, reader: &mut ConfigReader<'a>, key: &str) -> Option<bool> {
        reader.flag(self.get(key)?)
    }

    pub fn number(
        &self,
        reader: &mut ConfigReader<'a>,
        key: &str,
        range: RangeInclusive<u32>,
    ) -> Option<u32> {
        reader.number(self.get(key)?, range)
    }

    pub fn duration(
        &self,
        reader: &mut ConfigReader<'a>,
        key: &str,
        seconds: RangeInclusive<u32>,
    ) -> Option<Duration> {
        read_duration(reader, self.get(key)?, seconds)
    }

    pub fn table(
        &self,
        reader: &mut ConfigReader<'a>,
        key: &str,
        known: &[&'static str],
    ) -> Option<Self> {
        reader.table(self.get(key)?, known)
    }

    pub fn list(&self, reader: &mut ConfigReader<'a>, key: &str) -> Vec<TomlItem<'a>> {
        self.get(key)
            .map(|item| reader.list(item))
            .unwrap_or_default()
    }
}

/// A reader of the values in one config file, which collects the problems that it finds.
pub struct ConfigReader<'a> {
    file: &'a str,
    text: &'a str,
    line_starts: Vec<usize>,
    problems: Vec<Problem>,
    problem_count: usize,
}

impl<'a> ConfigReader<'a> {
    /// Makes a reader for one file. `problem_count` is how many problems the files before this one had.
    pub fn new(file: &'a str, text: &'a str, problem_count: usize) -> Self {
        let line_starts = [0]
            .into_iter()
            .chain(text.match_indices('\n').map(|(offset, _)| offset + 1))
            .collect();
        Self {
            file,
            text,
            line_starts,
            problems: Vec::new(),
            problem_count,
        }
    }

    pub fn location(&self, span: Range<usize>) -> ConfigLocation {
        let boundary = |offset: usize| {
            (0..=offset.min(self.text.len()))
                .rfind(|offset| self.text.is_char_boundary(*offset))
                .unwrap_or(0)
        };
        let start = boundary(span.start);
        let line = self.line_starts.partition_point(|offset| *offset <= start);
        let line_end = self
            .line_starts
            .get(line)
            .map_or(self.text.len(), |next| next - 1);
        let from = boundary(start.saturating_sub(CONTEXT_BYTES)).max(self.line_starts[line - 1]);
        let to = boundary(start + CONTEXT_BYTES).min(line_end);
        let end = boundary(span.end).clamp(start, to);
        ConfigLocation {
            file: self.file.to_owned(),
            line,
            text: self.text[from..to].to_owned(),
            span: start - from..end - from,
        }
    }

    pub fn locate<T>(&self, item: TomlItem<'_>, value: T) -> WithConfigLocation<T> {
        WithConfigLocation {
            value,
            location: self.location(item.span()),
        }
    }

    pub fn syntax_error(&self, error: &toml::de::Error) -> Problem {
        let place = self.location(error.span().unwrap_or(0..0));
        let line = place.text.trim_start();
        let is_yaml = line.starts_with("- ")
            || line
                .split_whitespace()
                .next()
                .is_some_and(|word| word.ends_with(':'));
        let remedy = match error.message() {
            _ if is_yaml => {
                "this looks like YAML; TOML has `key = value`, and `[[vgpu_definitions]]` above each entry"
            }
            cause if cause.contains("recurs") => "no config needs more than four levels of nesting",
            cause if cause.contains("duplicate") => {
                "keep one of the two; each definition starts with `[[vgpu_definitions]]`"
            }
            _ => {
                "correct the TOML; text goes in double quotes, and so do keys such as \"1g.10gb+me\""
            }
        };
        let remedy = remedy_for_odd_character(line).unwrap_or_else(|| remedy.to_owned());
        Problem::invalid(
            ProblemCode::Syntax,
            format!("not valid TOML: {}", error.message()),
            remedy,
        )
        .at(&place)
    }

    pub fn note(
        &mut self,
        item: TomlItem<'_>,
        code: ProblemCode,
        message: impl Into<String>,
        remedy: impl Into<String>,
    ) {
        self.note_at(item.span(), code, message, remedy);
    }

    pub fn note_at(
        &mut self,
        span: Range<usize>,
        code: ProblemCode,
        message: impl Into<String>,
        remedy: impl Into<String>,
    ) {
        self.problem_count += 1;
        if self.problem_count <= MAX_PROBLEMS || self.problems.is_empty() {
            self.problems
                .push(Problem::invalid(code, message, remedy).at(&self.location(span)));
        }
    }

    pub fn has_problems(&self) -> bool {
        !self.problems.is_empty()
    }

    /// Takes the problems noted since the last call, in the order of the file.
    pub fn take_problems(&mut self) -> Vec<Problem> {
        self.problems
            .sort_by_key(|problem| problem.places.first().map(|place| place.line));
        std::mem::take(&mut self.problems)
    }

    fn wrong_type<T>(&mut self, item: TomlItem<'_>, expected: &str) -> Option<T> {
        let message = format!("`{}` cannot be this {}", item.key, item.value().type_str());
        self.note(
            item,
            ProblemCode::BadValue,
            message,
            format!("write {expected}"),
        );
        None
    }

    pub fn known_keys(
        &mut self,
        table: &'a DeTable<'a>,
        known: &[&'static str],
    ) -> CheckedTable<'a> {
        let mut keys = CheckedTable {
            items: Vec::new(),
            mistyped: Vec::new(),
        };
        for (key, value) in table {
            if known.contains(&key.get_ref().as_ref()) {
                keys.items.push(TomlItem {
                    key: key.get_ref(),
                    value,
                });
                continue;
            }
            let typed: String = key.get_ref().chars().take(64).collect();
            let remedy = match closest_match(&typed, known) {
                Some(meant) => {
                    keys.mistyped.push(TomlItem { key: meant, value });
                    format!("did you mean `{meant}`?")
                }
                None => format!("remove it; the keys here are {}", comma_separated(known)),
            };
            self.note_at(
                key.span(),
                ProblemCode::UnknownKey,
                format!("unknown key `{}`", typed.escape_debug()),
                remedy,
            );
        }
        keys
    }

    pub fn table(
        &mut self,
        item: TomlItem<'a>,
        known: &[&'static str],
    ) -> Option<CheckedTable<'a>> {
        match item.value() {
            DeValue::Table(table) => Some(self.known_keys(table, known)),
            _ => self.wrong_type(
                item,
                &format!("a table, with the keys {}", comma_separated(known)),
            ),
        }
    }

    /// Gives the elements of a list. A lone value is a list of one.
    fn elements(item: TomlItem<'a>) -> Vec<TomlItem<'a>> {
        match item.value() {
            DeValue::Array(values) => values
                .iter()
                .map(|value| TomlItem {
                    key: item.key,
                    value,
                })
                .collect(),
            _ => vec![item],
        }
    }

    fn within_limit<T>(&mut self, item: TomlItem<'a>, entries: Vec<T>) -> Vec<T> {
        if entries.len() <= MAX_ENTRIES {
            return entries;
        }
        let message = format!("`{}` has more than {MAX_ENTRIES} entries", item.key);
        self.note(item, ProblemCode::Limit, message, TOO_MANY_REMEDY);
        Vec::new()
    }

    pub fn list(&mut self, item: TomlItem<'a>) -> Vec<TomlItem<'a>> {
        self.within_limit(item, Self::elements(item))
    }

    /// Gives the tables of a `[[list]]`, however many there are.
    pub fn tables(&mut self, item: TomlItem<'a>) -> Vec<(TomlItem<'a>, &'a DeTable<'a>)> {
        let as_table = |element: TomlItem<'a>| match element.value() {
            DeValue::Table(table) => Some((element, table)),
            _ => self.wrong_type(
                element,
                &format!("`[[{}]]` above the keys of each entry", item.key),
            ),
        };
        Self::elements(item)
            .into_iter()
            .filter_map(as_table)
            .collect()
    }

    /// Gives the entries of a table whose keys are identifiers. TOML reads an unquoted `1g.10gb = 1` as a table
    /// inside a table, so such keys are joined up again.
    pub fn named_entries(
        &mut self,
        item: TomlItem<'a>,
        example: &str,
    ) -> Vec<(String, Range<usize>, TomlItem<'a>)> {
        fn flatten_keys<'a>(
            table: &'a DeTable<'a>,
            prefix: &str,
            key: &'a str,
            entries: &mut Vec<(String, Range<usize>, TomlItem<'a>)>,
        ) {
            for (name, value) in table {
                let joined: String = prefix
                    .chars()
                    .chain(name.get_ref().chars())
                    .take(MAX_TEXT_BYTES)
                    .collect();
                match value.get_ref() {
                    DeValue::Table(inner) if !inner.is_empty() => {
                        flatten_keys(inner, &format!("{joined}."), key, entries)
                    }
                    _ => entries.push((
                        pasted_identifier(&joined),
                        name.span(),
                        TomlItem { key, value },
                    )),
                }
            }
        }
        let mut entries = Vec::new();
        match item.value() {
            DeValue::Table(table) => flatten_keys(table, "", item.key, &mut entries),
            _ => drop(self.wrong_type::<()>(item, &format!("a table such as {example}"))),
        }
        self.within_limit(item, entries)
    }

    /// Reads a string exactly as written.
    pub fn verbatim(&mut self, item: TomlItem<'a>) -> Option<&'a str> {
        let text = item
            .value()
            .as_str()
            .or_else(|| self.wrong_type(item, "text in double quotes"))?;
        if text.contains(char::REPLACEMENT_CHARACTER) {
            self.note(
                item,
                ProblemCode::BadValue,
                format!("`{}` has bytes that are not text", item.key),
                NOT_UTF8_REMEDY,
            );
            return None;
        }
        Some(text)
    }

    /// Reads one line of free text, exactly as written. A text that is all digits may stand without quotes.
    pub fn text(&mut self, item: TomlItem<'a>) -> Option<String> {
        let text = self.written_text(item)?;
        self.one_line(item, text)
    }

    /// Reads an address, a type, a unit or the like, in which a typographic dash or space can only mean the plain one.
    pub fn identifier(&mut self, item: TomlItem<'a>) -> Option<String> {
        let text = pasted_identifier(&self.written_text(item)?);
        self.one_line(item, text)
    }

    pub fn type_ref(&mut self, item: TomlItem<'a>) -> Option<WithConfigLocation<VgpuTypeRef>> {
        let text = self.identifier(item)?;
        Some(self.locate(item, VgpuTypeRef::new(&text)))
    }

    /// Gives a string's content, or a number as it was written.
    fn written_text(&mut self, item: TomlItem<'a>) -> Option<String> {
        let text = match item.value() {
            DeValue::Integer(number) if number.radix() == 10 => number.as_str(),
            DeValue::Integer(_) | DeValue::Float(_) => self.text.get(item.span())?,
            _ => self.verbatim(item)?,
        };
        Some(text.to_owned())
    }

    fn one_line(&mut self, item: TomlItem<'a>, text: String) -> Option<String> {
        let control = text.chars().find(|c| is_control_character(*c));
        if text.is_empty() || text.len() > MAX_TEXT_BYTES || control.is_some() {
            let remedy = match control {
                Some(control) => format!("write one line, without U+{:04X}", u32::from(control)),
                None => format!("write one line of 1 to {MAX_TEXT_BYTES} bytes"),
            };
            self.note(
                item,
                ProblemCode::BadValue,
                format!("`{}` is empty, too long or not plain text", item.key),
                remedy,
            );
            return None;
        }
        Some(text)
    }

    /// Reads an identifier with `parse`, or else notes the parser's error with `remedy`.
    pub fn parsed<T>(
        &mut self,
        item: TomlItem<'a>,
        remedy: &str,
        parse: impl Fn(&str) -> Result<T, String>,
    ) -> Option<T> {
        parse(&self.identifier(item)?)
            .map_err(|cause| self.note(item, ProblemCode::BadValue, cause, remedy))
            .ok()
    }

    /// Reads free text, as it is written, with `parse`, or else notes the parser's error with `remedy`.
    pub fn parsed_text<T>(
        &mut self,
        item: TomlItem<'a>,
        remedy: &str,
        parse: impl Fn(&str) -> Result<T, String>,
    ) -> Option<T> {
        parse(&self.text(item)?)
            .map_err(|cause| self.note(item, ProblemCode::BadValue, cause, remedy))
            .ok()
    }

    /// Reads a whole number, also as templates leave it: `"3"` or `3.0`.
    pub fn number(&mut self, item: TomlItem<'a>, range: RangeInclusive<u32>) -> Option<u32> {
        let expected = format!("a whole number from {} to {}", range.start(), range.end());
        let whole = |text: &str| text.strip_suffix(".0").unwrap_or(text).parse::<u32>().ok();
        let number = match item.value() {
            DeValue::Integer(number) => u32::from_str_radix(number.as_str(), number.radix()).ok(),
            DeValue::Float(number) => whole(number.as_str()),
            DeValue::String(text) => whole(&pasted_identifier(text)),
            _ => return self.wrong_type(item, &expected),
        };
        let number = number.filter(|number| range.contains(number));
        if number.is_none() {
            self.note(
                item,
                ProblemCode::BadValue,
                format!("`{}` needs {expected} here", item.key),
                "correct the number",
            );
        }
        number
    }

    pub fn flag(&mut self, item: TomlItem<'a>) -> Option<bool> {
        let word = item
            .value()
            .as_str()
            .map(|text| pasted_identifier(text).to_ascii_lowercase());
        match (item.value().as_bool(), word.as_deref()) {
            (Some(flag), _) => Some(flag),
            (_, Some("true" | "yes")) => Some(true),
            (_, Some("false" | "no")) => Some(false),
            _ => self.wrong_type(item, "true or false"),
        }
    }
}
