//! The state machine of one call.
//!
//! A driver asks [`Call::next`] what to do, and tells [`Call::record`] what each attempt brought,
//! and [`Call::record_check`] what each status check did.

mod check_result;
mod outcome;
mod params;
pub mod rule;
mod status_check;

use std::{
    task::Waker,
    time::{Duration, Instant},
};

use http::StatusCode;

use self::status_check::{Inquiry, Setback};
pub use self::{
    check_result::{CheckResult, Found, judge_stored_status, read_check},
    outcome::{Outcome, StopReason},
    params::{ASSUMED_RETENTION, CallParams},
    status_check::Ask,
};
use crate::{
    Safety, Signal,
    call::{params::Verdict, rule::Situation},
    control::{LimiterPermit, UpstreamState, backoff},
    time::later,
};

/// An attempt that times out sooner, because its own caller was in a hurry, must not open the
/// breaker for everyone.
const FAIR_TIME: Duration = Duration::from_secs(1);

/// What a call asks its driver for, and only when it needs it.
pub trait Driver {
    /// A random number in 0..1.
    fn random_unit(&mut self) -> f64;
    /// Whether the request can still be sent whole.
    fn is_replayable(&self) -> bool;
    /// A hash of the caller's credentials and, if asked for, of the endpoint. Calls with the same
    /// hash share their pauses.
    fn scope(&self, with_endpoint: bool) -> u64;
}

/// What the driver must do next.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Step {
    /// Make an attempt, and record its signal.
    Send(Turn),
    /// Make a status check, and record what it showed.
    Check(Ask),
    /// Ask again at this time.
    Wait(Instant),
    /// The same, but a shared pause has only now made the call wait.
    Hold(Instant),
    /// Ask again when [`Call::has_turn`], or at this time.
    Queue(Instant),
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

/// What follows from an attempt or a status check.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Next {
    /// Another attempt, after this pause.
    Retry(Duration),
    /// A status check, after this pause.
    Check(Duration),
    /// Nothing.
    End(Ending),
}

/// How a call ended.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Ending {
    /// What is known about its effect.
    pub outcome: Outcome,
    /// Why it gave up, if it did.
    pub stop: Option<StopReason>,
    /// What is left of the hint, the shared pause or the open circuit that stood in its way.
    pub retry_after: Option<Duration>,
}

/// One call, from before its first attempt to its ending. Dropping it frees its place under the
/// in-flight limit.
#[derive(Debug)]
pub struct Call<'a> {
    terms: CallParams<'a>,
    storm: &'a UpstreamState,
    started: Instant,
    deadline: Instant,
    /// How long before `started` the write was first sent.
    age: Duration,
    attempts: u32,
    /// Some attempt without a final answer may have been applied. Only a status check clears this.
    arrived: bool,
    is_write: bool,
    wake: Instant,
    barred_until: Option<Instant>,
    previous_jitter: Duration,
    place: Option<LimiterPermit>,
    is_trial: bool,
    /// Whether the present attempt has time enough for a timeout to be the upstream's fault.
    has_fair_time: bool,
    has_spent_token: bool,
    inquiry: Option<Box<Inquiry>>,
    ending: Option<Ending>,
}

impl<'a> Call<'a> {
    /// A call that starts at `now` and must end by `deadline`.
    pub fn new(
        terms: CallParams<'a>,
        storm: &'a UpstreamState,
        now: Instant,
        deadline: Instant,
    ) -> Self {
        Self {
            terms,
            storm,
            started: now,
            deadline,
            age: Duration::ZERO,
            attempts: 0,
            arrived: false,
            is_write: terms.safety.is_write(),
            wake: now,
            barred_until: None,
            previous_jitter: Duration::ZERO,
            place: None,
            is_trial: false,
            has_fair_time: true,
            has_spent_token: false,
            inquiry: None,
            ending: None,
        }
    }

    /// Makes this call take up a write that ended `unknown` and was first sent `age` ago.
    pub fn resume(&mut self, age: Duration) {
        self.arrived = true;
        self.age = age;
    }

    /// Whether some attempt may have been applied, be it a read's or a write's.
    pub fn may_have_arrived(&self) -> bool {
        self.arrived
    }

    /// Whether a write may have happened.
    pub fn in_doubt(&self) -> bool {
        self.arrived && self.is_write
    }

    /// Whether the operation may be sent again after an attempt that may have arrived.
    pub fn permits_repeat(&self) -> bool {
        self.terms.permit_repeat()
    }

    /// When the call must end.
    pub fn deadline(&self) -> Instant {
        self.deadline
    }

    /// Says what to do at `now`. Asking early is harmless.
    pub fn next(&mut self, now: Instant, driver: &mut impl Driver) -> Step {
        if let Some(ending) = self.ending {
            return Step::End(ending);
        }
        let step = if self.is_inquiring() { self.inquire(now) } else { self.admit(now, driver) };
        step.unwrap_or_else(|reason| {
            self.stop(now, reason);
            self.next(now, driver)
        })
    }

    /// Whether a queued call's turn has come. If not, `waker` is woken when it does.
    pub fn has_turn(&self, waker: &Waker) -> bool {
        let queued = self.storm.limiter.as_ref().zip(self.place.as_ref());
        queued.is_none_or(|(limiter, place)| limiter.has_turn(place, Some(waker)))
    }

    /// Everything is checked afresh after each wait, as any of it may have changed.
    fn admit(&mut self, now: Instant, driver: &mut impl Driver) -> Result<Step, StopReason> {
        if !self.is_repeatable() {
            return Err(StopReason::UnknownResult);
        }
        let (last_moment, too_late) = self.last_moment();
        // A turn that comes with no time to use it would only put a write in doubt.
        if self.place.is_some() && self.room(now).is_zero() {
            return Err(StopReason::TooManyInFlight);
        }
        if now >= last_moment {
            return Err(too_late);
        }
        if now < self.wake {
            return Ok(Step::Wait(self.wake));
        }
        if let Some(pause) = self.storm.pauses.holding(now, |scope| driver.scope(scope)) {
            self.leave_gate();
            self.barred_until = Some(pause.until);
            let spare = self.room(pause.until);
            if spare.is_zero() {
                return Err(too_late);
            }
            let backoff = self.terms.limits.backoff.ceiling(0);
            self.wake =
                pause.until + backoff::spread(pause.length, backoff, spare, driver.random_unit());
            return Ok(Step::Hold(self.wake));
        }
        // The circuit is asked twice: no call queues in vain, and no queued call holds the trial.
        self.check_circuit(now)?;
        if !self.pass_gate()? {
            return Ok(Step::Queue(now + self.room(now)));
        }
        if let Some(circuit) = &self.storm.circuit {
            self.is_trial = circuit.admit(now).map_err(|until| self.circuit_open(until))?;
        }
        let limits = self.terms.limits;
        let limit = match limits.attempt_timeout {
            // The other half is left for asking what became of the attempt.
            None if self.can_ask() => Some((self.deadline - now) / 2),
            limit => limit,
        };
        let until = limit.map_or(last_moment, |limit| later(now, limit).min(last_moment));
        if self.storm.circuit.is_some() {
            let share = if self.can_ask() { 2 } else { 1 };
            let usual = limits.attempt_timeout.unwrap_or(limits.deadline / share);
            self.has_fair_time = until - now >= FAIR_TIME.min(usual / 2);
        }
        Ok(self.send(until))
    }

    fn send(&mut self, until: Instant) -> Step {
        self.attempts += 1;
        Step::Send(Turn { number: self.attempts, until, in_doubt: self.in_doubt() })
    }

    /// Takes a place under the in-flight limit, and says whether its turn has come.
    fn pass_gate(&mut self) -> Result<bool, StopReason> {
        let Some(limiter) = &self.storm.limiter else { return Ok(true) };
        let place =
            self.place.take().or_else(|| limiter.enter()).ok_or(StopReason::TooManyInFlight)?;
        Ok(limiter.has_turn(self.place.insert(place), None))
    }

    /// Takes in what the attempt that ended at `now` brought.
    pub fn record(&mut self, now: Instant, signal: &Signal, driver: &mut impl Driver) -> Next {
        self.tell_the_others(now, signal, driver);
        let verdict = self.terms.judge(signal, self.in_doubt());
        let (may_have_arrived, transient) = match verdict {
            Verdict::Rejected if self.terms.may_have_copies() => {
                // One more attempt can settle a keyed write: a replay speaks for every copy.
                let asks_for_replay = self.terms.safety == Safety::Key && !self.arrived;
                self.arrived = true;
                (true, asks_for_replay)
            }
            Verdict::Rejected if self.in_doubt() => (false, false),
            Verdict::Settled | Verdict::Rejected => return self.answered(),
            Verdict::Failed { may_have_arrived, transient } => {
                self.arrived |= may_have_arrived;
                self.is_write |= signal.says_unknown;
                (may_have_arrived, transient)
            }
        };
        let shared = self.storm.pauses.holding(now, |scope| driver.scope(scope));
        let hint = signal.hint.max(shared.map(|pause| pause.until - now));
        self.barred_until = hint.map(|hint| later(now, hint));
        let signal = Signal { hint, ..*signal };
        if let Some(inquiry) = &mut self.inquiry {
            let is_rejection = verdict == Verdict::Rejected;
            inquiry.note(Setback { signal, at: now, transient, is_rejection }, may_have_arrived);
        }
        if self.is_inquiring() {
            return self.fetch_again(now, driver);
        }
        self.retry(now, &signal, transient, driver)
    }

    fn retry(
        &mut self,
        now: Instant,
        signal: &Signal,
        transient: bool,
        driver: &mut impl Driver,
    ) -> Next {
        match self.plan_retry(now, signal, transient, driver) {
            Ok(pause) => {
                self.wake = now + pause;
                Next::Retry(pause)
            }
            Err(reason) => self.stop(now, reason),
        }
    }

    fn answered(&mut self) -> Next {
        self.storm.budget.deposit(self.has_spent_token);
        self.end(Outcome::Answered)
    }

    /// Ends a call that has not given up.
    fn end(&mut self, outcome: Outcome) -> Next {
        Next::End(*self.ending.insert(Ending { outcome, stop: None, retry_after: None }))
    }

    /// The turn is freed last, so that the call which gets it already meets the pause or the open
    /// circuit.
    fn tell_the_others(&mut self, now: Instant, signal: &Signal, driver: &impl Driver) {
        if let (Some(StatusCode::TOO_MANY_REQUESTS), Some(hint), false) =
            (signal.effective_status(), signal.hint, signal.replayed)
        {
            self.storm.pauses.start(now, hint, |scope| driver.scope(scope));
        }
        if let Some((circuit, has_failed)) =
            self.storm.circuit.as_ref().zip(signal.is_unhealthy(self.has_fair_time))
        {
            circuit.record(now, self.is_trial, has_failed);
        }
        self.leave_gate();
    }

    fn plan_retry(
        &mut self,
        now: Instant,
        signal: &Signal,
        transient: bool,
        driver: &mut impl Driver,
    ) -> Result<Duration, StopReason> {
        let limits = self.terms.limits;
        let (retry, room) = (self.attempts.saturating_sub(1), self.room(now));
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
            StopReason::DeadlineExhausted => self.last_moment().1,
            other => other,
        })?;
        let pause = signal.hint.map_or(delay, |hint| {
            let backoff = limits.backoff.ceiling(retry);
            delay.max(hint + backoff::spread(hint, backoff, room - hint, driver.random_unit()))
        });
        if !driver.is_replayable() {
            return Err(StopReason::BodyNotReplayable);
        }
        self.check_circuit(now + pause)?;
        // Last, so that a token is spent only on a retry that everything else allows.
        if self.spend_token() { Ok(pause) } else { Err(StopReason::BudgetExhausted) }
    }

    fn spend_token(&mut self) -> bool {
        let is_spent = self.storm.budget.withdraw();
        self.has_spent_token |= is_spent;
        is_spent
    }

    /// Ends the call at once, with no status check.
    pub fn give_up(&mut self, now: Instant, reason: StopReason) -> Ending {
        self.leave_gate();
        *self.ending.insert(Ending {
            outcome: if self.in_doubt() { Outcome::Unknown } else { Outcome::Failed },
            stop: Some(reason),
            retry_after: self.barred_until.filter(|end| *end > now).map(|end| end - now),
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
        if self.inquiry.is_none() && !self.arrived {
            return (self.deadline, StopReason::DeadlineExhausted);
        }
        let end = self.deadline - self.kept_for_asking();
        match self.after_first_sent(self.protection().filter(|_| self.in_doubt())) {
            Some(expiry) if expiry < end => (expiry, StopReason::KeyExpired),
            _ => (end, StopReason::DeadlineExhausted),
        }
    }

    fn protection(&self) -> Option<Duration> {
        self.terms.protection(!self.age.is_zero())
    }

    fn after_first_sent(&self, time: Option<Duration>) -> Option<Instant> {
        time.map(|time| later(self.started, time.saturating_sub(self.age)))
    }

    /// How long the call could wait from `from` and still have time for an attempt.
    fn room(&self, from: Instant) -> Duration {
        self.last_moment()
            .0
            .saturating_duration_since(from)
            .saturating_sub(self.terms.limits.min_attempt_time)
    }

    fn check_circuit(&mut self, at: Instant) -> Result<(), StopReason> {
        match self.storm.circuit.as_ref().and_then(|circuit| circuit.refuses_until(at)) {
            Some(until) => Err(self.circuit_open(until)),
            None => Ok(()),
        }
    }

    fn circuit_open(&mut self, until: Instant) -> StopReason {
        self.barred_until = Some(until);
        StopReason::CircuitOpen
    }

    fn leave_gate(&mut self) {
        if let Some((limiter, place)) = self.storm.limiter.as_ref().zip(self.place.take()) {
            limiter.leave(place);
        }
    }
}

impl Drop for Call<'_> {
    fn drop(&mut self) {
        self.leave_gate();
    }
}
