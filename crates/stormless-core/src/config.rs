//! Everything that an engine is built from.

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

    /// Adds a layer below all the others.
    #[doc(hidden)]
    pub fn over(mut self, defaults: Policy) -> Self {
        self.policies.insert(0, defaults);
        self
    }

    #[doc(hidden)]
    pub fn upstreams(&self) -> &[Upstream] {
        &self.upstreams
    }

    /// The same policy, with `upstreams` in place of the present ones.
    #[doc(hidden)]
    pub fn with_upstreams(&self, upstreams: Vec<Upstream>) -> Self {
        Self { policies: self.policies.clone(), upstreams }
    }
}
