//! The directories in which libvirt keeps its domains, their save images and their snapshots.

use std::io;
use std::path::Path;

use vgpuctl_core::model::{Claim, ClaimOrigin};

use super::{
    ClaimFileReader, ClaimSource, ClaimSourceScan, domain_xml, is_emptied_by_a_boot, save_image,
    truncate_name,
};
use crate::Host;

/// Kolla-Ansible keeps libvirt's directories in volumes, under Docker or Podman.
const DOMAIN_DIRS: [&str; 4] = [
    "/etc/libvirt/qemu",
    "/run/libvirt/qemu",
    "/var/lib/docker/volumes/nova_libvirt_qemu/_data",
    "/var/lib/containers/storage/volumes/nova_libvirt_qemu/_data",
];
const STATE_DIRS: [&str; 3] = [
    "/var/lib/libvirt/qemu",
    "/var/lib/docker/volumes/libvirtd/_data/qemu",
    "/var/lib/containers/storage/volumes/libvirtd/_data/qemu",
];
/// The limit is for one directory. Each hostdev is compared with the others when a device's guests
/// are listed.
const MAX_HOSTDEVS: usize = 4096;

pub fn sources(configured_dirs: &[String]) -> Vec<Box<dyn ClaimSource>> {
    let mut sources: Vec<Box<dyn ClaimSource>> = Vec::new();
    for directory in DOMAIN_DIRS {
        sources.push(Box::new(LibvirtDomainDir {
            directory: directory.to_owned(),
            is_configured: false,
        }));
    }
    for directory in STATE_DIRS {
        sources.push(Box::new(LibvirtDomainDir {
            directory: format!("{directory}/save"),
            is_configured: false,
        }));
        sources.push(Box::new(LibvirtSnapshotDir(format!(
            "{directory}/snapshot"
        ))));
    }
    for directory in configured_dirs {
        sources.push(Box::new(LibvirtDomainDir {
            directory: directory.clone(),
            is_configured: true,
        }));
    }
    sources
}

/// A directory of domain XML and save images.
struct LibvirtDomainDir {
    directory: String,
    /// The operator has listed the directory in `domain_dirs`.
    is_configured: bool,
}

impl ClaimSource for LibvirtDomainDir {
    fn directory(&self) -> &str {
        &self.directory
    }

    fn remedy_if_absent(&self, _host: &Host) -> Option<&'static str> {
        let is_expected = self.is_configured && !is_emptied_by_a_boot(&self.directory);
        is_expected.then_some("mount it, or check the path in `domain_dirs`")
    }

    fn read(&self, files: &mut ClaimFileReader) -> ClaimSourceScan {
        let mut reading = ClaimSourceScan::with_limit(MAX_HOSTDEVS);
        for path in reading.list(&files.host.root.path(&self.directory), files) {
            // The editor nano leaves its copy of a domain as `NAME.xml.save`.
            let is_editor_copy = has_extension(&path.with_extension(""), "xml");
            if has_extension(&path, "xml") {
                reading.add(&path, read_domain(&path, files));
            } else if has_extension(&path, "save") {
                match read_save_image(&path, files) {
                    Err(error) if is_editor_copy && error.kind() == io::ErrorKind::InvalidData => {}
                    claims => reading.add(&path, claims),
                }
            }
        }
        reading
    }
}

/// A directory that has a directory of snapshots for each guest.
struct LibvirtSnapshotDir(String);

impl ClaimSource for LibvirtSnapshotDir {
    fn directory(&self) -> &str {
        &self.0
    }

    fn has_only_snapshots(&self) -> bool {
        true
    }

    fn read(&self, files: &mut ClaimFileReader) -> ClaimSourceScan {
        let mut reading = ClaimSourceScan::with_limit(MAX_HOSTDEVS);
        let mut guests = reading.list(&files.host.root.path(&self.0), files);
        guests.retain(|path| path.is_dir());
        for directory in guests {
            let guest = truncate_name(&directory.file_name().unwrap_or_default().to_string_lossy());
            let mut snapshots = reading.list(&directory, files);
            snapshots.retain(|path| has_extension(path, "xml"));
            for path in snapshots {
                let xml = files.read_text(&path, domain_xml::MAX_BYTES);
                reading.add(
                    &path,
                    xml.and_then(|xml| domain_xml::parse_snapshot(&xml, &guest, files)),
                );
            }
        }
        reading
    }
}

fn has_extension(path: &Path, extension: &str) -> bool {
    path.extension().is_some_and(|actual| actual == extension)
}

fn read_domain(path: &Path, files: &mut ClaimFileReader) -> io::Result<Vec<Claim>> {
    let xml = files.read_text(path, domain_xml::MAX_BYTES)?;
    Ok(vec![domain_xml::parse_domain(&xml, files)?])
}

fn read_save_image(path: &Path, files: &mut ClaimFileReader) -> io::Result<Vec<Claim>> {
    let xml = save_image::domain_xml(files.open(path)?)?;
    Ok(vec![Claim {
        origin: ClaimOrigin::SaveImage,
        ..domain_xml::parse_domain(&xml, files)?
    }])
}
