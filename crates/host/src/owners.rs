//! Finds the other units and scripts that set GPUs up at boot.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};
use vgpuctl_core::paths::HostRoot;

use crate::files;

pub const UNIT_DIR: &str = "/etc/systemd/system";

/// The units with these prefixes do nothing but set GPUs up. Each needs only those after it.
const KNOWN_UNIT_PREFIXES: [&str; 6] = [
    "systemd-mdev-workaround.",
    "nvidia-mdev@",
    "nvidia-mig-manager.",
    "nvidia-sriov-",
    "pve-nvidia-sriov@",
    "nvidia-sriov@",
];
/// These words show that a unit or script of the operator's own sets GPUs up.
const GPU_SETUP_KEYWORDS: [&str; 7] = [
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
pub struct SystemdUnitSymlink {
    /// The link's directory, such as `multi-user.target.wants`.
    pub dir: String,
    pub unit: String,
    pub target: PathBuf,
}

impl SystemdUnitSymlink {
    pub fn path(&self, root: &HostRoot) -> PathBuf {
        root.path(UNIT_DIR).join(&self.dir).join(&self.unit)
    }
}

fn links(root: &HostRoot) -> Vec<SystemdUnitSymlink> {
    let is_link_dir = |dir: &PathBuf| {
        dir.extension()
            .is_some_and(|ending| ending == "wants" || ending == "requires")
    };
    let link = |path: PathBuf| {
        Some(SystemdUnitSymlink {
            dir: files::name_as(path.parent()?)?,
            unit: files::name_as(&path)?,
            target: path.read_link().ok()?,
        })
    };
    files::list_or_empty(&root.path(UNIT_DIR))
        .into_iter()
        .filter(is_link_dir)
        .flat_map(|dir| files::list_or_empty(&dir))
        .filter_map(link)
        .collect()
}

fn known_unit_rank(unit: &str) -> Option<usize> {
    KNOWN_UNIT_PREFIXES
        .iter()
        .position(|prefix| unit.starts_with(prefix))
}

pub fn is_enabled(root: &HostRoot, unit: &str) -> bool {
    links(root).iter().any(|link| link.unit == unit)
}

/// Lists the links of the known units, in an order in which none is removed before one that needs
/// it.
pub fn known_unit_links(root: &HostRoot) -> Vec<SystemdUnitSymlink> {
    let mut known_links = links(root);
    known_links.retain(|link| known_unit_rank(&link.unit).is_some());
    known_links.sort_by_key(|link| (known_unit_rank(&link.unit), link.unit.clone()));
    known_links
}

pub fn unit_names(links: &[SystemdUnitSymlink]) -> Vec<String> {
    let mut names: Vec<String> = links.iter().map(|link| link.unit.clone()).collect();
    names.dedup();
    names
}

/// Lists the enabled units, drop-ins and boot scripts that seem to set GPUs up, and may do more
/// besides.
pub fn suspected_setup_files(root: &HostRoot) -> Vec<PathBuf> {
    let mut paths = BTreeSet::new();
    for link in links(root) {
        if known_unit_rank(&link.unit).is_none() {
            let target = Path::new(UNIT_DIR).join(&link.dir).join(&link.target);
            paths.insert(root.path(&target.to_string_lossy()));
        }
    }
    let is_drop_in_dir = |dir: &PathBuf| {
        files::name_as::<String>(dir)
            .is_some_and(|name| name.ends_with(".d") && known_unit_rank(&name).is_none())
    };
    let dirs = files::list_or_empty(&root.path(UNIT_DIR))
        .into_iter()
        .filter(is_drop_in_dir);
    let dirs = dirs.chain(
        ["/etc/cron.d", "/var/spool/cron", "/var/spool/cron/crontabs"].map(|dir| root.path(dir)),
    );
    paths.extend(dirs.flat_map(|dir| files::list_or_empty(&dir)));
    paths.extend(
        ["/etc/rc.local", "/etc/rc.d/rc.local", "/etc/crontab"].map(|path| root.path(path)),
    );
    let scripts: Vec<PathBuf> = paths
        .iter()
        .flat_map(|path| uncommented_lines(path))
        .flat_map(|line| started_paths(root, &line))
        .collect();
    paths.extend(scripts);
    let has_keyword = |path: &PathBuf| {
        uncommented_lines(path)
            .iter()
            .any(|line| GPU_SETUP_KEYWORDS.iter().any(|word| line.contains(word)))
    };
    paths.into_iter().filter(has_keyword).collect()
}

/// Reads the lines of a file that are not comments. A binary file has none.
fn uncommented_lines(path: &Path) -> Vec<String> {
    let text =
        String::from_utf8(files::read(path, 256 << 10).unwrap_or_default()).unwrap_or_default();
    text.lines()
        .map(str::trim)
        .filter(|line| !line.starts_with(['#', ';']))
        .map(str::to_owned)
        .collect()
}

/// Gives the paths in a line of a unit that starts something. NVIDIA's own script is left out, as
/// it is not the operator's.
fn started_paths(root: &HostRoot, line: &str) -> Vec<PathBuf> {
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
