//! What the answer to a status check says about the write.

use std::time::Duration;

use http::{HeaderMap, header};

use super::{Checking, StatusCheck};
use crate::{
    Signal,
    json::{Pointer, Value},
};

/// What a status check showed. Only the call's outcome says whether that proved anything.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Found {
    /// The write succeeded.
    Applied,
    /// It ran, and was turned down with a 4xx.
    Refused,
    /// It has not been seen, or has been forgotten.
    Absent,
    /// It will never run.
    Cancelled,
    /// It is under way.
    Running,
    /// Only a person can find out, so asking again is no use.
    Unknown,
    /// The check failed, or its answer has no agreed meaning.
    Nothing,
}

impl Found {
    /// The name used in reports, logs and metrics.
    pub const fn as_str(self) -> &'static str {
        match self {
            Self::Applied => "applied",
            Self::Refused => "refused",
            Self::Absent => "absent",
            Self::Cancelled => "cancelled",
            Self::Running => "running",
            Self::Unknown => "unknown",
            Self::Nothing => "nothing",
        }
    }
}

/// What a check showed, and when the next may be made.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Sighting {
    /// What it showed.
    pub found: Found,
    /// The wait that the server asked for.
    pub hint: Option<Duration>,
    /// Whether another check could show more.
    pub may_ask_again: bool,
}

impl From<Found> for Sighting {
    fn from(found: Found) -> Self {
        Self { found, hint: None, may_ask_again: true }
    }
}

impl Sighting {
    /// A check that brought only `signal`.
    pub fn nothing(signal: &Signal) -> Self {
        let is_transient = signal.fault().is_none_or(|fault| fault.is_transient());
        Self {
            found: Found::Nothing,
            hint: signal.hint,
            may_ask_again: !signal.refused && signal.transient.unwrap_or(is_transient),
        }
    }
}

impl StatusCheck {
    /// Reads an answer whose head said `signal`. Only the guard's `body` is looked at.
    #[doc(hidden)]
    pub fn read(&self, signal: &Signal, headers: &HeaderMap, body: &[u8]) -> Sighting {
        let status = signal.status().filter(|_| !signal.says_unknown).map_or(0, Into::into);
        let found = match self.checking {
            Checking::Guard => of_guard(status, body),
            _ if self.applied.contains(&status) => Found::Applied,
            _ if self.absent.contains(&status) => Found::Absent,
            _ if status == 202 => Found::Running,
            _ => Found::Nothing,
        };
        // A cache that ignored `no-cache` shows how things were before.
        let is_stale = headers.get(header::AGE).is_some_and(|age| age != "0");
        let found = if is_stale && found == Found::Absent { Found::Nothing } else { found };
        Sighting { found, ..Sighting::nothing(signal) }
    }
}

/// Any service answers 404, and some answer 200, to a path that they do not know. So the status
/// counts only beside the `state` that goes with it.
fn of_guard(status: u16, body: &[u8]) -> Found {
    let member = |name: &str| name.parse().map_or(Value::Unusable, |at: Pointer| at.read(body));
    let Value::Text(state) = member("/state") else { return Found::Nothing };
    let stored =
        if let Value::Number(digits) = member("/status") { digits.parse().ok() } else { None };
    match (state.as_str(), status, stored) {
        ("done", 200, Some(200..400u16)) => Found::Applied,
        ("done", 410, Some(400..500)) => Found::Refused,
        ("done", 409, Some(500..)) | ("unknown", 409, _) => Found::Unknown,
        ("running", 202, _) => Found::Running,
        ("absent", 404, _) => Found::Absent,
        ("cancelled", 410, _) => Found::Cancelled,
        _ => Found::Nothing,
    }
}
