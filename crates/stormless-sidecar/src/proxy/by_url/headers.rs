//! The headers that only a by-URL address knows. The Python and Node packages rely on them.

use std::time::Duration;

use http::{HeaderName, HeaderValue, Method, Request, StatusCode};
use stormless::{__private::with_key_seed, Overrides, Policy};
use stormless_core::http::{problem::Code, wire};

use super::table::Destination;
use crate::{Problem, proxy::service::ProxyResponse};

const CONNECT_TIMEOUT_MS: HeaderName = HeaderName::from_static("stormless-connect-timeout-ms");
const KEY_SEED: HeaderName = HeaderName::from_static("stormless-key-seed");
const DESCRIBE: HeaderName = HeaderName::from_static("stormless-describe");
const ERROR: HeaderName = HeaderName::from_static("stormless-error");

fn invalid(detail: &str) -> Problem {
    Problem::bad_request(StatusCode::BAD_REQUEST, detail)
}

/// If `request` only asks about another, gives it that one's method and returns true.
pub(super) fn take_described_method<B>(request: &mut Request<B>) -> Result<bool, Problem> {
    let Some(name) = wire::take(request.headers_mut(), &DESCRIBE) else { return Ok(false) };
    match Method::from_bytes(name.as_bytes()) {
        Ok(method) if request.method() == Method::OPTIONS => *request.method_mut() = method,
        _ => return Err(invalid("Stormless-Describe must name a method, on an OPTIONS request")),
    }
    Ok(true)
}

/// Removes the headers that are meant for this address, and returns what they ask of the call.
pub(super) fn take_overrides<B>(
    request: &mut Request<B>,
    destination: &Destination,
) -> Result<Option<Box<Overrides>>, Problem> {
    if !destination.preserves_case {
        wire::take(request.headers_mut(), &wire::HEADER_CASE);
    }
    let mut overrides = None;
    if let Some(value) = wire::take(request.headers_mut(), &CONNECT_TIMEOUT_MS) {
        let limit = value.to_str().ok().and_then(|text| text.parse().ok());
        let limit =
            limit.ok_or_else(|| invalid("Stormless-Connect-Timeout-Ms must be a number"))?;
        let limit = Duration::from_millis(limit);
        if limit < destination.forwarder.route(request).contract.policy.connect_timeout {
            overrides = Some(Overrides::new().policy(Policy::new().connect_timeout(limit)));
        }
    }
    if let Some(value) = wire::take(request.headers_mut(), &KEY_SEED) {
        let seed =
            seed(&value).ok_or_else(|| invalid("Stormless-Key-Seed must be 64 hex digits"))?;
        overrides = Some(with_key_seed(overrides.unwrap_or_default(), seed));
    }
    Ok(overrides.map(Box::new))
}

fn seed(value: &HeaderValue) -> Option<[u8; 32]> {
    let digits: &[u8; 64] = value.as_bytes().try_into().ok()?;
    let (mut seed, digit) = ([0; 32], |byte: u8| char::from(byte).to_digit(16));
    for (byte, pair) in seed.iter_mut().zip(digits.chunks_exact(2)) {
        *byte = u8::try_from(digit(pair[0])? * 16 + digit(pair[1])?).ok()?;
    }
    Some(seed)
}

/// Tells this proxy's own problem documents from an upstream's, which may be another stormless.
pub(super) fn mark_own_error(mut response: ProxyResponse) -> ProxyResponse {
    match response.extensions().get() {
        Some(&Code(code)) => response.headers_mut().insert(ERROR, HeaderValue::from_static(code)),
        None => wire::take(response.headers_mut(), &ERROR),
    };
    response
}
