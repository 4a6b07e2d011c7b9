//! A port that can refuse connections for a while.

use std::{
    future::poll_fn,
    io,
    net::{Shutdown, SocketAddr},
    sync::Mutex,
    task::Poll,
    time::Duration,
};

use socket2::{Domain, SockRef, Socket, Type};
use tokio::{
    net::{TcpListener, TcpStream},
    sync::watch,
    time::sleep,
};

use crate::lock;

const PAUSE_AFTER_ERROR: Duration = Duration::from_millis(10);

pub(super) struct Listener {
    pub addr: SocketAddr,
    /// The listening socket, or `None` while connections are refused.
    active: Mutex<Option<TcpListener>>,
    /// The length of the latest refusal.
    refusals: watch::Sender<Duration>,
}

/// Binds a port without listening on it. The system refuses connections to it until
/// [`start_listening`].
pub(super) fn reserve(addr: SocketAddr) -> io::Result<Socket> {
    let socket = Socket::new(Domain::for_address(addr), Type::STREAM, None)?;
    socket.set_reuse_address(cfg!(unix))?;
    socket.set_nonblocking(true)?;
    socket.bind(&addr.into())?;
    Ok(socket)
}

pub(super) fn start_listening(socket: &Socket) -> io::Result<()> {
    socket.listen(4096)
}

impl Listener {
    pub fn new(addr: SocketAddr) -> Self {
        Self { addr, active: Mutex::default(), refusals: watch::Sender::default() }
    }

    /// Refuses connections for `time`. The port is closed before this returns, so a client that
    /// retries at once is refused too.
    pub fn refuse(&self, time: Duration) {
        if let Some(listener) = lock(&self.active).take() {
            // Dropping the socket may not close it: a child process that is being spawned can hold
            // a copy.
            let _ = SockRef::from(&listener).shutdown(Shutdown::Both);
        }
        self.refusals.send_replace(time);
    }

    /// Returns a receiver that is notified at the start of each later refusal.
    pub fn refusals(&self) -> watch::Receiver<Duration> {
        self.refusals.subscribe()
    }

    /// Starts to listen on `socket` once `refusal` has passed, and passes each connection to
    /// `serve`. After each later refusal it binds the port again.
    pub async fn accept_all(
        &self,
        socket: Socket,
        mut refusal: Duration,
        mut serve: impl FnMut(TcpStream),
    ) {
        let (mut reserved, mut refusals) = (Ok(socket), self.refusals());
        loop {
            tokio::select! {
                biased;
                _ = refusals.changed() => {}
                () = self.open_and_accept(reserved, refusal, &mut serve) => {}
            }
            (reserved, refusal) = (reserve(self.addr), *refusals.borrow_and_update());
        }
    }

    async fn open_and_accept(
        &self,
        mut reserved: io::Result<Socket>,
        refusal: Duration,
        serve: &mut impl FnMut(TcpStream),
    ) {
        sleep(refusal).await;
        let listen = |socket: Socket| {
            start_listening(&socket).and_then(|()| TcpListener::from_std(socket.into()))
        };
        let listener = loop {
            match reserved.and_then(listen) {
                Ok(listener) => break listener,
                Err(_) => sleep(PAUSE_AFTER_ERROR).await,
            }
            reserved = reserve(self.addr);
        };
        *lock(&self.active) = Some(listener);
        loop {
            let accepted = poll_fn(|cx| {
                lock(&self.active).as_ref().map_or(Poll::Pending, |port| port.poll_accept(cx))
            });
            match accepted.await {
                Ok((stream, _)) => serve(stream),
                Err(_) => sleep(PAUSE_AFTER_ERROR).await,
            }
        }
    }
}
