//! The engine as a tower layer, for any client that speaks `http` types.
//!
//! ```
//! use bytes::Bytes;
//! use http_body_util::Full;
//! use stormless::{Engine, Outcome, RequestBody, ResponseExt};
//! use tower::{ServiceBuilder, ServiceExt};
//!
//! # #[tokio::main(flavor = "current_thread")]
//! # async fn main() -> Result<(), Box<dyn std::error::Error>> {
//! # let client = tower::service_fn(|_: http::Request<RequestBody>| async {
//! #     Ok::<_, std::io::Error>(http::Response::new(Full::new(Bytes::new())))
//! # });
//! let client = ServiceBuilder::new().layer(Engine::default().layer()).service(client);
//!
//! let request = http::Request::get("http://orders.example/orders/17").body(Full::new(Bytes::new()))?;
//! let response = client.oneshot(request).await?;
//! assert_eq!(response.outcome(), Some(Outcome::Answered));
//! # Ok(())
//! # }
//! ```
//!
//! An error from the inner service puts a write in doubt, unless that service proves through the
//! request's [`Probe`](crate::Probe) that nothing was sent. The `hyper` feature has an adapter with
//! which hyper-util's client does.
//!
//! Put a layer that follows redirects *outside* this one, unless that adapter is below it.
//! Otherwise the answer from a POST's new location is taken for the POST's own, and checked against
//! its `not_applied`.

use std::{
    pin::Pin,
    task::{Context, Poll},
};

use http::{Extensions, HeaderMap, Request, Response, Uri, request::Parts};
use http_body::Body;
use stormless_core::routing::{Origin, Target};
use tower_layer::Layer;
use tower_service::Service;

use crate::{
    BoxError, ConfigError, Engine, Error, Overrides, Report, RequestBody, ResponseBody,
    UnknownWrite,
    drive::Ended,
    exchange,
    exchange::{Aside, Client, Failure, Message, Sendable},
    overrides::NO_OVERRIDES,
};

impl Engine {
    /// This engine as a tower layer.
    pub fn layer(&self) -> RetryLayer {
        RetryLayer { engine: self.clone(), buffer_limit: 0, home: None }
    }
}

/// Wraps a service in [`Retry`]. Made by [`Engine::layer`].
#[derive(Clone, Debug)]
#[must_use]
pub struct RetryLayer {
    engine: Engine,
    buffer_limit: u64,
    home: Option<usize>,
}

impl RetryLayer {
    /// Says which upstream the inner service is connected to, for requests whose URI has no host.
    /// It is not needed if the configuration has only one.
    ///
    /// # Errors
    ///
    /// If the configuration has no upstream of that name.
    pub fn upstream(self, name: &str) -> Result<Self, ConfigError> {
        Ok(Self { home: self.engine.0.routes.listed_upstream(name)?.index, ..self })
    }

    /// Reads the last response, if its length is known and up to `limit` bytes, inside the attempt, so that a
    /// cut in it is retried if safety permits. By default every response streams, and a cut is an
    /// error from its body.
    pub fn buffer_responses(self, limit: u64) -> Self {
        Self { buffer_limit: limit, ..self }
    }
}

impl<S> Layer<S> for RetryLayer {
    type Service = Retry<S>;

    fn layer(&self, inner: S) -> Retry<S> {
        Retry { layer: self.clone(), inner }
    }
}

/// A service that makes each call through the engine.
///
/// It is always ready. Each call clones the inner service and waits for that clone inside the
/// attempt, so that the deadline covers the wait.
#[derive(Clone, Debug)]
pub struct Retry<S> {
    layer: RetryLayer,
    inner: S,
}

impl<S, B, R> Service<Request<B>> for Retry<S>
where
    S: Service<Request<RequestBody>, Response = Response<R>> + Clone + Send + 'static,
    S::Future: Send,
    S::Error: Into<BoxError>,
    B: Body<Error: Into<BoxError>> + Send + Unpin + 'static,
    R: Body<Error: Into<BoxError>> + Send + Unpin + 'static,
{
    type Response = Response<ResponseBody<R>>;
    type Error = Error<Self::Response>;
    type Future = ResponseFuture<R>;

    fn poll_ready(&mut self, _: &mut Context<'_>) -> Poll<Result<(), Self::Error>> {
        Poll::Ready(Ok(()))
    }

    fn call(&mut self, request: Request<B>) -> Self::Future {
        let (Self { layer, mut inner }, mut request) = (self.clone(), Disassembled::from(request));
        ResponseFuture(Box::pin(async move {
            let mut reply = None;
            let ended = layer.run(&mut inner, &mut request, &mut reply).await;
            ended.into_result(reply, |response| response)
        }))
    }
}

impl<S, R> Retry<S>
where
    S: Service<Request<RequestBody>, Response = Response<R>> + Clone,
    S::Error: Into<BoxError>,
    R: Body<Error: Into<BoxError>> + Unpin,
{
    /// Finds out what became of `write`, which was made with `request`. That request is not sent:
    /// it gives the contract, the credentials, and the values for the status check's path.
    pub fn reconcile<B>(
        &self,
        request: Request<B>,
        write: UnknownWrite,
    ) -> impl Future<Output = Report> + use<S, R, B>
    where
        B: Body<Error: Into<BoxError>> + Send + Unpin + 'static,
    {
        let (Self { layer, mut inner }, mut request) = (self.clone(), Disassembled::from(request));
        request.overrides = Some(Box::new(write.over(*request.overrides.unwrap_or_default())));
        async move { layer.run(&mut inner, &mut request, &mut None).await.report }
    }
}

/// A request in the pieces that a call takes from it.
#[doc(hidden)]
#[allow(missing_debug_implementations)]
pub struct Disassembled<B> {
    head: Parts,
    headers: HeaderMap,
    body: Option<B>,
    overrides: Option<Box<Overrides>>,
}

impl<B> From<Request<B>> for Disassembled<B> {
    fn from(request: Request<B>) -> Self {
        let (mut head, body) = request.into_parts();
        let overrides = head.extensions.remove().map(Box::new);
        Self { headers: std::mem::take(&mut head.headers), head, body: Some(body), overrides }
    }
}

impl RetryLayer {
    /// One call with nothing boxed or cloned, for the proxy. Its last response is left in `reply`.
    #[doc(hidden)]
    pub async fn run<S, B, R>(
        &self,
        service: &mut S,
        request: &mut Disassembled<B>,
        reply: &mut Option<Response<ResponseBody<R>>>,
    ) -> Ended
    where
        S: Service<Request<RequestBody>, Response = Response<R>>,
        S::Error: Into<BoxError>,
        B: Body<Error: Into<BoxError>> + Send + Unpin + 'static,
        R: Body<Error: Into<BoxError>> + Unpin,
    {
        let Disassembled { head, headers, body, overrides } = request;
        let mut message = Message {
            method: &head.method,
            target: target(&head.uri, self.home),
            headers,
            body,
            overrides: overrides.as_deref().unwrap_or(&NO_OVERRIDES),
            buffer_limit: self.buffer_limit,
        };
        exchange::call(&self.engine, &mut Inner { service, head }, &mut message, reply).await
    }
}

type Ending<R> = Result<Response<ResponseBody<R>>, Error<Response<ResponseBody<R>>>>;

/// A call in progress. Dropping it ends the call.
#[must_use = "a call does nothing until it is awaited"]
pub struct ResponseFuture<R>(Pin<Box<dyn Future<Output = Ending<R>> + Send>>);

impl<R> Future for ResponseFuture<R> {
    type Output = Ending<R>;

    fn poll(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Ending<R>> {
        self.0.as_mut().poll(cx)
    }
}

impl<R> std::fmt::Debug for ResponseFuture<R> {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("ResponseFuture").finish_non_exhaustive()
    }
}

fn target(uri: &Uri, home: Option<usize>) -> Target<'_> {
    Target { origin: Origin::of_uri(uri), home, path: uri.path() }
}

struct Inner<'a, S> {
    service: &'a mut S,
    /// Without its headers.
    head: &'a Parts,
}

impl<S> Inner<'_, S> {
    fn uri(&self, aside: Option<&Aside>) -> Result<Uri, BoxError> {
        let Some(aside) = aside else { return Ok(self.head.uri.clone()) };
        let mut parts = self.head.uri.clone().into_parts();
        parts.path_and_query = Some(aside.target.clone());
        Ok(Uri::from_parts(parts)?)
    }
}

impl<S, R> Client for Inner<'_, S>
where
    S: Service<Request<RequestBody>, Response = Response<R>>,
    S::Error: Into<BoxError>,
    R: Body<Error: Into<BoxError>> + Unpin,
{
    type Body = R;

    fn poll_ready(&mut self, cx: &mut Context<'_>) -> Poll<Result<(), BoxError>> {
        self.service.poll_ready(cx).map_err(Into::into)
    }

    fn show(&self, aside: Option<&Aside>) -> Result<(Uri, Extensions), BoxError> {
        Ok((self.uri(aside)?, self.head.extensions.clone()))
    }

    /// A tower client follows no redirect by itself.
    fn may_redirect_writes(&self) -> bool {
        false
    }

    fn send(
        &mut self,
        sendable: Sendable<'_>,
    ) -> impl Future<Output = Result<Response<R>, Failure>> {
        let Sendable { aside, headers, body, probe, .. } = sendable;
        let sent = self.uri(aside).map(|uri| {
            let mut request = Request::new(body.reader().reporting_to(probe, &self.head.method));
            *request.method_mut() = aside.map_or(&self.head.method, |aside| &aside.method).clone();
            (*request.uri_mut(), *request.version_mut()) = (uri, self.head.version);
            std::mem::swap(request.headers_mut(), headers);
            request.extensions_mut().clone_from(&self.head.extensions);
            request.extensions_mut().insert(probe.clone());
            self.service.call(request)
        });
        async move {
            sent.map_err(Failure::of_client)?
                .await
                .map_err(|error| Failure::of_client(error.into()))
        }
    }
}
