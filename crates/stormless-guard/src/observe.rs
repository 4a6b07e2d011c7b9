//! The guard's metrics. Every label's value comes from a fixed list.

#![cfg_attr(not(feature = "metrics"), allow(unused_variables))]

use std::time::{Duration, SystemTime};

use crate::store::Supervisor;

pub(crate) const TARGET: &str = "stormless::guard";

/// Describes the metrics, and starts at zero those that are worth an alert.
pub(crate) fn describe() {
    #[cfg(feature = "metrics")]
    {
        use metrics::{Unit, counter, describe_counter, describe_gauge, describe_histogram};

        describe_counter!(
            "stormless_guard_requests_total",
            "Requests, by what the guard did with them"
        );
        describe_counter!(
            "stormless_guard_store_errors_total",
            "Operations of the key store that failed"
        );
        describe_histogram!(
            "stormless_guard_run_seconds",
            Unit::Seconds,
            "The time of a keyed request's run"
        );
        describe_gauge!("stormless_guard_queued", "Requests that wait for a turn");
        describe_gauge!(
            "stormless_guard_unknown_keys",
            "Keys in the store whose write may or may not have happened"
        );
        describe_gauge!(
            "stormless_guard_store_loss_timestamp_seconds",
            "When the key store may have lost keys, if that was within the retention; otherwise 0"
        );
        counter!("stormless_guard_requests_total", "result" => "unknown").increment(0);
        counter!("stormless_guard_requests_total", "result" => "key-unknown").increment(0);
        counter!("stormless_guard_store_errors_total").increment(0);
    }
}

pub(crate) fn request(result: &'static str) {
    #[cfg(feature = "metrics")]
    metrics::counter!("stormless_guard_requests_total", "result" => result).increment(1);
}

pub(crate) fn store_error() {
    #[cfg(feature = "metrics")]
    metrics::counter!("stormless_guard_store_errors_total").increment(1);
}

pub(crate) fn loss(time: Option<SystemTime>) {
    #[cfg(feature = "metrics")]
    metrics::gauge!("stormless_guard_store_loss_timestamp_seconds").set(
        time.and_then(|time| time.duration_since(SystemTime::UNIX_EPOCH).ok()).unwrap_or_default(),
    );
}

pub(crate) fn ran(time: Duration) {
    #[cfg(feature = "metrics")]
    metrics::histogram!("stormless_guard_run_seconds").record(time);
}

pub(crate) fn queued(change: f64) {
    #[cfg(feature = "metrics")]
    metrics::gauge!("stormless_guard_queued").increment(change);
}

/// Counts the store's unknown keys, those of guards that have died too.
pub(crate) async fn count_unknown(supervisor: &Supervisor) {
    #[cfg(feature = "metrics")]
    {
        /// An alert needs no more, and the count costs a look-up for each.
        const MOST: u32 = 1000;
        /// A redirect's follow-up comes within this time, if it comes at all.
        const FOLLOW_UP_TIME: Duration = Duration::from_secs(60);
        let count = || async {
            let mut unknown = 0;
            let visit = |entry: crate::keys::Entry| {
                let awaits_follow_up = entry.status.is_some_and(crate::redirect::asks_for_resend)
                    && entry.claimed_at.elapsed().unwrap_or_default() < FOLLOW_UP_TIME;
                unknown +=
                    u32::from(entry.state == crate::keys::KeyState::Unknown && !awaits_follow_up);
                unknown < MOST
            };
            crate::keys::list(supervisor.store(), true, visit).await.map(|()| unknown)
        };
        if let Ok(unknown) = supervisor.run_upkeep("count the unknown keys", count).await {
            metrics::gauge!("stormless_guard_unknown_keys").set(unknown);
        }
    }
}
