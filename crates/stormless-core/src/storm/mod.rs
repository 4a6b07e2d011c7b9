//! Storm control: what all the calls to one upstream share. It only ever delays or refuses an
//! attempt, and never makes a write repeatable.

mod budget;

pub use budget::{Bucket, Budget};

/// How an upstream's storm control is set.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Settings {
    /// The retry budget.
    pub budget: Budget,
}

/// The state of one upstream's storm control.
#[derive(Debug)]
pub struct Storm {
    /// The retry budget.
    pub budget: Bucket,
}

impl Storm {
    /// The state before any call.
    pub fn new(settings: &Settings) -> Self {
        Self { budget: Bucket::new(settings.budget) }
    }

    /// Whether a new state would serve as well as this one.
    pub fn is_calm(&self) -> bool {
        self.budget.is_full()
    }
}
