//! Tests of users that are easily overlooked: a user of a bare VF or of the whole GPU, one that
//! `/proc` does not show, and one that has just started.

use vgpuctl_core::model::DeviceRef;
use vgpuctl_sim::{DriverBranch, SimDriverInterface, SimProcess};

use crate::{
    GpuState, SimTestRig, error_codes, expect_problem, first_gpu, gpu_config, gpu_config_for,
    gpu_states, second_gpu,
};

#[test]
fn a_claim_on_a_vf_with_no_vgpu_keeps_the_vfs_enabled() {
    let rig = SimTestRig::with_gpu("a40");
    rig.converge(&gpu_config("equal_vgpus = 2"));
    rig.define_guest("desk-1", DeviceRef::Pci("0000:17:01.0".parse().unwrap()));
    let report = rig.assert_refused(&gpu_config("vgpus = {}"), &["device-claimed"]);
    assert!(
        expect_problem(&report, "device-claimed")
            .message
            .starts_with("VF 0000:17:01.0")
    );
    rig.converge(&gpu_config("equal_vgpus = 1"));
}

#[test]
fn a_gpu_that_a_guest_will_take_whole_is_not_partitioned() {
    for (model, body) in [
        ("a40", "equal_vgpus = 2"),
        ("t4", "equal_vgpus = 2"),
        ("a30", "mig_devices = {}"),
    ] {
        let rig = SimTestRig::with_gpu(model);
        rig.define_guest("whole", DeviceRef::Pci(first_gpu()));
        rig.assert_refused(&gpu_config(body), &["device-claimed"]);
        rig.assert_unchanged(&gpu_config("vgpus = {}"));
    }
}

#[test]
fn a_claim_on_the_whole_gpu_does_not_freeze_one_that_is_already_partitioned() {
    for (model, from) in [
        ("a40", "virtual_functions = []"),
        ("t4", "equal_vgpus = 1"),
        ("a30", "mig_devices = { '4g.24gb' = 1 }"),
    ] {
        let rig = SimTestRig::with_gpu(model);
        rig.converge(&gpu_config(from));
        rig.define_guest("whole", DeviceRef::Pci(first_gpu()));
        rig.converge(&gpu_config("equal_vgpus = 2"));
        assert_eq!(rig.devices(first_gpu()).len(), 2);
    }
}

#[test]
fn domains_that_cannot_be_read_claim_a_passthrough_that_a_reboot_undid() {
    let rig = SimTestRig::with_gpu("a40");
    rig.converge(&gpu_config("passthrough = true"));
    rig.reboot();
    rig.write_file("/etc/libvirt/qemu/torn.xml", "<domain><na");
    assert_eq!(
        error_codes(&rig.apply(&gpu_config("equal_vgpus = 2"))),
        ["device-claimed"]
    );
}

#[test]
fn a_cuda_process_keeps_a_gpu_without_vfs_from_passthrough() {
    let rig = SimTestRig::new(&["t4"], SimDriverInterface::Compute, DriverBranch::R580);
    rig.start_cuda_process(None);
    rig.assert_refused(&gpu_config("passthrough = true"), &["device-held"]);
}

#[test]
fn a_hidden_holder_keeps_its_parameters() {
    let rig = SimTestRig::with_gpu("a40");
    rig.converge(&gpu_config("equal_vgpus = 2"));
    rig.start_hidden_holder(rig.devices(first_gpu())[1]);
    rig.assert_refused(
        &gpu_config("equal_vgpus = 2\nparams.a = 1"),
        &["device-held"],
    );
}

#[test]
fn a_hidden_holder_keeps_a_gpu_that_someone_else_passed_through() {
    let rig = SimTestRig::with_gpu("a40");
    rig.edit_sim(|state| state.swap_driver("nvidia", "vfio-pci"));
    rig.start_hidden_holder(DeviceRef::Pci(first_gpu()));
    rig.assert_refused(&gpu_config("equal_vgpus = 2"), &["device-held"]);
}

#[test]
fn a_hidden_holder_keeps_a_foreign_vgpu_that_is_in_the_way_of_the_last_applied_layout() {
    let rig = SimTestRig::with_gpu("a40");
    rig.converge(&gpu_config("equal_vgpus = 1"));
    rig.remove_by_hand(rig.devices(first_gpu())[0]);
    let foreign_vgpu = rig.create_by_hand("0000:17:00.5", "nvidia-565", 1);
    rig.start_hidden_holder(foreign_vgpu);
    rig.assert_refused("", &["not-restored"]);
}

#[test]
fn a_holder_that_came_after_the_run_began_is_named() {
    let rig = SimTestRig::new(&["a40"; 2], SimDriverInterface::Mdev, DriverBranch::R580);
    let both = |body| gpu_config(body) + &gpu_config_for(second_gpu(), body);
    rig.converge(&both("equal_vgpus = 1"));
    let mut holder = Some(SimProcess {
        name: "vmm".into(),
        holds: rig.devices(second_gpu()),
        ..SimProcess::default()
    });
    rig.edit_sim(|state| state.log.clear());
    rig.sim.set_call_hook(Some(Box::new(move |state| {
        if let Some(holder) = holder.take_if(|_| !state.log.is_empty()) {
            state.start_process(holder).unwrap();
        }
        false
    })));
    let report = rig.apply(&both("equal_vgpus = 2"));
    assert_eq!(
        gpu_states(&report),
        [GpuState::Converged, GpuState::Blocked]
    );
    assert!(
        expect_problem(&report, "device-held")
            .message
            .contains("held by vmm")
    );
}

#[test]
fn a_guest_cannot_start_between_two_removals_with_which_a_change_ends() {
    let rig = SimTestRig::with_gpu("a40");
    rig.converge(&gpu_config("equal_vgpus = 2"));
    let last = rig.devices(first_gpu())[1];
    let root = rig.host.root.clone();
    let (sender, start_results) = std::sync::mpsc::channel();
    rig.sim.set_call_hook(Some(Box::new(move |state| {
        if state.gpus[&first_gpu()].vgpus.len() == 1 {
            sender
                .send(state.start_guest(&root, "late", &[last]).is_ok())
                .unwrap();
        }
        false
    })));
    rig.converge(&gpu_config("virtual_functions = []"));
    let start_results: Vec<bool> = start_results.try_iter().collect();
    assert!(!start_results.is_empty() && !start_results.contains(&true));
}

#[test]
fn a_blocked_plan_shows_the_layout_that_it_would_reach() {
    let rig = SimTestRig::with_gpu("a40");
    rig.converge(&gpu_config("equal_vgpus = 2"));
    rig.start_guest("desk-1", rig.devices(first_gpu())[0]);
    let gpu_report = rig.plan(&gpu_config("equal_vgpus = 4")).gpus.remove(0);
    assert_eq!(
        (
            gpu_report.observed.layout.unwrap().vgpus.len(),
            gpu_report.planned.unwrap().vgpus.len()
        ),
        (2, 4)
    );
}

#[test]
fn a_block_says_what_would_happen_to_the_device_and_why() {
    let halves = "vgpus = { A100D-40C = 2 }";
    let mig = "vgpus = { A100D-3-40C = 2 }";
    let one = "vgpus = { A100D-20C = 1 }";
    let mixed = "vgpus = { A100D-20C = 1, A100D-40C = 1 }";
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
        let rig = SimTestRig::with_gpu("a100-80gb");
        rig.converge(&gpu_config(from));
        rig.start_guest("render-1", rig.devices(first_gpu())[0]);
        let report = rig.plan(&gpu_config(to));
        let blocker = expect_problem(&report, "device-held");
        assert!(
            blocker.message.contains(expected) && blocker.remedy.contains("render-1"),
            "{to}: {blocker:?}"
        );
    }
}

#[test]
fn a_holder_that_is_no_guest_is_named_as_what_it_is() {
    let rig = SimTestRig::with_gpu("a40");
    rig.converge(&gpu_config("equal_vgpus = 1"));
    let holds = rig.devices(first_gpu());
    rig.edit_sim(|state| {
        state.start_process(vgpuctl_sim::SimProcess {
            name: "vmm".into(),
            holds,
            ..Default::default()
        })
    })
    .unwrap();
    let report = rig.assert_refused(&gpu_config("equal_vgpus = 2"), &["device-held"]);
    let held = expect_problem(&report, "device-held");
    assert!(
        held.message.contains("it is held by vmm") && held.remedy.starts_with("end its holder"),
        "{held:?}"
    );
}
