//! An upstream's response body, which holds its connection until it ends.

use std::{
    fmt,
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
pub struct ClientBody<B> {
    body: Received,
    /// Gone once the body has ended.
    lease: Option<Lease<B>>,
    is_read_out: bool,
    /// The last frame. It is held back until the connection is back in the pool, because a reader
    /// that has its last byte stops polling.
    last: Option<Last>,
}

/// A frame that takes less space than `Frame`, whose trailers are stored inline.
enum Last {
    Data(Bytes),
    Other(Box<Frame<Bytes>>),
}

pub(super) enum Lease<B> {
    Http1 {
        connection: Http1Connection<B>,
        pool: Arc<Pool<B>>,
        /// A server may return a success before it has read the whole request. The response must
        /// not end until the upload has, or the caller could disconnect and truncate a write that
        /// it believes succeeded.
        awaits_upload: bool,
    },
    Http2 {
        _stream: Stream,
    },
}

impl<B> ClientBody<B> {
    pub(super) fn new(body: Received, lease: Option<Lease<B>>) -> Self {
        Self { is_read_out: body.is_end_stream(), body, lease, last: None }
    }

    /// Frees the connection of an empty body, which nobody will read.
    pub(super) fn poll_if_empty(&mut self, cx: &mut Context<'_>) -> Poll<()> {
        if self.is_read_out { self.poll_release(cx) } else { Poll::Ready(()) }
    }

    fn poll_release(&mut self, cx: &mut Context<'_>) -> Poll<()> {
        if let Some(Lease::Http1 { connection, awaits_upload: true, .. }) = &mut self.lease {
            // An error means that the server has closed the connection, and will read no more.
            let _ = ready!(connection.sender.poll_ready(cx));
        }
        if let Some(Lease::Http1 { connection, pool, .. }) = self.lease.take() {
            pool.put(connection);
        }
        Poll::Ready(())
    }
}

impl<B> Body for ClientBody<B> {
    type Data = Bytes;
    type Error = BoxError;

    fn poll_frame(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
    ) -> Poll<Option<Result<Frame<Bytes>, BoxError>>> {
        if !self.is_read_out {
            match ready!(Pin::new(&mut self.body).poll_frame(cx)).transpose() {
                Ok(Some(frame)) if frame.is_data() && !self.body.is_end_stream() => {
                    return Poll::Ready(Some(Ok(frame)));
                }
                Ok(last) => {
                    self.last = last.map(|frame| {
                        frame.into_data().map_or_else(|other| Last::Other(other.into()), Last::Data)
                    });
                    self.is_read_out = true;
                }
                Err(error) => {
                    self.lease = None;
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
        self.is_read_out && self.lease.is_none()
    }

    fn size_hint(&self) -> SizeHint {
        match &self.last {
            Some(Last::Data(last)) => SizeHint::with_exact(last.len() as u64),
            _ => self.body.size_hint(),
        }
    }
}

impl<B> fmt::Debug for ClientBody<B> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("ClientBody").finish_non_exhaustive()
    }
}
