//! What a transport can tell the engine about an attempt.

use std::{
    error::Error,
    fmt, io,
    sync::{
        Arc,
        atomic::{AtomicBool, AtomicU32, Ordering::SeqCst},
    },
    time::Duration,
};

use crate::{Fault, Key, Signal};

/// The request extension through which a transport proves that a request never left.
///
/// The engine puts one in every attempt. A transport that ignores it is still correct: every
/// failure of a write is then in doubt. A transport that takes part calls [`hold`](Self::hold)
/// when it receives the request, and [`release`](Self::release) **before** the first byte can
/// leave. That also lets the engine apply `connect_timeout`.
///
/// Sends are counted, so a layer in between that follows a redirect cannot pass its second
/// request's failure off as proof about the first.
#[derive(Clone, Debug)]
pub struct Probe(Arc<State>);

#[derive(Debug)]
struct State {
    purpose: Purpose,
    after_fault: bool,
    idle_timeout: Duration,
    /// Two flags, and above them the number of sends.
    delivery: AtomicU32,
    downloading: AtomicBool,
    redirected: AtomicBool,
    succeeded: AtomicBool,
    watches_body: AtomicBool,
    body_polled: AtomicBool,
}

/// What a request is sent for.
#[derive(Clone, Debug)]
pub enum Purpose {
    /// An attempt of a read.
    Read,
    /// An attempt of a write, with its key.
    Write(Option<Key>),
    /// A status check.
    Check,
}

const HELD: u32 = 1;
const REVOKED: u32 = 2;
const SEND: u32 = 4;

impl Probe {
    #[doc(hidden)]
    pub fn new(purpose: Purpose, after_fault: bool, idle_timeout: Duration) -> Self {
        let (delivery, downloading, redirected, succeeded) = Default::default();
        let (watches_body, body_polled) = Default::default();
        Self(Arc::new(State {
            purpose,
            after_fault,
            idle_timeout,
            delivery,
            downloading,
            redirected,
            succeeded,
            watches_body,
            body_polled,
        }))
    }

    /// For a request that did not come through an engine.
    #[doc(hidden)]
    pub fn unwatched() -> Self {
        Self::new(Purpose::Write(None), false, Duration::ZERO)
    }

    /// The transport has the request, and promises that nothing leaves without `release`.
    pub fn hold(&self) {
        self.0.delivery.fetch_or(HELD, SeqCst);
    }

    /// Asks for leave to send the request.
    ///
    /// # Errors
    ///
    /// The engine has already counted the attempt as unsent, so it must not be sent.
    pub fn release(&self) -> Result<(), TransportError> {
        let send = |state| (state & REVOKED == 0).then_some(state + SEND);
        match self.0.delivery.fetch_update(SeqCst, SeqCst, send) {
            Ok(_) => Ok(()),
            Err(_) => Err(TransportError::new(Fault::ConnectTimeout)),
        }
    }

    /// Takes back one `release`: the request provably was not processed, as when HTTP/2 refuses
    /// its stream. A GOAWAY error from hyper is no such proof by itself, since hyper can report it
    /// for a request that it has already sent.
    pub fn take_back(&self) {
        let _ = self.0.delivery.fetch_update(SeqCst, SeqCst, |state| state.checked_sub(SEND));
    }

    /// The request got a redirect. If some layer follows it, the answer that reaches the engine is
    /// then known not to be the request's own.
    pub fn note_redirect(&self) {
        self.0.redirected.store(true, SeqCst);
    }

    #[doc(hidden)]
    pub fn was_redirected(&self) -> bool {
        self.0.redirected.load(SeqCst)
    }

    /// Whether the request is provably unsent. If so, it stays that way: `release` now fails.
    #[doc(hidden)]
    pub fn revoke(&self) -> bool {
        let revoke = |state| (state & !REVOKED == HELD).then_some(HELD | REVOKED);
        self.0.delivery.fetch_update(SeqCst, SeqCst, revoke).is_ok()
    }

    /// Whether losing this request on a stale connection would put a write in doubt.
    #[doc(hidden)]
    pub fn is_write(&self) -> bool {
        matches!(self.0.purpose, Purpose::Write(_))
    }

    #[doc(hidden)]
    pub fn purpose(&self) -> &Purpose {
        &self.0.purpose
    }

    /// Whether the previous attempt got no answer, which makes pooled connections suspect.
    #[doc(hidden)]
    pub fn follows_fault(&self) -> bool {
        self.0.after_fault
    }

    /// The transport is about to get the request, and will want to know whether its body was polled.
    #[doc(hidden)]
    pub fn watch_body(&self) {
        self.0.body_polled.store(false, SeqCst);
        self.0.watches_body.store(true, SeqCst);
    }

    #[doc(hidden)]
    pub fn watches_body(&self) -> bool {
        self.0.watches_body.load(SeqCst)
    }

    #[doc(hidden)]
    pub fn note_body_polled(&self) {
        self.0.body_polled.store(true, SeqCst);
    }

    #[doc(hidden)]
    pub fn was_body_polled(&self) -> bool {
        self.0.body_polled.load(SeqCst)
    }

    /// The head of a success has arrived, and the transport holds it back while it reads the body.
    #[doc(hidden)]
    pub fn note_success(&self) {
        self.0.succeeded.store(true, SeqCst);
    }

    #[doc(hidden)]
    pub fn saw_success(&self) -> bool {
        self.0.succeeded.load(SeqCst)
    }

    /// The head has arrived, and the transport reads the body inside the attempt, under the idle
    /// limit that this returns. The attempt's time limit no longer applies.
    #[doc(hidden)]
    pub fn start_download(&self) -> Duration {
        self.0.downloading.store(true, SeqCst);
        self.0.idle_timeout
    }

    #[doc(hidden)]
    pub fn is_downloading(&self) -> bool {
        self.0.downloading.load(SeqCst)
    }
}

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

    /// Another attempt would fail in the same way.
    #[must_use]
    pub fn permanent(self) -> Self {
        Self { permanent: true, ..self }
    }

    /// The kind of failure.
    pub fn fault(&self) -> Fault {
        self.fault
    }

    /// Describes a foreign error by the operating system's error in its chain. No other text is
    /// taken from it, as that may hold a URL.
    #[doc(hidden)]
    pub fn caused_by(fault: Fault, error: &(dyn Error + 'static)) -> Self {
        let kinds = Self::causes(error).filter_map(|cause| cause.downcast_ref::<io::Error>());
        let telling =
            kinds.filter(|io| io.raw_os_error().is_some() || io.kind() != io::ErrorKind::Other);
        match telling.last() {
            Some(io) if io.raw_os_error().is_some() => Self::new(fault).detail(io),
            Some(io) => Self::new(fault).detail(io.kind()),
            None => Self::new(fault),
        }
    }

    /// The server's refusal of the client's certificate, if `error` comes from a TLS alert that
    /// says so. RFC 8446 (section 6.2) defines these alerts as failures of the handshake, after
    /// which a server reads no request.
    ///
    /// The alert is recognised by rustls's words for it, as h2 passes on only an error's text.
    #[doc(hidden)]
    pub fn of_refused_certificate(error: &(dyn Error + 'static)) -> Option<Self> {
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

    /// `error` and its sources, with those that `io::Error::source` skips.
    #[doc(hidden)]
    pub fn causes<'a>(
        error: &'a (dyn Error + 'static),
    ) -> impl Iterator<Item = &'a (dyn Error + 'static)> {
        std::iter::successors(Some(error), |error| match error.downcast_ref::<io::Error>() {
            Some(io) => io.get_ref().map(|inner| inner as &(dyn Error + 'static)),
            None => (*error).source(),
        })
    }

    #[doc(hidden)]
    pub fn signal(&self) -> Signal {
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
    fn a_transport_that_says_nothing_proves_nothing() {
        assert!(!Probe::unwatched().revoke());
    }

    #[test]
    fn a_second_hop_cannot_unsend_the_first() {
        let probe = Probe::unwatched();
        probe.hold();
        probe.release().unwrap();
        probe.hold();
        probe.release().unwrap();
        probe.take_back();
        assert!(!probe.revoke());
    }

    #[test]
    fn a_request_that_was_counted_as_unsent_cannot_leave() {
        let probe = Probe::unwatched();
        probe.hold();
        assert!(probe.revoke());
        assert!(probe.release().is_err());
    }

    #[test]
    fn a_foreign_errors_text_is_left_out() {
        let foreign = io::Error::new(io::ErrorKind::ConnectionReset, "for url (/?token=hunter2)");
        let error = TransportError::caused_by(Fault::ConnectionLost, &foreign);
        assert_eq!(error.to_string(), "the connection was lost: connection reset");
    }
}
