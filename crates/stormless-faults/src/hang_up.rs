//! Closes or resets a connection that hyper is serving.

use std::time::Duration;

use bytes::Bytes;
use tokio::{io::AsyncWriteExt, net::TcpStream, sync::mpsc};

use crate::BoxError;

/// How to end a connection without an HTTP response.
#[derive(Clone, Debug)]
pub(crate) enum HangUp {
    /// Write these raw bytes, and then close the connection normally.
    After(Bytes),
    /// Send a TCP reset.
    Reset,
}

/// Runs `serve` until it finishes, or until it sends a [`HangUp`] on the channel that it is given.
pub(crate) async fn until_hang_up<F: Future<Output = Result<(), BoxError>>>(
    stream: TcpStream,
    serve: impl FnOnce(TcpStream, mpsc::UnboundedSender<HangUp>) -> F,
) -> Result<(), BoxError> {
    // hyper owns the stream, so hanging up goes through a second handle to the same socket.
    let socket = stream.into_std()?;
    let (stream, second) = (TcpStream::from_std(socket.try_clone()?)?, socket);
    let (hang_up, mut hang_ups) = mpsc::unbounded_channel();
    let how = tokio::select! {
        served = serve(stream, hang_up) => return served,
        Some(how) = hang_ups.recv() => how,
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

/// Reads and drops the client's input until the client closes the connection.
pub(crate) async fn discard(stream: &mut TcpStream) -> Result<(), BoxError> {
    tokio::io::copy(stream, &mut tokio::io::sink()).await?;
    Ok(())
}
