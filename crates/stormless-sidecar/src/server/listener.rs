//! A listening socket and its connections, over TCP or a unix socket.

use std::{
    io,
    net::SocketAddr,
    pin::Pin,
    task::{Context, Poll},
};

use tokio::{
    io::{AsyncRead, AsyncWrite},
    net::{TcpListener, TcpSocket, TcpStream},
};

const BACKLOG: u32 = 4096;

#[derive(Debug)]
pub(super) enum Listener {
    Tcp(TcpListener),
    #[cfg(unix)]
    Unix(unix::Listener),
}

pub(super) enum Stream {
    Tcp(TcpStream),
    #[cfg(unix)]
    Unix(tokio::net::UnixStream),
}

pub(super) trait Io: AsyncRead + AsyncWrite + Unpin {}

impl<T: AsyncRead + AsyncWrite + Unpin> Io for T {}

impl Listener {
    /// Also returns the address, with the port that the system chose if asked to.
    pub(super) fn tcp(addr: SocketAddr) -> io::Result<(Self, SocketAddr)> {
        let socket = if addr.is_ipv4() { TcpSocket::new_v4() } else { TcpSocket::new_v6() }?;
        socket.set_reuseaddr(cfg!(unix))?;
        // Connections inherit this. It is what ends a tunnel whose far side has vanished.
        socket.set_keepalive(true)?;
        socket.bind(addr)?;
        let listener = socket.listen(BACKLOG)?;
        let addr = listener.local_addr()?;
        Ok((Self::Tcp(listener), addr))
    }

    #[cfg(unix)]
    pub(super) fn unix(path: &std::path::Path, is_owner_only: bool) -> io::Result<Self> {
        unix::Listener::bind(path, is_owner_only).map(Self::Unix)
    }

    #[cfg(not(unix))]
    pub(super) fn unix(_: &std::path::Path, _: bool) -> io::Result<Self> {
        Err(io::Error::other("this system has no unix sockets"))
    }

    pub(super) fn poll_accept(&self, cx: &mut Context<'_>) -> Poll<io::Result<Stream>> {
        match self {
            Self::Tcp(listener) => listener.poll_accept(cx).map_ok(|(stream, _)| {
                // Without it the connection is only slower.
                let _ = stream.set_nodelay(true);
                Stream::Tcp(stream)
            }),
            #[cfg(unix)]
            Self::Unix(listener) => listener.socket.poll_accept(cx).map_ok(|it| Stream::Unix(it.0)),
        }
    }
}

impl Stream {
    #[inline]
    pub(super) fn io(&mut self) -> Pin<&mut dyn Io> {
        match self {
            Self::Tcp(stream) => Pin::new(stream),
            #[cfg(unix)]
            Self::Unix(stream) => Pin::new(stream),
        }
    }

    pub(super) fn tcp(&self) -> Option<&TcpStream> {
        match self {
            Self::Tcp(stream) => Some(stream),
            #[cfg(unix)]
            Self::Unix(_) => None,
        }
    }
}

#[cfg(unix)]
mod unix {
    use std::{
        fs, io,
        os::unix::{
            fs::{FileTypeExt, MetadataExt, PermissionsExt},
            net::UnixStream,
        },
        path::{Path, PathBuf},
    };

    use tokio::net::{UnixListener, UnixSocket};

    /// A unix socket, whose file is removed with it.
    #[derive(Debug)]
    pub(in crate::server) struct Listener {
        pub socket: UnixListener,
        path: PathBuf,
        inode: u64,
    }

    impl Listener {
        pub(super) fn bind(path: &Path, is_owner_only: bool) -> io::Result<Self> {
            // A process that was killed leaves its socket behind.
            let is_socket = path.symlink_metadata().is_ok_and(|it| it.file_type().is_socket());
            let is_refused = |error: io::Error| error.kind() == io::ErrorKind::ConnectionRefused;
            if is_socket && UnixStream::connect(path).is_err_and(is_refused) {
                fs::remove_file(path)?;
            }
            let socket = UnixSocket::new_stream()?;
            socket.bind(path)?;
            // Nobody can connect before `listen`.
            if is_owner_only {
                fs::set_permissions(path, fs::Permissions::from_mode(0o600))?;
            }
            let inode = path.symlink_metadata()?.ino();
            Ok(Self { socket: socket.listen(super::BACKLOG)?, path: path.into(), inode })
        }
    }

    impl Drop for Listener {
        fn drop(&mut self) {
            // Another process may have taken the path over.
            if self.path.symlink_metadata().is_ok_and(|file| file.ino() == self.inode) {
                let _ = fs::remove_file(&self.path);
            }
        }
    }
}
