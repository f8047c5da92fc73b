//! Proves that an mdev is not held. The kernel does not refuse to remove one that is: it blocks,
//! unkillably.

use std::io::ErrorKind;

use uuid::Uuid;
use vgpuctl_agent::reconcile;
use vgpuctl_core::config::Config;
use vgpuctl_core::model::{
    DeviceRef, DeviceUseState, Guest, HostDeviceUsers, HostProcess, VfioNodes, comma_separated,
};
use vgpuctl_host::Host;

use crate::messages::{MdevctlError, MdevctlResult, fail, warn};

/// This limit is longer than any chain of wrappers between libvirt and this process.
const MAX_CALLERS: usize = 16;

/// Fails if the mdev is held. Otherwise no guest can open it until the result is dropped.
pub fn lock_out_guests(
    host: &Host,
    uuid: Uuid,
    nodes: &VfioNodes,
) -> MdevctlResult<Option<Box<dyn Send>>> {
    let mut usage = HostDeviceUsers::default();
    if let Some(group) = &nodes.group {
        match host.kernel.open_group(group) {
            Ok(guard) => return Ok(Some(guard)),
            Err(error) if error.kind() == ErrorKind::ResourceBusy => {
                _ = usage.refused_groups.insert(group.clone())
            }
            // The kernel has only the newer device files, so `/proc` is all there is to go by.
            Err(error) if error.kind() == ErrorKind::NotFound => {}
            Err(error) => {
                let cause = format!("cannot tell whether a guest has {group}: {error}");
                return Err(MdevctlError::caused(
                    format!("Error removing device {uuid}"),
                    cause,
                ));
            }
        }
    }
    vgpuctl_host::scan_holders(host, &mut usage);
    let users = usage.of_function(&[], nodes);
    let who = match (users.busy_reason, &users.holders[..]) {
        (Some(uncertainty), _) => uncertainty,
        (None, []) if users.kind == DeviceUseState::Unknown => {
            "its VFIO group cannot be opened here, and /proc does not rule a holder out".into()
        }
        (None, []) => match guests_of(host, uuid).iter().find(|guest| guest.running) {
            Some(guest) => format!("guest {:?} is running on it", guest.name),
            None => return Ok(None),
        },
        (None, holders)
            if holders
                .iter()
                .all(|holder| is_guarding_caller(host, holder)) =>
        {
            return Ok(None);
        }
        (None, holders) => format!("it is held by {}", comma_separated(holders)),
    };
    fail(format!(
        "Device {uuid} is in use: {who}. Stop that first; --force does not override this"
    ))
}

/// Says whether the holder is a caller of this process that has only VFIO groups open.
///
/// libvirt makes the same test, and keeps the group open while it runs `mdevctl stop`. A group can
/// be opened only once, so a caller that has it, and has no device open, is as good a proof as our
/// own.
fn is_guarding_caller(host: &Host, holder: &HostProcess) -> bool {
    let parent_of = |pid: &u32| {
        let status = host.kernel.read(&format!("/proc/{pid}/status")).ok()?;
        status
            .lines()
            .find_map(|line| line.strip_prefix("PPid:")?.trim().parse().ok())
    };
    let callers = std::iter::successors(Some(std::os::unix::process::parent_id()), parent_of);
    callers.take(MAX_CALLERS).any(|pid| pid == holder.pid)
        && vgpuctl_host::has_only_groups_open(host, holder.pid)
}

fn guests_of(host: &Host, uuid: Uuid) -> Vec<Guest> {
    let usage = reconcile::claims(host, &Config::default());
    usage
        .of_function(&[DeviceRef::Mdev(uuid)], &VfioNodes::default())
        .guests
}

/// A claim does not prevent a stop: whoever starts a guest by hand also starts and stops its mdev
/// so.
pub fn warn_of_claims(host: &Host, uuid: Uuid) {
    for guest in guests_of(host, uuid) {
        warn(format!(
            "guest {:?} names {uuid}, and cannot start until that is back",
            guest.name
        ));
    }
}
