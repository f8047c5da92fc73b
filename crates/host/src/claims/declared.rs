//! The claims that an operator writes down for guests that no platform stores, such as plain QEMU's and
//! cloud-hypervisor's.

use std::io;
use std::path::Path;

use serde::Deserialize;
use vgpuctl_core::config::{ConfigSyntax, repair_syntax};
use vgpuctl_core::model::{Claim, ClaimOrigin, DeviceRef, Guest};

use super::{ClaimFileReader, ClaimSource, ClaimSourceScan, truncate_name};

const DIRECTORY: &str = "/etc/vgpuctl/claims.d";
const MAX_FILE_BYTES: u64 = 1 << 20;
const MAX_DEVICES: usize = 4096;

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct ClaimsFile {
    #[serde(default)]
    guests: Vec<DeclaredGuest>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct DeclaredGuest {
    name: String,
    devices: Vec<String>,
}

pub struct DeclaredClaims;

/// Takes a UUID or an address, or the path in sysfs that QEMU and cloud-hypervisor are given.
fn parse_device(text: &str) -> io::Result<DeviceRef> {
    let name = text
        .trim()
        .trim_end_matches('/')
        .rsplit('/')
        .next()
        .unwrap_or_default();
    name.parse()
        .map_err(|cause| io::Error::other(format!("the device {:?}: {cause}", truncate_name(text))))
}

fn parse_claims(text: &str) -> io::Result<Vec<Claim>> {
    let text = repair_syntax(text, ConfigSyntax::Toml);
    let file: ClaimsFile = toml::from_str(&text).map_err(|error: toml::de::Error| {
        let before = error
            .span()
            .and_then(|span| text.get(..span.start))
            .unwrap_or_default();
        io::Error::other(format!(
            "line {}: {}",
            before.matches('\n').count() + 1,
            truncate_name(error.message())
        ))
    })?;
    let claim = |declared: DeclaredGuest| {
        let devices = declared
            .devices
            .iter()
            .map(|text| parse_device(text))
            .collect::<io::Result<_>>()?;
        let guest = Guest {
            name: truncate_name(&declared.name),
            uuid: None,
            running: false,
            platform: None,
        };
        Ok(Claim::new(guest, ClaimOrigin::Definition, devices))
    };
    file.guests.into_iter().map(claim).collect()
}

/// Editors and package managers leave such files beside the real ones.
fn is_leftover(path: &Path) -> bool {
    let name = path.file_name().unwrap_or_default().to_string_lossy();
    name.starts_with(['.', '#'])
        || name.ends_with('~')
        || name.contains(".toml.") && !name.ends_with(".txt")
}

impl ClaimSource for DeclaredClaims {
    fn directory(&self) -> &str {
        DIRECTORY
    }

    /// Every other file is read, whatever its name ends in, since one that was passed over would cost a guest its device.
    fn read(&self, files: &mut ClaimFileReader) -> ClaimSourceScan {
        let mut scan = ClaimSourceScan::with_limit(MAX_DEVICES);
        for path in scan.list(&files.host.root.path(DIRECTORY), files) {
            if !is_leftover(&path) {
                let text = files.read_text(&path, MAX_FILE_BYTES);
                scan.add(&path, text.and_then(|text| parse_claims(&text)));
            }
        }
        scan
    }
}
