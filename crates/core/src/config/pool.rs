//! Reads `[[pools]]`.

use std::ops::RangeInclusive;
use std::time::Duration;

use toml::de::DeTable;

use super::Account;
use super::api::read_accounts;
use super::definition::{read_address, read_matcher};
use super::reader::{ConfigReader, MAX_ENTRIES, TomlItem, TomlKeys};
use super::settings::{read_command, read_duration};
use crate::model::{
    ConfigLocation, GpuSelector, Located, Name, ProblemCode, SharePolicy, TypeRef, VgpuType,
    undeliverable,
};

pub const PRIORITIES: RangeInclusive<u32> = 1..=300;
const MAX_INST: u32 = 25;
const YEAR_SECONDS: u32 = 366 * 86_400;
pub const LONGEST_HOLD: Duration = Duration::from_secs(YEAR_SECONDS as u64);
const KEYS: &[&str] = &[
    "name",
    "gpus",
    "match",
    "users",
    "groups",
    "clients",
    "evictors",
    "types",
    "mixed_sizes",
    "quota",
    "grace",
    "notify",
    "stop",
    "command_deadline",
    "idle_percent",
    "max_requeues",
    "max_auto_resets",
    "auto_reset_backoff",
    "fatal_xids",
    "mig",
    "max_inst",
    "policy",
];
/// Known, so that they are refused by name.
const XGPU_ONLY: [&str; 2] = ["utilization_line", "uvm_disable"];

#[derive(Clone, Debug, PartialEq)]
pub struct PoolConfig {
    pub place: ConfigLocation,
    pub name: Name,
    pub selectors: Vec<GpuSelector>,
    /// Who may use it, besides the administrators.
    pub accounts: Vec<Account>,
    pub clients: Vec<String>,
    /// These may evict, besides the administrators.
    pub evictors: Vec<Account>,
    pub evicting_clients: Vec<String>,
    /// Empty for all.
    pub types: Vec<Located<TypeRef>>,
    pub mixed_sizes: bool,
    pub quota: Quota,
    pub grace: Duration,
    pub notify: Vec<String>,
    pub stop: Vec<String>,
    pub command_deadline: Duration,
    /// A vGPU with no engine busier than this is idle.
    pub idle_percent: u32,
    pub max_requeues: u32,
    pub max_auto_resets: u32,
    pub auto_reset_backoff: Duration,
    /// These Xids fail the devices that they strike, besides those that fail a whole GPU.
    pub fatal_xids: Vec<u32>,
    /// Shares may have MIG instances.
    pub mig: bool,
    /// The most shares on one GPU.
    pub max_inst: u32,
    /// For a GPU whose first share names none.
    pub policy: SharePolicy,
}

/// For each user.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Quota {
    /// These two are of what is held at one time.
    pub devices: Option<u32>,
    pub memory_gb: Option<u32>,
    /// That have not ended.
    pub requests: Option<u32>,
    pub duration: Option<Duration>,
    pub priority: Option<u32>,
}

impl Quota {
    pub fn allows(&self, devices: u32, mib: u64) -> bool {
        self.devices.is_none_or(|most| devices <= most)
            && self
                .memory_gb
                .is_none_or(|most| mib <= u64::from(most) << 10)
    }
}

impl PoolConfig {
    /// With nobody let in, and every default. It also stands in for one that has left the config.
    pub fn named(name: Name) -> Self {
        Self {
            place: ConfigLocation::default(),
            name,
            selectors: Vec::new(),
            accounts: Vec::new(),
            clients: Vec::new(),
            evictors: Vec::new(),
            evicting_clients: Vec::new(),
            types: Vec::new(),
            mixed_sizes: true,
            quota: Quota::default(),
            grace: Duration::from_secs(300),
            notify: Vec::new(),
            stop: Vec::new(),
            command_deadline: Duration::from_secs(300),
            idle_percent: 0,
            max_requeues: 3,
            max_auto_resets: 3,
            auto_reset_backoff: Duration::from_secs(5),
            fatal_xids: Vec::new(),
            mig: true,
            max_inst: MAX_INST,
            policy: SharePolicy::Fixed,
        }
    }

    pub fn offers(&self, kind: &VgpuType) -> bool {
        self.types.is_empty()
            || self
                .types
                .iter()
                .any(|own| own.value.names(&kind.id, &kind.name))
    }

    fn read_users<'a>(&mut self, reader: &mut ConfigReader<'a>, keys: &TomlKeys<'a>) {
        self.accounts = keys
            .get("users")
            .map(|item| read_accounts(reader, item))
            .unwrap_or_default();
        let groups = keys
            .get("groups")
            .map(|item| read_accounts(reader, item))
            .unwrap_or_default();
        self.accounts.extend(
            groups
                .into_iter()
                .map(|(Account::User(name) | Account::Group(name))| Account::Group(name)),
        );
        self.clients = each(reader, keys, "clients", ConfigReader::text).unwrap_or_default();
        for item in keys
            .get("evictors")
            .map(|item| reader.list(item))
            .unwrap_or_default()
        {
            match item
                .value()
                .as_str()
                .and_then(|text| text.strip_prefix("client:"))
            {
                Some(name) => self.evicting_clients.push(name.to_owned()),
                None => self.evictors.extend(read_accounts(reader, item)),
            }
        }
        let known = ["devices", "memory_gb", "requests", "duration", "priority"];
        let Some(quota) = keys
            .get("quota")
            .and_then(|item| reader.table(item, &known))
        else {
            return;
        };
        let mut number = |key, range| quota.get(key).and_then(|item| reader.number(item, range));
        self.quota = Quota {
            devices: number("devices", 0..=1_000_000),
            memory_gb: number("memory_gb", 0..=1_000_000),
            requests: number("requests", 0..=1_000_000),
            priority: number("priority", PRIORITIES),
            duration: quota
                .get("duration")
                .and_then(|item| read_duration(reader, item, 1..=YEAR_SECONDS)),
        };
    }

    fn read_shares<'a>(&mut self, reader: &mut ConfigReader<'a>, keys: &TomlKeys<'a>) {
        self.mig = keys
            .get("mig")
            .and_then(|item| reader.flag(item))
            .unwrap_or(self.mig);
        self.max_inst = keys
            .get("max_inst")
            .and_then(|item| reader.number(item, 1..=MAX_INST))
            .unwrap_or(self.max_inst);
        let mut refusals: Vec<_> = XGPU_ONLY
            .iter()
            .filter_map(|key| keys.get(key).zip(undeliverable(key)))
            .collect();
        // Off is how it is anyway.
        refusals.retain(|(item, _)| {
            item.value().as_bool() != Some(false)
                && item
                    .value()
                    .as_integer()
                    .is_none_or(|number| number.as_str() != "0")
        });
        if let Some(item) = keys.get("policy") {
            let policy = match item.value().as_str() {
                Some(_) => reader.parsed(
                    item,
                    "write its number, or a name such as \"fixed\"",
                    str::parse,
                ),
                None => reader
                    .number(item, 0..=6)
                    .and_then(|number| number.try_into().ok()),
            };
            self.policy = policy.unwrap_or(self.policy);
            refusals.extend(Some(item).zip(self.policy.refusal()));
        }
        refusals.into_iter().for_each(|(item, problem)| {
            reader.note(
                item.span(),
                ProblemCode::Unsupported,
                problem.message,
                problem.remedy,
            )
        });
    }

    fn read_rules<'a>(&mut self, reader: &mut ConfigReader<'a>, keys: &TomlKeys<'a>) {
        let type_ref = |reader: &mut ConfigReader<'a>, item| {
            reader
                .text(item)
                .map(|text| reader.locate(item, TypeRef::new(&text)))
        };
        self.types = each(reader, keys, "types", type_ref).unwrap_or_default();
        if let Some(item) = keys
            .get("types")
            .filter(|item| item.value().as_array().is_some_and(|all| all.is_empty()))
        {
            reader.note(
                item.span(),
                ProblemCode::BadValue,
                "`types` is empty",
                "name some, or leave it out for all",
            );
        }
        self.mixed_sizes = keys
            .get("mixed_sizes")
            .and_then(|item| reader.flag(item))
            .unwrap_or(self.mixed_sizes);
        if let Some(xids) = each(reader, keys, "fatal_xids", |reader, item| {
            reader.number(item, 1..=999)
        }) {
            self.fatal_xids = xids;
        }
        for (key, words) in [("notify", &mut self.notify), ("stop", &mut self.stop)] {
            *words = keys
                .get(key)
                .map(|item| read_command(reader, item))
                .unwrap_or_default();
        }
        for (key, time, seconds) in [
            ("grace", &mut self.grace, 0..=86_400),
            ("command_deadline", &mut self.command_deadline, 1..=3600),
            ("auto_reset_backoff", &mut self.auto_reset_backoff, 0..=3600),
        ] {
            *time = keys
                .get(key)
                .and_then(|item| read_duration(reader, item, seconds))
                .unwrap_or(*time);
        }
        for (key, number) in [
            ("idle_percent", &mut self.idle_percent),
            ("max_requeues", &mut self.max_requeues),
            ("max_auto_resets", &mut self.max_auto_resets),
        ] {
            *number = keys
                .get(key)
                .and_then(|item| reader.number(item, 0..=100))
                .unwrap_or(*number);
        }
    }
}

fn each<'a, T>(
    reader: &mut ConfigReader<'a>,
    keys: &TomlKeys<'a>,
    key: &str,
    read: impl Fn(&mut ConfigReader<'a>, TomlItem<'a>) -> Option<T>,
) -> Option<Vec<T>> {
    Some(
        reader
            .list(keys.meant(key)?)
            .into_iter()
            .filter_map(|item| read(reader, item))
            .collect(),
    )
}

pub fn read<'a>(
    reader: &mut ConfigReader<'a>,
    item: TomlItem<'a>,
    table: &'a DeTable<'a>,
    earlier: &[PoolConfig],
) -> Option<PoolConfig> {
    let keys = reader.known_keys(table, &[KEYS, &XGPU_ONLY].concat());
    let selectors = match (keys.meant("gpus"), keys.meant("match")) {
        (Some(_), None) => each(reader, &keys, "gpus", read_address),
        (None, Some(matcher)) => Some(read_matcher(reader, matcher).into_iter().collect()),
        (Some(_), Some(matcher)) => {
            reader.note(
                matcher.span(),
                ProblemCode::Conflict,
                "`gpus` and `match` exclude one another",
                "keep one",
            );
            return None;
        }
        (None, None) => None,
    };
    let (Some(named), Some(selectors)) = (keys.meant("name"), selectors) else {
        reader.note(
            item.span(),
            ProblemCode::MissingKey,
            "this pool is incomplete",
            "give it `name`, and one of `gpus` and `match`",
        );
        return None;
    };
    let name: Name = reader.parsed(named, "write one such as \"lab\"", str::parse)?;
    if let Some(first) = earlier
        .iter()
        .take(MAX_ENTRIES)
        .find(|other| other.name == name)
    {
        let message = format!("there is already a pool {name}, at {}", first.place);
        reader.note(
            named.span(),
            ProblemCode::Conflict,
            message,
            "give each a name of its own, or list all the GPUs in one",
        );
    }
    let mut pool = PoolConfig {
        place: reader.place(item.span()),
        selectors,
        ..PoolConfig::named(name)
    };
    pool.read_users(reader, &keys);
    pool.read_rules(reader, &keys);
    pool.read_shares(reader, &keys);
    Some(pool)
}
