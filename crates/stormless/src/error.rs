//! The error of a call.

use std::{
    fmt,
    sync::{Mutex, PoisonError},
};

use stormless_core::__private::TransportErrorInternals;

use crate::{BoxError, Key, Outcome, Report};

/// A call that ended `unknown`, or that `failed` with no response to show. For an
/// [`Operation`](crate::Operation), also one whose last result is an `Err`.
///
/// `unknown` is an error even when there is a response, so that it cannot be mistaken for an
/// ordinary failure; the response, of type `R`, is inside. `Display` and `Debug` hold no URL,
/// header, key or body.
pub struct Error<R>(Box<Inner<R>>);

struct Inner<R> {
    report: ReportSource,
    /// Never locked. It makes the error `Sync` though a body may not be.
    response: Mutex<Option<R>>,
    cause: Option<BoxError>,
}

impl<R> Error<R> {
    pub(crate) fn new(report: Report, response: Option<R>, cause: Option<BoxError>) -> Self {
        Self(Box::new(Inner {
            report: ReportSource(report),
            response: Mutex::new(response),
            cause,
        }))
    }

    /// The report of the call.
    pub fn report(&self) -> &Report {
        &self.0.report.0
    }

    /// What is known about the call's effect.
    pub fn outcome(&self) -> Outcome {
        self.report().outcome()
    }

    /// Whether a write may have happened.
    pub fn is_unknown(&self) -> bool {
        self.outcome() == Outcome::Unknown
    }

    /// The write's key.
    pub fn key(&self) -> Option<&Key> {
        self.report().key()
    }

    /// The last response, whole and readable; or an operation's last result.
    pub fn into_response(self) -> Option<R> {
        self.into_parts().1
    }

    /// The report and the last response.
    pub fn into_parts(self) -> (Report, Option<R>) {
        let Inner { report, response, .. } = *self.0;
        (report.0, response.into_inner().unwrap_or_else(PoisonError::into_inner))
    }

    /// The error that the last attempt failed with, to downcast. It is not this error's `source`,
    /// because its text is not ours and may hold a secret.
    pub fn inner_error(&self) -> Option<&(dyn std::error::Error + Send + Sync + 'static)> {
        self.0.cause.as_deref()
    }
}

impl<R> fmt::Display for Error<R> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.report().fmt(f)
    }
}

impl<R> fmt::Debug for Error<R> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Error").field("report", self.report()).finish_non_exhaustive()
    }
}

impl<R> std::error::Error for Error<R> {
    fn source(&self) -> Option<&(dyn std::error::Error + 'static)> {
        Some(&self.0.report)
    }
}

/// The source of every [`Error`], which can be downcast without knowing `R`.
#[derive(Debug)]
struct ReportSource(Report);

impl fmt::Display for ReportSource {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "the outcome is `{}`", self.0.outcome())
    }
}

impl std::error::Error for ReportSource {}

impl Report {
    /// The report of the [`Error`] that is in `error`'s chain of sources. Use it where the type has
    /// been lost, as behind tower's `Buffer` or in `anyhow`.
    pub fn in_error<'a>(error: &'a (dyn std::error::Error + 'static)) -> Option<&'a Self> {
        crate::TransportError::causes(error)
            .find_map(|cause| cause.downcast_ref().map(|ReportSource(report)| report))
    }
}
