//! How the sidecars and `send` connect to an upstream, and where the proxy listens for it.

use std::{
    fmt,
    net::SocketAddr,
    path::{Path, PathBuf},
    str::FromStr,
    time::Duration,
};

use http::uri::Authority;

use super::error::one_of;
use crate::ConfigError;

/// An upstream's connection settings. Only the `stormless` command uses them, because with the
/// library the caller's own client connects.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Network {
    /// Where the proxy serves it.
    pub listen: Option<SocketAddr>,
    /// The HTTP version to speak to it.
    pub protocol: Option<Protocol>,
    /// The certificates to trust in place of the system's.
    pub ca_file: Option<PathBuf>,
    /// The certificate chain to present.
    pub client_cert: Option<PathBuf>,
    /// That certificate's key, if it is not in the same file.
    pub client_key: Option<PathBuf>,
    /// Where to connect, in place of the URL's host and port.
    pub addresses: Vec<Address>,
    /// How long a connection takes new requests.
    pub max_connection_age: Option<Duration>,
    /// Whether headers keep their letter case over HTTP/1.1.
    pub preserve_header_case: bool,
    /// The names of the upstream's own `headers`, as the file spells them.
    pub spellings: Vec<String>,
    /// Whether the proxy maps the URLs in response headers to itself.
    pub rewrite_urls: bool,
}

/// The most `addresses` that an upstream may have, and the most of a name's that are used.
pub const MAX_ADDRESSES: usize = 256;

/// Where one or more replicas listen.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Address {
    /// An IP address or a DNS name, without brackets, and a port. With no port, it is the URL's.
    Host(String, Option<u16>),
    /// A unix socket.
    Unix(PathBuf),
}

impl FromStr for Address {
    type Err = ConfigError;

    fn from_str(text: &str) -> Result<Self, ConfigError> {
        let invalid = || {
            ConfigError::new(
                "expected one address, such as \"10.0.0.1:8080\", \"orders.internal:8080\" or \"unix:/run/orders.sock\"",
            )
        };
        let text = text.trim();
        if let Some(path) = text.strip_prefix("unix:") {
            let path = path.strip_prefix("//").unwrap_or(path);
            // The system has room for no more.
            return match path.len() {
                0 => Err(invalid()),
                1..=107 => Ok(Self::Unix(path.into())),
                _ => Err(ConfigError::new("a unix socket's path may have 107 bytes at most")),
            };
        }
        let authority: Authority = text.parse().map_err(|_| invalid())?;
        let host = authority.host().trim_matches(['[', ']']);
        let is_name = |c: char| c.is_ascii_alphanumeric() || "-._".contains(c);
        let is_host = host.parse::<std::net::IpAddr>().is_ok()
            || (host.chars().all(is_name) && host.contains(|c: char| c.is_ascii_alphabetic()));
        let port = authority.port_u16().filter(|port| *port > 0);
        if !is_host || text.contains('@') || (port.is_none() && text != authority.host()) {
            return Err(invalid());
        }
        Ok(Self::Host(host.to_ascii_lowercase(), port))
    }
}

impl Address {
    /// Makes a relative path count from `folder`.
    pub fn make_relative_to(&mut self, folder: &Path) {
        if let Self::Unix(path) = self {
            *path = folder.join(&path);
        }
    }
}

impl fmt::Display for Address {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Unix(path) => write!(f, "unix:{}", path.display()),
            Self::Host(host, port) => {
                if host.contains(':') { write!(f, "[{host}]") } else { f.write_str(host) }?;
                port.map_or(Ok(()), |port| write!(f, ":{port}"))
            }
        }
    }
}

/// The HTTP version to speak to an upstream.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Protocol {
    /// HTTP/2 if the TLS handshake offers it, and otherwise HTTP/1.1.
    #[default]
    Auto,
    /// Always HTTP/1.1.
    Http1,
    /// Always HTTP/2, in cleartext too.
    Http2,
}

impl FromStr for Protocol {
    type Err = ConfigError;

    fn from_str(text: &str) -> Result<Self, ConfigError> {
        one_of(text, &[Self::Auto, Self::Http1, Self::Http2], |protocol| match protocol {
            Self::Auto => "auto",
            Self::Http1 => "http1",
            Self::Http2 => "http2",
        })
    }
}

/// Reads an address to listen on. A bare port, `:port` and `localhost:port` mean loopback.
///
/// # Errors
///
/// If the text is none of those, nor an IP address with a port.
pub fn parse_listen(text: &str) -> Result<SocketAddr, ConfigError> {
    let text = text.trim();
    let port = text.trim_start_matches("localhost").trim_start_matches(':');
    port.parse()
        .map(|port| SocketAddr::from(([127, 0, 0, 1], port)))
        .or_else(|_| text.parse())
        .map_err(|_| ConfigError::new("expected an address and a port, as in \"127.0.0.1:7400\""))
}

/// Where a proxy serves all its upstreams.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum ListenAddress {
    /// A port.
    Tcp(SocketAddr),
    /// A unix socket.
    Unix(PathBuf),
}

impl FromStr for ListenAddress {
    type Err = ConfigError;

    fn from_str(text: &str) -> Result<Self, ConfigError> {
        if text.trim().starts_with("unix:")
            && let Address::Unix(path) = text.parse()?
        {
            return Ok(Self::Unix(path));
        }
        parse_listen(text).map(Self::Tcp).map_err(|_| {
            ConfigError::new("expected an address such as \"127.0.0.1:7400\", or unix:PATH")
        })
    }
}

impl fmt::Display for ListenAddress {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Tcp(addr) => write!(f, "http://{addr}"),
            Self::Unix(path) => write!(f, "unix:{}", path.display()),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_address_is_a_host_with_or_without_a_port_or_a_unix_socket() {
        for text in ["10.0.0.1:8080", "[::1]:80", "orders.internal", "a_b:1", "unix:/run/a.sock"] {
            assert_eq!(text.parse::<Address>().unwrap().to_string(), text);
        }
        let bad = [
            "",
            "8080",
            ":80",
            "a:",
            "a:0",
            "a:99999",
            "http://a:1",
            "u:p@a:1",
            "a:1,b:2",
            "10.0.0:1",
            "unix:",
        ];
        for text in bad {
            assert!(text.parse::<Address>().is_err(), "{text}");
        }
    }

    #[test]
    fn a_port_alone_means_loopback() {
        for text in ["7400", ":7400", "localhost:7400", "127.0.0.1:7400"] {
            assert_eq!(parse_listen(text).unwrap().to_string(), "127.0.0.1:7400");
        }
        assert!(parse_listen("orders.example:7400").is_err());
    }
}
