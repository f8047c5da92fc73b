//! The files that vgpuctl itself keeps. The keys in an input say which of them it is.

use vgpuctl::cli::rehearsal::Verb;
use vgpuctl_agent::reconcile::{self, DriftController};
use vgpuctl_core::config::Config;
use vgpuctl_core::model::{Problem, ProblemCode};
use vgpuctl_import::adopt::hand_back;
use vgpuctl_sim::{FaultEffect, Sim, SimState};

use crate::lab::{CONFIG, Lab, Scratch, Site, show_problems};
use crate::{has, must};

const NOVA: &str =
    "[nova]\nconfig_file = '/etc/nova/nova.conf.d/vgpuctl.conf'\non_change = 'true'\n";
/// Files that are passed over when they cannot be read, so each can be given any input.
const NOTES: [&str; 8] = [
    "/run/vgpuctl/failures.v1/0000:3b:00.0.json",
    "/run/vgpuctl/last-busy.v1.json",
    "/run/vgpuctl/asked.v1.json",
    "/run/vgpuctl/interface-changes.v1/0000:3b:00.0.json",
    "/run/vgpuctl/interfaces.v1/0000:3b:00.0.json",
    "/run/vgpuctl/working/0000:3b:00.0",
    "/run/vgpuctl/stopped-units",
    "/var/lib/vgpuctl/on-change-due.v1",
];

pub fn stored_state(input: &[u8]) -> bool {
    let documents = [
        ("\"domain_dirs\"", "host.json"),
        ("\"addresses\"", "cordons.json"),
        ("\"providers\"", "nova.json"),
        ("\"links\"", "adoption.json"),
        ("\"sources\"", "claims.json"),
    ];
    if has(input, "\"flavour\"") {
        simulated_host(input)
    } else if has(input, "\"applied\"") {
        record(input)
    } else if let Some((_, name)) = documents.into_iter().find(|(key, _)| has(input, key)) {
        document(name, input)
    } else if has(input, "\"faults\"") {
        health(input)
    } else {
        notes(input)
    }
}

fn is_corrupt(problem: &Problem) -> bool {
    problem.code == ProblemCode::StateCorrupt
}

/// A run that has read a record leaves one that the next can read, and harms no guest.
fn record(input: &[u8]) -> bool {
    let sites = [("0000:65:00.0", Site::Mixed), ("0000:81:00.0", Site::Whole)];
    let lab = Lab::at(
        sites
            .into_iter()
            .find(|(gpu, _)| has(input, gpu))
            .map_or(Site::Mig, |(_, site)| site),
    );
    let path = lab.put(
        &format!("/var/lib/vgpuctl/gpus/{}.json", lab.first_gpu()),
        input,
    );
    let are_read = || {
        must(reconcile::records(&lab.host))
            .iter()
            .all(Result::is_ok)
    };
    if !are_read() {
        if input.len().is_multiple_of(32) {
            lab.apply();
            assert_eq!(must(std::fs::read(path)), input);
        }
        return false;
    }
    // The record counts most after a reboot, and with no config to overrule it.
    if input.len() % 4 < 2 {
        must(lab.sim.reboot());
    }
    if input.len().is_multiple_of(2) {
        lab.put(CONFIG, NOVA);
    }
    // Without NVML, the record's own types and profiles stand in.
    must(
        lab.sim
            .change(|state| state.nvml_broken = input.len().is_multiple_of(3)),
    );
    lab.show(Verb::Status);
    must(lab.sim.change(|state| state.nvml_broken = false));
    lab.apply();
    assert!(are_read());
    true
}

fn document(name: &str, input: &[u8]) -> bool {
    let lab = Lab::at(Site::NoVfs);
    lab.put(&format!("/var/lib/vgpuctl/{name}"), input);
    if name == "adoption.json" {
        let problems = hand_back(&lab.host, &lab.source(), &|_| {})
            .map_or_else(|problem| vec![problem], |done| done.problems);
        show_problems(problems.iter().cloned());
        return !problems.iter().any(is_corrupt);
    }
    // The stored `[host]` stands in for a config that has none.
    lab.put(
        CONFIG,
        if name == "host.json" {
            String::new()
        } else {
            Site::NoVfs.config().to_owned() + NOVA
        },
    );
    lab.show(Verb::Status);
    !lab.apply().all_problems().any(is_corrupt)
}

/// Whatever a GPU's health record holds, a run harms no guest.
fn health(input: &[u8]) -> bool {
    let lab = Lab::at(Site::NoVfs);
    lab.put(
        &format!("/run/vgpuctl/health.v1/{}.json", lab.first_gpu()),
        input,
    );
    lab.show(Verb::Status);
    !lab.apply()
        .all_problems()
        .any(|problem| problem.message.contains("its faults are not known"))
}

/// They only refine a run, so none may keep a GPU from converging.
fn notes(input: &[u8]) -> bool {
    let lab = Lab::at(Site::NoVfs);
    must(lab.sim.reboot());
    lab.put(CONFIG, Site::NoVfs.config().to_owned() + NOVA);
    NOTES.iter().for_each(|path| _ = lab.put(path, input));
    lab.show(Verb::Status);
    // The daemon heeds its note only if that has the digest of its config.
    let config = Config {
        digest: uuid::Uuid::nil(),
        ..lab.source().load()
    };
    DriftController::new(lab.host.clone(), config).repair(true, &|_| {});
    assert_eq!(lab.devices().len(), 4);
    serde_json::from_slice::<serde::de::IgnoredAny>(input).is_ok()
}

fn simulated_host(input: &[u8]) -> bool {
    let scratch = Scratch::new();
    scratch.put("/sim/host.json", input);
    let Ok(sim) = Sim::open(scratch.0.dir()).map_err(|problem| show_problems([problem])) else {
        return false;
    };
    let mut state = sim.view(SimState::clone);
    // These two would act on the fuzzer itself.
    state
        .faults
        .retain(|fault| !matches!(fault.effect, FaultEffect::Kill | FaultEffect::Delay(_)));
    // GPUs stand alone, so one at a time finds as much in a third of the time.
    let chosen = state
        .gpus
        .keys()
        .nth(input.len() / 6 % state.gpus.len().max(1))
        .copied();
    state.gpus.retain(|gpu, _| Some(*gpu) == chosen);
    let lab = Lab::of(state);
    lab.put(
        CONFIG,
        [
            "host.deadline = 2\n",
            Site::Mig.config(),
            Site::Mixed.config(),
        ]
        .concat(),
    );
    lab.show(if input.len().is_multiple_of(2) {
        Verb::Status
    } else {
        Verb::Types
    });
    if input.len().is_multiple_of(3) {
        must(lab.sim.reboot());
    }
    lab.apply_unjudged();
    true
}
