//! Finds in `/proc` the containers that have a share, by the ticket that is mounted in each.
//!
//! The source of that mount is a *pass*. A runtime starts no container whose mount has no source, so once a pass is
//! withdrawn, a scan has found every container that there will be.

use std::collections::BTreeMap;
use std::io;
use std::path::PathBuf;

use super::cuda::DeviceNode;
use super::{Host, Root, cgroup, files, holders};
use crate::model::{Container, PciAddress, Ticket, Usage, derived_uuid};

/// It is there from a boot's first share on.
pub const PASSES: &str = "/run/vgpuctl/shares.v1";

fn prefix(gpu: PciAddress, start: Option<u32>) -> String {
    format!("{gpu}_{}", start.map(|start| format!("{start}_")).unwrap_or_default())
}

/// It changes with the nodes and their numbers, so a container that was set up with earlier ones does not start.
pub fn pass_for(ticket: &Ticket, nodes: &[DeviceNode]) -> String {
    let nodes: Vec<String> =
        nodes.iter().map(|node| format!("{} {}:{}", node.path, node.major, node.minor)).collect();
    let digest = derived_uuid(&format!("{}{}", ticket.uuid, nodes.concat()));
    format!("{PASSES}/{}{digest}", prefix(ticket.gpu, ticket.start))
}

pub fn passes(root: &Root) -> io::Result<Vec<PathBuf>> {
    files::list(&root.path(PASSES))
}

/// Those for the MIG instance at `start`, or with none for the whole GPU.
pub fn withdraw(root: &Root, gpu: PciAddress, start: Option<u32>) -> io::Result<()> {
    let is_meant = |path: &&PathBuf| {
        files::name_as(path).is_some_and(|name: String| name.starts_with(&prefix(gpu, start)))
    };
    passes(root)?.iter().filter(is_meant).try_for_each(|path| files::remove(path))
}

/// While a container is being set up, its root's path still comes before each mount point.
pub fn tickets(mountinfo: &str) -> Vec<Ticket> {
    let points = mountinfo.lines().filter_map(|line| line.split(' ').nth(4));
    points.filter_map(|point| point.rsplit_once(Ticket::DIR)?.1.parse().ok()).collect()
}

/// Docker, Podman and containerd put a container's id, of 64 hex digits, in the name of its cgroup.
fn id_in(cgroup: &str) -> Option<String> {
    let mut words = cgroup.split(|c: char| !c.is_ascii_hexdigit());
    words.rfind(|word| word.len() == 64).and_then(|id| id.get(..12)).map(str::to_owned)
}

/// Replaces what `usage` says about containers.
pub fn scan_into(host: &Host, usage: &mut Usage) {
    let Scan { containers, error } = scan(host);
    usage.containers = containers;
    usage.container_scan_error = error;
}

#[derive(Default)]
pub struct Scan {
    pub containers: Vec<Container>,
    /// This says why some containers may have been missed.
    pub error: Option<String>,
}

pub fn scan(host: &Host) -> Scan {
    if host.root.path(PASSES).try_exists().is_ok_and(|exists| !exists) {
        return Scan::default();
    }
    let mut pids = holders::pids(host).unwrap_or_default();
    pids.sort_unstable();
    // With `hidepid`, other users' processes are not even listed, and init is one of them.
    let mut error = (!pids.contains(&1)).then(|| "not every process in /proc can be listed".to_owned());
    let mut namespaces: BTreeMap<String, (Vec<Ticket>, Vec<u32>)> = BTreeMap::new();
    for pid in pids {
        // Only root may ask which it is.
        let namespace = host.kernel.read_link(&format!("/proc/{pid}/ns/mnt"));
        let namespace = namespace.ok().or_else(|| cgroup::of(host, pid)).unwrap_or_else(|| pid.to_string());
        if let Some((_, members)) = namespaces.get_mut(&namespace) {
            members.push(pid);
            continue;
        }
        let path = format!("/proc/{pid}/mountinfo");
        let mut mounted = Vec::new();
        match host.kernel.read_lines(&path, &mut |line| mounted.extend(tickets(line))) {
            Ok(()) => _ = namespaces.insert(namespace, (mounted, vec![pid])),
            // A process that has ended but is not yet reaped answers EINVAL.
            Err(cause) if holders::is_gone(&cause) || cause.kind() == io::ErrorKind::InvalidInput => {}
            Err(cause) => error = Some(format!("{path} cannot be read: {cause}")),
        }
    }
    let mut found: Vec<Container> = Vec::new();
    for (ticket, pids) in
        namespaces.values().flat_map(|(tickets, pids)| tickets.iter().map(move |own| (*own, pids)))
    {
        let group = cgroup::of(host, pids[0]);
        let id = group.as_deref().and_then(id_in).unwrap_or_else(|| pids[0].to_string());
        // A container may make mount namespaces of its own.
        if let Some(known) = found.iter_mut().find(|known| (known.ticket, &known.id) == (ticket, &id)) {
            known.pids.extend(pids);
            known.pids.sort_unstable();
            continue;
        }
        let memory_cap_bytes = group.and_then(|group| cgroup::memory_cap(host, &group, ticket.gpu));
        found.push(Container { ticket, id, pids: pids.clone(), memory_cap_bytes });
    }
    found.sort_by_key(|container| container.pids[0]);
    Scan { containers: found, error }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_ticket_counts_only_as_a_mount_point() {
        let name = "v1_0000:17:00.0_4_627a9cff-43f8-5829-a268-10a203f59e15_none";
        let line = |root: &str, point: &str| format!("1 2 0:3 {root} {point} ro - tmpfs tmpfs rw\n");
        let path = format!("{}{name}", Ticket::DIR);
        let mountinfo = [
            line("/a", &path),
            line("/a", &format!("/merged{path}")),
            line(&path, "/mnt"),
            line("/a", &format!("{path}/b")),
        ];
        assert_eq!(
            tickets(&mountinfo.concat()).iter().map(Ticket::to_string).collect::<Vec<_>>(),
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
        let found =
            scan(&host_with_mounts(dir.path(), &format!("{others}1 2 0:3 / {}{ticket} ro", Ticket::DIR)));
        assert_eq!((found.containers[0].ticket.to_string(), found.error), (ticket.to_owned(), None));
    }

    #[test]
    fn a_scan_that_is_cut_short_says_so() {
        let dir = tempfile::tempdir().unwrap();
        let host = host_with_mounts(dir.path(), "");
        let table = std::fs::File::options().write(true).open(host.root.path("/proc/7/mountinfo")).unwrap();
        table.set_len(65 << 20).unwrap();
        assert!(scan(&host).error.unwrap().starts_with("/proc/7/mountinfo cannot be read: it is larger"));
        std::fs::remove_dir_all(host.root.path("/proc")).unwrap();
        assert!(scan(&host).error.unwrap().contains("not every process"));
    }

    #[test]
    fn a_container_s_id_is_found_under_either_cgroup_manager() {
        let id = "0123456789abcdef".repeat(4);
        for path in
            ["/system.slice/docker-ID.scope", "/docker/ID", "/machine.slice/libpod-ID.scope/container"]
        {
            assert_eq!(id_in(&path.replace("ID", &id)).as_deref(), Some("0123456789ab"));
        }
        assert_eq!(id_in("/user.slice/user-1000.slice"), None);
    }
}
