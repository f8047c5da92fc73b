//! What went wrong, where, and what to do about it.

use derive_more::Display;
use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use super::{DeviceRef, ProblemCode};

/// Ordered by exit status, so the least of several decides it.
#[derive(
    Clone,
    Copy,
    Debug,
    PartialEq,
    Eq,
    PartialOrd,
    Ord,
    Serialize,
    Deserialize,
    ToSchema,
    strum::AsRefStr,
)]
#[strum(serialize_all = "snake_case")]
#[serde(rename_all = "snake_case")]
#[schema(as = Kind)]
pub enum ProblemKind {
    Failed,
    Invalid,
    Blocked,
    /// What `nova check` finds.
    Difference,
    Warning,
}

/// A piece of a config file.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize, ToSchema, Display)]
#[display("{file}:{line}")]
#[schema(as = Place)]
pub struct ConfigLocation {
    pub file: String,
    /// Counted from 1.
    pub line: usize,
    /// The line, or the part of a long line around the piece.
    pub text: String,
    /// The `start` and `end` of the piece in `text`, in bytes.
    #[schema(value_type = std::collections::BTreeMap<String, usize>)]
    pub span: std::ops::Range<usize>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, thiserror::Error, ToSchema)]
#[error("{message}")]
pub struct Problem {
    pub kind: ProblemKind,
    /// Stable, for programs to match on.
    #[schema(value_type = String)]
    pub code: ProblemCode,
    /// The object and the cause.
    pub message: String,
    pub remedy: String,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub places: Vec<ConfigLocation>,
    /// For the journal's fields.
    #[serde(skip)]
    pub about: Option<Box<ProblemSubject>>,
}

/// The vGPU and the guests that a problem is about.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct ProblemSubject {
    pub vgpu: Option<DeviceRef>,
    pub guests: Vec<String>,
}

impl Problem {
    fn new(
        kind: ProblemKind,
        code: ProblemCode,
        message: impl Into<String>,
        remedy: impl Into<String>,
    ) -> Self {
        Self {
            kind,
            code,
            message: message.into(),
            remedy: remedy.into(),
            places: Vec::new(),
            about: None,
        }
    }

    pub fn failed(
        code: ProblemCode,
        message: impl Into<String>,
        remedy: impl Into<String>,
    ) -> Self {
        Self::new(ProblemKind::Failed, code, message, remedy)
    }

    pub fn invalid(
        code: ProblemCode,
        message: impl Into<String>,
        remedy: impl Into<String>,
    ) -> Self {
        Self::new(ProblemKind::Invalid, code, message, remedy)
    }

    pub fn blocked(
        code: ProblemCode,
        message: impl Into<String>,
        remedy: impl Into<String>,
    ) -> Self {
        Self::new(ProblemKind::Blocked, code, message, remedy)
    }

    pub fn difference(
        code: ProblemCode,
        message: impl Into<String>,
        remedy: impl Into<String>,
    ) -> Self {
        Self::new(ProblemKind::Difference, code, message, remedy)
    }

    pub fn warning(
        code: ProblemCode,
        message: impl Into<String>,
        remedy: impl Into<String>,
    ) -> Self {
        Self::new(ProblemKind::Warning, code, message, remedy)
    }

    pub fn at(mut self, location: &ConfigLocation) -> Self {
        self.places.push(location.clone());
        self
    }

    pub fn about(self, vgpu: Option<DeviceRef>, guests: impl IntoIterator<Item = String>) -> Self {
        Self {
            about: Some(Box::new(ProblemSubject {
                vgpu,
                guests: guests.into_iter().collect(),
            })),
            ..self
        }
    }

    /// Gives the message, after the first config location that it is about.
    pub fn message_with_location(&self) -> String {
        match self.places.first() {
            Some(location) => format!("{location}: {}", self.message),
            None => self.message.clone(),
        }
    }

    pub fn with_kind(self, kind: ProblemKind) -> Self {
        Self { kind, ..self }
    }

    pub fn is_error(&self) -> bool {
        self.kind != ProblemKind::Warning
    }
}

impl From<Problem> for Vec<Problem> {
    fn from(problem: Problem) -> Self {
        vec![problem]
    }
}
