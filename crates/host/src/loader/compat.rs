//! Handles CUDA's forward compatibility: an image may bring a newer `libcuda` that works on the
//! host's older kernel driver.

use serde::Deserialize;

use super::rootfs::ContainerRootfs;
use crate::SoftwareVersion;

pub const DIR: &str = "/usr/local/cuda/compat";
const MAX_FILES: usize = 256;
/// An ELF file's notes follow its headers.
const NOTES_WITHIN_BYTES: u64 = 64 << 10;
const NOTE_OWNER: &[u8] = b"NVIDIA Corporation\0";

/// The JSON in the library's `.note.cuda.fwd_compatibility`.
#[derive(Deserialize)]
struct CudaCompatNote {
    /// The branches of the kernel driver that the library works on.
    driver: Vec<u32>,
}

/// Gives the names of the image's libraries if they are to be preferred to the host's, and
/// otherwise none.
pub fn libraries(rootfs: &ContainerRootfs, driver: SoftwareVersion) -> Vec<String> {
    let mut names = rootfs.list(DIR, MAX_FILES).unwrap_or_default();
    names.retain(|name| name.starts_with("lib") && name.contains(".so"));
    let libcuda_files: Vec<(&String, SoftwareVersion)> = names
        .iter()
        .filter_map(|name| Some((name, name.strip_prefix("libcuda.so.")?.parse().ok()?)))
        .collect();
    let [(name, version)] = libcuda_files[..] else {
        return Vec::new();
    };
    let Ok(head) = rootfs.read(&format!("{DIR}/{name}"), NOTES_WITHIN_BYTES) else {
        return Vec::new();
    };
    let is_preferred = match find_note(&head) {
        Some(note) => version > driver && note.driver.contains(&driver.major),
        None => version.major > driver.major,
    };
    if is_preferred { names } else { Vec::new() }
}

fn find_note(library: &[u8]) -> Option<CudaCompatNote> {
    let owner = library
        .windows(NOTE_OWNER.len())
        .position(|window| window == NOTE_OWNER)?;
    let mut texts = library
        .get(owner + NOTE_OWNER.len()..)?
        .split(|byte| *byte == 0);
    let text = texts.find(|text| !text.is_empty())?;
    serde_json::Deserializer::from_slice(text)
        .into_iter()
        .next()?
        .ok()
}
