//! Finds in `/proc` who has a device open. A scan can miss a holder; only opening the group is
//! sure.

use std::collections::{BTreeMap, BTreeSet};
use std::io;
use std::sync::{Mutex, PoisonError, mpsc};
use std::thread::JoinHandle;
use std::time::Duration;

use vgpuctl_core::model::{HostDeviceUsers, HostProcess};

use crate::Host;

const COMMAND_LINE_TIMEOUT: Duration = Duration::from_secs(1);
const DEVICE_INODE: &str = "anon_inode:[vfio-device]";

pub(super) fn pids(host: &Host) -> io::Result<Vec<u32>> {
    let names = host.kernel.list("/proc")?;
    let threads = kernel_threads(host);
    Ok(names
        .iter()
        .filter_map(|name| name.parse().ok())
        .filter(|pid| !threads.contains(pid))
        .collect())
}

/// Lists the kernel's threads, which have no files and of which a large host has thousands. The
/// result is empty where the kernel does not list them.
fn kernel_threads(host: &Host) -> BTreeSet<u32> {
    // In a container, pid 2 is some other process, and has a command line.
    let is_kthreadd = command_name(host, 2).as_deref() == Some("kthreadd")
        && host
            .kernel
            .read("/proc/2/cmdline")
            .is_ok_and(|line| line.is_empty());
    if !is_kthreadd {
        return BTreeSet::new();
    }
    let children = host
        .kernel
        .read("/proc/2/task/2/children")
        .unwrap_or_default();
    children
        .split_whitespace()
        .filter_map(|pid| pid.parse().ok())
        .collect()
}

/// Says whether reading a file in `/proc` failed only because its process has just ended.
pub(super) fn is_gone(error: &io::Error) -> bool {
    error.kind() == io::ErrorKind::NotFound || error.raw_os_error() == Some(nix::libc::ESRCH)
}

/// Lists the files that a process has open. A process that has just ended has none.
fn open_files(host: &Host, pid: u32) -> io::Result<Vec<String>> {
    let descriptors = match host.kernel.list(&format!("/proc/{pid}/fd")) {
        Err(error) if is_gone(&error) => Vec::new(),
        listed => listed?,
    };
    let targets = descriptors
        .iter()
        .map(|fd| host.kernel.read_link(&format!("/proc/{pid}/fd/{fd}")));
    targets
        .filter(|target| !target.as_ref().is_err_and(is_gone))
        .collect()
}

fn command_name(host: &Host, pid: u32) -> Option<String> {
    host.kernel
        .read(&format!("/proc/{pid}/comm"))
        .ok()
        .map(|name| name.trim_end().to_owned())
}

pub fn describe(host: &Host, pid: u32) -> HostProcess {
    let name = command_name(host, pid).unwrap_or_else(|| "a process".to_owned());
    let is_qemu = name.contains("qemu") || name == "kvm";
    let command_line = if is_qemu {
        command_line(host, pid)
    } else {
        None
    };
    HostProcess {
        pid,
        name,
        guest: command_line.as_deref().and_then(guest_name),
    }
}

/// Reads a process's command line. That takes the process's memory lock, which a QEMU that is
/// pinning pages, or is stuck in the driver, can keep for ever. The wait is killable, so a thread
/// left in it keeps nobody from exiting.
fn command_line(host: &Host, pid: u32) -> Option<String> {
    static STUCK_READERS: Mutex<BTreeMap<u32, JoinHandle<()>>> = Mutex::new(BTreeMap::new());
    let stuck_readers = || STUCK_READERS.lock().unwrap_or_else(PoisonError::into_inner);
    let kernel = host.kernel.clone();
    let read = move || kernel.read(&format!("/proc/{pid}/cmdline")).ok();
    if !host.uses_worker_processes {
        return read();
    }
    stuck_readers().retain(|_, reader| !reader.is_finished());
    if stuck_readers().contains_key(&pid) {
        return None;
    }
    let (sender, receiver) = mpsc::channel();
    let reader = std::thread::Builder::new()
        .stack_size(64 << 10)
        .spawn(move || drop(sender.send(read())))
        .ok()?;
    let Ok(line) = receiver.recv_timeout(COMMAND_LINE_TIMEOUT) else {
        stuck_readers().insert(pid, reader);
        return None;
    };
    line
}

/// Finds the name in `-name guest=NAME,debug-threads=on`, where a comma in the name is doubled.
fn guest_name(command_line: &str) -> Option<String> {
    let option = command_line
        .split('\0')
        .skip_while(|argument| *argument != "-name")
        .nth(1)?
        .replace(",,", "\0");
    let first = option.split(',').next()?;
    let name = first.strip_prefix("guest=").unwrap_or(first);
    Some(name.replace('\0', ","))
}

/// Replaces what `usage` says about holders.
pub fn scan_holders(host: &Host, usage: &mut HostDeviceUsers) {
    usage.holders.clear();
    usage.hidden_holders.clear();
    super::containers::scan_into(host, usage);
    let pids = pids(host).unwrap_or_default();
    // With `hidepid`, other users' processes are not even listed, and init is one of them.
    usage.scan_incomplete = !pids.contains(&1);
    for pid in pids.into_iter().filter(|pid| *pid != std::process::id()) {
        let Ok(files) = open_files(host, pid) else {
            usage.scan_incomplete = true;
            continue;
        };
        let is_node = |file: &&String| file.starts_with("/dev/vfio/") && *file != "/dev/vfio/vfio";
        let nodes: Vec<&String> = files.iter().filter(is_node).collect();
        let devices = files.iter().filter(|file| *file == DEVICE_INODE).count();
        if nodes.is_empty() && devices == 0 {
            continue;
        }
        let process = describe(host, pid);
        if devices > nodes.len() {
            usage.hidden_holders.push(process.clone());
        }
        for node in nodes {
            usage
                .holders
                .entry(node.clone())
                .or_default()
                .push(process.clone());
        }
    }
}

/// Says whether the process is known to have no VFIO device open, though it may have a group.
pub fn has_only_groups_open(host: &Host, pid: u32) -> bool {
    let is_device = |file: &String| file == DEVICE_INODE || file.starts_with("/dev/vfio/devices/");
    open_files(host, pid).is_ok_and(|files| !files.iter().any(is_device))
}

/// The processes that have a kind of file open.
pub struct FileHolders {
    pub processes: Vec<HostProcess>,
    /// Every process could be read, so there are no others.
    pub is_complete: bool,
}

pub fn users(host: &Host, is_wanted: impl Fn(&String) -> bool) -> FileHolders {
    let pids = pids(host).unwrap_or_default();
    // With `hidepid`, other users' processes are not even listed, and init is one of them.
    let mut users = FileHolders {
        processes: Vec::new(),
        is_complete: pids.contains(&1),
    };
    for pid in pids {
        match open_files(host, pid) {
            Ok(files) if files.iter().any(&is_wanted) => users.processes.push(describe(host, pid)),
            Ok(_) => {}
            Err(_) => users.is_complete = false,
        }
    }
    users
}

/// Finds the processes that have `/dev/nvidia<minor>` open, or any of the driver's nodes if no
/// minor is given.
pub fn gpu_clients(host: &Host, minor: Option<&str>) -> FileHolders {
    let is_gpu = |file: &String| {
        file.strip_prefix("/dev/nvidia")
            .is_some_and(|rest| minor.is_none_or(|minor| rest == minor))
    };
    let mut clients = users(host, is_gpu);
    // The driver's own daemons are always there, and do not count against the lock.
    clients.processes.retain(|process| {
        process.pid != std::process::id() && !process.name.starts_with("nvidia-vgpu")
    });
    clients
}

pub fn find_process(host: &Host, name: &str) -> Option<u32> {
    pids(host)
        .ok()?
        .into_iter()
        .find(|pid| command_name(host, *pid).as_deref() == Some(name))
}

pub fn is_running(host: &Host, name: &str) -> bool {
    find_process(host, name).is_some()
}

/// Gives the command line of a process with this name, if one runs.
pub fn arguments_of(host: &Host, name: &str) -> Option<Vec<String>> {
    let line = command_line(host, find_process(host, name)?)?;
    Some(line.split_terminator('\0').map(str::to_owned).collect())
}

#[cfg(test)]
mod tests {
    use super::guest_name;

    #[test]
    fn the_guest_s_name_is_taken_from_qemu_s_command_line() {
        assert_eq!(
            guest_name("qemu\0-name\0guest=a,,b,debug-threads=on\0-S\0").as_deref(),
            Some("a,b")
        );
        assert_eq!(
            guest_name("kvm\0-id\x00100\0-name\0web,debug-threads=on\0").as_deref(),
            Some("web")
        );
        assert_eq!(guest_name("qemu\0-name"), None);
    }
}
