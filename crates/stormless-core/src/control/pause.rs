//! Shared pauses: one call's 429 holds back the others under the same limit.

use std::{
    collections::BTreeMap,
    str::FromStr,
    sync::{
        Mutex,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
    time::{Duration, Instant},
};

use super::lock;
use crate::{ConfigError, config::error::one_of};

/// However long a hint is, it holds *other* calls back for no longer than this.
pub const MAX_SHARED_PAUSE: Duration = Duration::from_secs(60);
/// The scopes that can be paused at once, in one upstream.
const MAX_SCOPES: usize = 4096;

/// Which other calls are held back by the hint on a 429. Calls with other credentials never are,
/// so one tenant's limit does not stall another.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum SharedPause {
    /// Those to the same endpoint. Where there is no contract, that is the same method and path.
    #[default]
    Endpoint,
    /// Those to any endpoint of the upstream.
    Upstream,
    /// None.
    Off,
}

impl FromStr for SharedPause {
    type Err = ConfigError;

    fn from_str(text: &str) -> Result<Self, ConfigError> {
        if text == "true" {
            return Ok(Self::default());
        }
        one_of(text, &[Self::Endpoint, Self::Upstream, Self::Off], |scope| match scope {
            Self::Endpoint => "endpoint",
            Self::Upstream => "upstream",
            Self::Off => "false",
        })
    }
}

/// A running pause.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Pause {
    pub until: Instant,
    /// Its whole length, which sets how widely the calls that it held are spread.
    pub length: Duration,
}

/// The pauses that are running, by the hash of their scope.
#[derive(Debug)]
pub struct Pauses {
    sharing: SharedPause,
    /// Lets calls pass without a lock or a hash while nothing is paused.
    is_in_use: AtomicBool,
    table: Mutex<Table>,
}

#[derive(Debug, Default)]
struct Table {
    scopes: BTreeMap<u64, Pause>,
    last_end: Option<Instant>,
}

impl Pauses {
    pub(super) fn new(sharing: SharedPause) -> Self {
        Self { sharing, is_in_use: AtomicBool::new(false), table: Mutex::default() }
    }

    /// Pauses a scope, unless it is already paused for longer. `scope` is told whether the
    /// endpoint counts.
    pub(crate) fn start(&self, now: Instant, hint: Duration, scope: impl FnOnce(bool) -> u64) {
        if self.sharing == SharedPause::Off {
            return;
        }
        let (scope, length) =
            (scope(self.sharing == SharedPause::Endpoint), hint.min(MAX_SHARED_PAUSE));
        let pause = Pause { until: now + length, length };
        let mut table = lock(&self.table);
        table.last_end = table.last_end.max(Some(pause.until));
        let kept = table.scopes.entry(scope).or_insert(pause);
        if kept.until < pause.until {
            *kept = pause;
        }
        if table.scopes.len() > MAX_SCOPES {
            // The quarter that ends soonest goes at once, so that a flood pays for this only rarely.
            let mut ends: Vec<_> =
                table.scopes.iter().map(|(scope, pause)| (pause.until, *scope)).collect();
            let (_, &mut cut, _) = ends.select_nth_unstable(MAX_SCOPES / 4);
            table.scopes.retain(|scope, pause| (pause.until, *scope) > cut);
        }
        self.is_in_use.store(true, Relaxed);
    }

    /// The pause that a scope is under at `now`.
    pub(crate) fn active(&self, now: Instant, scope: impl FnOnce(bool) -> u64) -> Option<Pause> {
        if self.are_over(now) {
            return None;
        }
        let scope = scope(self.sharing == SharedPause::Endpoint);
        lock(&self.table).scopes.get(&scope).copied().filter(|pause| pause.until > now)
    }

    #[inline]
    pub(crate) fn are_over(&self, now: Instant) -> bool {
        !self.is_in_use.load(Relaxed) || self.clear_if_over(now)
    }

    fn clear_if_over(&self, now: Instant) -> bool {
        let mut table = lock(&self.table);
        let are_over = table.last_end.is_none_or(|end| end <= now);
        if are_over {
            *table = Table::default();
            self.is_in_use.store(false, Relaxed);
        }
        are_over
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    #[expect(clippy::disallowed_methods, reason = "a virtual clock needs some origin")]
    fn the_table_is_bounded_keeps_the_longest_pauses_and_empties() {
        let (pauses, now) = (Pauses::new(SharedPause::Endpoint), Instant::now());
        pauses.start(now, Duration::from_secs(50), |_| 0);
        for scope in 1..20_000 {
            pauses.start(now, Duration::from_secs(5), |_| scope);
            assert!(lock(&pauses.table).scopes.len() <= MAX_SCOPES);
        }
        assert!(pauses.active(now + Duration::from_secs(49), |_| 0).is_some());
        assert!(pauses.active(now + Duration::from_secs(50), |_| 0).is_none());
        assert!(lock(&pauses.table).scopes.is_empty());
    }
}
