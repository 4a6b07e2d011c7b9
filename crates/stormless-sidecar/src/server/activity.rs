//! Notices a caller that is too slow, without reading the clock for each request.

use std::{
    convert::Infallible,
    io,
    pin::Pin,
    sync::{
        Arc,
        atomic::{AtomicBool, AtomicUsize, Ordering::Relaxed},
    },
    task::{Context, Poll, ready},
    time::Duration,
};

use http::{Response, Version};
use http_body::{Body, Frame, SizeHint};
use tokio::{
    io::{AsyncRead, AsyncWrite, ReadBuf},
    time::{Instant, Sleep, sleep},
};

use super::listener::Stream;

use crate::BoxError;

/// hyper discards what it has not yet sent when a body fails. A caller that then gets no head at
/// all may send its write again by itself, so the head is given this long to leave.
const FLUSH_TIME: Duration = Duration::from_millis(50);

/// Closing a socket that has unread data resets it, and a caller that is still uploading may then
/// lose its response. So the rest of an upload is read first, for this long at most.
const LINGER_TIME: Duration = Duration::from_secs(5);
/// A caller that sends nothing for this long has finished, or has had time to read its response.
const LINGER_SILENCE: Duration = Duration::from_millis(100);

const MAX_JOINED: usize = 1024;

/// What one connection is doing.
#[derive(Debug, Default)]
pub(super) struct Activity {
    requests: AtomicUsize,
    /// The responses whose last piece the caller has not made room after.
    unread: AtomicUsize,
    progress: AtomicUsize,
    /// False from a request's first byte, and on a new connection.
    between_requests: AtomicBool,
    /// HTTP/2 has traffic that starts no request.
    is_http2: AtomicBool,
    must_reset: AtomicBool,
    /// Whether the latest request had a body, some of which may still be on its way.
    had_upload: AtomicBool,
}

/// What a connection is waiting for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Awaiting {
    Head,
    Request,
    Reader,
    Service,
}

impl Activity {
    /// The same value twice means that nothing has happened in between.
    pub(super) fn snapshot(&self) -> (Awaiting, usize) {
        let awaiting = match self.requests.load(Relaxed) {
            0 if self.between_requests.load(Relaxed) => Awaiting::Request,
            0 => Awaiting::Head,
            requests if self.unread.load(Relaxed) >= requests => Awaiting::Reader,
            _ => Awaiting::Service,
        };
        (awaiting, self.progress.load(Relaxed))
    }

    pub(super) fn begin(self: &Arc<Self>, version: Version, has_body: bool) -> InProgress {
        self.had_upload.store(has_body, Relaxed);
        self.requests.fetch_add(1, Relaxed);
        self.between_requests.store(true, Relaxed);
        self.is_http2.store(version == Version::HTTP_2, Relaxed);
        InProgress {
            activity: self.clone(),
            is_unread: false,
            ends_by_closing: version < Version::HTTP_11,
        }
    }
}

/// A request, until its response has been handed over.
#[derive(Debug)]
pub(super) struct InProgress {
    activity: Arc<Activity>,
    is_unread: bool,
    /// HTTP/1.0 ends a body by closing, so only a reset shows that one was cut.
    ends_by_closing: bool,
}

impl InProgress {
    fn set_unread(&mut self, is_unread: bool) {
        match (std::mem::replace(&mut self.is_unread, is_unread), is_unread) {
            (false, true) => self.activity.unread.fetch_add(1, Relaxed),
            (true, false) => self.activity.unread.fetch_sub(1, Relaxed),
            _ => 0,
        };
        self.activity.progress.fetch_add(1, Relaxed);
    }
}

impl Drop for InProgress {
    fn drop(&mut self) {
        self.set_unread(false);
        self.activity.requests.fetch_sub(1, Relaxed);
    }
}

/// A service's response, whose body will report how it is being read.
pub(super) struct WatchedResponse<F> {
    response: F,
    request: Option<InProgress>,
}

impl<F> WatchedResponse<F> {
    pub(super) fn new(response: F, request: InProgress) -> Self {
        Self { response, request: Some(request) }
    }
}

impl<F, B: Body> Future for WatchedResponse<F>
where
    F: Future<Output = Result<Response<B>, Infallible>> + Unpin,
{
    type Output = Result<Response<WatchedBody<B>>, Infallible>;

    fn poll(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Self::Output> {
        let Ok(response) = ready!(Pin::new(&mut self.response).poll(cx));
        let request = self.request.take().expect("a future is not polled after it has ended");
        Poll::Ready(Ok(response.map(|body| WatchedBody::new(body, request))))
    }
}

/// A response body that reports how it is being read.
pub(super) struct WatchedBody<B> {
    body: B,
    request: InProgress,
    /// The body's error, while it is held back.
    failure: Option<(BoxError, Pin<Box<Sleep>>)>,
}

impl<B: Body> WatchedBody<B> {
    fn new(body: B, mut request: InProgress) -> Self {
        // Until the body ends, any close would pass for its end.
        request.ends_by_closing &= body.size_hint().exact().is_none();
        if request.ends_by_closing {
            request.activity.must_reset.store(true, Relaxed);
        }
        request.set_unread(true);
        Self { body, request, failure: None }
    }
}

impl<B: Body<Error: Into<BoxError>> + Unpin> Body for WatchedBody<B> {
    type Data = B::Data;
    type Error = BoxError;

    fn poll_frame(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
    ) -> Poll<Option<Result<Frame<B::Data>, BoxError>>> {
        if let Some((_, delay)) = &mut self.failure {
            ready!(delay.as_mut().poll(cx));
            return Poll::Ready(self.failure.take().map(|(error, _)| Err(error)));
        }
        let polled = match Pin::new(&mut self.body).poll_frame(cx).map_err(Into::into) {
            Poll::Ready(Some(Err(error))) => {
                self.failure = Some((error, Box::pin(sleep(FLUSH_TIME))));
                return self.poll_frame(cx);
            }
            polled => polled,
        };
        self.request.set_unread(polled.is_ready());
        if self.request.ends_by_closing {
            let has_ended = match &polled {
                Poll::Ready(None) => true,
                Poll::Ready(Some(Ok(frame))) => frame.is_trailers() || self.body.is_end_stream(),
                _ => false,
            };
            self.request.activity.must_reset.store(!has_ended, Relaxed);
        }
        polled
    }

    fn is_end_stream(&self) -> bool {
        self.failure.is_none() && self.body.is_end_stream()
    }

    fn size_hint(&self) -> SizeHint {
        self.body.size_hint()
    }
}

/// A socket that reports when a request begins to arrive.
pub(super) struct WatchedSocket {
    stream: Stream,
    activity: Arc<Activity>,
    /// The pieces of a small write, put together.
    joined: Vec<u8>,
    /// Once it is closing: when to stop reading at the latest, and the timer for a silence.
    lingering: Option<(Instant, Pin<Box<Sleep>>)>,
}

impl WatchedSocket {
    pub(super) fn new(stream: Stream, activity: Arc<Activity>) -> Self {
        Self { stream, activity, joined: Vec::new(), lingering: None }
    }

    /// Discards what the caller still sends.
    fn poll_linger(&mut self, cx: &mut Context<'_>) -> Poll<()> {
        let Some((end, silence)) = &mut self.lingering else { return Poll::Ready(()) };
        let mut discarded = [0; 16 << 10];
        while Instant::now() < *end {
            let mut buf = ReadBuf::new(&mut discarded);
            match self.stream.io().poll_read(cx, &mut buf) {
                Poll::Ready(Ok(())) if !buf.filled().is_empty() => {
                    silence.as_mut().reset(Instant::now() + LINGER_SILENCE);
                }
                Poll::Ready(_) => break,
                Poll::Pending => return silence.as_mut().poll(cx),
            }
        }
        Poll::Ready(())
    }
}

impl Drop for WatchedSocket {
    fn drop(&mut self) {
        if self.activity.must_reset.load(Relaxed)
            && let Some(stream) = self.stream.tcp()
        {
            let _ = stream.set_zero_linger();
        }
    }
}

impl AsyncRead for WatchedSocket {
    fn poll_read(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        buf: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        ready!(self.stream.io().poll_read(cx, buf))?;
        let activity = &self.activity;
        if activity.requests.load(Relaxed) == 0 && !activity.is_http2.load(Relaxed) {
            activity.between_requests.store(false, Relaxed);
        }
        Poll::Ready(Ok(()))
    }
}

impl AsyncWrite for WatchedSocket {
    fn poll_write(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        buf: &[u8],
    ) -> Poll<io::Result<usize>> {
        self.stream.io().poll_write(cx, buf)
    }

    fn poll_write_vectored(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        bufs: &[io::IoSlice<'_>],
    ) -> Poll<io::Result<usize>> {
        // Copying a small response is cheaper than `writev`, which goes through the kernel's file layer.
        let Self { stream, joined, .. } = &mut *self;
        if bufs.iter().map(|buf| buf.len()).sum::<usize>() > MAX_JOINED {
            return stream.io().poll_write_vectored(cx, bufs);
        }
        joined.clear();
        bufs.iter().for_each(|buf| joined.extend_from_slice(buf));
        stream.io().poll_write(cx, joined)
    }

    fn is_write_vectored(&self) -> bool {
        true
    }

    fn poll_flush(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        self.stream.io().poll_flush(cx)
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        if self.activity.must_reset.load(Relaxed) {
            return Poll::Ready(Ok(()));
        }
        if self.lingering.is_none() {
            ready!(self.stream.io().poll_shutdown(cx))?;
            if self.activity.had_upload.load(Relaxed) {
                let silence = Box::pin(sleep(LINGER_SILENCE));
                self.lingering = Some((Instant::now() + LINGER_TIME, silence));
            }
        }
        self.poll_linger(cx).map(Ok)
    }
}
