//! Tests that `docs/config.schema.json` has the keys and the ranges that the config reader has.

use std::collections::BTreeSet;

use serde_json::Value;
use vgpuctl_core::config::Config;
use vgpuctl_core::model::Problem;

/// Each entry is a table of the config, as its pointer in the schema and as TOML.
/// `KEY` stands where one more key can go.
const TABLES: [(&str, &str); 16] = [
    ("", "KEY"),
    ("/properties/host", "host = { KEY }"),
    ("/properties/daemon", "daemon = { KEY }"),
    ("/properties/api", "api = { KEY }"),
    (
        "/properties/cluster",
        "cluster = { name = 'a', kubeconfig = '/a', KEY }",
    ),
    ("/properties/kubernetes", "kubernetes = { KEY }"),
    ("/properties/nova", "nova = { KEY }"),
    (
        "/properties/nova/properties/flavor_defaults",
        "nova.flavor_defaults = { KEY }",
    ),
    ("/definitions/flavor", "nova.flavors = { type = 'a', KEY }"),
    ("/definitions/client", "api.clients = { KEY }"),
    (
        "/definitions/definition",
        "vgpu_definitions = { pci_address = '17:00.0', KEY }",
    ),
    (
        "/definitions/match",
        "vgpu_definitions = { vgpus = {}, match = { KEY } }",
    ),
    (
        "/definitions/virtual_function",
        "vgpu_definitions = { pci_address = '17:00.0', virtual_functions = { mdev_type = 'a', KEY } }",
    ),
    (
        "/definitions/definition/properties/scheduler",
        "vgpu_definitions = { pci_address = '17:00.0', vgpus = {}, scheduler = { policy = 'equal-share', KEY } }",
    ),
    (
        "/definitions/pool",
        "pools = { name = 'a', gpus = [], notify = '/a', KEY }",
    ),
    (
        "/definitions/pool/properties/quota",
        "pools = { name = 'a', gpus = [], quota = { KEY } }",
    ),
];

fn problems(table: &str, entry: &str) -> Vec<Problem> {
    Config::from_text(table.replace("KEY", entry))
        .all_problems()
        .cloned()
        .collect()
}

fn schema() -> Value {
    serde_json::from_str(include_str!("../../../docs/config.schema.json")).unwrap()
}

#[test]
fn each_table_has_the_keys_that_the_reader_knows() {
    let schema = schema();
    assert_eq!(
        schema
            .to_string()
            .matches(r#""additionalProperties":false"#)
            .count(),
        TABLES.len()
    );
    for (pointer, table) in TABLES {
        let problems = problems(table, "qqqqqqqqqqqq = 1");
        let known = problems
            .iter()
            .find_map(|problem| problem.remedy.strip_prefix("remove it; the keys here are "))
            .unwrap();
        let properties = schema.pointer(pointer).unwrap()["properties"]
            .as_object()
            .unwrap();
        assert_eq!(
            properties
                .keys()
                .map(String::as_str)
                .collect::<BTreeSet<_>>(),
            known.split(", ").collect(),
            "{pointer}"
        );
        assert!(
            properties
                .values()
                .all(|property| property["description"].is_string())
        );
    }
}

#[test]
fn each_number_has_the_range_that_the_reader_takes() {
    let schema = schema();
    let mut checked = 0;
    for (pointer, table) in TABLES {
        for (key, property) in schema.pointer(pointer).unwrap()["properties"]
            .as_object()
            .unwrap()
        {
            let Some((least, most)) = property["minimum"]
                .as_i64()
                .zip(property["maximum"].as_i64())
            else {
                continue;
            };
            let accepted = [least - 1, least, most, most + 1]
                .map(|number| problems(table, &format!("{key} = {number}")).is_empty());
            assert_eq!(accepted, [false, true, true, false], "{pointer} {key}");
            checked += 1;
        }
    }
    assert!(checked > 20, "{checked}");
}
