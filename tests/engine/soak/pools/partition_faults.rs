//! Tests of partitions that fail and are reset, each with fixed steps.

use vgpuctl_agent::pool::partitions::{self, PartitionSpec, RequestedDevices};
use vgpuctl_agent::pool::{DeviceRequirements, PartitionOperation};
use vgpuctl_core::model::{
    DeviceRef, EndReason, ObjectName, PciAddress, ProblemCode, RequestState,
};
use vgpuctl_sim::{DriverBranch, FaultEffect, InjectedFault, SimDriverInterface};

use super::holds::request_spec;
use super::{PoolHarness, user};
use crate::{SimTestRig, first_gpu, second_gpu};

fn name(text: &str) -> ObjectName {
    text.parse().unwrap()
}

fn partition_spec(id: &str, size: u32, type_name: &str) -> PartitionSpec {
    let devices = RequestedDevices::Matching(DeviceRequirements {
        size,
        type_name: Some(type_name.into()),
        ..DeviceRequirements::default()
    });
    PartitionSpec {
        name: name(id),
        pool: None,
        devices,
        groups: 1,
        auto_reset: true,
        relocatable: false,
    }
}

impl PoolHarness {
    fn create_and_wait(&mut self, spec: PartitionSpec) -> Vec<DeviceRef> {
        self.create_partition(0, &spec).unwrap();
        self.advance(0);
        self.partition(&spec.name)
            .devices
            .iter()
            .map(|device| device.device_ref())
            .collect()
    }

    fn operation_and_resets(&self, id: &str) -> (PartitionOperation, u32) {
        (
            self.partition(&name(id)).operation,
            self.partition(&name(id)).auto_resets,
        )
    }

    fn gpus_of(&self, id: &str) -> Vec<PciAddress> {
        self.partition(&name(id))
            .devices
            .iter()
            .map(|device| device.gpu)
            .collect()
    }
}

#[test]
fn a_partition_is_made_whole_or_not_at_all_and_its_neighbour_stays() {
    let mut harness = PoolHarness::started(SimTestRig::reference_host(), "");
    let neighbour = harness.create_and_wait(partition_spec("neighbour", 1, "A100D-2-20C"));
    let operation = Some(vgpuctl_sim::SimDriverOperation::CreateVgpu);
    harness.rig.edit_sim(|state| {
        state.faults.push(InjectedFault {
            effect: FaultEffect::Fail,
            operation,
            gpu: Some(second_gpu()),
            after: 1,
            times: Some(1),
        })
    });
    assert_eq!(
        harness.create_and_wait(partition_spec("wide", 5, "A100D-2-20C")),
        []
    );
    assert_eq!(
        (
            harness.operation_and_resets("wide").0,
            harness.rig.devices(first_gpu()),
            harness.rig.devices(second_gpu())
        ),
        (PartitionOperation::Failed, neighbour, vec![])
    );
    assert_eq!(
        harness
            .create_and_wait(partition_spec("wide", 5, "A100D-2-20C"))
            .len(),
        5
    );
}

#[test]
fn devices_stay_on_one_numa_node_if_one_has_room() {
    let mut harness = PoolHarness::started(
        SimTestRig::new(&["t4"; 4], SimDriverInterface::Mdev, DriverBranch::R580),
        "",
    );
    harness.create_and_wait(partition_spec("one", 1, "T4-16Q"));
    harness.create_and_wait(partition_spec("pair", 2, "T4-16Q"));
    assert_eq!(
        (harness.gpus_of("one"), harness.gpus_of("pair")),
        (vec![first_gpu()], harness.gpus[2..].to_vec())
    );
}

#[test]
fn a_vanished_device_returns_under_its_uuid_unless_that_is_disabled() {
    let mut harness = PoolHarness::started(SimTestRig::with_gpu("a30"), "");
    let healed = harness.create_and_wait(partition_spec("healed", 1, "A30-1-6C"));
    let left = harness.create_and_wait(PartitionSpec {
        auto_reset: false,
        ..partition_spec("left", 1, "A30-1-6C")
    });
    for device in [healed[0], left[0]] {
        harness.rig.remove_by_hand(device);
    }
    harness.advance(3000);
    assert_eq!(
        (
            harness.rig.devices(first_gpu()),
            harness.operation_and_resets("healed")
        ),
        (healed, (PartitionOperation::Idle, 1))
    );
    assert_eq!(
        harness
            .partition(&name("left"))
            .faults()
            .next()
            .unwrap()
            .code,
        ProblemCode::DeviceVanished
    );
    harness
        .edit_state(|state, context, _, users| {
            partitions::reset(state, context, users, &user(0), &name("left"), false)
        })
        .unwrap();
    harness.advance(1300);
    assert!(harness.rig.devices(first_gpu()).contains(&left[0]));
    assert_eq!(
        harness.operation_and_resets("healed"),
        (PartitionOperation::Idle, 0),
        "it has been well for an hour"
    );
}

#[test]
fn a_reboot_brings_the_same_devices_back_and_counts_as_no_fault() {
    for (interface, branch) in [
        (SimDriverInterface::Mdev, DriverBranch::R535),
        (SimDriverInterface::Vfio, DriverBranch::R580),
    ] {
        let mut harness =
            PoolHarness::started(SimTestRig::new(&["a100-80gb"], interface, branch), "");
        harness.create_and_wait(partition_spec("small", 2, "A100D-1-10C"));
        harness.create_and_wait(partition_spec("large", 1, "A100D-3-40C"));
        let before = harness.rig.vgpu_identities();
        let booted = harness.boot(Some(crate::soak::events::BootFault::LateDriver {
            seconds: 400,
        }));
        harness.assert_no_violation(booted);
        harness.advance(1200);
        assert_eq!((harness.rig.vgpu_identities(), before.len()), (before, 3));
        assert_eq!(
            [
                harness.operation_and_resets("small"),
                harness.operation_and_resets("large")
            ],
            [(PartitionOperation::Idle, 0); 2]
        );
    }
}

#[test]
fn one_of_the_pool_s_fatal_xids_resets_its_own_instance_alone_and_waits_for_the_guest() {
    let mut harness = PoolHarness::started(SimTestRig::with_gpu("a30"), "");
    let faulted = harness.create_and_wait(partition_spec("struck", 1, "A30-1-6C"))[0];
    harness.create_and_wait(partition_spec("spared", 1, "A30-1-6C"));
    harness.give_to_guest("render", faulted);
    let report = |harness: &PoolHarness, code| {
        harness.rig.edit_sim(|state| {
            state.report_xid(
                first_gpu(),
                state.find_vgpu(faulted).unwrap().1.instance,
                code,
            )
        })
    };
    report(&harness, 31);
    harness.advance(0);
    assert_eq!(harness.partition(&name("struck")).faults().count(), 0);
    report(&harness, 94);
    harness.advance(700);
    assert_eq!(
        (
            harness.partition(&name("struck")).faults().count(),
            harness.operation_and_resets("struck").1
        ),
        (1, 0)
    );
    harness.rig.delete_guest("render");
    harness.trace.log.clear();
    harness.advance(0);
    assert_eq!(
        [
            harness.operation_and_resets("struck"),
            harness.operation_and_resets("spared")
        ],
        [(PartitionOperation::Idle, 1), (PartitionOperation::Idle, 0)]
    );
    let destroyed = harness
        .trace
        .log
        .iter()
        .filter(|line| line.contains("nvmlGpuInstanceDestroy"));
    assert_eq!(destroyed.count(), 1, "{:#?}", harness.trace.log);
    assert!(harness.rig.devices(first_gpu()).contains(&faulted));
}

#[test]
fn resets_back_off_and_end_in_quarantine_and_then_only_a_relocatable_partition_moves() {
    let mut harness = PoolHarness::started(
        SimTestRig::new(&["t4"; 2], SimDriverInterface::Mdev, DriverBranch::R580),
        "auto_reset_backoff = 100",
    );
    let fixed = harness.create_and_wait(partition_spec("fixed", 1, "T4-8Q"));
    let mobile = harness.create_and_wait(PartitionSpec {
        relocatable: true,
        ..partition_spec("mobile", 1, "T4-8Q")
    });
    harness.rig.inject_fault(
        FaultEffect::Fail,
        vgpuctl_sim::SimDriverOperation::CreateVgpu,
        first_gpu(),
        None,
    );
    for device in [fixed[0], mobile[0]] {
        harness.rig.remove_by_hand(device);
    }
    for (seconds, resets) in [(99, 1), (2, 2), (198, 2)] {
        harness.advance(seconds);
        assert_eq!(
            harness.operation_and_resets("fixed"),
            (PartitionOperation::Idle, resets)
        );
    }
    harness.advance(2);
    assert_eq!(
        [
            harness.operation_and_resets("fixed"),
            harness.operation_and_resets("mobile")
        ],
        [
            (PartitionOperation::Failed, 3),
            (PartitionOperation::Idle, 0)
        ]
    );
    assert_eq!(
        (harness.gpus_of("fixed"), harness.gpus_of("mobile")),
        (vec![first_gpu()], vec![second_gpu()])
    );

    harness.rig.edit_sim(|state| state.faults.clear());
    harness
        .edit_state(|state, context, _, users| {
            partitions::remove(state, context, users, &user(0), &name("fixed"), false)
        })
        .unwrap();
    let waiting = harness.submit_and_wait(1, request_spec("T4-16Q", 1, 60));
    assert_eq!(
        (
            harness.request_state(waiting).0,
            harness.snapshot().state.quarantine.len()
        ),
        (RequestState::Queued, 2)
    );
    let unquarantine = |harness: &mut PoolHarness, by| {
        harness.edit_state(|state, _, _, _| {
            partitions::unquarantine(state, &user(by), DeviceRef::Pci(first_gpu()))
                .map_err(|problem| vec![problem])
        })
    };
    assert_eq!(
        (
            unquarantine(&mut harness, 1).unwrap_err()[0].code.name(),
            unquarantine(&mut harness, 3)
        ),
        ("forbidden", Ok(2))
    );
    harness.advance(0);
    assert_eq!(harness.request_state(waiting).0, RequestState::Holding);
}

#[test]
fn a_hold_on_a_gpu_that_keeps_failing_ends_and_its_request_starts_elsewhere() {
    let mut harness = PoolHarness::started(
        SimTestRig::new(&["t4"; 2], SimDriverInterface::Mdev, DriverBranch::R580),
        "max_auto_resets = 0\ngrace = 10",
    );
    let id = harness.submit_and_wait(
        0,
        vgpuctl_agent::pool::requests::RequestSpec {
            requeue_on_failure: Some(true),
            ..request_spec("T4-4Q", 1, 9000)
        },
    );
    harness
        .rig
        .edit_sim(|state| state.report_xid(first_gpu(), None, 79));
    harness.advance(0);
    assert_eq!(
        harness.request_state(id),
        (RequestState::Ending, Some(EndReason::Failed))
    );
    harness.advance(20);
    assert_eq!(
        (
            harness.request_state(id).0,
            harness.gpus_of(&format!("request-{id}"))
        ),
        (RequestState::Holding, vec![second_gpu()])
    );
}

#[test]
fn force_gets_past_the_driver_and_not_past_a_guest() {
    let mut harness = PoolHarness::started(SimTestRig::with_gpu("t4"), "");
    let device = harness.create_and_wait(partition_spec("stuck", 1, "T4-16Q"))[0];
    let remove = |harness: &mut PoolHarness, force| {
        let asked = harness.edit_state(|state, context, _, users| {
            partitions::remove(state, context, users, &user(0), &name("stuck"), force)
        });
        harness.advance(0);
        asked.map_err(|problems| problems[0].code.name().to_owned())
    };
    harness.give_to_guest("render", device);
    assert_eq!(remove(&mut harness, true), Err("device-held".into()));
    harness.rig.stop_guest("render");
    assert_eq!(remove(&mut harness, true), Err("device-claimed".into()));
    harness.rig.delete_guest("render");

    harness.rig.inject_fault(
        FaultEffect::Fail,
        vgpuctl_sim::SimDriverOperation::RemoveVgpu,
        first_gpu(),
        None,
    );
    assert_eq!(
        (
            remove(&mut harness, false),
            harness.operation_and_resets("stuck").0
        ),
        (Ok(()), PartitionOperation::Failed)
    );
    assert_eq!(
        (
            remove(&mut harness, true),
            harness.snapshot().state.partitions.len(),
            harness.snapshot().state.quarantine.len()
        ),
        (Ok(()), 0, 1)
    );
    assert_eq!(
        harness
            .create_partition(0, &partition_spec("next", 1, "T4-16Q"))
            .unwrap_err()[0]
            .code,
        ProblemCode::NoRoom
    );
}

#[test]
fn a_holder_that_no_observation_finds_costs_no_reset_either() {
    let mut harness = PoolHarness::started(SimTestRig::with_gpu("t4"), "max_auto_resets = 1");
    let device = harness.create_and_wait(partition_spec("held", 1, "T4-16Q"))[0];
    harness.rig.start_hidden_holder(device);
    harness
        .rig
        .edit_sim(|state| state.report_xid(first_gpu(), None, 94));
    harness.advance(1000);
    assert_eq!(
        harness.operation_and_resets("held"),
        (PartitionOperation::Idle, 0)
    );
    harness.rig.edit_sim(|state| state.stop_processes(|_| true));
    harness.advance(300);
    let healed = harness.partition(&name("held"));
    assert_eq!(
        (
            healed.auto_resets,
            healed.faults().count(),
            healed.blocking_guests().count()
        ),
        (1, 0, 0)
    );
}

#[test]
fn a_failed_gpu_is_handed_out_again_only_after_its_reset() {
    let mut harness = PoolHarness::started(SimTestRig::with_gpu("a30"), "");
    let busy = harness.create_and_wait(partition_spec("busy", 1, "A30-1-6C"))[0];
    harness.create_and_wait(partition_spec("idle", 1, "A30-1-6C"));
    harness.give_to_guest("render", busy);
    let before = harness.rig.vgpu_identities();
    harness.rig.edit_sim(|state| {
        state.report_xid(first_gpu(), state.find_vgpu(busy).unwrap().1.instance, 95)
    });
    harness.advance(3000);
    assert_eq!(
        harness
            .create_partition(0, &partition_spec("new", 1, "A30-1-6C"))
            .unwrap_err()[0]
            .code,
        ProblemCode::NoRoom
    );
    assert_eq!(
        [
            harness.operation_and_resets("busy").0,
            harness.operation_and_resets("idle").0
        ],
        [PartitionOperation::Idle, PartitionOperation::Failed]
    );
    assert_eq!(
        harness
            .partition(&name("busy"))
            .faults()
            .next()
            .unwrap()
            .code,
        ProblemCode::GpuFailed
    );

    harness.rig.delete_guest("render");
    harness.advance(0);
    harness.advance(600);
    assert_eq!(
        harness
            .trace
            .log
            .iter()
            .filter(|line| line.ends_with("nvidia-smi -r"))
            .count(),
        1
    );
    assert_eq!(
        [
            harness.operation_and_resets("busy"),
            harness.operation_and_resets("idle")
        ],
        [(PartitionOperation::Idle, 0); 2]
    );
    assert_eq!(
        (
            harness.rig.vgpu_identities(),
            harness.snapshot().state.quarantine.len()
        ),
        (before, 0)
    );
    assert_eq!(
        harness
            .create_and_wait(partition_spec("new", 1, "A30-1-6C"))
            .len(),
        1
    );
}

#[test]
fn an_empty_gpu_that_is_off_the_bus_is_handed_out_only_after_a_reboot() {
    let mut harness = PoolHarness::started(SimTestRig::with_gpu("t4"), "");
    harness
        .rig
        .edit_sim(|state| state.report_xid(first_gpu(), None, 79));
    harness.advance(3000);
    assert_eq!(
        harness
            .create_partition(0, &partition_spec("new", 1, "T4-4Q"))
            .unwrap_err()[0]
            .code,
        ProblemCode::NoRoom
    );
    let booted = harness.boot(None);
    harness.assert_no_violation(booted);
    assert_eq!(
        harness
            .create_and_wait(partition_spec("new", 1, "T4-4Q"))
            .len(),
        1
    );
}

#[test]
fn a_partition_that_was_placed_just_before_its_gpu_failed_is_not_handed_out() {
    let mut harness = PoolHarness::started(SimTestRig::with_gpu("t4"), "");
    let neighbour = harness.create_and_wait(partition_spec("neighbour", 1, "T4-4Q"))[0];
    harness.give_to_guest("render", neighbour);
    harness
        .rig
        .edit_sim(|state| state.report_xid(first_gpu(), None, 119));
    assert_eq!(
        harness.create_and_wait(partition_spec("late", 1, "T4-4Q")),
        []
    );
    assert_eq!(
        harness.partition(&name("late")).errors[0].code,
        ProblemCode::GpuFailed
    );
}

#[test]
fn the_vf_of_a_save_image_is_kept_and_that_of_a_snapshot_goes_last() {
    let mut harness = PoolHarness::started(
        SimTestRig::new(&["l40s"], SimDriverInterface::Vfio, DriverBranch::R580),
        "mixed_sizes = false",
    );
    let root = harness.rig.host.root.clone();
    let remove = |harness: &mut PoolHarness| {
        let asked = harness.edit_state(|state, context, _, users| {
            partitions::remove(state, context, users, &user(0), &name("first"), false)
        });
        harness.advance(0);
        asked
    };
    let vf = harness.create_and_wait(partition_spec("first", 1, "L40S-1Q"))[0];
    harness.rig.edit_sim(|state| {
        state
            .start_guest_named_in(
                &root,
                "sleeper",
                &[vf],
                Some(vgpuctl_sim::GuestDeviceNaming::SaveImage),
            )
            .unwrap();
        state.snapshot_guest(&root, "sleeper").unwrap();
    });
    harness.rig.stop_guest("sleeper");
    assert!(
        remove(&mut harness).unwrap_err()[0]
            .message
            .contains("the save image of guest sleeper")
    );
    harness.rig.delete_guest("sleeper");
    remove(&mut harness).unwrap();
    assert!(
        !harness
            .create_and_wait(partition_spec("others", 31, "L40S-1Q"))
            .contains(&vf)
    );
    assert_eq!(
        harness.create_and_wait(partition_spec("last", 1, "L40S-1Q")),
        [vf]
    );
}

#[test]
fn a_pool_offers_no_room_on_a_gpu_on_which_proxmox_makes_a_vgpu() {
    let mut harness = PoolHarness::started(SimTestRig::with_gpu("l40s"), "");
    let config = harness.rig.write_file(
        "/etc/pve/qemu-server/100.conf",
        "hostpci0: 0000:17:00.4,mdev=nvidia-1155\n",
    );
    let is_closed = |harness: &mut PoolHarness| {
        harness.engine().repair(None, None);
        harness.advance(0);
        let now = harness.snapshot();
        vgpuctl_agent::pool::PoolInventory::of(&now.context.pools[0], &now.state, &now.context)
            .capacities[0]
            .is_closed
    };
    assert!(is_closed(&mut harness));
    std::fs::remove_file(config).unwrap();
    assert!(!is_closed(&mut harness));
}

#[test]
fn a_pass_that_cannot_take_the_lock_takes_no_device_for_vanished() {
    let mut harness = PoolHarness::started(SimTestRig::with_gpu("t4"), "");
    let device = harness.create_and_wait(partition_spec("kept", 1, "T4-4Q"))[0];
    let lock = harness.rig.host.root.run_path("writer.lock");
    std::fs::remove_file(&lock).unwrap();
    std::fs::create_dir(&lock).unwrap();
    harness.rig.remove_by_hand(device);
    harness.engine().reconcile_pools();
    assert_eq!(
        (
            harness.operation_and_resets("kept"),
            harness.partition(&name("kept")).faults().count()
        ),
        ((PartitionOperation::Idle, 0), 0)
    );
}
