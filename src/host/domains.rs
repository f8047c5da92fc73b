//! Reads which devices libvirt's domains name. It reads their files, because libvirt starts after us.

mod bounds;

use std::collections::BTreeSet;
use std::io;
use std::path::Path;

use roxmltree::{Document, Node};

use super::{Root, files};
use crate::config::HostSettings;
use crate::model::{DeviceRef, Domain, Guest, PciAddress, Usage};

const USUAL_DIRS: [&str; 4] = [
    "/etc/libvirt/qemu",
    "/run/libvirt/qemu",
    // Kolla-Ansible keeps them in a volume, under Docker or Podman.
    "/var/lib/docker/volumes/nova_libvirt_qemu/_data",
    "/var/lib/containers/storage/volumes/nova_libvirt_qemu/_data",
];
/// The most that libvirt itself reads of a domain.
const MAX_FILE_BYTES: u64 = 10 << 20;
/// In all domains together. Each is compared with the others when a device's guests are listed.
const MAX_HOSTDEVS: usize = 4096;
/// libvirt names a file after the guest, so no real name has as many.
const MAX_NAME_CHARACTERS: usize = 256;

/// Replaces what `usage` says about domains.
pub fn read_domains(root: &Root, settings: &HostSettings, usage: &mut Usage) {
    usage.domains.clear();
    usage.unreadable.clear();
    let (mut seen, mut hostdevs) = (BTreeSet::new(), 0);
    let dirs = USUAL_DIRS.into_iter().chain(settings.domain_dirs.iter().map(String::as_str));
    for dir in dirs.map(|dir| root.path(dir)).filter(|dir| seen.insert(dir.clone())) {
        let paths = files::list(&dir).unwrap_or_else(|error| {
            usage.unreadable.push(format!("{}: {error}", dir.display()));
            Vec::new()
        });
        for path in paths.iter().filter(|path| path.extension().is_some_and(|extension| extension == "xml")) {
            match read_domain(path) {
                Ok(domain) if hostdevs + domain.devices.len() > MAX_HOSTDEVS => usage.unreadable.push(
                    format!("{}: with it the domains have more than {MAX_HOSTDEVS} hostdevs", path.display()),
                ),
                Ok(domain) => {
                    hostdevs += domain.devices.len();
                    usage.domains.extend((!domain.devices.is_empty()).then_some(domain));
                }
                Err(error) if error.kind() == io::ErrorKind::NotFound && !path.is_symlink() => {}
                Err(error) => usage.unreadable.push(format!("{}: {error}", path.display())),
            }
        }
    }
}

/// `managed='no'`, or libvirt would take a VF from NVIDIA's driver, and give a whole GPU back to it.
pub fn hostdev_xml(device: DeviceRef) -> String {
    let (kind, address) = match device {
        DeviceRef::Mdev(uuid) => ("type='mdev' model='vfio-pci'", format!("uuid='{uuid}'")),
        DeviceRef::Pci(address) => {
            let (domain, bus, slot, function) = address.parts();
            (
                "type='pci'",
                format!(
                    "domain='{domain:#06x}' bus='{bus:#04x}' slot='{slot:#04x}' function='{function:#x}'"
                ),
            )
        }
    };
    format!(
        "<hostdev mode='subsystem' {kind} managed='no'>\n  <source>\n    <address {address}/>\n  </source>\n</hostdev>\n"
    )
}

fn read_domain(path: &Path) -> io::Result<Domain> {
    parse(&String::from_utf8_lossy(&files::read(path, MAX_FILE_BYTES)?)).map_err(io::Error::other)
}

fn child<'a>(node: Node<'a, 'a>, name: &str) -> Option<Node<'a, 'a>> {
    node.children().find(|child| child.has_tag_name(name))
}

fn clipped(text: &str) -> String {
    text.chars().take(MAX_NAME_CHARACTERS).collect()
}

fn parse(xml: &str) -> Result<Domain, String> {
    bounds::check(xml)?;
    // An error may quote a name of any length.
    let document = Document::parse(xml).map_err(|error| clipped(&error.to_string()))?;
    let top = document.root_element();
    // A running domain's file wraps it in its status.
    let running = top.has_tag_name("domstatus");
    let domain =
        if running { child(top, "domain") } else { Some(top).filter(|top| top.has_tag_name("domain")) };
    let domain = domain.ok_or("it holds no domain")?;
    let text = |name| child(domain, name).and_then(|node| node.text());
    let guest = Guest {
        name: clipped(text("name").unwrap_or("?")),
        uuid: text("uuid").and_then(|u| u.trim().parse().ok()),
        running,
    };
    let mut devices = Vec::new();
    for device in
        domain.children().filter(|node| node.has_tag_name("devices")).flat_map(|devices| devices.children())
    {
        // The `address` beside `source` is the guest's, and only the one inside it the host's.
        let address = child(device, "source").and_then(|source| child(source, "address"));
        let named = match (device.tag_name().name(), device.attribute("type")) {
            ("hostdev", Some("mdev")) => {
                address.and_then(|a| a.attribute("uuid")?.trim().parse().ok()).map(DeviceRef::Mdev)
            }
            ("hostdev", Some("pci")) => address.and_then(pci_address).map(DeviceRef::Pci),
            _ => continue,
        };
        devices.push(named.ok_or("it has a hostdev whose address cannot be read")?);
    }
    Ok(Domain { guest, devices })
}

/// libvirt reads these as C does: hexadecimal, octal or decimal, and 0 if absent.
fn pci_address(address: Node<'_, '_>) -> Option<PciAddress> {
    let number = |name| {
        let text = address.attribute(name).unwrap_or("0").trim().to_ascii_lowercase();
        let radix = if text.starts_with("0x") {
            16
        } else if text.starts_with('0') {
            8
        } else {
            10
        };
        u32::from_str_radix(text.trim_start_matches("0x"), radix).ok()
    };
    PciAddress::new(number("domain")?, number("bus")?, number("slot")?, number("function")?)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_the_address_inside_source_is_the_host_s() {
        let domain = parse(
            "<domstatus state='running'><domain><name>a &amp; b</name><devices>
               <hostdev type='pci'><source><address bus='23' slot='0x00' function='04'/></source>
                 <address type='pci' domain='0x0000' bus='0x05' slot='0x00' function='0x0'/></hostdev>
               <hostdev type='mdev'><source><address uuid='DD6FB582-C587-5602-8C50-5145C69F3074'/></source></hostdev>
               <hostdev type='usb'><source><address bus='1' device='2'/></source></hostdev>
             </devices></domain></domstatus>",
        )
        .unwrap();
        assert_eq!((domain.guest.name.as_str(), domain.guest.running), ("a & b", true));
        let devices: Vec<String> = domain.devices.iter().map(ToString::to_string).collect();
        assert_eq!(devices, ["0000:17:00.4", "dd6fb582-c587-5602-8c50-5145c69f3074"]);
    }

    #[test]
    fn what_cannot_be_understood_is_an_error_and_not_an_empty_domain() {
        let no_address = "<domain><devices><hostdev type='mdev'><source/></hostdev></devices></domain>";
        for xml in ["", "<domain>", "<network/>", no_address, &"<a>".repeat(1 << 20)] {
            assert!(parse(xml).is_err());
        }
    }
}
