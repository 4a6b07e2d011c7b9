//! The in-flight limit, and its queue.

use std::{collections::BTreeMap, sync::Mutex, task::Waker};

use super::lock;

/// A limit on an upstream's attempts that are waiting for their answer.
///
/// Further calls wait for a turn, first come first served, in a queue of bounded length. A call
/// that finds the queue full, or whose deadline comes first, stops as `too-many-in-flight`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[must_use]
pub struct InFlightLimit {
    attempts: u32,
    queue: u32,
}

impl InFlightLimit {
    /// At most this many attempts at once (0 counts as 1), and as many calls again in the queue.
    pub fn new(attempts: u32) -> Self {
        Self { attempts: attempts.max(1), queue: attempts.max(1) }
    }

    /// The length of the queue, which may be 0.
    pub fn max_queued(self, calls: u32) -> Self {
        Self { queue: calls, ..self }
    }
}

/// A call's claim on a [`ConcurrencyLimiter`]: a turn, or a place in the queue for one.
#[derive(Debug)]
pub(crate) struct LimiterPermit(u64);

/// The state of an [`InFlightLimit`].
#[derive(Debug)]
pub struct ConcurrencyLimiter {
    limit: InFlightLimit,
    state: Mutex<State>,
}

/// A place that is not in the queue has a turn.
#[derive(Debug, Default)]
struct State {
    in_flight: u32,
    queue: BTreeMap<u64, Option<Waker>>,
    issued: u64,
}

impl ConcurrencyLimiter {
    pub(super) fn new(limit: InFlightLimit) -> Self {
        Self { limit, state: Mutex::default() }
    }

    /// The attempts in flight, and the calls in the queue.
    pub fn load(&self) -> (u32, usize) {
        let state = lock(&self.state);
        (state.in_flight, state.queue.len())
    }

    /// A place, unless the queue is full.
    pub(crate) fn enter(&self) -> Option<LimiterPermit> {
        let mut state = lock(&self.state);
        state.issued += 1;
        let number = state.issued;
        if state.in_flight < self.limit.attempts {
            state.in_flight += 1;
        } else if state.queue.len() < self.limit.queue as usize {
            state.queue.insert(number, None);
        } else {
            return None;
        }
        Some(LimiterPermit(number))
    }

    /// Whether `place` has its turn. If not, `waker` is woken when it does.
    pub(crate) fn has_turn(&self, place: &LimiterPermit, waker: Option<&Waker>) -> bool {
        let mut state = lock(&self.state);
        let Some(waiting) = state.queue.get_mut(&place.0) else { return true };
        if waker.is_some() {
            *waiting = waker.cloned();
        }
        false
    }

    /// Gives a place up. Its turn passes straight to the head of the queue, so none can jump it.
    pub(crate) fn leave(&self, place: LimiterPermit) {
        let mut state = lock(&self.state);
        if state.queue.remove(&place.0).is_some() {
            return;
        }
        let Some((_, next)) = state.queue.pop_first() else {
            state.in_flight -= 1;
            return;
        };
        drop(state);
        if let Some(waker) = next {
            waker.wake();
        }
    }
}
