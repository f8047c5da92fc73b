//! A GPU in the shape that Azure Local's GPU-P API gives one. What cannot be known is left out.

use serde::Serialize;
use utoipa::ToSchema;
use vgpuctl_agent::jobs::{GpuMode, can_be_partitioned};
use vgpuctl_agent::reconcile::{GpuReport, RunReport};
use vgpuctl_agent::view::gpu_status;
use vgpuctl_api::status::GpuStatus;
use vgpuctl_core::model::{DeviceUse, Gpu, GpuState, LiveVgpu, NVIDIA_DRIVER, PciAddress};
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
    properties: GpuProperties,
    vgpuctl: GpuStatus,
}

#[derive(Serialize, ToSchema)]
#[serde(rename_all = "camelCase")]
struct GpuProperties {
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
    assignment_status: Assignment,
    #[serde(skip_serializing_if = "Option::is_none")]
    gpu_mode: Option<GpuMode>,
    dda_details: DdaDetails,
    #[serde(skip_serializing_if = "Option::is_none")]
    partition_details: Option<PartitionDetails>,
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
enum Assignment {
    Assigned,
    Unassigned,
}

/// `vgpuctl.passthrough` has the guests.
#[derive(Serialize, ToSchema)]
struct DdaDetails {}

#[derive(Serialize, ToSchema)]
#[serde(rename_all = "camelCase")]
struct PartitionDetails {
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

/// `None` for a GPU that is neither passed through nor with a driver that makes vGPUs.
pub fn mode_of(gpu: &Gpu) -> Option<GpuMode> {
    match &gpu.catalogue {
        _ if gpu.is_passed_through() => Some(GpuMode::Passthrough),
        Some(catalogue) if catalogue.vgpu_host && !gpu.is_stranded() => Some(GpuMode::Partitions),
        _ => None,
    }
}

fn manufacturer(gpu: &Gpu) -> Option<&'static str> {
    match gpu.id.vendor {
        _ if gpu.id.is_nvidia() => Some("NVIDIA"),
        0x1002 => Some("AMD"),
        0x8086 => Some("Intel"),
        _ => None,
    }
}

impl GpuResource {
    pub fn of(found: &GpuReport, report: &RunReport, driver_version: Option<&str>) -> Self {
        let (gpu, address, state) = (
            found.observed.gpu.as_ref(),
            found.pci_address,
            found.standing().0,
        );
        let whole = gpu.and_then(|gpu| report.whole_use(gpu));
        let is_assigned = found
            .observed
            .uses
            .iter()
            .chain(&whole)
            .any(|usage| usage.is_busy(false));
        let is_on_nvidia = gpu.is_some_and(|gpu| gpu.driver.as_deref() == Some(NVIDIA_DRIVER));
        let properties = GpuProperties {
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
            model: found.model.clone(),
            status: if matches!(state, GpuState::Failed | GpuState::Missing)
                || found.observed.health.is_failed()
            {
                AzureGpuStatus::Error
            } else {
                AzureGpuStatus::Ok
            },
            pci_location: address,
            assignable: gpu.is_some_and(|gpu| gpu.nodes.group.is_some()),
            partitionable: gpu.and_then(can_be_partitioned),
            host_driver_version: driver_version.filter(|_| is_on_nvidia).map(str::to_owned),
            assignment_status: if is_assigned {
                Assignment::Assigned
            } else {
                Assignment::Unassigned
            },
            gpu_mode: gpu.and_then(mode_of),
            dda_details: DdaDetails {},
            partition_details: gpu.and_then(|gpu| PartitionDetails::of(gpu, found)),
        };
        Self {
            id: route_of(address),
            name: address,
            kind: "vgpuctl/gpus",
            properties,
            vgpuctl: gpu_status(found, report),
        }
    }
}

impl PartitionDetails {
    fn of(gpu: &Gpu, found: &GpuReport) -> Option<Self> {
        let catalogue = gpu
            .catalogue
            .as_ref()
            .filter(|catalogue| catalogue.vgpu_host)?;
        let assigned: Vec<(&LiveVgpu, &DeviceUse)> = found
            .vgpus()
            .filter(|(_, usage)| usage.is_busy(false))
            .collect();
        let taken: Option<u64> = assigned
            .iter()
            .map(|(live, _)| gpu.framebuffer_mib(&live.type_id))
            .sum();
        let total = catalogue.framebuffer_mib();
        let left = total.zip(taken).map(|(total, taken)| {
            if gpu.is_passed_through() {
                0
            } else {
                total.saturating_sub(taken)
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
