//! How PCI devices are named.

use std::fmt;
use std::str::FromStr;

use derive_more::Display;
use serde::{Deserialize, Serialize};

/// The address of a PCI function. It is displayed as sysfs spells it: `0000:17:00.4`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct PciAddress {
    domain: u32,
    /// The bus, slot and function are packed as on the wire.
    routing_id: u16,
}

impl PciAddress {
    pub const FIRST: Self = Self {
        domain: 0,
        routing_id: 0,
    };

    pub fn new(domain: u32, bus: u32, slot: u32, function: u32) -> Option<Self> {
        if bus > 0xff || slot > 0x1f || function > 7 {
            return None;
        }
        Some(Self {
            domain,
            routing_id: u16::try_from(bus << 8 | slot << 3 | function).ok()?,
        })
    }

    /// Gives the domain, bus, slot and function.
    pub fn parts(self) -> (u32, u16, u16, u16) {
        (
            self.domain,
            self.routing_id >> 8,
            self.routing_id >> 3 & 0x1f,
            self.routing_id & 7,
        )
    }

    /// Gives the function `distance` routing ids further on, which is how SR-IOV numbers VFs.
    pub fn offset(self, distance: u32) -> Option<Self> {
        let routing_id = u16::try_from(u32::from(self.routing_id).checked_add(distance)?).ok()?;
        Some(Self { routing_id, ..self })
    }
}

impl fmt::Display for PciAddress {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (domain, bus, slot, function) = self.parts();
        write!(f, "{domain:04x}:{bus:02x}:{slot:02x}.{function}")
    }
}

fn parse_hex(text: &str, digits: std::ops::RangeInclusive<usize>) -> Option<u32> {
    let is_plain = digits.contains(&text.len()) && text.bytes().all(|b| b.is_ascii_hexdigit());
    if !is_plain {
        return None;
    }
    u32::from_str_radix(text, 16).ok()
}

/// The parser takes the spellings of sysfs, lspci (`17:00.0`), nvidia-smi (`00000000:17:00.0`), libvirt
/// (`pci_0000_17_00_0`) and lshw (`pci@0000:17:00.0`).
impl FromStr for PciAddress {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let lower = text.trim().to_ascii_lowercase();
        let bare = lower.strip_prefix("pci@").unwrap_or(&lower);
        let parts: Vec<&str> = match (bare.strip_prefix("pci_"), bare.rsplit_once('.')) {
            (Some(name), _) => name.split('_').collect(),
            (None, Some((head, function))) => head.split(':').chain([function]).collect(),
            (None, None) => Vec::new(),
        };
        let parse = || {
            let (domain, bus, slot, function) = match parts[..] {
                [domain, bus, slot, function] => (parse_hex(domain, 1..=8)?, bus, slot, function),
                [bus, slot, function] => (0, bus, slot, function),
                _ => return None,
            };
            Self::new(
                domain,
                parse_hex(bus, 1..=2)?,
                parse_hex(slot, 1..=2)?,
                parse_hex(function, 1..=1)?,
            )
        };
        parse().ok_or_else(|| format!("{text:?} is not a PCI address such as 0000:17:00.0"))
    }
}
super::serde_as_text!(PciAddress);

/// The N of a GPU's `virtfnN` link. It is not a PCI function number.
#[derive(
    Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize, Display,
)]
pub struct VfIndex(pub u16);

/// The PCI vendor and device ids of a card. They are displayed as `10de:20b5`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Display)]
#[display("{vendor:04x}:{device:04x}")]
pub struct PciDeviceId {
    pub vendor: u16,
    pub device: u16,
}

impl PciDeviceId {
    pub const NVIDIA: u16 = 0x10de;

    pub fn is_nvidia(self) -> bool {
        self.vendor == Self::NVIDIA
    }
}

/// The parser takes the spellings of lspci (`[10de:20b5]`), sysfs (`0x10de:0x20b5`) and nvidia-smi
/// (`0x20B510DE`, device first).
impl FromStr for PciDeviceId {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let lower = text
            .trim()
            .trim_start_matches('[')
            .trim_end_matches(']')
            .to_ascii_lowercase();
        let parse_id = |part: &str| {
            u16::try_from(parse_hex(part.trim().trim_start_matches("0x"), 4..=4)?).ok()
        };
        let parse = || {
            let (vendor, device) = lower.split_once(':').or_else(|| {
                let (device, vendor) = lower.strip_prefix("0x")?.split_at_checked(4)?;
                Some((vendor, device))
            })?;
            Some(Self {
                vendor: parse_id(vendor)?,
                device: parse_id(device)?,
            })
        };
        parse().ok_or_else(|| format!("{text:?} is not a vendor and device id such as 10de:20b5"))
    }
}
super::serde_as_text!(PciDeviceId);

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_tool_s_spelling_of_an_address_is_read() {
        for text in [
            "0000:e3:00.0",
            "00000000:E3:00.0",
            "e3:00.0",
            "pci_0000_e3_00_0",
            " pci@0000:E3:00.0",
        ] {
            assert_eq!(
                text.parse::<PciAddress>().unwrap().to_string(),
                "0000:e3:00.0",
                "{text}"
            );
        }
        assert_eq!(
            "10000:01:1f.7".parse::<PciAddress>().unwrap().to_string(),
            "10000:01:1f.7"
        );
    }

    #[test]
    fn malformed_addresses_are_refused() {
        for text in [
            "",
            "17",
            "0000:17:00",
            "0000:17:20.0",
            "0000:17:00.8",
            "0000:+7:00.0",
            "../0:0.0",
            "é:0.0",
        ] {
            assert!(text.parse::<PciAddress>().is_err(), "{text}");
        }
    }

    #[test]
    fn an_offset_carries_into_the_slot() {
        let gpu: PciAddress = "0000:17:00.0".parse().unwrap();
        assert_eq!(gpu.offset(4 + 31).unwrap().to_string(), "0000:17:04.3");
        assert_eq!(gpu.offset(u32::MAX), None);
    }

    #[test]
    fn every_tool_s_spelling_of_a_device_id_is_read() {
        for text in ["10de:20b5", "[10DE:20B5]", "0x10de:0x20b5", "0x20B510DE"] {
            assert_eq!(
                text.parse::<PciDeviceId>().unwrap().to_string(),
                "10de:20b5",
                "{text}"
            );
        }
        assert!("20b5".parse::<PciDeviceId>().is_err());
    }
}
