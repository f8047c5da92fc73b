//! The separation of users. The users here are clients over TCP; the VM tests have users on the
//! socket.

use reqwest::Method;
use serde_json::json;

use crate::api::poll_until;
use crate::harness::{MIG_GPU, SLICED_GPU, TestHost, field_of_each};
use crate::http::{ADMIN_TOKEN, READER_TOKEN, TcpDaemon, TestApiClient};

/// Starts a daemon with the pools `open` and `closed`. The result has the daemon and the clients
/// `dashboard` and `prometheus`, both of which may use `open`.
fn start_two_pools(
    host: &TestHost,
    closed_pool_clients: &str,
) -> (TcpDaemon, TestApiClient, TestApiClient) {
    let pool = |name, gpu, clients| {
        format!("[[pools]]\nname = '{name}'\ngpus = ['{gpu}']\nclients = [{clients}]\n")
    };
    let served = TcpDaemon::start(
        host,
        &(pool("open", MIG_GPU, "'dashboard', 'prometheus'")
            + &pool("closed", SLICED_GPU, closed_pool_clients)),
    );
    let other = served.authority.client(
        &served.api_url,
        Some(served.authority.issue("prometheus", &[], 4000)),
    );
    let owner = served.anonymous_client().with_token(READER_TOKEN);
    (served, owner, other)
}

#[test]
fn a_user_can_neither_see_nor_change_what_is_another_s() {
    let host = TestHost::simulated("");
    let (served, owner, other) = start_two_pools(&host, "");
    owner
        .post(
            "/v1/partitions",
            json!({"requirements": {"id": "secret", "type": "A100D-1-10C"}}),
        )
        .expect_status(201);
    owner
        .post(
            "/v1/requests",
            json!({"type": "A100D-7-80C", "duration": "1h"}),
        )
        .expect_status(201);
    let absent = other
        .get("/v1/partitions/absent")
        .expect_error(404, "not-found");
    for (method, route, body) in [
        (Method::GET, "partitions/secret", ""),
        (Method::GET, "partitions/secret/status", ""),
        (Method::GET, "partitions/secret/config", ""),
        (Method::POST, "partitions/secret/reset", ""),
        (Method::DELETE, "partitions/secret?force=true", ""),
        (Method::GET, "requests/1", ""),
        (Method::PATCH, "requests/1", r#"{"priority": 1}"#),
        (Method::POST, "requests/1/release", ""),
    ] {
        let message = other
            .send(method, &format!("/v1/{route}"), body)
            .expect_error(404, "not-found");
        assert!(
            message == absent.replace("absent", "secret") || message == "there is no request 1",
            "{message}"
        );
    }
    for route in [
        "/v1/partitions",
        "/v1/requests?all=true",
        "/v1/devices",
        "/v1/history",
        "/v1/status",
        "/v1/gpus",
        "/metrics",
    ] {
        let text = other.get(route).text;
        assert!(
            !text.contains("secret") && !text.contains("dashboard"),
            "{route}: {text}"
        );
    }
    assert!(owner.get("/v1/history").text.contains("partition secret"));
    let administrator = served.anonymous_client().with_token(ADMIN_TOKEN);
    assert_eq!(
        field_of_each(
            &administrator.get("/v1/partitions").expect_status(200)["partitions"],
            "owner"
        ),
        ["client dashboard"]
    );
    assert_eq!(
        owner.get("/v1/requests/1").expect_status(200)["state"],
        "queued"
    );

    let template = json!({"name": "t", "clusterName": "", "numberOfGPUs": 1, "instanceType": "", "numberOfGPUNodes": 1, "priority": 1, "gpuShape": "", "exitDuration": "1h"});
    owner
        .post("/api/v1/gpr-template", template.clone())
        .expect_status(200);
    other
        .send(Method::PUT, "/api/v1/gpr-template", &template.to_string())
        .expect_status(403);
    other
        .send(
            Method::DELETE,
            "/api/v1/gpr-template",
            r#"{"gprTemplateName": "t"}"#,
        )
        .expect_status(403);
}

#[test]
fn a_user_cannot_use_a_pool_that_excludes_them() {
    let host = TestHost::simulated("");
    let (_daemon_and_api, user, member) = start_two_pools(&host, "'prometheus'");
    let create = |api: &TestApiClient, requirements| {
        api.post("/v1/partitions", json!({"requirements": requirements}))
    };
    create(&user, json!({"id": "a", "pool": "closed"})).expect_error(403, "forbidden");
    create(
        &user,
        json!({"id": "a", "devices": [format!("{SLICED_GPU}=A100D-20C")]}),
    )
    .expect_error(422, "never-fits");
    user.post("/v1/requests", json!({"pool": "closed", "duration": "1h"}))
        .expect_error(403, "forbidden");
    user.get("/v1/devices?pool=closed")
        .expect_error(403, "forbidden");
    user.send(Method::DELETE, &format!("/v1/quarantine/{MIG_GPU}"), "")
        .expect_error(403, "forbidden");
    user.put_job("GpuCreatePartition", json!({"partitionCount": 2}))
        .expect_error(403, "forbidden");

    assert_eq!(
        create(&user, json!({"id": "a"})).expect_status(201)["pool"],
        "open"
    );
    create(&user, json!({"id": "b"})).expect_error(409, "no-room");
    assert_eq!(
        create(&member, json!({"id": "b"})).expect_status(201)["pool"],
        "closed"
    );
}

#[test]
fn a_queued_request_ends_when_its_owner_loses_the_pool_and_a_renamed_pool_keeps_its_holds() {
    let host = TestHost::simulated("");
    let (served, _, member) = start_two_pools(&host, "'prometheus'");
    let whole_gpu_request = json!({"pool": "closed", "duration": "1h"});
    served
        .anonymous_client()
        .with_token(ADMIN_TOKEN)
        .post("/v1/requests", whole_gpu_request.clone())
        .expect_status(201);
    member
        .post("/v1/requests", whole_gpu_request)
        .expect_status(201);
    let edit_config = |old, new| {
        let config = std::fs::read_to_string(host.path("etc/vgpuctl/config.toml")).unwrap();
        host.configure(&config.replace(old, new));
        host.run_ok("apply");
    };
    let wait_for_field = |id: u32, key: &str, value: &str| {
        poll_until(
            || host.run_json(&format!("request show {id}"), 0),
            |request| request[key] == value,
        )
    };
    edit_config("clients = ['prometheus']", "");
    assert_eq!(
        field_of_each(
            &wait_for_field(2, "reason", "cancelled")["problems"],
            "code"
        ),
        ["forbidden"]
    );
    edit_config("'closed'", "'renamed'");
    wait_for_field(1, "pool", "renamed");
    host.run_ok("pool list")
        .stdout_has("80 GiB of 80 GiB taken");
}

#[test]
fn a_quota_of_time_is_not_passed_by_a_partition() {
    let host = TestHost::simulated("");
    let (_daemon_and_api, _, member) = start_two_pools(
        &host,
        "'prometheus']\nquota = { duration = '300d', devices = 1 }\ngroups = [",
    );
    let refused = member.post(
        "/v1/partitions",
        json!({"requirements": {"id": "a", "pool": "closed"}}),
    );
    assert!(
        refused
            .expect_error(422, "over-quota")
            .contains("up to 300d, and a partition has no end")
    );
}
