//! The `drain` verb.

use std::time::{Duration, Instant};

use serde_json::json;
use vgpuctl_agent::drain::drain_status;
use vgpuctl_agent::pool;
use vgpuctl_api::client::{self, require_daemon};
use vgpuctl_api::gpu::DrainStatus;
use vgpuctl_core::model::{PciAddress, Problem, ProblemCode, plural};

use super::VerbContext;
use super::cordon::{set_cordon, to_do_text};
use super::output::{BOLD, VerbOutput, escape_controls, paint, print_progress};
use super::wait::TimeoutOption;
use vgpuctl_nova::check_nova_follows;

fn current_status(context: &VerbContext, address: PciAddress) -> Result<DrainStatus, Vec<Problem>> {
    let root = &context.host.root;
    if context.is_for_named_host {
        return require_daemon(client::get(root, &format!("/v1/gpus/{address}/drain")));
    }
    let (config, report) = context.observe();
    let Some(gpu_report) = report
        .gpus
        .iter()
        .find(|gpu_report| gpu_report.pci_address == address)
    else {
        let mut problems = report.problems;
        problems.retain(Problem::is_error);
        problems.push(Problem::invalid(
            ProblemCode::GpuMissing,
            format!("there is no GPU at {address}"),
            "`vgpuctl status` lists them, and `vgpuctl cordon` takes a VF",
        ));
        return Err(problems);
    };
    let pools = pool::stored(root)?;
    let mut status = drain_status(&context.host, &config, gpu_report, &report, &pools.state)?;
    check_nova_follows(&context.host, &config, &report, &mut status);
    Ok(status)
}

fn users_text(status: &DrainStatus) -> String {
    let mut text = String::new();
    for user in &status.users {
        let name = paint(
            BOLD,
            &escape_controls(&format!("{} {}", user.kind, user.name)),
        );
        let command = user
            .command
            .as_deref()
            .unwrap_or("stop it, and take the device out of its settings");
        text += &format!(
            "  {name}, {}\n    {}\n",
            escape_controls(&user.detail),
            escape_controls(command)
        );
    }
    text
}

fn heading(status: &DrainStatus, has_to_do: bool) -> String {
    let address = status.pci_address;
    match status.users.len() {
        _ if status.drained && has_to_do => format!("{address} has no user left.\n"),
        _ if status.drained => {
            format!("{address} is drained. `vgpuctl uncordon {address}` offers it again.\n")
        }
        0 => format!("{address} is cordoned.\n"),
        count => format!(
            "{address} is cordoned. It has {} to move:\n",
            plural(count, "user")
        ),
    }
}

/// Waits until the GPU is drained or uncordoned, and says who is left whenever that changes.
fn wait_until_drained(
    context: &VerbContext,
    mut status: DrainStatus,
    timeout: TimeoutOption,
) -> Result<DrainStatus, Vec<Problem>> {
    let began = Instant::now();
    let is_over = timeout.start();
    let mut shown = String::new();
    while !status.drained && status.cordoned && !is_over() {
        let doubts = status
            .problems
            .iter()
            .map(|problem| escape_controls(&problem.message) + "\n");
        let current = heading(&status, false) + &users_text(&status) + &String::from_iter(doubts);
        if current != shown {
            print_progress(&current);
            shown = current;
        }
        std::thread::sleep(
            (began.elapsed() / 10).clamp(Duration::from_millis(250), Duration::from_secs(5)),
        );
        status = current_status(context, status.pci_address)?;
    }
    Ok(status)
}

pub fn drain(
    context: &VerbContext,
    address: PciAddress,
    waits: bool,
    timeout: TimeoutOption,
) -> Result<VerbOutput, Vec<Problem>> {
    // An address that is no GPU's is refused before anything is cordoned.
    current_status(context, address)?;
    let cordon = set_cordon(context, address, true)?;
    let mut status = current_status(context, address)?;
    if waits && !status.drained {
        print_progress(&to_do_text(&status.to_do, true));
        status = wait_until_drained(context, status, timeout)?;
    }
    let to_do = to_do_text(&status.to_do, true);
    let mut problems = [cordon.problems, status.problems.clone()].concat();
    let left = format!("{address} still has {}", plural(status.users.len(), "user"));
    if !status.cordoned {
        let message = format!("{address} has been uncordoned meanwhile");
        problems.push(Problem::failed(
            ProblemCode::ChangedMeanwhile,
            message,
            "drain it again",
        ));
    } else if waits && !status.drained {
        problems.push(timeout.problem(&left));
    } else if !status.users.is_empty() {
        let remedy = format!(
            "run each command; `vgpuctl drain {address} --wait` returns once they have gone"
        );
        problems.push(Problem::blocked(ProblemCode::NotDrained, left, remedy));
    }
    let document = json!({
        "changed": cordon.changed,
        "files": cordon.files,
        "to_do": status.to_do,
        "drained": status.drained,
        "users": status.users,
    });
    Ok(VerbOutput::new(
        document,
        heading(&status, !to_do.is_empty()) + &users_text(&status) + &to_do,
        problems,
    ))
}
