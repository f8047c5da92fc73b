//! Tests of a hold's `start`, of its notices, and of its pool's idle timeout, each with fixed steps.

use std::time::Duration;

use vgpuctl_agent::pool::requests::{self, RequestSpec};
use vgpuctl_agent::service::EngineAction;
use vgpuctl_core::model::{EndReason, ProblemCode, RequestState};

use super::holds::request_spec;
use super::{PoolHarness, hook_variable, user};
use crate::SimTestRig;
use crate::soak::events::Crash;

const GUESTS: &str =
    "start = ['/start']\nguests = { user-0 = ['vm-0'], user-1 = 'vm-1', '@lab' = ['shared'] }";

fn t4_pool(pool_keys: &str) -> PoolHarness {
    PoolHarness::started(
        SimTestRig::with_gpu("t4"),
        &format!("grace = 30\n{pool_keys}"),
    )
}

fn for_guest(guest: &str, seconds: u64) -> RequestSpec {
    RequestSpec {
        guest: Some(guest.parse().unwrap()),
        ..request_spec("T4-16Q", 101, seconds)
    }
}

impl PoolHarness {
    /// Gives the event and the guest of each command that has run.
    fn hook_events(&self) -> Vec<String> {
        let lines = self.trace.log.iter().filter(|line| line.contains(" run "));
        let event = |line: &String| {
            format!(
                "{} {}",
                hook_variable(line, "VGPUCTL_EVENT"),
                hook_variable(line, "VGPUCTL_GUEST")
            )
        };
        lines.map(event).collect()
    }

    fn refusal(&mut self, by: u32, spec: &RequestSpec) -> Option<ProblemCode> {
        self.submit(by, spec).err().map(|problems| problems[0].code)
    }

    fn replace_in_config(&mut self, from: &str, to: &str) {
        let path = self.rig.host.root.path("/etc/vgpuctl/config.toml");
        std::fs::write(
            &path,
            std::fs::read_to_string(&path).unwrap().replace(from, to),
        )
        .unwrap();
        let cause = vgpuctl_agent::history::ChangeCause::verb("reload");
        self.engine()
            .handle_action(EngineAction::Apply(Default::default(), cause, None));
    }
}

#[test]
fn each_hold_is_started_announced_and_reminded_of_once_and_again_after_an_extension() {
    let mut harness = t4_pool(&format!(
        "{GUESTS}\nnotify_at_start = true\nnotify_before = 100"
    ));
    let first = harness.submit_and_wait(0, for_guest("vm-0", 1000));
    let restarted = harness.recover_from(Crash::Kill);
    harness.assert_no_violation(restarted);
    harness.advance(899);
    assert_eq!(harness.hook_events(), ["start vm-0", "started vm-0"]);
    harness.advance(50);
    harness.extend(0, first, 500).unwrap();
    harness.submit_and_wait(1, for_guest("vm-1", 100));
    harness.advance(600);
    assert_eq!(
        harness.hook_events()[2..],
        [
            "expiring vm-0",
            "expiring vm-0",
            "ending vm-0",
            "stop vm-0",
            "start vm-1",
            "started vm-1"
        ]
    );
}

#[test]
fn a_pool_that_asks_for_no_more_notifies_only_of_the_end() {
    let mut harness = t4_pool("");
    harness.submit_and_wait(0, request_spec("T4-16Q", 101, 1000));
    harness.advance(2000);
    assert_eq!(harness.hook_events(), ["ending ", "stop "]);
}

#[test]
fn nobody_names_a_guest_that_is_not_assigned_to_them_and_by_default_none_is() {
    let mut harness = t4_pool("start = ['/start']");
    assert_eq!(
        harness.refusal(0, &for_guest("vm-0", 100)),
        Some(ProblemCode::Forbidden)
    );
    let mut harness = t4_pool(GUESTS);
    for (by, guest) in [
        (1, "vm-0"),
        (3, "vm-0"),
        (0, "VM-0"),
        (0, "vm-0 "),
        (0, "absent"),
    ] {
        assert_eq!(
            harness.refusal(by, &for_guest(guest, 100)),
            Some(ProblemCode::Forbidden),
            "{by} {guest}"
        );
    }
    assert_eq!(harness.refusal(2, &for_guest("shared", 100)), None);
}

#[test]
fn a_guest_is_in_one_request_at_a_time() {
    let mut harness = t4_pool(GUESTS);
    let small = |start_at| RequestSpec {
        type_name: Some("T4-4Q".into()),
        start_at,
        ..for_guest("shared", 1000)
    };
    let hold = harness.submit_and_wait(0, small(None));
    for start_at in [None, Some(harness.after(900))] {
        assert_eq!(
            harness.refusal(1, &small(start_at)),
            Some(ProblemCode::GuestBusy)
        );
    }
    assert_eq!(harness.refusal(1, &small(Some(harness.after(2000)))), None);
    assert_eq!(
        harness.extend(0, hold, 1000).unwrap_err()[0].code,
        ProblemCode::GuestBusy
    );
}

#[test]
fn a_booking_does_not_start_a_guest_that_an_overdue_hold_still_has() {
    let mut harness = t4_pool(GUESTS);
    let small = |start_at| RequestSpec {
        type_name: Some("T4-4Q".into()),
        start_at,
        ..for_guest("shared", 1000)
    };
    let hold = harness.submit_and_wait(0, small(None));
    let booking = harness.submit_and_wait(1, small(Some(harness.after(2000))));
    harness.stop_deletes_guests = false;
    harness.give_to_guest("shared", harness.device(hold));
    harness.advance(2100);
    assert_eq!(harness.request_state(hold).0, RequestState::Overdue);
    assert_eq!(
        harness.request(booking).errors[0].code,
        ProblemCode::GuestBusy
    );
}

#[test]
fn a_guest_that_is_taken_from_its_user_is_not_started() {
    let mut harness = t4_pool(GUESTS);
    let hold = harness.submit_and_wait(0, for_guest("vm-0", 100));
    let queued = harness.submit_and_wait(1, for_guest("vm-1", 100));
    harness.replace_in_config("'vm-1'", "[]");
    harness
        .edit_state(|state, context, now, _| requests::release(state, context, now, &user(0), hold))
        .unwrap();
    harness.advance(100);
    assert_eq!(
        harness.request(queued).errors[0].code,
        ProblemCode::Forbidden
    );
    assert_eq!(harness.hook_events(), ["start vm-0", "stop vm-0"]);
}

#[test]
fn a_guest_that_does_not_start_ends_its_hold_at_once_and_a_hold_with_no_guest_goes_on() {
    let mut harness = t4_pool(GUESTS);
    harness
        .rig
        .edit_sim(|state| state.hung_programs.insert("start".into()));
    let failed = harness.submit_and_wait(0, for_guest("vm-0", 10_000));
    let plain = harness.submit_and_wait(1, request_spec("T4-16Q", 101, 10_000));
    assert_eq!(
        [failed, plain].map(|id| (
            harness.request_state(id),
            harness.request(id).errors[0].code
        )),
        [
            (
                (RequestState::Ended, Some(EndReason::Failed)),
                ProblemCode::StartFailed
            ),
            ((RequestState::Holding, None), ProblemCode::StartFailed)
        ]
    );
    assert_eq!(
        harness.hook_events(),
        ["start vm-0", "ending vm-0", "stop ", "start "]
    );
}

#[test]
fn a_pool_s_idle_timeout_binds_a_request_that_asks_for_a_longer_one_or_none() {
    for (asked, lasts) in [
        (None, 200),
        (Some(0), 200),
        (Some(900), 200),
        (Some(100), 100),
    ] {
        let mut harness = t4_pool("idle_timeout = 200");
        let spec = RequestSpec {
            idle_timeout: asked.map(Duration::from_secs),
            ..request_spec("T4-16Q", 101, 10_000)
        };
        let hold = harness.submit_and_wait(0, spec);
        harness.advance(lasts - 1);
        assert_eq!(harness.request_state(hold).1, None, "{asked:?}");
        harness.advance(20);
        assert_eq!(
            harness.request_state(hold).1,
            Some(EndReason::Idle),
            "{asked:?}"
        );
    }
}
