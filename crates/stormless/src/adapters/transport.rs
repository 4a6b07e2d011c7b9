//! The proxy's adapter. Unlike a tower service, its client borrows each request, so nothing is
//! copied for an attempt.

use std::task::{Context, Poll};

use bytes::Bytes;
use http::{Extensions, HeaderMap, Method, Request, Response, Uri};
use http_body::Body;
use stormless_core::routing::{Origin, Target};

use crate::{
    BoxError, Engine, Overrides, Probe, Report, RequestBody, ResponseBody, TransportError,
    http::{
        body::ReplayableBody,
        client::{CheckRequest, Client, OutgoingParts},
        prepared::{CallerRequest, PreparedRequest},
        send_error::SendError,
    },
};

/// A client for one upstream, which is always ready and follows no redirect.
pub trait Transport {
    /// The body of its responses.
    type Body: Body<Error: Into<BoxError>> + Unpin;

    /// Sends `request` once, and counts that in its probe.
    fn send(
        &self,
        request: LentRequest<'_>,
    ) -> impl Future<Output = Result<Response<Self::Body>, TransportError>> + Send;
}

/// One attempt, or one status check.
#[derive(Debug)]
#[allow(missing_docs)]
pub struct LentRequest<'a> {
    pub method: &'a Method,
    pub uri: &'a Uri,
    pub headers: &'a HeaderMap,
    /// The body if all of it is in memory, or else a stream of it.
    pub body: Result<&'a Bytes, RequestBody>,
    pub probe: &'a Probe,
}

/// A request that is about to go through an engine and a [`Transport`].
pub struct TransportCall<B> {
    method: Method,
    /// A path and a query.
    uri: Uri,
    request: Option<CallerRequest<B>>,
}

impl<B: Body<Error: Into<BoxError>> + Send + Unpin + 'static> TransportCall<B> {
    /// A call for `request`, whose extensions are dropped.
    pub fn new(request: Request<B>, overrides: Option<Box<Overrides>>) -> Self {
        let (head, body) = request.into_parts();
        let request = CallerRequest {
            method: head.method.clone(),
            headers: head.headers,
            body: Some(body),
            overrides,
            may_redirect_writes: false,
        };
        Self { method: head.method, uri: head.uri, request: Some(request) }
    }

    /// Makes the call to the upstream at index `home` in the engine's configuration, or else to `origin`,
    /// and leaves its last response in `response`. One of known length up to `buffer_limit` is read within its attempt.
    /// Returns None if the call has been made before.
    pub async fn run<T: Transport>(
        &mut self,
        (engine, home, origin): (&Engine, Option<usize>, Option<Origin<'_>>),
        transport: &T,
        buffer_limit: u64,
        response: &mut Option<Response<ResponseBody<T::Body>>>,
    ) -> Option<Report> {
        let target = Target { origin, home, path: self.uri.path() };
        let mut request = PreparedRequest::new(&engine.0, &target, self.request.take()?);
        let mut client = TransportClient { transport, method: &self.method, uri: &self.uri };
        Some(
            crate::http::send(
                &engine.0,
                &mut request,
                &target,
                &mut client,
                buffer_limit,
                response,
            )
            .await
            .report,
        )
    }
}

impl<B> std::fmt::Debug for TransportCall<B> {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("TransportCall").finish_non_exhaustive()
    }
}

struct TransportClient<'a, T> {
    transport: &'a T,
    method: &'a Method,
    uri: &'a Uri,
}

impl<T: Transport> Client for TransportClient<'_, T> {
    type Body = T::Body;

    fn uri_and_extensions(
        &self,
        check: Option<&CheckRequest>,
    ) -> Result<(Uri, Extensions), BoxError> {
        Ok((
            check.map_or_else(|| self.uri.clone(), |check| check.target.clone().into()),
            Extensions::new(),
        ))
    }

    fn poll_ready(&mut self, _: &mut Context<'_>) -> Poll<Result<(), BoxError>> {
        Poll::Ready(Ok(()))
    }

    async fn send(&mut self, parts: OutgoingParts<'_>) -> Result<Response<T::Body>, SendError> {
        let OutgoingParts { check, headers, body, probe, .. } = parts;
        let check_uri = check.map(|check| Box::new(Uri::from(check.target.clone())));
        let request = LentRequest {
            method: check.map_or(self.method, |check| &check.method),
            uri: check_uri.as_deref().unwrap_or(self.uri),
            headers,
            body: match body {
                ReplayableBody::Whole(bytes) => Ok(bytes),
                ReplayableBody::Streamed(_) => Err(body.reader()),
            },
            probe,
        };
        Ok(self.transport.send(request).await?)
    }
}
