//! Whether a request that got no response may have been processed.

use http::Request;
use stormless_core::TransportError;

use super::{pool::BoxedBody, socket::CertificateRefusal};

/// Why a connection gave no response to a request.
pub(super) enum Failure {
    /// It had closed, and hands the request back untouched.
    Unsent(TransportError, Box<Request<BoxedBody>>),
    /// The server provably did not process the request.
    Unprocessed(TransportError),
    /// The server may have processed it.
    InDoubt(TransportError),
}

impl Failure {
    /// If the server refused our certificate, reports that instead, since it caused this failure.
    pub(super) fn or_refusal(self, refusal: Option<&CertificateRefusal>) -> Self {
        match refusal.and_then(|refusal| refusal.get()) {
            Some(refusal) => Self::Unprocessed(refusal.clone()),
            None => self,
        }
    }
}
