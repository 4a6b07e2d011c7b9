//! Drives one call through a list of signals.

use std::time::{Duration, Instant};

use http::StatusCode;
use stormless_core::{
    KeyTerms, Policy, Safety, Signal,
    call::{AttemptPermit, Call, CallParams, Driver, Ending, Next, Step},
    config::policy::ResolvedPolicy,
    control::{Settings, UpstreamState},
};

pub const fn ms(millis: u64) -> Duration {
    Duration::from_millis(millis)
}

pub fn status(code: u16) -> Signal {
    Signal::from_status(StatusCode::from_u16(code).unwrap())
}

#[expect(clippy::disallowed_methods, reason = "a virtual clock needs some origin")]
fn origin() -> Instant {
    Instant::now()
}

#[derive(Clone, Debug)]
pub struct Setup {
    pub safety: Safety,
    pub key: KeyTerms,
    pub not_applied: Vec<u16>,
    pub retrying_hop: bool,
    pub is_key_given: bool,
    pub policy: Policy,
    pub resumed_after: Option<Duration>,
    /// Whether a call with a status check is saved and restored before each step.
    pub is_restored_at_each_step: bool,
    pub replayable: bool,
    pub seed: u64,
    pub scope: u64,
    /// When the call begins, for calls that share storm control.
    pub origin: Instant,
    /// How long each attempt takes, if its limit allows.
    pub latency: Duration,
    /// How late each timer fires.
    pub lateness: Duration,
}

/// One attempt, in time since the call began.
#[derive(Clone, Copy, Debug)]
pub struct Sent {
    pub start: Duration,
    pub limit: Duration,
    pub end: Duration,
}

#[derive(Debug)]
pub struct Run {
    pub sent: Vec<Sent>,
    pub ending: Ending,
    pub ended: Duration,
}

pub struct TestDriver {
    pub rng: fastrand::Rng,
    pub replayable: bool,
    pub scope: u64,
}

impl Driver for TestDriver {
    fn random_unit(&mut self) -> f64 {
        self.rng.f64()
    }

    fn is_replayable(&self) -> bool {
        self.replayable
    }

    fn pause_scope(&self, with_endpoint: bool) -> u64 {
        if with_endpoint { self.scope } else { 0 }
    }
}

impl Setup {
    pub fn new(safety: Safety) -> Self {
        Self {
            safety,
            key: KeyTerms::new(),
            not_applied: Vec::new(),
            retrying_hop: false,
            is_key_given: false,
            policy: Policy::new(),
            resumed_after: None,
            is_restored_at_each_step: false,
            replayable: true,
            seed: 1,
            scope: 0,
            origin: origin(),
            latency: ms(1),
            lateness: ms(0),
        }
    }

    pub fn resolved_policy(&self) -> ResolvedPolicy {
        ResolvedPolicy::default().with(&self.policy)
    }

    pub fn params<'a>(&'a self, policy: &'a ResolvedPolicy) -> CallParams<'a> {
        let not_applied = self.not_applied.iter().copied().collect();
        let Self { safety, retrying_hop, is_key_given, .. } = *self;
        CallParams { safety, key: &self.key, not_applied, retrying_hop, is_key_given, policy }
    }

    /// Answers each attempt with the next signal, and repeats the last.
    pub fn run(&self, signals: &[Signal]) -> Run {
        self.run_in(&UpstreamState::new(&Settings::default()), signals)
    }

    pub fn run_in(&self, upstream: &UpstreamState, signals: &[Signal]) -> Run {
        let (policy, origin) = (self.resolved_policy(), self.origin);
        let mut driver = TestDriver {
            rng: fastrand::Rng::with_seed(self.seed),
            replayable: self.replayable,
            scope: self.scope,
        };
        let mut call = Call::new(self.params(&policy), upstream, origin, origin + policy.deadline);
        if let Some(age) = self.resumed_after {
            call.resume(age);
        }
        let (mut now, mut sent) = (origin, Vec::new());
        let ending = loop {
            match call.next(now, &mut driver) {
                // Half of the timers fire early, which must do no harm.
                Step::Wait(until) if driver.rng.bool() => now += (until - now) / 2,
                Step::Wait(until) | Step::SharedPause(until) | Step::Queue(until) => {
                    now = until + self.lateness
                }
                Step::End(ending) => break ending,
                Step::Check(_) => unreachable!("this call has no status check"),
                Step::Send(permit) => {
                    let signal = signals[sent.len().min(signals.len() - 1)];
                    let start = now - origin;
                    now = permit.until.min(now + self.latency);
                    sent.push(Sent { start, limit: permit.until - origin, end: now - origin });
                    if let Next::End(ending) = call.record(permit, now, &signal, &mut driver) {
                        break ending;
                    }
                }
            }
        };
        Run { sent, ending, ended: now - origin }
    }
}

impl Run {
    /// The number of attempts, the outcome and the stop reason.
    pub fn summary(&self) -> String {
        let stop = self.ending.stop.map_or("-", |stop| stop.as_str());
        format!("{} {} {stop}", self.sent.len(), self.ending.outcome)
    }
}

#[track_caller]
pub fn permit_in(step: Step<'_>) -> AttemptPermit<'_> {
    match step {
        Step::Send(permit) => permit,
        other => panic!("expected an attempt, but got {other:?}"),
    }
}
