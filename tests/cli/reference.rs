//! Tests of `plan`, `apply`, `status` and `types` on the reference layout.

use serde_json::{Value, json};

use crate::harness::{
    MIG_GPU, REFERENCE_CONFIG, SLICED_GPU, TestHost, array_items, field_of_each, gpu_states,
};

/// Each row has the parent and the type of a vGPU in the reference layout, and the UUID that the
/// stackhpc.linux.vgpu role derives for that parent.
pub const REFERENCE_VGPUS: [[&str; 3]; 6] = [
    [
        "0000:17:00.4",
        "nvidia-700",
        "dd6fb582-c587-5602-8c50-5145c69f3074",
    ],
    [
        "0000:17:00.5",
        "nvidia-700",
        "2ad6719e-3c59-5abb-88a2-2a58d5cdc731",
    ],
    [
        "0000:17:00.6",
        "nvidia-700",
        "20ea2e23-0a9e-55ed-a5bb-995a001b9135",
    ],
    [
        "0000:17:00.7",
        "nvidia-699",
        "d653695a-1d45-5cc7-ad27-3effa0f68f22",
    ],
    [
        "0000:65:00.4",
        "nvidia-697",
        "18676236-88e2-5b11-90d6-4f9202351bb5",
    ],
    [
        "0000:65:00.5",
        "nvidia-697",
        "c53ebe2a-9678-5e86-8bc2-77f8328cb250",
    ],
];

/// Returns the parent, the type and the UUID of each vGPU that `status` lists.
pub fn listed_vgpus(host: &TestHost) -> Vec<Value> {
    let status = host.run_json("status", 0);
    let vgpus = array_items(&status["gpus"])
        .iter()
        .flat_map(|gpu| array_items(&gpu["vgpus"]));
    vgpus
        .map(|vgpu| json!([vgpu["parent"], vgpu["type"], vgpu["uuid"]]))
        .collect()
}

/// Returns what `listed_vgpus` gives for the reference layout on a host with mdevs.
pub fn reference_mdevs() -> Vec<Value> {
    REFERENCE_VGPUS.iter().map(|vgpu| json!(vgpu)).collect()
}

#[test]
fn apply_converges_once_and_restores_the_same_vgpus_after_a_reboot_or_a_driver_reload() {
    let without_uuids: Vec<Value> = REFERENCE_VGPUS
        .iter()
        .map(|[parent, vgpu_type, _]| json!([parent, vgpu_type, null]))
        .collect();
    for (init_arguments, expected) in [
        ("--interface mdev --driver 580", reference_mdevs()),
        ("--interface mdev --driver 535", reference_mdevs()),
        ("--interface vfio", without_uuids),
    ] {
        let host = TestHost::simulated(init_arguments);
        host.configure(REFERENCE_CONFIG);
        assert_eq!(
            host.run_json("apply", 0)["changed"],
            true,
            "{init_arguments}"
        );
        assert_eq!(listed_vgpus(&host), expected, "{init_arguments}");

        let log = host.driver_log();
        let second_apply = host.run_json("apply", 0);
        assert_eq!(
            (&second_apply["changed"], gpu_states(&second_apply)),
            (&json!(false), vec!["converged"; 2]),
            "{init_arguments}"
        );
        assert_eq!(host.driver_log(), log, "{init_arguments}");

        for disruption in ["sim reboot", "sim reload-driver"] {
            host.run_ok(disruption);
            assert!(
                listed_vgpus(&host).is_empty(),
                "{init_arguments}: {disruption}"
            );
            host.run_ok("apply");
            assert_eq!(
                listed_vgpus(&host),
                expected,
                "{init_arguments}: {disruption}"
            );
        }
    }
}

#[test]
fn the_plan_lists_the_steps_that_apply_then_takes() {
    let host = TestHost::simulated("");
    host.configure(REFERENCE_CONFIG);
    let plan = host.run_json("plan", 0);
    assert_eq!(
        (&plan["changed"], &plan["problems"]),
        (&json!(true), &json!([]))
    );
    assert_eq!(
        field_of_each(&plan["gpus"], "pci_address"),
        [MIG_GPU, SLICED_GPU]
    );
    assert_eq!(gpu_states(&plan), ["pending"; 2]);
    let mig_actions = [
        &["set_mig_mode", "enable_vfs"][..],
        &["create_mig_instance"; 4],
        &["create_vgpu"; 4],
    ]
    .concat();
    assert_eq!(
        field_of_each(&plan["gpus"][0]["steps"], "action"),
        mig_actions
    );
    assert_eq!(
        field_of_each(&plan["gpus"][1]["steps"], "action"),
        ["enable_vfs", "create_vgpu", "create_vgpu"]
    );
    host.run_ok("plan").stdout_has("  ~ turn MIG mode on\n  + enable 20 VFs\n").stdout_has(
        "  + create vGPU GRID A100D-40C on 0000:65:00.5 (c53ebe2a-9678-5e86-8bc2-77f8328cb250)\n\n\
         Plan: 12 to add, 1 to change, 0 to remove.\n",
    );

    let applied = host.run_json("apply", 0);
    assert_eq!(gpu_states(&applied), ["converged"; 2]);
    for index in 0..2 {
        assert_eq!(
            applied["gpus"][index]["steps"],
            plan["gpus"][index]["steps"]
        );
    }
    host.run_ok("plan").stdout_has("Nothing to do.\n");
}

#[test]
fn status_has_the_fields_that_scripts_rely_on() {
    let host = TestHost::with_reference_layout();
    host.run_ok(&format!(
        "sim start-guest render-1 --vgpu {}",
        REFERENCE_VGPUS[0][2]
    ));
    host.run_ok("sim start-guest resting --vgpu 0000:17:00.5");
    host.run_ok("sim stop-guest resting");
    let gpu = host.run_json("status", 0)["gpus"][0].take();
    let fields =
        |value: &Value, keys: &[&str]| keys.iter().map(|key| value[key].clone()).collect::<Value>();

    assert_eq!(
        fields(&gpu, &["pci_address", "model", "state", "problems"]),
        json!([MIG_GPU, "NVIDIA A100 80GB PCIe", "converged", []])
    );
    let instances = array_items(&gpu["mig_instances"])
        .iter()
        .map(|instance| fields(instance, &["profile", "start", "size"]));
    assert_eq!(
        instances.collect::<Value>(),
        json!([
            ["2g.20gb", 0, 2],
            ["2g.20gb", 2, 2],
            ["2g.20gb", 4, 2],
            ["1g.10gb", 6, 1]
        ])
    );
    let vgpus = &gpu["vgpus"];
    assert_eq!(
        field_of_each(vgpus, "use"),
        ["held", "claimed", "idle", "idle"]
    );
    assert_eq!(vgpus[0]["type_name"], "GRID A100D-2-20C");
    assert_eq!(
        fields(&vgpus[0]["guests"][0], &["name", "running"]),
        json!(["render-1", true])
    );
    assert_eq!(
        fields(&vgpus[1]["guests"][0], &["name", "running"]),
        json!(["resting", false])
    );
    assert_eq!(vgpus[2]["guests"], json!([]));
    let domain = std::fs::read_to_string(host.path("etc/libvirt/qemu/render-1.xml")).unwrap();
    assert!(
        domain.contains(&format!(
            "<uuid>{}</uuid>",
            field_of_each(&vgpus[0]["guests"], "uuid")[0]
        )),
        "{domain}"
    );
}

#[test]
fn types_says_how_many_still_fit() {
    let host = TestHost::simulated("");
    let available = |list: &str, key: &str, name: &str| {
        let gpus = host.run_json(&format!("types {MIG_GPU}"), 0)["gpus"].take();
        assert_eq!(field_of_each(&gpus, "pci_address"), [MIG_GPU]);
        array_items(&gpus[0][list])
            .iter()
            .find(|row| row[key] == name)
            .unwrap()["available"]
            .clone()
    };
    assert_eq!(available("types", "type", "nvidia-700"), 3);
    assert_eq!(available("mig_profiles", "profile", "1g.10gb"), 7);
    let listing = host
        .run_ok("types")
        .stdout_has(MIG_GPU)
        .stdout_has(SLICED_GPU);
    let row = listing
        .stdout
        .lines()
        .find(|line| line.contains("nvidia-700"))
        .unwrap();
    assert_eq!(
        row.split_whitespace().collect::<Vec<_>>().join(" "),
        "nvidia-700 GRID A100D-2-20C 20 GiB MIG 2g.20gb 3 3"
    );

    host.configure(REFERENCE_CONFIG);
    host.run_ok("apply");
    host.configure("a broken config is not in the way");
    assert_eq!(available("types", "type", "nvidia-700"), 0);
    assert_eq!(available("mig_profiles", "profile", "1g.10gb"), 0);
}

#[test]
fn the_read_only_verbs_write_nothing() {
    let host = TestHost::simulated("");
    host.configure(REFERENCE_CONFIG);
    for setup_command in [
        "sim log",
        "apply",
        "sim start-guest g --vgpu 0000:65:00.4",
        "sim reboot",
    ] {
        host.run_ok(setup_command);
        let before = host.files();
        for verb in [
            "plan",
            "status",
            "types",
            "validate",
            "validate --offline",
            "inventory",
            "nova config --planned",
        ] {
            host.run_ok(verb);
            assert!(
                host.files() == before,
                "`{verb}` wrote something after `{setup_command}`"
            );
        }
    }
}

#[test]
fn without_nvml_types_lists_what_sysfs_has_and_says_what_it_lacks() {
    // This driver branch lists no profiles while MIG mode is off, so the stored layout has none to
    // fall back on.
    let host = TestHost::converged("--driver 535", REFERENCE_CONFIG);
    host.run_ok("sim fault no-nvml");
    let listing = host
        .run_ok(&format!("types {SLICED_GPU}"))
        .stderr_has("NVML cannot be used");
    listing
        .stdout_has("GRID A100D-40C")
        .stdout_has("MIG profiles cannot be listed without NVML");
}
