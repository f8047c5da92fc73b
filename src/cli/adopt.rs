//! The `adopt` verb, and the list of devices that is printed when the package is removed.

use serde_json::json;
use vgpuctl_agent::history::{self, ChangeCause};
use vgpuctl_agent::reconcile::{self, ReconcileReport};
use vgpuctl_core::model::{DeviceRef, Problem, ProblemCode, comma_separated};
use vgpuctl_host::owners;
use vgpuctl_import::adopt::{AdoptNovaOptions, AdoptionPlan, hand_back};

use super::VerbContext;
use super::args::{AdoptOptions, GpuSelectionOptions};
use super::change::{apply_here, apply_through_daemon, show_progress, sign_of};
use super::output::{VerbOutput, escape_controls, table};

pub fn adopt(context: &VerbContext, options: AdoptOptions) -> Result<VerbOutput, Problem> {
    if context.source_is_named {
        return Err(Problem::invalid(
            ProblemCode::Usage,
            "`adopt` works on the config that the service reads at boot",
            "leave out --config",
        ));
    }
    if options.undo {
        return undo(context);
    }
    let host = &context.host;
    let (config, report) = context.observe();
    let nova = AdoptNovaOptions {
        files: options.nova_conf,
        release: options.nova_release,
    };
    let takeover = AdoptionPlan::with_nova(host, &config, &report, nova)?;
    let mut problems = takeover.all_problems(host, &report);
    let units = owners::unit_names(&takeover.unit_links);
    let is_possible = !problems.iter().any(Problem::is_error);
    let changed = is_possible && takeover.changes_anything();
    let mut text = describe(&takeover, &report, &units);
    text += match (changed, options.yes) {
        (false, _) if is_possible => "There is nothing to adopt.\n",
        (false, _) => "This cannot be done yet, and nothing was changed.\n",
        (true, false) => {
            "Nothing was changed. `vgpuctl adopt --yes` does this, and stops no guest and no unit.\n"
        }
        (true, true) => {
            let apply = || {
                apply_through_daemon(context, &GpuSelectionOptions::default()).unwrap_or_else(
                    || {
                        apply_here(
                            context,
                            &context.source.load(),
                            GpuSelectionOptions::default(),
                        )
                    },
                )
            };
            problems.extend(takeover.carry_out(host, apply)?.all_problems().cloned());
            if problems.iter().any(Problem::is_error) {
                "The adoption is unfinished.\n"
            } else {
                let mut changes = vec!["take the host over".to_owned()];
                changes.extend(units.iter().map(|unit| format!("disable {unit}")));
                history::record_changes(&host.root, &ChangeCause::verb("adopt"), None, changes);
                "Adopted. `vgpuctl adopt --undo` hands the host back.\n"
            }
        }
    };
    let config = takeover.config_file().map(|_| takeover.draft.text());
    let file = takeover
        .config_file()
        .map(|path| path.display().to_string());
    Ok(VerbOutput::new(
        json!({"changed": changed, "file": file, "config": config, "owners": units}),
        text,
        problems,
    ))
}

fn describe(takeover: &AdoptionPlan, report: &ReconcileReport, units: &[String]) -> String {
    let mut steps = Vec::new();
    if takeover.enables_service {
        steps.push("Enable vgpuctl.service.".to_owned());
    }
    if let Some(path) = takeover.config_file() {
        let config: String = takeover
            .draft
            .text()
            .lines()
            .map(|line| format!("\n     {line}").trim_end_matches(' ').to_owned())
            .collect();
        steps.push(format!(
            "Write to {}:{config}",
            escape_controls(&path.display().to_string())
        ));
    }
    if takeover.changes_anything() {
        let mut changes = String::new();
        for gpu_report in &report.gpus {
            for step in &gpu_report.steps {
                changes += &format!(
                    "\n     {} {}: {}",
                    sign_of(step).0,
                    gpu_report.pci_address,
                    escape_controls(&step.to_string())
                );
            }
        }
        let ending = if changes.is_empty() {
            "."
        } else {
            ", and makes the changes that yours asks for:"
        };
        steps.push(format!(
            "Apply the config, which puts each GPU's layout on record{ending}{changes}"
        ));
    }
    if !takeover.auto_mdevs.is_empty() {
        steps.push(format!(
            "Make the mdevctl definitions of these `manual`: {}.",
            comma_separated(&takeover.auto_mdevs)
        ));
    }
    if !units.is_empty() {
        steps.push(format!(
            "Disable, in this order:{}",
            units
                .iter()
                .map(|unit| format!("\n     {}", escape_controls(unit)))
                .collect::<String>()
        ));
    }
    (1..)
        .zip(steps)
        .map(|(number, step)| format!("{number}. {step}\n"))
        .collect()
}

fn undo(context: &VerbContext) -> Result<VerbOutput, Problem> {
    let handed_back = hand_back(&context.host, &context.source, &show_progress)?;
    history::record_changes(
        &context.host.root,
        &ChangeCause::verb("adopt"),
        None,
        vec!["hand the host back".to_owned()],
    );
    // The daemon must let go of the config that it has read.
    apply_through_daemon(context, &GpuSelectionOptions::default());
    let files: Vec<String> = handed_back
        .files
        .iter()
        .map(|path| path.display().to_string())
        .collect();
    let lines = [
        ("Enabled again", comma_separated(&handed_back.owners)),
        ("No longer managed", comma_separated(&handed_back.gpus)),
        ("The config is kept as", comma_separated(&files)),
    ];
    let text: String = lines
        .iter()
        .filter(|(_, list)| !list.is_empty())
        .map(|(what, list)| format!("{what}: {}\n", escape_controls(list)))
        .collect();
    let json = json!({"changed": true, "owners": handed_back.owners, "files": files});
    Ok(VerbOutput::new(
        json,
        text + "Handed back. No device was changed.\n",
        handed_back.problems,
    ))
}

/// Lists the devices that will not return at the next boot. It reads only the records and the
/// domains, so that no hung driver can hold up the removal.
pub fn list_devices_lost_at_boot(context: &VerbContext) -> Result<VerbOutput, Problem> {
    let host = &context.host;
    let usage = reconcile::claims(host, &context.source.load());
    let row = |parent: &dyn ToString, what: String, refs: &[DeviceRef]| {
        let guests = usage.of_function(refs, &Default::default()).guests;
        vec![
            parent.to_string(),
            what,
            comma_separated(guests.iter().map(|guest| &guest.name)),
        ]
    };
    let mut rows = Vec::new();
    for record in reconcile::load_records(host)?.into_iter().flatten() {
        let gpu = record.pci_address;
        let layout = record.applied;
        if layout.passthrough {
            rows.push(row(&gpu, "passthrough".into(), &[DeviceRef::Pci(gpu)]));
        }
        if layout.vgpus.is_empty() {
            for instance in &layout.mig_instances {
                rows.push(row(&gpu, instance.to_string(), &[]));
            }
        }
        rows.extend(layout.vgpus.iter().map(|vgpu| {
            row(
                &vgpu.parent,
                format!("{} {}", vgpu.type_id, vgpu.uuid),
                &vgpu.refs(),
            )
        }));
    }
    let text = if rows.is_empty() {
        String::new()
    } else {
        format!(
            "Without vgpuctl, these stay until the next boot and do not return:\n{}\
             Installing it again restores them. On a host that it adopted, `vgpuctl adopt --undo` then enables the earlier tools.\n",
            table("  ", &["PARENT", "DEVICE", "GUEST"], &rows)
        )
    };
    Ok(VerbOutput::success(json!({}), text))
}
