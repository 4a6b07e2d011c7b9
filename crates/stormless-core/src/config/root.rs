//! The whole configuration, from which an engine is built.

use super::delivery::{JournalName, NotifyUrl};
use crate::{ConfigError, Policy, Upstream};

/// The policies and contracts that an engine enforces: `stormless.toml` as a value.
///
/// The empty configuration is useful as it is: every request gets its safety from its method, and
/// every origin gets a retry budget of its own.
#[derive(Clone, Debug, Default)]
#[must_use]
pub struct Config {
    /// Layers, the lowest first.
    pub(crate) policies: Vec<Policy>,
    pub(crate) upstreams: Vec<Upstream>,
    /// The settings of every origin that `upstreams` does not cover.
    pub(crate) unlisted: Option<Box<Upstream>>,
    pub(crate) journal: Option<JournalName>,
    /// For the upstreams that name none.
    pub(crate) notify: Option<NotifyUrl>,
}

impl Config {
    /// The defaults, with no upstream.
    pub fn new() -> Self {
        Self::default()
    }

    /// Adds a layer over the default policy, for every call.
    pub fn policy(mut self, policy: Policy) -> Self {
        self.policies.push(policy);
        self
    }

    /// Adds an upstream. A request belongs to the one with its origin and the longest base path.
    pub fn upstream(mut self, upstream: Upstream) -> Self {
        self.upstreams.push(upstream);
        self
    }
}

/// The methods of [`Config`] that only the stormless crates may use.
pub trait ConfigInternals: Sized {
    /// Adds a layer below all the others.
    fn over(self, defaults: Policy) -> Self;

    /// The upstreams, in the order in which they were added.
    fn upstreams(&self) -> &[Upstream];

    /// The same policy, with `upstreams` in place of the present ones.
    fn with_upstreams(&self, upstreams: Vec<Upstream>) -> Self;

    /// Gives the settings of `upstream`, which has no URL or endpoints, to every unlisted origin.
    fn with_unlisted(self, upstream: Upstream) -> Self;

    /// Adds a layer under which retries do not wait, for a user's tests.
    fn without_pauses(self) -> Self;

    /// Whether it has a setting that only a journal acts on.
    fn has_delivery(&self) -> bool;

    /// The journal that its file names. It is an error if that needs a variable which is not set.
    fn journal(&self) -> Result<Option<&str>, ConfigError>;
}

impl ConfigInternals for Config {
    fn over(mut self, defaults: Policy) -> Self {
        self.policies.insert(0, defaults);
        self
    }

    fn upstreams(&self) -> &[Upstream] {
        &self.upstreams
    }

    fn with_upstreams(&self, upstreams: Vec<Upstream>) -> Self {
        Self { upstreams, ..self.clone() }
    }

    fn with_unlisted(self, upstream: Upstream) -> Self {
        Self { unlisted: Some(Box::new(upstream)), ..self }
    }

    fn without_pauses(self) -> Self {
        self.policy(Policy { skips_pauses: true, ..Policy::new() })
    }

    fn has_delivery(&self) -> bool {
        let of_endpoints =
            self.upstreams.iter().flat_map(|it| &it.endpoints).map(|it| &it.delivery);
        let mut layers = self.upstreams.iter().map(|it| &it.delivery).chain(of_endpoints);
        self.notify.is_some()
            || layers.any(|layer| layer.deliver_for.is_some() || layer.notify.is_some())
    }

    fn journal(&self) -> Result<Option<&str>, ConfigError> {
        self.journal.as_ref().map(|name| name.0.as_deref().map_err(Clone::clone)).transpose()
    }
}
