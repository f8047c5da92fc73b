//! Undoes what editors, shells and web pages do to a text.

use encoding_rs::{Encoding, UTF_16BE, UTF_16LE, WINDOWS_1252};

/// Reads UTF-8, UTF-16 (which PowerShell's `>` writes) or else Windows-1252, with any line ending.
pub fn decode(bytes: &[u8]) -> String {
    let text = match (Encoding::for_bom(bytes), bytes) {
        (Some((encoding, _)), _) => encoding.decode(bytes).0,
        (None, [1..=127, 0, _, 0, ..]) => UTF_16LE.decode(bytes).0,
        (None, [0, 1..=127, 0, _, ..]) => UTF_16BE.decode(bytes).0,
        (None, _) => std::str::from_utf8(bytes).map_or_else(|_| WINDOWS_1252.decode(bytes).0, Into::into),
    };
    // Ctrl-Z is DOS's end-of-file mark. NULs stay: they are what a crash leaves of a lost block.
    text.trim_end_matches('\u{1a}').replace("\r\r\n", "\n").replace("\r\n", "\n").replace('\r', "\n")
}

fn is_invisible(c: char) -> bool {
    matches!(c, '\u{200b}'..='\u{200f}' | '\u{202a}'..='\u{202e}' | '\u{2060}' | '\u{feff}' | '\u{ad}')
}

/// Straightens quotes and dashes, and makes odd spaces plain or drops them. Lines stay as they are.
fn undo_typography(text: &str) -> String {
    let plain = |c: char| match c {
        '\u{201c}' | '\u{201d}' | '\u{201e}' => '"',
        '\u{2018}' | '\u{2019}' => '\'',
        '\u{2010}'..='\u{2015}' | '\u{2212}' => '-',
        '\n' | '\t' => c,
        _ if c.is_whitespace() => ' ',
        _ => c,
    };
    text.chars().filter(|c| !is_invisible(*c)).map(plain).collect()
}

/// Empties the lines of a Markdown code fence that was copied with the text. Lines stay as they are.
fn without_fence(text: &str) -> String {
    let is_fence = |line: &str| {
        let language = line.trim().strip_prefix("```").map(|rest| rest.trim_start_matches(['`', ' ']));
        language.is_some_and(|language| language.bytes().all(|b| b.is_ascii_alphabetic()))
    };
    text.split('\n').map(|line| if is_fence(line) { "" } else { line }).collect::<Vec<_>>().join("\n")
}

/// A name as it was meant, whatever was pasted along with it.
pub fn clean(value: &str) -> String {
    undo_typography(value).trim().to_owned()
}

/// A whole file as it was before it went through a web page.
pub fn tidy(text: &str) -> String {
    without_fence(&undo_typography(text))
}
