//! The storm control of each upstream: its budget, pauses, breaker and in-flight limit.

use std::{
    collections::HashMap,
    ops::Deref,
    sync::{Arc, PoisonError, RwLock},
    time::Instant,
};

use stormless_core::{
    control::UpstreamState,
    routing::{ResolvedUpstream, Routes},
};

use crate::driver::clock::{Clock, Tokio};

/// Upstreams that the configuration does not list each get storm control of their own. Beyond this
/// many, some that have no call running are forgotten.
const MAX_UNLISTED: usize = 1024;

pub(super) struct UpstreamStates {
    /// In the order of [`Routes::upstreams`].
    listed: Vec<UpstreamState>,
    /// By the hash of the origin.
    unlisted: Arc<RwLock<HashMap<u64, Unlisted>>>,
}

struct Unlisted {
    state: Arc<UpstreamState>,
    first_call: Instant,
}

/// An upstream's storm control. A listed one lives as long as the engine, so it is only borrowed.
pub(crate) enum UpstreamStateRef<'a> {
    Listed(&'a UpstreamState),
    Unlisted(Arc<UpstreamState>),
}

impl Deref for UpstreamStateRef<'_> {
    type Target = UpstreamState;

    #[inline]
    fn deref(&self) -> &UpstreamState {
        match self {
            Self::Listed(state) => state,
            Self::Unlisted(state) => state,
        }
    }
}

impl UpstreamStates {
    pub(super) fn new(routes: &Routes) -> Self {
        let listed = routes.upstreams().iter().map(|it| UpstreamState::new(&it.control)).collect();
        Self { listed, unlisted: Arc::default() }
    }

    /// The states for `routes`, where these are for `old_routes`. An upstream with the same name
    /// and URL keeps its state.
    pub(super) fn reconfigured(&self, old_routes: &Routes, routes: &Routes) -> Self {
        let listed = routes.upstreams().iter().map(|upstream| {
            let old = old_routes.upstream_named(&upstream.name);
            match old.index.and_then(|index| self.listed.get(index)) {
                Some(state) if old.url == upstream.url => state.reconfigured(&upstream.control),
                _ => UpstreamState::new(&upstream.control),
            }
        });
        Self { listed: listed.collect(), unlisted: self.unlisted.clone() }
    }

    #[cfg(feature = "metrics")]
    pub(super) fn listed(&self) -> &[UpstreamState] {
        &self.listed
    }

    #[inline]
    pub(super) fn get(
        &self,
        upstream: &ResolvedUpstream,
        origin_hash: impl FnOnce() -> u64,
    ) -> UpstreamStateRef<'_> {
        match upstream.index.and_then(|index| self.listed.get(index)) {
            Some(state) => UpstreamStateRef::Listed(state),
            None => UpstreamStateRef::Unlisted(self.get_unlisted(upstream, origin_hash())),
        }
    }

    fn get_unlisted(&self, upstream: &ResolvedUpstream, origin: u64) -> Arc<UpstreamState> {
        if let Some(known) =
            self.unlisted.read().unwrap_or_else(PoisonError::into_inner).get(&origin)
        {
            return known.state.clone();
        }
        let mut table = self.unlisted.write().unwrap_or_else(PoisonError::into_inner);
        let now = Tokio::now();
        if table.len() >= MAX_UNLISTED {
            evict_idle(&mut table, now);
        }
        let entry = table.entry(origin).or_insert_with(|| Unlisted {
            state: Arc::new(UpstreamState::new(&upstream.control)),
            first_call: now,
        });
        entry.state.clone()
    }
}

/// Forgets up to a quarter of the table, oldest first. Forgetting an upstream that is in trouble
/// hands it a full budget, so those go last.
fn evict_idle(table: &mut HashMap<u64, Unlisted>, now: Instant) {
    let mut idle: Vec<_> = table
        .iter()
        .filter(|(_, entry)| Arc::strong_count(&entry.state) == 1)
        .map(|(origin, entry)| (!entry.state.is_calm(now), entry.first_call, *origin))
        .collect();
    idle.sort_unstable();
    for (_, _, origin) in idle.into_iter().take(MAX_UNLISTED / 4) {
        table.remove(&origin);
    }
}
