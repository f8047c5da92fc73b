//! Access control over TCP. The VM tests cover other users on the socket.

use std::io::{Read, Write};
use std::net::{TcpListener, TcpStream};

use reqwest::Method;
use serde_json::{Value, json};

use super::{CREATE_PARTITION, partition_count, start_daemon};
use crate::harness::{TestHost, problem_codes};
use crate::http::{
    ADMIN_TOKEN, CertificateAuthority, READER_TOKEN, TCP_API_CONFIG, TcpDaemon, eventually,
};
use crate::running::DaemonProcess;

const BODY_OF_ANY_CHANGE: &str = r#"{"properties": {"partitionCount": 4, "mode": "DDA"}, "gpus": [], "ignore_stopped_guests": false}"#;

/// Lists every route that exists, and one that does not.
fn routes() -> Vec<String> {
    let document: Value = serde_json::from_str(include_str!("../../../docs/openapi.json")).unwrap();
    let public_routes = document["paths"].as_object().unwrap().keys().map(|path| {
        // Azure's routes take a host's name, and a version.
        if path.starts_with("/subscriptions") {
            path.replace("{name}", "gpu01") + "?api-version=2026-05-01-preview"
        } else {
            path.replace("{name}", "0000:17:00.0")
        }
    });
    public_routes
        .chain(["/internal/v1/apply", "/internal/v1/recheck", "/absent"].map(String::from))
        .collect()
}

#[test]
fn a_stranger_can_read_nothing() {
    let host = TestHost::simulated("");
    let served = TcpDaemon::start(&host, "");
    let TcpDaemon {
        authority,
        api_url,
        metrics_url,
        ..
    } = &served;
    let unknown_clients = [
        served.anonymous_client(),
        served.anonymous_client().with_token(""),
        served.anonymous_client().with_token(&ADMIN_TOKEN[..16]),
        authority.client(metrics_url, None),
        authority.client(api_url, Some(authority.issue("mallory", &[], 4000))),
        // The client `ci` is known by its token alone.
        authority.client(api_url, Some(authority.issue("ci", &[], 4000))),
    ];
    for unknown_client in &unknown_clients {
        for route in routes() {
            for method in [Method::GET, Method::PUT, Method::POST] {
                assert_eq!(
                    unknown_client.send(method, &route, "").status,
                    401,
                    "{route}"
                );
            }
        }
    }
    for certificate in [
        CertificateAuthority::new().issue("prometheus", &[], 4000),
        authority.issue("prometheus", &[], 2000),
    ] {
        assert!(
            authority
                .client(api_url, Some(certificate))
                .try_send(Method::GET, "/v1/gpus", "")
                .is_err()
        );
    }
    let mut without_tls = TcpStream::connect(&api_url["https://".len()..]).unwrap();
    let mut answer = Vec::new();
    let request =
        format!("GET /v1/gpus HTTP/1.1\r\nHost: a\r\nAuthorization: Bearer {ADMIN_TOKEN}\r\n\r\n");
    without_tls.write_all(request.as_bytes()).unwrap();
    _ = without_tls.read_to_end(&mut answer);
    assert!(!answer.starts_with(b"HTTP"), "{answer:?}");
}

#[test]
fn a_reader_can_change_nothing() {
    let host = TestHost::simulated("");
    let served = TcpDaemon::start(&host, "");
    let by_certificate = served.authority.client(
        &served.api_url,
        Some(served.authority.issue("prometheus", &[], 4000)),
    );
    let before = host.files();
    for reader in [
        served.anonymous_client().with_token(READER_TOKEN),
        by_certificate,
    ] {
        for route in routes() {
            let allowed: &[u16] = if route.ends_with("/drain") {
                &[403]
            } else {
                &[200, 404, 405]
            };
            assert!(allowed.contains(&reader.get(&route).status), "{route}");
            for method in [Method::PUT, Method::POST, Method::PATCH, Method::DELETE] {
                assert_eq!(
                    reader.send(method, &route, BODY_OF_ANY_CHANGE).status,
                    403,
                    "{route}"
                );
            }
        }
        assert_eq!(
            reader.get("/v1/jobs").expect_status(200),
            json!({"value": []})
        );
    }
    assert_eq!(host.files(), before);
}

#[test]
fn an_administrator_runs_jobs_under_its_name_but_not_on_the_metrics_listener() {
    let host = TestHost::simulated("");
    let served = TcpDaemon::start(&host, "");
    let certificate = served
        .authority
        .issue("anything", &["deploy.example.org"], 4000);
    for (administrator, name) in [
        (
            served.anonymous_client().with_token(ADMIN_TOKEN),
            "client ci",
        ),
        (
            served.authority.client(&served.api_url, Some(certificate)),
            "client deploy.example.org",
        ),
    ] {
        let job = administrator.run_job(CREATE_PARTITION, partition_count(4));
        assert_eq!(job["status"], "Succeeded");
        assert_eq!(job["createdBy"], json!(name));
        administrator
            .send(Method::POST, "/internal/v1/apply", BODY_OF_ANY_CHANGE)
            .expect_error(404, "not-found");
        administrator
            .send(Method::DELETE, "/v1/gpus", "")
            .expect_error(405, "bad-method");
    }
    let scraper = served
        .authority
        .client(&served.metrics_url, None)
        .with_token(ADMIN_TOKEN);
    assert!(scraper.get("/metrics").text.contains("vgpuctl_gpu_state"));
    scraper.get("/v1/gpus").expect_error(404, "not-found");
    scraper
        .put_job(CREATE_PARTITION, partition_count(2))
        .expect_error(404, "not-found");
}

#[test]
fn a_reload_changes_tokens_certificates_and_listeners_and_a_bad_one_opens_nothing() {
    let host = TestHost::simulated("");
    let served = TcpDaemon::start(&host, "");
    let reader = served.anonymous_client().with_token(READER_TOKEN);
    reader.get("/v1/gpus").expect_status(200);

    host.configure(
        &TCP_API_CONFIG
            .replace("role = \"reader\"", "role = \"administrator\"")
            .replace("refresh", "oops"),
    );
    host.run("apply")
        .exits(2)
        .stderr_has("whoever the last good `[api]` lets in still is");
    reader
        .put_job(CREATE_PARTITION, partition_count(4))
        .expect_error(403, "forbidden");

    host.configure(TCP_API_CONFIG);
    host.write("tls/dashboard.token", "short");
    host.write("tls/server.key", "");
    host.run("apply")
        .exits(1)
        .stderr_has("\"dashboard\" is not let in")
        .stderr_has("/tls/server.key for TLS");
    reader.get("/v1/gpus").expect_error(401, "unauthorized");
    let administrator = served.anonymous_client().with_token(ADMIN_TOKEN);
    let status = administrator.get("/v1/status").expect_status(200);
    assert_eq!(problem_codes(&status), ["api-failed"; 2]);

    let renewed = CertificateAuthority::new();
    renewed.write_tls_files(&host);
    host.run_ok("apply");
    let reader = renewed
        .client(&served.api_url, None)
        .with_token(READER_TOKEN);
    reader.get("/v1/gpus").expect_status(200);

    host.configure(TCP_API_CONFIG.split("clients").next().unwrap());
    host.run_ok("apply");
    reader.get("/v1/gpus").expect_error(401, "unauthorized");

    host.configure("");
    host.run_ok("apply");
    assert!(TcpStream::connect(&served.api_url["https://".len()..]).is_err());
    eventually(|| match reader.try_send(Method::GET, "/v1/gpus", "") {
        Ok(reply) => Err(reply.text),
        Err(_) => Ok(()),
    });
}

#[test]
fn a_port_that_is_taken_holds_up_no_gpu_and_is_used_once_it_is_free() {
    let host = TestHost::with_reference_layout();
    let authority = CertificateAuthority::new();
    let other_listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let address = other_listener.local_addr().unwrap().to_string();
    authority.write_tls_files(&host);
    host.write(
        "etc/vgpuctl/config.d/api.toml",
        TCP_API_CONFIG.replacen("127.0.0.1:0", &address, 1),
    );
    host.run_ok("sim reboot");
    let daemon = DaemonProcess::start(&host, "", "cannot listen on");
    daemon.wait_for_log("2 converged");
    assert_eq!(problem_codes(&host.run_json("apply", 1)), ["api-failed"]);
    drop(other_listener);
    daemon.wait_for_log(&format!("serving the API on https://{address}"));
    authority
        .client(&format!("https://{address}"), None)
        .with_token(READER_TOKEN)
        .get("/v1/status")
        .expect_status(200);
}

#[test]
fn a_token_that_every_user_may_read_is_warned_of() {
    let host = TestHost::simulated("");
    host.write("token", READER_TOKEN);
    std::fs::set_permissions(
        host.path("token"),
        std::os::unix::fs::PermissionsExt::from_mode(0o644),
    )
    .unwrap();
    host.configure("api.clients = [{ name = 'a', role = 'reader', token_file = '/token' }]");
    let _daemon = start_daemon(&host);
    assert_eq!(
        problem_codes(&host.run_json("apply", 0)),
        ["secret-exposed"]
    );
}
