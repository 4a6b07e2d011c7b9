//! The one retry loop. Every face runs it; the core makes each of its decisions.

use std::{
    borrow::Cow,
    time::{Duration, Instant, SystemTime},
};

use http::StatusCode;
use stormless_core::{
    KeyTerms,
    call::{Call, Driver, Next, Step, Turn},
    policy::Limits,
    routes::Route,
    storm::Storm,
    terms::Terms,
    time::later,
};

use crate::{
    AttemptRecord, BoxError, Error, Outcome, Overrides, Report, Safety, Signal, StopReason,
    TransportError,
    clock::Clock,
    engine::Shared,
    events::{self, Names},
    report::{History, Identity},
};

/// How long a discarded response may take to be read. A healthy one is already here.
const DRAIN_TIME: Duration = Duration::from_millis(100);

/// What differs between the faces: how one attempt is made.
pub(crate) trait Face {
    type Clock: Clock;
    type Reply;

    /// Makes one attempt, and gives it up by `turn.until`.
    async fn attempt(&mut self, turn: Turn, now: Instant, call: &Call<'_>) -> Tried<Self::Reply>;

    /// Frees what `reply` holds on to, by `until`. It comes back if it is still whole.
    async fn set_aside(reply: Self::Reply, until: Instant) -> Option<Self::Reply>;

    /// Whether the request can still be sent whole.
    fn is_replayable(&self) -> bool;

    /// Takes the request back from the previous attempt, unless it has since become unreplayable.
    fn rewind(&mut self) -> bool;

    fn identity(&mut self) -> &mut Identity;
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

/// What applies to a call once its overrides are laid over its route.
pub(crate) struct Plan<'a> {
    pub engine: &'a Shared,
    pub route: Route<'a>,
    pub overrides: &'a Overrides,
    pub limits: Cow<'a, Limits>,
    pub key: Cow<'a, KeyTerms>,
}

impl<'a> Plan<'a> {
    pub(crate) fn new(engine: &'a Shared, mut route: Route<'a>, overrides: &'a Overrides) -> Self {
        let contract = route.contract;
        route.safety = overrides.safety.unwrap_or(route.safety);
        let limits = overrides.policy.as_ref().map(|layer| contract.limits.with(layer));
        let key =
            overrides.key_retention.map(|retention| contract.key.clone().retention(retention));
        Self {
            engine,
            route,
            overrides,
            limits: limits.map_or(Cow::Borrowed(&contract.limits), Cow::Owned),
            key: key.map_or(Cow::Borrowed(&contract.key), Cow::Owned),
        }
    }

    /// Gives up the protection of a key that will not reach the server as it should.
    pub(crate) fn distrust_key(&mut self) {
        if self.route.safety == Safety::Key {
            self.route.safety = Safety::Never;
        }
    }

    fn start<'c>(&'c self, storm: &'c Storm, now: Instant) -> Call<'c> {
        let Overrides { deadline_at, no_later_than, first_sent, .. } = *self.overrides;
        let deadline = deadline_at.unwrap_or_else(|| later(now, self.limits.deadline));
        let terms = Terms {
            safety: self.route.safety,
            key: &self.key,
            not_applied: self.route.not_applied,
            limits: &self.limits,
        };
        let mut call =
            Call::new(terms, storm, now, no_later_than.map_or(deadline, |at| at.min(deadline)));
        if let Some(first_sent) = first_sent {
            call.take_up(first_sent.elapsed().unwrap_or_default());
        }
        call
    }
}

/// A call that has ended.
pub(crate) struct Ended<R> {
    report: Report,
    reply: Option<R>,
    cause: Option<BoxError>,
}

impl<R> Ended<R> {
    /// `unknown` is always an error. So is having no reply.
    pub(crate) fn into_result<T>(
        self,
        present: impl FnOnce(R, Report) -> T,
    ) -> Result<T, Error<T>> {
        let Self { report, reply, cause } = self;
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
}

/// Runs one call to its end. Dropping the future ends the call, and nothing more is sent.
pub(crate) async fn drive<F: Face>(
    plan: &Plan<'_>,
    storm: &Storm,
    face: &mut F,
) -> Ended<F::Reply> {
    let names = Names::of(&plan.route);
    let started = F::Clock::now();
    let mut now = started;
    let mut call = plan.start(storm, now);
    let mut history = History::EMPTY;
    let (mut reply, mut cause) = (None, None);

    let ending = loop {
        let turn = match call.next(now) {
            Step::Send(turn) => turn,
            Step::End(ending) => break ending,
            Step::Wait(until) => {
                F::Clock::sleep_until(until).await;
                now = F::Clock::now();
                continue;
            }
        };
        let tried = face.attempt(turn, now, &call).await;
        let began = std::mem::replace(&mut now, F::Clock::now());
        let may_be_applied = call.may_be_applied(&tried.signal);
        let next = call.record(now, &tried.signal, &mut Asked(plan.engine, face));

        // An earlier response stands in for a missing one, but not across a new doubt: a 429 from
        // before it would tell the caller that nothing happened.
        let is_fresh = tried.reply.is_some();
        if is_fresh || call.in_doubt() != turn.in_doubt {
            reply = tried.reply;
        }
        cause = tried.cause;
        let (pause, ending) = match next {
            Next::Retry(pause) => (Some(pause), None),
            Next::End(ending) => (None, Some(ending)),
        };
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
        if ending.is_none_or(|ending| ending.stop.is_some()) {
            let left = call.deadline().saturating_duration_since(now);
            events::attempt_failed(names, face.identity().correlation_id(), &record, left);
        }
        history.push(record);
        if let Some(ending) = ending {
            break ending;
        }

        if let Some(discarded) = reply.take_if(|_| is_fresh) {
            let room = call.deadline().saturating_duration_since(now) / 2;
            reply = F::set_aside(discarded, now + DRAIN_TIME.min(room)).await;
        }
        now = F::Clock::now();
        if !face.rewind() {
            break call.give_up(now, StopReason::BodyNotReplayable);
        }
    };

    let is_unknown = ending.outcome == Outcome::Unknown;
    let report = Report {
        ending,
        history,
        identity: std::mem::take(face.identity()),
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
    if ending.stop.is_some() {
        events::stopped(names, &report, call.deadline().saturating_duration_since(now));
    }
    Ended { report, reply, cause }
}
