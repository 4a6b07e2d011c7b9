//! Bounds how many requests run at once, and how many wait.

use std::sync::Arc;

use tokio::sync::{OwnedSemaphorePermit, Semaphore};

use crate::{CallerDeadline, observe, refusal::Refusal};

fn semaphore(permits: usize) -> Arc<Semaphore> {
    Arc::new(Semaphore::new(permits.min(Semaphore::MAX_PERMITS)))
}

/// Permission to run a request. Dropping it lets the next one in the queue run. It is empty if
/// there is no limit.
pub(crate) type RunPermit = Option<OwnedSemaphorePermit>;

/// The in-flight limit, and its queue.
pub(crate) struct ConcurrencyLimiter {
    running: Option<Arc<Semaphore>>,
    queue: Arc<Semaphore>,
}

impl ConcurrencyLimiter {
    pub(crate) fn new(max_in_flight: Option<usize>, max_queued: usize) -> Self {
        Self {
            running: max_in_flight.map(|most| semaphore(most.max(1))),
            queue: semaphore(max_queued),
        }
    }

    /// A permit, if one is free now.
    pub(crate) fn try_acquire(&self) -> Option<RunPermit> {
        let Some(running) = self.running.clone() else { return Some(None) };
        running.try_acquire_owned().ok().map(Some)
    }

    /// Waits for a permit, first come first served. Dropping the future, as a server does when its
    /// caller hangs up, leaves the queue.
    pub(crate) async fn acquire(
        &self,
        deadline: Option<CallerDeadline>,
    ) -> Result<RunPermit, Refusal> {
        struct Counted;

        impl Drop for Counted {
            fn drop(&mut self) {
                observe::queued(-1.0);
            }
        }

        if let Some(permit) = self.try_acquire() {
            return Ok(permit);
        }
        let Some(running) = self.running.clone() else { return Ok(None) };
        let _slot = self.queue.try_acquire().map_err(|_| Refusal::Overloaded)?;
        observe::queued(1.0);
        let _counted = Counted;
        let permit = running.acquire_owned();
        let permit = match deadline {
            Some(CallerDeadline(at)) => {
                tokio::time::timeout_at(at, permit).await.map_err(|_| Refusal::CallerGone)?
            }
            None => permit.await,
        };
        permit.map(Some).map_err(|_| Refusal::Overloaded)
    }
}
