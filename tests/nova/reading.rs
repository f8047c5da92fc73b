//! `nova check` reads a hand-written config as Nova does: it passes exactly those that make Nova report the
//! inventory.

use serde_json::json;

use crate::harness::{TestHost, definition, problem_codes};
use crate::python::PythonProcess;

const TYPES: &str = "[devices]\nenabled_mdev_types = nvidia-697,other\n[mdev_other]\ndevice_addresses = 0000:01:00.0\n";
const ADDRESSES: &str = "[mdev_nvidia-697]\ndevice_addresses = 0000:ca:00.4,0000:ca:00.5\n";
const CLASS: &str = "[mdev_nvidia-697]\nmdev_class = CUSTOM_NVIDIA_697\n";

/// Has both Nova and `nova check` read a config, and asserts that they agree. The text is split
/// into files at each form feed. The result is the code of the first difference from the inventory,
/// or empty if there is none.
#[track_caller]
fn first_difference(nova: &mut PythonProcess, release: u32, host: &TestHost, text: &str) -> String {
    let dir = tempfile::tempdir().unwrap();
    for (number, part) in text.split('\x0c').enumerate() {
        std::fs::write(dir.path().join(format!("{number}.conf")), part).unwrap();
    }
    std::fs::write(dir.path().join("9.conf.bak"), "broken").unwrap();
    let nova_answer = nova.try_ask(host, &json!({"arguments": ["--config-dir", dir.path()]}));
    let output = host.nova_check(&format!(
        "--json --nova-release {release} --nova-conf-dir {}",
        dir.path().display()
    ));
    let report = output.json();
    let inventory = host.run_json("inventory", 0)["providers"].take();
    let totals = |providers: &serde_json::Value| -> Vec<String> {
        let mut lines = Vec::new();
        for (name, provider) in providers.as_object().into_iter().flatten() {
            for (class, inventory) in provider["inventories"].as_object().unwrap() {
                lines.push(format!("{name} {class} {}", inventory["total"]));
            }
        }
        lines.sort();
        lines
    };
    let agrees = totals(&nova_answer["providers"]) == totals(&inventory);
    assert_eq!(
        output.status.code(),
        Some(if agrees { 0 } else { 4 }),
        "{text}\n{nova_answer:#}\n{output}"
    );
    let code = match problem_codes(&report).first() {
        Some(code) if !agrees => (*code).to_owned(),
        _ => String::new(),
    };
    let is_fatal = code == "nova-conf-invalid"
        || output.stdout.contains("cannot start")
        || output.stdout.contains("refuses");
    assert_eq!(
        is_fatal,
        nova_answer["error"].is_string(),
        "{text}\n{nova_answer:#}\n{output}"
    );
    code.trim_start_matches("nova-conf-").to_owned()
}

#[test]
fn mdev_sections_are_read_as_each_release_reads_them() {
    let host = TestHost::converged(
        "--gpu a100-80gb@ca:00.0",
        &definition("ca:00.0", "vgpus = { A100D-40C = 2 }"),
    );
    let good = format!("{TYPES}{ADDRESSES}{CLASS}");
    let with = |more: &str| format!("{good}{more}");
    let one_type = "[devices]\nenabled_mdev_types = nvidia-697\n";
    // Each case has a config, and the codes that releases 28 and 34 give for it.
    let cases = [
        (good.clone(), "", ""),
        (good.replace('\n', "\r\n").replace(" = ", ": "), "", ""),
        (
            good.replace("[devices]", "[DEVICES]")
                .replace("enabled_mdev", "enabled_vgpu"),
            "",
            "",
        ),
        (
            format!("{TYPES}{}{CLASS}", ADDRESSES.replace("mdev_", "vgpu_")),
            "",
            "",
        ),
        (
            with("device_addresses = '0000:ca:00.4,\t0000:ca:00.5,'\n; a comment"),
            "",
            "",
        ),
        (
            with("device_addresses =\n  0000:ca:00.4,\n  0000:ca:00.5\n"),
            "",
            "",
        ),
        (
            with("mdev_class = CUSTOM_${host}_697\n[DEFAULT]\nhost = NVIDIA"),
            "",
            "",
        ),
        (
            with("[vgpu_nvidia-697]\ndevice_addresses = 0000:ca:00.4"),
            "",
            "",
        ),
        (
            with("\x0c[vgpu_nvidia-697]\ndevice_addresses = 0000:ca:00.4"),
            "unlisted",
            "unlisted",
        ),
        (
            with(
                "\x0c[devices]\nenabled_mdev_types = other,more\n[mdev_more]\ndevice_addresses = 0000:02:00.0",
            ),
            "unlisted",
            "unlisted",
        ),
        (good.replace(":ca:", ":CA:"), "unlisted", "unlisted"),
        (good.replace("nvidia-697", "nvidia-696"), "type", "type"),
        (format!("{TYPES}{ADDRESSES}"), "class", "class"),
        (with(one_type), "class", ""),
        (format!("{one_type}{CLASS}"), "class", "class"),
        (with("[mdev_other]\ndevice_addresses ="), "class", ""),
        (with("max_instances = 1"), "", "total"),
        (with("max_instances = 2"), "", ""),
        (with("max_instances = 0"), "", "invalid"),
        (with("mdev_class = vGPU"), "invalid", "invalid"),
        (
            with(&format!("mdev_class = vGPU\n{one_type}")),
            "class",
            "invalid",
        ),
        (with("device_addresses = ca:00.4"), "invalid", "invalid"),
        (
            with("device_addresses = 0000:ca:00.4,0000:ca:00.5 # two"),
            "invalid",
            "invalid",
        ),
        (
            with("[mdev_other]\ndevice_addresses = 0000:ca:00.4"),
            "invalid",
            "invalid",
        ),
        (with("\n  # indented"), "invalid", "invalid"),
        (with("[libvirt] # a comment"), "invalid", "invalid"),
        (format!("\u{feff}{good}"), "invalid", "invalid"),
        (format!("debug = true\n{good}"), "invalid", "invalid"),
    ];
    let mut nova_28 = PythonProcess::nova(28);
    let mut nova_34 = PythonProcess::nova(34);
    for (text, code_on_28, code_on_34) in cases {
        assert_eq!(
            [
                first_difference(&mut nova_28, 28, &host, &text),
                first_difference(&mut nova_34, 34, &host, &text)
            ],
            [code_on_28, code_on_34],
            "{text}"
        );
    }

    let host_with_one_vgpu = TestHost::converged(
        "--gpu a100-80gb@ca:00.0",
        &definition("ca:00.0", "vgpus = { A100D-40C = 1 }"),
    );
    assert_eq!(
        first_difference(&mut nova_34, 34, &host_with_one_vgpu, &good),
        "extra"
    );
}

#[test]
fn pci_sections_are_read_as_nova_reads_them() {
    let host = TestHost::converged(
        "--interface vfio --gpu a100-80gb@ca:00.0",
        &definition("ca:00.0", "vgpus = { A100D-40C = 2 }"),
    );
    let head = "[filter_scheduler]\npci_in_placement = yes\n[pci]\nreport_in_placement = True\n\
                alias = {\"name\": \"a\", \"resource_class\": \"CUSTOM_NVIDIA_697\"}\n";
    let spec = |address: &str| {
        format!(
            "{{\"address\": {address}, \"resource_class\": \"nvidia-697\", \"managed\": \"false\"}}"
        )
    };
    let line = |address: &str| format!("device_spec = {}\n", spec(address));
    let first = "\"0000:CA:00.4\"";
    let second = "\"ca:0.5\"";
    let good = format!("{head}{}\x0c[pci]\n{}", line(first), line(second));
    let mut nova = PythonProcess::nova(34);
    for (text, expected) in [
        (good.clone(), ""),
        (
            format!(
                "{head}passthrough_whitelist = [{}, {}]",
                spec(first),
                spec(second)
            ),
            "",
        ),
        (
            format!(
                "{head}{}",
                line(r#"{"bus": "ca", "slot": "00", "function": "[45]$"}"#)
            ),
            "",
        ),
        (format!("{head}{}", line(first)), "unlisted"),
        (
            good.replace("\"managed\"", "\"product_id\": \"20b7\", \"managed\""),
            "unlisted",
        ),
        (
            good.replace("\"resource_class\": \"nvidia-697\", ", ""),
            "class",
        ),
        (format!("{good}{}", line("\"*:ca:01.*\"")), "extra"),
        (good.replace("= True", "= False"), "pci"),
        (good.replace("= yes", "= no"), "pci"),
        (format!("{head}{}", line("\"0000:ca:00.0\"")), "extra"),
        (format!("{good}device_spec = {{'address': '*'}}"), "invalid"),
        (
            format!("{good}device_spec = {{\"devname\": \"eth3\"}}"),
            "invalid",
        ),
        (format!("{good}{head}"), "invalid"),
        (format!("{good}{}", line("\"0000:zz:00.4\"")), "invalid"),
    ] {
        assert_eq!(
            first_difference(&mut nova, 34, &host, &text),
            expected,
            "{text}"
        );
    }
}
