//! What belongs to one hop, and is not passed on (RFC 9110 section 7.6).

use std::{
    fmt,
    pin::Pin,
    task::{Context, Poll},
};

use http::{HeaderMap, HeaderName, HeaderValue, Version, header};
use http_body::{Body, Frame, SizeHint};
use stormless_core::http::wire;

const NAME: &[u8] = b" stormless";

/// How many stormless sidecars a message has passed.
pub(super) fn count(headers: &HeaderMap) -> usize {
    wire::members(headers, &header::VIA).filter(|hop| hop.ends_with(NAME)).count()
}

/// Readies a message that came over `version` for its next hop.
pub(super) fn relay<B: Body>(headers: &mut HeaderMap, version: Version, body: B) -> Relayed<B> {
    let named = wire::named_hop_by_hop(headers);
    // HTTP/1.1 has room for trailers only in a body of no stated length.
    let hides_size = !body.is_end_stream() && wire::has(headers, &header::TRAILER);
    if hides_size || wire::has(headers, &header::TRANSFER_ENCODING) {
        headers.remove(header::CONTENT_LENGTH);
    }
    wire::remove_hop_by_hop(headers, &named);
    let via = match version {
        Version::HTTP_10 => const { HeaderValue::from_static("1.0 stormless") },
        Version::HTTP_2 => const { HeaderValue::from_static("2 stormless") },
        _ => const { HeaderValue::from_static("1.1 stormless") },
    };
    headers.append(header::VIA, via);
    Relayed { body, named, hides_size }
}

/// A body on its way to the next hop, without the trailers that were meant for this one.
pub struct Relayed<B> {
    body: B,
    named: Vec<HeaderName>,
    hides_size: bool,
}

impl<B: Body + Unpin> Body for Relayed<B> {
    type Data = B::Data;
    type Error = B::Error;

    fn poll_frame(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
    ) -> Poll<Option<Result<Frame<B::Data>, B::Error>>> {
        Pin::new(&mut self.body).poll_frame(cx).map_ok(|mut frame| {
            if let Some(trailers) = frame.trailers_mut() {
                wire::remove_hop_by_hop(trailers, &self.named);
            }
            frame
        })
    }

    fn is_end_stream(&self) -> bool {
        self.body.is_end_stream()
    }

    fn size_hint(&self) -> SizeHint {
        if self.hides_size { SizeHint::default() } else { self.body.size_hint() }
    }
}

impl<B> fmt::Debug for Relayed<B> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Relayed").finish_non_exhaustive()
    }
}
