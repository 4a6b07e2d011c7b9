//! Why an attempt brought no response.

use crate::{BoxError, Fault, TransportError, drive::Tried};

pub(crate) struct Failure {
    pub error: TransportError,
    /// The error as it came, whose text may hold a secret.
    pub cause: Option<BoxError>,
}

impl From<TransportError> for Failure {
    fn from(error: TransportError) -> Self {
        Self { error, cause: None }
    }
}

impl Failure {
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

    pub(super) fn into_tried(self, is_unsent: bool) -> Tried {
        let Self { error, cause } = self;
        let signal = if is_unsent { error.signal().not_applied() } else { error.signal() };
        Tried { signal, status: None, has_reply: false, error: Some(error), cause }
    }
}

/// Reads the errors of hyper-util's client, which reqwest is built on too.
#[cfg(any(feature = "hyper", feature = "reqwest"))]
pub(crate) mod hyper {
    use std::error::Error;

    use super::{Fault, TransportError};

    /// What kind of failure `error` is, and whether the request that it concerns provably was not
    /// processed. `is_connect` is the client's word that it got no connection.
    pub(crate) fn describe(
        error: &(dyn Error + 'static),
        is_connect: bool,
    ) -> (TransportError, bool) {
        // The outermost error is left out, as reqwest's holds the URL.
        let causes = || TransportError::causes(error).skip(1);
        if is_connect {
            // Neither the resolver's nor the TLS library's error type can be named from here. Their
            // words decide only the fault's name and whether it is transient, never safety.
            let says = |words| causes().map(ToString::to_string).find(|text| text.contains(words));
            let described = if let Some(ours) =
                causes().find_map(<dyn Error>::downcast_ref::<TransportError>)
            {
                ours.clone()
            } else if let Some(text) = says("certificate") {
                TransportError::new(Fault::Certificate).detail(text)
            } else {
                TransportError::caused_by(
                    if says("dns error").is_some() { Fault::Dns } else { Fault::Connect },
                    error,
                )
            };
            return (described, true);
        }
        // RFC 9113 section 8.7. h2 gives a GOAWAY only to streams above its last stream id.
        let is_refusal = |h2: &h2::Error| {
            h2.is_remote() && (h2.is_go_away() || h2.reason() == Some(h2::Reason::REFUSED_STREAM))
        };
        if causes().filter_map(<dyn Error>::downcast_ref).any(is_refusal) {
            return (TransportError::new(Fault::StreamRefused), true);
        }
        (TransportError::caused_by(Fault::ConnectionLost, error), false)
    }
}
