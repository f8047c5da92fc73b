//! What the config, the records or a guest names, and the host does not have.

use std::collections::{BTreeMap, BTreeSet};

use vgpuctl_core::model::{
    ConfigLocation, Definition, DeviceRef, Gpu, GpuSelector, GpuState, PciAddress, Problem,
    ProblemCode, Step, VgpuInterface, listed,
};
use vgpuctl_core::plan;

use super::health::HealthTracker;
use super::{GpuReport, HostRun, RunMode, gpu_run, recovery, withdrawal};

impl HostRun<'_> {
    fn is_there(&self, address: PciAddress) -> bool {
        self.gpus.iter().any(|gpu| gpu.address == address)
    }

    /// The definitions for absent GPUs: those that ask for a layout, or else those with `unmanaged = true`.
    fn absent_in_config(&self, asking: bool) -> impl Iterator<Item = (PciAddress, &Definition)> {
        let absent = plan::absent_addresses(self.config, &self.hostname, |address| {
            self.is_there(address)
        });
        absent
            .into_iter()
            .filter(move |(_, definition)| (definition.wish != Ok(None)) == asking)
    }

    /// The addresses in the config or on record at which there is no GPU.
    pub(super) fn missing(&self, found: &[GpuReport]) -> Vec<GpuReport> {
        let mut absent: BTreeMap<_, _> = self
            .records
            .keys()
            .filter(|address| !self.is_there(**address))
            .map(|address| (*address, None))
            .collect();
        absent.extend(
            self.absent_in_config(true)
                .map(|(address, definition)| (address, Some(&definition.place))),
        );
        for pool in &self.config.pools {
            let addresses = pool.selectors.iter().filter_map(|own| {
                if let GpuSelector::Address(at) = own {
                    Some(*at)
                } else {
                    None
                }
            });
            absent.extend(
                addresses
                    .filter(|address| !self.is_there(*address))
                    .map(|address| (address, Some(&pool.place))),
            );
        }
        let report = |(address, place): (PciAddress, Option<&ConfigLocation>)| {
            let record = self.records.get(&address);
            let mut problem = match (
                record,
                self.host.device_at(address),
                self.host.gpu_of_vf(address),
            ) {
                (Some(Err(corrupt)), ..) => corrupt.clone(),
                (Some(Ok(record)), Some(id), _) => gpu_run::card_changed(record, id),
                (Some(Ok(_)), None, _) => {
                    let remedy = format!(
                        "check the card and `dmesg`; if it is gone for good, run `vgpuctl unmanage {address}`"
                    );
                    Problem::failed(
                        ProblemCode::GpuMissing,
                        format!("the GPU at {address} is gone"),
                        remedy,
                    )
                }
                (None, _, Some(gpu)) => Problem::invalid(
                    ProblemCode::GpuMissing,
                    format!("{address} is a VF, not a GPU"),
                    format!("its GPU is {gpu}"),
                ),
                (None, ..) => self.no_such_gpu(address, found),
            };
            problem.places.extend(place.cloned());
            let model = record
                .into_iter()
                .flatten()
                .find_map(|record| record.model.clone());

            let mut report = GpuReport {
                model,
                problems: vec![problem],
                ..GpuReport::new(address, GpuState::Missing)
            };
            report.observed.is_pooled = record.into_iter().flatten().any(|record| record.pooled);
            if let Some(Ok(record)) = record {
                report.observed.withdrawn = withdrawal::of_missing(self, address, &record.applied);
            }
            if record.is_some() {
                let health = HealthTracker::new(self.host, address, &self.xids);
                recovery::conclude_missing(
                    health,
                    self.request.intent != RunMode::Look,
                    &mut report,
                );
            }
            report
        };
        absent
            .into_iter()
            .filter(|(address, _)| self.includes(*address))
            .map(report)
            .collect()
    }

    pub(super) fn no_such_gpu(&self, address: PciAddress, found: &[GpuReport]) -> Problem {
        let is_shown = |gpu: &&Gpu| {
            gpu.can_be_cut() || found.iter().any(|report| report.pci_address == gpu.address)
        };
        let remedy = match listed(self.gpus.iter().filter(is_shown).map(|gpu| gpu.address)) {
            none if none.is_empty() => {
                "this host has no GPU; `hostname` or `match` makes one file serve many hosts"
                    .to_owned()
            }
            some => format!("this host has {some}"),
        };
        Problem::invalid(
            ProblemCode::GpuMissing,
            format!("there is no GPU at {address}"),
            remedy,
        )
    }

    /// Fitting another card can renumber the bus. Says where a card that left its address is now.
    pub(super) fn trace_moved_cards(&self, reports: &mut [GpuReport]) {
        let serials: Vec<(PciAddress, String)> = reports
            .iter()
            .filter_map(|r| Some((r.pci_address, r.observed.gpu.as_ref()?.serial.clone()?)))
            .collect();
        for report in reports {
            let Some(Ok(record)) = self.records.get(&report.pci_address) else {
                continue;
            };
            let Some((now, _)) = serials
                .iter()
                .find(|(_, serial)| Some(serial) == record.serial.as_ref())
            else {
                continue;
            };
            for problem in report.problems.iter_mut().filter(|problem| {
                matches!(
                    problem.code,
                    ProblemCode::GpuMissing | ProblemCode::CardChanged
                )
            }) {
                problem.message += &format!("; the card that was there is now at {now}");
                problem.remedy = format!(
                    "run `vgpuctl unmanage {}`, and give its definition the address {now} and its old UUIDs",
                    report.pci_address
                );
            }
        }
    }

    /// A typo in either leaves something unprotected.
    pub(super) fn missing_from_config(&self) -> Vec<Problem> {
        let exclusions = self
            .absent_in_config(false)
            .filter(|(address, _)| self.includes(*address));
        let exclusions = exclusions.map(|(address, definition)| {
            let message = format!(
                "there is no GPU at {address}, so its `unmanaged = true` keeps none out of a `match`"
            );
            Problem::warning(ProblemCode::GpuMissing, message, "check the address against `vgpuctl status`")
                .at(&definition.place)
        });
        let dirs = self.config.settings.host.domain_dirs.iter();
        let dirs = dirs
            .filter(|dir| {
                self.host
                    .root
                    .path(dir)
                    .try_exists()
                    .is_ok_and(|exists| !exists)
            })
            .map(|dir| {
                let message = format!("{dir} is in `domain_dirs` and does not exist");
                Problem::warning(
                    ProblemCode::DomainDirMissing,
                    message,
                    "check the path, and that its file system is mounted",
                )
            });
        exclusions.chain(dirs).collect()
    }

    /// A run on some of the GPUs cannot tell that a `match` finds none.
    pub(super) fn near_misses(&self, reports: &[GpuReport]) -> Vec<Problem> {
        if !self.request.gpus.is_empty() {
            return Vec::new();
        }
        let gpus: Vec<&Gpu> = reports
            .iter()
            .flat_map(|report| &report.observed.gpu)
            .collect();
        plan::near_misses(self.config, &self.hostname, &gpus)
    }

    pub(super) fn missing_from_guests(&self, reports: &[GpuReport]) -> Vec<Problem> {
        let named: BTreeSet<(&String, DeviceRef)> = (self.usage.claims.all().iter())
            .filter(|claim| claim.is_binding())
            .flat_map(|claim| {
                claim
                    .devices
                    .iter()
                    .map(|device| (&claim.guest.name, *device))
            })
            .collect();
        let problem = |(guest, device): (&String, DeviceRef)| {
            let (what, cure) = match device {
                DeviceRef::Mdev(uuid) if self.lacks_mdev(device, reports) => (
                    format!("the mdev {uuid}, which does not exist"),
                    "give that `uuid` to an entry of `virtual_functions`",
                ),
                DeviceRef::Pci(vf) if is_empty_vf(vf, reports) => (
                    format!("the VF {vf}, which has no vGPU"),
                    "give that VF an entry in `virtual_functions`",
                ),
                _ => return None,
            };
            let creates =
                |step: &Step| matches!(step, Step::CreateVgpu(new) if new.device_ref() == device);
            let is_planned = reports.iter().flat_map(|report| &report.steps).any(creates);
            let remedy = match self.recorded_on(device) {
                _ if is_planned && self.request.intent == RunMode::Look => {
                    "`vgpuctl apply` creates it".to_owned()
                }
                Some(gpu) => {
                    format!("it belongs on {gpu}, and returns once that GPU's problem is mended")
                }
                None => format!("{cure}, or take the device out of the guest"),
            };
            let problem = Problem::warning(
                ProblemCode::GuestDeviceMissing,
                format!("guest {guest} names {what}"),
                remedy,
            );
            Some(problem.about(Some(device), [guest.clone()]))
        };
        named.into_iter().filter_map(problem).collect()
    }

    /// One that has become a VF under vendor VFIO is reported as that.
    fn lacks_mdev(&self, device: DeviceRef, reports: &[GpuReport]) -> bool {
        let layouts = reports
            .iter()
            .filter(|report| under_vfio(report).is_some())
            .flat_map(|report| &report.observed.layout);
        let is_a_vf_now = layouts
            .flat_map(|layout| &layout.vgpus)
            .any(|vgpu| DeviceRef::Mdev(vgpu.uuid) == device);
        !is_a_vf_now
            && !self
                .host
                .kernel
                .exists(&format!("/sys/bus/mdev/devices/{device}"))
    }

    fn recorded_on(&self, device: DeviceRef) -> Option<PciAddress> {
        let mut records = self.records.values().flatten();
        let record = records.find(|record| {
            record
                .applied
                .vgpus
                .iter()
                .any(|vgpu| vgpu.refs().contains(&device))
        });
        record.map(|record| record.pci_address)
    }
}

fn under_vfio(report: &GpuReport) -> Option<&Gpu> {
    report
        .observed
        .gpu
        .as_ref()
        .filter(|gpu| gpu.interface == VgpuInterface::Vfio)
}

fn is_empty_vf(vf: PciAddress, reports: &[GpuReport]) -> bool {
    let needs_type = |gpu: &&Gpu| {
        gpu.catalogue
            .as_ref()
            .is_some_and(|catalogue| catalogue.sriov)
    };
    reports
        .iter()
        .filter_map(under_vfio)
        .filter(needs_type)
        .any(|gpu| gpu.vf_at(vf).is_some() && !gpu.vgpus.iter().any(|live| live.parent == vf))
}
