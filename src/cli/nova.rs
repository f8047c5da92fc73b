//! `inventory` and `nova`.

use serde_json::json;
use vgpuctl_agent::reconcile::{RunReport, RunRequest};
use vgpuctl_core::config::NovaSettings;
use vgpuctl_core::model::{Problem, ProblemCode, ProblemKind, listed};
use vgpuctl_nova::{Credentials, LayoutSource, NovaConfSources, OfferedVgpus, Placement};

use super::VerbContext;
use super::args::{CheckOptions, FlavorFormat, NovaOptions, NovaVerb, Planned};
use super::output::{VerbOutput, brief, exit_status, plain, say, table};

struct Found {
    report: RunReport,
    offers: Vec<OfferedVgpus>,
    problems: Vec<Problem>,
    /// With the options in place of the config's values.
    settings: NovaSettings,
    node: String,
}

fn find(context: &VerbContext, options: NovaOptions, view: LayoutSource) -> Found {
    let (config, report) = context.look(&RunRequest::default());
    let mut settings = config.settings.nova.unwrap_or_default();
    (settings.node, settings.release) = (
        options.node.or(settings.node),
        options.nova_release.or(settings.release),
    );
    let (offers, problems) = vgpuctl_nova::survey(&report, view, &settings, &config.problems);
    if offers.is_empty()
        && problems
            .iter()
            .all(|problem| problem.code == ProblemCode::UnknownType)
    {
        say(if report.gpus.is_empty() {
            "there is no GPU on this host"
        } else {
            "no managed GPU has a vGPU"
        });
    }
    Found {
        node: vgpuctl_nova::node_name(&context.host, &settings),
        report,
        offers,
        problems,
        settings,
    }
}

/// A script must not deploy a file that lacks vGPUs, only because they are absent just now.
fn absence_as(kind: ProblemKind, mut problems: Vec<Problem>) -> Vec<Problem> {
    problems
        .iter_mut()
        .filter(|problem| problem.code == ProblemCode::VgpusAbsent)
        .for_each(|problem| problem.kind = kind);
    problems
}

fn view(planned: Planned) -> LayoutSource {
    if planned.planned {
        LayoutSource::Planned
    } else {
        LayoutSource::Live
    }
}

pub fn inventory(context: &VerbContext, options: NovaOptions, planned: Planned) -> VerbOutput {
    let found = find(context, options, view(planned));
    let providers = vgpuctl_nova::inventory(&found.offers, &found.node, &found.settings);
    let rows = providers.iter().flat_map(|(name, provider)| {
        provider.inventories.iter().map(|(class, inventory)| {
            vec![
                name.clone(),
                class.to_string(),
                inventory.total.to_string(),
                listed(&provider.traits),
            ]
        })
    });
    let text = table(
        "",
        &["PROVIDER", "RESOURCE CLASS", "TOTAL", "TRAITS"],
        &rows.collect::<Vec<_>>(),
    );
    VerbOutput::new(json!({"providers": providers}), text, found.problems)
}

pub fn run(context: &VerbContext, verb: NovaVerb, options: NovaOptions) -> VerbOutput {
    match verb {
        NovaVerb::Config {
            planned,
            controller,
        } => {
            let found = find(context, options, view(planned));
            if vgpuctl_nova::is_kolla(&context.host) {
                let file = if controller {
                    "nova-api.conf, nova-scheduler.conf and nova-conductor.conf"
                } else {
                    "<inventory_hostname>/nova-compute.conf"
                };
                say(&format!(
                    "under Kolla-Ansible this goes on the deploy host, in <node_custom_config>/nova/{file}"
                ));
            }
            let Found {
                offers, settings, ..
            } = &found;
            let text = match controller {
                true => vgpuctl_nova::controller_conf(offers, settings),
                false => vgpuctl_nova::compute_conf(
                    offers,
                    settings,
                    vgpuctl_nova::follow::is_in_placement(&context.host, settings),
                ),
            };
            VerbOutput::new(
                json!({"nova_conf": text}),
                text,
                absence_as(ProblemKind::Failed, found.problems),
            )
        }
        NovaVerb::ProviderConfig { planned } => {
            let found = find(context, options, view(planned));
            let text = vgpuctl_nova::provider_config(&found.offers, &found.node);
            VerbOutput::new(
                json!({"provider_config": text}),
                text,
                absence_as(ProblemKind::Failed, found.problems),
            )
        }
        NovaVerb::Flavors { planned, format } => {
            let found = find(context, options, view(planned));
            let (flavors, problems) = vgpuctl_nova::flavors(&found.offers, &found.settings);
            let text = match format {
                FlavorFormat::Openstack => vgpuctl_nova::as_commands(&flavors),
                FlavorFormat::Ansible => vgpuctl_nova::as_ansible(&flavors),
            };
            VerbOutput::new(
                json!({"flavors": flavors}),
                text,
                [found.problems, problems].concat(),
            )
        }
        NovaVerb::Check(check_options) => check(
            context,
            find(context, options, LayoutSource::Applied),
            check_options,
        ),
    }
}

fn check(context: &VerbContext, found: Found, options: CheckOptions) -> VerbOutput {
    let (
        host,
        Found {
            report,
            offers,
            problems,
            settings,
            node,
        },
    ) = (&context.host, found);
    let mut problems = absence_as(ProblemKind::Difference, problems);
    let sources = match options.nova_conf.is_empty() && options.nova_conf_dir.is_empty() {
        true => NovaConfSources::of_host(host),
        false => NovaConfSources::named(options.nova_conf, options.nova_conf_dir),
    };
    let (files, of_conf) = vgpuctl_nova::compare_conf(host, &report, &offers, &sources, &settings);
    let files: Vec<String> = files
        .iter()
        .map(|path| path.display().to_string())
        .collect();
    let compared = Credentials::find(&host.root, options.os_cloud).and_then(|credentials| {
        let Some(placement) = credentials.as_ref().map(Placement::connect).transpose()? else {
            return Ok(None);
        };
        let found =
            vgpuctl_nova::compare_placement(host, &report, &offers, &placement, &node, &settings)?;
        Ok(Some((placement.url().to_owned(), found)))
    });
    let (url, of_placement) = match compared {
        Ok(found) => found
            .map(|(url, found)| (Some(url), found))
            .unwrap_or_default(),
        Err(problem) => (None, vec![problem]),
    };

    let is_result = |problem: &&Problem| problem.kind == ProblemKind::Difference;
    let details = |found: &[Problem], indent| {
        found
            .iter()
            .filter(is_result)
            .map(|problem| brief(problem, indent))
            .collect::<String>()
    };
    let part = |title: &str, source: &str, found: &[Problem]| {
        let verdict = match exit_status(found) {
            0 if source.is_empty() => "not checked, as there is no clouds.yaml and no OS_AUTH_URL",
            0 => "agrees with the host",
            4 => "differs from the host",
            _ => "could not be checked",
        };
        let source = if source.is_empty() {
            String::new()
        } else {
            format!(" ({})", plain(source))
        };
        format!("{title}{source}: {verdict}\n{}", details(found, "  "))
    };
    let text = details(&problems, "")
        + &part("Nova's config", &listed(&files), &of_conf)
        + &part(
            "Placement",
            url.as_deref().unwrap_or_default(),
            &of_placement,
        );
    problems.extend(of_conf.into_iter().chain(of_placement));
    let json = json!({"node": node, "files": files, "placement": url, "problems": problems});
    VerbOutput::new(
        json,
        text,
        problems
            .iter()
            .filter(|problem| !is_result(problem))
            .cloned()
            .collect(),
    )
    .exiting(exit_status(&problems))
}
