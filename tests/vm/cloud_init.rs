//! A test of the cloud-init example.

use serde_json::json;

use crate::host::{REFERENCE_VGPUS, identities, parents_and_types};
use crate::machine::TestVm;

const EXAMPLE: &str = include_str!("../../packaging/cloud-init/user-data.yaml");
const SEED: &str = "/var/lib/cloud/seed/nocloud";
/// The guest has no network, and emulation makes keys and locales slow.
const IMAGE_SETTINGS: &str = "datasource_list: [NoCloud]
network: {config: disabled}
apt: {preserve_sources_list: true}
growpart: {mode: 'off'}
resize_rootfs: false
locale: false
ssh_genkeytypes: []
users: []";

/// Adds a repository that offers the package, as the example expects of an image.
fn add_repository(machine: &TestVm) {
    machine.sh("mkdir /srv/packages; cd /srv/packages; cp /share/vgpuctl.deb .
         { dpkg-deb --field vgpuctl.deb; echo Filename: ./vgpuctl.deb; stat --format 'Size: %s' vgpuctl.deb
           echo SHA256: $(sha256sum <vgpuctl.deb | cut -d ' ' -f 1); } >Packages
         rm -f /etc/apt/sources.list.d/*
         echo 'deb [trusted=yes] file:/srv/packages ./' >/etc/apt/sources.list");
}

/// Reads the file behind `cloud-init status`, since that command is slow under emulation.
#[track_caller]
fn assert_cloud_init_succeeded(machine: &TestVm) {
    let result = machine
        .run("cat /run/cloud-init/result.json")
        .exits(0)
        .json();
    assert_eq!(result["v1"]["errors"], json!([]));
}

#[test]
fn cloud_init_brings_up_the_reference_layout_from_the_example() {
    let mut machine = TestVm::boot();
    add_repository(&machine);
    machine.write("/etc/cloud/cloud.cfg.d/99-rig.cfg", IMAGE_SETTINGS);
    machine.write(&format!("{SEED}/meta-data"), "instance-id: first");
    machine.write(&format!("{SEED}/user-data"), EXAMPLE);
    machine.sh("rm /etc/cloud/cloud-init.disabled; test ! -e /usr/bin/vgpuctl");

    machine.reboot();
    assert_cloud_init_succeeded(&machine);
    // At boot, user data that breaks the schema is only a warning.
    machine.sh(&format!("cloud-init schema --config-file {SEED}/user-data"));
    let mdevs = machine.mdevs();
    assert_eq!(parents_and_types(&mdevs), REFERENCE_VGPUS);
    machine.sh("vgpuctl status --check");

    // cloud-init and vgpuctl now start in one boot, where an ordering cycle would drop one of them.
    machine.reboot();
    assert_cloud_init_succeeded(&machine);
    assert_eq!(identities(&machine.mdevs()), identities(&mdevs));
}
