//! A simulated host for one input, and what must hold of it whatever the input is.

use std::fs;
use std::path::{Path, PathBuf};
use std::sync::OnceLock;
use std::sync::atomic::{AtomicU64, Ordering};

use serde_json::Value;
use vgpuctl::cli::rehearsal::{self, ReadOnlyVerb};
use vgpuctl_agent::reconcile::{self, ReconcileMode, ReconcileReport, ReconcileRequest};
use vgpuctl_core::model::{DeviceRef, PciAddress, Problem};
use vgpuctl_core::paths::HostRoot;
use vgpuctl_host::{ConfigSource, Host, files};
use vgpuctl_nova::file_sync;
use vgpuctl_sim::{DriverBranch, SimDriverInterface, SimHost, SimState};

use crate::must;

pub const CONFIG_PATH: &str = "/etc/vgpuctl/config.toml";
const GUEST: &str = "render-1";

/// A host with a config applied, and a guest running on one vGPU.
#[derive(Clone, Copy)]
pub enum FuzzHostPreset {
    /// The host has two A100s, one of them partitioned with MIG.
    Reference,
    /// The host has an L40S with mixed sizes, under vendor VFIO.
    Vfio,
    /// The host has a T4 and an Intel GPU, whose mdevs sit on the GPU itself. This host is the
    /// quickest to observe.
    NoVfs,
    /// The host has an A100 partitioned with MIG. This card and the next two are those of the
    /// records in `tests/engine/version-1`.
    Mig,
    /// The host has an L40S with mixed sizes.
    MixedSizes,
    /// The host has a T4 that is passed through.
    Passthrough,
}

impl FuzzHostPreset {
    pub fn config(self) -> &'static str {
        match self {
            Self::Reference => include_str!("../../../config/reference.toml"),
            Self::Vfio => include_str!("../../../config/mixed-sizes.toml"),
            Self::NoVfs => include_str!("../../../config/t4.toml"),
            Self::Mig => {
                "[[vgpu_definitions]]\npci_address = '17:00.0'\nvgpus = { A100D-2-20C = 2 }\n"
            }
            Self::MixedSizes => {
                "[[vgpu_definitions]]\npci_address = '65:00.0'\nvgpus = { L40S-24Q = 1, L40S-12Q = 1 }\n"
            }
            Self::Passthrough => {
                "[[vgpu_definitions]]\npci_address = '81:00.0'\npassthrough = true\n"
            }
        }
    }

    fn cards(self) -> &'static [(&'static str, &'static str)] {
        match self {
            Self::Reference => &[("a100-80gb", "17:00.0"), ("a100-80gb", "65:00.0")],
            Self::Vfio => &[("l40s", "17:00.0")],
            Self::NoVfs => &[("t4", "3b:00.0"), ("gvt-g", "00:02.0")],
            Self::Mig => &[("a100-80gb", "17:00.0")],
            Self::MixedSizes => &[("l40s", "65:00.0")],
            Self::Passthrough => &[("t4", "81:00.0")],
        }
    }

    fn build(self) -> PresetHostImage {
        let interface = if matches!(self, Self::Vfio) {
            SimDriverInterface::Vfio
        } else {
            SimDriverInterface::Mdev
        };
        let mut state = SimState::new(interface, DriverBranch::R580);
        for (model, address) in self.cards() {
            must(state.add_gpu(model, must(address.parse())));
        }
        let fuzz_host = FuzzHost::new(state);
        fuzz_host.write_file(CONFIG_PATH, self.config());
        assert!(has_no_errors(&fuzz_host.apply()));
        let device = fuzz_host
            .devices()
            .first()
            .copied()
            .unwrap_or(DeviceRef::Pci(fuzz_host.first_gpu()));
        must(must(fuzz_host.sim.change(|state| {
            state.start_guest(&fuzz_host.host.root, GUEST, &[device])
        })));
        let mut image = PresetHostImage {
            state: fuzz_host.sim.view(SimState::clone),
            files: Vec::new(),
        };
        image.add_files(fuzz_host.host.root.dir(), "");
        image
    }
}

/// The state and the files of a preset host, ready to be copied.
struct PresetHostImage {
    state: SimState,
    files: Vec<(String, Vec<u8>)>,
}

impl PresetHostImage {
    fn add_files(&mut self, path: &Path, name: &str) {
        if !path.is_dir() {
            self.files.push((name.to_owned(), must(fs::read(path))));
            return;
        }
        for child in must(files::list(path)) {
            self.add_files(
                &child,
                &format!("{name}/{}", child.file_name().unwrap_or_default().display()),
            );
        }
    }
}

/// A temporary directory that is deleted when it is dropped.
pub struct ScratchDir {
    pub root: HostRoot,
}

impl ScratchDir {
    /// Makes the directory in memory unless `TMPDIR` says otherwise, since every stored file is
    /// synced.
    pub fn new() -> Self {
        static COUNT: AtomicU64 = AtomicU64::new(0);
        let name = format!(
            "vgpuctl-fuzz-{}-{}",
            std::process::id(),
            COUNT.fetch_add(1, Ordering::Relaxed)
        );
        let dir = std::env::var_os("TMPDIR")
            .map_or_else(|| "/dev/shm".into(), PathBuf::from)
            .join(name);
        must(fs::create_dir(&dir));
        Self {
            root: HostRoot::new(&dir),
        }
    }

    pub fn write_file(&self, path: &str, content: impl AsRef<[u8]>) -> PathBuf {
        let path = self.root.path(path);
        must(fs::create_dir_all(path.parent().unwrap_or(&path)));
        must(fs::write(&path, content));
        path
    }
}

impl Drop for ScratchDir {
    fn drop(&mut self) {
        _ = fs::remove_dir_all(self.root.dir());
    }
}

/// The simulated host on which one input is tried.
pub struct FuzzHost {
    scratch: ScratchDir,
    pub sim: SimHost,
    pub host: Host,
}

impl FuzzHost {
    pub fn new(state: SimState) -> Self {
        let scratch = ScratchDir::new();
        let sim = SimHost::in_memory(scratch.root.dir(), state);
        Self {
            host: sim.host(),
            sim,
            scratch,
        }
    }

    pub fn from_preset(preset: FuzzHostPreset) -> Self {
        static IMAGES: [OnceLock<PresetHostImage>; 6] = [const { OnceLock::new() }; 6];
        let image = IMAGES[preset as usize].get_or_init(|| preset.build());
        let fuzz_host = Self::new(image.state.clone());
        for (path, content) in &image.files {
            fuzz_host.write_file(path, content);
        }
        fuzz_host
    }

    pub fn write_file(&self, path: &str, content: impl AsRef<[u8]>) -> PathBuf {
        self.scratch.write_file(path, content)
    }

    /// Deletes the guest that every preset starts.
    pub fn delete_guest(&self) {
        must(must(
            self.sim
                .change(|state| state.delete_guest(&self.host.root, GUEST)),
        ));
    }

    pub fn config_source(&self) -> ConfigSource {
        ConfigSource::Standard(self.host.root.path("/etc/vgpuctl"))
    }

    pub fn first_gpu(&self) -> PciAddress {
        must(
            self.sim
                .view(|state| state.gpus.keys().next().copied().ok_or("there is no GPU")),
        )
    }

    pub fn devices(&self) -> Vec<DeviceRef> {
        self.sim.view(|state| {
            let mut devices = Vec::new();
            for (address, gpu) in &state.gpus {
                devices.extend(
                    gpu.vgpus
                        .iter()
                        .map(|vgpu| state.device_ref(*address, vgpu)),
                );
            }
            devices
        })
    }

    pub fn observe(&self) -> ReconcileReport {
        reconcile::run(
            &self.host,
            &self.config_source().load(),
            &ReconcileRequest::default(),
            &|_| {},
        )
    }

    /// Runs a verb that must leave the GPUs alone, and returns its JSON.
    pub fn run_read_only(&self, verb: ReadOnlyVerb) -> Value {
        let log = self.sim.view(|state| state.log.clone());
        let json = check_output(rehearsal::of_verb(&self.host, verb));
        self.sim.view(|state| assert_eq!(state.log, log));
        json
    }

    /// Applies the config, and asserts that no guest came to harm.
    pub fn apply(&self) -> ReconcileReport {
        let report = self.apply_allowing_harm();
        self.sim
            .view(|state| assert!(state.harm.is_empty(), "{:?}", state.harm));
        report
    }

    /// Applies the config without a check for harm, for a host that misreports its guests.
    pub fn apply_allowing_harm(&self) -> ReconcileReport {
        let config = self.config_source().load();
        let request = ReconcileRequest {
            mode: ReconcileMode::Apply,
            ..ReconcileRequest::default()
        };
        let mut report = reconcile::run(&self.host, &config, &request, &|_| {});
        file_sync::update_files(&self.host, &config, &mut report, &|_| {});
        show_problems(report.all_problems().cloned());
        report
    }
}

pub fn has_no_errors(report: &ReconcileReport) -> bool {
    !report.all_problems().any(Problem::is_error)
}

pub fn show_problems(problems: impl IntoIterator<Item = Problem>) -> String {
    check_output(rehearsal::of_problems(problems.into_iter().collect())).to_string()
}

/// Asserts that each problem has a cause and a remedy, and that no input controls the terminal.
fn check_output((json, text): (Value, String)) -> Value {
    for problem in json["problems"].as_array().into_iter().flatten() {
        assert!(
            problem["message"] != "" && problem["remedy"] != "",
            "{problem}"
        );
    }
    let is_plain = |part: &str| {
        !part.contains(|c: char| vgpuctl_core::model::is_control_character(c) && c != '\n')
    };
    let is_style = |part: &str| {
        part.strip_prefix('[').is_some_and(|rest| {
            rest.trim_start_matches(|c: char| c.is_ascii_digit() || c == ';')
                .starts_with('m')
        })
    };
    assert!(
        text.split('\x1b').all(is_plain) && text.split('\x1b').skip(1).all(is_style),
        "{text:?}"
    );
    json
}
