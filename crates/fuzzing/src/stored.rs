//! The files that vgpuctl itself keeps. The keys in an input say which of them it is.

use vgpuctl::cli::rehearsal::ReadOnlyVerb;
use vgpuctl_agent::reconcile::{self, DriftController};
use vgpuctl_core::config::Config;
use vgpuctl_core::model::{Problem, ProblemCode};
use vgpuctl_import::adopt::hand_back;
use vgpuctl_sim::{FaultEffect, SimHost, SimState};

use crate::fuzz_host::{CONFIG_PATH, FuzzHost, FuzzHostPreset, ScratchDir, show_problems};
use crate::{choose_by_word, contains_word, must};

const NOVA_CONFIG: &str =
    "[nova]\nconfig_file = '/etc/nova/nova.conf.d/vgpuctl.conf'\non_change = 'true'\n";
/// These files are passed over when they cannot be read, so each can be given any input.
const OPTIONAL_FILES: [&str; 8] = [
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
    let state_files = [
        ("\"domain_dirs\"", "host.json"),
        ("\"addresses\"", "cordons.json"),
        ("\"providers\"", "nova.json"),
        ("\"links\"", "adoption.json"),
        ("\"sources\"", "claims.json"),
    ];
    if contains_word(input, "\"flavour\"") {
        simulated_host(input)
    } else if contains_word(input, "\"applied\"") {
        gpu_record(input)
    } else if let Some(name) = choose_by_word(input, state_files) {
        state_file(name, input)
    } else if contains_word(input, "\"faults\"") {
        health_record(input)
    } else {
        optional_files(input)
    }
}

fn is_corrupt(problem: &Problem) -> bool {
    problem.code == ProblemCode::StateCorrupt
}

/// A run that has read a record leaves one that the next can read, and harms no guest.
fn gpu_record(input: &[u8]) -> bool {
    let presets = [
        ("0000:65:00.0", FuzzHostPreset::MixedSizes),
        ("0000:81:00.0", FuzzHostPreset::Passthrough),
    ];
    let fuzz_host =
        FuzzHost::from_preset(choose_by_word(input, presets).unwrap_or(FuzzHostPreset::Mig));
    let path = fuzz_host.write_file(
        &format!("/var/lib/vgpuctl/gpus/{}.json", fuzz_host.first_gpu()),
        input,
    );
    let are_records_readable = || {
        must(reconcile::load_records(&fuzz_host.host))
            .iter()
            .all(Result::is_ok)
    };
    if !are_records_readable() {
        if input.len().is_multiple_of(32) {
            fuzz_host.apply();
            assert_eq!(must(std::fs::read(path)), input);
        }
        return false;
    }
    // The record counts most after a reboot, and with no config to overrule it.
    if input.len() % 4 < 2 {
        must(fuzz_host.sim.reboot());
    }
    if input.len().is_multiple_of(2) {
        fuzz_host.write_file(CONFIG_PATH, NOVA_CONFIG);
    }
    // Without NVML, the record's own types and profiles stand in.
    must(
        fuzz_host
            .sim
            .change(|state| state.nvml_broken = input.len().is_multiple_of(3)),
    );
    fuzz_host.run_read_only(ReadOnlyVerb::Status);
    must(fuzz_host.sim.change(|state| state.nvml_broken = false));
    fuzz_host.apply();
    assert!(are_records_readable());
    true
}

fn state_file(name: &str, input: &[u8]) -> bool {
    let fuzz_host = FuzzHost::from_preset(FuzzHostPreset::NoVfs);
    fuzz_host.write_file(&format!("/var/lib/vgpuctl/{name}"), input);
    if name == "adoption.json" {
        let problems = hand_back(&fuzz_host.host, &fuzz_host.config_source(), &|_| {})
            .map_or_else(|problem| vec![problem], |done| done.problems);
        show_problems(problems.iter().cloned());
        return !problems.iter().any(is_corrupt);
    }
    // The stored `[host]` stands in for a config that has none.
    fuzz_host.write_file(
        CONFIG_PATH,
        if name == "host.json" {
            String::new()
        } else {
            FuzzHostPreset::NoVfs.config().to_owned() + NOVA_CONFIG
        },
    );
    fuzz_host.run_read_only(ReadOnlyVerb::Status);
    !fuzz_host.apply().all_problems().any(is_corrupt)
}

/// Whatever a GPU's health record holds, a run harms no guest.
fn health_record(input: &[u8]) -> bool {
    let fuzz_host = FuzzHost::from_preset(FuzzHostPreset::NoVfs);
    fuzz_host.write_file(
        &format!("/run/vgpuctl/health.v1/{}.json", fuzz_host.first_gpu()),
        input,
    );
    fuzz_host.run_read_only(ReadOnlyVerb::Status);
    !fuzz_host
        .apply()
        .all_problems()
        .any(|problem| problem.message.contains("its faults are not known"))
}

/// The optional files only refine a run, so none may keep a GPU from converging.
fn optional_files(input: &[u8]) -> bool {
    let fuzz_host = FuzzHost::from_preset(FuzzHostPreset::NoVfs);
    must(fuzz_host.sim.reboot());
    fuzz_host.write_file(
        CONFIG_PATH,
        FuzzHostPreset::NoVfs.config().to_owned() + NOVA_CONFIG,
    );
    for path in OPTIONAL_FILES {
        fuzz_host.write_file(path, input);
    }
    fuzz_host.run_read_only(ReadOnlyVerb::Status);
    // The daemon heeds its note only if that has the digest of its config.
    let config = Config {
        digest: uuid::Uuid::nil(),
        ..fuzz_host.config_source().load()
    };
    DriftController::new(fuzz_host.host.clone(), config).repair(true, &|_| {});
    assert_eq!(fuzz_host.devices().len(), 4);
    serde_json::from_slice::<serde::de::IgnoredAny>(input).is_ok()
}

fn simulated_host(input: &[u8]) -> bool {
    let scratch = ScratchDir::new();
    scratch.write_file("/sim/host.json", input);
    let Ok(sim) = SimHost::open(scratch.root.dir()).map_err(|problem| show_problems([problem]))
    else {
        return false;
    };
    let mut state = sim.view(SimState::clone);
    // These two effects would act on the fuzzer itself.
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
    let fuzz_host = FuzzHost::new(state);
    fuzz_host.write_file(
        CONFIG_PATH,
        [
            "host.deadline = 2\n",
            FuzzHostPreset::Mig.config(),
            FuzzHostPreset::MixedSizes.config(),
        ]
        .concat(),
    );
    fuzz_host.run_read_only(if input.len().is_multiple_of(2) {
        ReadOnlyVerb::Status
    } else {
        ReadOnlyVerb::Types
    });
    if input.len().is_multiple_of(3) {
        must(fuzz_host.sim.reboot());
    }
    fuzz_host.apply_allowing_harm();
    true
}
