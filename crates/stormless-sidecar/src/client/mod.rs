//! A pooled client for one upstream, which tracks whether each request has been sent.
//!
//! It never retries. But if a pooled connection closes and hands a request back unsent, the client
//! tries that request on another connection.

mod body;
mod connect;
mod faults;
mod http2;
mod multiplex;
mod pool;
mod socket;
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
use http_body_util::Either;
use hyper::{body::Incoming, client::conn::http1};
use hyper_util::rt::TokioIo;
use stormless_core::{
    __private::ProbeInternals,
    Fault, Probe, TransportError,
    config::{
        network::{Network, Protocol},
        url::BaseUrl,
    },
    http::wire,
};
use tokio::io::{AsyncRead, AsyncWrite};
use tower_service::Service;

pub use self::body::ClientBody;
use self::{
    body::{Lease, Received},
    connect::{Connector, Stream},
    pool::{Http1Connection, Pool},
    socket::CertificateRefusal,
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

/// A request extension: over HTTP/1.1, the request gets a new connection, which ends with it.
#[derive(Clone, Copy, Debug)]
pub struct OwnConnection;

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
    Http1(Http1Connection<B>),
    Http2(multiplex::Stream),
}

/// Why a connection gave no response to a request.
enum Failure<B> {
    /// It had closed, and hands the request back untouched.
    Unsent(TransportError, Box<Request<B>>),
    /// The server provably did not process the request.
    Unprocessed(TransportError),
    /// The server may have processed it.
    InDoubt(TransportError),
}

impl<B> Failure<B> {
    /// If the server refused our certificate, reports that instead, since it caused this failure.
    fn or_refusal(self, refusal: Option<&CertificateRefusal>) -> Self {
        match refusal.and_then(|refusal| refusal.get()) {
            Some(refusal) => Self::Unprocessed(refusal.clone()),
            None => self,
        }
    }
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
        Self::with_parts(Connector::new(url, network, true)?, Pool::new(MAX_IDLE), url, network)
    }

    /// A client for the service next to this sidecar. It ignores `HTTPS_PROXY`, and
    /// since connecting is cheap, it keeps no connection long enough for the service to close it.
    ///
    /// # Errors
    ///
    /// If a certificate file cannot be used.
    pub fn local(url: &BaseUrl, network: &Network) -> Result<Self, SetupError> {
        Self::with_parts(
            Connector::new(url, network, false)?,
            Pool::new(WRITE_MAX_IDLE),
            url,
            network,
        )
    }

    fn with_parts(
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
        let wants_own_connection = request.extensions().get::<OwnConnection>().is_some();
        let mut response = loop {
            let (connection, is_new) = match self.pooled(&probe, is_upgrade, wants_own_connection) {
                Some(connection) => (connection, false),
                // Boxed, so that calls which find a connection do not carry this future's bulk.
                None => Box::pin(self.connect(is_upgrade)).await?,
            };
            let exchanged = match connection {
                Connection::Http1(connection) => {
                    version::to_http1(&mut request, &self.host);
                    if wants_own_connection && !is_upgrade {
                        let close = HeaderValue::from_static("close");
                        request.headers_mut().append(header::CONNECTION, close);
                    }
                    probe.release()?;
                    self.over_http1(connection, request, is_upgrade, &probe).await
                }
                Connection::Http2(stream) => {
                    version::to_http2(&mut request, &self.url)?;
                    probe.release()?;
                    self.over_http2(stream, request).await
                }
            };
            match exchanged {
                Ok(response) => break response,
                Err(Failure::Unsent(_, returned)) if !is_new => {
                    probe.take_back();
                    request = *returned;
                }
                Err(Failure::Unsent(error, _) | Failure::Unprocessed(error)) => {
                    probe.take_back();
                    return Err(error);
                }
                Err(Failure::InDoubt(error)) => return Err(error),
            }
        };
        poll_fn(|cx| response.body_mut().poll_if_empty(cx)).await;
        Ok(response)
    }

    async fn over_http1(
        &self,
        mut connection: Http1Connection<B>,
        request: Request<B>,
        is_upgrade: bool,
        probe: &Probe,
    ) -> Result<Response<ClientBody<B>>, Failure<B>> {
        // An upload of unknown length may be waiting for the response to end.
        let is_sized_upload = request.body().size_hint().exact().is_some_and(|size| size > 0);
        let response = connection.sender.try_send_request(request).await.map_err(|mut error| {
            // hyper hands a request back only if it never left its queue.
            let failure = match error.take_message() {
                Some(request) => Failure::Unsent(faults::of_http1(error.error()), request.into()),
                None => Failure::InDoubt(faults::of_http1(error.error())),
            };
            failure.or_refusal(connection.refusal.as_ref())
        })?;
        if has_unknown_coding(&response) {
            if response.status().is_success() {
                probe.note_success();
            }
            let detail = "the answer has a transfer coding other than chunked";
            return Err(Failure::InDoubt(
                TransportError::new(Fault::Other).detail(detail).permanent(),
            ));
        }
        self.lease(response, connection, is_upgrade, is_sized_upload).map_err(Failure::InDoubt)
    }

    async fn over_http2(
        &self,
        mut stream: multiplex::Stream,
        request: Request<B>,
    ) -> Result<Response<ClientBody<B>>, Failure<B>> {
        match http2::exchange(&mut stream, request, &self.tasks).await {
            Ok(response) => {
                let lease = Lease::Http2 { _stream: stream.answered() };
                Ok(with_lease(response.map(Either::Right), Some(lease)))
            }
            Err(failure) => Err(failure.or_refusal(stream.certificate_refusal())),
        }
    }

    fn pooled(
        &self,
        probe: &Probe,
        is_upgrade: bool,
        wants_own_connection: bool,
    ) -> Option<Connection<B>> {
        if !is_upgrade
            && self.expects_http2.load(Relaxed)
            && let Some(shared) = self.pool.multiplex.take()
        {
            return Some(Connection::Http2(shared));
        }
        // What broke one pooled connection has often broken them all.
        if wants_own_connection || probe.follows_fault() || self.protocol == Protocol::Http2 {
            return None;
        }
        self.pool
            .take(if probe.is_write() { WRITE_MAX_IDLE } else { MAX_IDLE })
            .map(Connection::Http1)
    }

    /// A connection, and whether this call opened it.
    async fn connect(&self, is_upgrade: bool) -> Result<(Connection<B>, bool), TransportError> {
        let protocol = if is_upgrade { Protocol::Http1 } else { self.protocol };
        let mut _connecting = None;
        if !is_upgrade && self.expects_http2.load(Relaxed) {
            _connecting = Some(self.connecting.lock().await);
            if let Some(shared) = self.pool.multiplex.take() {
                return Ok((Connection::Http2(shared), false));
            }
        }
        let (stream, is_http2) = self.connector.connect(protocol).await?;
        let connection = match stream {
            Stream::Plain(stream) => self.handshake(stream, None, is_http2).await?,
            Stream::Tls(stream) => {
                let refusal = stream.refusal.clone();
                self.handshake(stream, Some(refusal), is_http2).await?
            }
        };
        if !is_upgrade {
            self.expects_http2.store(is_http2, Relaxed);
        }
        Ok((connection, true))
    }

    async fn handshake(
        &self,
        stream: impl AsyncRead + AsyncWrite + Send + Unpin + 'static,
        refusal: Option<CertificateRefusal>,
        is_http2: bool,
    ) -> Result<Connection<B>, TransportError> {
        if is_http2 {
            let added = self.pool.multiplex.add(stream, refusal, &self.tasks).await;
            return added.map(Connection::Http2).map_err(|error| faults::of_http2(&error));
        }
        // RFC 9112 (section 5) tells a proxy to repair a space before a colon and a folded header.
        // Rejecting the response would leave its write unknown.
        let (sender, connection) = http1::Builder::new()
            .max_headers(MAX_RESPONSE_HEADERS)
            .allow_spaces_after_header_name_in_responses(true)
            .allow_obsolete_multiline_headers_in_responses(true)
            .handshake(TokioIo::new(stream))
            .await
            .map_err(|error| faults::of_http1(&error))?;
        let task = Some(self.tasks.spawn(connection.with_upgrades()));
        Ok(Connection::Http1(Http1Connection { sender, task, refusal }))
    }

    fn lease(
        &self,
        response: Response<Incoming>,
        connection: Http1Connection<B>,
        is_upgrade: bool,
        is_sized_upload: bool,
    ) -> Result<Response<ClientBody<B>>, TransportError> {
        let response = response.map(Either::Left);
        if response.status() != StatusCode::SWITCHING_PROTOCOLS {
            let awaits_upload = is_sized_upload && response.status().is_success();
            return Ok(with_lease(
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
        Ok(with_lease(response, None))
    }
}

/// hyper undoes only `chunked`, and no other coding was asked for. The header is not passed on, so
/// the caller would get bytes that nothing says how to read.
fn has_unknown_coding(response: &Response<Incoming>) -> bool {
    let is_known = |coding: &[u8]| {
        coding.eq_ignore_ascii_case(b"chunked") || coding.eq_ignore_ascii_case(b"identity")
    };
    !response.body().is_end_stream()
        && !wire::members(response.headers(), &header::TRANSFER_ENCODING).all(is_known)
}

fn with_lease<B>(response: Response<Received>, lease: Option<Lease<B>>) -> Response<ClientBody<B>> {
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
