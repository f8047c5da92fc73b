//! The host as Prometheus metrics. A reading that the driver does not give has no sample.

mod cluster;
mod usage;

use std::collections::BTreeMap;
use std::fmt;
use std::time::SystemTime;

use prometheus_client::collector::Collector;
use prometheus_client::encoding::{DescriptorEncoder, EncodeMetric};
use prometheus_client::metrics::MetricType;
use prometheus_client::metrics::gauge::ConstGauge;
use prometheus_client::registry::Registry;
use strum::VariantArray;
use vgpuctl_agent::reconcile::GpuReconcileReport;
use vgpuctl_agent::service::HostSnapshot;
use vgpuctl_api::pool::PoolSummary;
use vgpuctl_api::share::{EnforcedLimits, ShareResource};
use vgpuctl_core::capacity::room_for_type;
use vgpuctl_core::model::{
    DeviceUse, DeviceUseState, GpuState, HealthState, LicenseState, LiveVgpu, NVIDIA_DRIVER,
    ObservedGpu, Problem, VgpuTypeId, comma_separated,
};

pub use usage::render_usage;

pub const CONTENT_TYPE: &str = "application/openmetrics-text; version=1.0.0; charset=utf-8";

/// A gauge's name, after `vgpuctl_`, and its help.
type GaugeDescriptor = (&'static str, &'static str);
type MetricLabels = Vec<(&'static str, String)>;

const BUILD: GaugeDescriptor = ("build_info", "The version of vgpuctl.");
const OBSERVED: GaugeDescriptor = (
    "observed_timestamp_seconds",
    "When the daemon last looked at the GPUs.",
);
const PAUSED: GaugeDescriptor = ("paused", "1 while vgpuctl is paused.");
const PROBLEMS: GaugeDescriptor = ("problems", "Problems, by kind and code.");
const GPU_INFO: GaugeDescriptor = ("gpu_info", "A GPU's model and driver.");
const GPU_STATE: GaugeDescriptor = ("gpu_state", "1 for the state that a GPU is in.");
const GPU_HEALTH: GaugeDescriptor = ("gpu_health", "1 for the health that a GPU is in.");
const GPU_FAULT: GaugeDescriptor = ("gpu_fault_info", "A fault of a GPU, until its cure.");
const GPU_DRIFT: GaugeDescriptor = (
    "gpu_drift_steps",
    "Steps between a GPU and its definition, blocked ones too.",
);
const GPU_USE: GaugeDescriptor = (
    "gpu_utilization_ratio",
    "The share of time in which a GPU was at work.",
);
const VGPUS: GaugeDescriptor = ("vgpus", "vGPUs that exist, by type and use.");
const WANTED: GaugeDescriptor = ("vgpus_wanted", "vGPUs that a GPU should have, by type.");
const CREATABLE: GaugeDescriptor = (
    "vgpus_creatable",
    "How many more vGPUs of a type would fit.",
);
const VGPU_INFO: GaugeDescriptor = ("vgpu_info", "A vGPU's parent, type, use and guest.");
const VGPU_USE: GaugeDescriptor = (
    "vgpu_utilization_ratio",
    "How busy a vGPU keeps each engine of its GPU.",
);
const FRAMEBUFFER: GaugeDescriptor = (
    "vgpu_framebuffer_bytes",
    "The size of a vGPU's framebuffer.",
);
const FRAMEBUFFER_USED: GaugeDescriptor = (
    "vgpu_framebuffer_used_bytes",
    "How much of it the guest uses.",
);
const LICENSED: GaugeDescriptor = ("vgpu_licensed", "1 if the guest has a licence for a vGPU.");
const LICENSE: GaugeDescriptor = ("vgpu_license_info", "The state of that licence.");

const POOL_MEMORY: GaugeDescriptor = ("pool_memory_bytes", "The framebuffer of a pool's GPUs.");
const POOL_ALLOCATED: GaugeDescriptor = ("pool_allocated_bytes", "How much of it partitions have.");
const POOL_DEVICES: GaugeDescriptor = ("pool_devices", "The devices of a pool's partitions.");
const POOL_QUARANTINED: GaugeDescriptor = (
    "pool_quarantined_devices",
    "A pool's devices that are in quarantine.",
);
const POOL_PARTITIONS: GaugeDescriptor =
    ("pool_partitions", "A pool's partitions, by ready state.");
const POOL_REQUESTS: GaugeDescriptor = (
    "pool_requests",
    "A pool's requests that have not ended, by state.",
);
const POOL_NEXT_START: GaugeDescriptor = (
    "pool_next_start_timestamp_seconds",
    "When a queued request is next expected to start.",
);

const SHARE_INFO: GaugeDescriptor = ("share_info", "A share's GPU, state and policy.");
const SHARE_ASKED: GaugeDescriptor = (
    "share_asked_compute_ratio",
    "The part of a GPU that was asked for a share.",
);
const SHARE_ASKED_MEMORY: GaugeDescriptor = (
    "share_asked_memory_bytes",
    "The memory that was asked for a share.",
);
const CONTAINER_LIMIT: GaugeDescriptor = (
    "container_compute_limit_ratio",
    "The part of a GPU that a container may use.",
);
const CONTAINER_MEMORY_LIMIT: GaugeDescriptor = (
    "container_memory_limit_bytes",
    "The GPU memory that a container may use.",
);
const CONTAINER_USE: GaugeDescriptor = (
    "container_utilization_ratio",
    "How busy a container keeps its GPU.",
);
const CONTAINER_MEMORY: GaugeDescriptor = (
    "container_memory_used_bytes",
    "The GPU memory that a container uses.",
);
const CONTAINER_BYPASS: GaugeDescriptor = (
    "container_mps_bypassed",
    "1 if a container runs CUDA past MPS.",
);

const CONTAINER_LIBRARY_BYPASS: GaugeDescriptor = (
    "container_library_bypassed",
    "1 if a container runs CUDA past vgpuctl's library.",
);
const SHARE_KILLS: GaugeDescriptor = (
    "share_watchdog_kills",
    "Processes that the watchdog has killed for a share's memory, since the share was created.",
);
const SHARE_FREEZES: GaugeDescriptor = (
    "share_watchdog_freezes",
    "Times that the watchdog has frozen a container for a share's time, since the share was created.",
);

const SHARE_REPORTS: GaugeDescriptor = (
    "share_watchdog_reports",
    "Excesses of a share that the watchdog could not stop, since the share was created.",
);

/// The samples of every gauge. Samples with the same labels add up.
#[derive(Debug, Default)]
struct GaugeSamples(BTreeMap<GaugeDescriptor, BTreeMap<MetricLabels, f64>>);

impl Collector for GaugeSamples {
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

pub fn render(snapshot: &HostSnapshot) -> String {
    let report = &snapshot.report;
    let mut samples = GaugeSamples::default();
    samples.add(BUILD, &[], &[("version", env!("CARGO_PKG_VERSION"))], 1);
    samples.add(PAUSED, &[], &[], report.observed.paused);
    if let Some(since) = snapshot
        .observed_at
        .and_then(|time| time.duration_since(SystemTime::UNIX_EPOCH).ok())
    {
        samples.add(OBSERVED, &[], &[], since.as_secs_f64());
    }
    samples.add_problems(&[], report.problems.iter().chain(&snapshot.daemon_problems));
    for gpu_report in &report.gpus {
        samples.add_gpu(gpu_report, snapshot.driver_version.as_deref());
    }
    for pool in &snapshot.pools {
        samples.add_pool(pool);
    }
    for share in &snapshot.shares {
        samples.add_share(share);
    }
    if let Some(readings) = &snapshot.cluster {
        samples.add_cluster(readings);
    }
    let mut registry = Registry::default();
    registry.register_collector(Box::new(samples));
    registry.register_collector(Box::new(usage::UsageCounters::of_totals(
        &snapshot.usage.totals,
    )));
    encode(&registry)
}

fn encode(registry: &Registry) -> String {
    let mut text = String::new();
    // Writing to a string cannot fail.
    _ = prometheus_client::encoding::text::encode(&mut text, registry);
    text
}

fn ratio(percent: impl Into<u64>) -> f64 {
    percent.into() as f64 / 100.0
}

fn bytes(mib: u64) -> f64 {
    mib as f64 * f64::from(1 << 20)
}

impl GaugeSamples {
    fn add(
        &mut self,
        gauge: GaugeDescriptor,
        labels: &[(&'static str, &str)],
        extra_labels: &[(&'static str, &str)],
        value: impl Into<f64>,
    ) {
        let labels = labels
            .iter()
            .chain(extra_labels)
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
        labels: &[(&'static str, &str)],
        problems: impl Iterator<Item = &'a Problem>,
    ) {
        for problem in problems {
            self.add(
                PROBLEMS,
                labels,
                &[
                    ("kind", problem.kind.as_ref()),
                    ("code", problem.code.name()),
                ],
                1,
            );
        }
    }

    fn add_pool(&mut self, pool: &PoolSummary) {
        let labels = [("pool", pool.name.as_str())];
        self.add(POOL_MEMORY, &labels, &[], bytes(pool.memory_mib));
        self.add(POOL_ALLOCATED, &labels, &[], bytes(pool.allocated_mib));
        self.add(POOL_DEVICES, &labels, &[], pool.devices as f64);
        self.add(POOL_QUARANTINED, &labels, &[], pool.quarantined as f64);
        for (gauge, counts) in [
            (POOL_PARTITIONS, &pool.partitions),
            (POOL_REQUESTS, &pool.requests),
        ] {
            for (state, count) in counts {
                self.add(gauge, &labels, &[("state", state)], *count as f64);
            }
        }
        if let Some(text) = &pool.next_start
            && let Ok(start) = text.parse::<jiff::Timestamp>()
        {
            self.add(POOL_NEXT_START, &labels, &[], start.as_second() as f64);
        }
    }

    fn add_share(&mut self, share: &ShareResource) {
        let gpu = comma_separated(&share.gpus);
        let policy = share.policy.to_string();
        let labels = [
            ("pool", share.pool.as_str()),
            ("share", share.name.as_str()),
        ];
        self.add(
            SHARE_INFO,
            &labels,
            &[
                ("gpu", &gpu),
                ("state", share.state.name()),
                ("policy", &policy),
            ],
            1,
        );
        if let Some(percent) = share.asked.percent {
            self.add(SHARE_ASKED, &labels, &[], ratio(percent));
        }
        self.add(
            SHARE_ASKED_MEMORY,
            &labels,
            &[],
            bytes(share.asked.memory_mib),
        );
        self.add(SHARE_KILLS, &labels, &[], share.watchdog.kills as f64);
        self.add(SHARE_FREEZES, &labels, &[], share.watchdog.freezes as f64);
        self.add(SHARE_REPORTS, &labels, &[], share.watchdog.reports as f64);
        for container in &share.containers {
            let gpu = container.gpu.to_string();
            let labels = [
                labels[0],
                labels[1],
                ("container", &container.id),
                ("gpu", &gpu),
            ];
            let EnforcedLimits {
                percent,
                memory_mib,
                ..
            } = container.enforced;
            for (gauge, enforcement, value) in [
                (CONTAINER_LIMIT, Some(percent.by), percent.limit.map(ratio)),
                (
                    CONTAINER_MEMORY_LIMIT,
                    Some(memory_mib.by),
                    memory_mib.limit.map(bytes),
                ),
                (CONTAINER_USE, None, container.used_percent.map(ratio)),
                (CONTAINER_MEMORY, None, container.used_mib.map(bytes)),
                (CONTAINER_BYPASS, None, Some(container.bypasses_mps.into())),
                (
                    CONTAINER_LIBRARY_BYPASS,
                    None,
                    Some(container.bypasses_library.into()),
                ),
            ] {
                let enforcement =
                    enforcement.map(|enforcement| ("enforcement", enforcement.name()));
                if let Some(value) = value {
                    self.add(gauge, &labels, enforcement.as_slice(), value);
                }
            }
        }
    }

    fn add_gpu(&mut self, gpu_report: &GpuReconcileReport, driver_version: Option<&str>) {
        let address = gpu_report.pci_address.to_string();
        let (state, problems) = gpu_report.state_and_problems();
        let labels = [("gpu", &*address)];
        let driver = gpu_report
            .observed
            .gpu
            .as_ref()
            .and_then(|gpu| gpu.driver.as_deref())
            .unwrap_or_default();
        let version = match driver {
            NVIDIA_DRIVER => driver_version.unwrap_or_default(),
            _ => "",
        };
        let model = gpu_report.model.as_deref().unwrap_or_default();
        self.add(
            GPU_INFO,
            &labels,
            &[
                ("model", model),
                ("driver", driver),
                ("driver_version", version),
            ],
            1,
        );
        for &candidate in GpuState::VARIANTS {
            self.add(
                GPU_STATE,
                &labels,
                &[("state", &candidate.to_string())],
                candidate == state,
            );
        }
        for &candidate in HealthState::VARIANTS {
            self.add(
                GPU_HEALTH,
                &labels,
                &[("state", candidate.name())],
                candidate == gpu_report.observed.health.state,
            );
        }
        for fault in &gpu_report.observed.health.faults {
            self.add(GPU_FAULT, &labels, &[("code", &fault.code.to_string())], 1);
        }
        self.add(
            GPU_DRIFT,
            &labels,
            &[],
            (gpu_report.steps.len() + gpu_report.blocked_steps.len()) as f64,
        );
        self.add_problems(&labels, problems);
        let Some(gpu) = &gpu_report.observed.gpu else {
            return;
        };
        if let Some(percent) = gpu_report.load_percent() {
            self.add(GPU_USE, &labels, &[], ratio(percent));
        }
        self.add_types(&address, gpu_report, gpu);
        for (live, usage) in gpu_report.vgpus() {
            self.add_vgpu(&address, gpu_report, gpu, live, usage);
        }
    }

    fn add_types(&mut self, address: &str, gpu_report: &GpuReconcileReport, gpu: &ObservedGpu) {
        let mut add =
            |gauge, id: &VgpuTypeId, extra_labels: &[(&'static str, &str)], count: u32| {
                self.add(
                    gauge,
                    &[
                        ("gpu", address),
                        ("type", id.as_str()),
                        ("type_name", &gpu.type_name(id)),
                    ],
                    extra_labels,
                    count,
                );
            };
        let wanted = gpu_report
            .planned
            .as_ref()
            .or(gpu_report.observed.layout.as_ref());
        for vgpu in wanted.iter().flat_map(|layout| &layout.vgpus) {
            add(WANTED, &vgpu.type_id, &[], 1);
            // A type that has run out must show as zero, and not vanish.
            for use_kind in DeviceUseState::VARIANTS {
                add(VGPUS, &vgpu.type_id, &[("use", use_kind.name())], 0);
            }
        }
        for (live, usage) in gpu_report.vgpus() {
            for &use_kind in DeviceUseState::VARIANTS {
                let count = (use_kind == usage.kind).into();
                add(VGPUS, &live.type_id, &[("use", use_kind.name())], count);
            }
            if wanted.is_some() {
                add(WANTED, &live.type_id, &[], 0);
            }
        }
        if let Some(catalogue) = &gpu.catalogue
            && !gpu.is_passed_through()
            && !gpu_report.observed.health.is_failed()
        {
            for vgpu_type in &catalogue.types {
                let room = room_for_type(gpu, catalogue, vgpu_type);
                add(CREATABLE, &vgpu_type.id, &[], room);
            }
        }
    }

    fn add_vgpu(
        &mut self,
        address: &str,
        gpu_report: &GpuReconcileReport,
        gpu: &ObservedGpu,
        live: &LiveVgpu,
        usage: &DeviceUse,
    ) {
        let running = usage.guests.iter().any(|guest| guest.running);
        let guests = comma_separated(
            usage
                .guests
                .iter()
                .filter(|guest| guest.running == running)
                .map(|guest| &guest.name),
        );
        let name = live.device_ref().to_string();
        let parent = live.parent.to_string();
        let labels = [("gpu", address), ("vgpu", &name), ("guest", &guests)];
        let type_name = gpu.type_name(&live.type_id);
        let info = [
            ("parent", &*parent),
            ("type", live.type_id.as_str()),
            ("type_name", &type_name),
            ("use", usage.kind.name()),
        ];
        self.add(VGPU_INFO, &labels, &info, 1);
        if let Some(mib) = gpu.framebuffer_mib(&live.type_id) {
            self.add(FRAMEBUFFER, &labels, &[], bytes(mib));
        }
        let Some(load) = gpu_report
            .observed
            .load
            .as_ref()
            .and_then(|load| load.of_vgpu(live, usage))
        else {
            return;
        };
        if let Some(engines) = load.percent {
            for (engine, percent) in [
                ("sm", engines.sm),
                ("memory", engines.memory),
                ("encoder", engines.encoder),
                ("decoder", engines.decoder),
            ] {
                self.add(VGPU_USE, &labels, &[("engine", engine)], ratio(percent));
            }
        }
        if let Some(bytes) = load.framebuffer_used_bytes {
            self.add(FRAMEBUFFER_USED, &labels, &[], bytes as f64);
        }
        if let Some(license) = load.license {
            self.add(LICENSE, &labels, &[("state", license.name())], 1);
            if license != LicenseState::Unknown {
                self.add(LICENSED, &labels, &[], license == LicenseState::Licensed);
            }
        }
    }
}
