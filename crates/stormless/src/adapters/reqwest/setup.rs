//! Sets a reqwest client up so that its errors prove something.
//!
//! reqwest passes nothing from a request to its redirect policy or its connector. Both run while
//! the attempt is being polled, so they learn about it from a task-local.

use std::{
    pin::Pin,
    task::{Context, Poll},
    time::{Duration, Instant},
};

use ::reqwest::{ClientBuilder, Url, redirect, retry};
use http::Method;
use stormless_core::{
    routing::{Origin, Target},
    time::later,
};
use tower_layer::layer_fn;
use tower_service::Service;

use crate::{
    BoxError, Engine, Fault, TransportError,
    driver::clock::{Clock, Tokio, timeout_at},
};

pub(super) struct CurrentAttempt {
    pub method: Method,
    /// Only a read follows redirects.
    pub may_follow: bool,
    pub connect_timeout: Duration,
    pub until: Instant,
}

tokio::task_local! {
    pub(super) static ATTEMPT: CurrentAttempt;
}

pub(super) fn apply(builder: ClientBuilder, engine: Engine) -> ClientBuilder {
    let reads_only = redirect::Policy::custom(move |redirect| {
        // The next request is repeated with this one, so it must be a read by its own contract too.
        let leads_to_read = |attempt: &CurrentAttempt| {
            let keeps_method = matches!(redirect.status().as_u16(), 307 | 308);
            let method = if keeps_method { &attempt.method } else { &Method::GET };
            attempt.may_follow
                && !engine.0.routes.route(method, target(redirect.url())).safety.is_write()
        };
        // A request that is not known to be a read is not followed either.
        match ATTEMPT.try_with(leads_to_read) {
            Ok(true) => redirect::Policy::default().redirect(redirect),
            _ => redirect.stop(),
        }
    });
    builder
        .retry(retry::never())
        .redirect(reads_only)
        .connector_layer(layer_fn(TimedConnector))
        // A response that is refused for such a slip would leave its write unknown.
        .http1_allow_spaces_after_header_name_in_responses(true)
        .http1_allow_obsolete_multiline_headers_in_responses(true)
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
        let Ok(limit) = ATTEMPT
            .try_with(|attempt| later(Tokio::now(), attempt.connect_timeout).min(attempt.until))
        else {
            return Box::pin(connecting);
        };
        // One tick of tokio's timer.
        let limit = limit.checked_sub(Duration::from_millis(1)).unwrap_or(limit);
        Box::pin(async move {
            timeout_at(limit, connecting).await.ok_or(TransportError::new(Fault::ConnectTimeout))?
        })
    }
}

/// Where a request for `url` goes, for finding its contract.
pub(super) fn target(url: &Url) -> Target<'_> {
    let origin = match (url.host_str(), url.port_or_known_default()) {
        (Some(host), Some(port)) => Some(Origin { tls: url.scheme() == "https", host, port }),
        _ => None,
    };
    Target { origin, home: None, path: url.path() }
}
