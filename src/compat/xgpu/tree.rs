//! The shares as the files of xGPU's `/proc/xgpu`.

use std::collections::BTreeMap;

use vgpuctl_agent::pool::PoolSnapshot;
use vgpuctl_api::share::{ContainerResource, EnforcedLimits, ShareResource};

/// The text of each file by its path. A directory that may be empty ends in a slash.
pub type XgpuTree = BTreeMap<String, String>;

/// Formats how much memory is free, and how much there is in all.
fn meminfo(used: Option<u64>, total: u64) -> String {
    match used.map(|used| total.saturating_sub(used)) {
        Some(free) => format!("{free}MiB/{total}MiB, {}% free", free * 100 / total.max(1)),
        None => format!("unknown/{total}MiB"),
    }
}

fn share_files(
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

/// Builds the tree, which is empty if no GPU of a pool runs CUDA.
pub fn build(snapshot: &PoolSnapshot, shares: &[ShareResource]) -> XgpuTree {
    let context = &snapshot.context;
    let mut tree = XgpuTree::new();
    let mut put = |dir: &str, files: &[(&str, String)]| {
        for (name, text) in files {
            tree.insert(format!("{dir}{name}"), format!("{text}\n"));
        }
    };
    for (index, gpu) in context.gpus_by_index().enumerate() {
        let Some(gpu_report) = context.gpu_report(gpu.address) else {
            continue;
        };
        let (Some(_), Some(pool_name)) = (&gpu.cuda, &gpu_report.pool) else {
            continue;
        };
        let pool = context.pool(pool_name);
        let gpu_shares: Vec<_> = snapshot
            .state
            .shares()
            .filter(|(_, _, device)| device.gpu == gpu.address)
            .collect();
        let (policy, max_inst) = gpu_shares
            .first()
            .map_or((pool.policy, pool.max_inst), |(_, first, _)| {
                (first.policy, first.max_inst)
            });
        let dir = format!("{index}/");
        let total_mib = gpu
            .catalogue
            .as_ref()
            .and_then(|catalogue| catalogue.memory_mib)
            .unwrap_or(0);
        let used_mib = gpu_shares
            .iter()
            .map(|(_, _, device)| device.memory_mib)
            .sum();
        let quota: u32 = gpu_shares
            .iter()
            .filter_map(|(_, share, _)| share.percent)
            .sum();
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
                ("meminfo", meminfo(Some(used_mib), total_mib)),
                ("policy", u32::from(policy).to_string()),
                ("quota", quota.to_string()),
                // Nothing is ever suppressed.
                ("utilization_line", "100".into()),
            ],
        );
        if let Some(percent) = gpu_report.load_percent() {
            put(&dir, &[("utilization_rate", percent.to_string())]);
        }
        for (partition, terms, _) in gpu_shares {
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
                &share_files(share, share.enforced, used),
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
                    &share_files(share, *enforced, *used_mib),
                );
            }
        }
    }
    tree
}
