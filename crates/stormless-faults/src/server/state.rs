//! The state that a server's handle shares with its connections.

use std::sync::{Mutex, atomic::AtomicUsize};

use tokio::sync::Notify;

use super::step::Step;
use crate::Received;

/// What the server does with a new connection, before it reads any of it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Accept {
    /// Serves it.
    Serve,
    /// Resets it at its first byte, which breaks a TLS handshake.
    Reset,
    /// Keeps it open and sends nothing.
    Stall,
}

type Script = Box<dyn FnMut(&Received) -> Step + Send>;

pub(super) struct Shared {
    pub script: Mutex<Script>,
    /// Every request, in the order in which its head arrived.
    pub log: Mutex<Vec<Received>>,
    /// What to do with the first connections.
    pub accepts: Vec<Accept>,
    #[cfg(feature = "tls")]
    pub tls: Option<std::sync::Arc<tokio_rustls::rustls::ServerConfig>>,
    /// The number of connections that are still open.
    pub open: AtomicUsize,
    /// The number of connections that have been accepted.
    pub accepted: AtomicUsize,
    /// Notified when the socket starts to listen.
    pub listening: Notify,
}
