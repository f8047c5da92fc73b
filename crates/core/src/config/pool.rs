//! Reads `[[pools]]`.

use std::ops::RangeInclusive;
use std::time::Duration;

use toml::de::DeTable;

use super::api::read_accounts;
use super::definition::{read_address, read_matcher};
use super::reader::{CheckedTable, ConfigReader, MAX_ENTRIES, TomlItem};
use super::values::read_command;
use super::{GlobalSettings, LocalAccount};
use crate::model::{
    ConfigLocation, GpuSelector, GuestName, ObjectName, Problem, ProblemCode, SharePolicy,
    VgpuType, VgpuTypeId, VgpuTypeRef, WithConfigLocation, not_under_mps,
};

pub const PRIORITIES: RangeInclusive<u32> = 1..=300;
pub const MAX_INST: u32 = 25;
const YEAR_SECONDS: u32 = 366 * 86_400;
pub const LONGEST_HOLD: Duration = Duration::from_secs(YEAR_SECONDS as u64);
const DEVICE_CHANGE_TIME: Duration = Duration::from_secs(60);
const KEYS: &[&str] = &[
    "name",
    "gpus",
    "match",
    "allocator",
    "users",
    "groups",
    "clients",
    "evictors",
    "types",
    "passthrough",
    "mixed_sizes",
    "quota",
    "grace",
    "guests",
    "start",
    "notify",
    "notify_at_start",
    "notify_before",
    "stop",
    "command_deadline",
    "idle_timeout",
    "idle_percent",
    "max_requeues",
    "max_auto_resets",
    "auto_reset_backoff",
    "fatal_xids",
    "mig",
    "max_inst",
    "policy",
    "mps",
    "utilization_line",
    "uvm_disable",
];

#[derive(Clone, Debug, PartialEq)]
pub struct PoolConfig {
    pub location: ConfigLocation,
    pub name: ObjectName,
    pub selectors: Vec<GpuSelector>,
    /// The pools of this name on all the cluster's hosts are one.
    pub is_of_cluster: bool,
    /// Kubernetes' scheduler allocates the pool's GPUs, and nobody else does.
    pub is_of_kubernetes: bool,
    /// The host has `[kubernetes]`, so the pool's requests can hold devices for pods.
    pub holds_for_pods: bool,
    /// These accounts may use the pool, besides the administrators.
    pub accounts: Vec<LocalAccount>,
    pub clients: Vec<String>,
    /// These accounts may evict, besides the administrators.
    pub evictors: Vec<LocalAccount>,
    pub evicting_clients: Vec<String>,
    /// The pool offers these types, or every type if the list is empty.
    pub types: Vec<WithConfigLocation<VgpuTypeRef>>,
    /// The pool hands out whole GPUs, and keeps them on a VFIO driver.
    pub passthrough: bool,
    pub mixed_sizes: bool,
    pub quota: UserQuota,
    pub grace: Duration,
    /// A user's requests may start only the guests that are assigned to them here.
    pub guests: Vec<GuestAssignment>,
    pub start: Vec<String>,
    pub notify: Vec<String>,
    /// `notify` also runs when a hold has started.
    pub notify_at_start: bool,
    /// `notify` also runs this long before a hold expires.
    pub notify_before: Option<Duration>,
    pub stop: Vec<String>,
    pub command_deadline: Duration,
    /// This time is kept free before a booking, to stop the last guest and to remove and make devices.
    pub handover: Duration,
    /// No hold may be idle for longer, whatever its request says.
    pub idle_timeout: Option<Duration>,
    /// A vGPU with no engine busier than this is idle.
    pub idle_percent: u32,
    pub max_requeues: u32,
    pub max_auto_resets: u32,
    pub auto_reset_backoff: Duration,
    /// These Xids fail the devices that they strike, besides those that fail a whole GPU.
    pub fatal_xids: Vec<u32>,
    /// Shares may have MIG instances.
    pub mig: bool,
    /// One GPU has at most this many shares.
    pub max_inst: u32,
    /// A GPU has this policy if its first share names none.
    pub policy: SharePolicy,
    /// Shares that are not MIG instances use MPS in place of vgpuctl's library.
    pub mps: bool,
    /// Low-priority shares stop while the high-priority ones have more than this percentage of a GPU's time.
    pub utilization_line: u32,
    /// Shares get no managed memory.
    pub uvm_disable: bool,
}

/// The guests that one account or client may name in a request.
#[derive(Clone, Debug, PartialEq)]
pub struct GuestAssignment {
    pub accounts: Vec<LocalAccount>,
    pub clients: Vec<String>,
    pub guests: Vec<GuestName>,
}

/// The limits that a pool sets for each user.
#[derive(Clone, Copy, Debug, Default, PartialEq, serde::Serialize, serde::Deserialize)]
pub struct UserQuota {
    /// The limits on devices and memory are on what a user holds at one time.
    pub devices: Option<u32>,
    pub memory_gb: Option<u32>,
    /// A user may have this many requests that have not ended.
    pub requests: Option<u32>,
    pub duration: Option<Duration>,
    pub priority: Option<u32>,
    /// A booking may start at most this far in the future.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub book_ahead: Option<Duration>,
    /// A user may have this many bookings that have not started.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub bookings: Option<u32>,
}

impl UserQuota {
    /// Without a limit, one user's bookings could keep every long request out of a pool.
    pub fn book_ahead(&self) -> Duration {
        self.book_ahead
            .unwrap_or(Duration::from_secs(30 * 24 * 3600))
    }

    pub fn bookings(&self) -> u32 {
        self.bookings.unwrap_or(8)
    }

    /// Gives the lower of each limit.
    pub fn strictest(self, other: Self) -> Self {
        fn lower<T: Ord>(one: Option<T>, other: Option<T>) -> Option<T> {
            one.into_iter().chain(other).min()
        }
        Self {
            devices: lower(self.devices, other.devices),
            memory_gb: lower(self.memory_gb, other.memory_gb),
            requests: lower(self.requests, other.requests),
            duration: lower(self.duration, other.duration),
            priority: lower(self.priority, other.priority),
            book_ahead: Some(self.book_ahead().min(other.book_ahead())),
            bookings: Some(self.bookings().min(other.bookings())),
        }
    }

    pub fn allows(&self, devices: u32, mib: u64) -> bool {
        self.devices.is_none_or(|limit| devices <= limit)
            && self
                .memory_gb
                .is_none_or(|limit| mib <= u64::from(limit) << 10)
    }
}

impl PoolConfig {
    /// Makes a pool with every default, which lets nobody in. It also stands in for a pool that has left the config.
    pub fn with_defaults(name: ObjectName) -> Self {
        Self {
            location: ConfigLocation::default(),
            name,
            selectors: Vec::new(),
            is_of_cluster: false,
            is_of_kubernetes: false,
            holds_for_pods: false,
            accounts: Vec::new(),
            clients: Vec::new(),
            evictors: Vec::new(),
            evicting_clients: Vec::new(),
            types: Vec::new(),
            passthrough: false,
            mixed_sizes: true,
            quota: UserQuota::default(),
            grace: Duration::from_secs(300),
            guests: Vec::new(),
            start: Vec::new(),
            notify: Vec::new(),
            notify_at_start: false,
            notify_before: None,
            idle_timeout: None,
            stop: Vec::new(),
            command_deadline: Duration::from_secs(300),
            handover: DEVICE_CHANGE_TIME,
            idle_percent: 0,
            max_requeues: 3,
            max_auto_resets: 3,
            auto_reset_backoff: Duration::from_secs(5),
            fatal_xids: Vec::new(),
            mig: true,
            max_inst: MAX_INST,
            policy: SharePolicy::Fixed,
            mps: false,
            utilization_line: 100,
            uvm_disable: false,
        }
    }

    /// Gives the idle timeout of a hold whose request has asked for this one.
    pub fn idle_timeout_for(&self, asked: Option<Duration>) -> Option<Duration> {
        asked.into_iter().chain(self.idle_timeout).min()
    }

    pub fn offers(&self, vgpu_type: &VgpuType) -> bool {
        self.offers_named(&vgpu_type.id, &vgpu_type.name)
    }

    pub fn offers_named(&self, id: &VgpuTypeId, name: &str) -> bool {
        let mut types = self.types.iter();
        self.types.is_empty() || types.any(|type_ref| type_ref.value.matches(id, name))
    }

    /// Refuses a pool whose allocator needs a table that the config lacks.
    pub(super) fn missing_table(&self, settings: &GlobalSettings) -> Option<Problem> {
        let (whose, table) = if self.is_of_cluster && settings.cluster.is_none() {
            ("a cluster's", "cluster")
        } else if self.is_of_kubernetes && settings.kubernetes.is_none() {
            ("Kubernetes'", "kubernetes")
        } else {
            return None;
        };
        let message = format!(
            "the pool {} is {whose}, and there is no `[{table}]`",
            self.name
        );
        let remedy = "add that table, or take `allocator` away";
        Some(Problem::invalid(ProblemCode::MissingKey, message, remedy).at(&self.location))
    }

    fn read_allocator<'a>(&mut self, reader: &mut ConfigReader<'a>, keys: &CheckedTable<'a>) {
        let Some(item) = keys.get("allocator") else {
            return;
        };
        let parse = |text: &str| {
            let mut known = ["host", "cluster", "kubernetes"].into_iter();
            known
                .find(|name| text.eq_ignore_ascii_case(name))
                .ok_or_else(|| format!("{text:?} is no allocator"))
        };
        let allocator = reader.parsed(item, "write \"host\", \"cluster\" or \"kubernetes\"", parse);
        self.is_of_cluster = allocator == Some("cluster");
        self.is_of_kubernetes = allocator == Some("kubernetes");
        if !self.is_of_kubernetes {
            return;
        }
        for (key, is_set, remedy) in [
            ("quota", true, "use a ResourceQuota on the DeviceClass"),
            (
                "policy",
                matches!(
                    self.policy,
                    SharePolicy::Native | SharePolicy::Average | SharePolicy::Preemptive
                ),
                "choose one that gives a share the percentage that its claim asks for",
            ),
            (
                "mixed_sizes",
                self.mixed_sizes,
                "leave it out: the driver chooses the slots, which no counter can follow",
            ),
        ] {
            if is_set && let Some(item) = keys.get(key) {
                let message =
                    format!("this `{key}` does not go with a pool that Kubernetes allocates");
                reader.note(item, ProblemCode::Conflict, message, remedy);
            }
        }
        self.mixed_sizes = false;
    }

    fn read_users<'a>(&mut self, reader: &mut ConfigReader<'a>, keys: &CheckedTable<'a>) {
        self.accounts = keys
            .get("users")
            .map(|item| read_accounts(reader, item))
            .unwrap_or_default();
        let groups = keys
            .get("groups")
            .map(|item| read_accounts(reader, item))
            .unwrap_or_default();
        self.accounts.extend(groups.into_iter().map(
            |(LocalAccount::User(name) | LocalAccount::Group(name))| LocalAccount::Group(name),
        ));
        self.clients = read_list(reader, keys, "clients", ConfigReader::text).unwrap_or_default();
        for item in keys.list(reader, "evictors") {
            let text = item.value().as_str();
            match text.and_then(|text| text.strip_prefix("client:")) {
                Some(name) => self.evicting_clients.push(name.to_owned()),
                None => self.evictors.extend(read_accounts(reader, item)),
            }
        }
        let known = [
            "devices",
            "memory_gb",
            "requests",
            "duration",
            "priority",
            "book_ahead",
            "bookings",
        ];
        let Some(quota) = keys.table(reader, "quota", &known) else {
            return;
        };
        let mut number = |key, range| quota.number(reader, key, range);
        self.quota = UserQuota {
            devices: number("devices", 0..=1_000_000),
            memory_gb: number("memory_gb", 0..=1_000_000),
            requests: number("requests", 0..=1_000_000),
            bookings: number("bookings", 0..=1024),
            priority: number("priority", PRIORITIES),
            duration: quota.duration(reader, "duration", 1..=YEAR_SECONDS),
            book_ahead: quota.duration(reader, "book_ahead", 0..=YEAR_SECONDS),
        };
    }

    fn read_guests<'a>(&mut self, reader: &mut ConfigReader<'a>, item: TomlItem<'a>) {
        for (owner, span, names) in reader.named_entries(item, "{ alice = [\"alice-vm\"] }") {
            let mut assignment = GuestAssignment {
                accounts: Vec::new(),
                clients: Vec::new(),
                guests: Vec::new(),
            };
            match (owner.strip_prefix("client:"), owner.parse()) {
                (Some(client), _) => assignment.clients.push(client.to_owned()),
                (None, Ok(account)) => assignment.accounts.push(account),
                (None, Err(cause)) => reader.note_at(
                    span,
                    ProblemCode::BadValue,
                    cause,
                    "write a user, \"@group\" or \"client:NAME\"",
                ),
            }
            for name in reader.list(names) {
                let parse = |text: &str| {
                    if text.contains('*') {
                        return Err(format!(
                            "{text:?} is a pattern, and guests are assigned by name"
                        ));
                    }
                    text.parse()
                };
                assignment.guests.extend(reader.parsed_text(
                    name,
                    "write the domain's name as `virsh list --all` shows it",
                    parse,
                ));
            }
            self.guests.push(assignment);
        }
    }

    /// Reads the commands, and the keys that mean nothing without one of them.
    fn read_commands<'a>(&mut self, reader: &mut ConfigReader<'a>, keys: &CheckedTable<'a>) {
        for (key, command) in [
            ("start", &mut self.start),
            ("notify", &mut self.notify),
            ("stop", &mut self.stop),
        ] {
            *command = keys
                .get(key)
                .map(|item| read_command(reader, item))
                .unwrap_or_default();
        }
        if !self.stop.is_empty() {
            self.handover += self.command_deadline;
        }
        if let Some(item) = keys.get("guests") {
            self.read_guests(reader, item);
        }
        self.notify_at_start = keys.flag(reader, "notify_at_start").unwrap_or_default();
        self.notify_before = keys.duration(reader, "notify_before", 1..=YEAR_SECONDS);
        for (key, is_set, command) in [
            ("guests", !self.guests.is_empty(), "start"),
            ("notify_at_start", self.notify_at_start, "notify"),
            ("notify_before", self.notify_before.is_some(), "notify"),
        ] {
            if is_set
                && keys.get_or_mistyped(command).is_none()
                && let Some(item) = keys.get(key)
            {
                let message =
                    format!("`{key}` needs the command `{command}`, and the pool has none");
                reader.note(
                    item,
                    ProblemCode::MissingKey,
                    message,
                    format!("add `{command}`, or take `{key}` away"),
                );
            }
        }
    }

    fn read_share_options<'a>(&mut self, reader: &mut ConfigReader<'a>, keys: &CheckedTable<'a>) {
        self.mig = keys.flag(reader, "mig").unwrap_or(self.mig);
        self.max_inst = keys
            .number(reader, "max_inst", 1..=MAX_INST)
            .unwrap_or(self.max_inst);
        self.mps = keys.flag(reader, "mps").unwrap_or(self.mps);
        // xGPU writes this flag as a number.
        let uvm_disable = match keys.get("uvm_disable") {
            Some(item) if item.value().is_integer() => {
                reader.number(item, 0..=1).map(|number| number == 1)
            }
            _ => keys.flag(reader, "uvm_disable"),
        };
        self.uvm_disable = uvm_disable.unwrap_or(self.uvm_disable);
        self.utilization_line = keys
            .number(reader, "utilization_line", 0..=100)
            .unwrap_or(self.utilization_line);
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
        }
        for (key, needs_library) in [
            ("policy", self.policy.lends_time()),
            ("utilization_line", self.utilization_line < 100),
            ("uvm_disable", self.uvm_disable),
        ] {
            if self.mps
                && needs_library
                && let Some(item) = keys.get(key)
            {
                let problem = not_under_mps(format!("this `{key}`"));
                reader.note(
                    item,
                    problem.code,
                    problem.message,
                    "leave it out, or take `mps = true` away",
                );
            }
        }
    }

    fn read_options<'a>(&mut self, reader: &mut ConfigReader<'a>, keys: &CheckedTable<'a>) {
        self.types = read_list(reader, keys, "types", ConfigReader::type_ref).unwrap_or_default();
        if let Some(item) = keys.get("types")
            && item
                .value()
                .as_array()
                .is_some_and(|types| types.is_empty())
        {
            reader.note(
                item,
                ProblemCode::BadValue,
                "`types` is empty",
                "name some, or leave it out for all",
            );
        }
        self.passthrough = keys.flag(reader, "passthrough").unwrap_or_default();
        let by_size = [
            ("`types`", !self.types.is_empty()),
            ("`quota.memory_gb`", self.quota.memory_gb.is_some()),
        ];
        for (key, is_set) in by_size {
            if is_set
                && self.passthrough
                && let Some(item) = keys.get("passthrough")
            {
                let message = format!(
                    "{key} does not go with `passthrough`: no driver on the host describes such a GPU"
                );
                reader.note(
                    item,
                    ProblemCode::Conflict,
                    message,
                    format!("leave {key} out"),
                );
            }
        }
        self.mixed_sizes = keys.flag(reader, "mixed_sizes").unwrap_or(self.mixed_sizes);
        self.fatal_xids = read_list(reader, keys, "fatal_xids", |reader, item| {
            reader.number(item, 1..=999)
        })
        .unwrap_or_default();
        self.idle_timeout = keys.duration(reader, "idle_timeout", 1..=YEAR_SECONDS);
        for (key, duration, seconds) in [
            ("grace", &mut self.grace, 0..=86_400),
            ("command_deadline", &mut self.command_deadline, 1..=3600),
            ("auto_reset_backoff", &mut self.auto_reset_backoff, 0..=3600),
        ] {
            *duration = keys.duration(reader, key, seconds).unwrap_or(*duration);
        }
        for (key, number) in [
            ("idle_percent", &mut self.idle_percent),
            ("max_requeues", &mut self.max_requeues),
            ("max_auto_resets", &mut self.max_auto_resets),
        ] {
            *number = keys.number(reader, key, 0..=100).unwrap_or(*number);
        }
    }
}

/// Reads each element of the list under `key`, or gives `None` if the key is absent.
fn read_list<'a, T>(
    reader: &mut ConfigReader<'a>,
    keys: &CheckedTable<'a>,
    key: &str,
    read: impl Fn(&mut ConfigReader<'a>, TomlItem<'a>) -> Option<T>,
) -> Option<Vec<T>> {
    let items = reader.list(keys.get_or_mistyped(key)?);
    Some(
        items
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
    let keys = reader.known_keys(table, KEYS);
    let selectors = match (keys.get_or_mistyped("gpus"), keys.get_or_mistyped("match")) {
        (Some(_), None) => read_list(reader, &keys, "gpus", read_address),
        (None, Some(matcher)) => Some(read_matcher(reader, matcher).into_iter().collect()),
        (Some(_), Some(matcher)) => {
            reader.note(
                matcher,
                ProblemCode::Conflict,
                "`gpus` and `match` exclude one another",
                "keep one",
            );
            return None;
        }
        (None, None) => None,
    };
    let Some((name_item, selectors)) = keys.get_or_mistyped("name").zip(selectors) else {
        reader.note(
            item,
            ProblemCode::MissingKey,
            "this pool is incomplete",
            "give it `name`, and one of `gpus` and `match`",
        );
        return None;
    };
    let name: ObjectName = reader.parsed(name_item, "write one such as \"lab\"", str::parse)?;
    if let Some(first) = earlier
        .iter()
        .take(MAX_ENTRIES)
        .find(|other| other.name == name)
    {
        let message = format!("there is already a pool {name}, at {}", first.location);
        reader.note(
            name_item,
            ProblemCode::Conflict,
            message,
            "give each a name of its own, or list all the GPUs in one",
        );
    }
    let mut pool = PoolConfig {
        location: reader.location(item.span()),
        selectors,
        ..PoolConfig::with_defaults(name)
    };
    pool.read_users(reader, &keys);
    pool.read_options(reader, &keys);
    pool.read_commands(reader, &keys);
    pool.read_share_options(reader, &keys);
    pool.read_allocator(reader, &keys);
    Some(pool)
}
