//! The config, as the operator has it on disk.

use fastrand::Rng;
use vgpuctl_core::model::PciAddress;

use super::scenario::{ConfigEdit, DefinitionSetup};
use crate::random_layouts::RandomLayout;
use crate::soak::events::MANAGED_GPUS;
use crate::{SimTestRig, gpu_config_for};

pub const SETTLE_SECONDS: u64 = 120;

/// The entry that the config's `[[vgpu_definitions]]` has for one GPU.
#[derive(Clone, Default)]
enum DefinitionEntry {
    #[default]
    Absent,
    UnknownType,
    Valid(RandomLayout),
}

#[derive(Clone, Default)]
pub struct OperatorConfig {
    entries: [DefinitionEntry; MANAGED_GPUS],
    has_typo: bool,
}

impl OperatorConfig {
    /// Makes an edit. Any edit other than a typo repairs an earlier typo.
    pub fn edit(&mut self, edit: ConfigEdit, rig: &SimTestRig, gpus: &[PciAddress]) {
        let random_spec = |gpu: usize, seed| {
            RandomLayout::generate_for(gpus[gpu], &mut Rng::with_seed(seed), rig)
        };
        self.has_typo = edit == ConfigEdit::Typo;
        match edit {
            ConfigEdit::Layout { gpu, seed } => {
                self.entries[gpu] = DefinitionEntry::Valid(random_spec(gpu, seed))
            }
            ConfigEdit::LayoutWithUuids { gpu, seed } => {
                let mut spec = random_spec(gpu, seed);
                let mut pieces = spec.config.split("index =");
                let start = pieces.next().unwrap().to_owned();
                let with_uuid = |(index, rest)| {
                    format!(
                        "uuid = 'ffffffff-0000-0000-{gpu:04}-{seed:08}{index:04}', index ={rest}"
                    )
                };
                spec.config = start + &pieces.enumerate().map(with_uuid).collect::<String>();
                self.entries[gpu] = DefinitionEntry::Valid(spec);
            }
            ConfigEdit::UnknownType { gpu } => self.entries[gpu] = DefinitionEntry::UnknownType,
            ConfigEdit::Drop { gpu } => self.entries[gpu] = DefinitionEntry::Absent,
            ConfigEdit::Typo => {}
        }
    }

    /// Returns the layout that a daemon which reads this config is to give the GPU.
    pub fn spec(&self, gpu: usize) -> Option<&RandomLayout> {
        match &self.entries[gpu] {
            DefinitionEntry::Valid(spec) if !self.has_typo => Some(spec),
            _ => None,
        }
    }

    pub fn text(&self, setup: &DefinitionSetup, gpus: &[PciAddress]) -> String {
        let mut text = String::from(if self.has_typo { "[[oops\n" } else { "" });
        for (entry, gpu) in self.entries.iter().zip(gpus) {
            match entry {
                DefinitionEntry::Absent => {}
                DefinitionEntry::UnknownType => {
                    text += &gpu_config_for(*gpu, "vgpus = { nvidia-1 = 1 }")
                }
                DefinitionEntry::Valid(spec) => text += &spec.config,
            }
        }
        let finish = setup.finish_blocked;
        text += &format!(
            "[daemon]\npoll = '10m'\nsettle = {SETTLE_SECONDS}\nfinish_blocked = {finish}\n"
        );
        if setup.nova {
            text += "[nova]\nconfig_file = '/etc/nova/nova.conf.d/vgpu.conf'\n";
        }
        text
    }
}
