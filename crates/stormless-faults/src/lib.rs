//! Faults on real sockets, for testing retry code.
//!
//! A [`Proxy`] runs in front of your service, and applies a [`Fault`] to each request. A [`Server`]
//! needs no service: it handles each request with the next [`Step`] of its script, and records what
//! it [`Received`].
//!
//! Both listen on a free loopback port, and speak HTTP/1.1 and HTTP/2. Each runs on a thread of its
//! own, so it serves blocking and async tests alike, and stops when it is dropped.
//!
//! ```
//! use std::io::{Read, Write};
//! use stormless_faults::{Server, Step};
//!
//! // The first request arrives and its response is lost. All later ones succeed.
//! let server = Server::start([Step::close(), Step::status(201).body("created")])?;
//!
//! let mut socket = std::net::TcpStream::connect(server.addr())?;
//! socket.write_all(b"POST /orders HTTP/1.1\r\ncontent-length: 2\r\n\r\n{}")?;
//! assert_eq!(socket.read(&mut [0; 64])?, 0);
//! assert_eq!(server.requests()[0].body(), b"{}");
//! # Ok::<(), std::io::Error>(())
//! ```

mod background;
mod body;
mod hang_up;
mod proxy;
mod received;
mod server;

pub use proxy::{Fault, InvalidFault, Proxy, ProxyBuilder};
pub use received::Received;
pub use server::{Accept, Server, ServerBuilder, Step};

type BoxError = Box<dyn std::error::Error + Send + Sync>;

/// Locks `mutex` even if it is poisoned, so that a script that panics does not hide the request log
/// from the test's other assertions.
fn lock<T>(mutex: &std::sync::Mutex<T>) -> std::sync::MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(std::sync::PoisonError::into_inner)
}
