//! One HTTP/1.1 connection, light enough to have thousands of.

use std::{
    net::SocketAddr,
    sync::atomic::{AtomicU64, Ordering::Relaxed},
};

use tokio::{
    io::{AsyncBufReadExt, AsyncReadExt, AsyncWriteExt, BufReader},
    net::TcpStream,
    time::timeout,
};

use crate::{Result, TIMEOUT};

pub const ORDER: [u8; 1024] = [b'x'; 1024];

pub struct Caller(BufReader<TcpStream>);

#[derive(Default)]
pub struct Response {
    /// Zero if the connection ended with no response.
    pub status: u16,
    pub head: String,
    pub body: Vec<u8>,
}

pub fn new_key() -> u64 {
    static NEXT: AtomicU64 = AtomicU64::new(0);
    NEXT.fetch_add(1, Relaxed)
}

impl Caller {
    pub async fn connect(addr: SocketAddr) -> Result<Self> {
        let stream = TcpStream::connect(addr).await?;
        // Otherwise each would keep its port for a minute, and a few rounds would use them all.
        stream.set_zero_linger()?;
        stream.set_nodelay(true)?;
        Ok(Self(BufReader::with_capacity(1024, stream)))
    }

    /// `line` is the method and the path.
    pub async fn send(&mut self, line: &str, headers: &str, body: &[u8]) -> Result<()> {
        let length = body.len();
        let head =
            format!("{line} HTTP/1.1\r\nhost: a\r\n{headers}content-length: {length}\r\n\r\n");
        Ok(self.0.write_all(&[head.as_bytes(), body].concat()).await?)
    }

    /// Sends a write with a new key.
    pub async fn post(&mut self, path: &str, body: &[u8]) -> Result<()> {
        let key = format!("idempotency-key: {}\r\n", new_key());
        self.send(&format!("POST {path}"), &key, body).await
    }

    /// The status of a small write, or zero if the connection is closed.
    pub async fn order(&mut self, path: &str) -> Result<u16> {
        if self.post(path, &ORDER).await.is_err() {
            return Ok(0);
        }
        Ok(self.response().await?.status)
    }

    /// Reads a response of stated length. Being left to wait is an error.
    pub async fn response(&mut self) -> Result<Response> {
        let read = timeout(TIMEOUT, self.read()).await.map_err(|_| "a caller was left to hang")?;
        Ok(read.unwrap_or_default())
    }

    async fn read(&mut self) -> Option<Response> {
        let mut head = String::new();
        while !head.ends_with("\r\n\r\n") {
            self.0.read_line(&mut head).await.ok().filter(|read| *read > 0)?;
        }
        let length = head.lines().find_map(|line| line.strip_prefix("content-length: "))?;
        let mut body = vec![0; length.parse().ok()?];
        self.0.read_exact(&mut body).await.ok()?;
        Some(Response { status: head.split(' ').nth(1)?.parse().ok()?, head, body })
    }
}
