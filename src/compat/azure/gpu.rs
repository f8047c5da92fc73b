//! A GPU in the shape that Azure Local's GPU-P API gives one. What cannot be known is left out.

use serde::Serialize;
use utoipa::ToSchema;
use vgpuctl_agent::jobs::{GpuMode, can_be_partitioned};
use vgpuctl_agent::reconcile::{GpuReconcileReport, ReconcileReport};
use vgpuctl_agent::view::gpu_status;
use vgpuctl_api::status::GpuStatus;
use vgpuctl_core::model::{GpuState, NVIDIA_DRIVER, ObservedGpu, PciAddress};
use vgpuctl_core::plan;

use super::job::ProvisioningState;

#[derive(Serialize, ToSchema)]
pub struct GpuList {
    pub value: Vec<GpuResource>,
}

#[derive(Serialize, ToSchema)]
#[schema(as = Gpu)]
pub struct GpuResource {
    /// Its route.
    id: String,
    name: PciAddress,
    #[serde(rename = "type")]
    kind: &'static str,
    properties: AzureGpuProperties,
    vgpuctl: GpuStatus,
}

#[derive(Serialize, ToSchema)]
#[serde(rename_all = "camelCase")]
#[schema(as = GpuProperties)]
struct AzureGpuProperties {
    /// NVML's UUID of the card.
    #[serde(skip_serializing_if = "Option::is_none")]
    gpu_id: Option<String>,
    provisioning_state: ProvisioningState,
    #[serde(skip_serializing_if = "Option::is_none")]
    manufacturer: Option<&'static str>,
    #[serde(skip_serializing_if = "Option::is_none")]
    model: Option<String>,
    status: AzureGpuStatus,
    pci_location: PciAddress,
    /// It has an IOMMU group.
    assignable: bool,
    #[serde(skip_serializing_if = "Option::is_none")]
    partitionable: Option<bool>,
    #[serde(skip_serializing_if = "Option::is_none")]
    host_driver_version: Option<String>,
    assignment_status: GpuAssignmentStatus,
    #[serde(skip_serializing_if = "Option::is_none")]
    gpu_mode: Option<GpuMode>,
    dda_details: AzurePassthroughDetails,
    #[serde(skip_serializing_if = "Option::is_none")]
    partition_details: Option<AzurePartitionDetails>,
}

#[derive(Serialize, ToSchema)]
#[schema(as = Health)]
enum AzureGpuStatus {
    #[serde(rename = "OK")]
    Ok,
    Error,
}

/// `Assigned` if a guest has any of it.
#[derive(Serialize, ToSchema)]
#[schema(as = Assignment)]
enum GpuAssignmentStatus {
    Assigned,
    Unassigned,
}

/// `vgpuctl.passthrough` has the guests.
#[derive(Serialize, ToSchema)]
#[schema(as = DdaDetails)]
struct AzurePassthroughDetails {}

#[derive(Serialize, ToSchema)]
#[serde(rename_all = "camelCase")]
#[schema(as = PartitionDetails)]
struct AzurePartitionDetails {
    /// For the default series, the largest first.
    valid_partition_count: Vec<u32>,
    total_partitions: usize,
    available_partitions: usize,
    /// Held or claimed.
    assigned_partitions: usize,
    /// Bytes that no assigned partition has, in decimal.
    #[serde(skip_serializing_if = "Option::is_none")]
    available_vram: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    total_vram: Option<String>,
}

pub fn route_of(gpu: PciAddress) -> String {
    format!("/v1/gpus/{gpu}")
}

/// Returns a GPU's mode, or `None` if it is not passed through and has no driver that makes vGPUs.
pub fn mode_of(gpu: &ObservedGpu) -> Option<GpuMode> {
    match &gpu.catalogue {
        _ if gpu.is_passed_through() => Some(GpuMode::Passthrough),
        Some(catalogue) if catalogue.vgpu_host && !gpu.is_half_unbound() => {
            Some(GpuMode::Partitions)
        }
        _ => None,
    }
}

fn manufacturer(gpu: &ObservedGpu) -> Option<&'static str> {
    match gpu.id.vendor {
        _ if gpu.id.is_nvidia() => Some("NVIDIA"),
        0x1002 => Some("AMD"),
        0x8086 => Some("Intel"),
        _ => None,
    }
}

impl GpuResource {
    pub fn of(
        gpu_report: &GpuReconcileReport,
        report: &ReconcileReport,
        driver_version: Option<&str>,
    ) -> Self {
        let gpu = gpu_report.observed.gpu.as_ref();
        let address = gpu_report.pci_address;
        let (state, _) = gpu_report.state_and_problems();
        let passthrough_use = gpu.and_then(|gpu| report.passthrough_use(gpu));
        let is_assigned = gpu_report
            .observed
            .uses
            .iter()
            .chain(&passthrough_use)
            .any(|usage| usage.is_busy(false));
        let is_on_nvidia = gpu.is_some_and(|gpu| gpu.driver.as_deref() == Some(NVIDIA_DRIVER));
        let properties = AzureGpuProperties {
            gpu_id: gpu.and_then(|gpu| gpu.serial.clone()),
            provisioning_state: match state {
                GpuState::Converged | GpuState::Orphaned | GpuState::Unmanaged => {
                    ProvisioningState::Succeeded
                }
                GpuState::Pending | GpuState::Blocked => ProvisioningState::InProgress,
                GpuState::Invalid | GpuState::Failed | GpuState::Missing => {
                    ProvisioningState::Failed
                }
            },
            manufacturer: gpu.and_then(manufacturer),
            model: gpu_report.model.clone(),
            status: if matches!(state, GpuState::Failed | GpuState::Missing)
                || gpu_report.observed.health.is_failed()
            {
                AzureGpuStatus::Error
            } else {
                AzureGpuStatus::Ok
            },
            pci_location: address,
            assignable: gpu.is_some_and(|gpu| gpu.nodes.group.is_some()),
            partitionable: gpu.and_then(can_be_partitioned),
            host_driver_version: if is_on_nvidia {
                driver_version.map(str::to_owned)
            } else {
                None
            },
            assignment_status: if is_assigned {
                GpuAssignmentStatus::Assigned
            } else {
                GpuAssignmentStatus::Unassigned
            },
            gpu_mode: gpu.and_then(mode_of),
            dda_details: AzurePassthroughDetails {},
            partition_details: gpu.and_then(|gpu| AzurePartitionDetails::of(gpu, gpu_report)),
        };
        Self {
            id: route_of(address),
            name: address,
            kind: "vgpuctl/gpus",
            properties,
            vgpuctl: gpu_status(gpu_report, report),
        }
    }
}

impl AzurePartitionDetails {
    fn of(gpu: &ObservedGpu, gpu_report: &GpuReconcileReport) -> Option<Self> {
        let catalogue = gpu
            .catalogue
            .as_ref()
            .filter(|catalogue| catalogue.vgpu_host)?;
        let assigned: Vec<_> = gpu_report
            .vgpus()
            .filter(|(_, usage)| usage.is_busy(false))
            .collect();
        let assigned_mib: Option<u64> = assigned
            .iter()
            .map(|(live, _)| gpu.framebuffer_mib(&live.type_id))
            .sum();
        let total = catalogue.framebuffer_mib();
        let left = total.zip(assigned_mib).map(|(total, assigned_mib)| {
            if gpu.is_passed_through() {
                0
            } else {
                total.saturating_sub(assigned_mib)
            }
        });
        let bytes = |mib: u64| (u128::from(mib) << 20).to_string();
        Some(Self {
            valid_partition_count: plan::equal_counts(gpu, None).into_iter().rev().collect(),
            total_partitions: gpu.vgpus.len(),
            available_partitions: gpu.vgpus.len() - assigned.len(),
            assigned_partitions: assigned.len(),
            available_vram: left.map(bytes),
            total_vram: total.map(bytes),
        })
    }
}
