//! Finds the versions of libvirt and of its QEMU, on the host or in a container. It runs neither.

use std::path::{Path, PathBuf};

use crate::cuda::MULTIARCH;
use crate::{Host, SoftwareVersion, files, find_process};

/// libvirt accepts a VF that stays on NVIDIA's driver from this release on.
const MIN_LIBVIRT_FOR_VENDOR_VFIO: SoftwareVersion = SoftwareVersion::new(9, 7, 0);
/// nova-compute does not start below these two versions if a `device_spec` has `live_migratable`.
const MIN_LIBVIRT_FOR_MIGRATION: SoftwareVersion = SoftwareVersion::new(10, 0, 0);
const MIN_QEMU_FOR_MIGRATION: SoftwareVersion = SoftwareVersion::new(8, 2, 2);

const DAEMONS: [&str; 2] = ["virtqemud", "libvirtd"];
/// libvirt keeps what it has learnt of each QEMU here, for root to read. A file has a few hundred
/// KiB.
const CAPABILITIES: &str = "var/cache/libvirt/qemu/capabilities";
const MAX_CAPABILITIES_BYTES: u64 = 8 << 20;

/// The versions of libvirt and of its QEMU. A version that cannot be told is `None`.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct LibvirtVersions {
    pub libvirt: Option<SoftwareVersion>,
    pub qemu: Option<SoftwareVersion>,
}

/// A running daemon may be in a container, so its own root counts, even if that cannot be read.
pub fn versions(host: &Host) -> LibvirtVersions {
    let daemon = DAEMONS.iter().find_map(|name| find_process(host, name));
    let daemon_root = daemon.map(|pid| format!("/proc/{pid}/root"));
    let root = host.root.path(&daemon_root.unwrap_or_default());
    LibvirtVersions {
        libvirt: libvirt_version(&root),
        qemu: qemu_version(&root),
    }
}

/// The library of release 9.7.1 is `libvirt.so.0.9007.1`.
fn libvirt_version(root: &Path) -> Option<SoftwareVersion> {
    let link = |dir: &&str| {
        std::fs::read_link(root.join(dir.trim_start_matches('/')).join("libvirt.so.0")).ok()
    };
    let library = [MULTIARCH, "/usr/lib64", "/usr/lib", "/usr/local/lib"]
        .iter()
        .find_map(link)?;
    let (release, patch) = library
        .file_name()?
        .to_str()?
        .strip_prefix("libvirt.so.0.")?
        .split_once('.')?;
    let release: u32 = release.parse().ok()?;
    Some(SoftwareVersion::new(
        release / 1000,
        release % 1000,
        patch.parse().ok()?,
    ))
}

/// The file of a QEMU that has been removed stays, so the latest version counts. Release 8.2.2 is
/// 8002002.
fn qemu_version(root: &Path) -> Option<SoftwareVersion> {
    let version_in = |path: &PathBuf| {
        let text = String::from_utf8(files::read(path, MAX_CAPABILITIES_BYTES).ok()?).ok()?;
        let number = text.lines().find_map(|line| {
            line.trim()
                .strip_prefix("<version>")?
                .strip_suffix("</version>")
        });
        let number: u32 = number?.parse().ok()?;
        Some(SoftwareVersion::new(
            number / 1_000_000,
            number / 1000 % 1000,
            number % 1000,
        ))
    };
    files::list_or_empty(&root.join(CAPABILITIES))
        .iter()
        .filter_map(version_in)
        .max()
}

impl LibvirtVersions {
    /// Says of each program that is too old for vendor VFIO, with or without live migration, what
    /// it keeps from working.
    pub fn shortfalls(self, is_live_migratable: bool) -> Vec<String> {
        let mut shortfalls = Vec::new();
        if let Some(libvirt) = self.libvirt
            && libvirt < MIN_LIBVIRT_FOR_VENDOR_VFIO
        {
            shortfalls.push(format!(
                "libvirt {libvirt} starts no guest on a vendor VFIO vGPU, which takes {MIN_LIBVIRT_FOR_VENDOR_VFIO}"
            ));
        }
        if !is_live_migratable {
            return shortfalls;
        }
        for (name, version, minimum) in [
            ("libvirt", self.libvirt, MIN_LIBVIRT_FOR_MIGRATION),
            ("QEMU", self.qemu, MIN_QEMU_FOR_MIGRATION),
        ] {
            if let Some(version) = version
                && version < minimum
            {
                shortfalls.push(format!(
                    "with `live_migratable`, nova-compute does not start on {name} {version}, as it takes {minimum}"
                ));
            }
        }
        shortfalls
    }
}
