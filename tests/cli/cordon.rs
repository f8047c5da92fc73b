//! Tests of `cordon`, `uncordon` and `hostdev`.

use serde_json::json;

use crate::harness::{REFERENCE_CONFIG, SLICED_GPU, TestHost, definition, problem_codes};
use crate::nova_files::{NOVA_CONF_FILE, nova_restart_count, read_host_file, with_nova_table};

fn provider_count(host: &TestHost) -> usize {
    host.run_json("inventory", 0)["providers"]
        .as_object()
        .unwrap()
        .len()
}

#[test]
fn a_cordon_withdraws_from_nova_outlasts_a_reboot_and_touches_no_guest() {
    let host = TestHost::converged("", &with_nova_table(REFERENCE_CONFIG));
    host.run_ok("sim start-guest render-1 --vgpu 0000:17:00.7");
    let uuid = host.run_json("status", 0)["gpus"][0]["vgpus"][3]["uuid"].take();
    let uncordoned_conf = read_host_file(&host, NOVA_CONF_FILE);
    host.run_ok("cordon 17:00.7")
        .stdout_has("provider list --name gpu01_pci_0000_17_00_7 ");
    assert_eq!(
        (
            provider_count(&host),
            nova_restart_count(&host),
            read_host_file(&host, NOVA_CONF_FILE).contains("699")
        ),
        (5, 2, false)
    );
    host.run_ok("cordon 65:00.0");
    host.run_ok("sim reboot");
    host.run_ok("apply");
    let vgpu = host.run_json("status", 0)["gpus"][0]["vgpus"][3].take();
    assert_eq!(
        (provider_count(&host), &vgpu["uuid"], &vgpu["cordoned"]),
        (3, &uuid, &json!(true))
    );
    host.run_ok("status")
        .stdout_has("kept from Nova: 0000:17:00.7");
    assert_eq!(
        problem_codes(&host.run_json("uncordon 65:00.4", 0)),
        ["still-cordoned"]
    );

    host.run_ok("uncordon 17:00.7");
    host.run_ok("uncordon 65:00.0");
    assert_eq!(
        (provider_count(&host), read_host_file(&host, NOVA_CONF_FILE)),
        (6, uncordoned_conf)
    );
    host.run("cordon 99:00.0").exits(2);
    host.assert_no_harm();
}

#[test]
fn without_nova_files_to_write_cordon_lists_all_that_is_still_to_do() {
    for (init_arguments, step_count) in [("", 3), ("--interface vfio", 2)] {
        let host = TestHost::converged(init_arguments, &definition(SLICED_GPU, "equal_vgpus = 2"));
        host.write("etc/nova/nova.conf", host.run_ok("nova config").stdout);
        let to_do = host.run_json("cordon 65:00.4", 0)["to_do"].take();
        assert_eq!(
            (to_do.as_array().unwrap().len(), &to_do[1]),
            (step_count, &json!("restart nova-compute"))
        );
        host.nova_check("")
            .exits(4)
            .stdout_has("0000:65:00.4: it is cordoned");
        host.write("etc/nova/nova.conf", host.run_ok("nova config").stdout);
        host.nova_check("").exits(0);
    }
}

#[test]
fn an_entry_in_the_operator_s_own_file_is_still_to_be_taken_out() {
    let host = TestHost::converged(
        "",
        &with_nova_table(&definition(SLICED_GPU, "equal_vgpus = 2")),
    );
    host.write("etc/nova/nova.conf", host.run_ok("nova config").stdout);
    host.run_ok("cordon 65:00.0")
        .stdout_has("take it out of Nova's other files")
        .stdout_has("nova.conf:5");
}

#[test]
fn a_corrupt_list_of_cordons_is_reported_and_offers_nothing_anew() {
    let host = TestHost::converged("", &with_nova_table(REFERENCE_CONFIG));
    host.run_ok("cordon 65:00.0");
    let before = read_host_file(&host, NOVA_CONF_FILE);
    host.delete_copies();
    host.write("var/lib/vgpuctl/cordons.json", "{");
    for verb in ["apply", "nova config", "cordon 17:00.4"] {
        host.run(verb).exits(1).stderr_has("cordons.json");
    }
    assert_eq!(
        (
            read_host_file(&host, NOVA_CONF_FILE),
            read_host_file(&host, "var/lib/vgpuctl/cordons.json")
        ),
        (before, "{".into())
    );
}

#[test]
fn hostdev_prints_xml_that_claims_the_device() {
    let halves = definition(SLICED_GPU, "equal_vgpus = 2");
    for (init_arguments, config, argument, text) in [
        (
            "",
            &halves,
            "65:00.4",
            "type='mdev' model='vfio-pci' managed='no'",
        ),
        (
            "",
            &halves,
            "18676236-88E2-5B11-90D6-4F9202351BB5",
            "uuid='18676236-88e2-5b11-90d6-4f9202351bb5'",
        ),
        (
            "--interface vfio",
            &halves,
            "65:00.5",
            "bus='0x65' slot='0x00' function='0x5'",
        ),
        (
            "",
            &definition(SLICED_GPU, "passthrough = true"),
            SLICED_GPU,
            "type='pci' managed='no'",
        ),
    ] {
        let host = TestHost::converged(init_arguments, config);
        let xml = host
            .run_ok(&format!("hostdev {argument}"))
            .stdout_has(text)
            .stdout;
        host.write(
            "etc/libvirt/qemu/a.xml",
            format!("<domain><name>desk-1</name><devices>{xml}</devices></domain>"),
        );
        host.run("unmanage 65:00.0 --remove-devices")
            .exits(3)
            .stderr_has("desk-1");
        host.run_ok(&format!("hostdev {argument}"))
            .stderr_has("already used by desk-1");
    }
    let host = TestHost::converged("", &halves);
    host.run("hostdev 65:00.0")
        .exits(2)
        .stderr_has("has several vGPUs");
    host.run("hostdev 65:00.6")
        .exits(2)
        .stderr_has("neither a vGPU");
}
