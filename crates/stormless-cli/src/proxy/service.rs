//! One call through the proxy.

use std::{
    convert::Infallible,
    future::ready,
    pin::Pin,
    sync::Arc,
    task::{Context, Poll},
    time::Instant,
};

use arc_swap::ArcSwap;
use bytes::Bytes;
use http::{HeaderMap, HeaderName, HeaderValue, Request, Response, StatusCode};
use http_body_util::{Either, Full};
use hyper::body::Incoming;
use stormless::{
    Engine, Overrides, RequestBody, ResponseBody,
    tower::{Disassembled, RetryLayer},
};
use stormless_core::{http::wire, time::later};
use stormless_sidecar::{
    Problem,
    client::{Client, ClientBody},
    forward,
    forward::{Gateway, Relayed, Tunnel},
};
use tower::Service;

use super::{answer, layout::Door};
use crate::{args::parse_first_sent, exit::Usage};

type Answer = Response<Either<Relayed<ResponseBody<ClientBody<RequestBody>>>, Full<Bytes>>>;

/// The service behind one port.
#[derive(Clone)]
pub struct Proxy(Arc<ArcSwap<Forwarder>>);

/// Forwards to one upstream, under one configuration.
pub struct Forwarder {
    gateway: Gateway,
    retry: RetryLayer,
    client: Client<RequestBody>,
    should_retry: Option<HeaderName>,
}

/// A caller's request, ready for the engine.
struct Call {
    request: Disassembled<Relayed<Incoming>>,
    tunnel: Option<Tunnel>,
    attempt_id: Option<HeaderValue>,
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
        let mut call = match forwarder.take(request) {
            Ok(call) => call,
            Err(problem) => return Box::pin(ready(Ok(refusal(problem)))),
        };
        Box::pin(async move { Ok(forwarder.forward(&mut call).await) })
    }
}

impl Forwarder {
    pub fn new(engine: &Engine, door: &Door) -> Result<Self, Usage> {
        let retry =
            engine.layer().upstream(&door.upstream)?.buffer_responses(crate::BUFFERED_RESPONSE);
        Ok(Self {
            gateway: Gateway::new(&door.url)?,
            should_retry: engine
                .routes()
                .upstream_named(&door.upstream)
                .dialect
                .should_retry_header
                .clone(),
            retry,
            client: Client::new(&door.url, &door.network)?,
        })
    }

    fn take(&self, mut request: Request<Incoming>) -> Result<Call, Problem> {
        // These speak to this hop, so they count even if `Connection` names them.
        let overrides = overrides(request.headers_mut())?;
        let attempt_id = wire::lines(request.headers(), &wire::ATTEMPT_ID).next().cloned();

        // What the next hop will not get is removed before the engine decides on safety.
        let (mut request, tunnel) = self.gateway.request(request)?;
        if let Some(overrides) = overrides {
            request.extensions_mut().insert(overrides);
        }
        Ok(Call { request: request.into(), tunnel, attempt_id })
    }

    async fn forward(&self, call: &mut Call) -> Answer {
        let mut reply = None;
        let report =
            self.retry.run(&mut self.client.clone(), &mut call.request, &mut reply).await.report;
        let mut response = match reply {
            Some(response) => forward::response(response, call.tunnel.take()).map(Either::Left),
            None => own_answer(answer::problem(&report)),
        };
        answer::explain(
            response.headers_mut(),
            &report,
            call.attempt_id.take(),
            self.should_retry.as_ref(),
        );
        response
    }
}

/// The answer to a request for which no call is made.
fn refusal(problem: Problem) -> Answer {
    let mut response = own_answer(problem);
    // This tells a layer further out that the 421 is ours, should a service relay it.
    if response.status() == StatusCode::MISDIRECTED_REQUEST {
        response.headers_mut().insert(wire::OUTCOME, HeaderValue::from_static("failed"));
    }
    response
}

fn own_answer(problem: Problem) -> Answer {
    problem.into_response().map(|body| Either::Right(Full::new(body)))
}

/// What the caller's headers ask of this call, if anything.
fn overrides(headers: &mut HeaderMap) -> Result<Option<Overrides>, Problem> {
    let mut overrides = wire::caller_timeout(headers)
        .map(|limit| Overrides::new().no_later_than(later(Instant::now(), limit)));
    if let Some(value) = wire::take(headers, &wire::FIRST_SENT) {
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
