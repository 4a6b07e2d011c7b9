//! The one retry loop. Every face runs it; the core makes each of its decisions.

use std::time::{Duration, Instant, SystemTime};

use http::StatusCode;
use stormless_core::{
    call::{Ask, Call, CheckResult, Driver, Found, Next, Step, Turn},
    control::UpstreamState,
};

use crate::{
    AttemptRecord, BoxError, CheckRecord, Error, Outcome, Report, Signal, StopReason,
    TransportError,
    clock::Clock,
    engine::Shared,
    observe::Observer,
    plan::Plan,
    report::{History, Identity},
};

/// How long a discarded response may take to be read. A healthy one is already here.
const DRAIN_TIME: Duration = Duration::from_millis(100);

/// What differs between the faces: how one attempt is made.
pub(crate) trait Face {
    type Clock: Clock;
    type Reply;

    /// Makes one attempt and gives it up by `turn.until`, or says why it must not be made.
    ///
    /// A reply is put in `slot`, in place of any earlier one. Replies are large, and handing one up
    /// through each `await` would cost more than all of a call's decisions.
    async fn attempt(
        &mut self,
        turn: Turn,
        now: Instant,
        call: &Call<'_>,
        slot: &mut Option<Self::Reply>,
    ) -> Result<Tried, StopReason>;

    /// Makes one status check, and gives it up by `ask.until`.
    async fn check(&mut self, ask: Ask, now: Instant) -> Checked<Self::Reply>;

    /// As [`Driver::scope`].
    fn scope(&self, with_endpoint: bool) -> u64;

    /// Frees what a discarded reply holds on to, by `until`. Returns whether it is still whole.
    async fn set_aside(&mut self, _reply: &mut Self::Reply, _until: Instant) -> bool {
        true
    }

    /// Readies the reply that the call gives up on, by `until`. Returns false if it is broken.
    async fn hand_back(&mut self, _reply: &mut Self::Reply, _until: Instant) -> bool {
        true
    }

    /// Whether the request can still be sent whole.
    fn is_replayable(&self) -> bool {
        true
    }

    /// Takes the request back from the previous attempt, unless it has since become unreplayable.
    fn rewind(&mut self) -> bool {
        true
    }
}

/// What one attempt brought.
pub(crate) struct Tried {
    pub signal: Signal,
    pub status: Option<StatusCode>,
    pub has_reply: bool,
    pub error: Option<TransportError>,
    /// The error as it came, whose text may hold a secret.
    pub cause: Option<BoxError>,
}

/// What one status check brought.
pub(crate) struct Checked<R> {
    pub seen: CheckResult,
    pub status: Option<StatusCode>,
    pub error: Option<TransportError>,
    /// What the caller gets if the call ends `applied`.
    pub confirmation: Option<Box<R>>,
}

impl<R> From<CheckResult> for Checked<R> {
    fn from(seen: CheckResult) -> Self {
        Self { seen, status: None, error: None, confirmation: None }
    }
}

/// A call that has ended.
#[doc(hidden)]
#[allow(missing_debug_implementations, missing_docs)]
pub struct Ended {
    pub report: Report,
    pub(crate) cause: Option<BoxError>,
}

impl Ended {
    /// `unknown` is always an error. So is having no response.
    pub(crate) fn into_result<B, T>(
        self,
        reply: Option<http::Response<B>>,
        present: impl FnOnce(http::Response<B>) -> T,
    ) -> Result<T, Error<T>> {
        let Self { report, cause } = self;
        let present = |mut response: http::Response<B>, report| {
            response.extensions_mut().insert::<Report>(report);
            present(response)
        };
        match reply {
            Some(reply) if report.outcome() != Outcome::Unknown => Ok(present(reply, report)),
            reply => {
                let response = reply.map(|reply| present(reply, report.clone()));
                Err(Error::new(report, response, cause))
            }
        }
    }
}

struct Asked<'a, F>(&'a Shared, &'a F);

impl<F: Face> Driver for Asked<'_, F> {
    fn random_unit(&mut self) -> f64 {
        self.0.random_unit()
    }

    fn is_replayable(&self) -> bool {
        self.1.is_replayable()
    }

    fn scope(&self, with_endpoint: bool) -> u64 {
        self.1.scope(with_endpoint)
    }
}

/// Runs one call to its end, and leaves its last reply in `reply`. Dropping the future ends the call,
/// and nothing more is sent.
pub(crate) async fn drive<F: Face>(
    plan: &Plan<'_>,
    storm: &UpstreamState,
    identity: &mut Identity,
    face: &mut F,
    reply: &mut Option<F::Reply>,
) -> Ended {
    // Declared first and so dropped last, when the call has left the in-flight limit.
    let mut observer;
    let mut now = F::Clock::now();
    let started = plan.began.unwrap_or(now);
    let mut call = plan.start(storm, started);
    if identity.refusal.is_some() {
        call.give_up(now, plan.refusal_stop);
    }
    observer = Observer::new(plan, storm, identity, call.in_doubt());
    let deadline = call.deadline();
    let left = |now| deadline.saturating_duration_since(now);
    let (mut history, mut cause) = (History::EMPTY, None);
    let (mut checks, mut confirmation, mut is_reply_a_success) = (Vec::new(), None, false);

    let ending = loop {
        let step = call.next(now, &mut Asked(plan.engine, face));
        let turn = match step {
            Step::Send(turn) => turn,
            Step::End(ending) => break ending,
            Step::Check(ask) => {
                observer.queued();
                // Boxed, so that the calls which make no check carry no room for one.
                let checked = Box::pin(face.check(ask, now)).await;
                let began = std::mem::replace(&mut now, F::Clock::now());
                call.record_check(now, &checked.seen, &mut Asked(plan.engine, face));
                let Checked { seen: CheckResult { found, .. }, status, error, .. } = checked;
                let record = CheckRecord {
                    found,
                    status,
                    error,
                    started: began - started,
                    duration: now - began,
                };
                observer.checked(ask.number, &record, call.in_doubt(), left(now));
                checks.push(record);
                confirmation = checked.confirmation.filter(|_| found == Found::Applied);
                continue;
            }
            Step::Wait(until) | Step::Hold(until) | Step::Queue(until) => {
                match step {
                    Step::Hold(_) => observer.held(until - now, left(now)),
                    Step::Queue(_) => observer.queued(),
                    _ => {}
                }
                let is_queued = matches!(step, Step::Queue(_));
                F::Clock::wait(until, |waker| is_queued && call.has_turn(waker)).await;
                now = F::Clock::now();
                continue;
            }
        };

        observer.sending();
        let tried = face.attempt(turn, now, &call, reply).await;
        let began = std::mem::replace(&mut now, F::Clock::now());
        let tried = match tried {
            Ok(tried) => tried,
            Err(reason) => {
                call.stop(now, reason);
                continue;
            }
        };
        let may_be_applied = call.may_be_applied(&tried.signal);
        let is_final = call.is_final(&tried.signal);
        let (pause, ending) = match call.record(now, &tried.signal, &mut Asked(plan.engine, face)) {
            Next::Retry(pause) => (Some(pause), None),
            Next::Check(_) => (None, None),
            Next::End(ending) => (None, Some(ending)),
        };
        let is_answered = ending.is_some_and(|ending| ending.outcome == Outcome::Answered);
        let record = AttemptRecord {
            number: turn.number,
            signal: tried.signal,
            status: tried.status,
            error: tried.error,
            may_be_applied,
            started: began - started,
            duration: now - began,
            pause,
        };
        observer.attempted(&record, call.in_doubt(), (!is_answered).then(|| left(now)));
        history.push(record);
        cause = tried.cause;
        if !is_answered {
            is_reply_a_success |= tried.status.is_some_and(|status| status.as_u16() < 400);
            let is_kept = match reply.as_mut().filter(|_| tried.has_reply) {
                Some(last) if ending.is_some() => face.hand_back(last, turn.until).await,
                // Only the doubt keeps this from being the call's answer, and a status check may yet
                // clear that. So it is kept as it is, however slow or large its body.
                Some(_) if is_final => true,
                Some(discarded) => {
                    face.set_aside(discarded, now + DRAIN_TIME.min(left(now) / 2)).await
                }
                // An earlier response stands in for a missing one, unless this attempt may have been
                // the write: a 429 from before it would tell the caller that nothing happened.
                None => !(may_be_applied && call.in_doubt()),
            };
            reply.take_if(|_| !is_kept);
            now = F::Clock::now();
        }
        match ending {
            Some(ending) => break ending,
            None if face.rewind() => {}
            None if pause.is_some() => _ = call.stop(now, StopReason::BodyNotReplayable),
            None => {}
        }
    };

    match ending.outcome {
        Outcome::Applied => *reply = confirmation.map(|boxed| *boxed),
        // A check has shown that what looked like a success was none.
        Outcome::Failed if is_reply_a_success && !checks.is_empty() => *reply = None,
        _ => {}
    }
    let taken_up = plan.overrides.first_sent.filter(|_| !call.has_started_afresh());
    let is_unknown = ending.outcome == Outcome::Unknown;
    let identity = observer.take_identity(ending.stop.is_some());
    let stamped = identity.stamped;
    let report = Report {
        ending,
        history,
        checks,
        identity,
        safety: plan.route.safety,
        first_sent: is_unknown
            .then(|| taken_up.or(stamped).or_else(|| SystemTime::now().checked_sub(now - started)))
            .flatten(),
        elapsed: now - started,
        may_have_arrived: call.may_have_arrived(),
        on_unknown: plan.route.contract.on_unknown.as_ref().filter(|_| is_unknown).cloned(),
    };
    observer.ended(&report, || left(now));
    Ended { report, cause }
}
