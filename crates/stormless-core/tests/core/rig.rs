//! Drives one call through a list of signals.

use std::time::{Duration, Instant};

use http::StatusCode;
use stormless_core::{
    KeyTerms, Policy, Safety, Signal,
    call::{Call, CallParams, Driver, Ending, Next, Step},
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
    pub taken_up_after: Option<Duration>,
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

pub struct Dice {
    pub rng: fastrand::Rng,
    pub replayable: bool,
    pub scope: u64,
}

impl Driver for Dice {
    fn random_unit(&mut self) -> f64 {
        self.rng.f64()
    }

    fn is_replayable(&self) -> bool {
        self.replayable
    }

    fn scope(&self, with_endpoint: bool) -> u64 {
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
            taken_up_after: None,
            replayable: true,
            seed: 1,
            scope: 0,
            origin: origin(),
            latency: ms(1),
            lateness: ms(0),
        }
    }

    pub fn limits(&self) -> ResolvedPolicy {
        ResolvedPolicy::default().with(&self.policy)
    }

    pub fn terms<'a>(&'a self, limits: &'a ResolvedPolicy) -> CallParams<'a> {
        let not_applied = self.not_applied.iter().copied().collect();
        let Self { safety, retrying_hop, is_key_given, .. } = *self;
        CallParams { safety, key: &self.key, not_applied, retrying_hop, is_key_given, limits }
    }

    /// Answers each attempt with the next signal, and repeats the last.
    pub fn run(&self, signals: &[Signal]) -> Run {
        self.run_in(&UpstreamState::new(&Settings::default()), signals)
    }

    pub fn run_in(&self, storm: &UpstreamState, signals: &[Signal]) -> Run {
        let (limits, origin) = (self.limits(), self.origin);
        let mut dice = Dice {
            rng: fastrand::Rng::with_seed(self.seed),
            replayable: self.replayable,
            scope: self.scope,
        };
        let mut call = Call::new(self.terms(&limits), storm, origin, origin + limits.deadline);
        if let Some(age) = self.taken_up_after {
            call.resume(age);
        }
        let (mut now, mut sent) = (origin, Vec::new());
        let ending = loop {
            match call.next(now, &mut dice) {
                // Half of the timers fire early, which must do no harm.
                Step::Wait(until) if dice.rng.bool() => now += (until - now) / 2,
                Step::Wait(until) | Step::Hold(until) | Step::Queue(until) => {
                    now = until + self.lateness
                }
                Step::End(ending) => break ending,
                Step::Check(_) => unreachable!("this call has no status check"),
                Step::Send(turn) => {
                    let signal = signals[sent.len().min(signals.len() - 1)];
                    let start = now - origin;
                    now = turn.until.min(now + self.latency);
                    sent.push(Sent { start, limit: turn.until - origin, end: now - origin });
                    if let Next::End(ending) = call.record(now, &signal, &mut dice) {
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
