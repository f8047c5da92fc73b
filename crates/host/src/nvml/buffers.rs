//! Provides the memory into which NVML's calls write their answers.

use std::ffi::c_char;
use std::mem::zeroed;

use nvml_wrapper_sys::bindings as sys;

use super::NvmlResult;

/// No list of NVML's has this many entries, so one call is enough, and no count can grow between
/// two calls.
pub const LIST_CAPACITY: u32 = 1024;

/// NVML's structs and handles, for which all-zero bytes are a valid value.
pub trait Zeroable: Copy {
    fn zero() -> Self {
        // SAFETY: the trait is implemented only below, for C types made of integers and raw
        // pointers.
        unsafe { zeroed() }
    }
}
impl Zeroable for u32 {}
impl Zeroable for u64 {}

macro_rules! zeroable {
    ($($name:ident)*) => { $(impl Zeroable for sys::$name {})* };
}
zeroable! {
    nvmlFieldValue_t
    nvmlMemory_t
    nvmlProcessInfo_t
    nvmlProcessUtilizationSample_t
    nvmlUtilization_t
    nvmlVgpuInstanceUtilizationSample_t
    nvmlVgpuLicenseInfo_t
    nvmlGpuInstance_t
    nvmlGpuInstanceInfo_t
    nvmlGpuInstancePlacement_t
    nvmlGpuInstanceProfileInfo_t
    nvmlComputeInstance_t
    nvmlComputeInstanceInfo_t
    nvmlComputeInstancePlacement_t
    nvmlComputeInstanceProfileInfo_t
    nvmlVgpuSchedulerCapabilities_t
    nvmlVgpuSchedulerGetState_t
    nvmlVgpuSchedulerSetState_t
    nvmlVgpuPlacementList_v1_t
    nvmlVgpuPlacementList_v2_t
}

/// Gives the value that a call writes through its pointer.
pub fn read_value<T: Zeroable>(call: impl FnOnce(*mut T) -> NvmlResult<()>) -> NvmlResult<T> {
    let mut value = T::zero();
    call(&raw mut value)?;
    Ok(value)
}

/// Gives the entries that a call writes into a buffer of at least `capacity` entries. The call
/// finds the buffer's size in the count.
pub fn read_list<T: Zeroable>(
    capacity: u32,
    call: impl FnOnce(*mut T, *mut u32) -> NvmlResult<()>,
) -> NvmlResult<Vec<T>> {
    let mut count = capacity.max(LIST_CAPACITY);
    let mut entries = vec![T::zero(); count as usize];
    call(entries.as_mut_ptr(), &raw mut count)?;
    entries.truncate(count as usize);
    Ok(entries)
}

/// Gives the text that a call writes into a buffer.
pub fn read_text(call: impl FnOnce(*mut c_char, u32) -> NvmlResult<()>) -> NvmlResult<String> {
    let mut bytes = [0u8; 128];
    call(bytes.as_mut_ptr().cast(), 128)?;
    let text = bytes.split(|byte| *byte == 0).next().unwrap_or_default();
    Ok(String::from_utf8_lossy(text).into_owned())
}

/// Computes `NVML_STRUCT_VERSION`, which the bindings lack.
pub const fn struct_version<T>(number: u32) -> u32 {
    size_of::<T>() as u32 | number << 24
}
