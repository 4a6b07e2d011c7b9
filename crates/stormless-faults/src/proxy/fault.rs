//! What the proxy does to one request.

use std::time::Duration;

use http::StatusCode;

/// What a [`Proxy`](crate::Proxy) does to one request.
///
/// It parses from, and displays as, the words of `stormless faults --script`:
///
/// ```
/// use std::time::Duration;
/// use stormless_faults::Fault;
///
/// let fault = Fault::status(503).after_service().retry_after(Duration::from_secs(2));
/// assert_eq!("503:after:retry-after=2s".parse(), Ok(fault));
/// ```
#[derive(Clone, Debug, PartialEq, Eq)]
#[must_use]
pub struct Fault {
    pub(super) kind: Kind,
    /// Whether the service gets the request.
    pub(super) delivers: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Kind {
    Pass,
    Status(StatusCode, Option<Hint>),
    Refuse(Duration),
    Stall,
    StallFor(Duration),
    Drop,
    Reset,
    Cut,
    Delay(Duration),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Hint {
    Seconds(Duration),
    Date(Duration),
}

impl Fault {
    pub(super) fn new(kind: Kind) -> Self {
        Self { kind, delivers: !matches!(kind, Kind::Status(..) | Kind::Refuse(_)) }
    }

    /// No fault: the request and its response pass.
    pub fn pass() -> Self {
        Self::new(Kind::Pass)
    }

    /// Responds with `status`. The service does not get the request, unless you add
    /// [`after_service`](Self::after_service).
    ///
    /// # Panics
    ///
    /// If the status is not from 200 to 999.
    pub fn status(status: u16) -> Self {
        let status = StatusCode::from_u16(status).ok().filter(|status| !status.is_informational());
        Self::new(Kind::Status(status.expect("a final status is from 200 to 999"), None))
    }

    /// Closes the port and the idle connections for `time`. The refusal starts when the previous
    /// request ends, or when the proxy starts.
    ///
    /// It lasts for a time and not for a number of requests, because the system refuses a
    /// connection without telling the proxy.
    pub fn refuse(time: Duration) -> Self {
        Self::new(Kind::Refuse(time))
    }

    /// The service runs, and its response never comes.
    pub fn stall() -> Self {
        Self::new(Kind::Stall)
    }

    /// The service runs, and its response is held for this long.
    pub fn stall_for(time: Duration) -> Self {
        Self::new(Kind::StallFor(time))
    }

    /// The service runs, and the connection closes without a response.
    pub fn drop_answer() -> Self {
        Self::new(Kind::Drop)
    }

    /// The service runs, and the connection is reset without a response.
    pub fn reset() -> Self {
        Self::new(Kind::Reset)
    }

    /// The service runs, and its response is cut in the middle of the body. A response with no body is
    /// dropped.
    pub fn cut_body() -> Self {
        Self::new(Kind::Cut)
    }

    /// The service gets the request this much later, even if the client has left by then.
    pub fn delay(time: Duration) -> Self {
        Self::new(Kind::Delay(time))
    }

    /// Gives a [`status`](Self::status) a `Retry-After` in seconds, rounded up.
    pub fn retry_after(self, wait: Duration) -> Self {
        self.hint(Hint::Seconds(wait))
    }

    /// Gives a [`status`](Self::status) a `Retry-After` with the date that is this far ahead,
    /// rounded up to a second.
    pub fn retry_after_date(self, wait: Duration) -> Self {
        self.hint(Hint::Date(wait))
    }

    /// Lets the service run before a [`status`](Self::status) replaces its response.
    pub fn after_service(self) -> Self {
        Self { delivers: self.delivers || self.can_be_before_or_after(), ..self }
    }

    /// Keeps the request from the service, in a [`stall`](Self::stall), a
    /// [`drop_answer`](Self::drop_answer) or a [`reset`](Self::reset).
    pub fn before_service(self) -> Self {
        Self { delivers: self.delivers && !self.can_be_before_or_after(), ..self }
    }

    /// Whether the user can choose if this fault happens before or after the service runs.
    pub(super) fn can_be_before_or_after(&self) -> bool {
        matches!(self.kind, Kind::Status(..) | Kind::Stall | Kind::Drop | Kind::Reset)
    }

    fn hint(self, hint: Hint) -> Self {
        match self.kind {
            Kind::Status(status, _) => Self { kind: Kind::Status(status, Some(hint)), ..self },
            _ => self,
        }
    }
}
