//! The `tracing` events of a call. Nothing that a caller put in a request reaches them, except
//! its correlation id.

use std::time::Duration;

use stormless_core::routes::{Route, UNLISTED};

use crate::{AttemptRecord, Outcome, Report};

const TARGET: &str = "stormless";

/// The names under which a call is logged.
#[derive(Clone, Copy)]
pub(crate) struct Names<'a> {
    pub upstream: &'a str,
    pub endpoint: &'a str,
}

impl<'a> Names<'a> {
    /// An unlisted endpoint's path is left out, as paths can hold secrets too.
    pub(crate) fn of(route: &Route<'a>) -> Self {
        Self {
            upstream: &route.site.name,
            endpoint: route.contract.name.as_deref().unwrap_or(UNLISTED),
        }
    }
}

fn millis(time: Duration) -> u64 {
    u64::try_from(time.as_millis()).unwrap_or(u64::MAX)
}

pub(crate) fn attempt_failed(
    names: Names<'_>,
    correlation_id: Option<&str>,
    attempt: &AttemptRecord,
    left: Duration,
) {
    let then = std::fmt::from_fn(|f| match attempt.pause {
        Some(pause) => write!(f, "; retrying in {} ms", millis(pause)),
        None => Ok(()),
    });
    tracing::info!(
        target: TARGET,
        attempt = attempt.number,
        signal = attempt.signal.label(),
        pause_ms = attempt.pause.map(millis),
        left_ms = millis(left),
        correlation_id,
        upstream = names.upstream,
        endpoint = names.endpoint,
        "attempt {} failed: {attempt}{then}",
        attempt.number,
    );
}

pub(crate) fn stopped(names: Names<'_>, report: &Report, left: Duration) {
    // An event's level has to be a constant.
    macro_rules! at_level {
        ($level:ident) => {
            tracing::$level!(
                target: TARGET,
                outcome = report.outcome().as_str(),
                stop = report.stop_reason().map(|stop| stop.as_str()),
                attempt = report.attempts().len(),
                signal = report.attempts().last().map(|last| last.signal.label()),
                left_ms = millis(left),
                retry_after_ms = report.retry_after().map(millis),
                correlation_id = report.correlation_id(),
                upstream = names.upstream,
                endpoint = names.endpoint,
                on_unknown = report.on_unknown(),
                "{report}",
            )
        };
    }
    if report.outcome() == Outcome::Unknown { at_level!(error) } else { at_level!(warn) }
}
