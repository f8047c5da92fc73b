//! The readings that NVML failed to give while it gave the rest, and what stands in for them.

use serde::{Deserialize, Serialize};

use super::{
    GpuRecord, Layout, NvmlUnavailableReason, ObservedGpu, Problem, ProblemCode, TypeCatalogue,
    Vgpu,
};

/// NVML's error for each reading that failed. A GPU is served without these.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct FailedNvmlReadings {
    /// This error is for the card's name, memory and types. The GPU counts as without NVML unless its record has them.
    pub description: Option<String>,
    /// This error is for what the types allow: their slots and maxima, mixing, and the scheduler's limits.
    pub limits: Option<String>,
    pub scheduler: Option<String>,
    pub mixed_size: Option<String>,
    /// This error is for the list of running vGPUs. The holders of the VFIO files show the running guests too.
    pub active_vgpus: Option<String>,
}

impl ObservedGpu {
    /// Takes from the record what NVML failed to tell.
    pub fn fill_in_failed_readings(&mut self, record: &GpuRecord) {
        if self.failed_readings.description.is_some() {
            self.take_description_from(record);
        }
        // The modes change only on an empty GPU. There they stay unknown, so that they are set again.
        if self.failed_readings.scheduler.is_some() && !self.vgpus.is_empty() {
            self.scheduler = record.applied.scheduler;
        }
        if self.failed_readings.mixed_size.is_some() && !self.vgpus.is_empty() && !self.mig_mode {
            self.mixed_size |= self.layout_of_live_vgpus(record).mixed_size;
        }
        if self.failed_readings.limits.is_some()
            && let Some(observed) = &mut self.catalogue
            && let Some(recorded) = &record.catalogue
            && observed
                .types
                .iter()
                .map(|vgpu_type| &vgpu_type.id)
                .eq(recorded.types.iter().map(|vgpu_type| &vgpu_type.id))
        {
            *observed = TypeCatalogue {
                profiles: std::mem::take(&mut observed.profiles),
                ..recorded.clone()
            };
        }
    }

    fn take_description_from(&mut self, record: &GpuRecord) {
        let Some(recorded) = &record.catalogue else {
            return;
        };
        if self.mig_mode && recorded.profiles.is_empty() {
            return;
        }
        self.model = record.model.clone().or(self.model.take());
        self.catalogue = Some(recorded.clone());
        if recorded.vgpu_host {
            self.cuda = None;
        }
        if matches!(
            self.nvml_unavailable,
            Some(NvmlUnavailableReason::Failed(_))
        ) {
            self.nvml_unavailable = None;
        }
    }

    /// Gives the unfinished layout if that accounts for more of the live vGPUs than the last applied one does.
    fn layout_of_live_vgpus<'a>(&self, record: &'a GpuRecord) -> &'a Layout {
        let count_live = |layout: &Layout| {
            let is_live = |vgpu: &&Vgpu| {
                self.vgpus
                    .iter()
                    .any(|live| live.parent == vgpu.parent && live.type_id == vgpu.type_id)
            };
            layout.vgpus.iter().filter(is_live).count()
        };
        match &record.pending {
            Some(pending) if count_live(pending) > count_live(&record.applied) => pending,
            _ => &record.applied,
        }
    }

    pub fn failed_reading_warnings(&self) -> Vec<Problem> {
        // Such a GPU has a graver problem, which names the cause.
        if matches!(
            self.nvml_unavailable,
            Some(NvmlUnavailableReason::Failed(_))
        ) {
            return Vec::new();
        }
        let uses_record = "what was last known counts";
        let readings = [
            (
                &self.failed_readings.description,
                "the name and the vGPU types",
                uses_record,
            ),
            (
                &self.failed_readings.limits,
                "the limits of the vGPU types",
                uses_record,
            ),
            (
                &self.failed_readings.scheduler,
                "the scheduler",
                uses_record,
            ),
            (
                &self.failed_readings.mixed_size,
                "the mixed-size mode",
                uses_record,
            ),
            (
                &self.failed_readings.active_vgpus,
                "the running vGPUs",
                "only their holders show them",
            ),
        ];
        let mut warnings = Vec::new();
        for (cause, what, effect) in readings {
            let Some(cause) = cause else { continue };
            let message = format!(
                "NVML does not tell {what} of {}, so {effect}: {cause}",
                self.address
            );
            let remedy = "if it lasts, look in `dmesg` and at `nvidia-smi vgpu -q`";
            warnings.push(Problem::warning(
                ProblemCode::NvmlIncomplete,
                message,
                remedy,
            ));
        }
        warnings
    }
}
