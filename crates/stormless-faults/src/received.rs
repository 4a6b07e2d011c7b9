//! A request as the server saw it.

use std::time::Instant;

use http::{HeaderMap, Method, Version, request::Parts};

/// A request as the server saw it.
#[derive(Clone, Debug)]
pub struct Received {
    pub(crate) head: Parts,
    pub(crate) at: Instant,
    pub(crate) connection: usize,
    pub(crate) body: Vec<u8>,
    pub(crate) trailers: HeaderMap,
    pub(crate) is_complete: bool,
}

impl Received {
    /// A request whose head has just arrived.
    pub(crate) fn new(head: Parts, connection: usize) -> Self {
        let (body, trailers) = (Vec::new(), HeaderMap::new());
        Self { head, at: Instant::now(), connection, body, trailers, is_complete: false }
    }

    /// Its method.
    pub fn method(&self) -> &Method {
        &self.head.method
    }

    /// Its target, as it was on the request line.
    pub fn uri(&self) -> &http::Uri {
        &self.head.uri
    }

    /// Its HTTP version.
    pub fn version(&self) -> Version {
        self.head.version
    }

    /// Its headers.
    pub fn headers(&self) -> &HeaderMap {
        &self.head.headers
    }

    /// The first line of header `name`, if it is there and is text.
    pub fn header(&self, name: &str) -> Option<&str> {
        self.headers().get(name)?.to_str().ok()
    }

    /// As much of its body as has been read.
    pub fn body(&self) -> &[u8] {
        &self.body
    }

    /// Its trailers.
    pub fn trailers(&self) -> &HeaderMap {
        &self.trailers
    }

    /// Whether its body has been read to a clean end.
    pub fn is_complete(&self) -> bool {
        self.is_complete
    }

    /// When its head arrived.
    pub fn at(&self) -> Instant {
        self.at
    }

    /// Which connection it came on, counted from 0 in the order of acceptance.
    pub fn connection(&self) -> usize {
        self.connection
    }
}
