//! The follow-up to a 307 or 308: the same key, method and body, at the URL in `Location`.
//!
//! A stored redirect holds the fingerprint that its follow-up will have. That request takes the
//! key's record over, and the redirect moves into the record's summary, from where the first request
//! is still replayed. So the key keeps one record, which always describes its latest run. If the
//! follow-up changes nothing, the redirect becomes the record's response again.

use bytes::Bytes;
use http::{StatusCode, Uri};
use url::Url;

use super::{
    response::StoredResponse,
    summary::{Redirect, RequestSummary},
};
use crate::store::{Record, State, Token};

/// The most redirects that one key follows. Each is kept in the key's record.
pub(crate) const MAX_REDIRECTS: usize = 5;

/// Whether `status` asks the caller to send the same request to another URL.
pub(crate) fn asks_for_resend(status: StatusCode) -> bool {
    matches!(status, StatusCode::TEMPORARY_REDIRECT | StatusCode::PERMANENT_REDIRECT)
}

/// The path and query that `location` leads to. The host is no part of a fingerprint.
pub(crate) fn resolve(from: &Uri, location: &str) -> Option<Uri> {
    let from = Url::parse(&format!("http://host{}", from.path_and_query()?)).ok()?;
    let to = from.join(location).ok()?;
    // `Url` would encode characters in a query that the caller sent, and will send, as they are.
    let written = location.split('#').next()?.split_once('?').map(|(_, query)| query);
    match written.or(to.query()) {
        Some(query) => format!("{}?{query}", to.path()).parse().ok(),
        None => to.path().parse().ok(),
    }
}

/// The stored redirect whose record a follow-up takes over.
#[derive(Clone)]
pub(crate) struct Followed {
    pub token: Token,
    pub answer: Bytes,
}

/// If `request` is the follow-up to the redirect in `record`: that redirect, and all the redirects
/// that have led to `request`.
pub(crate) fn followed_by(
    request: &RequestSummary,
    record: &Record,
) -> Option<(Followed, Vec<Redirect>)> {
    let State::Done(answer) = &record.state else { return None };
    if !asks_for_resend(StoredResponse::status_of(answer)?)
        || StoredResponse::decode(answer.clone())?.follow_up? != request.shared_fingerprint()
    {
        return None;
    }
    let mut stored = RequestSummary::decode(&record.request)?;
    if stored.binding != request.binding {
        return None;
    }
    // They are equal if this follow-up has been here before, and changed nothing.
    if !stored.is_same_request(request) {
        let fingerprint = stored.shared_fingerprint().to_owned();
        stored.redirects.push(Redirect::new(fingerprint, stored.path, answer));
    }
    Some((Followed { token: record.token, answer: answer.clone() }, stored.redirects))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_location_is_read_as_a_client_reads_it() {
        for (location, expected) in [
            ("http://shop.example:8000/v1/orders/?q=it's", "/v1/orders/?q=it's"),
            ("//shop.example/b#part", "/b"),
            ("/v2/orders", "/v2/orders"),
            ("orders/", "/v1/orders/"),
            ("../x?y", "/x?y"),
            ("?b=2", "/v1/orders?b=2"),
        ] {
            let resolved = resolve(&Uri::from_static("/v1/orders?a=1"), location);
            assert_eq!(resolved.unwrap(), expected, "{location}");
        }
    }
}
