//! Turns an HTTP response, whole or cut short, into a [`Signal`].

use std::time::SystemTime;

use http::{HeaderMap, HeaderValue, StatusCode};

use super::{Fault, Signal, signal::Delivery};
use crate::http::{hint, wire};

/// Reads a response's head. `attempt_id` is what the request carried, and `now` reads the wall
/// clock, which a success does not need.
pub fn read_head(
    status: StatusCode,
    headers: &HeaderMap,
    attempt_id: Option<&HeaderValue>,
    now: impl FnOnce() -> SystemTime,
) -> Signal {
    let mut signal = Signal::from_status(status);
    if wire::has_member(headers, &wire::OUTCOME, "unknown") {
        signal = Signal { says_unknown: true, ..signal.in_doubt() };
    }
    if signal.is_success() {
        signal.replayed =
            signal.is_redirect() && wire::has_member(headers, &wire::REPLAYED, "true");
        return signal;
    }
    let echoed =
        |id: &HeaderValue| headers.get_all(wire::NOT_APPLIED).iter().any(|echo| echo == id);
    if signal.delivery.is_none() && attempt_id.is_some_and(echoed) {
        signal = signal.not_applied();
    }
    let advised = |advice| {
        [wire::SHOULD_RETRY, wire::STRIPE_SHOULD_RETRY]
            .iter()
            .any(|name| wire::has_member(headers, name, advice))
    };
    signal.forbids_retry = advised("false");
    signal.transient = (!signal.forbids_retry && advised("true")).then_some(true);
    signal.replayed = wire::has_member(headers, &wire::REPLAYED, "true");
    signal.hint = hint::read(headers, now());
    signal
}

/// The signal for a response whose head said `head` and whose body then failed with `fault`.
/// What the server said about retrying still holds.
pub fn cut_short(head: Signal, fault: Fault) -> Signal {
    Signal {
        hint: head.hint,
        forbids_retry: head.forbids_retry,
        says_unknown: head.says_unknown,
        saw_success_head: head.is_success(),
        ..Signal::from_fault(fault)
    }
}

/// The signal for a `fault` that a transport met after it had seen the head of a success.
pub fn after_success(fault: Signal) -> Signal {
    Signal { saw_success_head: true, ..fault }
}

/// Adjusts the signal of a write whose client may have followed a redirect, or is known to have
/// (`is_redirected`). The response may then belong to the second request, so it cannot prove that
/// the write was not applied.
pub fn possibly_redirected(signal: Signal, is_redirected: bool) -> Signal {
    match signal.delivery {
        _ if is_redirected && !signal.is_success() => signal.in_doubt(),
        Some(Delivery::NotApplied) => Signal { delivery: None, ..signal },
        _ => signal,
    }
}
