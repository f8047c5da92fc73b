//! The host against nova-compute's config files.

use std::collections::{BTreeMap, BTreeSet};
use std::path::PathBuf;

use vgpuctl_agent::reconcile::RunReport;
use vgpuctl_core::config::NovaSettings;
use vgpuctl_core::model::{Gpu, PciAddress, Problem, ProblemCode, VgpuInterface, listed};
use vgpuctl_host::{Host, definitions};

use super::managed;
use crate::conf::PLACEHOLDER_ADDRESS;
use crate::reading::{NovaConf, RELEASE_MATTERS, Spec};
use crate::{NovaConfSources, OfferedVgpus};

/// The files that were read, and what was found.
pub fn compare_conf(
    host: &Host,
    report: &RunReport,
    offers: &[OfferedVgpus],
    sources: &NovaConfSources,
    settings: &NovaSettings,
) -> (Vec<PathBuf>, Vec<Problem>) {
    let reading = match NovaConf::load(sources, settings.release) {
        Ok(reading) => reading,
        Err(problem) => return (Vec::new(), vec![problem]),
    };
    let cure = match &settings.config_file {
        None => {
            "replace this part of nova.conf with what `vgpuctl nova config` prints, and restart nova-compute"
                .to_owned()
        }
        Some(own) if reading.files.contains(&host.root.path(own)) => {
            format!("run `vgpuctl apply`, and remove from Nova's other files whatever overrides {own}")
        }
        Some(own) => format!("run `vgpuctl apply`, and have nova-compute read {own}, which it does not now"),
    };
    let mut comparison = Comparison {
        reading: &reading,
        offers,
        cure,
        found: BTreeMap::new(),
    };
    for offer in offers {
        match offer.interface {
            VgpuInterface::Mdev => comparison.mdev_offer(offer),
            VgpuInterface::Vfio => comparison.pci_offer(offer),
        }
    }
    managed(report).for_each(|gpu| comparison.spare_parents(gpu, &report.observed.cordoned));
    let mut problems = comparison.problems();
    problems.extend(absent_addresses(host, &reading, offers));
    if reading.mdevs.release_matters && settings.release.is_none() {
        let message = RELEASE_MATTERS;
        problems.push(Problem::warning(
            ProblemCode::NovaReleaseMatters,
            message,
            "name the release, with `release` in [nova]",
        ));
    }
    problems.extend(inactive_definitions(host));
    problems.extend(super::versions::compare(host, &reading, offers, settings));
    (reading.files, problems)
}

struct Comparison<'a> {
    reading: &'a NovaConf,
    offers: &'a [OfferedVgpus],
    cure: String,
    /// The addresses of which the same is to be said, by the code, what is said, and the remedy.
    found: BTreeMap<(ProblemCode, String, String), Vec<PciAddress>>,
}

impl Comparison<'_> {
    fn note(
        &mut self,
        address: PciAddress,
        code: ProblemCode,
        what: String,
        remedy: Option<String>,
    ) {
        self.found
            .entry((code, what, remedy.unwrap_or_else(|| self.cure.clone())))
            .or_default()
            .push(address);
    }

    fn problems(self) -> Vec<Problem> {
        let problem = |((code, what, remedy), addresses): (
            (ProblemCode, String, String),
            Vec<PciAddress>,
        )| {
            Problem::difference(code, format!("{}: {what}", listed(addresses)), remedy)
        };
        let mut problems: Vec<Problem> = self.found.into_iter().map(problem).collect();
        problems.sort_by_key(|problem| problem.code.name());
        problems
    }

    fn unlisted(&mut self, address: PciAddress, offer: &OfferedVgpus) {
        let is_upper = self
            .reading
            .mdevs
            .listed
            .contains_key(&address.to_string().to_uppercase());
        let why = if is_upper && offer.interface == VgpuInterface::Mdev {
            ": its address is there in upper case, which matches nothing"
        } else {
            ""
        };
        self.note(
            address,
            ProblemCode::NovaConfUnlisted,
            format!("Nova is not told of this {}{why}", offer.type_id),
            None,
        );
    }

    fn wrong_class(
        &mut self,
        address: PciAddress,
        offer: &OfferedVgpus,
        class: &str,
        at: impl std::fmt::Display,
    ) {
        let what = format!(
            "Nova gives it the class {class} ({at}), and vgpuctl {}",
            offer.class
        );
        let remedy = format!(
            "if flavors use that, put \"{}\" = \"{class}\" in `classes` under [nova]; or else {}",
            offer.type_id, self.cure
        );
        self.note(address, ProblemCode::NovaConfClass, what, Some(remedy));
    }

    fn mdev_offer(&mut self, offer: &OfferedVgpus) {
        let (address, mdevs) = (offer.address, &self.reading.mdevs);
        let Some(entry) = mdevs.of_parent(address) else {
            return self.unlisted(address, offer);
        };
        if entry.type_id != offer.type_id.as_str() {
            let what = format!(
                "Nova looks for {} ({}), and the vGPU is {}",
                entry.type_id, entry.at, offer.type_id
            );
            return self.note(address, ProblemCode::NovaConfType, what, None);
        }
        if entry.class != offer.class {
            self.wrong_class(address, offer, entry.class.as_str(), &entry.at);
        }
        let total: u32 = self
            .offers
            .iter()
            .filter(|other| other.type_id == offer.type_id)
            .map(|other| other.total)
            .sum();
        if let Some((cap, at)) = mdevs
            .caps
            .get(&entry.type_id)
            .filter(|(cap, _)| *cap < total)
        {
            let what = format!(
                "`max_instances` is {cap} ({at}) and the host offers {total}, so Nova drops whole providers"
            );
            self.note(
                address,
                ProblemCode::NovaConfTotal,
                what,
                Some("remove `max_instances`".into()),
            );
        }
    }

    fn pci_offer(&mut self, offer: &OfferedVgpus) {
        let (pci, gpu, id) = (&self.reading.pci, offer.gpu, offer.device_id);
        for vf in offer.vgpus.iter().map(|vgpu| vgpu.parent) {
            let Some(spec) = pci.spec_for(vf, gpu, id) else {
                self.unlisted(vf, offer);
                continue;
            };
            if spec.class(id) != offer.class.as_str() {
                self.wrong_class(vf, offer, &spec.class(id), &spec.at);
            }
            if spec.is_managed() {
                let what = "its `device_spec` lacks \"managed\": \"no\", so libvirt would take it from NVIDIA's driver";
                self.note(vf, ProblemCode::NovaConfPci, what.into(), None);
            }
        }
        let by_class = |alias: &&Spec| is_alias_of(alias, offer);
        let lacks = [
            (!pci.in_placement)
                .then_some("`report_in_placement` is off, so Placement is not told of its vGPUs"),
            (!pci.aliases.iter().any(|alias| by_class(&alias))).then_some("no `alias` leads to its vGPUs"),
            (!pci.schedules_in_placement
                && pci.aliases.iter().filter(by_class).any(|alias| alias.tag("product_id").is_none()))
            .then_some(
                "its `alias` goes by class, which Nova refuses without `[filter_scheduler] pci_in_placement`",
            ),
            (pci.in_placement && pci.spec_for(gpu, gpu, id).is_some()).then_some(
                "a `device_spec` matches the GPU as well as its VFs, so nova-compute cannot start",
            ),
        ];
        lacks
            .into_iter()
            .flatten()
            .for_each(|what| self.note(gpu, ProblemCode::NovaConfPci, what.into(), None));
    }

    /// Parents with no vGPU of ours, on which Nova counts room.
    fn spare_parents(&mut self, gpu: &Gpu, cordoned: &BTreeSet<PciAddress>) {
        let NovaConf { mdevs, pci, .. } = self.reading;
        let own = (!gpu.available.is_empty()).then_some(gpu.address);
        for parent in gpu.vfs.iter().map(|vf| vf.address).chain(own) {
            if self
                .offers
                .iter()
                .flat_map(|offer| &offer.vgpus)
                .any(|vgpu| vgpu.parent == parent)
            {
                continue;
            }
            let is_offered = |type_id: &str| {
                gpu.catalogue
                    .iter()
                    .flat_map(|c| &c.types)
                    .any(|kind| kind.id.as_str() == type_id)
            };
            let at = match gpu.interface {
                VgpuInterface::Mdev => mdevs
                    .of_parent(parent)
                    .filter(|entry| is_offered(&entry.type_id))
                    .map(|entry| &entry.at),
                VgpuInterface::Vfio => pci
                    .spec_for(parent, gpu.address, gpu.id)
                    .map(|spec| &spec.at),
            };
            let what = match (at, gpu.vgpus.iter().any(|live| live.parent == parent)) {
                (Some(at), _) if cordoned.contains(&parent) || cordoned.contains(&gpu.address) => {
                    format!("it is cordoned, and Nova is still told of it ({at})")
                }
                (Some(at), false) => {
                    format!("there is no vGPU, and Nova may count room for one ({at})")
                }
                // A GPU that Nova cannot be told of has been reported as that.
                _ => continue,
            };
            self.note(parent, ProblemCode::NovaConfExtra, what, None);
        }
    }
}

fn is_alias_of(alias: &Spec, offer: &OfferedVgpus) -> bool {
    match alias.tag("resource_class") {
        Some(_) => alias.class(offer.device_id) == offer.class.as_str(),
        None => alias.tag("product_id").is_some() && alias.has_id(offer.device_id),
    }
}

/// Nova says nothing of them. One file may serve many hosts, so they are no difference.
fn absent_addresses(host: &Host, reading: &NovaConf, offers: &[OfferedVgpus]) -> Option<Problem> {
    let is_known = |address: PciAddress| {
        host.device_at(address).is_some() || offers.iter().any(|offer| offer.address == address)
    };
    let addresses = reading
        .mdevs
        .listed
        .keys()
        .filter(|text| *text != PLACEHOLDER_ADDRESS && !text.parse().is_ok_and(is_known));
    let message = Some(listed(addresses)).filter(|list| !list.is_empty())?
        + ": Nova is told of a device that is not there";
    Some(Problem::warning(
        ProblemCode::NovaConfExtra,
        message,
        "remove it, unless it is for other hosts",
    ))
}

fn inactive_definitions(host: &Host) -> Vec<Problem> {
    let defined = definitions::read_all(&host.root).defined;
    let inactive = defined
        .iter()
        .filter(|found| !found.aside && !host.has_mdev(found.parent, found.uuid));
    let problems = inactive.map(|found| {
        let message = format!(
            "the mdev {} on {} is defined and does not exist: Nova counts it, and from release 30 cannot start unless it can",
            found.uuid, found.parent
        );
        let remedy = format!("run `vgpuctl apply`, or `mdevctl undefine -u {}` if it is none of vgpuctl's", found.uuid);
        Problem::difference(ProblemCode::NovaInactiveMdev, message, remedy)
    });
    problems.collect()
}
