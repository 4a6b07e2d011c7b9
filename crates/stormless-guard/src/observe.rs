//! The guard's metrics. Every label's value comes from a fixed list.

#![cfg_attr(not(feature = "metrics"), allow(unused_variables))]

use std::time::{Duration, SystemTime};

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
        describe_gauge!("stormless_guard_queued", "Requests that wait under the in-flight limit");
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

#[cfg(feature = "metrics")]
pub(crate) fn unknown_keys(count: u32) {
    metrics::gauge!("stormless_guard_unknown_keys").set(count);
}
