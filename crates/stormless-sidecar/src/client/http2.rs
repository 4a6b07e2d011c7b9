//! One request on an HTTP/2 connection.
//!
//! This speaks to h2 directly. hyper can report a connection's GOAWAY for a request whose head it has
//! just sent, and that error looks the same as the one for a stream which the server refused.

use std::{
    future::poll_fn,
    pin::Pin,
    task::{Context, Poll, Waker, ready},
};

use bytes::Bytes;
use h2::{Reason, RecvStream, SendStream, client::ResponseFuture};
use http::{Method, Request, Response, header};
use http_body::{Body, Frame, SizeHint};
use stormless_core::{Fault, TransportError, http::wire};
use tokio::sync::oneshot;

use super::{failure::Failure, faults, multiplex::Stream, pool::BoxedBody, tasks::Tasks};

/// Sends `request` on `stream`, and waits for the head of its response.
pub(super) async fn exchange(
    stream: &mut Stream,
    request: Request<BoxedBody>,
    tasks: &Tasks,
) -> Result<Response<Download>, Failure> {
    if !stream.is_open() {
        let error = TransportError::new(Fault::ConnectionLost);
        return Err(Failure::Unsent(error, Box::new(request)));
    }
    let is_head = request.method() == Method::HEAD;
    let (head, body) = request.into_parts();
    let has_ended = body.is_end_stream();
    // h2 queues nothing unless this succeeds.
    let (response, sink) = stream
        .sender
        .send_request(Request::from_parts(head, ()), has_ended)
        .map_err(|error| Failure::Unprocessed(unopened(&error)))?;
    let upload = if has_ended { None } else { Upload::new(body, sink).start(tasks, stream.slot()) };
    let response = receive(response).await?;
    // A server may answer first and read on, so the upload now outlives the call.
    if let Some(upload) = upload {
        let _ = upload.send(());
    }
    let left = if is_head { Some(0) } else { stated_length(&response) };
    Ok(response.map(|stream| Download { stream, left }))
}

fn unopened(error: &h2::Error) -> TransportError {
    if error.is_remote() {
        TransportError::new(Fault::StreamRefused)
    } else {
        faults::of_http2(error)
    }
}

async fn receive(response: ResponseFuture) -> Result<Response<RecvStream>, Failure> {
    response.await.map_err(|error| {
        // RFC 9113, section 8.7. h2 fails an open stream with the server's GOAWAY only if the stream
        // is above its last stream id. Lower ones run on, or fail with the socket's error.
        let is_refusal = error.is_go_away() || error.reason() == Some(Reason::REFUSED_STREAM);
        if error.is_remote() && is_refusal {
            Failure::Unprocessed(TransportError::new(Fault::StreamRefused))
        } else {
            Failure::InDoubt(faults::of_http2(&error))
        }
    })
}

fn stated_length(response: &Response<RecvStream>) -> Option<u64> {
    wire::lines(response.headers(), &header::CONTENT_LENGTH).next()?.to_str().ok()?.parse().ok()
}

/// A request's body on its way into its stream.
struct Upload {
    body: BoxedBody,
    sink: SendStream<Bytes>,
    /// Data that waits for the server's flow control, and whether it is the last.
    waiting: Option<(Bytes, bool)>,
}

impl Upload {
    fn new(body: BoxedBody, sink: SendStream<Bytes>) -> Self {
        Self { body, sink, waiting: None }
    }

    /// Sends what can be sent now, and leaves the rest to a task. Dropping the handle that this then
    /// returns, without sending on it, resets the stream. An upload can outlive its response, so it
    /// keeps the stream's `slot` on the connection.
    fn start(mut self, tasks: &Tasks, slot: impl Send + 'static) -> Option<oneshot::Sender<()>> {
        if self.poll(&mut Context::from_waker(Waker::noop())).is_ready() {
            return None;
        }
        let (handle, is_answered) = oneshot::channel();
        tasks.spawn(async move {
            let _slot = slot;
            tokio::select! {
                biased;
                Err(_) = is_answered => self.sink.send_reset(Reason::CANCEL),
                _ = poll_fn(|cx| self.poll(cx)) => {}
            }
        });
        Some(handle)
    }

    /// Ends when the body has been sent, or no more of it can be. An error needs no handling, as
    /// the stream's response gets it too.
    fn poll(&mut self, cx: &mut Context<'_>) -> Poll<Result<(), h2::Error>> {
        loop {
            if self.sink.poll_reset(cx)?.is_ready() {
                return Poll::Ready(Ok(()));
            }
            if let Some((data, _)) = self.waiting.as_ref().filter(|(data, _)| !data.is_empty()) {
                // Capacity is asked for only with data in hand, so that a slow body does not hold
                // the connection's window against other streams.
                self.sink.reserve_capacity(data.len());
                while self.sink.capacity() == 0 {
                    if ready!(self.sink.poll_capacity(cx)).transpose()?.is_none() {
                        return Poll::Ready(Ok(()));
                    }
                }
            }
            if let Some((mut data, is_last)) = self.waiting.take() {
                // h2 would queue the rest, and the stream would seem to have ended.
                let room = self.sink.capacity();
                if data.len() > room {
                    self.sink.send_data(data.split_to(room), false)?;
                    self.waiting = Some((data, is_last));
                    continue;
                }
                self.sink.send_data(data, is_last)?;
                if is_last {
                    return Poll::Ready(Ok(()));
                }
            }
            match ready!(Pin::new(&mut self.body).poll_frame(cx))
                .map(|frame| frame.map(Frame::into_data))
            {
                Some(Ok(Ok(data))) if !data.is_empty() => {
                    self.waiting = Some((data, self.body.is_end_stream()));
                }
                Some(Ok(Ok(_))) => {}
                Some(Ok(Err(frame))) => {
                    if let Ok(trailers) = frame.into_trailers() {
                        return Poll::Ready(self.sink.send_trailers(trailers));
                    }
                }
                Some(Err(_)) => {
                    self.sink.send_reset(Reason::INTERNAL_ERROR);
                    return Poll::Ready(Ok(()));
                }
                None => return Poll::Ready(self.sink.send_data(Bytes::new(), true)),
            }
        }
    }
}

/// A response's body.
pub(super) struct Download {
    stream: RecvStream,
    /// What is still to come of its stated length. h2 checks that length.
    left: Option<u64>,
}

impl Body for Download {
    type Data = Bytes;
    type Error = h2::Error;

    fn poll_frame(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
    ) -> Poll<Option<Result<Frame<Bytes>, h2::Error>>> {
        let Some(data) = ready!(self.stream.poll_data(cx)).transpose()? else {
            let trailers = ready!(self.stream.poll_trailers(cx))?;
            return Poll::Ready(trailers.map(|trailers| Ok(Frame::trailers(trailers))));
        };
        self.stream.flow_control().release_capacity(data.len())?;
        self.left = self.left.map(|left| left.saturating_sub(data.len() as u64));
        Poll::Ready(Some(Ok(Frame::data(data))))
    }

    fn is_end_stream(&self) -> bool {
        self.stream.is_end_stream()
    }

    fn size_hint(&self) -> SizeHint {
        self.left.map(SizeHint::with_exact).unwrap_or_default()
    }
}
