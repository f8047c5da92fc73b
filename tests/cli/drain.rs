//! Tests of `drain`, and of a cordon through the API.

use std::process::Stdio;

use reqwest::Method;
use serde_json::json;

use crate::api::poll_until;
use crate::harness::{
    REFERENCE_CONFIG, SLICED_GPU, TestHost, field_of_each, problem_codes, run, wait_for_output,
};
use crate::nova_files::{NOVA_CONF_FILE, read_host_file, with_nova_table};
use crate::pools::{start_daemon, start_lab_pool};

#[test]
fn each_platform_s_guest_comes_with_the_command_that_moves_it() {
    let config =
        "[[vgpu_definitions]]\npci_address = '65:00.0'\nequal_vgpus = 4\n[nova]\nrelease = 29\n";
    let host = TestHost::converged("", config);
    for arguments in [
        "instance-1 --vgpu 0000:65:00.4 --project ml --instance web",
        "instance-2 --vgpu 0000:65:00.5 --project ml --instance db",
        "plain --vgpu 0000:65:00.6",
        "pve --vgpu 0000:65:00.7 --named-in proxmox",
    ] {
        host.run_ok(&format!("sim start-guest {arguments}"));
    }
    host.run_ok("sim stop-guest instance-2");
    let drain = host.run_json("drain 65:00.0", 3);
    assert_eq!(
        field_of_each(&drain["users"], "name"),
        ["web (project ml)", "db (project ml)", "plain", "pve"]
    );
    let commands = field_of_each(&drain["users"], "command");
    let starts = [
        "openstack server migrate --live-migration --wait ",
        "openstack server migrate --wait ",
        "virsh shutdown ",
        "qm shutdown ",
    ];
    for (command, start) in commands.iter().zip(starts) {
        assert!(command.starts_with(start), "{command}");
    }
    let status = host.run_json("status --gpu 65:00.0", 0);
    let guest = &status["gpus"][0]["vgpus"][0]["guests"][0];
    assert!(commands[0].ends_with(guest["uuid"].as_str().unwrap()));
    assert_eq!(
        [
            &guest["name"],
            &guest["platform"]["instance"],
            &guest["platform"]["project"]
        ],
        ["instance-1", "web", "ml"]
    );
    host.run_ok("status").stdout_has("web (project ml)");
    host.assert_no_harm();
}

#[test]
fn a_drain_withdraws_the_gpu_from_nova_and_waits_for_the_last_claim() {
    let host = TestHost::converged("", &with_nova_table(REFERENCE_CONFIG));
    host.run_ok("sim start-guest render --vgpu 0000:65:00.4");
    assert_eq!(
        problem_codes(&host.run_json("drain 65:00.4", 2)),
        ["gpu-missing"]
    );
    assert_eq!(
        problem_codes(&host.run_json("drain 65:00.0 --wait --timeout 0s", 1)),
        ["wait-timed-out"]
    );
    assert!(!read_host_file(&host, NOVA_CONF_FILE).contains("65:00"));

    let waiting = host
        .command("--json drain 65:00.0 --wait")
        .stdout(Stdio::piped())
        .spawn()
        .unwrap();
    host.run_ok("sim stop-guest render");
    assert_eq!(
        host.run_json("drain 65:00.0", 3)["users"][0]["detail"],
        "shut off"
    );
    host.run_ok("sim delete-guest render");
    assert_eq!(
        wait_for_output(waiting, "drain".into()).exits(0).json()["drained"],
        true
    );
}

#[test]
fn a_gpu_whose_guests_cannot_be_read_is_never_called_drained() {
    let host = TestHost::with_reference_layout();
    host.write("etc/libvirt/qemu/broken.xml", "<domain");
    let drain = host.run_json("drain 65:00.0", 3);
    assert_eq!(
        (&drain["drained"], problem_codes(&drain)),
        (&json!(false), vec!["not-drained"])
    );
}

#[test]
fn a_gpu_whose_processes_cannot_be_read_is_never_called_drained() {
    let host = TestHost::converged(
        "--interface compute --gpu h100-80gb@0000:17:00.0",
        "[[vgpu_definitions]]\npci_address = '17:00.0'\nmig_devices = { '3g.40gb' = 1 }\n",
    );
    host.run_ok("drain 17:00.0").stdout_has("is drained");
    host.run_ok("sim fault no-nvml");
    assert_eq!(host.run_json("drain 17:00.0", 3)["drained"], false);
}

#[test]
fn a_gpu_is_not_drained_until_nova_s_files_say_so() {
    let host = TestHost::converged("", &with_nova_table(REFERENCE_CONFIG));
    let written = read_host_file(&host, NOVA_CONF_FILE);
    host.write(NOVA_CONF_FILE, "[devices]\n");
    let drain = run(&mut host.command("--json drain 65:00.0")).json();
    assert!(
        drain["drained"] == false && problem_codes(&drain).contains(&"not-drained"),
        "{drain}"
    );
    host.write(NOVA_CONF_FILE, &written);
    host.run_ok("drain 65:00.0")
        .stdout_has("has no user left")
        .stdout_has("provider delete");
}

#[test]
fn a_host_without_nova_hears_nothing_of_it_and_a_wait_prints_lines() {
    let host = TestHost::with_reference_layout();
    host.run_ok("sim start-guest render --vgpu 0000:65:00.4");
    let waited = run(&mut host.command("drain 65:00.0 --wait --timeout 1s")).exits(1);
    assert!(
        waited
            .stderr
            .contains("to move:\n  guest render, running\n")
            && !waited.stdout.contains("Nova"),
        "{}{}",
        waited.stdout,
        waited.stderr
    );
}

#[test]
fn a_booking_leaves_a_drained_gpu_for_good_or_is_named() {
    let (host, _daemon, _) = start_lab_pool("--gpu t4@0000:17:00.0 --gpu t4@0000:18:00.0", "");
    host.run_ok("request create --type T4-16Q --duration 1h --start-at +1h");
    poll_until(
        || host.run_json("drain 17:00.0", 0),
        |drain| problem_codes(drain).is_empty(),
    );
    assert_eq!(
        problem_codes(&host.run_json("drain 18:00.0", 0)),
        ["booking-at-risk"]
    );
    poll_until(
        || host.run_ok("request list").stdout,
        |list| list.contains("is at risk"),
    );
}

#[test]
fn a_pool_s_gpu_names_its_holds_and_partitions_and_gives_nothing_more() {
    let (host, _daemon, _) = start_lab_pool("--gpu t4@0000:17:00.0", "");
    host.run_ok("request create --type T4-4Q --duration 1h --wait");
    host.run_ok("partition create render --type T4-4Q");
    let drain = host.run_json("drain 17:00.0", 3);
    let commands = field_of_each(&drain["users"], "command");
    assert_eq!(
        commands,
        [
            "vgpuctl partition remove render",
            "vgpuctl request release 1"
        ]
    );
    assert_eq!(
        host.run_json("request create --type T4-4Q --duration 1h", 0)["state"],
        "queued"
    );
    assert_eq!(
        problem_codes(&host.run_json("request extend 1 --duration 1h", 1)),
        ["wrong-state"]
    );
    for command in commands {
        host.run_ok(command.trim_start_matches("vgpuctl "));
    }
    host.run_ok("drain 17:00.0 --wait").stdout_has("is drained");
    host.run_ok("uncordon 17:00.0");
    host.run_ok("request wait 2");
}

#[test]
fn the_api_cordons_as_the_command_line_does_and_records_who_has() {
    let host = TestHost::converged("", &with_nova_table(REFERENCE_CONFIG));
    host.run_ok("sim start-guest render --vgpu 0000:65:00.4");
    let (_daemon, api) = start_daemon(&host);
    let post = |route: &str| api.send(Method::POST, &format!("/v1/gpus/{route}"), "");
    let result = post("0000:65:00.0/cordon").expect_status(200);
    assert!(
        result["changed"] == true && !read_host_file(&host, NOVA_CONF_FILE).contains("65:00"),
        "{result}"
    );
    assert_eq!(result["to_do"], host.run_json("cordon 65:00.0", 0)["to_do"]);
    let route = format!("/v1/gpus/{SLICED_GPU}/drain");
    let drain = poll_until(
        || api.get(&route).expect_status(200),
        |drain| drain["cordoned"] == true,
    );
    assert_eq!(drain["users"], host.run_json("drain 65:00.0", 3)["users"]);
    post("0000:65:00.0/uncordon").expect_status(200);
    assert!(read_host_file(&host, NOVA_CONF_FILE).contains("65:00"));
    host.run_ok("history").stdout_has("uncordon 0000:65:00.0");
    post("0000:99:00.0/cordon").expect_error(422, "not-managed");
    post("absent/cordon").expect_error(404, "not-found");
}
