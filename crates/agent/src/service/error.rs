//! Why the service has not done what it was asked.

use vgpuctl_core::model::{Code, Kind, Problem};

/// Each edge maps these onto its own statuses.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum ErrorKind {
    NotFound,
    Forbidden,
    TooMany,
    /// The call is sound, and something is in its way for now.
    Conflict,
    Invalid,
    /// The call is not at fault, and may work later.
    Unavailable,
}

#[derive(Clone, Debug)]
pub struct ServiceError {
    pub kind: ErrorKind,
    /// There is at least one problem.
    pub problems: Vec<Problem>,
}

impl ServiceError {
    pub fn new(kind: ErrorKind, problem: Problem) -> Self {
        Self { kind, problems: vec![problem] }
    }

    /// The first of the pools' problems decides the kind.
    pub fn refusals(problems: Vec<Problem>) -> Self {
        let kind = match problems.first().map(|first| (first.kind, first.code)) {
            Some((_, Code::NotFound)) => ErrorKind::NotFound,
            Some((_, Code::Forbidden)) => ErrorKind::Forbidden,
            Some((_, Code::TooMany)) => ErrorKind::TooMany,
            Some(
                (Kind::Blocked, _)
                | (_, Code::NameTaken | Code::NoRoom | Code::WrongState | Code::Paused | Code::ConfigInvalid),
            ) => ErrorKind::Conflict,
            Some((Kind::Invalid, _)) => ErrorKind::Invalid,
            _ => ErrorKind::Unavailable,
        };
        Self { kind, problems }
    }

    pub fn refusal(problem: Problem) -> Self {
        Self::refusals(vec![problem])
    }

    pub fn forbidden(message: String) -> Self {
        Self::refusal(Problem::failed(
            Code::Forbidden,
            message,
            "ask as root, or be given the role in `[api]`",
        ))
    }

    /// Nothing has been changed, so any call can be repeated.
    pub fn busy(cause: &str) -> Self {
        Problem::failed(
            Code::Busy,
            format!("the daemon is busy, and has changed nothing: {cause}"),
            "try again",
        )
        .into()
    }

    pub fn too_slow() -> Self {
        Problem::failed(
            Code::DaemonFailed,
            "the daemon found no answer in time",
            "see its journal, and try again",
        )
        .into()
    }
}

/// A problem of the host or of the store is not the caller's fault.
impl From<Problem> for ServiceError {
    fn from(problem: Problem) -> Self {
        Self::new(ErrorKind::Unavailable, problem)
    }
}
