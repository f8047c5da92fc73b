//! `[devices]` and `[mdev_*]`, by the rules of Nova's libvirt driver.

use std::collections::BTreeMap;

use vgpuctl_core::config::NovaRelease;
use vgpuctl_core::model::{PciAddress, Problem, ResourceClass};

use super::oslo::{beyond_limit, shown};
use super::{At, Conf};

const MAX_TYPES: usize = 256;
/// A type is a directory in sysfs.
const MAX_TYPE_BYTES: usize = 255;
const MAX_ADDRESSES: usize = 16_384;

#[derive(Clone)]
pub struct Entry {
    pub type_id: String,
    pub class: ResourceClass,
    /// Of its address, or else of `enabled_mdev_types`.
    pub at: At,
}

#[derive(Default)]
pub struct Mdevs {
    /// By the address as it is written: one in upper case matches no device.
    pub listed: BTreeMap<String, Entry>,
    /// What every other parent gets.
    pub fallback: Option<Entry>,
    /// `max_instances`, by type.
    pub caps: BTreeMap<String, (u32, At)>,
    /// Releases before 29 would read this differently.
    pub release_matters: bool,
}

impl Mdevs {
    pub fn of_parent(&self, parent: PciAddress) -> Option<&Entry> {
        self.listed
            .get(&parent.to_string())
            .or(self.fallback.as_ref())
    }

    /// With no release named, as the newest does.
    pub(super) fn read(conf: &Conf, release: Option<NovaRelease>) -> Result<Self, Problem> {
        let Some(enabled) = conf.last(&[
            ("devices", "enabled_mdev_types"),
            ("devices", "enabled_vgpu_types"),
        ]) else {
            return Ok(Self::default());
        };
        let types = enabled.list();
        if types.len() > MAX_TYPES {
            let cause = format!("more than {MAX_TYPES} mdev types are enabled");
            return Err(beyond_limit(enabled.at, cause, "enable only those in use"));
        }
        if types.iter().any(|type_id| type_id.len() > MAX_TYPE_BYTES) {
            let cause = format!("an mdev type has a name of more than {MAX_TYPE_BYTES} bytes");
            return Err(beyond_limit(
                enabled.at,
                cause,
                "put commas between the types",
            ));
        }
        let is_old = release.is_some_and(|release| release < NovaRelease::HONOURS_A_LONE_TYPE);
        // Its `mdev_class` is not used for the inventory.
        let everywhere = |type_id: &str| Entry {
            type_id: shown(type_id),
            class: ResourceClass::like("VGPU"),
            at: enabled.at.clone(),
        };
        let mut mdevs = Self::default();
        for type_id in &types {
            let (section, old_section) = (format!("mdev_{type_id}"), format!("vgpu_{type_id}"));
            let addresses = conf.last(&[
                (&section, "device_addresses"),
                (&old_section, "device_addresses"),
            ]);
            let addresses = addresses.filter(|setting| !setting.list().is_empty());
            if is_old && (types.len() == 1 || addresses.is_none()) {
                return Ok(Self {
                    fallback: Some(everywhere(types[0])),
                    ..Self::default()
                });
            }
            let class = conf.last(&[(&section, "mdev_class")]).map(|setting| {
                let text = shown(&setting.text);
                let remedy = format!("write {}", ResourceClass::like(&text));
                text.parse()
                    .map_err(|cause: String| setting.at.fatal(cause, &remedy))
            });
            let class = class.transpose()?.unwrap_or(ResourceClass::like("VGPU"));
            if let Some(cap) = conf
                .last(&[(&section, "max_instances")])
                .filter(|cap| !is_old && !cap.text.is_empty())
            {
                let number = cap.text.parse().ok().filter(|number| *number > 0);
                let number = number.ok_or_else(|| {
                    cap.at
                        .fatal("`max_instances` is not a number above 0", "remove it")
                })?;
                mdevs.caps.insert((*type_id).to_owned(), (number, cap.at));
            }
            let Some(addresses) = addresses else {
                mdevs.fallback.get_or_insert_with(|| everywhere(type_id));
                mdevs.release_matters |= types.len() > 1;
                continue;
            };
            mdevs.release_matters |= types.len() == 1;
            for address in addresses.list() {
                if !is_address(address) {
                    let remedy = "write it as 0000:17:00.4; a comment needs a line of its own";
                    return Err(addresses
                        .at
                        .fatal(format!("{:?} is not a PCI address", shown(address)), remedy));
                }
                if mdevs.listed.len() == MAX_ADDRESSES {
                    let cause = format!("more than {MAX_ADDRESSES} addresses are listed");
                    return Err(beyond_limit(
                        &addresses.at,
                        cause,
                        "remove those of other hosts",
                    ));
                }
                let entry = Entry {
                    type_id: (*type_id).to_owned(),
                    class: class.clone(),
                    at: addresses.at.clone(),
                };
                if mdevs.listed.insert(address.to_owned(), entry).is_some() {
                    return Err(addresses.at.fatal(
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
    let fits = |(found, wanted): (u8, u8)| match wanted {
        b'x' => found.is_ascii_hexdigit(),
        b'o' => matches!(found, b'0'..=b'7'),
        _ => found == wanted,
    };
    text.len() == 12 && text.bytes().zip(*b"xxxx:xx:xx.o").all(fits)
}
