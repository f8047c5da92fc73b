//! The `inventory` and `nova` verbs.

use serde_json::json;
use vgpuctl_agent::reconcile::ReconcileReport;
use vgpuctl_core::config::NovaSettings;
use vgpuctl_core::model::{Problem, ProblemCode, ProblemKind, comma_separated};
use vgpuctl_nova::{
    CloudCredentials, NovaConfSources, NovaLayoutChoice, NovaProviderVgpus, PlacementClient,
};

use super::VerbContext;
use super::args::{FlavorFormat, NovaCheckOptions, NovaOptions, NovaVerb, PlannedFlag};
use super::output::{VerbOutput, escape_controls, exit_status, format_problem, print_note, table};

/// The host's vGPUs as they are offered to Nova, which every verb here starts from.
struct NovaHostView {
    report: ReconcileReport,
    offers: Vec<NovaProviderVgpus>,
    problems: Vec<Problem>,
    /// These are the config's settings, overridden by the command line's options.
    settings: NovaSettings,
    node: String,
}

fn observe(
    context: &VerbContext,
    options: NovaOptions,
    layout_source: NovaLayoutChoice,
) -> NovaHostView {
    let (config, report) = context.observe();
    let mut settings = config.settings.nova.unwrap_or_default();
    settings.node = options.node.or(settings.node);
    settings.release = options.nova_release.or(settings.release);
    let (offers, problems) =
        vgpuctl_nova::offers_with_all_problems(&report, layout_source, &settings, &config.problems);
    if offers.is_empty()
        && problems
            .iter()
            .all(|problem| problem.code == ProblemCode::UnknownType)
    {
        print_note(if report.gpus.is_empty() {
            "there is no GPU on this host"
        } else {
            "no managed GPU has a vGPU"
        });
    }
    NovaHostView {
        node: vgpuctl_nova::node_name(&context.host, &settings),
        report,
        offers,
        problems,
        settings,
    }
}

/// A script must not deploy a file that lacks vGPUs, only because they are absent just now.
fn mark_absent_vgpus_as(kind: ProblemKind, mut problems: Vec<Problem>) -> Vec<Problem> {
    for problem in &mut problems {
        if problem.code == ProblemCode::VgpusAbsent {
            problem.kind = kind;
        }
    }
    problems
}

fn layout_source(planned: PlannedFlag) -> NovaLayoutChoice {
    if planned.planned {
        NovaLayoutChoice::Planned
    } else {
        NovaLayoutChoice::Live
    }
}

pub fn inventory(context: &VerbContext, options: NovaOptions, planned: PlannedFlag) -> VerbOutput {
    let view = observe(context, options, layout_source(planned));
    let providers = vgpuctl_nova::inventory(&view.offers, &view.node, &view.settings);
    let rows = providers.iter().flat_map(|(name, provider)| {
        provider.inventories.iter().map(|(class, inventory)| {
            vec![
                name.clone(),
                class.to_string(),
                inventory.total.to_string(),
                comma_separated(&provider.traits),
            ]
        })
    });
    let text = table(
        "",
        &["PROVIDER", "RESOURCE CLASS", "TOTAL", "TRAITS"],
        &rows.collect::<Vec<_>>(),
    );
    VerbOutput::new(json!({"providers": providers}), text, view.problems)
}

pub fn run(context: &VerbContext, verb: NovaVerb, options: NovaOptions) -> VerbOutput {
    match verb {
        NovaVerb::Config {
            planned,
            controller,
        } => {
            let view = observe(context, options, layout_source(planned));
            if vgpuctl_nova::is_kolla(&context.host) {
                let file = if controller {
                    "nova-api.conf, nova-scheduler.conf and nova-conductor.conf"
                } else {
                    "<inventory_hostname>/nova-compute.conf"
                };
                print_note(&format!(
                    "under Kolla-Ansible this goes on the deploy host, in <node_custom_config>/nova/{file}"
                ));
            }
            let NovaHostView {
                offers, settings, ..
            } = &view;
            let text = if controller {
                vgpuctl_nova::controller_conf(offers, settings)
            } else {
                vgpuctl_nova::compute_conf(
                    offers,
                    settings,
                    vgpuctl_nova::file_sync::is_in_placement(&context.host, settings),
                )
            };
            VerbOutput::new(
                json!({"nova_conf": text}),
                text,
                mark_absent_vgpus_as(ProblemKind::Failed, view.problems),
            )
        }
        NovaVerb::ProviderConfig { planned } => {
            let view = observe(context, options, layout_source(planned));
            let text = vgpuctl_nova::provider_config(&view.offers, &view.node);
            VerbOutput::new(
                json!({"provider_config": text}),
                text,
                mark_absent_vgpus_as(ProblemKind::Failed, view.problems),
            )
        }
        NovaVerb::Flavors { planned, format } => {
            let view = observe(context, options, layout_source(planned));
            let (flavors, problems) = vgpuctl_nova::flavors(&view.offers, &view.settings);
            let text = match format {
                FlavorFormat::Openstack => vgpuctl_nova::flavors_as_commands(&flavors),
                FlavorFormat::Ansible => vgpuctl_nova::flavors_as_ansible(&flavors),
            };
            VerbOutput::new(
                json!({"flavors": flavors}),
                text,
                [view.problems, problems].concat(),
            )
        }
        NovaVerb::Check(check_options) => check(
            context,
            observe(context, options, NovaLayoutChoice::Applied),
            check_options,
        ),
    }
}

fn check(context: &VerbContext, view: NovaHostView, options: NovaCheckOptions) -> VerbOutput {
    let host = &context.host;
    let NovaHostView {
        report,
        offers,
        problems,
        settings,
        node,
    } = view;
    let mut problems = mark_absent_vgpus_as(ProblemKind::Difference, problems);
    let sources = if options.nova_conf.is_empty() && options.nova_conf_dir.is_empty() {
        NovaConfSources::of_host(host)
    } else {
        NovaConfSources::named(options.nova_conf, options.nova_conf_dir)
    };
    let (files, conf_problems) =
        vgpuctl_nova::compare_conf(host, &report, &offers, &sources, &settings);
    let files: Vec<String> = files
        .iter()
        .map(|path| path.display().to_string())
        .collect();
    let compared = CloudCredentials::find(&host.root, options.os_cloud).and_then(|credentials| {
        let Some(placement) = credentials
            .as_ref()
            .map(PlacementClient::connect)
            .transpose()?
        else {
            return Ok((None, Vec::new()));
        };
        let problems =
            vgpuctl_nova::compare_placement(host, &report, &offers, &placement, &node, &settings)?;
        Ok((Some(placement.url().to_owned()), problems))
    });
    let (url, placement_problems) = compared.unwrap_or_else(|problem| (None, vec![problem]));

    let is_difference = |problem: &&Problem| problem.kind == ProblemKind::Difference;
    let details = |problems: &[Problem], indent| {
        problems
            .iter()
            .filter(is_difference)
            .map(|problem| format_problem(problem, indent))
            .collect::<String>()
    };
    let section = |title: &str, source: &str, problems: &[Problem]| {
        let verdict = match exit_status(problems) {
            0 if source.is_empty() => "not checked, as there is no clouds.yaml and no OS_AUTH_URL",
            0 => "agrees with the host",
            4 => "differs from the host",
            _ => "could not be checked",
        };
        let source = if source.is_empty() {
            String::new()
        } else {
            format!(" ({})", escape_controls(source))
        };
        format!("{title}{source}: {verdict}\n{}", details(problems, "  "))
    };
    let text = details(&problems, "")
        + &section("Nova's config", &comma_separated(&files), &conf_problems)
        + &section(
            "Placement",
            url.as_deref().unwrap_or_default(),
            &placement_problems,
        );
    problems.extend(conf_problems);
    problems.extend(placement_problems);
    let json = json!({"node": node, "files": files, "placement": url, "problems": problems});
    VerbOutput::new(
        json,
        text,
        problems
            .iter()
            .filter(|problem| !is_difference(problem))
            .cloned()
            .collect(),
    )
    .with_exit_status(exit_status(&problems))
}
