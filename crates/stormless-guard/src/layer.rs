//! The guard in tower's terms.

use std::{
    convert::Infallible,
    fmt,
    pin::Pin,
    task::{Context, Poll},
};

use http::{Request, Response};
use tower_layer::Layer;
use tower_service::Service;

use crate::{Body, Guard, body::InnerBody, flow};

impl<S> Layer<S> for Guard {
    type Service = Guarded<S>;

    fn layer(&self, inner: S) -> Guarded<S> {
        Guarded { guard: self.clone(), inner }
    }
}

/// A service behind a [`Guard`].
///
/// It is always ready, and always answers. An error from the inner service leaves the key unknown,
/// as a panic does, and becomes a 500.
#[derive(Clone, Debug)]
pub struct Guarded<S> {
    guard: Guard,
    inner: S,
}

/// A service that can stand behind the guard. This only names its bounds: any service that meets
/// them has it.
pub trait InnerService<B>:
    Service<Request<Body<B>>, Response = Response<Self::Body>, Future: Send> + Clone + Send + 'static
{
    /// The body of its responses.
    type Body: InnerBody;
}

impl<S, B, R> InnerService<B> for S
where
    S: Service<Request<Body<B>>, Response = Response<R>, Future: Send> + Clone + Send + 'static,
    R: InnerBody,
{
    type Body = R;
}

impl<S: InnerService<B>, B: InnerBody> Service<Request<B>> for Guarded<S> {
    type Response = Response<Body<S::Body>>;
    type Error = Infallible;
    type Future = ResponseFuture<S::Body>;

    fn poll_ready(&mut self, _: &mut Context<'_>) -> Poll<Result<(), Infallible>> {
        Poll::Ready(Ok(()))
    }

    fn call(&mut self, request: Request<B>) -> Self::Future {
        ResponseFuture(Box::pin(flow::handle(self.guard.0.clone(), self.inner.clone(), request)))
    }
}

/// A request in progress. Dropping it does not stop a keyed run that has begun.
#[must_use = "a request is not handled until it is awaited"]
pub struct ResponseFuture<R>(Pin<Box<dyn Future<Output = Response<Body<R>>> + Send>>);

impl<R> Future for ResponseFuture<R> {
    type Output = Result<Response<Body<R>>, Infallible>;

    fn poll(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Self::Output> {
        self.0.as_mut().poll(cx).map(Ok)
    }
}

impl<R> fmt::Debug for ResponseFuture<R> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("ResponseFuture").finish_non_exhaustive()
    }
}
