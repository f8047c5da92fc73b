#![no_main]

libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    vgpuctl_fuzzing::mdevctl_definitions(input);
});
libfuzzer_sys::fuzz_mutator!(|data: &mut [u8], size: usize, most: usize, seed: u32| {
    vgpuctl_fuzz::mutate(data, size, most, seed)
});
