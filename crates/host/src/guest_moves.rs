//! Words the command with which each platform moves a guest off a GPU.

use vgpuctl_core::config::{NovaRelease, NovaSettings};
use vgpuctl_core::model::{DeviceRef, Guest, GuestPlatform, PciAddress};

use crate::hostdev_xml;

/// Nova has migrated running guests with mdevs since this release.
const FIRST_MDEV_LIVE_MIGRATION: NovaRelease = NovaRelease(29);

fn quoted(text: &str) -> String {
    shlex::try_quote(text).unwrap_or_default().into_owned()
}

/// A guest that has the whole GPU cannot move while it runs.
fn nova_command(
    guest: &Guest,
    devices: &[DeviceRef],
    nova: &NovaSettings,
    gpu: PciAddress,
) -> Option<String> {
    let uuid = guest.uuid?;
    let moves_live = |device: &DeviceRef| match device {
        DeviceRef::Mdev(_) => nova
            .release
            .is_some_and(|release| release >= FIRST_MDEV_LIVE_MIGRATION),
        DeviceRef::Pci(address) => nova.live_migratable && *address != gpu,
    };
    Some(if guest.running && devices.iter().all(moves_live) {
        format!("openstack server migrate --live-migration --wait {uuid}")
    } else {
        format!(
            "openstack server migrate --wait {uuid} && openstack server migration confirm {uuid}"
        )
    })
}

/// A guest that is shut off still claims its devices, so they are taken out of its definition too. One that is no
/// `<hostdev>` there takes an editor.
fn libvirt_command(guest: &Guest, devices: &[DeviceRef], is_only_saved: bool) -> String {
    let domain = guest.uuid.map_or_else(|| quoted(&guest.name), String::from);
    // The definition has no such device, and the image goes once the guest has resumed from it.
    if is_only_saved {
        return format!("virsh start {domain} && virsh shutdown {domain}");
    }
    let detach = |device: &DeviceRef| {
        let xml = String::from_iter(hostdev_xml(*device, false).lines().map(str::trim));
        format!("echo \"{xml}\" | virsh detach-device --config {domain} /dev/stdin")
    };
    let detachments = Vec::from_iter(devices.iter().map(detach)).join(" && ");
    let command = format!("{detachments} || virsh edit {domain}");
    if guest.running {
        format!("virsh shutdown {domain}; {command}")
    } else {
        command
    }
}

/// A guest, and what it has of one GPU.
pub struct GuestOnGpu<'a> {
    pub guest: &'a Guest,
    pub devices: Vec<DeviceRef>,
    /// Only its save image names the devices.
    pub is_only_saved: bool,
}

impl GuestOnGpu<'_> {
    /// Gives `None` if the guest's platform is not known.
    pub fn move_command(&self, nova: &NovaSettings, gpu: PciAddress) -> Option<String> {
        let guest = self.guest;
        match guest.platform.as_ref()? {
            GuestPlatform::Nova { .. } => nova_command(guest, &self.devices, nova, gpu),
            GuestPlatform::Libvirt => {
                Some(libvirt_command(guest, &self.devices, self.is_only_saved))
            }
            GuestPlatform::Proxmox { vmid } if guest.running => Some(format!(
                "qm shutdown {vmid} && qm migrate {vmid} OTHER-NODE"
            )),
            GuestPlatform::Proxmox { vmid } => Some(format!("qm migrate {vmid} OTHER-NODE")),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_nova_guest_moves_live_on_a_migratable_vf_and_never_on_the_whole_gpu() {
        let guest = Guest {
            name: "instance-1".into(),
            uuid: Some(uuid::Uuid::nil()),
            running: true,
            platform: None,
        };
        let gpu = "0000:65:00.0".parse().unwrap();
        let vf = "0000:65:00.4".parse().unwrap();
        for (address, live_migratable, is_live) in
            [(vf, true, true), (vf, false, false), (gpu, true, false)]
        {
            let mut nova = NovaSettings::default();
            nova.live_migratable = live_migratable;
            let command = nova_command(&guest, &[DeviceRef::Pci(address)], &nova, gpu).unwrap();
            assert_eq!(command.contains("--live-migration"), is_live, "{command}");
        }
    }
}
