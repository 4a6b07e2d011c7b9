//! Opens a connection: DNS, TCP, a proxy's tunnel and TLS. If any of them fails, no request has
//! been sent.

use std::{
    env,
    future::poll_fn,
    sync::Arc,
    task::{Context, Poll},
    time::Duration,
};

use http::{Uri, uri::Scheme};
use hyper_util::client::{
    legacy::connect::{
        HttpConnector,
        dns::{GaiAddrs, GaiResolver, Name},
        proxy::Tunnel,
    },
    proxy::matcher::{Intercept, Matcher},
};
use rustls::pki_types::ServerName;
use stormless_core::{
    Fault, TransportError,
    config::{
        network::{Network, Protocol},
        url::BaseUrl,
    },
};
use tokio_rustls::TlsConnector;
use tower_service::Service;

use super::{
    Boxed, SetupError, faults,
    socket::{CertificateRefusal, Io, Socket, TlsSocket},
    tls,
};
use crate::BoxError;

/// A connection on which nothing has been sent yet.
pub(super) struct Connected {
    pub io: Box<dyn Io>,
    pub is_http2: bool,
    /// Present over TLS.
    pub refusal: Option<CertificateRefusal>,
}

pub(super) struct Connector {
    origin: Uri,
    tcp: HttpConnector<Resolver>,
    proxy: Option<Intercept>,
    tls: Option<Tls>,
}

struct Tls {
    name: ServerName<'static>,
    /// One for each [`Protocol`], since a configuration holds one ALPN offer.
    auto: TlsConnector,
    http1: TlsConnector,
    http2: TlsConnector,
}

impl Connector {
    pub(super) fn new(
        url: &BaseUrl,
        network: &Network,
        may_use_proxy: bool,
    ) -> Result<Self, SetupError> {
        let origin = Uri::builder().scheme(url.scheme().clone()).authority(url.authority().clone());
        let origin = origin.path_and_query("/").build().map_err(|_| SetupError::Host)?;
        let mut tcp = HttpConnector::new_with_resolver(Resolver(GaiResolver::new()));
        tcp.enforce_http(false);
        tcp.set_nodelay(true);
        tcp.set_keepalive(Some(Duration::from_secs(60)));
        if !url.is_tls() {
            // A file that was named is checked even if this upstream has no use for it.
            if network.ca_file.is_some() || network.client_cert.is_some() {
                tls::config(network)?;
            }
            return Ok(Self { origin, tcp, proxy: None, tls: None });
        }
        let config = tls::config(network)?;
        let offering = |protocols: &[&[u8]]| {
            let mut config = config.clone();
            config.alpn_protocols = protocols.iter().map(|protocol| protocol.to_vec()).collect();
            TlsConnector::from(Arc::new(config))
        };
        let host = url.authority().host().trim_matches(['[', ']']);
        let tls = Tls {
            name: host.to_owned().try_into().map_err(|_| SetupError::Host)?,
            auto: offering(&[b"h2", b"http/1.1"]),
            http1: offering(&[b"http/1.1"]),
            http2: offering(&[b"h2"]),
        };
        Ok(Self {
            proxy: if may_use_proxy { https_proxy(&origin)? } else { None },
            origin,
            tcp,
            tls: Some(tls),
        })
    }

    pub(super) async fn connect(&self, protocol: Protocol) -> Result<Connected, TransportError> {
        let tcp = match &self.proxy {
            None => call(self.tcp.clone(), self.origin.clone())
                .await
                .map_err(|error| faults::connecting(&*error)),
            Some(proxy) => {
                let mut tunnel = Tunnel::new(proxy.uri().clone(), self.tcp.clone());
                if let Some(credentials) = proxy.basic_auth() {
                    tunnel = tunnel.with_auth(credentials.clone());
                }
                call(tunnel, self.origin.clone()).await.map_err(|error| faults::tunnelling(&*error))
            }
        }?;
        let socket = Socket::new(tcp.into_inner());
        let Some(tls) = &self.tls else {
            return Ok(Connected {
                io: Box::new(socket),
                is_http2: protocol == Protocol::Http2,
                refusal: None,
            });
        };
        let connector = match protocol {
            Protocol::Auto => &tls.auto,
            Protocol::Http1 => &tls.http1,
            Protocol::Http2 => &tls.http2,
        };
        let stream = connector
            .connect(tls.name.clone(), socket)
            .await
            .map_err(|error| faults::handshaking(&error))?;
        let is_http2 = stream.get_ref().1.alpn_protocol() == Some(b"h2");
        if protocol == Protocol::Http2 && !is_http2 {
            return Err(TransportError::new(Fault::Tls)
                .detail("the server does not offer HTTP/2")
                .permanent());
        }
        let socket = TlsSocket::new(stream);
        Ok(Connected { refusal: Some(socket.refusal.clone()), io: Box::new(socket), is_http2 })
    }
}

async fn call<S: Service<Uri, Error: Into<BoxError>>>(
    mut service: S,
    uri: Uri,
) -> Result<S::Response, BoxError> {
    poll_fn(|cx| service.poll_ready(cx).map_err(Into::into)).await?;
    service.call(uri).await.map_err(Into::into)
}

/// The proxy that the environment names for `origin`. One that cannot be used is an error, so
/// that traffic never goes around it unnoticed.
fn https_proxy(origin: &Uri) -> Result<Option<Intercept>, SetupError> {
    let read = |names: [&str; 2]| {
        names
            .into_iter()
            .filter_map(env::var_os)
            .map(|value| value.to_string_lossy().trim().to_owned())
            .find(|value| !value.is_empty())
    };
    let Some(proxy) = read(["HTTPS_PROXY", "https_proxy"]) else { return Ok(None) };
    let exempt = read(["NO_PROXY", "no_proxy"]).unwrap_or_default();
    let through =
        |proxy: &str| Matcher::builder().https(proxy).no(&exempt).build().intercept(origin);
    // Any well-formed proxy shows whether `origin` is exempt.
    if exempt.split(',').any(|entry| entry.trim() == "*") || through("http://localhost").is_none() {
        return Ok(None);
    }
    through(&proxy)
        .filter(|found| found.uri().scheme() == Some(&Scheme::HTTP))
        .map(Some)
        .ok_or(SetupError::Proxy)
}

/// The system's resolver, with an error that can be told from a failure to connect.
#[derive(Clone)]
struct Resolver(GaiResolver);

impl Service<Name> for Resolver {
    type Response = GaiAddrs;
    type Error = TransportError;
    type Future = Boxed<Result<GaiAddrs, TransportError>>;

    fn poll_ready(&mut self, _: &mut Context<'_>) -> Poll<Result<(), TransportError>> {
        Poll::Ready(Ok(()))
    }

    fn call(&mut self, name: Name) -> Self::Future {
        let lookup = self.0.call(name);
        Box::pin(async {
            lookup.await.map_err(|error| TransportError::new(Fault::Dns).detail(error))
        })
    }
}
