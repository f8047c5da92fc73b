//! A simulated host for one input, and what must hold of it whatever the input is.

use std::fs;
use std::path::{Path, PathBuf};
use std::sync::OnceLock;
use std::sync::atomic::{AtomicU64, Ordering};

use serde_json::Value;
use vgpuctl::cli::rehearsal::{self, Verb};
use vgpuctl_agent::reconcile::{self, RunMode, RunReport, RunRequest};
use vgpuctl_core::model::{DeviceRef, PciAddress, Problem};
use vgpuctl_core::paths::Root;
use vgpuctl_host::{ConfigSource, Host, files};
use vgpuctl_nova::follow;
use vgpuctl_sim::{DriverBranch, DriverInterface, Sim, SimState};

use crate::must;

pub const CONFIG: &str = "/etc/vgpuctl/config.toml";

/// A host with a config applied, and a guest running on one vGPU.
#[derive(Clone, Copy)]
pub enum Site {
    /// Two A100s, one of them cut with MIG.
    Reference,
    /// An L40S with mixed sizes, under vendor VFIO.
    Vfio,
    /// A T4 and an Intel GPU, whose mdevs sit on the GPU itself. It is the quickest to look at.
    NoVfs,
    /// An A100 cut with MIG. It and the next two are the cards of the records in `src/reconcile/tests/version-1`.
    Mig,
    /// An L40S with mixed sizes.
    Mixed,
    /// A T4 that is passed through.
    Whole,
}

impl Site {
    pub fn config(self) -> &'static str {
        match self {
            Self::Reference => include_str!("../../../config/reference.toml"),
            Self::Vfio => include_str!("../../../config/mixed-sizes.toml"),
            Self::NoVfs => include_str!("../../../config/t4.toml"),
            Self::Mig => {
                "[[vgpu_definitions]]\npci_address = '17:00.0'\nvgpus = { A100D-2-20C = 2 }\n"
            }
            Self::Mixed => {
                "[[vgpu_definitions]]\npci_address = '65:00.0'\nvgpus = { L40S-24Q = 1, L40S-12Q = 1 }\n"
            }
            Self::Whole => "[[vgpu_definitions]]\npci_address = '81:00.0'\npassthrough = true\n",
        }
    }

    fn cards(self) -> &'static [(&'static str, &'static str)] {
        match self {
            Self::Reference => &[("a100-80gb", "17:00.0"), ("a100-80gb", "65:00.0")],
            Self::Vfio => &[("l40s", "17:00.0")],
            Self::NoVfs => &[("t4", "3b:00.0"), ("gvt-g", "00:02.0")],
            Self::Mig => &[("a100-80gb", "17:00.0")],
            Self::Mixed => &[("l40s", "65:00.0")],
            Self::Whole => &[("t4", "81:00.0")],
        }
    }

    fn build(self) -> Image {
        let flavour = if matches!(self, Self::Vfio) {
            DriverInterface::Vfio
        } else {
            DriverInterface::Mdev
        };
        let mut state = SimState::new(flavour, DriverBranch::R580);
        self.cards()
            .iter()
            .for_each(|(model, address)| must(state.add_gpu(model, must(address.parse()))));
        let lab = Lab::of(state);
        lab.put(CONFIG, self.config());
        assert!(is_clean(&lab.apply()));
        let device = lab
            .devices()
            .first()
            .copied()
            .unwrap_or(DeviceRef::Pci(lab.first_gpu()));
        must(must(lab.sim.change(|state| {
            state.start_guest(&lab.host.root, "render-1", &[device])
        })));
        let mut image = Image {
            state: lab.sim.view(SimState::clone),
            files: Vec::new(),
        };
        image.take_in(lab.host.root.dir(), "");
        image
    }
}

/// A site, ready to be copied.
struct Image {
    state: SimState,
    files: Vec<(String, Vec<u8>)>,
}

impl Image {
    fn take_in(&mut self, path: &Path, name: &str) {
        if !path.is_dir() {
            return self.files.push((name.to_owned(), must(fs::read(path))));
        }
        for inner in must(files::list(path)) {
            self.take_in(
                &inner,
                &format!("{name}/{}", inner.file_name().unwrap_or_default().display()),
            );
        }
    }
}

/// A directory that is deleted with this.
pub struct Scratch(pub Root);

impl Scratch {
    /// In memory unless `TMPDIR` says otherwise, since every stored file is synced.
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
        Self(Root::new(&dir))
    }

    pub fn put(&self, path: &str, content: impl AsRef<[u8]>) -> PathBuf {
        let path = self.0.path(path);
        must(fs::create_dir_all(path.parent().unwrap_or(&path)));
        must(fs::write(&path, content));
        path
    }
}

impl Drop for Scratch {
    fn drop(&mut self) {
        _ = fs::remove_dir_all(self.0.dir());
    }
}

pub struct Lab {
    scratch: Scratch,
    pub sim: Sim,
    pub host: Host,
}

impl Lab {
    pub fn of(state: SimState) -> Self {
        let scratch = Scratch::new();
        let sim = Sim::in_memory(scratch.0.dir(), state);
        Self {
            host: sim.host(),
            sim,
            scratch,
        }
    }

    pub fn at(site: Site) -> Self {
        static IMAGES: [OnceLock<Image>; 6] = [const { OnceLock::new() }; 6];
        let image = IMAGES[site as usize].get_or_init(|| site.build());
        let lab = Self::of(image.state.clone());
        image
            .files
            .iter()
            .for_each(|(path, content)| _ = lab.put(path, content));
        lab
    }

    pub fn put(&self, path: &str, content: impl AsRef<[u8]>) -> PathBuf {
        self.scratch.put(path, content)
    }

    pub fn source(&self) -> ConfigSource {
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
            let vgpus = state
                .gpus
                .iter()
                .flat_map(|(gpu, own)| own.vgpus.iter().map(move |vgpu| (*gpu, vgpu)));
            vgpus.map(|(gpu, vgpu)| state.ref_of(gpu, vgpu)).collect()
        })
    }

    pub fn look(&self) -> RunReport {
        reconcile::run(
            &self.host,
            &self.source().load(),
            &RunRequest::default(),
            &|_| {},
        )
    }

    /// The verb must leave the GPUs alone.
    pub fn show(&self, verb: Verb) -> Value {
        let log = self.sim.view(|state| state.log.clone());
        let json = checked(rehearsal::of_verb(&self.host, verb));
        self.sim.view(|state| assert_eq!(state.log, log));
        json
    }

    /// No guest may come to harm.
    pub fn apply(&self) -> RunReport {
        let report = self.apply_unjudged();
        self.sim
            .view(|state| assert!(state.harm.is_empty(), "{:?}", state.harm));
        report
    }

    /// For a host that lies about its guests.
    pub fn apply_unjudged(&self) -> RunReport {
        let (config, request) = (
            self.source().load(),
            RunRequest {
                intent: RunMode::Apply,
                ..RunRequest::default()
            },
        );
        let mut report = reconcile::run(&self.host, &config, &request, &|_| {});
        follow::update(&self.host, &config, &mut report, &|_| {});
        show_problems(report.all_problems().cloned());
        report
    }
}

pub fn is_clean(report: &RunReport) -> bool {
    !report.all_problems().any(Problem::is_error)
}

pub fn show_problems(problems: impl IntoIterator<Item = Problem>) -> String {
    checked(rehearsal::of_problems(problems.into_iter().collect())).to_string()
}

/// Each problem has a cause and a remedy, and no input gets to steer the terminal.
fn checked((json, text): (Value, String)) -> Value {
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
