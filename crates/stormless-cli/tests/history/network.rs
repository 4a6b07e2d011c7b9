//! A bad network: a TCP relay that resets connections, and holds data back to deliver it late.

use std::{io, net::SocketAddr};

use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    net::{
        TcpSocket, TcpStream,
        tcp::{ReadHalf, WriteHalf},
    },
    time::sleep,
};

use crate::{ms, writes::dice};

/// Serves each connection to a free loopback port, with its number, until the runtime ends.
pub fn listen<F>(serve: impl Fn(TcpStream, u64) -> F + Send + 'static) -> SocketAddr
where
    F: Future<Output = io::Result<()>> + Send + 'static,
{
    let socket = TcpSocket::new_v4().unwrap();
    socket.bind(([127, 0, 0, 1], 0).into()).unwrap();
    let listener = socket.listen(4096).unwrap();
    let addr = listener.local_addr().unwrap();
    tokio::spawn(async move {
        for number in 0.. {
            if let Ok((stream, _)) = listener.accept().await {
                let _ = stream.set_nodelay(true);
                tokio::spawn(serve(stream, number));
            }
        }
    });
    addr
}

/// Starts a relay to `to`. One piece of data in `rarity` is held back, and one meets a reset.
pub fn relay(to: SocketAddr, seed: u64, rarity: u32) -> SocketAddr {
    listen(move |mut near, number| async move {
        let mut far = TcpStream::connect(to).await?;
        far.set_nodelay(true)?;
        let ((from_near, to_near), (from_far, to_far)) = (near.split(), far.split());
        let pumped = tokio::try_join!(
            pump(from_near, to_far, dice(seed, number, 1), rarity),
            pump(from_far, to_near, dice(seed, number, 2), rarity),
        );
        if pumped.is_err() {
            near.set_zero_linger()?;
            far.set_zero_linger()?;
        }
        Ok(())
    })
}

async fn pump(
    mut from: ReadHalf<'_>,
    mut to: WriteHalf<'_>,
    mut dice: fastrand::Rng,
    rarity: u32,
) -> io::Result<()> {
    let (mut buffer, mut was_held) = (vec![0; 64 << 10], false);
    loop {
        let length = from.read(&mut buffer).await?;
        if length == 0 {
            // The close comes late too, so that a late request has time to run.
            if was_held {
                sleep(ms(100)).await;
            }
            return to.shutdown().await;
        }
        match dice.u32(..rarity) {
            0 => return Err(io::ErrorKind::ConnectionReset.into()),
            // Only once, so that delays cannot add up to more than `settle`.
            1 if !was_held => {
                was_held = true;
                sleep(ms(dice.u64(300..900))).await;
            }
            _ => {}
        }
        to.write_all(&buffer[..length]).await?;
    }
}
