//! Refuses a new nova.conf fragment that, beside the operator's own files, would stop nova-compute.

use std::path::PathBuf;

use vgpuctl_agent::reconcile;
use vgpuctl_core::config::{Config, NovaRelease, NovaSettings};
use vgpuctl_core::model::{
    DeviceRef, DeviceUse, HostDeviceUsers, Problem, ProblemCode, ProblemKind, VfioNodes,
    VgpuInterface, comma_separated,
};
use vgpuctl_host::Host;

use super::NovaFilesRecord;
use crate::NovaProviderVgpus;
use crate::nova_conf::{NovaConf, NovaConfSources};

const FILES_UNCHANGED: &str = "Nova's files are left as they are";

/// Checks that a new nova.conf fragment is safe to install.
pub struct NovaConfSafetyCheck<'a> {
    pub host: &'a Host,
    pub config: &'a Config,
    pub settings: &'a NovaSettings,
    pub offers: &'a [NovaProviderVgpus],
    pub files_record: &'a NovaFilesRecord,
    /// An operator asked for this run, and the daemon did not start it by itself.
    pub was_asked: bool,
}

/// Says, for a message, which guests have a device, or why that is not known.
fn describe_users(device_use: &DeviceUse) -> String {
    device_use
        .busy_reason
        .clone()
        .unwrap_or_else(|| format!("guest {} has it", comma_separated(&device_use.guests)))
}

impl NovaConfSafetyCheck<'_> {
    /// Returns the warnings, if there is no reason to refuse. `former` are files that are to be
    /// deleted.
    pub fn check(&self, new: &(PathBuf, &str), former: &[String]) -> Result<Vec<Problem>, Problem> {
        let sources = NovaConfSources::of_host(self.host);
        let usage = reconcile::claims(self.host, self.config);
        let emptied = former.iter().map(|path| (self.host.root.path(path), ""));
        let replaced: Vec<_> = emptied.chain([new.clone()]).collect();
        let after = match NovaConf::load_with(&sources, self.settings.release, &replaced) {
            Err(problem) if problem.kind == ProblemKind::Difference => {
                return Err(Problem {
                    message: format!("{FILES_UNCHANGED}: with the new ones, {}", problem.message),
                    ..problem.with_kind(ProblemKind::Invalid)
                });
            }
            other => other.ok(),
        };
        // If no release is named, either way of reading the config may be the one in force.
        let releases = match self.settings.release {
            None => vec![None, Some(NovaRelease::OLDEST)],
            named => vec![named],
        };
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
        for offer in self.offers {
            self.check_class_change(offer, &before, &usage)?;
        }
        match before.first().zip(after) {
            Some((before, after)) => self.check_unmanaged_gpus(before, &after, &usage),
            None => Ok(Vec::new()),
        }
    }

    /// nova-compute does not start if a provider that has allocations is to change its class.
    fn check_class_change(
        &self,
        offer: &NovaProviderVgpus,
        before: &[NovaConf],
        usage: &HostDeviceUsers,
    ) -> Result<(), Problem> {
        let class_in = |nova_conf: &NovaConf| match offer.interface {
            VgpuInterface::Mdev => nova_conf
                .mdevs
                .of_parent(offer.address)
                .map(|entry| entry.class.to_string()),
            _ if !nova_conf.pci.in_placement => None,
            VgpuInterface::Vfio | VgpuInterface::PlainVf => offer
                .functions()
                .find_map(|function| nova_conf.pci.spec_for(function, offer.gpu, offer.device_id))
                .map(|spec| spec.class(offer.device_id)),
        };
        let recorded = self.files_record.providers.get(&offer.address);
        let old_classes: Vec<String> = match recorded {
            Some(provider) => vec![provider.class.to_string()],
            None => before.iter().filter_map(class_in).collect(),
        };
        let is_named = self
            .settings
            .classes
            .iter()
            .any(|(type_ref, _)| offer.is_of(&type_ref.value));
        let old = old_classes.iter().find(|old| *old != offer.class.as_str());
        if old.is_none() && (is_named || !old_classes.is_empty()) {
            return Ok(());
        }
        let mut refs: Vec<_> = offer.vgpus.iter().flat_map(|vgpu| vgpu.refs()).collect();
        refs.extend(offer.whole_gpu.map(|_| DeviceRef::Pci(offer.gpu)));
        let device_use = usage.of_device(&refs, &VfioNodes::default(), false);
        // A new type has waited for `settle` already, or has had that waived.
        let is_past_settling = device_use.settling
            && recorded.is_some_and(|provider| provider.type_id != offer.type_id);
        let NovaProviderVgpus { address, class, .. } = offer;
        let change = match old {
            Some(old) => format!("{address} would go from the class {old} to {class}"),
            None => format!("{address} would go to the class {class} from one that is not known"),
        };
        let class_to_keep = old.map_or("CLASS", String::as_str);
        if device_use.is_busy(false) && !is_past_settling {
            let message = format!(
                "{FILES_UNCHANGED}: {change}, and {}, which would stop nova-compute",
                describe_users(&device_use)
            );
            let release = if old_classes.iter().any(|other| Some(other) != old) {
                "name the `release`, "
            } else {
                ""
            };
            let remedy = format!(
                "{release}keep the class with `classes` in [nova], as \"{}\" = \"{class_to_keep}\", or move the guest",
                offer.type_id
            );
            return Err(
                Problem::blocked(ProblemCode::NovaClassInUse, message, remedy)
                    .about(None, device_use.guests.into_iter().map(|guest| guest.name)),
            );
        }
        if old.is_some() && !self.was_asked && !self.config.settings.finish_blocked() {
            let message = format!("{change}, which the daemon does not tell Nova by itself");
            return Err(Problem::warning(
                ProblemCode::AwaitsApply,
                message,
                "run `vgpuctl apply`",
            ));
        }
        Ok(())
    }

    /// Our `enabled_mdev_types` replaces the operator's, which may serve a GPU that is not ours.
    fn check_unmanaged_gpus(
        &self,
        before: &NovaConf,
        after: &NovaConf,
        usage: &HostDeviceUsers,
    ) -> Result<Vec<Problem>, Problem> {
        let records = super::records(self.host)?;
        let mut warnings = Vec::new();
        let is_ours = |address| {
            records.iter().any(|record| record.pci_address == address)
                || self.offers.iter().any(|offer| offer.gpu == address)
        };
        for gpu in vgpuctl_host::discover(self.host)?
            .iter()
            .filter(|gpu| !is_ours(gpu.address))
        {
            let type_in = |nova_conf: &NovaConf, parent| {
                nova_conf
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
            let device_use = usage.of_function(&refs, &VfioNodes::default());
            let remedy = format!("to keep it in Nova, give {} a definition", gpu.address);
            let message = format!(
                "{} is not managed, and drops out of Nova's config",
                gpu.address
            );
            // A GPU that was in our files has left them through `unmanage`, which is deliberate.
            if device_use.is_busy(false)
                && !dropped
                    .iter()
                    .any(|parent| self.files_record.providers.contains_key(parent))
            {
                return Err(Problem::blocked(
                    ProblemCode::NovaDropsGpu,
                    format!(
                        "{FILES_UNCHANGED}: with the new ones {message}, and {}",
                        describe_users(&device_use)
                    ),
                    remedy,
                ));
            }
            if !dropped.is_empty() {
                warnings.push(Problem::warning(ProblemCode::NovaDropsGpu, message, remedy));
            }
        }
        Ok(warnings)
    }
}
