//! Stops the units that the operator listed when they keep a GPU open, and starts them again.

use std::collections::BTreeSet;

use vgpuctl_core::model::{HostProcess, Problem, ProblemCode};
use vgpuctl_core::paths;

use crate::Host;
use crate::step::StepExecutionContext;
use crate::stored_file::StoredFile;

/// A unit is noted here before it is stopped, so that even a killed run's successor restarts it.
fn stopped_units_file(host: &Host) -> StoredFile<'_> {
    StoredFile::of_this_boot(&host.root, paths::STOPPED_UNITS)
}

fn stopped_units(host: &Host) -> BTreeSet<String> {
    let text = stopped_units_file(host)
        .read()
        .ok()
        .flatten()
        .unwrap_or_default();
    text.lines().map(str::to_owned).collect()
}

/// Runs `systemctl`, and gives its output whether it succeeds or fails.
pub fn systemctl(host: &Host, arguments: &[&str]) -> Result<String, String> {
    let path = if host.programs.is_installed("/usr/bin/systemctl") {
        "/usr/bin/systemctl"
    } else {
        "/bin/systemctl"
    };
    let output = host
        .run(path, arguments)
        .map_err(|error| format!("{path}: {error}"))?;
    if output.success {
        Ok(output.text)
    } else {
        Err(output.text.trim().to_owned())
    }
}

/// Gives the system service that a process belongs to.
pub fn unit_of(host: &Host, process: &HostProcess) -> Option<String> {
    let groups = host
        .kernel
        .read(&format!("/proc/{}/cgroup", process.pid))
        .ok()?;
    let unit = groups
        .split(['/', '\n'])
        .find(|part| part.ends_with(".service") && !part.starts_with("user@"));
    unit.map(str::to_owned)
}

/// Says whether the process is one of vgpuctl's own, or belongs to a unit that the operator lets
/// vgpuctl stop.
pub fn may_stop(host: &Host, process: &HostProcess, stop_units: &[String]) -> bool {
    unit_of(host, process).is_some_and(|unit| {
        let is_listed =
            |listed: &String| *listed == unit || unit.strip_suffix(".service") == Some(listed);
        unit == "vgpuctl.service" || stop_units.iter().any(is_listed)
    })
}

/// Stops those of `stop_units` that are running.
pub fn stop_listed(context: &StepExecutionContext<'_>) -> Result<(), Problem> {
    let host = context.host;
    for unit in context.stop_units {
        if systemctl(host, &["is-active", "--quiet", "--", unit]).is_err() {
            continue;
        }
        let mut units = stopped_units(host);
        units.insert(unit.clone());
        let text: String = units.into_iter().map(|unit| unit + "\n").collect();
        stopped_units_file(host).write(&text)?;
        let stopped = systemctl(host, &["stop", "--", unit]);
        stopped.map_err(|output| {
            context.fail(
                ProblemCode::UnitFailed,
                format!("{unit} did not stop: {output}"),
                "stop it by hand",
            )
        })?;
    }
    Ok(())
}

/// Starts the stopped units without waiting for them, since one that is ordered after vgpuctl would
/// otherwise deadlock the boot.
pub fn restart_stopped_units(host: &Host) -> Vec<Problem> {
    let mut problems = Vec::new();
    for unit in stopped_units(host) {
        if let Err(output) = systemctl(host, &["start", "--no-block", "--", &unit]) {
            problems.push(Problem::failed(
                ProblemCode::UnitFailed,
                format!("{unit} did not start again: {output}"),
                "start it by hand",
            ));
        }
    }
    problems.extend(stopped_units_file(host).remove().err());
    problems
}
