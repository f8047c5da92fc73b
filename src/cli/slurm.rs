//! The `slurm` verb.

use clap::Subcommand;
use serde_json::json;
use vgpuctl_core::model::Problem;
use vgpuctl_slurm::gres_conf;

use super::VerbContext;
use super::output::VerbOutput;

#[derive(Subcommand)]
pub enum SlurmVerb {
    /// Print gres.conf for the MIG instances and the whole GPUs that exist under the compute driver
    Gres,
}

pub fn run(context: &VerbContext, SlurmVerb::Gres: SlurmVerb) -> Result<VerbOutput, Problem> {
    let (_, report) = context.observe();
    let conf = gres_conf(&context.host, &report)?;
    Ok(VerbOutput::new(
        json!({"gres": conf.gres, "devices": conf.resources}),
        conf.text,
        conf.warnings,
    ))
}
