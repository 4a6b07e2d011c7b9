//! Settles a request's key and correlation id, before its first attempt.

use http::HeaderMap;
use stormless_core::wire;

use crate::{Key, ids, plan::Plan, report::Identity};

/// Puts the key and the correlation id in `headers`, and takes the protection of a key out of
/// `plan` unless the server will get exactly one.
pub(super) fn settle(plan: &mut Plan<'_>, headers: &mut HeaderMap) -> Identity {
    let mut identity = Identity::default();
    if plan.route.safety.is_write() || plan.overrides.key.is_some() {
        settle_key(plan, headers, &mut identity);
    }
    let keys = headers.get_all(plan.key.header_name()).iter().filter_map(|key| key.to_str().ok());
    identity.correlation_id = Some(match wire::correlation_id(headers) {
        Some(given) if wire::loggable(given, keys).is_some() => given.clone(),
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
