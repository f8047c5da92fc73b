//! The files in which libvirt and Proxmox keep the simulated guests.

use std::path::PathBuf;
use std::{fs, io};

use serde::{Deserialize, Serialize};
use uuid::Uuid;
use vgpuctl_core::model::{DeviceRef, Problem};
use vgpuctl_core::paths::HostRoot;
use vgpuctl_host::{files, hostdev_xml};

use crate::state::{SimGuest, SimState, invalid, not_found};

const DOMAINS: &str = "/etc/libvirt/qemu";
const STATUSES: &str = "/run/libvirt/qemu";
const SAVE_IMAGES: &str = "/var/lib/libvirt/qemu/save";
const SNAPSHOTS: &str = "/var/lib/libvirt/qemu/snapshot";
const VM_CONFIGS: &str = "/etc/pve/qemu-server";
/// Each of these directories may be a file system of its own.
const MOUNT_POINTS: [&str; 3] = [DOMAINS, "/var/lib/libvirt", "/etc/pve"];
const UNMOUNTED: &str = "/sim/unmounted";

/// The way in which a guest names its devices.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize, clap::ValueEnum)]
#[serde(rename_all = "snake_case")]
pub enum GuestDeviceNaming {
    /// A libvirt domain's hostdevs
    #[default]
    Hostdev,
    /// A libvirt domain's raw QEMU arguments
    QemuArguments,
    /// Once it is shut off, only libvirt's save image of it
    SaveImage,
    /// A Proxmox VM config
    Proxmox,
}

impl SimState {
    /// Brings the platform's files of a guest up to date, or deletes them if there is no such guest.
    pub(super) fn write_guest_files(&self, root: &HostRoot, name: &str) -> Result<(), Problem> {
        let guest = self.guests.get(name);
        let is_running = self.is_guest_running(name);
        let mut domain = None;
        let mut status = None;
        let mut save_image = None;
        let mut vm_config = None;
        match guest {
            None => {}
            Some(guest) if guest.named_in == GuestDeviceNaming::Proxmox => {
                vm_config = Some(proxmox_config(name, guest))
            }
            Some(guest) if is_running => {
                let xml = domain_xml(name, guest);
                status = Some(format!(
                    "<domstatus state='running' reason='booted'>\n{xml}</domstatus>\n"
                ));
                domain = Some(xml);
            }
            Some(guest) if guest.named_in == GuestDeviceNaming::SaveImage => {
                save_image = Some(save_image_of(&domain_xml(name, guest)));
                domain = Some(domain_xml(
                    name,
                    &SimGuest {
                        devices: Vec::new(),
                        ..guest.clone()
                    },
                ));
            }
            Some(guest) => domain = Some(domain_xml(name, guest)),
        }
        let vmid =
            100 + Uuid::new_v5(&Uuid::NAMESPACE_OID, name.as_bytes()).as_u128() % 999_999_000;
        for (path, content) in [
            (format!("{SAVE_IMAGES}/{name}.save"), save_image),
            (format!("{DOMAINS}/{name}.xml"), domain),
            (format!("{STATUSES}/{name}.xml"), status),
            (format!("{VM_CONFIGS}/{vmid}.conf"), vm_config),
        ] {
            let path = root.path(&path);
            let written = match content {
                Some(text) => files::replace(&path, text.as_bytes()),
                None => files::remove(&path),
            };
            written.map_err(files::write_problem(&path))?;
        }
        Ok(())
    }

    /// Takes a snapshot of a libvirt guest. The snapshot outlasts the guest, so that it can be all
    /// that names a device.
    pub fn snapshot_guest(&self, root: &HostRoot, name: &str) -> Result<(), Problem> {
        self.require_mounted()?;
        let guest = self
            .guests
            .get(name)
            .ok_or_else(|| not_found("guest", name))?;
        let directory = root.path(SNAPSHOTS).join(name);
        let number = files::list(&directory).unwrap_or_default().len() + 1;
        let xml = format!(
            "<domainsnapshot>\n<name>s{number}</name>\n{}</domainsnapshot>\n",
            domain_xml(name, guest)
        );
        let path = directory.join(format!("s{number}.xml"));
        files::replace(&path, xml.as_bytes()).map_err(files::write_problem(&path))
    }

    pub(super) fn require_mounted(&self) -> Result<(), Problem> {
        if self.is_unmounted {
            return Err(invalid(
                "the file systems with the guests are not mounted",
                "run `sim fault clear`",
            ));
        }
        Ok(())
    }

    /// Takes away the file systems with the guests' definitions, and leaves their empty mount points.
    pub fn unmount_guests(&mut self, root: &HostRoot) -> Result<(), Problem> {
        self.require_mounted()?;
        self.is_unmounted = true;
        move_mounts(root, |mount_point, aside| {
            if mount_point.exists() {
                fs::create_dir_all(root.path(UNMOUNTED))?;
                fs::rename(mount_point, aside)?;
                fs::create_dir(mount_point)?;
            }
            Ok(())
        })
    }

    pub fn mount_guests(&mut self, root: &HostRoot) -> Result<(), Problem> {
        self.is_unmounted = false;
        move_mounts(root, |mount_point, aside| {
            if aside.exists() {
                fs::rename(aside, mount_point)
            } else {
                Ok(())
            }
        })
    }
}

/// Calls `move_mount` with each mount point, and the place in which its file system is kept while
/// it is not mounted.
fn move_mounts(
    root: &HostRoot,
    move_mount: impl Fn(&PathBuf, &PathBuf) -> io::Result<()>,
) -> Result<(), Problem> {
    for name in MOUNT_POINTS {
        let mount_point = root.path(name);
        let aside = root.path(UNMOUNTED).join(name.replace('/', "-"));
        move_mount(&mount_point, &aside).map_err(files::write_problem(&mount_point))?;
    }
    Ok(())
}

fn qemu_device(device: DeviceRef) -> String {
    match device {
        DeviceRef::Mdev(uuid) => format!("vfio-pci,sysfsdev=/sys/bus/mdev/devices/{uuid}"),
        DeviceRef::Pci(address) => format!("vfio-pci,host={address}"),
    }
}

fn xml_text(text: &str) -> String {
    text.replace('&', "&amp;")
        .replace('<', "&lt;")
        .replace('>', "&gt;")
}

fn nova_metadata((instance, project): &(String, String)) -> String {
    format!(
        "  <metadata>\n    <nova:instance xmlns:nova='http://openstack.org/xmlns/libvirt/nova/1.1'>\n      \
         <nova:name>{}</nova:name>\n      <nova:owner><nova:project uuid='{}'>{}</nova:project></nova:owner>\n    \
         </nova:instance>\n  </metadata>\n",
        xml_text(instance),
        Uuid::new_v5(&Uuid::NAMESPACE_OID, project.as_bytes()).simple(),
        xml_text(project)
    )
}

fn domain_xml(name: &str, guest: &SimGuest) -> String {
    let name = xml_text(name);
    let metadata = guest
        .in_nova
        .as_ref()
        .map(nova_metadata)
        .unwrap_or_default();
    let devices = guest.devices.iter().map(|(device, _)| *device);
    let body = if guest.named_in == GuestDeviceNaming::QemuArguments {
        let argument = |device| {
            format!(
                "<qemu:arg value='-device'/>\n<qemu:arg value='{}'/>\n",
                qemu_device(device)
            )
        };
        let namespace = "xmlns:qemu='http://libvirt.org/schemas/domain/qemu/1.0'";
        format!(
            "  <qemu:commandline {namespace}>\n{}  </qemu:commandline>\n",
            devices.map(argument).collect::<String>()
        )
    } else {
        format!(
            "  <devices>\n{}  </devices>\n",
            devices
                .map(|device| hostdev_xml(device, false))
                .collect::<String>()
        )
    };
    format!(
        "<domain type='kvm'>\n  <name>{name}</name>\n  <uuid>{}</uuid>\n{metadata}{body}</domain>\n",
        guest.uuid
    )
}

/// The header has the magic, version 2 and 18 more numbers, which vgpuctl has no use for.
fn save_image_of(xml: &str) -> String {
    format!(
        "LibvirtQemudSave\u{2}{}{xml}\0QEVM",
        "\0".repeat(3 + 18 * 4)
    )
}

/// Proxmox has no key for an mdev that exists already, so such a device goes in `args`.
fn proxmox_config(name: &str, guest: &SimGuest) -> String {
    let mut config = format!(
        "name: {}\nsmbios1: uuid={}\n",
        name.replace('\n', " "),
        guest.uuid
    );
    let mut arguments = Vec::new();
    for (index, (device, _)) in guest.devices.iter().enumerate() {
        match device {
            DeviceRef::Pci(address) if index < 16 => {
                config += &format!("hostpci{index}: {address},driver=keep\n")
            }
            _ => arguments.push(format!("-device {}", qemu_device(*device))),
        }
    }
    if !arguments.is_empty() {
        config += &format!("args: {}\n", arguments.join(" "));
    }
    config
}
