//! Schemathesis generates requests, and checks the answers against `docs/openapi.json`.

use crate::harness::{TestHost, array_items, repository_root};
use crate::http::{ADMIN_TOKEN, TcpDaemon};
use crate::tool;

/// A valid request may be refused, since no schema can say which GPUs a host has, how they can be
/// partitioned, what is taken, or how many jobs are waiting.
const SETTINGS: &str = r#"
[checks.positive_data_acceptance]
expected-statuses = ["2xx", "404", "409", "422", "429"]
"#;

#[test]
fn schemathesis_finds_nothing() {
    let host = TestHost::simulated("");
    let served = TcpDaemon::start(&host, "[[pools]]\nname = 'lab'\ngpus = ['0000:17:00.0']\n");
    let administrator = served.anonymous_client().with_token(ADMIN_TOKEN);
    administrator.run_job(
        "GpuCreatePartition",
        serde_json::json!({"partitionCount": 4}),
    );
    host.run_ok("sim start-guest render-1 --vgpu 0000:65:00.4");
    host.write("schemathesis.toml", SETTINGS);

    let mut command = tool(&host, "venv/bin/schemathesis");
    command
        .args(["--config-file", "host/schemathesis.toml", "run"])
        .arg(repository_root().join("docs/openapi.json"));
    command.args([
        "--url",
        &served.api_url,
        "--tls-verify",
        "host/tls/ca.pem",
        "--checks",
        "all",
        "--seed",
        "1",
    ]);
    command.args([
        "--header",
        &format!("Authorization: Bearer {ADMIN_TOKEN}"),
        "--max-examples",
        "100",
    ]);
    let output = command.output().unwrap();
    let printed = String::from_utf8_lossy(&[output.stdout, output.stderr].concat()).into_owned();
    println!("{printed}");
    let operations = std::fs::read_to_string(repository_root().join("docs/openapi.json"))
        .unwrap()
        .matches("\"operationId\"")
        .count();
    assert!(output.status.success() && printed.contains(&format!("Tested: {operations}")));

    assert!(
        array_items(&administrator.get("/v1/jobs").expect_status(200)["value"]).len() > 10,
        "few requests were accepted"
    );
    host.assert_no_harm();
}
