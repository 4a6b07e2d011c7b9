//! The checks, by name.

use std::str::FromStr;

use serde::{Serialize, Serializer};

/// One question that a drill answers. [`Check::description`] describes each.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
#[allow(missing_docs)]
pub enum Check {
    RetryAfter,
    RetryAfterDate,
    RetryAfterLong,
    Spread,
    LostAnswer,
    ErrorAfterWrite,
    WriteTimeout,
    SameKey,
    ClientErrors,
    Deadline,
    Stall,
    Outage,
    Replay,
    OtherPayload,
    Concurrent,
    HangUp,
}

impl Check {
    /// The checks for a client.
    pub const CLIENT: [Self; 12] = [
        Self::RetryAfter,
        Self::RetryAfterDate,
        Self::RetryAfterLong,
        Self::Spread,
        Self::LostAnswer,
        Self::ErrorAfterWrite,
        Self::WriteTimeout,
        Self::SameKey,
        Self::ClientErrors,
        Self::Deadline,
        Self::Stall,
        Self::Outage,
    ];

    /// The checks for a server.
    pub const SERVER: [Self; 4] =
        [Self::Replay, Self::OtherPayload, Self::Concurrent, Self::HangUp];

    /// Its name in `--only` and in reports.
    pub fn name(self) -> &'static str {
        self.name_and_description().0
    }

    /// One sentence on the fault that it injects.
    pub fn description(self) -> &'static str {
        self.name_and_description().1
    }

    fn name_and_description(self) -> (&'static str, &'static str) {
        match self {
            Self::RetryAfter => ("retry-after", "A 429 has Retry-After in seconds."),
            Self::RetryAfterDate => ("retry-after-date", "A 429 has Retry-After as a date."),
            Self::RetryAfterLong => {
                ("retry-after-long", "A 429 asks for a wait past the deadline.")
            }
            Self::Spread => ("spread", "Many clients each get three 503s."),
            Self::LostAnswer => ("lost-answer", "A write is applied, and its connection closes."),
            Self::ErrorAfterWrite => ("error-after-write", "A write is applied, and gets a 5xx."),
            Self::WriteTimeout => ("write-timeout", "A write is applied, and gets no response."),
            Self::SameKey => ("same-key", "A keyed write loses its response, or gets a 5xx."),
            Self::ClientErrors => ("client-errors", "Three calls get 400, 401 and 403."),
            Self::Deadline => ("deadline", "Every request gets a 503."),
            Self::Stall => ("stall", "No request gets a response."),
            Self::Outage => ("outage", "Every request of many calls gets a 503."),
            Self::Replay => ("replay", "A request is sent again, with its key."),
            Self::OtherPayload => ("other-payload", "A key is used again, with another body."),
            Self::Concurrent => ("concurrent", "Many requests with one key are sent at once."),
            Self::HangUp => ("hang-up", "The caller hangs up before the response, and retries."),
        }
    }

    /// Whether it needs a call that changes something.
    pub(super) fn needs_write(self) -> bool {
        matches!(
            self,
            Self::LostAnswer | Self::ErrorAfterWrite | Self::WriteTimeout | Self::SameKey
        )
    }
}

impl FromStr for Check {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let all = || Self::CLIENT.into_iter().chain(Self::SERVER);
        all().find(|check| check.name() == text.trim()).ok_or_else(|| {
            format!("expected one of {}", all().map(Self::name).collect::<Vec<_>>().join(", "))
        })
    }
}

impl Serialize for Check {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.serialize_str(self.name())
    }
}
