//! The reasons why the service has not done what it was asked.

use vgpuctl_core::model::{Problem, ProblemCode, ProblemKind};

/// The kind of a service error, which each protocol maps onto its own statuses.
#[derive(Clone, Copy, Debug, PartialEq, serde::Serialize, serde::Deserialize)]
pub enum ServiceErrorKind {
    NotFound,
    Forbidden,
    TooMany,
    /// The call is sound, and something is in its way for now.
    Conflict,
    Invalid,
    /// The call is not at fault, and may work later.
    Unavailable,
}

#[derive(Clone, Debug, serde::Serialize, serde::Deserialize)]
pub struct ServiceError {
    pub kind: ServiceErrorKind,
    /// There is at least one problem.
    pub problems: Vec<Problem>,
}

impl ServiceError {
    pub fn new(kind: ServiceErrorKind, problem: Problem) -> Self {
        Self {
            kind,
            problems: vec![problem],
        }
    }

    /// Makes an error of the pools' problems, the first of which decides the kind.
    pub fn refusals(problems: Vec<Problem>) -> Self {
        let kind = match problems.first().map(|first| (first.kind, first.code)) {
            Some((_, ProblemCode::NotFound)) => ServiceErrorKind::NotFound,
            Some((_, ProblemCode::Forbidden)) => ServiceErrorKind::Forbidden,
            Some((_, ProblemCode::TooMany)) => ServiceErrorKind::TooMany,
            Some(
                (ProblemKind::Blocked, _)
                | (
                    _,
                    ProblemCode::NameTaken
                    | ProblemCode::NoRoom
                    | ProblemCode::GuestBusy
                    | ProblemCode::ReservedForQueue
                    | ProblemCode::OwnerOverdue
                    | ProblemCode::WrongState
                    | ProblemCode::Paused
                    | ProblemCode::ConfigInvalid,
                ),
            ) => ServiceErrorKind::Conflict,
            Some((ProblemKind::Invalid, _)) => ServiceErrorKind::Invalid,
            _ => ServiceErrorKind::Unavailable,
        };
        Self { kind, problems }
    }

    pub fn refusal(problem: Problem) -> Self {
        Self::refusals(vec![problem])
    }

    pub fn forbidden(message: String) -> Self {
        Self::refusal(Problem::failed(
            ProblemCode::Forbidden,
            message,
            "ask as root, or be given the role in `[api]`",
        ))
    }

    /// Makes the error of a busy daemon. Nothing has been changed, so any call can be repeated.
    pub fn busy(cause: &str) -> Self {
        Problem::failed(
            ProblemCode::Busy,
            format!("the daemon is busy, and has changed nothing: {cause}"),
            "try again",
        )
        .into()
    }

    pub fn too_slow() -> Self {
        Problem::failed(
            ProblemCode::DaemonFailed,
            "the daemon found no answer in time",
            "see its journal, and try again",
        )
        .into()
    }
}

/// A problem of the host or of the store is not the caller's fault.
impl From<Problem> for ServiceError {
    fn from(problem: Problem) -> Self {
        Self::new(ServiceErrorKind::Unavailable, problem)
    }
}
