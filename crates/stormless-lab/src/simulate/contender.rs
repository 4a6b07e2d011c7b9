//! The policies that are compared. All are settings of the one state machine.

use std::time::Duration;

use stormless_core::{
    __private::StatusCheckInternals,
    Budget, Jitter, KeyTerms, Policy, Safety, SharedPause,
    call::CallParams,
    config::{
        CheckKind,
        policy::{ResolvedPolicy, StatusSet},
    },
    control,
    routing::Route,
};

use super::Scenario;

/// The contract, the policy and the storm control that calls run under.
#[derive(Clone, Debug)]
pub struct Subject {
    pub(super) safety: Safety,
    pub(super) limits: ResolvedPolicy,
    pub(super) storm: control::Settings,
    pub(super) checking: Option<CheckKind>,
    key: KeyTerms,
    not_applied: StatusSet,
    retrying_hop: bool,
}

impl Subject {
    /// What applies to calls on `route`, with `flags` on top.
    pub fn new(route: &Route<'_>, flags: &Policy) -> Self {
        let applies = |checking: &CheckKind| match checking {
            CheckKind::Guard => route.safety == Safety::Key,
            CheckKind::Status { .. } => route.safety.is_write(),
        };
        Self {
            safety: route.safety,
            checking: route.status_check.map(|check| check.kind()).filter(applies),
            limits: route.contract.policy.with(flags),
            storm: route.upstream.control,
            key: route.contract.key.clone(),
            not_applied: route.not_applied,
            retrying_hop: route.upstream.retrying_hop,
        }
    }

    pub(super) fn terms(&self) -> CallParams<'_> {
        let Self { safety, not_applied, retrying_hop, .. } = *self;
        let (key, limits) = (&self.key, &self.limits);
        CallParams { safety, key, not_applied, retrying_hop, is_key_given: false, limits }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Kind {
    NoRetries,
    Immediate,
    NoJitter,
    EqualJitter,
    FullJitter,
    Decorrelated,
    RatioBudget,
    Stormless,
}

impl Kind {
    /// Its name in JSON, and for people.
    pub fn names(self) -> (&'static str, &'static str) {
        match self {
            Self::NoRetries => ("no-retries", "no retries"),
            Self::Immediate => ("immediate", "immediate retries"),
            Self::NoJitter => ("no-jitter", "backoff, no jitter"),
            Self::EqualJitter => ("equal-jitter", "backoff, equal jitter"),
            Self::FullJitter => ("full-jitter", "backoff, full jitter"),
            Self::Decorrelated => ("decorrelated", "decorrelated jitter"),
            Self::RatioBudget => ("ratio-budget", "20% ratio budget"),
            Self::Stormless => ("stormless", "stormless"),
        }
    }
}

#[derive(Clone, Debug)]
pub(super) struct Contender {
    pub kind: Kind,
    pub subject: Subject,
    /// Whether a second run of one call does harm, and nothing keeps the server from making it.
    pub can_duplicate: bool,
}

impl Contender {
    /// The user's policy, last, and those that it is compared with.
    pub fn field(scenario: Scenario, user: &Subject) -> Vec<Self> {
        use Kind::*;

        let jitters: &[_] = match scenario {
            Scenario::Contention => &[EqualJitter, FullJitter, Decorrelated],
            _ => &[FullJitter],
        };
        let kinds = [&[NoRetries, Immediate, NoJitter], jitters, &[RatioBudget, Stormless]];
        kinds.concat().into_iter().map(|kind| Self::new(kind, user)).collect()
    }

    /// The others are plain retry loops with the user's limits. They repeat any request, send no
    /// key, and have no storm control or status check.
    pub fn new(kind: Kind, user: &Subject) -> Self {
        let is_harmless = matches!(user.safety, Safety::Read | Safety::Idempotent);
        let attempts = match user.limits.max_attempts {
            1 => ResolvedPolicy::default().max_attempts,
            attempts => attempts,
        };
        let retrying = Policy::new().max_attempts(attempts);
        let policy = match kind {
            Kind::Stormless => {
                let can_duplicate = !is_harmless && user.safety != Safety::Key;
                return Self { kind, subject: user.clone(), can_duplicate };
            }
            Kind::NoRetries => Policy::new().max_attempts(1),
            Kind::Immediate => retrying.base(Duration::ZERO),
            Kind::NoJitter => retrying.jitter(Jitter::None),
            Kind::EqualJitter => retrying.jitter(Jitter::Equal),
            Kind::FullJitter | Kind::RatioBudget => retrying.jitter(Jitter::Full),
            // Brooker doubles his base once for the other kinds' first pause, but not for this.
            Kind::Decorrelated => {
                retrying.jitter(Jitter::Decorrelated).base(user.limits.backoff.base / 2)
            }
        };
        let subject = Subject {
            safety: if is_harmless { user.safety } else { Safety::Idempotent },
            limits: user.limits.with(&policy),
            checking: None,
            storm: control::Settings {
                budget: Budget::unlimited(),
                shared_pause: SharedPause::Off,
                ..control::Settings::default()
            },
            ..user.clone()
        };
        Self { kind, subject, can_duplicate: !is_harmless }
    }
}

/// One process's "20% of traffic" budget. It is as large as the default bucket and starts as full,
/// so that the two differ only in what earns a token: here, every call.
#[derive(Clone, Copy, Debug)]
pub(super) struct RatioBudget {
    fifths: u8,
}

impl RatioBudget {
    pub const FULL: Self = Self { fifths: 50 * 5 };

    pub fn deposit(&mut self) {
        self.fifths = (self.fifths + 1).min(Self::FULL.fifths);
    }

    pub fn withdraw(&mut self) -> bool {
        self.fifths.checked_sub(5).map(|left| self.fifths = left).is_some()
    }
}
