//! Users that are easily overlooked: of a bare VF, of the whole GPU, unseen in `/proc`, or just started.

use vgpuctl_core::model::DeviceRef;
use vgpuctl_sim::{DriverBranch, DriverInterface, SimProcess};

use crate::{GpuState, Rig, asking, asking_of, codes, first, problem, second, states};

#[test]
fn a_claim_on_a_vf_with_no_vgpu_keeps_the_vfs_enabled() {
    let rig = Rig::of("a40");
    rig.converge(&asking("equal_vgpus = 2"));
    rig.define_guest("desk-1", DeviceRef::Pci("0000:17:01.0".parse().unwrap()));
    let report = rig.refuses(&asking("vgpus = {}"), &["device-claimed"]);
    assert!(
        problem(&report, "device-claimed")
            .message
            .starts_with("VF 0000:17:01.0")
    );
    rig.converge(&asking("equal_vgpus = 1"));
}

#[test]
fn a_gpu_that_a_guest_will_take_whole_is_not_cut() {
    for (model, body) in [
        ("a40", "equal_vgpus = 2"),
        ("t4", "equal_vgpus = 2"),
        ("a30", "mig_devices = {}"),
    ] {
        let rig = Rig::of(model);
        rig.define_guest("whole", DeviceRef::Pci(first()));
        rig.refuses(&asking(body), &["device-claimed"]);
        rig.leaves_alone(&asking("vgpus = {}"));
    }
}

#[test]
fn a_claim_on_the_whole_gpu_does_not_freeze_one_that_is_already_cut() {
    for (model, from) in [
        ("a40", "virtual_functions = []"),
        ("t4", "equal_vgpus = 1"),
        ("a30", "mig_devices = { '4g.24gb' = 1 }"),
    ] {
        let rig = Rig::of(model);
        rig.converge(&asking(from));
        rig.define_guest("whole", DeviceRef::Pci(first()));
        rig.converge(&asking("equal_vgpus = 2"));
        assert_eq!(rig.devices(first()).len(), 2);
    }
}

#[test]
fn domains_that_cannot_be_read_claim_a_passthrough_that_a_reboot_undid() {
    let rig = Rig::of("a40");
    rig.converge(&asking("passthrough = true"));
    rig.reboot();
    rig.put("/etc/libvirt/qemu/torn.xml", "<domain><na");
    assert_eq!(
        codes(&rig.apply(&asking("equal_vgpus = 2"))),
        ["device-claimed"]
    );
}

#[test]
fn a_cuda_process_keeps_a_gpu_without_vfs_from_passthrough() {
    let rig = Rig::new(&["t4"], DriverInterface::Compute, DriverBranch::R580);
    rig.start_job(None);
    rig.refuses(&asking("passthrough = true"), &["device-held"]);
}

#[test]
fn an_unseen_holder_keeps_its_parameters() {
    let rig = Rig::of("a40");
    rig.converge(&asking("equal_vgpus = 2"));
    rig.hold_unseen(rig.devices(first())[1]);
    rig.refuses(&asking("equal_vgpus = 2\nparams.a = 1"), &["device-held"]);
}

#[test]
fn an_unseen_holder_keeps_a_gpu_that_someone_else_passed_through() {
    let rig = Rig::of("a40");
    rig.edit(|state| state.swap_driver("nvidia", "vfio-pci"));
    rig.hold_unseen(DeviceRef::Pci(first()));
    rig.refuses(&asking("equal_vgpus = 2"), &["device-held"]);
}

#[test]
fn an_unseen_holder_keeps_a_stranger_that_is_in_the_way_of_the_last_applied_layout() {
    let rig = Rig::of("a40");
    rig.converge(&asking("equal_vgpus = 1"));
    rig.remove_by_hand(rig.devices(first())[0]);
    let stranger = rig.create_by_hand("0000:17:00.5", "nvidia-565", 1);
    rig.hold_unseen(stranger);
    rig.refuses("", &["not-restored"]);
}

#[test]
fn a_holder_that_came_after_the_run_began_is_named() {
    let rig = Rig::new(&["a40"; 2], DriverInterface::Mdev, DriverBranch::R580);
    let both = |body| asking(body) + &asking_of(second(), body);
    rig.converge(&both("equal_vgpus = 1"));
    let mut holder = Some(SimProcess {
        name: "vmm".into(),
        holds: rig.devices(second()),
        ..SimProcess::default()
    });
    rig.edit(|state| state.log.clear());
    rig.sim.set_call_hook(Some(Box::new(move |state| {
        if let Some(holder) = holder.take_if(|_| !state.log.is_empty()) {
            state.start_process(holder).unwrap();
        }
        false
    })));
    let report = rig.apply(&both("equal_vgpus = 2"));
    assert_eq!(states(&report), [GpuState::Converged, GpuState::Blocked]);
    assert!(
        problem(&report, "device-held")
            .message
            .contains("held by vmm")
    );
}

#[test]
fn a_guest_cannot_start_between_two_removals_with_which_a_change_ends() {
    let rig = Rig::of("a40");
    rig.converge(&asking("equal_vgpus = 2"));
    let (last, root) = (rig.devices(first())[1], rig.host.root.clone());
    let (sender, tries) = std::sync::mpsc::channel();
    rig.sim.set_call_hook(Some(Box::new(move |state| {
        if state.gpus[&first()].vgpus.len() == 1 {
            sender
                .send(state.start_guest(&root, "late", &[last]).is_ok())
                .unwrap();
        }
        false
    })));
    rig.converge(&asking("virtual_functions = []"));
    let tries: Vec<bool> = tries.try_iter().collect();
    assert!(!tries.is_empty() && !tries.contains(&true));
}

#[test]
fn a_blocked_plan_shows_the_layout_that_it_would_reach() {
    let rig = Rig::of("a40");
    rig.converge(&asking("equal_vgpus = 2"));
    rig.start_guest("desk-1", rig.devices(first())[0]);
    let found = rig.plan(&asking("equal_vgpus = 4")).gpus.remove(0);
    assert_eq!(
        (
            found.observed.layout.unwrap().vgpus.len(),
            found.planned.unwrap().vgpus.len()
        ),
        (2, 4)
    );
}

#[test]
fn a_block_says_what_would_happen_to_the_device_and_why() {
    let (halves, mig) = ("vgpus = { A100D-40C = 2 }", "vgpus = { A100D-3-40C = 2 }");
    let (one, mixed) = (
        "vgpus = { A100D-20C = 1 }",
        "vgpus = { A100D-20C = 1, A100D-40C = 1 }",
    );
    let on_vf_1 = "virtual_functions = [{ mdev_type = 696, index = 1 }]";
    for (from, to, expected) in [
        (halves, "vgpus = { A100D-20C = 4 }", "change type"),
        (mig, "vgpus = {}", "be removed"),
        (halves, on_vf_1, "be removed"),
        (
            one,
            mixed,
            "mixed-size mode can change only on an empty GPU",
        ),
        (
            one,
            &format!("{one}\nscheduler.policy = 'equal-share'"),
            "the scheduler can change only",
        ),
        (
            mixed,
            &format!("{mixed}\nscheduler.policy = 'equal-share'"),
            "the scheduler can change only",
        ),
    ] {
        let rig = Rig::of("a100-80gb");
        rig.converge(&asking(from));
        rig.start_guest("render-1", rig.devices(first())[0]);
        let report = rig.plan(&asking(to));
        let found = problem(&report, "device-held");
        assert!(
            found.message.contains(expected) && found.remedy.contains("render-1"),
            "{to}: {found:?}"
        );
    }
}

#[test]
fn a_holder_that_is_no_guest_is_named_as_what_it_is() {
    let rig = Rig::of("a40");
    rig.converge(&asking("equal_vgpus = 1"));
    let holds = rig.devices(first());
    rig.edit(|state| {
        state.start_process(vgpuctl_sim::SimProcess {
            name: "vmm".into(),
            holds,
            ..Default::default()
        })
    })
    .unwrap();
    let report = rig.refuses(&asking("equal_vgpus = 2"), &["device-held"]);
    let held = super::problem(&report, "device-held");
    assert!(
        held.message.contains("it is held by vmm") && held.remedy.starts_with("end its holder"),
        "{held:?}"
    );
}
