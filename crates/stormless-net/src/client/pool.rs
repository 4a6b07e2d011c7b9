//! The open connections to one upstream.

use std::{
    sync::{Arc, Mutex, Weak},
    time::{Duration, Instant},
};

use hyper::client::conn::http1;
use tokio::task::AbortHandle;

use super::{Payload, multiplex::Multiplex};
use crate::lock;

/// No connection is kept idle for longer.
const MAX_IDLE_TIME: Duration = Duration::from_secs(30);
/// An HTTP/1.1 connection that returns while it is still uploading gets this long to finish.
const MAX_UPLOAD_TIME: Duration = Duration::from_secs(2);
const MAX_IDLE_CONNECTIONS: usize = 1024;

/// An HTTP/1.1 connection. Dropping it closes the socket at once, even in the middle of a write
/// that the server does not read.
pub(super) struct Exclusive<B> {
    pub sender: http1::SendRequest<B>,
    pub task: Option<AbortHandle>,
}

impl<B> Exclusive<B> {
    /// Leaves the connection to end by itself.
    pub(super) fn detach(mut self) {
        self.task.take();
    }
}

impl<B> Drop for Exclusive<B> {
    fn drop(&mut self) {
        if let Some(task) = &self.task {
            task.abort();
        }
    }
}

pub(super) struct Pool<B> {
    /// The most recently used is last.
    idle: Mutex<Vec<(Exclusive<B>, Instant)>>,
    pub multiplex: Multiplex<B>,
}

impl<B: Payload> Pool<B> {
    /// Starts a task that closes idle connections for as long as the pool lives.
    pub(super) fn new() -> Arc<Self> {
        let pool = Arc::new(Self { idle: Mutex::default(), multiplex: Multiplex::default() });
        tokio::spawn(Self::sweep(Arc::downgrade(&pool)));
        pool
    }

    /// Lets every connection finish what it is sending, and then close.
    pub(super) fn close(&self) {
        lock(&self.idle).drain(..).for_each(|(connection, _)| connection.detach());
        self.multiplex.sweep(Duration::ZERO);
    }

    async fn sweep(pool: Weak<Self>) {
        loop {
            tokio::time::sleep(Duration::from_secs(1)).await;
            let Some(pool) = pool.upgrade() else { return };
            lock(&pool.idle).retain(|(connection, since)| {
                let limit =
                    if connection.sender.is_ready() { MAX_IDLE_TIME } else { MAX_UPLOAD_TIME };
                !connection.sender.is_closed() && since.elapsed() < limit
            });
            pool.multiplex.sweep(MAX_IDLE_TIME);
        }
    }
}

impl<B> Pool<B> {
    /// The most recently used HTTP/1.1 connection, if it has been idle for less than `max_idle`.
    pub(super) fn take(&self, max_idle: Option<Duration>) -> Option<Exclusive<B>> {
        let mut idle = lock(&self.idle);
        let found = idle.iter().rposition(|(connection, _)| connection.sender.is_ready())?;
        max_idle.is_none_or(|limit| idle[found].1.elapsed() < limit).then(|| idle.remove(found).0)
    }

    pub(super) fn put(&self, connection: Exclusive<B>) {
        let mut idle = lock(&self.idle);
        if idle.len() >= MAX_IDLE_CONNECTIONS {
            idle.remove(0);
        }
        idle.push((connection, Instant::now()));
    }
}
