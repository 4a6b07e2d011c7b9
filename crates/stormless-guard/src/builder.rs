//! A guard, and its settings.

use std::{
    fmt,
    sync::{Arc, Once},
    time::Duration,
};

use http::{HeaderName, Method, request::Parts};
use stormless_core::{http::wire, time::FOREVER};
use tokio::sync::{Semaphore, watch};
use tracing::Instrument;

use crate::{
    admission::{Memory, Turns},
    hold::{Keeper, lease::Leases},
    observe,
    scope::Scope,
    store::{Store, StoreError},
    upkeep,
};

/// The large bodies that are fingerprinted at once. JSON takes up to eight times its size for that.
const MAX_HASHERS: usize = 2;
/// The answers that may wait for the store to come back.
const MAX_UNRECORDED_BYTES: usize = 256 << 20;

type ScopeFn = Box<dyn Fn(&Parts) -> Option<Scope> + Send + Sync>;

/// The tower layer. Clones are cheap, and share everything.
///
/// It spawns tasks on the tokio runtime: one for each keyed run, so that a caller who hangs up
/// cannot stop it halfway, and some that look after the store.
#[derive(Clone)]
pub struct Guard(pub(crate) Arc<Shared>);

pub(crate) struct Shared {
    pub settings: Settings,
    pub scope: ScopeFn,
    pub keeper: Box<dyn Keeper>,
    pub turns: Turns,
    pub memory: Memory,
    pub hashers: Arc<Semaphore>,
    pub unrecorded: Memory,
    /// Each task that a shutdown must wait for holds a receiver.
    work: watch::Sender<()>,
    upkeep: Once,
}

#[derive(Debug)]
pub(crate) struct Settings {
    pub key_header: HeaderName,
    pub methods: Vec<Method>,
    pub require_key: bool,
    pub release_on: Vec<u16>,
    pub retrying_hop: Option<RetryingHop>,
    pub retention: Duration,
    pub lease: Duration,
    pub run_timeout: Duration,
    pub upload_timeout: Duration,
    pub max_body: usize,
    pub max_stored_body: usize,
    pub max_buffered: usize,
    pub max_in_flight: Option<usize>,
    pub max_queued: usize,
    pub scope_advice: Option<String>,
}

/// Where a hop stands that may send one request more than once.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum RetryingHop {
    /// Between the callers and the guard. Another guard may have another copy of a request, so a
    /// refusal comes with `Stormless-Outcome: unknown` in place of proof. Keys work as usual.
    Front,
    /// Between the guard and the service. Nothing that the service answers frees a key, and any
    /// answer but a 2xx or 303 comes with `Stormless-Outcome: unknown`. The guard cannot keep such a hop from running a
    /// write twice.
    Behind,
    /// On both sides.
    Both,
}

impl RetryingHop {
    pub(crate) fn is_in_front(self) -> bool {
        self != Self::Behind
    }

    pub(crate) fn is_behind(self) -> bool {
        self != Self::Front
    }
}

/// Builds a [`Guard`].
#[must_use]
pub struct GuardBuilder {
    settings: Settings,
    scope: ScopeFn,
    keeper: Box<dyn Keeper>,
}

impl Guard {
    /// Starts a guard that keeps its keys in `store`. [`scope`](crate::scope) says whose each
    /// request's key is.
    pub fn builder(
        store: impl Store,
        scope: impl Fn(&Parts) -> Option<Scope> + Send + Sync + 'static,
    ) -> GuardBuilder {
        GuardBuilder::new(Box::new(Leases::new(Arc::new(store))), Box::new(scope))
    }

    /// Makes a test write to the store, for a readiness probe. Calls within half a second share one.
    ///
    /// # Errors
    ///
    /// If the store does not take writes now. That can take up to 5 s to find out.
    pub async fn check_store(&self) -> Result<(), StoreError> {
        self.0.keeper.supervisor().check().await
    }

    /// Waits until every run has ended and has been recorded. Call it after the server has
    /// stopped, under a time limit: a key whose run is cut by the exit becomes unknown.
    pub async fn drained(&self) {
        self.0.work.closed().await;
    }
}

fn addressable(bytes: u64) -> usize {
    usize::try_from(bytes).unwrap_or(usize::MAX)
}

impl fmt::Debug for Guard {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Guard").field(&self.0.settings).finish()
    }
}

impl fmt::Debug for GuardBuilder {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("GuardBuilder").field(&self.settings).finish()
    }
}

impl GuardBuilder {
    pub(crate) fn new(keeper: Box<dyn Keeper>, scope: ScopeFn) -> Self {
        let settings = Settings {
            key_header: wire::IDEMPOTENCY_KEY,
            methods: vec![Method::POST, Method::PATCH],
            require_key: false,
            release_on: vec![401, 403, 429],
            retrying_hop: None,
            retention: Duration::from_secs(24 * 3600),
            lease: Duration::from_secs(30),
            run_timeout: Duration::from_secs(300),
            upload_timeout: Duration::from_secs(60),
            max_body: 10 << 20,
            max_stored_body: 1 << 20,
            max_buffered: 256 << 20,
            max_in_flight: None,
            max_queued: 1024,
            scope_advice: None,
        };
        Self { settings, scope, keeper }
    }

    fn with(mut self, change: impl FnOnce(&mut Settings)) -> Self {
        change(&mut self.settings);
        self
    }

    /// The header that carries the key. Default: `Idempotency-Key`.
    pub fn key_header(self, name: HeaderName) -> Self {
        self.with(|settings| settings.key_header = name)
    }

    /// The methods whose keys are honoured. Others are passed on. Default: POST and PATCH.
    pub fn methods(self, methods: impl IntoIterator<Item = Method>) -> Self {
        self.with(|settings| settings.methods = methods.into_iter().collect())
    }

    /// Whether a request of those methods with no key gets a 400. Default: it is passed on.
    pub fn require_key(self, is_required: bool) -> Self {
        self.with(|settings| settings.require_key = is_required)
    }

    /// The statuses that the service sends **only before doing anything**: any from 400 to 599, 307
    /// and 308. They are not stored, and they free the key. Other numbers are ignored.
    /// Default: 401, 403 and 429.
    pub fn release_on(self, statuses: impl IntoIterator<Item = u16>) -> Self {
        let may_release = |status: &u16| matches!(status, 307 | 308 | 400..600);
        self.with(|settings| {
            settings.release_on = statuses.into_iter().filter(may_release).collect()
        })
    }

    /// Declares a balancer, gateway or service mesh that may send one request more than once, so
    /// that the refusal of one copy is not taken for proof. Default: there is none.
    pub fn retrying_hop(self, hop: RetryingHop) -> Self {
        self.with(|settings| settings.retrying_hop = Some(hop))
    }

    /// How long an answer is replayed. After that, its key runs as a new one. Default: 24 h.
    pub fn retention(self, time: Duration) -> Self {
        self.with(|settings| settings.retention = time.min(FOREVER))
    }

    /// How long after its owner has fallen silent a claim counts as unknown. It is renewed while
    /// the run lives. Default: 30 s.
    pub fn lease(self, time: Duration) -> Self {
        self.with(|settings| settings.lease = time.min(FOREVER))
    }

    /// How long a run may take. Then its future is dropped, and its key is unknown. For a request
    /// that is passed on, this ends at the response's head. Default: 5 min.
    pub fn run_timeout(self, limit: Duration) -> Self {
        self.with(|settings| settings.run_timeout = limit.min(FOREVER))
    }

    /// How long a keyed request's body may take to arrive. Default: 60 s.
    pub fn upload_timeout(self, limit: Duration) -> Self {
        self.with(|settings| settings.upload_timeout = limit.min(FOREVER))
    }

    /// The largest body of a keyed request, in bytes. Default: 10 MiB.
    pub fn max_body(self, bytes: u64) -> Self {
        self.with(|settings| settings.max_body = addressable(bytes))
    }

    /// The largest body of an answer that is stored, in bytes. A larger one goes to the first
    /// caller only. Default: 1 MiB.
    pub fn max_stored_body(self, bytes: u64) -> Self {
        self.with(|settings| settings.max_stored_body = addressable(bytes))
    }

    /// The bytes of keyed requests, and of their answers until those are sent, that may be held at
    /// once. Beyond that, new ones get a 503, and runs that have begun are still answered. It is at
    /// least `max_body`. Default: 256 MiB.
    pub fn max_buffered(self, bytes: u64) -> Self {
        self.with(|settings| settings.max_buffered = addressable(bytes))
    }

    /// Runs at most this many requests at once, keyed or not. Others wait for a turn, and those
    /// whose caller has given up are dropped unrun. Default: no limit.
    pub fn max_in_flight(self, requests: u32) -> Self {
        self.with(|settings| settings.max_in_flight = Some(requests as usize))
    }

    /// How many requests may wait for a turn. One more gets a 503. Default: 1,024.
    pub fn max_queued(self, requests: u32) -> Self {
        self.with(|settings| settings.max_queued = requests as usize)
    }

    /// What to tell a caller whose keyed request has no scope.
    pub fn scope_advice(self, advice: impl Into<String>) -> Self {
        self.with(|settings| settings.scope_advice = Some(advice.into()))
    }

    /// Makes the guard.
    pub fn build(self) -> Guard {
        let Self { settings, scope, keeper } = self;
        observe::describe();
        let shared = Arc::new(Shared {
            turns: Turns::new(settings.max_in_flight, settings.max_queued),
            memory: Memory::new(settings.max_buffered.max(settings.max_body)),
            hashers: Arc::new(Semaphore::new(MAX_HASHERS)),
            unrecorded: Memory::new(MAX_UNRECORDED_BYTES),
            work: watch::Sender::new(()),
            upkeep: Once::new(),
            settings,
            scope,
            keeper,
        });
        // Without a runtime yet, the first request starts it.
        if tokio::runtime::Handle::try_current().is_ok() {
            shared.start_upkeep();
        }
        Guard(shared)
    }
}

impl Shared {
    /// Runs `work` to its end whatever becomes of the caller, within the caller's tracing span. A
    /// shutdown waits for it.
    pub(crate) fn spawn<T: Send + 'static>(
        &self,
        work: impl Future<Output = T> + Send + 'static,
    ) -> tokio::task::JoinHandle<T> {
        let (alive, work) = (self.work.subscribe(), work.in_current_span());
        tokio::spawn(async move {
            let _alive = alive;
            work.await
        })
    }

    pub(crate) fn start_upkeep(self: &Arc<Self>) {
        self.upkeep.call_once(|| upkeep::start(self));
    }
}
