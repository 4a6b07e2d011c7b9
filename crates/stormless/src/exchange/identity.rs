//! Settles a request's key and correlation id, before its first attempt.

use http::{HeaderMap, HeaderValue};
use stormless_core::wire;

use crate::{Key, ids, plan::Plan, report::Identity};

/// A caller's id that is longer than this is not logged.
const MAX_CORRELATION_ID: usize = 128;

/// Puts the key and the correlation id in `headers`, and takes the protection of a key out of
/// `plan` unless the server will get exactly one.
pub(super) fn settle(plan: &mut Plan<'_>, headers: &mut HeaderMap) -> Identity {
    let mut identity = Identity::default();
    if plan.route.safety.is_write() || plan.overrides.key.is_some() {
        settle_key(plan, headers, &mut identity);
    }
    let given =
        [wire::REQUEST_ID, wire::TRACEPARENT].into_iter().find_map(|name| headers.get(name));
    identity.correlation_id = Some(match given {
        Some(given) if is_loggable(given, headers, plan) => given.clone(),
        Some(_) => ids::new_id(),
        None => {
            let made = ids::new_id();
            headers.insert(wire::REQUEST_ID, made.clone());
            made
        }
    });
    identity
}

fn settle_key(plan: &mut Plan<'_>, headers: &mut HeaderMap, identity: &mut Identity) {
    let name = plan.key.header_name().clone();
    let mut given = headers.get_all(&name).iter().filter(|line| !wire::is_blank(line));
    identity.key = match (&plan.overrides.key, given.next()) {
        (Some(key), _) => Some(key.clone()),
        (None, Some(first)) => Key::from_header(first).filter(|_| given.all(|line| line == first)),
        (None, None) if plan.may_make_key() => {
            identity.made_in = Some(name.clone());
            ids::new_key()
        }
        (None, None) => None,
    };
    if let Some(key) = &identity.key {
        headers.insert(&name, key.header_value().clone());
    }
    if identity.key.is_none() || wire::is_hop_by_hop(headers, &name) {
        plan.distrust_key();
    }
}

/// Callers often build the request id and the key from one value, and a key is never logged.
fn is_loggable(id: &HeaderValue, headers: &HeaderMap, plan: &Plan<'_>) -> bool {
    let Ok(id) = id.to_str() else { return false };
    let keys = headers.get_all(plan.key.header_name()).iter().filter_map(|key| key.to_str().ok());
    (1..=MAX_CORRELATION_ID).contains(&id.len())
        && id.bytes().all(|byte| byte.is_ascii_graphic())
        && !keys.map(|key| key.trim_matches('"')).any(|key| !key.is_empty() && id.contains(key))
}
