//! A container runtime that reads CDI files, MPS, and what the compute driver shows for containers.

use std::collections::BTreeSet;

use serde::{Deserialize, Serialize};
use serde_json::Value;
use uuid::Uuid;
use vgpuctl_core::model::{PciAddress, Problem, ProblemCode};
use vgpuctl_core::paths::{self, Root};
use vgpuctl_host::{Version, files};

use crate::state::{DriverInterface, SimProcess, SimState, Work, bad};

pub(super) const MPS_UNIT: &str = "vgpuctl-mps@";
/// As in the driver: after two for the host, each GPU has 15 instances, and each of those one and 8 more.
const FIRST_CAP: usize = 3;
const INSTANCES: usize = 15;
const CAPS_OF_INSTANCE: usize = 9;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct SimContainer {
    pub(super) gpu: PciAddress,
    /// The paths in it.
    pub(super) mounts: Vec<String>,
    /// These are the paths on the host, in the same order.
    #[serde(default)]
    sources: Vec<String>,
    pub uses_mps: bool,
    /// What MPS was told.
    pub percent: Option<u32>,
    pub memory_mib: Option<u64>,
    pub cap_mib: Option<u64>,
    /// The driver's libraries that `ldconfig -p` lists in it. A mount alone puts none there.
    #[serde(default)]
    pub loader_cache: Vec<String>,
}

impl SimContainer {
    /// `/run` is a file system of its own, as under systemd.
    pub(super) fn mount_table(&self) -> String {
        // A stored host of version 1 has no sources, and its passes were in this directory.
        let earlier = format!("{}/{}_", paths::VERSION_1_PASSES, self.gpu);
        let line = |(position, point): (usize, &String)| {
            let start = point.split('_').nth(2).unwrap_or_default();
            let source = self
                .sources
                .get(position)
                .cloned()
                .unwrap_or_else(|| format!("{earlier}{start}_"));
            let (device, source) = source
                .strip_prefix("/run")
                .map_or(("8:1", &*source), |rest| ("0:1", rest));
            format!("2 1 {device} {source} {point} ro - tmpfs tmpfs rw\n")
        };
        self.mounts.iter().enumerate().map(line).collect()
    }
}

impl SimProcess {
    pub(super) fn cgroup(&self) -> String {
        let id = Uuid::new_v5(&Uuid::NAMESPACE_OID, self.name.as_bytes()).simple();
        let scope = self
            .container
            .as_ref()
            .map(|_| format!("docker-{id}{id}.scope"));
        format!(
            "/system.slice/{}",
            scope.or(self.unit.clone()).unwrap_or_default()
        )
    }

    pub(super) fn is_mps(&self) -> bool {
        self.unit
            .as_ref()
            .is_some_and(|unit| unit.starts_with(MPS_UNIT))
    }

    pub(super) fn is_mps_client(&self) -> bool {
        self.cuda && self.container.as_ref().is_some_and(|own| own.uses_mps)
    }
}

fn refused(message: String) -> Problem {
    Problem::failed(
        ProblemCode::Sim,
        message,
        "`vgpuctl share list` shows the shares that are active",
    )
}

fn texts<'a>(list: &'a Value, key: &'a str) -> impl Iterator<Item = &'a str> {
    list.as_array()
        .into_iter()
        .flatten()
        .filter_map(move |item| item.as_str().or(item[key].as_str()))
}

/// The arguments that follow a word of one of the hooks at this stage.
fn hook_arguments<'a>(edits: &'a Value, stage: &str, word: &str) -> Vec<&'a str> {
    let hooks = edits["hooks"]
        .as_array()
        .into_iter()
        .flatten()
        .filter(|hook| hook["hookName"] == stage);
    hooks
        .flat_map(|hook| {
            texts(&hook["args"], "")
                .skip_while(|own| *own != word)
                .skip(1)
        })
        .collect()
}

/// The container edits of a device, from the first file that has it.
fn resolve(root: &Root, device: &str, podman: Option<Version>) -> Option<Value> {
    let (kind, name) = device.split_once('=')?;
    let ignores_run =
        podman.is_some_and(|own| (Version::new(5, 5, 0)..=Version::new(5, 5, 2)).contains(&own));
    let dirs: &[&str] = if ignores_run {
        &["/etc/cdi"]
    } else {
        &["/run/cdi", "/etc/cdi"]
    };
    let paths = dirs
        .iter()
        .flat_map(|dir| files::list(&root.path(dir)).unwrap_or_default())
        .filter(|path| path.extension() == Some("json".as_ref()));
    let specs = paths.filter_map(|path| {
        serde_json::from_slice::<Value>(&files::read(&path, 1 << 20).ok()?).ok()
    });
    let mut devices = specs
        .filter(|spec| spec["kind"] == kind)
        .flat_map(|spec| spec["devices"].as_array().cloned())
        .flatten();
    devices
        .find(|own| own["name"] == name)
        .map(|mut own| own["containerEdits"].take())
}

impl SimState {
    /// Whether the compute driver's packages have this file.
    pub(super) fn has_compute_file(&self, path: &str) -> bool {
        let library = path
            .strip_prefix("/usr/lib64/")
            .and_then(|name| name.strip_suffix(self.driver_version()));
        let is_library = matches!(
            library,
            Some("libcuda.so." | "libnvidia-ml.so." | "libnvidia-ptxjitcompiler.so.")
        );
        self.flavour == DriverInterface::Compute
            && (is_library
                || matches!(
                    path,
                    "/usr/bin/nvidia-modprobe" | "/usr/bin/nvidia-cuda-mps-control"
                ))
    }

    /// Each name in `mig-minors`, with its number.
    pub(super) fn mig_minors(&self) -> impl Iterator<Item = (String, usize)> + use<> {
        let name = |at: usize| {
            let (instance, part) = (at / CAPS_OF_INSTANCE, at % CAPS_OF_INSTANCE);
            let compute = part
                .checked_sub(1)
                .map(|id| format!("ci{id}/"))
                .unwrap_or_default();
            (
                format!(
                    "gpu{}/gi{}/{compute}access",
                    instance / INSTANCES,
                    instance % INSTANCES
                ),
                FIRST_CAP + at,
            )
        };
        (0..self.gpus.len() * INSTANCES * CAPS_OF_INSTANCE).map(name)
    }

    fn has_capability(&self, path: &str) -> bool {
        self.gpus.iter().any(|(address, gpu)| {
            let dir = format!(
                "/proc/driver/nvidia/capabilities/gpu{}/mig",
                self.minor(*address)
            );
            let mut ids = gpu
                .instances
                .iter()
                .flat_map(|own| own.compute.iter().map(|compute| (own.id, compute.id)));
            ids.any(|(instance, compute)| path == format!("{dir}/gi{instance}/ci{compute}/access"))
        })
    }

    fn mps_unit(&self, gpu: PciAddress) -> Option<String> {
        Some(format!("{MPS_UNIT}{}.service", self.gpus.get(&gpu)?.serial))
    }

    pub fn has_mps(&self, gpu: PciAddress) -> bool {
        self.running()
            .any(|process| process.is_mps() && process.client_of == Some(gpu))
    }

    /// Says whether that worked.
    pub(super) fn switch_mps(&mut self, unit: &str, is_on: bool) -> bool {
        let Some(gpu) = self
            .gpus
            .keys()
            .copied()
            .find(|gpu| self.mps_unit(*gpu).as_deref() == Some(unit))
        else {
            return !is_on;
        };
        self.note(format!(
            "systemctl {} {unit}",
            if is_on { "start" } else { "stop" }
        ));
        if !is_on {
            let clients: Vec<&SimProcess> = self
                .running()
                .filter(|own| own.is_mps_client() && own.client_of == Some(gpu))
                .collect();
            let harm: Vec<String> = clients
                .iter()
                .map(|own| format!("MPS was stopped under container {}", own.name))
                .collect();
            self.harm.extend(harm);
            self.stop_processes(|process| process.unit.as_deref() == Some(unit));
        } else if !self.mps_broken && !self.has_mps(gpu) {
            let (name, unit) = ("nvidia-cuda-mps-server".to_owned(), Some(unit.to_owned()));
            self.spawn(SimProcess {
                name,
                unit,
                client_of: Some(gpu),
                cuda: true,
                ..SimProcess::default()
            });
        }
        self.has_mps(gpu) == is_on
    }

    /// It dies, and does not start again until the faults are cleared. Its clients lose the GPU.
    pub fn break_mps(&mut self) {
        self.mps_broken = true;
        self.stop_processes(SimProcess::is_mps);
        for process in self
            .processes
            .iter_mut()
            .filter(|process| process.is_mps_client())
        {
            (process.cuda, process.client_of, process.work) = (false, None, None);
        }
    }

    /// The GPU and the MIG instance that CUDA finds through these nodes.
    fn reach(&self, nodes: &BTreeSet<&str>) -> Result<(PciAddress, Option<u32>), String> {
        let has = |name: String| nodes.contains(&*format!("/dev/nvidia{name}"));
        let gpus: Vec<_> = self
            .gpus
            .iter()
            .filter(|(address, _)| has(self.minor(**address).to_string()))
            .collect();
        let (&[(address, gpu)], true) = (&gpus[..], has("ctl".into()) && has("-uvm".into())) else {
            return Err("CUDA finds no GPU, or several".to_owned());
        };
        let has_cap = |part: String| {
            let name = format!("gpu{}/{part}/access", self.minor(*address));
            self.mig_minors()
                .any(|(own, minor)| own == name && has(format!("-caps/nvidia-cap{minor}")))
        };
        let mut open = gpu.instances.iter().filter(|own| {
            has_cap(format!("gi{}", own.id))
                && own
                    .compute
                    .iter()
                    .any(|compute| has_cap(format!("gi{}/ci{}", own.id, compute.id)))
        });
        let instance = open.next().map(|own| own.id);
        (gpu.mig_mode == instance.is_some())
            .then_some((*address, instance))
            .ok_or_else(|| "CUDA finds no MIG instance".to_owned())
    }

    /// With no `work` it does not open the GPU. CUDA goes past MPS if `bypasses`, and silently if MPS does not run.
    pub fn start_container(
        &mut self,
        root: &Root,
        name: &str,
        device: &str,
        work: Option<Work>,
        bypasses: bool,
    ) -> Result<(), Problem> {
        let edits = resolve(root, device, self.setup.podman)
            .ok_or_else(|| refused(format!("unresolvable CDI devices {device}")))?;
        let nodes: BTreeSet<&str> = texts(&edits["deviceNodes"], "path").collect();
        let is_of_mps = |path: &str| {
            self.gpus
                .iter()
                .any(|(gpu, own)| path.contains(&own.serial) && self.has_mps(*gpu))
        };
        let exists = |path: &&str| {
            self.nodes.contains(*path)
                || *path == "/usr/bin/nvidia-smi"
                || self.has_compute_file(path)
                || is_of_mps(path)
                || self.has_capability(path)
                || root.path(path).exists()
        };
        if let Some(path) = nodes
            .iter()
            .copied()
            .chain(texts(&edits["mounts"], "hostPath"))
            .find(|path| !exists(path))
        {
            return Err(refused(format!(
                "{device} needs {path}, which does not exist"
            )));
        }
        if let Some(path) = nodes
            .iter()
            .find(|path| work.is_some() && !self.is_node_current(path))
        {
            return Err(refused(format!(
                "CUDA error 999: {path} does not lead to the driver"
            )));
        }
        let (gpu, instance) = self.reach(&nodes).map_err(refused)?;
        let variable = |prefix: &str| {
            texts(&edits["env"], "").find_map(|setting| setting.strip_prefix(prefix))
        };
        let mounts: Vec<String> = texts(&edits["mounts"], "containerPath")
            .map(str::to_owned)
            .collect();
        let has_pipes = variable("CUDA_MPS_PIPE_DIRECTORY=")
            .is_some_and(|dir| mounts.iter().any(|own| own == dir));
        let cached = hook_arguments(&edits, "createContainer", "__update-loader-cache");
        let cached = cached
            .into_iter()
            .filter(|name| mounts.contains(&format!("/usr/lib64/{name}")));
        let container = SimContainer {
            loader_cache: cached.map(str::to_owned).collect(),
            gpu,
            uses_mps: has_pipes && !bypasses && self.has_mps(gpu),
            mounts,
            sources: texts(&edits["mounts"], "hostPath")
                .map(str::to_owned)
                .collect(),
            percent: variable("CUDA_MPS_ACTIVE_THREAD_PERCENTAGE=")
                .and_then(|text| text.parse().ok()),
            memory_mib: variable("CUDA_MPS_PINNED_DEVICE_MEM_LIMIT=0=")
                .and_then(|text| text.strip_suffix('M')?.parse().ok()),
            cap_mib: hook_arguments(&edits, "createRuntime", "__cap-memory")
                .last()
                .and_then(|text| text.parse().ok())
                .filter(|_| self.dmem),
        };
        // NVIDIA's entry point sets NVIDIA_CPU_ONLY then.
        if work.is_some()
            && !container
                .loader_cache
                .iter()
                .any(|name| name == "libcuda.so.1")
        {
            return Err(refused(
                "`ldconfig -p` lists no libcuda.so.1, so the image finds no driver".into(),
            ));
        }
        let limit = container
            .memory_mib
            .filter(|_| container.uses_mps)
            .into_iter()
            .chain(container.cap_mib)
            .min();
        if let Some(limit) =
            limit.filter(|limit| work.is_some_and(|work| u64::from(work.framebuffer_mib) > *limit))
        {
            return Err(bad(
                format!("CUDA runs out of memory at {limit} MiB"),
                "use less",
            ));
        }
        let (name, container) = (name.to_owned(), Some(container));
        self.start_process(SimProcess {
            name,
            container,
            work,
            cuda: work.is_some(),
            client_of: work.map(|_| gpu),
            instance,
            ..SimProcess::default()
        })
    }

    /// The GPU of each container, with its MIG instance and what it was started with.
    pub fn containers(&self) -> impl Iterator<Item = (PciAddress, &SimProcess, &SimContainer)> {
        self.running().filter_map(|process| {
            process
                .container
                .as_ref()
                .map(|own| (own.gpu, process, own))
        })
    }

    /// A container loses its share if the GPU, or its instance of it, goes, even while it runs no CUDA.
    pub(super) fn judge_containers(&mut self, gpu: PciAddress, instance: Option<u32>, what: &str) {
        let hit = self.containers().filter(|(own, process, _)| {
            *own == gpu && (instance.is_none() || process.instance == instance)
        });
        let harm: Vec<String> = hit
            .map(|(_, process, _)| format!("the share of container {} was {what}", process.name))
            .collect();
        self.harm.extend(harm);
    }

    /// `dmem.capacity`, or the `dmem.max` of a container's cgroup.
    pub(super) fn dmem(&self, path: &str) -> Option<String> {
        let line = |gpu: PciAddress, mib: u64| format!("nvidia/0000{gpu}/vidmem {}\n", mib << 20);
        let of_container = || {
            let (gpu, _, own) = self
                .containers()
                .find(|(_, process, _)| format!("{}/dmem.max", process.cgroup()) == path)?;
            Some(line(gpu, own.cap_mib?))
        };
        let capacity = || {
            self.gpus
                .iter()
                .map(|(address, gpu)| line(*address, self.card(gpu).memory_mib))
                .collect()
        };
        if path == "/dmem.capacity" {
            self.dmem.then(capacity)
        } else {
            of_container()
        }
    }
}
