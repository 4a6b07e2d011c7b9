//! Starting, watching and stopping a server.

mod connection;
mod exchange;
mod state;
mod step;

use std::{
    fmt, io,
    net::{Ipv4Addr, SocketAddr},
    sync::{
        Arc, Mutex,
        atomic::{AtomicUsize, Ordering::SeqCst},
    },
    time::Duration,
};

use socket2::{Domain, Socket, Type};
use tokio::{net::TcpListener, sync::Notify};

use self::state::Shared;
pub use self::{state::Accept, step::Step};
use crate::{Received, background::Background, lock};

/// A running server. Dropping it closes the port and every connection.
pub struct Server {
    shared: Arc<Shared>,
    addr: SocketAddr,
    socket: Socket,
    _background: Background,
}

/// Configures and starts a [`Server`].
#[derive(Debug, Default)]
#[must_use]
pub struct ServerBuilder {
    closed: bool,
    accepts: Vec<Accept>,
    #[cfg(feature = "tls")]
    tls: Option<Arc<tokio_rustls::rustls::ServerConfig>>,
}

impl Server {
    /// Starts a server that takes one step of `script` for each request, and repeats the last.
    /// With no step it responds with 200.
    ///
    /// # Errors
    ///
    /// If the system has no socket or thread to spare.
    pub fn start(script: impl IntoIterator<Item = Step>) -> io::Result<Self> {
        Self::builder().start(script)
    }

    /// Returns a builder, for options such as TLS and a closed port.
    pub fn builder() -> ServerBuilder {
        ServerBuilder::default()
    }

    /// Where it listens.
    pub fn addr(&self) -> SocketAddr {
        self.addr
    }

    /// The URL of `path` on it.
    pub fn url(&self, path: &str) -> String {
        #[cfg(feature = "tls")]
        if self.shared.tls.is_some() {
            return format!("https://{}{path}", self.addr);
        }
        format!("http://{}{path}", self.addr)
    }

    /// Opens the port of a server that was started [`closed`](ServerBuilder::closed).
    ///
    /// # Errors
    ///
    /// If the system refuses to listen.
    pub fn open(&self) -> io::Result<()> {
        self.socket.listen(4096)?;
        self.shared.listening.notify_one();
        Ok(())
    }

    /// The requests so far, in the order in which their heads arrived.
    pub fn requests(&self) -> Vec<Received> {
        lock(&self.shared.log).clone()
    }

    /// How many requests have arrived.
    pub fn request_count(&self) -> usize {
        lock(&self.shared.log).len()
    }

    /// How many connections it has accepted.
    pub fn connection_count(&self) -> usize {
        self.shared.accepted.load(SeqCst)
    }

    /// How many of those are still open.
    pub fn open_connections(&self) -> usize {
        self.shared.open.load(SeqCst)
    }
}

impl fmt::Debug for Server {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Server").field("addr", &self.addr).finish_non_exhaustive()
    }
}

impl ServerBuilder {
    /// Holds the port but refuses connections, until [`Server::open`].
    pub fn closed(self) -> Self {
        Self { closed: true, ..self }
    }

    /// What to do with the first connections, in order. Later ones are served.
    pub fn accept(self, first: impl IntoIterator<Item = Accept>) -> Self {
        Self { accepts: first.into_iter().collect(), ..self }
    }

    /// Serves TLS.
    #[cfg(feature = "tls")]
    pub fn tls(self, config: Arc<tokio_rustls::rustls::ServerConfig>) -> Self {
        Self { tls: Some(config), ..self }
    }

    /// As [`Server::start`].
    ///
    /// # Errors
    ///
    /// If the system has no socket or thread to spare.
    pub fn start(self, script: impl IntoIterator<Item = Step>) -> io::Result<Server> {
        let mut steps = script.into_iter().collect::<Vec<_>>().into_iter();
        let mut last = Step::status(200);
        self.start_with(move |_| {
            last = steps.next().unwrap_or_else(|| last.clone());
            last.clone()
        })
    }

    /// Starts a server that asks `script` what to do with each request, as soon as its head has
    /// arrived.
    ///
    /// # Errors
    ///
    /// If the system has no socket or thread to spare.
    pub fn start_with(
        self,
        script: impl FnMut(&Received) -> Step + Send + 'static,
    ) -> io::Result<Server> {
        let socket = Socket::new(Domain::IPV4, Type::STREAM, None)?;
        socket.bind(&SocketAddr::from((Ipv4Addr::LOCALHOST, 0)).into())?;
        socket.set_nonblocking(true)?;
        let addr = socket.local_addr()?.as_socket().ok_or(io::ErrorKind::AddrNotAvailable)?;
        let shared = Arc::new(Shared {
            script: Mutex::new(Box::new(script)),
            log: Mutex::default(),
            open: AtomicUsize::new(0),
            accepts: self.accepts,
            #[cfg(feature = "tls")]
            tls: self.tls,
            accepted: AtomicUsize::new(0),
            listening: Notify::new(),
        });
        let (listener, served) = (socket.try_clone()?, shared.clone());
        let _background = Background::run(async move { accept_all(listener, &served).await })?;
        let server = Server { shared, addr, socket, _background };
        if !self.closed {
            server.open()?;
        }
        Ok(server)
    }
}

async fn accept_all(socket: Socket, shared: &Arc<Shared>) -> io::Result<()> {
    shared.listening.notified().await;
    let listener = TcpListener::from_std(socket.into())?;
    loop {
        match listener.accept().await {
            Ok((stream, _)) => {
                shared.open.fetch_add(1, SeqCst);
                let (number, shared) = (shared.accepted.fetch_add(1, SeqCst), shared.clone());
                tokio::spawn(async move {
                    // A client that misbehaves shows in the log, and needs no other report.
                    let _ = connection::serve(stream, number, &shared).await;
                    shared.open.fetch_sub(1, SeqCst);
                });
            }
            Err(_) => tokio::time::sleep(Duration::from_millis(10)).await,
        }
    }
}
