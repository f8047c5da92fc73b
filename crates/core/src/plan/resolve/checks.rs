//! Checks that a GPU can have what a spec asks for, and says what would fit if it cannot.

use super::{SpecResolver, shapes};
use crate::capacity::layout_demand::{LayoutDemand, WantedVgpu};
use crate::capacity::layout_fit;
use crate::model::{MigDeviceName, ProblemCode, VgpuSchedulerSettings, VgpuType, comma_separated};

impl SpecResolver<'_> {
    pub(super) fn check_settings(&mut self, demand: &LayoutDemand) {
        let gpu = self.input.gpu;
        let catalogue = self.input.catalogue();
        let spec = self.spec;
        if demand.mig_mode
            && let Some(time_sliced) = demand
                .vgpu_types(catalogue)
                .find(|vgpu_type| vgpu_type.backing.is_none())
        {
            let cause = format!(
                "{} is time-sliced, and the rest of the definition needs MIG mode",
                time_sliced.name
            );
            let remedy = "use either MIG-backed types, or time-sliced ones with no `mig_devices`; `vgpuctl types` tells which is which";
            self.refuse(
                &spec.vgpus.location,
                ProblemCode::MigMismatch,
                cause,
                remedy,
            );
        }
        if let Some(params) = &spec.params
            && !gpu.capabilities.has_params
            && !params.value.is_empty()
        {
            self.refuse(
                &params.location,
                ProblemCode::Unsupported,
                "only NVIDIA's driver takes `params`".into(),
                "remove it",
            );
        }
        let Some(scheduler) = &spec.scheduler else {
            return;
        };
        let place = &scheduler.location;
        let policy = scheduler.value.policy;
        match &catalogue.scheduler {
            _ if demand.mig_mode => self.refuse(
                place,
                ProblemCode::Conflict,
                "MIG-backed vGPUs have no scheduler".into(),
                "remove `scheduler`",
            ),
            // In MIG mode the driver may not say what it supports.
            None if gpu.mig_mode || gpu.nvml_unavailable.is_some() => {}
            // The catalogue is the one on record, which may have been read in MIG mode.
            None if gpu.is_passed_through() && catalogue.mig_capable => {}
            None => self.refuse(
                place,
                ProblemCode::Unsupported,
                "its driver has no scheduler to set".into(),
                if gpu.has_plain_vfs() {
                    "remove `scheduler`, or boot Linux 6.19 or later"
                } else {
                    "remove `scheduler`"
                },
            ),
            Some(limits) if !limits.policies.contains(&policy) => {
                let remedy = format!(
                    "it offers {}",
                    comma_separated(limits.policies.iter().map(|policy| policy.name()))
                );
                self.refuse(
                    place,
                    ProblemCode::Unsupported,
                    format!("it has no {} scheduler", policy.name()),
                    remedy,
                );
            }
            Some(limits) => {
                let least = limits.min_time_slice_ms;
                let most = limits.max_time_slice_ms;
                if let Some(ms) = scheduler.value.time_slice_ms
                    && !(least..=most).contains(&ms)
                {
                    self.refuse(
                        place,
                        ProblemCode::Unsupported,
                        format!("it takes no time slice of {ms} ms"),
                        format!("use {least} to {most}"),
                    );
                }
            }
        }
    }

    pub(super) fn check_mixed_size(&mut self, demand: &LayoutDemand) {
        let gpu = self.input.gpu;
        let place = &self.spec.vgpus.location;
        if !demand
            .preparation
            .is_some_and(|preparation| preparation.mixed_size)
        {
            return;
        }
        // In MIG mode the driver may not say what it supports.
        if !self.input.catalogue().mixes_sizes && !gpu.mig_mode && gpu.nvml_unavailable.is_none() {
            self.refuse(
                place,
                ProblemCode::Unsupported,
                "its driver has no mixed-size mode".into(),
                "remove `mixed_sizes`",
            );
        } else if layout_fit::is_fixed_share(demand.scheduler.or(gpu.scheduler)) {
            let cause = "mixed-size mode excludes the fixed-share scheduler".into();
            self.refuse(
                place,
                ProblemCode::Conflict,
                cause,
                "set `scheduler` to best-effort or equal-share, or remove `mixed_sizes`",
            );
        }
    }

    pub(super) fn check_plain_vfs(&mut self, demand: &LayoutDemand) {
        let catalogue = self.input.catalogue();
        let place = &self.spec.vgpus.location;
        let count = demand.vgpus.len();
        let mut vfs = demand.vgpus.iter().filter_map(|wanted| wanted.vf);
        let mut types = demand.vgpu_types(catalogue);
        if demand.preparation.is_some() {
            let cause = "its vGPUs are plain VFs, which no platform makes".into();
            self.refuse(
                place,
                ProblemCode::Unsupported,
                cause,
                "use `equal_vgpus` or `vgpus`",
            );
        } else if let Some(vf) = vfs.find(|vf| usize::from(vf.0) >= count) {
            let cause = format!("VF {vf} cannot be enabled without those before it");
            self.refuse(
                place,
                ProblemCode::NoSuchVf,
                cause,
                "number the entries from 0, with no gap",
            );
        } else if catalogue.has_only_equal_vfs
            && types.any(|vgpu_type| vgpu_type.max_instances != Some(count as u32))
        {
            let cause = "this kernel can only divide all its memory equally".into();
            self.refuse(
                place,
                ProblemCode::Unsupported,
                cause,
                "use `equal_vgpus`, or a newer kernel",
            );
        }
    }

    pub(super) fn check_instances(
        &mut self,
        demand: &LayoutDemand,
        devices: &[(MigDeviceName, u32)],
    ) {
        let catalogue = self.input.catalogue();
        let Some(written) = &self.spec.mig_devices else {
            return;
        };
        let fits = |counts: &[(MigDeviceName, u32)]| {
            !layout_fit::arrangements(&shapes(counts), catalogue).is_empty()
        };
        if !fits(devices) {
            let cause = format!(
                "there is no room for {}",
                format_counts(devices, ToString::to_string)
            );
            self.refuse(
                &written.location,
                ProblemCode::DoesNotFit,
                cause,
                what_would_fit(devices, ToString::to_string, fits),
            );
        }
        for (profile, needed) in demand.instances_needed(catalogue) {
            let given = demand.count_of(&profile);
            if given < needed {
                let cause =
                    format!("its vGPUs need {needed} × {profile}, and `mig_devices` gives {given}");
                let remedy = format!(
                    "set \"{profile}\" = {needed}, or leave `mig_devices` out to have it derived"
                );
                self.refuse(&written.location, ProblemCode::MigMismatch, cause, remedy);
            }
        }
    }

    pub(super) fn check_vgpus(&mut self, demand: &LayoutDemand) {
        let gpu = self.input.gpu;
        let catalogue = self.input.catalogue();
        let spec = self.spec;
        let mut counts: Vec<(&VgpuType, u32)> = Vec::new();
        for vgpu_type in demand.vgpu_types(catalogue) {
            match counts.iter_mut().find(|(seen, _)| seen.id == vgpu_type.id) {
                Some((_, count)) => *count += 1,
                None => counts.push((vgpu_type, 1)),
            }
        }
        let scheduler = demand.scheduler.or(gpu.scheduler);
        let fits_under = |scheduler: Option<VgpuSchedulerSettings>, counts: &[(&VgpuType, u32)]| {
            let vgpus = counts
                .iter()
                .flat_map(|(vgpu_type, count)| {
                    vec![WantedVgpu::any(&vgpu_type.id); *count as usize]
                })
                .collect();
            let shapes = if spec.mig_devices.is_some() {
                demand.shapes.clone()
            } else {
                Vec::new()
            };
            let mut trial = LayoutDemand {
                vgpus,
                shapes,
                scheduler,
                pool_placement: None,
                ..*demand
            };
            trial.add_needed_instances(catalogue, &mut Vec::new());
            layout_fit::fits(&trial, gpu, catalogue)
        };
        if fits_under(scheduler, &counts) {
            return;
        }
        let name = |vgpu_type: &&VgpuType| vgpu_type.short_name().to_owned();
        let asked = format_counts(&counts, name);
        if layout_fit::is_fixed_share(scheduler) && fits_under(None, &counts) {
            let cause =
                format!("{asked} need mixed-size mode, which excludes the fixed-share scheduler");
            let remedy = "set `scheduler` to best-effort or equal-share, or use one size";
            self.refuse(&spec.vgpus.location, ProblemCode::Conflict, cause, remedy);
            return;
        }
        let one_size = counts
            .iter()
            .all(|(vgpu_type, _)| vgpu_type.framebuffer_mib == counts[0].0.framebuffer_mib);
        let has_size_rules =
            !demand.mig_mode && counts.len() != 1 && gpu.capabilities.has_size_rules;
        let why = if has_size_rules && !one_size && !catalogue.mixes_sizes {
            ": its driver allows one size at a time"
        } else if has_size_rules && one_size && !catalogue.mixes_series {
            ": its driver allows one type at a time"
        } else {
            ""
        };
        let remedy = what_would_fit(&counts, name, |counts| fits_under(scheduler, counts));
        self.refuse(
            &spec.vgpus.location,
            ProblemCode::DoesNotFit,
            format!("there is no room for {asked}{why}"),
            remedy,
        );
    }
}

/// Says which counts would fit, given some that do not.
fn what_would_fit<T: Clone>(
    counts: &[(T, u32)],
    name: impl Fn(&T) -> String,
    fits: impl Fn(&[(T, u32)]) -> bool,
) -> String {
    let most_that_fit = |base: &[(T, u32)], index: usize| {
        let mut trial = base.to_vec();
        let fitting = (0..=counts[index].1).take_while(|count| {
            trial[index].1 = *count;
            fits(&trial)
        });
        fitting.last()
    };
    let alone = (0..counts.len()).filter_map(|index| {
        Some(format!(
            "{} × {}",
            most_that_fit(counts, index)?,
            name(&counts[index].0)
        ))
    });
    let alone: Vec<String> = alone.collect();
    match (counts.len(), alone.as_slice()) {
        (1, [only]) => format!("at most {only} would fit"),
        (_, [_, ..]) => format!(
            "with the rest as it is, it would fit with {}",
            alone.join(", or with ")
        ),
        _ => {
            let mut kept: Vec<(T, u32)> =
                counts.iter().map(|(item, _)| (item.clone(), 0)).collect();
            for index in 0..counts.len() {
                kept[index].1 = most_that_fit(&kept, index).unwrap_or(0);
            }
            format!("this much would fit: {}", format_counts(&kept, name))
        }
    }
}

fn format_counts<T>(counts: &[(T, u32)], name: impl Fn(&T) -> String) -> String {
    comma_separated(
        counts
            .iter()
            .filter(|(_, count)| *count > 0)
            .map(|(item, count)| format!("{count} × {}", name(item))),
    )
}
