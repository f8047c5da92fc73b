//! xGPU's seven policies. Pure.

use vgpuctl_core::model::SharePolicy;

#[derive(Clone, Copy, Debug)]
pub struct ShareWeight {
    /// Its weight. `None` if it has asked for memory alone.
    pub percent: Option<u32>,
    /// It has the GPU open.
    pub is_open: bool,
    /// It has work for the GPU just now.
    pub is_busy: bool,
}

/// The most that each member may use of the GPU's compute, in percent and rounded down. `None` is no limit.
pub fn limits(policy: SharePolicy, max_inst: u32, members: &[ShareWeight]) -> Vec<Option<u32>> {
    let weight = |member: &ShareWeight| match policy {
        SharePolicy::Preemptive => u32::from(member.is_open),
        SharePolicy::WeakWeighted if !member.is_busy => 0,
        _ => member.percent.unwrap_or(0),
    };
    let total: u32 = members.iter().map(weight).sum();
    let limit = |member: &ShareWeight| match policy {
        SharePolicy::Native => None,
        SharePolicy::Fixed => Some(weight(member)),
        SharePolicy::Average => Some(100 / max_inst.max(1)),
        SharePolicy::Preemptive | SharePolicy::Weighted | SharePolicy::WeakWeighted => {
            Some(100 * weight(member) / total.max(1))
        }
        SharePolicy::Hybrid => member.percent.or(Some(100u32.saturating_sub(total))),
    };
    members.iter().map(limit).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    /// A member is its percentage or `-`, and then `i` if it is idle or `c` if it has the GPU closed.
    #[test]
    fn each_policy_gives_the_limits_of_its_worked_examples() {
        for (policy, max_inst, members, expected) in [
            ("native", 25, "50 30 -", "- - -"),
            ("fixed", 20, "50 30", "50 30"),
            ("fixed", 20, "5 5i 10c", "5 5 10"),
            ("average", 4, "50 - -i", "25 25 25"),
            ("average", 3, "-", "33"),
            ("preemptive", 20, "5 5 10", "33 33 33"),
            ("preemptive", 20, "5 5i 10c", "50 50 0"),
            ("weighted", 20, "5 5 10", "25 25 50"),
            ("weighted", 20, "5 5i 10c", "25 25 50"),
            ("weighted", 20, "5 5", "50 50"),
            ("hybrid", 20, "5 10 - -", "5 10 85 85"),
            ("hybrid", 20, "-", "100"),
            ("weak-weighted", 20, "5 5 10", "25 25 50"),
            ("weak-weighted", 20, "5 5 10i", "50 50 0"),
            ("weak-weighted", 20, "5i 5c", "0 0"),
        ] {
            let member = |word: &str| ShareWeight {
                percent: word.trim_end_matches(['i', 'c']).parse().ok(),
                is_open: !word.ends_with('c'),
                is_busy: !word.ends_with(['i', 'c']),
            };
            let found = limits(
                policy.parse().unwrap(),
                max_inst,
                &Vec::from_iter(members.split(' ').map(member)),
            );
            let expected: Vec<Option<u32>> =
                expected.split(' ').map(|word| word.parse().ok()).collect();
            assert_eq!(found, expected, "{policy} of {members}");
        }
    }
}
