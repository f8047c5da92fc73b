//! The `dmem` controller of cgroup v2, with which the driver caps a container's GPU memory.

use std::io;

use vgpuctl_core::model::PciAddress;

use crate::Host;

const MOUNT: &str = "/sys/fs/cgroup";

/// The path of a process's cgroup.
pub fn of(host: &Host, pid: u32) -> Option<String> {
    let text = host.kernel.read(&format!("/proc/{pid}/cgroup")).ok()?;
    text.lines()
        .find_map(|line| line.strip_prefix("0::"))
        .map(str::to_owned)
}

/// From lines such as `nvidia/00000000:17:00.0/vidmem 1024`.
fn entry(text: &str, gpu: PciAddress) -> Option<(&str, &str)> {
    let is_its = |region: &str| {
        region.ends_with("/vidmem") && region.split('/').any(|part| part.parse() == Ok(gpu))
    };
    text.lines()
        .filter_map(|line| line.split_once(' '))
        .find(|(region, _)| is_its(region))
}

/// `None` unless both the kernel and the driver have the controller.
pub fn region(host: &Host, gpu: PciAddress) -> Option<String> {
    let text = host.kernel.read(&format!("{MOUNT}/dmem.capacity")).ok()?;
    entry(&text, gpu).map(|(region, _)| region.to_owned())
}

/// The lowest of a cgroup's own and those above it.
pub fn memory_cap(host: &Host, group: &str, gpu: PciAddress) -> Option<u64> {
    let cap = |path: &std::path::Path| {
        let text = host
            .kernel
            .read(&format!("{MOUNT}{}/dmem.max", path.display()))
            .ok()?;
        entry(&text, gpu)?.1.trim().parse().ok()
    };
    std::path::Path::new(group)
        .ancestors()
        .filter_map(cap)
        .min()
}

/// For the cgroup of a container's first process, before that runs.
pub fn cap_memory(host: &Host, pid: u32, gpu: PciAddress, bytes: u64) -> io::Result<()> {
    let own = of(host, std::process::id());
    // A runtime that makes no cgroup leaves the container in the one that this hook is in, with others.
    let group = of(host, pid).filter(|group| group != "/" && Some(group) != own.as_ref());
    let group = group.ok_or_else(|| io::Error::other("the container has no cgroup of its own"))?;
    let region = region(host, gpu)
        .ok_or_else(|| io::Error::other(format!("dmem has no region for {gpu}")))?;
    host.kernel.write(
        &format!("{MOUNT}{group}/dmem.max"),
        &format!("{region} {bytes}\n"),
    )
}
