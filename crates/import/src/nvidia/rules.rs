//! Turns entries, of which a later one overrules an earlier, into definitions, of which the more specific wins.

use std::collections::BTreeMap;

use serde_json::{Value, json};
use vgpuctl_core::model::{NVIDIA_DRIVER, ObservedGpu, PciAddress, PciDeviceId};

use super::NvidiaImportFormat;
use super::entry::{NvidiaConfigEntry, NvidiaEntryDevices};
use crate::ConfigDraft;

/// The GPUs that a rule is for. A part that is `None` does not narrow them.
#[derive(Clone, Copy, Default, PartialEq)]
struct ImportRuleSelector {
    address: Option<PciAddress>,
    device_id: Option<PciDeviceId>,
    subsystem_id: Option<PciDeviceId>,
}

impl ImportRuleSelector {
    fn of_gpu(gpu: &ObservedGpu) -> Self {
        Self {
            address: Some(gpu.address),
            device_id: Some(gpu.id),
            subsystem_id: gpu.subsystem_id,
        }
    }

    fn covers(self, other: Self) -> bool {
        (self.address.is_none() || self.address == other.address)
            && (self.device_id.is_none() || self.device_id == other.device_id)
            && (self.subsystem_id.is_none() || self.subsystem_id == other.subsystem_id)
    }

    fn is_a_filter(self) -> bool {
        self.address.is_none() && self.device_id.is_some()
    }
}

/// One entry, for one of its targets.
#[derive(Clone)]
struct ImportedLayoutRule {
    target: ImportRuleSelector,
    devices: NvidiaEntryDevices,
    /// The name that messages call the entry by.
    origin: String,
}

/// The rules that a tool's entries come to, in the order in which they overrule one another.
pub struct ImportedLayoutRules<'a> {
    tool: NvidiaImportFormat,
    /// The host's GPUs, of every vendor and in the order of their addresses.
    gpus: &'a [ObservedGpu],
    /// No rule is before one that covers it, so the last that covers a GPU is also the most specific.
    rules: Vec<ImportedLayoutRule>,
}

impl<'a> ImportedLayoutRules<'a> {
    pub fn new(tool: NvidiaImportFormat, gpus: &'a [ObservedGpu]) -> Self {
        Self {
            tool,
            gpus,
            rules: Vec::new(),
        }
    }

    pub fn add(&mut self, entry: &NvidiaConfigEntry, origin: &str, draft: &mut ConfigDraft) {
        for target in self.targets(entry, origin, draft) {
            // NVIDIA's own default has two entries for one device id, as the A2 and the A16 share theirs.
            let is_for_another_card = |earlier: &ImportedLayoutRule| {
                target.is_a_filter()
                    && earlier.target == target
                    && earlier.devices.is_for_another_card_than(&entry.devices)
            };
            self.rules
                .retain(|earlier| !target.covers(earlier.target) || is_for_another_card(earlier));
            self.rules.push(ImportedLayoutRule {
                target,
                devices: entry.devices.clone(),
                origin: origin.to_owned(),
            });
        }
    }

    /// Drops every rule so far, since an entry that cannot be read may have been meant to overrule any of them.
    pub fn drop_all(&mut self, unreadable: &str, remedy: &str, draft: &mut ConfigDraft) {
        for rule in self.rules.drain(..) {
            draft.leave_out(
                &rule.origin,
                format!("{unreadable} may overrule it"),
                remedy,
            );
        }
    }

    fn targets(
        &self,
        entry: &NvidiaConfigEntry,
        origin: &str,
        draft: &mut ConfigDraft,
    ) -> Vec<ImportRuleSelector> {
        let mut filters: Vec<ImportRuleSelector> = Vec::new();
        for filter in &entry.filters {
            filters.push(ImportRuleSelector {
                address: None,
                device_id: Some(filter.device_id),
                subsystem_id: filter.subsystem_id,
            });
        }
        if filters.is_empty() {
            filters.push(ImportRuleSelector::default());
        }
        let Some(indexes) = &entry.indexes else {
            return filters;
        };
        let gpus = self.indexed_gpus();
        let mut targets = Vec::new();
        for index in indexes {
            let what = format!("GPU {index} of {origin}");
            let remedy = "import the file on the host that it is for";
            let index = usize::try_from(*index).ok();
            let Some(gpu) = index.and_then(|index| gpus.get(index)) else {
                let cause = "this host has no GPU of that index";
                if gpus.is_empty() {
                    draft.leave_out(&what, cause, remedy);
                } else {
                    draft.warn(format!("{what} is passed over: {cause}"), remedy);
                }
                continue;
            };
            let target = ImportRuleSelector::of_gpu(gpu);
            if !filters.iter().any(|filter| filter.covers(target)) {
                draft.warn(
                    format!("{origin} names {}, which its filter rules out", gpu.address),
                    "nothing to do",
                );
            } else if lacks_mig(gpu) && entry.devices == NvidiaEntryDevices::MigDisabled {
                continue;
            } else if lacks_mig(gpu) && self.tool == NvidiaImportFormat::MigParted {
                draft.leave_out(&what, format!("{} has no MIG", gpu.address), remedy);
            } else {
                targets.push(target);
            }
        }
        targets
    }

    /// Both tools count NVIDIA's GPUs from 0. Once the driver is loaded, mig-parted counts only those that it has.
    fn indexed_gpus(&self) -> Vec<&'a ObservedGpu> {
        let is_counted = |gpu: &&ObservedGpu| match self.tool {
            NvidiaImportFormat::MigParted if gpu.is_driver_loaded => {
                gpu.driver.as_deref() == Some(NVIDIA_DRIVER)
            }
            _ => true,
        };
        self.gpus
            .iter()
            .filter(|gpu| gpu.id.is_nvidia())
            .filter(is_counted)
            .collect()
    }

    pub fn write(mut self, draft: &mut ConfigDraft) {
        if self.tool == NvidiaImportFormat::VgpuDeviceManager {
            self.spell_out_every_gpu(draft);
        }
        let exceptions = self.exceptions(draft);
        for rule in &self.rules {
            if rule
                .target
                .address
                .is_some_and(|address| exceptions.contains_key(&address))
            {
                continue;
            }
            let mut fields = self.selector(rule);
            let mut remarks = Vec::new();
            match &rule.devices {
                NvidiaEntryDevices::MigDevices(counts) => fields["mig_devices"] = counts.clone(),
                NvidiaEntryDevices::Vgpus(counts) => fields["vgpus"] = counts.clone(),
                NvidiaEntryDevices::MigDisabled => {
                    fields["vgpus"] = json!({});
                    remarks.push(
                        "MIG mode is off. The GPU is kept free of vGPUs and VFs too.".to_owned(),
                    );
                }
            }
            draft.add_definition(&rule.origin, &fields, &remarks);
        }
        for (address, reason) in exceptions {
            let remark = format!("{} leaves this GPU as it is: {reason}.", self.tool.name());
            draft.add_definition(
                &address.to_string(),
                &json!({"pci_address": address, "unmanaged": true}),
                &[remark],
            );
        }
    }

    fn selector(&self, rule: &ImportedLayoutRule) -> Value {
        if let Some(address) = rule.target.address {
            return json!({"pci_address": address});
        }
        let mut matcher = json!({});
        if let Some(id) = rule.target.device_id {
            matcher["device_id"] = json!(id);
        }
        if let Some(id) = rule.target.subsystem_id {
            matcher["subsystem_id"] = json!(id);
        }
        if self.tool == NvidiaImportFormat::MigParted {
            // Under `devices: all`, mig-parted passes over a card without MIG, even one that a filter names.
            matcher["mig_capable"] = json!(true);
        } else if rule.target == ImportRuleSelector::default() {
            matcher["model"] = json!("*");
        } else if self
            .rules
            .iter()
            .filter(|other| other.target == rule.target)
            .count()
            > 1
        {
            matcher["offers"] = json!(rule.devices.first_type());
        }
        json!({"match": matcher})
    }

    /// Returns the GPUs of this host that a definition would change and the tool would not, each with the reason.
    fn exceptions(&self, draft: &mut ConfigDraft) -> BTreeMap<PciAddress, &'static str> {
        let mut exceptions = BTreeMap::new();
        for gpu in self.gpus {
            let Some(rule) = self
                .rules
                .iter()
                .rfind(|rule| rule.target.covers(ImportRuleSelector::of_gpu(gpu)))
            else {
                continue;
            };
            let is_mig_parted = self.tool == NvidiaImportFormat::MigParted;
            let serves_vgpus = !gpu.vfs.is_empty() || !gpu.vgpus.is_empty();
            if !gpu.can_be_partitioned() || is_mig_parted && (lacks_mig(gpu) || !gpu.id.is_nvidia())
            {
                continue;
            }
            if !gpu.id.is_nvidia() {
                exceptions.insert(gpu.address, "it is not NVIDIA's");
            } else if gpu.is_passed_through() && rule.target.address.is_none() {
                exceptions.insert(gpu.address, "it is passed through");
            } else if serves_vgpus
                && rule.devices == NvidiaEntryDevices::MigDisabled
                && !gpu.mig_mode
            {
                exceptions.insert(gpu.address, "its MIG mode is off, and it has VFs or vGPUs");
            } else if serves_vgpus && is_mig_parted {
                let message = format!(
                    "{} has VFs, which this file knows nothing of and this config would disable",
                    gpu.address
                );
                draft.warn(message, "use `vgpuctl import host` instead");
            }
        }
        exceptions
    }

    /// A `model` and a `device_id` that find one GPU are an error, so `devices: all` beside a filter has to name
    /// the other kinds of card.
    fn spell_out_every_gpu(&mut self, draft: &mut ConfigDraft) {
        let has_every = self
            .rules
            .first()
            .is_some_and(|rule| rule.target == ImportRuleSelector::default());
        let would_tie = |rule: &ImportedLayoutRule| {
            rule.target.is_a_filter() && rule.target.subsystem_id.is_none()
        };
        if !has_every || !self.rules.iter().any(would_tie) {
            return;
        }
        let every = self.rules.remove(0);
        for gpu in self.indexed_gpus().into_iter().rev() {
            let target = ImportRuleSelector {
                device_id: Some(gpu.id),
                ..ImportRuleSelector::default()
            };
            if !self.rules.iter().any(|rule| rule.target == target) {
                self.rules.insert(
                    0,
                    ImportedLayoutRule {
                        target,
                        ..every.clone()
                    },
                );
            }
        }
        draft.warn(
            format!(
                "{} is for every GPU, and is kept only for the kinds that this host has",
                every.origin
            ),
            "add a `match` for each other kind",
        );
    }
}

/// A GPU whose driver cannot be asked may well have MIG.
fn lacks_mig(gpu: &ObservedGpu) -> bool {
    gpu.catalogue
        .as_ref()
        .is_some_and(|catalogue| !catalogue.mig_capable)
}
