//! Keeps a future that seldom has anything to do out of a busy task's way.

use std::{
    future::poll_fn,
    pin::pin,
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering::SeqCst},
    },
    task::{Context, Poll, Wake, Waker},
};

struct Bell {
    has_rung: AtomicBool,
    task: Waker,
}

impl Wake for Bell {
    fn wake(self: Arc<Self>) {
        self.has_rung.store(true, SeqCst);
        self.task.wake_by_ref();
    }
}

/// Polls `work` only when it has itself asked for that, and not each time that its task wakes.
pub(super) async fn seldom<F: Future>(work: F) -> F::Output {
    let (mut work, mut bell) = (pin!(work), None::<Arc<Bell>>);
    poll_fn(|cx| {
        let bell = match &mut bell {
            Some(bell) if bell.task.will_wake(cx.waker()) => bell,
            other => {
                other.insert(Arc::new(Bell { has_rung: true.into(), task: cx.waker().clone() }))
            }
        };
        if bell.has_rung.swap(false, SeqCst) {
            work.as_mut().poll(&mut Context::from_waker(&bell.clone().into()))
        } else {
            Poll::Pending
        }
    })
    .await
}
