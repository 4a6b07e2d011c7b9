//! The ways in which an attempt can fail without a response.

use std::fmt;

/// How an attempt failed without a response.
///
/// A fault alone does not say whether the request arrived: a client that follows redirects can
/// fail to connect after its POST has run. See [`Signal::not_applied`](crate::Signal::not_applied).
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Fault {
    /// The host's name could not be resolved.
    Dns,
    /// No connection could be made.
    Connect,
    /// Connecting took too long.
    ConnectTimeout,
    /// The TLS handshake failed.
    Tls,
    /// The server's certificate is not valid, or the server refused ours. Not transient.
    Certificate,
    /// The HTTP/2 server turned the request away.
    StreamRefused,
    /// The attempt's time ran out.
    Timeout,
    /// The connection broke before the response came.
    ConnectionLost,
    /// The response's body broke off.
    ResponseCut,
    /// The attempt's time ran out while it waited for the caller's own request body.
    RequestStalled,
    /// The request could not be made, or its own body failed. Not transient.
    Request,
    /// Any other failure.
    Other,
}

impl Fault {
    /// The name used in reports, logs and metrics.
    pub const fn as_str(self) -> &'static str {
        match self {
            Self::Dns => "dns",
            Self::Connect => "connect",
            Self::ConnectTimeout => "connect-timeout",
            Self::Tls => "tls",
            Self::Certificate => "certificate",
            Self::StreamRefused => "stream-refused",
            Self::Timeout => "timeout",
            Self::ConnectionLost => "connection-lost",
            Self::ResponseCut => "response-cut",
            Self::RequestStalled => "request-stalled",
            Self::Request => "request",
            Self::Other => "other",
        }
    }

    pub(crate) const fn is_transient(self) -> bool {
        !matches!(self, Self::Certificate | Self::Request)
    }
}

impl fmt::Display for Fault {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Dns => "the host name did not resolve",
            Self::Connect => "could not connect",
            Self::ConnectTimeout => "connecting timed out",
            Self::Tls => "the TLS handshake failed",
            Self::Certificate => "a TLS certificate was not accepted",
            Self::StreamRefused => "the server refused the stream",
            Self::Timeout => "timed out",
            Self::ConnectionLost => "the connection was lost",
            Self::ResponseCut => "the response was cut short",
            Self::RequestStalled => "timed out waiting for the request body",
            Self::Request => "the request could not be sent",
            Self::Other => "the transport failed",
        })
    }
}
