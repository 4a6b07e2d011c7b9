//! Bodies of any size that take no memory, and in which a lost or moved piece shows.

use std::{
    convert::Infallible,
    pin::Pin,
    sync::LazyLock,
    task::{Context, Poll},
    time::Duration,
};

use bytes::Bytes;
use http_body::{Body, Frame, SizeHint};
use http_body_util::BodyExt;
use tokio::time::{Instant, sleep_until};

use crate::Result;

/// A prime, so that no buffer's size is a multiple of it.
const PERIOD: usize = 65_521;
const SLOW_START: Duration = Duration::from_secs(3);
const SLOW_BYTES_A_SECOND: f64 = (200 << 20) as f64;

static NOISE: LazyLock<Bytes> = LazyLock::new(|| {
    let mut noise = vec![0; PERIOD];
    fastrand::Rng::with_seed(1).fill(&mut noise);
    noise.into()
});

pub struct Pattern {
    pub left: u64,
    pub states_length: bool,
}

impl Body for Pattern {
    type Data = Bytes;
    type Error = Infallible;

    fn poll_frame(
        mut self: Pin<&mut Self>,
        _: &mut Context<'_>,
    ) -> Poll<Option<std::result::Result<Frame<Bytes>, Infallible>>> {
        let length = self.left.min(PERIOD as u64);
        self.left -= length;
        if length == 0 {
            return Poll::Ready(None);
        }
        Poll::Ready(Some(Ok(Frame::data(NOISE.slice(..length as usize)))))
    }

    fn size_hint(&self) -> SizeHint {
        if self.states_length { SizeHint::with_exact(self.left) } else { SizeHint::new() }
    }
}

/// Checks every byte of `body`, and gives their number. A slow reader stalls, and then keeps to a
/// rate that is well below the writer's.
pub async fn read<B>(mut body: B, is_slow: bool) -> Result<u64>
where
    B: Body<Data = Bytes, Error: std::error::Error + Send + Sync + 'static> + Unpin,
{
    let (start, mut total) = (Instant::now() + SLOW_START, 0);
    while let Some(frame) = body.frame().await {
        let mut data = frame?.into_data().unwrap_or_default();
        while !data.is_empty() {
            let due = &NOISE[(total % PERIOD as u64) as usize..];
            let piece = data.split_to(data.len().min(due.len()));
            if !due.starts_with(&piece) {
                return Err(format!("the body is wrong after byte {total}").into());
            }
            total += piece.len() as u64;
        }
        let next = start + Duration::from_secs_f64(total as f64 / SLOW_BYTES_A_SECOND);
        if is_slow && next > Instant::now() {
            sleep_until(next).await;
        }
    }
    Ok(total)
}
