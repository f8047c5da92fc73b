//! The host's libvirt and QEMU against what vendor VFIO needs of them.

use crate::config::NovaSettings;
use crate::host::{Host, libvirt};
use crate::model::{Interface, Problem};
use crate::nova::Offer;
use crate::nova::reading::Reading;

pub fn compare(host: &Host, reading: &Reading, offers: &[Offer], settings: &NovaSettings) -> Vec<Problem> {
    if offers.iter().all(|offer| offer.interface != Interface::Vfio) {
        return Vec::new();
    }
    let is_live_migratable = settings.live_migratable || reading.pci.has_tag("live_migratable");
    let remedy = "upgrade it; if only live migration needs that, taking `live_migratable` out does too";
    let shortfalls = libvirt::versions(host).shortfalls(is_live_migratable);
    shortfalls.into_iter().map(|message| Problem::difference("libvirt-too-old", message, remedy)).collect()
}
