//! The result of checking an invariant.

/// An invariant that did not hold, and what was found in its place.
pub struct InvariantViolation {
    pub invariant: &'static str,
    pub detail: String,
}

pub type CheckResult = Result<(), InvariantViolation>;

pub fn violated(invariant: &'static str, detail: String) -> CheckResult {
    Err(InvariantViolation { invariant, detail })
}

/// Returns a violation of the invariant unless `holds` is true.
pub fn require(
    holds: bool,
    invariant: &'static str,
    detail: impl FnOnce() -> String,
) -> CheckResult {
    if holds {
        Ok(())
    } else {
        violated(invariant, detail())
    }
}
