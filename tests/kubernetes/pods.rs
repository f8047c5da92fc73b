//! Pods get each kind of device from the real scheduler, kubelet and containerd.

use fastrand::Rng;
use serde_json::{Value, json};

use crate::api::{claim_spec, pod, pods_of, until};
use crate::harness::array_items;
use crate::rig::{A100, GPU, KUBERNETES_CONFIG, POOL_CONFIG, TestNode, add_device_node};

const LIST_NODES: &str = "find /dev -name 'nvidia*' ! -type d | sort | xargs";

#[test]
fn a_pod_runs_on_a_new_mig_instance_alone_and_a_share_waits_until_that_is_freed() {
    let node = TestNode::with_pool(A100, "");
    assert_eq!(node.instances(), "");
    node.api
        .create_pod("default", "small", &claim_spec("mig", &[]), LIST_NODES);
    let of_small = node.output_of("default", "small");
    node.api.create_pod(
        "other",
        "large",
        &claim_spec("mig", &["A.percent >= 50"]),
        LIST_NODES,
    );
    let of_large = node.output_of("other", "large");
    assert_eq!(node.instances(), "4g.40gb@0 1g.10gb@6");
    let capabilities = |nodes: &str| {
        Vec::from_iter(
            nodes
                .split(' ')
                .filter(|path| path.contains("caps"))
                .map(str::to_owned),
        )
    };
    assert_eq!(
        (capabilities(&of_small).len(), capabilities(&of_large).len()),
        (2, 2)
    );
    assert!(
        capabilities(&of_small)
            .iter()
            .all(|path| !capabilities(&of_large).contains(path))
    );
    assert!(
        of_small.contains("/dev/nvidia0") && !of_small.contains("/dev/nvidia1"),
        "{of_small}"
    );

    let name = node.host.run_json("share list", 0)["shares"][0]["name"].take();
    let name = name.as_str().unwrap();
    node.host
        .run(&format!("share remove {name}"))
        .exits(3)
        .stderr_has("is prepared for the ResourceClaim");
    node.host
        .run("share create mine --percent 10 --memory 1GB")
        .exits(2)
        .stderr_has("Kubernetes allocates the pool lab");

    let wanted = claim_spec(
        "share",
        &[
            "A.percent >= 30",
            "C.memory.compareTo(quantity('16Gi')) >= 0",
        ],
    );
    let script = format!(
        "{LIST_NODES}; cat /etc/ld.so.preload; ls /run/vgpuctl-share*; grep -o '[^ ]*libraries.v1[^ ]*' /proc/self/mountinfo"
    );
    node.api.create_pod("default", "share", &wanted, &script);
    assert!(!node.api.is_scheduled("default", "share"));
    node.delete_pod("default", "small");
    assert_eq!(node.instances(), "4g.40gb@0");
    node.delete_pod("other", "large");
    let of_share = node.output_of("default", "share");
    assert!(
        !of_share.contains("caps") && of_share.contains("/libcuda.so.1"),
        "{of_share}"
    );
    let share = node.host.run_json("share list", 0)["shares"][0].take();
    assert_eq!(
        json!([share["owner"], share["asked"]["percent"], share["means"]]),
        json!(["namespace default", 37, "library"]),
        "{share}"
    );

    node.api
        .create_pod("default", "whole", &claim_spec("gpu", &[]), LIST_NODES);
    assert!(!node.api.is_scheduled("default", "whole"));
    node.delete_pod("default", "share");
    assert!(node.output_of("default", "whole").contains("/dev/nvidia0"));
    assert_eq!(
        node.host.run_json("share list", 0)["shares"][0]["asked"]["percent"],
        100
    );
    node.delete_pod("default", "whole");
    node.await_empty();
}

#[test]
fn a_container_whose_shares_would_hide_one_another_is_refused_with_the_cause() {
    let mut node = TestNode::new(
        &format!("{A100} --gpu a100-80gb@3b:00.0"),
        &format!("{KUBERNETES_CONFIG}{POOL_CONFIG}"),
    );

    node.start_daemon();
    for (name, class, gpu, cause) in [
        ("twice", "share", GPU, "two shares of 0000:17:00.0"),
        (
            "mixed",
            "mig",
            "0000:3b:00.0",
            "a MIG instance or MPS beside a share",
        ),
    ] {
        let mut claim = claim_spec("share", &[&format!("A.gpu == '{gpu}'")]);
        let mut second =
            claim_spec(class, &[&format!("A.gpu == '{GPU}'")])["devices"]["requests"][0].take();
        second["name"] = "second".into();
        claim["devices"]["requests"]
            .as_array_mut()
            .unwrap()
            .push(second);
        node.api.create_pod("default", name, &claim, "true");
        until(
            || node.api.get(&format!("{}/{name}", pods_of("default"))),
            |pod| pod["status"].to_string().contains(cause),
        );
        node.delete_pod("default", name);
    }
}

/// KubeVirt's launcher globs this path, and takes the one device of the request with its name.
fn device_for_kubevirt(output: &str) -> (Value, &str) {
    let (nodes, text) = output.split_once('\n').unwrap();
    let mut metadata: Value = serde_json::from_str(text).unwrap();
    assert_eq!(metadata["apiVersion"], "metadata.resource.k8s.io/v1alpha1");
    assert_eq!(metadata["kind"], "DeviceMetadata");
    assert_eq!(metadata["requests"][0]["name"], "gpu");
    assert_eq!(array_items(&metadata["requests"][0]["devices"]).len(), 1);
    (
        metadata["requests"][0]["devices"][0]["attributes"].take(),
        nodes,
    )
}

fn read_metadata(claim_dir: &str) -> String {
    format!(
        "echo /dev/vfio/*; cat /var/run/kubernetes.io/dra-device-attributes/{claim_dir}/gpu/*-metadata.json"
    )
}

/// Gives the node of a function's VFIO group, and has a stand-in made for it.
fn group_node(node: &TestNode, function: &str) -> String {
    let link = node
        .host
        .run_ok(&format!(
            "sim read /sys/bus/pci/devices/{function}/iommu_group"
        ))
        .stdout;
    let path = format!("/dev/vfio/{}", link.trim().rsplit('/').next().unwrap());
    add_device_node(&path);
    path
}

#[test]
fn a_vm_s_pod_gets_an_mdev_by_a_template_and_keeps_other_sizes_out() {
    let node = TestNode::with_pool("--interface mdev --gpu l40s@17:00.0", "");
    let template = json!({"metadata": {"name": "desktop"}, "spec": {"spec": claim_spec("vgpu", &["A.type == 'L40S-12Q'"])}});
    node.api.create(
        "/apis/resource.k8s.io/v1/namespaces/default/resourceclaimtemplates",
        &template,
    );
    let script = read_metadata("resourceclaimtemplates/device");
    node.api.create(
        &pods_of("default"),
        &pod("vm", ("resourceClaimTemplateName", "desktop"), &script),
    );
    let output = node.output_of("default", "vm");
    let vgpu = node.gpu_status()["vgpus"][0].take();
    assert_eq!(vgpu["type_name"], "NVIDIA L40S-12Q", "{vgpu}");
    assert_eq!(
        device_for_kubevirt(&output),
        (
            json!({"mdevUUID": {"string": vgpu["uuid"]}}),
            "/dev/vfio/100000 /dev/vfio/vfio"
        )
    );

    node.api.create_pod(
        "default",
        "larger",
        &claim_spec("vgpu", &["A.type == 'L40S-24Q'"]),
        "true",
    );
    assert!(!node.api.is_scheduled("default", "larger"));
    node.delete_pod("default", "larger");
    node.delete_pod("default", "vm");
    node.await_empty();
}

#[test]
fn a_vm_s_pod_gets_a_vf_or_a_whole_gpu_by_its_address() {
    for (class, keys, function) in [
        ("vgpu", "", "0000:17:00.4"),
        ("passthrough", "passthrough = true", GPU),
    ] {
        let node = TestNode::with_pool("--interface vfio --gpu a100-80gb@17:00.0", keys);
        let group = group_node(&node, function);
        node.api.create_pod(
            "default",
            "vm",
            &claim_spec(class, &[]),
            &read_metadata("resourceclaims/vm"),
        );
        let output = node.output_of("default", "vm");
        let attributes = json!({"resource.kubernetes.io/pciBusID": {"string": function}});
        assert_eq!(
            device_for_kubevirt(&output),
            (attributes, &*format!("{group} /dev/vfio/vfio"))
        );
        node.delete_pod("default", "vm");
        node.await_empty();
    }
}

#[test]
fn a_cordoned_or_failed_gpu_is_withdrawn_and_unhealthy_and_its_pod_runs_on() {
    let node = TestNode::with_pool(A100, "");
    node.api
        .create_pod("default", "job", &claim_spec("mig", &[]), "true");
    node.output_of("default", "job");
    let health = || {
        let report = node.call_driver("v1alpha1.DRAResourceHealth/NodeWatchResources", &json!({}));
        let mut devices = array_items(&report["devices"]).iter();
        devices
            .find(|entry| entry["device"]["deviceName"] == "mig-1g-10gb-6")
            .unwrap()["health"]
            .clone()
    };
    let drain = node.host.run_json(&format!("drain {GPU}"), 3);
    let command = drain["users"][0]["command"].as_str().unwrap();
    assert!(
        command.starts_with("kubectl --namespace default delete pod "),
        "{drain}"
    );
    node.api.await_slices(0);
    assert_eq!(health(), "UNHEALTHY");
    node.host.run_ok(&format!("uncordon {GPU}"));
    node.api.await_slices(1);
    assert_eq!(health(), "HEALTHY");

    node.host.run_ok(&format!("sim fault xid 79 --gpu {GPU}"));
    node.api.await_slices(0);
    assert_eq!(health(), "UNHEALTHY");
    let pod = until(
        || node.api.get(&format!("{}/job", pods_of("default"))),
        |pod| pod["status"]["phase"] == "Running",
    );
    assert!(pod["metadata"]["deletionTimestamp"].is_null());
}

#[test]
fn the_real_scheduler_places_a_seeded_sequence_just_where_the_gpu_has_room() {
    let node = TestNode::with_pool(A100, "");
    let profiles = [
        "1g.10gb", "1g.10gb", "1g.20gb", "2g.20gb", "3g.40gb", "4g.40gb",
    ];
    let rng = &mut Rng::with_seed(1);
    let mut running: Vec<String> = Vec::new();
    let mut refused = 0;
    for number in 0..16 {
        let profile = rng.choice(profiles).unwrap();
        let types = node.host.run_json("types", 0);
        let mut profiles = array_items(&types["gpus"][0]["mig_profiles"]).iter();
        let room = &profiles
            .find(|entry| entry["profile"] == profile)
            .unwrap_or_else(|| panic!("{types}"))["available"];
        let name = format!("pod{number}");
        node.api.create_pod(
            "default",
            &name,
            &claim_spec("mig", &[&format!("A.type == '{profile}'")]),
            "true",
        );
        assert_eq!(
            node.api.is_scheduled("default", &name),
            room.as_u64().unwrap() > 0,
            "{profile} beside {}",
            node.instances()
        );
        if *room == 0 {
            refused += 1;
            node.delete_pod("default", &name);
            node.delete_pod("default", &running.swap_remove(rng.usize(..running.len())));
        } else {
            node.output_of("default", &name);
            running.push(name);
        }
        assert_eq!(node.instances().split_whitespace().count(), running.len());
    }
    assert!(refused >= 3);
}
