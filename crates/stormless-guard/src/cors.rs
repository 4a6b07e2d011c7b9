//! Lets a page in a browser read what the guard adds to an exchange. The service's own responses keep
//! the service's CORS policy.

use http::{HeaderMap, HeaderValue, Method, Request, Response, StatusCode, header};
use stormless_core::http::wire;

use crate::{Body, handler::OwnResponse};

const EXPOSED: HeaderValue = HeaderValue::from_static(
    "idempotent-replayed, retry-after, stormless-body-omitted, stormless-key, stormless-not-applied, \
     stormless-outcome, x-should-retry",
);

pub(crate) struct Origin {
    of_request: HeaderValue,
    /// What to send in `Access-Control-Allow-Origin`.
    allowed: HeaderValue,
}

/// The request's origin, if it is one of `allowed`.
pub(crate) fn allowed_origin(allowed: &[HeaderValue], request: &HeaderMap) -> Option<Origin> {
    let origin = request.get(header::ORIGIN)?;
    let listed = allowed.iter().find(|listed| *listed == origin);
    let listed = listed.or_else(|| allowed.iter().find(|listed| *listed == "*"))?;
    Some(Origin { of_request: origin.clone(), allowed: listed.clone() })
}

/// The response to a browser that asks whether it may use a status route, if `request` is that question.
pub(crate) fn preflight<B, R>(request: &Request<B>) -> Option<Response<Body<R>>> {
    let asked = request.headers();
    if request.method() != Method::OPTIONS
        || !asked.contains_key(header::ACCESS_CONTROL_REQUEST_METHOD)
    {
        return None;
    }
    let mut response = Response::new(Body::of_bytes(Default::default()));
    *response.status_mut() = StatusCode::NO_CONTENT;
    response.extensions_mut().insert(OwnResponse);
    let headers = response.headers_mut();
    let methods = HeaderValue::from_static("GET, HEAD, DELETE");
    headers.insert(header::ACCESS_CONTROL_ALLOW_METHODS, methods);
    for names in asked.get_all(header::ACCESS_CONTROL_REQUEST_HEADERS) {
        headers.append(header::ACCESS_CONTROL_ALLOW_HEADERS, names.clone());
    }
    Some(response)
}

/// Adds the CORS headers for `origin` to a response.
pub(crate) fn allow<R>(origin: Origin, response: &mut Response<R>) {
    let is_own = response.extensions().get::<OwnResponse>().is_some();
    let headers = response.headers_mut();
    // A replay has the headers of the first request, which may have come from no browser at all.
    // One that the service allowed for this very origin keeps that, since `*` would allow less.
    let stored = headers.get(header::ACCESS_CONTROL_ALLOW_ORIGIN);
    if is_own && stored != Some(&origin.of_request) {
        let origin = origin.allowed;
        if origin == "*" {
            headers.remove(header::ACCESS_CONTROL_ALLOW_CREDENTIALS);
        } else {
            let yes = HeaderValue::from_static("true");
            headers.insert(header::ACCESS_CONTROL_ALLOW_CREDENTIALS, yes);
        }
        headers.insert(header::ACCESS_CONTROL_ALLOW_ORIGIN, origin);
        if !wire::has_member(headers, &header::VARY, "origin") {
            headers.append(header::VARY, HeaderValue::from_static("origin"));
        }
    }
    if headers.contains_key(header::ACCESS_CONTROL_ALLOW_ORIGIN) {
        headers.append(header::ACCESS_CONTROL_EXPOSE_HEADERS, EXPOSED);
    }
}
