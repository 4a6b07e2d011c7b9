//! Says what kind of failure an error of hyper, h2 or rustls is.

use std::{error::Error, io};

use rustls::AlertDescription as Alert;
use stormless_core::{Fault, TransportError};

type Cause<'a> = &'a (dyn Error + 'static);

/// The alerts with which a server's handshake turns a client's certificate down.
const CERTIFICATE_ALERTS: [Alert; 7] = [
    Alert::BadCertificate,
    Alert::CertificateExpired,
    Alert::CertificateRequired,
    Alert::CertificateRevoked,
    Alert::CertificateUnknown,
    Alert::UnknownCA,
    Alert::UnsupportedCertificate,
];

fn find<T: Error + 'static>(error: Cause<'_>) -> Option<&T> {
    TransportError::causes(error).find_map(<dyn Error>::downcast_ref)
}

pub(super) fn connecting(error: Cause<'_>) -> TransportError {
    find(error).cloned().unwrap_or_else(|| TransportError::caused_by(Fault::Connect, error))
}

pub(super) fn tunnelling(error: Cause<'_>) -> TransportError {
    let innermost = TransportError::causes(error).last().unwrap_or(error);
    TransportError::new(Fault::Connect).detail(format_args!("through HTTPS_PROXY: {innermost}"))
}

pub(super) fn handshaking(error: &io::Error) -> TransportError {
    match find::<rustls::Error>(error) {
        None => TransportError::caused_by(Fault::Tls, error),
        Some(
            tls @ (rustls::Error::InvalidCertificate(_) | rustls::Error::NoCertificatesPresented),
        ) => TransportError::new(Fault::Certificate).detail(tls),
        Some(tls @ rustls::Error::AlertReceived(Alert::InternalError | Alert::CloseNotify)) => {
            TransportError::new(Fault::Tls).detail(tls)
        }
        Some(tls) => refused_certificate(error)
            .unwrap_or_else(|| TransportError::new(Fault::Tls).detail(tls).permanent()),
    }
}

/// The server's refusal of our certificate. In TLS 1.3 it arrives after our side of the handshake
/// has ended, as the first thing to be read.
fn refused_certificate(error: Cause<'_>) -> Option<TransportError> {
    // h2 passes an I/O error on as its text alone.
    let text = TransportError::causes(error).last()?.to_string();
    let alert = CERTIFICATE_ALERTS
        .into_iter()
        .find(|alert| rustls::Error::AlertReceived(*alert).to_string() == text)?;
    Some(
        TransportError::new(Fault::Certificate).detail(format_args!(
            "the server refused ours ({alert:?}); check the client certificate"
        )),
    )
}

/// Describes an error from a connection that had the request, and says whether the request
/// provably was not processed.
pub(super) fn sending(error: &hyper::Error, is_new_connection: bool) -> (TransportError, bool) {
    // RFC 9113 section 8.7. h2 gives a GOAWAY only to streams above its last stream id.
    if let Some(h2) = error.source().and_then(|source| source.downcast_ref::<h2::Error>())
        && h2.is_remote()
        && (h2.is_go_away() || h2.reason() == Some(h2::Reason::REFUSED_STREAM))
    {
        return (TransportError::new(Fault::StreamRefused), true);
    }
    if let Some(refusal) = refused_certificate(error) {
        return (refusal, is_new_connection);
    }
    let described = if error.is_parse_too_large() {
        TransportError::new(Fault::Other).detail("the answer's head is too large").permanent()
    } else if error.is_parse() {
        TransportError::new(Fault::Other).detail("the answer is not valid HTTP")
    } else if let Some(reason) = find::<h2::Error>(error).and_then(h2::Error::reason) {
        TransportError::new(Fault::ConnectionLost).detail(format_args!("HTTP/2 {reason:?}"))
    } else {
        TransportError::caused_by(Fault::ConnectionLost, error)
    };
    (described, false)
}
