//! One status check over HTTP.

use std::{pin::pin, time::Instant};

use bytes::Bytes;
use http::{
    HeaderMap, HeaderName, HeaderValue, Method, Response, StatusCode, header, uri::PathAndQuery,
};
use stormless_core::{
    __private::{
        KeyInternals, KeyTermsInternals, ProbeInternals, StatusCheckInternals,
        TransportErrorInternals,
    },
    Purpose,
    call::{Ask, CheckResult, Found},
    config::{CheckKind, Trust, Values, url::BaseUrl},
    http::wire,
    routing::{Target, path},
    time::later,
    transport,
};

use super::{
    Aside, Client, DRAIN_LIMIT, Failure, Reply, Sendable,
    attempt::{Exchange, in_time},
};
use crate::{
    Fault, Key, Probe, ResponseBody, StatusCheck, TransportError,
    body::Replay,
    clock::{Clock, Tokio, within},
    drive::Checked,
    plan::Plan,
};

/// Where one write is looked up.
pub(super) struct Lookup<'a> {
    check: &'a StatusCheck,
    target: PathAndQuery,
    /// How far an answer can be believed by the check's path alone.
    trust: Trust,
    guard: Option<GuardLookup>,
}

/// The headers of a check at the guard.
struct GuardLookup {
    /// The key, where no hop rewrites it.
    key: HeaderValue,
    /// Lets the guard refuse to speak of a write that it does not cover, or of another with this key.
    write: HeaderValue,
}

impl<'a> Lookup<'a> {
    /// Fills the status check's path in. That is done before the write is sent, as afterwards a
    /// missing value would leave no way to find out.
    pub(super) fn new(
        check: &'a StatusCheck,
        plan: &Plan<'_>,
        (method, write): (&Method, Target<'_>),
        key: Option<&Key>,
        body: Option<&Bytes>,
    ) -> Result<Self, String> {
        let template = check.template().map_err(|problem| format!("the status check {problem}"))?;
        if template.needs_body() && body.is_none() {
            return Err(
                "the status check needs a value from the body, which is over replay_limit".into()
            );
        }
        let (is_guard, is_in_body) =
            (check.kind() == CheckKind::Guard, plan.key.pointer().is_some());
        if is_guard && is_in_body {
            return Err("the guard takes keys in a header, and this endpoint in its body".into());
        }
        let url = plan.route.upstream.url.as_ref();
        let base = match url.map(BaseUrl::path) {
            // With no base path to go by, the write's own path is the surest way to its guard.
            None if is_guard => write.path.trim_end_matches('/'),
            base => base.unwrap_or_default(),
        };
        let below = path::below(write.path, base).unwrap_or(write.path);
        let text = key.map(|key| if is_in_body { key.expose().into() } else { key.bare() });
        let mut values = Values {
            parameters: &plan.route.contract.parameters(below),
            key: text.as_deref(),
            body: body.map_or(&[], |body| body),
        };
        let trust = template.trust(&values);
        let mut guard = None;
        if let Some(key) = key.filter(|_| is_guard) {
            let write = format!("{method} {} {below}", plan.key.header_name());
            let write = write.try_into().map_err(|_| "the path cannot be told to the guard")?;
            guard = Some(GuardLookup { key: key.quoted(), write });
            // A rewritten path could make an older guard cancel another key, or could send the
            // DELETE to the service. With no key in the path, such a guard refuses the check.
            if trust != Trust::Full {
                values.key = Some("");
            }
        }
        Ok(Self { check, target: template.fill(base, &values)?, trust, guard })
    }

    /// Whether an answer that says `found` is about this write.
    fn is_believed(&self, found: Found, headers: &HeaderMap) -> bool {
        match (&self.guard, headers.get(wire::KEY)) {
            (Some(guard), Some(named)) => guard.key == named,
            // An older guard does not say which key it has looked up.
            (Some(_), None) => self.trust == Trust::Full,
            (None, _) => self.trust == Trust::Full || found != Found::Absent,
        }
    }
}

impl<C: Client> Exchange<'_, C> {
    pub(super) async fn look_up(&mut self, ask: Ask, now: Instant) -> Checked<Reply<C>> {
        let can_tell = |lookup: &&Lookup<'_>| lookup.guard.is_some() || lookup.trust != Trust::None;
        let Some(Lookup { check, target, .. }) = self.lookup.as_deref().filter(can_tell) else {
            return CheckResult::from(Found::Unknown).into();
        };
        let method = if ask.cancels { Method::DELETE } else { Method::GET };
        let (check, aside) = (*check, Aside { method, target: target.clone() });
        let probe = Probe::new(Purpose::Check, self.after_fault, self.plan.limits.idle_timeout);
        let response = self.ask(&aside, &probe, ask, now).await;
        self.after_fault = response.is_err();
        let (mut head, body) = match response {
            Ok(response) => response.into_parts(),
            Err(Failure { error, .. }) => {
                return Checked {
                    error: Some(error.clone()),
                    ..CheckResult::nothing(&error.signal()).into()
                };
            }
        };

        let status = head.status;
        let signal = transport::read_head(status, &head.headers, None, std::time::SystemTime::now);
        let signal = self.plan.route.upstream.dialect.read(signal, &head.headers);
        let mut body = ResponseBody::new(body, self.plan.limits.idle_timeout);
        if !matches!(within(ask.until, body.read_ahead(DRAIN_LIMIT)).await, Some(Ok(true))) {
            body.clear();
            head.headers = HeaderMap::from_iter(
                head.headers.remove(header::AGE).map(|age| (header::AGE, age)),
            );
            head.headers.insert(wire::BODY_OMITTED, HeaderValue::from_static("true"));
        }
        let mut seen =
            stormless_core::call::read_check(check, &signal, &head.headers, body.buffered());
        let is_believed = |lookup: &Lookup<'_>| lookup.is_believed(seen.found, &head.headers);
        // A redirect may lead to a login page, which answers 200 too.
        if probe.was_redirected() || !self.lookup.as_deref().is_some_and(is_believed) {
            seen = CheckResult::nothing(&signal);
        }
        head.status = StatusCode::OK;
        Checked {
            seen,
            status: Some(status),
            error: None,
            confirmation: Some(Box::new(Response::from_parts(head, body))),
        }
    }

    async fn ask(
        &mut self,
        aside: &Aside,
        probe: &Probe,
        ask: Ask,
        now: Instant,
    ) -> Result<Response<C::Body>, Failure> {
        let mut headers = self.headers.clone();
        let about_the_write: Vec<_> =
            headers.keys().filter(|name| is_about_the_write(name)).cloned().collect();
        let key_headers = [Some(self.plan.key.header_name()), self.plan.key.first_sent_name()];
        for name in about_the_write.iter().chain(key_headers.into_iter().flatten()) {
            headers.remove(name);
        }
        if let Some(guard) = self.lookup.as_ref().and_then(|lookup| lookup.guard.as_ref()) {
            headers.insert(wire::KEY, guard.key.clone());
            headers.insert(wire::WRITE, guard.write.clone());
            self.tell_first_sent(&mut headers);
        }
        headers.insert(header::CACHE_CONTROL, HeaderValue::from_static("no-cache"));
        headers.insert(header::ACCEPT_ENCODING, HeaderValue::from_static("identity"));
        if self.plan.engine.sends_own_headers {
            wire::set_timeout(&mut headers, ask.until - now);
        }
        self.prepare(ask.number, ask.until, &mut headers, Some(aside)).await?;
        // Under other credentials the write would seem absent.
        if self.changes_credentials(&headers) {
            return Err(TransportError::new(Fault::Request)
                .detail("the credentials have changed")
                .into());
        }
        let connect_timeout = self.plan.limits.connect_timeout;
        let sendable = Sendable {
            aside: Some(aside),
            headers: &mut headers,
            body: &Replay::Whole(Bytes::new()),
            probe,
            is_repeatable: true,
            connect_timeout,
            until: ask.until,
        };
        let connect_by = later(Tokio::now(), connect_timeout).min(ask.until);
        in_time(pin!(self.client.send(sendable)), probe, connect_by, ask.until).await
    }
}

/// A check keeps every other header of the write, since any of them may say who is calling.
fn is_about_the_write(name: &HeaderName) -> bool {
    let name = name.as_str();
    name.starts_with("content-")
        || name.starts_with("if-")
        || name.contains("method-override")
        || matches!(
            name,
            "digest"
                | "expect"
                | "idempotency-key"
                | "prefer"
                | "range"
                | "repr-digest"
                | "stormless-attempt-id"
                | "trailer"
                | "transfer-encoding"
                | "upgrade"
                | "x-http-method"
        )
}
