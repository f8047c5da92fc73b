//! Compares the host's libvirt and QEMU with what vendor VFIO needs of them.

use vgpuctl_core::config::NovaSettings;
use vgpuctl_core::model::{Problem, ProblemCode, VgpuInterface};
use vgpuctl_host::{Host, libvirt};

use crate::NovaProviderVgpus;
use crate::nova_conf::{NovaConf, NovaConfSources};

pub fn compare(
    host: &Host,
    nova_conf: &NovaConf,
    offers: &[NovaProviderVgpus],
    settings: &NovaSettings,
) -> Vec<Problem> {
    if offers
        .iter()
        .all(|offer| offer.interface != VgpuInterface::Vfio)
    {
        return Vec::new();
    }
    let remedy =
        "upgrade it; if only live migration needs that, taking `live_migratable` out does too";
    let shortfalls = libvirt::versions(host)
        .shortfalls(settings.live_migratable || has_live_migration_tag(nova_conf));
    shortfalls
        .into_iter()
        .map(|message| Problem::difference(ProblemCode::LibvirtTooOld, message, remedy))
        .collect()
}

/// Returns whether `[nova]`, or Nova's own config where that can be read, has `live_migratable`.
pub fn is_live_migratable(host: &Host, settings: Option<&NovaSettings>) -> bool {
    if settings.is_some_and(|settings| settings.live_migratable) {
        return true;
    }
    let release = settings.and_then(|settings| settings.release);
    NovaConf::load(&NovaConfSources::of_host(host), release)
        .is_ok_and(|nova_conf| has_live_migration_tag(&nova_conf))
}

fn has_live_migration_tag(nova_conf: &NovaConf) -> bool {
    nova_conf.pci.has_tag("live_migratable")
}
