//! The limits on libvirt's domain files.

use super::{MIB, join_numbered, run_capped, with_each_endless_file, write_linked_files};
use crate::harness::{MIG_GPU, SLICED_GPU, TestHost, definition, problem_codes};

const DOMAIN_FILE: &str = "etc/libvirt/qemu/a.xml";

/// A `hostdev` element that names the first vGPU of the reference layout.
const HOSTDEV: &str = "<hostdev type='mdev'><source><address uuid='dd6fb582-c587-5602-8c50-5145c69f3074'/></source></hostdev>";

fn domain_xml(inside: &str) -> String {
    format!("<domain>{inside}<devices>{HOSTDEV}</devices></domain>")
}

fn element_with_attributes(prefix: &str, count: usize) -> String {
    format!(
        "<a{}/>",
        join_numbered(count, |n| format!(" {prefix}a{n}='b'"))
    )
}

/// Builds a host whose config would remove the vGPUs of the first GPU.
fn host_with_pending_removal() -> TestHost {
    let host = TestHost::with_reference_layout();
    host.configure(
        &(definition(MIG_GPU, "vgpus = {}") + &definition(SLICED_GPU, "equal_vgpus = 2")),
    );
    host
}

#[test]
fn a_domain_beyond_a_limit_claims_every_vgpu() {
    let host = host_with_pending_removal();
    let assert_refused = |cause: &str| {
        run_capped(&host, "plan")
            .exits(3)
            .stderr_has("a.xml: ")
            .stderr_has(cause);
    };
    with_each_endless_file(&host, DOMAIN_FILE, assert_refused);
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
                join_numbered(12, entity)
            ),
            "DTD",
        ),
        (
            domain_xml(&"=".repeat(9 * MIB)),
            "more than 100000 tags and attributes",
        ),
        (
            domain_xml(&element_with_attributes("", 257)),
            "more than 256 attributes",
        ),
        (
            domain_xml(&element_with_attributes("xmlns:", 129).repeat(2)),
            "more than 256 namespaces",
        ),
        (
            domain_xml(&format!("<devices>{}</devices>", HOSTDEV.repeat(4096))),
            "more than 4096 hostdevs",
        ),
    ] {
        host.write(DOMAIN_FILE, xml);
        assert_refused(cause);
    }
    write_linked_files(&host, 16_384, |n| format!("etc/libvirt/qemu/{n}"), "");
    run_capped(&host, "plan")
        .exits(3)
        .stderr_has("qemu: it has more than 16384 entries");
}

#[test]
fn the_worst_domains_within_the_limits_are_read() {
    let host = host_with_pending_removal();
    let assert_domains_are_read = || {
        assert_eq!(
            problem_codes(&run_capped(&host, "--json plan").exits(3).json()),
            ["device-claimed"]
        )
    };
    for inside in [
        "<a>".repeat(255) + &"</a>".repeat(255),
        element_with_attributes(&"b".repeat(90), 256).repeat(380),
        element_with_attributes("xmlns:", 256).replace("/>", ">")
            + &"<a255:b/>".repeat(99_000)
            + "</a>",
        format!("<name>{}x</name>", "\u{200b}".repeat(3 * MIB)),
        format!("<a>{}</a>", "&lt;".repeat(2 * MIB)),
    ] {
        host.write(DOMAIN_FILE, domain_xml(&inside));
        assert_domains_are_read();
        run_capped(&host, "status").exits(0).stdout_has("claimed");
    }
    for n in 1..4096 {
        host.write(
            &format!("etc/libvirt/qemu/{n}.xml"),
            domain_xml(&format!("<name>{n}</name>")),
        );
    }
    assert_domains_are_read();
}
