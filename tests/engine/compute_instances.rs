//! Tests of the compute instances in a MIG instance, which the host creates and a running guest may
//! change.

use crate::{SimTestRig, first_gpu, gpu_config};

const WHOLE: &str = "vgpus = { A100D-3-40C = 1 }";
const THIRDS: &str = "vgpus = { A100D-3-40C = 1 }\nmig_devices = { '1c.3g.40gb' = 3 }";

fn converged_a100(body: &str) -> SimTestRig {
    let rig = SimTestRig::with_gpu("a100-80gb");
    rig.converge(&gpu_config(body));
    rig
}

/// Returns how many compute instances each MIG instance has, from the lowest slice up.
fn compute_instance_counts(rig: &SimTestRig) -> Vec<usize> {
    let mut instances = rig
        .sim
        .view(|state| state.gpus[&first_gpu()].instances.clone());
    instances.sort_by_key(|instance| instance.start);
    instances
        .iter()
        .map(|instance| instance.compute.len())
        .collect()
}

/// Gives every MIG instance the compute instances of the one in `body`, without vgpuctl.
fn set_compute_instances_as(rig: &SimTestRig, body: &str) {
    let compute = converged_a100(body)
        .sim
        .view(|state| state.gpus[&first_gpu()].instances[0].compute.clone());
    rig.edit_sim(|state| {
        let instances = &mut state.gpus.get_mut(&first_gpu()).unwrap().instances;
        for instance in instances {
            instance.compute.clone_from(&compute);
        }
    });
}

#[test]
fn no_instance_is_repartitioned_under_a_guest_or_a_process() {
    type StartUser = fn(&SimTestRig);
    let users: [(StartUser, &str); 4] = [
        (
            |rig| rig.start_guest("train", rig.devices(first_gpu())[0]),
            "device-held",
        ),
        (
            |rig| rig.define_guest("train", rig.devices(first_gpu())[0]),
            "device-claimed",
        ),
        (
            |rig| rig.start_hidden_holder(rig.devices(first_gpu())[0]),
            "device-held",
        ),
        (
            |rig| rig.start_cuda_process(Some(rig.mig_instances(first_gpu()).first().unwrap().1)),
            "device-held",
        ),
    ];
    for (start_user, code) in users {
        let rig = converged_a100(WHOLE);
        start_user(&rig);
        rig.assert_refused(&gpu_config(THIRDS), &[code]);
    }
}

#[test]
fn a_running_guest_s_own_compute_instances_are_left_alone_and_undone_once_it_has_gone() {
    for (by_host, by_guest, expected) in [(WHOLE, THIRDS, 1), (THIRDS, WHOLE, 3)] {
        let rig = converged_a100(by_host);
        rig.start_guest("train", rig.devices(first_gpu())[0]);
        set_compute_instances_as(&rig, by_guest);
        rig.assert_unchanged(&gpu_config(by_host));
        rig.assert_unchanged("");
        rig.delete_guest("train");
        rig.converge("");
        assert_eq!(compute_instance_counts(&rig), [expected]);
    }
}

#[test]
fn a_running_guest_exempts_only_its_own_instance() {
    let both = "vgpus = { A100D-3-40C = 2 }";
    let rig = converged_a100(both);
    rig.start_guest("train", rig.devices(first_gpu())[0]);
    set_compute_instances_as(&rig, THIRDS);
    rig.converge(&gpu_config(both));
    let mut counts = compute_instance_counts(&rig);
    counts.sort();
    assert_eq!(counts, [1, 3]);
}

#[test]
fn instances_of_one_profile_each_keep_their_own_compute_instances() {
    let body = "mig_devices = { '3g.40gb' = 1, '1c.3g.40gb' = 3 }";
    let rig = converged_a100(body);
    let before = compute_instance_counts(&rig);
    rig.assert_unchanged(&gpu_config(body));
    rig.reboot();
    rig.converge("");
    assert_eq!(compute_instance_counts(&rig), before);
}

#[test]
fn a_process_in_an_instance_that_someone_repartitioned_does_not_keep_the_others_from_being_restored()
 {
    let rig = converged_a100("mig_devices = { '3g.40gb' = 2 }");
    rig.edit_sim(|state| {
        state
            .gpus
            .get_mut(&first_gpu())
            .unwrap()
            .instances
            .retain(|instance| instance.start == 0)
    });
    set_compute_instances_as(&rig, THIRDS);
    rig.start_cuda_process(Some(0));
    rig.converge("");
    assert_eq!(compute_instance_counts(&rig), [3, 1]);
}

#[test]
fn a_guest_s_own_compute_instances_are_not_recorded_while_a_foreign_instance_is_removed() {
    let rig = converged_a100(
        "vgpus = { A100D-3-40C = 1 }\nmig_devices = { '3g.40gb' = 1, '4g.40gb' = 1 }",
    );
    let before = rig.first_gpu_record().applied;
    rig.start_guest("train", rig.devices(first_gpu())[0]);
    rig.edit_sim(|state| {
        state
            .gpus
            .get_mut(&first_gpu())
            .unwrap()
            .instances
            .retain(|instance| instance.start == 4)
    });
    set_compute_instances_as(&rig, THIRDS);
    rig.create_instance_by_hand(14, 0);
    assert_eq!(rig.plan("").gpus[0].planned.as_ref(), Some(&before));
    rig.converge("");
    assert_eq!(
        (
            compute_instance_counts(&rig),
            rig.first_gpu_record().applied
        ),
        (vec![1, 3], before)
    );
}
