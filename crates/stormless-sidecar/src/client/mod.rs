//! A pooled client for one upstream, which knows whether each request has left.
//!
//! It never retries. The one thing it does again is to offer a request that a closed connection
//! handed back untouched to the next one.

mod body;
mod connect;
mod direct;
mod failure;
mod faults;
mod gathered_writes;
mod http2;
mod multiplex;
mod pool;
mod replicas;
mod sender;
mod socket;
mod streamed_body;
mod tasks;
mod tls;
mod version;
mod wear;

use std::{
    fmt,
    path::{Path, PathBuf},
    pin::Pin,
    sync::Arc,
    task::{Context, Poll},
    time::Duration,
};

use base64::prelude::{BASE64_STANDARD, Engine};
use bytes::Bytes;
use http::{HeaderValue, Request, Response};
use http_body::Body;
use http_body_util::BodyExt;
use stormless_core::{
    __private::ProbeInternals,
    Probe, TransportError,
    config::{network::Network, url::BaseUrl},
};
use tower_service::Service;

pub use self::{
    body::ClientBody, direct::WholeRequest, replicas::ReplicaState, sender::OwnConnection,
};
use self::{
    connect::Connector,
    pool::BoxedBody,
    replicas::Replicas,
    sender::{MAX_IDLE, Sender, WRITE_MAX_IDLE},
};
use crate::BoxError;

type Boxed<T> = Pin<Box<dyn Future<Output = T> + Send>>;

/// A client cannot be set up as it is configured.
#[derive(Debug, thiserror::Error)]
#[allow(missing_docs)]
pub enum SetupError {
    #[error("cannot use {}: {problem}", shown(path))]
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

/// `path` for an error. A variable often holds a key itself, as PEM or as that in base64, where its
/// file's name was wanted.
fn shown(path: &Path) -> String {
    let text = path.to_string_lossy();
    if text.len() > 255 || ["\n", "-----", "LS0tLS1"].iter().any(|mark| text.contains(mark)) {
        return "a value that looks like a file's contents, where its path is wanted".into();
    }
    text.into()
}

/// Sends every request to one upstream, whatever host its URI names. As a tower service it takes
/// any body. [`send_whole`](Self::send_whole) is faster for one that is in memory.
#[derive(Clone)]
pub struct Client(Arc<Sender>);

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
    if !userinfo.contains(':') {
        pair.push(b':');
    }
    let mut value =
        HeaderValue::try_from(format!("Basic {}", BASE64_STANDARD.encode(pair))).ok()?;
    value.set_sensitive(true);
    Some(value)
}

impl Client {
    /// A client for `url`. Call it within a tokio runtime.
    ///
    /// # Errors
    ///
    /// If a certificate file or `HTTPS_PROXY` cannot be used.
    pub fn new(url: &BaseUrl, network: &Network) -> Result<Self, SetupError> {
        Self::with_parts(Connector::new(url, network, true)?, MAX_IDLE, url, network)
    }

    /// A client for the service next to this sidecar. It ignores `HTTPS_PROXY`, and
    /// since connecting is cheap, it keeps no connection long enough for the service to close it.
    ///
    /// # Errors
    ///
    /// If a certificate file cannot be used.
    pub fn local(url: &BaseUrl, network: &Network) -> Result<Self, SetupError> {
        Self::with_parts(Connector::new(url, network, false)?, WRITE_MAX_IDLE, url, network)
    }

    fn with_parts(
        connector: Connector,
        max_idle: Duration,
        url: &BaseUrl,
        network: &Network,
    ) -> Result<Self, SetupError> {
        let replicas = Replicas::new(url, network, connector, max_idle);
        Ok(Self(Arc::new(Sender::new(url.clone(), host_header(url)?, network, replicas))))
    }

    /// The state of each replica. A DNS name has none before its first request.
    pub fn replicas(&self) -> Vec<ReplicaState> {
        self.0.replicas.states()
    }

    /// Sends `request` once, and counts that in `probe`.
    ///
    /// # Errors
    ///
    /// If there is no response. Only the probe can then show that the request was not sent.
    pub fn send_whole<'a>(
        &'a self,
        request: WholeRequest<'a>,
        probe: &'a Probe,
    ) -> impl Future<Output = Result<Response<ClientBody>, TransportError>> + 'a {
        self.0.send_whole(request, probe)
    }

    /// Closes the connections, and waits until each has handed its last byte to the system. A
    /// process that exits sooner can cut an upload which the server has already answered.
    pub async fn close(&self) {
        self.0.replicas.close();
        self.0.replicas.tasks.ended().await;
    }
}

impl<B> Service<Request<B>> for Client
where
    B: Body<Data = Bytes, Error: Into<BoxError>> + Send + 'static,
{
    type Response = Response<ClientBody>;
    type Error = TransportError;
    type Future = Boxed<Result<Self::Response, TransportError>>;

    fn poll_ready(&mut self, _: &mut Context<'_>) -> Poll<Result<(), TransportError>> {
        Poll::Ready(Ok(()))
    }

    fn call(&mut self, request: Request<B>) -> Self::Future {
        self.send_boxed(request.map(|body| body.map_err(Into::into).boxed_unsync()))
    }
}

impl Client {
    /// This is not generic, so that the code behind it is compiled once.
    fn send_boxed(
        &self,
        mut request: Request<BoxedBody>,
    ) -> Boxed<Result<Response<ClientBody>, TransportError>> {
        let sender = self.0.clone();
        Box::pin(async move {
            let probe = request.extensions_mut().remove().unwrap_or_else(Probe::unwatched);
            sender.send_streamed(request, &probe).await
        })
    }
}

impl fmt::Debug for Client {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Client").field(&self.0.url).finish()
    }
}
