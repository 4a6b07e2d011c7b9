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
use http::{HeaderMap, HeaderName, HeaderValue, Request, Response, StatusCode};
use http_body_util::Either;
use hyper::body::Incoming;
use stormless::{
    __private::{LentRequest, Transport, TransportCall},
    Engine, Overrides, ResponseBody, TransportError,
};
use stormless_core::{
    config::url::BaseUrl,
    http::{date, grpc, wire},
    routing::{Origin, ResolvedUpstream, Route, Target},
    time::later,
};
use stormless_journal::{
    __private::{Called, RESULTS_PATH, Reply},
    Body, Journal,
};
use tower_service::Service;

use super::{
    journaled::{Journaled, no_journal, refused, result},
    layout::Listener,
    links::{Entrance, Links},
    response::{explain, problem},
};
use crate::{
    Problem, StartError,
    client::{Client, ClientBody, WholeRequest},
    forward,
    forward::{Gateway, Relayed, Tunnel},
};

/// A call's last response, if its length is known and up to this, is read inside its attempt, so that a cut in it can
/// be retried.
pub const BUFFERED_RESPONSE: u64 = 256 << 10;

type ProxyBody = Either<Relayed<ResponseBody<ClientBody>>, Box<Body>>;
pub(super) type ProxyResponse = Response<ProxyBody>;
pub(super) type ProxyFuture =
    Pin<Box<dyn Future<Output = Result<ProxyResponse, Infallible>> + Send>>;

/// A body that does not come straight from the upstream.
pub(super) fn other_body(body: Body) -> ProxyBody {
    Either::Right(Box::new(body))
}

/// The service behind one port.
#[derive(Clone)]
pub(super) struct ProxyService(Arc<ArcSwap<Forwarder>>);

/// Forwards to one upstream, under one configuration.
pub(super) struct Forwarder {
    pub gateway: Gateway,
    pub engine: Engine,
    /// The upstream's index in the engine's configuration, if it is listed.
    pub upstream: Option<usize>,
    pub client: Client,
    pub journaled: Option<Journaled>,
    should_retry: Option<HeaderName>,
    links: Option<Links>,
}

/// What a response must be adapted to.
struct Recipient {
    grpc: Option<grpc::Caller>,
    entrance: Option<Entrance>,
}

/// A caller's request, ready for the engine.
struct AcceptedRequest {
    call: TransportCall<Relayed<Incoming>>,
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
    type Future = ProxyFuture;

    fn poll_ready(&mut self, _: &mut Context<'_>) -> Poll<Result<(), Infallible>> {
        Poll::Ready(Ok(()))
    }

    fn call(&mut self, request: Request<Incoming>) -> Self::Future {
        self.0.load_full().call(request, None)
    }
}

impl Forwarder {
    /// Forwards to `url`, which is that of `upstream` or, if that is the unlisted one, any origin.
    pub(super) fn new(
        (engine, upstream): (&Engine, &ResolvedUpstream),
        url: &BaseUrl,
        client: Client,
        journal: Option<&Journal>,
    ) -> Result<Self, StartError> {
        Ok(Self {
            gateway: Gateway::new(url)?,
            engine: engine.clone(),
            upstream: upstream.index,
            should_retry: upstream.dialect.should_retry_header.clone(),
            client,
            journaled: journal.map(|journal| Journaled::new(journal, upstream)),
            links: None,
        })
    }

    /// Forwards what arrives at one upstream's own port.
    pub(super) fn for_port(
        engine: &Engine,
        Listener { upstream, url, network, .. }: &Listener,
        journal: Option<&Journal>,
    ) -> Result<Self, StartError> {
        let upstream = stormless::__private::routes(engine).listed_upstream(upstream)?;
        let forwarder = Self::new((engine, upstream), url, Client::new(url, network)?, journal)?;
        Ok(Self { links: Links::new(url, network.rewrite_urls), ..forwarder })
    }

    /// Makes the call. The request's headers add to `given`.
    #[inline]
    pub(super) fn call(
        self: Arc<Self>,
        request: Request<Incoming>,
        given: Option<Box<Overrides>>,
    ) -> ProxyFuture {
        // A caller that uses the upstream's own URLs, as through `HTTP_PROXY`, needs none mapped.
        let links = self.links.as_ref().filter(|_| !self.gateway.has_real_url(&request));
        let recipient = Recipient {
            grpc: grpc::Caller::of(request.method(), request.headers()),
            entrance: links.map(|links| links.entrance(&request)),
        };
        if self.journaled.is_some() && self.needs_journal(&request) {
            return Box::pin(async move {
                let mut response =
                    self.through_journal(request, given).await.unwrap_or_else(refusal);
                self.adapt(&mut response, &recipient);
                Ok(response)
            });
        }
        let mut call = match self.accept(request, given) {
            Ok(call) => call,
            Err(problem) => {
                let mut response = refusal(problem);
                self.adapt(&mut response, &recipient);
                return Box::pin(ready(Ok(response)));
            }
        };
        Box::pin(async move {
            let mut response = self.forward(&mut call).await;
            self.adapt(&mut response, &recipient);
            Ok(response)
        })
    }

    /// The origin, where the upstream's index does not give it.
    #[inline]
    fn unlisted_origin(&self) -> Option<Origin<'_>> {
        if self.upstream.is_none() { Some(Origin::of(self.gateway.url())) } else { None }
    }

    /// The contract of `request`.
    pub(super) fn route<B>(&self, request: &Request<B>) -> Route<'_> {
        let (origin, path) = (self.unlisted_origin(), self.gateway.path_of(request));
        let target = Target { origin, home: self.upstream, path: &path };
        stormless::__private::routes(&self.engine).route(request.method(), target)
    }

    /// `request` as a journal takes it: with its whole URL, and with its settings in its extensions.
    pub(super) fn complete<B: http_body::Body>(
        &self,
        mut request: Request<B>,
        given: Option<Box<Overrides>>,
    ) -> Result<(Request<Relayed<B>>, Option<Tunnel>), Problem> {
        let overrides = overrides(request.headers_mut(), given)?;
        let (mut request, tunnel) = self.gateway.request(request)?;
        *request.uri_mut() = self.gateway.absolute(request.uri())?;
        request.extensions_mut().insert(self.client.clone());
        if let Some(overrides) = overrides {
            request.extensions_mut().insert(*overrides);
        }
        Ok((request, tunnel))
    }

    #[inline]
    fn adapt(&self, response: &mut ProxyResponse, recipient: &Recipient) {
        if let (Some(links), Some(entrance)) = (&self.links, &recipient.entrance) {
            links.rewrite(response.headers_mut(), entrance);
        }
        if let Some(caller) = recipient.grpc {
            super::grpc::for_caller(caller, response);
        }
    }

    /// Whether `request` may be a write, or asks for a write's result.
    fn needs_journal(&self, request: &Request<Incoming>) -> bool {
        request.uri().path().starts_with(RESULTS_PATH) || self.route(request).safety.is_write()
    }

    async fn through_journal(
        &self,
        request: Request<Incoming>,
        given: Option<Box<Overrides>>,
    ) -> Result<ProxyResponse, Problem> {
        let journaled = self.journaled.as_ref().ok_or_else(no_journal)?;
        if let Some(rest) = request.uri().path().strip_prefix(RESULTS_PATH) {
            return Ok(relay(result(&journaled.journal, request.method(), rest).await?, None));
        }
        let attempt_id = wire::lines(request.headers(), &wire::ATTEMPT_ID).next().cloned();
        let (request, tunnel) = self.complete(request, given)?;
        let Called { id, reply } =
            journaled.call(&self.engine, self.upstream, request.map(Body::new)).await;
        let mut response = match reply {
            Reply::Ran(report, last_response) => {
                let mut response = last_response
                    .map_or_else(|| own_response(problem(&report)), |last| relay(last, tunnel));
                explain(response.headers_mut(), &report, attempt_id, self.should_retry.as_ref());
                response
            }
            Reply::Accepted(response) | Reply::Stored(_, response) => relay(response, None),
            Reply::Refused(why, outcome) => {
                relay(refused(why, outcome, id.map(|id| id.to_string()), attempt_id), None)
            }
        };
        Called::mark(id, &mut response);
        Ok(response)
    }

    fn accept(
        &self,
        mut request: Request<Incoming>,
        given: Option<Box<Overrides>>,
    ) -> Result<AcceptedRequest, Problem> {
        // These headers are meant for this hop, so they count even if `Connection` names them.
        let overrides = overrides(request.headers_mut(), given)?;
        let attempt_id = wire::lines(request.headers(), &wire::ATTEMPT_ID).next().cloned();

        // What the next hop will not get is removed before the engine decides on safety.
        let (request, tunnel) = self.gateway.request(request)?;
        Ok(AcceptedRequest { call: TransportCall::new(request, overrides), tunnel, attempt_id })
    }

    async fn forward(&self, request: &mut AcceptedRequest) -> ProxyResponse {
        let (upstream, mut last_response) =
            ((&self.engine, self.upstream, self.unlisted_origin()), None);
        let report =
            request.call.run(upstream, &self.client, BUFFERED_RESPONSE, &mut last_response).await;
        let report = report.expect("a request is forwarded once");
        if let Some(journaled) = &self.journaled {
            journaled.lane.see_live(&report);
        }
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

impl Transport for Client {
    type Body = ClientBody;

    async fn send(&self, request: LentRequest<'_>) -> Result<Response<ClientBody>, TransportError> {
        let LentRequest { method, uri, headers, body, probe } = request;
        match body {
            Ok(body) => {
                let request =
                    WholeRequest { method, uri, headers, body, wants_own_connection: false };
                self.send_whole(request, probe).await
            }
            Err(stream) => {
                let sent = {
                    let mut request = Request::new(stream);
                    (*request.method_mut(), *request.uri_mut()) = (method.clone(), uri.clone());
                    *request.headers_mut() = headers.clone();
                    request.extensions_mut().insert(probe.clone());
                    self.clone().call(request)
                };
                sent.await
            }
        }
    }
}

/// A response from the journal, on its way to the caller.
pub(super) fn relay(response: Response<Body>, tunnel: Option<Tunnel>) -> ProxyResponse {
    forward::response(response, tunnel).map(|body| other_body(Body::new(body)))
}

/// The response to a request for which no call is made.
pub(super) fn refusal(problem: Problem) -> ProxyResponse {
    let mut response = own_response(problem);
    // This tells a layer further out that the 421 is ours, should a service relay it.
    if response.status() == StatusCode::MISDIRECTED_REQUEST {
        response.headers_mut().insert(wire::OUTCOME, HeaderValue::from_static("failed"));
    }
    response
}

fn own_response(problem: Problem) -> ProxyResponse {
    problem.into_response().map(|body| other_body(body.into()))
}

/// Adds what the caller's headers ask of this call, if anything.
fn overrides(
    headers: &mut HeaderMap,
    mut overrides: Option<Box<Overrides>>,
) -> Result<Option<Box<Overrides>>, Problem> {
    if let Some(limit) = wire::caller_timeout(headers) {
        let deadline = later(Instant::now(), limit);
        overrides = Some(Box::new(overrides.unwrap_or_default().no_later_than(deadline)));
    }
    if let Some(value) = wire::take(headers, &wire::FIRST_SENT) {
        let first_sent = date::parse_past(value.to_str().unwrap_or_default(), SystemTime::now())
            .map_err(|problem| {
                Problem::bad_request(
                    StatusCode::BAD_REQUEST,
                    format!("Stormless-First-Sent: {problem}"),
                )
            })?;
        overrides = Some(Box::new(overrides.unwrap_or_default().first_sent(first_sent)));
    }
    Ok(overrides)
}
