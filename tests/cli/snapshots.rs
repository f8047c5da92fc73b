//! Snapshots of what each verb prints, as text and as JSON, and of the metrics. A change that only
//! moves code leaves them as they are.
//!
//! `INSTA_UPDATE=always cargo test --test cli snapshots` rewrites the files in `snapshots/`.

use std::collections::BTreeSet;

use nix::unistd::{Uid, User};
use regex_lite::{Captures, Regex};

use crate::api::poll_until;
use crate::harness::{CommandOutput, REFERENCE_CONFIG, TestHost, run};
use crate::http::TestApiClient;
use crate::pools::{LAB_POOL_CONFIG, start_daemon};

/// Commands that run in order on one simulated host, and whose output is compared with a snapshot.
struct SnapshotScript {
    name: &'static str,
    init_arguments: &'static str,
    config: &'static [&'static str],
    has_daemon: bool,
    commands: &'static [&'static str],
}

/// These files are put in the host's directory, for the commands to read.
const INPUT_FILES: [(&str, &str); 6] = [
    (
        "quarters.toml",
        "[[vgpu_definitions]]\npci_address = '17:00.0'\nequal_vgpus = 4\n",
    ),
    (
        "wrong.toml",
        "[[vgpu_definitions]]\npci_adress = '17:00.0'\nvgpus = { A100D-41C = 1 }\n",
    ),
    (
        "role.yml",
        "vgpu_definitions:\n  - pci_address: '0000:65:00.0'\n    virtual_functions: [{mdev_type: nvidia-697, index: 0}]\n",
    ),
    (
        "mig.yml",
        "version: v1\nmig-configs:\n  halves:\n    - {devices: all, mig-enabled: true, mig-devices: {3g.40gb: 2}}\n",
    ),
    (
        "vgpu.yml",
        "version: v1\nvgpu-configs:\n  halves:\n    - {devices: all, vgpu-devices: {A100D-40C: 2}}\n",
    ),
    ("nova.conf", "[devices]\nenabled_mdev_types = nvidia-697\n"),
];

const DEFINITIONS: SnapshotScript = SnapshotScript {
    name: "definitions",
    init_arguments: "",
    config: &[REFERENCE_CONFIG],
    has_daemon: false,
    commands: &[
        "init",
        "validate",
        "validate --config host/wrong.toml",
        "plan --check",
        "apply",
        "sim start-guest render-1 --vgpu 0000:17:00.4",
        "sim start-guest render-2 --vgpu 0000:65:00.4",
        "sim load-guest render-2 --percent 35 --framebuffer-mib 3584",
        "status",
        "top",
        "types 65:00.0",
        "hostdev 0000:17:00.5",
        "claims list",
        "claims forget /absent",
        "apply --config host/quarters.toml --gpu 17:00.0",
        "sim stop-guest render-2",
        "reset 65:00.0",
        "reset 65:00.0 --ignore-stopped-guests",
        "pause",
        "apply",
        "resume",
        "sim fault xid 79 --gpu 65:00.0",
        "status --check",
        "doctor",
        "unmanage 65:00.0",
        "history",
        "state backup saved",
        "state restore saved",
        "snapshot copy",
        "plan --gpu 99:00.0",
    ],
};

const NOVA: SnapshotScript = SnapshotScript {
    name: "nova",
    init_arguments: "",
    config: &[
        REFERENCE_CONFIG,
        "[nova]\nconfig_file = '/etc/nova/nova.conf.d/vgpu.conf'\n",
    ],
    has_daemon: false,
    commands: &[
        "inventory --planned",
        "apply",
        "inventory",
        "nova config",
        "nova provider-config",
        "nova flavors",
        "nova check --nova-conf host/nova.conf",
        "cordon 65:00.4",
        "uncordon 65:00.4",
        "sim start-guest instance-0000002a --vgpu 0000:65:00.4 --project ml --instance web-1",
        "drain 65:00.0",
        "console",
    ],
};

const MIGRATING: SnapshotScript = SnapshotScript {
    name: "migrating",
    init_arguments: "--interface vfio",
    config: &[""],
    has_daemon: false,
    commands: &[
        "import ansible host/role.yml",
        "import mig-parted host/mig.yml",
        "import vgpu-device-manager host/vgpu.yml",
        "apply --config host/quarters.toml",
        "unmanage 17:00.0",
        "import host",
        "adopt",
        "adopt --yes",
        "adopt --undo",
    ],
};

const MDEVCTL: SnapshotScript = SnapshotScript {
    name: "mdevctl",
    init_arguments: "--gpu t4@0000:17:00.0",
    config: &["[[vgpu_definitions]]\nmatch.model = '*'\nequal_vgpus = 2\n"],
    has_daemon: false,
    commands: &["apply", "mdevctl list", "mdevctl list --defined --dumpjson"],
};

const PROXMOX: SnapshotScript = SnapshotScript {
    name: "proxmox",
    init_arguments: "--gpu t4@0000:17:00.0",
    config: &["[[vgpu_definitions]]\nmatch.model = '*'\nprepare_only = true\n"],
    has_daemon: false,
    commands: &[
        "proxmox check",
        "apply",
        "sim start-guest vm --named-in proxmox",
        "proxmox mappings",
        "proxmox check",
    ],
};

const INTEL: SnapshotScript = SnapshotScript {
    name: "intel",
    init_arguments: "--gpu arc-pro-b60@0000:17:00.0",
    config: &["[[vgpu_definitions]]\nmatch.model = '*'\nequal_vgpus = 2\n"],
    has_daemon: false,
    commands: &[
        "init",
        "plan",
        "apply",
        "status",
        "hostdev 17:00.1",
        "nova config",
        "nova flavors",
        "proxmox mappings",
        "doctor",
        "selftest 17:00.0 --yes",
    ],
};

const SLURM: SnapshotScript = SnapshotScript {
    name: "slurm",
    init_arguments: "--interface compute --gpu a30@0000:17:00.0",
    config: &["[[vgpu_definitions]]\nmatch.model = '*'\nmig_devices = { '2g.12gb' = 2 }\n"],
    has_daemon: false,
    commands: &["apply", "slurm gres"],
};

const JOBS: SnapshotScript = SnapshotScript {
    name: "jobs",
    init_arguments: "--gpu t4@0000:17:00.0",
    config: &[""],
    has_daemon: true,
    commands: &[
        "job create-partition 3",
        "job create-partition 2",
        "job switch-mode dda --validate",
        "job list",
        "job show 00000000-0000-0000-0000-000000000000",
        "cluster status",
        "cluster job create-partition 4 --validate",
        "cluster job cancel",
        "cluster manifests --name lab gpu01",
        "daemon",
    ],
};

const POOLS: SnapshotScript = SnapshotScript {
    name: "pools",
    init_arguments: "--gpu a30@0000:17:00.0",
    config: &[LAB_POOL_CONFIG],
    has_daemon: true,
    commands: &[
        "template create small --memory 6GB --duration 1h",
        "template update small --priority high",
        "template show small",
        "template list",
        "partition create render --memory 12GB",
        "partition status render",
        "partition config render",
        "partition reset render",
        "request create --memory 12GB --duration 2h --wait",
        "request wait 1",
        "request extend 1 --duration 30m",
        "request create --template small --dry-run",
        "request create --template small",
        "request priority 2 low",
        "request show 2",
        "request list",
        "partition list",
        "pool list",
        "pool devices",
        "pool unquarantine 17:00.0",
        "request create --size 9 --duration 1h",
        "request release 2",
        "usage --until 2020-01-01",
        "usage --until 2020-01-01 --by pool,gpu --csv",
        "partition remove render",
        "template delete small",
    ],
};

const SHARES: SnapshotScript = SnapshotScript {
    name: "shares",
    init_arguments: "--interface compute --gpu a30@0000:17:00.0 --gpu t4@0000:3b:00.0",
    config: &[LAB_POOL_CONFIG],
    has_daemon: true,
    commands: &[
        "share create mig --percent 25 --memory 6GB",
        "share create part --percent 50 --memory 5GB --gpu 1 --priority high",
        "share create large --percent 60 --memory 1GB --gpu 1",
        "share show mig",
        "share list",
        "share run -- docker run -e GPU_CONTAINER_MEM=512 -e GPU_CONTAINER_QUOTA_PERCENT=5 -e GPU_IDX=1 image",
        "share update part --percent 40 --memory 4GB",
        "share settings 1 --policy 6 --utilization-line 80",
        "share run --percent 5 --memory 1GB --gpu 1 -- python train.py",
        "xgpu-smi",
        "share libraries libraries",
        "share remove mig",
    ],
};

const SCRIPTS: [&SnapshotScript; 10] = [
    &INTEL,
    &DEFINITIONS,
    &NOVA,
    &MIGRATING,
    &MDEVCTL,
    &PROXMOX,
    &SLURM,
    &JOBS,
    &POOLS,
    &SHARES,
];

fn replace_matches(text: &str, pattern: &str, replacement: &str) -> String {
    Regex::new(pattern)
        .unwrap()
        .replace_all(text, replacement)
        .into_owned()
}

/// Takes out who runs the tests, and with that the width of the columns beside the name.
fn without_user(text: &str) -> String {
    let name = |uid| Some(regex_lite::escape(&User::from_uid(uid).ok()??.name));
    let login = std::fs::read_to_string("/proc/self/loginuid")
        .ok()
        .and_then(|text| text.parse().ok());
    let uids = [Uid::from_raw(0), nix::unistd::getuid()]
        .into_iter()
        .chain(login.map(Uid::from_raw));
    let names = uids.filter_map(name).collect::<Vec<_>>().join("|");
    let nameless = replace_matches(text, &format!(r"\b({names})( as ({names}))?\b"), "USER");
    if nameless == text {
        nameless
    } else {
        replace_matches(&nameless, r"(\S) {2,}", "$1  ")
    }
}

/// Takes out what differs from one run to the next. Under a daemon the UUIDs differ too, so each
/// gets the number of its first appearance.
fn normalise(host: &TestHost, text: &str, has_daemon: bool) -> String {
    let scratch = host.path("").parent().unwrap().display().to_string();
    let mut text = text.replace(&scratch, "DIR");
    text = replace_matches(
        &text,
        r"\d{4}-\d\d-\d\d[T ]\d\d:\d\d:\d\d(\.\d+)?Z?",
        "TIME",
    );
    text = replace_matches(&text, r"run-[0-9a-f]{8}(:[0-9a-f]{8})?", "run-NAME");
    text = replace_matches(&text, r"(_timestamp_seconds(\{.*\})?) .*", "$1 TIME");
    text = replace_matches(&text, r"(vgpuctl_usage_\w+_total\{.*\}) .*", "$1 AMOUNT");
    text = text.replace(env!("CARGO_PKG_VERSION"), "VERSION");
    if !has_daemon {
        return text;
    }
    let mut uuids: Vec<String> = Vec::new();
    let numbered_uuid = |captures: &Captures<'_>| {
        let uuid = &captures[0];
        let index = match uuids.iter().position(|seen| seen == uuid) {
            Some(index) => index,
            None => {
                uuids.push(uuid.to_owned());
                uuids.len() - 1
            }
        };
        format!("UUID-{index}")
    };
    Regex::new(r"[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}")
        .unwrap()
        .replace_all(&text, numbered_uuid)
        .into_owned()
}

/// Formats a command with its output and exit status. The line about waiting for the daemon is
/// left out, because it depends on the daemon's speed.
fn transcript_of(command: &str, output: &CommandOutput) -> String {
    let stderr = output
        .stderr
        .lines()
        .filter(|line| !line.starts_with("simulated host in"));
    let stderr = stderr.filter(|line| !line.ends_with("if this command ends"));
    let stderr: String = stderr.map(|line| format!("! {line}\n")).collect();
    without_user(&format!(
        "$ {command}\n{}{stderr}[{}]\n\n",
        output.stdout,
        output.status.code().unwrap()
    ))
}

fn assert_snapshot(name: &str, text: &str) {
    insta::with_settings!({prepend_module_to_snapshot => false, omit_expression => true}, {
        insta::assert_snapshot!(name, text);
    });
}

impl SnapshotScript {
    fn host(&self) -> TestHost {
        let host = TestHost::simulated(self.init_arguments);
        host.configure(&self.config.concat());
        for (name, text) in INPUT_FILES {
            host.write(name, text);
        }
        host
    }

    fn check(&self) {
        for (form, option) in [("text", ""), ("json", "--json ")] {
            let host = self.host();
            let _daemon = self.has_daemon.then(|| start_daemon(&host));
            let transcript = |command: &&str| {
                // The environment is cleared so that no command finds a cloud of the developer's.
                let command = format!("{option}{command}");
                transcript_of(&command, &run(host.command(&command).env_clear()))
            };
            let text: String = self.commands.iter().map(transcript).collect();
            assert_snapshot(
                &format!("{}-{form}", self.name),
                &normalise(&host, &text, self.has_daemon),
            );
        }
    }
}

#[test]
fn proxmox() {
    PROXMOX.check();
}

#[test]
fn intel() {
    INTEL.check();
}

#[test]
fn slurm() {
    SLURM.check();
}

#[test]
fn definitions() {
    DEFINITIONS.check();
}

#[test]
fn nova() {
    NOVA.check();
}

#[test]
fn migrating() {
    MIGRATING.check();
}

#[test]
fn mdevctl() {
    MDEVCTL.check();
}

#[test]
fn jobs() {
    JOBS.check();
}

#[test]
fn pools() {
    POOLS.check();
}

#[test]
fn shares() {
    SHARES.check();
}

/// Gives the normalised metrics once they contain `sample`.
fn wait_for_metrics(host: &TestHost, api: &TestApiClient, sample: &str) -> String {
    let metrics = poll_until(|| api.get("/metrics").text, |text| text.contains(sample));
    normalise(host, &metrics, true)
}

#[test]
fn metrics() {
    let host = POOLS.host();
    host.configure(&format!("{LAB_POOL_CONFIG}[api]\nrefresh = 1\n"));
    let (_daemon, api) = start_daemon(&host);
    host.run_ok("request create --memory 24GB --duration 1h --wait");
    host.run_ok("request create --memory 24GB --duration 1h");
    host.run_ok("sim start-guest render-1 --vgpu 0000:17:00.4");
    host.run_ok("sim load-guest render-1 --percent 35 --framebuffer-mib 3584");
    assert_snapshot(
        "metrics-of-a-pool",
        &wait_for_metrics(&host, &api, "vgpuctl_vgpu_licensed{"),
    );

    let host = SHARES.host();
    host.configure(&format!("{LAB_POOL_CONFIG}[api]\nrefresh = 1\n"));
    let (_daemon, api) = start_daemon(&host);
    host.run_ok("share create part --percent 50 --memory 5GB --gpu 1");
    host.run_ok("sim start-container train --device vgpuctl.io/share=part --memory-mib 100");
    assert_snapshot(
        "metrics-of-a-share",
        &wait_for_metrics(&host, &api, "vgpuctl_container_memory_used_bytes{"),
    );
}

#[test]
fn the_served_openapi_document_is_the_one_in_the_docs() {
    let host = TestHost::simulated("");
    let (_daemon, api) = start_daemon(&host);
    let stored: serde_json::Value =
        serde_json::from_str(include_str!("../../docs/openapi.json")).unwrap();
    assert_eq!(api.get("/v1/openapi.json").expect_status(200), stored);
}

/// Gives the verbs that a help text lists.
fn verbs_in(help: &str) -> Vec<String> {
    let lines = help
        .lines()
        .skip_while(|line| !line.ends_with(':') || ["Arguments:", "Options:"].contains(line))
        .take_while(|line| !["Arguments:", "Options:"].contains(line))
        .filter(|line| line.starts_with("  "));
    let names = lines
        .filter(|line| !line.starts_with("   "))
        .filter_map(|line| line.split_whitespace().next());
    names
        .filter(|name| *name != "help")
        .map(str::to_owned)
        .collect()
}

/// `sim` and `mdevctl` have suites of their own, for each of their verbs.
#[test]
fn each_verb_is_in_a_script() {
    let host = TestHost::empty("--sim");
    let mut verbs = BTreeSet::new();
    for verb in verbs_in(&host.run_ok("--help").stdout) {
        let subverbs = verbs_in(&host.run_ok(&format!("{verb} --help")).stdout);
        if subverbs.is_empty() || verb == "sim" || verb == "mdevctl" {
            verbs.insert(verb);
        } else {
            verbs.extend(subverbs.iter().map(|subverb| format!("{verb} {subverb}")));
        }
    }
    assert!(
        verbs.contains("request release") && verbs.contains("status"),
        "{verbs:?}"
    );
    let commands = || SCRIPTS.iter().flat_map(|script| script.commands);
    verbs.retain(|verb| {
        !commands().any(|command| format!("{command} ").starts_with(&format!("{verb} ")))
    });
    assert_eq!(verbs, BTreeSet::new());
}
