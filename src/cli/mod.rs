//! The command line. [`main`] parses the arguments, calls the verb's module, and prints its text or JSON.

mod adopt;
mod args;
mod change;
mod claims;
mod cluster;
mod console;
mod cordon;
mod doctor;
mod drain;
mod generate;
mod help;
mod history;
mod hostdev;
mod import;
mod init;
mod job;
mod map;
mod nova;
mod other_host;
mod output;
mod pass_through;
mod pause;
mod pool;
mod proxmox;
pub mod rehearsal;
mod selftest;
mod sim;
mod slurm;
mod state;
mod status;
mod thaw;
mod times;
mod top;
mod types;
mod usage;
mod wait;

use std::path::Path;
use std::process::ExitCode;

use args::{Cli, Verb};
use clap::Parser;
use clap::error::ErrorKind;
use output::VerbOutput;
use vgpuctl_agent::reconcile::{self, ReconcileReport, ReconcileRequest};
use vgpuctl_core::config::Config;
use vgpuctl_core::model::{Problem, ProblemCode};
use vgpuctl_host::{ConfigSource, Host};
use vgpuctl_nova::file_sync;
use vgpuctl_sim::SimHost;

use crate::daemon::{GpuEventSource, journal};

/// What every verb works on.
struct VerbContext {
    host: Host,
    source: ConfigSource,
    /// `--config` was given.
    source_is_named: bool,
    /// `--host` was given.
    is_for_named_host: bool,
    /// Without `--json`, a verb may spare itself a large document.
    json: bool,
}

impl VerbContext {
    fn plan(&self, request: &ReconcileRequest) -> (Config, ReconcileReport) {
        let config = self.source.load();
        let report = reconcile::run(&self.host, &config, request, &|_| {});
        (config, report)
    }

    /// Observes every GPU, and changes nothing.
    fn observe(&self) -> (Config, ReconcileReport) {
        self.plan(&ReconcileRequest::default())
    }

    /// Observes the host, and also reports what `apply` would do to Nova's files.
    fn plan_with_nova_files(&self, request: &ReconcileRequest) -> (Config, ReconcileReport) {
        let (config, mut report) = self.plan(request);
        file_sync::plan_files(&self.host, &config, &mut report);
        (config, report)
    }
}

/// Gives the command line. Under the name `xgpu-smi`, the program is that verb.
fn arguments() -> Vec<std::ffi::OsString> {
    let mut arguments: Vec<_> = std::env::args_os().collect();
    if arguments
        .first()
        .is_some_and(|program| Path::new(program).ends_with("xgpu-smi"))
    {
        arguments.splice(..1, ["vgpuctl".into(), "xgpu-smi".into()]);
    }
    arguments
}

pub fn main() -> ExitCode {
    if let Some(status) = vgpuctl_mdevctl::run_if_called() {
        return status.into();
    }
    // Every run starts a worker for each GPU, so a worker is spared the parser.
    if let [verb, root] = &std::env::args_os().skip(1).collect::<Vec<_>>()[..]
        && verb == vgpuctl_host::WORKER_VERB
    {
        return vgpuctl_host::run_worker(&Host::linux(Path::new(root)))
            .map_or(ExitCode::FAILURE, |()| ExitCode::SUCCESS);
    }
    let cli = match Cli::try_parse_from(arguments()) {
        Ok(cli) => cli,
        Err(error)
            if error.use_stderr() && std::env::args_os().any(|argument| argument == "--json") =>
        {
            return VerbOutput::of_problem(usage_problem(&error)).print(true);
        }
        Err(error) => {
            let documented = help::documented_command().try_get_matches_from(arguments());
            documented.err().unwrap_or(error).exit()
        }
    };
    if !(matches!(cli.verb, Verb::Daemon) && journal::connect()) {
        journal::log_to_stderr();
    }
    let json = cli.json;
    run_verb(cli)
        .unwrap_or_else(VerbOutput::of_problem)
        .print(json)
}

fn usage_problem(error: &clap::Error) -> Problem {
    let text = error.to_string();
    let message = match error.kind() {
        // The text is then the whole help, which does not say what is wrong.
        ErrorKind::DisplayHelpOnMissingArgumentOrSubcommand => "this command requires a subcommand",
        _ => text
            .split("\n\n")
            .next()
            .unwrap_or_default()
            .trim_start_matches("error: ")
            .trim(),
    };
    let tip = text
        .lines()
        .find_map(|line| line.trim().strip_prefix("tip: "));
    Problem::invalid(
        ProblemCode::Usage,
        message,
        tip.unwrap_or("see `vgpuctl --help`"),
    )
}

fn run_verb(mut cli: Cli) -> Result<VerbOutput, Problem> {
    if let (None, None, Verb::Mdevctl(_)) = (&cli.sim, &cli.root, &cli.verb) {
        cli.root = vgpuctl_mdevctl::root_from_environment();
    }
    if let Some(host) = &cli.host {
        other_host::check_verb(&cli.verb)?;
        vgpuctl_api::client::aim_at(host.clone());
    }
    let usage =
        |message: String, remedy: &str| Err(Problem::invalid(ProblemCode::Usage, message, remedy));
    let (host, events) = match (&cli.sim, &cli.root, &cli.verb) {
        (Some(_), Some(_), _) => {
            return usage(
                "--sim and --root exclude one another".into(),
                "give one of them",
            );
        }
        (Some(dir), None, verb) => {
            output::print_note(&format!(
                "simulated host in {}: no real GPU is touched",
                dir.display()
            ));
            if let Verb::Sim { verb } = verb {
                return sim::run(dir, verb);
            }
            let sim = SimHost::open(dir)?;
            (sim.host(), GpuEventSource::Simulated(sim))
        }
        (None, Some(dir), _) if !dir.is_dir() => {
            return usage(
                format!("--root {} is not a directory", dir.display()),
                "check the path",
            );
        }
        (None, Some(dir), _) => (Host::linux(dir), GpuEventSource::None),
        (None, None, _) => (Host::linux(Path::new("/")), GpuEventSource::Udev),
    };
    let source = match &cli.config {
        Some(path) if path == Path::new("-") => ConfigSource::Stdin,
        Some(path) => ConfigSource::Named(path.clone()),
        None => ConfigSource::Standard(
            cli.sim
                .as_ref()
                .or(cli.root.as_ref())
                .map_or(Path::new("/"), |dir| dir)
                .join("etc/vgpuctl"),
        ),
    };
    let context = VerbContext {
        host,
        source,
        source_is_named: cli.config.is_some(),
        is_for_named_host: cli.host.is_some(),
        json: cli.json,
    };
    match cli.verb {
        Verb::Init => init::init(&context),
        Verb::Status { check, gpus } if context.is_for_named_host => {
            Ok(other_host::status(&context.host.root, check, &gpus)
                .unwrap_or_else(VerbOutput::of_problems))
        }
        Verb::Status { check, gpus } => Ok(status::status(&context, check, gpus)),
        Verb::Types { address } => Ok(types::types(&context, address)),
        Verb::Validate { offline } => Ok(change::validate(&context, offline)),
        Verb::Plan { check, scope } => Ok(change::plan(&context, scope, check)),
        Verb::Apply { scope } => Ok(change::apply(&context, scope)),
        Verb::Selftest {
            address,
            yes,
            bundle,
        } => selftest::run(&context, address, yes, bundle),
        Verb::Reset {
            address,
            ignore_stopped_guests,
            done,
        } => Ok(change::reset(
            &context,
            address,
            ignore_stopped_guests,
            done,
        )),
        Verb::Unmanage {
            address,
            remove_devices,
            ignore_stopped_guests,
        } => Ok(change::unmanage(
            &context,
            address,
            remove_devices,
            ignore_stopped_guests,
        )),
        Verb::Inventory { planned, nova } => Ok(nova::inventory(&context, nova, planned)),
        Verb::Nova { verb, nova } => Ok(nova::run(&context, verb, nova)),
        Verb::Proxmox { verb } => proxmox::run(&context, verb),
        Verb::Slurm { verb } => slurm::run(&context, verb),
        Verb::Hostdev { device } => hostdev::hostdev(&context, device),
        Verb::Claims { verb } => claims::run(&context, verb),
        Verb::State { verb } => state::run(&context, verb),
        Verb::Cordon { address } => Ok(cordon::cordon(&context, address, true)),
        Verb::Uncordon { address } => Ok(cordon::cordon(&context, address, false)),
        Verb::Drain {
            address,
            wait,
            timeout,
        } => {
            Ok(drain::drain(&context, address, wait, timeout)
                .unwrap_or_else(VerbOutput::of_problems))
        }
        Verb::Usage(options) => {
            Ok(usage::usage(&context, options).unwrap_or_else(VerbOutput::of_problems))
        }
        Verb::Console { port } => {
            Ok(console::console(&context, port).unwrap_or_else(VerbOutput::of_problems))
        }
        Verb::Job { verb } => Ok(job::run(&context, verb)),
        Verb::Pool { verb } => Ok(verb
            .run(&context.host.root)
            .unwrap_or_else(VerbOutput::of_problems)),
        Verb::Partition { verb } => Ok(verb
            .run(&context.host.root)
            .unwrap_or_else(VerbOutput::of_problems)),
        Verb::Request { verb } => Ok(verb
            .run(&context.host.root)
            .unwrap_or_else(VerbOutput::of_problems)),
        Verb::Template { verb } => Ok(verb
            .run(&context.host.root)
            .unwrap_or_else(VerbOutput::of_problems)),
        Verb::Share { verb } => Ok(verb
            .run(&context.host.root, cli.json, cli.sim.is_some())
            .unwrap_or_else(VerbOutput::of_problems)),
        Verb::Cluster { verb } => Ok(verb.run(&context).unwrap_or_else(VerbOutput::of_problems)),
        Verb::XgpuSmi => {
            Ok(pool::xgpu_smi(&context.host.root).unwrap_or_else(VerbOutput::of_problems))
        }
        Verb::Thaw { id, milliseconds } => thaw::thaw(&context.host, id.zip(milliseconds)),
        Verb::MountXgpu { until_input_ends } => {
            crate::compat::xgpu::mount::serve(&context.host.root, until_input_ends)
                .map(|()| VerbOutput::done())
                .map_err(|error| {
                    Problem::failed(
                        ProblemCode::XgpuTreeReadOnly,
                        format!("the xGPU tree cannot be mounted: {error}"),
                        "load the module `fuse`",
                    )
                })
        }
        Verb::CapMemory { gpu, mib } => Ok(pool::cap_memory(&context.host, gpu, mib)),
        Verb::History { gpu, since, limit } => Ok(history::history(&context, gpu, since, limit)),
        Verb::Top { interval } => top::top(&context, interval),
        Verb::Doctor => Ok(doctor::doctor(&context)),
        Verb::Import { from } => import::import(&context, from),
        Verb::Adopt(options) => adopt::adopt(&context, options),
        Verb::Farewell => adopt::list_devices_lost_at_boot(&context),
        Verb::PassThrough => Ok(pass_through::pass_through(&context)),
        Verb::Daemon => {
            crate::daemon::run(&context.host, &context.source, events).map(|()| VerbOutput::done())
        }
        Verb::Pause => pause::pause(&context),
        Verb::Resume => pause::resume(&context),
        Verb::Mdevctl(_) if cli.json => {
            usage("`mdevctl` has no --json".into(), "use its --dumpjson")
        }
        Verb::Mdevctl(arguments) => Ok(VerbOutput::done().with_exit_status(vgpuctl_mdevctl::run(
            &context.host,
            cli.sim.is_some(),
            arguments,
        ))),
        Verb::Generate { dir, mdevctl } => {
            let generate = if mdevctl {
                generate::for_mdevctl
            } else {
                generate::generate
            };
            generate(&std::path::absolute(&dir).unwrap_or(dir)).map(|()| VerbOutput::done())
        }
        Verb::Snapshot { dir } => sim::snapshot(&context, &dir),
        Verb::Sim { .. } => usage(
            "`sim` needs to know which simulated host".into(),
            "add --sim DIR",
        ),
    }
}
