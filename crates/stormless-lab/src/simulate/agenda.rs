//! Virtual time, and what is due when.

use std::{
    cmp::Reverse,
    collections::BinaryHeap,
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
    due: BinaryHeap<Reverse<(Time, Ticket)>>,
    issued: u32,
}

impl Agenda {
    pub fn add(&mut self, time: Time, slot: u32) -> Ticket {
        self.issued += 1;
        let ticket = Ticket { number: self.issued, slot };
        self.due.push(Reverse((time, ticket)));
        ticket
    }

    /// Takes the first ticket, if it is due before `time`.
    pub fn take_before(&mut self, time: Time) -> Option<(Time, Ticket)> {
        self.due.peek().filter(|Reverse((due, _))| *due < time)?;
        self.due.pop().map(|Reverse(first)| first)
    }

    pub fn issued(&self) -> u32 {
        self.issued
    }
}
