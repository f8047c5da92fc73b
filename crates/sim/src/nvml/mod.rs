//! The simulated NVML: a session, and the rules that its calls share.

mod calls;

use vgpuctl_core::model::{PciAddress, SliceRange};
use vgpuctl_host::nvml::{ComputeInstanceProfile, Nvml, NvmlCode, NvmlError, NvmlGpu, NvmlResult};

use crate::cards::{SimCardModel, SimVgpuType};
use crate::faults::SimDriverError;
use crate::state::{SimDriverInterface, SimGpu, SimMigInstance, SimProcess, SimState, SimVgpu};
use crate::{InjectedFault, SimDriverOperation, SimGpuFailure, SimHost};

/// The table gives the slice count of each compute profile, by index.
const COMPUTE_SLICES: [u32; 8] = [1, 2, 3, 4, 7, 8, 6, 1];
/// A compute profile's id is its index plus this, so that mistaking one for the other fails.
const COMPUTE_ID_BASE: u32 = 100;

type NvmlCodeResult<T> = Result<T, NvmlCode>;

fn require(condition: bool, otherwise: NvmlCode) -> NvmlCodeResult<()> {
    if condition { Ok(()) } else { Err(otherwise) }
}

struct SimNvmlSession {
    sim: SimHost,
    address: PciAddress,
}

impl Drop for SimNvmlSession {
    fn drop(&mut self) {
        self.sim.lock().nvml_clients -= 1;
    }
}

impl Nvml for SimHost {
    fn open(&self, address: PciAddress) -> NvmlResult<Box<dyn NvmlGpu>> {
        self.lock().nvml_clients += 1;
        let start_time = self.view(SimState::nvml_start_time);
        self.lock().clock += start_time.min(super::HANG_TIME);
        let session = SimNvmlSession {
            sim: self.clone(),
            address,
        };
        let is_query = |fault: &InjectedFault| fault.operation == Some(SimDriverOperation::Query);
        if self.view(|state| state.faults.iter().any(is_query)) {
            session.change("nvmlInit_v2", SimDriverOperation::Query, |_| Ok(()))?;
        }
        session.query("nvmlInit_v2", |state, _, _| {
            require(!state.nvml_broken, NvmlCode::VERSION_MISMATCH)
        })?;
        Ok(Box::new(session))
    }
}

impl SimNvmlSession {
    fn query<T>(
        &self,
        call: &'static str,
        read: impl FnOnce(&SimState, &SimGpu, &SimCardModel) -> NvmlCodeResult<T>,
    ) -> NvmlResult<T> {
        self.sim.run_call_hook();
        let answer = self.sim.view(|state| match state.gpus.get(&self.address) {
            _ if !state.is_driver_loaded() => Err(NvmlCode::DRIVER_NOT_LOADED),
            Some(gpu) if gpu.hung.is_some() => Err(NvmlCode::TIMEOUT),
            Some(gpu) if gpu.breakage == Some(SimGpuFailure::OffTheBus) => {
                Err(NvmlCode::GPU_IS_LOST)
            }
            Some(gpu) if gpu.is_on_nvidia() && !gpu.unbind_locked => {
                require(!state.failing_calls.contains(call), NvmlCode::UNKNOWN)?;
                read(state, gpu, state.card(gpu))
            }
            _ => Err(NvmlCode::NOT_FOUND),
        });
        if matches!(answer, Err(NvmlCode::TIMEOUT)) {
            self.sim.hang();
        }
        answer.map_err(|code| NvmlError::Call(call, code))
    }

    fn query_vgpu_host<T>(
        &self,
        call: &'static str,
        read: impl FnOnce(&SimState, &SimGpu, &SimCardModel) -> NvmlCodeResult<T>,
    ) -> NvmlResult<T> {
        self.query(call, |state, gpu, card| {
            require(
                state.flavour != SimDriverInterface::Compute,
                NvmlCode::NOT_SUPPORTED,
            )?;
            read(state, gpu, card)
        })
    }

    fn query_type<T>(
        &self,
        call: &'static str,
        number: u32,
        read: impl FnOnce(&SimVgpuType) -> T,
    ) -> NvmlResult<T> {
        self.query_vgpu_host(call, |_, _, card| {
            card.type_by_number(number)
                .map(read)
                .ok_or(NvmlCode::INVALID_ARGUMENT)
        })
    }

    fn query_started_vgpu<T>(
        &self,
        call: &'static str,
        id: u32,
        read: impl FnOnce(&SimVgpu) -> NvmlCodeResult<T>,
    ) -> NvmlResult<T> {
        self.query_vgpu_host(call, |state, gpu, _| {
            self.started_vgpus(state, gpu)
                .find(|vgpu| vgpu.group == id)
                .ok_or(NvmlCode::NOT_FOUND)
                .and_then(read)
        })
    }

    fn query_guest<T>(
        &self,
        call: &'static str,
        id: u32,
        read: impl FnOnce(&SimState, &SimProcess) -> NvmlCodeResult<T>,
    ) -> NvmlResult<T> {
        self.query_vgpu_host(call, |state, gpu, _| {
            let (_, process) = self
                .guests(state, gpu)
                .find(|(vgpu_id, _)| *vgpu_id == id)
                .ok_or(NvmlCode::NOT_FOUND)?;
            read(state, process)
        })
    }

    fn cuda_processes<'a>(
        &self,
        state: &'a SimState,
    ) -> impl Iterator<Item = &'a SimProcess> + use<'a> {
        let address = self.address;
        state
            .running_processes()
            .filter(move |process| process.cuda && process.client_of == Some(address))
    }

    /// Lists the id of each started vGPU, and its guest's process.
    fn guests<'a>(
        &self,
        state: &'a SimState,
        gpu: &'a SimGpu,
    ) -> impl Iterator<Item = (u32, &'a SimProcess)> + use<'a> {
        let address = self.address;
        self.started_vgpus(state, gpu).filter_map(move |vgpu| {
            Some((vgpu.group, state.holder(state.device_ref(address, vgpu))?))
        })
    }

    fn started_vgpus<'a>(
        &self,
        state: &'a SimState,
        gpu: &'a SimGpu,
    ) -> impl Iterator<Item = &'a SimVgpu> + use<'a> {
        let address = self.address;
        // Opening a device starts no vGPU unless a VM is behind it.
        gpu.vgpus.iter().filter(move |vgpu| {
            state
                .holder(state.device_ref(address, vgpu))
                .is_some_and(|process| process.guest.is_some())
        })
    }

    fn gpu_mut<'a>(&self, state: &'a mut SimState) -> NvmlCodeResult<&'a mut SimGpu> {
        state
            .gpus
            .get_mut(&self.address)
            .ok_or(NvmlCode::GPU_IS_LOST)
    }

    fn change(
        &self,
        call: &'static str,
        operation: SimDriverOperation,
        edit: impl FnOnce(&mut SimState) -> NvmlCodeResult<()>,
    ) -> NvmlResult<()> {
        let result = self.sim.run_operation(self.address, operation, |state| {
            edit(state).map_err(SimDriverError::Refused)?;
            if operation != SimDriverOperation::Query {
                state.log_change(format!("{}: {call}", self.address));
            }
            Ok(())
        });
        match result {
            Ok(()) | Err(SimDriverError::Ignored) => Ok(()),
            Err(SimDriverError::Refused(code)) => Err(NvmlError::Call(call, code)),
            Err(SimDriverError::Failed) => Err(NvmlError::Call(call, NvmlCode::UNKNOWN)),
            Err(SimDriverError::Hung) => Err(NvmlError::Call(call, NvmlCode::TIMEOUT)),
        }
    }

    fn change_gpu(
        &self,
        call: &'static str,
        operation: SimDriverOperation,
        edit: impl FnOnce(&mut SimGpu, &SimCardModel) -> NvmlCodeResult<()>,
    ) -> NvmlResult<()> {
        self.change(call, operation, |state| {
            let gpu = state
                .gpus
                .get_mut(&self.address)
                .ok_or(NvmlCode::GPU_IS_LOST)?;
            let card = &state.cards[&gpu.card];
            edit(gpu, card)
        })
    }

    /// Records the harm of changing a MIG instance, and refuses if a running guest or process pins
    /// it. An idle vGPU does not pin it, and is left without one.
    fn require_unused_instance(
        &self,
        state: &mut SimState,
        id: u32,
        action: &str,
    ) -> NvmlCodeResult<()> {
        let gpu = state.gpus.get(&self.address).ok_or(NvmlCode::GPU_IS_LOST)?;
        let vgpus: Vec<_> = gpu
            .vgpus
            .iter()
            .filter(|vgpu| vgpu.instance == Some(id))
            .map(|vgpu| state.device_ref(self.address, vgpu))
            .collect();
        let has_process = state
            .running_processes()
            .any(|process| process.client_of == Some(self.address) && process.instance == Some(id));
        state.record_container_harm(self.address, Some(id), action);
        if has_process {
            state.harm.push(format!(
                "MIG instance {id} of {} was to be {action} under a CUDA process",
                self.address
            ));
        }
        let mut is_held = false;
        for device in vgpus {
            is_held |= state.record_harm(device, &format!("on a MIG instance that was {action}"));
        }
        require(!is_held && !has_process, NvmlCode::IN_USE)
    }
}

fn instance(gpu: &SimGpu, id: u32) -> NvmlCodeResult<&SimMigInstance> {
    gpu.instances
        .iter()
        .find(|instance| instance.id == id)
        .ok_or(NvmlCode::NOT_FOUND)
}

fn instance_mut(gpu: &mut SimGpu, id: u32) -> NvmlCodeResult<&mut SimMigInstance> {
    gpu.instances
        .iter_mut()
        .find(|instance| instance.id == id)
        .ok_or(NvmlCode::NOT_FOUND)
}

/// Ids follow position: 0 is the whole GPU, then come the halves, the quarters and the slices.
pub(super) fn instance_id(card: &SimCardModel, span: SliceRange) -> u32 {
    (card.memory_slices() / span.size.max(1)).saturating_sub(1) + span.start / span.size.max(1)
}

/// Returns a compute profile of a GPU instance, with the slices at which it may start.
pub(super) fn compute_profile(
    card: &SimCardModel,
    instance: &SimMigInstance,
    index: u32,
) -> NvmlCodeResult<(ComputeInstanceProfile, Vec<u32>)> {
    let parent = card.profile(instance.profile).ok_or(NvmlCode::UNKNOWN)?;
    let slices = *COMPUTE_SLICES
        .get(index as usize)
        .ok_or(NvmlCode::INVALID_ARGUMENT)?;
    // On Hopper the double-memory slice has a second one-slice profile, with all of its SMs.
    let is_wide = index == 7;
    require(
        !is_wide || parent.index == 9 && !card.keeps_mig_mode,
        NvmlCode::NOT_SUPPORTED,
    )?;
    require(
        slices == parent.slices || 2 * slices <= parent.slices + 1,
        NvmlCode::NOT_SUPPORTED,
    )?;
    let starts: Vec<u32> = (0..parent.slices)
        .step_by(slices.next_power_of_two() as usize)
        .filter(|start| start + slices <= parent.slices)
        .collect();
    let max_instances = u32::try_from(starts.len()).unwrap_or(0);
    Ok((
        ComputeInstanceProfile {
            id: COMPUTE_ID_BASE + index,
            slices,
            max_instances,
            multiprocessors: if is_wide { 26 } else { 14 * slices },
        },
        starts,
    ))
}

fn compute_profile_by_id(
    card: &SimCardModel,
    instance: &SimMigInstance,
    id: u32,
) -> NvmlCodeResult<(ComputeInstanceProfile, Vec<u32>)> {
    let index = id
        .checked_sub(COMPUTE_ID_BASE)
        .ok_or(NvmlCode::INVALID_ARGUMENT)?;
    compute_profile(card, instance, index)
}
