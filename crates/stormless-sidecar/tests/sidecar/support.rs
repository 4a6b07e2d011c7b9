//! Sends requests as a caller would.

use std::{net::SocketAddr, time::Duration};

use stormless_core::config::url::BaseUrl;
use stormless_faults::Server;
use stormless_sidecar::server::Limits;
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    net::TcpStream,
    time::timeout,
};

pub const LIMITS: Limits = Limits {
    header_timeout: Duration::from_secs(30),
    idle_timeout: Duration::from_secs(30),
    max_connections: 16,
};

pub fn any_port() -> SocketAddr {
    ([127, 0, 0, 1], 0).into()
}

pub fn url_of(server: &Server) -> BaseUrl {
    server.url("").parse().unwrap()
}

/// Opens a connection, and sends a POST with the `headers`, which each end in CRLF.
pub async fn start_post(addr: SocketAddr, headers: &str) -> TcpStream {
    let mut stream = TcpStream::connect(addr).await.unwrap();
    let request = format!(
        "POST /orders HTTP/1.1\r\nhost: shop\r\nconnection: close\r\ncontent-length: 2\r\n{headers}\r\nA1"
    );
    stream.write_all(request.as_bytes()).await.unwrap();
    stream
}

/// Everything that arrives until the connection is closed or reset.
pub async fn read_to_end(mut stream: TcpStream) -> String {
    let mut bytes = Vec::new();
    let _ = timeout(Duration::from_secs(20), stream.read_to_end(&mut bytes)).await.unwrap();
    String::from_utf8(bytes).unwrap()
}

pub async fn post(addr: SocketAddr, headers: &str) -> String {
    read_to_end(start_post(addr, headers).await).await
}

#[track_caller]
pub fn assert_has(response: &str, parts: &[&str]) {
    for part in parts {
        assert!(response.contains(part), "`{part}` is not in:\n{response}");
    }
}
