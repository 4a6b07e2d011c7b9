//! One call through the proxy.

use std::{
    convert::Infallible,
    future::ready,
    pin::Pin,
    sync::Arc,
    task::{Context, Poll},
    time::{Instant, SystemTime},
};

use arc_swap::ArcSwap;
use bytes::Bytes;
use http::{HeaderMap, HeaderName, HeaderValue, Request, Response, StatusCode};
use http_body_util::{Either, Full};
use hyper::body::Incoming;
use stormless::{
    __private::TowerCall, Engine, Overrides, RequestBody, ResponseBody, tower::RetryLayer,
};
use stormless_core::{
    http::{date, wire},
    time::later,
};
use tower_service::Service;

use super::{
    layout::Listener,
    response::{explain, problem},
};
use crate::{
    Problem, StartError,
    client::{Client, ClientBody},
    forward,
    forward::{Gateway, Relayed, Tunnel},
};

/// A call's last response, if its length is known and up to this, is read inside its attempt, so that a cut in it can
/// be retried.
pub const BUFFERED_RESPONSE: u64 = 256 << 10;

type ProxyResponse = Response<Either<Relayed<ResponseBody<ClientBody<RequestBody>>>, Full<Bytes>>>;

/// The service behind one port.
#[derive(Clone)]
pub(super) struct ProxyService(Arc<ArcSwap<Forwarder>>);

/// Forwards to one upstream, under one configuration.
pub(super) struct Forwarder {
    gateway: Gateway,
    retry: RetryLayer,
    client: Client<RequestBody>,
    should_retry: Option<HeaderName>,
}

/// A caller's request, ready for the engine.
struct AcceptedRequest {
    call: TowerCall<Relayed<Incoming>>,
    tunnel: Option<Tunnel>,
    attempt_id: Option<HeaderValue>,
}

impl ProxyService {
    pub(super) fn new(forwarder: Arc<Forwarder>) -> Self {
        Self(Arc::new(ArcSwap::new(forwarder)))
    }

    /// Takes effect from each connection's next request.
    pub(super) fn replace(&self, forwarder: Arc<Forwarder>) {
        self.0.store(forwarder);
    }
}

impl Service<Request<Incoming>> for ProxyService {
    type Response = ProxyResponse;
    type Error = Infallible;
    type Future = Pin<Box<dyn Future<Output = Result<ProxyResponse, Infallible>> + Send>>;

    fn poll_ready(&mut self, _: &mut Context<'_>) -> Poll<Result<(), Infallible>> {
        Poll::Ready(Ok(()))
    }

    fn call(&mut self, request: Request<Incoming>) -> Self::Future {
        let forwarder = self.0.load_full();
        let mut call = match forwarder.accept(request) {
            Ok(call) => call,
            Err(problem) => return Box::pin(ready(Ok(refusal(problem)))),
        };
        Box::pin(async move { Ok(forwarder.forward(&mut call).await) })
    }
}

impl Forwarder {
    pub(super) fn new(engine: &Engine, listener: &Listener) -> Result<Self, StartError> {
        let retry =
            engine.layer().upstream(&listener.upstream)?.buffer_responses(BUFFERED_RESPONSE);
        Ok(Self {
            gateway: Gateway::new(&listener.url)?,
            should_retry: stormless::__private::routes(engine)
                .upstream_named(&listener.upstream)
                .dialect
                .should_retry_header
                .clone(),
            retry,
            client: Client::new(&listener.url, &listener.network)?,
        })
    }

    fn accept(&self, mut request: Request<Incoming>) -> Result<AcceptedRequest, Problem> {
        // These headers are meant for this hop, so they count even if `Connection` names them.
        let overrides = overrides(request.headers_mut())?;
        let attempt_id = wire::lines(request.headers(), &wire::ATTEMPT_ID).next().cloned();

        // What the next hop will not get is removed before the engine decides on safety.
        let (mut request, tunnel) = self.gateway.request(request)?;
        if let Some(overrides) = overrides {
            request.extensions_mut().insert(overrides);
        }
        Ok(AcceptedRequest { call: TowerCall::new(request), tunnel, attempt_id })
    }

    async fn forward(&self, request: &mut AcceptedRequest) -> ProxyResponse {
        let mut last_response = None;
        let report =
            request.call.run(&self.retry, &mut self.client.clone(), &mut last_response).await;
        let mut response = match last_response {
            Some(response) => forward::response(response, request.tunnel.take()).map(Either::Left),
            None => own_response(problem(&report)),
        };
        explain(
            response.headers_mut(),
            &report,
            request.attempt_id.take(),
            self.should_retry.as_ref(),
        );
        response
    }
}

/// The response to a request for which no call is made.
fn refusal(problem: Problem) -> ProxyResponse {
    let mut response = own_response(problem);
    // This tells a layer further out that the 421 is ours, should a service relay it.
    if response.status() == StatusCode::MISDIRECTED_REQUEST {
        response.headers_mut().insert(wire::OUTCOME, HeaderValue::from_static("failed"));
    }
    response
}

fn own_response(problem: Problem) -> ProxyResponse {
    problem.into_response().map(|body| Either::Right(Full::new(body)))
}

/// What the caller's headers ask of this call, if anything.
fn overrides(headers: &mut HeaderMap) -> Result<Option<Overrides>, Problem> {
    let mut overrides = wire::caller_timeout(headers)
        .map(|limit| Overrides::new().no_later_than(later(Instant::now(), limit)));
    if let Some(value) = wire::take(headers, &wire::FIRST_SENT) {
        let first_sent = date::parse_past(value.to_str().unwrap_or_default(), SystemTime::now())
            .map_err(|problem| {
                Problem::bad_request(
                    StatusCode::BAD_REQUEST,
                    format!("Stormless-First-Sent: {problem}"),
                )
            })?;
        overrides = Some(overrides.unwrap_or_default().first_sent(first_sent));
    }
    Ok(overrides)
}
