//! What applies to one call.

use std::{borrow::Cow, hash::BuildHasher, time::Instant};

use http::{HeaderValue, Method};
use stormless_core::{
    KeyTerms, call::Call, policy::Limits, routes::Route, storm::Storm, terms::Terms, time::later,
};

use crate::{Overrides, Safety, engine::Shared};

/// The lines of each header that tells callers apart.
pub(crate) type Credentials = Vec<Vec<HeaderValue>>;

/// A call's route, with its overrides laid over it.
pub(crate) struct Plan<'a> {
    pub engine: &'a Shared,
    pub route: Route<'a>,
    pub overrides: &'a Overrides,
    pub limits: Cow<'a, Limits>,
    pub key: Cow<'a, KeyTerms>,
}

impl<'a> Plan<'a> {
    pub(crate) fn new(engine: &'a Shared, mut route: Route<'a>, overrides: &'a Overrides) -> Self {
        let contract = route.contract;
        route.safety = overrides.safety.unwrap_or(route.safety);
        let limits = overrides.policy.as_ref().map(|layer| contract.limits.with(layer));
        let key =
            overrides.key_retention.map(|retention| contract.key.clone().retention(retention));
        Self {
            engine,
            route,
            overrides,
            limits: limits.map_or(Cow::Borrowed(&contract.limits), Cow::Owned),
            key: key.map_or(Cow::Borrowed(&contract.key), Cow::Owned),
        }
    }

    /// Whether the engine should make a key if the caller gave none. A new key would make a write
    /// that is taken up look like a new one.
    pub(crate) fn may_make_key(&self) -> bool {
        self.route.safety == Safety::Key && self.overrides.first_sent.is_none()
    }

    /// Gives up the protection of a key that will not reach the server as it should.
    pub(crate) fn distrust_key(&mut self) {
        if self.route.safety == Safety::Key {
            self.route.safety = Safety::Never;
        }
    }

    /// The hash under which the call shares its pauses. `unlisted` stands for an endpoint that has
    /// no contract: the method, and the path below the upstream's URL.
    pub(crate) fn scope(
        &self,
        with_endpoint: bool,
        unlisted: Option<(&Method, &str)>,
        credentials: &Credentials,
    ) -> u64 {
        let endpoint = with_endpoint.then(|| self.route.contract.name.as_deref().ok_or(unlisted));
        // Having none must hash the same in every face.
        let credentials = credentials.iter().any(|lines| !lines.is_empty()).then_some(credentials);
        self.engine.hasher.hash_one((endpoint, self.overrides.tenant, credentials))
    }

    pub(crate) fn start<'c>(&'c self, storm: &'c Storm, now: Instant) -> Call<'c> {
        let Overrides { deadline_at, no_later_than, first_sent, .. } = *self.overrides;
        let deadline = deadline_at.unwrap_or_else(|| later(now, self.limits.deadline));
        let terms = Terms {
            safety: self.route.safety,
            key: &self.key,
            not_applied: self.route.not_applied,
            limits: &self.limits,
        };
        let mut call =
            Call::new(terms, storm, now, no_later_than.map_or(deadline, |at| at.min(deadline)));
        if let Some(first_sent) = first_sent {
            call.take_up(first_sent.elapsed().unwrap_or_default());
        }
        call
    }
}
