//! The first attempt of a call that needs no state machine unless that attempt fails.

use std::time::{Duration, Instant};

use http::StatusCode;
use stormless_core::call::AttemptPermit;

use super::{adapter::AttemptResult, clock::Clock};
use crate::{
    AttemptRecord, Outcome, Report, Signal, StopReason,
    observe::{Observer, Subject},
    report::{Details, History},
};

/// A first attempt that did not end its call. The retry loop goes on from it.
pub(crate) struct Unfinished {
    pub permit: AttemptPermit<'static>,
    pub began: Instant,
    pub result: Result<AttemptResult, StopReason>,
}

/// The report of a call whose first attempt, which `began` then, has brought a plain success.
#[inline(always)]
pub(crate) fn answered<C: Clock>(
    subject: &Subject<'_>,
    observer: &mut Observer<'_>,
    began: Instant,
    signal: Signal,
    status: Option<StatusCode>,
) -> Report {
    let elapsed = C::now() - began;
    let record = AttemptRecord {
        number: 1,
        signal,
        status,
        error: None,
        may_be_applied: true,
        started: Duration::ZERO,
        duration: elapsed,
        pause: None,
    };
    observer.attempted(&record, false, None);
    let details = if observer.identity.is_empty() {
        None
    } else {
        Some(Box::new(Details { identity: observer.take_identity(false), ..Details::default() }))
    };
    let report = Report {
        outcome: Outcome::Answered,
        stop: None,
        history: History::One(record),
        safety: subject.safety,
        elapsed,
        may_have_arrived: false,
        details,
    };
    observer.ended(&report, || Duration::ZERO);
    report
}
