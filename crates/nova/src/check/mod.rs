//! `nova check`: the host against Nova's config, and against Placement. It writes nothing.

mod conf;
mod placement;
mod versions;

use vgpuctl_agent::reconcile::RunReport;
use vgpuctl_core::model::Gpu;

pub use conf::compare_conf;
pub use placement::compare_placement;
pub use versions::is_live_migratable;

/// The GPUs whose every vGPU is ours. What Nova has for any other is the operator's own business.
fn managed(report: &RunReport) -> impl Iterator<Item = &Gpu> {
    let cut = report.gpus.iter().filter(|found| {
        found
            .observed
            .layout
            .as_ref()
            .is_some_and(|layout| !layout.passthrough)
    });
    cut.filter_map(|found| found.observed.gpu.as_ref())
}
