//! The shares as the files of xGPU's `/proc/xgpu`.

use std::collections::BTreeMap;

use vgpuctl_agent::pool::PoolSnapshot;
use vgpuctl_api::share::{ContainerResource, EnforcedLimits, ShareResource};

/// The text of each file by its path. A directory that may be empty ends in a slash.
pub type XgpuTree = BTreeMap<String, String>;

/// What is free, of how much.
fn meminfo(used: Option<u64>, all: u64) -> String {
    match used.map(|used| all.saturating_sub(used)) {
        Some(free) => format!("{free}MiB/{all}MiB, {}% free", free * 100 / all.max(1)),
        None => format!("unknown/{all}MiB"),
    }
}

fn of_share(
    share: &ShareResource,
    enforced: EnforcedLimits,
    used: Option<u64>,
) -> [(&'static str, String); 4] {
    [
        (
            "meminfo",
            meminfo(
                used,
                enforced.memory_mib.limit.unwrap_or(share.asked.memory_mib),
            ),
        ),
        ("priority", (share.asked.priority as u8).to_string()),
        ("quota", enforced.percent.limit.unwrap_or(0).to_string()),
        (
            "enforcement",
            format!(
                "quota {}\nmeminfo {}",
                enforced.percent.by.name(),
                enforced.memory_mib.by.name()
            ),
        ),
    ]
}

/// Empty if no GPU of a pool runs CUDA.
pub fn tree(snapshot: &PoolSnapshot, shares: &[ShareResource]) -> XgpuTree {
    let (PoolSnapshot { book, sight, .. }, mut tree) = (snapshot, XgpuTree::new());
    let mut put = |dir: &str, files: &[(&str, String)]| {
        tree.extend(
            files
                .iter()
                .map(|(name, text)| (format!("{dir}{name}"), format!("{text}\n"))),
        );
    };
    for (index, gpu) in sight
        .gpus_by_index()
        .enumerate()
        .filter(|(_, gpu)| gpu.cuda.is_some())
    {
        let Some((found, pool)) = sight
            .found(gpu.address)
            .and_then(|found| Some((found, sight.pool(found.pool.as_ref()?))))
        else {
            continue;
        };
        let own: Vec<_> = book
            .shares()
            .filter(|(_, _, device)| device.gpu == gpu.address)
            .collect();
        let (policy, max_inst) = own
            .first()
            .map_or((pool.policy, pool.max_inst), |(_, first, _)| {
                (first.policy, first.max_inst)
            });
        let (dir, memory) = (
            format!("{index}/"),
            gpu.catalogue
                .as_ref()
                .and_then(|own| own.memory_mib)
                .unwrap_or(0),
        );
        put(
            "",
            &[
                ("version", format!("vgpuctl {}", env!("CARGO_PKG_VERSION"))),
                ("uvm_disable", "0".into()),
                ("container/", String::new()),
            ],
        );
        put(
            &dir,
            &[
                ("max_inst", max_inst.to_string()),
                (
                    "meminfo",
                    meminfo(
                        Some(own.iter().map(|(_, _, device)| device.memory_mib).sum()),
                        memory,
                    ),
                ),
                ("policy", u32::from(policy).to_string()),
                (
                    "quota",
                    own.iter()
                        .filter_map(|(_, share, _)| share.percent)
                        .sum::<u32>()
                        .to_string(),
                ),
                // Nothing is ever suppressed.
                ("utilization_line", "100".into()),
            ],
        );
        let rate = found.observed.load.as_ref().and_then(|load| load.percent);
        put(
            &dir,
            rate.map(|percent| ("utilization_rate", percent.to_string()))
                .as_slice(),
        );
        for (partition, terms, _) in own {
            let Some(share) = shares.iter().find(|share| share.name == partition.name) else {
                continue;
            };
            let name = format!("xgpu{}/", terms.number);
            let used = share
                .containers
                .iter()
                .map(|container| container.used_mib)
                .sum();
            put(
                &format!("{dir}{name}"),
                &of_share(share, share.enforced, used),
            );
            for ContainerResource {
                id,
                enforced,
                used_mib,
                ..
            } in &share.containers
            {
                put(&format!("container/{id}/"), &[("uvm_disable", "0".into())]);
                put(
                    &format!("container/{id}/{name}"),
                    &of_share(share, *enforced, *used_mib),
                );
            }
        }
    }
    tree
}
