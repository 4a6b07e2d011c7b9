//! Puts a request in the form that its connection's HTTP version needs.

use http::{
    HeaderValue, Method, Request, Uri, Version, header,
    uri::{Authority, PathAndQuery},
};
use http_body::Body;
use stormless_core::{Fault, TransportError, config::url::BaseUrl, http::wire};

fn path_of(uri: &Uri) -> PathAndQuery {
    uri.path_and_query().cloned().unwrap_or_else(|| PathAndQuery::from_static("/"))
}

pub(super) fn to_http1(request: &mut Request<impl Body>, host: &HeaderValue) {
    *request.version_mut() = Version::HTTP_11;
    if request.uri().authority().is_some() {
        *request.uri_mut() = path_of(request.uri()).into();
    }
    let is_unsized = request.body().size_hint().exact().is_none();
    let headers = request.headers_mut();
    if !wire::has(headers, &header::HOST) {
        headers.insert(header::HOST, host.clone());
    }
    // Unless told, hyper sends a GET of unknown length with no body at all.
    if is_unsized && !headers.contains_key(header::CONTENT_LENGTH) {
        headers.insert(header::TRANSFER_ENCODING, HeaderValue::from_static("chunked"));
    }
    if wire::has(headers, &header::TE) && !wire::is_hop_by_hop(headers, &header::TE) {
        headers.append(header::CONNECTION, header::TE.into());
    }
}

pub(super) fn to_http2(
    request: &mut Request<impl Body>,
    url: &BaseUrl,
) -> Result<(), TransportError> {
    let invalid = || TransportError::new(Fault::Request).detail("its Host header is not valid");
    let authority = match request.headers_mut().remove(header::HOST) {
        Some(host) => Authority::from_maybe_shared(host).map_err(|_| invalid())?,
        None => request.uri().authority().unwrap_or(url.authority()).clone(),
    };
    let uri = Uri::builder()
        .scheme(url.scheme().clone())
        .authority(authority)
        .path_and_query(path_of(request.uri()));
    *request.uri_mut() = uri.build().map_err(|_| invalid())?;
    *request.version_mut() = Version::HTTP_2;

    let expects_body =
        !matches!(*request.method(), Method::GET | Method::HEAD | Method::DELETE | Method::OPTIONS);
    let length = request.body().size_hint().exact().filter(|length| *length > 0 || expects_body);
    let headers = request.headers_mut();
    if let Some(length) = length {
        headers.entry(header::CONTENT_LENGTH).or_insert_with(|| length.into());
    }
    // HTTP/2 forbids the fields that describe a connection, but for `TE: trailers` (RFC 9113,
    // section 8.2.2). `Proxy-Authorization` is not one of them.
    let takes_trailers = wire::has_member(headers, &header::TE, "trailers");
    let proxy_credentials = wire::take(headers, &header::PROXY_AUTHORIZATION);
    let named = wire::named_hop_by_hop(headers);
    wire::remove_hop_by_hop(headers, &named);
    headers.extend(proxy_credentials.map(|value| (header::PROXY_AUTHORIZATION, value)));
    if takes_trailers {
        headers.insert(header::TE, HeaderValue::from_static("trailers"));
    }
    Ok(())
}
