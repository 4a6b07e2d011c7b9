//! Serves one connection, and ends it as the script says.

use std::{sync::Arc, time::Duration};

use hyper::service::service_fn;
use hyper_util::{
    rt::{TokioExecutor, TokioIo},
    server::conn::auto,
};
use tokio::{
    io::{AsyncRead, AsyncWrite, AsyncWriteExt},
    net::TcpStream,
    sync::mpsc,
};

use crate::{Accept, BoxError, reply, server::Shared, step::HangUp};

pub(crate) async fn serve(
    mut stream: TcpStream,
    number: usize,
    shared: &Arc<Shared>,
) -> Result<(), BoxError> {
    stream.set_nodelay(true)?;
    match shared.options.accepts.get(number) {
        None | Some(Accept::Serve) => {}
        Some(Accept::Reset) => {
            stream.peek(&mut [0]).await?;
            return Ok(stream.set_zero_linger()?);
        }
        Some(Accept::Stall) => return discard(&mut stream).await,
    }

    until_hang_up(stream, |stream, hang_up| speak(stream, number, shared, hang_up)).await
}

/// Lets `speak` serve the connection until it is done, or asks to hang up.
pub(crate) async fn until_hang_up<F: Future<Output = Result<(), BoxError>>>(
    stream: TcpStream,
    speak: impl FnOnce(TcpStream, mpsc::UnboundedSender<HangUp>) -> F,
) -> Result<(), BoxError> {
    // hyper owns the stream, so hanging up goes through a second handle to the same socket.
    let socket = stream.into_std()?;
    let (stream, second) = (TcpStream::from_std(socket.try_clone()?)?, socket);
    let (hang_up, mut asked) = mpsc::unbounded_channel();
    let how = tokio::select! {
        served = speak(stream, hang_up) => return served,
        Some(how) = asked.recv() => how,
    };
    let mut stream = TcpStream::from_std(second)?;
    match how {
        HangUp::Reset => Ok(stream.set_zero_linger()?),
        HangUp::After(bytes) => {
            stream.write_all(&bytes).await?;
            stream.shutdown().await?;
            // Closing with unread input would send a reset, which can overtake those bytes.
            tokio::time::timeout(Duration::from_secs(1), discard(&mut stream)).await?
        }
    }
}

async fn discard(stream: &mut TcpStream) -> Result<(), BoxError> {
    tokio::io::copy(stream, &mut tokio::io::sink()).await?;
    Ok(())
}

async fn speak(
    stream: TcpStream,
    number: usize,
    shared: &Arc<Shared>,
    hang_up: mpsc::UnboundedSender<HangUp>,
) -> Result<(), BoxError> {
    trait Io: AsyncRead + AsyncWrite + Send + Unpin {}
    impl<T: AsyncRead + AsyncWrite + Send + Unpin> Io for T {}

    let io: Box<dyn Io> = Box::new(stream);
    #[cfg(feature = "tls")]
    let io: Box<dyn Io> = match shared.options.tls.clone() {
        Some(config) => Box::new(tokio_rustls::TlsAcceptor::from(config).accept(io).await?),
        None => io,
    };
    let service = service_fn(|request| reply::to(request, number, shared.clone(), hang_up.clone()));
    auto::Builder::new(TokioExecutor::new())
        .serve_connection_with_upgrades(TokioIo::new(io), service)
        .await
}
