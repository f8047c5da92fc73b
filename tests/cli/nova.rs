//! Tests of what `inventory` and `nova` print, and of what `[nova]` refuses. The tests in
//! `tests/nova` give the output to a real Nova.

use serde_json::json;

use crate::harness::{
    REFERENCE_CONFIG, SLICED_GPU, TestHost, definition, problem_codes, reference_with_sliced_type,
};

fn host_with_two_vgpus(init_arguments: &str, extra_config: &str) -> TestHost {
    TestHost::converged(
        init_arguments,
        &(definition(SLICED_GPU, "vgpus = { A100D-40C = 2 }") + extra_config),
    )
}

#[test]
fn the_reference_layout_gives_six_providers_and_a_section_for_each_type() {
    let host = TestHost::with_reference_layout();
    assert_eq!(
        host.run_ok("inventory").stdout,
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
    assert_eq!(host.run_ok("nova config").stdout, conf);
    assert_eq!(host.run_json("nova config", 0)["nova_conf"], conf);
}

/// Nova counts each VF that it is told of as room for a vGPU (Launchpad bug 2041519).
#[test]
fn only_vfs_that_have_a_vgpu_are_offered() {
    let host = host_with_two_vgpus("", "");
    assert_eq!(host.run_json("status", 0)["gpus"][1]["vfs"], 20);
    let provider = json!({"traits": [], "inventories": {"CUSTOM_NVIDIA_697":
        {"total": 1, "reserved": 0, "min_unit": 1, "max_unit": 1, "step_size": 1, "allocation_ratio": 1.0}}});
    assert_eq!(
        host.run_json("inventory", 0)["providers"],
        json!({"gpu01_pci_0000_65_00_4": provider, "gpu01_pci_0000_65_00_5": provider})
    );
    host.run_ok("nova config")
        .stdout_has("\ndevice_addresses = 0000:65:00.4,0000:65:00.5\n");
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
            .run_ok(&format!("nova config {flag}"))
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
        host.run_ok(&format!("inventory {flag}"))
            .stdout_has(&format!("\n{node}_pci_0000_65_00_4 "));
    }
}

#[test]
fn only_what_exists_is_reported() {
    let host = TestHost::with_reference_layout();
    let before = host.run_ok("inventory").stdout;
    host.configure(&reference_with_sliced_type("nvidia-694"));
    assert_eq!(host.run_ok("inventory").stdout, before);

    host.run_ok("sim reboot");
    assert_eq!(
        host.run_ok("inventory --json")
            .stderr_has("do not exist now")
            .json()["providers"],
        json!({})
    );
    assert_eq!(
        host.run("nova config")
            .exits(1)
            .stderr_has("do not exist now")
            .stdout,
        ""
    );
}

#[test]
fn under_vendor_vfio_the_gpu_is_the_provider_and_has_one_type() {
    let host = host_with_two_vgpus("--interface vfio", "");
    let providers = host.run_json("inventory", 0)["providers"].take();
    assert_eq!(
        providers["gpu01_0000:65:00.0"]["inventories"]["CUSTOM_NVIDIA_697"]["total"],
        2
    );
    host.run_ok("nova config").stdout_has(
        "\n[pci]\nreport_in_placement = true\ndevice_spec = {\"address\":\"0000:65:00.4\"",
    );
    let controller = host
        .run_ok("nova config --controller")
        .stdout_has("\nalias = ")
        .stdout_has("pci_in_placement = true");
    assert!(!controller.stdout.contains("device_spec"));
    assert_eq!(
        problem_codes(&host.run_json("nova config --nova-release 30", 2)),
        ["nova-unsupported"]
    );

    let mixed = TestHost::converged("--interface vfio", REFERENCE_CONFIG);
    assert_eq!(
        problem_codes(&mixed.run_json("inventory", 2)),
        ["nova-mixed-types"]
    );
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
        host.run_ok("nova provider-config")
            .stdout_has(&format!("name: \"{node}_pci_0000_65_00_4\"\n"));
    }
}

#[test]
fn planned_output_is_what_an_apply_then_gives() {
    let t4 = definition("3b:00.0", "vgpus = { T4-4Q = 2 }");
    let sliced = definition(SLICED_GPU, "equal_vgpus = 4");
    for (init_arguments, config) in [
        ("", REFERENCE_CONFIG),
        ("--driver 535", &sliced),
        ("--gpu t4@3b:00.0", &t4),
        ("--interface vfio", &sliced),
    ] {
        let host = TestHost::simulated(init_arguments);
        host.configure(config);
        let outputs = |flag| {
            [
                "inventory",
                "nova config",
                "nova provider-config",
                "nova flavors",
            ]
            .map(|verb| host.run_ok(&format!("{verb} {flag}")).stdout)
        };
        let before = outputs("");
        let planned = outputs("--planned");
        host.run_ok("apply");
        assert!(
            planned == outputs("") && planned != before,
            "{init_arguments}: {planned:#?}"
        );
    }
}

#[test]
fn planned_output_ignores_a_blocking_guest_but_not_an_invalid_config() {
    let host = TestHost::with_reference_layout();
    host.run_ok("sim start-guest render-1 --vgpu 0000:65:00.4");
    host.configure(&reference_with_sliced_type("nvidia-694"));
    host.run_ok("nova config --planned")
        .stdout_has("[mdev_nvidia-694]");
    host.configure(&reference_with_sliced_type("nvidia-6940"));
    host.run("nova config --planned")
        .exits(2)
        .stderr_has("nvidia-6940");
    host.run_ok("nova config").stdout_has("[mdev_nvidia-697]");

    let host_with_old_driver = TestHost::simulated("--driver 535");
    host_with_old_driver.configure(REFERENCE_CONFIG);
    host_with_old_driver
        .run_ok("nova provider-config --planned")
        .stderr_has("only while MIG mode is on");
}

#[test]
fn with_a_nova_table_a_layout_that_nova_cannot_honour_is_refused() {
    let t4 = |body| definition("3b:00.0", body);
    let sliced = definition(SLICED_GPU, "equal_vgpus = 2");
    for (init_arguments, config, table, status, code) in [
        (
            "--interface vfio",
            REFERENCE_CONFIG.to_owned(),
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
        let host = TestHost::simulated(init_arguments);
        host.configure(&config);
        assert_eq!(problem_codes(&host.run_json("validate", 0)), [""; 0]);
        host.configure(&format!("{config}[nova]\n{table}"));
        let report = host.run_json("validate", status);
        assert!(
            problem_codes(&report) == [code]
                && report["problems"][0]["places"][0]["line"].is_number(),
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
        host.run_ok("nova flavors").stdout,
        "openstack flavor create --ram 4096 --vcpus 8 --disk 40 --property 'a=1' --property 'b=x y' \
         --property 'resources:CUSTOM_NVIDIA_697=1' vgpu.a100d-40c\n"
    );
    host.write(
        "etc/vgpuctl/config.d/more.toml",
        "[[nova.flavors]]\ntype = 697",
    );
    host.run("nova flavors")
        .exits(2)
        .stderr_has("two flavors would be called \"vgpu.a100d-40c\"");
}
