//! Shows text that comes from outside safely, and reads pasted identifiers.

use std::borrow::Cow;
use std::fmt::Write;

/// Says whether the character can move a cursor, start a line, reorder the text around it or hide in it.
///
/// The zero-width joiner and non-joiner are not among them, since Persian names and emoji need them.
pub fn is_control_character(c: char) -> bool {
    let is_bidirectional = matches!(c, '\u{61c}' | '\u{200e}' | '\u{200f}' | '\u{202a}'..='\u{202e}' | '\u{2066}'..='\u{206f}');
    let is_line_separator = matches!(c, '\u{2028}' | '\u{2029}');
    let is_hidden = matches!(
        c,
        '\u{200b}' | '\u{2060}'..='\u{2064}' | '\u{feff}' | '\u{fff9}'..='\u{fffb}' | '\u{e0000}'..='\u{e007f}'
    );
    c.is_control() || is_bidirectional || is_line_separator || is_hidden
}

/// Returns the text as one line for a terminal or a log, with escapes such as `\n` and `\u{202e}`.
pub fn escape_line(text: &str) -> Cow<'_, str> {
    escape_with(text, |c, escaped| escaped.extend(c.escape_default()))
}

/// Returns the text with its line breaks and tabs kept, and every other control character escaped.
pub fn escape_lines(text: &str) -> Cow<'_, str> {
    escape_with(text, |c, escaped| match c {
        '\n' | '\t' => escaped.push(c),
        _ => escaped.extend(c.escape_default()),
    })
}

/// Returns the same JSON document with `\uXXXX` for the control characters that JSON allows as they are.
pub fn escape_json(document: &str) -> Cow<'_, str> {
    escape_with(document, |c, escaped| {
        if c == '\n' {
            escaped.push(c);
            return;
        }
        for unit in c.encode_utf16(&mut [0; 2]) {
            _ = write!(escaped, "\\u{unit:04x}");
        }
    })
}

fn escape_with(text: &str, escape: impl Fn(char, &mut String)) -> Cow<'_, str> {
    if !text.contains(is_control_character) {
        return Cow::Borrowed(text);
    }
    let mut escaped = String::with_capacity(text.len());
    for c in text.chars() {
        if is_control_character(c) {
            escape(c, &mut escaped);
        } else {
            escaped.push(c);
        }
    }
    Cow::Owned(escaped)
}

/// Says whether the character is one that web pages and word processors leave in a text unseen.
pub fn is_invisible(c: char) -> bool {
    matches!(c, '\u{200b}'..='\u{200f}' | '\u{202a}'..='\u{202e}' | '\u{2060}' | '\u{feff}' | '\u{ad}')
}

/// Returns the character that was typed where a word processor put this quote, dash or space.
pub fn as_typed(c: char) -> char {
    match c {
        '\u{201c}' | '\u{201d}' | '\u{201e}' => '"',
        '\u{2018}' | '\u{2019}' => '\'',
        '\u{2010}'..='\u{2015}' | '\u{2212}' => '-',
        '\n' | '\t' => c,
        _ if c.is_whitespace() => ' ',
        _ => c,
    }
}

/// Reads a pasted address, type, unit or the like, none of which can have typographic characters of its own.
/// This function is not for paths, commands or any other free text.
pub fn pasted_identifier(text: &str) -> String {
    let typed: String = text
        .chars()
        .filter(|c| !is_invisible(*c))
        .map(as_typed)
        .collect();
    typed.trim().to_owned()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_kind_of_control_character_is_escaped() {
        assert_eq!(
            escape_line("a\n\r\x1b\x7f\u{9b}"),
            r"a\n\r\u{1b}\u{7f}\u{9b}"
        );
        assert_eq!(
            escape_line("\u{202e}\u{2067}\u{61c}\u{200f}"),
            r"\u{202e}\u{2067}\u{61c}\u{200f}"
        );
        assert_eq!(
            escape_line("\u{2028}\u{2029}\u{e0041}"),
            r"\u{2028}\u{2029}\u{e0041}"
        );
        assert_eq!(escape_lines("a\n\tb\r"), "a\n\tb\\r");
    }

    #[test]
    fn names_in_any_script_stay_as_they_are() {
        for name in [
            "nœud-1",
            "渲染-1",
            "שרת",
            "می\u{200c}خواهم",
            "it\u{2019}s \"so\"",
        ] {
            assert_eq!(escape_line(name), name);
        }
    }

    #[test]
    fn escaped_json_has_the_same_value() {
        let value = serde_json::json!({"name": "a\n\x7f\u{9b}\u{202e}\u{e0041}"});
        let document = format!("{value:#}");
        let escaped = escape_json(&document);
        assert!(escaped.is_ascii() && !escaped.contains('\x7f'), "{escaped}");
        assert_eq!(
            serde_json::from_str::<serde_json::Value>(&escaped).unwrap(),
            value
        );
    }
}
