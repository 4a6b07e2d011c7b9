//! What a store knows about records that it may have lost.

use std::time::{Duration, SystemTime};

/// How far back a store's records are complete. Both times are by the store's own clock.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct History {
    /// When the store began, if it may have taken the place of one that was emptied.
    pub began_at: Option<SystemTime>,
    /// The last time at which it may have lost records, as in a failover or a restore.
    pub lost_at: Option<SystemTime>,
}

impl History {
    /// A history with these fields.
    pub fn new(began_at: Option<SystemTime>, lost_at: Option<SystemTime>) -> Self {
        Self { began_at, lost_at }
    }

    /// Whether the store may lack the record of a write that was first sent at `time`.
    pub(crate) fn may_lack(&self, time: SystemTime) -> bool {
        self.began_at.max(self.lost_at).is_some_and(|complete_since| time <= complete_since)
    }

    /// When records were lost, if that was less than `retention` ago. All of them would have expired
    /// after that.
    pub(crate) fn recent_loss(&self, retention: Duration) -> Option<SystemTime> {
        self.lost_at.filter(|time| time.elapsed().unwrap_or_default() < retention)
    }
}
