//! An mdev as mdevctl describes it, and its JSON. Parents and types are plain text here, because
//! mdevctl serves devices that are neither PCI nor GPUs.

use serde_json::{Value, json};
use uuid::Uuid;
use vgpuctl_core::model::escape_line;

use crate::messages::{Failure, Outcome, fail};

#[derive(Clone, Debug)]
pub struct Device {
    pub uuid: Uuid,
    pub parent: String,
    pub kind: String,
    pub auto: bool,
    /// Names and values, in the order of writing. A name may repeat.
    pub attributes: Vec<(String, String)>,
}

/// Whether the text, as part of a path, names an entry of the directory before it and nothing else.
pub fn is_file_name(text: &str) -> bool {
    !matches!(text, "" | "." | "..") && !text.contains(['/', '\0'])
}

impl Device {
    pub fn new(uuid: Uuid, parent: String, kind: String) -> Self {
        Self {
            uuid,
            parent,
            kind,
            auto: false,
            attributes: Vec::new(),
        }
    }

    pub fn from_json(uuid: Uuid, parent: String, json: &Value) -> Outcome<Self> {
        let (Some(kind), false) = (json["mdev_type"].as_str(), json["start"].is_null()) else {
            return fail("invalid json");
        };
        let mut device = Self {
            auto: json["start"] == "auto",
            ..Self::new(uuid, parent, kind.to_owned())
        };
        device.append_attributes(&json["attrs"])?;
        Ok(device)
    }

    /// Those before a bad one are kept.
    pub fn append_attributes(&mut self, list: &Value) -> Outcome {
        const BAD: &str = "invalid JSON format for attribute";
        let entries = match list {
            Value::Null => return Ok(()),
            Value::Array(entries) => entries,
            _ => return fail("attributes field is not an array"),
        };
        for entry in entries {
            let fields = entry
                .as_object()
                .ok_or_else(|| Failure::new(format!("{BAD}: not an object")))?;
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
    ) -> Outcome {
        match index.unwrap_or(self.attributes.len()) {
            index if index > self.attributes.len() => return Err(self.bad_index(index)),
            index => self.attributes.insert(index, (name, value)),
        }
        Ok(())
    }

    pub fn drop_attribute(&mut self, index: Option<usize>) -> Outcome {
        match index {
            Some(index) if index >= self.attributes.len() => return Err(self.bad_index(index)),
            Some(index) => _ = self.attributes.remove(index),
            None => _ = self.attributes.pop(),
        }
        Ok(())
    }

    fn bad_index(&self, index: usize) -> Failure {
        let present = match self.attributes[..] {
            [] => format!("Device {} has no attributes", self.uuid),
            _ => self.attribute_lines(),
        };
        Failure::new(format!("Attribute index {index} is invalid\n{present}"))
    }

    pub fn attribute_lines(&self) -> String {
        let heading = (!self.attributes.is_empty()).then(|| "  Attrs:\n".to_owned());
        let line = |(index, (name, value)): (usize, &(String, String))| {
            let name = escape_line(name);
            let value = escape_line(value);
            format!("    @{{{index}}}: {{\"{name}\":\"{value}\"}}\n")
        };
        heading
            .into_iter()
            .chain(self.attributes.iter().enumerate().map(line))
            .collect()
    }

    pub fn start_mode(&self) -> &'static str {
        if self.auto { "auto" } else { "manual" }
    }

    /// What a definition holds.
    pub fn to_json(&self) -> Value {
        let attributes: Value = self
            .attributes
            .iter()
            .map(|(name, value)| json!({name: value}))
            .collect();
        json!({"mdev_type": self.kind, "start": self.start_mode(), "attrs": attributes})
    }

    pub fn is_same_mdev(&self, other: &Self) -> bool {
        (self.uuid, &self.parent, &self.kind) == (other.uuid, &other.parent, &other.kind)
    }
}
