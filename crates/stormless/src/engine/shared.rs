//! What all the calls of an engine share.

use std::{
    hash::{BuildHasher, Hash, RandomState},
    sync::Mutex,
};

use stormless_core::routing::{ResolvedUpstream, Routes};

use super::upstreams::{UpstreamStateRef, UpstreamStates};
use crate::{hooks::Hooks, http::body::BufferLimit, lock};

pub(crate) struct Shared {
    pub routes: Routes,
    pub(super) upstreams: UpstreamStates,
    pub buffers: BufferLimit,
    pub hooks: Hooks,
    pub records_metrics: bool,
    pub sends_own_headers: bool,
    /// Keyed at random, so that callers cannot choose credentials or origins whose hashes collide.
    pub hasher: RandomState,
    pub(super) rng: Mutex<fastrand::Rng>,
}

impl Shared {
    /// The storm control of `upstream`. Upstreams that are not listed are told apart by `origin`.
    pub(crate) fn upstream_state(
        &self,
        upstream: &ResolvedUpstream,
        origin: impl Hash,
    ) -> UpstreamStateRef<'_> {
        self.upstreams.get(upstream, || self.hasher.hash_one(origin))
    }

    /// A random number in 0..1, for jitter.
    pub(crate) fn random_unit(&self) -> f64 {
        lock(&self.rng).f64()
    }
}
