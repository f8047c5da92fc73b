//! Tests of where `nova check` finds Nova's files, and of what it says about services that fail.

use std::io::{BufRead, BufReader, Read, Write};
use std::net::TcpListener;

use serde_json::json;

use crate::fake_root::host_with_mdev_parents;
use crate::harness::{CommandOutput, TestHost, problem_codes, run};

const SECRET: &str = "hunter2";

#[test]
fn nova_check_reads_the_files_that_nova_compute_reads_in_the_same_order() {
    let host = host_with_mdev_parents(&[]);
    let files_read = |status| {
        let listed = host.nova_check("--json").exits(status).json()["files"].to_string();
        listed
            .replace(host.path("").to_str().unwrap(), "")
            .replace("etc/nova/", "")
            .parse::<serde_json::Value>()
            .unwrap()
    };
    assert_eq!(files_read(1), json!([]));
    host.write("etc/kolla/nova-compute/nova.conf", "");
    assert_eq!(files_read(0), json!(["etc/kolla/nova-compute/nova.conf"]));
    for name in [
        "nova.conf",
        "nova-compute.conf",
        "nova.conf.d/b.conf",
        "nova.conf.d/a.conf",
        "nova.conf.d/.c.conf",
        "more/d.conf",
    ] {
        host.write(&format!("etc/nova/{name}"), "");
    }
    assert_eq!(
        files_read(0),
        json!([
            "nova.conf",
            "nova-compute.conf",
            "nova.conf.d/a.conf",
            "nova.conf.d/b.conf"
        ])
    );

    host.write("proc/9/comm", "nova-compute\n");
    host.write(
        "proc/9/cmdline",
        "python3\0nova-compute\0--config-file=/etc/nova/nova.conf\0",
    );
    assert_eq!(
        files_read(0),
        json!(["nova.conf.d/a.conf", "nova.conf.d/b.conf", "nova.conf"])
    );
    host.write(
        "proc/9/cmdline",
        "python3\0nova-compute\0--config-dir\0/etc/nova/more\0",
    );
    assert_eq!(
        files_read(0),
        json!(["nova.conf", "nova-compute.conf", "more/d.conf"])
    );
}

#[test]
fn nova_check_writes_nothing_and_quotes_no_secret_of_nova_conf() {
    let host = TestHost::with_reference_layout();
    let generated = host.run_ok("nova config").stdout;
    for (extra_conf, status) in [
        (String::new(), 0),
        (format!("[neutron]\npassword {SECRET}"), 4),
        (
            format!(
                "[mdev_nvidia-700]\nmdev_class = ${{neutron.password}}\n[neutron]\npassword = {SECRET}"
            ),
            4,
        ),
        (
            format!("[mdev_nvidia-700]\ndevice_addresses = 0000:17:00.4\n  password = {SECRET}"),
            4,
        ),
        (
            format!("[mdev_nvidia-700]\nmdev_class = VGPU\n  password = {SECRET}"),
            4,
        ),
        (
            format!("[devices]\nenabled_mdev_types = a\n  password = {SECRET}"),
            4,
        ),
        (
            "[DEFAULT]\na = $a$a$a\n[mdev_nvidia-700]\nmdev_class = $a".into(),
            4,
        ),
        ("#".repeat(2 << 20), 1),
    ] {
        host.write("etc/nova/nova.conf", format!("{generated}{extra_conf}"));
        let before = host.files();
        let output = host
            .nova_check("")
            .exits(status)
            .stdout_has("Placement: not checked");
        assert!(
            !output.to_string().contains(SECRET) && host.files() == before,
            "{output}"
        );
    }
}

#[test]
fn under_kolla_a_stopped_guest_is_found_with_no_setting_and_the_fragment_has_its_place() {
    for volumes in [
        "var/lib/docker/volumes",
        "var/lib/containers/storage/volumes",
    ] {
        let host = TestHost::with_reference_layout();
        host.run_ok("sim start-guest instance-0000002a --vgpu 0000:65:00.4");
        host.run_ok("sim stop-guest instance-0000002a");
        let volume = host.path(&format!("{volumes}/nova_libvirt_qemu"));
        std::fs::create_dir_all(&volume).unwrap();
        std::fs::rename(host.path("etc/libvirt/qemu"), volume.join("_data")).unwrap();
        host.run("reset 65:00.0")
            .exits(3)
            .stderr_has("instance-0000002a");
        host.write("etc/kolla/nova-compute/nova.conf", "");
        host.run_ok("nova config")
            .stderr_has("<node_custom_config>/nova/<inventory_hostname>/nova-compute.conf");
    }
}

/// Starts a mock HTTP server, and returns its URL. The server sends these replies to the first
/// requests, and then stops answering. In a body, `{url}` stands for the server's URL.
fn start_mock_server(replies: &[(&str, &str)]) -> String {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let url = format!("http://{}", listener.local_addr().unwrap());
    let format_reply = |(head, body): &(&str, &str)| {
        let body = body.replace("{url}", &url);
        format!(
            "HTTP/1.1 {head}\r\nContent-Length: {}\r\nConnection: close\r\n\r\n{body}",
            body.len()
        )
    };
    let replies: Vec<String> = replies.iter().map(format_reply).collect();
    std::thread::spawn(move || {
        for reply in replies {
            let mut stream = BufReader::new(listener.accept().unwrap().0);
            let head: Vec<_> = (&mut stream)
                .lines()
                .map(Result::unwrap)
                .take_while(|line| !line.is_empty())
                .collect();
            let length = head
                .iter()
                .find_map(|line| line.strip_prefix("content-length: ")?.parse().ok());
            stream
                .read_exact(&mut vec![0; length.unwrap_or(0)])
                .unwrap();
            stream.get_mut().write_all(reply.as_bytes()).unwrap();
        }
        if let Ok((mut stream, _)) = listener.accept() {
            _ = stream.read_to_end(&mut Vec::new());
        }
    });
    url
}

/// Runs `nova check` against this Keystone, and asserts that it fails without printing the secret.
fn failing_check_against(host: &TestHost, url: &str, timeout: &str) -> CommandOutput {
    let url = url.replace("://", &format!("://user:{SECRET}@"));
    let variables = [
        ("OS_AUTH_URL", &*url),
        ("OS_USERNAME", "a"),
        ("OS_PASSWORD", SECRET),
        ("OS_PROJECT_ID", "p"),
        ("OS_API_TIMEOUT", timeout),
    ];
    let output = run(host.nova_check_command("--json").envs(variables)).exits(1);
    assert!(
        !(output.stdout.clone() + &output.stderr).contains(SECRET),
        "{output}"
    );
    output
}

fn host_with_empty_nova_conf() -> TestHost {
    let host = TestHost::simulated("");
    host.write("etc/nova/nova.conf", "");
    host
}

#[test]
fn each_way_that_a_service_fails_has_a_clear_error_without_the_secret() {
    let host = host_with_empty_nova_conf();
    let catalog = r#"{"token": {"catalog": [{"type": "placement", "endpoints": [{"interface": "public", "url": "{url}/p"}]}]}}"#;
    let token = ("201 Created\r\nX-Subject-Token: hunter2-token", catalog);
    for (reply, code, text) in [
        (
            ("401 Unauthorized", SECRET),
            "cloud-unauthorized",
            "does not accept the credentials",
        ),
        (
            ("403 Forbidden", SECRET),
            "cloud-forbidden",
            "admin or service",
        ),
        (
            ("200 OK", "<html>hunter2</html>"),
            "cloud-bad-reply",
            "not JSON",
        ),
        (
            (
                "200 OK",
                r#"{"token": "hunter2", "resource_providers": "hunter2"}"#,
            ),
            "cloud-bad-reply",
            "not what was asked for",
        ),
        (("404 Not Found", ""), "cloud-bad-reply", "404"),
        (
            ("503 hunter2", SECRET),
            "cloud-bad-reply",
            "503 Service Unavailable",
        ),
        (
            ("307 Temporary Redirect\r\nLocation: /hunter2", ""),
            "cloud-bad-reply",
            "not followed",
        ),
    ] {
        for (service, replies) in [
            ("Keystone at http://127", vec![reply]),
            ("Placement at http://127", vec![token, reply]),
        ] {
            let output = failing_check_against(&host, &start_mock_server(&replies), "100")
                .stderr_has(service)
                .stderr_has(text);
            assert_eq!(problem_codes(&output.json()), [code]);
        }
    }
    failing_check_against(&host, &start_mock_server(&[]), "0.2")
        .stderr_has("gave no answer within 200ms");

    // The port belongs to the client's end of a connection, so nobody listens on it, and no other
    // process can start to.
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let client = std::net::TcpStream::connect(listener.local_addr().unwrap()).unwrap();
    failing_check_against(
        &host,
        &format!("http://{}", client.local_addr().unwrap()),
        "100",
    )
    .stderr_has("cannot be reached: Connection refused");
}

#[test]
fn a_mistake_in_clouds_yaml_is_located_and_never_quoted() {
    let host = host_with_empty_nova_conf();
    let cloud = |auth: &str| format!("clouds:\n  a:\n    auth:\n      {auth}\n");
    for (yaml, arguments, text) in [
        (
            cloud("password: hunter2: x"),
            "",
            "clouds.yaml:4: this is not YAML",
        ),
        (
            cloud("password: [hunter2]"),
            "",
            "clouds.yaml:4: this is not YAML",
        ),
        (
            cloud("password: hunter2"),
            "",
            "`auth_url` is missing from the cloud \"a\"",
        ),
        (
            cloud("auth_url: hunter2"),
            "",
            "the address of Keystone is not a URL",
        ),
        (
            cloud("password: hunter2"),
            "--os-cloud b",
            "no clouds.yaml has the cloud \"b\"",
        ),
        (
            cloud("password: hunter2") + "  b: {}",
            "",
            "choose one of a, b with --os-cloud",
        ),
        (
            cloud("password: hunter2") + "    cacert: host/etc/nova/nova.conf",
            "",
            "holds no certificate",
        ),
    ] {
        host.write("etc/openstack/clouds.yaml", yaml);
        let output = host.nova_check(arguments).exits(2).stderr_has(text);
        assert!(!output.to_string().contains(SECRET), "{output}");
    }
}
