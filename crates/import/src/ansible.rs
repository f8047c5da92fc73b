//! Imports the variables of the stackhpc.linux.vgpu role.

use serde_json::{Map, Value, json};
use vgpuctl_core::config::MAX_DEFINITIONS;
use vgpuctl_core::model::{PciAddress, Problem, ProblemCode, comma_separated, pasted_identifier};

use crate::{ConfigDraft, YamlText};

/// The role takes the first of these that is set.
const LIST_KEYS: [&str; 2] = ["vgpu_definitions", "vgpu_mig_definitions"];
/// Variables that refer to one another could otherwise grow without end.
const MAX_EXPANDED_BYTES: usize = 4 << 20;
const MAX_DEPTH: usize = 32;
const RENDER_REMEDY: &str = "import what `ansible HOST -m debug -a var=vgpu_definitions` prints";

/// Returns the mappings that have the list of cards: the file's own, or those of plays, groups or
/// hosts in it.
fn scopes(value: &Value) -> Vec<&Map<String, Value>> {
    match value {
        Value::Object(fields) if LIST_KEYS.iter().any(|key| fields.contains_key(*key)) => {
            vec![fields]
        }
        Value::Object(fields) => fields.values().flat_map(scopes).collect(),
        Value::Array(items) => items.iter().flat_map(scopes).collect(),
        _ => Vec::new(),
    }
}

pub fn from_ansible(input: &YamlText) -> Result<ConfigDraft, Problem> {
    let document = input.parse()?;
    let name = &document.name;
    let refuse = |fault: &str, remedy: &str| {
        Problem::invalid(ProblemCode::NotImported, format!("{name} {fault}"), remedy)
    };
    let variables = match scopes(&document.value)[..] {
        [variables] => variables,
        [] => {
            return Err(refuse(
                "does not set `vgpu_definitions`",
                "name the group_vars or host_vars file that does",
            ));
        }
        _ => {
            return Err(refuse(
                "sets `vgpu_definitions` in several places",
                RENDER_REMEDY,
            ));
        }
    };
    let mut draft = ConfigDraft::default();
    document.warn_of_ambiguous_keys(&mut draft);
    let mut jinja = JinjaExpander {
        variables,
        bytes_left: MAX_EXPANDED_BYTES,
    };
    let list = LIST_KEYS
        .iter()
        .find_map(|key| variables.get(*key))
        .unwrap_or(&Value::Null);
    let cards = match list {
        Value::String(text) => jinja
            .expand_text(text, 0)
            .map_err(|cause| refuse(&format!("has a list that {cause}"), RENDER_REMEDY))?,
        other => other.clone(),
    };
    let cards = cards.as_array().ok_or_else(|| {
        refuse(
            "has `vgpu_definitions` that are no list",
            "give each card a line that starts with a dash",
        )
    })?;
    if cards.len() > MAX_DEFINITIONS {
        let message = format!("{name} lists more than {MAX_DEFINITIONS} cards");
        return Err(Problem::invalid(
            ProblemCode::Limit,
            message,
            "import the variables of one host",
        ));
    }
    let mut definitions: Vec<(String, Value)> = Vec::new();
    for (number, card) in (1..).zip(cards) {
        let origin = format!("card {number} of {name}");
        match jinja
            .expand_value(card, 0)
            .and_then(|card| definition(&card, &origin, &mut draft))
        {
            Ok(Some(fields)) if definitions.iter().any(|(_, other)| *other == fields) => {}
            Ok(fields) => definitions.extend(fields.map(|fields| (origin, fields))),
            Err(cause) => draft.leave_out(
                &origin,
                format!("it {cause}"),
                format!("correct it, or {RENDER_REMEDY}"),
            ),
        }
    }
    for (origin, fields) in &definitions {
        let address = &fields["pci_address"];
        let same_address = definitions
            .iter()
            .filter(|(_, other)| other["pci_address"] == *address);
        if same_address.count() == 1 {
            draft.add_definition(origin, fields, &[]);
        } else {
            let cause = format!("{address} is listed twice, with different layouts");
            draft.leave_out(origin, cause, "correct one address");
        }
    }
    let is_of_role = |key: &&String| {
        (key.starts_with("vgpu_") || key.starts_with("iommu_"))
            && !LIST_KEYS.contains(&key.as_str())
    };
    let others = comma_separated(variables.keys().filter(is_of_role));
    if !others.is_empty() {
        draft.warn(
            format!("a config has no place for {others}"),
            "vgpuctl's Ansible collection takes the role's variables as they are",
        );
    }
    if variables.contains_key("nvidia_driver_url") {
        draft.warn(
            "`nvidia_driver_url` is read by neither the role nor vgpuctl",
            "its name is `vgpu_driver_url`",
        );
    }
    if LIST_KEYS.iter().all(|key| variables.contains_key(*key)) && list.is_array() {
        draft.warn(
            "`vgpu_mig_definitions` has no effect beside `vgpu_definitions`",
            "move its cards there",
        );
    }
    Ok(draft)
}

/// Returns the fields under `keys`, and warns of the rest. The role ignores other keys, so even
/// those that vgpuctl knows must not take effect.
fn known_fields(
    value: &Value,
    keys: &[&str],
    origin: &str,
    draft: &mut ConfigDraft,
) -> Result<Map<String, Value>, String> {
    let fields = value.as_object().ok_or("has an entry that is no mapping")?;
    for key in fields.keys().filter(|key| !keys.contains(&key.as_str())) {
        draft.warn(
            format!("`{key}` in {origin} is no key of the role's"),
            format!("the keys there are {}", comma_separated(keys)),
        );
    }
    let kept = keys.iter().filter_map(|key| fields.get_key_value(*key));
    kept.map(|(key, value)| {
        if value.is_null() {
            Err(format!("has an empty `{key}`"))
        } else {
            Ok((key.clone(), value.clone()))
        }
    })
    .collect()
}

/// Returns the fields of a card's definition, or `None` if the card asks for nothing.
fn definition(
    card: &Value,
    origin: &str,
    draft: &mut ConfigDraft,
) -> Result<Option<Value>, String> {
    let mut fields = known_fields(
        card,
        &["pci_address", "mig_devices", "virtual_functions"],
        origin,
        draft,
    )?;
    let address = fields
        .get("pci_address")
        .and_then(Value::as_str)
        .and_then(|text| pasted_identifier(text).parse::<PciAddress>().ok());
    fields.insert(
        "pci_address".into(),
        json!(address.ok_or("has no `pci_address` such as \"0000:17:00.0\"")?),
    );
    if let Some(functions) = fields.get_mut("virtual_functions") {
        for entry in functions
            .as_array_mut()
            .ok_or("has `virtual_functions` that are no list")?
        {
            *entry = known_fields(entry, &["mdev_type", "index"], origin, draft)?.into();
        }
    }
    if fields.len() == 1 {
        draft.warn(
            format!("{origin} asks for nothing"),
            "give it `virtual_functions` or `mig_devices`",
        );
        return Ok(None);
    }
    Ok(Some(fields.into()))
}

/// Expands as much of Jinja as a file of variables uses on itself: `{{ name.key }}`, and lists
/// joined by `+`.
struct JinjaExpander<'a> {
    variables: &'a Map<String, Value>,
    bytes_left: usize,
}

impl JinjaExpander<'_> {
    /// Takes from the budget the size of text that is about to be copied.
    fn spend(&mut self, bytes: usize, depth: usize) -> Result<(), String> {
        if bytes > self.bytes_left || depth >= MAX_DEPTH {
            return Err("refers to itself, or grows too large".into());
        }
        self.bytes_left -= bytes;
        Ok(())
    }

    fn expand_value(&mut self, value: &Value, depth: usize) -> Result<Value, String> {
        let keys: usize = value
            .as_object()
            .into_iter()
            .flatten()
            .map(|(key, _)| key.len())
            .sum();
        self.spend(value.as_str().map_or(keys, str::len) + 32, depth)?;
        Ok(match value {
            Value::String(text) => self.expand_text(text, depth)?,
            Value::Array(items) => items
                .iter()
                .map(|item| self.expand_value(item, depth + 1))
                .collect::<Result<_, _>>()?,
            Value::Object(fields) => {
                let field = |(key, value): (&String, &Value)| {
                    Ok((key.clone(), self.expand_value(value, depth + 1)?))
                };
                Value::Object(fields.iter().map(field).collect::<Result<_, String>>()?)
            }
            other => other.clone(),
        })
    }

    fn expand_text(&mut self, text: &str, depth: usize) -> Result<Value, String> {
        if text.contains("$ANSIBLE_VAULT") {
            return Err("has a value from a vault".into());
        }
        if text.contains("{%") {
            return Err("has a Jinja statement".into());
        }
        let mut expanded = String::new();
        let mut rest = text.trim();
        while let Some((before, after)) = rest.split_once("{{") {
            let (expression, tail) = after.split_once("}}").ok_or("has an unfinished `{{`")?;
            let value = self.expression(expression, depth)?;
            if expanded.is_empty() && before.is_empty() && tail.is_empty() {
                return Ok(value);
            }
            // A list that is put into a text doubles the backslashes of those inside it.
            let filling = value
                .as_str()
                .map_or_else(|| value.to_string(), str::to_owned);
            self.spend(filling.len(), depth)?;
            expanded.extend([before, &filling]);
            rest = tail;
        }
        Ok(json!(expanded + rest))
    }

    fn expression(&mut self, expression: &str, depth: usize) -> Result<Value, String> {
        let mut terms = Vec::new();
        for name in expression.split('+').map(str::trim) {
            if !name
                .bytes()
                .all(|byte| byte.is_ascii_alphanumeric() || b"_.".contains(&byte))
            {
                return Err("has Jinja that is more than a variable's name".into());
            }
            let mut path = name.split('.');
            let variable = path.next().and_then(|first| {
                path.try_fold(self.variables.get(first)?, |value, key| value.get(key))
            });
            let variable =
                variable.ok_or_else(|| format!("uses `{name}`, which this file does not set"))?;
            terms.push(self.expand_value(variable, depth + 1)?);
        }
        let lists: Option<Vec<_>> = terms.iter().map(|term| term.as_array().cloned()).collect();
        match (lists, terms.len()) {
            (Some(lists), _) => Ok(lists.concat().into()),
            (None, 1) => Ok(terms.remove(0)),
            _ => Err("adds what is not a list".into()),
        }
    }
}
