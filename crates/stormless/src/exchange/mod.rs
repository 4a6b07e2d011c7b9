//! One attempt over HTTP, for every face that speaks it.

pub(crate) mod failure;
mod identity;
mod status;

use std::{
    pin::{Pin, pin},
    time::{Duration, Instant},
};

use bytes::Bytes;
use http::{Extensions, HeaderMap, HeaderValue, Method, Response, Uri, uri::PathAndQuery};
use http_body::Body;
use stormless_core::{
    Purpose,
    call::{Ask, Call, Turn},
    path,
    routes::Target,
    signal,
    status::Template,
    time::later,
    upstream::BaseUrl,
    wire,
};
use tracing::Instrument;

pub(crate) use self::failure::Failure;
use self::{identity::Carriers, status::Lookup};
use crate::{
    BoxError, Engine, Fault, Key, Outgoing, Overrides, Probe, RequestBody, ResponseBody,
    ResponseHead, StopReason, TransportError,
    body::Replay,
    clock::{Clock, Tokio, within},
    drive::{Checked, Ended, Face, Tried, drive},
    ids,
    observe::{Names, span},
    plan::{Credentials, Plan},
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

    /// Waits until `send` may be called. Nothing is sent.
    async fn ready(&mut self) -> Result<(), BoxError>;

    async fn send(&mut self, request: Sendable<'_>) -> Result<Response<Self::Body>, Failure>;
}

/// What a client is to send in one attempt.
pub(crate) struct Sendable<'a> {
    pub aside: Option<&'a Aside>,
    pub headers: HeaderMap,
    pub body: RequestBody,
    pub probe: &'a Probe,
    /// How long a connection may take, and when the attempt ends.
    pub connect_timeout: Duration,
    pub until: Instant,
}

/// A request to the same origin that is sent in place of the call's own.
pub(crate) struct Aside {
    pub method: Method,
    pub target: PathAndQuery,
}

type Reply<C> = Response<ResponseBody<<C as Client>::Body>>;

/// A request, apart from what its client holds.
pub(crate) struct Message<'a, B> {
    pub method: &'a Method,
    pub target: Target<'a>,
    pub headers: HeaderMap,
    pub body: B,
    pub overrides: &'a Overrides,
    /// A last response of known length up to this is read within its attempt's time.
    pub buffer_limit: u64,
}

/// Makes a call over `client`.
pub(crate) async fn call<C, B>(
    engine: &Engine,
    client: C,
    message: Message<'_, B>,
) -> Ended<Reply<C>>
where
    C: Client,
    B: Body<Error: Into<BoxError>> + Send + Unpin + 'static,
{
    let Message { method, target, mut headers, body, overrides, buffer_limit } = message;
    let mut plan = Plan::new(&engine.0, engine.0.routes.route(method, target), overrides);
    let storm = engine.0.storm(plan.route.site, target.origin);
    // A 429 from where a POST's 303 led says nothing about the POST, and that may be the same URL.
    let is_hearsay = plan.route.safety.is_write() && client.may_redirect_writes();
    if is_hearsay {
        plan.route.not_applied = Default::default();
    }
    let mut body = Replay::new(body, plan.limits.replay_limit, &engine.0.memory);
    let needs_body = (plan.key.pointer().is_some() && plan.wants_key())
        || plan
            .status_check()
            .is_some_and(|check| check.template().is_ok_and(Template::needs_body));
    let read = if needs_body { Box::pin(read_body(&mut plan, &mut body)).await } else { Ok(None) };
    let mut whole = read.clone().unwrap_or_default();
    let carriers = Carriers { headers: &mut headers, body: &mut body, whole: &mut whole };
    let (mut identity, has_key) = identity::settle(&mut plan, carriers);
    let key = identity.key.as_ref().filter(|_| has_key);
    let lookup = plan.status_check().map(|check| {
        plan.checking = Some(check.checking());
        Lookup::new(check, &plan, (method, target), key, whole.as_ref()).map(Box::new)
    });
    let (lookup, unfit) = match lookup.transpose() {
        Ok(lookup) => (lookup, None),
        Err(problem) => (None, Some(problem.into())),
    };
    identity.refusal = read.err().map(Into::into).or(identity.refusal).or(unfit);
    drop(whole);
    let mut exchange = Exchange {
        body,
        key: identity.key.clone(),
        lookup,
        plan: &plan,
        client,
        method,
        target,
        headers,
        buffer_limit,
        is_hearsay,
        credentials: None,
        after_fault: false,
    };
    drive(&plan, &storm, identity, &mut exchange).await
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

struct Exchange<'a, C> {
    plan: &'a Plan<'a>,
    client: C,
    method: &'a Method,
    target: Target<'a>,
    headers: HeaderMap,
    body: Replay,
    buffer_limit: u64,
    is_hearsay: bool,
    key: Option<Key>,
    lookup: Option<Box<Lookup<'a>>>,
    /// Those of the attempt that raised the doubt, where the key holds only for them.
    credentials: Option<Credentials>,
    after_fault: bool,
}

impl<C: Client> Face for Exchange<'_, C> {
    type Clock = Tokio;
    type Reply = Reply<C>;

    async fn attempt(
        &mut self,
        turn: Turn,
        now: Instant,
        call: &Call<'_>,
    ) -> Result<Tried<Reply<C>>, StopReason> {
        let mut headers = self.headers.clone();
        wire::set_timeout(&mut headers, turn.until - now);
        // An id that the caller passed on belongs to another request, and so does its proof.
        let attempt_id = (self.plan.route.safety.is_write() && !self.is_hearsay).then(ids::new_id);
        match &attempt_id {
            Some(id) => headers.insert(wire::ATTEMPT_ID, id.clone()),
            None => headers.remove(wire::ATTEMPT_ID),
        };
        let prepared = within(turn.until, self.prepare(turn.number, headers, None)).await;
        let now = Tokio::now();
        let headers = match prepared {
            Some(Ok(headers)) if now < turn.until => headers,
            Some(Err(failure)) => return Ok(failure.into_tried(true)),
            _ => {
                return Ok(Failure::from(
                    TransportError::new(Fault::Timeout).detail("it was not ready to be sent"),
                )
                .into_tried(true));
            }
        };
        self.check_credentials(turn, &headers)?;

        let span = span::of_attempt(&self.plan.route, self.method, self.target, turn.number);
        let tried = self
            .exchange(headers, attempt_id, now, turn.until, call)
            .instrument(span.clone())
            .await;
        span::finish(
            &span,
            tried.status,
            tried.reply.as_ref().map(Response::version),
            tried.signal.fault(),
        );
        Ok(tried)
    }

    async fn check(&mut self, ask: Ask, now: Instant) -> Checked<Reply<C>> {
        self.look_up(ask, now).await
    }

    fn scope(&self, with_endpoint: bool) -> u64 {
        let (base, whole) =
            (self.plan.route.site.url.as_ref().map_or("", BaseUrl::path), self.target.path);
        let unlisted = (self.method, path::below(whole, base).unwrap_or(whole));
        self.plan.scope(with_endpoint, Some(unlisted), &self.credentials_in(&self.headers))
    }

    async fn set_aside(&mut self, mut reply: Reply<C>, until: Instant) -> Option<Reply<C>> {
        let read = within(until, reply.body_mut().read_ahead(DRAIN_LIMIT)).await;
        // Header values pin the connection's buffer too.
        for value in reply.headers_mut().values_mut() {
            if let Ok(mut copy) = HeaderValue::from_bytes(value.as_bytes()) {
                copy.set_sensitive(value.is_sensitive());
                *value = copy;
            }
        }
        (matches!(read, Some(Ok(true))) && reply.body_mut().detach(&self.plan.engine.memory))
            .then_some(reply)
    }

    async fn hand_back(&mut self, mut reply: Reply<C>, until: Instant) -> Option<Reply<C>> {
        self.buffer(reply.body_mut(), until).await.ok().map(|()| reply)
    }

    fn is_replayable(&self) -> bool {
        self.body.is_replayable()
    }

    fn rewind(&mut self) -> bool {
        self.body.rewind()
    }
}

impl<C: Client> Exchange<'_, C> {
    /// Does all that comes before sending. The hook runs last, so that what it signs is fresh.
    async fn prepare(
        &mut self,
        number: u32,
        headers: HeaderMap,
        aside: Option<&Aside>,
    ) -> Result<HeaderMap, Failure> {
        if aside.is_none()
            && let Some(failure) = self.broken_body()
        {
            return Err(failure);
        }
        self.client.ready().await.map_err(|cause| Failure {
            error: TransportError::caused_by(Fault::Other, &*cause).permanent(),
            cause: Some(cause),
        })?;
        let hooks = &self.plan.engine.hooks.before_attempt;
        if hooks.is_empty() {
            return Ok(headers);
        }
        let (uri, extensions) = self
            .client
            .show(aside)
            .map_err(|cause| Failure::of_request("its URL is not valid", cause))?;
        let upstream = self.plan.route.site.name.clone();
        let name = self.plan.key.header_name();
        let key = self.key.as_ref().and(headers.get(name)).cloned();
        let mut request = Outgoing {
            number,
            is_status_check: aside.is_some(),
            upstream,
            method: aside.map_or(self.method, |aside| &aside.method).clone(),
            uri,
            headers,
            extensions,
            body: if aside.is_some() { Some(Bytes::new()) } else { self.body.whole() },
        };
        for hook in hooks {
            request = hook(request)
                .await
                .map_err(|cause| Failure::of_request("the before_attempt hook failed", cause))?;
        }
        let mut headers = request.headers;
        if let Some(key) = key {
            headers.insert(name, key);
        }
        Ok(headers)
    }

    /// A server that keeps keys for each credential would take a repeat under a new one for a new
    /// write.
    fn check_credentials(&mut self, turn: Turn, headers: &HeaderMap) -> Result<(), StopReason> {
        if !(self.plan.key.is_per_credential() && self.plan.wants_key()) {
            return Ok(());
        }
        let sent = self.credentials_in(headers);
        if turn.in_doubt && self.credentials.as_ref().is_some_and(|earlier| *earlier != sent) {
            return Err(StopReason::UnknownResult);
        }
        self.credentials = Some(sent);
        Ok(())
    }

    fn credentials_in(&self, headers: &HeaderMap) -> Credentials {
        let names = self.plan.route.site.credential_headers.iter();
        names.map(|name| headers.get_all(name).iter().cloned().collect()).collect()
    }

    async fn exchange(
        &mut self,
        headers: HeaderMap,
        attempt_id: Option<HeaderValue>,
        now: Instant,
        until: Instant,
        call: &Call<'_>,
    ) -> Tried<Reply<C>> {
        let limits = &self.plan.limits;
        let purpose = if self.plan.route.safety.is_write() {
            Purpose::Write(self.key.clone())
        } else {
            Purpose::Read
        };
        let probe = Probe::new(purpose, self.after_fault, limits.idle_timeout);
        let connect_by = later(now, limits.connect_timeout).min(until);
        let response = {
            let sendable = Sendable {
                aside: None,
                headers,
                body: self.body.reader(),
                probe: &probe,
                connect_timeout: limits.connect_timeout,
                until,
            };
            in_time(pin!(self.client.send(sendable)), &probe, connect_by, until).await
        };
        self.after_fault = response.is_err();
        let (head, body) = match response {
            Ok(response) => response.into_parts(),
            Err(failure) => {
                let tried = self.blame_body(failure).into_tried(probe.revoke());
                let signal = if probe.saw_success() {
                    signal::after_success(tried.signal)
                } else {
                    tried.signal
                };
                return Tried { signal, ..tried };
            }
        };

        let seen = ResponseHead {
            names: Names::of(&self.plan.route),
            dialect: &self.plan.route.site.dialect,
            status: head.status,
            headers: &head.headers,
        };
        let mut signal = self.plan.engine.hooks.read(&seen, attempt_id.as_ref());
        if self.is_hearsay || (probe.is_write() && probe.was_redirected()) {
            signal = signal::second_hand(signal, probe.was_redirected());
        }
        let (status, mut body) = (Some(head.status), ResponseBody::new(body, limits.idle_timeout));
        // A response that may be discarded is not waited for: its head says enough.
        if call.is_final(&signal)
            && let Err(error) = self.buffer(&mut body, until).await
        {
            return Tried {
                signal: signal::cut_short(signal, error.fault()),
                status,
                reply: None,
                error: Some(error),
                cause: None,
            };
        }
        Tried {
            signal,
            status,
            reply: Some(Response::from_parts(head, body)),
            error: None,
            cause: None,
        }
    }

    /// Reads `body` by `until`, if it is small enough to be buffered.
    async fn buffer(
        &mut self,
        body: &mut ResponseBody<C::Body>,
        until: Instant,
    ) -> Result<(), TransportError> {
        if let Some(size) = body.size_hint().exact()
            && (1..=self.buffer_limit).contains(&size)
        {
            within(until, body.hold(size, &self.plan.engine.memory))
                .await
                .ok_or(TransportError::new(Fault::Timeout))??;
        }
        Ok(())
    }

    /// Puts a failure down to the caller's own body, if that is what held the attempt up.
    fn blame_body(&self, failure: Failure) -> Failure {
        match self.broken_body() {
            Some(failure) => failure,
            None if failure.error.fault() == Fault::Timeout && self.body.is_stalled() => {
                TransportError::new(Fault::RequestStalled).into()
            }
            None => failure,
        }
    }

    fn broken_body(&self) -> Option<Failure> {
        self.body.take_failure().map(|cause| Failure::of_request("its body broke off", cause))
    }
}

/// Runs `sent` until `until`, or until `connect_by` if it has then provably not left.
async fn in_time<T>(
    mut sent: Pin<&mut impl Future<Output = Result<T, Failure>>>,
    probe: &Probe,
    connect_by: Instant,
    until: Instant,
) -> Result<T, Failure> {
    for limit in [connect_by, until] {
        match within(limit, &mut sent).await {
            Some(result) => return result,
            None if probe.revoke() => return Err(TransportError::new(Fault::ConnectTimeout).into()),
            None => {}
        }
    }
    if probe.is_downloading() {
        sent.await
    } else {
        Err(TransportError::new(Fault::Timeout).into())
    }
}
