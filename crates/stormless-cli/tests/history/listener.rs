//! The service's port: HTTP/1.1, and HTTP/2 with its GOAWAYs.

use std::{
    io,
    net::SocketAddr,
    pin::Pin,
    sync::{Arc, Mutex},
    task::{Context, Poll, ready},
};

use bytes::{Buf, Bytes};
use h2::{Reason, RecvStream, server::SendResponse};
use http::{Request, Response, header};
use http_body_util::{BodyExt, Channel, Full, combinators::BoxBody};
use hyper::{body::Incoming, server::conn::http1, service::service_fn};
use hyper_util::rt::TokioIo;
use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};
use tokio_rustls::TlsAcceptor;

use crate::{
    ms,
    network::listen,
    service::{Reply, Service},
    writes::dice,
};

/// A GOAWAY with no error and the highest stream id: the first step of a graceful shutdown, after
/// which a server still processes every stream (RFC 9113, section 6.8).
const GO_AWAY_NOTICE: &[u8] = b"\0\0\x08\x07\0\0\0\0\0\x7f\xff\xff\xff\0\0\0\0";

trait Io: AsyncRead + AsyncWrite + Send + Unpin {}
impl<T: AsyncRead + AsyncWrite + Send + Unpin> Io for T {}

pub fn start(service: Arc<Service>, is_http2: bool, tls: Option<TlsAcceptor>) -> SocketAddr {
    listen(move |stream, number| {
        let (service, tls) = (service.clone(), tls.clone());
        async move {
            let io: Box<dyn Io> = match tls {
                Some(tls) => Box::new(tls.accept(stream).await?),
                None => Box::new(stream),
            };
            if is_http2 {
                serve_http2(service, io, number).await.map_err(io::Error::other)
            } else {
                let respond = service_fn(|request| respond_http1(service.clone(), request));
                let served = http1::Builder::new().serve_connection(TokioIo::new(io), respond);
                served.await.map_err(io::Error::other)
            }
        }
    })
}

async fn respond_http1(
    service: Arc<Service>,
    request: Request<Incoming>,
) -> io::Result<Response<BoxBody<Bytes, io::Error>>> {
    let (head, body) = request.into_parts();
    let body = async { Some(body.collect().await.ok()?.aggregate().remaining()) };
    match service.handle(head, false, body).await {
        Reply::Whole(response) => {
            Ok(response.map(|text| Full::from(text).map_err(io::Error::other).boxed()))
        }
        Reply::Cut(response) => {
            let (mut head, text) = response.into_parts();
            head.headers.insert(header::CONTENT_LENGTH, (text.len() + 1).into());
            let (mut sender, body) = Channel::new(1);
            tokio::spawn(async move {
                let _ = sender.send_data(text.into()).await;
                tokio::time::sleep(ms(5)).await;
                sender.abort(io::ErrorKind::ConnectionReset.into());
            });
            Ok(Response::from_parts(head, body.boxed()))
        }
        Reply::Reset | Reply::RefuseStream => Err(io::ErrorKind::ConnectionReset.into()),
    }
}

async fn serve_http2(service: Arc<Service>, io: Box<dyn Io>, number: u64) -> Result<(), h2::Error> {
    let extra = Arc::new(Mutex::new(&[][..]));
    let io = WithExtraFrame { io, extra: extra.clone(), is_begun: false };
    // Timeouts reset many streams, which h2 would otherwise take for an attack.
    let mut builder = h2::server::Builder::new();
    let mut connection = builder.max_pending_accept_reset_streams(10_000).handshake(io).await?;
    let mut dice = dice(service.seed, number, u64::MAX - 1);
    let mut left = dice.i64(1..if service.arm.only_go_aways { 40 } else { 400 });
    while let Some((request, sender)) = connection.accept().await.transpose()? {
        tokio::spawn(respond_http2(service.clone(), request, sender));
        left -= 1;
        match (left, dice.u8(..10)) {
            (0, 0) if !service.arm.only_go_aways => {
                connection.abrupt_shutdown(Reason::INTERNAL_ERROR)
            }
            (0, ..4) => connection.graceful_shutdown(),
            (0, _) => *extra.lock().unwrap() = GO_AWAY_NOTICE,
            _ => {}
        }
    }
    Ok(())
}

async fn respond_http2(
    service: Arc<Service>,
    request: Request<RecvStream>,
    mut sender: SendResponse<Bytes>,
) -> Result<(), h2::Error> {
    let (head, mut stream) = request.into_parts();
    let body = async {
        let mut length = 0;
        while let Some(data) = stream.data().await.transpose().ok()? {
            length += data.len();
            stream.flow_control().release_capacity(data.len()).ok()?;
        }
        Some(length)
    };
    let (response, is_whole) = match service.handle(head, true, body).await {
        Reply::Whole(response) => (response, true),
        Reply::Cut(response) => (response, false),
        Reply::Reset => {
            sender.send_reset(Reason::INTERNAL_ERROR);
            return Ok(());
        }
        Reply::RefuseStream => {
            sender.send_reset(Reason::REFUSED_STREAM);
            return Ok(());
        }
    };
    let (mut head, text) = response.into_parts();
    head.headers.insert(header::CONTENT_LENGTH, (text.len() + usize::from(!is_whole)).into());
    let mut body = sender.send_response(Response::from_parts(head, ()), false)?;
    body.send_data(text.into(), is_whole)?;
    if !is_whole {
        tokio::time::sleep(ms(5)).await;
        body.send_reset(Reason::INTERNAL_ERROR);
    }
    Ok(())
}

/// A socket that adds a frame to what h2 writes, without h2 knowing. h2 flushes only between frames.
struct WithExtraFrame {
    io: Box<dyn Io>,
    extra: Arc<Mutex<&'static [u8]>>,
    /// Whether the frame is partly written, so that nothing else may be.
    is_begun: bool,
}

impl WithExtraFrame {
    fn poll_extra(&mut self, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        let mut extra = self.extra.lock().unwrap();
        while !extra.is_empty() {
            let written = ready!(Pin::new(&mut self.io).poll_write(cx, &extra))?;
            *extra = &extra[written..];
            self.is_begun = !extra.is_empty();
        }
        Poll::Ready(Ok(()))
    }
}

impl AsyncRead for WithExtraFrame {
    fn poll_read(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        buf: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        Pin::new(&mut self.io).poll_read(cx, buf)
    }
}

impl AsyncWrite for WithExtraFrame {
    fn poll_write(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        buf: &[u8],
    ) -> Poll<io::Result<usize>> {
        if self.is_begun {
            ready!(self.poll_extra(cx))?;
        }
        Pin::new(&mut self.io).poll_write(cx, buf)
    }

    fn poll_flush(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        ready!(self.poll_extra(cx))?;
        Pin::new(&mut self.io).poll_flush(cx)
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.io).poll_shutdown(cx)
    }
}
