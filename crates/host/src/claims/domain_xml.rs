//! Reads and writes the parts of libvirt's XML that name a host's devices.

use std::io;

use roxmltree::{Document, Node};
use vgpuctl_core::model::{Claim, ClaimOrigin, DeviceRef, Guest, GuestPlatform, PciAddress};

use super::{ClaimFileReader, qemu, truncate_name, xml_bounds};

/// libvirt itself reads no more of a domain.
pub const MAX_BYTES: u64 = 10 << 20;

/// Gives a device's `<hostdev>` element. Only a plain VF is libvirt's to bind: it would take any other VF from
/// NVIDIA's driver, and give a whole GPU back to it.
pub fn hostdev_xml(device: DeviceRef, is_plain_vf: bool) -> String {
    let managed = if is_plain_vf { "yes" } else { "no" };
    let (type_attributes, address) = match device {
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
        "<hostdev mode='subsystem' {type_attributes} managed='{managed}'>\n  <source>\n    <address {address}/>\n  </source>\n</hostdev>\n"
    )
}

/// Reads a domain, or the status file of a running one, which wraps it.
pub fn parse_domain(xml: &str, files: &mut ClaimFileReader) -> io::Result<Claim> {
    let document = parse_document(xml)?;
    let root = document.root_element();
    let running = root.has_tag_name("domstatus");
    let domain = if running {
        child(root, "domain")
    } else {
        Some(root)
    };
    let domain = domain.filter(|node| node.has_tag_name("domain"));
    let domain = domain.ok_or_else(|| io::Error::other("it holds no domain"))?;
    let guest = Guest {
        name: truncate_name(text(domain, "name").unwrap_or("?")),
        uuid: uuid(domain),
        running,
        platform: Some(platform(domain)),
    };
    Ok(Claim::new(
        guest,
        ClaimOrigin::Definition,
        devices(domain, files)?,
    ))
}

/// A snapshot of a running guest has the domain as it ran, and also as it was defined.
pub fn parse_snapshot(
    xml: &str,
    guest: &str,
    files: &mut ClaimFileReader,
) -> io::Result<Vec<Claim>> {
    let document = parse_document(xml)?;
    let root = document.root_element();
    if !root.has_tag_name("domainsnapshot") {
        return Err(io::Error::other("it holds no snapshot"));
    }
    let guest = Guest {
        name: guest.to_owned(),
        uuid: child(root, "domain").and_then(uuid),
        running: false,
        platform: Some(GuestPlatform::Libvirt),
    };
    let origin = ClaimOrigin::Snapshot(truncate_name(text(root, "name").unwrap_or("?")));
    let mut claim = Claim::new(guest, origin, Vec::new());
    for domain in children(root, "domain").chain(children(root, "inactiveDomain")) {
        claim.devices.extend(devices(domain, files)?);
    }
    claim.devices.sort_unstable();
    claim.devices.dedup();
    Ok(vec![claim])
}

fn parse_document(xml: &str) -> io::Result<Document<'_>> {
    xml_bounds::check(xml).map_err(io::Error::other)?;
    // An error may quote a name of any length.
    Document::parse(xml).map_err(|error| io::Error::other(truncate_name(&error.to_string())))
}

/// The namespace is not compared, so that any prefix for QEMU's will do.
fn children<'a>(node: Node<'a, 'a>, name: &'a str) -> impl Iterator<Item = Node<'a, 'a>> {
    node.children()
        .filter(move |child| child.tag_name().name() == name)
}

fn child<'a>(node: Node<'a, 'a>, name: &'a str) -> Option<Node<'a, 'a>> {
    children(node, name).next()
}

fn text<'a>(node: Node<'a, 'a>, name: &'a str) -> Option<&'a str> {
    child(node, name)?.text()
}

fn uuid(domain: Node<'_, '_>) -> Option<uuid::Uuid> {
    text(domain, "uuid")?.trim().parse().ok()
}

/// Nova names the instance and its owner in the domain's metadata. The namespace ends in a version.
fn platform(domain: Node<'_, '_>) -> GuestPlatform {
    let is_of_nova = |node: &Node<'_, '_>| {
        let namespace = node.tag_name().namespace().unwrap_or_default();
        namespace.starts_with("http://openstack.org/xmlns/libvirt/nova/")
    };
    let mut instances =
        children(domain, "metadata").flat_map(|metadata| children(metadata, "instance"));
    let Some(instance) = instances.find(is_of_nova) else {
        return GuestPlatform::Libvirt;
    };
    let project = child(instance, "owner").and_then(|owner| child(owner, "project"));
    let project_id = project
        .and_then(|project| project.attribute("uuid"))
        .unwrap_or("?");
    let name = text(instance, "name").or(text(domain, "name"));
    GuestPlatform::Nova {
        instance: truncate_name(name.unwrap_or("?")),
        project: truncate_name(
            project
                .and_then(|project| project.text())
                .unwrap_or(project_id),
        ),
        project_id: truncate_name(project_id),
    }
}

fn devices(domain: Node<'_, '_>, files: &mut ClaimFileReader) -> io::Result<Vec<DeviceRef>> {
    let mut devices = hostdevs(domain)?;
    let arguments = children(domain, "commandline").flat_map(|line| children(line, "arg"));
    let arguments: Vec<String> = arguments
        .filter_map(|arg| arg.attribute("value"))
        .map(str::to_owned)
        .collect();
    devices.extend(qemu::devices(&arguments, files)?);
    // `<qemu:override>` can point one of libvirt's own hostdevs at another device.
    for node in children(domain, "override").flat_map(|node| node.descendants()) {
        if let (Some(property), Some(value)) = (node.attribute("name"), node.attribute("value"))
            && qemu::may_be_of_vfio_pci(property, value)
        {
            devices.extend(qemu::device(property, value, files)?);
        }
    }
    Ok(devices)
}

fn hostdevs(domain: Node<'_, '_>) -> io::Result<Vec<DeviceRef>> {
    let mut devices = Vec::new();
    for hostdev in children(domain, "devices").flat_map(|devices| children(devices, "hostdev")) {
        // The `address` beside `source` is the guest's, and only the one inside it the host's.
        let address = child(hostdev, "source").and_then(|source| child(source, "address"));
        let device = match hostdev.attribute("type") {
            Some("mdev") => address
                .and_then(|node| node.attribute("uuid")?.trim().parse().ok())
                .map(DeviceRef::Mdev),
            Some("pci") => address.and_then(pci_address).map(DeviceRef::Pci),
            _ => continue,
        };
        let unreadable = || io::Error::other("it has a hostdev whose address cannot be read");
        devices.push(device.ok_or_else(unreadable)?);
    }
    Ok(devices)
}

/// Reads an `<address>`. libvirt reads its numbers as C does: hexadecimal, octal or decimal, and 0
/// if absent.
fn pci_address(address: Node<'_, '_>) -> Option<PciAddress> {
    let number = |name| {
        let text = address
            .attribute(name)
            .unwrap_or("0")
            .trim()
            .to_ascii_lowercase();
        let radix = if text.starts_with("0x") {
            16
        } else if text.starts_with('0') {
            8
        } else {
            10
        };
        u32::from_str_radix(text.trim_start_matches("0x"), radix).ok()
    };
    PciAddress::new(
        number("domain")?,
        number("bus")?,
        number("slot")?,
        number("function")?,
    )
}

#[cfg(test)]
mod tests {

    use super::*;

    fn parse(xml: &str) -> io::Result<Claim> {
        parse_domain(
            xml,
            &mut ClaimFileReader::new(&crate::Host::linux(tempfile::tempdir()?.path())),
        )
    }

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
        assert_eq!(
            (domain.guest.name.as_str(), domain.guest.running),
            ("a & b", true)
        );
        let devices: Vec<String> = domain.devices.iter().map(ToString::to_string).collect();
        assert_eq!(
            devices,
            ["0000:17:00.4", "dd6fb582-c587-5602-8c50-5145c69f3074"]
        );
    }

    #[test]
    fn what_cannot_be_understood_is_an_error_and_not_an_empty_domain() {
        let no_address =
            "<domain><devices><hostdev type='mdev'><source/></hostdev></devices></domain>";
        for xml in [
            "",
            "<domain>",
            "<network/>",
            no_address,
            &"<a>".repeat(1 << 20),
        ] {
            assert!(parse(xml).is_err());
        }
    }
}
