//! Clients that send too much, or too little.

use std::io::{Read, Write};
use std::net::TcpStream;
use std::os::unix::net::UnixStream;

use reqwest::Method;

use super::{CREATE_PARTITION, partition_count, start_daemon};
use crate::harness::{DEADLINE, TestHost};
use crate::http::{TcpDaemon, TestApiClient, eventually};

/// Reads all that the daemon sends before it hangs up.
fn read_reply(mut stream: impl Read) -> String {
    let mut bytes = Vec::new();
    if let Err(error) = stream.read_to_end(&mut bytes) {
        assert_eq!(error.kind(), std::io::ErrorKind::ConnectionReset);
    }
    String::from_utf8(bytes).unwrap()
}

fn connect_and_send(host: &TestHost, text: &str) -> UnixStream {
    let mut stream = UnixStream::connect(host.path("run/vgpuctl/api.sock")).unwrap();
    stream.set_read_timeout(Some(DEADLINE)).unwrap();
    _ = stream.write_all(text.as_bytes());
    stream
}

#[test]
fn a_request_that_is_too_large_is_refused() {
    let host = TestHost::simulated("");
    let (_daemon, api) = start_daemon(&host);
    let padded = |bytes| format!("{:bytes$}", r#"{"properties": {"partitionCount": 3}}"#);
    api.send(Method::PUT, "/v1/jobs/GpuCreatePartition", &padded(65_535))
        .expect_error(422, "does-not-fit");
    api.send(
        Method::PUT,
        "/v1/jobs/GpuCreatePartition",
        &(padded(65_535) + "  "),
    )
    .expect_error(413, "limit");
    api.send(
        Method::PUT,
        "/v1/jobs/GpuCreatePartition",
        &"[".repeat(60_000),
    )
    .expect_error(400, "bad-request");
    let head = format!(
        "GET /v1/gpus HTTP/1.1\r\nHost: {}\r\n\r\n",
        "a".repeat(100_000)
    );
    assert!(read_reply(connect_and_send(&host, &head)).starts_with("HTTP/1.1 431"));
    for query in [
        "/v1/jobs?limit=0",
        "/v1/jobs?limit=1001",
        "/v1/history?limit=x",
        "/v1/history?before=-1",
    ] {
        api.get(query).expect_error(400, "bad-request");
    }
}

#[test]
fn a_client_that_falls_silent_is_hung_up_on() {
    let host = TestHost::simulated("");
    let served = TcpDaemon::start(&host, "");
    let no_handshake = TcpStream::connect(&served.api_url["https://".len()..]).unwrap();
    no_handshake.set_read_timeout(Some(DEADLINE)).unwrap();
    let [nothing, half_a_head, half_a_body, no_next_request] = [
        "",
        "GET /v1/gpus HT",
        "PUT /v1/jobs/GpuCreatePartition HTTP/1.1\r\nHost: a\r\nContent-Length: 9\r\n\r\n{",
        "GET /v1/jobs HTTP/1.1\r\nHost: a\r\n\r\n",
    ]
    .map(|text| connect_and_send(&host, text));
    assert_eq!(
        [
            read_reply(no_handshake),
            read_reply(nothing),
            read_reply(half_a_head)
        ],
        [""; 3]
    );
    assert!(read_reply(half_a_body).starts_with("HTTP/1.1 408"));
    assert!(read_reply(no_next_request).starts_with("HTTP/1.1 200"));
}

#[test]
fn a_peer_has_only_so_many_connections() {
    let host = TestHost::simulated("");
    let _daemon = start_daemon(&host);
    let request = "GET /v1/jobs HTTP/1.1\r\nHost: a\r\nConnection: close\r\n\r\n";
    // On a slow machine the first connection may time out before the last is made.
    let connections = eventually(|| {
        let connections: Vec<UnixStream> = (0..96).map(|_| connect_and_send(&host, "")).collect();
        let text = read_reply(connect_and_send(&host, request));
        if text.starts_with("HTTP/1.1 503") && text.contains(r#""code":"busy""#) {
            Ok(connections)
        } else {
            Err(text)
        }
    });
    let waiting_command = host.command("job list").spawn().unwrap();
    drop(connections);
    crate::harness::wait_for_output(waiting_command, "job list".into()).exits(0);
    eventually(|| TestApiClient::on_socket(&host).try_send(Method::GET, "/v1/jobs", ""));
}

#[test]
fn only_so_many_jobs_wait() {
    let host = TestHost::simulated("");
    let (_daemon, api) = start_daemon(&host);
    host.run_ok("sim fault delay 1h");
    for _ in 0..64 {
        api.put_job(CREATE_PARTITION, partition_count(4))
            .expect_status(201);
    }
    api.put_job(CREATE_PARTITION, partition_count(4))
        .expect_error(429, "too-many-jobs");
}
