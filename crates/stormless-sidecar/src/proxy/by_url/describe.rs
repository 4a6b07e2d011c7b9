//! Tells a caller that has lost its response what its request was: a read or a write, and under
//! which key and journal entry. Nothing is sent or changed.

use std::time::Duration;

use bytes::Bytes;
use http::{HeaderValue, Request, Response, StatusCode, header};
use http_body_util::{BodyExt, Limited};
use hyper::body::Incoming;
use serde_json::json;
use stormless::{
    __private::{RecordedCall, Terms},
    Overrides,
};
use stormless_core::http::date;
use stormless_journal::{
    __private::{Options, entry_of},
    Body,
};
use tokio::time::timeout;

use crate::{
    Problem,
    proxy::service::{Forwarder, ProxyResponse, other_body},
};

/// A body matters only if the key is in it. A caller leaves a larger one out.
const MAX_BODY: usize = 1 << 20;
const BODY_TIMEOUT: Duration = Duration::from_secs(5);
/// The key is worth having even if the journal is away.
const JOURNAL_TIMEOUT: Duration = Duration::from_secs(1);

pub(super) async fn describe(
    forwarder: &Forwarder,
    request: Request<Incoming>,
    overrides: Option<Box<Overrides>>,
) -> Result<ProxyResponse, Problem> {
    let has_seed = overrides.as_deref().is_some_and(stormless::__private::has_key_seed);
    let (head, body) = forwarder.complete(request, overrides)?.0.into_parts();
    let Ok(Ok(body)) = timeout(BODY_TIMEOUT, Limited::new(body, MAX_BODY).collect()).await else {
        let detail = "the body of a request to describe must arrive in 5 s, and have at most 1 MiB";
        return Err(Problem::bad_request(StatusCode::BAD_REQUEST, detail));
    };
    let (engine, body) = (&forwarder.engine, body.to_bytes());
    let terms = Terms::of(engine, forwarder.upstream, &head);
    let (is_write, resumed) = (terms.safety().is_write(), terms.first_sent());
    let call = RecordedCall::prepare(engine, terms, head.clone(), Body::from(body.clone())).await;
    // Without a seed, a generated key is not the one that the call had.
    let key = call.key().filter(|(_, is_given)| *is_given || has_seed);

    let mut entry = None;
    if is_write && let Some(journaled) = &forwarder.journaled {
        let request = Request::from_parts(head, Body::from(body));
        let options = Options { home: forwarder.upstream, must_accept: false };
        let found = entry_of(&journaled.journal, engine.clone(), request, options);
        entry = timeout(JOURNAL_TIMEOUT, found).await.ok().flatten();
    }
    let first_sent = entry.and_then(|(_, time)| time).into_iter().chain(resumed).min();
    let document = json!({
        "is_write": is_write,
        "key": key.map(|(key, _)| key.expose()),
        "first_sent": first_sent.map(date::format),
        "journal_id": entry.map(|(id, _)| id.to_string()),
    });
    let mut response = Response::new(other_body(Bytes::from(format!("{document}\n")).into()));
    let json = HeaderValue::from_static("application/json");
    response.headers_mut().insert(header::CONTENT_TYPE, json);
    Ok(response)
}
