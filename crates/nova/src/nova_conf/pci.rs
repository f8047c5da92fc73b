//! Reads `[pci]` by the rules of Nova's PCI tracker.

use std::collections::{BTreeMap, BTreeSet};

use regex_lite::RegexBuilder;
use serde_json::Value;
use vgpuctl_core::model::{PciAddress, PciDeviceId, Problem, ResourceClass};

use super::oslo::{OsloOptionValue, beyond_limit};
use super::{NovaConfLocation, OsloConfig};

const MAX_SPECS: usize = 4096;
/// Parsed, JSON can take a hundred times its size.
const MAX_SETTING_BYTES: usize = 512 << 10;
/// Each address with patterns takes up to four times 16 KiB once it is compiled.
const MAX_PATTERN_SPECS: usize = 256;
const MAX_PATTERN_BYTES: usize = 1024;

pub struct NovaPciSettings {
    specs: Vec<PciDeviceSpec>,
    /// The value of `report_in_placement`.
    pub in_placement: bool,
    /// The value of `[filter_scheduler] pci_in_placement`.
    pub schedules_in_placement: bool,
    pub aliases: Vec<PciDeviceSpec>,
}

/// A `device_spec` or an `alias`.
pub struct PciDeviceSpec {
    tags: BTreeMap<String, String>,
    address: PciAddressPattern,
    pub location: NovaConfLocation,
}

enum PciAddressPattern {
    /// The domain, bus, slot and function. A part that is `None` matches any number.
    Glob([Option<u32>; 4]),
    Patterns(Vec<regex_lite::Regex>),
}

impl NovaPciSettings {
    pub(super) fn read(conf: &OsloConfig) -> Result<Self, Problem> {
        let flag = |section, key| {
            conf.last(&[(section, key)])
                .map_or(Ok(false), |setting| setting.flag())
        };
        let names = [
            ("pci", "device_spec"),
            ("pci", "passthrough_whitelist"),
            ("DEFAULT", "pci_passthrough_whitelist"),
        ];
        let pci = Self {
            specs: read_specs(&conf.all(&names))?,
            aliases: read_specs(&conf.all(&[("pci", "alias"), ("DEFAULT", "pci_alias")]))?,
            in_placement: flag("pci", "report_in_placement")?,
            schedules_in_placement: flag("filter_scheduler", "pci_in_placement")?,
        };
        if let Some(spec) = pci
            .specs
            .iter()
            .find(|spec| pci.in_placement && spec.tag("devname").is_some())
        {
            return Err(spec.location.fatal(
                "`devname` does not go with `report_in_placement`",
                "name that device by `address`",
            ));
        }
        let mut names = BTreeSet::new();
        for alias in &pci.aliases {
            if pci.schedules_in_placement && !names.insert(alias.tag("name")) {
                return Err(alias.location.fatal(
                    "this alias is given twice, which `pci_in_placement` forbids",
                    "keep one",
                ));
            }
        }
        Ok(pci)
    }

    /// Returns whether any `device_spec` has the tag, whatever its value.
    pub fn has_tag(&self, name: &str) -> bool {
        self.specs.iter().any(|spec| spec.tag(name).is_some())
    }

    /// Returns the first `device_spec` that matches the function. A spec that names a GPU alone
    /// takes in its VFs.
    pub fn spec_for(
        &self,
        function: PciAddress,
        gpu: PciAddress,
        id: PciDeviceId,
    ) -> Option<&PciDeviceSpec> {
        self.specs.iter().find(|spec| {
            let names_gpu =
                matches!(&spec.address, PciAddressPattern::Glob(parts) if *parts == address_parts(gpu).map(Some));
            spec.tag("devname").is_none()
                && spec.has_id(id)
                && (names_gpu || spec.address.matches(function))
        })
    }
}

fn read_specs(settings: &[OsloOptionValue]) -> Result<Vec<PciDeviceSpec>, Problem> {
    let mut specs = Vec::new();
    let mut with_patterns = 0;
    for OsloOptionValue { text, location } in settings {
        let over_limit =
            |cause: String| Err(beyond_limit(location, cause, "remove those of other hosts"));
        if text.len() > MAX_SETTING_BYTES {
            return over_limit(format!("this list has more than {MAX_SETTING_BYTES} bytes"));
        }
        let invalid = |cause| location.fatal(cause, "`vgpuctl nova config` shows the form");
        let values = match serde_json::from_str(text).map_err(|_| invalid("this is not JSON"))? {
            Value::Array(values) => values,
            value => vec![value],
        };
        for value in values {
            let Value::Object(tags) = value else {
                return Err(invalid("this is not a JSON object"));
            };
            let address = PciAddressPattern::parse(tags.get("address"))
                .ok_or_else(|| invalid("its `address` cannot be read"))?;
            with_patterns += usize::from(matches!(address, PciAddressPattern::Patterns(_)));
            let as_text = |(key, value): (String, Value)| match value {
                Value::Null => None,
                Value::String(text) => Some((key, text)),
                other => Some((key, other.to_string())),
            };
            specs.push(PciDeviceSpec {
                tags: tags.into_iter().filter_map(as_text).collect(),
                address,
                location: location.clone(),
            });
            if specs.len() > MAX_SPECS {
                return over_limit(format!("[pci] has more than {MAX_SPECS} entries"));
            } else if with_patterns > MAX_PATTERN_SPECS {
                return over_limit(format!(
                    "[pci] has more than {MAX_PATTERN_SPECS} addresses with patterns"
                ));
            }
        }
    }
    Ok(specs)
}

impl PciDeviceSpec {
    pub fn tag(&self, key: &str) -> Option<String> {
        self.tags.get(key).cloned()
    }

    pub fn has_id(&self, id: PciDeviceId) -> bool {
        let agrees = |key, actual: u32| {
            self.tag(key).is_none_or(|text| {
                hex_or_any(&text).is_some_and(|wanted| wanted.is_none_or(|wanted| wanted == actual))
            })
        };
        agrees("vendor_id", id.vendor.into()) && agrees("product_id", id.device.into())
    }

    pub fn class(&self, id: PciDeviceId) -> String {
        let named = self.tag("resource_class").filter(|name| !name.is_empty());
        match named.unwrap_or_else(|| format!("PCI_{:04x}_{:04x}", id.vendor, id.device)) {
            standard if ["PGPU", "PCI_DEVICE"].contains(&standard.to_uppercase().as_str()) => {
                standard.to_uppercase()
            }
            name => ResourceClass::nearest_valid(&name).to_string(),
        }
    }

    /// Returns whether libvirt moves the device to `vfio-pci` when a guest starts.
    pub fn is_managed(&self) -> bool {
        self.tag("managed").is_none_or(|text| {
            !["0", "f", "false", "off", "n", "no"].contains(&text.trim().to_lowercase().as_str())
        })
    }
}

fn address_parts(address: PciAddress) -> [u32; 4] {
    let (domain, bus, slot, function) = address.parts();
    [domain, bus.into(), slot.into(), function.into()]
}

/// Parses a hexadecimal number. The result is `Some(None)` for a wildcard, and `None` for bad text.
fn hex_or_any(text: &str) -> Option<Option<u32>> {
    match text.trim() {
        "" | "*" => Some(None),
        text => u32::from_str_radix(text.trim_start_matches("0x"), 16)
            .ok()
            .map(Some),
    }
}

impl PciAddressPattern {
    fn parse(value: Option<&Value>) -> Option<Self> {
        match value {
            None | Some(Value::Null) => Some(Self::Glob([None; 4])),
            Some(Value::String(text)) => {
                let (front, function) = text.split_once('.').unwrap_or((text, ""));
                let mut parts = front.rsplit(':');
                let mut next = || hex_or_any(parts.next().unwrap_or(""));
                let slot = next()?;
                let bus = next()?;
                let domain = next()?;
                if parts.next().is_some() {
                    return None;
                }
                Some(Self::Glob([domain, bus, slot, hex_or_any(function)?]))
            }
            Some(Value::Object(fields)) => {
                let compile = |key| {
                    let pattern = fields.get(key).map_or(Some(".*"), Value::as_str);
                    let pattern = pattern.filter(|pattern| pattern.len() <= MAX_PATTERN_BYTES)?;
                    RegexBuilder::new(&format!("^(?:{pattern})"))
                        .size_limit(16 << 10)
                        .build()
                        .ok()
                };
                ["domain", "bus", "slot", "function"]
                    .into_iter()
                    .map(compile)
                    .collect::<Option<_>>()
                    .map(Self::Patterns)
            }
            Some(_) => None,
        }
    }

    fn matches(&self, address: PciAddress) -> bool {
        match self {
            Self::Glob(parts) => parts
                .iter()
                .zip(address_parts(address))
                .all(|(part, actual)| part.is_none_or(|wanted| wanted == actual)),
            Self::Patterns(patterns) => {
                let text = address.to_string();
                patterns
                    .iter()
                    .zip(text.split([':', '.']))
                    .all(|(pattern, part)| pattern.is_match(part))
            }
        }
    }
}
