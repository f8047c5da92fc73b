//! Checks the settings that have to be turned on before Linux starts.

use vgpuctl_core::model::{NO_SRIOV_REMEDY, ObservedGpu, comma_separated};

use crate::driver::has_compute_driver;
use crate::{DoctorCheckContext, DoctorCheckResult, DoctorCheckStatus};

/// The lines of a function's `resource` file that are its VFs' BARs.
const VF_BARS: std::ops::Range<usize> = 7..13;

pub fn iommu(context: &DoctorCheckContext<'_>) -> DoctorCheckResult {
    let gpus: Vec<&ObservedGpu> = context.gpus().map(|(_, gpu)| gpu).collect();
    let lacking = comma_separated(
        gpus.iter()
            .filter(|gpu| gpu.nodes.group.is_none())
            .map(|gpu| gpu.address),
    );
    if lacking.is_empty() {
        return if gpus.is_empty() {
            DoctorCheckResult::skipped("there is no GPU")
        } else {
            DoctorCheckResult::ok("every GPU is in an IOMMU group")
        };
    }
    let command_line = context
        .host
        .kernel
        .read("/proc/cmdline")
        .unwrap_or_default();
    let words = command_line.split_whitespace();
    let mut options = comma_separated(words.filter(|word| word.contains("iommu")));
    if options.is_empty() {
        options = "no IOMMU option".into();
    }
    let evidence = vec![
        format!("no IOMMU group for {lacking}"),
        format!("the kernel's command line has {options}"),
    ];
    // Bare MIG works without an IOMMU.
    let result = if gpus.into_iter().all(has_compute_driver) {
        DoctorCheckStatus::Warning
    } else {
        DoctorCheckStatus::Failed
    };
    let next_step = "turn on VT-d or AMD-Vi in the firmware, on Intel add intel_iommu=on to the kernel's command line, and reboot";
    DoctorCheckResult::new(result, evidence, next_step)
}

pub fn sriov(context: &DoctorCheckContext<'_>) -> DoctorCheckResult {
    // A card from before SR-IOV offers its types itself.
    let has_no_parent = |gpu: &&ObservedGpu| {
        let has_types = gpu
            .catalogue
            .as_ref()
            .is_some_and(|catalogue| !catalogue.types.is_empty());
        has_types && gpu.total_vfs == 0 && gpu.available.is_empty()
    };
    let evidence = context.nvidia_gpus().filter(has_no_parent);
    let evidence =
        evidence.map(|gpu| format!("{} needs VFs, and shows no SR-IOV capability", gpu.address));
    if let Some(finding) =
        DoctorCheckResult::if_any(DoctorCheckStatus::Failed, evidence, NO_SRIOV_REMEDY)
    {
        return finding;
    }
    let fault = |gpu: &ObservedGpu| {
        let resources = context
            .host
            .kernel
            .read(&format!("/sys/bus/pci/devices/{}/resource", gpu.address))
            .ok()?;
        let starts: Vec<&str> = resources
            .lines()
            .filter_map(|line| line.split(' ').next())
            .collect();
        let is_unassigned = starts
            .get(VF_BARS)?
            .iter()
            .all(|start| start.trim_start_matches(['0', 'x']).is_empty());
        is_unassigned.then(|| {
            format!(
                "no address space is set aside for the VFs of {}",
                gpu.address
            )
        })
    };
    let next_step = "turn on SR-IOV, ARI and above-4G decoding in the firmware, or add pci=realloc to the kernel's command line";
    let faults = context.sriov_gpus().filter_map(fault);
    if let Some(finding) = DoctorCheckResult::if_any(DoctorCheckStatus::Failed, faults, next_step) {
        return finding;
    }
    let describe = |gpu: &ObservedGpu| format!("{} ({} VFs)", gpu.address, gpu.total_vfs);
    let gpus = comma_separated(context.sriov_gpus().map(describe));
    if gpus.is_empty() {
        return DoctorCheckResult::skipped("the driver names no GPU that needs VFs");
    }
    DoctorCheckResult::ok(format!("there is room for the VFs of {gpus}"))
}
