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

/// The large bodies that are fingerprinted at once. JSON takes up to eight times its size for that.
const MAX_HASHERS: usize = 2;

pub(crate) type ScopeFn = Box<dyn Fn(&Parts) -> Option<Scope> + Send + Sync>;

pub(crate) struct GuardState {
    pub settings: Settings,
    pub scope: ScopeFn,
    pub strategy: Box<dyn ClaimStrategy>,
    pub claim_context: Arc<ClaimContext>,
    pub limiter: ConcurrencyLimiter,
    /// For the bodies of keyed requests and of their responses.
    pub memory: BufferLimit,
    pub hashers: Arc<Semaphore>,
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
            hashers: Arc::new(Semaphore::new(MAX_HASHERS)),
            maintenance: Once::new(),
            tasks,
            settings,
            scope,
            strategy,
        }
    }
}
