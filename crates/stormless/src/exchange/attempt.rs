//! One attempt over HTTP.

use std::{
    future::poll_fn,
    pin::{Pin, pin},
    task::Poll,
    time::{Instant, SystemTime},
};

use bytes::Bytes;
use http::{HeaderMap, HeaderValue, Method, Response};
use http_body::Body;
use stormless_core::{
    __private::{KeyTermsInternals, ProbeInternals},
    Purpose,
    call::{Ask, Call, Turn},
    config::url::BaseUrl,
    http::{date, wire},
    routing::{Target, path},
    time::later,
    transport,
};
use tracing::Instrument;

use super::{Aside, Client, DRAIN_LIMIT, Failure, Reply, Sendable, status::Lookup};
use crate::{
    Fault, Key, Outgoing, Probe, ResponseBody, ResponseHead, StopReason, TransportError,
    body::Replay,
    clock::{Clock, Tokio, within},
    drive::{Checked, Face, Tried},
    ids,
    observe::{Names, span},
    plan::{Credentials, Plan},
};

pub(super) struct Exchange<'a, C> {
    pub plan: &'a Plan<'a>,
    pub client: &'a mut C,
    pub method: &'a Method,
    pub target: &'a Target<'a>,
    pub headers: &'a mut HeaderMap,
    pub body: Replay,
    pub buffer_limit: u64,
    pub is_hearsay: bool,
    pub key: Option<Key>,
    pub lookup: Option<Box<Lookup<'a>>>,
    /// Those of the attempt that raised the doubt, where the key holds only for them.
    pub credentials: Option<Credentials>,
    pub after_fault: bool,
    /// When the attempt that raised the doubt was made, for a keyed write.
    pub first_sent: Option<SystemTime>,
}

impl<C: Client> Face for Exchange<'_, C> {
    type Clock = Tokio;
    type Reply = Reply<C>;

    async fn attempt(
        &mut self,
        turn: Turn,
        mut now: Instant,
        call: &Call<'_>,
        slot: &mut Option<Reply<C>>,
    ) -> Result<Tried, StopReason> {
        // The copy is kept, as only the original has room for more headers.
        let mut headers = std::mem::replace(self.headers, self.headers.clone());
        let sends_own = self.plan.engine.sends_own_headers;
        if sends_own {
            wire::set_timeout(&mut headers, turn.until - now);
        }
        if self.key.is_some() && !turn.in_doubt {
            self.first_sent = Some(SystemTime::now());
        } else if self.key.is_some() && sends_own {
            self.tell_first_sent(&mut headers);
        }
        // An id that the caller passed on belongs to another request, and so does its proof.
        let attempt_id =
            (sends_own && self.plan.route.safety.is_write() && !self.is_hearsay).then(ids::new_id);
        match &attempt_id {
            Some(id) => headers.insert(wire::ATTEMPT_ID, id.clone()),
            None => wire::take(&mut headers, &wire::ATTEMPT_ID),
        };
        if let Some(failure) = self.broken_body() {
            return Ok(failure.into_tried(true));
        }
        let readiness = poll_fn(|cx| Poll::Ready(self.client.poll_ready(cx))).await;
        match readiness {
            Poll::Ready(Err(cause)) => return Ok(Failure::of_unready(cause).into_tried(true)),
            Poll::Ready(Ok(())) if self.plan.engine.hooks.before_attempt.is_empty() => {}
            // Boxed, as few attempts need it.
            _ => match Box::pin(self.prepare(turn.number, turn.until, &mut headers, None)).await {
                Ok(ready_at) => now = ready_at,
                Err(failure) => return Ok(failure.into_tried(true)),
            },
        }
        self.check_credentials(turn, &headers)?;

        let span = span::of_attempt(&self.plan.route, self.method, *self.target, turn.number);
        let tried =
            pin!(self.exchange(&mut headers, attempt_id.as_ref(), now, turn.until, call, slot))
                .instrument(span.clone())
                .await;
        let version = slot.as_ref().filter(|_| tried.has_reply).map(Response::version);
        span::finish(&span, tried.status, version, tried.signal.fault());
        Ok(tried)
    }

    async fn check(&mut self, ask: Ask, now: Instant) -> Checked<Reply<C>> {
        self.look_up(ask, now).await
    }

    fn scope(&self, with_endpoint: bool) -> u64 {
        let (base, whole) =
            (self.plan.route.upstream.url.as_ref().map_or("", BaseUrl::path), self.target.path);
        let unlisted = (self.method, path::below(whole, base).unwrap_or(whole));
        self.plan.scope(with_endpoint, Some(unlisted), &self.credentials_in(self.headers))
    }

    async fn set_aside(&mut self, reply: &mut Reply<C>, until: Instant) -> bool {
        let read = within(until, reply.body_mut().read_ahead(DRAIN_LIMIT)).await;
        // Header values pin the connection's buffer too.
        for value in reply.headers_mut().values_mut() {
            if let Ok(mut copy) = HeaderValue::from_bytes(value.as_bytes()) {
                copy.set_sensitive(value.is_sensitive());
                *value = copy;
            }
        }
        matches!(read, Some(Ok(true))) && reply.body_mut().detach(&self.plan.engine.memory)
    }

    async fn hand_back(&mut self, reply: &mut Reply<C>, until: Instant) -> bool {
        self.buffer(reply.body_mut(), until).await.is_ok()
    }

    fn is_replayable(&self) -> bool {
        self.body.is_replayable()
    }

    fn rewind(&mut self) -> bool {
        self.body.rewind()
    }
}

impl<C: Client> Exchange<'_, C> {
    /// Lets a guard see that the write is older than records that its store has lost.
    pub(super) fn tell_first_sent(&self, headers: &mut HeaderMap) {
        if let Some(Ok(time)) = self.first_sent.map(|time| date::format(time).try_into()) {
            headers.entry(wire::FIRST_SENT).or_insert(time);
        }
    }

    /// Does all that comes before sending, by `until`, and says when it was done.
    pub(super) async fn prepare(
        &mut self,
        number: u32,
        until: Instant,
        headers: &mut HeaderMap,
        aside: Option<&Aside>,
    ) -> Result<Instant, Failure> {
        let prepared = async {
            poll_fn(|cx| self.client.poll_ready(cx)).await.map_err(Failure::of_unready)?;
            // Last, so that what they sign is fresh.
            self.run_hooks(number, headers, aside).await
        };
        let (prepared, now) = (within(until, prepared).await.transpose()?, Tokio::now());
        if prepared.is_none() || now >= until {
            return Err(TransportError::new(Fault::Timeout)
                .detail("it was not ready to be sent")
                .into());
        }
        Ok(now)
    }

    async fn run_hooks(
        &mut self,
        number: u32,
        headers: &mut HeaderMap,
        aside: Option<&Aside>,
    ) -> Result<(), Failure> {
        let hooks = &self.plan.engine.hooks.before_attempt;
        if hooks.is_empty() {
            return Ok(());
        }
        let (uri, extensions) = self
            .client
            .show(aside)
            .map_err(|cause| Failure::of_request("its URL is not valid", cause))?;
        let upstream = self.plan.route.upstream.name.clone();
        let name = self.plan.key.header_name();
        let key = self.key.as_ref().and(headers.get(name)).cloned();
        let mut request = Outgoing {
            number,
            is_status_check: aside.is_some(),
            upstream,
            method: aside.map_or(self.method, |aside| &aside.method).clone(),
            uri,
            headers: std::mem::take(headers),
            extensions,
            body: if aside.is_some() { Some(Bytes::new()) } else { self.body.whole() },
        };
        for hook in hooks {
            request = hook(request)
                .await
                .map_err(|cause| Failure::of_request("the before_attempt hook failed", cause))?;
        }
        *headers = request.headers;
        if let Some(key) = key {
            headers.insert(name, key);
        }
        Ok(())
    }

    /// A server that keeps keys for each credential would take a repeat under a new one for a new
    /// write.
    fn check_credentials(&mut self, turn: Turn, headers: &HeaderMap) -> Result<(), StopReason> {
        if !(self.plan.key.is_per_credential() && self.plan.wants_key()) {
            return Ok(());
        }
        if turn.in_doubt && self.changes_credentials(headers) {
            return Err(StopReason::UnknownResult);
        }
        self.credentials = Some(self.credentials_in(headers));
        Ok(())
    }

    pub(super) fn changes_credentials(&self, headers: &HeaderMap) -> bool {
        self.credentials.as_ref().is_some_and(|earlier| *earlier != self.credentials_in(headers))
    }

    fn credentials_in(&self, headers: &HeaderMap) -> Credentials {
        let names = self.plan.route.upstream.credential_headers.iter();
        names.map(|name| headers.get_all(name).iter().cloned().collect()).collect()
    }

    async fn exchange(
        &mut self,
        headers: &mut HeaderMap,
        attempt_id: Option<&HeaderValue>,
        now: Instant,
        until: Instant,
        call: &Call<'_>,
        slot: &mut Option<Reply<C>>,
    ) -> Tried {
        let limits = &self.plan.limits;
        let purpose = if self.plan.route.safety.is_write() {
            Purpose::Write(self.key.clone())
        } else {
            Purpose::Read
        };
        let probe = Probe::new(purpose, self.after_fault, limits.idle_timeout);
        let connect_by = later(now, limits.connect_timeout).min(until);
        let sendable = Sendable {
            aside: None,
            headers,
            body: &self.body,
            probe: &probe,
            is_repeatable: call.permits_repeat(),
            connect_timeout: limits.connect_timeout,
            until,
        };
        let sent = in_time(pin!(self.client.send(sendable)), &probe, connect_by, until).await;
        self.after_fault = sent.is_err();
        let response = match sent {
            Ok(response) => response,
            Err(failure) => {
                let tried = self.blame_body(failure).into_tried(probe.revoke());
                let signal = if probe.saw_success() {
                    transport::after_success(tried.signal)
                } else {
                    tried.signal
                };
                return Tried { signal, ..tried };
            }
        };

        // The earlier reply comes back if this one turns out to be cut.
        let earlier = slot.take().map(Box::new);
        let response =
            slot.insert(response.map(|body| ResponseBody::new(body, limits.idle_timeout)));
        let status = response.status();
        let seen = ResponseHead {
            names: Names::of(&self.plan.route),
            dialect: &self.plan.route.upstream.dialect,
            status,
            headers: response.headers(),
        };
        let mut signal = self.plan.engine.hooks.read(&seen, attempt_id);
        if self.is_hearsay || (probe.is_write() && probe.was_redirected()) {
            signal = transport::possibly_redirected(signal, probe.was_redirected());
        }
        let mut error = None;
        // A response that may be discarded is not waited for: its head says enough.
        if self.buffer_limit > 0
            && call.is_final(&signal)
            && let Err(cut) = self.buffer(response.body_mut(), until).await
        {
            (signal, error) = (transport::cut_short(signal, cut.fault()), Some(cut));
            *slot = earlier.map(|boxed| *boxed);
        }
        Tried { signal, status: Some(status), has_reply: error.is_none(), error, cause: None }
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
pub(super) async fn in_time<T>(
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
