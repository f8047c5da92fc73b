//! Turns a file's bytes into text, and repairs the syntax of a text that went through a web page.

use crate::model::{as_typed, is_invisible};

/// Reads UTF-8, or UTF-16 after a byte order mark, with any line ending. Bytes that are neither become U+FFFD.
pub fn decode(bytes: &[u8]) -> String {
    let (text, ..) = encoding_rs::UTF_8.decode(bytes);
    // Ctrl-Z is DOS's end-of-file mark. NULs stay: they are what a crash leaves of a lost block.
    text.trim_end_matches('\u{1a}')
        .replace("\r\r\n", "\n")
        .replace("\r\n", "\n")
        .replace('\r', "\n")
}

#[derive(Clone, Copy, PartialEq)]
pub enum ConfigSyntax {
    Toml,
    Yaml,
}

/// Straightens the quotes around strings and the spaces and dashes between them, and empties the lines of a
/// Markdown code fence. What is inside a string or a comment stays as it is, and so do the line numbers.
pub fn repair_syntax(text: &str, syntax: ConfigSyntax) -> String {
    let mut repaired = String::with_capacity(text.len());
    let mut rest = text;
    while let Some(c) = rest.chars().next() {
        let previous = repaired.chars().next_back().unwrap_or('\n');
        let starts_token = previous.is_whitespace() || "=:,.[{".contains(previous);
        let after = &rest[c.len_utf8()..];
        rest = if previous == '\n' && is_fence(first_line(rest)) {
            &rest[first_line(rest).len()..]
        } else if c == '#' && (syntax == ConfigSyntax::Toml || previous.is_whitespace()) {
            let comment = first_line(rest);
            repaired.push_str(comment);
            &rest[comment.len()..]
        } else if starts_token && matches!(as_typed(c), '"' | '\'') {
            match copy_string(c, after, syntax, &mut repaired) {
                Some(rest) => rest,
                // The parser will report the string that does not end.
                None => {
                    repaired.push_str(first_line(rest));
                    &rest[first_line(rest).len()..]
                }
            }
        } else {
            if !is_invisible(c) {
                repaired.push(between_strings(previous, c, after, syntax));
            }
            after
        };
    }
    repaired
}

fn first_line(text: &str) -> &str {
    text.split('\n').next().unwrap_or_default()
}

fn is_fence(line: &str) -> bool {
    let language = line
        .trim()
        .strip_prefix("```")
        .map(|rest| rest.trim_start_matches(['`', ' ']));
    language.is_some_and(|language| language.bytes().all(|b| b.is_ascii_alphabetic()))
}

/// Returns what stands for a character outside quotes. In YAML that may still be inside an unquoted string.
fn between_strings(previous: char, c: char, after: &str, syntax: ConfigSyntax) -> char {
    let next = after.chars().next().unwrap_or('\n');
    let is_syntax = match (as_typed(c), syntax) {
        (' ' | '-', ConfigSyntax::Toml) => true,
        (' ', ConfigSyntax::Yaml) => !previous.is_alphanumeric() || !next.is_alphanumeric(),
        ('-', ConfigSyntax::Yaml) => previous.is_whitespace() && next.is_whitespace(),
        _ => false,
    };
    if is_syntax { as_typed(c) } else { c }
}

/// Copies the string that `opening` begins, between straight quotes. Returns what follows it, if it ends.
fn copy_string<'a>(
    opening: char,
    after: &'a str,
    syntax: ConfigSyntax,
    repaired: &mut String,
) -> Option<&'a str> {
    let quote = as_typed(opening);
    let triple = quote.to_string().repeat(3);
    if syntax == ConfigSyntax::Toml && opening == quote && after.starts_with(&triple[1..]) {
        let end = find_unescaped(&after[2..], quote, |rest| rest.starts_with(&triple));
        let content_end = end.map_or(after.len(), |offset| 2 + offset);
        // Up to two quotes of the content may stand right before the closing three.
        let rest = after[content_end..].trim_start_matches(quote);
        repaired.push(quote);
        repaired.push_str(&after[..after.len() - rest.len()]);
        return Some(rest);
    }
    // The search stops at the line's end by itself, so that a long line of short strings is read only once.
    let find = |is_closing: &dyn Fn(char) -> bool| {
        let offset = find_unescaped(after, quote, |rest| {
            rest.starts_with(|c| c == '\n' || is_closing(c))
        })?;
        let closing = after[offset..].chars().next()?;
        (closing != '\n').then_some((offset, closing))
    };
    let valid_end = if opening == quote {
        find(&|c| c == quote)
    } else {
        None
    };
    let (offset, closing) = valid_end.or_else(|| find(&|c| as_typed(c) == quote))?;
    repaired.push(quote);
    repaired.push_str(&after[..offset]);
    repaired.push(quote);
    let rest = &after[offset + closing.len_utf8()..];
    // YAML writes a single quote inside single quotes twice.
    if syntax == ConfigSyntax::Yaml && closing == '\'' && rest.starts_with('\'') {
        return Some(copy_doubled_quotes(rest, repaired));
    }
    Some(rest)
}

/// Copies the remainder of a single-quoted YAML string, from the second quote of a doubled one.
fn copy_doubled_quotes<'a>(mut rest: &'a str, repaired: &mut String) -> &'a str {
    while let Some(length) = rest
        .strip_prefix('\'')
        .and_then(|content| content.find('\''))
    {
        let (part, tail) = rest.split_at(length + 2);
        repaired.push_str(part);
        rest = tail;
    }
    rest
}

/// Returns where `is_end` first holds. Between double quotes, a backslash hides the character after it.
fn find_unescaped(text: &str, quote: char, is_end: impl Fn(&str) -> bool) -> Option<usize> {
    let mut characters = text.char_indices();
    while let Some((offset, c)) = characters.next() {
        if is_end(&text[offset..]) {
            return Some(offset);
        }
        if c == '\\' && quote == '"' {
            characters.next();
        }
    }
    None
}

/// Returns a remedy that names the character, if the line has one that was probably not typed.
pub fn remedy_for_odd_character(line: &str) -> Option<String> {
    if line.contains([char::REPLACEMENT_CHARACTER, '\0']) {
        return Some(NOT_UTF8_REMEDY.to_owned());
    }
    let odd = line
        .chars()
        .find(|c| matches!(as_typed(*c), '"' | '\'') && !c.is_ascii())?;
    Some(format!(
        "this line has the typographic quote {odd} (U+{:04X}); write {}",
        odd as u32,
        as_typed(odd)
    ))
}

pub const NOT_UTF8_REMEDY: &str = "the file is damaged here or is not UTF-8; save it as UTF-8";
