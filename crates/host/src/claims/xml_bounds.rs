//! Keeps from the XML parser what would overflow its stack, fill the memory or take it quadratic
//! time.

/// The parser recurses. libvirt's own stops at the same depth.
const MAX_DEPTH: usize = 256;
/// The parser sets memory aside for each `<` and each `=`, wherever it stands.
const MAX_MARKS: usize = 100_000;
/// The parser compares each attribute with the others of its element.
const MAX_ATTRIBUTES: usize = 256;
/// The parser searches each namespace for every name, and copies it to every element that declares
/// another.
const MAX_NAMESPACES: usize = 256;

/// Checks the limits. The check only has to follow XML as far as that is well formed, since the
/// parser stops there.
pub fn check(xml: &str) -> Result<(), String> {
    let marks = xml.bytes().filter(|byte| matches!(byte, b'<' | b'='));
    if marks.count() > MAX_MARKS {
        return Err(format!("it has more than {MAX_MARKS} tags and attributes"));
    }
    let mut rest = xml;
    let mut depth = 0usize;
    let mut namespaces = 0;
    while let Some((_, markup)) = rest.split_once('<') {
        let brackets = [("!--", "-->"), ("![CDATA[", "]]>"), ("?", "?>"), ("/", ">")];
        if let Some((inside, end)) = brackets
            .iter()
            .find_map(|(start, end)| Some((markup.strip_prefix(start)?, end)))
        {
            depth = depth.saturating_sub(markup.starts_with('/').into());
            rest = inside.split_once(end).map_or("", |(_, after)| after);
            continue;
        }
        let tag = XmlStartTag::read(markup);
        rest = tag.rest;
        namespaces += tag.namespaces;
        depth += usize::from(!tag.is_empty);
        if depth > MAX_DEPTH {
            return Err(format!("it is nested more than {MAX_DEPTH} deep"));
        } else if tag.attributes > MAX_ATTRIBUTES {
            return Err(format!(
                "it has an element with more than {MAX_ATTRIBUTES} attributes"
            ));
        } else if namespaces > MAX_NAMESPACES {
            return Err(format!("it declares more than {MAX_NAMESPACES} namespaces"));
        }
    }
    Ok(())
}

#[derive(Default)]
struct XmlStartTag<'a> {
    attributes: usize,
    namespaces: usize,
    is_empty: bool,
    rest: &'a str,
}

impl<'a> XmlStartTag<'a> {
    /// A value may hold `>` and `/>`. A tag that never ends takes all the text.
    fn read(mut text: &'a str) -> Self {
        let mut tag = Self::default();
        while let Some(index) = text.find(['>', '"', '\'']) {
            let before = &text[..index];
            let mark = &text[index..=index];
            let after = &text[index + 1..];
            if mark == ">" {
                return Self {
                    is_empty: before.ends_with('/'),
                    rest: after,
                    ..tag
                };
            }
            tag.attributes += 1;
            tag.namespaces += usize::from(before.contains("xmlns"));
            text = after.split_once(mark).map_or("", |(_, after)| after);
        }
        tag
    }
}
