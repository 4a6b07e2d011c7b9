//! The `Attempting` state: when an attempt may be sent, and what follows from its result.

use std::time::{Duration, Instant};

use http::StatusCode;

use super::{
    AttemptPermit, Call, Cost, Driver, FailedAttempt, Next, State, Step, StopReason,
    params::Verdict,
    rule::{self, Situation},
};
use crate::{
    Safety, Signal,
    config::CheckKind,
    control::{Refusal, backoff},
    time::later,
};

impl<'a> Call<'a> {
    /// Records the `signal` of an attempt that ended at `now`.
    pub fn record(
        &mut self,
        permit: AttemptPermit<'a>,
        now: Instant,
        signal: &Signal,
        driver: &mut impl Driver,
    ) -> Next {
        if signal.effective_status() == Some(StatusCode::TOO_MANY_REQUESTS)
            && !signal.replayed
            && !self.params.policy.skips_pauses
            && let Some(hint) = signal.hint
        {
            self.upstream.pauses.start(now, hint, |scope| driver.pause_scope(scope));
        }
        if self.record_readiness(permit.sent, now, signal) {
            // The server that failed has gone, and waiting for the next takes the breaker's place.
            if permit.is_trial
                && let Some(circuit) = &self.upstream.circuit
            {
                circuit.close();
            }
            self.progress.attempts = self.progress.attempts.saturating_sub(1);
            self.progress.in_flight = self.progress.in_flight.saturating_sub(1);
            return Next::Reconnect;
        }
        self.record_silence((permit.sent, permit.until), now, signal, driver);
        // A restart breaks all the connections at once, which must not open the breaker.
        let may_be_restart = self.waits_for_ready() && signal.is_lost();
        if let Some(circuit) = &self.upstream.circuit
            && !may_be_restart
            && let Some(has_failed) = signal.is_unhealthy(
                self.progress.state == State::Attempting && self.is_fair_time(permit.timeout),
            )
        {
            circuit.record(now, permit.is_trial, has_failed, signal.is_timeout());
        }
        // The slot is freed only now, so that the call which gets it meets the pause or the open
        // circuit.
        drop(permit);
        self.progress.in_flight = self.progress.in_flight.saturating_sub(1);
        self.after_attempt(now, signal, driver)
    }

    /// Gives back a permit under which **nothing was sent**, and makes no more attempts.
    pub fn cancel(&mut self, permit: AttemptPermit<'a>, now: Instant, reason: StopReason) -> Next {
        drop(permit);
        self.progress.in_flight = self.progress.in_flight.saturating_sub(1);
        self.stop(now, reason)
    }

    /// Whether `signal` would be a final response.
    pub fn is_final(&self, signal: &Signal) -> bool {
        self.params.is_final(signal, self.in_doubt())
    }

    /// Whether the attempt that brought `signal` may have been applied.
    pub fn may_be_applied(&self, signal: &Signal) -> bool {
        let verdict = self.params.judge(signal, self.in_doubt());
        !matches!(verdict, Verdict::Failed { may_have_arrived: false, .. })
    }

    /// Everything is checked afresh after each wait, since any of it may have changed.
    pub(super) fn next_attempt(
        &mut self,
        now: Instant,
        driver: &mut impl Driver,
    ) -> Result<Step<'a>, StopReason> {
        if !self.is_safe_to_send() {
            return Err(StopReason::UnknownResult);
        }
        let (end, too_late) = self.attempts_deadline();
        // A slot that comes with no time to use it would only put a write in doubt.
        if self.slot.is_some() && self.spare_time(now).is_zero() {
            return Err(self.refuse(Refusal::QueueTimeout));
        }
        if now >= end {
            return Err(too_late);
        }
        if now < self.progress.next_at {
            return Ok(Step::Wait(self.progress.next_at));
        }
        if let Some(wait) = self.wait_for_token(now, driver)? {
            return Ok(wait);
        }
        if let Some(pause) = self.upstream.pauses.active(now, |scope| driver.pause_scope(scope)) {
            self.slot = None;
            self.progress.blocked_until = Some(pause.until);
            let spare = self.spare_time(pause.until);
            if spare.is_zero() {
                return Err(self.refuse(Refusal::SharedPause));
            }
            let backoff = self.params.policy.backoff.ceiling(0);
            let spread = backoff::spread(pause.length, backoff, spare, driver.random_unit());
            self.progress.next_at = pause.until + spread;
            return Ok(Step::SharedPause(self.progress.next_at));
        }
        // The breaker is checked before queueing, so that the call fails fast. It is asked again
        // afterwards, so that its one trial goes to a call that is about to send.
        self.check_circuit(now)?;
        if !self.acquire_slot()? {
            return Ok(Step::Queue(now + self.spare_time(now)));
        }
        if let Some(wait) = self.wait_for_ready(now, self.spare_time(now), driver)? {
            return Ok(wait);
        }
        let until = self.attempt_timeout(now).map_or(end, |timeout| later(now, timeout).min(end));
        let mut is_trial = false;
        if let Some(circuit) = &self.upstream.circuit {
            let admitted = circuit.admit(now, || driver.random_unit());
            is_trial = admitted.map_err(|open| self.circuit_open(open))?;
        }
        Ok(Step::Send(AttemptPermit { is_trial, ..self.permit_attempt(now, until) }))
    }

    /// Counts an attempt as in flight.
    pub(super) fn permit_attempt(&mut self, now: Instant, until: Instant) -> AttemptPermit<'a> {
        self.progress.attempts += 1;
        self.progress.in_flight += 1;
        AttemptPermit {
            number: self.progress.attempts,
            until,
            timeout: until - now,
            in_doubt: self.in_doubt(),
            is_trial: false,
            sent: self.sent_at(now),
            _slot: self.slot.take(),
        }
    }

    fn attempt_timeout(&self, now: Instant) -> Option<Duration> {
        match self.params.policy.attempt_timeout {
            // The other half is left for checking what became of the attempt.
            None if self.has_checks_left() => Some((self.progress.deadline - now) / 2),
            timeout => timeout,
        }
    }

    pub(super) fn after_attempt(
        &mut self,
        now: Instant,
        signal: &Signal,
        driver: &mut impl Driver,
    ) -> Next {
        // The call has given up meanwhile, and its ending has been reported.
        if let State::Ended(ending) = self.progress.state {
            return Next::End(ending);
        }
        let verdict = self.params.judge(signal, self.in_doubt());
        let cost = match signal {
            _ if self.params.is_no_load(signal, self.in_doubt()) => Cost::Free,
            _ if signal.is_timeout() => Cost::Timeout,
            _ if signal.is_lost() => Cost::Lost,
            _ => Cost::Usual,
        };
        self.settle_token(cost == Cost::Free);
        let (may_have_arrived, is_transient) = match verdict {
            // A retrying hop may have had another copy applied. One more attempt can tell for a
            // keyed write, since a replayed response speaks for every copy.
            Verdict::FinalForAttempt if self.params.may_have_copies() => {
                (true, self.params.safety == Safety::Key && !self.progress.may_have_arrived)
            }
            // This attempt did nothing, but that says nothing about the earlier one.
            Verdict::FinalForAttempt if self.in_doubt() => (false, false),
            Verdict::Final | Verdict::FinalForAttempt => return self.end_answered(now),
            Verdict::Failed { may_have_arrived, transient } => {
                self.progress.is_write |= signal.says_unknown;
                (may_have_arrived, transient)
            }
        };
        self.progress.may_have_arrived |= may_have_arrived;

        let shared_pause = self.upstream.pauses.active(now, |scope| driver.pause_scope(scope));
        let hint = signal.hint.max(shared_pause.map(|pause| pause.until - now));
        self.progress.blocked_until = hint.map(|hint| later(now, hint));
        let attempt = FailedAttempt {
            ended: now,
            hint,
            is_transient,
            forbids_retry: signal.forbids_retry,
            is_rejection: verdict == Verdict::FinalForAttempt,
            cost,
        };
        if let Some(check) = &mut self.progress.status_check {
            if may_have_arrived && let CheckKind::Status { settle } = check.kind {
                check.absence_counts_from = check.absence_counts_from.max(later(now, settle));
            }
            check.saw_success_head |= signal.saw_success_head;
            check.was_rejected |= attempt.is_rejection;
            check.last_attempt = Some(attempt);
        }
        if self.progress.state == State::Attempting {
            self.retry(now, &attempt, driver)
        } else {
            self.fetch_again(now, &attempt, driver)
        }
    }

    /// Plans another attempt after `failed`, or stops if none is allowed.
    pub(super) fn retry(
        &mut self,
        now: Instant,
        failed: &FailedAttempt,
        driver: &mut impl Driver,
    ) -> Next {
        match self.pause_before_retry(now, failed, driver) {
            Ok(pause) => {
                self.progress.next_at = now + pause;
                Next::Retry(pause)
            }
            Err(reason) => self.stop(now, reason),
        }
    }

    fn pause_before_retry(
        &mut self,
        now: Instant,
        failed: &FailedAttempt,
        driver: &mut impl Driver,
    ) -> Result<Duration, StopReason> {
        let (policy, hint) = (self.params.policy, failed.hint);
        let (retry, spare) = (self.progress.attempts.saturating_sub(1), self.spare_time(now));
        let jitter =
            policy.backoff.draw(retry, self.progress.previous_jitter, driver.random_unit());
        self.progress.previous_jitter = jitter;

        let mut pause = rule::decide(Situation {
            repeatable: self.is_safe_to_send(),
            transient: failed.is_transient && !failed.forbids_retry,
            attempts_left: self.progress.attempts < policy.max_attempts,
            now: Duration::ZERO,
            deadline: spare,
            // If the server has said when to come back, a backoff that does not fit is dropped.
            jitter: if hint.is_some() && jitter >= spare { Duration::ZERO } else { jitter },
            hint,
        })
        .map_err(|reason| match reason {
            StopReason::NotTransient if failed.forbids_retry => StopReason::ServerRefused,
            StopReason::DeadlineExhausted => self.attempts_deadline().1,
            other => other,
        })?;
        if let Some(hint) = hint {
            let backoff = policy.backoff.ceiling(retry);
            let spread = backoff::spread(hint, backoff, spare - hint, driver.random_unit());
            pause = pause.max(hint + spread);
        }
        if !driver.is_replayable() {
            return Err(StopReason::BodyNotReplayable);
        }
        if policy.skips_pauses {
            pause = Duration::ZERO;
        }
        self.check_circuit(now + pause)?;
        // The budget comes last, so that a token is spent only on a retry that will be made.
        self.pay_for_retry(now, failed.cost, driver).map(|()| pause)
    }

    /// Whether sending now cannot repeat the write's effect.
    fn is_safe_to_send(&self) -> bool {
        !self.in_doubt() || self.params.permits_repeat()
    }
}
