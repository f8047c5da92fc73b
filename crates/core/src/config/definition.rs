//! Reads `[[vgpu_definitions]]`.

use std::collections::BTreeMap;

use strum::VariantArray;
use toml::de::DeTable;
use uuid::Uuid;

use super::reader::{ConfigReader, TomlItem, TomlKeys};
use crate::model::{
    Definition, Glob, GpuMatcher, GpuSelector, LayoutSpec, Located, MigDeviceName, Problem,
    ProblemCode, SchedulerPolicy, TypeRef, VfIndex, VfSpec, VgpuParams, VgpuScheduler, VgpuSpec,
    listed, nearest,
};

const MAX_COUNT: u32 = 256;
/// The size of the driver's buffer for `vgpu_params`, less the newline.
const MAX_PARAMS_BYTES: usize = 1023;
const FORMS: [&str; 5] = [
    "virtual_functions",
    "vgpus",
    "equal_vgpus",
    "passthrough",
    "unmanaged",
];
const EXTRAS: [&str; 3] = ["mig_devices", "params", "scheduler"];

pub fn read<'a>(
    reader: &mut ConfigReader<'a>,
    item: TomlItem<'a>,
    table: &'a DeTable<'a>,
) -> Definition {
    let known = [
        &["pci_address", "match", "hostname", "series"][..],
        &FORMS,
        &EXTRAS,
    ]
    .concat();
    let keys = reader.known_keys(table, &known);
    let selector = match (keys.meant("pci_address"), keys.meant("match")) {
        (Some(address), None) => read_address(reader, address),
        (None, Some(matcher)) => read_matcher(reader, matcher),
        (Some(_), Some(matcher)) => {
            reader.note(
                matcher.span(),
                ProblemCode::Conflict,
                "`pci_address` and `match` exclude one another",
                "keep one",
            );
            None
        }
        (None, None) => {
            reader.note(
                item.span(),
                ProblemCode::MissingKey,
                "this definition names no GPU",
                "add `pci_address` or `match`",
            );
            None
        }
    };
    let hostname = keys.meant("hostname").map(|item| read_glob(reader, item));
    let wish = read_wish(reader, item, &keys);
    let problems = reader.take_problems();
    Definition {
        place: reader.place(item.span()),
        selector: selector.unwrap_or(GpuSelector::Unknown),
        // With a bad pattern it may be meant for this host, and must rank as one that has a hostname.
        hostname: hostname.and_then(|pattern| pattern.or_else(|| Glob::new("*").ok())),
        wish: if problems.is_empty() {
            Ok(wish)
        } else {
            Err(problems)
        },
    }
}

pub(super) fn read_address<'a>(
    reader: &mut ConfigReader<'a>,
    item: TomlItem<'a>,
) -> Option<GpuSelector> {
    reader
        .parsed(
            item,
            "`vgpuctl status` lists the addresses of this host's GPUs",
            str::parse,
        )
        .map(GpuSelector::Address)
}

fn read_glob<'a>(reader: &mut ConfigReader<'a>, item: TomlItem<'a>) -> Option<Glob> {
    reader.parsed(
        item,
        "`*` stands for any text, `?` for one character and `[a-c]` for one of a set",
        Glob::new,
    )
}

pub(super) fn read_matcher<'a>(
    reader: &mut ConfigReader<'a>,
    item: TomlItem<'a>,
) -> Option<GpuSelector> {
    const KEYS: [&str; 5] = [
        "model",
        "device_id",
        "subsystem_id",
        "mig_capable",
        "offers",
    ];
    let keys = reader.table(item, &KEYS)?;
    if KEYS.iter().all(|key| keys.meant(key).is_none()) {
        let remedy = "give it `model` or `device_id`; `model = \"*\"` is every GPU";
        reader.note(
            item.span(),
            ProblemCode::MissingKey,
            "`match` has nothing to match on",
            remedy,
        );
        return None;
    }
    let model = keys.meant("model").map(|item| read_glob(reader, item));
    let device_id = keys
        .meant("device_id")
        .map(|item| reader.parsed(item, "`lspci -nn` shows it", str::parse));
    let subsystem_id = keys
        .meant("subsystem_id")
        .map(|item| reader.parsed(item, "`lspci -vnn` shows it", str::parse));
    let mig_capable = keys.meant("mig_capable").map(|item| reader.flag(item));
    let offers = keys
        .meant("offers")
        .map(|item| reader.identifier(item).map(|text| TypeRef::new(&text)));
    Some(GpuSelector::Match(GpuMatcher {
        model: absent_or_read(model)?,
        device_id: absent_or_read(device_id)?,
        subsystem_id: absent_or_read(subsystem_id)?,
        mig_capable: absent_or_read(mig_capable)?,
        offers: absent_or_read(offers)?,
    }))
}

/// Returns `None` for a key that is there and cannot be read. Leaving it out would widen the `match`.
fn absent_or_read<T>(key: Option<Option<T>>) -> Option<Option<T>> {
    key.map_or(Some(None), |value| value.map(Some))
}

/// `None` for `unmanaged = true`, and where a problem has been noted.
fn read_wish<'a>(
    reader: &mut ConfigReader<'a>,
    definition: TomlItem<'a>,
    keys: &TomlKeys<'a>,
) -> Option<LayoutSpec> {
    let mut forms: Vec<TomlItem<'a>> = FORMS.iter().filter_map(|key| keys.meant(key)).collect();
    forms.retain(|form| {
        !matches!(form.key, "passthrough" | "unmanaged") || reader.flag(*form) == Some(true)
    });
    let form = forms.first().copied();
    let excluded: &[&str] = match form.map(|form| form.key) {
        Some("passthrough" | "unmanaged") => &EXTRAS,
        Some("equal_vgpus") => &["mig_devices"],
        _ => &[],
    };
    let rivals = forms
        .iter()
        .skip(1)
        .copied()
        .chain(excluded.iter().filter_map(|key| keys.meant(key)));
    for (form, rival) in form.into_iter().cycle().zip(rivals) {
        let message = format!("`{}` and `{}` exclude one another", form.key, rival.key);
        reader.note(
            rival.span(),
            ProblemCode::Conflict,
            message,
            "keep one of them in this definition",
        );
    }
    if let Some(series) = keys
        .get("series")
        .filter(|_| keys.meant("equal_vgpus").is_none())
    {
        reader.note(
            series.span(),
            ProblemCode::Conflict,
            "`series` means nothing without `equal_vgpus`",
            "remove it",
        );
    }

    let mut read_forms: Vec<_> = forms
        .iter()
        .map(|form| read_form(reader, *form, keys))
        .collect();
    let mig_devices = keys.meant("mig_devices").map(|item| {
        let counts = read_counts(
            reader,
            item,
            "{ \"2g.20gb\" = 3 }",
            str::parse::<MigDeviceName>,
        );
        reader.locate(item, counts)
    });
    let params = keys.meant("params").map(|item| {
        let params = read_params(reader, item);
        reader.locate(item, params)
    });
    let scheduler = keys
        .meant("scheduler")
        .and_then(|item| read_scheduler(reader, item));
    if let (Some(item), Some(_)) = (keys.meant("scheduler"), &mig_devices) {
        let message = "`scheduler` and `mig_devices` exclude one another";
        reader.note(
            item.span(),
            ProblemCode::Conflict,
            message,
            "remove `scheduler`; it is for time-sliced vGPUs",
        );
    }
    let vgpus = match (read_forms.pop(), &mig_devices) {
        (Some(vgpus), _) => vgpus?,
        (None, Some(mig)) => Located {
            value: VgpuSpec::Counts(Vec::new()),
            place: mig.place.clone(),
        },
        (None, None) => {
            if !reader.has_problems() {
                let remedy = format!(
                    "add `mig_devices` or one of {}; `vgpus = {{}}` empties a GPU",
                    listed(FORMS)
                );
                reader.note(
                    definition.span(),
                    ProblemCode::MissingKey,
                    "this definition asks for nothing",
                    remedy,
                );
            }
            return None;
        }
    };
    Some(LayoutSpec {
        vgpus,
        mig_devices,
        params,
        scheduler,
    })
}

fn read_form<'a>(
    reader: &mut ConfigReader<'a>,
    form: TomlItem<'a>,
    keys: &TomlKeys<'a>,
) -> Option<Located<VgpuSpec>> {
    let wish = match form.key {
        "virtual_functions" => VgpuSpec::OnVfs(read_vfs(reader, form)),
        "vgpus" => VgpuSpec::Counts(read_counts(reader, form, "{ \"A100D-40C\" = 2 }", |name| {
            Ok(TypeRef::new(name))
        })),
        "equal_vgpus" => {
            let series = keys
                .meant("series")
                .and_then(|item| reader.parsed(item, "write Q, C, B or A", str::parse));
            VgpuSpec::Equal {
                count: reader.number(form, 1..=MAX_COUNT)?,
                series,
            }
        }
        "passthrough" => VgpuSpec::Passthrough,
        _ => return None,
    };
    Some(reader.locate(form, wish))
}

fn read_counts<'a, T: PartialEq>(
    reader: &mut ConfigReader<'a>,
    item: TomlItem<'a>,
    example: &str,
    parse: impl Fn(&str) -> Result<T, String>,
) -> Vec<(Located<T>, u32)> {
    let mut counts: Vec<(Located<T>, u32)> = Vec::new();
    for (name, span, value) in reader.named_entries(item, example) {
        let count = reader.number(value, 0..=MAX_COUNT);
        match parse(&name) {
            Err(cause) => reader.note(
                span,
                ProblemCode::BadValue,
                cause,
                "`vgpuctl types` lists what each GPU offers",
            ),
            Ok(name) if counts.iter().any(|(seen, _)| seen.value == name) => {
                reader.note(
                    span,
                    ProblemCode::Conflict,
                    format!("`{}` has this name twice", item.key),
                    "keep one, with the whole count",
                );
            }
            Ok(value) => counts.extend(count.map(|count| {
                (
                    Located {
                        value,
                        place: reader.place(span),
                    },
                    count,
                )
            })),
        }
    }
    counts
}

fn read_vfs<'a>(reader: &mut ConfigReader<'a>, list: TomlItem<'a>) -> Vec<VfSpec> {
    let mut entries: Vec<VfSpec> = Vec::new();
    let mut lines: BTreeMap<u16, usize> = BTreeMap::new();
    for item in reader.list(list) {
        let Some(keys) = reader.table(item, &["mdev_type", "index", "uuid", "params"]) else {
            continue;
        };
        let mut required = |key: &str| {
            let found = keys.meant(key);
            if found.is_none() {
                let remedy = "write an entry such as { mdev_type = \"nvidia-700\", index = 0 }";
                reader.note(
                    item.span(),
                    ProblemCode::MissingKey,
                    format!("this virtual function has no `{key}`"),
                    remedy,
                );
            }
            found
        };
        let (type_item, index_item) = (required("mdev_type"), required("index"));
        let type_ref = type_item.and_then(|item| {
            reader
                .identifier(item)
                .map(|text| reader.locate(item, TypeRef::new(&text)))
        });
        let index = index_item.and_then(|item| {
            let index = u16::try_from(reader.number(item, 0..=MAX_COUNT - 1)?).ok()?;
            let located = reader.locate(item, VfIndex(index));
            if let Some(first) = lines.insert(index, located.place.line) {
                let message = format!("index {index} is taken by the entry on line {first}");
                reader.note(
                    item.span(),
                    ProblemCode::Conflict,
                    message,
                    "a VF holds one vGPU; give each entry its own index",
                );
            }
            Some(located)
        });
        let uuid = keys.meant("uuid").and_then(|item| {
            let uuid = reader.parsed(
                item,
                "copy it from `mdevctl list`, or leave it out",
                parse_uuid,
            )?;
            Some(reader.locate(item, uuid))
        });
        let params = keys.meant("params").map(|item| read_params(reader, item));
        if let (Some(type_ref), Some(index)) = (type_ref, index) {
            entries.push(VfSpec {
                index,
                type_ref,
                uuid,
                params,
            });
        }
    }
    entries
}

/// Also takes libvirt's node device name, `mdev_<uuid with underscores>_<parent>`.
fn parse_uuid(text: &str) -> Result<Uuid, String> {
    let from_libvirt = text
        .strip_prefix("mdev_")
        .and_then(|rest| rest.get(..36))
        .map(|uuid| uuid.replace('_', "-"));
    Uuid::parse_str(from_libvirt.as_deref().unwrap_or(text))
        .map_err(|_| format!("{text:?} is not a UUID"))
}

/// A table, or the driver's own `a=1,b=2` as one string.
fn read_params<'a>(reader: &mut ConfigReader<'a>, item: TomlItem<'a>) -> VgpuParams {
    let mut pairs = Vec::new();
    if item.value().is_str() {
        for pair in reader
            .identifier(item)
            .unwrap_or_default()
            .split(',')
            .filter(|pair| !pair.trim().is_empty())
        {
            let (key, value) = pair.split_once('=').unwrap_or((pair, ""));
            pairs.push((key.trim().to_owned(), value.trim().to_owned(), item.span()));
        }
    } else {
        for (key, span, value) in reader.named_entries(item, "{ frame_rate_limiter = 0 }") {
            let text = value
                .value()
                .as_bool()
                .map(|flag| u8::from(flag).to_string())
                .or_else(|| reader.identifier(value));
            pairs.extend(text.map(|text| (key, text, span)));
        }
    }
    let is_word = |text: &str| {
        !text.is_empty()
            && text
                .bytes()
                .all(|b| b.is_ascii_alphanumeric() || b"_-.:".contains(&b))
    };
    let mut params = VgpuParams::default();
    for (key, value, span) in pairs {
        if !is_word(&key) || !is_word(&value) {
            let remedy = "use letters, digits and _ - . : in both the name and the value";
            reader.note(
                span,
                ProblemCode::BadValue,
                format!("{key:?} = {value:?} is not a driver parameter"),
                remedy,
            );
        } else if params.0.insert(key.clone(), value).is_some() {
            reader.note(
                span,
                ProblemCode::Conflict,
                format!("`params` has `{key}` twice"),
                "keep one",
            );
        }
    }
    if params.to_string().len() > MAX_PARAMS_BYTES {
        reader.note(
            item.span(),
            ProblemCode::Limit,
            format!("`params` comes to more than {MAX_PARAMS_BYTES} bytes"),
            "set fewer",
        );
    }
    params
}

fn read_scheduler<'a>(
    reader: &mut ConfigReader<'a>,
    item: TomlItem<'a>,
) -> Option<Located<VgpuScheduler>> {
    let keys = reader.table(item, &["policy", "time_slice_ms"])?;
    let time_slice_ms = keys
        .meant("time_slice_ms")
        .and_then(|item| reader.number(item, 1..=30));
    let names = SchedulerPolicy::VARIANTS.iter().map(|policy| policy.name());
    let choices = format!("set `policy` to one of {}", listed(names.clone()));
    let Some(policy_item) = keys.meant("policy") else {
        reader.note(
            item.span(),
            ProblemCode::MissingKey,
            "`scheduler` has no `policy`",
            choices,
        );
        return None;
    };
    let text = reader.identifier(policy_item)?;
    let spelled = text.to_ascii_lowercase().replace([' ', '_'], "-");
    let Some(policy) = SchedulerPolicy::VARIANTS
        .iter()
        .copied()
        .find(|policy| policy.name() == spelled)
    else {
        let remedy =
            nearest(&spelled, names).map_or(choices, |name| format!("did you mean `{name}`?"));
        reader.note(
            policy_item.span(),
            ProblemCode::BadValue,
            format!("{text:?} is not a scheduler policy"),
            remedy,
        );
        return None;
    };
    Some(reader.locate(
        item,
        VgpuScheduler {
            policy,
            time_slice_ms,
        },
    ))
}

/// A UUID may recur only in definitions that replace one another or are for different hosts.
pub fn refuse_repeated_uuids(definitions: &mut [Definition]) {
    let mut uses: BTreeMap<Uuid, Vec<(usize, Located<Uuid>)>> = BTreeMap::new();
    for (index, definition) in definitions.iter().enumerate() {
        for uuid in definition.wish.iter().flatten().flat_map(LayoutSpec::uuids) {
            let places = uses.entry(uuid.value).or_default();
            // Each is compared with all before it, and two in one definition already make that a bad one.
            if places
                .iter()
                .rev()
                .nth(1)
                .is_none_or(|(earlier, _)| *earlier != index)
            {
                places.push((index, uuid.clone()));
            }
        }
    }
    for places in uses.values() {
        for (position, (second, again)) in places.iter().enumerate() {
            let clashes = |(first, _): &&(usize, Located<Uuid>)| {
                let (a, b) = (&definitions[*first], &definitions[*second]);
                let two_gpus = matches!((&a.selector, &b.selector), (GpuSelector::Address(a), GpuSelector::Address(b)) if a != b);
                first == second || two_gpus && a.hostname == b.hostname
            };
            let Some((first, earlier)) = places[..position].iter().find(clashes) else {
                continue;
            };
            let message = format!(
                "UUID {} is given twice, at {} and {}",
                again.value, earlier.place, again.place
            );
            let problem = Problem::invalid(
                ProblemCode::Conflict,
                message,
                "give each vGPU its own UUID, or leave them out",
            );
            let problem = problem.at(&earlier.place).at(&again.place);
            for index in [*first, *second] {
                match &mut definitions[index].wish {
                    Err(problems) if problems.contains(&problem) || problems.len() >= 10 => {}
                    Err(problems) => problems.push(problem.clone()),
                    wish => *wish = Err(vec![problem.clone()]),
                }
            }
        }
    }
}
