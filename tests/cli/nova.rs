//! `inventory` and `nova config`.

use serde_json::json;

use crate::harness::{Host, SLICED_GPU, codes, definition, retyped};

fn two_of_one_type(init_arguments: &str, more: &str) -> Host {
    Host::converged(init_arguments, &(definition(SLICED_GPU, "vgpus = { A100D-40C = 2 }") + more))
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
    let host = two_of_one_type("", "");
    assert_eq!(host.json("status", 0)["gpus"][1]["vfs"], 20);
    let provider = json!({"traits": [], "inventories": {"CUSTOM_NVIDIA_697":
        {"total": 1, "reserved": 0, "min_unit": 1, "max_unit": 1, "step_size": 1, "allocation_ratio": 1.0}}});
    assert_eq!(
        host.json("inventory", 0)["providers"],
        json!({"gpu01_pci_0000_65_00_4": provider, "gpu01_pci_0000_65_00_5": provider})
    );
    host.ok("nova config").prints("\ndevice_addresses = 0000:65:00.4,0000:65:00.5\n");
}

/// Older releases ignore `mdev_class` when one type alone is enabled (Launchpad bug 1943934).
#[test]
fn a_lone_type_gets_a_companion_where_nova_needs_one() {
    let alone = "\
[devices]
enabled_mdev_types = nvidia-697

[mdev_nvidia-697]
device_addresses = 0000:65:00.4,0000:65:00.5
mdev_class = CUSTOM_NVIDIA_697
";
    let accompanied = "\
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
        ("", "", accompanied),
        ("", "--nova-release 28", accompanied),
        ("", "--nova-release 2023.2", accompanied),
        ("", "--nova-release 29", alone),
        ("", "--nova-release 2024.1", alone),
        ("[nova]\nrelease = \"2024.1\"", "", alone),
        ("[nova]\nrelease = \"2024.1\"", "--nova-release 28", accompanied),
    ] {
        let printed = two_of_one_type("", table).ok(&format!("nova config {flag}")).stdout;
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
        let host = two_of_one_type("--hostname box", table);
        host.ok(&format!("inventory {flag}")).prints(&format!("\n{node}_pci_0000_65_00_4 "));
    }
}

#[test]
fn only_what_exists_is_reported() {
    let host = Host::reference();
    let before = host.ok("inventory").stdout;
    host.configure(&retyped("nvidia-694"));
    assert_eq!(host.ok("inventory").stdout, before);

    host.ok("sim reboot");
    assert_eq!(host.ok("inventory --json").says("do not exist now").json()["providers"], json!({}));
    assert_eq!(host.ok("nova config").says("do not exist now").stdout, "");
}

#[test]
fn under_vendor_vfio_the_gpu_is_the_provider_and_has_one_type() {
    let host = two_of_one_type("--interface vfio", "");
    let providers = host.json("inventory", 0)["providers"].take();
    assert_eq!(providers["gpu01_0000:65:00.0"]["inventories"]["CUSTOM_NVIDIA_697"]["total"], 2);
    assert_eq!(codes(&host.json("nova config", 1)), ["nova-unsupported"]);

    let mixed = Host::converged("--interface vfio", crate::harness::REFERENCE);
    assert_eq!(codes(&mixed.json("inventory", 2)), ["nova-mixed-types"]);
}
