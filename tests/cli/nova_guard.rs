//! Tests that no file that vgpuctl writes stops nova-compute, or loses what the operator had.

use crate::harness::{REFERENCE_CONFIG, SLICED_GPU, TestHost, definition, problem_codes};
use crate::nova_files::{
    NOVA_CONF_FILE, PROVIDER_CONFIG_FILE, nova_restart_count, read_host_file, with_nova_table,
};
use crate::running::DaemonProcess;

const OPERATOR_CONF: &str = "etc/nova/nova.conf";

#[test]
fn somebody_else_s_file_is_never_replaced() {
    let host = TestHost::with_reference_layout();
    host.write(NOVA_CONF_FILE, "[database]\nconnection = x\n");
    host.configure(&with_nova_table(REFERENCE_CONFIG));
    for verb in ["validate", "apply"] {
        assert_eq!(
            problem_codes(&host.run_json(verb, 2)),
            ["nova-file-foreign"]
        );
    }
    assert_eq!(
        (
            read_host_file(&host, NOVA_CONF_FILE).as_str(),
            host.path(PROVIDER_CONFIG_FILE).exists()
        ),
        ("[database]\nconnection = x\n", false)
    );
    host.write(NOVA_CONF_FILE, host.run_ok("nova config").stdout);
    host.run_ok("apply");
}

#[test]
fn a_class_does_not_change_under_a_guest() {
    let host = TestHost::with_reference_layout();
    host.run_ok("sim start-guest render-1 --vgpu 0000:65:00.4");
    host.write(
        "etc/nova/nova.conf",
        "[devices]\nenabled_mdev_types = nvidia-697\n[mdev_nvidia-697]\ndevice_addresses = 0000:65:00.4",
    );
    host.configure(&with_nova_table(REFERENCE_CONFIG));
    host.run("apply")
        .exits(3)
        .stderr_has("guest render-1 has it")
        .stderr_has("\"nvidia-697\" = \"VGPU\"");
    assert!(!host.path(NOVA_CONF_FILE).exists());
    host.configure(&(with_nova_table(REFERENCE_CONFIG) + "classes.nvidia-697 = 'VGPU'"));
    host.run_ok("apply");

    host.configure(&with_nova_table(REFERENCE_CONFIG));
    host.run("plan")
        .exits(3)
        .stdout_has("would go from the class VGPU to CUSTOM_NVIDIA_697");
    host.configure(&(with_nova_table(REFERENCE_CONFIG) + "[daemon]\nsettle = 0"));
    let daemon = DaemonProcess::start(&host, "", "would stop nova-compute");
    host.run_ok("sim delete-guest render-1");
    daemon.wait_for_log("does not tell Nova by itself");
    assert_eq!(nova_restart_count(&host), 1);
    host.run_ok("apply");
    daemon.wait_for_log("`on_change` has succeeded");
    assert!(read_host_file(&host, NOVA_CONF_FILE).contains("CUSTOM_NVIDIA_697"));
}

fn two_equal_vgpus() -> String {
    definition(SLICED_GPU, "equal_vgpus = 2")
}

#[test]
fn a_guest_s_class_that_is_uncertain_has_to_be_named() {
    let one_type_conf = "[devices]\nenabled_mdev_types = nvidia-697\n[mdev_nvidia-697]\n\
                device_addresses = 0000:65:00.4\nmdev_class = CUSTOM_NVIDIA_697";
    for (operator_conf, text, fix) in [
        ("", "one that is not known", "classes.697 = 'VGPU'"),
        (one_type_conf, "name the `release`", "release = 29"),
    ] {
        let host = TestHost::converged("", &two_equal_vgpus());
        host.run_ok("sim start-guest render-1 --vgpu 0000:65:00.4");
        host.write(OPERATOR_CONF, operator_conf);
        host.configure(&with_nova_table(&two_equal_vgpus()));
        host.run("apply").exits(3).stderr_has(text);
        host.configure(&(with_nova_table(&two_equal_vgpus()) + fix));
        host.run_ok("apply");

        // A hard reboot undefines the domain for a moment.
        host.run_ok("sim delete-guest render-1");
        host.configure(&(with_nova_table(&two_equal_vgpus()) + "classes.697 = 'CUSTOM_NEW'"));
        host.run("apply")
            .exits(3)
            .stderr_has("has not been idle for long");
    }
}

#[test]
fn report_in_placement_is_never_turned_off_and_a_refused_config_changes_no_file() {
    let host = TestHost::converged("--interface vfio", &with_nova_table(&two_equal_vgpus()));
    let before = read_host_file(&host, NOVA_CONF_FILE);
    host.configure(&(with_nova_table(&two_equal_vgpus()) + "release = 29"));
    assert_eq!(host.run_json("plan", 2)["files"], serde_json::json!([]));
    host.run("apply").exits(2);
    assert_eq!(
        (
            read_host_file(&host, NOVA_CONF_FILE),
            nova_restart_count(&host)
        ),
        (before.clone(), 1)
    );

    host.configure(&with_nova_table(&definition(SLICED_GPU, "vgpus = {}")));
    host.run_ok("apply");
    assert!(read_host_file(&host, NOVA_CONF_FILE).ends_with("\nreport_in_placement = true\n"));

    let hand_configured_host =
        TestHost::converged("--interface vfio", &definition(SLICED_GPU, "vgpus = {}"));
    hand_configured_host.write("etc/kolla/nova-compute/nova.conf", before);
    hand_configured_host
        .run_ok("nova config")
        .stdout_has("\nreport_in_placement = true\n");
}

#[test]
fn a_fragment_that_clashes_with_the_operator_s_files_is_not_written() {
    for (init_arguments, path, operator_conf, text) in [
        (
            "--interface vfio",
            OPERATOR_CONF,
            "[pci]\ndevice_spec = {\"devname\": \"eth3\"}",
            "`devname`",
        ),
        (
            "--interface vfio",
            OPERATOR_CONF,
            "[pci]\nalias = {\"name\": \"nvidia-697\"}",
            "given twice",
        ),
        (
            "",
            "etc/nova/nova.conf.d/z.conf",
            "[mdev_vgpuctl-unused]\ndevice_addresses = 0000:65:00.4",
            "listed twice",
        ),
    ] {
        let host = TestHost::simulated(init_arguments);
        host.write(path, operator_conf);
        host.configure(&with_nova_table(&two_equal_vgpus()));
        host.run("apply").exits(2).stderr_has(text);
        assert_eq!(
            (
                host.path(NOVA_CONF_FILE).exists(),
                nova_restart_count(&host)
            ),
            (false, 0)
        );
    }
}

#[test]
fn an_unmanaged_gpu_that_nova_has_is_not_dropped_silently_or_under_a_guest() {
    let host = TestHost::simulated("--gpu a100-80gb@65:00.0 --gpu t4@3b:00.0");
    let uuid = "11111111-1111-1111-1111-111111111111";
    host.run_ok(&format!(
        "sim write /sys/class/mdev_bus/0000:3b:00.0/mdev_supported_types/nvidia-222/create {uuid}"
    ));
    host.run_ok(&format!("sim start-guest desk-1 --vgpu {uuid}"));
    host.write(
        OPERATOR_CONF,
        "[devices]\nenabled_mdev_types = nvidia-222\n[mdev_nvidia-222]\ndevice_addresses = 0000:3b:00.0",
    );
    host.configure(&with_nova_table(&two_equal_vgpus()));
    assert_eq!(
        problem_codes(&host.run_json("apply", 3)),
        ["nova-drops-gpu"]
    );
    host.run_ok("sim delete-guest desk-1");
    assert_eq!(
        problem_codes(&host.run_json("apply", 0)),
        ["nova-drops-gpu"]
    );
}
