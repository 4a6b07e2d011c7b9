//! Response bodies: read ahead inside an attempt, or streamed under an idle limit.

use std::{
    fmt,
    future::poll_fn,
    pin::Pin,
    task::{Context, Poll, Waker, ready},
    time::Duration,
};

use bytes::{Bytes, BytesMut};
use http::HeaderMap;
use http_body::{Body, Frame, SizeHint};
use stormless_core::__private::TransportErrorInternals;
use tokio::time::{Instant, Sleep};

use super::{BufferLimit, into_bytes};
use crate::{BoxError, Fault, TransportError};

/// A body up to this size does not count towards `max_buffered`, since it is no larger than its
/// connection's own buffer.
const SMALL: u64 = 8 << 10;
/// The most memory that is allocated up front for a body, whatever length it declares.
const MAX_RESERVED: u64 = 256 << 10;

type Polled = Poll<Option<Result<Frame<Bytes>, TransportError>>>;

/// The body of a call's last response.
///
/// It is never restarted. If it is cut, or stays silent for longer than the policy's
/// `idle_timeout`, reading it fails: it never ends as a clean short body.
pub struct ResponseBody<B> {
    /// What was read ahead, which comes before the rest of the stream.
    data: Bytes,
    trailers: Option<Box<HeaderMap>>,
    stream: Stream<B>,
    idle_timeout: Duration,
    /// Made at the first wait, as most bodies never wait.
    timer: Option<Pin<Box<Sleep>>>,
    is_waiting: bool,
}

enum Stream<B> {
    Open(B),
    Ended,
    Failed(TransportError),
}

impl<B: Body<Error: Into<BoxError>> + Unpin> ResponseBody<B> {
    pub(crate) fn new(body: B, idle_timeout: Duration) -> Self {
        Self {
            data: Bytes::new(),
            trailers: None,
            stream: if body.is_end_stream() { Stream::Ended } else { Stream::Open(body) },
            idle_timeout,
            timer: None,
            is_waiting: false,
        }
    }

    /// What has been read ahead.
    pub(crate) fn buffered(&self) -> &[u8] {
        &self.data
    }

    /// Discards the whole body.
    pub(crate) fn clear(&mut self) {
        (self.data, self.trailers, self.stream) = (Bytes::new(), None, Stream::Ended);
    }

    /// Takes a small body of `size` bytes that has arrived in one piece, as most have. Returns false
    /// if the rest is left for [`buffer`](Self::buffer).
    pub(crate) fn buffer_if_ready(&mut self, size: u64) -> bool {
        if size > SMALL || !self.data.is_empty() {
            return false;
        }
        if let Poll::Ready(Some(Ok(frame))) =
            self.poll_stream(&mut Context::from_waker(Waker::noop()))
        {
            match frame.into_data() {
                Ok(data) => self.data = data,
                Err(frame) => self.trailers = frame.into_trailers().ok().map(Box::new),
            }
        }
        matches!(self.stream, Stream::Ended)
    }

    /// Reads a body of `size` bytes ahead, unless `buffers` has no room for it. Then it streams.
    pub(crate) async fn buffer(
        &mut self,
        size: u64,
        buffers: &BufferLimit,
    ) -> Result<(), TransportError> {
        if size <= SMALL {
            self.read_ahead(u64::MAX).await?;
        } else if let Some(reservation) = buffers.reserve(size) {
            self.read_ahead(u64::MAX).await?;
            self.data = reservation.attach_to(std::mem::take(&mut self.data));
        }
        Ok(())
    }

    /// Copies what was read ahead out of the connection's buffer, so that a few bytes do not keep
    /// that buffer alive during a pause. Returns whether `buffers` had room for the copy.
    pub(crate) fn detach(&mut self, buffers: &BufferLimit) -> bool {
        let size = self.data.len() as u64;
        let Some(reservation) = buffers.reserve(if size > SMALL { size } else { 0 }) else {
            return false;
        };
        self.data = reservation.attach_to(Bytes::copy_from_slice(&self.data));
        true
    }

    /// Reads the body into memory, which frees its connection. Returns whether it ended within
    /// `limit` bytes. If it did not, or if this future is dropped, the body must be discarded.
    pub(crate) async fn read_ahead(&mut self, limit: u64) -> Result<bool, TransportError> {
        let mut joined = BytesMut::new();
        while let Some(frame) = poll_fn(|cx| self.poll_stream(cx)).await {
            match frame?.into_data() {
                Err(frame) => self.trailers = frame.into_trailers().ok().map(Box::new),
                // Most bodies come in one piece, which needs no copy.
                Ok(data) if self.data.is_empty() && joined.is_empty() => self.data = data,
                Ok(data) => {
                    if joined.is_empty() {
                        let due = self.due().min(MAX_RESERVED) as usize;
                        joined.reserve(self.data.len() + data.len() + due);
                    }
                    joined.extend_from_slice(&std::mem::take(&mut self.data));
                    joined.extend_from_slice(&data);
                }
            }
            if (self.data.len() + joined.len()) as u64 > limit {
                return Ok(false);
            }
        }
        if !joined.is_empty() {
            self.data = joined.freeze();
        }
        Ok(true)
    }

    /// The bytes that are known to be still to come.
    fn due(&self) -> u64 {
        if let Stream::Open(body) = &self.stream { body.size_hint().lower() } else { 0 }
    }

    /// Polls the stream, and lets go of it at its end.
    fn poll_stream(&mut self, cx: &mut Context<'_>) -> Polled {
        let body = match &mut self.stream {
            Stream::Open(body) => body,
            Stream::Ended => return Poll::Ready(None),
            Stream::Failed(error) => return Poll::Ready(Some(Err(error.clone()))),
        };
        let polled = ready!(Pin::new(&mut *body).poll_frame(cx));
        self.is_waiting = false;
        match polled {
            Some(Err(error)) => {
                self.fail(TransportError::caused_by(Fault::ResponseCut, &*error.into()))
            }
            polled => {
                if polled.is_none() || body.is_end_stream() {
                    self.stream = Stream::Ended;
                }
                Poll::Ready(polled.and_then(Result::ok).map(|frame| Ok(frame.map_data(into_bytes))))
            }
        }
    }

    /// Only time spent waiting for the server counts, so a slow reader is not cut off.
    fn poll_idle(&mut self, cx: &mut Context<'_>) -> Polled {
        let timer =
            self.timer.get_or_insert_with(|| Box::pin(tokio::time::sleep(self.idle_timeout)));
        if !std::mem::replace(&mut self.is_waiting, true) {
            timer.as_mut().reset(Instant::now() + self.idle_timeout);
        }
        ready!(timer.as_mut().poll(cx));
        self.fail(
            TransportError::new(Fault::ResponseCut)
                .detail("it was silent for longer than idle_timeout"),
        )
    }

    fn fail(&mut self, error: TransportError) -> Polled {
        self.stream = Stream::Failed(error.clone());
        Poll::Ready(Some(Err(error)))
    }
}

impl<B: Body<Error: Into<BoxError>> + Unpin> Body for ResponseBody<B> {
    type Data = Bytes;
    type Error = TransportError;

    fn poll_frame(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Polled {
        if !self.data.is_empty() {
            return Poll::Ready(Some(Ok(Frame::data(std::mem::take(&mut self.data)))));
        }
        if let Some(trailers) = self.trailers.take() {
            return Poll::Ready(Some(Ok(Frame::trailers(*trailers))));
        }
        match self.poll_stream(cx) {
            Poll::Pending => self.poll_idle(cx),
            ready => ready,
        }
    }

    fn is_end_stream(&self) -> bool {
        self.data.is_empty() && self.trailers.is_none() && matches!(self.stream, Stream::Ended)
    }

    fn size_hint(&self) -> SizeHint {
        match &self.stream {
            Stream::Open(body) => body.size_hint(),
            Stream::Ended => SizeHint::with_exact(self.data.len() as u64),
            Stream::Failed(_) => SizeHint::default(),
        }
    }
}

impl<B> fmt::Debug for ResponseBody<B> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("ResponseBody").finish_non_exhaustive()
    }
}
