//! Sends the frames that an HTTP/2 connection has ready in one write.
//!
//! h2 flushes its socket after each DATA frame of 256 bytes or more, which costs a system call for
//! each request with a body. Here those flushes do nothing, and the socket is flushed whenever the
//! connection has run out of work. So no frame waits for a later one.

use std::{
    future::poll_fn,
    io,
    pin::{Pin, pin},
    sync::{Arc, Mutex},
    task::{Context, Poll},
};

use tokio::io::{AsyncRead, AsyncWrite, BufWriter, ReadBuf};

use super::socket::Io;
use crate::lock;

const BUFFER_BYTES: usize = 32 << 10;

/// A socket that is flushed only by [`Self::drive`] and by its shutdown. h2 owns one clone.
#[derive(Clone)]
pub(super) struct GatheredWrites(Arc<Mutex<BufWriter<Box<dyn Io>>>>);

impl GatheredWrites {
    pub(super) fn new(socket: Box<dyn Io>) -> Self {
        Self(Arc::new(Mutex::new(BufWriter::with_capacity(BUFFER_BYTES, socket))))
    }

    /// Runs the connection that uses this socket, until it ends or a write fails. Dropping it then
    /// fails its open streams as a lost connection does.
    pub(super) async fn drive(self, connection: impl Future) {
        let mut connection = pin!(connection);
        poll_fn(|cx| {
            if connection.as_mut().poll(cx).is_ready() {
                return Poll::Ready(());
            }
            match Pin::new(&mut *lock(&self.0)).poll_flush(cx) {
                Poll::Ready(Err(_)) => Poll::Ready(()),
                Poll::Ready(Ok(())) | Poll::Pending => Poll::Pending,
            }
        })
        .await;
    }
}

impl AsyncRead for GatheredWrites {
    fn poll_read(
        self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        buf: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        Pin::new(&mut *lock(&self.0)).poll_read(cx, buf)
    }
}

impl AsyncWrite for GatheredWrites {
    fn poll_write(
        self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        buf: &[u8],
    ) -> Poll<io::Result<usize>> {
        Pin::new(&mut *lock(&self.0)).poll_write(cx, buf)
    }

    fn poll_write_vectored(
        self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        bufs: &[io::IoSlice<'_>],
    ) -> Poll<io::Result<usize>> {
        Pin::new(&mut *lock(&self.0)).poll_write_vectored(cx, bufs)
    }

    /// A frame that is larger than the buffer then leaves together with its head, without a copy.
    fn is_write_vectored(&self) -> bool {
        true
    }

    fn poll_flush(self: Pin<&mut Self>, _: &mut Context<'_>) -> Poll<io::Result<()>> {
        Poll::Ready(Ok(()))
    }

    fn poll_shutdown(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut *lock(&self.0)).poll_shutdown(cx)
    }
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use bytes::{Buf, Bytes};
    use h2::client::ResponseFuture;
    use tokio::{io::AsyncWriteExt, sync::mpsc, time::timeout};

    use super::*;

    /// A socket that never has data to read, and passes on each write until nobody takes them.
    struct Writes(mpsc::UnboundedSender<Vec<u8>>);

    impl AsyncWrite for Writes {
        fn poll_write(
            self: Pin<&mut Self>,
            cx: &mut Context<'_>,
            buf: &[u8],
        ) -> Poll<io::Result<usize>> {
            self.poll_write_vectored(cx, &[io::IoSlice::new(buf)])
        }

        fn poll_write_vectored(
            self: Pin<&mut Self>,
            _: &mut Context<'_>,
            bufs: &[io::IoSlice<'_>],
        ) -> Poll<io::Result<usize>> {
            let bytes: Vec<_> = bufs.iter().flat_map(|buf| buf.iter().copied()).collect();
            let length = bytes.len();
            let sent = self.0.send(bytes);
            Poll::Ready(sent.map(|()| length).map_err(|_| io::ErrorKind::TimedOut.into()))
        }

        fn is_write_vectored(&self) -> bool {
            true
        }

        fn poll_flush(self: Pin<&mut Self>, _: &mut Context<'_>) -> Poll<io::Result<()>> {
            Poll::Ready(Ok(()))
        }

        fn poll_shutdown(self: Pin<&mut Self>, _: &mut Context<'_>) -> Poll<io::Result<()>> {
            Poll::Ready(Ok(()))
        }
    }

    /// Queues POSTs whose bodies are 1,024 tildes, and then starts their connection.
    async fn post(count: usize, writes: mpsc::UnboundedSender<Vec<u8>>) -> Vec<ResponseFuture> {
        let (reads, silent_server) = tokio::io::duplex(1);
        let socket = GatheredWrites::new(Box::new(tokio::io::join(reads, Writes(writes))));
        let (sender, connection) = h2::client::handshake(socket.clone()).await.unwrap();
        let post = |_| {
            let request = http::Request::post("http://127.0.0.1/").body(()).unwrap();
            let (response, mut body) = sender.clone().send_request(request, false).unwrap();
            body.send_data(Bytes::from_static(&[b'~'; 1024]), true).unwrap();
            response
        };
        let responses = (0..count).map(post).collect();
        tokio::spawn(async move {
            let _open = silent_server;
            socket.drive(connection).await;
        });
        responses
    }

    #[tokio::test]
    async fn bodies_that_are_ready_together_leave_in_one_write() {
        let (writes, mut written) = mpsc::unbounded_channel();
        let _responses = post(8, writes).await;
        let first = timeout(Duration::from_secs(5), written.recv()).await.unwrap().unwrap();
        let bodies = first.split(|byte| *byte != b'~').filter(|run| run.len() == 1024);
        assert_eq!(bodies.count(), 8);
    }

    #[tokio::test]
    async fn a_large_frame_leaves_in_one_write_with_its_head() {
        let (writes, mut written) = mpsc::unbounded_channel();
        let mut socket =
            GatheredWrites::new(Box::new(tokio::io::join(tokio::io::empty(), Writes(writes))));
        let mut frame = Bytes::from(vec![0; 9]).chain(Bytes::from(vec![1; 2 * BUFFER_BYTES]));
        socket.write_all_buf(&mut frame).await.unwrap();
        assert_eq!(written.try_recv().unwrap().len(), 9 + 2 * BUFFER_BYTES);
    }

    #[tokio::test]
    async fn a_failed_write_fails_the_open_streams_and_is_no_refusal() {
        let (writes, _) = mpsc::unbounded_channel();
        for response in post(2, writes).await {
            let error = timeout(Duration::from_secs(5), response).await.unwrap().unwrap_err();
            assert!(error.is_io() && !error.is_remote(), "{error}");
        }
    }
}
