//! A JSON Schema validator takes the example configs and what `init` prints, and refuses mistakes.

use crate::harness::{TestHost, repository_root, run};
use crate::tool;

const VALIDATE: &str = "
import json, sys, tomllib, jsonschema_rs
validator = jsonschema_rs.validator_for(json.load(open(sys.argv[1])))
print(validator.is_valid(tomllib.loads(sys.argv[2])))
";

#[test]
fn the_schema_takes_good_configs_and_refuses_bad_ones() {
    let host = TestHost::simulated("");
    let is_valid = |config: &str| {
        let mut python = tool(&host, "venv/bin/python");
        python
            .args(["-c", VALIDATE])
            .arg(repository_root().join("docs/config.schema.json"))
            .arg(config);
        run(&mut python).exits(0).stdout == "True\n"
    };
    assert!(is_valid(&host.run_ok("init").stdout));
    for entry in std::fs::read_dir(repository_root().join("config")).unwrap() {
        let config = std::fs::read_to_string(entry.unwrap().path()).unwrap();
        assert!(is_valid(&config), "{config}");
    }
    for mistake in [
        "[[vgpu_definitions]]\npci_adress = '17:00.0'\nequal_vgpus = 2",
        "[[vgpu_definitions]]\npci_address = '17:00.0'\nequal_vgpus = 0",
        "[[pools]]\nname = 'lab'",
        "host.domain_dirs = ['relative']",
    ] {
        assert!(!is_valid(mistake), "{mistake}");
    }
}
