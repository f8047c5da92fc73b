//! A file as people save or type it gives the values of a clean one.

use super::*;
use crate::config::NovaRelease;

const CLEAN: &str = r#"# Salle café
[nova]
node = "nœud-1"

[[vgpu_definitions]]
pci_address = "0000:e3:00.0"
mig_devices = { "2g.20gb" = 3 }
virtual_functions = [
  { mdev_type = "GRID A100D-2-20C", index = 1 },
]
"#;

fn utf16(text: &str, bytes: fn(u16) -> [u8; 2]) -> Vec<u8> {
    text.encode_utf16().flat_map(bytes).collect()
}

fn saved_forms(text: &str) -> Vec<(&'static str, Vec<u8>)> {
    let marked = format!("\u{feff}{text}");
    let curly = text.replace("= \"", "= \u{201c}").replace("{ \"", "{ \u{201c}").replace('"', "\u{201d}");
    let windows_1252 = |text: &str| encoding_rs::WINDOWS_1252.encode(text).0.into_owned();
    vec![
        ("UTF-8 with a BOM", marked.clone().into()),
        ("UTF-16LE with a BOM and CRLF", utf16(&marked.replace('\n', "\r\n"), u16::to_le_bytes)),
        ("UTF-16BE with a BOM", utf16(&marked, u16::to_be_bytes)),
        ("UTF-16LE", utf16(text, u16::to_le_bytes)),
        ("UTF-16BE", utf16(text, u16::to_be_bytes)),
        ("Windows-1252", windows_1252(text)),
        ("CRLF", text.replace('\n', "\r\n").into()),
        ("CRLF converted twice", text.replace('\n', "\r\r\n").into()),
        ("CR", text.replace('\n', "\r").into()),
        ("mixed line ends", text.replacen('\n', "\r\n", 3).into()),
        ("no last line end", text.trim_end().into()),
        ("Ctrl-Z at the end", format!("{text}\u{1a}").into()),
        ("tabs and trailing spaces", text.replace('\n', "  \n\t").into()),
        ("smart quotes in Windows-1252", windows_1252(&curly)),
        ("smart quotes", curly.into()),
        ("en dashes", text.replace('-', "\u{2013}").into()),
        ("no-break spaces", text.replace(' ', "\u{a0}").into()),
        ("zero-width spaces", text.replace('"', "\u{200b}\"\u{200b}").into()),
        ("a BOM inside, from joined files", text.replace("[[", "\u{feff}[[").into()),
        ("a code fence", format!("{}```\n", text.replace("# Salle café", "```toml")).into()),
    ]
}

#[test]
fn every_way_to_save_a_file_gives_the_same_values() {
    for (form, bytes) in saved_forms(CLEAN) {
        let config = Config::from_text(bytes);
        assert_eq!(summary(&config), ["0000:e3:00.0 vfs [1: GRID A100D-2-20C]; mig [3 2g.20gb]"], "{form}");
        assert_eq!(config.settings.nova.unwrap().node.unwrap(), "nœud-1", "{form}");
    }
}

#[test]
fn every_way_to_save_a_file_keeps_its_line_numbers() {
    for (_, bytes) in saved_forms(&CLEAN.replace("index", "indx")) {
        assert_problems(&Config::from_text(bytes), &[(9, "unknown-key", "did you mean `index`?")]);
    }
}

#[test]
fn a_path_in_a_valid_file_is_taken_as_written() {
    let config = Config::from_text("host.domain_dirs = \"/srv/\u{201c}a\u{2013}b\u{201d}\"");
    assert_eq!(config.settings.host.domain_dirs, ["/srv/\u{201c}a\u{2013}b\u{201d}"]);
}

#[test]
fn a_pasted_address_is_read() {
    for text in ["e3:00.0", "00000000:E3:00.0", "pci_0000_e3_00_0", "pci@0000:e3:00.0", " 0000:e3:00.0\\n"] {
        let config =
            Config::from_text(format!("[[vgpu_definitions]]\npci_address = \"{text}\"\nvgpus = {{}}"));
        assert_eq!(summary(&config), ["0000:e3:00.0 vgpus []"], "{text}");
    }
}

#[test]
fn a_pasted_type_names_that_type_and_no_other() {
    for value in [
        "700",
        "0x2bc",
        "'700'",
        "'NVIDIA-700 '",
        "'a100d-2-20c'",
        "'GRID  A100D\u{2011}2\u{2011}20C'",
        "'700 : GRID A100D-2-20C'",
        "'nvidia-700 (GRID A100D-2-20C)'",
    ] {
        let config = definition(&format!("virtual_functions = [{{ mdev_type = {value}, index = 0 }}]"));
        let Ok(Some(wish)) = &config.definitions[0].wish else { panic!("{value}: {config:?}") };
        let VgpuWish::OnVfs(entries) = &wish.vgpus.value else { panic!("{value}: {wish:?}") };
        let names =
            |number, name| entries[0].type_ref.value.names(&crate::model::TypeId::nvidia(number), name);
        assert!(names(700, "GRID A100D-2-20C") && !names(699, "GRID A100D-1-10C"), "{value}");
    }
}

#[test]
fn a_pasted_uuid_is_read() {
    for text in [
        "DD6FB582-C587-5602-8C50-5145C69F3074",
        "dd6fb582c58756028c505145c69f3074",
        "{dd6fb582-c587-5602-8c50-5145c69f3074}",
        "urn:uuid:dd6fb582-c587-5602-8c50-5145c69f3074",
        "mdev_dd6fb582_c587_5602_8c50_5145c69f3074",
        "mdev_dd6fb582_c587_5602_8c50_5145c69f3074_0000_17_00_4",
    ] {
        let keys = format!("virtual_functions = [{{ mdev_type = 700, index = 0, uuid = '{text}' }}]");
        assert_wishes(&[(&keys, "vfs [0: 700 dd6fb582-c587-5602-8c50-5145c69f3074]")]);
    }
}

#[test]
fn values_are_read_as_templates_and_tools_spell_them() {
    assert_wishes(&[
        ("mig_devices = { 'MIG 2g.20gb' = '3' }", "vgpus []; mig [3 2g.20gb]"),
        ("mig_devices = { 'nvidia.com/mig-1g.10gb.me' = 1.0 }", "vgpus []; mig [1 1g.10gb+me]"),
        ("mig_devices = { 1g.10gb = 1, 1c.2g.20gb = 2 }", "vgpus []; mig [1 1g.10gb, 2 1c.2g.20gb]"),
        ("[vgpu_definitions.mig_devices]\n1G.10GB = 1\n1g.20gb = 2", "vgpus []; mig [1 1g.10gb, 2 1g.20gb]"),
        ("virtual_functions = { mdev_type = 700, index = ' 08 ' }", "vfs [8: 700]"),
        ("vgpus = {\n  A40-4Q = '2',\n}", "vgpus [2 A40-4Q]"),
        ("equal_vgpus = '4.0'\nseries = 'q-series'", "equal 4Q"),
        ("passthrough = 'True'", "passthrough"),
        ("unmanaged = 'yes'\npassthrough = 'no'", "unmanaged"),
        ("vgpus = {}\nparams = 'b=0, a = 1,'", "vgpus []; params [a=1,b=0]"),
        ("vgpus = {}\nparams = { a = true, b = false, c = 0x10 }", "vgpus []; params [a=1,b=0,c=0x10]"),
        ("vgpus = {}\nscheduler = { policy = 'Best Effort' }", "vgpus []; best-effort"),
        (
            "vgpus = {}\nscheduler = { policy = 'EQUAL_SHARE', time_slice_ms = '2' }",
            "vgpus []; equal-share, 2 ms",
        ),
    ]);
    let single_brackets = Config::from_text("[vgpu_definitions]\npci_address = '17:00.0'\nvgpus = {}");
    assert_eq!(summary(&single_brackets), ["0000:17:00.0 vgpus []"]);
}

#[test]
fn times_and_releases_have_several_spellings() {
    for value in ["90", "90.0", "'90'", "'90s'", "'1m 30s'", "'1min30sec'"] {
        assert_eq!(Config::from_text(format!("daemon.settle = {value}")).settings.settle().as_secs(), 90);
    }
    for value in ["29", "'29.2.0'", "2024.1", "'2024.1'", "'Caracal'"] {
        let nova = Config::from_text(format!("nova.release = {value}")).settings.nova.unwrap();
        assert_eq!(nova.release, Some(NovaRelease(29)), "{value}");
    }
}
