//! Names in OpenStack Placement.

use std::fmt;
use std::str::FromStr;

const MAX_NAME_BYTES: usize = 255;

/// A class or trait as os-traits would normalise it: `nvidia-700` gives `CUSTOM_NVIDIA_700`.
pub fn custom_name(text: &str) -> String {
    let upper = |c: char| {
        if c.is_ascii_alphanumeric() {
            c.to_ascii_uppercase()
        } else {
            '_'
        }
    };
    let mut name: Vec<char> = text.chars().map(upper).collect();
    name.dedup_by(|a, b| *a == '_' && *b == '_');
    "CUSTOM_".chars().chain(name).take(MAX_NAME_BYTES).collect()
}

/// One that Nova accepts for a vGPU.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct ResourceClass(String);

impl ResourceClass {
    /// The valid name that is nearest to the text.
    pub fn like(text: &str) -> Self {
        let upper = text.to_ascii_uppercase();
        let own = upper
            .strip_prefix("CUSTOM_")
            .filter(|rest| !rest.is_empty());
        Self(if upper == "VGPU" {
            upper.clone()
        } else {
            custom_name(own.unwrap_or(&upper))
        })
    }

    pub fn as_str(&self) -> &str {
        &self.0
    }
}

impl FromStr for ResourceClass {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let is_plain = |rest: &str| {
            !rest.is_empty()
                && rest
                    .bytes()
                    .all(|b| matches!(b, b'A'..=b'Z' | b'0'..=b'9' | b'_'))
        };
        match text == "VGPU"
            || text.len() <= MAX_NAME_BYTES && text.strip_prefix("CUSTOM_").is_some_and(is_plain)
        {
            true => Ok(Self(text.to_owned())),
            false => Err(format!(
                "the class {text:?} is neither VGPU nor CUSTOM_ followed by capitals, digits and underscores"
            )),
        }
    }
}

impl fmt::Display for ResourceClass {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(&self.0)
    }
}
super::serde_as_text!(ResourceClass);
