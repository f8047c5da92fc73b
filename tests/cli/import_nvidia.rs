//! Tests of `import mig-parted` and `import vgpu-device-manager`.

use serde_json::{Value, json};

use crate::harness::{CommandOutput, TestHost, array_items, definition, field_of_each, gpu_states};
use crate::import::{delete_config_and_state, import_yaml};

const MIG_HALVES_YAML: &str = "version: v1
mig-configs:
  halves:
    - devices: all
      mig-enabled: true
      mig-devices: {3g.40gb: 2}
";
const MIG_DISABLED_YAML: &str =
    "version: v1\nmig-configs:\n  whole:\n    - {devices: all, mig-enabled: false}\n";

fn indented(text: &str, spaces: usize) -> String {
    text.lines()
        .map(|line| format!("{}{line}\n", " ".repeat(spaces)))
        .collect()
}

fn config_map(name: &str, file: &str) -> String {
    format!(
        "apiVersion: v1\nkind: ConfigMap\nmetadata:\n  name: {name}\ndata:\n  config.yaml: |\n{}",
        indented(file, 4)
    )
}

/// Applies what an import has printed, and returns the GPUs of `status`.
fn apply_imported(host: &TestHost, imported: CommandOutput) -> Value {
    host.configure(&imported.exits(0).stdout);
    host.run_ok("apply");
    host.run_json("status", 0)["gpus"].take()
}

#[test]
fn a_config_imports_the_same_however_it_is_wrapped() {
    let host = TestHost::simulated("--interface compute");
    let unwrapped = import_yaml(&host, "mig-parted", MIG_HALVES_YAML)
        .exits(0)
        .stdout_has("\"3g.40gb\" = 2")
        .stdout;
    let map = config_map("mig-configs", MIG_HALVES_YAML);
    let stale = json!({"data": {"config.yaml": MIG_HALVES_YAML.replace(": 2", ": 1")}}).to_string();
    let values = format!(
        "migManager:\n  config:\n    data:\n      config.yaml: |-\n{}",
        indented(MIG_HALVES_YAML, 8)
    );
    let template = format!(
        "{{{{- if .Values.enabled }}}}\n{}{{{{- end }}}}\n",
        config_map(
            "{{ .Release.Name }}-mig\n  labels:\n    {{- include \"labels\" . | nindent 4 }}",
            MIG_HALVES_YAML
        )
    );
    for wrapped in [
        map.clone(),
        format!(
            "---\nkind: DaemonSet\nvolumes: [{{name: mig-configs}}]\n---\n{map}---\n{map}---\n"
        ),
        format!("kind: List\nitems:\n-\n{}", indented(&map, 2)),
        json!({"metadata": {"annotations": {"last-applied": stale}}, "data": {"mig.yml": MIG_HALVES_YAML}})
            .to_string(),
        format!(
            "kind: Application\nspec:\n  helm:\n    values: |\n{}",
            indented(&values, 6)
        ),
        values,
        template,
        format!("```yaml\n{}```\n", map.replace("  ", "\u{a0} ")),
        MIG_HALVES_YAML
            .replace("- ", "\u{2013} ")
            .replace("3g.40gb", "\u{201c}3g.40gb\u{201d}")
            .replace("-e", "\u{2013}e"),
    ] {
        assert_eq!(
            import_yaml(&host, "mig-parted", &wrapped).exits(0).stdout,
            unwrapped,
            "{wrapped}"
        );
    }
}

#[test]
fn a_wrapped_config_that_is_ambiguous_is_refused() {
    let host = TestHost::simulated("--interface compute");
    let map = config_map("{{ .Release.Name }}-mig", MIG_HALVES_YAML);
    let conflicting = config_map("a", MIG_HALVES_YAML)
        + "---\n"
        + &config_map("b", &MIG_HALVES_YAML.replace(": 2", ": 1"));
    for (yaml, cause) in [
        (
            map.replace(": 2", ": {{ .Values.count }} "),
            "helm template",
        ),
        (
            map.clone() + "{{ toYaml .Values.more | indent 8 }}\n",
            "helm template",
        ),
        (
            format!("{{{{- if .Values.mig }}}}\n{MIG_HALVES_YAML}{{{{- end }}}}\n"),
            "helm template",
        ),
        (
            "kind: ConfigMap\ndata: {{ toYaml .Values.data | nindent 2 }}\n".to_owned(),
            "helm template",
        ),
        (MIG_HALVES_YAML.replace("  ", "\t"), "indented with tabs"),
        (conflicting, "2 different configs called \"halves\""),
        (
            config_map("a", &MIG_HALVES_YAML.replace("v1", "v2")),
            "in.yaml (config.yaml) lacks `version: v1`",
        ),
        (
            config_map("a", &MIG_HALVES_YAML.replace('}', "")),
            "in.yaml (config.yaml):",
        ),
        (
            (config_map("a", MIG_HALVES_YAML) + "---\n").repeat(17),
            "more than 16 strings",
        ),
    ] {
        assert_eq!(
            import_yaml(&host, "mig-parted", &yaml)
                .exits(2)
                .stderr_has(cause)
                .stdout,
            ""
        );
    }
    import_yaml(&host, "vgpu-device-manager", MIG_HALVES_YAML)
        .exits(2)
        .stderr_has("`vgpuctl import mig-parted` reads");
}

#[test]
fn a_config_s_name_stays_as_written() {
    let host = TestHost::simulated("--interface compute");
    let name = "it\u{2019}s\u{2013}halves";
    let yaml = MIG_HALVES_YAML.replace("halves", name)
        + "  it's-halves:\n    - {devices: all, mig-enabled: false}\n";
    for yaml in [format!("```\n{yaml}```"), yaml] {
        import_yaml(&host, &format!("mig-parted --name {name}"), &yaml)
            .exits(0)
            .stdout_has("3g.40gb");
    }
}

#[test]
fn all_devices_are_those_with_mig_wherever_the_file_is_imported() {
    let other_host = TestHost::simulated("--gpu l4@17:00.0");
    let host = TestHost::simulated("--interface compute --gpu a100-80gb@17:00.0 --gpu t4@3b:00.0");
    let gpus = apply_imported(
        &host,
        import_yaml(&other_host, "mig-parted", MIG_HALVES_YAML),
    );
    assert_eq!(
        field_of_each(&gpus[0]["mig_instances"], "profile"),
        ["3g.40gb"; 2]
    );
    assert_eq!(field_of_each(&gpus, "state"), ["converged", "unmanaged"]);

    let gpus = apply_imported(
        &host,
        import_yaml(&other_host, "mig-parted", MIG_DISABLED_YAML),
    );
    assert_eq!(gpus[0]["mig_mode"], false);
    assert_eq!(field_of_each(&gpus, "state"), ["converged", "unmanaged"]);

    import_yaml(&host, "mig-parted", &MIG_HALVES_YAML.replace("all", "[1]"))
        .exits(2)
        .stderr_has("0000:3b:00.0 has no MIG");
    assert_eq!(
        import_yaml(
            &host,
            "mig-parted",
            &MIG_DISABLED_YAML.replace("all", "[1]")
        )
        .exits(0)
        .stdout,
        ""
    );
}

#[test]
fn disabling_mig_leaves_time_sliced_vgpus_alone() {
    let host = TestHost::with_reference_layout();
    delete_config_and_state(&host);
    let gpus = apply_imported(
        &host,
        import_yaml(&host, "mig-parted", MIG_DISABLED_YAML).stderr_has("17:00.0 has VFs"),
    );
    assert_eq!(gpus[0]["mig_mode"], false);
    assert_eq!(
        field_of_each(&gpus[1]["vgpus"], "type_name"),
        ["GRID A100D-40C"; 2]
    );
}

#[test]
fn mig_parted_does_not_count_or_take_a_gpu_that_is_passed_through() {
    let host = TestHost::converged(
        "--interface compute",
        &definition("17:00.0", "passthrough = true"),
    );
    let output = import_yaml(&host, "mig-parted", &MIG_HALVES_YAML.replace("all", "[0]"))
        .exits(0)
        .stdout_has("0000:65:00.0");
    assert!(!output.stdout.contains("17:00.0"), "{output}");
    import_yaml(&host, "mig-parted", MIG_HALVES_YAML)
        .exits(0)
        .stdout_has("pci_address = \"0000:17:00.0\"\nunmanaged = true");
}

const SITE_YAML: &str = r#"version: v1
mig-configs:
  off:
    - {devices: all, mig-enabled: false}
  site:
    - {devices: all, mig-enabled: false}
    - device-filter: ["0x20B510DE", "0x20F110DE:0x16C110DE"]
      devices: all
      mig-enabled: true
      mig-devices: {"1g.10gb": 7}
    - devices: [2, 7]
      mig-enabled: true
      mig-devices: {"3g.40gb": 1, "1c.2g.20gb": 2}
    - {device-filter: "0x20B710DE:0x153210DE", devices: all, mig-enabled: true, mig-devices: {4g.24gb: 1}}
"#;

#[test]
fn mig_parted_s_entries_keep_their_order_of_precedence() {
    let host = TestHost::simulated(
        "--interface compute --gpu a100-80gb@17:00.0 --gpu t4@3b:00.0 --gpu a100-80gb@65:00.0 \
         --gpu a100-40gb@81:00.0 --gpu a30@ca:00.0",
    );
    import_yaml(&host, "mig-parted", SITE_YAML)
        .exits(2)
        .stderr_has("choose one of off, site with --name");
    import_yaml(&host, "mig-parted --name sight", SITE_YAML)
        .exits(2)
        .stderr_has("has no list \"sight\"");
    host.write(
        "etc/systemd/system/nvidia-mig-manager.service.d/override.conf",
        "[Service]\nEnvironment=\"MIG_PARTED_SELECTED_CONFIG=site\"\n",
    );
    let gpus = apply_imported(
        &host,
        import_yaml(&host, "mig-parted", SITE_YAML).stderr_has("GPU 7 of entry 3"),
    );
    assert_eq!(
        field_of_each(&gpus, "state"),
        [
            "converged",
            "unmanaged",
            "converged",
            "converged",
            "converged"
        ]
    );
    let counts: Vec<usize> = array_items(&gpus)
        .iter()
        .map(|gpu| array_items(&gpu["mig_instances"]).len())
        .collect();
    assert_eq!(counts, [7, 0, 2, 0, 1]);
}

#[test]
fn an_entry_that_the_tool_would_refuse_takes_the_earlier_ones_with_it() {
    let host = TestHost::simulated("--interface compute");
    for (entry, cause) in [
        (
            "devices: all, mig-enabled: false, mig-devices: {1g.10gb: 1}",
            "although its `mig-enabled` is false",
        ),
        (
            "devices: all, mig-enabled: true, mig-devices: ",
            "has no value",
        ),
        (
            "devices: all, mig-enabled: false, device-filter: ['']",
            "is no device id",
        ),
        (
            "devices: all, mig-enabled: false, device-filter: '0x10DE20B5'",
            "is no device id",
        ),
        (
            "devices: all, mig-enabled: true, mig-devices: {1g.10gb: }",
            "has no count",
        ),
        (
            "devices: [first], mig-enabled: false",
            "list of GPU indexes",
        ),
        ("devices: all, mig-enable: false", "the key `mig-enable`"),
    ] {
        let yaml = format!("{MIG_HALVES_YAML}    - {{{entry}}}\n");
        let output = import_yaml(&host, "mig-parted", &yaml)
            .exits(2)
            .stderr_has(cause)
            .stderr_has("may overrule it");
        assert!(!output.stdout.contains("[[vgpu_definitions]]"), "{output}");
    }
}

fn device_manager_yaml(entries: &[&str]) -> String {
    let entries: String = entries
        .iter()
        .map(|entry| format!("  - {{{entry}}}\n"))
        .collect();
    format!("version: v1\nvgpu-configs:\n  only:\n{entries}")
}

#[test]
fn vgpu_device_manager_s_counts_import_and_apply() {
    let host = TestHost::simulated("--gpu gvt-g@00:02.0 --gpu t4@3b:00.0 --gpu t4@af:00.0");
    let yaml = device_manager_yaml(&[
        "devices: all, vgpu-devices: {T4-4Q: 4}",
        "devices: [1], vgpu-devices: {T4-8Q: 2}",
    ]);
    let gpus = apply_imported(&host, import_yaml(&host, "vgpu-device-manager", &yaml));
    assert_eq!(
        field_of_each(&gpus, "state"),
        ["unmanaged", "converged", "converged"]
    );
    assert_eq!(
        field_of_each(&gpus[1]["vgpus"], "type_name"),
        ["GRID T4-4Q"; 4]
    );
    assert_eq!(
        field_of_each(&gpus[2]["vgpus"], "type_name"),
        ["GRID T4-8Q"; 2]
    );
}

#[test]
fn cards_that_share_a_device_id_each_get_their_own_entry() {
    let yaml = device_manager_yaml(&[
        "device-filter: '0x25B610DE', devices: all, vgpu-devices: {A16-4Q: 1}",
        "device-filter: '0x25B610DE', devices: all, vgpu-devices: {A2-8Q: 2}",
        "device-filter: '0x25B610DE', devices: all, vgpu-devices: {A16-16Q: 1}",
    ]);
    let host = TestHost::simulated("--gpu a16@17:00.0 --gpu a2@65:00.0");
    let gpus = apply_imported(
        &host,
        import_yaml(&TestHost::simulated(""), "vgpu-device-manager", &yaml),
    );
    assert_eq!(
        field_of_each(&gpus[0]["vgpus"], "type_name"),
        ["NVIDIA A16-16Q"]
    );
    assert_eq!(
        field_of_each(&gpus[1]["vgpus"], "type_name"),
        ["NVIDIA A2-8Q"; 2]
    );
}

#[test]
fn a_type_s_name_may_end_in_the_attribute_of_its_mig_profile() {
    let host = TestHost::simulated("--interface vfio --gpu rtx-pro-6000@17:00.0");
    let yaml = device_manager_yaml(&["devices: all, vgpu-devices: {DC-1-12QGFX: 3}"]);
    let gpus = apply_imported(&host, import_yaml(&host, "vgpu-device-manager", &yaml));
    assert_eq!(
        field_of_each(&gpus[0]["vgpus"], "type_name"),
        ["NVIDIA RTX Pro 6000 Blackwell DC-1-12Q"; 3]
    );
    assert_eq!(
        field_of_each(&gpus[0]["mig_instances"], "profile"),
        ["1g.24gb+gfx"; 2]
    );
    for invalid_type in ["DC-1-12QME", "DC-12QGFX"] {
        host.configure(&definition(
            "17:00.0",
            &format!("vgpus = {{ {invalid_type} = 1 }}"),
        ));
        assert_eq!(gpu_states(&host.run_json("plan", 2)), ["invalid"]);
    }
}
