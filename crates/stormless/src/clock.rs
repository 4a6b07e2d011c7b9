//! Telling the time, and waiting.

use std::{future::poll_fn, pin::pin, task::Poll, time::Instant};

/// How a face tells the time and waits.
pub(crate) trait Clock {
    fn now() -> Instant;
    fn sleep_until(until: Instant) -> impl Future<Output = ()> + Send;
}

/// tokio's clock, which tests can pause.
pub(crate) struct Tokio;

impl Clock for Tokio {
    fn now() -> Instant {
        tokio::time::Instant::now().into_std()
    }

    fn sleep_until(until: Instant) -> impl Future<Output = ()> + Send {
        tokio::time::sleep_until(until.into())
    }
}

/// Runs `work` until `until`. Work that is done at once costs no timer.
pub(crate) async fn within<T>(until: Instant, work: impl Future<Output = T>) -> Option<T> {
    let mut work = pin!(work);
    // Unconstrained, or busy work could use up the task's turns and starve its own timer.
    let mut timer =
        pin!(tokio::task::coop::unconstrained(async { Tokio::sleep_until(until).await }));
    poll_fn(|cx| match work.as_mut().poll(cx) {
        Poll::Ready(done) => Poll::Ready(Some(done)),
        Poll::Pending => timer.as_mut().poll(cx).map(|()| None),
    })
    .await
}
