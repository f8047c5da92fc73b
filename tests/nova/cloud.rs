//! `nova check` and the flavors, against a real Keystone and a Placement that Nova's own client has filled.

use std::sync::{LazyLock, Mutex};

use serde_json::{Value, json};

use crate::harness::{Host, REFERENCE, Ran, codes, definition, retyped, run};
use crate::python::{Python, keeping_files};

/// One for all tests, each of which has a node of its own. It ends with this process.
static CLOUD: LazyLock<(Value, Mutex<Python>)> = LazyLock::new(|| {
    let dir = std::path::Path::new(env!("CARGO_TARGET_TMPDIR")).join("cloud");
    _ = std::fs::remove_dir_all(&dir);
    std::fs::create_dir_all(&dir).unwrap();
    let mut server = Python::start(34, "serve_cloud.py", &[dir.as_os_str()]);
    (server.answer(), Mutex::new(server))
});

fn fact(key: &str) -> &'static str {
    CLOUD.0[key].as_str().unwrap()
}

fn admin() -> Vec<(&'static str, &'static str)> {
    vec![
        ("OS_AUTH_URL", fact("keystone")),
        ("OS_USERNAME", "admin"),
        ("OS_PASSWORD", fact("password")),
        ("OS_USER_DOMAIN_NAME", "Default"),
        ("OS_PROJECT_NAME", "admin"),
        ("OS_CACERT", fact("ca")),
        ("OS_API_TIMEOUT", "110"),
    ]
}

/// A hypervisor in the cloud.
struct Node {
    name: &'static str,
    host: Host,
    nova: Python,
}

impl Node {
    fn new(name: &'static str, init: &str, config: &str) -> Self {
        let host = Host::converged(&format!("--hostname {name} {init}"), config);
        let mut node = Self {
            name,
            host,
            nova: Python::nova(34),
        };
        node.ask(json!({}));
        node
    }

    /// With nothing more, nova-compute restarts and reports.
    #[track_caller]
    fn ask(&mut self, mut more: Value) -> Value {
        more["node"] = json!(self.name);
        ["placement", "token", "ca"]
            .into_iter()
            .for_each(|key| more[key] = json!(fact(key)));
        self.nova.ask(&self.host, &more)
    }

    fn apply(&self, config: &str) {
        self.host.configure(config);
        self.host.ok("apply");
    }

    fn check_with(&self, variables: &[(&str, &str)], arguments: &str) -> Ran {
        let ran = run(self
            .host
            .nova_check_command(arguments)
            .envs(variables.iter().copied()));
        for secret in ["s3cret", fact("credential_secret"), "gAAAA"] {
            assert!(
                !(ran.stdout.clone() + &ran.stderr).contains(secret),
                "{ran}"
            );
        }
        ran
    }

    #[track_caller]
    fn finds(&self, expected: &[&str]) -> Value {
        let found = self
            .check_with(&admin(), "--json")
            .exits(if expected.is_empty() { 0 } else { 4 })
            .json();
        assert_eq!(
            (codes(&found), found["placement"].is_string()),
            (expected.to_vec(), true),
            "{found:#}"
        );
        found["problems"].clone()
    }

    fn call(&self, method: &str, path: &str, body: Option<Value>) -> Value {
        let authority =
            reqwest::Certificate::from_pem(&std::fs::read(fact("ca")).unwrap()).unwrap();
        let client = reqwest::blocking::Client::builder()
            .tls_certs_only([authority])
            .no_proxy()
            .timeout(None)
            .build()
            .unwrap();
        let request = client.request(
            method.parse().unwrap(),
            format!("{}/{path}", fact("placement")),
        );
        let request = request
            .header("X-Auth-Token", fact("token"))
            .header("OpenStack-API-Version", "placement 1.28");
        let request = if let Some(body) = body {
            request.json(&body)
        } else {
            request
        };
        request
            .send()
            .unwrap()
            .error_for_status()
            .unwrap()
            .json()
            .unwrap_or_default()
    }

    fn uuid(&self, suffix: &str) -> String {
        let listed = self.call(
            "GET",
            &format!("resource_providers?name={}{suffix}", self.name),
            None,
        );
        listed["resource_providers"][0]["uuid"]
            .as_str()
            .unwrap()
            .to_owned()
    }

    /// Gives the server's id.
    fn allocate(&self, suffix: &str, class: &str) -> String {
        let server = uuid::Uuid::new_v5(
            &uuid::Uuid::NAMESPACE_DNS,
            format!("{}{suffix} guest", self.name).as_bytes(),
        );
        let body = json!({"allocations": {self.uuid(suffix): {"resources": {class: 1}}},
            "consumer_generation": null, "project_id": "p", "user_id": "u"});
        self.call("PUT", &format!("allocations/{server}"), Some(body));
        server.to_string()
    }

    /// The providers that each flavor may get, less the node's name.
    fn schedule(&mut self) -> Value {
        self.host.write(
            "controller.conf",
            self.host.ok("nova config --controller").stdout,
        );
        let answer = self.ask(json!({
            "arguments": ["--config-file", self.host.path("controller.conf")],
            "commands": self.host.ok("nova flavors").stdout,
            "ansible": self.host.ok("nova flavors --format ansible").stdout,
        }));
        assert_eq!(
            answer["flavors"],
            self.host.json("nova flavors", 0)["flavors"]
        );
        answer["candidates"]
            .to_string()
            .replace(&format!("{}_", self.name), "")
            .parse()
            .unwrap()
    }
}

fn says(problems: &Value, field: &str, text: &str) -> bool {
    problems
        .as_array()
        .unwrap()
        .iter()
        .any(|p| p[field].as_str().unwrap().contains(text))
}

#[test]
fn each_mismatch_of_mdevs_is_found_and_its_remedy_ends_it() {
    let files = keeping_files();
    let mut node = Node::new("mdevs", "", &format!("{REFERENCE}{files}"));
    node.finds(&[]);
    node.check_with(&admin(), "")
        .exits(0)
        .prints("Placement (https://127.0.0.1:")
        .prints("): agrees with the host\nPlacement");

    // Retyped, and nova-compute not restarted.
    let retyped = retyped("nvidia-696");
    node.apply(&format!("{retyped}{files}"));
    node.finds(&[
        "placement-class",
        "placement-traits",
        "placement-class",
        "placement-traits",
    ]);
    node.ask(json!({}));
    let found = node.finds(&["placement-traits"; 2]);
    for suffix in ["_pci_0000_65_00_4", "_pci_0000_65_00_5"] {
        let kept = [
            "CUSTOM_NVIDIA_696",
            "CUSTOM_NVIDIA_A100_80GB_PCIE",
            "OWNER_NOVA",
        ];
        assert!(
            says(
                &found,
                "remedy",
                &format!(
                    "set --trait {} {}`",
                    kept.join(" --trait "),
                    node.uuid(suffix)
                )
            ),
            "{found:#}"
        );
        node.call(
            "DELETE",
            &format!("resource_providers/{}/traits", node.uuid(suffix)),
            None,
        );
    }
    assert!(says(
        &node.finds(&["placement-traits"; 2]),
        "message",
        "lacks CUSTOM_NVIDIA_696"
    ));
    node.ask(json!({}));
    node.finds(&[]);

    // A vGPU moves to another VF, and Nova leaves the old provider behind.
    let server = node.allocate("_pci_0000_65_00_5", "CUSTOM_NVIDIA_696");
    node.finds(&[]);
    let (front, back) = retyped.rsplit_once("index = 1").unwrap();
    node.apply(&format!("{front}index = 2{back}{files}"));
    node.finds(&["placement-missing", "placement-unbacked", "placement-stale"]);
    node.ask(json!({}));
    let (found, stale) = (
        node.finds(&["placement-unbacked", "placement-stale"]),
        node.uuid("_pci_0000_65_00_5"),
    );
    assert!(
        says(&found, "message", &server)
            && says(
                &found,
                "remedy",
                &format!("resource provider delete {stale}")
            )
    );
    node.call("DELETE", &format!("allocations/{server}"), None);
    node.finds(&["placement-stale"]);
    node.call("DELETE", &format!("resource_providers/{stale}"), None);
    node.finds(&[]);

    // A guest's mdev is lost.
    node.allocate("_pci_0000_17_00_4", "CUSTOM_NVIDIA_700");
    node.host
        .ok("sim write /sys/bus/mdev/devices/dd6fb582-c587-5602-8c50-5145c69f3074/remove 1");
    node.finds(&["vgpus-absent", "nova-inactive-mdev", "placement-unbacked"]);
    node.host.ok("apply");
    node.finds(&[]);

    let misnamed = node
        .check_with(&admin(), "--node mdevs.example.org")
        .exits(4);
    misnamed
        .prints("Placement has no provider mdevs.example.org")
        .prints("did you mean mdevs?");
}

#[test]
fn a_wrong_total_is_found_and_providers_of_other_devices_are_left_alone() {
    let config = |count| {
        definition("ca:00.0", &format!("vgpus = {{ L40S-12Q = {count} }}")) + &keeping_files()
    };
    let mut node = Node::new(
        "vfio",
        "--interface vfio --gpu l40s@ca:00.0 --gpu t4@3b:00.0",
        &config(3),
    );
    for name in ["vfio_pci_0000_3b_00_0", "vfio:Open vSwitch agent"] {
        node.call(
            "POST",
            "resource_providers",
            Some(json!({"name": name, "parent_provider_uuid": node.uuid("")})),
        );
    }
    node.finds(&[]);
    node.apply(&config(4));
    assert!(says(
        &node.finds(&["placement-total"]),
        "message",
        "vfio_0000:CA:00.0 has a total of 3, and the host offers 4"
    ));
    node.ask(json!({}));
    node.finds(&[]);

    // With its last vGPU gone Nova still starts, and deletes the provider.
    node.apply(&config(0));
    node.finds(&["placement-stale"]);
    node.ask(json!({}));
    node.finds(&[]);
}

#[test]
fn each_flavor_finds_the_providers_of_its_type_and_no_others() {
    let tables = r#"
        classes = { A100D-1-10C = "VGPU", A100D-40C = "VGPU" }
        flavor_defaults = { ram = 4096, extra_specs = { "hw:cpu_policy" = "shared", "hw:hide_hypervisor_id" = true } }
        flavors = [
          { type = "nvidia-700", name = "it's $(big) {{ é }}", vcpus = 8, disk = 0, extra_specs.note = 'a="b" \ `c`' },
          { type = 700, name = "small" },
        ]"#;
    let mut node = Node::new(
        "flavors",
        "",
        &format!("{REFERENCE}{}{tables}", keeping_files()),
    );
    let twenties = ["pci_0000_17_00_4", "pci_0000_17_00_5", "pci_0000_17_00_6"];
    assert_eq!(
        node.schedule(),
        json!({"vgpu.a100d-40c": ["pci_0000_65_00_4", "pci_0000_65_00_5"], "vgpu.a100d-1-10c": ["pci_0000_17_00_7"],
               "it's $(big) {{ é }}": twenties, "small": twenties})
    );

    let config = definition("17:00.0", "equal_vgpus = 2")
        + &definition("65:00.0", "equal_vgpus = 4")
        + &keeping_files();
    for (name, more) in [
        ("aliases", ""),
        (
            "one-class",
            "live_migratable = true\nclasses = { 697 = 'CUSTOM_A', 696 = 'CUSTOM_A' }",
        ),
    ] {
        let mut node = Node::new(name, "--interface vfio", &format!("{config}{more}"));
        assert_eq!(
            node.schedule(),
            json!({"vgpu.a100d-40c": ["0000:17:00.0"], "vgpu.a100d-20c": ["0000:65:00.0"]})
        );
    }
}

#[test]
fn passwords_and_application_credentials_work_and_each_refusal_is_explained() {
    let node = Node::new("login", "", &format!("{REFERENCE}{}", keeping_files()));
    let (url, ca) = (fact("keystone"), fact("ca"));
    node.host.write(
        "etc/openstack/clouds.yaml",
        format!(
            "clouds:
  ops: &ops
    auth:
      auth_url: {url}/v3/
      username: admin
      project_name: admin
      domain_name: Default
    cacert: {ca}
    region_name: RegionOne
    identity_api_version: 3
    api_timeout: 110
  robot:
    <<: *ops
    auth_type: v3applicationcredential
    auth: {{auth_url: '{url}', application_credential_id: {}, application_credential_secret: '{}'}}
",
            fact("credential_id"),
            fact("credential_secret")
        ),
    );
    node.host.write(
        "etc/openstack/secure.yaml",
        json!({"clouds": {"ops": {"auth": {"password": fact("password")}}}}).to_string(),
    );
    let passes = |variables: &[(&str, &str)], arguments| {
        node.check_with(variables, arguments)
            .exits(0)
            .prints("Placement (https")
    };
    passes(&[], "--os-cloud ops");
    passes(&[("OS_CLOUD", "robot"), ("OS_USERNAME", "somebody")], "");
    let credential = [
        ("OS_APPLICATION_CREDENTIAL_NAME", "check"),
        (
            "OS_APPLICATION_CREDENTIAL_SECRET",
            fact("credential_secret"),
        ),
    ];
    passes(&[admin(), credential.to_vec()].concat(), "");
    passes(
        &[
            admin(),
            vec![
                ("OS_AUTH_TYPE", "token"),
                ("OS_TOKEN", fact("token")),
                ("OS_PASSWORD", ""),
            ],
        ]
        .concat(),
        "",
    );
    passes(
        &[admin(), vec![("OS_CACERT", ""), ("OS_INSECURE", "true")]].concat(),
        "",
    );

    for (change, status, text) in [
        (
            ("OS_PASSWORD", "wrong s3cret"),
            1,
            "does not accept the credentials (401)",
        ),
        (("OS_USERNAME", "reader"), 1, "denies access (403)"),
        (("OS_CACERT", ""), 1, "cannot be trusted"),
        (
            ("OS_INTERFACE", "internal"),
            2,
            "it has public in RegionOne",
        ),
        (
            ("OS_REGION_NAME", "Two"),
            2,
            "no public endpoint of Placement in Two",
        ),
    ] {
        let ran = node
            .check_with(&[admin(), vec![change]].concat(), "")
            .exits(status)
            .says(text);
        ran.prints("Placement: could not be checked");
    }
}
