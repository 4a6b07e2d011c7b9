//! What the server does with one request.

use std::{net::SocketAddr, time::Duration};

use bytes::Bytes;
use http::{HeaderMap, HeaderName, HeaderValue, StatusCode};

use crate::hang_up::HangUp;

/// What the server does with one request. It reads the whole request first, unless
/// [`before_body`](Self::before_body) says otherwise.
///
/// # Panics
///
/// The methods panic on a status or a header that HTTP does not allow, which fails the test that
/// wrote it.
#[derive(Clone, Debug)]
#[must_use]
pub struct Step {
    pub(super) action: Action,
    pub(super) delay: Duration,
    pub(super) before_body: bool,
    pub(super) headers: HeaderMap,
    pub(super) body: Payload,
}

#[derive(Clone, Debug)]
pub(super) enum Action {
    Respond(StatusCode),
    Echo,
    Stall,
    RefuseStream,
    HangUp(HangUp),
    Upgrade,
    Tunnel(SocketAddr),
}

#[derive(Clone, Debug, Default)]
pub(super) struct Payload {
    pub chunks: Vec<Bytes>,
    pub gap: Duration,
    pub is_sized: bool,
    pub end: End,
    pub trailers: HeaderMap,
}

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub(super) enum End {
    #[default]
    Clean,
    Cut,
    Stall,
    Repeat,
}

impl Step {
    fn new(action: Action) -> Self {
        let body = Payload { is_sized: true, ..Payload::default() };
        Self { action, delay: Duration::ZERO, before_body: false, headers: HeaderMap::new(), body }
    }

    /// Responds with `status` and an empty body.
    pub fn status(status: u16) -> Self {
        Self::new(Action::Respond(StatusCode::from_u16(status).expect("a status has three digits")))
    }

    /// Responds with 200 at once, and streams the request's body and trailers back as they come. They
    /// are not kept.
    pub fn echo() -> Self {
        Self::new(Action::Echo)
    }

    /// Never responds.
    pub fn stall() -> Self {
        Self::new(Action::Stall)
    }

    /// Closes the connection without a response.
    pub fn close() -> Self {
        Self::raw(Bytes::new())
    }

    /// Resets the connection without a response.
    pub fn reset() -> Self {
        Self::new(Action::HangUp(HangUp::Reset))
    }

    /// Writes `bytes` straight to the socket, below any TLS, and closes it.
    pub fn raw(bytes: impl Into<Bytes>) -> Self {
        Self::new(Action::HangUp(HangUp::After(bytes.into())))
    }

    /// Resets an HTTP/2 stream with `REFUSED_STREAM`. Over HTTP/1.1 it closes the connection.
    pub fn refuse_stream() -> Self {
        Self::new(Action::RefuseStream)
    }

    /// Switches to the protocol that the request asks for, and then echoes every byte.
    pub fn upgrade() -> Self {
        Self::new(Action::Upgrade)
    }

    /// Grants a `CONNECT` request, and joins it to `to`, whatever host it named.
    pub fn tunnel(to: SocketAddr) -> Self {
        Self::new(Action::Tunnel(to))
    }

    /// Waits this long first.
    pub fn after(self, delay: Duration) -> Self {
        Self { delay, ..self }
    }

    /// Acts on the request's head alone, and leaves its body unread for half a second.
    pub fn before_body(self) -> Self {
        Self { before_body: true, ..self }
    }

    /// Adds a header line to the response.
    pub fn header(mut self, name: &str, value: impl AsRef<[u8]>) -> Self {
        append(&mut self.headers, name, value.as_ref());
        self
    }

    /// Adds a trailer to the response, which then has no stated length.
    pub fn trailer(mut self, name: &str, value: impl AsRef<[u8]>) -> Self {
        append(&mut self.body.trailers, name, value.as_ref());
        self.body.is_sized = false;
        self.header("trailer", name)
    }

    /// Gives the response a body of stated length.
    pub fn body(mut self, body: impl Into<Bytes>) -> Self {
        self.body.chunks = vec![body.into()];
        self
    }

    /// Gives the response a body that comes in `chunks`, `gap` apart. It has no stated length unless
    /// you add a `content-length` header.
    pub fn chunks(
        mut self,
        chunks: impl IntoIterator<Item = impl Into<Bytes>>,
        gap: Duration,
    ) -> Self {
        self.body.chunks = chunks.into_iter().map(Into::into).collect();
        (self.body.gap, self.body.is_sized) = (gap, false);
        self
    }

    /// Cuts the response after the body so far. A stated length is one byte more than that.
    pub fn then_cut(self) -> Self {
        self.end(End::Cut)
    }

    /// Goes silent after the body so far. A stated length is one byte more than that.
    pub fn then_stall(self) -> Self {
        self.end(End::Stall)
    }

    /// Repeats the body without end.
    pub fn endless(mut self) -> Self {
        self.body.is_sized = false;
        self.end(End::Repeat)
    }

    fn end(mut self, end: End) -> Self {
        self.body.end = end;
        self
    }
}

fn append(headers: &mut HeaderMap, name: &str, value: &[u8]) {
    let name: HeaderName = name.parse().expect("a header's name is a token");
    headers
        .append(name, HeaderValue::from_bytes(value).expect("a header has no control characters"));
}
