//! A response body from hyper or h2, which holds its connection until it ends.

use std::{
    pin::Pin,
    sync::Arc,
    task::{Context, Poll, ready},
};

use bytes::Bytes;
use http_body::{Body, Frame, SizeHint};
use http_body_util::Either;
use hyper::body::Incoming;

use super::{
    http2::Download,
    multiplex::Stream,
    pool::{Http1Connection, Pool},
};
use crate::BoxError;

/// A body as it comes from an HTTP/1 or an HTTP/2 connection.
pub(super) type Received = Either<Incoming, Download>;

/// An upstream's response body. At its end its connection returns to the pool; dropped sooner, it
/// closes the connection.
pub(super) struct StreamedBody {
    body: Received,
    /// Gone once the body has ended.
    held: Option<HeldConnection>,
    has_ended: bool,
    /// The last frame. It is held back until the connection is back in the pool, because a reader
    /// that has its last byte stops polling.
    last: Option<Last>,
}

/// A frame that takes less space than `Frame`, whose trailers are stored inline.
enum Last {
    Data(Bytes),
    Other(Box<Frame<Bytes>>),
}

pub(super) enum HeldConnection {
    Http1 {
        connection: Http1Connection,
        pool: Arc<Pool>,
        /// A server may return a success before it has read the whole request. The response must
        /// not end until the upload has, or the caller could disconnect and truncate a write that
        /// it believes succeeded.
        awaits_upload: bool,
    },
    Http2 {
        _stream: Stream,
    },
}

impl StreamedBody {
    pub(super) fn new(body: Received, held: Option<HeldConnection>) -> Self {
        Self { has_ended: body.is_end_stream(), body, held, last: None }
    }

    /// Frees the connection of an empty body, which nobody will read.
    pub(super) fn poll_if_empty(&mut self, cx: &mut Context<'_>) -> Poll<()> {
        if self.has_ended { self.poll_release(cx) } else { Poll::Ready(()) }
    }

    fn poll_release(&mut self, cx: &mut Context<'_>) -> Poll<()> {
        if let Some(HeldConnection::Http1 { connection, awaits_upload: true, .. }) = &mut self.held
        {
            // An error means that the server has closed the connection, and will read no more.
            let _ = ready!(connection.sender.poll_ready(cx));
        }
        if let Some(HeldConnection::Http1 { connection, pool, .. }) = self.held.take() {
            pool.put(connection);
        }
        Poll::Ready(())
    }
}

impl Body for StreamedBody {
    type Data = Bytes;
    type Error = BoxError;

    fn poll_frame(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
    ) -> Poll<Option<Result<Frame<Bytes>, BoxError>>> {
        if !self.has_ended {
            match ready!(Pin::new(&mut self.body).poll_frame(cx)).transpose() {
                Ok(Some(frame)) if frame.is_data() && !self.body.is_end_stream() => {
                    return Poll::Ready(Some(Ok(frame)));
                }
                Ok(last) => {
                    self.last = last.map(|frame| {
                        frame.into_data().map_or_else(|other| Last::Other(other.into()), Last::Data)
                    });
                    self.has_ended = true;
                }
                Err(error) => {
                    self.held = None;
                    return Poll::Ready(Some(Err(error)));
                }
            }
        }
        ready!(self.poll_release(cx));
        Poll::Ready(self.last.take().map(|last| match last {
            Last::Data(data) => Ok(Frame::data(data)),
            Last::Other(frame) => Ok(*frame),
        }))
    }

    fn is_end_stream(&self) -> bool {
        self.has_ended && self.held.is_none()
    }

    fn size_hint(&self) -> SizeHint {
        match &self.last {
            Some(Last::Data(last)) => SizeHint::with_exact(last.len() as u64),
            _ => self.body.size_hint(),
        }
    }
}
