//! The scenarios.

use std::{fmt, str::FromStr, time::Duration};

use stormless_core::Policy;

use super::InvalidSimulation;

/// What goes wrong.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Scenario {
    /// Many clients call at one instant.
    Herd,
    /// The server answers 503 for a while.
    Outage,
    /// A share of all requests fails.
    Flaky,
    /// A busy server stalls, and its queue grows.
    Overload,
    /// An outage below several services, each of which retries.
    Layers,
    /// Many clients update one row, with optimistic concurrency.
    Contention,
}

impl Scenario {
    /// Every scenario.
    pub const ALL: [Self; 6] =
        [Self::Herd, Self::Outage, Self::Flaky, Self::Overload, Self::Layers, Self::Contention];

    /// Its name in flags and reports.
    pub const fn as_str(self) -> &'static str {
        match self {
            Self::Herd => "herd",
            Self::Outage => "outage",
            Self::Flaky => "flaky",
            Self::Overload => "overload",
            Self::Layers => "layers",
            Self::Contention => "contention",
        }
    }

    /// What it lays over the default policy, below the user's configuration and flags.
    pub fn policy(self) -> Policy {
        match self {
            Self::Overload => Policy::new().attempt_timeout(Duration::from_secs(1)),
            Self::Contention => Policy::new()
                .base(Duration::from_millis(10))
                .max_attempts(10_000)
                .deadline(Duration::from_secs(3600)),
            Self::Herd | Self::Outage | Self::Flaky | Self::Layers => Policy::new(),
        }
    }
}

impl fmt::Display for Scenario {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.as_str())
    }
}

impl FromStr for Scenario {
    type Err = InvalidSimulation;

    fn from_str(text: &str) -> Result<Self, InvalidSimulation> {
        Self::ALL.into_iter().find(|scenario| scenario.as_str() == text).ok_or_else(|| {
            InvalidSimulation(format!("expected one of {}", Self::ALL.map(Self::as_str).join(", ")))
        })
    }
}
