//! `nova check` reads a hand-written config as Nova does: it passes exactly those that make Nova report the
//! inventory.

use serde_json::json;

use crate::harness::{Host, codes, definition};
use crate::python::Python;

const TYPES: &str = "[devices]\nenabled_mdev_types = nvidia-697,other\n[mdev_other]\ndevice_addresses = 0000:01:00.0\n";
const ADDRESSES: &str = "[mdev_nvidia-697]\ndevice_addresses = 0000:ca:00.4,0000:ca:00.5\n";
const CLASS: &str = "[mdev_nvidia-697]\nmdev_class = CUSTOM_NVIDIA_697\n";

/// The text is cut into files at each form feed. Gives the code of the first difference, if there is one.
#[track_caller]
fn verdict(nova: &mut Python, release: u32, host: &Host, text: &str) -> String {
    let dir = tempfile::tempdir().unwrap();
    for (number, part) in text.split('\x0c').enumerate() {
        std::fs::write(dir.path().join(format!("{number}.conf")), part).unwrap();
    }
    std::fs::write(dir.path().join("9.conf.bak"), "broken").unwrap();
    let theirs = nova.try_ask(host, &json!({"arguments": ["--config-dir", dir.path()]}));
    let ran = host.nova_check(&format!(
        "--json --nova-release {release} --nova-conf-dir {}",
        dir.path().display()
    ));
    let ours = ran.json();
    let inventory = host.json("inventory", 0)["providers"].take();
    let totals = |providers: &serde_json::Value| -> Vec<String> {
        let all = providers.as_object().into_iter().flatten();
        let classes = all.flat_map(|(name, p)| {
            p["inventories"]
                .as_object()
                .unwrap()
                .iter()
                .map(move |own| (name, own))
        });
        let mut lines: Vec<_> = classes
            .map(|(name, (class, own))| format!("{name} {class} {}", own["total"]))
            .collect();
        lines.sort();
        lines
    };
    let agrees = totals(&theirs["providers"]) == totals(&inventory);
    assert_eq!(
        ran.status.code(),
        Some(if agrees { 0 } else { 4 }),
        "{text}\n{theirs:#}\n{ran}"
    );
    let code = codes(&ours)
        .first()
        .filter(|_| !agrees)
        .map_or(String::new(), |code| (*code).to_owned());
    let is_fatal = code == "nova-conf-invalid"
        || ran.stdout.contains("cannot start")
        || ran.stdout.contains("refuses");
    assert_eq!(
        is_fatal,
        theirs["error"].is_string(),
        "{text}\n{theirs:#}\n{ran}"
    );
    code.trim_start_matches("nova-conf-").to_owned()
}

#[test]
fn mdev_sections_are_read_as_each_release_reads_them() {
    let host = Host::converged(
        "--gpu a100-80gb@ca:00.0",
        &definition("ca:00.0", "vgpus = { A100D-40C = 2 }"),
    );
    let good = format!("{TYPES}{ADDRESSES}{CLASS}");
    let with = |more: &str| format!("{good}{more}");
    let lone = "[devices]\nenabled_mdev_types = nvidia-697\n";
    // The text, and the verdicts for 28 and 34.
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
        (with(lone), "class", ""),
        (format!("{lone}{CLASS}"), "class", "class"),
        (with("[mdev_other]\ndevice_addresses ="), "class", ""),
        (with("max_instances = 1"), "", "total"),
        (with("max_instances = 2"), "", ""),
        (with("max_instances = 0"), "", "invalid"),
        (with("mdev_class = vGPU"), "invalid", "invalid"),
        (
            with(&format!("mdev_class = vGPU\n{lone}")),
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
    let (mut old, mut new) = (Python::nova(28), Python::nova(34));
    for (text, on_old, on_new) in cases {
        assert_eq!(
            [
                verdict(&mut old, 28, &host, &text),
                verdict(&mut new, 34, &host, &text)
            ],
            [on_old, on_new],
            "{text}"
        );
    }

    let roomy = Host::converged(
        "--gpu a100-80gb@ca:00.0",
        &definition("ca:00.0", "vgpus = { A100D-40C = 1 }"),
    );
    assert_eq!(verdict(&mut new, 34, &roomy, &good), "extra");
}

#[test]
fn pci_sections_are_read_as_nova_reads_them() {
    let host = Host::converged(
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
    let (first, second) = ("\"0000:CA:00.4\"", "\"ca:0.5\"");
    let good = format!("{head}{}\x0c[pci]\n{}", line(first), line(second));
    let mut nova = Python::nova(34);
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
        assert_eq!(verdict(&mut nova, 34, &host, &text), expected, "{text}");
    }
}
