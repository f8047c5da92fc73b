//! The files of nvidia-mig-parted and of NVIDIA's vgpu-device-manager, which have one shape.

use std::collections::BTreeSet;

use serde_json::{Value, json};

use super::{Document, Draft};
use crate::host::{Root, files, owners};
use crate::model::{DeviceId, Gpu, PciAddress, Problem, listed, nearest};

const BY_HAND: &str = "correct the file, or write the definition by hand";
const MAX_NAME_BYTES: usize = 256;
const MAX_SELECTORS: usize = 2048;
const MAX_ENTRY_BYTES: usize = 4096;

#[derive(Clone, Copy, PartialEq)]
pub enum Tool {
    MigParted,
    VgpuDeviceManager,
}

#[derive(Clone, Copy, PartialEq)]
enum Target {
    Every,
    Kind(DeviceId),
    One(PciAddress, DeviceId),
}

impl Target {
    fn covers(self, other: Self) -> bool {
        match (self, other) {
            (Self::Kind(id), Self::One(_, own)) => id == own,
            _ => self == Self::Every || self == other,
        }
    }
}

/// The config that nvidia-mig-manager applies at boot.
fn selected_at_boot(root: &Root) -> Option<String> {
    let path = root.path(owners::UNIT_DIR).join("nvidia-mig-manager.service.d/override.conf");
    let text = String::from_utf8(files::read(&path, 1 << 16).ok()?).ok()?;
    let line = text
        .lines()
        .rfind(|line| line.starts_with("Environment") && line.contains("MIG_PARTED_SELECTED_CONFIG="))?;
    Some(
        line.split("MIG_PARTED_SELECTED_CONFIG=")
            .nth(1)?
            .trim_matches('"')
            .split(['"', ' '])
            .next()?
            .to_owned(),
    )
}

/// `gpus` are this host's. Both tools count NVIDIA's from 0, in the order of their addresses.
pub fn from_nvidia_tool(
    tool: Tool,
    document: &Document,
    chosen: Option<String>,
    root: &Root,
    gpus: &[Gpu],
) -> Result<Draft, Problem> {
    let (file, top) = (&document.name, if tool == Tool::MigParted { "mig-configs" } else { "vgpu-configs" });
    let configs = document.value[top]
        .as_object()
        .filter(|all| !all.is_empty() && document.value["version"] == "v1")
        .ok_or_else(|| {
            Problem::invalid(
                "not-imported",
                format!("{file} lacks `version: v1` or `{top}`"),
                "name the tool's own config file, not a ConfigMap around it",
            )
        })?;
    let only = configs.keys().next().cloned().filter(|_| configs.len() == 1);
    let at_boot =
        || selected_at_boot(root).filter(|name| tool == Tool::MigParted && configs.contains_key(name));
    let name = chosen.or(only).or_else(at_boot);
    let Some((name, entries)) = name.as_ref().and_then(|name| Some((name, configs.get(name)?.as_array()?)))
    else {
        let message = name
            .as_ref()
            .map_or(format!("{file} has several configs"), |name| format!("{file} has no list {name:?}"));
        let guess = name
            .and_then(|name| nearest(&name, configs.keys()))
            .map(|guess| format!("did you mean `{guess}`? "));
        return Err(Problem::invalid(
            "usage",
            message,
            format!("{}choose one of {} with --name", guess.unwrap_or_default(), listed(configs.keys())),
        ));
    };
    check_size(file, name, entries)?;
    let (mut draft, gpus): (_, Vec<&Gpu>) =
        (document.draft(), gpus.iter().filter(|gpu| gpu.id.is_nvidia()).collect());
    if configs.len() > 1 {
        draft.pass_over(
            format!("{file} has {} configs, and this is {name:?}", configs.len()),
            "choose another with --name",
        );
    }
    // A later entry overrules an earlier one, where in a config the more specific one does.
    let mut wanted: Vec<(Target, String, Value)> = Vec::new();
    for (number, entry) in (1..).zip(entries) {
        let what = format!("entry {number} of {name:?}");
        let read = layout(tool, entry, &what, &mut draft)
            .map_err(str::to_owned)
            .and_then(|layout| Ok((layout, targets(entry, &gpus, &what, &mut draft)?)));
        let Ok((layout, targets)) = read.map_err(|cause| draft.lose(&what, cause, BY_HAND)) else {
            for (_, earlier, _) in wanted.drain(..) {
                draft.lose(&earlier, format!("{what} may overrule it"), BY_HAND);
            }
            continue;
        };
        for target in targets {
            wanted.retain(|(earlier, ..)| !target.covers(*earlier));
            wanted.push((target, what.clone(), layout.clone()));
        }
    }
    spell_out_every(&mut wanted, &gpus, &mut draft);
    for (target, what, layout) in wanted {
        let mut fields = match target {
            Target::Every => json!({"match": {"model": "*"}}),
            Target::Kind(id) => json!({"match": {"device_id": id}}),
            Target::One(address, _) => json!({"pci_address": address}),
        };
        layout.as_object().into_iter().flatten().for_each(|(key, value)| fields[key] = value.clone());
        let is_bare = layout.get("mig_devices").is_some();
        for gpu in gpus
            .iter()
            .filter(|gpu| is_bare && !gpu.vfs.is_empty() && target.covers(Target::One(gpu.address, gpu.id)))
        {
            let message = format!(
                "{} has VFs, which this file knows nothing of and this config would disable",
                gpu.address
            );
            draft.pass_over(message, "use `vgpuctl import host` instead");
        }
        draft.define(&what, &fields, &[]);
    }
    Ok(draft)
}

/// An entry is copied for each card that it names, and the config's name into each message.
fn check_size(file: &str, name: &str, entries: &[Value]) -> Result<(), Problem> {
    let named =
        |entry: &Value| ["devices", "device-filter"].map(|key| entry[key].as_array().map_or(1, Vec::len));
    let cause = if name.len() > MAX_NAME_BYTES {
        format!("a name of more than {MAX_NAME_BYTES} bytes")
    } else if entries.iter().flat_map(named).map(|count| count.max(1)).sum::<usize>() > MAX_SELECTORS {
        format!("more than {MAX_SELECTORS} devices and filters")
    } else if entries.iter().any(|entry| entry.to_string().len() > MAX_ENTRY_BYTES) {
        format!("an entry of more than {MAX_ENTRY_BYTES} bytes")
    } else {
        return Ok(());
    };
    Err(Problem::invalid("limit", format!("the config chosen in {file} has {cause}"), BY_HAND))
}

fn layout(tool: Tool, entry: &Value, what: &str, draft: &mut Draft) -> Result<Value, &'static str> {
    let own: &[&str] =
        if tool == Tool::MigParted { &["mig-enabled", "mig-devices"] } else { &["vgpu-devices"] };
    let is_known = |key: &str| own.contains(&key) || ["devices", "device-filter"].contains(&key);
    if !entry.as_object().ok_or("it is no mapping")?.keys().all(|key| is_known(key)) {
        return Err("it has a key that the tool would refuse");
    }
    let counts = |key: &str| if entry[key].is_null() { json!({}) } else { entry[key].clone() };
    match (tool, entry["mig-enabled"].as_bool()) {
        (Tool::VgpuDeviceManager, _) if entry["vgpu-devices"].is_null() => Err("it has no `vgpu-devices`"),
        (Tool::VgpuDeviceManager, _) => Ok(json!({"vgpus": entry["vgpu-devices"]})),
        (Tool::MigParted, Some(true)) => Ok(json!({"mig_devices": counts("mig-devices")})),
        (Tool::MigParted, Some(false)) => {
            let remedy = "to have MIG mode kept off, write `vgpus = {}`, which also removes idle vGPUs";
            draft
                .pass_over(format!("{what} only turns MIG mode off, so its GPUs are left unmanaged"), remedy);
            Ok(json!({"unmanaged": true}))
        }
        (Tool::MigParted, None) => Err("its `mig-enabled` is neither true nor false"),
    }
}

fn targets(entry: &Value, gpus: &[&Gpu], what: &str, draft: &mut Draft) -> Result<Vec<Target>, String> {
    let filter = &entry["device-filter"];
    let filters: Vec<&Value> = filter.as_array().map_or(vec![filter], |all| all.iter().collect());
    let filters: Vec<&Value> =
        filters.into_iter().filter(|filter| !filter.is_null() && *filter != "").collect();
    let mut ids = Vec::new();
    for filter in &filters {
        let text = filter.as_u64().map_or_else(
            || filter.as_str().unwrap_or_default().to_owned(),
            |number| format!("{number:#010x}"),
        );
        let id: DeviceId = text
            .split(':')
            .next()
            .unwrap_or_default()
            .parse()
            .map_err(|_| format!("its filter {filter} is no device id"))?;
        match (text.contains(':'), gpus.iter().any(|gpu| gpu.id == id)) {
            (false, _) => ids.push(id),
            (true, false) => draft.pass_over(
                format!("{what} filters by subsystem, in {text}"),
                "select such cards by `pci_address`",
            ),
            (true, true) => return Err(format!("its filter {text} goes by subsystem, and `match` does not")),
        }
    }
    if entry["devices"] == "all" {
        return Ok(if filters.is_empty() {
            vec![Target::Every]
        } else {
            ids.into_iter().map(Target::Kind).collect()
        });
    }
    let mut targets = Vec::new();
    for index in entry["devices"].as_array().ok_or("its `devices` are neither `all` nor a list")? {
        match index.as_u64().and_then(|index| gpus.get(usize::try_from(index).ok()?)) {
            Some(gpu) if filters.is_empty() || ids.contains(&gpu.id) => {
                targets.push(Target::One(gpu.address, gpu.id))
            }
            Some(gpu) => draft.pass_over(
                format!("{what} names {}, which its filter rules out", gpu.address),
                "nothing to do",
            ),
            None => draft.lose(
                &format!("GPU {index} of {what}"),
                "this host has no GPU of that index",
                "import it on the host that it is for",
            ),
        }
    }
    Ok(targets)
}

/// Two `match` that find one GPU are an error, so `all` beside a filter has to name the other kinds of card.
fn spell_out_every(wanted: &mut Vec<(Target, String, Value)>, gpus: &[&Gpu], draft: &mut Draft) {
    if !matches!(wanted.first(), Some((Target::Every, ..)))
        || !wanted.iter().any(|(target, ..)| matches!(target, Target::Kind(_)))
    {
        return;
    }
    let (_, what, layout) = wanted.remove(0);
    let kinds: BTreeSet<(u16, u16)> = gpus.iter().map(|gpu| (gpu.id.vendor, gpu.id.device)).collect();
    for kind in kinds.into_iter().map(|(vendor, device)| Target::Kind(DeviceId { vendor, device })) {
        if !wanted.iter().any(|(target, ..)| *target == kind) {
            wanted.push((kind, what.clone(), layout.clone()));
        }
    }
    draft.pass_over(
        format!("{what} is for every GPU, and is kept only for the kinds that this host has"),
        "add a `match` for each other kind",
    );
}
