//! Reads one entry of a config by the rules of NVIDIA's tools: which GPUs it is for, and what they are to hold.

use serde_json::{Value, json};
use vgpuctl_core::model::{PciDeviceId, pasted_identifier};

use super::{NvidiaImportFormat, field};

/// One entry of a named config of mig-parted or vgpu-device-manager.
pub struct NvidiaConfigEntry {
    /// The entry is for cards that pass any of these, or for all cards if there is none.
    pub filters: Vec<DeviceIdFilter>,
    /// The GPUs' indexes, or `None` for `devices: all`.
    pub indexes: Option<Vec<u64>>,
    pub devices: NvidiaEntryDevices,
    /// The entry has `mig-enabled: true` and no `mig-devices`, which mig-parted would refuse.
    pub lacks_mig_devices: bool,
}

#[derive(Clone, Copy)]
pub struct DeviceIdFilter {
    pub device_id: PciDeviceId,
    pub subsystem_id: Option<PciDeviceId>,
}

/// The devices that an entry asks for. Their counts are left for the config's own reader to judge.
#[derive(Clone, PartialEq)]
pub enum NvidiaEntryDevices {
    MigDisabled,
    MigDevices(Value),
    Vgpus(Value),
}

impl NvidiaEntryDevices {
    /// Returns the first vGPU type's name.
    pub fn first_type(&self) -> Option<&str> {
        let Self::Vgpus(counts) = self else {
            return None;
        };
        counts.as_object()?.keys().next().map(String::as_str)
    }

    /// Returns whether the two have the types of different cards. A type's name begins with its
    /// card's, as `A16-8Q` does.
    pub fn is_for_another_card_than(&self, other: &Self) -> bool {
        let card = |devices: &Self| {
            let name = pasted_identifier(devices.first_type()?).to_ascii_uppercase();
            Some(name.split_once('-')?.0.to_owned())
        };
        matches!((card(self), card(other)), (Some(this), Some(other)) if this != other)
    }
}

impl NvidiaConfigEntry {
    /// Reads an entry. An error completes the sentence "the entry is left out: …".
    pub fn read(tool: NvidiaImportFormat, entry: &Value) -> Result<Self, String> {
        let known: &[&str] = match tool {
            NvidiaImportFormat::MigParted => {
                &["devices", "device-filter", "mig-enabled", "mig-devices"]
            }
            NvidiaImportFormat::VgpuDeviceManager => &["devices", "device-filter", "vgpu-devices"],
        };
        let mut keys = entry.as_object().ok_or("it is no mapping")?.keys();
        if let Some(key) = keys.find(|key| !known.contains(&pasted_identifier(key).as_str())) {
            return Err(format!(
                "it has the key `{key:.64}`, which {} would refuse",
                tool.name()
            ));
        }
        let devices = match tool {
            NvidiaImportFormat::MigParted => read_mig(entry)?,
            NvidiaImportFormat::VgpuDeviceManager => NvidiaEntryDevices::Vgpus(
                read_counts(entry, "vgpu-devices")?.ok_or("it has no `vgpu-devices`")?,
            ),
        };
        let lacks_mig_devices = matches!(devices, NvidiaEntryDevices::MigDevices(_))
            && field(entry, "mig-devices").is_none();
        Ok(Self {
            filters: read_filters(entry)?,
            indexes: read_indexes(entry)?,
            devices,
            lacks_mig_devices,
        })
    }
}

/// A key with nothing after it is more likely a file that was cut short than a request to remove
/// every device.
fn read_counts(entry: &Value, key: &str) -> Result<Option<Value>, String> {
    match field(entry, key) {
        Some(Value::Null) => Err(format!(
            "its `{key}` has no value; `{{}}` stands for no devices"
        )),
        Some(Value::Object(counts)) if counts.values().any(Value::is_null) => {
            Err(format!("a name in its `{key}` has no count"))
        }
        counts => Ok(counts.cloned()),
    }
}

fn read_mig(entry: &Value) -> Result<NvidiaEntryDevices, String> {
    match field(entry, "mig-enabled").and_then(Value::as_bool) {
        Some(true) => Ok(NvidiaEntryDevices::MigDevices(
            read_counts(entry, "mig-devices")?.unwrap_or(json!({})),
        )),
        // `nvidia-mig-parted export` writes an empty value here.
        Some(false) => match field(entry, "mig-devices") {
            None | Some(Value::Null) => Ok(NvidiaEntryDevices::MigDisabled),
            Some(Value::Object(counts)) if counts.is_empty() => Ok(NvidiaEntryDevices::MigDisabled),
            Some(_) => Err("it has `mig-devices` although its `mig-enabled` is false".into()),
        },
        None => Err("its `mig-enabled` is neither true nor false".into()),
    }
}

fn read_indexes(entry: &Value) -> Result<Option<Vec<u64>>, String> {
    let indexes = match field(entry, "devices") {
        Some(Value::String(word)) if pasted_identifier(word).eq_ignore_ascii_case("all") => {
            return Ok(None);
        }
        Some(Value::Array(items)) => items.iter().map(Value::as_u64).collect(),
        _ => None,
    };
    indexes
        .map(Some)
        .ok_or_else(|| "its `devices` are neither `all` nor a list of GPU indexes".into())
}

fn read_filters(entry: &Value) -> Result<Vec<DeviceIdFilter>, String> {
    let read = |filter: &Value| {
        read_filter(filter)
            .ok_or_else(|| format!("its filter {filter} is no device id such as \"0x20B510DE\""))
    };
    match field(entry, "device-filter") {
        None | Some(Value::Null) => Ok(Vec::new()),
        Some(Value::String(text)) if text.is_empty() => Ok(Vec::new()),
        Some(Value::Array(filters)) => filters.iter().map(read).collect(),
        Some(filter) => Ok(vec![read(filter)?]),
    }
}

/// Reads `0x20B510DE`, or `0x20B510DE:0x153310DE` with the subsystem. Without quotes, YAML makes it a number.
fn read_filter(filter: &Value) -> Option<DeviceIdFilter> {
    let text = match filter {
        Value::String(text) => pasted_identifier(text),
        other => other.as_u64()?.to_string(),
    };
    let filter = match text.split_once(':') {
        Some((device, subsystem)) => DeviceIdFilter {
            device_id: read_id(device)?,
            subsystem_id: Some(read_id(subsystem)?),
        },
        None => DeviceIdFilter {
            device_id: read_id(&text)?,
            subsystem_id: None,
        },
    };
    // The tools look at NVIDIA's cards alone, so any other vendor is a slip such as swapped halves.
    filter.device_id.is_nvidia().then_some(filter)
}

/// The device is the upper half of a 32-bit number, and the vendor the lower.
fn read_id(text: &str) -> Option<PciDeviceId> {
    let number = match text.to_ascii_lowercase().strip_prefix("0x") {
        Some(digits) => u32::from_str_radix(digits, 16).ok()?,
        None => text.parse().ok()?,
    };
    Some(PciDeviceId {
        device: u16::try_from(number >> 16).ok()?,
        vendor: u16::try_from(number & 0xffff).ok()?,
    })
}
