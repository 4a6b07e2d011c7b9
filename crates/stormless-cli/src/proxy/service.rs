//! One call through the proxy.

use std::{
    convert::Infallible,
    pin::Pin,
    sync::Arc,
    task::{Context, Poll},
    time::Instant,
};

use arc_swap::ArcSwap;
use bytes::Bytes;
use http::{HeaderMap, HeaderName, Request, Response, StatusCode};
use http_body_util::{Either, Full};
use hyper::body::Incoming;
use stormless::{Engine, Overrides, Report, RequestBody, ResponseBody, tower::Retry};
use stormless_core::{time::later, wire};
use stormless_net::{
    Problem,
    client::{Client, ClientBody},
    forward::{self, Gateway, Relayed},
};
use tower::{Layer, Service};

use super::{answer, layout::Door};
use crate::{args::parse_first_sent, exit::Usage};

type Answer = Response<Either<Relayed<ResponseBody<ClientBody<RequestBody>>>, Full<Bytes>>>;

/// The service behind one port.
#[derive(Clone)]
pub struct Proxy(Arc<ArcSwap<Forwarder>>);

/// Forwards to one upstream, under one configuration.
pub struct Forwarder {
    gateway: Gateway,
    retry: Retry<Client<RequestBody>>,
    should_retry: Option<HeaderName>,
}

impl Proxy {
    pub fn new(forwarder: Arc<Forwarder>) -> Self {
        Self(Arc::new(ArcSwap::new(forwarder)))
    }

    /// Takes effect from each connection's next request.
    pub fn replace(&self, forwarder: Arc<Forwarder>) {
        self.0.store(forwarder);
    }
}

impl Service<Request<Incoming>> for Proxy {
    type Response = Answer;
    type Error = Infallible;
    type Future = Pin<Box<dyn Future<Output = Result<Answer, Infallible>> + Send>>;

    fn poll_ready(&mut self, _: &mut Context<'_>) -> Poll<Result<(), Infallible>> {
        Poll::Ready(Ok(()))
    }

    fn call(&mut self, request: Request<Incoming>) -> Self::Future {
        let forwarder = self.0.load_full();
        Box::pin(async move { Ok(forwarder.forward(request).await.unwrap_or_else(own_answer)) })
    }
}

impl Forwarder {
    pub fn new(engine: &Engine, door: &Door) -> Result<Self, Usage> {
        let layer =
            engine.layer().upstream(&door.upstream)?.buffer_responses(crate::BUFFERED_RESPONSE);
        Ok(Self {
            gateway: Gateway::new(&door.url)?,
            should_retry: engine
                .routes()
                .site_named(&door.upstream)
                .dialect
                .should_retry_header
                .clone(),
            retry: layer.layer(Client::new(&door.url, &door.network)?),
        })
    }

    async fn forward(&self, mut request: Request<Incoming>) -> Result<Answer, Problem> {
        // These speak to this hop, so they count even if `Connection` names them.
        let overrides = overrides(request.headers_mut())?;
        let attempt_id = request.headers().get(wire::ATTEMPT_ID).cloned();

        // What the next hop will not get is removed before the engine decides on safety.
        let (mut request, tunnel) = self.gateway.request(request)?;
        if let Some(overrides) = overrides {
            request.extensions_mut().insert(overrides);
        }
        let (report, response) = match self.retry.clone().call(request).await {
            Ok(mut response) => (response.extensions_mut().remove::<Report>(), Some(response)),
            Err(error) => {
                let (report, response) = error.into_parts();
                (Some(report), response)
            }
        };
        let report = report.expect("the engine reports on every call");
        let mut response = match response {
            Some(response) => forward::response(response, tunnel).map(Either::Left),
            None => own_answer(answer::problem(&report)),
        };

        answer::explain(response.headers_mut(), &report, attempt_id, self.should_retry.as_ref());
        Ok(response)
    }
}

fn own_answer(problem: Problem) -> Answer {
    problem.into_response().map(|body| Either::Right(Full::new(body)))
}

/// What the caller's headers ask of this call, if anything.
fn overrides(headers: &mut HeaderMap) -> Result<Option<Overrides>, Problem> {
    let mut overrides = wire::caller_timeout(headers)
        .map(|limit| Overrides::new().no_later_than(later(Instant::now(), limit)));
    if let Some(value) = headers.remove(wire::FIRST_SENT) {
        let first_sent =
            parse_first_sent(value.to_str().unwrap_or_default()).map_err(|problem| {
                Problem::bad_request(
                    StatusCode::BAD_REQUEST,
                    format!("Stormless-First-Sent: {problem}"),
                )
            })?;
        overrides = Some(overrides.unwrap_or_default().first_sent(first_sent));
    }
    Ok(overrides)
}
