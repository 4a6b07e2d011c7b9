//! The part of a call that finds out what became of a doubtful write.

use std::time::{Duration, Instant};

use super::{Call, Driver, Next, Step};
use crate::{
    Outcome, Safety, Signal, StopReason,
    call::{CheckResult, Found},
    config::CheckKind,
    control::backoff,
    time::later,
};

/// Attempts leave a fifth of the call's time for status checks, but no more than this.
const MAX_KEPT: Duration = Duration::from_secs(2);

/// Leave to make one status check.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Ask {
    /// The check's number, from 1.
    pub number: u32,
    /// When it must be abandoned.
    pub until: Instant,
    /// Whether the guard is to cancel the key if it has not seen it.
    pub cancels: bool,
}

#[derive(Debug)]
pub(super) struct Inquiry {
    how: CheckKind,
    stage: Stage,
    /// Whether the write may be sent at all.
    may_send: bool,
    cancels: bool,
    checks: u32,
    asked_at: Instant,
    /// From when absence counts.
    settled_at: Instant,
    /// Why the attempts stopped.
    stop: StopReason,
    last: Option<Setback>,
    /// The head of a success was seen, so the write is not absent, whatever a check says.
    is_witnessed: bool,
    /// An attempt was turned down, as the guard does to a request that differs from the one whose
    /// answer it holds.
    was_rejected: bool,
    /// A check has shown that all earlier attempts came to nothing.
    was_cleared: bool,
}

#[derive(Clone, Copy, Debug, PartialEq)]
enum Stage {
    Attempts,
    Asking,
    /// The guard has an answer stored, which the keyed request brings. This is what that answer's
    /// status says about the write.
    Fetching(Found),
}

/// An attempt that did not end the call.
#[derive(Clone, Copy, Debug)]
pub(super) struct Setback {
    pub signal: Signal,
    pub at: Instant,
    pub transient: bool,
    /// It would have been the final answer, but for the doubt.
    pub is_rejection: bool,
}

impl Setback {
    /// What is left of its hint.
    fn hint(&self, now: Instant) -> Option<Duration> {
        let left = later(self.at, self.signal.hint?).saturating_duration_since(now);
        Some(left).filter(|left| !left.is_zero())
    }
}

impl Inquiry {
    pub(super) fn note(&mut self, setback: Setback, may_have_arrived: bool) {
        if let (true, CheckKind::Status { settle }) = (may_have_arrived, self.how) {
            self.settled_at = later(setback.at, settle);
        }
        self.is_witnessed |= setback.signal.saw_success_head;
        self.was_rejected |= setback.is_rejection;
        self.last = Some(setback);
    }
}

impl Call<'_> {
    /// Lets this write be looked up when it would stop in doubt. Call it after
    /// [`resume`](Self::resume).
    pub fn check_with(&mut self, how: CheckKind) {
        // When a write that is taken up was last sent is not known, so `settle` counts from now.
        let settled_at = match how {
            CheckKind::Status { settle } => later(self.started, settle),
            CheckKind::Guard => self.started,
        };
        self.inquiry = Some(Box::new(Inquiry {
            how,
            stage: Stage::Attempts,
            may_send: true,
            cancels: true,
            checks: 0,
            asked_at: self.started,
            settled_at,
            stop: StopReason::UnknownResult,
            last: None,
            is_witnessed: false,
            was_rejected: false,
            was_cleared: false,
        }));
    }

    /// Makes this call only look up the write that it takes up, and never send it.
    pub fn only_look(&mut self, cancels: bool) {
        self.is_write = true;
        if let Some(inquiry) = &mut self.inquiry {
            (inquiry.may_send, inquiry.cancels) = (false, cancels);
        }
        self.stop(self.started, StopReason::UnknownResult);
    }

    /// Whether any doubt that remains arose in this call, though it took up an earlier one's.
    pub fn has_started_afresh(&self) -> bool {
        self.inquiry.as_ref().is_some_and(|inquiry| inquiry.was_cleared)
            && !self.terms.permit_repeat()
    }

    /// Makes no more attempts, for a reason that the driver may have found by itself. A write that
    /// is in doubt is still looked up, if it can be.
    pub fn stop(&mut self, now: Instant, reason: StopReason) -> Next {
        self.leave_gate();
        let (in_doubt, room) = (self.in_doubt(), self.room(now));
        let Some(inquiry) = self.inquiry.as_mut().filter(|_| in_doubt) else {
            return Next::End(self.give_up(now, reason));
        };
        let Inquiry { stage, last, was_cleared, was_rejected, .. } = **inquiry;
        match stage {
            Stage::Attempts => {
                (inquiry.stage, inquiry.stop) = (Stage::Asking, reason);
                // The write's hint holds the check back too, unless that would leave it unknown.
                let hint = last.and_then(|last| last.hint(now)).filter(|hint| *hint < room);
                // One that was absent before is likely to be again, so no check is spent early.
                self.plan_check(now, hint.unwrap_or_default(), was_cleared)
            }
            Stage::Asking => self.stay_unknown(now),
            Stage::Fetching(Found::Applied) if !was_rejected => self.end(Outcome::Applied),
            Stage::Fetching(Found::Refused) if !was_rejected => {
                self.fail(now, StopReason::NotTransient)
            }
            Stage::Fetching(_) => self.stay_unknown(now),
        }
    }

    /// Takes in what the status check that ended at `now` showed.
    pub fn record_check(
        &mut self,
        now: Instant,
        seen: &CheckResult,
        driver: &mut impl Driver,
    ) -> Next {
        self.leave_gate();
        let retention = self.protection().or(self.terms.key.retention);
        let is_forgotten = self.after_first_sent(retention).is_some_and(|expiry| now >= expiry);
        let will_settle = self.will_settle();
        let Some(inquiry) = &mut self.inquiry else { return self.stay_unknown(now) };
        match (inquiry.how, seen.found) {
            (CheckKind::Guard, found)
                if seen.has_unclear_answer || matches!(found, Found::Applied | Found::Refused) =>
            {
                inquiry.stage = Stage::Fetching(found);
                if !(inquiry.may_send && driver.is_replayable()) || self.room(now).is_zero() {
                    return self.stop(now, StopReason::BodyNotReplayable);
                }
                Next::Retry(Duration::ZERO)
            }
            (_, Found::Applied) => self.end(Outcome::Applied),
            (_, Found::Absent | Found::Cancelled) if is_forgotten => {
                Next::End(self.give_up(now, StopReason::KeyExpired))
            }
            (CheckKind::Guard, Found::Cancelled) if !inquiry.is_witnessed => {
                self.clear(now, driver)
            }
            (CheckKind::Status { .. }, Found::Absent)
                if !inquiry.is_witnessed && inquiry.asked_at >= inquiry.settled_at =>
            {
                self.clear(now, driver)
            }
            (CheckKind::Guard, Found::Absent | Found::Cancelled) | (_, Found::Unknown) => {
                self.stay_unknown(now)
            }
            (_, Found::Absent) if !(will_settle || inquiry.may_send) => self.stay_unknown(now),
            _ if !seen.may_ask_again => self.stay_unknown(now),
            _ => {
                let pause = self.pause_between_checks(now, seen, driver);
                self.plan_check(now, pause, seen.found == Found::Absent)
            }
        }
    }

    pub(super) fn is_inquiring(&self) -> bool {
        self.inquiry.as_ref().is_some_and(|inquiry| inquiry.stage != Stage::Attempts)
    }

    pub(super) fn can_ask(&self) -> bool {
        self.checks_left() > 0
    }

    /// The end of the call's time, which attempts may not use.
    pub(super) fn kept_for_asking(&self) -> Duration {
        if self.can_ask() && !self.is_inquiring() {
            (self.deadline.saturating_duration_since(self.started) / 5).min(MAX_KEPT)
        } else {
            Duration::ZERO
        }
    }

    /// The next step, once the attempts have stopped. Neither a shared pause nor the breaker stands
    /// in its way: they are about the write's endpoint.
    pub(super) fn inquire(&mut self, now: Instant) -> Result<Step, StopReason> {
        let is_asking = self.inquiry.as_ref().is_some_and(|inquiry| inquiry.stage == Stage::Asking);
        let end = if is_asking { self.deadline } else { self.last_moment().0 };
        if now >= end {
            return Err(StopReason::DeadlineExhausted);
        }
        if now < self.wake {
            return Ok(Step::Wait(self.wake.min(end)));
        }
        if !self.pass_gate()? {
            return Ok(Step::Queue(end));
        }
        // Half is left for whatever may follow.
        let is_last = self.checks_left() <= u32::from(is_asking);
        let limits = self.terms.limits;
        let share =
            if is_last { end - now } else { ((end - now) / 2).max(limits.min_attempt_time) };
        let until =
            later(now, limits.attempt_timeout.map_or(share, |limit| limit.min(share))).min(end);
        (self.is_trial, self.has_fair_time) = (false, false);
        let Some(inquiry) = self.inquiry.as_mut().filter(|_| is_asking) else {
            return Ok(self.send(until));
        };
        (inquiry.checks, inquiry.asked_at) = (inquiry.checks + 1, now);
        let cancels = inquiry.cancels && inquiry.how == CheckKind::Guard;
        Ok(Step::Check(Ask { number: inquiry.checks, until, cancels }))
    }

    /// The stored answer did not arrive. Another try counts as a check.
    pub(super) fn fetch_again(&mut self, now: Instant, driver: &mut impl Driver) -> Next {
        let last = self.inquiry.as_ref().and_then(|inquiry| inquiry.last);
        if let Some(last) = last.filter(|last| last.transient && !last.signal.refused) {
            let pause = self.pause_between_checks(now, &CheckResult::nothing(&last.signal), driver);
            if self.can_ask()
                && pause < self.room(now)
                && driver.is_replayable()
                && self.spend_token()
                && let Some(inquiry) = &mut self.inquiry
            {
                inquiry.checks += 1;
                self.wake = now + pause;
                return Next::Retry(pause);
            }
        }
        self.stop(now, StopReason::NotTransient)
    }

    fn checks_left(&self) -> u32 {
        let made = self.inquiry.as_ref().map(|inquiry| inquiry.checks);
        made.map_or(0, |made| self.terms.limits.max_attempts.saturating_sub(made))
    }

    fn room_to_ask(&self, from: Instant) -> Duration {
        self.deadline
            .saturating_duration_since(from)
            .saturating_sub(self.terms.limits.min_attempt_time)
    }

    fn can_ask_at(&self, at: Instant) -> bool {
        !self.room_to_ask(at).is_zero()
    }

    /// Whether absence will count before the deadline.
    fn will_settle(&self) -> bool {
        self.inquiry
            .as_ref()
            .is_some_and(|inquiry| !inquiry.is_witnessed && self.can_ask_at(inquiry.settled_at))
    }

    fn pause_between_checks(
        &self,
        now: Instant,
        seen: &CheckResult,
        driver: &mut impl Driver,
    ) -> Duration {
        let (limits, left, room) = (self.terms.limits, self.checks_left(), self.room_to_ask(now));
        let step = (limits.max_attempts - left).saturating_sub(1);
        let ceiling = limits.backoff.ceiling(step);
        if let Some(hint) = seen.hint {
            let spare = room.saturating_sub(hint) / 2;
            return hint + backoff::spread(hint, ceiling, spare, driver.random_unit());
        }
        let jitter = limits.backoff.draw(step, ceiling, driver.random_unit());
        // A write that is under way needs time more than checks, so the few that are left reach
        // further and further into what remains.
        let reach = match seen.found {
            Found::Nothing => Duration::ZERO,
            Found::Absent if self.will_settle() => return Duration::ZERO,
            _ => room / 2 / 4u32.saturating_pow(left.saturating_sub(1)),
        };
        (jitter + reach).min(room / 2)
    }

    /// Plans a check for `pause` from now. The last one that the policy or the budget allows
    /// is kept for when absence counts, and so is this one if it `needs_absence`.
    fn plan_check(&mut self, now: Instant, pause: Duration, needs_absence: bool) -> Next {
        let (left, mut at) = (self.checks_left(), later(now, pause));
        let Some(Inquiry { settled_at, checks, .. }) = self.inquiry.as_deref() else {
            return self.stay_unknown(now);
        };
        let is_last = left == 1 || self.storm.budget.is_empty();
        if (is_last || needs_absence) && self.can_ask_at(*settled_at) {
            at = at.max(*settled_at);
        }
        let is_first = *checks == 0;
        // The first is worth trying however little time is left.
        let fits = if is_first { at < self.deadline } else { self.can_ask_at(at) };
        if left == 0 || !fits || !(is_first || self.spend_token()) {
            return self.stay_unknown(now);
        }
        self.wake = at;
        Next::Check(at - now)
    }

    /// No attempt so far was applied, or ever will be.
    fn clear(&mut self, now: Instant, driver: &mut impl Driver) -> Next {
        // A certain failure is worth more than a late attempt that could not be looked up.
        let may_go_on =
            self.can_ask() || self.attempts < 2 || self.terms.safety != Safety::StatusCheck;
        let Some(inquiry) = &mut self.inquiry else { return self.stay_unknown(now) };
        let Inquiry { how, last, stop, may_send, .. } = **inquiry;
        (inquiry.stage, inquiry.was_cleared, self.arrived) = (Stage::Attempts, true, false);
        if self.has_started_afresh() {
            self.age = Duration::ZERO;
        }
        match last {
            Some(last) if last.is_rejection => self.answered(),
            // A cancelled key never runs, and `never` is not overruled by a check.
            _ if !may_send || how == CheckKind::Guard || self.terms.safety == Safety::Never => {
                self.fail(now, stop)
            }
            _ if !may_go_on => self.fail(now, StopReason::MaxAttempts),
            Some(last) => self.retry(
                now,
                &Signal { hint: last.hint(now), ..last.signal },
                last.transient,
                driver,
            ),
            None => Next::Retry(Duration::ZERO),
        }
    }

    /// Ends a call whose write is now known not to have been applied.
    fn fail(&mut self, now: Instant, reason: StopReason) -> Next {
        self.arrived = false;
        match reason {
            _ if self.inquiry.as_ref().is_some_and(|inquiry| !inquiry.may_send) => {
                self.end(Outcome::Failed)
            }
            StopReason::UnknownResult => Next::End(self.give_up(now, StopReason::NotTransient)),
            reason => Next::End(self.give_up(now, reason)),
        }
    }

    fn stay_unknown(&mut self, now: Instant) -> Next {
        let stop = self.inquiry.as_ref().map(|inquiry| inquiry.stop);
        Next::End(self.give_up(now, stop.unwrap_or(StopReason::UnknownResult)))
    }
}
