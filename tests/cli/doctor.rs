//! `doctor`: each check has a fault that trips it and no other.

use std::collections::BTreeSet;

use crate::adopt::enable;
use crate::harness::{Host, REFERENCE, each, items};

/// The checks that are not content, each with all that it says.
fn tripped(host: &Host) -> Vec<(String, String)> {
    let ran = host.run("doctor --json");
    let checks = ran.json()["checks"].take();
    ran.exits(each(&checks, "result").contains(&"failed").into());
    let discontent = items(&checks)
        .iter()
        .filter(|check| check["result"] == "failed" || check["result"] == "warning");
    let discontent = discontent.inspect(|check| {
        assert!(check["next_step"].is_string() && !items(&check["evidence"]).is_empty())
    });
    discontent
        .map(|check| {
            (
                check["name"].as_str().unwrap().to_owned(),
                check.to_string(),
            )
        })
        .collect()
}

#[test]
fn a_sound_host_passes_and_is_not_written_to() {
    let guest = Host::reference();
    guest.ok("sim start-guest render-1 --vgpu 0000:17:00.4");
    for host in [
        guest,
        Host::simulated(""),
        Host::converged("--interface vfio", REFERENCE),
        Host::simulated("--gpu t4@3b:00.0 --gpu gvt-g@00:02.0"),
        Host::bare("--root"),
    ] {
        let before = host.files();
        assert_eq!(tripped(&host), []);
        assert!(host.files() == before);
    }
}

#[test]
fn each_fault_trips_its_own_check_alone() {
    let mdev = "/sys/bus/mdev/devices/dd6fb582-c587-5602-8c50-5145c69f3074";
    let lose_mdev =
        format!("start-guest render-1 --vgpu 17:00.4; stop-guest render-1; write {mdev}/remove 1");
    let mut covered = BTreeSet::new();
    let mut assert_trips = |host: &Host, name: &'static str, text: &str| {
        let found = tripped(host);
        assert!(
            matches!(&found[..], [(own, said)] if own == name && said.contains(text)),
            "{name}, {text}: {found:#?}"
        );
        covered.insert(name);
    };
    for (commands, name, text) in [
        ("fault no-iommu", "iommu", "intel_iommu=on"),
        (
            "reboot; fault no-sriov",
            "sriov-firmware",
            "no address space",
        ),
        (
            "fault nouveau",
            "nouveau",
            "0000:17:00.0 is bound to nouveau",
        ),
        ("fault late-driver 1h", "driver", "not loaded"),
        ("fault no-nvml", "driver", "NVML"),
        ("fault wrong-driver", "driver", "AI Enterprise"),
        (
            "fault no-manager",
            "nvidia-services",
            "nvidia-vgpu-mgr is not running",
        ),
        (
            "fault late-types 1h",
            "nvidia-services",
            "nvidia-vgpud has not run",
        ),
        (
            "write /sys/bus/pci/drivers/nvidia/unbind 0000:17:00.0",
            "stranded-gpu",
            "has no driver",
        ),
        (
            "fault hang query --gpu 65:00.0",
            "hung-gpu",
            "0000:65:00.0 hangs",
        ),
        (
            "write /sys/bus/pci/drivers/nvidia/unbind 0000:65:01.0",
            "vgpu-types",
            "0000:65:01.0",
        ),
        (
            "start-process dcgm --gpu 17:00.0 --unit dcgm.service",
            "sriov-blockers",
            "of dcgm.service",
        ),
        ("fault xid 119 --gpu 65:00.0", "gpu-health", "Xid 119"),
        (
            "fault off-the-bus --gpu 65:00.0",
            "gpu-health",
            "does not answer on the PCI bus",
        ),
        ("fault no-mdevctl", "libvirt-mdevctl", "has no mdevctl"),
        (
            "reboot; set display-mode",
            "sriov-firmware",
            "displaymodeselector",
        ),
        (
            "set nvswitch --mode 0; start-fabric-manager",
            "fabric-manager",
            "vGPUs need 2",
        ),
        ("set nvswitch --mode 2", "fabric-manager", "is not running"),
        (
            "set nvswitch --mode 2; start-fabric-manager",
            "fabric-manager",
            "a guest on 0000:65:00.0 runs",
        ),
        (&lose_mdev, "guest-devices", "guest render-1 names"),
    ] {
        let host = Host::reference();
        commands
            .split("; ")
            .for_each(|command| _ = host.ok(&format!("sim {command}")));
        assert_trips(&host, name, text);
    }

    let host = Host::reference();
    enable(
        &host,
        "multi-user.target.wants",
        "pve-nvidia-sriov@ALL.service",
    );
    assert_trips(&host, "rival-units", "pve-nvidia-sriov@ALL.service");
    let host = Host::reference();
    host.write(
        "etc/mdevctl.d/0000:17:00.4/11111111-1111-1111-1111-111111111111",
        "",
    );
    assert_trips(&host, "libvirt-mdevctl", "hides every definition");
    let host = Host::reference();
    enable(&host, "multi-user.target.wants", "site.service");
    host.write(
        "etc/systemd/system/site.service",
        "[Service]\nExecStart=-/bin/sh /opt/gpus.sh",
    );
    host.write("opt/gpus.sh", "/usr/lib/nvidia/sriov-manage -e ALL");
    assert_trips(&host, "rival-units", "opt/gpus.sh");
    let host = Host::reference();
    host.configure("[[");
    assert_trips(&host, "config", "config.toml:1");
    assert_trips(
        &Host::simulated("--interface compute"),
        "driver",
        "makes no vGPUs",
    );
    let bare = crate::harness::definition("17:00.0", "mig_devices = {}\nvirtual_functions = []");
    assert_trips(&Host::converged("", &bare), "vgpu-types", "no MIG instance");

    let impatient = Host::converged("", &format!("{REFERENCE}[host]\ndeadline = 30"));
    impatient.configure(&format!("{REFERENCE}[host]\ndeadline = 10"));
    assert_trips(&impatient, "persistence-mode", "can take 6s");
    impatient.ok("sim set persistence-mode");
    assert_eq!(tripped(&impatient), []);
    let host = Host::simulated("--interface vfio");
    host.ok("sim set libvirt 9.6.0 --qemu 8.2.2");
    assert_trips(&host, "libvirt-version", "libvirt 9.6.0 starts no guest");

    let (host, _daemon, _) = crate::pools::lab("--interface compute --gpu t4@0000:3b:00.0", "");
    host.ok("share create a --percent 5 --memory 1GiB");
    // Otherwise the daemon would report the share as well.
    host.ok("pause");
    host.ok("sim fault no-mps");
    assert_trips(&host, "shares", "MPS does not run on 0000:3b:00.0");

    let (host, _daemon, _) = crate::pools::lab("", "");
    host.ok("sim fault fail create-vgpu");
    host.run("partition create a --memory 20").exits(1);
    host.ok("sim fault clear");
    host.ok("apply");
    assert_trips(&host, "pools", "1 partition in error");
    let host = Host::reference();
    host.write("var/lib/vgpuctl/gpus/0000:17:00.0.json", "");
    assert_trips(&host, "stored-state", "0000:17:00.0.json is damaged");

    let all = Host::simulated("").json("doctor", 0)["checks"].take();
    assert_eq!(covered, each(&all, "name").into_iter().collect());
}

#[test]
fn a_unit_that_may_be_stopped_is_no_blocker() {
    let host = Host::converged("", &format!("{REFERENCE}[host]\nstop_units = 'dcgm'"));
    host.ok("sim start-process nv-hostengine --gpu 17:00.0 --unit dcgm.service");
    host.ok("doctor").prints("ok       sriov-blockers");
}

#[test]
fn libvirt_and_qemu_are_held_to_what_vendor_vfio_and_live_migration_need_also_in_a_container() {
    let vgpus = crate::harness::definition("17:00.0", "equal_vgpus = 2");
    for (versions, is_live_migratable, too_old) in [
        ("9.6.0 --qemu 8.2.2", false, Some("libvirt 9.6.0")),
        ("9.7.0 --qemu 7.2.0", false, None),
        (
            "9.10.0 --qemu 8.2.2 --container",
            true,
            Some("libvirt 9.10.0"),
        ),
        ("10.0.0 --qemu 8.2.1 --container", true, Some("QEMU 8.2.1")),
        ("10.0.0 --qemu 8.2.2", true, None),
    ] {
        let config = format!("{vgpus}[nova]\nlive_migratable = {is_live_migratable}");
        let host = Host::converged("--interface vfio --gpu l40s@17:00.0", &config);
        host.ok("sim set libvirt 11.0.0 --qemu 10.0.0");
        host.ok(&format!("sim set libvirt {versions}"));
        host.write("etc/nova/nova.conf", host.ok("nova config").stdout);
        let found = tripped(&host);
        match too_old {
            None => {
                assert_eq!(found, []);
                host.nova_check("").exits(0);
            }
            Some(text) => {
                assert!(
                    matches!(&found[..], [(_, said)] if said.contains(text)),
                    "{found:?}"
                );
                // The tag in Nova's own file counts too.
                host.configure(&vgpus);
                host.nova_check("").exits(4).prints(text);
                assert_eq!(tripped(&host), found);
            }
        }
    }
}
