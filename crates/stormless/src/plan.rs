//! What applies to one call.

use std::{
    hash::BuildHasher,
    ops::Deref,
    time::{Instant, SystemTime},
};

use http::{HeaderValue, Method};
use stormless_core::{
    __private::{KeyInternals, KeyTermsInternals, StatusCheckInternals},
    KeyTerms,
    call::{Call, CallParams},
    config::{CheckKind, Template, policy::ResolvedPolicy},
    control::UpstreamState,
    http::date,
    routing::Route,
    time::later,
};

use crate::{
    Key, Overrides, Safety, StatusCheck, StopReason, engine::Shared, ids, report::Identity,
};

/// The lines of each header that tells callers apart.
pub(crate) type Credentials = Vec<Vec<HeaderValue>>;

/// A call's route, with its overrides laid over it.
pub(crate) struct Plan<'a> {
    pub engine: &'a Shared,
    pub route: Route<'a>,
    pub overrides: &'a Overrides,
    pub limits: Layered<'a, ResolvedPolicy>,
    pub key: Layered<'a, KeyTerms>,
    /// How the write is looked up, if the face can do that.
    pub checking: Option<CheckKind>,
    /// Whether the caller chose the key.
    is_key_given: bool,
    /// When the call began, if it has already waited for its body.
    pub began: Option<Instant>,
    /// Why the call stops, if it is refused before its first attempt.
    pub refusal_stop: StopReason,
}

/// Like `Cow`, but small: every call carries it, and few override anything.
pub(crate) enum Layered<'a, T> {
    Stated(&'a T),
    Overridden(Box<T>),
}

impl<T> Deref for Layered<'_, T> {
    type Target = T;

    fn deref(&self) -> &T {
        match self {
            Self::Stated(value) => value,
            Self::Overridden(value) => value,
        }
    }
}

impl<'a> Plan<'a> {
    pub(crate) fn new(engine: &'a Shared, mut route: Route<'a>, overrides: &'a Overrides) -> Self {
        let contract = route.contract;
        route.safety = overrides.safety.unwrap_or(route.safety);
        let limits = overrides.policy.as_ref().map(|layer| Box::new(contract.policy.with(layer)));
        let key = overrides
            .key_retention
            .map(|retention| Box::new(contract.key.clone().retention(retention)));
        Self {
            engine,
            route,
            overrides,
            limits: limits.map_or(Layered::Stated(&contract.policy), Layered::Overridden),
            key: key.map_or(Layered::Stated(&contract.key), Layered::Overridden),
            checking: None,
            is_key_given: false,
            began: None,
            refusal_stop: StopReason::NotTransient,
        }
    }

    /// Whether a key protects the write, or is what it is looked up by.
    pub(crate) fn wants_key(&self) -> bool {
        let is_looked_up_by_key = || {
            self.status_check().is_some_and(|check| check.template().is_ok_and(Template::needs_key))
        };
        self.route.safety == Safety::Key || is_looked_up_by_key()
    }

    /// Where the write can be looked up over HTTP. The guard knows only keyed ones.
    pub(crate) fn status_check(&self) -> Option<&'a StatusCheck> {
        let (check, safety) = (
            self.overrides.status_check.as_deref().or(self.route.status_check)?,
            self.route.safety,
        );
        let applies = if check.kind() == CheckKind::Guard {
            safety == Safety::Key
        } else {
            safety.is_write()
        };
        applies.then_some(check)
    }

    /// Chooses the call's key, and checks it and the first-sent time. Every face starts here.
    ///
    /// `given` is the caller's key. Without one, a key is made if the contract wants one and the
    /// request `has_room` for it.
    pub(crate) fn prepare_key(&mut self, given: Option<Key>, has_room: bool) -> Identity {
        self.is_key_given = given.is_some();
        let mut identity = Identity { key: given, ..Identity::default() };
        // A new key would make a write that is taken up look like a new one.
        let is_taken_up = self.overrides.first_sent.is_some();
        if !self.is_key_given && has_room && self.wants_key() && !is_taken_up {
            identity.key = ids::new_key(self.key.longest());
            identity.made_in = Some(self.key.header_name().clone());
        }
        identity.refusal = self.check_key(identity.key.as_ref()).err().map(Into::into);
        identity
    }

    fn check_key(&self, key: Option<&Key>) -> Result<(), String> {
        if self.overrides.first_sent.is_some_and(|time| date::is_future(time, SystemTime::now())) {
            return Err("the first-sent time is in the future".into());
        }
        // A server that cut the key short could take two writes for one. A look-up sends no write.
        let longest = self.key.longest();
        let is_too_long = key.is_some_and(|key| key.bare().len() > longest);
        if is_too_long && self.wants_key() && self.overrides.look_up.is_none() {
            return Err(format!(
                "the key is longer than the {longest} characters that the endpoint takes"
            ));
        }
        Ok(())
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

    /// When a call that began at `began` must end.
    pub(crate) fn deadline(&self, began: Instant) -> Instant {
        let deadline =
            self.overrides.deadline_at.unwrap_or_else(|| later(began, self.limits.deadline));
        self.overrides.no_later_than.map_or(deadline, |at| at.min(deadline))
    }

    pub(crate) fn start<'c>(&'c self, storm: &'c UpstreamState, now: Instant) -> Call<'c> {
        let terms = CallParams {
            safety: self.route.safety,
            key: &self.key,
            not_applied: self.route.not_applied,
            retrying_hop: self.route.upstream.retrying_hop,
            is_key_given: self.is_key_given,
            limits: &self.limits,
        };
        let mut call = Call::new(terms, storm, now, self.deadline(now));
        if let Some(first_sent) = self.overrides.first_sent {
            call.resume(first_sent.elapsed().unwrap_or_default());
        }
        if let Some(checking) = self.checking {
            call.check_with(checking);
        }
        if let Some(look_up) = self.overrides.look_up {
            call.only_look(look_up.cancels);
        }
        call
    }
}
