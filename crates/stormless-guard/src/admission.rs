//! Bounds what the guard takes on at once: runs, waiting requests and memory.

use std::sync::{
    Arc,
    atomic::{AtomicUsize, Ordering::Relaxed},
};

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
pub(crate) struct Memory {
    held: Arc<AtomicUsize>,
    limit: usize,
}

/// Some of those bytes. Dropping it gives them back.
#[derive(Default)]
pub(crate) struct Reserved {
    held: Option<Arc<AtomicUsize>>,
    bytes: usize,
}

impl Memory {
    pub(crate) fn new(limit: usize) -> Self {
        Self { held: Arc::default(), limit }
    }

    /// Adds `bytes` to `reserved`, if there is room. It never waits: uploads that each held a part
    /// and waited for more would block one another.
    pub(crate) fn reserve(&self, reserved: &mut Reserved, bytes: usize) -> bool {
        let more = |held: usize| held.checked_add(bytes).filter(|sum| *sum <= self.limit);
        self.held.fetch_update(Relaxed, Relaxed, more).map(|_| self.note(reserved, bytes)).is_ok()
    }

    /// Adds `bytes` even if there is no room, for the answer of a run that cannot be undone.
    pub(crate) fn overdraw(&self, reserved: &mut Reserved, bytes: usize) {
        self.held.fetch_add(bytes, Relaxed);
        self.note(reserved, bytes);
    }

    /// Refuses while answers keep it past its limit.
    pub(crate) fn check(&self) -> Result<(), Refusal> {
        if self.held.load(Relaxed) > self.limit { Err(Refusal::Overloaded) } else { Ok(()) }
    }

    fn note(&self, reserved: &mut Reserved, bytes: usize) {
        reserved.held.get_or_insert_with(|| self.held.clone());
        reserved.bytes += bytes;
    }
}

impl Drop for Reserved {
    fn drop(&mut self) {
        if let Some(held) = &self.held {
            held.fetch_sub(self.bytes, Relaxed);
        }
    }
}
