//! The host's libvirt and QEMU against what vendor VFIO needs of them.

use crate::config::NovaSettings;
use crate::host::{Host, libvirt};
use crate::model::{Interface, Problem};
use crate::nova::Offer;
use crate::nova::reading::{Reading, Sources};

pub fn compare(host: &Host, reading: &Reading, offers: &[Offer], settings: &NovaSettings) -> Vec<Problem> {
    if offers.iter().all(|offer| offer.interface != Interface::Vfio) {
        return Vec::new();
    }
    let remedy = "upgrade it; if only live migration needs that, taking `live_migratable` out does too";
    let shortfalls =
        libvirt::versions(host).shortfalls(settings.live_migratable || has_live_migration_tag(reading));
    shortfalls.into_iter().map(|message| Problem::difference("libvirt-too-old", message, remedy)).collect()
}

/// Whether `[nova]`, or Nova's own config where that can be read, has `live_migratable`.
pub fn is_live_migratable(host: &Host, settings: Option<&NovaSettings>) -> bool {
    if settings.is_some_and(|settings| settings.live_migratable) {
        return true;
    }
    let release = settings.and_then(|settings| settings.release);
    Reading::load(&Sources::of_host(host), release).is_ok_and(|reading| has_live_migration_tag(&reading))
}

fn has_live_migration_tag(reading: &Reading) -> bool {
    reading.pci.has_tag("live_migratable")
}
