//! The circuit breaker.

use std::{
    collections::VecDeque,
    sync::Mutex,
    time::{Duration, Instant},
};

use super::lock;
use crate::time::later;

/// The failure rate is taken over this many attempts, or `min_calls` if that is more. A shorter
/// window would open by chance on a busy upstream that is merely flaky.
const WINDOW: usize = 100;

/// A circuit breaker: while an upstream is failing, calls are refused without being sent.
///
/// It opens when enough of the last 100 attempts have failed: a 5xx, a 408, or no response. After
/// `open_for`, one attempt goes through as a trial, and closes it or opens it again.
#[derive(Clone, Copy, Debug, PartialEq)]
#[must_use]
pub struct Breaker {
    failure_rate: f64,
    min_calls: u32,
    open_for: Duration,
}

impl Default for Breaker {
    fn default() -> Self {
        Self { failure_rate: 0.5, min_calls: 20, open_for: Duration::from_secs(5) }
    }
}

impl Breaker {
    /// A breaker with the defaults.
    pub fn new() -> Self {
        Self::default()
    }

    /// The share of failed attempts, above 0 and up to 1, at which it opens. Default: 0.5.
    pub fn failure_rate(self, share: f64) -> Self {
        Self { failure_rate: share, ..self }
    }

    /// It stays closed until it has seen this many attempts. Default: 20.
    pub fn min_calls(self, attempts: u32) -> Self {
        Self { min_calls: attempts, ..self }
    }

    /// How long it refuses calls before each trial. Default: 5 s.
    pub fn open_for(self, time: Duration) -> Self {
        Self { open_for: time, ..self }
    }

    pub(crate) fn is_valid(&self) -> bool {
        self.failure_rate > 0.0 && self.failure_rate <= 1.0
    }
}

/// Whether a breaker lets attempts through.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum CircuitState {
    /// It does.
    Closed = 0,
    /// It does not.
    Open = 1,
    /// A trial is under way.
    HalfOpen = 2,
}

/// The state of a [`Breaker`].
#[derive(Debug)]
pub struct Circuit {
    breaker: Breaker,
    mode: Mutex<Mode>,
}

#[derive(Debug)]
enum Mode {
    /// Whether each recent attempt failed, and how many did.
    Closed(VecDeque<bool>, usize),
    /// A trial also moves `until` on, so one that never reports back is replaced in time.
    Open { until: Instant, is_on_trial: bool },
}

impl Circuit {
    pub(super) fn new(breaker: Breaker) -> Self {
        Self { breaker, mode: Mutex::new(Mode::Closed(VecDeque::new(), 0)) }
    }

    /// Whether it lets attempts through.
    pub fn state(&self) -> CircuitState {
        match *lock(&self.mode) {
            Mode::Closed(..) => CircuitState::Closed,
            Mode::Open { is_on_trial: false, .. } => CircuitState::Open,
            Mode::Open { is_on_trial: true, .. } => CircuitState::HalfOpen,
        }
    }

    /// When it will next let an attempt through, if it would refuse one at `at`.
    pub(crate) fn refuses_until(&self, at: Instant) -> Option<Instant> {
        match *lock(&self.mode) {
            Mode::Open { until, .. } if at < until => Some(until),
            _ => None,
        }
    }

    /// Lets an attempt through and says whether it is the trial, or says until when it refuses.
    pub(crate) fn admit(&self, now: Instant) -> Result<bool, Instant> {
        let mut mode = lock(&self.mode);
        match *mode {
            Mode::Closed(..) => Ok(false),
            Mode::Open { until, .. } if now < until => Err(until),
            Mode::Open { .. } => {
                *mode = Mode::Open { until: later(now, self.breaker.open_for), is_on_trial: true };
                Ok(true)
            }
        }
    }

    pub(crate) fn record(&self, now: Instant, is_trial: bool, has_failed: bool) {
        let Breaker { failure_rate, min_calls, open_for } = self.breaker;
        let open = || Mode::Open { until: later(now, open_for), is_on_trial: false };
        let mut mode = lock(&self.mode);
        match &mut *mode {
            // It started before the breaker opened, and says nothing new.
            Mode::Open { .. } if !is_trial => {}
            Mode::Open { .. } if has_failed => *mode = open(),
            Mode::Open { .. } => *mode = Mode::Closed(VecDeque::new(), 0),
            Mode::Closed(recent, failures) => {
                if recent.len() >= WINDOW.max(min_calls as usize)
                    && recent.pop_front() == Some(true)
                {
                    *failures -= 1;
                }
                recent.push_back(has_failed);
                *failures += usize::from(has_failed);
                if recent.len() >= min_calls as usize
                    && *failures as f64 / recent.len() as f64 >= failure_rate
                {
                    *mode = open();
                }
            }
        }
    }
}
