//! Imports the files of nvidia-mig-parted and of NVIDIA's vgpu-device-manager, which have one shape.

mod entry;
mod find;
mod rules;

use entry::NvidiaConfigEntry;
use find::NvidiaNamedConfigs;
use rules::ImportedLayoutRules;
use serde_json::Value;
use vgpuctl_core::model::{
    ObservedGpu, Problem, ProblemCode, closest_match, comma_separated, pasted_identifier,
};
use vgpuctl_core::paths::HostRoot;
use vgpuctl_host::{files, owners};

use crate::{ConfigDraft, YamlText};

const BY_HAND_REMEDY: &str = "correct the file, or write the definition by hand";
const MAX_NAME_BYTES: usize = 256;
const MAX_SELECTORS: usize = 2048;
const MAX_ENTRY_BYTES: usize = 4096;

/// One of NVIDIA's tools whose files can be imported.
#[derive(Clone, Copy, PartialEq, strum::IntoStaticStr)]
#[strum(serialize_all = "kebab-case")]
pub enum NvidiaImportFormat {
    MigParted,
    VgpuDeviceManager,
}

impl NvidiaImportFormat {
    /// Returns the name that `vgpuctl import` knows the tool by.
    fn name(self) -> &'static str {
        self.into()
    }

    /// Returns the key under which the tool's file has its named configs.
    fn key(self) -> &'static str {
        match self {
            Self::MigParted => "mig-configs",
            Self::VgpuDeviceManager => "vgpu-configs",
        }
    }

    fn other(self) -> Self {
        match self {
            Self::MigParted => Self::VgpuDeviceManager,
            Self::VgpuDeviceManager => Self::MigParted,
        }
    }
}

/// Returns the value under one of the tools' own keys, whose hyphen may have been pasted as a dash.
fn field<'a>(mapping: &'a Value, key: &str) -> Option<&'a Value> {
    let fields = mapping.as_object()?;
    let pasted = || {
        fields
            .iter()
            .find(|(other, _)| pasted_identifier(other) == key)
            .map(|(_, value)| value)
    };
    fields.get(key).or_else(pasted)
}

/// Converts the chosen config of the file. `gpus` are this host's, in the order of their addresses.
pub fn from_nvidia_tool(
    tool: NvidiaImportFormat,
    input: &YamlText,
    chosen: Option<&str>,
    root: &HostRoot,
    gpus: &[ObservedGpu],
) -> Result<ConfigDraft, Problem> {
    let file = &input.name;
    let mut draft = ConfigDraft::default();
    let configs = find::named_configs(tool, input, &mut draft)?;
    let name = chosen
        .map(str::to_owned)
        .or_else(|| default_name(tool, &configs, root));
    let (name, entries) = choose(file, &configs, name.as_deref())?;
    check_size(file, name, entries)?;
    if configs.len() > 1 {
        let message = format!("{file} has {} configs, and this is {name:?}", configs.len());
        draft.warn(message, "choose another with --name");
    }
    let mut rules = ImportedLayoutRules::new(tool, gpus);
    for (number, entry) in (1..).zip(entries) {
        let origin = format!("entry {number} of {name:?}");
        match NvidiaConfigEntry::read(tool, entry) {
            Ok(entry) => {
                if entry.lacks_mig_devices {
                    let message =
                        format!("{origin} has no `mig-devices`, and is taken to ask for none");
                    draft.warn(message, "write `mig-devices: {}` if that is meant");
                }
                rules.add(&entry, &origin, &mut draft);
            }
            Err(cause) => {
                draft.leave_out(&origin, cause, BY_HAND_REMEDY);
                rules.drop_all(&origin, BY_HAND_REMEDY, &mut draft);
            }
        }
    }
    rules.write(&mut draft);
    Ok(draft)
}

/// Returns the name of the only config, or of the one that nvidia-mig-manager applies at boot.
fn default_name(
    tool: NvidiaImportFormat,
    configs: &NvidiaNamedConfigs,
    root: &HostRoot,
) -> Option<String> {
    let (first, _) = configs.first()?;
    if configs.iter().all(|(name, _)| name == first) {
        return Some(first.clone());
    }
    if tool != NvidiaImportFormat::MigParted {
        return None;
    }
    selected_at_boot(root).filter(|selected| configs.iter().any(|(name, _)| name == selected))
}

fn selected_at_boot(root: &HostRoot) -> Option<String> {
    let path = root
        .path(owners::UNIT_DIR)
        .join("nvidia-mig-manager.service.d/override.conf");
    let text = String::from_utf8(files::read(&path, 1 << 16).ok()?).ok()?;
    let assignments = text.lines().filter(|line| line.starts_with("Environment"));
    let (_, value) = assignments
        .filter_map(|line| line.split_once("MIG_PARTED_SELECTED_CONFIG="))
        .next_back()?;
    value
        .trim_matches('"')
        .split(['"', ' '])
        .next()
        .map(str::to_owned)
}

fn choose<'a>(
    file: &str,
    configs: &'a NvidiaNamedConfigs,
    name: Option<&str>,
) -> Result<(&'a str, &'a [Value]), Problem> {
    let names = || configs.iter().map(|(name, _)| name);
    let usage = |message: String| {
        let guess = name
            .and_then(|name| closest_match(name, names()))
            .map(|guess| format!("did you mean `{guess}`? "));
        let remedy = format!(
            "{}choose one of {} with --name",
            guess.unwrap_or_default(),
            comma_separated(names())
        );
        Problem::invalid(ProblemCode::Usage, message, remedy)
    };
    let Some(name) = name else {
        return Err(usage(format!("{file} has several configs")));
    };
    let named: Vec<_> = configs.iter().filter(|(other, _)| other == name).collect();
    match named[..] {
        [(name, Value::Array(entries))] if !entries.is_empty() => Ok((name, entries)),
        [] | [_] => Err(usage(format!("{file} has no list {name:?} with entries"))),
        _ => {
            let message = format!(
                "{file} has {} different configs called {name:?}",
                named.len()
            );
            Err(Problem::invalid(
                ProblemCode::NotImported,
                message,
                "import the one ConfigMap that is in use",
            ))
        }
    }
}

/// An entry is copied for each card that it names, and the config's name into each message.
fn check_size(file: &str, name: &str, entries: &[Value]) -> Result<(), Problem> {
    let selectors = |entry: &Value| {
        ["devices", "device-filter"].map(|key| {
            field(entry, key)
                .and_then(Value::as_array)
                .map_or(1, Vec::len)
        })
    };
    let selector_count: usize = entries
        .iter()
        .flat_map(selectors)
        .map(|count| count.max(1))
        .sum();
    let cause = if name.len() > MAX_NAME_BYTES {
        format!("a name of more than {MAX_NAME_BYTES} bytes")
    } else if selector_count > MAX_SELECTORS {
        format!("more than {MAX_SELECTORS} devices and filters")
    } else if entries
        .iter()
        .any(|entry| entry.to_string().len() > MAX_ENTRY_BYTES)
    {
        format!("an entry of more than {MAX_ENTRY_BYTES} bytes")
    } else {
        return Ok(());
    };
    Err(Problem::invalid(
        ProblemCode::Limit,
        format!("the config chosen in {file} has {cause}"),
        BY_HAND_REMEDY,
    ))
}
