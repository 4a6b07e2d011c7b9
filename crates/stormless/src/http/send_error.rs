//! Why an attempt brought no response.

use stormless_core::__private::TransportErrorInternals;

use crate::{BoxError, Fault, TransportError, driver::adapter::AttemptResult};

pub(crate) struct SendError {
    pub error: TransportError,
    /// The error as it came, whose text may hold a secret.
    pub cause: Option<BoxError>,
}

impl From<TransportError> for SendError {
    fn from(error: TransportError) -> Self {
        Self { error, cause: None }
    }
}

impl SendError {
    /// Describes an error that came from the client.
    pub(crate) fn of_client(cause: BoxError) -> Self {
        let described =
            TransportError::causes(&*cause).find_map(|error| error.downcast_ref().cloned());
        let error = described.unwrap_or_else(|| TransportError::caused_by(Fault::Other, &*cause));
        Self { error, cause: Some(cause) }
    }

    /// The client failed before it could take a request.
    pub(super) fn of_unready(cause: BoxError) -> Self {
        Self {
            error: TransportError::caused_by(Fault::Other, &*cause).permanent(),
            cause: Some(cause),
        }
    }

    /// A failure of the caller's own making.
    pub(super) fn of_request(detail: &str, cause: BoxError) -> Self {
        Self { error: TransportError::new(Fault::Request).detail(detail), cause: Some(cause) }
    }

    /// `is_unsent` must be proved, since it lets any write be sent again.
    pub(super) fn into_result(self, is_unsent: bool) -> AttemptResult {
        let Self { error, cause } = self;
        let signal = if is_unsent { error.signal().not_applied() } else { error.signal() };
        AttemptResult {
            signal,
            status: None,
            has_response: false,
            error: Some(Box::new(error)),
            cause,
        }
    }
}
