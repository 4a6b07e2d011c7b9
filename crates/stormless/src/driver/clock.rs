//! Telling the time, and waiting.

use std::{
    future::poll_fn,
    pin::Pin,
    sync::Arc,
    task::{Context, Poll, Wake, Waker},
    thread,
    thread::Thread,
    time::Instant,
};

use tokio::{
    task::coop::{Unconstrained, unconstrained},
    time::{Sleep, sleep_until},
};

/// How an adapter tells the time and waits.
pub(crate) trait Clock {
    fn now() -> Instant;

    /// Waits until `until`, or until `is_over`, which is asked again when its waker is woken.
    async fn wait(until: Instant, is_over: impl FnMut(&Waker) -> bool);
}

/// tokio's clock, which tests can pause.
pub(crate) struct Tokio;

impl Clock for Tokio {
    #[inline]
    fn now() -> Instant {
        tokio::time::Instant::now().into_std()
    }

    async fn wait(until: Instant, mut is_over: impl FnMut(&Waker) -> bool) {
        timeout_at(
            until,
            poll_fn(|cx| if is_over(cx.waker()) { Poll::Ready(()) } else { Poll::Pending }),
        )
        .await;
    }
}

/// The system's clock. Its waits block the thread, so a call on it ends within one poll.
pub(crate) struct Blocking;

impl Clock for Blocking {
    #[inline]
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
        while let Some(left) = until.checked_duration_since(Instant::now())
            && !is_over(&waker)
        {
            thread::park_timeout(left);
        }
    }
}

/// Runs `work` until `until`. Work that is done at once costs no timer.
pub(crate) fn timeout_at<F: Future>(until: Instant, work: F) -> TimeoutAt<F> {
    TimeoutAt { work, until, timer: None }
}

pin_project_lite::pin_project! {
    /// Written by hand, because an `async fn` would hold room for `work` twice, in every call.
    pub(crate) struct TimeoutAt<F> {
        #[pin]
        work: F,
        until: Instant,
        // Unconstrained, or busy work could use up the task's turns and starve its own timer.
        #[pin]
        timer: Option<Unconstrained<Sleep>>,
    }
}

impl<F: Future> Future for TimeoutAt<F> {
    type Output = Option<F::Output>;

    fn poll(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Self::Output> {
        let mut this = self.project();
        if let Poll::Ready(done) = this.work.poll(cx) {
            return Poll::Ready(Some(done));
        }
        if this.timer.is_none() {
            this.timer.set(Some(unconstrained(sleep_until((*this.until).into()))));
        }
        this.timer.as_pin_mut().map_or(Poll::Pending, |timer| timer.poll(cx).map(|()| None))
    }
}
