//! The server: one first-in-first-out queue, served at a fixed pace.
//!
//! Nothing that arrives later can change a request's fate, so that is worked out on arrival, and
//! the server needs no events of its own.

use std::{cmp::Reverse, collections::BinaryHeap, ops::Range};

use fastrand::Rng;
use http::StatusCode;
use stormless_core::{Fault, Signal};

use super::{
    Scenario,
    agenda::{Time, nanos},
    model::{Model, Service},
};

const SECOND: Time = 1_000_000_000;

pub(super) const TIMEOUT: Signal = Signal::from_fault(Fault::Timeout);

/// What becomes of one request.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Fate {
    /// It is turned away unrun, and its caller hears so at this time.
    Refused(Time, Signal),
    /// It runs, whether or not its caller is still there at this time.
    Run(Time, Signal),
    /// It leaves the queue with its caller.
    Dropped,
}

impl Fate {
    /// When it ends, and how, for a caller who waits `until`.
    pub fn heard_by(self, until: Time) -> (Time, Signal) {
        match self {
            Self::Refused(time, signal) | Self::Run(time, signal) if time < until => (time, signal),
            _ => (until, TIMEOUT),
        }
    }
}

pub(super) struct Server {
    service: Service,
    latency: Time,
    outage: Range<Time>,
    stall: Range<Time>,
    /// When the next request can start.
    free_at: Time,
    /// When the rate limit's bucket, which holds a second's worth, will be full again.
    full_at: Time,
    /// When each waiting request leaves the queue. It is kept only if the queue is bounded.
    waiting: BinaryHeap<Reverse<Time>>,
}

fn gap(rate: f64) -> Time {
    (SECOND as f64 / rate).round() as Time
}

impl Server {
    pub fn new(model: &Model, service: Service) -> Self {
        let fault = model.fault.as_ref().map_or(0..0, |time| nanos(time.start)..nanos(time.end));
        let (outage, stall) =
            if model.scenario == Scenario::Overload { (0..0, fault) } else { (fault, 0..0) };
        let latency = nanos(model.latency);
        Self { service, latency, outage, stall, free_at: 0, full_at: 0, waiting: BinaryHeap::new() }
    }

    /// Takes a request at `now`, whose caller will wait `until`.
    pub fn take(&mut self, now: Time, until: Time, rng: &mut Rng) -> Fate {
        let Service { capacity, retry_after, drops_expired, failure_rate, .. } = self.service;
        let (soon, unavailable) =
            (now + self.latency, Signal::from_status(StatusCode::SERVICE_UNAVAILABLE));
        let luck = rng.f64();
        if self.outage.contains(&now) || luck < failure_rate / 2.0 {
            return Fate::Refused(soon, unavailable);
        }
        if !self.is_within_rate_limit(now) {
            let throttled = Signal::from_status(StatusCode::TOO_MANY_REQUESTS);
            return Fate::Refused(soon, throttled.retry_after(retry_after));
        }
        let start = Some(self.free_at.max(now))
            .filter(|start| !self.stall.contains(start))
            .unwrap_or(self.stall.end);
        let expires = drops_expired && start >= until;
        if start > now && !self.enqueue(now, if expires { until } else { start }) {
            return Fate::Refused(soon, unavailable.retry_after(retry_after));
        }
        if expires {
            return Fate::Dropped;
        }
        self.free_at = start.saturating_add(gap(capacity));
        let signal = if luck < failure_rate {
            Signal::from_fault(Fault::ConnectionLost)
        } else {
            Signal::from_status(StatusCode::OK)
        };
        Fate::Run(start.saturating_add(self.latency), signal)
    }

    fn is_within_rate_limit(&mut self, now: Time) -> bool {
        let Some(gap) = self.service.rate_limit.map(gap) else { return true };
        let is_within = self.full_at <= now + SECOND.saturating_sub(gap);
        if is_within {
            self.full_at = self.full_at.max(now) + gap;
        }
        is_within
    }

    fn enqueue(&mut self, now: Time, leaves: Time) -> bool {
        let Some(room) = self.service.queue else { return true };
        while self.waiting.peek().is_some_and(|Reverse(left)| *left <= now) {
            self.waiting.pop();
        }
        let has_room = self.waiting.len() < room as usize;
        self.waiting.extend(has_room.then_some(Reverse(leaves)));
        has_room
    }
}

#[cfg(test)]
mod tests {
    use stormless_core::{__private::SignalInternals, config::policy::ResolvedPolicy};

    use super::*;
    use crate::simulate::Options;

    const MS: Time = SECOND / 1000;

    /// The fates of requests that arrive at `times`, in ms, and wait a second. Ten start a second.
    fn fates(scenario: Scenario, options: Options, times: &[Time]) -> String {
        let options = Options { rate: Some(1.0), capacity: Some(10.0), ..options };
        let model = Model::new(scenario, &options, &ResolvedPolicy::default()).unwrap();
        let (mut server, mut rng) =
            (Server::new(&model, model.service.unwrap()), Rng::with_seed(1));
        let fate = |time: &Time| match server.take(time * MS, time * MS + SECOND, &mut rng) {
            Fate::Refused(_, signal) if signal.hint().is_some() => {
                format!("{}+hint", signal.label())
            }
            Fate::Refused(_, signal) => signal.label().to_owned(),
            Fate::Run(end, _) => (end / MS).to_string(),
            Fate::Dropped => "dropped".to_owned(),
        };
        times.iter().map(fate).collect::<Vec<_>>().join(" ")
    }

    #[test]
    fn a_full_queue_refuses_until_there_is_room() {
        let options = Options { queue: Some(2), ..Options::default() };
        assert_eq!(
            fates(Scenario::Outage, options, &[0, 0, 0, 0, 100, 100]),
            "10 110 210 503+hint 310 503+hint"
        );
    }

    #[test]
    fn the_rate_limit_allows_a_seconds_worth_at_once() {
        let options = Options { rate_limit: Some(2.0), ..Options::default() };
        assert_eq!(
            fates(Scenario::Outage, options, &[0, 0, 0, 499, 500, 500]),
            "10 110 429+hint 429+hint 510 429+hint"
        );
    }

    #[test]
    fn an_outage_refuses_and_a_stall_queues() {
        let times = [9999, 10_000, 19_500, 20_000];
        assert_eq!(fates(Scenario::Outage, Options::default(), &times), "10009 503 503 20010");
        assert_eq!(
            fates(Scenario::Overload, Options::default(), &times),
            "10009 20010 20110 20210"
        );
    }

    #[test]
    fn dropped_work_takes_no_capacity_and_frees_its_place() {
        let options = Options { drop_expired: true, queue: Some(1), ..Options::default() };
        assert_eq!(
            fates(Scenario::Overload, options, &[10_000, 10_500, 11_000, 19_500]),
            "dropped 503+hint dropped 20010"
        );
    }
}
