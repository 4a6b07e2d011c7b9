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
    listener: Mutex<Option<TcpListener>>,
    /// The length of the latest refusal.
    refusals: watch::Sender<Duration>,
}

/// Holds a port, which refuses connections until it is [opened](open).
pub(super) fn hold(addr: SocketAddr) -> io::Result<Socket> {
    let socket = Socket::new(Domain::for_address(addr), Type::STREAM, None)?;
    socket.set_reuse_address(cfg!(unix))?;
    socket.set_nonblocking(true)?;
    socket.bind(&addr.into())?;
    Ok(socket)
}

pub(super) fn open(socket: &Socket) -> io::Result<()> {
    socket.listen(4096)
}

impl Listener {
    pub fn new(addr: SocketAddr) -> Self {
        Self { addr, listener: Mutex::default(), refusals: watch::Sender::default() }
    }

    /// Closes the port before it returns, so that no client can get in ahead of it.
    pub fn refuse(&self, time: Duration) {
        if let Some(listener) = lock(&self.listener).take() {
            // A child process that is just starting may have a copy of the socket.
            let _ = SockRef::from(&listener).shutdown(Shutdown::Both);
        }
        self.refusals.send_replace(time);
    }

    /// Changes at each later refusal.
    pub fn refusals(&self) -> watch::Receiver<Duration> {
        self.refusals.subscribe()
    }

    /// Opens `socket` after `refusal`, and hands each connection to `serve`.
    pub async fn accept_all(
        &self,
        socket: Socket,
        mut refusal: Duration,
        mut serve: impl FnMut(TcpStream),
    ) {
        let (mut held, mut refusals) = (Ok(socket), self.refusals());
        loop {
            tokio::select! {
                biased;
                _ = refusals.changed() => {}
                () = self.open_and_accept(held, refusal, &mut serve) => {}
            }
            (held, refusal) = (hold(self.addr), *refusals.borrow_and_update());
        }
    }

    async fn open_and_accept(
        &self,
        mut held: io::Result<Socket>,
        refusal: Duration,
        serve: &mut impl FnMut(TcpStream),
    ) {
        sleep(refusal).await;
        let listen =
            |socket: Socket| open(&socket).and_then(|()| TcpListener::from_std(socket.into()));
        let listener = loop {
            match held.and_then(listen) {
                Ok(listener) => break listener,
                Err(_) => sleep(PAUSE_AFTER_ERROR).await,
            }
            held = hold(self.addr);
        };
        *lock(&self.listener) = Some(listener);
        loop {
            let accepted = poll_fn(|cx| {
                lock(&self.listener).as_ref().map_or(Poll::Pending, |port| port.poll_accept(cx))
            });
            match accepted.await {
                Ok((stream, _)) => serve(stream),
                Err(_) => sleep(PAUSE_AFTER_ERROR).await,
            }
        }
    }
}
