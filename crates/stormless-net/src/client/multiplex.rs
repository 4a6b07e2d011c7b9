//! The HTTP/2 connections to one upstream, which calls share.

use std::{
    future::poll_fn,
    pin::Pin,
    sync::{
        Arc, Mutex,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
    time::{Duration, Instant},
};

use hyper::client::conn::http2::{Builder, SendRequest};
use hyper_util::rt::TokioIo;
use tokio::io::{AsyncRead, AsyncWrite};

use super::{Payload, tasks::Tasks};
use crate::lock;

/// A connection that left a request unanswered is replaced only once it is this old, so that many
/// such requests do not each open their own.
const MIN_AGE: Duration = Duration::from_secs(1);

/// One connection. The pool and each of its streams hold a reference.
struct State {
    opened: Instant,
    is_retired: AtomicBool,
    /// How many streams the server allows at once.
    capacity: Box<dyn Fn() -> usize + Send + Sync>,
}

/// A call's place on a connection, until its response has ended.
pub(super) struct Stream {
    state: Arc<State>,
    is_answered: bool,
}

impl Stream {
    pub(super) fn answered(mut self) -> Self {
        self.is_answered = true;
        self
    }

    /// Gives the connection no new calls. Those that it has run on.
    pub(super) fn retire(&self) {
        self.state.is_retired.store(true, Relaxed);
    }
}

impl Drop for Stream {
    /// Nothing else shows that a connection has silently died.
    fn drop(&mut self) {
        if !self.is_answered && self.state.opened.elapsed() >= MIN_AGE {
            self.retire();
        }
    }
}

struct Entry<B> {
    sender: SendRequest<B>,
    state: Arc<State>,
    used: Instant,
}

impl<B> Entry<B> {
    fn open_stream(&mut self) -> (SendRequest<B>, Stream) {
        self.used = Instant::now();
        (self.sender.clone(), Stream { state: self.state.clone(), is_answered: false })
    }

    fn is_usable(&self) -> bool {
        !self.sender.is_closed() && !self.state.is_retired.load(Relaxed)
    }
}

pub(super) struct Multiplex<B>(Mutex<Vec<Entry<B>>>);

impl<B> Default for Multiplex<B> {
    fn default() -> Self {
        Self(Mutex::default())
    }
}

impl<B: Payload> Multiplex<B> {
    /// A stream on a connection that has room for one. A request that waited for room inside
    /// hyper could not be told from one that had left.
    pub(super) fn take(&self) -> Option<(SendRequest<B>, Stream)> {
        let mut entries = lock(&self.0);
        entries.retain(Entry::is_usable);
        let has_room =
            |entry: &&mut Entry<B>| Arc::strong_count(&entry.state) <= (entry.state.capacity)();
        entries.iter_mut().find(has_room).map(Entry::open_stream)
    }

    /// Speaks HTTP/2 on `socket`, and returns the first stream.
    pub(super) async fn add(
        &self,
        socket: impl AsyncRead + AsyncWrite + Send + Unpin + 'static,
        tasks: &Tasks,
    ) -> hyper::Result<(SendRequest<B>, Stream)> {
        let mut builder = Builder::new(tasks.clone());
        let (sender, connection) =
            builder.max_header_list_size(256 << 10).handshake(TokioIo::new(socket)).await?;
        let connection = Arc::new(Mutex::new(connection));
        let asked = Arc::downgrade(&connection);
        tasks.spawn(poll_fn(move |cx| Pin::new(&mut *lock(&connection)).poll(cx)));
        let capacity = Box::new(move || {
            asked.upgrade().map_or(0, |connection| lock(&connection).current_max_send_streams())
        });
        let opened = Instant::now();
        let state = Arc::new(State { opened, is_retired: AtomicBool::new(false), capacity });
        let mut entry = Entry { sender, state, used: opened };
        let first = entry.open_stream();
        lock(&self.0).push(entry);
        Ok(first)
    }

    /// Lets go of the connections that have had no new call for `max_idle`. Each closes with its
    /// last stream.
    pub(super) fn sweep(&self, max_idle: Duration) {
        lock(&self.0).retain(|entry| entry.is_usable() && entry.used.elapsed() < max_idle);
    }
}
