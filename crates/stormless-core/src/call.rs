//! The state machine of one call.
//!
//! A driver asks [`Call::next`] what to do, and tells [`Call::record`] what each attempt brought.

use std::time::{Duration, Instant};

use crate::{
    Outcome, Signal, StopReason, backoff,
    rule::{self, Situation},
    storm::Storm,
    terms::{Terms, Verdict},
    time::later,
};

/// What a call asks its driver for, and only when it needs it.
pub trait Driver {
    /// A random number in 0..1.
    fn random_unit(&mut self) -> f64;
    /// Whether the request can still be sent whole.
    fn is_replayable(&self) -> bool;
}

/// What the driver must do next.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Step {
    /// Make an attempt, and record its signal.
    Send(Turn),
    /// Ask again at this time.
    Wait(Instant),
    /// Stop.
    End(Ending),
}

/// Leave to make one attempt.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Turn {
    /// The attempt's number, from 1.
    pub number: u32,
    /// When it must be abandoned.
    pub until: Instant,
    /// Whether an earlier attempt may have been applied.
    pub in_doubt: bool,
}

/// What follows from an attempt.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Next {
    /// Another attempt, after this pause.
    Retry(Duration),
    /// Nothing.
    End(Ending),
}

/// How a call ended.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Ending {
    /// What is known about its effect.
    pub outcome: Outcome,
    /// Why it gave up, unless it was answered.
    pub stop: Option<StopReason>,
    /// What is left of the wait that the server asked for.
    pub retry_after: Option<Duration>,
}

/// One call, from before its first attempt to its ending.
#[derive(Debug)]
pub struct Call<'a> {
    terms: Terms<'a>,
    storm: &'a Storm,
    started: Instant,
    deadline: Instant,
    /// How long before `started` the write was first sent.
    age: Duration,
    attempts: u32,
    /// Some attempt may have been applied. Only a settling answer clears this.
    arrived: bool,
    wake: Instant,
    hint_ends: Option<Instant>,
    previous_jitter: Duration,
    ending: Option<Ending>,
}

impl<'a> Call<'a> {
    /// A call that starts at `now` and must end by `deadline`.
    pub fn new(terms: Terms<'a>, storm: &'a Storm, now: Instant, deadline: Instant) -> Self {
        Self {
            terms,
            storm,
            started: now,
            deadline,
            age: Duration::ZERO,
            attempts: 0,
            arrived: false,
            wake: now,
            hint_ends: None,
            previous_jitter: Duration::ZERO,
            ending: None,
        }
    }

    /// Makes this call take up a write that ended `unknown` and was first sent `age` ago.
    pub fn take_up(&mut self, age: Duration) {
        self.arrived = true;
        self.age = age;
    }

    /// Whether some attempt may have been applied, be it a read's or a write's.
    pub fn may_have_arrived(&self) -> bool {
        self.arrived
    }

    /// Whether a write may have happened.
    pub fn in_doubt(&self) -> bool {
        self.arrived && self.terms.safety.is_write()
    }

    /// When the call must end.
    pub fn deadline(&self) -> Instant {
        self.deadline
    }

    /// Says what to do at `now`. Asking early is harmless.
    pub fn next(&mut self, now: Instant) -> Step {
        if let Some(ending) = self.ending {
            return Step::End(ending);
        }
        self.admit(now).unwrap_or_else(|reason| Step::End(self.give_up(now, reason)))
    }

    fn admit(&mut self, now: Instant) -> Result<Step, StopReason> {
        if !self.is_repeatable() {
            return Err(StopReason::UnknownResult);
        }
        let (last_moment, reason) = self.last_moment();
        if now >= last_moment {
            return Err(reason);
        }
        if now < self.wake {
            return Ok(Step::Wait(self.wake));
        }
        self.attempts += 1;
        let limit = self.terms.limits.attempt_timeout;
        let until = limit.map_or(last_moment, |limit| later(now, limit).min(last_moment));
        Ok(Step::Send(Turn { number: self.attempts, until, in_doubt: self.in_doubt() }))
    }

    /// Takes in what the attempt that ended at `now` brought.
    pub fn record(&mut self, now: Instant, signal: &Signal, driver: &mut impl Driver) -> Next {
        let transient = match self.terms.judge(signal, self.in_doubt()) {
            Verdict::Rejected if self.in_doubt() => false,
            Verdict::Settled | Verdict::Rejected => {
                self.storm.budget.deposit(self.attempts > 1);
                let ending = Ending { outcome: Outcome::Answered, stop: None, retry_after: None };
                return Next::End(*self.ending.insert(ending));
            }
            Verdict::Failed { may_have_arrived, transient } => {
                self.arrived |= may_have_arrived;
                transient
            }
        };
        self.hint_ends = signal.hint.map(|hint| later(now, hint));
        match self.plan_retry(now, signal, transient, driver) {
            Ok(pause) => {
                self.wake = now + pause;
                Next::Retry(pause)
            }
            Err(reason) => Next::End(self.give_up(now, reason)),
        }
    }

    fn plan_retry(
        &mut self,
        now: Instant,
        signal: &Signal,
        transient: bool,
        driver: &mut impl Driver,
    ) -> Result<Duration, StopReason> {
        let limits = self.terms.limits;
        let retry = self.attempts.saturating_sub(1);
        let (last_moment, too_late) = self.last_moment();
        let room =
            last_moment.saturating_duration_since(now).saturating_sub(limits.min_attempt_time);
        let jitter = limits.backoff.draw(retry, self.previous_jitter, driver.random_unit());
        self.previous_jitter = jitter;

        let delay = rule::decide(Situation {
            repeatable: self.is_repeatable(),
            transient: transient && !signal.refused,
            attempts_left: self.attempts < limits.max_attempts,
            now: Duration::ZERO,
            deadline: room,
            // The server's word on when to come back outranks a backoff that does not fit.
            jitter: if signal.hint.is_some() && jitter >= room { Duration::ZERO } else { jitter },
            hint: signal.hint,
        })
        .map_err(|reason| match reason {
            StopReason::NotTransient if signal.refused => StopReason::ServerRefused,
            StopReason::DeadlineExhausted => too_late,
            other => other,
        })?;
        if !driver.is_replayable() {
            return Err(StopReason::BodyNotReplayable);
        }
        // Last, so that a token is spent only on a retry that everything else allows.
        if !self.storm.budget.withdraw() {
            return Err(StopReason::BudgetExhausted);
        }
        Ok(signal.hint.map_or(delay, |hint| {
            let backoff = limits.backoff.ceiling(retry);
            delay.max(hint + backoff::spread(hint, backoff, room - hint, driver.random_unit()))
        }))
    }

    /// Ends the call, for a reason that the driver may have found by itself.
    pub fn give_up(&mut self, now: Instant, reason: StopReason) -> Ending {
        *self.ending.insert(Ending {
            outcome: if self.in_doubt() { Outcome::Unknown } else { Outcome::Failed },
            stop: Some(reason),
            retry_after: self.hint_ends.filter(|end| *end > now).map(|end| end - now),
        })
    }

    /// Whether `signal` would be a final answer.
    pub fn is_final(&self, signal: &Signal) -> bool {
        !matches!(self.terms.judge(signal, self.in_doubt()), Verdict::Failed { .. })
    }

    /// Whether the attempt that brought `signal` may have been applied.
    pub fn may_be_applied(&self, signal: &Signal) -> bool {
        !matches!(
            self.terms.judge(signal, self.in_doubt()),
            Verdict::Failed { may_have_arrived: false, .. }
        )
    }

    fn is_repeatable(&self) -> bool {
        !self.in_doubt() || self.terms.permit_repeat()
    }

    /// When attempts must be over, and why. A repeat ends with its key's retention, so that a slow
    /// upload cannot deliver it after the server has forgotten the key.
    fn last_moment(&self) -> (Instant, StopReason) {
        let protection = self.terms.protection().filter(|_| self.in_doubt());
        match protection.map(|time| later(self.started, time.saturating_sub(self.age))) {
            Some(expiry) if expiry < self.deadline => (expiry, StopReason::KeyExpired),
            _ => (self.deadline, StopReason::DeadlineExhausted),
        }
    }
}
