//! The classes that a host's own nova.conf gives its vGPUs, which flavors already ask for.

use std::collections::BTreeMap;
use std::path::PathBuf;

use vgpuctl_agent::reconcile::RunReport;
use vgpuctl_core::config::NovaRelease;
use vgpuctl_core::model::{
    Gpu, Problem, ProblemCode, ProblemKind, ResourceClass, TypeId, Vgpu, VgpuInterface,
};

use crate::reading::{NovaConf, NovaConfSources, RELEASE_MATTERS};

/// What Nova makes of one vGPU.
fn class_of(reading: &NovaConf, gpu: &Gpu, vgpu: &Vgpu) -> Option<String> {
    match vgpu.vf.map(|_| gpu.interface) {
        Some(VgpuInterface::Vfio) => Some(
            reading
                .pci
                .spec_for(vgpu.parent, gpu.address, gpu.id)?
                .class(gpu.id),
        ),
        _ => reading
            .mdevs
            .of_parent(vgpu.parent)
            .filter(|entry| entry.type_id == vgpu.type_id.as_str())
            .map(|entry| entry.class.to_string()),
    }
}

/// By type, with a warning for each that cannot be kept.
pub fn classes_in_use(
    files: Vec<PathBuf>,
    release: Option<NovaRelease>,
    report: &RunReport,
) -> Result<(BTreeMap<TypeId, ResourceClass>, Vec<Problem>), Problem> {
    let reading = NovaConf::load(&NovaConfSources::named(files, Vec::new()), release)
        .map_err(|problem| problem.with_kind(ProblemKind::Invalid))?;
    let (mut classes, mut problems) = (BTreeMap::new(), Vec::new());
    for (gpu, layout) in report
        .gpus
        .iter()
        .filter_map(|found| Some((found.observed.gpu.as_ref()?, &found.observed.baseline)))
    {
        for (vgpu, name) in layout
            .vgpus
            .iter()
            .filter_map(|vgpu| Some((vgpu, class_of(&reading, gpu, vgpu)?)))
        {
            let kept = name.parse::<ResourceClass>().map(|class| {
                classes
                    .entry(vgpu.type_id.clone())
                    .or_insert(class)
                    .as_str()
                    == name
            });
            if kept != Ok(true) {
                let message = format!(
                    "{} has the class {name}, which cannot be that of every {}",
                    vgpu.parent, vgpu.type_id
                );
                problems.push(Problem::warning(
                    ProblemCode::NotImported,
                    message,
                    "keep your own nova.conf while guests use it",
                ));
            }
        }
    }
    if reading.mdevs.release_matters
        && release.is_none()
        && classes.values().any(|class| class.as_str() != "VGPU")
    {
        let message = RELEASE_MATTERS;
        return Err(Problem::invalid(
            ProblemCode::NovaReleaseMatters,
            message,
            "name the release with --nova-release",
        ));
    }
    Ok((classes, problems))
}
