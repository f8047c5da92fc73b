//! How much of a GPU a share really takes, and what to tell a user whose share is refused for that.
//! This module is pure.

use vgpuctl_core::model::{
    GpuCudaDetails, MigProfile, ObservedGpu, PciAddress, Problem, ProblemCode, TypeCatalogue,
    comma_separated,
};

use crate::pool::PoolDeviceKind;

/// A share that asks for less than this percentage of both the compute and the memory gets no whole
/// GPU.
const NEARLY_WHOLE_PERCENT: u64 = 80;
/// MPS's server has a context of its own on the GPU. The size is an allowance, and has not been
/// measured.
const MPS_SERVER_MIB: u64 = 128;
/// The driver is assumed to keep the memory divided by this number, if it does not say.
const ASSUMED_RESERVE_DIVISOR: u64 = 32;
pub const WAIVE_ISOLATION_HINT: &str = "`--isolation waived` takes just what is asked, outside MIG";

fn named_mib(profile: &MigProfile) -> u64 {
    u64::from(profile.name.gigabytes) * 1024
}

/// Gives the smallest profile with enough compute and memory. A profile has a little less memory
/// than its name says, and whoever asks for just that size means the profile.
pub fn smallest_profile(
    catalogue: &TypeCatalogue,
    percent: u32,
    memory_mib: u64,
) -> Option<&MigProfile> {
    let is_enough = |profile: &&MigProfile| {
        (profile.memory_mib >= memory_mib || named_mib(profile) == memory_mib)
            && catalogue.percent_of(&profile.name) >= percent
    };
    catalogue
        .plain_profiles()
        .filter(is_enough)
        .min_by_key(|profile| (profile.name.gigabytes, profile.name.slices))
}

fn describe_size(catalogue: &TypeCatalogue, profile: &MigProfile) -> String {
    format!(
        "{}% with {}GB ({})",
        catalogue.percent_of(&profile.name),
        profile.name.gigabytes,
        profile.name
    )
}

/// Refuses a `profile` that is the whole GPU to a share of far less.
pub fn check_whole(
    gpu: PciAddress,
    catalogue: &TypeCatalogue,
    profile: &MigProfile,
    percent: u32,
    memory_mib: u64,
) -> Result<(), Problem> {
    let is_whole = |profile: &MigProfile| catalogue.percent_of(&profile.name) == 100;
    let is_nearly_whole = u64::from(percent) >= NEARLY_WHOLE_PERCENT
        || memory_mib * 100 >= NEARLY_WHOLE_PERCENT * profile.memory_mib;
    if !is_whole(profile) || is_nearly_whole {
        return Ok(());
    }
    let smaller = catalogue
        .plain_profiles()
        .filter(|profile| !is_whole(profile));
    let next = smaller.max_by_key(|profile| (profile.name.gigabytes, profile.name.slices));
    let sizes = comma_separated(
        next.into_iter()
            .chain([profile])
            .map(|profile| describe_size(catalogue, profile)),
    );
    let message =
        format!("MIG would round {percent}% with {memory_mib} MiB up to the whole of {gpu}");
    Err(Problem::invalid(
        ProblemCode::RoundsUp,
        message,
        format!("the nearest sizes are {sizes}; {WAIVE_ISOLATION_HINT}"),
    ))
}

/// Gives the GPU's memory, or 0 if that is not known.
pub fn total_mib(gpu: &ObservedGpu) -> u64 {
    gpu.catalogue
        .as_ref()
        .and_then(|catalogue| catalogue.memory_mib)
        .unwrap_or(0)
}

/// Gives the memory that all the shares of a GPU may have together in this form.
pub fn usable_outside_mig(
    total_mib: u64,
    cuda: Option<GpuCudaDetails>,
    form: PoolDeviceKind,
) -> u64 {
    let server_mib = if form == PoolDeviceKind::Mps {
        MPS_SERVER_MIB
    } else {
        0
    };
    let reserved_mib = cuda
        .and_then(|cuda| cuda.reserved_mib)
        .unwrap_or(total_mib / ASSUMED_RESERVE_DIVISOR);
    total_mib
        .saturating_sub(reserved_mib)
        .saturating_sub(server_mib)
}
