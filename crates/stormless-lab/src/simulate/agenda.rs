//! Virtual time, and what is due when.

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

/// Translates for the core, which counts in instants. Nothing depends on the origin.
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

/// A call's claim to be woken. Only its latest counts.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Ticket {
    number: u32,
    pub slot: u32,
}

/// The tickets by their time, and within one instant in the order of their issue.
#[derive(Default)]
pub(super) struct Agenda {
    /// Those that came in order, as the timeouts of a storm do. They need no sorting.
    ordered: VecDeque<(Time, Ticket)>,
    others: BinaryHeap<Reverse<(Time, Ticket)>>,
    issued: u32,
}

impl Agenda {
    pub fn add(&mut self, time: Time, slot: u32) -> Ticket {
        self.issued += 1;
        let ticket = Ticket { number: self.issued, slot };
        if self.ordered.back().is_none_or(|(last, _)| *last <= time) {
            self.ordered.push_back((time, ticket));
        } else {
            self.others.push(Reverse((time, ticket)));
        }
        ticket
    }

    /// Takes the first ticket, if it is due before `time`.
    pub fn take_before(&mut self, time: Time) -> Option<(Time, Ticket)> {
        // The last of the ordered tickets is the last of all.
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
