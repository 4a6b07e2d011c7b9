//! What a call over HTTP needs from the client below it.

use std::{
    task::{Context, Poll},
    time::{Duration, Instant},
};

use http::{Extensions, HeaderMap, Method, Response, Uri, uri::PathAndQuery};
use http_body::Body;

use super::{body::ReplayableBody, send_error::SendError};
use crate::{BoxError, Probe, ResponseBody};

/// An HTTP client. It holds the parts of the request that the engine leaves alone: the URL, the
/// version and the extensions.
pub(crate) trait Client {
    type Body: Body<Error: Into<BoxError>> + Unpin;

    /// The URI and the extensions of the request, or of its status check, to show to a hook.
    fn uri_and_extensions(
        &self,
        check: Option<&CheckRequest>,
    ) -> Result<(Uri, Extensions), BoxError>;

    /// Whether `send` may be called. Nothing is sent.
    fn poll_ready(&mut self, cx: &mut Context<'_>) -> Poll<Result<(), BoxError>>;

    /// Sends one request. An error leaves a write in doubt, unless the probe shows that it was not sent.
    fn send(
        &mut self,
        parts: OutgoingParts<'_>,
    ) -> impl Future<Output = Result<Response<Self::Body>, SendError>>;
}

pub(crate) type ClientResponse<C> = Response<ResponseBody<<C as Client>::Body>>;

/// What the engine supplies for one request.
pub(crate) struct OutgoingParts<'a> {
    /// Present if this is a status check, and not an attempt.
    pub check: Option<&'a CheckRequest>,
    pub headers: &'a HeaderMap,
    pub body: &'a ReplayableBody,
    pub probe: &'a Probe,
    /// Whether the server may get the request twice without harm.
    pub is_repeatable: bool,
    pub connect_timeout: Duration,
    /// When the request is abandoned.
    pub until: Instant,
}

/// The method and the path of a status check. It goes to the same origin as its write.
pub(crate) struct CheckRequest {
    pub method: Method,
    pub target: PathAndQuery,
}
