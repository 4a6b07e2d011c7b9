//! A proxy that injects faults in front of a real service.

mod exchange;
mod fault;
mod listener;
mod schedule;
mod syntax;
mod upstream;

use std::{
    fmt, io,
    net::{Ipv4Addr, SocketAddr},
    pin::{Pin, pin},
    sync::{
        Arc, Mutex,
        atomic::{AtomicUsize, Ordering::SeqCst},
    },
};

use bytes::Bytes;
use http::{Request, Response};
use http_body_util::BodyExt;
use hyper::service::service_fn;
use hyper_util::{
    rt::{TokioExecutor, TokioIo},
    server::conn::auto,
};
use tokio::net::TcpStream;

pub use self::{fault::Fault, syntax::InvalidFault};
use self::{listener::Listener, schedule::Schedule, upstream::Upstream};
use crate::{BoxError, Received, background::Background, body::Body, hang_up::until_hang_up};

type ResponseFuture = Pin<Box<dyn Future<Output = Result<Response<Body>, BoxError>> + Send>>;
type Filter = Box<dyn Fn(&Received) -> bool + Send + Sync>;
type Watcher = Box<dyn Fn(&Received, &Fault) + Send + Sync>;

/// A running proxy that applies a [`Fault`] to each request. Dropping it closes the port and every
/// connection. It never retries.
///
/// ```
/// use std::io::{Read, Write};
/// use stormless_faults::{Fault, Proxy};
/// # let service = stormless_faults::Server::start([])?;
/// # let service_url = service.url("");
///
/// // The first request is delivered and its response is lost. All later ones pass.
/// let proxy = Proxy::start(&service_url, [Fault::drop_answer()])?;
///
/// let mut socket = std::net::TcpStream::connect(proxy.addr())?;
/// socket.write_all(b"POST /orders HTTP/1.1\r\ncontent-length: 2\r\n\r\n{}")?;
/// assert_eq!(socket.read(&mut [0; 64])?, 0);
/// assert_eq!(proxy.delivery_count(), 1);
/// # Ok::<(), std::io::Error>(())
/// ```
pub struct Proxy {
    shared: Arc<Shared>,
    _background: Background,
}

struct Shared {
    listener: Listener,
    schedule: Mutex<Schedule>,
    only: Option<Filter>,
    watcher: Option<Watcher>,
    service: Box<dyn Fn(Request<Bytes>) -> ResponseFuture + Send + Sync>,
    requests: AtomicUsize,
    deliveries: AtomicUsize,
}

/// Configures and starts a [`Proxy`].
#[derive(Default)]
#[must_use]
pub struct ProxyBuilder {
    addr: Option<SocketAddr>,
    schedule: Schedule,
    only: Option<Filter>,
    watcher: Option<Watcher>,
}

impl Proxy {
    /// Starts a proxy to `upstream` that takes one fault of `script` for each request. After the
    /// last, requests pass.
    ///
    /// # Errors
    ///
    /// As [`ProxyBuilder::start`].
    pub fn start(upstream: &str, script: impl IntoIterator<Item = Fault>) -> io::Result<Self> {
        Self::builder().script(script).start(upstream)
    }

    /// Returns a builder, for options such as random faults and filters.
    pub fn builder() -> ProxyBuilder {
        ProxyBuilder::default()
    }

    /// Where it listens.
    pub fn addr(&self) -> SocketAddr {
        self.shared.listener.addr
    }

    /// The URL of `path` on it.
    pub fn url(&self, path: &str) -> String {
        format!("http://{}{path}", self.addr())
    }

    /// How many whole requests have arrived.
    pub fn request_count(&self) -> usize {
        self.shared.requests.load(SeqCst)
    }

    /// How many of those it has sent on to the service.
    pub fn delivery_count(&self) -> usize {
        self.shared.deliveries.load(SeqCst)
    }
}

impl fmt::Debug for Proxy {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Proxy").field("addr", &self.addr()).finish_non_exhaustive()
    }
}

impl fmt::Debug for ProxyBuilder {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("ProxyBuilder").field("schedule", &self.schedule).finish_non_exhaustive()
    }
}

impl ProxyBuilder {
    /// The faults of the first requests, in order. The script must have an end.
    pub fn script(mut self, script: impl IntoIterator<Item = Fault>) -> Self {
        self.schedule.script = script.into_iter().collect();
        self
    }

    /// Starts the script again after its last fault.
    pub fn repeat(mut self) -> Self {
        self.schedule.repeats = true;
        self
    }

    /// After the script, gives each request one of these faults, each with its chance from 0 to 1.
    /// The rest pass. The same seed gives the same order.
    pub fn random(mut self, seed: u64, chances: impl IntoIterator<Item = (f64, Fault)>) -> Self {
        self.schedule.rng = fastrand::Rng::with_seed(seed);
        self.schedule.chances = chances.into_iter().collect();
        self
    }

    /// Gives faults only to the requests that `filter` picks. Others pass, and take no fault from
    /// the script.
    pub fn only(self, filter: impl Fn(&Received) -> bool + Send + Sync + 'static) -> Self {
        Self { only: Some(Box::new(filter)), ..self }
    }

    /// Shows `watcher` each request, with the fault that it is about to get.
    pub fn on_request(self, watcher: impl Fn(&Received, &Fault) + Send + Sync + 'static) -> Self {
        Self { watcher: Some(Box::new(watcher)), ..self }
    }

    /// Where to listen. Default: a free port on loopback.
    pub fn listen(self, addr: SocketAddr) -> Self {
        Self { addr: Some(addr), ..self }
    }

    /// Starts a proxy to the `http://` URL `upstream`, which may have a base path.
    ///
    /// # Errors
    ///
    /// If the URL is not of that kind, and as [`start_with`](Self::start_with).
    pub fn start(self, upstream: &str) -> io::Result<Proxy> {
        let upstream = Upstream::new(upstream)?;
        self.start_with(move |request| upstream.clone().send(request))
    }

    /// Starts a proxy that delivers to `service`: a handler in this process, or a client of your
    /// own. It runs on the proxy's tokio runtime. Its errors become a 502.
    ///
    /// # Errors
    ///
    /// If the address is in use, the chances are impossible, or the system has no socket or thread
    /// to spare.
    pub fn start_with<F, B, E>(
        mut self,
        service: impl Fn(Request<Bytes>) -> F + Send + Sync + 'static,
    ) -> io::Result<Proxy>
    where
        F: Future<Output = Result<Response<B>, E>> + Send + 'static,
        B: hyper::body::Body<Data = Bytes, Error: Into<BoxError>> + Send + 'static,
        E: Into<BoxError>,
    {
        let refusal = self.schedule.start()?;
        let socket = listener::reserve(self.addr.unwrap_or((Ipv4Addr::LOCALHOST, 0).into()))?;
        let addr = socket.local_addr()?.as_socket().ok_or(io::ErrorKind::AddrNotAvailable)?;
        if refusal.is_zero() {
            listener::start_listening(&socket)?;
        }
        let service = move |request| -> ResponseFuture {
            let responding = service(request);
            Box::pin(async move {
                let response = responding.await.map_err(Into::into)?;
                Ok(response.map(|body| body.map_err(Into::into).boxed_unsync()))
            })
        };
        let shared = Arc::new(Shared {
            listener: Listener::new(addr),
            schedule: Mutex::new(self.schedule),
            only: self.only,
            watcher: self.watcher,
            service: Box::new(service),
            requests: AtomicUsize::new(0),
            deliveries: AtomicUsize::new(0),
        });
        let served = shared.clone();
        let _background = Background::run(async move {
            let mut accepted = 0;
            let spawn = |stream| {
                tokio::spawn(serve(stream, accepted, served.clone()));
                accepted += 1;
            };
            served.listener.accept_all(socket, refusal, spawn).await;
        })?;
        Ok(Proxy { shared, _background })
    }
}

async fn serve(stream: TcpStream, number: usize, shared: Arc<Shared>) -> Result<(), BoxError> {
    stream.set_nodelay(true)?;
    let mut refusals = shared.listener.refusals();
    until_hang_up(stream, |stream, hang_up| async move {
        let service = service_fn(move |request| {
            exchange::respond(request, number, shared.clone(), hang_up.clone())
        });
        let builder = auto::Builder::new(TokioExecutor::new());
        let mut connection = pin!(builder.serve_connection(TokioIo::new(stream), service));
        tokio::select! {
            served = &mut connection => return served,
            _ = refusals.changed() => {}
        }
        // A refusal has started. Close this connection too, or a client with a pool would never
        // notice the closed port.
        connection.as_mut().graceful_shutdown();
        connection.await
    })
    .await
}
