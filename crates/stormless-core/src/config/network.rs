//! How the sidecars and `send` connect to an upstream, and where the proxy listens for it.

use std::{net::SocketAddr, path::PathBuf, str::FromStr};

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

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_port_alone_means_loopback() {
        for text in ["7400", ":7400", "localhost:7400", "127.0.0.1:7400"] {
            assert_eq!(parse_listen(text).unwrap().to_string(), "127.0.0.1:7400");
        }
        assert!(parse_listen("orders.example:7400").is_err());
    }
}
