//! The ways to partition a GPU into equal time-sliced vGPUs.

use std::cmp::Reverse;
use std::collections::BTreeSet;

use crate::model::{ObservedGpu, TypeCatalogue, VgpuSeries, VgpuType};

fn time_sliced(
    catalogue: &TypeCatalogue,
    series: Option<VgpuSeries>,
) -> impl Iterator<Item = &VgpuType> {
    catalogue.types.iter().filter(move |vgpu_type| {
        vgpu_type.backing.is_none()
            && vgpu_type.max_instances.is_some_and(|max| max > 0)
            && series.is_none_or(|series| vgpu_type.series() == Some(series.letter()))
    })
}

/// Returns the series of the GPU's time-sliced types, with the default first.
pub fn offered_series(catalogue: &TypeCatalogue) -> Vec<VgpuSeries> {
    VgpuSeries::ALL
        .into_iter()
        .filter(|series| time_sliced(catalogue, Some(*series)).next().is_some())
        .collect()
}

fn of_series(
    catalogue: &TypeCatalogue,
    series: Option<VgpuSeries>,
) -> impl Iterator<Item = &VgpuType> {
    time_sliced(
        catalogue,
        series.or_else(|| offered_series(catalogue).first().copied()),
    )
}

/// Returns the largest type of which exactly `count` fit.
pub(super) fn type_for_count(
    catalogue: &TypeCatalogue,
    count: u32,
    series: Option<VgpuSeries>,
) -> Option<&VgpuType> {
    let exact =
        of_series(catalogue, series).filter(|vgpu_type| vgpu_type.max_instances == Some(count));
    exact.min_by_key(|vgpu_type| {
        (
            Reverse(vgpu_type.framebuffer_mib),
            vgpu_type.name.len(),
            &vgpu_type.id,
        )
    })
}

/// Returns the values that `equal_vgpus` can have on this GPU.
pub fn equal_counts(gpu: &ObservedGpu, series: Option<VgpuSeries>) -> BTreeSet<u32> {
    let Some(catalogue) = &gpu.catalogue else {
        return BTreeSet::new();
    };
    let counts = of_series(catalogue, series).filter_map(|vgpu_type| vgpu_type.max_instances);
    counts
        .filter(|count| !catalogue.sriov || *count <= gpu.total_vfs.into())
        .collect()
}
