//! The limits on YAML, and on the configs that the imports make of it.

use super::{MIB, fill_one_mib, join_numbered, run_capped};
use crate::harness::{CommandOutput, TestHost};

const CARD: &str = "{pci_address: '17:00.0', mig_devices: {1g.10gb: 1}}";

fn import(format: &str, yaml: &str) -> CommandOutput {
    assert!(yaml.len() <= MIB);
    let host = TestHost::simulated("");
    host.write("input.yaml", yaml);
    let output = run_capped(&host, &format!("import {format} host/input.yaml"));
    host.configure(&output.stdout);
    host.run_ok("validate --offline");
    output
}

/// Builds YAML documents that are small as text, and beyond a limit once they are read.
pub fn yaml_bombs() -> [String; 4] {
    let level = |n| {
        format!(
            "a{}: &a{} [{}]\n",
            n + 1,
            n + 1,
            format!("*a{n},").repeat(9)
        )
    };
    [
        format!("a0: &a0 [x]\n{}", join_numbered(12, level)),
        format!("a: &a {}\nb: [{}]", "x".repeat(MIB / 2), "*a,".repeat(90)),
        format!("a: {}{}", "[".repeat(65), "]".repeat(65)),
        fill_one_mib("a: [", "1,", "]"),
    ]
}

#[test]
fn yaml_that_grows_too_large_is_refused() {
    for yaml in yaml_bombs() {
        import("ansible", &yaml)
            .exits(2)
            .stderr_has("input.yaml:")
            .stderr_has("with its aliases filled in");
    }
    import("ansible", &fill_one_mib("", "[", ""))
        .exits(2)
        .stderr_has("input.yaml:1");
}

#[test]
fn yaml_within_the_limits_is_read() {
    let list = format!("vgpu_definitions: [{CARD}]\n");
    let shared = format!(
        "{list}a: &a {{b: 1}}\nhosts: [{}]",
        "{<<: *a},".repeat(12_000)
    );
    let dense = format!("{list}a: [{}]", "{a: {}},".repeat(33_000));
    let keys = list.clone() + &join_numbered(49_000, |n| format!("k{n}: 1\n"));
    for yaml in [shared, dense, keys] {
        import("ansible", &yaml).exits(0).stdout_has("1g.10gb");
    }
}

#[test]
fn jinja_that_grows_too_large_is_refused() {
    let long_key = format!(
        "a:\n  ? {}\n  : 1\nb: [{}]\n",
        "k".repeat(MIB / 2),
        "'{{a}}',".repeat(20_000)
    );
    let quotes = format!("v0: '{}'\n", "\\".repeat(MIB / 2));
    let doubled = quotes
        + &join_numbered(14, |n| format!("v{}: ['x{{{{v{n}}}}}']\n", n + 1))
        + "b: '{{v14}}'\n";
    for variables in [long_key, doubled] {
        import("ansible", &(variables + "vgpu_definitions: '{{b}}'"))
            .exits(2)
            .stderr_has("grows too large");
    }
}

#[test]
fn the_cards_of_an_import_are_limited() {
    let card = |n: usize| format!("- {{pci_address: '{n:x}:17:00.0', mig_devices: {{}}}}\n");
    let cards = |count| format!("vgpu_definitions:\n{}", join_numbered(count, card));
    import("ansible", &cards(1024))
        .exits(0)
        .stdout_has("03ff:17:00.0");
    import("ansible", &cards(1025))
        .exits(2)
        .stderr_has("input.yaml lists more than 1024 cards");
}

#[test]
fn an_import_is_never_too_large_to_be_a_config() {
    let vfs = join_numbered(16, |n| {
        format!("{{mdev_type: {}, index: {n}}},", "t".repeat(200))
    });
    let cards = join_numbered(400, |n| {
        format!("- {{pci_address: '{n:x}:17:00.0', virtual_functions: *a}}\n")
    });
    import(
        "ansible",
        &format!("a: &a [{vfs}]\nvgpu_definitions:\n{cards}"),
    )
    .exits(2)
    .stderr_has("more than 768 KiB");

    let keys = join_numbered(4000, |n| format!("  {}{n}: 1\n", "k".repeat(240)));
    let many_unknown_keys =
        format!("vgpu_definitions:\n- pci_address: '17:00.0'\n  mig_devices: {{}}\n{keys}");
    import("ansible", &many_unknown_keys)
        .exits(0)
        .stdout_has("the other notes are too long")
        .stdout_has("0000:17:00.0");
}

#[test]
fn a_config_of_nvidia_s_tools_is_limited() {
    let file =
        |name: &str, entries: &str| format!("version: v1\nmig-configs:\n  ? {name}\n  : {entries}");
    let entries = |count| {
        let entry =
            |n| format!("{{devices: all, device-filter: '0x{n:04x}10DE', mig-enabled: true}},");
        format!("[{}]", join_numbered(count, entry))
    };
    import("mig-parted", &file("a", &entries(1024)))
        .exits(0)
        .stdout_has("10de:03ff");
    let absent = |count| format!("[{{mig-enabled: true, devices: [{}]}}]", "9,".repeat(count));
    import("mig-parted", &file(&"n".repeat(256), &absent(2000)))
        .exits(0)
        .stderr_has("no GPU of that index");
    let wide = format!(
        "[{{devices: all, mig-enabled: true, mig-devices: {}}}]",
        "x".repeat(4096)
    );
    for (yaml, cause) in [
        (
            file("a", &entries(1025)),
            "more than 2048 devices and filters",
        ),
        (
            file("a", &absent(90_000)),
            "more than 2048 devices and filters",
        ),
        (file("a", &wide), "an entry of more than 4096 bytes"),
        (
            file(&"n".repeat(MIB / 2), &absent(2000)),
            "a name of more than 256 bytes",
        ),
        (file(&"n".repeat(MIB / 2), "1"), "has no list"),
    ] {
        import("mig-parted", &yaml).exits(2).stderr_has(cause);
    }
}

#[test]
fn a_template_and_its_embedded_configs_are_limited() {
    let deep = fill_one_mib(
        &format!("a: b: c\n{}x\n", " ".repeat(MIB / 2)),
        "{{a}}\n",
        "",
    );
    import("mig-parted", &deep)
        .exits(2)
        .stderr_has("helm template");
    let embedded =
        serde_json::json!({"a": format!("mig-configs: 1\n{}", yaml_bombs()[0])}).to_string();
    import("mig-parted", &embedded)
        .exits(2)
        .stderr_has("with its aliases filled in");
}
