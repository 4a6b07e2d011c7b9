//! The whole configuration, from which an engine is built.

use crate::{Policy, Upstream};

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
        Self { policies: self.policies.clone(), upstreams }
    }
}
