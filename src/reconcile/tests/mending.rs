//! The daemon's short way back for a removed mdev.

use uuid::Uuid;

use super::{REFERENCE, Rig, State, asking, first, second, states};
use crate::config::Config;
use crate::model::DeviceRef;
use crate::reconcile::{Vigil, set_paused};
use crate::sim::{Effect, Operation};

const QUARTERS: &str = "vgpus = { A100D-20C = 4 }\n";

fn started(rig: &Rig, config: &str) -> Vigil {
    let mut vigil = Vigil::new(rig.host.clone(), Config::from_text(config));
    vigil.repair(true, &|_| {});
    vigil
}

/// Removes so many of the first GPU's mdevs.
fn remove(rig: &Rig, count: usize) -> Vec<Uuid> {
    let remove = |device| {
        rig.remove_by_hand(device);
        if let DeviceRef::Mdev(uuid) = device { uuid } else { panic!("{device} is no mdev") }
    };
    rig.devices(first()).into_iter().take(count).map(remove).collect()
}

#[test]
fn removed_mdevs_return_as_they_were_without_a_look_at_the_driver() {
    let rig = Rig::reference_host();
    let mut vigil = started(&rig, REFERENCE);
    let (before, removed) = (rig.identities(), remove(&rig, 2));
    rig.fault(Effect::Hang, Operation::Query, first(), None);
    vigil.mend(&removed);
    assert_eq!(rig.identities(), before);
}

#[test]
fn whatever_is_in_doubt_is_left_to_the_whole_run() {
    type Doubt = fn(&Rig, &mut Vigil) -> Vec<Uuid>;
    let cases: [(&str, &str, Doubt); 6] = [
        ("an emptied GPU may have changed its modes", "", |rig, _| remove(rig, 4)),
        ("so may one that was emptied unnoticed", "", |rig, _| remove(rig, 4)[..1].to_vec()),
        ("parameters are written ahead", "params = { frame_rate_limiter = 0 }", |rig, _| remove(rig, 1)),
        ("a pause", "", |rig, _| set_paused(&rig.host, true, &|_| {}).map(|_| remove(rig, 1)).unwrap()),
        ("the GPU was let go", "", |rig, _| {
            rig.unmanage("", false);
            remove(rig, 1)
        }),
        ("the last run did not converge", "", |rig, vigil| {
            rig.fault(Effect::Fail, Operation::CreateVgpu, first(), Some(2));
            let removed = remove(rig, 1);
            assert_eq!(states(&vigil.repair(false, &|_| {})), [State::Failed]);
            removed
        }),
    ];
    for (why, more, doubt) in cases {
        let rig = Rig::of("a100-80gb");
        let mut vigil = started(&rig, &asking(&format!("{QUARTERS}{more}")));
        let removed = doubt(&rig, &mut vigil);
        assert_eq!(rig.changes(|| vigil.mend(&removed)).1, [""; 0], "{why}");
    }
}

#[test]
fn a_plan_that_was_made_early_counts_only_for_the_same_mdevs_and_the_same_record() {
    let rig = Rig::of("a100-80gb");
    let mut vigil = started(&rig, &asking(QUARTERS));
    let (before, removed) = (rig.identities(), remove(&rig, 2));
    vigil.prepare_to_mend(&removed[..1]);
    vigil.mend(&removed);
    assert_eq!(rig.identities(), before);

    vigil.repair(false, &|_| {});
    let removed = remove(&rig, 1);
    vigil.prepare_to_mend(&removed);
    rig.unmanage("", false);
    assert_eq!(rig.changes(|| vigil.mend(&removed)).1, [""; 0]);
}

#[test]
fn two_gpus_are_left_to_the_run_that_takes_them_side_by_side() {
    let rig = Rig::reference_host();
    let mut vigil = started(&rig, REFERENCE);
    let DeviceRef::Mdev(other) = rig.devices(second())[0] else { panic!("it is no mdev") };
    rig.remove_by_hand(DeviceRef::Mdev(other));
    let removed = [remove(&rig, 1)[0], other];
    assert_eq!(rig.changes(|| vigil.mend(&removed)).1, [""; 0]);
}

#[test]
fn a_refusal_costs_nothing_and_the_whole_run_then_succeeds() {
    let rig = Rig::of("a100-80gb");
    let mut vigil = started(&rig, &asking(QUARTERS));
    let (before, removed) = (rig.identities(), remove(&rig, 1));
    rig.fault(Effect::Fail, Operation::CreateVgpu, first(), Some(1));
    vigil.mend(&removed);
    assert_eq!(rig.devices(first()).len(), 3);
    assert_eq!((states(&vigil.repair(false, &|_| {})), rig.identities()), (vec![State::Converged], before));
}
