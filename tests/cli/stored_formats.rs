//! Tests that read the files which a release stored beside the records. Every later release must
//! read exactly these texts.

use crate::harness::{REFERENCE_CONFIG, TestHost};
use crate::nova_files::{NOVA_CONF_FILE, read_host_file, with_nova_table};

#[test]
fn version_1_of_the_cordons_and_of_what_nova_was_told_is_read() {
    let host = TestHost::with_reference_layout();
    host.write(
        "var/lib/vgpuctl/cordons.json",
        r#"{"version": 1, "addresses": ["0000:17:00.0"]}"#,
    );
    host.write(
        "var/lib/vgpuctl/nova.json",
        r#"{"version": 1, "files": ["/etc/nova/nova.conf.d/vgpuctl.conf"], "in_placement": true,
            "providers": {"0000:65:00.4": {"type": "nvidia-697", "class": "VGPU"}}}"#,
    );
    host.run_ok("sim start-guest render-1 --vgpu 0000:65:00.4");
    host.configure(&with_nova_table(REFERENCE_CONFIG));
    host.run("apply").exits(3).stderr_has("from the class VGPU");
    host.configure(&(with_nova_table(REFERENCE_CONFIG) + "classes.697 = 'VGPU'"));
    host.run_ok("apply");
    assert!(
        read_host_file(&host, NOVA_CONF_FILE).contains("report_in_placement")
            && !read_host_file(&host, NOVA_CONF_FILE).contains("17:00")
    );
}

#[test]
fn version_1_of_an_adoption_is_undone() {
    let host = TestHost::with_reference_layout();
    host.write(
        "var/lib/vgpuctl/adoption.json",
        r#"{"version": 1,
            "links": [{"dir": "multi-user.target.wants", "unit": "nvidia-mig-manager.service", "target": "/lib/a"}],
            "files": ["config.toml"],
            "gpus": [{"pci_address": "0000:17:00.0",
              "layout": {"passthrough": false, "mig_mode": true, "vfs": true, "mixed_size": false,
                         "scheduler": null, "mig_instances": [], "vgpus": []},
              "mdevctl": [{"parent": "0000:17:00.4", "uuid": "dd6fb582-c587-5602-8c50-5145c69f3074",
                           "text": "{\"mdev_type\": \"nvidia-700\", \"start\": \"auto\"}"}]}]}"#,
    );
    host.run_ok("adopt --undo");
    let link = host.path("etc/systemd/system/multi-user.target.wants/nvidia-mig-manager.service");
    assert_eq!(link.read_link().unwrap().to_str(), Some("/lib/a"));
    assert!(
        read_host_file(
            &host,
            "etc/mdevctl.d/0000:17:00.4/dd6fb582-c587-5602-8c50-5145c69f3074"
        )
        .contains("auto")
    );
}
