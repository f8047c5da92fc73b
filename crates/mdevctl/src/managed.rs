//! Warns of a change that vgpuctl will undo, going by the last applied layouts. Those need no lock, no
//! driver and no daemon to be read.

use vgpuctl_agent::reconcile;
use vgpuctl_core::model::{GpuRecord, PciAddress, Vgpu, VgpuInterface};
use vgpuctl_host::Host;

use crate::device::Device;
use crate::messages::warn;
use crate::scripts::Action;

pub fn warn_if_undone(host: &Host, action: Action, device: &Device) {
    let Ok(parent) = device.parent.parse::<PciAddress>() else {
        return;
    };
    let gpu = host.gpu_of_vf(parent).unwrap_or(parent);
    // Until the VFs are enabled, only a layout knows whose they are.
    let is_owner = |record: &GpuRecord| {
        record.pci_address == gpu
            || record
                .applied
                .vgpus
                .iter()
                .any(|vgpu| vgpu.parent == parent)
    };
    let Some(record) = reconcile::records(host)
        .unwrap_or_default()
        .into_iter()
        .flatten()
        .find(is_owner)
    else {
        return;
    };
    if let Some(undoing) = undoing(host, &record, parent, action, device) {
        let gpu = record.pci_address;
        warn(format!(
            "vgpuctl manages {gpu}: its daemon, or the next `vgpuctl apply`, will {undoing}. For a change that \
             lasts, edit its config or run `vgpuctl unmanage {gpu}`"
        ));
    }
}

fn undoing(
    host: &Host,
    record: &GpuRecord,
    parent: PciAddress,
    action: Action,
    device: &Device,
) -> Option<String> {
    let uuid = device.uuid;
    let on_parent = || {
        record
            .applied
            .vgpus
            .iter()
            .filter(|vgpu| vgpu.parent == parent)
    };
    let own = on_parent().find(|vgpu| vgpu.uuid == uuid);
    // An mdev of the right type is taken for one that is missing, whatever its UUID.
    let fills = |vgpu: &Vgpu| {
        vgpu.type_id.as_str() == device.kind
            && (vgpu.uuid == uuid || !host.has_mdev(parent, vgpu.uuid))
    };
    match (action, own) {
        // There vgpuctl leaves mdevctl definitions as they are.
        _ if record.interface == VgpuInterface::Vfio && record.applied.vfs => None,
        (Action::Start, _) if on_parent().any(fills) => None,
        (Action::Start, _) => Some(format!("remove {uuid} unless a guest uses it")),
        (Action::Stop, Some(_)) => Some(format!("create {uuid} again")),
        (Action::Undefine, Some(_)) => Some(format!("define {uuid} again")),
        (Action::Define | Action::Modify, None) => Some(format!(
            "delete the definition of {uuid} unless a guest uses that mdev"
        )),
        (Action::Define | Action::Modify, Some(own)) if device.auto || !fills(own) => {
            Some(format!(
                "set the definition of {uuid} back to {} and manual",
                own.type_id
            ))
        }
        _ => None,
    }
}
