//! The state that calls share.

use std::{
    collections::HashMap,
    fmt,
    hash::{BuildHasher, Hash, RandomState},
    ops::Deref,
    sync::{Arc, Mutex, PoisonError, RwLock},
};

use stormless_core::{
    routes::{Routes, Site},
    storm::Storm,
};

use crate::{Config, ConfigError, ids, lock};

/// Upstreams that the configuration does not list each get storm control of their own, up to this
/// many at a time. Beyond that, new ones share one.
const MAX_UNLISTED: usize = 1024;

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

pub(crate) struct Shared {
    pub routes: Routes,
    /// One for each of `routes.sites()`.
    storms: Vec<Arc<Storm>>,
    unlisted: RwLock<HashMap<u64, Arc<Storm>>>,
    overflow: Arc<Storm>,
    pub hasher: RandomState,
    rng: Mutex<fastrand::Rng>,
}

/// Builds an [`Engine`] with more than a configuration.
#[derive(Debug)]
#[must_use]
pub struct EngineBuilder {
    config: Config,
    seed: Option<u64>,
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
        EngineBuilder { config, seed: None }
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
        let names: Vec<_> = self.0.routes.sites().iter().map(|site| &site.name).collect();
        f.debug_struct("Engine").field("upstreams", &names).finish_non_exhaustive()
    }
}

impl EngineBuilder {
    /// Makes the pauses repeatable, for tests. Keys and ids stay random. Processes that share a
    /// seed retry in step, so leave it unset in production.
    pub fn seed(self, seed: u64) -> Self {
        Self { seed: Some(seed), ..self }
    }

    /// Checks the configuration and makes the engine.
    ///
    /// # Errors
    ///
    /// As [`Engine::new`].
    pub fn build(self) -> Result<Engine, ConfigError> {
        let routes = Routes::new(&self.config)?;
        Ok(Engine(Arc::new(Shared {
            storms: routes.sites().iter().map(|site| Arc::new(Storm::new(&site.storm))).collect(),
            routes,
            unlisted: RwLock::default(),
            overflow: Arc::new(Storm::new(&Default::default())),
            hasher: RandomState::new(),
            rng: Mutex::new(fastrand::Rng::with_seed(self.seed.unwrap_or_else(ids::entropy))),
        })))
    }
}

/// An upstream's storm control, borrowed where the engine keeps it for good.
pub(crate) enum StormRef<'a> {
    Listed(&'a Storm),
    Unlisted(Arc<Storm>),
}

impl Deref for StormRef<'_> {
    type Target = Storm;

    fn deref(&self) -> &Storm {
        match self {
            Self::Listed(storm) => storm,
            Self::Unlisted(storm) => storm,
        }
    }
}

impl Shared {
    /// The storm control of `site`. Upstreams that are not listed are told apart by `origin`.
    pub(crate) fn storm(&self, site: &Site, origin: impl Hash) -> StormRef<'_> {
        if let Some(storm) = site.index.and_then(|index| self.storms.get(index)) {
            return StormRef::Listed(storm);
        }
        let origin = self.hasher.hash_one(origin);
        if let Some(storm) =
            self.unlisted.read().unwrap_or_else(PoisonError::into_inner).get(&origin)
        {
            return StormRef::Unlisted(storm.clone());
        }
        let mut table = self.unlisted.write().unwrap_or_else(PoisonError::into_inner);
        if table.len() >= MAX_UNLISTED {
            // Forgetting an upstream that is in trouble would hand it a full budget.
            table.retain(|_, storm| Arc::strong_count(storm) > 1 || !storm.is_calm());
        }
        if table.len() >= MAX_UNLISTED && !table.contains_key(&origin) {
            return StormRef::Listed(&self.overflow);
        }
        StormRef::Unlisted(
            table.entry(origin).or_insert_with(|| Arc::new(Storm::new(&site.storm))).clone(),
        )
    }

    pub(crate) fn random_unit(&self) -> f64 {
        lock(&self.rng).f64()
    }
}
