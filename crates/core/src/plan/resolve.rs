//! Checks a wish against a GPU's catalogue, and turns it into a demand.

use std::cmp::Reverse;

use super::demand::{Demand, Shape, Wanted};
use super::present::Present;
use super::{PlanGoal, PlannerInput, equal, fit, nova, pooled};
use crate::model::{
    ConfigLocation, Gpu, LayoutSpec, Located, MigDeviceName, NO_SRIOV_REMEDY, Problem, ProblemCode,
    ProblemKind, SchedulerPolicy, Series, TypeRef, VgpuInterface, VgpuScheduler, VgpuSpec,
    VgpuType, listed, nearest,
};

pub fn no_sriov(gpu: &Gpu) -> Problem {
    let message = format!(
        "{}: its vGPUs need VFs, and it shows no SR-IOV capability",
        gpu.address
    );
    Problem::failed(ProblemCode::NoSriov, message, NO_SRIOV_REMEDY)
}

pub fn resolve(
    wish: &LayoutSpec,
    situation: &PlannerInput<'_>,
    present: &Present<'_>,
) -> Result<Demand, Vec<Problem>> {
    if wish.vgpus.value == VgpuSpec::Passthrough {
        return Ok(Demand {
            passthrough: true,
            ..Demand::default()
        });
    }
    if let VgpuSpec::Pooled(cut) = &wish.vgpus.value {
        if situation.gpu.lacks_sriov() {
            return Err(vec![no_sriov(situation.gpu)]);
        }
        return Ok(pooled::demand(cut, situation, present));
    }
    let mut resolver = Resolver {
        situation,
        wish,
        problems: Vec::new(),
    };
    let vgpus = resolver.vgpus();
    let mig_devices = resolver.mig_devices();
    let catalogue = situation.catalogue();
    let is_backed = |wanted: &Wanted| {
        catalogue
            .vgpu_type(&wanted.type_id)
            .is_some_and(|kind| kind.backing.is_some())
    };
    let only_vfs = matches!(&wish.vgpus.value, VgpuSpec::OnVfs(entries) if entries.is_empty());
    let keeps_mig_mode = only_vfs && wish.scheduler.is_none() && present.baseline.mig_mode;
    let mut demand = Demand {
        passthrough: false,
        mig_mode: wish.mig_devices.is_some() || vgpus.iter().any(is_backed) || keeps_mig_mode,
        vfs: catalogue.sriov && (only_vfs || !vgpus.is_empty()),
        scheduler: wish.scheduler.as_ref().map(|scheduler| scheduler.value),
        shapes: shapes(&mig_devices),
        vgpus,
        pins: None,
    };
    if wish.mig_devices.is_none() {
        demand.add_needed_instances(catalogue, &mut Vec::new());
    }
    resolver.check_settings(&demand);
    if resolver.problems.is_empty() {
        resolver.check_instances(&demand, &mig_devices);
    }
    if resolver.problems.is_empty() {
        resolver.check_vgpus(&demand);
    }
    resolver
        .problems
        .extend(nova::vet(wish, &demand, situation).filter(Problem::is_error));
    if resolver.problems.is_empty() {
        Ok(demand)
    } else {
        Err(resolver.problems)
    }
}

/// What is worth saying about a demand that can be met.
pub fn remarks(goal: PlanGoal<'_>, demand: &Demand, situation: &PlannerInput<'_>) -> Vec<Problem> {
    let address = situation.gpu.address;
    let mut remarks = Vec::new();
    if demand.mig_mode && situation.catalogue().profiles.is_empty() && situation.gpu.blind.is_none()
    {
        let message =
            format!("the driver lists the MIG profiles of {address} only while MIG mode is on");
        remarks.push(Problem::warning(
            ProblemCode::PlanIncomplete,
            message,
            "`apply` places the MIG instances after that step",
        ));
    }
    if let (PlanGoal::Wish(wish), VgpuInterface::Vfio) = (goal, situation.gpu.interface)
        && let Some(uuid) = wish.uuids().first()
    {
        let message =
            format!("`uuid` has no effect on {address}: under vendor VFIO a vGPU has none");
        remarks.push(
            Problem::warning(
                ProblemCode::UuidUnused,
                message,
                "name the VF's address in the guest",
            )
            .at(&uuid.place),
        );
    }
    if let PlanGoal::Wish(wish) = goal {
        remarks.extend(match &wish.vgpus.value {
            VgpuSpec::Pooled(cut) => pooled::strangers(&cut.layout, demand, situation),
            _ => nova::vet(wish, demand, situation),
        });
    }
    remarks
}

/// A count in `mig_devices` is of compute instances, which fill as few GPU instances as they can.
fn shapes(devices: &[(MigDeviceName, u32)]) -> Vec<Shape> {
    let mut devices: Vec<_> = devices
        .iter()
        .flat_map(|(name, count)| (0..*count).map(move |_| name))
        .collect();
    devices.sort_by_key(|name| Reverse(name.compute_slices));
    let mut shapes: Vec<Shape> = Vec::new();
    for name in devices {
        let has_room = |shape: &&mut Shape| {
            shape.profile == name.profile
                && shape.compute.iter().sum::<u32>() + name.compute_slices <= name.profile.slices
        };
        match shapes.iter_mut().find(has_room) {
            Some(shape) => shape.compute.push(name.compute_slices),
            None => shapes.push(Shape {
                profile: name.profile.clone(),
                compute: vec![name.compute_slices],
            }),
        }
    }
    shapes.sort();
    shapes
}

/// Says which counts would fit, given some that do not.
fn advice<T: Clone>(
    counts: &[(T, u32)],
    name: impl Fn(&T) -> String,
    fits: impl Fn(&[(T, u32)]) -> bool,
) -> String {
    let with = |base: &[(T, u32)], at: usize| {
        let mut trial = base.to_vec();
        let fitting = (0..=counts[at].1).take_while(|count| {
            trial[at].1 = *count;
            fits(&trial)
        });
        fitting.last()
    };
    let alone = (0..counts.len())
        .filter_map(|at| Some(format!("{} × {}", with(counts, at)?, name(&counts[at].0))));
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
            (0..counts.len()).for_each(|at| kept[at].1 = with(&kept, at).unwrap_or(0));
            format!("this much would fit: {}", spell(&kept, name))
        }
    }
}

fn spell<T>(counts: &[(T, u32)], name: impl Fn(&T) -> String) -> String {
    listed(
        counts
            .iter()
            .filter(|(_, count)| *count > 0)
            .map(|(item, count)| format!("{count} × {}", name(item))),
    )
}

struct Resolver<'a> {
    situation: &'a PlannerInput<'a>,
    wish: &'a LayoutSpec,
    problems: Vec<Problem>,
}

impl<'a> Resolver<'a> {
    fn refuse(
        &mut self,
        place: &ConfigLocation,
        code: ProblemCode,
        cause: String,
        remedy: impl Into<String>,
    ) {
        let message = format!("{}: {cause}", self.situation.gpu.address);
        self.problems
            .push(Problem::invalid(code, message, remedy).at(place));
    }

    fn find_type(&mut self, wanted: &Located<TypeRef>) -> Option<&'a VgpuType> {
        let types = &self.situation.catalogue().types;
        let found = self.situation.catalogue().type_named(&wanted.value);
        if found.is_none() {
            let typed = wanted.value.as_str();
            let spellings = types
                .iter()
                .flat_map(|kind| [kind.id.as_str(), &kind.name, kind.short_name()]);
            let by_tail = types.iter().find(|kind| {
                kind.name
                    .to_lowercase()
                    .split_once('-')
                    .is_some_and(|(_, tail)| tail == typed.to_lowercase())
            });
            let by_number = nearest(
                &format!("nvidia-{typed}"),
                types.iter().map(|kind| kind.id.as_str()),
            );
            let guess = by_tail
                .map(VgpuType::short_name)
                .or_else(|| typed.parse::<u32>().ok().and(by_number));
            let offer = format!(
                "it offers {}",
                listed(types.iter().map(VgpuType::short_name))
            );
            let remedy = match guess.or_else(|| nearest(typed, spellings)) {
                Some(name) => format!("did you mean `{name}`? `vgpuctl types` lists them all"),
                None => offer,
            };
            self.refuse(
                &wanted.place,
                ProblemCode::UnknownType,
                format!("there is no vGPU type `{typed}`"),
                remedy,
            );
        }
        found
    }

    fn vgpus(&mut self) -> Vec<Wanted> {
        let (gpu, catalogue, wish) = (self.situation.gpu, self.situation.catalogue(), self.wish);
        let params = wish.params.as_ref().map(|params| params.value.clone());
        let copies = |kind: &VgpuType, count: u32| {
            vec![
                Wanted {
                    params: params.clone(),
                    ..Wanted::any(&kind.id)
                };
                count as usize
            ]
        };
        let place = &wish.vgpus.place;
        match &wish.vgpus.value {
            VgpuSpec::Passthrough | VgpuSpec::Pooled(_) => Vec::new(),
            VgpuSpec::Counts(counts) if counts.is_empty() => Vec::new(),
            _ if !catalogue.vgpu_host => {
                let remedy = "install the vGPU host driver; this one allows `passthrough`, and `mig_devices` on a card with MIG";
                self.refuse(
                    place,
                    ProblemCode::NoVgpuSupport,
                    "its driver makes no vGPUs".into(),
                    remedy,
                );
                Vec::new()
            }
            _ if gpu.lacks_sriov() => {
                self.problems
                    .push(no_sriov(gpu).with_kind(ProblemKind::Invalid).at(place));
                Vec::new()
            }
            VgpuSpec::Counts(counts) => {
                let mut kinds: Vec<(&VgpuType, u32)> = Vec::new();
                for (name, count) in counts {
                    let Some(kind) = self.find_type(name) else {
                        continue;
                    };
                    if kinds.iter().any(|(seen, _)| seen.id == kind.id) {
                        let cause = format!("`vgpus` has {} twice, under two names", kind.name);
                        self.refuse(
                            &name.place,
                            ProblemCode::Conflict,
                            cause,
                            "keep one, with the whole count",
                        );
                    }
                    kinds.push((kind, *count));
                }
                kinds.sort_by_key(|(kind, _)| (Reverse(kind.framebuffer_mib), &kind.id));
                kinds
                    .into_iter()
                    .flat_map(|(kind, count)| copies(kind, count))
                    .collect()
            }
            VgpuSpec::Equal { count, series } => self
                .equal_type(*count, *series)
                .map_or_else(Vec::new, |kind| copies(kind, *count)),
            VgpuSpec::OnVfs(_) if !catalogue.sriov => {
                let remedy = "its vGPUs sit on the GPU itself; ask for them by count with `vgpus`";
                self.refuse(
                    place,
                    ProblemCode::NoSriov,
                    "it has no VFs for `virtual_functions`".into(),
                    remedy,
                );
                Vec::new()
            }
            VgpuSpec::OnVfs(entries) => {
                let mut vgpus = Vec::new();
                for entry in entries {
                    if entry.index.value.0 >= gpu.total_vfs {
                        let remedy =
                            format!("use an index from 0 to {}", gpu.total_vfs.saturating_sub(1));
                        self.refuse(
                            &entry.index.place,
                            ProblemCode::NoSuchVf,
                            format!("it has no VF {}", entry.index.value),
                            remedy,
                        );
                    }
                    if let Some(uuid) = &entry.uuid
                        && let Some(owner) = self.situation.taken_by(uuid.value)
                    {
                        let remedy =
                            format!("choose another UUID, or first remove that vGPU from {owner}");
                        self.refuse(
                            &uuid.place,
                            ProblemCode::UuidTaken,
                            format!("UUID {} belongs to a vGPU of {owner}", uuid.value),
                            remedy,
                        );
                    }
                    // An entry's own parameters go on top of the definition's.
                    let mut merged = params.clone();
                    if let Some(own) = &entry.params {
                        merged.get_or_insert_default().0.extend(own.0.clone());
                    }
                    let (vf, uuid) = (
                        Some(entry.index.value),
                        entry.uuid.as_ref().map(|uuid| uuid.value),
                    );
                    let kind = self.find_type(&entry.type_ref);
                    vgpus.extend(kind.map(|kind| Wanted {
                        type_id: kind.id.clone(),
                        vf,
                        uuid,
                        params: merged,
                    }));
                }
                vgpus
            }
        }
    }

    fn equal_type(&mut self, count: u32, series: Option<Series>) -> Option<&'a VgpuType> {
        let (catalogue, place) = (self.situation.catalogue(), &self.wish.vgpus.place);
        let offered = equal::series_on_offer(catalogue);
        if let Some(series) = series.filter(|series| !offered.contains(series)) {
            let remedy = if offered.is_empty() {
                "leave `series` out".into()
            } else {
                format!("it offers {}", listed(&offered))
            };
            self.refuse(
                place,
                ProblemCode::UnknownSeries,
                format!("it has no {series}-series types"),
                remedy,
            );
            return None;
        }
        let found = equal::filling(catalogue, count, series);
        if found.is_none() {
            let counts = equal::equal_counts(self.situation.gpu, series);
            let other = offered
                .iter()
                .find(|other| equal::filling(catalogue, count, Some(**other)).is_some());
            let other = other
                .map(|other| format!(", or set `series = \"{other}\"`"))
                .unwrap_or_default();
            let cause = format!("it cannot be cut into {count} equal vGPUs");
            self.refuse(
                place,
                ProblemCode::DoesNotFit,
                cause,
                format!("use one of {}{other}", listed(counts)),
            );
        }
        found
    }

    fn mig_devices(&mut self) -> Vec<(MigDeviceName, u32)> {
        let (gpu, catalogue) = (self.situation.gpu, self.situation.catalogue());
        let Some(devices) = &self.wish.mig_devices else {
            return Vec::new();
        };
        if !catalogue.mig_capable
            || catalogue.profiles.is_empty() && gpu.mig_mode && gpu.blind.is_none()
        {
            self.refuse(
                &devices.place,
                ProblemCode::NoMig,
                "it has no MIG".into(),
                "remove `mig_devices`",
            );
        }
        // Where the driver lists no profiles yet, they are checked once MIG mode is on.
        if catalogue.profiles.is_empty() {
            return Vec::new();
        }
        let names: Vec<String> = catalogue
            .profiles
            .iter()
            .map(|profile| profile.name.to_string())
            .collect();
        for (name, _) in devices
            .value
            .iter()
            .filter(|(name, _)| catalogue.profile(&name.value.profile).is_none())
        {
            let typed = name.value.profile.to_string();
            let guess = nearest(&typed, &names)
                .map(|name| format!("did you mean `{name}`? "))
                .unwrap_or_default();
            let remedy = format!("{guess}it offers {}", listed(&names));
            self.refuse(
                &name.place,
                ProblemCode::UnknownProfile,
                format!("there is no MIG profile `{typed}`"),
                remedy,
            );
        }
        devices
            .value
            .iter()
            .map(|(name, count)| (name.value.clone(), *count))
            .collect()
    }

    fn check_settings(&mut self, demand: &Demand) {
        let (gpu, catalogue, wish) = (self.situation.gpu, self.situation.catalogue(), self.wish);
        let mut types = demand
            .vgpus
            .iter()
            .filter_map(|wanted| catalogue.vgpu_type(&wanted.type_id));
        if let Some(sliced) = types.find(|kind| demand.mig_mode && kind.backing.is_none()) {
            let cause = format!(
                "{} is time-sliced, and the rest of the definition needs MIG mode",
                sliced.name
            );
            let remedy = "use either MIG-backed types, or time-sliced ones with no `mig_devices`; `vgpuctl types` tells which is which";
            self.refuse(&wish.vgpus.place, ProblemCode::MigMismatch, cause, remedy);
        }
        if let Some(params) = wish
            .params
            .as_ref()
            .filter(|params| !gpu.capabilities.has_params && !params.value.is_empty())
        {
            self.refuse(
                &params.place,
                ProblemCode::Unsupported,
                "only NVIDIA's driver takes `params`".into(),
                "remove it",
            );
        }
        let Some(Located {
            value:
                VgpuScheduler {
                    policy,
                    time_slice_ms,
                },
            place,
        }) = &wish.scheduler
        else {
            return;
        };
        match &catalogue.scheduler {
            _ if demand.mig_mode => self.refuse(
                place,
                ProblemCode::Conflict,
                "MIG-backed vGPUs have no scheduler".into(),
                "remove `scheduler`",
            ),
            // In MIG mode the driver may not say what it supports.
            None if gpu.mig_mode || gpu.blind.is_some() => {}
            None => self.refuse(
                place,
                ProblemCode::Unsupported,
                "its driver has no scheduler to set".into(),
                "remove `scheduler`",
            ),
            Some(limits) if !limits.policies.contains(policy) => {
                let remedy = format!(
                    "it offers {}",
                    listed(limits.policies.iter().map(|policy| policy.name()))
                );
                self.refuse(
                    place,
                    ProblemCode::Unsupported,
                    format!("it has no {} scheduler", policy.name()),
                    remedy,
                );
            }
            Some(limits) => {
                let (least, most) = (limits.min_time_slice_ms, limits.max_time_slice_ms);
                if let Some(ms) = time_slice_ms.filter(|ms| !(least..=most).contains(ms)) {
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

    fn check_instances(&mut self, demand: &Demand, devices: &[(MigDeviceName, u32)]) {
        let catalogue = self.situation.catalogue();
        let Some(written) = &self.wish.mig_devices else {
            return;
        };
        let fits = |counts: &[(MigDeviceName, u32)]| {
            !fit::arrangements(&shapes(counts), catalogue).is_empty()
        };
        if !fits(devices) {
            let cause = format!(
                "there is no room for {}",
                spell(devices, ToString::to_string)
            );
            self.refuse(
                &written.place,
                ProblemCode::DoesNotFit,
                cause,
                advice(devices, ToString::to_string, fits),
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
                self.refuse(&written.place, ProblemCode::MigMismatch, cause, remedy);
            }
        }
    }

    fn check_vgpus(&mut self, demand: &Demand) {
        let (gpu, catalogue, wish) = (self.situation.gpu, self.situation.catalogue(), self.wish);
        let mut counts: Vec<(&VgpuType, u32)> = Vec::new();
        for kind in demand
            .vgpus
            .iter()
            .filter_map(|wanted| catalogue.vgpu_type(&wanted.type_id))
        {
            match counts.iter_mut().find(|(seen, _)| seen.id == kind.id) {
                Some((_, count)) => *count += 1,
                None => counts.push((kind, 1)),
            }
        }
        let scheduler = demand.scheduler.or(gpu.scheduler);
        let fits_under = |scheduler: Option<VgpuScheduler>, counts: &[(&VgpuType, u32)]| {
            let vgpus = counts
                .iter()
                .flat_map(|(kind, count)| vec![Wanted::any(&kind.id); *count as usize])
                .collect();
            let shapes = if wish.mig_devices.is_some() {
                demand.shapes.clone()
            } else {
                Vec::new()
            };
            let mut trial = Demand {
                vgpus,
                shapes,
                scheduler,
                pins: None,
                ..*demand
            };
            trial.add_needed_instances(catalogue, &mut Vec::new());
            fit::fits(&trial, gpu, catalogue)
        };
        if fits_under(scheduler, &counts) {
            return;
        }
        let name = |kind: &&VgpuType| kind.short_name().to_owned();
        let asked = spell(&counts, name);
        let fixed_share =
            scheduler.is_some_and(|scheduler| scheduler.policy == SchedulerPolicy::FixedShare);
        if fixed_share && fits_under(None, &counts) {
            let cause =
                format!("{asked} need mixed-size mode, which excludes the fixed-share scheduler");
            let remedy = "set `scheduler` to best-effort or equal-share, or use one size";
            return self.refuse(&wish.vgpus.place, ProblemCode::Conflict, cause, remedy);
        }
        let one_size = counts
            .iter()
            .all(|(kind, _)| kind.framebuffer_mib == counts[0].0.framebuffer_mib);
        let why = match (
            demand.mig_mode || counts.len() == 1 || !gpu.capabilities.has_size_rules,
            one_size,
        ) {
            (false, false) if !catalogue.mixes_sizes => ": its driver allows one size at a time",
            (false, true) if !catalogue.mixes_series => ": its driver allows one type at a time",
            _ => "",
        };
        let remedy = advice(&counts, name, |counts| fits_under(scheduler, counts));
        self.refuse(
            &wish.vgpus.place,
            ProblemCode::DoesNotFit,
            format!("there is no room for {asked}{why}"),
            remedy,
        );
    }
}
