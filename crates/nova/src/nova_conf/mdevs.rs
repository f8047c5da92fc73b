//! Reads `[devices]` and `[mdev_*]` by the rules of Nova's libvirt driver.

use std::collections::BTreeMap;

use vgpuctl_core::config::NovaRelease;
use vgpuctl_core::model::{PciAddress, Problem, ResourceClass};

use super::oslo::{beyond_limit, first_line};
use super::{NovaConfLocation, OsloConfig};

const MAX_TYPES: usize = 256;
/// A type is a directory in sysfs.
const MAX_TYPE_BYTES: usize = 255;
const MAX_ADDRESSES: usize = 16_384;

/// The mdev type and the resource class that nova.conf gives a parent.
#[derive(Clone)]
pub struct NovaMdevParentSetting {
    pub type_id: String,
    pub class: ResourceClass,
    /// The line that lists the parent's address, or else that of `enabled_mdev_types`.
    pub location: NovaConfLocation,
}

#[derive(Default)]
pub struct NovaMdevSettings {
    /// The parents by their address as it is written. An address in upper case matches no device.
    pub listed: BTreeMap<String, NovaMdevParentSetting>,
    /// The type and class that every other parent gets.
    pub fallback: Option<NovaMdevParentSetting>,
    /// The value of `max_instances` for each type, with its line.
    pub max_instances: BTreeMap<String, (u32, NovaConfLocation)>,
    /// Releases before 29 would read these settings differently.
    pub release_matters: bool,
}

impl NovaMdevSettings {
    pub fn of_parent(&self, parent: PciAddress) -> Option<&NovaMdevParentSetting> {
        self.listed
            .get(&parent.to_string())
            .or(self.fallback.as_ref())
    }

    /// Reads the settings as `release` does, or as the newest release does if none is named.
    pub(super) fn read(conf: &OsloConfig, release: Option<NovaRelease>) -> Result<Self, Problem> {
        let Some(enabled) = conf.last(&[
            ("devices", "enabled_mdev_types"),
            ("devices", "enabled_vgpu_types"),
        ]) else {
            return Ok(Self::default());
        };
        let types = enabled.list();
        if types.len() > MAX_TYPES {
            let cause = format!("more than {MAX_TYPES} mdev types are enabled");
            return Err(beyond_limit(
                enabled.location,
                cause,
                "enable only those in use",
            ));
        }
        if types.iter().any(|type_id| type_id.len() > MAX_TYPE_BYTES) {
            let cause = format!("an mdev type has a name of more than {MAX_TYPE_BYTES} bytes");
            return Err(beyond_limit(
                enabled.location,
                cause,
                "put commas between the types",
            ));
        }
        let is_old = release.is_some_and(|release| release < NovaRelease::HONOURS_A_LONE_TYPE);
        // Nova does not use the `mdev_class` of a type without addresses for the inventory.
        let fallback_for = |type_id: &str| NovaMdevParentSetting {
            type_id: first_line(type_id),
            class: ResourceClass::nearest_valid("VGPU"),
            location: enabled.location.clone(),
        };
        let mut mdevs = Self::default();
        for type_id in &types {
            let section = format!("mdev_{type_id}");
            let old_section = format!("vgpu_{type_id}");
            let addresses = conf.last(&[
                (&section, "device_addresses"),
                (&old_section, "device_addresses"),
            ]);
            let addresses = addresses.filter(|setting| !setting.list().is_empty());
            if is_old && (types.len() == 1 || addresses.is_none()) {
                return Ok(Self {
                    fallback: Some(fallback_for(types[0])),
                    ..Self::default()
                });
            }
            let class = conf.last(&[(&section, "mdev_class")]).map(|setting| {
                let text = first_line(&setting.text);
                let remedy = format!("write {}", ResourceClass::nearest_valid(&text));
                text.parse()
                    .map_err(|cause: String| setting.location.fatal(cause, &remedy))
            });
            let class = class
                .transpose()?
                .unwrap_or(ResourceClass::nearest_valid("VGPU"));
            if let Some(limit) = conf
                .last(&[(&section, "max_instances")])
                .filter(|limit| !is_old && !limit.text.is_empty())
            {
                let number = limit.text.parse().ok().filter(|number| *number > 0);
                let number = number.ok_or_else(|| {
                    limit
                        .location
                        .fatal("`max_instances` is not a number above 0", "remove it")
                })?;
                mdevs
                    .max_instances
                    .insert((*type_id).to_owned(), (number, limit.location));
            }
            let Some(addresses) = addresses else {
                mdevs.fallback.get_or_insert_with(|| fallback_for(type_id));
                mdevs.release_matters |= types.len() > 1;
                continue;
            };
            mdevs.release_matters |= types.len() == 1;
            for address in addresses.list() {
                if !is_address(address) {
                    let remedy = "write it as 0000:17:00.4; a comment needs a line of its own";
                    return Err(addresses.location.fatal(
                        format!("{:?} is not a PCI address", first_line(address)),
                        remedy,
                    ));
                }
                if mdevs.listed.len() == MAX_ADDRESSES {
                    let cause = format!("more than {MAX_ADDRESSES} addresses are listed");
                    return Err(beyond_limit(
                        &addresses.location,
                        cause,
                        "remove those of other hosts",
                    ));
                }
                let entry = NovaMdevParentSetting {
                    type_id: (*type_id).to_owned(),
                    class: class.clone(),
                    location: addresses.location.clone(),
                };
                if mdevs.listed.insert(address.to_owned(), entry).is_some() {
                    return Err(addresses.location.fatal(
                        format!("{address} is listed twice"),
                        "give each address one type",
                    ));
                }
            }
        }
        Ok(mdevs)
    }
}

fn is_address(text: &str) -> bool {
    let fits = |(actual, wanted): (u8, u8)| match wanted {
        b'x' => actual.is_ascii_hexdigit(),
        b'o' => matches!(actual, b'0'..=b'7'),
        _ => actual == wanted,
    };
    text.len() == 12 && text.bytes().zip(*b"xxxx:xx:xx.o").all(fits)
}
