//! An upstream's response body.

use std::{
    fmt,
    pin::Pin,
    sync::Arc,
    task::{Context, Poll, ready},
};

use bytes::Bytes;
use http_body::{Body, Frame, SizeHint};

use super::{
    direct::{DirectConnection, codec::BodyDecoder},
    pool::Pool,
    streamed_body::StreamedBody,
};
use crate::BoxError;

/// An upstream's response body. At its end its connection returns to the pool. If it is dropped
/// sooner, the connection is closed.
pub struct ClientBody(pub(super) Source);

/// The streams are boxed, because a response is moved many times and most are in memory.
pub(super) enum Source {
    /// It has arrived whole, and its connection is free.
    Whole(Bytes),
    Direct(Box<DirectBody>),
    Streamed(Box<StreamedBody>),
}

pub(super) struct DirectBody {
    pub connection: Box<DirectConnection>,
    pub decoder: BodyDecoder,
    /// Where the connection goes at the end, unless it cannot be used again.
    pub pool: Option<Arc<Pool>>,
}

impl ClientBody {
    fn end(&mut self) {
        if let Source::Direct(body) = std::mem::replace(&mut self.0, Source::Whole(Bytes::new()))
            && let Some(pool) = body.pool
        {
            pool.put_direct(body.connection);
        }
    }
}

impl Body for ClientBody {
    type Data = Bytes;
    type Error = BoxError;

    fn poll_frame(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
    ) -> Poll<Option<Result<Frame<Bytes>, BoxError>>> {
        match &mut self.0 {
            Source::Whole(data) if data.is_empty() => Poll::Ready(None),
            Source::Whole(data) => Poll::Ready(Some(Ok(Frame::data(std::mem::take(data))))),
            Source::Streamed(body) => Pin::new(&mut **body).poll_frame(cx),
            Source::Direct(body) => {
                let frame = ready!(body.connection.poll_body(&mut body.decoder, cx))
                    .inspect_err(|_| body.pool = None)?;
                // A reader that has its last byte asks for no more, so the connection is freed now.
                if frame.is_none() || body.decoder.remaining() == Some(0) {
                    self.end();
                }
                Poll::Ready(frame.map(Ok))
            }
        }
    }

    fn is_end_stream(&self) -> bool {
        match &self.0 {
            Source::Whole(data) => data.is_empty(),
            Source::Direct(_) => false,
            Source::Streamed(body) => body.is_end_stream(),
        }
    }

    fn size_hint(&self) -> SizeHint {
        match &self.0 {
            Source::Whole(data) => SizeHint::with_exact(data.len() as u64),
            Source::Direct(body) => {
                body.decoder.remaining().map(SizeHint::with_exact).unwrap_or_default()
            }
            Source::Streamed(body) => body.size_hint(),
        }
    }
}

impl fmt::Debug for ClientBody {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("ClientBody").finish_non_exhaustive()
    }
}
