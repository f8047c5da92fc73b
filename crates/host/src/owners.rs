//! Whatever else sets GPUs up at boot.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};
use vgpuctl_core::paths::Root;

use crate::files;

pub const UNIT_DIR: &str = "/etc/systemd/system";

/// Units that do nothing else, by the start of their names. Each needs only those after it.
const KNOWN: [&str; 6] = [
    "systemd-mdev-workaround.",
    "nvidia-mdev@",
    "nvidia-mig-manager.",
    "nvidia-sriov-",
    "pve-nvidia-sriov@",
    "nvidia-sriov@",
];
/// What gives a unit or a script of the operator's own away.
const TELLTALES: [&str; 7] = [
    "sriov-manage",
    "nvidia-mig-parted",
    "nvidia-vgpu-dm",
    "mdevctl start",
    "mdev_supported_types",
    "current_vgpu_type",
    "nvidia-smi mig",
];

/// A link by which `systemctl enable` has a unit started.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct UnitSymlink {
    /// Such as `multi-user.target.wants`.
    pub dir: String,
    pub unit: String,
    pub target: PathBuf,
}

impl UnitSymlink {
    pub fn path(&self, root: &Root) -> PathBuf {
        root.path(UNIT_DIR).join(&self.dir).join(&self.unit)
    }
}

fn entries(dir: &Path) -> Vec<PathBuf> {
    files::list(dir).unwrap_or_default()
}

fn links(root: &Root) -> Vec<UnitSymlink> {
    let is_of_links = |dir: &PathBuf| {
        dir.extension()
            .is_some_and(|ending| ending == "wants" || ending == "requires")
    };
    let link = |path: PathBuf| {
        Some(UnitSymlink {
            dir: files::name_as(path.parent()?)?,
            unit: files::name_as(&path)?,
            target: path.read_link().ok()?,
        })
    };
    entries(&root.path(UNIT_DIR))
        .into_iter()
        .filter(is_of_links)
        .flat_map(|dir| entries(&dir))
        .filter_map(link)
        .collect()
}

fn rank(unit: &str) -> Option<usize> {
    KNOWN.iter().position(|start| unit.starts_with(start))
}

pub fn is_enabled(root: &Root, unit: &str) -> bool {
    links(root).iter().any(|link| link.unit == unit)
}

/// The links of the known units, in an order in which none is removed before one that needs it.
pub fn known(root: &Root) -> Vec<UnitSymlink> {
    let mut found = links(root);
    found.retain(|link| rank(&link.unit).is_some());
    found.sort_by_key(|link| (rank(&link.unit), link.unit.clone()));
    found
}

pub fn unit_names(links: &[UnitSymlink]) -> Vec<String> {
    let mut names: Vec<String> = links.iter().map(|link| link.unit.clone()).collect();
    names.dedup();
    names
}

/// The enabled units, drop-ins and boot scripts that seem to set GPUs up, and may do more besides.
pub fn suspects(root: &Root) -> Vec<PathBuf> {
    let own = links(root)
        .into_iter()
        .filter(|link| rank(&link.unit).is_none());
    let mut paths: BTreeSet<PathBuf> = own
        .map(|link| {
            root.path(
                &Path::new(UNIT_DIR)
                    .join(&link.dir)
                    .join(&link.target)
                    .to_string_lossy(),
            )
        })
        .collect();
    let is_of_drop_ins = |dir: &PathBuf| {
        files::name_as::<String>(dir)
            .is_some_and(|name| name.ends_with(".d") && rank(&name).is_none())
    };
    let dirs = entries(&root.path(UNIT_DIR))
        .into_iter()
        .filter(is_of_drop_ins);
    let dirs = dirs.chain(
        ["/etc/cron.d", "/var/spool/cron", "/var/spool/cron/crontabs"].map(|dir| root.path(dir)),
    );
    paths.extend(dirs.flat_map(|dir| entries(&dir)));
    paths.extend(
        ["/etc/rc.local", "/etc/rc.d/rc.local", "/etc/crontab"].map(|path| root.path(path)),
    );
    let scripts: Vec<PathBuf> = paths
        .iter()
        .flat_map(|path| lines(path))
        .flat_map(|line| programs(root, &line))
        .collect();
    paths.extend(scripts);
    let tells = |path: &PathBuf| {
        lines(path)
            .iter()
            .any(|line| TELLTALES.iter().any(|word| line.contains(word)))
    };
    paths.into_iter().filter(tells).collect()
}

/// Those that are no comment. A binary has none.
fn lines(path: &Path) -> Vec<String> {
    let text =
        String::from_utf8(files::read(path, 256 << 10).unwrap_or_default()).unwrap_or_default();
    text.lines()
        .map(str::trim)
        .filter(|line| !line.starts_with(['#', ';']))
        .map(str::to_owned)
        .collect()
}

/// The paths in a line of a unit that starts something. NVIDIA's own script is not the operator's.
fn programs(root: &Root, line: &str) -> Vec<PathBuf> {
    let command = line
        .split_once('=')
        .filter(|(key, _)| key.starts_with("ExecStart"))
        .map_or("", |(_, command)| command);
    let words = command
        .split_whitespace()
        .map(|word| word.trim_matches(['-', '+', '!', '@', '"', '\'']));
    words
        .filter(|word| word.starts_with('/') && !word.ends_with("/sriov-manage"))
        .map(|word| root.path(word))
        .collect()
}
