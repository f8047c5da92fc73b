//! Tests of the metrics and the example alerts, in a real Prometheus.

use std::collections::BTreeSet;
use std::fs::File;
use std::net::TcpListener;
use std::process::{Child, Stdio};

use serde_json::Value;

use crate::harness::{BINARY, REFERENCE_CONFIG, TestHost, array_items, repository_root, run};
use crate::http::TestApiClient;
use crate::http::{READER_TOKEN, TcpDaemon, eventually};
use crate::running::DaemonProcess;
use crate::store::TestStore;
use crate::tool;

const PROMTOOL: &str = "prometheus/usr/bin/promtool";
const ALERTS: &str = "packaging/prometheus/alerts.yml";
const AWKWARD_GUEST_NAME: &str = "a \"b\"} 1\nup{job=\"x\\\"} 0 # é";

struct PrometheusServer {
    process: Child,
    address: String,
}

impl PrometheusServer {
    fn start(host: &TestHost, config: &str) -> Self {
        host.write("prometheus.yml", config);
        let address = TcpListener::bind("127.0.0.1:0")
            .unwrap()
            .local_addr()
            .unwrap()
            .to_string();
        let mut command = tool(host, "prometheus/usr/bin/prometheus");
        command.args([
            "--config.file=host/prometheus.yml",
            "--storage.tsdb.path=data",
            "--web.listen-address",
            &address,
        ]);
        let process = command
            .stdout(Stdio::null())
            .stderr(Stdio::inherit())
            .spawn()
            .unwrap();
        Self { process, address }
    }

    /// Repeats the query until it has a result.
    fn query(&self, expression: &str) -> Vec<Value> {
        let client = reqwest::blocking::Client::builder()
            .no_proxy()
            .tls_certs_only([])
            .build()
            .unwrap();
        let url = reqwest::Url::parse_with_params(
            &format!("http://{}/api/v1/query", self.address),
            [("query", expression)],
        )
        .unwrap();
        eventually(|| {
            let reply = client
                .get(url.clone())
                .send()
                .and_then(|reply| reply.json::<Value>());
            let reply = reply.map_err(|error| error.to_string())?;
            reply["data"]["result"]
                .as_array()
                .filter(|series| !series.is_empty())
                .cloned()
                .ok_or(format!("{expression}: {reply}"))
        })
    }
}

impl Drop for PrometheusServer {
    fn drop(&mut self) {
        _ = self.process.kill();
        _ = self.process.wait();
    }
}

/// Builds a host that has every metric but those of pools, and a guest whose name looks like a
/// metric.
fn busy_host() -> (TestHost, TcpDaemon) {
    let host = TestHost::with_reference_layout();
    run(host
        .command("sim start-guest --vgpu 0000:65:00.4")
        .arg(AWKWARD_GUEST_NAME))
    .exits(0);
    run(host
        .command("sim load-guest --percent 40 --framebuffer-mib 40000 --unlicensed")
        .arg(AWKWARD_GUEST_NAME))
    .exits(0);
    host.run_ok("sim start-guest render-2 --vgpu 0000:65:00.5");
    host.run_ok("sim write /sys/bus/mdev/devices/dd6fb582-c587-5602-8c50-5145c69f3074/remove 1");
    host.run_ok("sim fault fail create-vgpu");
    let served = TcpDaemon::start(
        &host,
        &(REFERENCE_CONFIG.to_owned() + "[[vgpu_definitions]]\nmatch.model = 'none'\n"),
    );
    (host, served)
}

fn metrics_of_a_pool(init_arguments: &str, commands: &[&str], awaited: &str) -> String {
    let host = TestHost::simulated(init_arguments);
    let served = TcpDaemon::start(&host, "[[pools]]\nname = 'lab'\nmatch.model = '*'\n");
    for command in commands {
        host.run_ok(command);
    }
    let scraper = served
        .authority
        .client(&served.metrics_url, None)
        .with_token(READER_TOKEN);
    eventually(|| {
        let text = scraper.get("/metrics").text;
        if text.contains(awaited) {
            Ok(text)
        } else {
            Err(awaited)
        }
    })
}

/// promtool reads Prometheus' own text format. That names a counter with its `_total` in every line, which OpenMetrics
/// does only in the samples.
fn in_text_format(open_metrics: String) -> String {
    let counters = open_metrics
        .lines()
        .filter_map(|line| line.strip_prefix("# TYPE ")?.strip_suffix(" counter"));
    counters.fold(open_metrics.clone(), |text, name| {
        text.replace(&format!(" {name} "), &format!(" {name}_total "))
    })
}

fn metrics_of_a_queue() -> String {
    metrics_of_a_pool(
        "",
        &["request create --size 2 --duration 1h"; 2],
        "vgpuctl_pool_next_start",
    )
}

fn metrics_of_a_fault() -> String {
    metrics_of_a_pool(
        "",
        &["sim fault xid 79 --gpu 0000:17:00.0"],
        "vgpuctl_gpu_fault_info",
    )
}

fn metrics_of_a_share() -> String {
    let commands = [
        "share create a --percent 5 --memory 9MiB",
        "sim start-container a --device vgpuctl.io/share=a --memory-mib 9",
        "sim start-container b --device vgpuctl.io/share=a --memory-mib 9 --percent 3 --bypass-mps",
    ];
    metrics_of_a_pool(
        "--interface compute --gpu t4@0000:3b:00.0",
        &commands,
        "vgpuctl_container_utilization",
    )
}

#[test]
fn prometheus_scrapes_the_daemon_and_its_alerts_go_off() {
    let (host, served) = busy_host();
    // Prometheus gets the scrape config of the manual, with this test's paths.
    let manual =
        std::fs::read_to_string(repository_root().join("docs/guides/monitoring.md")).unwrap();
    let example = manual
        .split("```yaml\n")
        .nth(1)
        .unwrap()
        .split("```")
        .next()
        .unwrap();
    let config = example
        .replace(
            "gpu01.example.org:9444",
            &served.metrics_url["https://".len()..],
        )
        .replace(
            "/etc/prometheus/vgpuctl/alerts.yml",
            repository_root().join(ALERTS).to_str().unwrap(),
        )
        .replace(
            "/etc/prometheus/vgpuctl/",
            host.path("tls/").to_str().unwrap(),
        )
        .replace("prometheus.token", "dashboard.token");
    let prometheus = PrometheusServer::start(
        &host,
        &format!("global: {{scrape_interval: 1s, evaluation_interval: 1s}}\n{config}"),
    );

    let series = prometheus.query("vgpuctl_vgpu_utilization_ratio{engine='sm'}");
    assert_eq!(
        (
            series.len(),
            &series[0]["metric"]["guest"],
            &series[0]["value"][1]
        ),
        (1, &AWKWARD_GUEST_NAME.into(), &"0.4".into())
    );
    assert_eq!(prometheus.query("count(up)")[0]["value"][1], "1");
    let expected = [
        "ConfigInvalid",
        "FramebufferFull",
        "GpuDrifts",
        "GpuFailed",
        "GuestUnlicensed",
        "TypeExhausted",
    ];
    eventually(|| {
        let pending = Value::from(prometheus.query("ALERTS"));
        let name = |alert: &Value| {
            alert["metric"]["alertname"].as_str().unwrap()["Vgpuctl".len()..].to_owned()
        };
        let names: BTreeSet<String> = array_items(&pending).iter().map(name).collect();
        if names.iter().eq(expected) {
            Ok(())
        } else {
            Err(format!("{names:?}"))
        }
    });
    for (fault, alert) in [
        ("recovery-action 3 --gpu 0000:65:00.0", "GpuDegraded"),
        ("xid 95 --gpu 0000:65:00.0", "GpuUnhealthy"),
        ("late-mount", "ClaimsUnknown"),
    ] {
        host.run_ok(&format!("sim fault {fault}"));
        prometheus.query(&format!("ALERTS{{alertname='Vgpuctl{alert}'}}"));
    }
    host.run_ok("pause");
    prometheus.query("ALERTS{alertname='VgpuctlPaused'}");
    drop(served);
    prometheus.query("ALERTS{alertname='VgpuctlDown'}");
}

fn metrics_of_a_cluster() -> String {
    let store = TestStore::start(BINARY, &["gpu01"]);
    let host = TestHost::simulated("");
    host.write("kubeconfig", store.script("kubeconfig", &["lab", "gpu01"]));
    host.configure(
        "cluster = { name = 'lab', kubeconfig = '/kubeconfig', heartbeat = 1 }\napi.refresh = 1\n\
         pools = [{ name = 'lab', allocator = 'cluster', match.model = '*' }]",
    );
    let _daemon = DaemonProcess::start(&host, "", "leads the cluster");
    host.run_ok("request create --duration 1h");
    eventually(|| {
        let text = TestApiClient::on_socket(&host).get("/metrics").text;
        if text.contains("vgpuctl_cluster_requests") {
            Ok(text)
        } else {
            Err(text)
        }
    })
}

#[test]
fn promtool_accepts_the_metrics_and_the_rules_and_the_manual_has_each_metric() {
    let (host, served) = busy_host();
    let scraper = served
        .authority
        .client(&served.metrics_url, None)
        .with_token(READER_TOKEN);
    let text = eventually(|| {
        let text = scraper.get("/metrics").text;
        if text.contains("licensed") {
            Ok(text)
        } else {
            Err("no load")
        }
    });
    let texts = [
        text,
        metrics_of_a_queue(),
        metrics_of_a_share(),
        metrics_of_a_fault(),
        metrics_of_a_cluster(),
    ]
    .map(in_text_format);
    for text in &texts {
        host.write("metrics", text);
        run(tool(&host, PROMTOOL)
            .args(["check", "metrics"])
            .stdin(File::open(host.path("metrics")).unwrap()))
        .exits(0);
    }
    let text = texts.concat();
    let rules = std::fs::read_to_string(repository_root().join(ALERTS))
        .unwrap()
        .matches("- alert: ")
        .count();
    run(tool(&host, PROMTOOL)
        .args(["check", "rules"])
        .arg(repository_root().join(ALERTS)))
    .exits(0)
    .stdout_has(&format!("{rules} rules found"));

    let names_in = |text: &str| -> BTreeSet<String> {
        let words = text.split(|c: char| !c.is_ascii_lowercase() && c != '_');
        words
            .filter(|word| word.starts_with("vgpuctl_"))
            .map(str::to_owned)
            .collect()
    };
    let names_of = |path| names_in(&std::fs::read_to_string(repository_root().join(path)).unwrap());
    assert_eq!(names_of("docs/reference/metrics.md"), names_in(&text));
    assert!(names_of(ALERTS).is_subset(&names_in(&text)));
}
