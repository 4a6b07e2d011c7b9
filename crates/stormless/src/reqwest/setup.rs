//! Sets a reqwest client up so that its errors prove something.
//!
//! reqwest passes nothing from a request to its redirect policy or its connector. Both run while
//! the attempt is being polled, so they learn about it from a task-local.

use std::{
    pin::Pin,
    task::{Context, Poll},
    time::Instant,
};

use ::reqwest::{ClientBuilder, redirect, retry};
use tower_layer::layer_fn;
use tower_service::Service;

use crate::{BoxError, Fault, TransportError, clock::within};

#[derive(Clone, Copy)]
pub(super) struct Current {
    pub is_write: bool,
    pub connect_by: Instant,
}

tokio::task_local! {
    pub(super) static ATTEMPT: Current;
}

pub(super) fn apply(builder: ClientBuilder) -> ClientBuilder {
    // A request that is not known to be a read is not followed either.
    let reads_only =
        redirect::Policy::custom(|redirect| match ATTEMPT.try_with(|attempt| attempt.is_write) {
            Ok(false) => redirect::Policy::default().redirect(redirect),
            _ => redirect.stop(),
        });
    builder.retry(retry::never()).redirect(reads_only).connector_layer(layer_fn(TimedConnector))
}

/// Gives up connecting just before the engine would give the attempt up, because only an error
/// from the connector shows that nothing was sent.
#[derive(Clone)]
struct TimedConnector<S>(S);

impl<S, R> Service<R> for TimedConnector<S>
where
    S: Service<R, Error = BoxError, Future: Send + 'static>,
{
    type Response = S::Response;
    type Error = BoxError;
    type Future = Pin<Box<dyn Future<Output = Result<S::Response, BoxError>> + Send>>;

    fn poll_ready(&mut self, cx: &mut Context<'_>) -> Poll<Result<(), BoxError>> {
        self.0.poll_ready(cx)
    }

    fn call(&mut self, destination: R) -> Self::Future {
        let connecting = self.0.call(destination);
        let Ok(limit) = ATTEMPT.try_with(|attempt| attempt.connect_by) else {
            return Box::pin(connecting);
        };
        // One tick of tokio's timer.
        let limit = limit.checked_sub(std::time::Duration::from_millis(1)).unwrap_or(limit);
        Box::pin(async move {
            within(limit, connecting).await.ok_or(TransportError::new(Fault::ConnectTimeout))?
        })
    }
}
