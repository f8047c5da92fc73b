//! Tests of `import ansible` and `import host`.

use serde_json::json;

use crate::harness::{
    CommandOutput, REFERENCE_CONFIG, TestHost, definition, gpu_states, problem_codes,
};
use crate::reference::{listed_vgpus, reference_mdevs};

/// This Ansible variables file has the reference layout, among the other things that a real one has.
const GROUP_VARS: &str = r#"---
ntp_servers: "{{ groups['ntp'] | map('extract', hostvars, 'ansible_host') | list }}"
ipmi_password: !vault |
  $ANSIBLE_VAULT;1.1;AES256
  3133
motd: !unsafe '{{ not a template'
limits: {1: .inf, on: ~, mode: 0644}
vgpu_driver_url: "https://user:hunter2@example.org/driver.zip"
types: {big: 700}
twenty: &twenty
  mdev_type: "nvidia-{{ types.big }}"
sliced:
  - pci_address: "0000:65:00.0"
    virtual_functions: [{mdev_type: nvidia-697, index: 0}, {mdev_type: nvidia-697, index: "1"}]
vgpu_definitions: "{{ mig + sliced }}"
mig:
    - pci_address: "0000:17:00.0"
      virtual_functions:
        - {<<: *twenty, index: 0}
        - {<<: *twenty, index: 1}
        - {<<: *twenty, index: 2}
        - mdev_type: nvidia-699
          index: 3
          uuid: the role ignores this
      mig_devices:
        "1g.10gb": 1
        2g.20gb: 3
"#;

/// Writes the YAML to a file, and runs `import` on that file.
pub fn import_yaml(host: &TestHost, arguments: &str, yaml: &str) -> CommandOutput {
    host.write("in.yaml", yaml);
    host.run(&format!("import {arguments} host/in.yaml"))
}

#[test]
fn the_role_s_variables_import_and_apply() {
    let pasted = format!("```yaml\n{}```", GROUP_VARS.replace(": ", ":\u{a0}"));
    for yaml in [
        GROUP_VARS.to_owned() + "name: 'it\u{2019}s'",
        pasted,
        GROUP_VARS.replace("\n  ", "\n\u{a0}\u{a0}"),
        format!("\u{feff}{}", GROUP_VARS.replace('\n', "\r\n")),
    ] {
        let host = TestHost::simulated("");
        let output = import_yaml(&host, "ansible", &yaml)
            .exits(0)
            .stderr_has("no place for vgpu_driver_url")
            .stderr_has("`uuid` in card 1");
        assert!(
            !output.to_string().contains("hunter2") && output.stdout.starts_with("# Note: "),
            "{output}"
        );
        host.configure(&output.stdout);
        host.run_ok("apply");
        assert_eq!(listed_vgpus(&host), reference_mdevs());
    }
}

#[test]
fn a_card_that_cannot_be_carried_over_whole_is_named_and_the_others_are_kept() {
    let host = TestHost::simulated("");
    let valid_card = "  - {pci_address: '0000:65:00.0', virtual_functions: []}\n";
    for (card, text) in [
        (
            "{pci_address: '17:00.0', mig_devices: '{{ elsewhere }}'}",
            "uses `elsewhere`, which this file does not set",
        ),
        (
            "{pci_address: '17:00.0', mig_devices: '{{ a | combine(b) }}'}",
            "more than a variable's name",
        ),
        (
            "{pci_address: '17:00.0', mig_devices: '{{ loop }}'}",
            "refers to itself",
        ),
        (
            "{pci_address: !vault '$ANSIBLE_VAULT;1.1', mig_devices: {}}",
            "from a vault",
        ),
        (
            "{pci_address: '17:00.0', virtual_functions: }",
            "empty `virtual_functions`",
        ),
        (
            "{pci_address: '17:00.0', virtual_functions: [{index: 0}]}",
            "has no `mdev_type`",
        ),
        (
            "{pci_address: '17:00.0', mig_devices: {1g.10gb: }}",
            "card 1 of host/in.yaml is left out",
        ),
        (
            "{pci_address: '17:00.0', mig_devices: {}}\n  - {pci_address: '17:00.0', virtual_functions: []}",
            "listed twice",
        ),
    ] {
        let yaml = format!(
            "loop: ['{{{{ loop }}}}', '{{{{ loop }}}}']\nvgpu_mig_definitions:\n  - {card}\n{valid_card}"
        );
        let output = import_yaml(&host, "ansible", &yaml)
            .exits(2)
            .stderr_has(text)
            .stdout_has(text);
        host.configure(&output.stdout);
        assert_eq!(
            gpu_states(&host.run_json("plan", 0)),
            ["unmanaged", "pending"],
            "{output}"
        );
    }
    for (yaml, text) in [
        ("a: b", "does not set `vgpu_definitions`"),
        ("a: hunter2: b", "in.yaml:1: this is not valid YAML"),
        ("$ANSIBLE_VAULT;1.1;AES256\n31", "ansible-vault view"),
        (&"[".repeat(100_000), "not valid YAML"),
        (&"#".repeat(2 << 20), "larger than 1 MiB"),
    ] {
        let output = import_yaml(&host, "ansible", yaml)
            .exits(2)
            .stderr_has(text);
        assert!(
            output.stdout.is_empty() && !output.stderr.contains("hunter2"),
            "{output}"
        );
    }
    let playbook =
        format!("- hosts: all\n  hosts: gpu\n  vars:\n    vgpu_definitions:\n    {valid_card}");
    let ansible_output = r#"gpu01 | SUCCESS => {"vgpu_definitions": [{"pci_address": "17:00.0", "mig_devices": {}}]}"#;
    import_yaml(&host, "ansible", ansible_output)
        .exits(0)
        .stdout_has("0000:17:00.0");
    import_yaml(&host, "ansible", &playbook)
        .exits(0)
        .stderr_has("in.yaml:2: a key is given twice")
        .stdout_has("0000:65:00.0");
}

/// Deletes vgpuctl's config and stored files, so that another tool seems to have set the host up.
pub fn delete_config_and_state(host: &TestHost) {
    host.delete_copies();
    for dir in ["var/lib/vgpuctl", "etc/vgpuctl"] {
        std::fs::remove_dir_all(host.path(dir)).unwrap();
    }
}

#[test]
fn after_import_host_the_plan_is_empty_and_the_same_devices_return() {
    let first_gpu = |body| definition("17:00.0", body);
    let with_custom_uuid = "virtual_functions = [{ mdev_type = 697, index = 9, uuid = '11111111-1111-4111-8111-111111111111', params.a = 1 }]";
    for (init_arguments, config) in [
        ("", REFERENCE_CONFIG.to_owned()),
        ("--interface vfio", REFERENCE_CONFIG.to_owned()),
        ("--driver 535", REFERENCE_CONFIG.to_owned()),
        (
            "",
            first_gpu(with_custom_uuid)
                + "scheduler = { policy = 'fixed-share', time_slice_ms = 5 }",
        ),
        ("", first_gpu("virtual_functions = []")),
        ("", first_gpu("passthrough = true")),
        (
            "--interface compute",
            first_gpu("mig_devices = { '1c.3g.40gb' = 2, '1g.10gb+me' = 1 }"),
        ),
        (
            "--gpu l40s@17:00.0",
            first_gpu("vgpus = { L40S-24Q = 1, L40S-12Q = 2 }"),
        ),
        (
            "--gpu t4@17:00.0",
            first_gpu("equal_vgpus = 4\nparams.frame_rate_limiter = 0"),
        ),
    ] {
        let host = TestHost::converged(init_arguments, &config);
        let before = host.run_json("status", 0)["gpus"].take();
        delete_config_and_state(&host);
        let imported = host.run_json("import host", 0);
        assert_eq!(problem_codes(&imported), [""; 0]);
        host.configure(imported["config"].as_str().unwrap());
        host.run_ok("plan --check");
        host.run_ok("apply");
        host.run_ok("sim reboot");
        host.run_ok("apply");
        assert_eq!(host.run_json("status", 0)["gpus"], before, "{imported:#}");
    }
}

#[test]
fn import_host_says_what_is_only_defined_and_what_it_cannot_see() {
    let host = TestHost::with_reference_layout();
    delete_config_and_state(&host);
    host.run_ok("sim reboot");
    host.configure(
        &host
            .run_ok("import host")
            .stderr_has("is not as its mdevctl definitions say")
            .stdout,
    );
    host.run_ok("apply");
    assert_eq!(listed_vgpus(&host), reference_mdevs());

    host.run_ok("sim fault hang query --gpu 17:00.0");
    host.run("import host")
        .exits(2)
        .stderr_has("0000:17:00.0 is left out")
        .stdout_has("0000:65:00.0");
    assert_eq!(
        TestHost::simulated("").run_json("import host", 0)["config"],
        json!("")
    );
}
