//! Tests that a name from outside cannot control a terminal or forge a line of a log.

use std::fs;

use crate::harness::{CommandOutput, TestHost, definition};
use crate::import::import_yaml;

/// The characters are a right-to-left override, an isolate, a C1 control sequence introducer, and
/// a line separator.
const CONTROL_CHARACTERS: [char; 4] = ['\u{202e}', '\u{2067}', '\u{9b}', '\u{2028}'];

fn name_with_controls() -> String {
    format!("guest{}31m", String::from_iter(CONTROL_CHARACTERS))
}

#[track_caller]
fn assert_escaped(output: &CommandOutput) {
    let printed = format!("{}{}", output.stdout, output.stderr);
    assert!(
        !printed.contains(CONTROL_CHARACTERS) && printed.to_lowercase().contains("202e"),
        "{output}"
    );
}

#[test]
fn a_guest_s_name_is_escaped_by_every_verb_and_kept_in_json() {
    let host = TestHost::converged(
        "--gpu l40s@17:00.0",
        &definition("17:00.0", "vgpus = { L40S-12Q = 1 }"),
    );
    host.run_ok("sim start-guest tenant --vgpu 17:00.4");
    host.run_ok("sim stop-guest tenant");
    let domain = "etc/libvirt/qemu/tenant.xml";
    let xml = fs::read_to_string(host.path(domain)).unwrap();
    host.write(
        domain,
        xml.replace(">tenant<", &format!(">{}<", name_with_controls())),
    );
    host.configure(&definition("17:00.0", "vgpus = { L40S-48Q = 1 }"));
    for verb in [
        "status",
        "plan",
        "apply",
        "top",
        "reset 17:00.0",
        "hostdev 17:00.4",
        "__farewell",
        "--json status",
    ] {
        assert_escaped(&host.run(verb));
    }
    let status = host.run("--json status").json();
    assert!(status.to_string().contains(&name_with_controls()));
}

#[test]
fn a_line_of_a_config_or_an_import_is_escaped() {
    let host = TestHost::simulated("");
    host.configure(&format!(
        "host.stop_units = 1.5e # {}\n\"{}\" = 1",
        name_with_controls(),
        name_with_controls()
    ));
    let validation = host.run("validate").exits(2).stderr_has("config.toml:1");
    assert!(!validation.stderr.contains(CONTROL_CHARACTERS));
    let yaml = "vgpu_definitions: [{pci_address: '17:00.0', \"a\\u202eb\": 1, mig_devices: {\"1g.10gb\\u202e\": 1}}]";
    let output = import_yaml(&host, "ansible", yaml).exits(0);
    assert_escaped(&output);
    host.configure(&output.stdout);
    host.run_ok("validate");
}

#[test]
fn the_log_has_one_line_for_each_entry() {
    let host = TestHost::simulated("--gpu t4@17:00.0");
    let nova = format!(
        "[nova]\nconfig_file = '/a.conf'\non_change = \"echo {}\\nforged\"\n",
        name_with_controls()
    );
    host.configure(&(definition("17:00.0", "equal_vgpus = 2") + &nova));
    let output = host.run_ok("apply");
    assert_escaped(&output);
    assert!(!output.stderr.contains("\nforged"), "{output}");
}

#[test]
fn the_stand_in_for_mdevctl_escapes_what_a_definition_holds() {
    let host = TestHost::simulated("--gpu t4@17:00.0");
    let definition = serde_json::json!({"mdev_type": name_with_controls(), "start": "manual", "attrs": [{"a": name_with_controls()}]});
    host.write(
        "etc/mdevctl.d/0000:17:00.0/11111111-1111-4111-8111-111111111111",
        definition.to_string(),
    );
    assert_escaped(&host.run_ok("mdevctl list --defined --verbose"));
    let dumped = host.run_ok("mdevctl list --defined --dumpjson");
    assert_escaped(&dumped);
    assert!(dumped.json().to_string().contains(&name_with_controls()));
}
