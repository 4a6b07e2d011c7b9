//! The error responses that a sidecar or the guard generates itself.

use bytes::Bytes;
use http::{HeaderValue, Response, StatusCode, header};
use serde_json::{Map, Value};

/// An RFC 9457 problem document. It repeats nothing from the request, but for the key of an
/// unknown write.
#[derive(Debug)]
#[must_use]
pub struct Problem {
    status: StatusCode,
    code: &'static str,
    members: Map<String, Value>,
}

/// An extension of a problem's response: its text, for a caller that cannot read the body.
#[derive(Clone, Debug)]
pub struct Explanation(pub String);

/// An extension of a problem's response: its code.
#[derive(Clone, Copy, Debug)]
pub struct Code(pub &'static str);

impl Problem {
    /// A problem of type `urn:stormless:<code>`. One code always has one `title`.
    pub fn new(status: StatusCode, code: &'static str, title: &str) -> Self {
        Self { status, code, members: Map::new() }
            .with("type", format!("urn:stormless:{code}"))
            .with("title", title)
            .with("status", status.as_u16())
    }

    /// A request that is refused before anything is sent.
    pub fn bad_request(status: StatusCode, detail: impl Into<String>) -> Self {
        Self::new(status, "bad-request", "The request cannot be forwarded")
            .with("detail", detail.into())
    }

    /// Adds a member.
    pub fn with(mut self, name: &str, value: impl Into<Value>) -> Self {
        self.members.insert(name.to_owned(), value.into());
        self
    }

    /// The document as a response.
    pub fn into_response(self) -> Response<Bytes> {
        let parts = ["title", "detail"].map(|name| self.members.get(name).and_then(Value::as_str));
        let text = parts.into_iter().flatten().collect::<Vec<_>>().join(": ");
        let mut response = Response::new(format!("{}\n", Value::Object(self.members)).into());
        *response.status_mut() = self.status;
        let media_type = HeaderValue::from_static("application/problem+json");
        response.headers_mut().insert(header::CONTENT_TYPE, media_type);
        response.extensions_mut().insert(Explanation(text));
        response.extensions_mut().insert(Code(self.code));
        response
    }
}
