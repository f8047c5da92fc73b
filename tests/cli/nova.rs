//! Tests of what `inventory` and `nova` print, and of what `[nova]` refuses. The tests in
//! `tests/nova` give the output to a real Nova.

use serde_json::json;

use crate::harness::{Host, REFERENCE, SLICED_GPU, codes, definition, retyped};

fn host_with_two_vgpus(init_arguments: &str, extra_config: &str) -> Host {
    Host::converged(
        init_arguments,
        &(definition(SLICED_GPU, "vgpus = { A100D-40C = 2 }") + extra_config),
    )
}

#[test]
fn the_reference_layout_gives_six_providers_and_a_section_for_each_type() {
    let host = Host::reference();
    assert_eq!(
        host.ok("inventory").stdout,
        "\
PROVIDER                RESOURCE CLASS     TOTAL
gpu01_pci_0000_17_00_4  CUSTOM_NVIDIA_700  1
gpu01_pci_0000_17_00_5  CUSTOM_NVIDIA_700  1
gpu01_pci_0000_17_00_6  CUSTOM_NVIDIA_700  1
gpu01_pci_0000_17_00_7  CUSTOM_NVIDIA_699  1
gpu01_pci_0000_65_00_4  CUSTOM_NVIDIA_697  1
gpu01_pci_0000_65_00_5  CUSTOM_NVIDIA_697  1
"
    );
    let conf = "\
[devices]
enabled_mdev_types = nvidia-697,nvidia-699,nvidia-700

[mdev_nvidia-697]
device_addresses = 0000:65:00.4,0000:65:00.5
mdev_class = CUSTOM_NVIDIA_697

[mdev_nvidia-699]
device_addresses = 0000:17:00.7
mdev_class = CUSTOM_NVIDIA_699

[mdev_nvidia-700]
device_addresses = 0000:17:00.4,0000:17:00.5,0000:17:00.6
mdev_class = CUSTOM_NVIDIA_700
";
    assert_eq!(host.ok("nova config").stdout, conf);
    assert_eq!(host.json("nova config", 0)["nova_conf"], conf);
}

/// Nova counts each VF that it is told of as room for a vGPU (Launchpad bug 2041519).
#[test]
fn only_vfs_that_have_a_vgpu_are_offered() {
    let host = host_with_two_vgpus("", "");
    assert_eq!(host.json("status", 0)["gpus"][1]["vfs"], 20);
    let provider = json!({"traits": [], "inventories": {"CUSTOM_NVIDIA_697":
        {"total": 1, "reserved": 0, "min_unit": 1, "max_unit": 1, "step_size": 1, "allocation_ratio": 1.0}}});
    assert_eq!(
        host.json("inventory", 0)["providers"],
        json!({"gpu01_pci_0000_65_00_4": provider, "gpu01_pci_0000_65_00_5": provider})
    );
    host.ok("nova config")
        .prints("\ndevice_addresses = 0000:65:00.4,0000:65:00.5\n");
}

/// Older releases ignore `mdev_class` when one type alone is enabled (Launchpad bug 1943934).
#[test]
fn a_single_type_gets_a_placeholder_type_where_nova_needs_one() {
    let one_type_conf = "\
[devices]
enabled_mdev_types = nvidia-697

[mdev_nvidia-697]
device_addresses = 0000:65:00.4,0000:65:00.5
mdev_class = CUSTOM_NVIDIA_697
";
    let conf_with_placeholder = "\
[devices]
enabled_mdev_types = nvidia-697,vgpuctl-unused

[mdev_nvidia-697]
device_addresses = 0000:65:00.4,0000:65:00.5
mdev_class = CUSTOM_NVIDIA_697

# Before release 29, Nova reads these sections only if more than one type is enabled.
[mdev_vgpuctl-unused]
device_addresses = ffff:ff:1f.7
";
    for (table, flag, expected) in [
        ("", "", conf_with_placeholder),
        ("", "--nova-release 28", conf_with_placeholder),
        ("", "--nova-release 2023.2", conf_with_placeholder),
        ("", "--nova-release 29", one_type_conf),
        ("", "--nova-release 2024.1", one_type_conf),
        ("[nova]\nrelease = \"2024.1\"", "", one_type_conf),
        (
            "[nova]\nrelease = \"2024.1\"",
            "--nova-release 28",
            conf_with_placeholder,
        ),
    ] {
        let printed = host_with_two_vgpus("", table)
            .ok(&format!("nova config {flag}"))
            .stdout;
        assert_eq!(printed, expected, "{table} {flag}");
    }
}

#[test]
fn the_node_is_the_flag_s_or_the_config_s_or_the_host_s_name() {
    for (table, flag, node) in [
        ("", "", "box"),
        ("[nova]\nnode = \"set\"", "", "set"),
        ("[nova]\nnode = \"set\"", "--node cli", "cli"),
    ] {
        let host = host_with_two_vgpus("--hostname box", table);
        host.ok(&format!("inventory {flag}"))
            .prints(&format!("\n{node}_pci_0000_65_00_4 "));
    }
}

#[test]
fn only_what_exists_is_reported() {
    let host = Host::reference();
    let before = host.ok("inventory").stdout;
    host.configure(&retyped("nvidia-694"));
    assert_eq!(host.ok("inventory").stdout, before);

    host.ok("sim reboot");
    assert_eq!(
        host.ok("inventory --json").says("do not exist now").json()["providers"],
        json!({})
    );
    assert_eq!(
        host.run("nova config")
            .exits(1)
            .says("do not exist now")
            .stdout,
        ""
    );
}

#[test]
fn under_vendor_vfio_the_gpu_is_the_provider_and_has_one_type() {
    let host = host_with_two_vgpus("--interface vfio", "");
    let providers = host.json("inventory", 0)["providers"].take();
    assert_eq!(
        providers["gpu01_0000:65:00.0"]["inventories"]["CUSTOM_NVIDIA_697"]["total"],
        2
    );
    host.ok("nova config")
        .prints("\n[pci]\nreport_in_placement = true\ndevice_spec = {\"address\":\"0000:65:00.4\"");
    let controller = host
        .ok("nova config --controller")
        .prints("\nalias = ")
        .prints("pci_in_placement = true");
    assert!(!controller.stdout.contains("device_spec"));
    assert_eq!(
        codes(&host.json("nova config --nova-release 30", 2)),
        ["nova-unsupported"]
    );

    let mixed = Host::converged("--interface vfio", REFERENCE);
    assert_eq!(codes(&mixed.json("inventory", 2)), ["nova-mixed-types"]);
}

#[test]
fn a_short_host_name_is_completed_as_libvirt_would() {
    let host = host_with_two_vgpus("--hostname box", "");
    for (hosts, node) in [
        ("127.0.0.1 localhost box", "box"),
        (
            "# 1 a box\n::1 lo\n10.0.0.7\tbox.example.org BOX # us",
            "box.example.org",
        ),
    ] {
        host.write("etc/hosts", hosts);
        host.ok("nova provider-config")
            .prints(&format!("name: \"{node}_pci_0000_65_00_4\"\n"));
    }
}

#[test]
fn planned_output_is_what_an_apply_then_gives() {
    let t4 = definition("3b:00.0", "vgpus = { T4-4Q = 2 }");
    let sliced = definition(SLICED_GPU, "equal_vgpus = 4");
    for (init_arguments, config) in [
        ("", REFERENCE),
        ("--driver 535", &sliced),
        ("--gpu t4@3b:00.0", &t4),
        ("--interface vfio", &sliced),
    ] {
        let host = Host::simulated(init_arguments);
        host.configure(config);
        let outputs = |flag| {
            [
                "inventory",
                "nova config",
                "nova provider-config",
                "nova flavors",
            ]
            .map(|verb| host.ok(&format!("{verb} {flag}")).stdout)
        };
        let before = outputs("");
        let planned = outputs("--planned");
        host.ok("apply");
        assert!(
            planned == outputs("") && planned != before,
            "{init_arguments}: {planned:#?}"
        );
    }
}

#[test]
fn planned_output_ignores_a_blocking_guest_but_not_an_invalid_config() {
    let host = Host::reference();
    host.ok("sim start-guest render-1 --vgpu 0000:65:00.4");
    host.configure(&retyped("nvidia-694"));
    host.ok("nova config --planned").prints("[mdev_nvidia-694]");
    host.configure(&retyped("nvidia-6940"));
    host.run("nova config --planned")
        .exits(2)
        .says("nvidia-6940");
    host.ok("nova config").prints("[mdev_nvidia-697]");

    let host_with_old_driver = Host::simulated("--driver 535");
    host_with_old_driver.configure(REFERENCE);
    host_with_old_driver
        .ok("nova provider-config --planned")
        .says("only while MIG mode is on");
}

#[test]
fn with_a_nova_table_a_layout_that_nova_cannot_honour_is_refused() {
    let t4 = |body| definition("3b:00.0", body);
    let sliced = definition(SLICED_GPU, "equal_vgpus = 2");
    for (init_arguments, config, table, status, code) in [
        (
            "--interface vfio",
            REFERENCE.to_owned(),
            "",
            2,
            "nova-mixed-types",
        ),
        (
            "--interface vfio",
            sliced.clone(),
            "release = 'dalmatian'",
            2,
            "nova-unsupported",
        ),
        (
            "--gpu a40@10000:01:00.0",
            definition("10000:01:00.0", "equal_vgpus = 2"),
            "",
            2,
            "nova-unsupported",
        ),
        (
            "--gpu t4@3b:00.0",
            t4("vgpus = { T4-2Q = 4, T4-2B = 4 }"),
            "",
            2,
            "nova-mixed-types",
        ),
        (
            "--gpu t4@3b:00.0",
            t4("vgpus = { T4-4Q = 3 }"),
            "",
            0,
            "nova-overfills",
        ),
        ("", sliced, "classes.A100D-40X = 'VGPU'", 0, "unknown-type"),
    ] {
        let host = Host::simulated(init_arguments);
        host.configure(&config);
        assert_eq!(codes(&host.json("validate", 0)), [""; 0]);
        host.configure(&format!("{config}[nova]\n{table}"));
        let report = host.json("validate", status);
        assert!(
            codes(&report) == [code] && report["problems"][0]["places"][0]["line"].is_number(),
            "{report:#}"
        );
        host.run("apply").exits(status);
    }
}

#[test]
fn a_flavor_has_the_sizes_of_its_entry_or_else_the_defaults() {
    let tables = "[nova.flavor_defaults]\nram = 4096\nextra_specs = { a = 1, b = 2 }\n\
                  [[nova.flavors]]\ntype = 'A100D-40C'\nvcpus = 8\nextra_specs.b = 'x y'\n";
    let host = host_with_two_vgpus("", tables);
    assert_eq!(
        host.ok("nova flavors").stdout,
        "openstack flavor create --ram 4096 --vcpus 8 --disk 40 --property 'a=1' --property 'b=x y' \
         --property 'resources:CUSTOM_NVIDIA_697=1' vgpu.a100d-40c\n"
    );
    host.write(
        "etc/vgpuctl/config.d/more.toml",
        "[[nova.flavors]]\ntype = 697",
    );
    host.run("nova flavors")
        .exits(2)
        .says("two flavors would be called \"vgpu.a100d-40c\"");
}
