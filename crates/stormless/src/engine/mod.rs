//! The engine and its builder.

pub(crate) mod shared;
mod upstreams;

use std::{
    fmt,
    hash::RandomState,
    sync::{Arc, Mutex},
};

use stormless_core::routing::Routes;

use self::{shared::Shared, upstreams::UpstreamStates};
use crate::{
    BoxError, Config, ConfigError, Outgoing, ResponseHead, Signal, hooks::Hooks,
    http::body::BufferLimit, ids, lock,
};

const DEFAULT_MAX_BUFFERED: u64 = 256 << 20;

/// The contracts, the policies and each upstream's storm control.
///
/// Budgets work only if calls share them, so make one engine and clone it: clones are cheap and
/// share everything. An engine starts no task or thread.
///
/// ```
/// use stormless::{Config, Endpoint, Engine, Safety, Upstream};
///
/// let orders = Upstream::new("orders", "https://orders.example/v1")
///     .endpoint(Endpoint::new(http::Method::POST, "/orders").safety(Safety::Key));
/// let engine = Engine::new(Config::new().upstream(orders))?;
/// # Ok::<(), stormless::ConfigError>(())
/// ```
#[derive(Clone)]
pub struct Engine(pub(crate) Arc<Shared>);

/// Builds an [`Engine`] with more than a configuration.
#[derive(Debug)]
#[must_use]
pub struct EngineBuilder {
    config: Config,
    seed: Option<u64>,
    max_buffered: u64,
    hooks: Hooks,
    records_metrics: bool,
    sends_own_headers: bool,
}

impl Engine {
    /// An engine that enforces `config`.
    ///
    /// # Errors
    ///
    /// A bad URL or path, two upstreams with one name, or endpoints that clash.
    pub fn new(config: Config) -> Result<Self, ConfigError> {
        Self::builder(config).build()
    }

    /// Starts an engine that enforces `config`.
    pub fn builder(config: Config) -> EngineBuilder {
        EngineBuilder {
            config,
            seed: None,
            max_buffered: DEFAULT_MAX_BUFFERED,
            hooks: Hooks::default(),
            records_metrics: true,
            sends_own_headers: true,
        }
    }

    /// An engine that enforces `config`, has this one's hooks, and shares its
    /// [buffers' cap](EngineBuilder::max_buffered).
    ///
    /// An upstream whose name and URL are unchanged keeps each part of its storm control whose
    /// settings are, so a reload in an outage does not hand out a full budget. This engine stays
    /// as it is, and its calls run on.
    ///
    /// # Errors
    ///
    /// As [`Engine::new`].
    pub fn reconfigured(&self, config: Config) -> Result<Self, ConfigError> {
        let (old, routes) = (&*self.0, Routes::new(&config)?);
        Ok(Self::of(Shared {
            upstreams: old.upstreams.reconfigured(&old.routes, &routes),
            routes,
            buffers: old.buffers.clone(),
            hooks: old.hooks.clone(),
            records_metrics: old.records_metrics,
            sends_own_headers: old.sends_own_headers,
            hasher: old.hasher.clone(),
            rng: Mutex::new(lock(&old.rng).fork()),
        }))
    }

    /// Describes the metrics to the recorder, and brings each listed upstream's gauges up to date.
    ///
    /// Building the engine does that, and calls keep the gauges close. Call this after installing
    /// a recorder later than the engine, or before a scrape for exact values.
    #[cfg(feature = "metrics")]
    pub fn record_state(&self) {
        use crate::observe::meter;

        if self.0.records_metrics {
            meter::describe();
            for (upstream, state) in self.0.routes.upstreams().iter().zip(self.0.upstreams.listed())
            {
                meter::state(upstream, state);
            }
        }
    }

    /// The bytes that now count against [`EngineBuilder::max_buffered`].
    pub fn buffered(&self) -> u64 {
        self.0.buffers.held()
    }

    fn of(shared: Shared) -> Self {
        let engine = Self(Arc::new(shared));
        #[cfg(feature = "metrics")]
        engine.record_state();
        engine
    }
}

impl Default for Engine {
    /// The default policy, with each request's safety taken from its method.
    fn default() -> Self {
        Self::new(Config::new()).expect("an empty configuration has nothing that could be wrong")
    }
}

impl fmt::Debug for Engine {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let names: Vec<_> = self.0.routes.upstreams().iter().map(|it| &it.name).collect();
        f.debug_struct("Engine").field("upstreams", &names).finish_non_exhaustive()
    }
}

impl EngineBuilder {
    /// Makes the pauses repeatable, for tests. Keys and ids stay random. Processes that share a
    /// seed retry in step, so leave it unset in production.
    pub fn seed(self, seed: u64) -> Self {
        Self { seed: Some(seed), ..self }
    }

    /// The bytes of bodies that all calls together may hold. Default: 256 MiB.
    ///
    /// A streamed request body that finds no room is sent once, like one over
    /// [`Policy::replay_limit`](crate::Policy::replay_limit), and a response streams instead of being
    /// buffered. A body that is whole from the start is not copied, and does not count.
    pub fn max_buffered(self, bytes: u64) -> Self {
        Self { max_buffered: bytes, ..self }
    }

    /// Runs `hook` before each attempt and status check over HTTP, to sign it or give it a fresh
    /// token. The key and the body stay the same. An [`Operation`](crate::Operation)'s own closure is its hook.
    ///
    /// Several hooks run in the order in which they were added.
    ///
    /// The hook's time counts against the attempt. If it fails, the call ends and nothing more is
    /// sent. If it changes the credentials of a write that is in doubt, and the key's scope is
    /// [`Credential`](crate::KeyScope::Credential), the call ends `unknown`.
    pub fn before_attempt<F>(mut self, hook: impl Fn(Outgoing) -> F + Send + Sync + 'static) -> Self
    where
        F: Future<Output = Result<Outgoing, BoxError>> + Send + 'static,
    {
        self.hooks.before_attempt.push(Arc::new(move |request| Box::pin(hook(request))));
        self
    }

    /// Lets `classify` correct what the engine read from each response's head. It gets that
    /// signal, and returns the one to act on, or to give to the next classifier.
    ///
    /// To make a 200 count as a failure, return a new signal, such as that of a 503.
    pub fn classifier(
        mut self,
        classify: impl Fn(&ResponseHead<'_>, Signal) -> Signal + Send + Sync + 'static,
    ) -> Self {
        self.hooks.classifiers.push(Arc::new(classify));
        self
    }

    /// Whether requests get `X-Request-Id`, `Stormless-Timeout-Ms` and `Stormless-Attempt-Id`. Default:
    /// they do. Without them a server learns no deadline, and cannot prove that it changed nothing.
    /// Keys are sent in any case.
    pub fn own_headers(self, are_sent: bool) -> Self {
        Self { sends_own_headers: are_sent, ..self }
    }

    /// Whether this engine records metrics. Default: it does.
    #[cfg(feature = "metrics")]
    pub fn metrics(self, is_on: bool) -> Self {
        Self { records_metrics: is_on, ..self }
    }

    /// Checks the configuration and makes the engine.
    ///
    /// # Errors
    ///
    /// As [`Engine::new`].
    pub fn build(self) -> Result<Engine, ConfigError> {
        let routes = Routes::new(&self.config)?;
        Ok(Engine::of(Shared {
            upstreams: UpstreamStates::new(&routes),
            routes,
            buffers: BufferLimit::new(self.max_buffered),
            hooks: self.hooks,
            records_metrics: self.records_metrics,
            sends_own_headers: self.sends_own_headers,
            hasher: RandomState::new(),
            rng: Mutex::new(fastrand::Rng::with_seed(self.seed.unwrap_or_else(ids::entropy))),
        }))
    }
}
