//! How much time and how many attempts a call may use.

use std::{fmt, time::Duration};

use http::StatusCode;

use crate::{Jitter, control::backoff::Backoff, time::FOREVER};

/// Limits on a call's time and attempts.
///
/// A policy is a layer: what it leaves unset comes from the layer below. From the bottom up the
/// layers are the defaults, the configuration's policy, the upstream's, the endpoint's and the
/// call's own.
///
/// ```
/// # use stormless_core::Policy;
/// use std::time::Duration;
///
/// let policy = Policy::new().deadline(Duration::from_secs(3)).max_attempts(5);
/// ```
#[derive(Clone, Debug, Default, PartialEq)]
#[must_use]
pub struct Policy {
    pub(crate) deadline: Option<Duration>,
    pub(crate) attempt_timeout: Option<Duration>,
    pub(crate) connect_timeout: Option<Duration>,
    pub(crate) idle_timeout: Option<Duration>,
    pub(crate) min_attempt_time: Option<Duration>,
    pub(crate) wait_for_ready: Option<Duration>,
    pub(crate) max_attempts: Option<u32>,
    pub(crate) base: Option<Duration>,
    pub(crate) cap: Option<Duration>,
    pub(crate) jitter: Option<Jitter>,
    pub(crate) retry_on: Option<StatusSet>,
    pub(crate) replay_limit: Option<u64>,
    pub(crate) skips_pauses: bool,
}

impl Policy {
    /// A layer that changes nothing.
    pub fn new() -> Self {
        Self::default()
    }

    /// The time for the whole call: connecting, every attempt and every pause. For a streamed
    /// response it ends at the head. Default: 30 s.
    pub fn deadline(self, limit: Duration) -> Self {
        Self { deadline: Some(limit), ..self }
    }

    /// The time for one attempt. Default: all that remains of the deadline.
    pub fn attempt_timeout(self, limit: Duration) -> Self {
        Self { attempt_timeout: Some(limit), ..self }
    }

    /// The time for DNS, TCP and TLS together, in one attempt. Default: 3 s.
    pub fn connect_timeout(self, limit: Duration) -> Self {
        Self { connect_timeout: Some(limit), ..self }
    }

    /// The longest silence within a streamed response body. Default: 60 s.
    pub fn idle_timeout(self, limit: Duration) -> Self {
        Self { idle_timeout: Some(limit), ..self }
    }

    /// A pause that would leave less than this before the deadline ends the call at once.
    /// Default: 20 ms.
    pub fn min_attempt_time(self, time: Duration) -> Self {
        Self { min_attempt_time: Some(time), ..self }
    }

    /// How long a call may wait, within its deadline, for an upstream that refuses connections or
    /// whose name does not resolve. One call at a time tries to connect, and that costs no attempt
    /// and no token. Default: 0, which turns it off.
    pub fn wait_for_ready(self, limit: Duration) -> Self {
        Self { wait_for_ready: Some(limit), ..self }
    }

    /// The maximum number of attempts, including the first; 0 counts as 1. Default: 4.
    pub fn max_attempts(self, requests: u32) -> Self {
        Self { max_attempts: Some(requests), ..self }
    }

    /// The backoff before the first retry. It raises a lower layer's cap to match.
    /// Default: 100 ms.
    pub fn base(self, backoff: Duration) -> Self {
        Self { base: Some(backoff), ..self }
    }

    /// The longest backoff. A server's hint may ask for more. Default: 2 s.
    pub fn cap(self, backoff: Duration) -> Self {
        Self { cap: Some(backoff), ..self }
    }

    /// How a pause is drawn from the backoff. Default: [`Jitter::Full`].
    pub fn jitter(self, jitter: Jitter) -> Self {
        Self { jitter: Some(jitter), ..self }
    }

    /// The statuses that are transient; those outside 400 to 599 never are. Listing a status does
    /// not make a write safe to repeat. Default: 408, 429, 502 to 504, and 520 to 524.
    pub fn retry_on(self, statuses: impl IntoIterator<Item = u16>) -> Self {
        Self { retry_on: Some(statuses.into_iter().collect()), ..self }
    }

    /// The largest request body that is kept for another attempt, in bytes. Default: 1 MiB.
    pub fn replay_limit(self, bytes: u64) -> Self {
        Self { replay_limit: Some(bytes), ..self }
    }
}

/// A policy with every layer applied. The fields are described on [`Policy`].
#[derive(Clone, Copy, Debug, PartialEq)]
#[allow(missing_docs)]
pub struct ResolvedPolicy {
    pub deadline: Duration,
    /// Whether no layer has set `deadline`.
    pub is_deadline_default: bool,
    pub attempt_timeout: Option<Duration>,
    pub connect_timeout: Duration,
    pub idle_timeout: Duration,
    pub min_attempt_time: Duration,
    pub wait_for_ready: Duration,
    pub max_attempts: u32,
    pub backoff: Backoff,
    pub retry_on: StatusSet,
    pub replay_limit: u64,
    /// Whether a retry is made at once. It is still made only if its pause would have fitted.
    pub skips_pauses: bool,
}

impl Default for ResolvedPolicy {
    fn default() -> Self {
        Self {
            deadline: Duration::from_secs(30),
            is_deadline_default: true,
            attempt_timeout: None,
            connect_timeout: Duration::from_secs(3),
            idle_timeout: Duration::from_secs(60),
            min_attempt_time: Duration::from_millis(20),
            wait_for_ready: Duration::ZERO,
            max_attempts: 4,
            backoff: Backoff {
                base: Duration::from_millis(100),
                cap: Duration::from_secs(2),
                jitter: Jitter::Full,
            },
            retry_on: [408, 429, 502, 503, 504].into_iter().chain(520..=524).collect(),
            replay_limit: 1 << 20,
            skips_pauses: false,
        }
    }
}

impl ResolvedPolicy {
    /// These limits with `layer` on top.
    #[must_use]
    pub fn with(&self, layer: &Policy) -> Self {
        let pick = |over: Option<Duration>, under| over.map_or(under, |time| time.min(FOREVER));
        let base = pick(layer.base, self.backoff.base);
        let cap = pick(layer.cap, self.backoff.cap.max(base));
        Self {
            deadline: pick(layer.deadline, self.deadline),
            is_deadline_default: self.is_deadline_default && layer.deadline.is_none(),
            attempt_timeout: layer.attempt_timeout.or(self.attempt_timeout),
            connect_timeout: pick(layer.connect_timeout, self.connect_timeout),
            idle_timeout: pick(layer.idle_timeout, self.idle_timeout),
            min_attempt_time: pick(layer.min_attempt_time, self.min_attempt_time),
            wait_for_ready: pick(layer.wait_for_ready, self.wait_for_ready),
            max_attempts: layer.max_attempts.unwrap_or(self.max_attempts).max(1),
            backoff: Backoff {
                base: base.min(cap),
                cap,
                jitter: layer.jitter.unwrap_or(self.backoff.jitter),
            },
            retry_on: layer.retry_on.unwrap_or(self.retry_on),
            replay_limit: layer.replay_limit.unwrap_or(self.replay_limit),
            skips_pauses: layer.skips_pauses || self.skips_pauses,
        }
    }
}

/// A set of error statuses, 400 to 599.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub struct StatusSet([u64; 4]);

impl StatusSet {
    /// Whether `status` is in the set.
    pub fn contains(&self, status: StatusCode) -> bool {
        Self::bit(status.as_u16()).is_some_and(|(word, bit)| self.0[word] & bit != 0)
    }

    /// Its statuses, in order.
    pub fn iter(&self) -> impl Iterator<Item = u16> {
        (400..600)
            .filter(|code| Self::bit(*code).is_some_and(|(word, bit)| self.0[word] & bit != 0))
    }

    fn bit(status: u16) -> Option<(usize, u64)> {
        let index = usize::from(status.checked_sub(400).filter(|index| *index < 200)?);
        Some((index / 64, 1 << (index % 64)))
    }
}

impl FromIterator<u16> for StatusSet {
    fn from_iter<I: IntoIterator<Item = u16>>(statuses: I) -> Self {
        let mut set = Self::default();
        for (word, bit) in statuses.into_iter().filter_map(Self::bit) {
            set.0[word] |= bit;
        }
        set
    }
}

impl fmt::Debug for StatusSet {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_list().entries(self.iter()).finish()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_layer_changes_only_what_it_states() {
        let under = ResolvedPolicy::default().with(&Policy::new().max_attempts(7).retry_on([500]));
        let limits = under.with(&Policy::new().deadline(Duration::MAX));
        assert_eq!(
            limits,
            ResolvedPolicy { deadline: FOREVER, is_deadline_default: false, ..under }
        );
        assert_eq!(format!("{:?}", limits.retry_on), "[500]");
    }

    #[test]
    fn the_later_of_base_and_cap_wins() {
        let (short, long) = (Duration::from_millis(5), Duration::from_secs(5));
        let backoff = |layer| ResolvedPolicy::default().with(&layer).backoff;
        assert_eq!(backoff(Policy::new().base(long)).cap, long);
        assert_eq!(backoff(Policy::new().cap(short)).base, short);
    }

    #[test]
    fn only_error_statuses_enter_a_set() {
        let set: StatusSet = [0, 200, 399, 400, 599, 600, u16::MAX].into_iter().collect();
        assert_eq!(format!("{set:?}"), "[400, 599]");
    }
}
