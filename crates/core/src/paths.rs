//! The name of every file that vgpuctl stores. `docs/reference/stored-files.md` says what each one holds.
//!
//! A name is relative to [`STATE_DIR`] or [`RUN_DIR`], as its group says. A `v1` in a name is the version of its format.

use std::path::{Path, PathBuf};

use crate::model::PciAddress;

/// This directory outlasts a reboot.
pub const STATE_DIR: &str = "/var/lib/vgpuctl";
/// Every boot empties this directory.
pub const RUN_DIR: &str = "/run/vgpuctl";

// These are in `STATE_DIR`.
pub const RECORDS: PerGpuPathPattern = PerGpuPathPattern("gpus/", ".json");
pub const JOB_DEFINITIONS: PerGpuPathPattern = PerGpuPathPattern("definitions.v1/", ".toml");
pub const POOL_LAYOUTS: PerGpuPathPattern = PerGpuPathPattern("pools/", ".json");
pub const HOST_SETTINGS: &str = "host.json";
pub const CLAIMS: &str = "claims.json";
pub const CORDONS: &str = "cordons.json";
pub const NOVA: &str = "nova.json";
pub const ADOPTION: &str = "adoption.json";
pub const SELF_TEST: &str = "selftest.json";
pub const ON_CHANGE_DUE: &str = "on-change-due.v1";
pub const LIBRARY_COPIES: &str = "libraries.v1";
pub const HISTORY_DATABASE: &str = "vgpuctl.db";
pub const USAGE_DATABASES: [&str; 2] = ["usage.db", "usage-copy.db"];

// These are in both directories.
pub const POOLS_DATABASE: &str = "pools.db";
pub const COPIES: &str = "copies.v1";

// These are in `RUN_DIR`.
pub const RUN_DIR_COPIES: &str = "run-copies.v1";
pub const HEALTH: PerGpuPathPattern = PerGpuPathPattern("health.v1/", ".json");
pub const FAILURES: PerGpuPathPattern = PerGpuPathPattern("failures.v1/", ".json");
pub const INTERFACE_CHANGES: PerGpuPathPattern =
    PerGpuPathPattern("interface-changes.v1/", ".json");
pub const INTERFACES: PerGpuPathPattern = PerGpuPathPattern("interfaces.v1/", ".json");
pub const STARTED_MPS: PerGpuPathPattern = PerGpuPathPattern("mps.v1/", "");
pub const WORKER_MARKERS: PerGpuPathPattern = PerGpuPathPattern("working/", "");
pub const SHARE_CHARGES: &str = "charges.v1";
pub const SHARE_SOCKETS: &str = "sockets.v1";
pub const CLAIM_METADATA: &str = "claim-metadata.v1";
pub const FROZEN_CONTAINERS: &str = "frozen.v1";
pub const APPLIED_CONFIG: &str = "asked.v1.json";
pub const CLUSTER_SETTINGS: &str = "cluster.v1.json";
pub const LAST_BUSY: &str = "last-busy.v2.json";
pub const LAST_BUSY_VERSION_1: &str = "last-busy.v1.json";
pub const NEXT_XID: &str = "next-xid.v1";
pub const PAUSED: &str = "paused";
pub const STOPPED_UNITS: &str = "stopped-units";
pub const XGPU_TREE: &str = "xgpu";
pub const XGPU_STAGING: &str = ".xgpu.new";
pub const SOCKET: &str = "api.sock";
pub const DAEMON_LOCK: &str = "daemon.lock";
pub const WRITER_LOCK: &str = "writer.lock";
pub const XGPU_LOCK: &str = "xgpu.lock";
pub const STATE_LOCK: &str = "state.lock";
pub const NVML_LOCK: &str = "nvml.lock";
pub const ON_CHANGE_LOCK: &str = "on-change.lock";

// These are absolute.
pub const MDEVCTL_ASIDE: &str = "/var/lib/vgpuctl/mdevctl-aside.v1";
pub const SHARE_MOUNT_SOURCES: &str = "/run/vgpuctl/shares.v2";
pub const SHARE_MOUNT_SOURCES_VERSION_1: &str = "/run/vgpuctl/shares.v1";
pub const PACKAGED_LIBRARIES: &str = "/usr/lib/vgpuctl";
pub const MPS_DIR: &str = "/run/vgpuctl-mps";

/// A directory with one file for each GPU, and the ending of those files' names.
#[derive(Clone, Copy)]
pub struct PerGpuPathPattern(&'static str, &'static str);

impl PerGpuPathPattern {
    /// Gives the directory's name, which ends in a slash.
    pub const fn dir(self) -> &'static str {
        self.0
    }

    pub fn name(self, gpu: PciAddress) -> String {
        format!("{}{gpu}{}", self.0, self.1)
    }

    /// Gives the GPUs whose files are among `names`.
    pub fn gpus(self, names: impl IntoIterator<Item = String>) -> impl Iterator<Item = PciAddress> {
        names.into_iter().filter_map(move |name| {
            let gpu = name
                .strip_prefix(self.0)?
                .strip_suffix(self.1)?
                .parse()
                .ok()?;
            (self.name(gpu) == name).then_some(gpu)
        })
    }
}

/// The directory that stands for the host's `/`, which is another one under the simulator.
#[derive(Clone, Debug, Default)]
pub struct HostRoot(PathBuf);

impl HostRoot {
    pub fn new(dir: &Path) -> Self {
        Self(std::path::absolute(dir).unwrap_or_else(|_| dir.to_owned()))
    }

    pub fn path(&self, absolute: &str) -> PathBuf {
        self.0.join(absolute.trim_start_matches('/'))
    }

    pub fn state_path(&self, name: &str) -> PathBuf {
        self.path(STATE_DIR).join(name)
    }

    pub fn run_path(&self, name: &str) -> PathBuf {
        self.path(RUN_DIR).join(name)
    }

    pub fn dir(&self) -> &Path {
        &self.0
    }
}
