//! Names the snapshots and templates that a change affects. They block nothing.

use super::devices::{KnownDevices, KnownVgpu, find_vgpu};
use super::{PlannerInput, on_demand};
use crate::model::{Claim, DeviceRef, Layout, Problem, ProblemCode};

/// Returns a warning for each device that a snapshot names, and that `after` takes away or gives to
/// someone new.
pub fn warnings(
    input: &PlannerInput<'_>,
    devices: &KnownDevices<'_>,
    after: &Layout,
) -> Vec<Problem> {
    let gpu = input.gpu;
    let claims = &input.usage.claims;
    let mut warnings = Vec::new();
    for known in &devices.vgpus {
        if find_vgpu(&after.vgpus, &known.vgpu).is_none() {
            let name = input.identity_of(&known.vgpu);
            for claim in claims.snapshots_naming(&known.vgpu.refs()) {
                warnings.push(warning(
                    claim,
                    Some(name.device_ref()),
                    &format!("{name}, which goes"),
                ));
            }
        }
    }
    for vgpu in &after.vgpus {
        let takes_a_known_place =
            |old: &KnownVgpu<'_>| old.vgpu.shares_vf(vgpu) || old.vgpu.uuid == vgpu.uuid;
        if !devices.vgpus.iter().any(takes_a_known_place) {
            let name = input.identity_of(vgpu);
            for claim in claims.snapshots_naming(&vgpu.refs()) {
                warnings.push(warning(
                    claim,
                    Some(name.device_ref()),
                    &format!("the place of the new {name}"),
                ));
            }
        }
    }
    if devices.baseline.passthrough && !after.passthrough {
        for claim in claims.snapshots_naming(&[DeviceRef::Pci(gpu.address)]) {
            warnings.push(warning(
                claim,
                None,
                &format!("GPU {}, which leaves passthrough", gpu.address),
            ));
        }
    }
    for (claim, vgpu) in on_demand::displaced(input, &devices.baseline, after) {
        if claim.is_advisory() {
            let what = format!(
                "a {} on {}, which will have no room",
                gpu.type_name(&vgpu.type_id),
                gpu.address
            );
            warnings.push(warning(claim, None, &what));
        }
    }
    warnings
}

fn warning(claim: &Claim, device: Option<DeviceRef>, what: &str) -> Problem {
    let remedy = "change the guest's device after you revert to it or clone it, or delete it";
    Problem::warning(
        ProblemCode::SnapshotAffected,
        format!("{claim} names {what}"),
        remedy,
    )
    .about(device, [claim.guest.name.clone()])
}
