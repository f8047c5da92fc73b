//! The names of resource classes and traits in OpenStack Placement.

use std::str::FromStr;

const MAX_NAME_BYTES: usize = 255;

/// Normalises a class or trait as os-traits would: `nvidia-700` gives `CUSTOM_NVIDIA_700`.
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

/// A Placement resource class that Nova accepts for a vGPU.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct ResourceClass(String);

impl ResourceClass {
    /// Gives the valid name that is nearest to the text.
    pub fn nearest_valid(text: &str) -> Self {
        let upper = text.to_ascii_uppercase();
        if upper == "VGPU" {
            return Self(upper);
        }
        let unprefixed = upper
            .strip_prefix("CUSTOM_")
            .filter(|rest| !rest.is_empty());
        Self(custom_name(unprefixed.unwrap_or(&upper)))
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
        let is_custom =
            text.len() <= MAX_NAME_BYTES && text.strip_prefix("CUSTOM_").is_some_and(is_plain);
        if text == "VGPU" || is_custom {
            Ok(Self(text.to_owned()))
        } else {
            Err(format!(
                "the class {text:?} is neither VGPU nor CUSTOM_ followed by capitals, digits and underscores"
            ))
        }
    }
}

super::string_wrapper!(ResourceClass);
super::serde_as_text!(ResourceClass);
