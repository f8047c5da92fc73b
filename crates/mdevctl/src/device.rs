//! An mdev as mdevctl describes it, and its JSON. Parents and types are plain text here, because
//! mdevctl serves devices that are neither PCI nor GPUs.

use serde_json::{Value, json};
use uuid::Uuid;
use vgpuctl_core::model::escape_line;

use crate::messages::{MdevctlError, MdevctlResult, fail};

#[derive(Clone, Debug)]
pub struct Mdev {
    pub uuid: Uuid,
    pub parent: String,
    pub mdev_type: String,
    pub auto: bool,
    /// Each attribute is a name and a value, and they are written in this order. A name may repeat.
    pub attributes: Vec<(String, String)>,
}

/// Says whether the text, as part of a path, names an entry of the directory before it and nothing
/// else.
pub fn is_file_name(text: &str) -> bool {
    !matches!(text, "" | "." | "..") && !text.contains(['/', '\0'])
}

impl Mdev {
    pub fn new(uuid: Uuid, parent: String, mdev_type: String) -> Self {
        Self {
            uuid,
            parent,
            mdev_type,
            auto: false,
            attributes: Vec::new(),
        }
    }

    pub fn from_json(uuid: Uuid, parent: String, json: &Value) -> MdevctlResult<Self> {
        let mdev_type = match json["mdev_type"].as_str() {
            Some(mdev_type) if !json["start"].is_null() => mdev_type,
            _ => return fail("invalid json"),
        };
        let mut device = Self {
            auto: json["start"] == "auto",
            ..Self::new(uuid, parent, mdev_type.to_owned())
        };
        device.append_attributes(&json["attrs"])?;
        Ok(device)
    }

    /// Appends the attributes of a JSON array. If one is bad, the attributes before it are kept.
    pub fn append_attributes(&mut self, list: &Value) -> MdevctlResult {
        const BAD: &str = "invalid JSON format for attribute";
        let entries = match list {
            Value::Null => return Ok(()),
            Value::Array(entries) => entries,
            _ => return fail("attributes field is not an array"),
        };
        for entry in entries {
            let Some(fields) = entry.as_object() else {
                return fail(format!("{BAD}: not an object"));
            };
            match fields.iter().collect::<Vec<_>>()[..] {
                [(name, Value::String(value))] => {
                    self.attributes.push((name.clone(), value.clone()))
                }
                [(name, value)] => {
                    return fail(format!(
                        "{BAD} {{{name:?}, {value}}}: value must be of type str"
                    ));
                }
                _ => return fail(format!("{BAD}: too many fields")),
            }
        }
        Ok(())
    }

    pub fn insert_attribute(
        &mut self,
        index: Option<usize>,
        name: String,
        value: String,
    ) -> MdevctlResult {
        match index.unwrap_or(self.attributes.len()) {
            index if index > self.attributes.len() => return Err(self.bad_index(index)),
            index => self.attributes.insert(index, (name, value)),
        }
        Ok(())
    }

    pub fn drop_attribute(&mut self, index: Option<usize>) -> MdevctlResult {
        match index {
            Some(index) if index >= self.attributes.len() => return Err(self.bad_index(index)),
            Some(index) => _ = self.attributes.remove(index),
            None => _ = self.attributes.pop(),
        }
        Ok(())
    }

    fn bad_index(&self, index: usize) -> MdevctlError {
        let present = match self.attributes[..] {
            [] => format!("Device {} has no attributes", self.uuid),
            _ => self.attribute_lines(),
        };
        MdevctlError::new(format!("Attribute index {index} is invalid\n{present}"))
    }

    pub fn attribute_lines(&self) -> String {
        let mut lines = String::new();
        if !self.attributes.is_empty() {
            lines += "  Attrs:\n";
        }
        for (index, (name, value)) in self.attributes.iter().enumerate() {
            let name = escape_line(name);
            let value = escape_line(value);
            lines += &format!("    @{{{index}}}: {{\"{name}\":\"{value}\"}}\n");
        }
        lines
    }

    pub fn start_mode(&self) -> &'static str {
        if self.auto { "auto" } else { "manual" }
    }

    /// Returns the JSON that a definition's file holds.
    pub fn to_json(&self) -> Value {
        let attributes: Value = self
            .attributes
            .iter()
            .map(|(name, value)| json!({name: value}))
            .collect();
        json!({"mdev_type": self.mdev_type, "start": self.start_mode(), "attrs": attributes})
    }

    pub fn is_same_mdev(&self, other: &Self) -> bool {
        (self.uuid, &self.parent, &self.mdev_type) == (other.uuid, &other.parent, &other.mdev_type)
    }
}
