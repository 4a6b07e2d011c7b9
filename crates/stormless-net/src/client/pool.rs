//! The open connections to one upstream.

use std::{
    sync::{Arc, Mutex, Weak},
    time::{Duration, Instant},
};

use hyper::client::conn::{http1, http2};
use tokio::task::AbortHandle;

use crate::lock;

/// No connection is kept idle for longer.
const MAX_IDLE_TIME: Duration = Duration::from_secs(30);
/// An HTTP/1.1 connection whose answer is complete gets this long to finish its upload.
const MAX_UPLOAD_TIME: Duration = Duration::from_secs(2);
const MAX_IDLE_CONNECTIONS: usize = 1024;
/// An HTTP/2 connection is replaced after a fault only once it is this old, so that many retries
/// do not each open their own.
const MIN_SHARED_AGE: Duration = Duration::from_secs(1);

/// An HTTP/1.1 connection. Dropping it closes the socket at once, even in the middle of a write
/// that the server does not read.
pub(super) struct Exclusive<B> {
    pub sender: http1::SendRequest<B>,
    pub task: Option<AbortHandle>,
}

impl<B> Drop for Exclusive<B> {
    fn drop(&mut self) {
        if let Some(task) = &self.task {
            task.abort();
        }
    }
}

struct Shared<B> {
    sender: http2::SendRequest<B>,
    opened: Instant,
    used: Instant,
}

pub(super) struct Pool<B> {
    /// The most recently used is last.
    idle: Mutex<Vec<(Exclusive<B>, Instant)>>,
    shared: Mutex<Option<Shared<B>>>,
}

impl<B: Send + 'static> Pool<B> {
    /// Starts a task that closes idle connections for as long as the pool lives.
    pub(super) fn new() -> Arc<Self> {
        let pool = Arc::new(Self { idle: Mutex::default(), shared: Mutex::default() });
        tokio::spawn(Self::sweep(Arc::downgrade(&pool)));
        pool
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
            // Streams that are still open keep their connection.
            lock(&pool.shared).take_if(|shared| shared.used.elapsed() >= MAX_IDLE_TIME);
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

    /// The HTTP/2 connection, and when it was opened.
    pub(super) fn shared(&self, is_suspect: bool) -> Option<(http2::SendRequest<B>, Instant)> {
        let mut slot = lock(&self.shared);
        slot.take_if(|shared| {
            shared.sender.is_closed() || (is_suspect && shared.opened.elapsed() >= MIN_SHARED_AGE)
        });
        let shared = slot.as_mut()?;
        shared.used = Instant::now();
        Some((shared.sender.clone(), shared.opened))
    }

    pub(super) fn share(&self, sender: http2::SendRequest<B>, opened: Instant) {
        *lock(&self.shared) = Some(Shared { sender, opened, used: opened });
    }

    /// Stops handing out the HTTP/2 connection that was opened at `opened`.
    pub(super) fn retire(&self, opened: Instant) {
        lock(&self.shared).take_if(|shared| shared.opened == opened);
    }
}
