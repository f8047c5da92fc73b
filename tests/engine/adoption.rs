//! Tests of how the devices and mdevctl definitions of a GPU are adopted when it has no usable
//! record.

use vgpuctl_core::model::{DeviceRef, ProblemCode};
use vgpuctl_host::definitions;

use crate::random_layouts::toml_counts;
use crate::{GpuState, SimTestRig, error_codes, first_gpu, gpu_config, gpu_states};

const RECORD_PATH: &str = "/var/lib/vgpuctl/gpus/0000:17:00.0.json";
const VFS: [&str; 2] = ["0000:17:00.4", "0000:17:00.5"];

#[test]
fn claimed_definitions_imply_their_modes_and_so_do_not_block_the_same_layout() {
    for (model, parents, types, modes) in [
        ("a100-80gb", VFS, [696, 696], (false, false, true)),
        ("a100-80gb", VFS, [696, 697], (false, true, true)),
        ("a100-80gb", VFS, [699, 700], (true, false, true)),
        ("t4", ["0000:17:00.0"; 2], [233, 233], (false, false, false)),
    ] {
        let rig = SimTestRig::with_gpu(model);
        let devices = [0, 1].map(|index| {
            rig.define_mdev(
                parents[index],
                &format!("nvidia-{}", types[index]),
                index as u8 + 1,
            )
        });
        rig.define_guest("render-1", devices[0]);
        let config = gpu_config(&format!(
            "vgpus = {}",
            toml_counts(types.map(|id| id.to_string()))
        ));
        let baseline = rig.plan(&config).gpus.remove(0).observed.baseline;
        assert_eq!(
            (baseline.mig_mode, baseline.mixed_size, baseline.vfs),
            modes,
            "{types:?}"
        );
        rig.converge(&config);
        assert_eq!(rig.devices(first_gpu()), devices);
    }
}

#[test]
fn a_definition_of_another_type_does_not_change_the_modes_that_live_vgpus_depend_on() {
    for vgpu_type in ["nvidia-700", "nvidia-697"] {
        let rig = SimTestRig::with_gpu("a100-80gb");
        rig.enable_vfs_by_hand();
        rig.create_by_hand(VFS[0], "nvidia-696", 1);
        rig.define_mdev(VFS[1], vgpu_type, 2);
        let baseline = rig
            .plan(&gpu_config("equal_vgpus = 4"))
            .gpus
            .remove(0)
            .observed
            .baseline;
        assert_eq!(
            (baseline.mig_mode, baseline.mixed_size, baseline.vgpus.len()),
            (false, false, 2),
            "{vgpu_type}"
        );
    }
}

#[test]
fn a_claimed_definition_takes_its_vf_from_an_idle_mdev_and_waits_behind_a_busy_one() {
    for is_busy in [false, true] {
        let rig = SimTestRig::with_gpu("a40");
        rig.enable_vfs_by_hand();
        let live = rig.create_by_hand(VFS[0], "nvidia-565", 1);
        let defined = rig.define_mdev(VFS[0], "nvidia-565", 2);
        rig.define_guest("desk-1", defined);
        if is_busy {
            rig.start_hidden_holder(live);
        }
        assert_eq!(
            gpu_states(&rig.apply(&gpu_config("equal_vgpus = 4"))),
            [GpuState::Blocked]
        );
        let recorded: Vec<_> = rig
            .first_gpu_record()
            .applied
            .vgpus
            .iter()
            .map(|vgpu| DeviceRef::Mdev(vgpu.uuid))
            .collect();
        let expected = if is_busy {
            vec![live, defined]
        } else {
            vec![defined]
        };
        assert_eq!(
            (rig.devices(first_gpu()), recorded),
            (vec![expected[0]], expected)
        );
    }
}

#[test]
fn a_gpu_whose_first_change_is_blocked_is_recorded_as_it_was_found() {
    let rig = SimTestRig::with_gpu("a30");
    rig.create_instance_by_hand(5, 0);
    rig.start_cuda_process(Some(0));
    rig.assert_refused(&gpu_config("equal_vgpus = 2"), &["device-held"]);
    rig.reboot();
    assert_eq!(
        (gpu_states(&rig.apply("")), rig.mig_instances(first_gpu())),
        (vec![GpuState::Orphaned], [(5, 0)].into())
    );
}

#[test]
fn an_empty_gpu_whose_first_definition_does_not_fit_is_not_recorded() {
    let rig = SimTestRig::with_gpu("a30");
    rig.assert_refused(&gpu_config("equal_vgpus = 5"), &["does-not-fit"]);
    assert_eq!(gpu_states(&rig.plan("")), [GpuState::Unmanaged]);
}

#[test]
fn a_new_mdev_on_the_gpu_itself_takes_the_uuid_of_a_definition_of_its_own_type() {
    let rig = SimTestRig::with_gpu("t4");
    rig.converge(&gpu_config("vgpus = {}"));
    rig.define_mdev("0000:17:00.0", "nvidia-232", 1);
    let half = rig.define_mdev("0000:17:00.0", "nvidia-233", 2);
    rig.converge(&gpu_config("vgpus = { T4-8Q = 1 }"));
    assert_eq!(rig.devices(first_gpu()), [half]);
}

#[test]
fn each_mdev_ends_with_one_definition_that_is_manual_and_of_its_type() {
    for (parent, vgpu_type, digit) in [
        (VFS[0], "nvidia-565", 1),
        (VFS[0], "nvidia-563", 1),
        (VFS[0], "nvidia-565", 2),
        (VFS[1], "nvidia-565", 1),
    ] {
        let rig = SimTestRig::with_gpu("a40");
        rig.enable_vfs_by_hand();
        let device = rig.create_by_hand(VFS[0], "nvidia-565", 1);
        let config = gpu_config("vgpus = { 565 = 1 }");
        rig.converge(&config);
        rig.define_mdev(parent, vgpu_type, digit);
        rig.assert_unchanged(&config);
        let defined = definitions::read_all(&rig.host.root).defined;
        let defined: Vec<_> = defined
            .iter()
            .map(|definition| {
                format!(
                    "{} {} {} {}",
                    definition.parent, definition.uuid, definition.type_id, definition.auto
                )
            })
            .collect();
        assert_eq!(defined, [format!("{} {device} nvidia-565 false", VFS[0])]);
    }
}

#[test]
fn with_a_corrupt_record_only_what_the_config_and_the_definitions_agree_on_is_made() {
    let rig = SimTestRig::with_gpu("a40");
    rig.converge(&gpu_config("equal_vgpus = 2"));
    let devices = rig.devices(first_gpu());
    rig.reboot();
    rig.delete_stored_copies();
    rig.write_file(RECORD_PATH, "torn");
    rig.assert_refused(
        &gpu_config("vgpus = { A40-25Q = 1 }"),
        &["state-corrupt", "unknown-type"],
    );
    rig.assert_refused(&gpu_config("equal_vgpus = 4"), &["state-corrupt"]);
    rig.apply(&gpu_config(
        "virtual_functions = [{ mdev_type = 565, index = 1 }]\nparams.a = 1",
    ));
    assert_eq!(rig.devices(first_gpu()), devices[1..]);
    assert_eq!(
        rig.sim
            .view(|state| state.gpus[&first_gpu()].vgpus[0].params.clone()),
        "a=1"
    );
}

#[test]
fn with_a_corrupt_record_vgpus_return_even_if_nova_could_not_offer_them() {
    let rig = SimTestRig::with_gpu("t4");
    let config = gpu_config("vgpus = { T4-8Q = 1, T4-8A = 1 }");
    rig.converge(&config);
    let before = rig.vgpu_identities();
    rig.reboot();
    rig.delete_stored_copies();
    rig.write_file(RECORD_PATH, "torn");
    assert_eq!(
        (
            error_codes(&rig.apply(&(config + "[nova]"))),
            rig.vgpu_identities()
        ),
        (vec!["state-corrupt"], before)
    );
}

#[test]
fn with_a_corrupt_record_nothing_is_removed_to_make_way() {
    let rig = SimTestRig::with_gpu("a40");
    let config = gpu_config("equal_vgpus = 1");
    rig.converge(&config);
    let device = rig.devices(first_gpu())[0];
    rig.remove_by_hand(device);
    rig.define_guest("desk-1", device);
    rig.create_by_hand(VFS[1], "nvidia-565", 1);
    rig.delete_stored_copies();
    rig.write_file(RECORD_PATH, "torn");
    assert_eq!(rig.changes_during(|| rig.apply(&config)).1, [""; 0]);
}

#[test]
fn under_vendor_vfio_a_record_with_no_whole_copy_costs_no_vgpu() {
    let rig = SimTestRig::new(
        &["l40s"],
        vgpuctl_sim::SimDriverInterface::Vfio,
        vgpuctl_sim::DriverBranch::R580,
    );
    let config = gpu_config("vgpus = { L40S-12Q = 2 }");
    rig.converge(&config);
    let before = rig.vgpu_identities();
    rig.reboot();
    rig.delete_stored_copies();
    rig.write_file(RECORD_PATH, "");
    assert_eq!(
        (error_codes(&rig.apply(&config)), rig.vgpu_identities()),
        (vec!["state-corrupt"], before)
    );
}

#[test]
fn a_record_that_cannot_be_brought_up_to_date_stops_no_restoring() {
    let rig = SimTestRig::with_gpu("t4");
    let config = gpu_config("equal_vgpus = 2");
    rig.converge(&config);
    let before = rig.vgpu_identities();
    rig.reboot();
    // The card's serial number would have to go on record anew.
    let mut record = vgpuctl_agent::reconcile::load_records(&rig.host)
        .unwrap()
        .remove(0)
        .unwrap();
    record.serial = Some("GPU-other".into());
    vgpuctl_agent::reconcile::GpuRecordStore::new(&rig.host.root)
        .save(&record)
        .unwrap();
    rig.write_file(
        "/var/lib/vgpuctl/gpus/.0000:17:00.0.json.new/in-the-way",
        "",
    );
    assert!(
        rig.apply(&config)
            .all_problems()
            .any(|problem| problem.code == ProblemCode::WriteFailed)
    );
    assert_eq!(rig.vgpu_identities(), before);
}
