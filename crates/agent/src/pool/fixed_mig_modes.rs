//! Finds the GPUs whose MIG mode cannot change just now. Kubernetes is offered only devices of the mode that such a GPU
//! has, since a pod whose claim cannot be prepared stays on its node.

use std::collections::BTreeMap;
use std::time::Duration;

use vgpuctl_core::config::Config;
use vgpuctl_core::model::{ObservedGpu, PciAddress, ProblemCode, comma_separated};
use vgpuctl_host::{Host, clients, may_stop};

use super::PoolHostContext;

/// Only on this generation does a change of mode reset the GPU, which any client prevents.
const AMPERE_GENERATION: u32 = 8;
const SCAN_INTERVAL: Duration = Duration::from_secs(10);
/// A change that was refused for a user of the GPU is offered again after this time.
const IN_USE_PERIOD: Duration = Duration::from_secs(600);

/// The reason for which each GPU's mode is fixed.
pub type FixedMigModes = BTreeMap<PciAddress, String>;

struct ModeRefusal {
    mig_mode: bool,
    cause: String,
    /// The refusal counts until this uptime, or else until the mode has changed.
    until: Option<Duration>,
}

#[derive(Default)]
pub(super) struct FixedMigModeTracker {
    refusals: BTreeMap<PciAddress, ModeRefusal>,
    of_clients: FixedMigModes,
    /// The clients were last looked for at this uptime.
    scanned: Option<Duration>,
}

fn blocking_clients(
    host: &Host,
    config: &Config,
    context: &PoolHostContext,
    minor: Option<&str>,
) -> String {
    let containers = &context.host_users().containers;
    let mut clients = clients::stoppable(host, minor);
    clients.retain(|process| {
        !clients::lets_go(process)
            && containers
                .iter()
                .all(|container| !container.pids.contains(&process.pid))
            && !may_stop(host, process, &config.settings.host.stop_units)
    });
    comma_separated(clients)
}

fn scan(host: &Host, config: &Config, context: &PoolHostContext) -> FixedMigModes {
    let pools = context.pools.iter().filter(|pool| pool.is_of_kubernetes);
    let ampere = |gpu: &ObservedGpu| {
        let is_capable = gpu.catalogue.as_ref()?.mig_capable;
        let cuda = gpu
            .cuda
            .filter(|cuda| is_capable && cuda.generation == AMPERE_GENERATION)?;
        Some((gpu.address, cuda.minor))
    };
    let gpus: Vec<(PciAddress, u32)> = pools
        .flat_map(|pool| context.observed_gpus_of(&pool.name))
        .filter_map(ampere)
        .collect();
    let mut fixed = FixedMigModes::new();
    if gpus.is_empty() || blocking_clients(host, config, context, None).is_empty() {
        return fixed;
    }
    for (gpu, minor) in gpus {
        let clients = blocking_clients(host, config, context, Some(&minor.to_string()));
        if !clients.is_empty() {
            fixed.insert(gpu, format!("it is kept open by {clients}"));
        }
    }
    fixed
}

impl FixedMigModeTracker {
    /// Notes a refused change of mode among the problems of a run that has failed to create a device.
    pub fn note_failure(&mut self, context: &PoolHostContext, gpu: PciAddress, uptime: Duration) {
        let (Some(gpu_report), Some(observed)) = (context.gpu_report(gpu), context.gpu(gpu)) else {
            return;
        };
        for problem in &gpu_report.problems {
            let until = match problem.code {
                ProblemCode::ResetRequired => None,
                ProblemCode::GpuInUse => Some(uptime + IN_USE_PERIOD),
                _ => continue,
            };
            let refusal = ModeRefusal {
                mig_mode: observed.mig_mode,
                cause: problem.message.clone(),
                until,
            };
            self.refusals.insert(gpu, refusal);
        }
    }

    pub fn current(
        &mut self,
        host: &Host,
        config: &Config,
        context: &PoolHostContext,
    ) -> FixedMigModes {
        let uptime = host.kernel.uptime();
        if self
            .scanned
            .is_none_or(|scanned| uptime.abs_diff(scanned) >= SCAN_INTERVAL)
        {
            self.of_clients = scan(host, config, context);
            self.scanned = Some(uptime);
        }
        self.refusals.retain(|gpu, refusal| {
            refusal.until.is_none_or(|until| uptime < until)
                && context
                    .gpu(*gpu)
                    .is_none_or(|gpu| gpu.mig_mode == refusal.mig_mode)
        });
        let refusals = self
            .refusals
            .iter()
            .map(|(gpu, refusal)| (*gpu, refusal.cause.clone()));
        refusals.chain(self.of_clients.clone()).collect()
    }
}
