//! The host as Prometheus metrics. A reading that the driver does not give has no sample.

use std::collections::BTreeMap;
use std::fmt;
use std::time::SystemTime;

use prometheus_client::collector::Collector;
use prometheus_client::encoding::{DescriptorEncoder, EncodeMetric};
use prometheus_client::metrics::MetricType;
use prometheus_client::metrics::gauge::ConstGauge;
use prometheus_client::registry::Registry;
use strum::VariantArray;
use vgpuctl_agent::reconcile::{GpuReport, RunReport};
use vgpuctl_api::pool::PoolResource;
use vgpuctl_api::share::{EnforcedLimits, ShareResource};
use vgpuctl_core::capacity::room_for_type;
use vgpuctl_core::model::{
    DeviceUse, Gpu, GpuState, HealthState, LicenseState, LiveVgpu, Problem, TypeId, UseKind, listed,
};

pub const CONTENT_TYPE: &str = "application/openmetrics-text; version=1.0.0; charset=utf-8";

/// A gauge's name, after `vgpuctl_`, and its help.
type Gauge = (&'static str, &'static str);
type Labels = Vec<(&'static str, String)>;

const BUILD: Gauge = ("build_info", "The version of vgpuctl.");
const OBSERVED: Gauge = (
    "observed_timestamp_seconds",
    "When the daemon last looked at the GPUs.",
);
const PAUSED: Gauge = ("paused", "1 while vgpuctl is paused.");
const PROBLEMS: Gauge = ("problems", "Problems, by kind and code.");
const GPU_INFO: Gauge = ("gpu_info", "A GPU's model and driver.");
const GPU_STATE: Gauge = ("gpu_state", "1 for the state that a GPU is in.");
const GPU_HEALTH: Gauge = ("gpu_health", "1 for the health that a GPU is in.");
const GPU_FAULT: Gauge = ("gpu_fault_info", "A fault of a GPU, until its cure.");
const GPU_DRIFT: Gauge = (
    "gpu_drift_steps",
    "Steps between a GPU and its definition, blocked ones too.",
);
const GPU_USE: Gauge = (
    "gpu_utilization_ratio",
    "The share of time in which a GPU was at work.",
);
const VGPUS: Gauge = ("vgpus", "vGPUs that exist, by type and use.");
const WANTED: Gauge = ("vgpus_wanted", "vGPUs that a GPU should have, by type.");
const CREATABLE: Gauge = (
    "vgpus_creatable",
    "How many more vGPUs of a type would fit.",
);
const VGPU_INFO: Gauge = ("vgpu_info", "A vGPU's parent, type, use and guest.");
const VGPU_USE: Gauge = (
    "vgpu_utilization_ratio",
    "How busy a vGPU keeps each engine of its GPU.",
);
const FRAMEBUFFER: Gauge = (
    "vgpu_framebuffer_bytes",
    "The size of a vGPU's framebuffer.",
);
const FRAMEBUFFER_USED: Gauge = (
    "vgpu_framebuffer_used_bytes",
    "How much of it the guest uses.",
);
const LICENSED: Gauge = ("vgpu_licensed", "1 if the guest has a licence for a vGPU.");
const LICENSE: Gauge = ("vgpu_license_info", "The state of that licence.");

const POOL_MEMORY: Gauge = ("pool_memory_bytes", "The framebuffer of a pool's GPUs.");
const POOL_ALLOCATED: Gauge = ("pool_allocated_bytes", "How much of it partitions have.");
const POOL_DEVICES: Gauge = ("pool_devices", "The devices of a pool's partitions.");
const POOL_QUARANTINED: Gauge = (
    "pool_quarantined_devices",
    "A pool's devices that are in quarantine.",
);
const POOL_PARTITIONS: Gauge = ("pool_partitions", "A pool's partitions, by ready state.");
const POOL_REQUESTS: Gauge = (
    "pool_requests",
    "A pool's requests that have not ended, by state.",
);
const POOL_NEXT_START: Gauge = (
    "pool_next_start_timestamp_seconds",
    "When a queued request is next expected to start.",
);

const SHARE_INFO: Gauge = ("share_info", "A share's GPU, state and policy.");
const SHARE_ASKED: Gauge = (
    "share_asked_compute_ratio",
    "The part of a GPU that was asked for a share.",
);
const SHARE_ASKED_MEMORY: Gauge = (
    "share_asked_memory_bytes",
    "The memory that was asked for a share.",
);
const CONTAINER_LIMIT: Gauge = (
    "container_compute_limit_ratio",
    "The part of a GPU that a container may use.",
);
const CONTAINER_MEMORY_LIMIT: Gauge = (
    "container_memory_limit_bytes",
    "The GPU memory that a container may use.",
);
const CONTAINER_USE: Gauge = (
    "container_utilization_ratio",
    "How busy a container keeps its GPU.",
);
const CONTAINER_MEMORY: Gauge = (
    "container_memory_used_bytes",
    "The GPU memory that a container uses.",
);
const CONTAINER_BYPASS: Gauge = (
    "container_mps_bypassed",
    "1 if a container runs CUDA past MPS.",
);

/// Samples with the same labels add up.
#[derive(Debug, Default)]
struct Samples(BTreeMap<Gauge, BTreeMap<Labels, f64>>);

impl Collector for Samples {
    fn encode(&self, mut encoder: DescriptorEncoder<'_>) -> fmt::Result {
        for ((name, help), samples) in &self.0 {
            let name = format!("vgpuctl_{name}");
            let mut family = encoder.encode_descriptor(&name, help, None, MetricType::Gauge)?;
            for (labels, value) in samples {
                ConstGauge::new(*value).encode(family.encode_family(labels)?)?;
            }
        }
        Ok(())
    }
}

pub fn text(
    report: &RunReport,
    pools: &[PoolResource],
    shares: &[ShareResource],
    more_problems: &[Problem],
    observed: Option<SystemTime>,
    driver_version: Option<&str>,
) -> String {
    let mut samples = Samples::default();
    samples.add(BUILD, &[], &[("version", env!("CARGO_PKG_VERSION"))], 1);
    samples.add(PAUSED, &[], &[], report.observed.paused);
    if let Some(since) = observed.and_then(|time| time.duration_since(SystemTime::UNIX_EPOCH).ok())
    {
        samples.add(OBSERVED, &[], &[], since.as_secs_f64());
    }
    samples.add_problems(&[], report.problems.iter().chain(more_problems));
    report
        .gpus
        .iter()
        .for_each(|found| samples.add_gpu(found, driver_version));
    pools.iter().for_each(|pool| samples.add_pool(pool));
    shares.iter().for_each(|share| samples.add_share(share));
    let (mut registry, mut text) = (Registry::default(), String::new());
    registry.register_collector(Box::new(samples));
    // Writing to a string cannot fail.
    _ = prometheus_client::encoding::text::encode(&mut text, &registry);
    text
}

fn ratio(percent: impl Into<u64>) -> f64 {
    percent.into() as f64 / 100.0
}

fn bytes(mib: u64) -> f64 {
    mib as f64 * f64::from(1 << 20)
}

impl Samples {
    fn add(
        &mut self,
        gauge: Gauge,
        of: &[(&'static str, &str)],
        more: &[(&'static str, &str)],
        value: impl Into<f64>,
    ) {
        let labels = of
            .iter()
            .chain(more)
            .map(|(name, value)| (*name, (*value).to_owned()));
        *self
            .0
            .entry(gauge)
            .or_default()
            .entry(labels.collect())
            .or_default() += value.into();
    }

    fn add_problems<'a>(
        &mut self,
        of: &[(&'static str, &str)],
        problems: impl Iterator<Item = &'a Problem>,
    ) {
        for problem in problems {
            self.add(
                PROBLEMS,
                of,
                &[
                    ("kind", problem.kind.as_ref()),
                    ("code", problem.code.name()),
                ],
                1,
            );
        }
    }

    fn add_pool(&mut self, pool: &PoolResource) {
        let of = [("pool", pool.name.as_str())];
        self.add(POOL_MEMORY, &of, &[], bytes(pool.memory_mib));
        self.add(POOL_ALLOCATED, &of, &[], bytes(pool.allocated_mib));
        self.add(POOL_DEVICES, &of, &[], pool.devices as f64);
        self.add(POOL_QUARANTINED, &of, &[], pool.quarantined as f64);
        for (gauge, counts) in [
            (POOL_PARTITIONS, &pool.partitions),
            (POOL_REQUESTS, &pool.requests),
        ] {
            counts.iter().for_each(|(state, count)| {
                self.add(gauge, &of, &[("state", state)], *count as f64)
            });
        }
        if let Some(start) = pool
            .next_start
            .as_ref()
            .and_then(|text| text.parse::<jiff::Timestamp>().ok())
        {
            self.add(POOL_NEXT_START, &of, &[], start.as_second() as f64);
        }
    }

    fn add_share(&mut self, share: &ShareResource) {
        let (gpu, policy) = (listed(share.gpu), share.policy.to_string());
        let of = [
            ("pool", share.pool.as_str()),
            ("share", share.name.as_str()),
        ];
        self.add(
            SHARE_INFO,
            &of,
            &[
                ("gpu", &gpu),
                ("state", share.state.name()),
                ("policy", &policy),
            ],
            1,
        );
        share
            .asked
            .percent
            .into_iter()
            .for_each(|percent| self.add(SHARE_ASKED, &of, &[], ratio(percent)));
        self.add(SHARE_ASKED_MEMORY, &of, &[], bytes(share.asked.memory_mib));
        for container in &share.containers {
            let (
                of,
                EnforcedLimits {
                    percent,
                    memory_mib,
                    ..
                },
            ) = (
                [of[0], of[1], ("container", &container.id)],
                container.enforced,
            );
            for (gauge, by, value) in [
                (CONTAINER_LIMIT, Some(percent.by), percent.limit.map(ratio)),
                (
                    CONTAINER_MEMORY_LIMIT,
                    Some(memory_mib.by),
                    memory_mib.limit.map(bytes),
                ),
                (CONTAINER_USE, None, container.used_percent.map(ratio)),
                (CONTAINER_MEMORY, None, container.used_mib.map(bytes)),
                (CONTAINER_BYPASS, None, Some(container.bypasses_mps.into())),
            ] {
                let by = by.map(|by| ("enforcement", by.name()));
                value
                    .into_iter()
                    .for_each(|value| self.add(gauge, &of, by.as_slice(), value));
            }
        }
    }

    fn add_gpu(&mut self, found: &GpuReport, driver_version: Option<&str>) {
        let (address, (state, problems)) = (found.pci_address.to_string(), found.standing());
        let of = [("gpu", &*address)];
        let driver = found
            .observed
            .gpu
            .as_ref()
            .and_then(|gpu| gpu.driver.as_deref())
            .unwrap_or_default();
        let version = driver_version
            .filter(|_| driver == vgpuctl_core::model::NVIDIA_DRIVER)
            .unwrap_or_default();
        let model = found.model.as_deref().unwrap_or_default();
        self.add(
            GPU_INFO,
            &of,
            &[
                ("model", model),
                ("driver", driver),
                ("driver_version", version),
            ],
            1,
        );
        GpuState::VARIANTS.iter().for_each(|own| {
            self.add(
                GPU_STATE,
                &of,
                &[("state", &own.to_string())],
                *own == state,
            )
        });
        for own in HealthState::VARIANTS.iter().copied() {
            self.add(
                GPU_HEALTH,
                &of,
                &[("state", own.name())],
                own == found.observed.health.state,
            );
        }
        for fault in &found.observed.health.faults {
            self.add(GPU_FAULT, &of, &[("code", &fault.code.to_string())], 1);
        }
        self.add(
            GPU_DRIFT,
            &of,
            &[],
            (found.steps.len() + found.blocked_steps.len()) as f64,
        );
        self.add_problems(&of, problems);
        let Some(gpu) = &found.observed.gpu else {
            return;
        };
        if let Some(percent) = found.observed.load.as_ref().and_then(|load| load.percent) {
            self.add(GPU_USE, &of, &[], ratio(percent));
        }
        self.add_types(&address, found, gpu);
        found
            .vgpus()
            .for_each(|(live, usage)| self.add_vgpu(&address, found, gpu, live, usage));
    }

    fn add_types(&mut self, address: &str, found: &GpuReport, gpu: &Gpu) {
        let mut add = |gauge, id: &TypeId, more: &[(&'static str, &str)], count: u32| {
            self.add(
                gauge,
                &[
                    ("gpu", address),
                    ("type", id.as_str()),
                    ("type_name", &gpu.type_name(id)),
                ],
                more,
                count,
            );
        };
        let wanted = found.planned.as_ref().or(found.observed.layout.as_ref());
        for vgpu in wanted.iter().flat_map(|layout| &layout.vgpus) {
            add(WANTED, &vgpu.type_id, &[], 1);
            // A type that has run out must show as zero, and not vanish.
            UseKind::VARIANTS
                .iter()
                .for_each(|kind| add(VGPUS, &vgpu.type_id, &[("use", kind.name())], 0));
        }
        for (live, usage) in found.vgpus() {
            UseKind::VARIANTS.iter().for_each(|kind| {
                add(
                    VGPUS,
                    &live.type_id,
                    &[("use", kind.name())],
                    (*kind == usage.kind).into(),
                )
            });
            wanted
                .iter()
                .for_each(|_| add(WANTED, &live.type_id, &[], 0));
        }
        if let Some(catalogue) = &gpu.catalogue
            && !gpu.is_passed_through()
            && !found.observed.health.is_failed()
        {
            catalogue.types.iter().for_each(|kind| {
                add(
                    CREATABLE,
                    &kind.id,
                    &[],
                    room_for_type(gpu, catalogue, kind),
                )
            });
        }
    }

    fn add_vgpu(
        &mut self,
        address: &str,
        found: &GpuReport,
        gpu: &Gpu,
        live: &LiveVgpu,
        usage: &DeviceUse,
    ) {
        let running = usage.guests.iter().any(|guest| guest.running);
        let guests = listed(
            usage
                .guests
                .iter()
                .filter(|guest| guest.running == running)
                .map(|guest| &guest.name),
        );
        let (name, parent) = (live.device_ref().to_string(), live.parent.to_string());
        let of = [("gpu", address), ("vgpu", &name), ("guest", &guests)];
        let type_name = gpu.type_name(&live.type_id);
        let info = [
            ("parent", &*parent),
            ("type", live.type_id.as_str()),
            ("type_name", &type_name),
            ("use", usage.kind.name()),
        ];
        self.add(VGPU_INFO, &of, &info, 1);
        if let Some(mib) = gpu.framebuffer_mib(&live.type_id) {
            self.add(FRAMEBUFFER, &of, &[], bytes(mib));
        }
        let Some(load) = found
            .observed
            .load
            .as_ref()
            .and_then(|load| load.of(live, usage))
        else {
            return;
        };
        if let Some(own) = load.percent {
            for (engine, percent) in [
                ("sm", own.sm),
                ("memory", own.memory),
                ("encoder", own.encoder),
                ("decoder", own.decoder),
            ] {
                self.add(VGPU_USE, &of, &[("engine", engine)], ratio(percent));
            }
        }
        if let Some(bytes) = load.framebuffer_used_bytes {
            self.add(FRAMEBUFFER_USED, &of, &[], bytes as f64);
        }
        if let Some(license) = load.license {
            self.add(LICENSE, &of, &[("state", license.name())], 1);
            if license != LicenseState::Unknown {
                self.add(LICENSED, &of, &[], license == LicenseState::Licensed);
            }
        }
    }
}
