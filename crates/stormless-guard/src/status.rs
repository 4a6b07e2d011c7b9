//! The status routes: `GET` and `DELETE /.stormless/keys/{key}`, below any prefix.

use http::{HeaderValue, Method, Response, StatusCode, header, request::Parts};
use percent_encoding::percent_decode_str;
use serde_json::json;
use stormless_core::{Key, wire};

use crate::{
    Body,
    answer::{Answer, Summary, masked},
    builder::Shared,
    hold::Seen,
    observe,
    refusal::Refusal,
    store::{Claim, State, Token},
};

/// The last segment of `path`, if that is a status route's.
pub(crate) fn segment(path: &str) -> Option<&str> {
    let (route, segment) = path.rsplit_once('/')?;
    route.ends_with("/.stormless/keys").then_some(segment)
}

/// Says how far the key in `segment` has come. `DELETE` first cancels it, if it is absent.
///
/// Only an answer that has a `state` says anything about the key. A refusal is never a 404, which
/// would pass for "absent".
pub(crate) async fn answer<R>(
    guard: &Shared,
    head: &Parts,
    segment: &str,
) -> Result<Response<Body<R>>, Refusal> {
    if !matches!(head.method, Method::GET | Method::HEAD | Method::DELETE) {
        return Err(Refusal::MethodNotAllowed);
    }
    let text = percent_decode_str(segment).decode_utf8().map_err(|_| Refusal::KeyMalformed)?;
    // A leading quote could be the header's or the key's own, and a wrong guess cancels another key.
    let key =
        text.parse::<Key>().ok().filter(|_| !text.starts_with('"')).ok_or(Refusal::KeyMalformed)?;
    let scope = (guard.scope)(head).ok_or(Refusal::ScopeMissing)?;
    let write = Write::named_by(guard, head, &key)?;
    let id = scope.id_of(&key);
    let mut cancellation = None;
    if head.method == Method::DELETE {
        let (token, summary) = (
            Token::random().ok_or(Refusal::StoreUnavailable)?,
            Summary::new(head, &key, &scope, String::new()),
        );
        cancellation =
            Some(Claim::cancelled(id, token, summary.encode(), guard.settings.retention));
    }

    let (status, document) = match guard
        .keeper
        .look(&id, cancellation.as_ref())
        .await
        .map_err(|_| Refusal::StoreUnavailable)?
    {
        Seen::Absent => (StatusCode::NOT_FOUND, json!({ "state": "absent" })),
        Seen::Busy => (StatusCode::ACCEPTED, json!({ "state": "running" })),
        Seen::Record(record) => {
            // A key that is cancelled will run for nobody, whoever cancelled it.
            if record.state != State::Cancelled {
                let stored = Summary::decode(&record.request).ok_or(Refusal::RecordDamaged)?;
                if stored.binding != scope.binding(&key)
                    || write.is_some_and(|write| !write.is(&stored))
                {
                    return Err(Refusal::KeyReused);
                }
            }
            let status = match &record.state {
                State::Running => StatusCode::ACCEPTED,
                State::Unknown => StatusCode::CONFLICT,
                State::Cancelled => StatusCode::GONE,
                State::Done(answer) => {
                    return Ok(done(
                        Answer::decode(answer.clone()).ok_or(Refusal::RecordDamaged)?.status(),
                    ));
                }
            };
            (status, json!({ "state": record.state.as_str() }))
        }
    };
    Ok(respond(status, &document))
}

/// The write that a caller says it is asking about.
struct Write<'a> {
    method: &'a str,
    path: String,
}

impl<'a> Write<'a> {
    /// A write that keys do not cover has run unseen, and must not pass for absent.
    fn named_by(guard: &Shared, head: &'a Parts, key: &Key) -> Result<Option<Self>, Refusal> {
        let Some(line) = head.headers.get(wire::WRITE) else { return Ok(None) };
        let words: Vec<_> =
            str::from_utf8(line.as_bytes()).unwrap_or_default().split(' ').collect();
        let (settings, prefix) = (&guard.settings, head.uri.path().rsplitn(4, '/').last());
        match words[..] {
            [method, key_header, path, ..]
                if settings.methods.iter().any(|covered| covered == method)
                    && settings.key_header == key_header =>
            {
                Ok(Some(Self {
                    method,
                    path: masked(&[prefix.unwrap_or_default(), path].concat(), key),
                }))
            }
            _ => Err(Refusal::WriteNotCovered),
        }
    }

    fn is(&self, stored: &Summary) -> bool {
        self.method == stored.method
            && self.path.trim_end_matches('/') == stored.path.trim_end_matches('/')
    }
}

/// A caller that reads only the status must not take a declined write, or a 5xx, for an applied one.
fn done<R>(stored: StatusCode) -> Response<Body<R>> {
    let status = match stored.as_u16() {
        ..400 => StatusCode::OK,
        400..500 => StatusCode::GONE,
        _ => StatusCode::CONFLICT,
    };
    respond(status, &json!({ "state": "done", "status": stored.as_u16() }))
}

fn respond<R>(status: StatusCode, document: &serde_json::Value) -> Response<Body<R>> {
    observe::request("status");
    let mut response = Response::new(Body::of_bytes(format!("{document}\n").into()));
    *response.status_mut() = status;
    response
        .headers_mut()
        .insert(header::CONTENT_TYPE, HeaderValue::from_static("application/json"));
    response.headers_mut().insert(header::CACHE_CONTROL, HeaderValue::from_static("no-store"));
    response
}
