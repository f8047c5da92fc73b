//! Tests of the API in the unit's sandbox, with other users, real workers and the raw NVML calls.

use serde_json::{Value, json};

use crate::host::{NO_POLLING, SLICED_GPU, problem};
use crate::machine::TestVm;

const TOKEN: &str = "0123456789abcdef";
const TCP_SETTINGS: &str = r#"
listen = "127.0.0.1:9443"
certificate_file = "/etc/vgpuctl/server.pem"
key_file = "/etc/vgpuctl/server.key"
clients = [{ name = "dashboard", role = "reader", token_file = "/etc/vgpuctl/token" }]
"#;

fn fetch_script(route: &str) -> String {
    format!(
        "python3 -c \"import ssl, urllib.request as r
trust = ssl.create_default_context(cafile='/etc/vgpuctl/server.pem')
asked = r.Request('https://127.0.0.1:9443{route}', headers={{'Authorization': 'Bearer {TOKEN}'}})
print(r.urlopen(asked, context=trust).read().decode())\""
    )
}

#[test]
fn users_have_their_roles_and_tcp_takes_the_drop_in() {
    let machine = TestVm::boot();
    machine.configure(NO_POLLING);
    machine.install();
    machine.sh("groupadd gpu-admins; useradd --groups gpu-admins alice");
    let as_user = |user: &str, arguments: &str| machine.vgpuctl_as(user, arguments);
    for change in ["job create-partition 2", "apply"] {
        problem(&as_user("alice", change).exits(1).json(), "forbidden");
    }
    let settings = format!("{NO_POLLING}[api]\nadministrators = ['@gpu-admins']\nrefresh = 300\n");
    machine.reload(&settings);
    as_user(
        "alice",
        &format!("job create-partition 2 --gpu {SLICED_GPU}"),
    )
    .exits(0);
    problem(
        &as_user("nobody", "job switch-mode dda").exits(1).json(),
        "forbidden",
    );
    let entry = as_user("nobody", "history").exits(0).json()["entries"][0].take();
    assert_eq!(
        (&entry["who"], &entry["why"]),
        (&json!("alice"), &json!("job"))
    );
    machine.sh(
        "sh -c \"echo $(id -u alice) >/proc/self/loginuid; exec vgpuctl job switch-mode gpup\"",
    );
    machine
        .run("vgpuctl job list")
        .exits(0)
        .prints("alice as root");

    let certificate = rcgen::generate_simple_self_signed(["127.0.0.1".to_owned()]).unwrap();
    machine.write("/etc/vgpuctl/server.pem", &certificate.cert.pem());
    machine.write(
        "/etc/vgpuctl/server.key",
        &certificate.signing_key.serialize_pem(),
    );
    machine.write("/etc/vgpuctl/token", TOKEN);
    machine.configure(&format!("{settings}readers = []\n{TCP_SETTINGS}"));
    let refused = machine.run("vgpuctl apply --json").exits(1).json();
    let remedy = problem(&refused, "api-failed")["remedy"].as_str().unwrap();
    let (_, command) = remedy.split_once("run: ").unwrap();
    machine.sh(command);
    problem(&as_user("nobody", "history").exits(1).json(), "forbidden");
    let gpu: Value =
        serde_json::from_str(&machine.sh(&fetch_script(&format!("/v1/gpus/{SLICED_GPU}"))))
            .unwrap();
    assert_eq!(
        gpu["properties"]["partitionDetails"]["availablePartitions"],
        2
    );

    // Neither a poll nor a refresh is due, so only the watch on /dev/vfio can show this in time.
    let holder = machine.hold_mdev(&machine.mdevs()["0000:65:00.2"], "keep-group", "render-1");
    let metrics = fetch_script("/metrics");
    machine.wait_for(&format!(
        "{metrics} | grep 'vgpu_utilization_ratio.*guest=\"render-1\",engine=\"sm\"}} 0.41'"
    ));
    machine.stop_process(&holder);
    machine.wait_for(&format!(
        "{metrics} >/run/metrics; ! grep render-1 /run/metrics"
    ));
}
