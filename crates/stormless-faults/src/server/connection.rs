//! Serves one connection, and ends it as the script says.

use std::sync::Arc;

use hyper::service::service_fn;
use hyper_util::{
    rt::{TokioExecutor, TokioIo},
    server::conn::auto,
};
use tokio::{
    io::{AsyncRead, AsyncWrite},
    net::TcpStream,
    sync::mpsc,
};

use super::{
    exchange,
    state::{Accept, Shared},
};
use crate::{
    BoxError,
    hang_up::{HangUp, discard, until_hang_up},
};

pub(super) async fn serve(
    mut stream: TcpStream,
    number: usize,
    shared: &Arc<Shared>,
) -> Result<(), BoxError> {
    stream.set_nodelay(true)?;
    match shared.accepts.get(number) {
        None | Some(Accept::Serve) => {}
        Some(Accept::Reset) => {
            stream.peek(&mut [0]).await?;
            return Ok(stream.set_zero_linger()?);
        }
        Some(Accept::Stall) => return discard(&mut stream).await,
    }

    until_hang_up(stream, |stream, hang_up| serve_http(stream, number, shared, hang_up)).await
}

async fn serve_http(
    stream: TcpStream,
    number: usize,
    shared: &Arc<Shared>,
    hang_up: mpsc::UnboundedSender<HangUp>,
) -> Result<(), BoxError> {
    trait Io: AsyncRead + AsyncWrite + Send + Unpin {}
    impl<T: AsyncRead + AsyncWrite + Send + Unpin> Io for T {}

    let io: Box<dyn Io> = Box::new(stream);
    #[cfg(feature = "tls")]
    let io: Box<dyn Io> = match shared.tls.clone() {
        Some(config) => Box::new(tokio_rustls::TlsAcceptor::from(config).accept(io).await?),
        None => io,
    };
    let service =
        service_fn(|request| exchange::respond(request, number, shared.clone(), hang_up.clone()));
    auto::Builder::new(TokioExecutor::new())
        .serve_connection_with_upgrades(TokioIo::new(io), service)
        .await
}
