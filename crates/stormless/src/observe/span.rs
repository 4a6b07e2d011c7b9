//! One span for each attempt over HTTP, with the fields of OpenTelemetry's HTTP client spans.

use std::fmt;

use http::{Method, StatusCode, Version};
use stormless_core::{
    config::url::default_port,
    routing::{Origin, Target},
};
use tracing::{Span, field::Empty};

use crate::{Fault, driver::plan::Plan};

const KNOWN_METHODS: [&str; 10] =
    ["GET", "POST", "PUT", "DELETE", "PATCH", "HEAD", "OPTIONS", "TRACE", "CONNECT", "QUERY"];

/// The fields are computed only if a subscriber wants the span.
pub(crate) fn of_attempt(plan: &Plan, method: &Method, target: Target<'_>, number: u32) -> Span {
    let known = || KNOWN_METHODS.into_iter().find(|known| *known == method);
    let origin = || target.origin.or_else(|| plan.upstream.url.as_ref().map(Origin::of));
    let template = || {
        let (_, path) = plan.contract.name.as_deref()?.split_once(' ')?;
        Some(format!("{}{path}", plan.upstream.url.as_ref().map_or("", |url| url.path())))
    };
    let name = fmt::from_fn(|f| {
        f.write_str(known().unwrap_or("HTTP"))?;
        template().map_or(Ok(()), |template| write!(f, " {template}"))
    });
    // The conventions redact a few query keys, which would miss most secrets. All of it goes.
    let url = fmt::from_fn(|f| {
        if let Some(Origin { tls, host, port }) = origin() {
            write!(f, "{}://{host}", if tls { "https" } else { "http" })?;
            if port != default_port(tls) {
                write!(f, ":{port}")?;
            }
        }
        f.write_str(target.path)
    });
    tracing::info_span!(
        target: "stormless::http",
        "HTTP request",
        otel.name = %name,
        otel.kind = "client",
        otel.status_code = Empty,
        http.request.method = known().unwrap_or("_OTHER"),
        http.request.method_original = known().is_none().then(|| method.as_str()),
        http.request.resend_count = (number > 1).then(|| i64::from(number - 1)),
        http.response.status_code = Empty,
        network.protocol.version = Empty,
        server.address = origin().map(|origin| origin.host.trim_matches(['[', ']'])),
        server.port = origin().map(|origin| i64::from(origin.port)),
        url.full = %url,
        url.template = template(),
        "error.type" = Empty,
    )
}

/// Records how the attempt ended.
pub(crate) fn finish(
    span: &Span,
    status: Option<StatusCode>,
    version: Option<Version>,
    fault: Option<Fault>,
) {
    if span.is_disabled() {
        return;
    }
    if let Some(status) = status {
        span.record("http.response.status_code", i64::from(status.as_u16()));
    }
    if let Some(version) = version {
        let name = match version {
            Version::HTTP_10 => "1.0",
            Version::HTTP_2 => "2",
            Version::HTTP_3 => "3",
            _ => "1.1",
        };
        span.record("network.protocol.version", name);
    }
    let refusal = status.filter(|status| status.as_u16() >= 400);
    if let Some(error) = fault.map(Fault::as_str).or(refusal.as_ref().map(StatusCode::as_str)) {
        span.record("error.type", error);
        span.record("otel.status_code", "ERROR");
    }
}
