//! The limits on Nova's files and `clouds.yaml`. No cloud in them has an address, so no test
//! connects to anything.

use super::imports::yaml_bombs;
use super::{
    MIB, fill_one_mib, join_numbered, run_capped, with_each_endless_file, write_linked_files,
};
use crate::harness::{CommandOutput, TestHost};

const NOVA_CONF: &str = "etc/nova/nova.conf";
const CLOUDS_YAML: &str = "etc/openstack/clouds.yaml";

fn check_nova_conf(conf: &str) -> CommandOutput {
    assert!(conf.len() <= MIB);
    let host = TestHost::simulated("");
    host.write(NOVA_CONF, conf);
    run_capped(&host, "nova check")
}

fn conf_with_addresses(type_id: &str, count: usize) -> String {
    let addresses = join_numbered(count, |n| format!("{n:04x}:17:00.4,"));
    format!(
        "[devices]\nenabled_mdev_types = {type_id}\n[mdev_{type_id}]\ndevice_addresses = {addresses}"
    )
}

fn conf_with_patterns(count: usize) -> String {
    format!(
        "[pci]\n{}",
        "alias = {\"address\": {\"domain\": \".{300}\", \"bus\": \".{300}\"}}\n".repeat(count)
    )
}

#[test]
fn an_endless_file_is_refused() {
    let host = TestHost::simulated("");
    with_each_endless_file(&host, NOVA_CONF, |cause| {
        run_capped(&host, "nova check")
            .exits(1)
            .stderr_has(NOVA_CONF)
            .stderr_has(cause);
    });
    host.write(NOVA_CONF, "");
    with_each_endless_file(&host, CLOUDS_YAML, |cause| {
        run_capped(&host, "nova check")
            .exits(2)
            .stderr_has(CLOUDS_YAML)
            .stderr_has(cause);
    });
}

#[test]
fn a_clouds_yaml_that_grows_too_large_is_refused() {
    let host = TestHost::simulated("");
    host.write(NOVA_CONF, "");
    for yaml in yaml_bombs() {
        host.write(CLOUDS_YAML, yaml);
        run_capped(&host, "nova check")
            .exits(2)
            .stderr_has("clouds.yaml:")
            .stderr_has("with its aliases filled in");
    }
}

#[test]
fn nova_s_files_are_limited_together() {
    for (count, content, cause) in [
        (257, String::new(), "more than 256 config files"),
        (
            256,
            fill_one_mib("", "#", ""),
            "004.conf: with it Nova's files have more than 4 MiB",
        ),
        (
            2,
            "[a]\n".to_owned() + &"a=\n".repeat(40_000),
            "001.conf: with it Nova's files have more than 4 MiB or 65536",
        ),
    ] {
        let host = TestHost::simulated("");
        write_linked_files(
            &host,
            count,
            |n| format!("etc/nova/nova.conf.d/{n:03}.conf"),
            &content,
        );
        run_capped(&host, "nova check").exits(1).stderr_has(cause);
    }
}

#[test]
fn a_nova_conf_beyond_a_limit_is_refused() {
    let long = format!(
        "[DEFAULT]\na = {}\n[pci]\n{}",
        " x".repeat(MIB / 4),
        "alias = $a$a$a$a\n".repeat(4000)
    );
    let types = |list: &str| format!("[devices]\nenabled_mdev_types = {list}");
    for (conf, cause) in [
        (
            fill_one_mib(&format!("[{}]\n", "s".repeat(1024)), "a=\n", ""),
            "65536 settings",
        ),
        (long, "nova.conf:5: with their variables filled in"),
        (types(&"a,".repeat(257)), "more than 256 mdev types"),
        (
            conf_with_addresses(&"t".repeat(256), 1),
            "a name of more than 255 bytes",
        ),
        (
            conf_with_addresses("t", 16_385),
            "more than 16384 addresses",
        ),
        (
            format!("[pci]\n{}", "alias = {}\n".repeat(4097)),
            "more than 4096 entries",
        ),
        (
            fill_one_mib("[pci]\nalias = [", "{},", "{}]"),
            "more than 524288 bytes",
        ),
        (
            conf_with_patterns(257),
            "more than 256 addresses with patterns",
        ),
    ] {
        check_nova_conf(&conf)
            .exits(1)
            .stderr_has(NOVA_CONF)
            .stderr_has(cause);
    }
    let pattern = format!(
        "[pci]\nalias = {{\"address\": {{\"bus\": \"{}\"}}}}",
        "(?:)".repeat(257)
    );
    check_nova_conf(&pattern)
        .exits(4)
        .stdout_has("its `address` cannot be read");
    check_nova_conf(&format!("[pci]\nalias = {}", "[".repeat(100_000)))
        .exits(4)
        .stdout_has("this is not JSON");
}

#[test]
fn the_worst_nova_conf_within_the_limits_is_read() {
    let lookups = format!("alias = {{\"a\": \"{}\"}}\n", "$z".repeat(64)).repeat(4096);
    for conf in [
        format!(
            "[{}]\n{}[pci]\n{lookups}",
            "s".repeat(1024),
            "z=\n".repeat(60_000)
        ),
        format!(
            "[pci]\nalias = {{\"a\": [{}0]}}",
            "{\"\":0},".repeat(74_000)
        ),
        conf_with_addresses(&"t".repeat(255), 16_384),
        conf_with_patterns(256),
    ] {
        check_nova_conf(&conf)
            .exits(0)
            .stdout_has("agrees with the host");
    }
}
