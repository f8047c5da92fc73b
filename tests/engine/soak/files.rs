//! The config, as the operator has it on disk.

use fastrand::Rng;
use vgpuctl_core::model::PciAddress;

use super::story::{Edit, MANAGED, Setting};
use crate::wishes::Wish;
use crate::{Rig, asking_of};

pub const SETTLE_SECONDS: u64 = 120;

#[derive(Clone, Default)]
enum Entry {
    #[default]
    None,
    Bad,
    Good(Wish),
}

#[derive(Clone, Default)]
pub struct Files {
    entries: [Entry; MANAGED],
    has_typo: bool,
}

impl Files {
    /// Any other edit mends a typo.
    pub fn edit(&mut self, edit: Edit, rig: &Rig, gpus: &[PciAddress]) {
        let wish = |gpu: usize, seed| Wish::any_for(gpus[gpu], &mut Rng::with_seed(seed), rig);
        self.has_typo = edit == Edit::Typo;
        match edit {
            Edit::Layout { gpu, seed } => self.entries[gpu] = Entry::Good(wish(gpu, seed)),
            Edit::LayoutWithUuids { gpu, seed } => {
                let mut wish = wish(gpu, seed);
                let mut pieces = wish.config.split("index =");
                let start = pieces.next().unwrap().to_owned();
                let named = |(at, rest)| {
                    format!("uuid = 'ffffffff-0000-0000-{gpu:04}-{seed:08}{at:04}', index ={rest}")
                };
                wish.config = start + &pieces.enumerate().map(named).collect::<String>();
                self.entries[gpu] = Entry::Good(wish);
            }
            Edit::UnknownType { gpu } => self.entries[gpu] = Entry::Bad,
            Edit::Drop { gpu } => self.entries[gpu] = Entry::None,
            Edit::Typo => {}
        }
    }

    /// What a daemon that reads these files is to make of the GPU.
    pub fn wish(&self, gpu: usize) -> Option<&Wish> {
        match &self.entries[gpu] {
            Entry::Good(wish) if !self.has_typo => Some(wish),
            _ => None,
        }
    }

    pub fn text(&self, setting: &Setting, gpus: &[PciAddress]) -> String {
        let mut text = String::from(if self.has_typo { "[[oops\n" } else { "" });
        for (entry, gpu) in self.entries.iter().zip(gpus) {
            match entry {
                Entry::None => {}
                Entry::Bad => text += &asking_of(*gpu, "vgpus = { nvidia-1 = 1 }"),
                Entry::Good(wish) => text += &wish.config,
            }
        }
        let finish = setting.finish_blocked;
        text += &format!(
            "[daemon]\npoll = '10m'\nsettle = {SETTLE_SECONDS}\nfinish_blocked = {finish}\n"
        );
        text + if setting.nova {
            "[nova]\nconfig_file = '/etc/nova/nova.conf.d/vgpu.conf'\n"
        } else {
            ""
        }
    }
}
