//! A call over HTTP, for every face that speaks it.

mod attempt;
mod failure;
#[cfg(any(feature = "hyper", feature = "reqwest"))]
pub(crate) mod hyper_error;
mod identity;
mod status;

use std::{
    task::{Context, Poll},
    time::{Duration, Instant},
};

use bytes::Bytes;
use http::{Extensions, HeaderMap, Method, Response, Uri, uri::PathAndQuery};
use http_body::Body;
use stormless_core::{
    __private::{KeyTermsInternals, StatusCheckInternals},
    config::Template,
    routing::Target,
};

pub(crate) use self::failure::Failure;
use self::{attempt::Exchange, identity::Carriers, status::Lookup};
use crate::{
    BoxError, Engine, Overrides, Probe, ResponseBody, StopReason,
    body::Replay,
    clock::{Clock, Tokio, within},
    drive::{Ended, drive},
    plan::Plan,
    report::Identity,
};

/// The most of a discarded response that is read to keep its connection.
const DRAIN_LIMIT: u64 = 256 << 10;

/// The client below a face. It holds the parts of the request that the engine leaves alone.
pub(crate) trait Client {
    type Body: Body<Error: Into<BoxError>> + Unpin;

    /// The URI and extensions of the request, or of its status check, for a hook.
    fn show(&self, aside: Option<&Aside>) -> Result<(Uri, Extensions), BoxError>;

    /// Whether a write's answer may be that of another request, which it was redirected to.
    fn may_redirect_writes(&self) -> bool;

    /// Whether `send` may be called. Nothing is sent.
    fn poll_ready(&mut self, cx: &mut Context<'_>) -> Poll<Result<(), BoxError>>;

    fn send(
        &mut self,
        request: Sendable<'_>,
    ) -> impl Future<Output = Result<Response<Self::Body>, Failure>>;
}

/// What a client is to send in one attempt.
pub(crate) struct Sendable<'a> {
    pub aside: Option<&'a Aside>,
    /// To be taken.
    pub headers: &'a mut HeaderMap,
    pub body: &'a Replay,
    pub probe: &'a Probe,
    /// Whether the server may get the request twice without harm.
    pub is_repeatable: bool,
    /// How long a connection may take, and when the attempt ends.
    pub connect_timeout: Duration,
    pub until: Instant,
}

/// A request to the same origin that is sent in place of the call's own.
pub(crate) struct Aside {
    pub method: Method,
    pub target: PathAndQuery,
}

pub(crate) type Reply<C> = Response<ResponseBody<<C as Client>::Body>>;

/// A request, apart from what its client holds.
pub(crate) struct Message<'a, B> {
    pub method: &'a Method,
    pub target: Target<'a>,
    pub headers: &'a mut HeaderMap,
    /// To be taken.
    pub body: &'a mut Option<B>,
    pub overrides: &'a Overrides,
    /// A last response of known length up to this is read within its attempt's time.
    pub buffer_limit: u64,
}

/// Makes a call over `client`, and leaves its last response in `reply`.
pub(crate) async fn call<C, B>(
    engine: &Engine,
    client: &mut C,
    message: &mut Message<'_, B>,
    reply: &mut Option<Reply<C>>,
) -> Ended
where
    C: Client,
    B: Body<Error: Into<BoxError>> + Send + Unpin + 'static,
{
    let Message { method, target, headers, body, overrides, buffer_limit } = message;
    let mut plan = Plan::new(&engine.0, engine.0.routes.route(method, *target), overrides);
    let storm = engine.0.storm(plan.route.upstream, target.origin);
    // A 429 from where a POST's 303 led says nothing about the POST, and that may be the same URL.
    let is_hearsay = plan.route.safety.is_write() && client.may_redirect_writes();
    if is_hearsay {
        plan.route.not_applied = Default::default();
    }
    let mut body = body.take().map_or(Replay::Whole(Bytes::new()), |body| {
        Replay::new(body, plan.limits.replay_limit, &engine.0.memory)
    });
    let needs_body = (plan.key.pointer().is_some() && plan.wants_key())
        || plan
            .status_check()
            .is_some_and(|check| check.template().is_ok_and(Template::needs_body));
    let read = if needs_body { Box::pin(read_body(&mut plan, &mut body)).await } else { Ok(None) };
    let (mut identity, lookup) = settle(&mut plan, (method, *target), headers, &mut body, read);
    let mut exchange = Exchange {
        body,
        key: identity.key.clone(),
        lookup,
        plan: &plan,
        client,
        method,
        target,
        headers,
        buffer_limit: *buffer_limit,
        is_hearsay,
        credentials: None,
        after_fault: false,
        first_sent: overrides.first_sent,
    };
    drive(&plan, &storm, &mut identity, &mut exchange, reply).await
}

/// Gives the request its key and its id, and works out where it can be looked up.
fn settle<'a>(
    plan: &mut Plan<'a>,
    request: (&Method, Target<'_>),
    headers: &mut HeaderMap,
    body: &mut Replay,
    read: Result<Option<Bytes>, &str>,
) -> (Identity, Option<Box<Lookup<'a>>>) {
    let (mut whole, unread) =
        read.map_or_else(|why| (None, Some(why.into())), |whole| (whole, None));
    let (mut identity, has_key) =
        identity::settle(plan, Carriers { headers, body, whole: &mut whole });
    identity.refusal = unread.or(identity.refusal);
    let Some(check) = plan.status_check() else { return (identity, None) };
    plan.checking = Some(check.kind());
    let key = identity.key.as_ref().filter(|_| has_key);
    match Lookup::new(check, plan, request, key, whole.as_ref()) {
        Ok(lookup) => (identity, Some(Box::new(lookup))),
        Err(problem) => {
            identity.refusal.get_or_insert(problem.into());
            (identity, None)
        }
    }
}

/// Reads a body that holds the key or a value for the status check. One that is known to be too large
/// is left unread, so that it can still be sent once.
async fn read_body(plan: &mut Plan<'_>, body: &mut Replay) -> Result<Option<Bytes>, &'static str> {
    if body.is_oversized() {
        return Ok(None);
    }
    let began = *plan.began.insert(Tokio::now());
    let read = within(plan.deadline(began), body.read_whole()).await;
    let whole = read.ok_or("the body did not arrive in time")?;
    if body.is_crowded_out() {
        plan.refusal_stop = StopReason::TooManyInFlight;
        return Err("the body must be read before it is sent, and other calls fill max_buffered");
    }
    whole
        .map(Some)
        .ok_or("the body must be read before it is sent, and it broke off or is over replay_limit")
}
