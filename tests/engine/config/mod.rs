//! A config is compared by a one-line summary of each definition, which leaves out where it was written.

mod files;
mod keys;
mod problems;
mod schema;
mod spellings;

use super::Config;
use vgpuctl_core::model::{
    GpuDefinition, GpuSelector, Located, Problem, VfSpec, VgpuSpec, comma_separated,
};

const HEAD: &str = "[[vgpu_definitions]]\npci_address = \"0000:17:00.0\"\n";

/// One definition for a fixed address. `keys` start on line 3.
fn definition(keys: &str) -> Config {
    Config::from_text(format!("{HEAD}{keys}\n"))
}

fn counts<T: std::fmt::Display>(counts: &[(Located<T>, u32)]) -> String {
    comma_separated(
        counts
            .iter()
            .map(|(name, count)| format!("{count} {}", name.value)),
    )
}

fn vf(entry: &VfSpec) -> String {
    let uuid = entry
        .uuid
        .as_ref()
        .map(|uuid| format!(" {}", uuid.value))
        .unwrap_or_default();
    let params = entry
        .params
        .as_ref()
        .map(|params| format!(" {params}"))
        .unwrap_or_default();
    format!(
        "{}: {}{uuid}{params}",
        entry.index.value, entry.type_ref.value
    )
}

fn wish(definition: &GpuDefinition) -> String {
    let Some(wish) = definition.spec.as_ref().unwrap() else {
        return "unmanaged".into();
    };
    let parts = [
        Some(match &wish.vgpus.value {
            VgpuSpec::OnVfs(entries) => {
                format!("vfs [{}]", comma_separated(entries.iter().map(vf)))
            }
            VgpuSpec::Counts(types) => format!("vgpus [{}]", counts(types)),
            VgpuSpec::Equal { count, series } => {
                format!("equal {count}{}", comma_separated(series))
            }
            VgpuSpec::Pooled(_) => unreachable!("no config asks for that"),
            VgpuSpec::Passthrough => "passthrough".into(),
        }),
        wish.mig_devices
            .as_ref()
            .map(|devices| format!("mig [{}]", counts(&devices.value))),
        wish.params
            .as_ref()
            .map(|params| format!("params [{}]", params.value)),
        wish.scheduler
            .as_ref()
            .map(|scheduler| scheduler.value.to_string()),
    ];
    parts.into_iter().flatten().collect::<Vec<_>>().join("; ")
}

/// Of a config that must have no problem.
#[track_caller]
fn summary(config: &Config) -> Vec<String> {
    assert_eq!(
        config.all_problems().collect::<Vec<_>>(),
        Vec::<&Problem>::new()
    );
    let line = |definition: &GpuDefinition| match &definition.selector {
        GpuSelector::Address(address) => format!("{address} {}", wish(definition)),
        other => format!("{other:?} {}", wish(definition)),
    };
    config.definitions.iter().map(line).collect()
}

/// Each row has the keys of one definition, and what they ask for.
#[track_caller]
fn assert_wishes(rows: &[(&str, &str)]) {
    for (keys, expected) in rows {
        assert_eq!(
            summary(&definition(keys)),
            [format!("0000:17:00.0 {expected}")],
            "{keys}"
        );
    }
}

/// `line` is 0 for a problem with no place, and `words` are part of its message or remedy.
#[track_caller]
fn assert_problems(config: &Config, expected: &[(usize, &str, &str)]) {
    let found: Vec<&Problem> = config.all_problems().collect();
    assert_eq!(
        found.len(),
        expected.len(),
        "wanted {expected:?}, found {found:#?}"
    );
    for (problem, (line, code, words)) in found.into_iter().zip(expected) {
        let at = problem.places.last().map_or(0, |place| place.line);
        assert_eq!((at, problem.code.name()), (*line, *code), "{problem:#?}");
        assert!(
            format!("{} / {}", problem.message, problem.remedy).contains(words),
            "{words}: {problem:#?}"
        );
        assert!(
            problem.kind == vgpuctl_core::model::ProblemKind::Invalid && !problem.remedy.is_empty(),
            "{problem:#?}"
        );
    }
}
