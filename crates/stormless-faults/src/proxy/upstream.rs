//! Sends a request to a service over plain HTTP/1.1, once, on a connection of its own.

use std::io;

use bytes::Bytes;
use http::{HeaderMap, Request, Response, Uri, Version, header, uri::Authority};
use http_body_util::Full;
use hyper::{body::Incoming, client::conn::http1};
use hyper_util::rt::TokioIo;
use tokio::net::TcpStream;

use crate::BoxError;

#[derive(Clone)]
pub(super) struct Upstream {
    authority: Authority,
    base: String,
}

impl Upstream {
    pub fn new(url: &str) -> io::Result<Self> {
        let read = |uri: Uri| {
            let authority = uri.authority()?.clone();
            let is_bare = authority.as_str() == authority.host();
            let is_plain = uri.scheme_str() == Some("http")
                && uri.query().is_none()
                && !authority.as_str().contains('@')
                && (is_bare || authority.port().is_some());
            if !is_plain {
                return None;
            }
            Some(Self { authority, base: uri.path().trim_end_matches('/').to_owned() })
        };
        url.parse().ok().and_then(read).ok_or_else(|| {
            let problem = "expected a URL like http://127.0.0.1:8080, with no user or query; for https, use `start_with`";
            io::Error::new(io::ErrorKind::InvalidInput, problem)
        })
    }

    pub async fn send(self, mut request: Request<Bytes>) -> Result<Response<Incoming>, BoxError> {
        let target = request.uri().path_and_query().map_or("/", |target| target.as_str());
        *request.uri_mut() = format!("{}{target}", self.base).parse()?;
        *request.version_mut() = Version::HTTP_11;
        request.headers_mut().insert(header::HOST, self.authority.as_str().parse()?);
        let port = self.authority.port_u16().unwrap_or(80);
        let stream = TcpStream::connect(format!("{}:{port}", self.authority.host())).await?;
        stream.set_nodelay(true)?;
        let (mut sender, connection) = http1::handshake(TokioIo::new(stream)).await?;
        tokio::spawn(connection);
        Ok(sender.send_request(request.map(Full::new)).await?)
    }
}

/// Removes the headers that apply to one connection only (RFC 9110, section 7.6.1).
pub(super) fn remove_hop_by_hop(headers: &mut HeaderMap) {
    let lines = headers.get_all(header::CONNECTION).iter().filter_map(|line| line.to_str().ok());
    let named: Vec<_> =
        lines.flat_map(|line| line.split(',')).map(|name| name.trim().to_owned()).collect();
    let always =
        ["connection", "expect", "keep-alive", "proxy-connection", "transfer-encoding", "upgrade"];
    for name in named.iter().map(String::as_str).chain(always) {
        headers.remove(name);
    }
}
