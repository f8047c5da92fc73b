//! What the invariants of definitions expect of each GPU, worked out from the simulator before each run.

use std::collections::BTreeMap;
use std::time::Duration;

use vgpuctl_core::model::{DeviceRef, PciAddress};
use vgpuctl_sim::{FaultEffect, SimState};

use super::DefinitionHarness;
use crate::external_changes::assignable_devices;
use crate::random_layouts::RandomLayout;
use crate::soak::events::MANAGED_GPUS;

/// The reason for one of the daemon's runs.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum RunTrigger {
    Boot,
    Restart,
    /// The operator applied the config to one GPU, or to all.
    Apply(Option<usize>),
    Reset(usize),
    Automatic,
}

/// A device as a guest sees it.
#[derive(Clone, Debug, PartialEq)]
pub struct GuestVisibleDevice {
    pub description: Option<String>,
    pub params: Option<String>,
}

/// A GPU's devices and MIG profiles, as its guests see them.
#[derive(Clone, Debug, PartialEq)]
pub struct GuestVisibleLayout {
    pub devices: BTreeMap<DeviceRef, GuestVisibleDevice>,
    pub profiles: Vec<u32>,
}

impl GuestVisibleLayout {
    pub fn of(state: &SimState, gpu: PciAddress) -> Self {
        let describe = |device| {
            let visible = GuestVisibleDevice {
                description: state.describe_device(device),
                params: state.find_vgpu(device).map(|(_, vgpu)| vgpu.params.clone()),
            };
            (device, visible)
        };
        let mut profiles: Vec<u32> = state.gpus[&gpu]
            .instances
            .iter()
            .map(|instance| instance.profile)
            .collect();
        profiles.sort_unstable();
        Self {
            devices: assignable_devices(state, gpu)
                .into_iter()
                .map(describe)
                .collect(),
            profiles,
        }
    }
}

/// The expectations of one GPU, which follow from what has happened to it so far.
#[derive(Default)]
pub struct GpuExpectations {
    /// The GPU had this layout when it last converged. The field is `None` once a guest has taken a device from
    /// outside that layout.
    pub converged: Option<GuestVisibleLayout>,
    /// The daemon has been asked for these layouts since then. It may have finished any of them unseen.
    pub requested_specs: Vec<RandomLayout>,
    /// The daemon is still to finish this layout by itself.
    pub unfinished_spec: Option<RandomLayout>,
    /// The map gives the mdev on each VF of the last applied layout.
    pub uuids: BTreeMap<PciAddress, DeviceRef>,
    /// The map gives the time at which the daemon last found a guest on each function.
    pub last_busy: BTreeMap<PciAddress, Duration>,
    /// An Xid has broken the GPU, and the daemon has not reported it healthy since.
    pub is_failed: bool,
    /// The daemon has reset the GPU by itself since the last boot or `reset`.
    pub was_reset_automatically: bool,
}

impl GpuExpectations {
    pub fn record_boot(&mut self) {
        self.last_busy.clear();
        self.is_failed = false;
        self.was_reset_automatically = false;
    }
}

/// The conditions before a run, which decide what the run must achieve on each GPU.
pub struct RunPreconditions {
    pub trigger: RunTrigger,
    /// Nothing but a guest can keep the run from succeeding on each GPU.
    pub is_fault_free: [bool; MANAGED_GPUS],
    /// The other managed GPU hangs, or is about to.
    pub other_hangs: [bool; MANAGED_GPUS],
    /// The GPU is at the layout at which it converged, and one call at most is to fail.
    pub must_roll_back: [bool; MANAGED_GPUS],
}

fn hangs(state: &SimState, gpu: PciAddress) -> bool {
    state.gpus[&gpu].hung.is_some()
        || state
            .faults
            .iter()
            .any(|fault| fault.effect == FaultEffect::Hang && fault.gpu == Some(gpu))
}

/// Says whether a fault affects the GPU. A monitoring process counts for all, since it has every GPU open.
fn has_fault(state: &SimState, gpu: PciAddress) -> bool {
    state.nvml_broken
        || state.manager_down
        || state.sriov_off
        || state.is_unmounted
        || !state.iommu
        || state.stranding_runs > 0
        || !(state.driver_in.is_zero() && state.types_in.is_zero())
        || state.gpus[&gpu].driver.as_deref() == Some("nouveau")
        || hangs(state, gpu)
        || state.processes.iter().any(|process| {
            process
                .client_of
                .is_some_and(|client_of| client_of == gpu || !process.cuda)
        })
}

impl RunPreconditions {
    pub fn of(harness: &mut DefinitionHarness, trigger: RunTrigger) -> Self {
        harness.forget_outdated_layouts();
        let is_host_well =
            !harness.is_paused && harness.environment.lock().disk.full_volumes.is_empty();
        let before = harness.rig.sim.view(|state| {
            let is_well = |gpu: usize| {
                is_host_well
                    && !has_fault(state, harness.gpus[gpu])
                    && !harness.expectations[gpu].is_failed
            };
            let faults = |gpu: usize| -> u32 {
                let on_gpu = state
                    .faults
                    .iter()
                    .filter(|fault| fault.gpu == Some(harness.gpus[gpu]));
                on_gpu.map(|fault| fault.times.unwrap_or(2)).sum()
            };
            let is_whole = |gpu: usize| {
                let has_vfs_left = state.gpus[&harness.gpus[gpu]]
                    .vfs
                    .iter()
                    .all(|vfs| vfs.wedged.is_empty());
                let expected = &harness.expectations[gpu];
                has_vfs_left
                    && expected.converged == Some(GuestVisibleLayout::of(state, harness.gpus[gpu]))
            };
            Self {
                trigger,
                is_fault_free: std::array::from_fn(|gpu| is_well(gpu) && faults(gpu) == 0),
                other_hangs: std::array::from_fn(|gpu| hangs(state, harness.gpus[1 - gpu])),
                must_roll_back: std::array::from_fn(|gpu| {
                    is_well(gpu) && faults(gpu) <= 1 && is_whole(gpu)
                }),
            }
        });
        let reads_config = match trigger {
            // An `apply` is refused in a pause, but a daemon that starts in one has the config for later.
            RunTrigger::Apply(_) => !harness.is_paused,
            RunTrigger::Boot | RunTrigger::Restart => true,
            RunTrigger::Reset(_) | RunTrigger::Automatic => false,
        };
        if reads_config {
            for (gpu, expected) in harness.expectations.iter_mut().enumerate() {
                let spec = harness.config.spec(gpu).cloned();
                expected.requested_specs.extend(spec.clone());
                expected
                    .requested_specs
                    .dedup_by(|a, b| a.config == b.config);
                let is_selected =
                    !matches!(trigger, RunTrigger::Apply(Some(other)) if other != gpu);
                expected.unfinished_spec = if is_selected && harness.setup.finish_blocked {
                    spec
                } else {
                    None
                };
            }
        }
        before
    }
}
