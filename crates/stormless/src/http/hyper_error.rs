//! Reads the errors of hyper-util's client, which reqwest is built on too.

use std::error::Error;

use hyper_util::client::legacy;
use stormless_core::__private::TransportErrorInternals;

use crate::{Fault, TransportError};

/// What is known about a failed request.
pub(crate) struct Diagnosis {
    pub error: TransportError,
    /// Whether the server provably did not process it.
    pub is_unprocessed: bool,
}

impl Diagnosis {
    pub(crate) fn unprocessed(error: TransportError) -> Self {
        Self { error, is_unprocessed: true }
    }

    pub(crate) fn in_doubt(error: TransportError) -> Self {
        Self { error, is_unprocessed: false }
    }
}

/// Reads an `error` of hyper-util's client.
///
/// hyper reports a GOAWAY in three cases that look alike: the stream is above the GOAWAY's last
/// stream id, it was never opened, or its head has just been sent and may well be processed. In the
/// last case hyper drops the body without polling it. So a GOAWAY is proof only if the caller knows
/// that this was not that case, or that a head alone does nothing: `trusts_go_away`.
pub(crate) fn diagnose(error: &legacy::Error, trusts_go_away: bool) -> Diagnosis {
    let refused_certificate = TransportError::of_refused_certificate(error);
    if error.is_connect() {
        return Diagnosis::unprocessed(refused_certificate.unwrap_or_else(|| connecting(error)));
    }
    let lost = || TransportError::caused_by(Fault::ConnectionLost, error);
    // hyper-util adds the connection's details to every error after it has handed the request over,
    // and calls a request `Canceled` only if hyper has handed it back unsent.
    if error.connect_info().is_none() || error.to_string() == "client error (Canceled)" {
        return Diagnosis::unprocessed(refused_certificate.unwrap_or_else(lost));
    }
    // An error of the request's own body may hold one about any other connection.
    let cause = error.source().and_then(<dyn Error>::downcast_ref::<::hyper::Error>);
    let Some(cause) = cause.filter(|cause| !cause.is_user()) else {
        return Diagnosis::in_doubt(lost());
    };
    if let Some(refusal) = refused_certificate {
        return Diagnosis::unprocessed(refusal);
    }
    // RFC 9113, section 8.7.
    match cause.source().and_then(<dyn Error>::downcast_ref::<h2::Error>) {
        Some(h2) if h2.is_remote() && h2.is_go_away() && !trusts_go_away => {
            Diagnosis::in_doubt(TransportError::new(Fault::ConnectionLost).detail("HTTP/2 GOAWAY"))
        }
        Some(h2)
            if h2.is_remote()
                && (h2.is_go_away() || h2.reason() == Some(h2::Reason::REFUSED_STREAM)) =>
        {
            Diagnosis::unprocessed(TransportError::new(Fault::StreamRefused))
        }
        _ => Diagnosis::in_doubt(lost()),
    }
}

/// Describes a failure to connect.
///
/// Neither the resolver's nor the TLS library's error type can be named from here. Their words
/// decide only the fault's name and whether it is transient, never safety.
fn connecting(error: &legacy::Error) -> TransportError {
    let causes = || TransportError::causes(error);
    let says = |words| causes().map(ToString::to_string).find(|text| text.contains(words));
    if let Some(ours) = causes().find_map(<dyn Error>::downcast_ref::<TransportError>) {
        ours.clone()
    } else if let Some(text) = says("certificate") {
        TransportError::new(Fault::Certificate).detail(text)
    } else if says("dns error").is_some() {
        TransportError::caused_by(Fault::Dns, error)
    } else {
        TransportError::caused_by(Fault::Connect, error)
    }
}
