//! Tests that a config gives the same values however people save, paste or type it.

use super::*;
use vgpuctl_core::config::NovaRelease;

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
    let curly = text
        .replace("= \"", "= \u{201c}")
        .replace("{ \"", "{ \u{201c}")
        .replace('"', "\u{201d}");
    let comment_in_windows_1252 = [
        b"# Salle caf\xe9",
        text.trim_start_matches("# Salle café").as_bytes(),
    ]
    .concat();
    vec![
        ("UTF-8 with a BOM", marked.clone().into()),
        (
            "UTF-16LE with a BOM and CRLF",
            utf16(&marked.replace('\n', "\r\n"), u16::to_le_bytes),
        ),
        ("UTF-16BE with a BOM", utf16(&marked, u16::to_be_bytes)),
        ("a comment in Windows-1252", comment_in_windows_1252),
        ("CRLF", text.replace('\n', "\r\n").into()),
        ("CRLF converted twice", text.replace('\n', "\r\r\n").into()),
        ("CR", text.replace('\n', "\r").into()),
        ("mixed line ends", text.replacen('\n', "\r\n", 3).into()),
        ("no last line end", text.trim_end().into()),
        ("Ctrl-Z at the end", format!("{text}\u{1a}").into()),
        (
            "tabs and trailing spaces",
            text.replace('\n', "  \n\t").into(),
        ),
        ("smart quotes", curly.into()),
        ("en dashes", text.replace('-', "\u{2013}").into()),
        ("no-break spaces", text.replace(' ', "\u{a0}").into()),
        (
            "zero-width spaces",
            text.replace('"', "\u{200b}\"\u{200b}").into(),
        ),
        (
            "a BOM inside, from joined files",
            text.replace("[[", "\u{feff}[[").into(),
        ),
        (
            "a code fence",
            format!("{}```\n", text.replace("# Salle café", "```toml")).into(),
        ),
    ]
}

#[test]
fn every_way_to_save_a_file_gives_the_same_values() {
    for (form, bytes) in saved_forms(CLEAN) {
        let config = Config::from_text(bytes);
        assert_eq!(
            summary(&config),
            ["0000:e3:00.0 vfs [1: GRID A100D-2-20C]; mig [3 2g.20gb]"],
            "{form}"
        );
        assert_eq!(
            config.settings.nova.unwrap().node.unwrap(),
            "nœud-1",
            "{form}"
        );
    }
}

#[test]
fn every_way_to_save_a_file_keeps_its_line_numbers() {
    for (_, bytes) in saved_forms(&CLEAN.replace("index", "indx")) {
        assert_problems(
            &Config::from_text(bytes),
            &[(9, "unknown-key", "did you mean `index`?")],
        );
    }
}

#[test]
fn a_path_in_a_valid_file_is_taken_as_written() {
    let config = Config::from_text("host.domain_dirs = \"/srv/\u{201c}a\u{2013}b\u{201d}\"");
    assert_eq!(
        config.settings.host.domain_dirs,
        ["/srv/\u{201c}a\u{2013}b\u{201d}"]
    );
}

#[test]
fn strings_stay_as_written_whether_or_not_the_syntax_around_them_is_repaired() {
    let strings = "[nova]\n\
        config_file = \"/etc/rack\u{2013}7\u{a0}\u{201c}b\u{201d}.conf\" # it's \u{201c}so\n\
        on_change = ['a\u{2019}s', \"\\\"\u{2014}\", \"\"\"\n```\n\u{201c}x\u{201d}\"\"\"\", \'\'\'\u{2018}y\u{2019}\'\'\']\n\
        flavors = { type = 700, name = 'GPU \u{2013} small', extra_specs = { a = ' \u{201c}b\u{201d}' } }\n\
        [api]\nadministrators = 'o\u{2019}brien'\n";
    for last_line in [
        "refresh = '5s'",
        "refresh = \u{201c}5s\"",
        "refresh\u{a0}= \"5s\u{201d}",
        "```",
    ] {
        let config = Config::from_text(format!("{strings}{last_line}"));
        assert_problems(&config, &[]);
        let nova = config.settings.nova.unwrap();
        assert_eq!(
            nova.config_file.unwrap(),
            "/etc/rack\u{2013}7\u{a0}\u{201c}b\u{201d}.conf"
        );
        assert_eq!(
            nova.on_change,
            [
                "a\u{2019}s",
                "\"\u{2014}",
                "```\n\u{201c}x\u{201d}\"",
                "\u{2018}y\u{2019}"
            ]
        );
        let (_, flavor) = &nova.flavors[0];
        assert_eq!(flavor.name.as_ref().unwrap().value, "GPU \u{2013} small");
        assert_eq!(flavor.extra_specs["a"], " \u{201c}b\u{201d}");
        assert_eq!(
            config.settings.api.administrators,
            [vgpuctl_core::config::LocalAccount::User(
                "o\u{2019}brien".into()
            )]
        );
    }
}

#[test]
fn a_string_that_cannot_be_read_as_written_is_refused_with_the_cause() {
    let unclosed = Config::from_text("nova.on_change = \u{2018}echo it\u{2019}s\u{2019}");
    assert_problems(&unclosed, &[(1, "syntax", "U+2019")]);
    let windows_1252 = Config::from_text(b"host.domain_dirs = '/srv/caf\xe9'");
    assert_problems(&windows_1252, &[(1, "bad-value", "save it as UTF-8")]);
    let unmarked = Config::from_text(utf16("[nova]", u16::to_le_bytes));
    assert_problems(&unmarked, &[(1, "syntax", "save it as UTF-8")]);
    assert_problems(
        &Config::from_text("host.domain_dirs = '/srv '"),
        &[(1, "bad-value", "white space")],
    );
    assert_problems(
        &Config::from_text("api.readers = 'a\u{202e}b'"),
        &[(1, "bad-value", "U+202E")],
    );
}

#[test]
fn a_pasted_address_is_read() {
    for text in [
        "e3:00.0",
        "00000000:E3:00.0",
        "pci_0000_e3_00_0",
        "pci@0000:e3:00.0",
        " 0000:e3:00.0\\n",
    ] {
        let config = Config::from_text(format!(
            "[[vgpu_definitions]]\npci_address = \"{text}\"\nvgpus = {{}}"
        ));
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
        let config = config_with_keys(&format!(
            "virtual_functions = [{{ mdev_type = {value}, index = 0 }}]"
        ));
        let Ok(Some(spec)) = &config.definitions[0].spec else {
            panic!("{value}: {config:?}")
        };
        let GpuVgpusSpec::OnVfs(entries) = &spec.vgpus.value else {
            panic!("{value}: {spec:?}")
        };
        let names = |number, name| {
            entries[0]
                .type_ref
                .value
                .matches(&vgpuctl_core::model::VgpuTypeId::nvidia(number), name)
        };
        assert!(
            names(700, "GRID A100D-2-20C") && !names(699, "GRID A100D-1-10C"),
            "{value}"
        );
    }
}

#[test]
fn a_pool_takes_a_type_s_number_as_a_definition_does() {
    let config =
        Config::from_text("[[pools]]\nname = 'lab'\ngpus = ['0000:17:00.0']\ntypes = [700]\n");
    assert_problems(&config, &[]);
    let id = vgpuctl_core::model::VgpuTypeId::nvidia(700);
    assert!(
        config.pools[0].types[0]
            .value
            .matches(&id, "GRID A100D-2-20C")
    );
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
        let keys =
            format!("virtual_functions = [{{ mdev_type = 700, index = 0, uuid = '{text}' }}]");
        assert_specs(&[(&keys, "vfs [0: 700 dd6fb582-c587-5602-8c50-5145c69f3074]")]);
    }
}

#[test]
fn values_are_read_as_templates_and_tools_spell_them() {
    assert_specs(&[
        (
            "mig_devices = { 'MIG 2g.20gb' = '3' }",
            "vgpus []; mig [3 2g.20gb]",
        ),
        (
            "mig_devices = { 'nvidia.com/mig-1g.10gb.me' = 1.0 }",
            "vgpus []; mig [1 1g.10gb+me]",
        ),
        (
            "mig_devices = { 1g.10gb = 1, 1c.2g.20gb = 2 }",
            "vgpus []; mig [1 1g.10gb, 2 1c.2g.20gb]",
        ),
        (
            "[vgpu_definitions.mig_devices]\n1G.10GB = 1\n1g.20gb = 2",
            "vgpus []; mig [1 1g.10gb, 2 1g.20gb]",
        ),
        (
            "virtual_functions = { mdev_type = 700, index = ' 08 ' }",
            "vfs [8: 700]",
        ),
        ("vgpus = {\n  A40-4Q = '2',\n}", "vgpus [2 A40-4Q]"),
        ("equal_vgpus = '4.0'\nseries = 'q-series'", "equal 4Q"),
        ("passthrough = 'True'", "passthrough"),
        ("unmanaged = 'yes'\npassthrough = 'no'", "unmanaged"),
        (
            "vgpus = {}\nparams = 'b=0, a = 1,'",
            "vgpus []; params [a=1,b=0]",
        ),
        (
            "vgpus = {}\nparams = { a = true, b = false, c = 0x10 }",
            "vgpus []; params [a=1,b=0,c=0x10]",
        ),
        (
            "vgpus = {}\nscheduler = { policy = 'Best Effort' }",
            "vgpus []; best-effort",
        ),
        (
            "vgpus = {}\nscheduler = { policy = 'EQUAL_SHARE', time_slice_ms = '2' }",
            "vgpus []; equal-share, 2 ms",
        ),
    ]);
    let single_brackets =
        Config::from_text("[vgpu_definitions]\npci_address = '17:00.0'\nvgpus = {}");
    assert_eq!(summary(&single_brackets), ["0000:17:00.0 vgpus []"]);
}

#[test]
fn times_and_releases_have_several_spellings() {
    for value in ["90", "90.0", "'90'", "'90s'", "'1m 30s'", "'1min30sec'"] {
        assert_eq!(
            Config::from_text(format!("daemon.settle = {value}"))
                .settings
                .settle()
                .as_secs(),
            90
        );
    }
    for value in ["29", "'29.2.0'", "2024.1", "'2024.1'", "'Caracal'"] {
        let nova = Config::from_text(format!("nova.release = {value}"))
            .settings
            .nova
            .unwrap();
        assert_eq!(nova.release, Some(NovaRelease(29)), "{value}");
    }
}
