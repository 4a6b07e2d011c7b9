//! Serves a tower service over HTTP/1.1 and cleartext HTTP/2, within limits, and drains.

mod activity;
mod listener;
mod poll_when_woken;

use std::{
    convert::Infallible,
    future::poll_fn,
    io,
    net::SocketAddr,
    pin::pin,
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
    task::Poll,
    time::Duration,
};

use http::{Request, Response, Version, header};
use http_body::Body;
use hyper::{body::Incoming, service::service_fn};
use hyper_util::{
    rt::{TokioExecutor, TokioIo},
    server::conn::auto,
};
use stormless_core::{config::network::ListenAddress, http::wire};
use tokio::{
    net::TcpSocket,
    sync::{OwnedSemaphorePermit, Semaphore, watch},
    time::{Instant, sleep},
};
use tower_service::Service;

use self::{
    activity::{Activity, Awaiting, WatchedResponse, WatchedSocket},
    listener::{Listener, Stream},
    poll_when_woken::poll_only_when_woken,
};
use crate::{BoxError, TARGET, header_case};

/// The most that a request's line and headers may take.
const MAX_HEAD_BYTES: u32 = 64 << 10;
const MAX_STREAMS: u32 = 256;
/// A stream's window is 1 MiB, so a few uploads that nobody reads do not stop the others.
const CONNECTION_WINDOW: u32 = 16 << 20;

/// What a server allows its callers.
#[derive(Clone, Copy, Debug)]
pub struct Limits {
    /// From connecting, or from a later request's first byte, to the end of its head.
    pub header_timeout: Duration,
    /// Between requests, and for a caller that has stopped reading its response.
    pub idle_timeout: Duration,
    /// Open connections and tunnels. One more is closed at once.
    pub max_connections: usize,
}

/// A service that a [`Server`] can serve. It is always ready, and always responds: an error would let
/// hyper pass an upstream's `REFUSED_STREAM` on as its own, though an earlier attempt may have run.
pub trait HttpService:
    Service<
        Request<Incoming>,
        Response = Response<Self::Body>,
        Error = Infallible,
        Future: Send + Unpin,
    > + Clone
    + Send
    + Sync
    + 'static
{
    /// The body of its responses.
    type Body: Body<Data: Send, Error: Into<BoxError>> + Send + Unpin + 'static;
}

impl<S, B> HttpService for S
where
    S: Service<Request<Incoming>, Response = Response<B>, Error = Infallible, Future: Send + Unpin>
        + Clone
        + Send
        + Sync
        + 'static,
    B: Body<Data: Send, Error: Into<BoxError>> + Send + Unpin + 'static,
{
    type Body = B;
}

/// Counts a connection against its server's limit. It comes as an extension of an upgrade request, so that the
/// tunnel still counts as a connection and is waited for in a drain.
#[derive(Clone, Debug)]
pub(crate) struct ConnectionPermit {
    _slot: Arc<OwnedSemaphorePermit>,
    draining: watch::Receiver<bool>,
}

/// An extension of a request that has a whole URL on its request line, as a client sends it to a
/// forward proxy.
#[derive(Clone, Copy, Debug)]
pub(crate) struct AbsoluteForm {
    /// The address that the caller connected to.
    pub local: Option<SocketAddr>,
}

/// A port that is bound, and not yet served.
#[derive(Debug)]
pub struct Port<A = SocketAddr> {
    listener: Listener,
    addr: A,
    preserves_case: bool,
}

impl Port {
    /// Binds `addr`. Call it within a tokio runtime.
    ///
    /// # Errors
    ///
    /// If the address is in use, or not this machine's.
    pub fn bind(addr: SocketAddr) -> io::Result<Self> {
        let (listener, addr) = Listener::tcp(addr)?;
        Ok(Self { addr, listener, preserves_case: false })
    }
}

impl Port<ListenAddress> {
    /// Binds a port or a unix socket. Unless the socket `is_owner_only`, the umask decides who may use it.
    pub(crate) fn bind_either(address: &ListenAddress, is_owner_only: bool) -> io::Result<Self> {
        let (listener, addr) = match address {
            ListenAddress::Tcp(addr) => {
                let (listener, addr) = Listener::tcp(*addr)?;
                (listener, ListenAddress::Tcp(addr))
            }
            ListenAddress::Unix(path) => (Listener::unix(path, is_owner_only)?, address.clone()),
        };
        Ok(Self { addr, listener, preserves_case: false })
    }
}

impl<A: Clone> Port<A> {
    /// Whether each HTTP/1.1 request is to keep the letter case of its header names.
    #[must_use]
    pub fn preserving_case(self, preserves_case: bool) -> Self {
        Self { preserves_case, ..self }
    }

    /// The address, with the port that the system chose if asked to.
    pub fn addr(&self) -> A {
        self.addr.clone()
    }

    /// Starts serving.
    pub fn serve(self, service: impl HttpService, limits: Limits) -> Server<A> {
        let (drain, draining) = watch::channel(false);
        let preserves_case = Arc::new(AtomicBool::new(self.preserves_case));
        tokio::spawn(accept_all(self.listener, service, limits, preserves_case.clone(), draining));
        Server { addr: self.addr, drain, preserves_case }
    }
}

/// A port that is being served.
#[derive(Debug)]
pub struct Server<A = SocketAddr> {
    addr: A,
    drain: watch::Sender<bool>,
    preserves_case: Arc<AtomicBool>,
}

impl<A: Clone> Server<A> {
    /// Where it listens.
    pub fn addr(&self) -> A {
        self.addr.clone()
    }

    /// As [`Port::preserving_case`], for new connections.
    pub fn preserve_case(&self, preserves_case: bool) {
        self.preserves_case.store(preserves_case, Relaxed);
    }

    /// Closes the port and the idle connections. The others close when their requests are done.
    pub fn start_drain(&self) {
        self.drain.send_replace(true);
    }

    /// Whether the last connection of a draining server has closed.
    pub fn is_drained(&self) -> bool {
        self.drain.is_closed()
    }

    /// Waits until the last connection of a draining server has closed.
    pub async fn drained(&self) {
        self.drain.closed().await;
    }
}

async fn accept_all(
    listener: Listener,
    service: impl HttpService,
    limits: Limits,
    preserves_case: Arc<AtomicBool>,
    mut draining: watch::Receiver<bool>,
) {
    let slots = Arc::new(Semaphore::new(limits.max_connections.min(Semaphore::MAX_PERMITS)));
    let builders = [false, true].map(|preserves_case| {
        let mut builder = auto::Builder::new(TokioExecutor::new());
        builder.http1().max_buf_size(MAX_HEAD_BYTES as usize).header_read_timeout(None);
        builder.http1().preserve_header_case(preserves_case);
        builder.http2().max_header_list_size(MAX_HEAD_BYTES).max_concurrent_streams(MAX_STREAMS);
        builder.http2().initial_connection_window_size(CONNECTION_WINDOW);
        Arc::new(builder)
    });
    let mut warned: Option<Instant> = None;
    let mut warn = |why: &dyn std::fmt::Display| {
        if warned.is_none_or(|at| at.elapsed() > Duration::from_secs(10)) {
            warned = Some(Instant::now());
            tracing::warn!(target: TARGET, "refusing connections: {why}");
        }
    };
    // A spare file descriptor. When the process has no other, it is closed to accept and drop a
    // connection, so that the caller is refused and does not hang.
    let mut spare = None;
    loop {
        spare = spare.or_else(|| TcpSocket::new_v4().ok());
        let accepted = tokio::select! {
            accepted = poll_fn(|cx| listener.poll_accept(cx)) => accepted,
            _ = draining.changed() => return,
        };
        match (accepted, slots.clone().try_acquire_owned()) {
            (Ok(stream), Ok(slot)) => {
                let permit = ConnectionPermit { _slot: Arc::new(slot), draining: draining.clone() };
                let preserves_case = preserves_case.load(Relaxed);
                tokio::spawn(serve_connection(
                    stream,
                    (builders[usize::from(preserves_case)].clone(), preserves_case),
                    service.clone(),
                    limits,
                    permit,
                ));
            }
            (Ok(_), Err(_)) => warn(&format_args!(
                "{} are open, which is all that --max-connections and `ulimit -n` allow",
                limits.max_connections
            )),
            (Err(error), _) if error.kind() == io::ErrorKind::ConnectionAborted => {}
            // Most often the process is out of file descriptors.
            (Err(error), _) => {
                warn(&error);
                let refuse = poll_fn(|cx| Poll::Ready(listener.poll_accept(cx).map_ok(drop)));
                if spare.take().is_none() || matches!(refuse.await, Poll::Ready(Err(_))) {
                    sleep(Duration::from_millis(50)).await;
                }
            }
        }
    }
}

async fn serve_connection(
    stream: Stream,
    (builder, preserves_case): (Arc<auto::Builder<TokioExecutor>>, bool),
    service: impl HttpService,
    limits: Limits,
    permit: ConnectionPermit,
) {
    let activity = Arc::new(Activity::default());
    let local = stream.tcp().and_then(|stream| stream.local_addr().ok());
    let respond = service_fn(|mut request: Request<Incoming>| {
        let in_progress = activity.begin(request.version(), !request.body().is_end_stream());
        if preserves_case && request.version() < Version::HTTP_2 {
            header_case::record(&mut request);
        }
        // In HTTP/2 every request has a host, which stands for `Host`.
        if request.version() < Version::HTTP_2 && request.uri().scheme().is_some() {
            request.extensions_mut().insert(AbsoluteForm { local });
        }
        if wire::has(request.headers(), &header::UPGRADE) {
            request.extensions_mut().insert(permit.clone());
        }
        WatchedResponse::new(service.clone().call(request), in_progress)
    });
    let socket = TokioIo::new(WatchedSocket::new(stream, activity.clone()));
    let mut connection = pin!(builder.serve_connection_with_upgrades(socket, respond));

    let mut draining = permit.draining.clone();
    let must_close = async {
        tokio::select! {
            biased;
            _ = draining.wait_for(|draining| *draining) => Awaiting::Request,
            awaiting = too_slow(&activity, limits) => awaiting,
        }
    };
    // A connection's error is not logged: hyper has already sent a 4xx for a malformed request.
    tokio::select! {
        biased;
        _ = &mut connection => return,
        awaiting = poll_only_when_woken(must_close) => if awaiting != Awaiting::Request { return },
    }
    // HTTP/2 callers are told which streams will not be served.
    connection.as_mut().graceful_shutdown();
    let limits = Limits {
        idle_timeout: if *draining.borrow() { limits.idle_timeout } else { limits.header_timeout },
        ..limits
    };
    tokio::select! {
        _ = connection => {}
        _ = too_slow(&activity, limits) => {}
    }
}

/// Returns when the caller has kept the connection waiting for too long. The timeouts are checked
/// periodically, so with the defaults they can fire up to 4 s late.
async fn too_slow(activity: &Activity, limits: Limits) -> Awaiting {
    let tick = (limits.header_timeout.min(limits.idle_timeout) / 5).max(Duration::from_millis(10));
    let (mut seen, mut since) = (activity.snapshot(), Instant::now());
    loop {
        sleep(tick).await;
        let snapshot = activity.snapshot();
        if snapshot != seen {
            (seen, since) = (snapshot, Instant::now());
        }
        let limit = match seen.0 {
            Awaiting::Head => limits.header_timeout,
            Awaiting::Request | Awaiting::Reader => limits.idle_timeout,
            Awaiting::Service => continue,
        };
        if since.elapsed() >= limit {
            return seen.0;
        }
    }
}
