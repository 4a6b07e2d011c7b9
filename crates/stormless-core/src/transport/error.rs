//! The error of a failed attempt, in a form that is safe to log.

use std::{error::Error, fmt, io};

use crate::{Fault, Signal};

/// A failed attempt, as a transport describes it. Its text reaches logs, so it holds no URL,
/// header or body.
#[derive(Clone, Debug)]
pub struct TransportError {
    fault: Fault,
    permanent: bool,
    detail: Option<Box<str>>,
}

impl TransportError {
    /// A failure of this kind.
    pub fn new(fault: Fault) -> Self {
        Self { fault, permanent: false, detail: None }
    }

    /// Adds a few words on the cause. They must hold no secret.
    #[must_use]
    pub fn detail(self, detail: impl fmt::Display) -> Self {
        Self { detail: Some(detail.to_string().into()), ..self }
    }

    /// Marks the error as not transient: another attempt would fail in the same way.
    #[must_use]
    pub fn permanent(self) -> Self {
        Self { permanent: true, ..self }
    }

    /// The kind of failure.
    pub fn fault(&self) -> Fault {
        self.fault
    }
}

/// The methods of [`TransportError`] that only the stormless crates may use.
pub trait TransportErrorInternals: Sized {
    /// Describes a foreign error by the operating system's error in its chain. No other text is
    /// taken from it, as that may hold a URL.
    fn caused_by(fault: Fault, error: &(dyn Error + 'static)) -> Self;

    /// The server's refusal of the client's certificate, if `error` comes from a TLS alert that
    /// says so. RFC 8446 (section 6.2) defines these alerts as failures of the handshake, after
    /// which a server reads no request.
    ///
    /// The alert is recognised by rustls's words for it, as h2 passes on only an error's text.
    fn of_refused_certificate(error: &(dyn Error + 'static)) -> Option<Self>;

    /// `error` and its sources, with those that `io::Error::source` skips.
    fn causes<'a>(
        error: &'a (dyn Error + 'static),
    ) -> impl Iterator<Item = &'a (dyn Error + 'static)>;

    /// The signal for an attempt that failed with this error.
    fn signal(&self) -> Signal;
}

impl TransportErrorInternals for TransportError {
    fn caused_by(fault: Fault, error: &(dyn Error + 'static)) -> Self {
        let kinds = Self::causes(error).filter_map(|cause| cause.downcast_ref::<io::Error>());
        let telling =
            kinds.filter(|io| io.raw_os_error().is_some() || io.kind() != io::ErrorKind::Other);
        match telling.last() {
            Some(io) if io.raw_os_error().is_some() => Self::new(fault).detail(io),
            Some(io) => Self::new(fault).detail(io.kind()),
            None => Self::new(fault),
        }
    }

    fn of_refused_certificate(error: &(dyn Error + 'static)) -> Option<Self> {
        let text = Self::causes(error).last()?.to_string();
        let alert = text.strip_prefix("received fatal alert: ")?;
        let is_about_certificate = matches!(
            alert,
            "AccessDenied"
                | "BadCertificate"
                | "CertificateExpired"
                | "CertificateRequired"
                | "CertificateRevoked"
                | "CertificateUnknown"
                | "DecryptError"
                | "UnknownCA"
                | "UnsupportedCertificate"
        );
        if !is_about_certificate {
            return None;
        }
        Some(Self::new(Fault::Certificate).detail(format_args!(
            "the server refused ours ({alert}); check the client certificate"
        )))
    }

    fn causes<'a>(
        error: &'a (dyn Error + 'static),
    ) -> impl Iterator<Item = &'a (dyn Error + 'static)> {
        std::iter::successors(Some(error), |error| match error.downcast_ref::<io::Error>() {
            Some(io) => io.get_ref().map(|inner| inner as &(dyn Error + 'static)),
            None => (*error).source(),
        })
    }

    fn signal(&self) -> Signal {
        let signal = Signal::from_fault(self.fault);
        if self.permanent { signal.transient(false) } else { signal }
    }
}

impl fmt::Display for TransportError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &self.detail {
            Some(detail) => write!(f, "{}: {detail}", self.fault),
            None => self.fault.fmt(f),
        }
    }
}

impl Error for TransportError {}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_foreign_errors_text_is_left_out() {
        let foreign = io::Error::new(io::ErrorKind::ConnectionReset, "for url (/?token=hunter2)");
        let error = TransportError::caused_by(Fault::ConnectionLost, &foreign);
        assert_eq!(error.to_string(), "the connection was lost: connection reset");
    }
}
