//! Refuses a new nova.conf fragment that, beside the operator's own files, would stop nova-compute.

use std::path::PathBuf;

use vgpuctl_agent::reconcile;
use vgpuctl_core::config::{Config, NovaRelease, NovaSettings};
use vgpuctl_core::model::{
    DeviceRef, DeviceUse, HostUsers, Problem, ProblemCode, ProblemKind, VfioNodes, VgpuInterface,
    listed,
};
use vgpuctl_host::Host;

use super::Told;
use crate::OfferedVgpus;
use crate::reading::{NovaConf, NovaConfSources};

const KEPT: &str = "Nova's files are left as they are";

pub struct Guard<'a> {
    pub host: &'a Host,
    pub config: &'a Config,
    pub settings: &'a NovaSettings,
    pub offers: &'a [OfferedVgpus],
    pub told: &'a Told,
    pub was_asked: bool,
}

fn who(found: &DeviceUse) -> String {
    found.doubt.clone().unwrap_or_else(|| {
        format!(
            "guest {} has it",
            listed(found.guests.iter().map(|guest| &guest.name))
        )
    })
}

impl Guard<'_> {
    /// Gives the warnings, if there is no reason to refuse.
    pub fn check(&self, new: &(PathBuf, &str), former: &[String]) -> Result<Vec<Problem>, Problem> {
        let (sources, usage) = (
            NovaConfSources::of_host(self.host),
            reconcile::claims(self.host, self.config),
        );
        let emptied = former.iter().map(|path| (self.host.root.path(path), ""));
        let replaced: Vec<_> = emptied.chain([new.clone()]).collect();
        let after = match NovaConf::load_with(&sources, self.settings.release, &replaced) {
            Err(problem) if problem.kind == ProblemKind::Difference => {
                return Err(Problem {
                    message: format!("{KEPT}: with the new ones, {}", problem.message),
                    ..problem.with_kind(ProblemKind::Invalid)
                });
            }
            other => other.ok(),
        };
        // With no release named, either way of reading it may be the one in force.
        let releases = self
            .settings
            .release
            .map_or(vec![None, Some(NovaRelease::OLDEST)], |release| {
                vec![Some(release)]
            });
        let mut before: Vec<NovaConf> = releases
            .iter()
            .filter_map(|release| NovaConf::load(&sources, *release).ok())
            .collect();
        if before.is_empty() {
            before.extend(NovaConf::load(
                &NovaConfSources::named(vec![new.0.clone()], Vec::new()),
                self.settings.release,
            ));
        }
        self.offers
            .iter()
            .try_for_each(|offer| self.keep_class(offer, &before, &usage))?;
        before
            .first()
            .zip(after)
            .map_or(Ok(Vec::new()), |(before, after)| {
                self.keep_other_gpus(before, &after, &usage)
            })
    }

    /// nova-compute does not start if a provider that has allocations is to change its class.
    fn keep_class(
        &self,
        offer: &OfferedVgpus,
        before: &[NovaConf],
        usage: &HostUsers,
    ) -> Result<(), Problem> {
        let class_in = |reading: &NovaConf| match offer.interface {
            VgpuInterface::Mdev => reading
                .mdevs
                .of_parent(offer.address)
                .map(|entry| entry.class.to_string()),
            VgpuInterface::Vfio => {
                let spec = offer.vgpus.iter().find_map(|vgpu| {
                    reading
                        .pci
                        .spec_for(vgpu.parent, offer.gpu, offer.device_id)
                });
                spec.filter(|_| reading.pci.in_placement)
                    .map(|spec| spec.class(offer.device_id))
            }
        };
        let told = self.told.providers.get(&offer.address);
        let olds: Vec<String> = told.map_or_else(
            || before.iter().filter_map(class_in).collect(),
            |told| vec![told.class.to_string()],
        );
        let is_named = self
            .settings
            .classes
            .iter()
            .any(|(type_ref, _)| offer.is_of(&type_ref.value));
        let old = olds.iter().find(|old| *old != offer.class.as_str());
        if old.is_none() && (is_named || !olds.is_empty()) {
            return Ok(());
        }
        let refs: Vec<_> = offer.vgpus.iter().flat_map(|vgpu| vgpu.refs()).collect();
        let found = usage.of_device(&refs, &VfioNodes::default(), false);
        // A new type has waited for `settle` already, or has had that waived.
        let is_past_settling =
            found.settling && told.is_some_and(|told| told.type_id != offer.type_id);
        let (change, keep) = match old {
            Some(old) => (
                format!(
                    "{} would go from the class {old} to {}",
                    offer.address, offer.class
                ),
                old.as_str(),
            ),
            None => (
                format!(
                    "{} would go to the class {} from one that is not known",
                    offer.address, offer.class
                ),
                "CLASS",
            ),
        };
        if found.is_busy(false) && !is_past_settling {
            let message = format!(
                "{KEPT}: {change}, and {}, which would stop nova-compute",
                who(&found)
            );
            let release = if olds.iter().any(|other| Some(other) != old) {
                "name the `release`, "
            } else {
                ""
            };
            let remedy = format!(
                "{release}keep the class with `classes` in [nova], as \"{}\" = \"{keep}\", or move the guest",
                offer.type_id
            );
            return Err(
                Problem::blocked(ProblemCode::NovaClassInUse, message, remedy)
                    .about(None, found.guests.into_iter().map(|guest| guest.name)),
            );
        }
        if old.is_some() && !self.was_asked && !self.config.settings.finish_blocked() {
            let message = format!("{change}, which the daemon does not tell Nova unasked");
            return Err(Problem::warning(
                ProblemCode::AwaitsApply,
                message,
                "run `vgpuctl apply`",
            ));
        }
        Ok(())
    }

    /// Our `enabled_mdev_types` replaces the operator's, which may serve a GPU that is not ours.
    fn keep_other_gpus(
        &self,
        before: &NovaConf,
        after: &NovaConf,
        usage: &HostUsers,
    ) -> Result<Vec<Problem>, Problem> {
        let (records, mut warnings) = (super::records(self.host)?, Vec::new());
        let is_ours = |address| {
            records.iter().any(|record| record.pci_address == address)
                || self.offers.iter().any(|offer| offer.gpu == address)
        };
        for gpu in vgpuctl_host::discover(self.host)?
            .iter()
            .filter(|gpu| !is_ours(gpu.address))
        {
            let type_in = |reading: &NovaConf, parent| {
                reading
                    .mdevs
                    .of_parent(parent)
                    .map(|entry| entry.type_id.clone())
            };
            let was_served = |parent| {
                before.mdevs.listed.contains_key(&format!("{parent}"))
                    || gpu.vgpus.iter().any(|live| live.parent == parent)
            };
            let parents = gpu.vfs.iter().map(|vf| vf.address).chain([gpu.address]);
            let dropped: Vec<_> = parents
                .filter(|parent| {
                    was_served(*parent)
                        && type_in(before, *parent)
                            .is_some_and(|old| Some(old) != type_in(after, *parent))
                })
                .collect();
            let refs: Vec<DeviceRef> = gpu
                .vgpus
                .iter()
                .filter(|live| dropped.contains(&live.parent))
                .map(|live| live.device_ref())
                .collect();
            let (found, remedy) = (
                usage.of_function(&refs, &VfioNodes::default()),
                format!("to keep it in Nova, give {} a definition", gpu.address),
            );
            let message = format!(
                "{} is not managed, and drops out of Nova's config",
                gpu.address
            );
            // `unmanage` means it.
            if found.is_busy(false)
                && !dropped
                    .iter()
                    .any(|parent| self.told.providers.contains_key(parent))
            {
                return Err(Problem::blocked(
                    ProblemCode::NovaDropsGpu,
                    format!("{KEPT}: with the new ones {message}, and {}", who(&found)),
                    remedy,
                ));
            }
            warnings.extend(
                (!dropped.is_empty())
                    .then(|| Problem::warning(ProblemCode::NovaDropsGpu, message, remedy)),
            );
        }
        Ok(warnings)
    }
}
