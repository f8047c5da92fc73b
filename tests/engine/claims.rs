//! Every way in which a guest names a device, and sources that are not there.

use std::fs;
use std::path::Path;

use vgpuctl_agent::reconcile::{self, RunMode, RunReport, RunRequest};
use vgpuctl_core::config::Config;
use vgpuctl_core::model::{DeviceRef, DeviceUseState, ProgressEvent};
use vgpuctl_sim::{DriverBranch, DriverInterface, GuestDeviceNaming};

use crate::{Rig, asking, codes, first, problem, second};

const HALVES: &str = "vgpus = { A100D-40C = 2 }";
const WHOLE: &str = "vgpus = { A100D-80C = 1 }";
const NONE: &str = "virtual_functions = []";
const UUID: &str = "7c3e9a54-b6d1-4f28-8a0c-5de2f4a7b9c6";
const EVERY_WAY: [GuestDeviceNaming; 4] = [
    GuestDeviceNaming::Hostdev,
    GuestDeviceNaming::QemuArguments,
    GuestDeviceNaming::SaveImage,
    GuestDeviceNaming::Proxmox,
];

fn a100(flavour: DriverInterface, body: &str) -> Rig {
    let rig = Rig::new(&["a100-80gb"], flavour, DriverBranch::R580);
    rig.converge(&asking(body));
    rig
}

fn define_stopped(rig: &Rig, name: &str, device: DeviceRef, named_in: GuestDeviceNaming) {
    rig.edit(|state| state.start_guest_named_in(&rig.host.root, name, &[device], Some(named_in)))
        .unwrap();
    rig.stop_guest(name);
}

/// Gives the devices that guests need, or why they are not known.
fn claimed(rig: &Rig) -> Result<Vec<String>, String> {
    let claims = reconcile::claims(&rig.host, &Config::default()).claims;
    if let Some(unknown) = claims.unknown.first() {
        return Err(unknown.to_string());
    }
    let binding = claims
        .all()
        .iter()
        .filter(|claim| claim.is_needed_to_start());
    Ok(binding
        .flat_map(|claim| &claim.devices)
        .map(ToString::to_string)
        .collect())
}

fn put_arguments(rig: &Rig, arguments: &[&str]) {
    let element = |value: &&str| format!("<q:arg value='{}'/>", value.replace('\'', "&apos;"));
    let line: String = arguments.iter().map(element).collect();
    let xml = format!(
        "<domain xmlns:q='urn:q'><name>raw</name><q:commandline>{line}</q:commandline></domain>"
    );
    rig.put("/etc/libvirt/qemu/raw.xml", &xml);
}

fn messages(report: &RunReport, code: &str) -> Vec<String> {
    report
        .all_problems()
        .filter(|own| own.code.name() == code)
        .map(|own| own.message.clone())
        .collect()
}

#[test]
fn a_stopped_guest_keeps_its_vgpu_however_it_names_it() {
    for flavour in [DriverInterface::Mdev, DriverInterface::Vfio] {
        for named_in in EVERY_WAY {
            let rig = a100(flavour, HALVES);
            define_stopped(&rig, "tenant", rig.devices(first())[1], named_in);
            let report = rig.refuses(&asking(WHOLE), &["device-claimed"]);
            let blocker = problem(&report, "device-claimed");
            assert!(blocker.message.contains("guest tenant"), "{blocker:?}");
            assert_eq!(
                blocker.remedy.contains("managedsave-remove"),
                named_in == GuestDeviceNaming::SaveImage
            );
            assert_eq!(
                report.gpus[0].observed.uses[1].kind,
                DeviceUseState::Claimed
            );
            rig.delete_guest("tenant");
            rig.converge(&asking(WHOLE));
        }
    }
}

#[test]
fn raw_arguments_are_read_in_each_form_that_qemu_takes() {
    let rig = Rig::of("a100-80gb");
    let vf = "0000:17:00.6";
    let mdev = format!("/sys/bus/mdev/devices/{UUID}");
    rig.put("/srv/a.cfg", "# one\n[drive \"d\"]\nhost = \"x\"\n[device \"gpu\"]\n  driver = \"vfio-pci\"\n  host = \"17:00.6\"\n");
    for (arguments, expected) in [
        (
            ["-device", &format!("vfio-pci,sysfsdev={mdev},display=off")],
            UUID,
        ),
        (
            [
                "--device",
                &format!("vfio-pci-nohotplug,id=a,,b,ramfb,sysfsdev={mdev}/"),
            ],
            UUID,
        ),
        (
            [
                "-device",
                &format!("id=a,sysfsdev=/sys/devices/pci0000:16/{vf}/{UUID},driver=vfio-pci"),
            ],
            UUID,
        ),
        (
            [
                "-device",
                &format!(r#"{{"driver": "vfio-pci", "sysfsdev": "{mdev}", "rombar": 0}}"#),
            ],
            UUID,
        ),
        (
            ["-device", "{'driver': 'vfio-pci', 'host': '0000:17:00.6'}"],
            vf,
        ),
        (["-device", "vfio-pci,host=17:0.6"], vf),
        (["-device", "vfio-pci,host=0x0:0x17:0x00.0x6"], vf),
        (
            [
                "-device",
                "vfio-pci,sysfsdev=/sys/bus/pci/devices/0000:17:00.6",
            ],
            vf,
        ),
        (
            [
                "-device",
                "vfio-pci,sysfsdev=/sys/bus/pci/devices/0000:17:00.0/virtfn2",
            ],
            vf,
        ),
        (["-set", &format!("device.hostdev0.sysfsdev={mdev}")], UUID),
        (["-global", "vfio-pci.host=17:00.6"], vf),
        (
            ["-global", "driver=vfio-pci,property=host,value=17:00.6"],
            vf,
        ),
        (["-readconfig", "/srv/a.cfg"], vf),
    ] {
        put_arguments(&rig, &arguments);
        assert_eq!(
            claimed(&rig),
            Ok(vec![expected.to_owned()]),
            "{arguments:?}"
        );
    }
    for other in [
        ["-netdev", "user,host=10.0.2.2"],
        ["-device", "usb-host,hostbus=1"],
        ["-name", "vfio-pci,host=17:00.6"],
    ] {
        put_arguments(&rig, &other);
        assert_eq!(claimed(&rig), Ok(Vec::new()), "{other:?}");
    }
    for unclear in [
        ["-device", "vfio-pci,sysfsdev=/srv/my-gpu"],
        ["-readconfig", "/srv/gone.cfg"],
        ["-device", "{"],
    ] {
        put_arguments(&rig, &unclear);
        assert!(
            claimed(&rig).unwrap_err().contains("raw.xml"),
            "{unclear:?}"
        );
    }
    let overridden = format!(
        "<domain xmlns:q='urn:q'><q:override><q:device alias='ua-gpu'><q:frontend>\
         <q:property name='sysfsdev' type='string' value='{mdev}'/></q:frontend></q:device></q:override></domain>"
    );
    rig.put("/etc/libvirt/qemu/raw.xml", &overridden);
    assert_eq!(claimed(&rig), Ok(vec![UUID.to_owned()]));
}

#[test]
fn an_editor_s_copy_is_no_save_image_and_a_torn_image_is_unknown() {
    let rig = Rig::of("t4");
    rig.put("/etc/libvirt/qemu/a.xml.save", "<domain/>");
    assert_eq!(claimed(&rig), Ok(Vec::new()));
    rig.put("/var/lib/libvirt/qemu/save/a.save", "LibvirtQemudSa");
    assert!(claimed(&rig).unwrap_err().contains("a.save"));
}

#[test]
fn a_snapshot_blocks_nothing_and_the_change_names_it() {
    for flavour in [DriverInterface::Mdev, DriverInterface::Vfio] {
        let rig = a100(flavour, HALVES);
        let devices = rig.devices(first());
        define_stopped(&rig, "tenant", devices[1], GuestDeviceNaming::Hostdev);
        rig.edit(|state| state.snapshot_guest(&rig.host.root, "tenant"))
            .unwrap();
        rig.delete_guest("tenant");
        rig.put(
            "/var/lib/libvirt/qemu/snapshot/other/torn.xml",
            "<domainsnap",
        );

        // While it can, the planner spares the snapshot's device.
        let report = rig.converge(&asking("vgpus = { A100D-40C = 1 }"));
        assert_eq!(rig.devices(first()), [devices[1]]);
        assert_eq!(messages(&report, "snapshot-affected"), [""; 0]);
        assert!(
            problem(&report, "snapshots-unreadable")
                .message
                .contains("torn.xml")
        );

        for report in [rig.plan(&asking(NONE)), rig.converge(&asking(NONE))] {
            let [warning] = &messages(&report, "snapshot-affected")[..] else {
                panic!("{report:#?}")
            };
            assert!(warning.starts_with(
                "the snapshot s1 of guest tenant names vGPU GRID A100D-40C on 0000:17:00.5"
            ));
        }
        assert_eq!(rig.devices(first()), []);
    }
}

#[test]
fn proxmox_configs_are_read_with_their_sections_and_mappings() {
    let rig = Rig::of("a100-80gb");
    rig.put(
        "/etc/pve/mapping/pci.cfg",
        "cards\n\tdescription two, of them\n\tmap id=10de:20b5,node=gpu01,path=0000:65:00.0\n\
         \tmap node=gpu02,path=0000:66:00.0\n\tmap node=gpu01,path=0000:67:00.0;0000:67:00.1\n\nother\n\tmap node=gpu01,path=0000:68:00.0\n",
    );
    let slot: Vec<String> = (0..8)
        .map(|function| format!("0000:17:01.{function}"))
        .collect();
    for (config, expected) in [
        ("hostpci0: 17:00.4,pcie=1", vec!["0000:17:00.4"]),
        (
            "hostpci15: pcie=1,host=0000:17:00.4;0000:17:00.5\r",
            vec!["0000:17:00.4", "0000:17:00.5"],
        ),
        (
            "hostpci1: 0000:17:01",
            slot.iter().map(String::as_str).collect(),
        ),
        (
            "hostpci0: mapping=cards,x-vga=1",
            vec!["0000:65:00.0", "0000:67:00.0", "0000:67:00.1"],
        ),
        ("hostpci0: mapping=elsewhere", vec![]),
        (
            &format!(
                "args: -name 'a b' #1 -device 'vfio-pci,sysfsdev=/sys/bus/mdev/devices/{UUID}'"
            ),
            vec![UUID],
        ),
        ("#hostpci0: 17:00.4\ncores: 2", vec![]),
        (
            "hostpci0: 17:00.4\n[Pending]\ndelete: hostpci0\nhostpci1: 17:00.5",
            vec!["0000:17:00.4", "0000:17:00.5"],
        ),
        (
            "[special:cloudinit]\nhostpci0: 17:00.4\n[?]\nhostpci0: 17:00.5\n[PENDING]\nhostpci0: 17:00.6",
            vec!["0000:17:00.6"],
        ),
        (
            "[before-upgrade]\nhostpci0: 17:00.4\nhostpci1: nonsense",
            vec![],
        ),
        ("template: 1\nhostpci0: 17:00.4", vec![]),
    ] {
        rig.put("/etc/pve/qemu-server/101.conf", config);
        assert_eq!(claimed(&rig).unwrap(), expected, "{config}");
    }
    for unclear in [
        "hostpci0: nonsense",
        "hostpci0: pcie=1",
        "args: -device 'vfio-pci",
    ] {
        rig.put("/etc/pve/qemu-server/101.conf", unclear);
        assert!(claimed(&rig).unwrap_err().contains("101.conf"), "{unclear}");
    }
}

#[test]
fn a_proxmox_snapshot_or_template_is_named_and_blocks_nothing() {
    let rig = a100(DriverInterface::Vfio, HALVES);
    rig.put(
        "/etc/pve/qemu-server/101.conf",
        "name: web\n\n[old]\nhostpci0: 0000:17:00.4\n",
    );
    rig.put(
        "/etc/pve/qemu-server/102.conf",
        "name:\ntemplate: 1\nhostpci0: 0000:17:00.5\n",
    );
    let warnings = messages(&rig.converge(&asking(NONE)), "snapshot-affected");
    assert_eq!(warnings.len(), 2, "{warnings:?}");
    assert!(
        warnings[0].starts_with("the snapshot old of guest web names"),
        "{warnings:?}"
    );
    assert!(
        warnings[1].starts_with("the template vm102 names"),
        "{warnings:?}"
    );
}

#[test]
fn a_proxmox_guest_whose_vgpu_is_made_at_its_start_keeps_room_for_it() {
    for flavour in [DriverInterface::Mdev, DriverInterface::Vfio] {
        let rig = a100(flavour, NONE);
        rig.put(
            "/etc/pve/qemu-server/105.conf",
            "name: cad\nhostpci2: 0000:17:00.6,mdev=nvidia-697\n",
        );
        for body in [
            HALVES,
            WHOLE,
            "passthrough = true",
            "mig_devices = { '7g.80gb' = 1 }",
            "vgpus = { A100D-20C = 1 }",
        ] {
            let report = rig.refuses(&asking(body), &["device-claimed"]);
            let expected = "0000:17:00.0 would have no room for the GRID A100D-40C that guest cad gets at each start";
            assert_eq!(problem(&report, "device-claimed").message, expected);
        }
        let report = rig.converge(&asking("vgpus = { A100D-40C = 1 }"));
        assert_eq!(messages(&report, "guest-device-missing"), [""; 0]);
        assert_eq!(
            codes(&rig.apply_waiving_claims(&asking("passthrough = true"))),
            [""; 0]
        );
    }
}

#[test]
fn the_proxmox_vgpus_that_fit_together_still_do_after_a_change() {
    let entry = |index: u32| format!("hostpci{index}: 0000:17:01.{index},mdev=nvidia-696\n");
    for configs in [vec![entry(0) + &entry(1)], vec![entry(0), entry(1)]] {
        for flavour in [DriverInterface::Mdev, DriverInterface::Vfio] {
            let rig = a100(flavour, NONE);
            for (vmid, config) in configs.iter().enumerate() {
                rig.put(&format!("/etc/pve/qemu-server/10{vmid}.conf"), config);
            }
            rig.refuses(&asking("vgpus = { A100D-20C = 3 }"), &["device-claimed"]);
            rig.converge(&asking("vgpus = { A100D-20C = 2 }"));
        }
    }
}

#[test]
fn a_source_that_should_exist_is_unknown_though_it_has_never_been_read() {
    for (is_proxmox, settings, remedy) in [
        (true, "", "pve-cluster"),
        (
            false,
            "[host]\ndomain_dirs = ['/srv/domains']",
            "`domain_dirs`",
        ),
    ] {
        let rig = a100(DriverInterface::Mdev, HALVES);
        if is_proxmox {
            rig.put("/usr/sbin/qm", "");
        }
        let config = asking(WHOLE) + settings;
        assert!(
            problem(
                &rig.refuses(&config, &["device-claimed"; 2]),
                "device-claimed"
            )
            .remedy
            .contains(remedy)
        );
        for directory in ["/etc/pve/qemu-server", "/srv/domains"] {
            fs::create_dir_all(rig.host.root.path(directory)).unwrap();
        }
        rig.converge(&config);
    }
}

#[test]
fn the_guard_sees_a_guest_that_is_defined_in_the_middle_of_a_run() {
    let config = |body| format!("[[vgpu_definitions]]\nmatch.model = '*'\n{body}");
    for name in ["known", "new"] {
        let rig = Rig::reference_host();
        rig.converge(&config(HALVES));
        rig.define_guest("known", DeviceRef::Mdev(UUID.parse().unwrap()));
        let device = rig.devices(second())[0];
        let define = |event| {
            if matches!(event, ProgressEvent::Finished { gpu, .. } if gpu == first()) {
                rig.define_guest(name, device);
            }
        };
        let request = RunRequest {
            mode: RunMode::Apply,
            ..RunRequest::default()
        };
        let report = reconcile::run(
            &rig.host,
            &Config::from_text(config(WHOLE)),
            &request,
            &define,
        );
        assert_eq!(codes(&report), ["device-claimed"], "{name}");
        assert!(rig.devices(second()).contains(&device));
    }
}

#[test]
fn a_vgpu_that_proxmox_has_just_made_is_neither_removed_nor_restored() {
    use vgpuctl_host::Kernel;
    let mdev = "00000002-0000-0000-0000-000000000105";
    let of_mdev = (
        "/sys/class/mdev_bus/0000:17:00.6/mdev_supported_types/nvidia-697/create",
        mdev,
    );
    let of_vf = (
        "/sys/bus/pci/devices/0000:17:00.6/nvidia/current_vgpu_type",
        "697",
    );
    for (flavour, (path, value), code) in [
        (DriverInterface::Mdev, of_mdev, "device-claimed"),
        (DriverInterface::Vfio, of_vf, "device-held"),
    ] {
        let rig = a100(flavour, NONE);
        rig.put(
            "/etc/pve/qemu-server/105.conf",
            "name: cad\nhostpci2: 0000:17:00.6,mdev=nvidia-697\n",
        );
        let reservations = "/run/qemu-server/pci-id-reservations";
        if flavour == DriverInterface::Vfio {
            rig.put(reservations, "0000:17:00.6 105 time:99999999999\n");
        }
        rig.sim.write(path, value).unwrap();
        rig.refuses(&asking(NONE), &[code]);
        assert_eq!(rig.record().applied.vgpus, []);

        // The VM has stopped, and Proxmox has removed its vGPU.
        rig.put(reservations, "0000:17:00.6 105 pid:77\n");
        let device = rig.devices(first())[0];
        assert!(rig.edit(|state| state.remove_vgpu_as_operator(device)));
        rig.leaves_alone(&asking(NONE));
    }
}

#[test]
fn a_source_that_is_not_mounted_yet_is_unknown_and_restoring_goes_on() {
    for named_in in EVERY_WAY {
        let rig = a100(DriverInterface::Mdev, HALVES);
        let devices = rig.devices(first());
        define_stopped(&rig, "tenant", devices[1], named_in);
        rig.refuses(&asking(WHOLE), &["device-claimed"]);
        rig.reboot();
        rig.edit(|state| state.unmount_guests(&rig.host.root))
            .unwrap();

        let report = rig.apply(&asking(WHOLE));
        assert_eq!(rig.devices(first()), devices, "{named_in:?}");
        assert!(
            problem(&report, "claim-source-missing")
                .remedy
                .contains("vgpuctl claims forget /")
        );
        assert_eq!(report.gpus[0].observed.uses[1].guests[0].name, "tenant");

        rig.edit(|state| state.mount_guests(&rig.host.root))
            .unwrap();
        let report = rig.refuses(&asking(WHOLE), &["device-claimed"]);
        assert_eq!(messages(&report, "claim-source-missing"), [""; 0]);
    }
}

#[test]
fn a_guest_that_is_deleted_while_vgpuctl_is_down_is_not_taken_for_a_missing_mount() {
    let rig = a100(DriverInterface::Mdev, HALVES);
    define_stopped(
        &rig,
        "tenant",
        rig.devices(first())[1],
        GuestDeviceNaming::Hostdev,
    );
    rig.refuses(&asking(WHOLE), &["device-claimed"]);
    rig.delete_guest("tenant");
    rig.reboot();
    rig.converge(&asking(WHOLE));
}

#[test]
fn a_copy_of_a_source_takes_its_place_only_if_it_has_every_claim() {
    let rig = a100(DriverInterface::Mdev, HALVES);
    let devices = rig.devices(first());
    let domains = rig.host.root.path("/etc/libvirt/qemu");
    let replace_by_copy_with = |guests: &[(&str, DeviceRef)], aside: &str| {
        fs::rename(&domains, rig.host.root.path(aside)).unwrap();
        guests
            .iter()
            .for_each(|(name, device)| rig.define_guest(name, *device));
    };
    rig.define_guest("a", devices[0]);
    rig.define_guest("b", devices[1]);
    rig.leaves_alone(&asking(HALVES));

    replace_by_copy_with(&[("a", devices[0]), ("b", devices[1])], "/old");
    assert_eq!(
        messages(&rig.apply(&asking(HALVES)), "claim-source-missing"),
        [""; 0]
    );
    replace_by_copy_with(&[("a", devices[0])], "/older");
    assert!(claimed(&rig).unwrap_err().contains("gone or not mounted"));
}

#[test]
fn a_source_that_had_no_guest_at_the_last_run_is_missed_too() {
    let rig = Rig::of("a100-80gb");
    fs::create_dir_all(rig.host.root.path("/etc/libvirt/qemu")).unwrap();
    rig.converge(&asking(HALVES));
    define_stopped(
        &rig,
        "newcomer",
        rig.devices(first())[1],
        GuestDeviceNaming::Hostdev,
    );
    rig.edit(|state| state.unmount_guests(&rig.host.root))
        .unwrap();
    rig.refuses(&asking(WHOLE), &["device-claimed"; 2]);
}

#[test]
fn a_proxmox_guest_that_moved_to_another_node_meanwhile_leaves_no_claim() {
    let rig = a100(DriverInterface::Vfio, HALVES);
    rig.put("/etc/pve/qemu-server/100.conf", "hostpci0: 0000:17:00.5\n");
    rig.refuses(&asking(WHOLE), &["device-claimed"]);
    fs::rename(
        rig.host.root.path("/etc/pve"),
        rig.host.root.path("/last-boot"),
    )
    .unwrap();
    fs::create_dir_all(rig.host.root.path("/etc/pve/qemu-server")).unwrap();
    rig.converge(&asking(WHOLE));
}

#[test]
fn an_administrator_can_forget_a_source_that_is_gone_for_good() {
    let rig = a100(DriverInterface::Mdev, HALVES);
    rig.define_guest("tenant", rig.devices(first())[1]);
    rig.refuses(&asking(WHOLE), &["device-claimed"]);
    fs::remove_dir_all(rig.host.root.path("/etc/libvirt")).unwrap();
    rig.refuses(&asking(WHOLE), &["device-claimed"; 2]);

    let forget =
        |directory| reconcile::forget_claim_source(&rig.host, Path::new(directory), &|_| {});
    assert!(
        forget("/etc/libvirt")
            .unwrap_err()
            .remedy
            .contains("/etc/libvirt/qemu")
    );
    assert_eq!(
        forget("/etc/libvirt/qemu/").unwrap()[0].guest.name,
        "tenant"
    );
    rig.converge(&asking(WHOLE));
}

#[test]
fn a_damaged_record_of_the_sources_is_unknown_and_is_not_written_over() {
    let rig = a100(DriverInterface::Mdev, HALVES);
    let path = rig.put("/var/lib/vgpuctl/claims.json", "");
    rig.refuses(
        &asking(WHOLE),
        &["state-corrupt", "device-claimed", "device-claimed"],
    );
    assert_eq!(fs::read(&path).unwrap(), b"");
}

#[test]
fn the_vfs_of_a_proxmox_host_stay_until_its_cluster_file_system_is_mounted() {
    let rig = a100(DriverInterface::Vfio, NONE);
    rig.put("/etc/pve/qemu-server/100.conf", "name: no-gpu-yet\n");
    rig.leaves_alone(&asking(NONE));
    rig.edit(|state| state.unmount_guests(&rig.host.root))
        .unwrap();
    let report = rig.refuses(&asking("passthrough = true"), &["device-claimed"]);
    assert!(
        problem(&report, "device-claimed")
            .message
            .contains("/etc/pve/qemu-server")
    );
}

#[test]
fn a_blocked_plan_names_a_stopped_guest_where_that_is_enough() {
    for (model, two, one) in [
        ("a100-80gb", HALVES, "vgpus = { A100D-40C = 1 }"),
        (
            "a100-80gb",
            "vgpus = { A100D-3-40C = 2 }",
            "vgpus = { A100D-3-40C = 1, A100D-2-20C = 1 }",
        ),
        (
            "l40s",
            "vgpus = { L40S-24Q = 2 }",
            "vgpus = { L40S-24Q = 1 }",
        ),
        (
            "l40s",
            "vgpus = { L40S-12Q = 2, L40S-24Q = 1 }",
            "vgpus = { L40S-12Q = 1, L40S-24Q = 1, L40S-6Q = 1 }",
        ),
    ] {
        for running in [0, 1] {
            let rig = Rig::of(model);
            rig.converge(&asking(two));
            let types = rig.types(first());
            let is_of_the_pair =
                |at: &usize| types.iter().filter(|own| **own == types[*at]).count() == 2;
            let pair: Vec<DeviceRef> = (0..types.len())
                .filter(is_of_the_pair)
                .map(|at| rig.devices(first())[at])
                .collect();
            rig.start_guest("running", pair[running]);
            define_stopped(
                &rig,
                "stopped",
                pair[1 - running],
                GuestDeviceNaming::Hostdev,
            );
            let report = rig.refuses(&asking(one), &["device-claimed"]);
            assert!(
                problem(&report, "device-claimed")
                    .message
                    .contains("guest stopped"),
                "{two} {running}"
            );
        }
    }
}

#[test]
fn a_remedy_names_only_options_that_its_verb_takes() {
    let rig = a100(DriverInterface::Mdev, HALVES);
    rig.define_guest("tenant", rig.devices(first())[1]);
    let remedy = |report: RunReport| problem(&report, "device-claimed").remedy.clone();
    let of_apply =
        "delete tenant or detach the device, or pass `--gpu 0000:17:00.0 --ignore-stopped-guests`";
    assert_eq!(remedy(rig.apply(&asking(WHOLE))), of_apply);
    let of_others = "delete tenant or detach the device, or pass `--ignore-stopped-guests`";
    assert_eq!(remedy(rig.reset(&asking(HALVES))), of_others);
    assert_eq!(remedy(rig.unmanage(&asking(HALVES), true)), of_others);
}
