//! Virtual time, and the queue of scheduled events.

use std::{
    cmp::Reverse,
    collections::{BinaryHeap, VecDeque},
    time::{Duration, Instant},
};

/// Nanoseconds since the start of a run.
pub(super) type Time = u64;

pub(super) fn nanos(time: Duration) -> Time {
    time.as_nanos().try_into().unwrap_or(Time::MAX)
}

/// Converts between virtual time and the `Instant`s that the core uses. No result depends on the
/// origin.
#[derive(Clone, Copy)]
pub(super) struct Clock(Instant);

impl Clock {
    pub fn new() -> Self {
        Self(Instant::now())
    }

    pub fn instant(self, time: Time) -> Instant {
        self.0 + Duration::from_nanos(time)
    }

    pub fn time(self, instant: Instant) -> Time {
        nanos(instant - self.0)
    }
}

/// Identifies a scheduled event. A call acts only on its latest event, so scheduling a new one
/// cancels the earlier one.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct EventId {
    number: u32,
    pub slot: u32,
}

/// Events in order of time, and at equal times in the order in which they were added.
#[derive(Default)]
pub(super) struct EventQueue {
    /// The events that were added in order of time, as most timeouts are. Keeping them out of the
    /// heap is faster.
    ordered: VecDeque<(Time, EventId)>,
    others: BinaryHeap<Reverse<(Time, EventId)>>,
    issued: u32,
}

impl EventQueue {
    pub fn add(&mut self, time: Time, slot: u32) -> EventId {
        self.issued += 1;
        let id = EventId { number: self.issued, slot };
        if self.ordered.back().is_none_or(|(last, _)| *last <= time) {
            self.ordered.push_back((time, id));
        } else {
            self.others.push(Reverse((time, id)));
        }
        id
    }

    /// Takes the earliest event, if it is due before `time`.
    pub fn take_before(&mut self, time: Time) -> Option<(Time, EventId)> {
        // An event goes to `others` only if it is before the last of `ordered`. So if `ordered` is
        // empty, the whole queue is.
        let first = self.ordered.front()?;
        match self.others.peek() {
            Some(Reverse(other)) if other < first => {
                if other.0 < time {
                    self.others.pop().map(|Reverse(other)| other)
                } else {
                    None
                }
            }
            _ => self.ordered.pop_front_if(|(due, _)| *due < time),
        }
    }

    pub fn issued(&self) -> u32 {
        self.issued
    }
}
