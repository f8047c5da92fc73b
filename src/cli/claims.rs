//! The `claims list` and `claims forget` verbs.

use std::path::{Path, PathBuf};

use clap::Subcommand;
use serde_json::json;
use vgpuctl_agent::history::{self, ChangeCause};
use vgpuctl_agent::reconcile::{self, ClaimSourceReport, ClaimSourceState};
use vgpuctl_api::client;
use vgpuctl_core::model::{Claim, ClaimOrigin, Problem, comma_separated, plural};

use super::VerbContext;
use super::change::show_progress;
use super::output::{BOLD, VerbOutput, escape_controls, paint, table};

#[derive(Subcommand)]
pub enum ClaimsVerb {
    /// List where guests are defined, and the devices that each of them names
    List,
    /// Stop waiting for a directory of guests that is gone for good
    Forget {
        /// As `claims list` shows it
        directory: PathBuf,
    },
}

pub fn run(context: &VerbContext, verb: ClaimsVerb) -> Result<VerbOutput, Problem> {
    match verb {
        ClaimsVerb::List => Ok(list(context)),
        ClaimsVerb::Forget { directory } => forget(context, &directory),
    }
}

fn list(context: &VerbContext) -> VerbOutput {
    let (sources, claims) = reconcile::claim_sources(&context.host, &context.source.load());
    let mut text: String = sources.iter().map(source_text).collect();
    if sources.is_empty() {
        text += "This host has no directory of libvirt or Proxmox guests, and no /etc/vgpuctl/claims.d.\n";
    }
    VerbOutput::new(
        json!({"sources": sources}),
        text,
        reconcile::claim_warnings(&claims),
    )
}

fn source_text(source: &ClaimSourceReport) -> String {
    let rows: Vec<Vec<String>> = source.claims.iter().filter_map(claim_row).collect();
    let state = match source.state {
        ClaimSourceState::Read => plural(rows.len(), "claim"),
        ClaimSourceState::Unreadable => "not all of it can be read".to_owned(),
        ClaimSourceState::Missing => {
            "gone or not mounted; these are its claims on record".to_owned()
        }
    };
    let heading = format!(
        "{}  ({state})\n",
        paint(BOLD, &escape_controls(&source.directory))
    );
    heading + &table("  ", &["GUEST", "NAMED IN", "DEVICES"], &rows)
}

fn claim_row(claim: &Claim) -> Option<Vec<String>> {
    let origin = match &claim.origin {
        ClaimOrigin::Definition => "definition".to_owned(),
        ClaimOrigin::SaveImage => "save image".to_owned(),
        ClaimOrigin::CreatedAtStart if claim.guest.running => "reservation".to_owned(),
        // The row of the guest's definition has that vGPU already.
        ClaimOrigin::CreatedAtStart => return None,
        ClaimOrigin::Snapshot(name) => format!("snapshot {name}"),
        ClaimOrigin::Template => "template".to_owned(),
    };
    let on_demand = claim.on_demand.iter().map(|vgpu| match &vgpu.parents[..] {
        [parent] => format!("a new {} on {parent}", vgpu.type_id),
        parents => format!(
            "a new {} on one of {}",
            vgpu.type_id,
            plural(parents.len(), "function")
        ),
    });
    let devices = comma_separated(
        claim
            .devices
            .iter()
            .map(ToString::to_string)
            .chain(on_demand),
    );
    Some(vec![claim.guest.to_string(), origin, devices])
}

fn forget(context: &VerbContext, directory: &Path) -> Result<VerbOutput, Problem> {
    let root = &context.host.root;
    let claims = reconcile::forget_claim_source(&context.host, directory, &show_progress)?;
    let shown = directory.display().to_string();
    history::record_changes(
        root,
        &ChangeCause::verb("forget"),
        None,
        vec![format!("forget the claims in {shown}")],
    );
    // The daemon's pools must not wait for its next poll.
    client::recheck(root, &show_progress);
    let text = format!(
        "{} is forgotten, with its {}.\n",
        escape_controls(&shown),
        plural(claims.len(), "claim")
    );
    Ok(VerbOutput::success(
        json!({"changed": true, "claims": claims}),
        text,
    ))
}
