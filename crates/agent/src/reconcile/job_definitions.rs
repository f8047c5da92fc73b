//! The definitions that jobs leave, one file for each GPU. Unlike the operator's they are read by every run,
//! as the records are, and they need no database to count.

use std::collections::BTreeMap;
use std::path::PathBuf;

use vgpuctl_core::config::Config;
use vgpuctl_core::model::{
    ConfigLocation, GpuDefinition, GpuSelector, PciAddress, Problem, ProblemCode,
};
use vgpuctl_core::paths::{self, HostRoot};
use vgpuctl_host::stored_file::StoredFile;

fn file(root: &HostRoot, gpu: PciAddress) -> StoredFile<'_> {
    StoredFile::persistent(root, &paths::JOB_DEFINITIONS.name(gpu))
}

pub fn path(root: &HostRoot, gpu: PciAddress) -> PathBuf {
    file(root, gpu).path().to_owned()
}

pub fn exists(root: &HostRoot, gpu: PciAddress) -> bool {
    file(root, gpu).exists()
}

pub fn read(root: &HostRoot, gpu: PciAddress) -> Result<Option<String>, Problem> {
    file(root, gpu)
        .read()
        .map_err(|error| damaged(root, gpu, &error.to_string()))
}

/// Writes the GPU's definition, or deletes it if `text` is `None`.
pub fn write(root: &HostRoot, gpu: PciAddress, text: Option<&str>) -> Result<(), Problem> {
    let file = file(root, gpu);
    text.map_or_else(|| file.remove(), |text| file.write(text))
}

fn damaged(root: &HostRoot, gpu: PciAddress, cause: &str) -> Problem {
    let message = format!("cannot read {}: {cause}", path(root, gpu).display());
    Problem::invalid(
        ProblemCode::StateCorrupt,
        message,
        format!("restore the file, or run a job for {gpu} again"),
    )
}

/// Loads the definitions of these GPUs. A damaged one holds its GPU at the last applied layout.
pub(super) fn load(
    root: &HostRoot,
    gpus: impl Iterator<Item = PciAddress>,
) -> BTreeMap<PciAddress, GpuDefinition> {
    let of_gpu = |gpu: PciAddress| {
        let file = path(root, gpu).display().to_string();
        let selector = GpuSelector::Address(gpu);
        let parse = |text: String| {
            let config = Config::default().with_file(&file, &text);
            match <[GpuDefinition; 1]>::try_from(config.definitions) {
                Ok([only]) if only.selector == selector && config.problems.is_empty() => Ok(only),
                _ => Err(damaged(root, gpu, "it is not one definition of that GPU")),
            }
        };
        let definition = read(root, gpu)
            .transpose()?
            .and_then(parse)
            .unwrap_or_else(|problem| {
                let place = ConfigLocation {
                    file,
                    line: 1,
                    span: 1..1,
                    ..ConfigLocation::default()
                };
                GpuDefinition {
                    location: place,
                    selector,
                    hostname: None,
                    spec: Err(vec![problem]),
                }
            });
        Some((gpu, definition))
    };
    gpus.filter_map(of_gpu).collect()
}
