//! No file that vgpuctl writes may stop nova-compute, or lose what the operator had.

use crate::harness::{Host, REFERENCE, SLICED_GPU, codes, definition};
use crate::nova_files::{CONF, YAML, read, restarts, with_nova};
use crate::running::Daemon;

const OWN: &str = "etc/nova/nova.conf";

#[test]
fn somebody_else_s_file_is_never_replaced() {
    let host = Host::reference();
    host.write(CONF, "[database]\nconnection = x\n");
    host.configure(&with_nova(REFERENCE));
    for verb in ["validate", "apply"] {
        assert_eq!(codes(&host.json(verb, 2)), ["nova-file-foreign"]);
    }
    assert_eq!(
        (read(&host, CONF).as_str(), host.path(YAML).exists()),
        ("[database]\nconnection = x\n", false)
    );
    host.write(CONF, host.ok("nova config").stdout);
    host.ok("apply");
}

#[test]
fn a_class_does_not_change_under_a_guest() {
    let host = Host::reference();
    host.ok("sim start-guest render-1 --vgpu 0000:65:00.4");
    host.write(
        "etc/nova/nova.conf",
        "[devices]\nenabled_mdev_types = nvidia-697\n[mdev_nvidia-697]\ndevice_addresses = 0000:65:00.4",
    );
    host.configure(&with_nova(REFERENCE));
    host.run("apply")
        .exits(3)
        .says("guest render-1 has it")
        .says("\"nvidia-697\" = \"VGPU\"");
    assert!(!host.path(CONF).exists());
    host.configure(&(with_nova(REFERENCE) + "classes.nvidia-697 = 'VGPU'"));
    host.ok("apply");

    host.configure(&with_nova(REFERENCE));
    host.run("plan")
        .exits(3)
        .prints("would go from the class VGPU to CUSTOM_NVIDIA_697");
    host.configure(&(with_nova(REFERENCE) + "[daemon]\nsettle = 0"));
    let daemon = Daemon::start(&host, "", "would stop nova-compute");
    host.ok("sim delete-guest render-1");
    daemon.logs("does not tell Nova unasked");
    assert_eq!(restarts(&host), 1);
    host.ok("apply");
    daemon.logs("`on_change` has succeeded");
    assert!(read(&host, CONF).contains("CUSTOM_NVIDIA_697"));
}

fn halves() -> String {
    definition(SLICED_GPU, "equal_vgpus = 2")
}

#[test]
fn a_guest_s_class_that_is_in_doubt_has_to_be_named() {
    let lone = "[devices]\nenabled_mdev_types = nvidia-697\n[mdev_nvidia-697]\n\
                device_addresses = 0000:65:00.4\nmdev_class = CUSTOM_NVIDIA_697";
    for (own, text, cure) in [
        ("", "one that is not known", "classes.697 = 'VGPU'"),
        (lone, "name the `release`", "release = 29"),
    ] {
        let host = Host::converged("", &halves());
        host.ok("sim start-guest render-1 --vgpu 0000:65:00.4");
        host.write(OWN, own);
        host.configure(&with_nova(&halves()));
        host.run("apply").exits(3).says(text);
        host.configure(&(with_nova(&halves()) + cure));
        host.ok("apply");

        // A hard reboot undefines the domain for a moment.
        host.ok("sim delete-guest render-1");
        host.configure(&(with_nova(&halves()) + "classes.697 = 'CUSTOM_NEW'"));
        host.run("apply")
            .exits(3)
            .says("has not been idle for long");
    }
}

#[test]
fn report_in_placement_is_never_turned_off_and_a_refused_config_changes_no_file() {
    let host = Host::converged("--interface vfio", &with_nova(&halves()));
    let before = read(&host, CONF);
    host.configure(&(with_nova(&halves()) + "release = 29"));
    assert_eq!(host.json("plan", 2)["files"], serde_json::json!([]));
    host.run("apply").exits(2);
    assert_eq!((read(&host, CONF), restarts(&host)), (before.clone(), 1));

    host.configure(&with_nova(&definition(SLICED_GPU, "vgpus = {}")));
    host.ok("apply");
    assert!(read(&host, CONF).ends_with("\nreport_in_placement = true\n"));

    let by_hand = Host::converged("--interface vfio", &definition(SLICED_GPU, "vgpus = {}"));
    by_hand.write("etc/kolla/nova-compute/nova.conf", before);
    by_hand
        .ok("nova config")
        .prints("\nreport_in_placement = true\n");
}

#[test]
fn a_fragment_that_clashes_with_the_operator_s_files_is_not_written() {
    for (init, path, own, text) in [
        (
            "--interface vfio",
            OWN,
            "[pci]\ndevice_spec = {\"devname\": \"eth3\"}",
            "`devname`",
        ),
        (
            "--interface vfio",
            OWN,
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
        let host = Host::simulated(init);
        host.write(path, own);
        host.configure(&with_nova(&halves()));
        host.run("apply").exits(2).says(text);
        assert_eq!((host.path(CONF).exists(), restarts(&host)), (false, 0));
    }
}

#[test]
fn a_gpu_that_nova_has_and_we_do_not_is_not_dropped_in_silence_or_under_a_guest() {
    let (host, uuid) = (
        Host::simulated("--gpu a100-80gb@65:00.0 --gpu t4@3b:00.0"),
        "11111111-1111-1111-1111-111111111111",
    );
    host.ok(&format!(
        "sim write /sys/class/mdev_bus/0000:3b:00.0/mdev_supported_types/nvidia-222/create {uuid}"
    ));
    host.ok(&format!("sim start-guest desk-1 --vgpu {uuid}"));
    host.write(
        OWN,
        "[devices]\nenabled_mdev_types = nvidia-222\n[mdev_nvidia-222]\ndevice_addresses = 0000:3b:00.0",
    );
    host.configure(&with_nova(&halves()));
    assert_eq!(codes(&host.json("apply", 3)), ["nova-drops-gpu"]);
    host.ok("sim delete-guest desk-1");
    assert_eq!(codes(&host.json("apply", 0)), ["nova-drops-gpu"]);
}
