//! The simulated NVML: a session, and the rules that its calls share.

mod calls;

use vgpuctl_core::model::{PciAddress, SliceRange};
use vgpuctl_host::nvml::{ComputeProfile, Nvml, NvmlCode, NvmlError, NvmlGpu, NvmlResult};

use crate::cards::{CardModel, SimVgpuType};
use crate::faults::Stop;
use crate::state::{DriverInterface, SimGpu, SimMigInstance, SimProcess, SimState, SimVgpu};
use crate::{Breakage, DriverOperation, Sim};

/// The slice count of each compute profile, by index.
const COMPUTE_SLICES: [u32; 8] = [1, 2, 3, 4, 7, 8, 6, 1];
/// Added to a compute profile's index to give its id, so that mistaking one for the other fails.
const COMPUTE_ID_BASE: u32 = 100;

type Refusal<T> = Result<T, NvmlCode>;

fn require(condition: bool, otherwise: NvmlCode) -> Refusal<()> {
    condition.then_some(()).ok_or(otherwise)
}

struct Session {
    sim: Sim,
    address: PciAddress,
}

impl Drop for Session {
    fn drop(&mut self) {
        self.sim.lock().nvml_clients -= 1;
    }
}

impl Nvml for Sim {
    fn open(&self, address: PciAddress) -> NvmlResult<Box<dyn NvmlGpu>> {
        self.lock().nvml_clients += 1;
        let start_time = self.view(SimState::nvml_start_time);
        self.lock().clock += start_time.min(super::FOREVER);
        let session = Session {
            sim: self.clone(),
            address,
        };
        if self.view(|state| {
            state
                .faults
                .iter()
                .any(|fault| fault.operation == Some(DriverOperation::Query))
        }) {
            session.change("nvmlInit_v2", DriverOperation::Query, |_| Ok(()))?;
        }
        session.ask("nvmlInit_v2", |state, _, _| {
            require(!state.nvml_broken, NvmlCode::VERSION_MISMATCH)
        })?;
        Ok(Box::new(session))
    }
}

impl Session {
    fn ask<T>(
        &self,
        call: &'static str,
        look: impl FnOnce(&SimState, &SimGpu, &CardModel) -> Refusal<T>,
    ) -> NvmlResult<T> {
        self.sim.enter();
        let answer = self.sim.view(|state| match state.gpus.get(&self.address) {
            _ if !state.is_driver_loaded() => Err(NvmlCode::DRIVER_NOT_LOADED),
            Some(gpu) if gpu.hung.is_some() => Err(NvmlCode::TIMEOUT),
            Some(gpu) if gpu.breakage == Some(Breakage::OffTheBus) => Err(NvmlCode::GPU_IS_LOST),
            Some(gpu) if gpu.driver.as_deref() == Some("nvidia") && !gpu.unbind_locked => {
                require(!state.failing_calls.contains(call), NvmlCode::UNKNOWN)?;
                look(state, gpu, state.card(gpu))
            }
            _ => Err(NvmlCode::NOT_FOUND),
        });
        if matches!(answer, Err(NvmlCode::TIMEOUT)) {
            self.sim.hang();
        }
        answer.map_err(|code| NvmlError::Call(call, code))
    }

    fn ask_vgpu_host<T>(
        &self,
        call: &'static str,
        look: impl FnOnce(&SimState, &SimGpu, &CardModel) -> Refusal<T>,
    ) -> NvmlResult<T> {
        self.ask(call, |state, gpu, card| {
            require(
                state.flavour != DriverInterface::Compute,
                NvmlCode::NOT_SUPPORTED,
            )
            .and_then(|()| look(state, gpu, card))
        })
    }

    fn ask_type<T>(
        &self,
        call: &'static str,
        number: u32,
        look: impl FnOnce(&SimVgpuType) -> T,
    ) -> NvmlResult<T> {
        self.ask_vgpu_host(call, |_, _, card| {
            card.type_by_number(number)
                .map(look)
                .ok_or(NvmlCode::INVALID_ARGUMENT)
        })
    }

    fn ask_started<T>(
        &self,
        call: &'static str,
        id: u32,
        look: impl FnOnce(&SimVgpu) -> Refusal<T>,
    ) -> NvmlResult<T> {
        self.ask_vgpu_host(call, |state, gpu, _| {
            self.started(state, gpu)
                .find(|vgpu| vgpu.group == id)
                .ok_or(NvmlCode::NOT_FOUND)
                .and_then(look)
        })
    }

    fn ask_guest<T>(
        &self,
        call: &'static str,
        id: u32,
        look: impl FnOnce(&SimState, &SimProcess) -> Refusal<T>,
    ) -> NvmlResult<T> {
        self.ask_vgpu_host(call, |state, gpu, _| {
            let found = self.guests(state, gpu).find(|(own, _)| *own == id);
            look(state, found.ok_or(NvmlCode::NOT_FOUND)?.1)
        })
    }

    fn cuda_processes<'a>(
        &self,
        state: &'a SimState,
    ) -> impl Iterator<Item = &'a SimProcess> + use<'a> {
        let address = self.address;
        state
            .running()
            .filter(move |process| process.cuda && process.client_of == Some(address))
    }

    /// The id of each started vGPU, and its guest's process.
    fn guests<'a>(
        &self,
        state: &'a SimState,
        gpu: &'a SimGpu,
    ) -> impl Iterator<Item = (u32, &'a SimProcess)> + use<'a> {
        let address = self.address;
        self.started(state, gpu)
            .filter_map(move |vgpu| Some((vgpu.group, state.holder(state.ref_of(address, vgpu))?)))
    }

    fn started<'a>(
        &self,
        state: &'a SimState,
        gpu: &'a SimGpu,
    ) -> impl Iterator<Item = &'a SimVgpu> + use<'a> {
        let address = self.address;
        // Opening a device starts no vGPU unless a VM is behind it.
        gpu.vgpus.iter().filter(move |vgpu| {
            state
                .holder(state.ref_of(address, vgpu))
                .is_some_and(|process| process.guest.is_some())
        })
    }

    fn change(
        &self,
        call: &'static str,
        operation: DriverOperation,
        edit: impl FnOnce(&mut SimState) -> Refusal<()>,
    ) -> NvmlResult<()> {
        let done = self.sim.act(self.address, operation, |state| {
            edit(state).map_err(Stop::Refused)?;
            if operation != DriverOperation::Query {
                state.note(format!("{}: {call}", self.address));
            }
            Ok(())
        });
        match done {
            Ok(()) | Err(Stop::Ignored) => Ok(()),
            Err(Stop::Refused(code)) => Err(NvmlError::Call(call, code)),
            Err(Stop::Failed) => Err(NvmlError::Call(call, NvmlCode::UNKNOWN)),
            Err(Stop::Hung) => Err(NvmlError::Call(call, NvmlCode::TIMEOUT)),
        }
    }

    fn change_gpu(
        &self,
        call: &'static str,
        operation: DriverOperation,
        edit: impl FnOnce(&mut SimGpu, &CardModel) -> Refusal<()>,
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

    /// A running guest or process pins the instance. An idle vGPU does not, and is left without one.
    fn disturb_instance(&self, state: &mut SimState, id: u32, what: &str) -> Refusal<()> {
        let gpu = state.gpus.get(&self.address).ok_or(NvmlCode::GPU_IS_LOST)?;
        let seated: Vec<_> = gpu
            .vgpus
            .iter()
            .filter(|vgpu| vgpu.instance == Some(id))
            .map(|vgpu| state.ref_of(self.address, vgpu))
            .collect();
        let has_process = state
            .running()
            .any(|process| process.client_of == Some(self.address) && process.instance == Some(id));
        state.judge_containers(self.address, Some(id), what);
        if has_process {
            state.harm.push(format!(
                "MIG instance {id} of {} was to be {what} under a CUDA process",
                self.address
            ));
        }
        let held = seated
            .into_iter()
            .filter(|device| state.judge(*device, &format!("on a MIG instance that was {what}")))
            .count();
        require(held == 0 && !has_process, NvmlCode::IN_USE)
    }
}

fn instance(gpu: &SimGpu, id: u32) -> Refusal<&SimMigInstance> {
    gpu.instances
        .iter()
        .find(|instance| instance.id == id)
        .ok_or(NvmlCode::NOT_FOUND)
}

fn instance_mut(gpu: &mut SimGpu, id: u32) -> Refusal<&mut SimMigInstance> {
    gpu.instances
        .iter_mut()
        .find(|instance| instance.id == id)
        .ok_or(NvmlCode::NOT_FOUND)
}

/// Ids follow position: 0 is the whole GPU, then come the halves, the quarters and the slices.
pub(super) fn instance_id(card: &CardModel, span: SliceRange) -> u32 {
    let all = card
        .profiles
        .iter()
        .map(|profile| profile.size)
        .max()
        .unwrap_or(1);
    (all / span.size.max(1)).saturating_sub(1) + span.start / span.size.max(1)
}

/// A compute profile of a GPU instance, with the slices at which it may start.
pub(super) fn compute_profile(
    card: &CardModel,
    instance: &SimMigInstance,
    index: u32,
) -> Refusal<(ComputeProfile, Vec<u32>)> {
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
        ComputeProfile {
            id: COMPUTE_ID_BASE + index,
            slices,
            max_instances,
            multiprocessors: if is_wide { 26 } else { 14 * slices },
        },
        starts,
    ))
}

fn compute_profile_by_id(
    card: &CardModel,
    instance: &SimMigInstance,
    id: u32,
) -> Refusal<(ComputeProfile, Vec<u32>)> {
    compute_profile(
        card,
        instance,
        id.checked_sub(COMPUTE_ID_BASE)
            .ok_or(NvmlCode::INVALID_ARGUMENT)?,
    )
}
