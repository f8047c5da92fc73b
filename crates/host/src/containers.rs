//! Finds in `/proc` the containers that have a share, by the ticket that is mounted in each.
//!
//! The source of that mount is a *pass*. A runtime starts no container whose mount has no source, so once a pass is
//! withdrawn, a scan has found every container that there will be. Only root and a share's owner can reach its pass, so
//! no other local user can pose as its container.

use std::collections::BTreeMap;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::{fs, io};

use vgpuctl_core::model::{Container, HostUsers, PciAddress, Problem, ShareMount, derived_uuid};
use vgpuctl_core::paths::{self, PASSES, Root, VERSION_1_PASSES};

use crate::cuda::DeviceNode;
use crate::{Host, cgroup, files, holders};

fn prefix(gpu: PciAddress, start: Option<u32>) -> String {
    format!(
        "{gpu}_{}",
        start.map(|start| format!("{start}_")).unwrap_or_default()
    )
}

/// It changes with the nodes and their numbers, so a container that was set up with earlier ones does not start.
pub fn pass_for(ticket: &ShareMount, nodes: &[DeviceNode]) -> String {
    let nodes: Vec<String> = nodes
        .iter()
        .map(|node| format!("{} {}:{}", node.path, node.major, node.minor))
        .collect();
    let digest = derived_uuid(&format!("{}{}", ticket.uuid, nodes.concat()));
    format!("{}{digest}", pass_dir(ticket))
}

fn pass_dir(ticket: &ShareMount) -> String {
    format!(
        "{PASSES}/{}{}/",
        prefix(ticket.gpu, ticket.start),
        ticket.uuid
    )
}

/// Gives the kernel's form of an ACL that lets root do all, `uid` go through a directory, and others nothing.
fn search_acl(uid: u32) -> Vec<u8> {
    const VERSION: u32 = 2;
    // The tags are those of the file's owner, a named user, the file's group, the mask and the others.
    let entries: [(u16, u16, u32); 5] = [
        (0x01, 0o7, u32::MAX),
        (0x02, 0o1, uid),
        (0x04, 0, u32::MAX),
        (0x10, 0o1, u32::MAX),
        (0x20, 0, u32::MAX),
    ];
    let mut acl = VERSION.to_le_bytes().to_vec();
    for (tag, permissions, id) in entries {
        acl.extend(
            tag.to_le_bytes()
                .into_iter()
                .chain(permissions.to_le_bytes())
                .chain(id.to_le_bytes()),
        );
    }
    acl
}

/// Makes `pass` the only one of its share, within the reach of root and of the `owner`'s rootless runtime. Gives its
/// directory.
pub fn issue(root: &Root, pass: &str, owner: Option<u32>, text: &str) -> Result<PathBuf, Problem> {
    let path = root.path(pass);
    let dir = path.parent().unwrap_or(&path).to_owned();
    let issue = || {
        if files::read(&path, text.len() as u64).is_ok_and(|old| old == text.as_bytes()) {
            return Ok(());
        }
        files::make_dir(&dir)?;
        fs::set_permissions(&dir, fs::Permissions::from_mode(0o700))?;
        if let Some(uid) = owner.filter(|uid| *uid != nix::unistd::geteuid().as_raw())
            && let Err(error) = xattr::set(&dir, "system.posix_acl_access", &search_acl(uid))
        {
            tracing::warn!(
                "no rootless container can start with the pass in {}: {error}",
                dir.display()
            );
        }
        files::list(&dir)?
            .iter()
            .try_for_each(|old| files::remove(old))?;
        files::replace(&path, text.as_bytes())
    };
    issue().map_err(|error: io::Error| files::cannot_write(&path, &error))?;
    Ok(dir)
}

pub fn passes(root: &Root) -> io::Result<Vec<PathBuf>> {
    Ok([
        files::list(&root.path(PASSES))?,
        files::list(&root.path(VERSION_1_PASSES))?,
    ]
    .concat())
}

/// `is_meant` is shown each path that [`passes`] gives.
pub fn withdraw_where(root: &Root, is_meant: impl Fn(&Path) -> bool) -> io::Result<()> {
    for path in passes(root)?.iter().filter(|path| is_meant(path)) {
        if path.is_dir() {
            fs::remove_dir_all(path)?
        } else {
            files::remove(path)?
        }
    }
    Ok(())
}

/// Those for the MIG instance at `start`, or with none for the whole GPU.
pub fn withdraw(root: &Root, gpu: PciAddress, start: Option<u32>) -> io::Result<()> {
    withdraw_where(root, |path| {
        files::name_as(path).is_some_and(|name: String| name.starts_with(&prefix(gpu, start)))
    })
}

/// One line of a mount table.
struct Mount<'a> {
    device: &'a str,
    /// This is the path of what is mounted, within its own file system.
    source: &'a str,
    point: &'a str,
}

impl<'a> Mount<'a> {
    fn parse(line: &'a str) -> Option<Self> {
        let mut fields = line.split(' ').skip(2);
        Some(Self {
            device: fields.next()?,
            source: fields.next()?,
            point: fields.next()?,
        })
    }

    /// While a container is being set up, its root's path still comes before each mount point.
    fn ticket(&self) -> Option<ShareMount> {
        self.point.rsplit_once(ShareMount::DIR)?.1.parse().ok()
    }
}

/// Where `/run/vgpuctl` is, in the words of a mount table.
struct RunDirectory {
    device: String,
    source: String,
}

impl RunDirectory {
    fn find(host: &Host) -> Option<Self> {
        let mut found: Option<(usize, Self)> = None;
        let mut visit = |line: &str| {
            let Some(mount) = Mount::parse(line) else {
                return;
            };
            let Ok(rest) = Path::new(paths::RUN_DIR).strip_prefix(mount.point) else {
                return;
            };
            if found
                .as_ref()
                .is_none_or(|(depth, _)| mount.point.len() >= *depth)
            {
                let source = Path::new(mount.source).join(rest).display().to_string();
                let source = source.trim_end_matches('/').to_owned();
                found = Some((
                    mount.point.len(),
                    Self {
                        device: mount.device.to_owned(),
                        source,
                    },
                ));
            }
        };
        host.kernel
            .read_lines("/proc/self/mountinfo", &mut visit)
            .ok()?;
        found.map(|(_, directory)| directory)
    }

    /// Says whether what is mounted is a pass for this ticket, even one that has been withdrawn since.
    fn has_issued(&self, mount: &Mount<'_>, ticket: &ShareMount) -> bool {
        let Some(rest) = mount.source.strip_prefix(&self.source) else {
            return false;
        };
        let path = format!("{}{}", paths::RUN_DIR, rest.trim_end_matches("//deleted"));
        let of_version_1 = format!("{VERSION_1_PASSES}/{}", prefix(ticket.gpu, ticket.start));
        mount.device == self.device
            && (path.starts_with(&pass_dir(ticket)) || path.starts_with(&of_version_1))
    }
}

/// Gives the ticket that a line of a mount table shows. If it is not known where the passes are, any ticket counts.
fn ticket_in(line: &str, run: Option<&RunDirectory>) -> Option<ShareMount> {
    let mount = Mount::parse(line)?;
    mount
        .ticket()
        .filter(|ticket| run.is_none_or(|run| run.has_issued(&mount, ticket)))
}

/// Gives the tickets in a mount table, whoever has mounted them.
#[cfg(test)]
fn tickets(mountinfo: &str) -> Vec<ShareMount> {
    mountinfo
        .lines()
        .filter_map(|line| ticket_in(line, None))
        .collect()
}

/// Docker, Podman and containerd put a container's id, of 64 hex digits, in the name of its cgroup.
fn id_in(cgroup: &str) -> Option<String> {
    let mut words = cgroup.split(|c: char| !c.is_ascii_hexdigit());
    words
        .rfind(|word| word.len() == 64)
        .and_then(|id| id.get(..12))
        .map(str::to_owned)
}

/// Replaces what `usage` says about containers.
pub fn scan_into(host: &Host, usage: &mut HostUsers) {
    let ContainerScan { containers, error } = scan(host);
    usage.containers = containers;
    usage.container_scan_error = error;
}

#[derive(Default)]
pub struct ContainerScan {
    pub containers: Vec<Container>,
    /// This says why some containers may have been missed.
    pub error: Option<String>,
}

pub fn scan(host: &Host) -> ContainerScan {
    let is_absent = |dir: &&str| host.root.path(dir).try_exists().is_ok_and(|exists| !exists);
    if [PASSES, VERSION_1_PASSES].iter().all(is_absent) {
        return ContainerScan::default();
    }
    let run = RunDirectory::find(host);
    let mut pids = holders::pids(host).unwrap_or_default();
    pids.sort_unstable();
    // With `hidepid`, other users' processes are not even listed, and init is one of them.
    let mut error =
        (!pids.contains(&1)).then(|| "not every process in /proc can be listed".to_owned());
    let mut namespaces: BTreeMap<String, (Vec<ShareMount>, Vec<u32>)> = BTreeMap::new();
    for pid in pids {
        // Only root may ask which it is.
        let namespace = host.kernel.read_link(&format!("/proc/{pid}/ns/mnt"));
        let namespace = namespace
            .ok()
            .or_else(|| cgroup::of(host, pid))
            .unwrap_or_else(|| pid.to_string());
        if let Some((_, members)) = namespaces.get_mut(&namespace) {
            members.push(pid);
            continue;
        }
        let path = format!("/proc/{pid}/mountinfo");
        let mut mounted = Vec::new();
        match host.kernel.read_lines(&path, &mut |line| {
            mounted.extend(ticket_in(line, run.as_ref()))
        }) {
            Ok(()) => _ = namespaces.insert(namespace, (mounted, vec![pid])),
            // A process that has ended but is not yet reaped answers EINVAL.
            Err(cause)
                if holders::is_gone(&cause) || cause.kind() == io::ErrorKind::InvalidInput => {}
            Err(cause) => error = Some(format!("{path} cannot be read: {cause}")),
        }
    }
    let mut found: Vec<Container> = Vec::new();
    for (ticket, pids) in namespaces
        .values()
        .flat_map(|(tickets, pids)| tickets.iter().map(move |own| (*own, pids)))
    {
        let group = cgroup::of(host, pids[0]);
        let id = group
            .as_deref()
            .and_then(id_in)
            .unwrap_or_else(|| pids[0].to_string());
        // A container may make mount namespaces of its own.
        if let Some(known) = found
            .iter_mut()
            .find(|known| (known.ticket, &known.id) == (ticket, &id))
        {
            known.pids.extend(pids);
            known.pids.sort_unstable();
            continue;
        }
        let memory_cap_bytes = group.and_then(|group| cgroup::memory_cap(host, &group, ticket.gpu));
        found.push(Container {
            ticket,
            id,
            pids: pids.clone(),
            memory_cap_bytes,
        });
    }
    found.sort_by_key(|container| container.pids[0]);
    ContainerScan {
        containers: found,
        error,
    }
}

#[cfg(test)]
mod tests {
    use vgpuctl_core::paths::PASSES;

    use super::*;

    #[test]
    fn a_ticket_counts_only_as_a_mount_point() {
        let name = "v1_0000:17:00.0_4_627a9cff-43f8-5829-a268-10a203f59e15_none";
        let line =
            |root: &str, point: &str| format!("1 2 0:3 {root} {point} ro - tmpfs tmpfs rw\n");
        let path = format!("{}{name}", ShareMount::DIR);
        let mountinfo = [
            line("/a", &path),
            line("/a", &format!("/merged{path}")),
            line(&path, "/mnt"),
            line("/a", &format!("{path}/b")),
        ];
        assert_eq!(
            tickets(&mountinfo.concat())
                .iter()
                .map(ShareMount::to_string)
                .collect::<Vec<_>>(),
            [name, name]
        );
    }

    /// Gives a tree in which process 7 has this mount table.
    fn host_with_mounts(dir: &std::path::Path, mountinfo: &str) -> Host {
        let host = Host::linux(dir);
        files::make_dir(&host.root.path(PASSES)).unwrap();
        files::replace(&host.root.path("/proc/1/mountinfo"), b"").unwrap();
        files::replace(&host.root.path("/proc/7/mountinfo"), mountinfo.as_bytes()).unwrap();
        host
    }

    #[test]
    fn a_ticket_is_found_at_the_end_of_a_long_mount_table() {
        let ticket = "v1_0000:17:00.0_4_627a9cff-43f8-5829-a268-10a203f59e15_none";
        let others = "1 2 0:3 / /mnt/other ro - tmpfs tmpfs rw\n".repeat(50_000);
        let dir = tempfile::tempdir().unwrap();
        let found = scan(&host_with_mounts(
            dir.path(),
            &format!("{others}1 2 0:3 / {}{ticket} ro", ShareMount::DIR),
        ));
        assert_eq!(
            (found.containers[0].ticket.to_string(), found.error),
            (ticket.to_owned(), None)
        );
    }

    #[test]
    fn only_a_mount_of_the_share_s_own_pass_makes_a_container() {
        let uuid = "627a9cff-43f8-5829-a268-10a203f59e15";
        let other = "00000000-43f8-5829-a268-10a203f59e15";
        for (device, source, expected) in [
            (
                "0:25",
                format!("/vgpuctl/shares.v2/0000:17:00.0_4_{uuid}/a"),
                1,
            ),
            (
                "0:25",
                format!("/vgpuctl/shares.v2/0000:17:00.0_4_{uuid}/a//deleted"),
                1,
            ),
            (
                "0:25",
                format!("/vgpuctl/shares.v1/0000:17:00.0_4_{other}//deleted"),
                1,
            ),
            (
                "0:99",
                format!("/vgpuctl/shares.v2/0000:17:00.0_4_{uuid}/a"),
                0,
            ),
            (
                "0:25",
                format!("/lock/vgpuctl/shares.v2/0000:17:00.0_4_{uuid}/a"),
                0,
            ),
            (
                "0:25",
                format!("/vgpuctl/shares.v2/0000:17:00.0_4_{other}/a"),
                0,
            ),
            (
                "0:25",
                format!("/vgpuctl/shares.v2/0000:17:00.0_4_{uuid}"),
                0,
            ),
            (
                "0:25",
                format!("/vgpuctl/shares.v2/0000:17:00.0_4_{uuid}//deleted"),
                0,
            ),
        ] {
            let dir = tempfile::tempdir().unwrap();
            let line = format!(
                "1 2 {device} {source} {}v1_0000:17:00.0_4_{uuid}_none ro",
                ShareMount::DIR
            );
            let host = host_with_mounts(dir.path(), &line);
            let own = b"1 0 8:1 / / rw - ext4 a rw\n2 1 0:25 / /run rw - tmpfs b rw\n3 2 0:26 / /run/vgpu rw - tmpfs c rw\n";
            files::replace(&host.root.path("/proc/self/mountinfo"), own).unwrap();
            assert_eq!(scan(&host).containers.len(), expected, "{line}");
        }
    }

    #[test]
    fn a_scan_that_is_cut_short_says_so() {
        let dir = tempfile::tempdir().unwrap();
        let host = host_with_mounts(dir.path(), "");
        let table = std::fs::File::options()
            .write(true)
            .open(host.root.path("/proc/7/mountinfo"))
            .unwrap();
        table.set_len(65 << 20).unwrap();
        assert!(
            scan(&host)
                .error
                .unwrap()
                .starts_with("/proc/7/mountinfo cannot be read: it is larger")
        );
        std::fs::remove_dir_all(host.root.path("/proc")).unwrap();
        assert!(scan(&host).error.unwrap().contains("not every process"));
    }

    #[test]
    fn a_container_s_id_is_found_under_either_cgroup_manager() {
        let id = "0123456789abcdef".repeat(4);
        for path in [
            "/system.slice/docker-ID.scope",
            "/docker/ID",
            "/machine.slice/libpod-ID.scope/container",
        ] {
            assert_eq!(
                id_in(&path.replace("ID", &id)).as_deref(),
                Some("0123456789ab")
            );
        }
        assert_eq!(id_in("/user.slice/user-1000.slice"), None);
    }
}
