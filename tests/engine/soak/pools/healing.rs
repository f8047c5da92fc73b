//! Partitions that fail, each story written out.

use vgpuctl_agent::pool::partitions::{self, PartitionSpec, RequestedDevices};
use vgpuctl_agent::pool::{DeviceSpec, PartitionOperation};
use vgpuctl_core::model::{
    DeviceRef, EndReason, ObjectName, PciAddress, ProblemCode, RequestState,
};
use vgpuctl_sim::{DriverBranch, DriverInterface, FaultEffect, InjectedFault};

use super::holds::order;
use super::{Lab, user};
use crate::{Rig, first, second};

fn name(text: &str) -> ObjectName {
    text.parse().unwrap()
}

fn partition(id: &str, size: u32, type_name: &str) -> PartitionSpec {
    let devices = RequestedDevices::Matching(DeviceSpec {
        size,
        type_name: Some(type_name.into()),
        ..DeviceSpec::default()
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

impl Lab {
    fn make(&mut self, order: PartitionSpec) -> Vec<DeviceRef> {
        self.create(0, &order).unwrap();
        self.pass(0);
        self.partition(&order.name)
            .devices
            .iter()
            .map(|device| device.device_ref())
            .collect()
    }

    fn progress(&self, id: &str) -> (PartitionOperation, u32) {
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
    let mut lab = Lab::ready(Rig::reference_host(), "");
    let neighbour = lab.make(partition("neighbour", 1, "A100D-2-20C"));
    let operation = Some(vgpuctl_sim::DriverOperation::CreateVgpu);
    lab.rig.edit(|state| {
        state.faults.push(InjectedFault {
            effect: FaultEffect::Fail,
            operation,
            gpu: Some(second()),
            after: 1,
            times: Some(1),
        })
    });
    assert_eq!(lab.make(partition("wide", 5, "A100D-2-20C")), []);
    assert_eq!(
        (
            lab.progress("wide").0,
            lab.rig.devices(first()),
            lab.rig.devices(second())
        ),
        (PartitionOperation::Failed, neighbour, vec![])
    );
    assert_eq!(lab.make(partition("wide", 5, "A100D-2-20C")).len(), 5);
}

#[test]
fn devices_stay_on_one_numa_node_if_one_has_room() {
    let mut lab = Lab::ready(
        Rig::new(&["t4"; 4], DriverInterface::Mdev, DriverBranch::R580),
        "",
    );
    lab.make(partition("one", 1, "T4-16Q"));
    lab.make(partition("pair", 2, "T4-16Q"));
    assert_eq!(
        (lab.gpus_of("one"), lab.gpus_of("pair")),
        (vec![first()], lab.gpus[2..].to_vec())
    );
}

#[test]
fn a_vanished_device_returns_under_its_uuid_unless_that_is_disabled() {
    let mut lab = Lab::ready(Rig::of("a30"), "");
    let healed = lab.make(partition("healed", 1, "A30-1-6C"));
    let left = lab.make(PartitionSpec {
        auto_reset: false,
        ..partition("left", 1, "A30-1-6C")
    });
    [healed[0], left[0]]
        .into_iter()
        .for_each(|device| lab.rig.remove_by_hand(device));
    lab.pass(3000);
    assert_eq!(
        (lab.rig.devices(first()), lab.progress("healed")),
        (healed, (PartitionOperation::Idle, 1))
    );
    assert_eq!(
        lab.partition(&name("left")).faults().next().unwrap().code,
        ProblemCode::DeviceVanished
    );
    lab.at_desk(|book, sight, _, usage| {
        partitions::reset(book, sight, usage, &user(0), &name("left"), false)
    })
    .unwrap();
    lab.pass(1300);
    assert!(lab.rig.devices(first()).contains(&left[0]));
    assert_eq!(
        lab.progress("healed"),
        (PartitionOperation::Idle, 0),
        "it has been well for an hour"
    );
}

#[test]
fn a_reboot_brings_the_same_devices_back_and_counts_as_no_fault() {
    for (flavour, branch) in [
        (DriverInterface::Mdev, DriverBranch::R535),
        (DriverInterface::Vfio, DriverBranch::R580),
    ] {
        let mut lab = Lab::ready(Rig::new(&["a100-80gb"], flavour, branch), "");
        lab.make(partition("small", 2, "A100D-1-10C"));
        lab.make(partition("large", 1, "A100D-3-40C"));
        let before = lab.rig.identities();
        let booted = lab.boot(Some(crate::soak::story::BootTrouble::LateDriver {
            seconds: 400,
        }));
        lab.expect(booted);
        lab.pass(1200);
        assert_eq!((lab.rig.identities(), before.len()), (before, 3));
        assert_eq!(
            [lab.progress("small"), lab.progress("large")],
            [(PartitionOperation::Idle, 0); 2]
        );
    }
}

#[test]
fn one_of_the_pool_s_fatal_xids_resets_its_own_instance_alone_and_waits_for_the_guest() {
    let mut lab = Lab::ready(Rig::of("a30"), "");
    let struck = lab.make(partition("struck", 1, "A30-1-6C"))[0];
    lab.make(partition("spared", 1, "A30-1-6C"));
    lab.give_to_guest("render", struck);
    let report = |lab: &Lab, code| {
        lab.rig.edit(|state| {
            state.report_xid(first(), state.find_vgpu(struck).unwrap().1.instance, code)
        })
    };
    report(&lab, 31);
    lab.pass(0);
    assert_eq!(lab.partition(&name("struck")).faults().count(), 0);
    report(&lab, 94);
    lab.pass(700);
    assert_eq!(
        (
            lab.partition(&name("struck")).faults().count(),
            lab.progress("struck").1
        ),
        (1, 0)
    );
    lab.rig.delete_guest("render");
    lab.chronicle.log.clear();
    lab.pass(0);
    assert_eq!(
        [lab.progress("struck"), lab.progress("spared")],
        [(PartitionOperation::Idle, 1), (PartitionOperation::Idle, 0)]
    );
    let destroyed = lab
        .chronicle
        .log
        .iter()
        .filter(|line| line.contains("nvmlGpuInstanceDestroy"));
    assert_eq!(destroyed.count(), 1, "{:#?}", lab.chronicle.log);
    assert!(lab.rig.devices(first()).contains(&struck));
}

#[test]
fn resets_back_off_and_end_in_quarantine_and_then_only_a_relocatable_partition_moves() {
    let mut lab = Lab::ready(
        Rig::new(&["t4"; 2], DriverInterface::Mdev, DriverBranch::R580),
        "auto_reset_backoff = 100",
    );
    let fixed = lab.make(partition("fixed", 1, "T4-8Q"));
    let mobile = lab.make(PartitionSpec {
        relocatable: true,
        ..partition("mobile", 1, "T4-8Q")
    });
    lab.rig.fault(
        FaultEffect::Fail,
        vgpuctl_sim::DriverOperation::CreateVgpu,
        first(),
        None,
    );
    [fixed[0], mobile[0]]
        .into_iter()
        .for_each(|device| lab.rig.remove_by_hand(device));
    for (seconds, resets) in [(99, 1), (2, 2), (198, 2)] {
        lab.pass(seconds);
        assert_eq!(lab.progress("fixed"), (PartitionOperation::Idle, resets));
    }
    lab.pass(2);
    assert_eq!(
        [lab.progress("fixed"), lab.progress("mobile")],
        [
            (PartitionOperation::Failed, 3),
            (PartitionOperation::Idle, 0)
        ]
    );
    assert_eq!(
        (lab.gpus_of("fixed"), lab.gpus_of("mobile")),
        (vec![first()], vec![second()])
    );

    lab.rig.edit(|state| state.faults.clear());
    lab.at_desk(|book, sight, _, usage| {
        partitions::remove(book, sight, usage, &user(0), &name("fixed"), false)
    })
    .unwrap();
    let waiting = lab.ask(1, order("T4-16Q", 1, 60));
    assert_eq!(
        (lab.state(waiting).0, lab.snapshot().state.quarantine.len()),
        (RequestState::Queued, 2)
    );
    let lift = |lab: &mut Lab, by| {
        lab.at_desk(|book, _, _, _| {
            partitions::unquarantine(book, &user(by), DeviceRef::Pci(first()))
                .map_err(|problem| vec![problem])
        })
    };
    assert_eq!(
        (
            lift(&mut lab, 1).unwrap_err()[0].code.name(),
            lift(&mut lab, 3)
        ),
        ("forbidden", Ok(2))
    );
    lab.pass(0);
    assert_eq!(lab.state(waiting).0, RequestState::Holding);
}

#[test]
fn a_hold_on_a_gpu_that_keeps_failing_ends_and_its_request_starts_elsewhere() {
    let mut lab = Lab::ready(
        Rig::new(&["t4"; 2], DriverInterface::Mdev, DriverBranch::R580),
        "max_auto_resets = 0\ngrace = 10",
    );
    let id = lab.ask(
        0,
        vgpuctl_agent::pool::requests::RequestSpec {
            requeue_on_failure: Some(true),
            ..order("T4-4Q", 1, 9000)
        },
    );
    lab.rig.edit(|state| state.report_xid(first(), None, 79));
    lab.pass(0);
    assert_eq!(
        lab.state(id),
        (RequestState::Ending, Some(EndReason::Failed))
    );
    lab.pass(20);
    assert_eq!(
        (lab.state(id).0, lab.gpus_of(&format!("request-{id}"))),
        (RequestState::Holding, vec![second()])
    );
}

#[test]
fn force_gets_past_the_driver_and_not_past_a_guest() {
    let mut lab = Lab::ready(Rig::of("t4"), "");
    let device = lab.make(partition("stuck", 1, "T4-16Q"))[0];
    let remove = |lab: &mut Lab, force| {
        let asked = lab.at_desk(|book, sight, _, usage| {
            partitions::remove(book, sight, usage, &user(0), &name("stuck"), force)
        });
        lab.pass(0);
        asked.map_err(|problems| problems[0].code.name().to_owned())
    };
    lab.give_to_guest("render", device);
    assert_eq!(remove(&mut lab, true), Err("device-held".into()));
    lab.rig.stop_guest("render");
    assert_eq!(remove(&mut lab, true), Err("device-claimed".into()));
    lab.rig.delete_guest("render");

    lab.rig.fault(
        FaultEffect::Fail,
        vgpuctl_sim::DriverOperation::RemoveVgpu,
        first(),
        None,
    );
    assert_eq!(
        (remove(&mut lab, false), lab.progress("stuck").0),
        (Ok(()), PartitionOperation::Failed)
    );
    assert_eq!(
        (
            remove(&mut lab, true),
            lab.snapshot().state.partitions.len(),
            lab.snapshot().state.quarantine.len()
        ),
        (Ok(()), 0, 1)
    );
    assert_eq!(
        lab.create(0, &partition("next", 1, "T4-16Q")).unwrap_err()[0].code,
        ProblemCode::NoRoom
    );
}

#[test]
fn a_holder_that_no_look_finds_costs_no_reset_either() {
    let mut lab = Lab::ready(Rig::of("t4"), "max_auto_resets = 1");
    let device = lab.make(partition("held", 1, "T4-16Q"))[0];
    lab.rig.hold_unseen(device);
    lab.rig.edit(|state| state.report_xid(first(), None, 94));
    lab.pass(1000);
    assert_eq!(lab.progress("held"), (PartitionOperation::Idle, 0));
    lab.rig.edit(|state| state.stop_processes(|_| true));
    lab.pass(300);
    let healed = lab.partition(&name("held"));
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
    let mut lab = Lab::ready(Rig::of("a30"), "");
    let busy = lab.make(partition("busy", 1, "A30-1-6C"))[0];
    lab.make(partition("idle", 1, "A30-1-6C"));
    lab.give_to_guest("render", busy);
    let before = lab.rig.identities();
    lab.rig
        .edit(|state| state.report_xid(first(), state.find_vgpu(busy).unwrap().1.instance, 95));
    lab.pass(3000);
    assert_eq!(
        lab.create(0, &partition("new", 1, "A30-1-6C")).unwrap_err()[0].code,
        ProblemCode::NoRoom
    );
    assert_eq!(
        [lab.progress("busy").0, lab.progress("idle").0],
        [PartitionOperation::Idle, PartitionOperation::Failed]
    );
    assert_eq!(
        lab.partition(&name("busy")).faults().next().unwrap().code,
        ProblemCode::GpuFailed
    );

    lab.rig.delete_guest("render");
    lab.pass(0);
    lab.pass(600);
    assert_eq!(
        lab.chronicle
            .log
            .iter()
            .filter(|line| line.ends_with("nvidia-smi -r"))
            .count(),
        1
    );
    assert_eq!(
        [lab.progress("busy"), lab.progress("idle")],
        [(PartitionOperation::Idle, 0); 2]
    );
    assert_eq!(
        (lab.rig.identities(), lab.snapshot().state.quarantine.len()),
        (before, 0)
    );
    assert_eq!(lab.make(partition("new", 1, "A30-1-6C")).len(), 1);
}

#[test]
fn an_empty_gpu_that_is_off_the_bus_is_handed_out_only_after_a_reboot() {
    let mut lab = Lab::ready(Rig::of("t4"), "");
    lab.rig.edit(|state| state.report_xid(first(), None, 79));
    lab.pass(3000);
    assert_eq!(
        lab.create(0, &partition("new", 1, "T4-4Q")).unwrap_err()[0].code,
        ProblemCode::NoRoom
    );
    let booted = lab.boot(None);
    lab.expect(booted);
    assert_eq!(lab.make(partition("new", 1, "T4-4Q")).len(), 1);
}

#[test]
fn a_partition_that_was_placed_just_before_its_gpu_failed_is_not_handed_out() {
    let mut lab = Lab::ready(Rig::of("t4"), "");
    let neighbour = lab.make(partition("neighbour", 1, "T4-4Q"))[0];
    lab.give_to_guest("render", neighbour);
    lab.rig.edit(|state| state.report_xid(first(), None, 119));
    assert_eq!(lab.make(partition("late", 1, "T4-4Q")), []);
    assert_eq!(
        lab.partition(&name("late")).errors[0].code,
        ProblemCode::GpuFailed
    );
}

#[test]
fn the_vf_of_a_save_image_is_kept_and_that_of_a_snapshot_goes_last() {
    let mut lab = Lab::ready(
        Rig::new(&["l40s"], DriverInterface::Vfio, DriverBranch::R580),
        "mixed_sizes = false",
    );
    let root = lab.rig.host.root.clone();
    let remove = |lab: &mut Lab| {
        let asked = lab.at_desk(|book, sight, _, usage| {
            partitions::remove(book, sight, usage, &user(0), &name("first"), false)
        });
        lab.pass(0);
        asked
    };
    let vf = lab.make(partition("first", 1, "L40S-1Q"))[0];
    lab.rig.edit(|state| {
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
    lab.rig.stop_guest("sleeper");
    assert!(
        remove(&mut lab).unwrap_err()[0]
            .message
            .contains("the save image of guest sleeper")
    );
    lab.rig.delete_guest("sleeper");
    remove(&mut lab).unwrap();
    assert!(!lab.make(partition("others", 31, "L40S-1Q")).contains(&vf));
    assert_eq!(lab.make(partition("last", 1, "L40S-1Q")), [vf]);
}

#[test]
fn a_pool_offers_no_room_on_a_gpu_on_which_proxmox_makes_a_vgpu() {
    let mut lab = Lab::ready(Rig::of("l40s"), "");
    let config = lab.rig.put(
        "/etc/pve/qemu-server/100.conf",
        "hostpci0: 0000:17:00.4,mdev=nvidia-1155\n",
    );
    let is_closed = |lab: &mut Lab| {
        lab.engine().repair(None, None);
        lab.pass(0);
        let now = lab.snapshot();
        vgpuctl_agent::pool::PoolInventory::of(&now.context.pools[0], &now.state, &now.context)
            .capacities[0]
            .is_closed
    };
    assert!(is_closed(&mut lab));
    std::fs::remove_file(config).unwrap();
    assert!(!is_closed(&mut lab));
}

#[test]
fn a_pass_that_cannot_take_the_lock_takes_no_device_for_vanished() {
    let mut lab = Lab::ready(Rig::of("t4"), "");
    let device = lab.make(partition("kept", 1, "T4-4Q"))[0];
    let lock = lab.rig.host.root.run_path("writer.lock");
    std::fs::remove_file(&lock).unwrap();
    std::fs::create_dir(&lock).unwrap();
    lab.rig.remove_by_hand(device);
    lab.engine().reconcile_pools();
    assert_eq!(
        (
            lab.progress("kept"),
            lab.partition(&name("kept")).faults().count()
        ),
        ((PartitionOperation::Idle, 0), 0)
    );
}
