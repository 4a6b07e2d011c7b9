//! Settles a request's key and correlation id, before its first attempt.

use std::time::SystemTime;

use bytes::Bytes;
use http::{HeaderMap, header};
use stormless_core::{
    date,
    json::{Pointer, Value},
    wire,
};

use crate::{Key, body::Replay, ids, plan::Plan, report::Identity};

/// A request's parts that can carry a key.
pub(super) struct Carriers<'a> {
    pub headers: &'a mut HeaderMap,
    pub body: &'a mut Replay,
    /// All of the body, if it was needed and could be had.
    pub whole: &'a mut Option<Bytes>,
}

/// Puts the key and the correlation id in the request. Also says whether the server will get
/// exactly one key; if not, that protection is taken out of `plan`.
pub(super) fn settle(plan: &mut Plan<'_>, mut request: Carriers<'_>) -> (Identity, bool) {
    let mut identity = Identity::default();
    let mut has_key = false;
    if plan.route.safety.is_write() || plan.overrides.key.is_some() {
        has_key = settle_key(plan, &mut request, &mut identity).unwrap_or_else(|refusal| {
            identity.refusal = Some(refusal.into());
            false
        });
        // A look-up sends no key, and still needs to know for how long the server kept it.
        if !has_key && plan.overrides.look_up.is_none() {
            plan.distrust_key();
        }
    }
    let headers = request.headers;
    let keys = wire::lines(headers, plan.key.header_name()).filter_map(|key| key.to_str().ok());
    let keys = keys.chain(identity.key.as_ref().map(Key::expose));
    let given =
        wire::correlation_id(headers).map(|given| (given, wire::loggable(given, keys).is_some()));
    identity.correlation_id = match given {
        Some((given, true)) => Some(given.clone()),
        Some(_) => Some(ids::new_id()),
        None if !plan.engine.sends_own_headers => None,
        None => {
            let made = ids::new_id();
            headers.insert(wire::REQUEST_ID, made.clone());
            Some(made)
        }
    };
    (identity, has_key)
}

fn settle_key(
    plan: &Plan<'_>,
    request: &mut Carriers<'_>,
    identity: &mut Identity,
) -> Result<bool, String> {
    let (name, is_wanted) = (plan.key.header_name(), plan.wants_key());
    let pointer = plan.key.pointer().filter(|_| is_wanted);
    let in_body = pointer.zip(request.whole.as_ref()).map(|(pointer, body)| pointer.read(body));
    let mut given = wire::lines(request.headers, name).filter(|line| !wire::is_blank(line));
    identity.key = match (&in_body, &plan.overrides.key, given.next()) {
        (Some(Value::Text(text) | Value::Number(text)), wanted, _) => {
            if wanted.as_ref().is_some_and(|key| key.expose() != text) {
                return Err("the body has another key than the one that was given".into());
            }
            Key::from_text(text).ok()
        }
        (_, Some(key), _) => Some(key.clone()),
        (_, None, Some(first)) => {
            Key::from_header(first).filter(|_| given.all(|line| line == first))
        }
        (Some(Value::Unusable) | None, None, None) if pointer.is_some() => None,
        (_, None, None) if plan.may_make_key() => {
            identity.made_in = Some(name.clone());
            ids::new_key(plan.key.longest())
        }
        (_, None, None) => None,
    };
    drop(given);
    let Some(key) = &identity.key else { return Ok(false) };
    if plan.overrides.look_up.is_some() {
        return Ok(true);
    }
    // A server that cut it short could take two writes for one.
    if is_wanted && key.bare().len() > plan.key.longest() {
        return Err(format!(
            "the key is longer than the {} characters that the endpoint takes",
            plan.key.longest()
        ));
    }
    let mut is_carried = match (pointer, in_body) {
        (Some(_), Some(Value::Text(_) | Value::Number(_))) => true,
        (Some(pointer), _) => put_in_body(pointer, key, request).map(|()| true)?,
        (None, _) => {
            let value =
                if plan.key.is_quoted() { key.quoted() } else { key.header_value().clone() };
            request.headers.insert(name, value);
            !wire::is_hop_by_hop(request.headers, name)
        }
    };
    if let Some(name) = plan.key.first_sent_name().filter(|_| is_wanted) {
        let time = plan.overrides.first_sent.unwrap_or_else(SystemTime::now);
        if let (false, Ok(value)) =
            (request.headers.contains_key(name), date::format_http(time).try_into())
        {
            request.headers.insert(name, value);
            identity.stamped = Some(time);
        }
        is_carried &= !wire::is_hop_by_hop(request.headers, name);
    }
    Ok(is_carried)
}

fn put_in_body(pointer: &Pointer, key: &Key, request: &mut Carriers<'_>) -> Result<(), String> {
    let filled = request.whole.as_ref().and_then(|body| pointer.fill(body, key.expose()));
    let filled = Bytes::from(filled.ok_or_else(|| {
        format!("the key goes at {pointer}, so the body must be a JSON object within replay_limit")
    })?);
    if let Some(length) = request.headers.get_mut(header::CONTENT_LENGTH) {
        *length = filled.len().into();
    }
    request.body.replace(filled.clone());
    *request.whole = Some(filled);
    Ok(())
}
