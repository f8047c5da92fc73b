//! What vgpuctl finds on a host: domains, mdevctl's files, sysfs, and its own stored files.

use std::fs;
use std::os::unix::fs::PermissionsExt;

use serde_json::{Value, json};

use super::{MIB, capped, capped_command, copies, filled, numbered, with_each_endless_file};
use crate::fake_root::{FIRST, host_with};
use crate::harness::{Host, MIG_GPU, REFERENCE, SLICED_GPU, codes, definition, run, states};

const DOMAIN: &str = "etc/libvirt/qemu/a.xml";
const UUID: &str = "11111111-1111-4111-8111-111111111111";
const RECORD: &str = "var/lib/vgpuctl/gpus/0000:17:00.0.json";
const DEFINITION: &str = r#"{"mdev_type": "nvidia-230", "start": "manual"}"#;
/// The first of the reference layout.
const HOSTDEV: &str = "<hostdev type='mdev'><source><address uuid='dd6fb582-c587-5602-8c50-5145c69f3074'/></source></hostdev>";

fn domain(inside: &str) -> String {
    format!("<domain>{inside}<devices>{HOSTDEV}</devices></domain>")
}

fn attributes(prefix: &str, count: usize) -> String {
    format!("<a{}/>", numbered(count, |n| format!(" {prefix}a{n}='b'")))
}

fn edit(host: &Host, relative: &str, change: impl FnOnce(&mut Value)) {
    let mut value = serde_json::from_slice(&fs::read(host.path(relative)).unwrap()).unwrap();
    change(&mut value);
    host.lose_copies();
    host.write(relative, value.to_string());
}

/// One whose config would remove the vGPUs of the first GPU.
fn about_to_be_emptied() -> Host {
    let host = Host::reference();
    host.configure(
        &(definition(MIG_GPU, "vgpus = {}") + &definition(SLICED_GPU, "equal_vgpus = 2")),
    );
    host
}

#[test]
fn a_domain_beyond_a_limit_claims_every_vgpu() {
    let host = about_to_be_emptied();
    let refused = |cause: &str| _ = capped(&host, "plan").exits(3).says("a.xml: ").says(cause);
    with_each_endless_file(&host, DOMAIN, refused);
    let entity = |n| format!("<!ENTITY e{} '{}'>", n + 1, format!("&e{n};").repeat(9));
    for (xml, cause) in [
        ("<a>".repeat(257), "nested more than 256 deep"),
        ("<a b='/>'>".repeat(40_000), "nested more than 256 deep"),
        (
            "<a><!-- </a> -->".repeat(30_000),
            "nested more than 256 deep",
        ),
        (
            "<a><![CDATA[></a>]]>".repeat(30_000),
            "nested more than 256 deep",
        ),
        ("<a><?b ></a>?>".repeat(30_000), "nested more than 256 deep"),
        (
            format!(
                "<!DOCTYPE a [<!ENTITY e0 'x'>{}]><a>&e12;</a>",
                numbered(12, entity)
            ),
            "DTD",
        ),
        (
            domain(&"=".repeat(9 * MIB)),
            "more than 100000 tags and attributes",
        ),
        (domain(&attributes("", 257)), "more than 256 attributes"),
        (
            domain(&attributes("xmlns:", 129).repeat(2)),
            "more than 256 namespaces",
        ),
        (
            domain(&format!("<devices>{}</devices>", HOSTDEV.repeat(4096))),
            "more than 4096 hostdevs",
        ),
    ] {
        host.write(DOMAIN, xml);
        refused(cause);
    }
    copies(&host, 16_384, |n| format!("etc/libvirt/qemu/{n}"), "");
    capped(&host, "plan")
        .exits(3)
        .says("qemu: it has more than 16384 entries");
}

#[test]
fn the_worst_domains_within_the_limits_are_read() {
    let host = about_to_be_emptied();
    let is_read = || {
        assert_eq!(
            codes(&capped(&host, "--json plan").exits(3).json()),
            ["device-claimed"]
        )
    };
    for inside in [
        "<a>".repeat(255) + &"</a>".repeat(255),
        attributes(&"b".repeat(90), 256).repeat(380),
        attributes("xmlns:", 256).replace("/>", ">") + &"<a255:b/>".repeat(99_000) + "</a>",
        format!("<name>{}x</name>", "\u{200b}".repeat(3 * MIB)),
        format!("<a>{}</a>", "&lt;".repeat(2 * MIB)),
    ] {
        host.write(DOMAIN, domain(&inside));
        is_read();
        capped(&host, "status").exits(0).prints("claimed");
    }
    (1..4096).for_each(|n| {
        host.write(
            &format!("etc/libvirt/qemu/{n}.xml"),
            domain(&format!("<name>{n}</name>")),
        )
    });
    is_read();
}

#[test]
fn an_mdevctl_definition_beyond_a_limit_is_named_by_both_readers() {
    let (host, path) = (
        Host::simulated(""),
        format!("etc/mdevctl.d/0000:17:00.4/{UUID}"),
    );
    with_each_endless_file(&host, &path, |cause| {
        capped(&host, "plan").exits(0).says(UUID).says(cause);
        // Like the original, the stand-in passes over what is not a file.
        let listing = capped(&host, "mdevctl list --defined").exits(0);
        assert_eq!(
            (listing.stdout.as_str(), listing.stderr.contains(cause)),
            ("", cause == "larger than")
        );
    });
    host.write(&path, "[".repeat(60_000));
    capped(&host, "plan").exits(0).says(UUID);
    capped(&host, "mdevctl list --defined")
        .exits(0)
        .says("recursion limit");
    host.write(
        &path,
        filled(
            r#"{"mdev_type": "a", "start": "manual", "attrs": ["#,
            r#"{"":""},"#,
            r#"{"":""}]}"#,
        ),
    );
    capped(&host, "plan")
        .exits(0)
        .says("larger than 65536 bytes");
    capped(&host, "mdevctl list --defined --dumpjson")
        .exits(0)
        .prints(UUID);
    capped(&host, "mdevctl define -p a --jsonfile /dev/zero")
        .exits(1)
        .says("larger than 1048576 bytes");
}

#[test]
fn the_number_of_mdevctl_definitions_is_limited() {
    let host = Host::simulated("--gpu t4@0000:3b:00.0");
    let on = |parent: String| move |n| format!("etc/mdevctl.d/{parent}/{n:032x}");
    host.configure(&definition("0000:3b:00.0", "vgpus = { T4-1Q = 99 }"));
    copies(&host, 256, on("0000:3b:00.0".into()), DEFINITION);
    capped(&host, "plan")
        .exits(2)
        .prints("0000000000ff) cannot be restored");
    host.write(&on("0000:3b:00.0".into())(256), DEFINITION);
    let refused = capped(&host, "apply")
        .exits(1)
        .says("0000:3b:00.0: there are more than 256 files here");
    refused.says("0000:3b:00.0 is not taken on");
    (0..17).for_each(|bus| copies(&host, 256, on(format!("0000:{bus:02x}:00.0")), DEFINITION));
    capped(&host, "plan")
        .exits(1)
        .says("0000:10:00.0: there are more than 256 files here, or 4096 in all");
}

#[test]
fn among_too_many_definitions_that_of_an_absent_vgpu_is_still_set_aside() {
    let host = Host::converged(
        "--gpu t4@0000:3b:00.0",
        &definition("0000:3b:00.0", "equal_vgpus = 1"),
    );
    copies(
        &host,
        256,
        |n| format!("etc/mdevctl.d/0000:3b:00.0/{n:032x}"),
        DEFINITION,
    );
    host.ok("sim fault wrong-driver");
    capped(&host, "apply")
        .exits(1)
        .says("its mdevctl definition is set aside");
}

#[test]
fn of_all_that_a_program_prints_the_end_is_kept() {
    let host = host_with(&[FIRST]);
    host.write(
        "bin/sh",
        "#!/bin/sh\nyes | head -c 1000000; echo the cause; exit 1\n",
    );
    fs::set_permissions(host.path("bin/sh"), fs::Permissions::from_mode(0o755)).unwrap();
    host.configure("[nova]\nconfig_file = '/etc/nova/vgpu.conf'\non_change = 'restart'");
    run(&mut capped_command(&host, "--root", "apply"))
        .exits(1)
        .says("the cause");
}

#[test]
fn a_callout_that_never_stops_printing_has_failed() {
    let (host, script) = (host_with(&[FIRST]), "etc/mdevctl.d/scripts.d/callouts/a");
    for body in ["exec /usr/bin/yes", "exec /usr/bin/yes >&2"] {
        host.write(script, format!("#!/bin/sh\n{body}\n"));
        fs::set_permissions(host.path(script), fs::Permissions::from_mode(0o755)).unwrap();
        let mut define = capped_command(
            &host,
            "--root",
            &format!("mdevctl define -u {UUID} -p {FIRST} -t a"),
        );
        run(&mut define)
            .exits(1)
            .says("a: it printed more than 1048576 bytes");
        assert!(!host.path(&format!("etc/mdevctl.d/{FIRST}/{UUID}")).exists());
    }
}

#[test]
fn an_endless_file_in_sysfs_or_in_run_holds_up_no_look() {
    let host = host_with(&[FIRST]);
    let device = |file| format!("sys/bus/pci/devices/{FIRST}/{file}");
    for path in [
        device("sriov_totalvfs"),
        device("mdev_supported_types/i915-GVTg_V5_4/description"),
        "proc/sys/kernel/hostname".into(),
        format!("run/udev/data/+pci:{FIRST}"),
        format!("run/vgpuctl/working/{FIRST}"),
        "run/vgpuctl/nvml.lock".into(),
    ] {
        let types = || run(&mut capped_command(&host, "--root", "types"));
        with_each_endless_file(&host, &path, |_| _ = types().exits(0).prints("GVTg_V5_4"));
    }
}

#[test]
fn an_endless_stored_file_is_refused_or_passed_over() {
    let host = Host::reference();
    host.configure(&format!(
        "{REFERENCE}[nova]\nconfig_file = '/etc/nova/a.conf'"
    ));
    host.lose_copies();
    for (path, verb, status) in [
        (RECORD, "plan", 1),
        ("var/lib/vgpuctl/cordons.json", "plan", 1),
        ("var/lib/vgpuctl/nova.json", "plan", 1),
        ("var/lib/vgpuctl/adoption.json", "adopt --undo", 1),
        ("var/lib/vgpuctl/host.json", "plan --config /dev/null", 1),
    ] {
        with_each_endless_file(&host, path, |cause| {
            _ = capped(&host, verb).exits(status).says(path).says(cause)
        });
    }
    for name in [
        "failures.v1/0000:65:00.0.json",
        "last-busy.v1.json",
        "interfaces.v1/0000:65:00.0.json",
    ] {
        with_each_endless_file(&host, &format!("run/vgpuctl/{name}"), |_| {
            _ = capped(&host, "plan").exits(0)
        });
    }
    with_each_endless_file(&host, "sim/host.json", |cause| {
        _ = capped(&host, "plan").exits(2).says(cause)
    });
}

#[test]
fn records_are_limited() {
    let host = Host::reference();
    edit(&host, RECORD, |_| {});
    let record = fs::read_to_string(host.path(RECORD)).unwrap();
    let padded = |head: &str, piece: &str, tail: &str| {
        filled(head, piece, &format!("{tail},{}", &record[1..]))
    };
    host.write(RECORD, padded("{\"a\":[", "[0],", "0]"));
    assert_eq!(
        states(&capped(&host, "--json plan").exits(0).json()),
        ["converged"; 2]
    );
    host.write(RECORD, padded("{\"a\":", "[", ""));
    capped(&host, "plan").exits(1).says(RECORD);

    host.write(RECORD, &record);
    let with_vgpus = |count: usize| {
        edit(&host, RECORD, |record| {
            let vgpu = |n| json!({"vf": n, "parent": "0000:17:00.4", "type": "nvidia-699", "uuid": format!("{n:032x}"), "params": {}, "start": null});
            record["applied"]["vgpus"] = (0..count).map(vgpu).collect();
        });
        capped(&host, "plan --config /dev/null")
    };
    with_vgpus(1024).exits(3).prints("cannot be restored");
    with_vgpus(1025)
        .exits(1)
        .says("no layout that this GPU could have");

    copies(
        &host,
        1023,
        |n| format!("var/lib/vgpuctl/gpus/{n:04x}:01:00.0.json"),
        "",
    );
    capped(&host, "plan")
        .exits(1)
        .says("gpus: it has more than 1024 records");
}

#[test]
fn a_catalogue_that_no_driver_could_give_is_passed_over() {
    // Only the record can say what a GPU on vfio-pci offers.
    let host = Host::converged("", &definition(MIG_GPU, "passthrough = true"));
    host.configure(REFERENCE);
    capped(&host, "plan").exits(0).prints("create MIG instance");
    let record = fs::read(host.path(RECORD)).unwrap();
    for (pointer, value) in [
        ("types/0/framebuffer_mib", u64::MAX),
        ("profiles/0/placements/0/size", 0),
    ] {
        host.write(RECORD, &record);
        edit(&host, RECORD, |record| {
            *record
                .pointer_mut(&format!("/catalogue/{pointer}"))
                .unwrap() = json!(value)
        });
        capped(&host, "plan")
            .exits(0)
            .says("known only once it is with its driver");
    }
}

#[test]
fn a_stored_path_does_not_lead_out_of_its_place() {
    let host = Host::reference();
    for (dir, unit) in [
        ("../../../outside", "a"),
        ("a.wants", "../../../../outside"),
    ] {
        let link = json!({"dir": dir, "unit": unit, "target": "/a"});
        host.write(
            "var/lib/vgpuctl/adoption.json",
            json!({"version": 1, "links": [link], "files": [], "gpus": []}).to_string(),
        );
        capped(&host, "adopt --undo")
            .exits(1)
            .says("adoption.json: it has a link outside systemd's directory");
        assert!(host.path("outside").symlink_metadata().is_err());
    }
    let told =
        json!({"version": 1, "files": ["/../a.conf"], "providers": {}, "in_placement": false});
    host.write("var/lib/vgpuctl/nova.json", told.to_string());
    host.configure(&format!(
        "{REFERENCE}[nova]\nconfig_file = '/etc/nova/a.conf'"
    ));
    capped(&host, "apply")
        .exits(1)
        .says("nova.json: it names a file that no config could have");
    for (key, value) in [
        ("domain_dirs", json!(["/.."])),
        ("stop_units", json!(["*"])),
        ("deadline_ms", json!(0)),
    ] {
        let mut settings =
            json!({"version": 1, "domain_dirs": [], "stop_units": [], "deadline_ms": null});
        settings[key] = value;
        host.write("var/lib/vgpuctl/host.json", settings.to_string());
        capped(&host, "plan --config /dev/null")
            .exits(1)
            .says("host.json: it has settings that no config could have");
    }
}

#[test]
fn a_simulated_card_has_the_sizes_of_a_real_one() {
    for (pointer, value) in [
        ("total_vfs", json!(257)),
        ("vf_stride", json!(u32::MAX)),
        ("profiles/0/slices", json!(u32::MAX)),
        ("profiles/0/memory_mib", json!(u64::MAX)),
        ("types/0/framebuffer_mib", json!(u64::MAX)),
        ("types/0/slots/0", json!(u32::MAX)),
    ] {
        let host = Host::simulated("");
        edit(&host, "sim/host.json", |stored| {
            *stored
                .pointer_mut(&format!("/host/cards/a100-80gb/{pointer}"))
                .unwrap() = value
        });
        capped(&host, "status")
            .exits(2)
            .says("host.json: the GPU at 0000:17:00.0 has a size, a count or a name");
    }
}

#[test]
fn a_made_up_card_does_not_keep_the_planner_for_ever() {
    let host = Host::simulated("--gpu a100-80gb@0000:17:00.0");
    edit(&host, "sim/host.json", |stored| {
        let profile = &mut stored["host"]["cards"]["a100-80gb"]["profiles"][0];
        (profile["max"], profile["starts"]) = (json!(32), (0..32).collect());
    });
    host.configure(&definition(MIG_GPU, "mig_devices = { '1g.10gb' = 16 }"));
    capped(&host, "plan").exits(0).prints("1g.10gb at slice 15");

    let host = Host::simulated("--gpu l40s@0000:17:00.0");
    edit(&host, "sim/host.json", |stored| {
        // Each type has slots of its own, and every slot is even, so that the last vGPU finds none.
        for (n, kind) in (0..).zip(
            stored["host"]["cards"]["l40s"]["types"]
                .as_array_mut()
                .unwrap(),
        ) {
            (kind["slot_size"], kind["slots"]) = (
                json!(1),
                (0..22)
                    .map(|slot| 2 * slot)
                    .chain([500; 23].into_iter().take(n + 1))
                    .collect(),
            );
        }
    });
    let types = numbered(22, |n| format!("{} = 1, ", 1145 + n));
    host.configure(&definition(
        MIG_GPU,
        &format!("vgpus = {{ {types} 2164 = 2 }}"),
    ));
    capped(&host, "plan").exits(2).says("no room");
}

#[test]
fn a_driver_s_name_does_not_steer_the_terminal() {
    let host = Host::simulated("");
    edit(&host, "sim/host.json", |stored| {
        stored["host"]["gpus"][MIG_GPU]["driver"] = json!("a\u{9b}2J")
    });
    capped(&host, "types")
        .exits(0)
        .prints("Its driver is a\\u{9b}2J,");
}
