//! Flavors that ask for our vGPUs.

use std::collections::BTreeMap;

use serde::Serialize;
use serde_json::json;
use vgpuctl_core::config::{FlavorSettings, NovaSettings};
use vgpuctl_core::model::{Problem, ProblemCode, VgpuInterface, without_brand};

use crate::offer::{OfferedVgpus, type_trait};

/// The fields are arguments of `openstack.cloud.compute_flavor`.
#[derive(Serialize)]
pub struct Flavor {
    name: String,
    ram: u32,
    vcpus: u32,
    disk: u32,
    extra_specs: BTreeMap<String, String>,
}

/// For each type on offer, those that the config has for it, or else one.
pub fn flavors(offers: &[OfferedVgpus], settings: &NovaSettings) -> (Vec<Flavor>, Vec<Problem>) {
    let (mut flavors, mut problems) = (Vec::<Flavor>::new(), Vec::new());
    let by_type: BTreeMap<_, _> = offers.iter().map(|offer| (&offer.type_id, offer)).collect();
    for offer in by_type.into_values() {
        let entries = settings
            .flavors
            .iter()
            .filter(|(type_ref, _)| offer.is_of(&type_ref.value));
        let mut entries: Vec<_> = entries
            .map(|(type_ref, own)| (Some(&type_ref.place), own))
            .collect();
        if entries.is_empty() {
            entries.push((None, &settings.flavor_defaults));
        }
        for (place, own) in entries {
            let flavor = flavor(offer, own, &settings.flavor_defaults);
            if flavors.iter().any(|other| other.name == flavor.name) {
                let message = format!("two flavors would be called {:?}", flavor.name);
                let mut problem = Problem::invalid(
                    ProblemCode::Conflict,
                    message,
                    "give each a `name` of its own",
                );
                problem
                    .places
                    .extend(own.name.as_ref().map(|name| &name.place).or(place).cloned());
                problems.push(problem);
            } else {
                flavors.push(flavor);
            }
        }
        if offer.shares_class && settings.provider_config_file.is_none() {
            let message = format!(
                "{} shares the class {}, so its flavor requires a trait",
                offer.type_name, offer.class
            );
            let remedy = "set `provider_config_file` in [nova], or install what `vgpuctl nova provider-config` prints";
            problems.push(Problem::warning(
                ProblemCode::NovaNeedsTraits,
                message,
                remedy,
            ));
        }
    }
    (flavors, problems)
}

fn flavor(offer: &OfferedVgpus, own: &FlavorSettings, defaults: &FlavorSettings) -> Flavor {
    let mut extra_specs = BTreeMap::new();
    match offer.interface {
        VgpuInterface::Vfio => {
            _ = extra_specs.insert(
                "pci_passthrough:alias".to_owned(),
                format!("{}:1", offer.type_id),
            )
        }
        VgpuInterface::Mdev => {
            extra_specs.insert(format!("resources:{}", offer.class), "1".to_owned());
            let required = (
                format!("trait:{}", type_trait(&offer.type_id)),
                "required".to_owned(),
            );
            extra_specs.extend(offer.shares_class.then_some(required));
        }
    }
    extra_specs.extend(
        defaults
            .extra_specs
            .clone()
            .into_iter()
            .chain(own.extra_specs.clone()),
    );
    let derived = || {
        format!(
            "vgpu.{}",
            without_brand(&offer.type_name)
                .to_lowercase()
                .replace(' ', "-")
        )
    };
    Flavor {
        name: own
            .name
            .as_ref()
            .map_or_else(derived, |name| name.value.clone()),
        ram: own.ram.or(defaults.ram).unwrap_or(16_384),
        vcpus: own.vcpus.or(defaults.vcpus).unwrap_or(4),
        disk: own.disk.or(defaults.disk).unwrap_or(40),
        extra_specs,
    }
}

pub fn as_commands(flavors: &[Flavor]) -> String {
    // Quoting fails only on a NUL, which no setting can hold.
    let quoted = |word: &str| shlex::try_quote(word).unwrap_or_default().into_owned();
    let command = |Flavor {
                       name,
                       ram,
                       vcpus,
                       disk,
                       extra_specs,
                   }: &Flavor| {
        let property = |(key, value)| format!(" --property {}", quoted(&format!("{key}={value}")));
        let properties: String = extra_specs.iter().map(property).collect();
        format!(
            "openstack flavor create --ram {ram} --vcpus {vcpus} --disk {disk}{properties} {}\n",
            quoted(name)
        )
    };
    flavors.iter().map(command).collect()
}

/// A file of Ansible variables.
pub fn as_ansible(flavors: &[Flavor]) -> String {
    // Ansible would take text with a brace in it for a template.
    let quoted = |text: &str| {
        format!(
            "{}{}",
            if text.contains('{') { "!unsafe " } else { "" },
            json!(text)
        )
    };
    let entry = |Flavor {
                     name,
                     ram,
                     vcpus,
                     disk,
                     extra_specs,
                 }: &Flavor| {
        let spec = |(key, value): (&String, &String)| {
            format!("      {}: {}\n", quoted(key), quoted(value))
        };
        let specs: String = extra_specs.iter().map(spec).collect();
        format!(
            "  - name: {}\n    ram: {ram}\n    vcpus: {vcpus}\n    disk: {disk}\n    extra_specs:\n{specs}",
            quoted(name)
        )
    };
    match flavors {
        [] => "vgpu_flavors: []\n".to_owned(),
        _ => "vgpu_flavors:\n".to_owned() + &flavors.iter().map(entry).collect::<String>(),
    }
}
