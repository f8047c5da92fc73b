//! The ways to cut a GPU into equal time-sliced vGPUs.

use std::cmp::Reverse;
use std::collections::BTreeSet;

use crate::model::{Gpu, Series, TypeCatalogue, VgpuType};

fn sliced(catalogue: &TypeCatalogue, series: Option<Series>) -> impl Iterator<Item = &VgpuType> {
    catalogue.types.iter().filter(move |kind| {
        kind.backing.is_none()
            && kind.max_instances.is_some_and(|max| max > 0)
            && series.is_none_or(|series| kind.series() == Some(series.letter()))
    })
}

/// The first is the default.
pub fn series_on_offer(catalogue: &TypeCatalogue) -> Vec<Series> {
    Series::ALL
        .into_iter()
        .filter(|series| sliced(catalogue, Some(*series)).next().is_some())
        .collect()
}

fn of_series(catalogue: &TypeCatalogue, series: Option<Series>) -> impl Iterator<Item = &VgpuType> {
    sliced(
        catalogue,
        series.or_else(|| series_on_offer(catalogue).first().copied()),
    )
}

/// The largest type of which exactly `count` fit.
pub(super) fn filling(
    catalogue: &TypeCatalogue,
    count: u32,
    series: Option<Series>,
) -> Option<&VgpuType> {
    let exact = of_series(catalogue, series).filter(|kind| kind.max_instances == Some(count));
    exact.min_by_key(|kind| (Reverse(kind.framebuffer_mib), kind.name.len(), &kind.id))
}

/// What `equal_vgpus` can be.
pub fn equal_counts(gpu: &Gpu, series: Option<Series>) -> BTreeSet<u32> {
    let Some(catalogue) = &gpu.catalogue else {
        return BTreeSet::new();
    };
    let counts = of_series(catalogue, series).filter_map(|kind| kind.max_instances);
    counts
        .filter(|count| !catalogue.sriov || *count <= gpu.total_vfs.into())
        .collect()
}
