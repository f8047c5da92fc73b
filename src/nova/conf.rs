//! The part of nova.conf that tells nova-compute about our mdevs.

use std::collections::BTreeMap;

use super::{Offer, resource_class};
use crate::config::NovaRelease;
use crate::model::{Interface, Problem};

/// Before this release, Nova ignores the section of a type that is the only one enabled.
const HONOURS_A_LONE_TYPE: NovaRelease = NovaRelease(29);

/// With no release named, the text is right for every one. It is empty if there is no mdev.
pub fn nova_conf(offers: &[Offer], release: Option<NovaRelease>) -> (String, Vec<Problem>) {
    let mut problems = Vec::new();
    let mut by_type: BTreeMap<_, Vec<String>> = BTreeMap::new();
    for offer in offers {
        let address = offer.address;
        if offer.interface == Interface::Vfio {
            let message = format!("{address} uses vendor VFIO, and `nova config` covers only mdevs");
            problems.push(Problem::failed(
                "nova-unsupported",
                message,
                "list its VFs under `[pci] device_spec` with \"managed\": \"no\"",
            ));
        } else if address.parts().0 > 0xffff {
            let message = format!("Nova cannot name {address}, whose PCI domain has more than four digits");
            problems.push(Problem::failed("nova-unsupported", message, "move the card to another slot"));
        } else {
            // Only parents that have an mdev: every empty VF would add capacity that is not there.
            by_type.entry(&offer.type_id).or_default().push(address.to_string());
        }
    }
    if by_type.is_empty() {
        return (String::new(), problems);
    }
    let mut types: Vec<&str> = by_type.keys().map(|id| id.as_str()).collect();
    let section = |(id, addresses): (&&_, &Vec<String>)| {
        format!(
            "\n[mdev_{id}]\ndevice_addresses = {}\nmdev_class = {}\n",
            addresses.join(","),
            resource_class(id)
        )
    };
    let mut sections: String = by_type.iter().map(section).collect();
    if types.len() == 1 && release.is_none_or(|release| release < HONOURS_A_LONE_TYPE) {
        types.push("vgpuctl-unused");
        sections +=
            "\n# Before release 29, Nova reads these sections only if more than one type is enabled.\n";
        sections += "[mdev_vgpuctl-unused]\ndevice_addresses = ffff:ff:1f.7\n";
    }
    (format!("[devices]\nenabled_mdev_types = {}\n{sections}", types.join(",")), problems)
}
