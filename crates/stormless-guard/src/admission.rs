//! Bounds what the guard takes on at once: runs, waiting requests and memory.

use std::sync::Arc;

use tokio::sync::{OwnedSemaphorePermit, Semaphore};

use crate::{CallerDeadline, observe, refusal::Refusal};

fn semaphore(permits: usize) -> Arc<Semaphore> {
    Arc::new(Semaphore::new(permits.min(Semaphore::MAX_PERMITS)))
}

/// Leave to run. Dropping it passes the turn on.
pub(crate) type Turn = Option<OwnedSemaphorePermit>;

/// The in-flight limit, and its queue.
pub(crate) struct Turns {
    running: Option<Arc<Semaphore>>,
    queue: Arc<Semaphore>,
}

impl Turns {
    pub(crate) fn new(max_in_flight: Option<usize>, max_queued: usize) -> Self {
        Self {
            running: max_in_flight.map(|most| semaphore(most.max(1))),
            queue: semaphore(max_queued),
        }
    }

    /// A turn, if one is free now.
    pub(crate) fn take(&self) -> Option<Turn> {
        self.running.clone().map(Semaphore::try_acquire_owned).transpose().ok()
    }

    /// Waits for a turn, first come first served. Dropping the future, as a server does when its
    /// caller hangs up, leaves the queue.
    pub(crate) async fn wait(&self, deadline: Option<CallerDeadline>) -> Result<Turn, Refusal> {
        struct Counted;

        impl Drop for Counted {
            fn drop(&mut self) {
                observe::queued(-1.0);
            }
        }

        let running = match (self.take(), &self.running) {
            (None, Some(running)) => running.clone(),
            (turn, _) => return Ok(turn.flatten()),
        };
        let _place = self.queue.try_acquire().map_err(|_| Refusal::Overloaded)?;
        observe::queued(1.0);
        let _counted = Counted;
        let turn = running.acquire_owned();
        let turn = match deadline {
            Some(CallerDeadline(at)) => {
                tokio::time::timeout_at(at, turn).await.map_err(|_| Refusal::CallerGone)?
            }
            None => turn.await,
        };
        turn.map(Some).map_err(|_| Refusal::Overloaded)
    }
}

/// The bytes that may be held at once.
#[derive(Clone)]
pub(crate) struct Memory(Arc<Semaphore>);

/// Some of those bytes. Dropping it gives them back.
#[derive(Default)]
pub(crate) struct Reserved(Option<OwnedSemaphorePermit>);

impl Memory {
    pub(crate) fn new(bytes: usize) -> Self {
        Self(semaphore(bytes))
    }

    /// Adds `bytes` to `reserved`, if there is room. It never waits: uploads that each held a part
    /// and waited for more would block one another.
    pub(crate) fn reserve(&self, reserved: &mut Reserved, bytes: usize) -> bool {
        let Some(more) = u32::try_from(bytes)
            .ok()
            .and_then(|bytes| self.0.clone().try_acquire_many_owned(bytes).ok())
        else {
            return false;
        };
        match &mut reserved.0 {
            Some(held) => held.merge(more),
            none => *none = Some(more),
        }
        true
    }
}
