//! The simulated `sriov-manage`, `modprobe`, `nvidia-modprobe`, `nvidia-smi` and `systemctl`. No real program is ever run.

use std::io;
use std::time::Duration;

use vgpuctl_core::model::PciAddress;
use vgpuctl_host::{ProgramOutput, ProgramRunner};

use crate::containers::MPS_UNIT;
use crate::faults::SimDriverError;
use crate::setup::VARIANT_DRIVER;
use crate::state::{SimDriverInterface, SimGpu, SimSriovState, SimState};
use crate::{HANG_TIME, SimDriverOperation, SimHost};

const SRIOV_MANAGE: &str = "/usr/lib/nvidia/sriov-manage";
const VF_BINDING: Duration = Duration::from_secs(15);

pub(super) fn output(success: bool, text: impl Into<String>) -> io::Result<ProgramOutput> {
    Ok(ProgramOutput {
        success,
        text: text.into(),
    })
}

impl ProgramRunner for SimHost {
    fn is_installed(&self, path: &str) -> bool {
        self.view(|state| {
            let has_nvidia = state
                .gpus
                .values()
                .any(|gpu| state.card(gpu).id.is_nvidia());
            match path {
                SRIOV_MANAGE | "/usr/bin/nvidia-vgpu-mgr" => {
                    has_nvidia && state.flavour != SimDriverInterface::Compute
                }
                "/usr/bin/nvidia-smi" => has_nvidia,
                "/usr/bin/podman" => state.setup.podman.is_some(),
                "/usr/bin/mdevctl" => !state.mdevctl_absent,
                _ if state.has_compute_file(path) => has_nvidia,
                _ => matches!(
                    path,
                    "/usr/bin/systemctl" | "/usr/sbin/modprobe" | "/usr/sbin/libvirtd"
                ),
            }
        })
    }

    fn run(&self, path: &str, arguments: &[&str], limit: Duration) -> io::Result<ProgramOutput> {
        if !self.is_installed(path) {
            return Err(nix::errno::Errno::ENOENT.into());
        }
        let name = path.rsplit('/').next().unwrap_or(path);
        if self.view(|state| state.hung_programs.contains(name)) {
            self.lock().clock += limit.min(HANG_TIME);
            return Err(io::ErrorKind::TimedOut.into());
        }
        match (path, arguments) {
            (SRIOV_MANAGE, [flag @ ("-e" | "-d"), address]) => {
                self.sriov_manage(*flag == "-e", address.parse().map_err(io::Error::other)?)
            }
            ("/usr/sbin/modprobe", ["vfio-pci"]) => {
                self.succeed_after(|state| state.vfio_pci_loaded = true)
            }
            ("/usr/sbin/modprobe", [VARIANT_DRIVER]) => {
                self.succeed_after(|state| state.variant_loaded = true)
            }
            ("/usr/bin/nvidia-smi", _) => self.nvidia_smi(arguments),
            ("/usr/bin/nvidia-modprobe", _) => output(
                self.change(|state| state.nvidia_modprobe(arguments))
                    .map_err(io::Error::other)?,
                "",
            ),
            ("/usr/bin/systemctl", [verb @ ("start" | "stop"), .., unit])
                if unit.starts_with(MPS_UNIT) =>
            {
                let worked = self
                    .change(|state| state.switch_mps(unit, *verb == "start"))
                    .map_err(io::Error::other)?;
                output(
                    worked,
                    if worked {
                        String::new()
                    } else {
                        format!("Job for {unit} failed.")
                    },
                )
            }
            ("/usr/bin/systemctl", ["is-active", .., unit]) => output(
                self.view(|state| {
                    state
                        .running_processes()
                        .any(|process| process.unit.as_deref() == Some(unit))
                }),
                "",
            ),
            ("/usr/bin/systemctl", ["show", .., "nvidia-vgpud.service"]) => {
                let has_run = self.view(|state| state.types_in.is_zero() || state.wrong_driver);
                output(
                    true,
                    format!(
                        "Result=success\nExecMainExitTimestampMonotonic={}\n",
                        u8::from(has_run)
                    ),
                )
            }
            ("/usr/bin/systemctl", ["enable" | "daemon-reload", ..]) => {
                tracing::info!("simulated: systemctl {}", arguments.join(" "));
                output(true, "")
            }
            ("/usr/bin/systemctl", [verb @ ("start" | "stop"), .., unit]) => {
                tracing::info!("simulated: systemctl {verb} {unit}");
                self.succeed_after(|state| {
                    for process in &mut state.processes {
                        if process.unit.as_deref() == Some(unit) {
                            process.stopped = *verb == "stop";
                        }
                    }
                    state.log_change(format!("systemctl {verb} {unit}"));
                })
            }
            _ => output(false, "unknown arguments"),
        }
    }

    fn run_command(
        &self,
        words: &[String],
        variables: &[(&str, String)],
        limit: Duration,
    ) -> io::Result<ProgramOutput> {
        let settings = variables
            .iter()
            .map(|(name, value)| format!("{name}={value:?}"));
        let line = format!(
            "run {}",
            settings
                .chain(words.iter().cloned())
                .collect::<Vec<_>>()
                .join(" ")
        );
        tracing::info!("simulated: {line}");
        let logged = self.succeed_after(|state| state.log_change(line));
        let name = words
            .first()
            .and_then(|path| path.rsplit('/').next())
            .unwrap_or_default();
        if self.view(|state| state.hung_programs.contains(name)) {
            self.lock().clock += limit.min(HANG_TIME);
            return Err(io::ErrorKind::TimedOut.into());
        }
        logged
    }
}

impl SimHost {
    /// Edits the state, and answers as a program that succeeds and prints nothing.
    fn succeed_after(&self, edit: impl FnOnce(&mut SimState)) -> io::Result<ProgramOutput> {
        self.change(edit).map_err(io::Error::other)?;
        output(true, "")
    }

    fn sriov_manage(&self, enable: bool, address: PciAddress) -> io::Result<ProgramOutput> {
        let clients = self.lock().nvml_clients;
        let operation = if enable {
            SimDriverOperation::EnableVfs
        } else {
            SimDriverOperation::DisableVfs
        };
        match self.run_operation(address, operation, |state| {
            state.sriov_manage(enable, address, clients)
        }) {
            // One release reported success when it had made no VFs.
            Ok(()) | Err(SimDriverError::Ignored) => output(
                true,
                format!(
                    "{} VFs on {address}\n",
                    if enable { "Enabling" } else { "Disabling" }
                ),
            ),
            Err(SimDriverError::Refused(message)) => output(false, format!("{message}\n")),
            Err(SimDriverError::Failed | SimDriverError::Hung) => {
                output(false, "echo: write error: Cannot allocate memory\n")
            }
        }
    }
}

impl SimState {
    fn sriov_manage(
        &mut self,
        enable: bool,
        address: PciAddress,
        own_clients: usize,
    ) -> Result<(), SimDriverError<String>> {
        let refuse = |message: String| Err(SimDriverError::Refused(message));
        let is_capable = |gpu: &&SimGpu| self.card(gpu).sriov && !self.setup.display_mode;
        let Some(gpu) = self.gpus.get(&address).filter(is_capable) else {
            return refuse(format!("{address} is not an SR-IOV capable NVIDIA GPU"));
        };
        if gpu.vfs.is_some() == enable {
            return Ok(());
        }
        if !gpu.is_on_nvidia() {
            return refuse(format!(
                "/proc/driver/nvidia/gpus/{address}/unbindLock: No such file or directory"
            ));
        }
        // Whether a client of one GPU spares the others is not known, so it does not. A guest on a VF
        // is no client: the script goes ahead, and hangs.
        if own_clients > 0
            || self.is_fabric_manager_running()
            || self.is_held_by_modeset(gpu)
            || self.running_processes().any(|process| {
                process.client_of.is_some() && (!process.cuda || process.client_of == Some(address))
            })
        {
            return refuse(format!("Cannot obtain unbindLock for {address}"));
        }
        if enable && self.sriov_off {
            return refuse("echo: write error: Cannot allocate memory".into());
        }
        // One GPU stuck in here holds a lock that every other needs.
        if self.gpus.values().any(|gpu| {
            matches!(
                gpu.hung,
                Some(SimDriverOperation::EnableVfs | SimDriverOperation::DisableVfs)
            )
        }) {
            return Err(SimDriverError::Hung);
        }
        let fatal_stage = (self.stranding_runs > 0).then_some(self.stranding_runs % 4);
        self.stranding_runs = self.stranding_runs.saturating_sub(1);
        if fatal_stage != Some(0) {
            self.unbind(address).map_err(|_| SimDriverError::Hung)?;
        }
        let bound_in = (self.iommu && fatal_stage.is_none()).then_some(VF_BINDING);
        let vfs = enable.then(|| SimSriovState {
            bound_in,
            too_early: !self.types_in.is_zero() || self.manager_down,
            ..SimSriovState::default()
        });
        if let Some(gpu) = self.gpus.get_mut(&address) {
            match fatal_stage {
                None => {
                    gpu.driver = Some("nvidia".into());
                    gpu.vfs = vfs;
                }
                Some(0) => gpu.unbind_locked = true,
                Some(1) => {}
                Some(2) => {
                    gpu.driver = Some("pci-pf-stub".into());
                    gpu.driver_override = gpu.driver.clone();
                }
                Some(_) => {
                    gpu.driver = Some("pci-pf-stub".into());
                    gpu.vfs = vfs;
                }
            }
        }
        self.log_change(format!(
            "{address}: sriov-manage {}",
            if enable { "-e" } else { "-d" }
        ));
        if fatal_stage.is_some() {
            return refuse("echo: write error: No such device".into());
        }
        Ok(())
    }
}
