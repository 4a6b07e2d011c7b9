//! Saves a busy task from polling a future that rarely has anything to do.

use std::{
    future::poll_fn,
    pin::pin,
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering::SeqCst},
    },
    task::{Context, Poll, Wake, Waker},
};

struct WakeFlag {
    was_woken: AtomicBool,
    task: Waker,
}

impl Wake for WakeFlag {
    fn wake(self: Arc<Self>) {
        self.was_woken.store(true, SeqCst);
        self.task.wake_by_ref();
    }
}

/// Polls `work` only when it has itself asked for that, and not each time that its task wakes.
pub(super) async fn poll_only_when_woken<F: Future>(work: F) -> F::Output {
    let (mut work, mut flag) = (pin!(work), None::<Arc<WakeFlag>>);
    poll_fn(|cx| {
        let flag = match &mut flag {
            Some(flag) if flag.task.will_wake(cx.waker()) => flag,
            other => other
                .insert(Arc::new(WakeFlag { was_woken: true.into(), task: cx.waker().clone() })),
        };
        if flag.was_woken.swap(false, SeqCst) {
            work.as_mut().poll(&mut Context::from_waker(&flag.clone().into()))
        } else {
            Poll::Pending
        }
    })
    .await
}
