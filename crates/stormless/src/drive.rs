//! The one retry loop. Every face runs it; the core makes each of its decisions.

use std::time::{Duration, Instant, SystemTime};

use http::StatusCode;
use stormless_core::{
    call::{Call, Driver, Next, Step, Turn},
    storm::Storm,
};

use crate::{
    AttemptRecord, BoxError, Error, Outcome, Report, Signal, StopReason, TransportError,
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
    async fn attempt(
        &mut self,
        turn: Turn,
        now: Instant,
        call: &Call<'_>,
    ) -> Result<Tried<Self::Reply>, StopReason>;

    /// As [`Driver::scope`].
    fn scope(&self, with_endpoint: bool) -> u64;

    /// Frees what a discarded reply holds on to, by `until`. It comes back if it is still whole.
    async fn set_aside(&mut self, reply: Self::Reply, _until: Instant) -> Option<Self::Reply> {
        Some(reply)
    }

    /// Readies the reply that the call gives up on, by `until`. It comes back unless it is broken.
    async fn hand_back(&mut self, reply: Self::Reply, _until: Instant) -> Option<Self::Reply> {
        Some(reply)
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
pub(crate) struct Tried<R> {
    pub signal: Signal,
    pub status: Option<StatusCode>,
    pub reply: Option<R>,
    pub error: Option<TransportError>,
    /// The error as it came, whose text may hold a secret.
    pub cause: Option<BoxError>,
}

/// A call that has ended.
pub(crate) struct Ended<R> {
    pub report: Report,
    pub reply: Option<R>,
    pub cause: Option<BoxError>,
}

impl<B> Ended<http::Response<B>> {
    /// `unknown` is always an error. So is having no response.
    pub(crate) fn into_result<T>(
        self,
        present: impl FnOnce(http::Response<B>) -> T,
    ) -> Result<T, Error<T>> {
        let Self { report, reply, cause } = self;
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

/// Runs one call to its end. Dropping the future ends the call, and nothing more is sent.
pub(crate) async fn drive<F: Face>(
    plan: &Plan<'_>,
    storm: &Storm,
    identity: Identity,
    face: &mut F,
) -> Ended<F::Reply> {
    // Declared first and so dropped last, when the call has left the in-flight limit.
    let mut observer;
    let started = F::Clock::now();
    let mut call = plan.start(storm, started);
    observer = Observer::new(plan, storm, identity, call.in_doubt());
    let deadline = call.deadline();
    let left = |now| deadline.saturating_duration_since(now);
    let (mut now, mut history, mut reply, mut cause) = (started, History::EMPTY, None, None);

    let ending = loop {
        let step = call.next(now, &mut Asked(plan.engine, face));
        let turn = match step {
            Step::Send(turn) => turn,
            Step::End(ending) => break ending,
            Step::Wait(until) | Step::Hold(until) | Step::Queue(until) => {
                match step {
                    Step::Hold(_) => observer.held(until - now, left(now)),
                    Step::Queue(_) => observer.queued(),
                    _ => {}
                }
                F::Clock::wait(until, |waker| {
                    matches!(step, Step::Queue(_)) && call.has_turn(waker)
                })
                .await;
                now = F::Clock::now();
                continue;
            }
        };

        observer.sending();
        let tried = face.attempt(turn, now, &call).await;
        let began = std::mem::replace(&mut now, F::Clock::now());
        let tried = match tried {
            Ok(tried) => tried,
            Err(reason) => break call.give_up(now, reason),
        };
        let may_be_applied = call.may_be_applied(&tried.signal);
        let (pause, ending) = match call.record(now, &tried.signal, &mut Asked(plan.engine, face)) {
            Next::Retry(pause) => (Some(pause), None),
            Next::End(ending) => (None, Some(ending)),
        };
        let is_answered = ending.is_some_and(|ending| ending.stop.is_none());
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
        if is_answered {
            reply = tried.reply;
        } else {
            reply = match tried.reply {
                Some(last) if ending.is_some() => face.hand_back(last, turn.until).await,
                Some(discarded) => {
                    face.set_aside(discarded, now + DRAIN_TIME.min(left(now) / 2)).await
                }
                // An earlier response stands in for a missing one, unless this attempt may have been
                // the write: a 429 from before it would tell the caller that nothing happened.
                None => reply.filter(|_| !(may_be_applied && call.in_doubt())),
            };
            now = F::Clock::now();
        }
        match ending {
            Some(ending) => break ending,
            None if face.rewind() => {}
            None => break call.give_up(now, StopReason::BodyNotReplayable),
        }
    };

    let is_unknown = ending.outcome == Outcome::Unknown;
    let mut report = Report {
        ending,
        history,
        identity: Identity::default(),
        safety: plan.route.safety,
        first_sent: is_unknown
            .then(|| {
                plan.overrides.first_sent.or_else(|| SystemTime::now().checked_sub(now - started))
            })
            .flatten(),
        elapsed: now - started,
        may_have_arrived: call.may_have_arrived(),
        on_unknown: plan.route.contract.on_unknown.as_ref().filter(|_| is_unknown).cloned(),
    };
    observer.ended(&mut report, || left(now));
    Ended { report, reply, cause }
}
