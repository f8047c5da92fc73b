//! Tests that every key is read when it is written in its usual form.

use std::time::Duration;

use super::*;
use vgpuctl_core::config::{LocalAccount, NovaRelease, PoolConfig, UserQuota};
use vgpuctl_core::model::{Glob, GpuMatcher};

#[test]
fn each_key_of_a_definition_is_read() {
    assert_specs(&[
        ("virtual_functions = []", "vfs []"),
        (
            r#"virtual_functions = [{ mdev_type = "a", index = 3 }, { mdev_type = "b", index = 0 }]"#,
            "vfs [3: a, 0: b]",
        ),
        (
            r#"[[vgpu_definitions.virtual_functions]]
               mdev_type = "nvidia-700"
               index = 255
               uuid = "dd6fb582-c587-5602-8c50-5145c69f3074"
               params = { enable_uvm = 1 }"#,
            "vfs [255: nvidia-700 dd6fb582-c587-5602-8c50-5145c69f3074 enable_uvm=1]",
        ),
        ("vgpus = {}", "vgpus []"),
        (
            r#"vgpus = { "A40-8Q" = 2, "A40-4Q" = 0 }"#,
            "vgpus [2 A40-8Q, 0 A40-4Q]",
        ),
        ("equal_vgpus = 256", "equal 256"),
        ("equal_vgpus = 4\nseries = \"C\"", "equal 4C"),
        ("passthrough = true", "passthrough"),
        ("unmanaged = true", "unmanaged"),
        (
            "passthrough = false\nunmanaged = false\nequal_vgpus = 2",
            "equal 2",
        ),
        ("mig_devices = {}", "vgpus []; mig []"),
        (
            r#"mig_devices = { "1c.2g.20gb" = 2, "1g.10gb+me" = 1 }"#,
            "vgpus []; mig [2 1c.2g.20gb, 1 1g.10gb+me]",
        ),
        (
            "virtual_functions = []\nmig_devices = { \"7g.80gb\" = 1 }",
            "vfs []; mig [1 7g.80gb]",
        ),
        ("equal_vgpus = 2\nparams = {}", "equal 2; params []"),
        (
            "equal_vgpus = 2\nparams = { b = 0, a = \"x\" }",
            "equal 2; params [a=x,b=0]",
        ),
        (
            "vgpus = {}\nscheduler = { policy = \"best-effort\" }",
            "vgpus []; best-effort",
        ),
        (
            "vgpus = {}\nscheduler = { policy = \"equal-share\" }",
            "vgpus []; equal-share",
        ),
        (
            "vgpus = {}\nscheduler = { policy = \"fixed-share\", time_slice_ms = 30 }",
            "vgpus []; fixed-share, 30 ms",
        ),
    ]);
}

#[test]
fn match_takes_a_model_a_device_id_or_both() {
    for (keys, model, device_id) in [
        (r#"model = "*A100*""#, Some("*a100*"), None),
        (r#"device_id = "10de:20b5""#, None, Some("10de:20b5")),
        (
            r#"model = "*", device_id = "10de:20b5""#,
            Some("*"),
            Some("10de:20b5"),
        ),
    ] {
        let config = Config::from_text(format!(
            "[[vgpu_definitions]]\nmatch = {{ {keys} }}\nvgpus = {{}}"
        ));
        let matcher = GpuMatcher {
            model: model.map(|glob| Glob::new(glob).unwrap()),
            device_id: device_id.map(|id| id.parse().unwrap()),
            ..GpuMatcher::default()
        };
        assert_problems(&config, &[]);
        assert_eq!(config.definitions[0].selector, GpuSelector::Match(matcher));
    }
}

#[test]
fn hostname_is_a_glob_in_any_case() {
    let glob = config_with_keys("vgpus = {}\nhostname = \"GPU0[1-3]*\"").definitions[0]
        .hostname
        .clone()
        .unwrap();
    assert!(glob.matches("gpu02.example.org") && !glob.matches("gpu04"));
}

#[test]
fn an_empty_file_has_the_defaults() {
    let config = Config::from_text("# nothing yet\n");
    assert!(summary(&config).is_empty() && !config.is_absent());
    assert_eq!(config.settings.host.deadline(), Duration::from_secs(90));
    assert_eq!(config.settings.settle(), Duration::from_secs(600));
    assert!(config.settings.finish_blocked() && config.settings.nova.is_none());
}

#[test]
fn each_setting_is_read() {
    let config = Config::from_text(
        r#"host = { domain_dirs = ["/srv/qemu"], stop_units = ["a.service", "b@1"], deadline = "2m" }
           daemon = { settle = 0, finish_blocked = true, poll = "5s", boot_deadline = 30 }
           nova = { release = 28, node = "gpu01.example.org" }
           [api]"#,
    );
    assert_problems(&config, &[]);
    let settings = config.settings;
    assert_eq!(settings.host.domain_dirs, ["/srv/qemu"]);
    assert_eq!(settings.host.stop_units, ["a.service", "b@1"]);
    assert_eq!(
        (
            settings.host.deadline().as_secs(),
            settings.settle().as_secs()
        ),
        (120, 0)
    );
    assert!(settings.finish_blocked());
    assert_eq!(
        (
            settings.poll().as_secs(),
            settings.boot_deadline().as_secs()
        ),
        (5, 30)
    );
    let nova = settings.nova.unwrap();
    assert_eq!(
        (nova.release, nova.node.as_deref()),
        (Some(NovaRelease(28)), Some("gpu01.example.org"))
    );
}

#[test]
fn an_empty_nova_table_turns_finish_blocked_off() {
    assert!(!Config::from_text("[nova]").settings.finish_blocked());
}

#[test]
fn a_pool_has_addresses_or_a_match() {
    let config = Config::from_text(
        r#"pools = [{ name = "lab", gpus = ["17:00.0", "65:00.0"] }, { name = "rest", match.model = "*" }]"#,
    );
    assert_problems(&config, &[]);
    let [lab, rest] = &config.pools[..] else {
        panic!("{:?}", config.pools)
    };
    let addresses =
        ["0000:17:00.0", "0000:65:00.0"].map(|text| GpuSelector::Address(text.parse().unwrap()));
    assert_eq!(
        (lab.name.as_str(), &lab.selectors[..]),
        ("lab", &addresses[..])
    );
    assert!(rest.name.as_str() == "rest" && matches!(rest.selectors[..], [GpuSelector::Match(_)]));
}

#[test]
fn each_key_of_a_pool_is_read() {
    let config = Config::from_text(
        r#"[[pools]]
           name = "lab"
           gpus = []
           users = ["alice", 1001]
           groups = "ml"
           clients = ["ci"]
           types = ["T4-4Q", 231]
           mixed_sizes = false
           quota = { devices = 1, memory_gb = 2, requests = 3, duration = "7d", priority = 200 }
           grace = 0
           notify = ["/a", "b c"]
           stop = "/d"
           command_deadline = "1m"
           idle_percent = 4
           max_requeues = 5
           max_auto_resets = 6
           auto_reset_backoff = "7s"
           fatal_xids = []"#,
    );
    assert_problems(&config, &[]);
    let pool = &config.pools[0];
    let seconds = Duration::from_secs;
    let accounts = vec![
        LocalAccount::User("alice".into()),
        LocalAccount::User("1001".into()),
        LocalAccount::Group("ml".into()),
    ];
    let expected = PoolConfig {
        accounts,
        clients: vec!["ci".into()],
        mixed_sizes: false,
        quota: UserQuota {
            book_ahead: None,
            bookings: None,
            devices: Some(1),
            memory_gb: Some(2),
            requests: Some(3),
            duration: Some(seconds(604_800)),
            priority: Some(200),
        },
        grace: seconds(0),
        notify: vec!["/a".into(), "b c".into()],
        stop: ["/bin/sh", "-c", "/d"].map(String::from).into(),
        command_deadline: seconds(60),
        idle_percent: 4,
        max_requeues: 5,
        max_auto_resets: 6,
        auto_reset_backoff: seconds(7),
        fatal_xids: Vec::new(),
        ..pool.clone()
    };
    assert_eq!((pool, pool.types.len()), (&expected, 2));
}
