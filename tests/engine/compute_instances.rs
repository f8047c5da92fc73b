//! The compute instances inside a MIG instance, which the host cuts and a running guest may cut again.

use crate::{Rig, asking, first};

const WHOLE: &str = "vgpus = { A100D-3-40C = 1 }";
const THIRDS: &str = "vgpus = { A100D-3-40C = 1 }\nmig_devices = { '1c.3g.40gb' = 3 }";

fn at(body: &str) -> Rig {
    let rig = Rig::of("a100-80gb");
    rig.converge(&asking(body));
    rig
}

/// How many compute instances each MIG instance has, from the lowest slice up.
fn cuts(rig: &Rig) -> Vec<usize> {
    let mut instances = rig.sim.view(|state| state.gpus[&first()].instances.clone());
    instances.sort_by_key(|instance| instance.start);
    instances
        .iter()
        .map(|instance| instance.compute.len())
        .collect()
}

/// Cuts every MIG instance as `body` would cut its one, behind vgpuctl's back.
fn recut_as(rig: &Rig, body: &str) {
    let compute = at(body)
        .sim
        .view(|state| state.gpus[&first()].instances[0].compute.clone());
    rig.edit(|state| {
        let instances = &mut state.gpus.get_mut(&first()).unwrap().instances;
        instances
            .iter_mut()
            .for_each(|instance| instance.compute.clone_from(&compute));
    });
}

#[test]
fn no_instance_is_recut_under_a_guest_or_a_process() {
    type User = fn(&Rig);
    let users: [(User, &str); 4] = [
        (
            |rig| rig.start_guest("train", rig.devices(first())[0]),
            "device-held",
        ),
        (
            |rig| rig.define_guest("train", rig.devices(first())[0]),
            "device-claimed",
        ),
        (
            |rig| rig.hold_unseen(rig.devices(first())[0]),
            "device-held",
        ),
        (
            |rig| rig.start_job(Some(rig.instances(first()).first().unwrap().1)),
            "device-held",
        ),
    ];
    for (start, code) in users {
        let rig = at(WHOLE);
        start(&rig);
        rig.refuses(&asking(THIRDS), &[code]);
    }
}

#[test]
fn a_running_guest_s_own_cut_is_left_alone_and_undone_once_it_has_gone() {
    for (ours, the_guest_s, expected) in [(WHOLE, THIRDS, 1), (THIRDS, WHOLE, 3)] {
        let rig = at(ours);
        rig.start_guest("train", rig.devices(first())[0]);
        recut_as(&rig, the_guest_s);
        rig.leaves_alone(&asking(ours));
        rig.leaves_alone("");
        rig.delete_guest("train");
        rig.converge("");
        assert_eq!(cuts(&rig), [expected]);
    }
}

#[test]
fn a_running_guest_excuses_only_its_own_instance() {
    let both = "vgpus = { A100D-3-40C = 2 }";
    let rig = at(both);
    rig.start_guest("train", rig.devices(first())[0]);
    recut_as(&rig, THIRDS);
    rig.converge(&asking(both));
    let mut found = cuts(&rig);
    found.sort();
    assert_eq!(found, [1, 3]);
}

#[test]
fn instances_of_one_profile_each_keep_their_own_cut() {
    let body = "mig_devices = { '3g.40gb' = 1, '1c.3g.40gb' = 3 }";
    let rig = at(body);
    let before = cuts(&rig);
    rig.leaves_alone(&asking(body));
    rig.reboot();
    rig.converge("");
    assert_eq!(cuts(&rig), before);
}

#[test]
fn a_process_in_an_instance_that_someone_recut_does_not_keep_the_others_from_being_restored() {
    let rig = at("mig_devices = { '3g.40gb' = 2 }");
    rig.edit(|state| {
        state
            .gpus
            .get_mut(&first())
            .unwrap()
            .instances
            .retain(|instance| instance.start == 0)
    });
    recut_as(&rig, THIRDS);
    rig.start_job(Some(0));
    rig.converge("");
    assert_eq!(cuts(&rig), [3, 1]);
}

#[test]
fn a_guest_s_own_cut_is_not_recorded_while_a_stranger_is_cleared_away() {
    let rig = at("vgpus = { A100D-3-40C = 1 }\nmig_devices = { '3g.40gb' = 1, '4g.40gb' = 1 }");
    let before = rig.record().applied;
    rig.start_guest("train", rig.devices(first())[0]);
    rig.edit(|state| {
        state
            .gpus
            .get_mut(&first())
            .unwrap()
            .instances
            .retain(|instance| instance.start == 4)
    });
    recut_as(&rig, THIRDS);
    rig.create_instance_by_hand(14, 0);
    assert_eq!(rig.plan("").gpus[0].planned.as_ref(), Some(&before));
    rig.converge("");
    assert_eq!((cuts(&rig), rig.record().applied), (vec![1, 3], before));
}
