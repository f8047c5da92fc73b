//! The `dmem` controller of cgroup v2, with which the driver caps a container's GPU memory.

use std::io;
use std::path::Path;

use vgpuctl_core::model::PciAddress;

use crate::Host;

const MOUNT: &str = "/sys/fs/cgroup";

/// Gives the path of a process's cgroup.
pub fn of_process(host: &Host, pid: u32) -> Option<String> {
    let text = host.kernel.read(&format!("/proc/{pid}/cgroup")).ok()?;
    text.lines()
        .find_map(|line| line.strip_prefix("0::"))
        .map(str::to_owned)
}

/// Finds a GPU's region and its value in lines such as `nvidia/00000000:17:00.0/vidmem 1024`.
fn find_region(text: &str, gpu: PciAddress) -> Option<(&str, &str)> {
    let is_of_gpu = |region: &str| {
        region.ends_with("/vidmem") && region.split('/').any(|part| part.parse() == Ok(gpu))
    };
    text.lines()
        .filter_map(|line| line.split_once(' '))
        .find(|(region, _)| is_of_gpu(region))
}

/// Gives the name of a GPU's region. The result is `None` unless both the kernel and the driver
/// have the controller.
pub fn region(host: &Host, gpu: PciAddress) -> Option<String> {
    let text = host.kernel.read(&format!("{MOUNT}/dmem.capacity")).ok()?;
    find_region(&text, gpu).map(|(region, _)| region.to_owned())
}

/// Gives the lowest limit among a cgroup and its ancestors.
pub fn memory_cap(host: &Host, group: &str, gpu: PciAddress) -> Option<u64> {
    let cap = |path: &Path| {
        let text = host
            .kernel
            .read(&format!("{MOUNT}{}/dmem.max", path.display()))
            .ok()?;
        find_region(&text, gpu)?.1.trim().parse().ok()
    };
    Path::new(group).ancestors().filter_map(cap).min()
}

/// Limits the cgroup of a container's first process, before that process runs.
pub fn cap_memory(host: &Host, pid: u32, gpu: PciAddress, bytes: u64) -> io::Result<()> {
    let hook_group = of_process(host, std::process::id());
    // A runtime that makes no cgroup leaves the container in the one that this hook is in, with
    // others.
    let group =
        of_process(host, pid).filter(|group| group != "/" && Some(group) != hook_group.as_ref());
    let group = group.ok_or_else(|| io::Error::other("the container has no cgroup of its own"))?;
    let region = region(host, gpu)
        .ok_or_else(|| io::Error::other(format!("dmem has no region for {gpu}")))?;
    host.kernel.write(
        &format!("{MOUNT}{group}/dmem.max"),
        &format!("{region} {bytes}\n"),
    )
}
