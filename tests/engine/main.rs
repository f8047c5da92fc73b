//! The whole engine against the simulator, which is also the judge of whether a guest was harmed.

mod adoption;
mod claims;
mod compute_instances;
mod config;
mod driver;
mod failures;
mod field_reports;
mod guards;
mod hard_cases;
mod health;
mod holding;
mod kinds;
mod late_slots;
mod least_disruption;
mod mixed_sizes;
mod placement;
pub mod properties;
mod refusals;
mod room;
mod scheduler;
mod settings;
mod slips;
mod soak;
mod stored;
mod unasked;
pub mod wishes;

use std::collections::BTreeSet;
use std::path::PathBuf;

use tempfile::TempDir;
use vgpuctl_agent::reconcile::{RunMode, RunReport, RunRequest, run};
use vgpuctl_core::config::Config;
use vgpuctl_core::model::{DeviceRef, GpuState, PciAddress, Problem, Step};
use vgpuctl_host::{Host, Kernel, definitions};
use vgpuctl_sim::{
    DriverBranch, DriverInterface, DriverOperation, FaultEffect, InjectedFault, SimHost,
};

pub const REFERENCE: &str = include_str!("../../config/reference.toml");

pub fn first() -> PciAddress {
    "0000:17:00.0".parse().unwrap()
}

pub fn second() -> PciAddress {
    "0000:65:00.0".parse().unwrap()
}

/// A config that asks `body` of the first GPU.
pub fn asking(body: &str) -> String {
    asking_of(first(), body)
}

pub fn asking_of(gpu: PciAddress, body: &str) -> String {
    format!("[[vgpu_definitions]]\npci_address = \"{gpu}\"\n{body}\n")
}

pub fn codes(report: &RunReport) -> Vec<&str> {
    report
        .all_problems()
        .filter(|problem| problem.is_error())
        .map(|problem| problem.code.name())
        .collect()
}

pub fn states(report: &RunReport) -> Vec<GpuState> {
    report.gpus.iter().map(|gpu| gpu.state).collect()
}

#[track_caller]
pub fn problem<'a>(report: &'a RunReport, code: &str) -> &'a Problem {
    let all: Vec<_> = report.all_problems().collect();
    all.iter()
        .find(|problem| problem.code.name() == code)
        .unwrap_or_else(|| panic!("no {code} in {all:#?}"))
}

/// A simulated host. Dropping it fails the test if any guest was harmed.
pub struct Rig {
    _dir: TempDir,
    pub sim: SimHost,
    pub host: Host,
}

impl Rig {
    pub fn new(models: &[&str], flavour: DriverInterface, branch: DriverBranch) -> Self {
        let mut state = vgpuctl_sim::SimState::new(flavour, branch);
        let beyond = (0x81..).map(|bus| PciAddress::new(0, bus, 0, 0).unwrap());
        for (model, address) in models
            .iter()
            .zip([first(), second()].into_iter().chain(beyond))
        {
            state.add_gpu(model, address).unwrap();
        }
        // Every file is synced, which is slow on a disk.
        let dir = tempfile::tempdir_in("/dev/shm")
            .or_else(|_| tempfile::tempdir())
            .unwrap();
        let sim = SimHost::in_memory(dir.path(), state);
        Self {
            host: sim.host(),
            sim,
            _dir: dir,
        }
    }

    pub fn of(model: &str) -> Self {
        Self::new(&[model], DriverInterface::Mdev, DriverBranch::R580)
    }

    pub fn reference_host() -> Self {
        Self::new(&["a100-80gb"; 2], DriverInterface::Mdev, DriverBranch::R580)
    }

    pub fn at_reference_layout() -> Self {
        let rig = Self::reference_host();
        rig.converge(REFERENCE);
        rig
    }

    pub fn run(&self, config: &str, request: &RunRequest) -> RunReport {
        run(&self.host, &Config::from_text(config), request, &|_| {})
    }

    pub fn plan(&self, config: &str) -> RunReport {
        self.run(config, &RunRequest::default())
    }

    pub fn apply(&self, config: &str) -> RunReport {
        self.run(
            config,
            &RunRequest {
                mode: RunMode::Apply,
                ..RunRequest::default()
            },
        )
    }

    pub fn apply_waiving_claims(&self, config: &str) -> RunReport {
        self.run(
            config,
            &RunRequest {
                mode: RunMode::Apply,
                gpus: vec![first()],
                ignore_stopped: true,
                repair_policy: None,
            },
        )
    }

    pub fn reset(&self, config: &str) -> RunReport {
        self.run(
            config,
            &RunRequest {
                mode: RunMode::Reset,
                gpus: vec![first()],
                ..RunRequest::default()
            },
        )
    }

    pub fn unmanage(&self, config: &str, remove_devices: bool) -> RunReport {
        vgpuctl_agent::reconcile::unmanage(
            &self.host,
            &Config::from_text(config),
            first(),
            remove_devices,
            false,
            &|_| {},
        )
    }

    /// Applies, and requires that this succeeds and leaves nothing to do.
    #[track_caller]
    pub fn converge(&self, config: &str) -> RunReport {
        let report = self.apply(config);
        let errors: Vec<_> = report
            .all_problems()
            .filter(|problem| problem.is_error())
            .collect();
        assert!(
            errors.is_empty(),
            "{config}\n{errors:#?}\n{}",
            self.log().join("\n")
        );
        let again = self.plan(config);
        let left: Vec<&Step> = again.gpus.iter().flat_map(|gpu| &gpu.steps).collect();
        assert!(
            left.is_empty() && codes(&again).is_empty(),
            "{config}\nleft {left:#?} {:?}",
            codes(&again)
        );
        report
    }

    pub fn edit<T>(&self, edit: impl FnOnce(&mut vgpuctl_sim::SimState) -> T) -> T {
        self.sim.change(edit).unwrap()
    }

    pub fn log(&self) -> Vec<String> {
        self.sim.view(|state| state.log.clone())
    }

    /// What the simulated driver was made to do meanwhile.
    pub fn changes<T>(&self, action: impl FnOnce() -> T) -> (T, Vec<String>) {
        self.edit(|state| state.log.clear());
        (action(), self.log())
    }

    pub fn devices(&self, gpu: PciAddress) -> Vec<DeviceRef> {
        self.sim.view(|state| {
            let mut vgpus: Vec<_> = state.gpus[&gpu].vgpus.iter().collect();
            vgpus.sort_by_key(|vgpu| (vgpu.vf, vgpu.uuid));
            vgpus
                .into_iter()
                .map(|vgpu| state.device_ref(gpu, vgpu))
                .collect()
        })
    }

    /// The type of each vGPU, in the order of the VFs.
    pub fn types(&self, gpu: PciAddress) -> Vec<String> {
        let kind = |device| {
            self.sim
                .view(|state| state.find_vgpu(device).unwrap().1.kind.clone())
        };
        self.devices(gpu).into_iter().map(kind).collect()
    }

    /// Every vGPU as a guest would know it: its name, type, parent and parameters.
    pub fn identities(&self) -> BTreeSet<String> {
        self.sim.view(|state| {
            let vgpus = state
                .gpus
                .iter()
                .flat_map(|(gpu, own)| own.vgpus.iter().map(move |v| (*gpu, v)));
            let describe = |(gpu, vgpu)| {
                let device = state.device_ref(gpu, vgpu);
                format!(
                    "{device} {:?} {}",
                    state.describe_device(device),
                    wishes::unpinned(&vgpu.params)
                )
            };
            vgpus.map(describe).collect()
        })
    }

    /// The profile id and start of each MIG instance.
    pub fn instances(&self, gpu: PciAddress) -> BTreeSet<(u32, u32)> {
        self.sim.view(|state| {
            state.gpus[&gpu]
                .instances
                .iter()
                .map(|i| (i.profile, i.start))
                .collect()
        })
    }

    pub fn defined(&self) -> BTreeSet<DeviceRef> {
        definitions::read_all(&self.host.root)
            .defined
            .iter()
            .filter(|found| !found.aside)
            .map(|found| DeviceRef::Mdev(found.uuid))
            .collect()
    }

    pub fn start_guest(&self, name: &str, device: DeviceRef) {
        self.edit(|state| state.start_guest(&self.host.root, name, &[device]))
            .unwrap();
    }

    pub fn stop_guest(&self, name: &str) {
        self.edit(|state| state.stop_guest(&self.host.root, name))
            .unwrap();
    }

    pub fn delete_guest(&self, name: &str) {
        self.edit(|state| state.delete_guest(&self.host.root, name))
            .unwrap();
    }

    pub fn reboot(&self) {
        self.sim.reboot().unwrap();
    }

    pub fn fault(
        &self,
        effect: FaultEffect,
        operation: DriverOperation,
        gpu: PciAddress,
        times: Option<u32>,
    ) {
        let fault = InjectedFault {
            effect,
            operation: Some(operation),
            gpu: Some(gpu),
            after: 0,
            times,
        };
        self.edit(|state| state.faults.push(fault));
    }

    /// Makes an mdev as Nova or an operator would, with a UUID of all `digit`.
    pub fn create_by_hand(&self, parent: &str, kind: &str, digit: u8) -> DeviceRef {
        let uuid = uuid::Uuid::from_bytes([digit * 0x11; 16]);
        let path = format!("/sys/class/mdev_bus/{parent}/mdev_supported_types/{kind}/create");
        self.sim.write(&path, &uuid.to_string()).unwrap();
        DeviceRef::Mdev(uuid)
    }

    pub fn remove_by_hand(&self, device: DeviceRef) {
        self.sim
            .write(&format!("/sys/bus/mdev/devices/{device}/remove"), "1")
            .unwrap();
    }

    pub fn put(&self, path: &str, content: &str) -> PathBuf {
        let path = self.host.root.path(path);
        vgpuctl_host::files::replace(&path, content.as_bytes()).unwrap();
        path
    }

    /// Leaves each stored file with nothing to be mended from.
    pub fn lose_copies(&self) {
        for dir in [
            "/var/lib/vgpuctl/copies.v1",
            "/run/vgpuctl/copies.v1",
            "/run/vgpuctl/run-copies.v1",
        ] {
            _ = std::fs::remove_dir_all(self.host.root.path(dir));
        }
    }

    pub fn enable_vfs_by_hand(&self) {
        vgpuctl_host::ProgramRunner::run(
            &self.sim,
            "/usr/lib/nvidia/sriov-manage",
            &["-e", "0000:17:00.0"],
            std::time::Duration::MAX,
        )
        .unwrap();
        self.edit(|state| state.pass_time(std::time::Duration::MAX));
    }

    /// Turns MIG mode on, and makes an instance with one compute instance that fills it.
    pub fn create_instance_by_hand(&self, profile: u32, start: u32) {
        let profile = self
            .sim
            .view(|state| state.card_at(first()).profile(profile).unwrap().clone());
        let nvml = vgpuctl_host::Nvml::open(&self.sim, first()).unwrap();
        nvml.set_mig_mode(true).unwrap().unwrap();
        nvml.create_gpu_instance(
            profile.id,
            vgpuctl_core::model::SliceRange {
                start,
                size: profile.size,
            },
        )
        .unwrap();
        let id = self
            .sim
            .view(|state| state.gpus[&first()].instances.last().unwrap().id);
        let mut offered = (0..8).filter_map(|index| nvml.compute_profile(id, index).ok());
        let whole = offered
            .find(|compute| compute.slices == profile.slices)
            .unwrap();
        nvml.create_compute_instance(id, whole.id, None).unwrap();
    }

    /// Writes the mdevctl definition of an mdev with a UUID of all `digit`, and makes no mdev.
    pub fn define_mdev(&self, parent: &str, kind: &str, digit: u8) -> DeviceRef {
        let device = DeviceRef::Mdev(uuid::Uuid::from_bytes([digit * 0x11; 16]));
        let content = format!(r#"{{"mdev_type": "{kind}", "start": "auto", "attrs": []}}"#);
        self.put(&format!("/etc/mdevctl.d/{parent}/{device}"), &content);
        device
    }

    /// A guest that is shut off, and whose device need not exist.
    pub fn define_guest(&self, name: &str, device: DeviceRef) {
        let hostdev = vgpuctl_host::hostdev_xml(device);
        let xml = format!("<domain><name>{name}</name><devices>{hostdev}</devices></domain>");
        self.put(&format!("/etc/libvirt/qemu/{name}.xml"), &xml);
    }

    /// Starts a CUDA process on the first GPU, in the MIG instance that starts at `slice` if one is given.
    pub fn start_job(&self, slice: Option<u32>) {
        self.edit(|state| {
            let instances = &state.gpus[&first()].instances;
            let instance =
                slice.map(|slice| instances.iter().find(|i| i.start == slice).unwrap().id);
            let (name, client_of) = ("job".into(), Some(first()));
            state.start_process(vgpuctl_sim::SimProcess {
                name,
                client_of,
                cuda: true,
                instance,
                ..Default::default()
            })
        })
        .unwrap();
    }

    /// Starts a holder that only opening the device's VFIO group can find.
    pub fn hold_unseen(&self, device: DeviceRef) {
        let holder = vgpuctl_sim::SimProcess {
            name: "vmm".into(),
            holds: vec![device],
            closed_group: true,
            ..Default::default()
        };
        self.edit(|state| state.start_process(holder)).unwrap();
    }

    /// Applies, and dies as soon as the driver has logged `count` changes that contain `word`.
    #[track_caller]
    pub fn apply_until(&self, config: &str, count: usize, word: &'static str) {
        self.edit(|state| state.log.clear());
        self.sim.set_call_hook(Some(Box::new(move |state| {
            state.log.iter().filter(|line| line.contains(word)).count() >= count
        })));
        let ended = std::panic::catch_unwind(std::panic::AssertUnwindSafe(|| self.apply(config)));
        self.sim.set_call_hook(None);
        assert_eq!(ended.unwrap_err().downcast_ref(), Some(&"killed"));
    }

    /// Makes the host's one model of card into one that the simulator has no table for.
    pub fn alter_card(&self, alter: impl FnOnce(&mut vgpuctl_sim::CardModel)) {
        self.edit(|state| {
            let (mut card, mut json) = (
                state.card_at(first()).clone(),
                serde_json::to_value(&*state).unwrap(),
            );
            alter(&mut card);
            *json["cards"]
                .as_object_mut()
                .unwrap()
                .values_mut()
                .next()
                .unwrap() = serde_json::json!(card);
            *state = serde_json::from_value(json).unwrap();
        });
    }

    /// The first GPU's record.
    pub fn record(&self) -> vgpuctl_core::model::GpuRecord {
        vgpuctl_agent::reconcile::load_records(&self.host)
            .unwrap()
            .remove(0)
            .unwrap()
    }

    /// Requires that an apply reports just these errors and changes nothing.
    #[track_caller]
    pub fn refuses(&self, config: &str, expected: &[&str]) -> RunReport {
        let (report, changes) = self.changes(|| self.apply(config));
        assert_eq!(
            (&codes(&report)[..], changes),
            (expected, Vec::new()),
            "{config}"
        );
        report
    }

    /// Requires that an apply succeeds and changes nothing.
    #[track_caller]
    pub fn leaves_alone(&self, config: &str) {
        assert_eq!(
            self.changes(|| self.converge(config)).1,
            [""; 0],
            "{config}"
        );
    }

    /// Converges, and gives how many vGPUs were removed on the way.
    #[track_caller]
    pub fn removals(&self, config: &str) -> usize {
        self.changes(|| self.converge(config))
            .1
            .iter()
            .filter(|line| line.contains(": remove "))
            .count()
    }

    /// Forgives harm that the test itself asked for, and gives it.
    pub fn take_harm(&self) -> Vec<String> {
        self.edit(|state| std::mem::take(&mut state.harm))
    }
}

impl Drop for Rig {
    fn drop(&mut self) {
        if !std::thread::panicking() {
            assert_eq!(self.take_harm(), [""; 0], "{}", self.log().join("\n"));
        }
    }
}
