//! Telling the time, and waiting.

use std::{
    future::poll_fn,
    pin::pin,
    sync::Arc,
    task::{Poll, Wake, Waker},
    thread::{self, Thread},
    time::Instant,
};

/// How a face tells the time and waits.
pub(crate) trait Clock {
    fn now() -> Instant;

    /// Waits until `until`, or until `is_over`, which is asked again when its waker is woken.
    async fn wait(until: Instant, is_over: impl FnMut(&Waker) -> bool);
}

/// tokio's clock, which tests can pause.
pub(crate) struct Tokio;

impl Clock for Tokio {
    fn now() -> Instant {
        tokio::time::Instant::now().into_std()
    }

    async fn wait(until: Instant, mut is_over: impl FnMut(&Waker) -> bool) {
        within(
            until,
            poll_fn(|cx| if is_over(cx.waker()) { Poll::Ready(()) } else { Poll::Pending }),
        )
        .await;
    }
}

/// The system's clock. Its waits block the thread, so a call on it ends within one poll.
pub(crate) struct Blocking;

impl Clock for Blocking {
    fn now() -> Instant {
        Instant::now()
    }

    async fn wait(until: Instant, mut is_over: impl FnMut(&Waker) -> bool) {
        struct Unpark(Thread);

        impl Wake for Unpark {
            fn wake(self: Arc<Self>) {
                self.0.unpark();
            }
        }

        let waker = Waker::from(Arc::new(Unpark(thread::current())));
        while let Some(left) =
            until.checked_duration_since(Instant::now()).filter(|_| !is_over(&waker))
        {
            thread::park_timeout(left);
        }
    }
}

/// Runs `work` until `until`. Work that is done at once costs no timer.
pub(crate) async fn within<T>(until: Instant, work: impl Future<Output = T>) -> Option<T> {
    let mut work = pin!(work);
    // Unconstrained, or busy work could use up the task's turns and starve its own timer.
    let mut timer = pin!(tokio::task::coop::unconstrained(async {
        tokio::time::sleep_until(until.into()).await
    }));
    poll_fn(|cx| match work.as_mut().poll(cx) {
        Poll::Ready(done) => Poll::Ready(Some(done)),
        Poll::Pending => timer.as_mut().poll(cx).map(|()| None),
    })
    .await
}
