//! A pooled client for one upstream, which knows whether each request has left.
//!
//! It never retries. The one thing it does again is to offer a request that a closed connection
//! handed back untouched to the next one.

mod body;
mod connect;
mod faults;
mod multiplex;
mod pool;
mod tasks;
mod tls;
mod version;

use std::{
    fmt,
    future::poll_fn,
    path::PathBuf,
    pin::Pin,
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
    task::{Context, Poll},
    time::Duration,
};

use base64::prelude::{BASE64_STANDARD, Engine};
use http::{HeaderValue, Request, Response, StatusCode, header};
use http_body::Body;
use hyper::{
    body::Incoming,
    client::conn::{http1, http2},
};
use hyper_util::rt::TokioIo;
use stormless_core::{
    Fault, Probe, TransportError,
    upstream::{BaseUrl, Network, Protocol},
    wire,
};
use tokio::io::{AsyncRead, AsyncWrite};
use tower_service::Service;

pub use self::body::ClientBody;
use self::{
    body::Lease,
    connect::{Connector, Stream},
    pool::{Exclusive, Pool},
    tasks::Tasks,
};
use crate::BoxError;

/// A write takes an HTTP/1.1 connection only if it has been idle for less than this. A server that
/// closes an idle connection just as a write goes out leaves the write in doubt, and common
/// servers wait for two seconds or more.
const WRITE_MAX_IDLE: Duration = Duration::from_secs(1);

const MAX_IDLE: Duration = Duration::from_secs(30);
const MAX_RESPONSE_HEADERS: usize = 500;

type Boxed<T> = Pin<Box<dyn Future<Output = T> + Send>>;

/// A client cannot be set up as it is configured.
#[derive(Debug, thiserror::Error)]
#[allow(missing_docs)]
pub enum SetupError {
    #[error("cannot use {}: {problem}", path.display())]
    File { path: PathBuf, problem: String },
    #[error("this system has no root certificates; install them, or name a file with --ca-file")]
    NoRoots,
    #[error("cannot set up TLS: {0}")]
    Tls(rustls::Error),
    #[error("the URL's host is not a valid host name")]
    Host,
    #[error("HTTPS_PROXY must be an http:// URL, such as http://proxy.example:3128")]
    Proxy,
}

/// What a client's request bodies must be.
pub trait Payload: Body<Data: Send, Error: Into<BoxError>> + Send + Unpin + 'static {}

impl<B: Body<Data: Send, Error: Into<BoxError>> + Send + Unpin + 'static> Payload for B {}

/// Sends every request to one upstream, whatever host its URI names.
pub struct Client<B>(Arc<Inner<B>>);

struct Inner<B> {
    url: BaseUrl,
    host: HeaderValue,
    protocol: Protocol,
    connector: Connector,
    pool: Arc<Pool<B>>,
    tasks: Tasks,
    /// Where HTTP/2 is expected, one call connects and the others wait to share its connection.
    expects_http2: AtomicBool,
    connecting: tokio::sync::Mutex<()>,
}

enum Connection<B> {
    Http1(Exclusive<B>),
    Http2((http2::SendRequest<B>, multiplex::Stream)),
}

/// The `Host` header of requests to `url`.
///
/// # Errors
///
/// If the host cannot stand in a header.
pub fn host_header(url: &BaseUrl) -> Result<HeaderValue, SetupError> {
    HeaderValue::from_str(url.authority().as_str()).map_err(|_| SetupError::Host)
}

/// The `Authorization` header that stands for the user and password in `url`.
pub fn basic_auth(url: &BaseUrl) -> Option<HeaderValue> {
    let userinfo = url.userinfo()?;
    let mut pair: Vec<u8> = percent_encoding::percent_decode_str(userinfo).collect();
    pair.extend((!userinfo.contains(':')).then_some(b':'));
    let mut value =
        HeaderValue::try_from(format!("Basic {}", BASE64_STANDARD.encode(pair))).ok()?;
    value.set_sensitive(true);
    Some(value)
}

impl<B: Payload> Client<B> {
    /// A client for `url`. Call it within a tokio runtime.
    ///
    /// # Errors
    ///
    /// If a certificate file or `HTTPS_PROXY` cannot be used.
    pub fn new(url: &BaseUrl, network: &Network) -> Result<Self, SetupError> {
        Self::over(Connector::new(url, network, true)?, Pool::new(MAX_IDLE), url, network)
    }

    /// A client for the service that this sidecar stands beside. It ignores `HTTPS_PROXY`, and
    /// since connecting is cheap, it keeps no connection long enough for the service to close it.
    ///
    /// # Errors
    ///
    /// If a certificate file cannot be used.
    pub fn beside(url: &BaseUrl, network: &Network) -> Result<Self, SetupError> {
        Self::over(Connector::new(url, network, false)?, Pool::new(WRITE_MAX_IDLE), url, network)
    }

    fn over(
        connector: Connector,
        pool: Arc<Pool<B>>,
        url: &BaseUrl,
        network: &Network,
    ) -> Result<Self, SetupError> {
        let protocol = network.protocol.unwrap_or_default();
        Ok(Self(Arc::new(Inner {
            url: url.clone(),
            host: host_header(url)?,
            protocol,
            connector,
            pool,
            tasks: Tasks::default(),
            expects_http2: AtomicBool::new(protocol == Protocol::Http2),
            connecting: tokio::sync::Mutex::default(),
        })))
    }

    /// Closes the connections, and waits until each has handed its last byte to the system. A
    /// process that exits sooner can cut an upload which the server has already answered.
    pub async fn close(&self) {
        self.0.pool.close();
        self.0.tasks.ended().await;
    }
}

impl<B: Payload> Service<Request<B>> for Client<B> {
    type Response = Response<ClientBody<B>>;
    type Error = TransportError;
    type Future = Boxed<Result<Self::Response, TransportError>>;

    fn poll_ready(&mut self, _: &mut Context<'_>) -> Poll<Result<(), TransportError>> {
        Poll::Ready(Ok(()))
    }

    fn call(&mut self, request: Request<B>) -> Self::Future {
        Box::pin(self.0.clone().send(request))
    }
}

impl<B: Payload> Inner<B> {
    async fn send(
        self: Arc<Self>,
        mut request: Request<B>,
    ) -> Result<Response<ClientBody<B>>, TransportError> {
        let probe = request.extensions_mut().remove().unwrap_or_else(Probe::unwatched);
        probe.hold();
        let is_upgrade = wire::has(request.headers(), &header::UPGRADE);
        // An upload of unknown length may be waiting for the response to end.
        let is_sized_upload = request.body().size_hint().exact().is_some_and(|size| size > 0);
        let mut response = loop {
            let (connection, is_new) = match self.pooled(&probe, is_upgrade) {
                Some(connection) => (connection, false),
                // Boxed, so that calls which find a connection do not carry this future's bulk.
                None => Box::pin(self.connect(is_upgrade)).await?,
            };
            let mut error = match connection {
                Connection::Http1(mut connection) => {
                    version::to_http1(&mut request, &self.host);
                    probe.release()?;
                    match connection.sender.try_send_request(request).await {
                        Ok(response) => {
                            break self.lease(response, connection, is_upgrade, is_sized_upload)?;
                        }
                        Err(error) => error,
                    }
                }
                Connection::Http2((mut sender, stream)) => {
                    version::to_http2(&mut request, &self.url)?;
                    probe.release()?;
                    match sender.try_send_request(request).await {
                        Ok(response) => {
                            break hold(
                                response,
                                Some(Lease::Http2 { _stream: stream.answered() }),
                            );
                        }
                        Err(error) => {
                            if error.message().is_some() {
                                stream.retire();
                            }
                            error
                        }
                    }
                }
            };
            let returned = error.take_message();
            let (described, is_unprocessed) = faults::sending(&error.into_error(), is_new);
            if is_unprocessed || returned.is_some() {
                probe.take_back();
            }
            request = returned.filter(|_| !is_new).ok_or(described)?;
        };
        poll_fn(|cx| response.body_mut().poll_if_empty(cx)).await;
        Ok(response)
    }

    fn pooled(&self, probe: &Probe, is_upgrade: bool) -> Option<Connection<B>> {
        if !is_upgrade
            && self.expects_http2.load(Relaxed)
            && let Some(shared) = self.pool.multiplex.take()
        {
            return Some(Connection::Http2(shared));
        }
        // What broke one pooled connection has often broken them all.
        if probe.follows_fault() || self.protocol == Protocol::Http2 {
            return None;
        }
        self.pool
            .take(if probe.is_write() { WRITE_MAX_IDLE } else { MAX_IDLE })
            .map(Connection::Http1)
    }

    /// A connection, and whether this call opened it.
    async fn connect(&self, is_upgrade: bool) -> Result<(Connection<B>, bool), TransportError> {
        let protocol = if is_upgrade { Protocol::Http1 } else { self.protocol };
        let mut _turn = None;
        if !is_upgrade && self.expects_http2.load(Relaxed) {
            _turn = Some(self.connecting.lock().await);
            if let Some(shared) = self.pool.multiplex.take() {
                return Ok((Connection::Http2(shared), false));
            }
        }
        let (stream, is_http2) = self.connector.connect(protocol).await?;
        let connection = match stream {
            Stream::Plain(stream) => self.handshake(stream, is_http2).await,
            Stream::Tls(stream) => self.handshake(stream, is_http2).await,
        };
        let connection = connection.map_err(|error| faults::sending(&error, true).0)?;
        if !is_upgrade {
            self.expects_http2.store(is_http2, Relaxed);
        }
        Ok((connection, true))
    }

    async fn handshake(
        &self,
        stream: impl AsyncRead + AsyncWrite + Send + Unpin + 'static,
        is_http2: bool,
    ) -> hyper::Result<Connection<B>> {
        if is_http2 {
            return self.pool.multiplex.add(stream, &self.tasks).await.map(Connection::Http2);
        }
        let (sender, connection) = http1::Builder::new()
            .max_headers(MAX_RESPONSE_HEADERS)
            .handshake(TokioIo::new(stream))
            .await?;
        let task = Some(self.tasks.spawn(connection.with_upgrades()));
        Ok(Connection::Http1(Exclusive { sender, task }))
    }

    fn lease(
        &self,
        response: Response<Incoming>,
        connection: Exclusive<B>,
        is_upgrade: bool,
        is_sized_upload: bool,
    ) -> Result<Response<ClientBody<B>>, TransportError> {
        if response.status() != StatusCode::SWITCHING_PROTOCOLS {
            let awaits_upload = is_sized_upload && response.status().is_success();
            return Ok(hold(
                response,
                Some(Lease::Http1 { connection, pool: self.pool.clone(), awaits_upload }),
            ));
        }
        if !is_upgrade {
            return Err(
                TransportError::new(Fault::Other).detail("the server switched protocols unasked")
            );
        }
        // The task has yet to hand the socket over to the tunnel.
        connection.detach();
        Ok(hold(response, None))
    }
}

fn hold<B>(response: Response<Incoming>, lease: Option<Lease<B>>) -> Response<ClientBody<B>> {
    response.map(|body| ClientBody::new(body, lease))
}

impl<B> Clone for Client<B> {
    fn clone(&self) -> Self {
        Self(self.0.clone())
    }
}

impl<B> fmt::Debug for Client<B> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Client").field(&self.0.url).finish()
    }
}
