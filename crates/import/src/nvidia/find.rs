//! Finds a tool's named configs in a file, whatever Kubernetes or Helm has wrapped them in.

use std::collections::HashSet;

use serde_json::{Map, Value};
use vgpuctl_core::model::{Problem, ProblemCode, comma_separated, pasted_identifier};

use super::{NvidiaImportFormat, field};
use crate::{ConfigDraft, YamlText};

/// Each embedded text is parsed under YAML's limits afresh, so their number needs a limit too.
const MAX_EMBEDDED_TEXTS: usize = 16;
/// This word stands where a Helm template had an action.
const ACTION: &str = "helm-template-action";
const RENDER_REMEDY: &str =
    "import what `helm template` prints, or the values file that holds the config";

/// The configs of one file. A name is there twice if two parts of the file give it different entries.
pub type NvidiaNamedConfigs = Vec<(String, Value)>;

/// Searches every document, list and mapping of the file, and every string that holds a file of its own, as the
/// `data` of a ConfigMap does.
pub fn named_configs(
    tool: NvidiaImportFormat,
    input: &YamlText,
    draft: &mut ConfigDraft,
) -> Result<NvidiaNamedConfigs, Problem> {
    let mut search = NvidiaConfigFinder {
        tool,
        draft,
        configs: Vec::new(),
        seen: HashSet::new(),
        embedded_texts: 0,
    };
    search.search_text(input)?;
    if !search.configs.is_empty() {
        return Ok(search.configs);
    }
    let other = tool.other();
    let remedy = if input.text.contains(other.key()) {
        format!(
            "it has `{}`, which `vgpuctl import {}` reads",
            other.key(),
            other.name()
        )
    } else if input.text.contains("{{") {
        RENDER_REMEDY.to_owned()
    } else {
        format!(
            "name the file of {}, or a ConfigMap or Helm values that hold it",
            tool.name()
        )
    };
    Err(Problem::invalid(
        ProblemCode::NotImported,
        format!("{} has no `{}`", input.name, tool.key()),
        remedy,
    ))
}

/// The state of a search through one file for a tool's named configs.
struct NvidiaConfigFinder<'a> {
    tool: NvidiaImportFormat,
    draft: &'a mut ConfigDraft,
    configs: NvidiaNamedConfigs,
    /// The names and entries of `configs`, as JSON.
    seen: HashSet<(String, String)>,
    embedded_texts: usize,
}

impl NvidiaConfigFinder<'_> {
    fn search_text(&mut self, input: &YamlText) -> Result<(), Problem> {
        match input.parse() {
            Ok(document) => {
                document.warn_of_ambiguous_keys(self.draft);
                self.search_value(&document.value, &input.name, false)
            }
            Err(problem) if problem.code == ProblemCode::Syntax && input.text.contains("{{") => {
                let literal = YamlText {
                    name: input.name.clone(),
                    text: without_actions(&input.text),
                };
                let document = literal.parse().map_err(|_| template_problem(&input.name))?;
                self.search_value(&document.value, &input.name, true)
            }
            Err(problem) => Err(problem),
        }
    }

    /// In a template, only a config inside a string can be told to be free of actions.
    fn search_value(
        &mut self,
        value: &Value,
        name: &str,
        is_template: bool,
    ) -> Result<(), Problem> {
        match value {
            Value::Object(_) if field(value, self.tool.key()).is_some() && is_template => {
                Err(template_problem(name))
            }
            Value::Object(fields) if field(value, self.tool.key()).is_some() => {
                self.add_configs(value, fields, name)
            }
            Value::Object(fields) => {
                // kubectl keeps an earlier version of a whole resource among its annotations.
                for (key, inner) in fields.iter().filter(|(key, _)| *key != "metadata") {
                    match inner {
                        Value::String(text) => self.search_embedded_text(text, key, name)?,
                        _ => self.search_value(inner, name, is_template)?,
                    }
                }
                Ok(())
            }
            Value::Array(items) => items
                .iter()
                .try_for_each(|item| self.search_value(item, name, is_template)),
            _ => Ok(()),
        }
    }

    fn search_embedded_text(
        &mut self,
        text: &str,
        key: &str,
        outer_name: &str,
    ) -> Result<(), Problem> {
        if !self.has_configs_key(text) {
            return Ok(());
        }
        let key: String = key.chars().take(64).collect();
        let name = format!("{outer_name} ({key})");
        if text.contains(ACTION) {
            return Err(template_problem(&name));
        }
        self.embedded_texts += 1;
        if self.embedded_texts > MAX_EMBEDDED_TEXTS {
            let message =
                format!("{name}: more than {MAX_EMBEDDED_TEXTS} strings of the file hold configs");
            return Err(Problem::invalid(
                ProblemCode::Limit,
                message,
                "import one ConfigMap at a time",
            ));
        }
        self.search_text(&YamlText {
            name,
            text: text.to_owned(),
        })
    }

    /// A ConfigMap may just be called `mig-configs`, and a volume then names it.
    fn has_configs_key(&self, text: &str) -> bool {
        let is_key = |rest: &str| {
            rest.trim_start_matches(['\\', '"', '\'', ' '])
                .starts_with(':')
        };
        pasted_identifier(text)
            .split(self.tool.key())
            .skip(1)
            .any(is_key)
    }

    fn add_configs(
        &mut self,
        file: &Value,
        fields: &Map<String, Value>,
        name: &str,
    ) -> Result<(), Problem> {
        let key = self.tool.key();
        let version = field(file, "version")
            .and_then(Value::as_str)
            .map(pasted_identifier);
        if version.as_deref() != Some("v1") {
            let remedy = format!("write it above `{key}`; no other version is known");
            return Err(Problem::invalid(
                ProblemCode::NotImported,
                format!("{name} lacks `version: v1`"),
                remedy,
            ));
        }
        let Some(configs) = field(file, key).and_then(Value::as_object) else {
            let message = format!("the `{key}` of {name} are no mapping of names to lists");
            return Err(Problem::invalid(
                ProblemCode::NotImported,
                message,
                "check the indentation",
            ));
        };
        let is_unknown =
            |other: &&String| ![key, "version"].contains(&pasted_identifier(other).as_str());
        let unknown = comma_separated(
            fields
                .keys()
                .filter(is_unknown)
                .take(8)
                .map(|other| format!("{other:.64}")),
        );
        if !unknown.is_empty() {
            let message = format!(
                "{name} has keys that {} would refuse: {unknown}",
                self.tool.name()
            );
            self.draft.warn(message, "check the indentation");
        }
        for (name, entries) in configs {
            // A file may hold the same ConfigMap twice, for two namespaces.
            if self.seen.insert((name.clone(), entries.to_string())) {
                self.configs.push((name.clone(), entries.clone()));
            }
        }
        Ok(())
    }
}

fn template_problem(name: &str) -> Problem {
    Problem::invalid(
        ProblemCode::NotImported,
        format!("{name} is a template whose config only Helm can fill in"),
        RENDER_REMEDY,
    )
}

/// Returns a Helm template with [`ACTION`] for each action. One that has a line to itself becomes a comment in
/// the block above it, so that a config which it could add to or cut from is found to have an action.
fn without_actions(template: &str) -> String {
    let mut marked = String::new();
    let mut rest = template;
    while let Some((before, tail)) = rest.split_once("{{")
        && let Some((action, after)) = tail.split_once("}}")
    {
        marked.push_str(before);
        if action.trim_matches(['-', ' ']) != "end" {
            marked.push_str(ACTION);
        }
        rest = after;
    }
    marked.push_str(rest);

    let mut literal = String::new();
    let mut indentation = 0;
    for line in marked.lines() {
        let content = line.trim_start_matches(' ');
        if content.starts_with(ACTION) && content.replace(ACTION, "").trim().is_empty() {
            literal.push_str(&format!("{}# {ACTION}\n", " ".repeat(indentation)));
            continue;
        }
        if !content.is_empty() {
            // No real file is indented further, and the result must stay in proportion to the template.
            indentation = (line.len() - content.len()).min(128);
        }
        literal.push_str(line);
        literal.push('\n');
    }
    literal
}
