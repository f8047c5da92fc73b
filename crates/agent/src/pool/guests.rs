//! Who may go on in a pool, and which guest a request may name. The pool's commands run as root, so they are given no other. This module is pure.

use vgpuctl_core::config::PoolConfig;
use vgpuctl_core::model::{Problem, ProblemCode, RequestState, WallTime, comma_separated};

use super::PoolRequest;

impl PoolRequest {
    /// Refuses a request whose owner the pool no longer admits.
    pub fn check_owner_is_admitted(&self, pool: &PoolConfig) -> Result<(), Problem> {
        if self.owner_rights.may_use(pool, &self.owner) {
            return Ok(());
        }
        Err(self
            .owner
            .refusal(&format!("the pool {} any more", pool.name)))
    }

    /// Refuses a guest that the pool does not assign to the owner. The answer does not show whether it exists.
    pub fn check_guest_is_assigned(&self, pool: &PoolConfig) -> Result<(), Problem> {
        let Some(guest) = &self.scheduling.guest else {
            return Ok(());
        };
        let assigned = self.owner_rights.guests(pool, &self.owner);
        if assigned.contains(guest) {
            return Ok(());
        }
        let remedy = if assigned.is_empty() {
            "ask the operator to list it for you in the pool's `guests`".to_owned()
        } else {
            format!(
                "those that are assigned to you are [{}]",
                comma_separated(assigned)
            )
        };
        let message = format!(
            "the pool {} does not assign the guest {guest} to {}",
            pool.name, self.owner.name
        );
        Err(Problem::failed(ProblemCode::Forbidden, message, remedy))
    }

    /// Gives the first and the last time at which the request may have its guest. The last is `None` if it is not known.
    fn guest_period(&self, pool: &PoolConfig) -> (WallTime, Option<WallTime>) {
        let start = self.started.or(self.scheduling.start_at);
        let end = match (&self.ending, self.phase) {
            (_, RequestState::Overdue) => None,
            (Some(ending), _) => Some(ending.stop_at),
            (None, _) => start.map(|start| start + self.scheduling.duration + pool.grace),
        };
        (
            start.unwrap_or_default(),
            end.map(|end| end + pool.handover),
        )
    }

    /// Refuses a guest that another open request may have at the same time.
    pub fn check_guest_is_free<'a>(
        &self,
        pool: &PoolConfig,
        others: impl Iterator<Item = &'a Self>,
    ) -> Result<(), Problem> {
        let Some(guest) = &self.scheduling.guest else {
            return Ok(());
        };
        let (from, until) = self.guest_period(pool);
        let mut rivals = others.filter(|other| {
            other.id != self.id
                && other.ended.is_none()
                && other.scheduling.guest.as_ref() == Some(guest)
        });
        let overlaps = |other: &Self| {
            let (other_from, other_until) = other.guest_period(pool);
            until.is_none_or(|until| other_from < until)
                && other_until.is_none_or(|until| from < until)
        };
        if !rivals.any(overlaps) {
            return Ok(());
        }
        Err(Problem::failed(
            ProblemCode::GuestBusy,
            format!("another request may have the guest {guest} at the same time"),
            "extend or release that one, or book this one for a time that is free, such as `--start-at now`",
        ))
    }
}
