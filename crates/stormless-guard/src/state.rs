//! What all the requests of one guard share.

use std::sync::{Arc, Once};

use http::request::Parts;
use tokio::sync::Semaphore;

use crate::{
    admission::ConcurrencyLimiter,
    buffers::BufferLimit,
    claims::{ClaimContext, ClaimStrategy},
    scope::Scope,
    settings::Settings,
    tasks::Tasks,
};

/// The large bodies that are fingerprinted or decoded at once. JSON takes up to eight times its size for that.
const MAX_COMPUTATIONS: usize = 2;

pub(crate) type ScopeFn = Box<dyn Fn(&Parts) -> Option<Scope> + Send + Sync>;

pub(crate) struct GuardState {
    pub settings: Settings,
    pub scope: ScopeFn,
    pub strategy: Box<dyn ClaimStrategy>,
    pub claim_context: Arc<ClaimContext>,
    pub limiter: ConcurrencyLimiter,
    /// For the bodies of keyed requests and of their responses.
    pub memory: BufferLimit,
    computations: Arc<Semaphore>,
    pub tasks: Tasks,
    /// Whether the background tasks have been started.
    pub maintenance: Once,
}

impl GuardState {
    pub(crate) fn new(
        settings: Settings,
        scope: ScopeFn,
        strategy: Box<dyn ClaimStrategy>,
    ) -> Self {
        let tasks = Tasks::default();
        Self {
            claim_context: Arc::new(ClaimContext::new(&settings, tasks.clone())),
            limiter: ConcurrencyLimiter::new(settings.max_in_flight, settings.max_queued),
            memory: BufferLimit::new(settings.max_buffered.max(settings.max_body)),
            computations: Arc::new(Semaphore::new(MAX_COMPUTATIONS)),
            maintenance: Once::new(),
            tasks,
            settings,
            scope,
            strategy,
        }
    }

    /// Does long work off the runtime's threads. None only if the runtime is shutting down.
    pub(crate) async fn compute<T: Send + 'static>(
        &self,
        work: impl FnOnce() -> T + Send + 'static,
    ) -> Option<T> {
        // The slot stays taken until the work is done, even if the caller leaves.
        let slot = self.computations.clone().acquire_owned().await;
        let work = move || {
            let _slot = slot;
            work()
        };
        tokio::task::spawn_blocking(work).await.ok()
    }
}
