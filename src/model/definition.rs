//! What the config asks for, before any GPU has been consulted.

use super::{
    Cut, DeviceId, MigDeviceName, Params, PciAddress, Place, Problem, Scheduler, Series, TypeRef, VfIndex,
};

/// A value, and where the config has it.
#[derive(Clone, Debug, PartialEq)]
pub struct Located<T> {
    pub value: T,
    pub place: Place,
}

/// How many of each, in the order written.
pub type Counts<T> = Vec<(Located<T>, u32)>;

/// A shell-style pattern, matched in any case.
#[derive(Clone, Debug, PartialEq)]
pub struct Glob(glob::Pattern);

impl Glob {
    pub fn new(text: &str) -> Result<Self, String> {
        // To the glob crate `**` is about directories; here it is no more than `*`.
        let mut characters: Vec<char> = text.to_lowercase().chars().collect();
        characters.dedup_by(|a, b| *a == '*' && *b == '*');
        let pattern = glob::Pattern::new(&characters.into_iter().collect::<String>());
        pattern.map(Self).map_err(|error| format!("{text:?} is not a glob: {}", error.msg))
    }

    pub fn matches(&self, text: &str) -> bool {
        self.0.matches(&text.to_lowercase())
    }
}

/// A `match` table. Every part given must hold.
#[derive(Clone, Debug, PartialEq)]
pub struct Matcher {
    pub model: Option<Glob>,
    pub device_id: Option<DeviceId>,
}

#[derive(Clone, Debug, PartialEq)]
pub enum Selector {
    Address(PciAddress),
    Match(Matcher),
    /// So badly written that there is no telling which GPUs were meant.
    Unknown,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Definition {
    pub place: Place,
    pub selector: Selector,
    pub hostname: Option<Glob>,
    /// `Ok(None)` is `unmanaged = true`.
    pub wish: Result<Option<Wish>, Vec<Problem>>,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Wish {
    pub vgpus: Located<VgpuWish>,
    pub mig_devices: Option<Located<Counts<MigDeviceName>>>,
    pub params: Option<Located<Params>>,
    pub scheduler: Option<Located<Scheduler>>,
}

#[derive(Clone, Debug, PartialEq)]
pub enum VgpuWish {
    OnVfs(Vec<VfWish>),
    Counts(Counts<TypeRef>),
    Equal { count: u32, series: Option<Series> },
    Passthrough,
    Pooled(Cut),
}

#[derive(Clone, Debug, PartialEq)]
pub struct VfWish {
    pub index: Located<VfIndex>,
    pub type_ref: Located<TypeRef>,
    pub uuid: Option<Located<uuid::Uuid>>,
    pub params: Option<Params>,
}

impl Wish {
    pub fn is_pooled(&self) -> bool {
        matches!(self.vgpus.value, VgpuWish::Pooled(_))
    }

    pub fn uuids(&self) -> Vec<&Located<uuid::Uuid>> {
        match &self.vgpus.value {
            VgpuWish::OnVfs(entries) => entries.iter().filter_map(|entry| entry.uuid.as_ref()).collect(),
            _ => Vec::new(),
        }
    }
}
