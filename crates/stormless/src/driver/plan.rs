//! The rules for one call: its contract, with the caller's overrides applied.

use std::{
    sync::Arc,
    time::{Instant, SystemTime},
};

use stormless_core::{
    __private::{KeyInternals, KeyTermsInternals, StatusCheckInternals},
    KeyTerms,
    call::{AttemptPermit, Call, CallParams},
    config::{
        CheckKind, Template,
        policy::{ResolvedPolicy, StatusSet},
        rule::Rules,
    },
    control::UpstreamState,
    http::date,
    routing::{Contract, ResolvedUpstream, Route},
    time::later,
};

use crate::{
    Key, Overrides, Safety, StatusCheck, StopReason, ids, overrides::NO_OVERRIDES, report::Identity,
};

/// The rules for one call. It borrows nothing, so it stays valid when the configuration is reloaded.
pub(crate) struct Plan {
    pub upstream: Arc<ResolvedUpstream>,
    /// The endpoint's contract, or a copy of it with the caller's overrides.
    pub contract: Arc<Contract>,
    /// The safety in force. It is stricter than the contract's if the path is ambiguous, or if the
    /// key will not reach the server.
    pub safety: Safety,
    /// The statuses that prove that nothing changed.
    pub not_applied: StatusSet,
    /// Whether the claims of the contract's response rules count.
    pub trusts_rules: bool,
    /// When the caller's overrides end the call, whatever its policy says.
    pub own_limit: Option<Instant>,
    /// Whether a hop on the way may send one attempt more than once.
    pub retrying_hop: bool,
    /// How the write is looked up, if the adapter can do that.
    pub check_kind: Option<CheckKind>,
    /// When the call began, if it has already waited for its body.
    pub began: Option<Instant>,
    /// The stop reason, if the request is refused before its first attempt.
    pub refusal_stop: StopReason,
    overrides: Option<Box<Overrides>>,
    /// The contract's status check is not used for an ambiguous path.
    may_use_status_check: bool,
    /// Whether the caller chose the key.
    is_key_given: bool,
}

impl Plan {
    #[inline]
    pub(crate) fn new(route: Route<'_>, overrides: Option<Box<Overrides>>) -> Self {
        let mut plan = Self {
            upstream: route.upstream.clone(),
            contract: route.contract.clone(),
            safety: route.safety,
            not_applied: route.not_applied,
            trusts_rules: route.trusts_rules,
            own_limit: None,
            retrying_hop: route.upstream.retrying_hop,
            check_kind: None,
            began: None,
            refusal_stop: StopReason::NotTransient,
            overrides: None,
            may_use_status_check: route.status_check.is_some(),
            is_key_given: false,
        };
        if let Some(overrides) = overrides {
            plan.apply(overrides);
        }
        plan
    }

    fn apply(&mut self, overrides: Box<Overrides>) {
        self.safety = overrides.safety.unwrap_or(self.safety);
        self.own_limit = overrides.deadline_at.into_iter().chain(overrides.no_later_than).min();
        // The contract is shared with the configuration, so the first change copies it.
        if let Some(layer) = &overrides.policy {
            let contract = Arc::make_mut(&mut self.contract);
            contract.policy = contract.policy.with(layer);
        }
        if let Some(retention) = overrides.key_retention {
            let contract = Arc::make_mut(&mut self.contract);
            contract.key = contract.key.clone().retention(retention);
        }
        if let Some(check) = overrides.status_check.as_deref() {
            Arc::make_mut(&mut self.contract).status_check = Some(check.clone());
            self.may_use_status_check = true;
        }
        self.overrides = Some(overrides);
    }

    #[inline]
    pub(crate) fn overrides(&self) -> &Overrides {
        self.overrides.as_deref().unwrap_or_else(|| &NO_OVERRIDES)
    }

    /// Only the overrides that are read when the call starts can still be changed.
    pub(crate) fn overrides_mut(&mut self) -> &mut Overrides {
        self.overrides.get_or_insert_default()
    }

    pub(crate) fn is_key_given(&self) -> bool {
        self.is_key_given
    }

    pub(crate) fn has_overrides(&self) -> bool {
        self.overrides.is_some()
    }

    #[inline]
    pub(crate) fn policy(&self) -> &ResolvedPolicy {
        &self.contract.policy
    }

    #[inline]
    pub(crate) fn key_terms(&self) -> &KeyTerms {
        &self.contract.key
    }

    #[inline]
    pub(crate) fn rules(&self) -> Rules<'_> {
        Rules { list: &self.contract.rules, are_trusted: self.trusts_rules }
    }

    /// Whether a key protects the write, or is what it is looked up by.
    #[inline]
    pub(crate) fn wants_key(&self) -> bool {
        self.safety == Safety::Key
            || self.status_check().is_some_and(|it| it.template().is_ok_and(Template::needs_key))
    }

    /// Where the write can be looked up over HTTP.
    #[inline]
    pub(crate) fn status_check(&self) -> Option<&StatusCheck> {
        let check = self.contract.status_check.as_ref()?;
        let covers_call = match check.kind() {
            // The guard knows a write only by its key.
            CheckKind::Guard => self.safety == Safety::Key,
            CheckKind::Status { .. } => self.safety.is_write(),
        };
        (self.may_use_status_check && covers_call).then_some(check)
    }

    /// Chooses the call's key, and checks it and the first-sent time. Every adapter starts here.
    ///
    /// `given` is the caller's key. Without one, a key is generated if the contract wants one and
    /// the request `has_room` for it.
    pub(crate) fn prepare_key(&mut self, given: Option<Key>, has_room: bool) -> Identity {
        self.is_key_given = given.is_some();
        let mut identity = Identity { key: given, ..Identity::default() };
        // A new key would make a resumed write look like a new one, and it could run twice.
        let is_resumed = self.overrides().first_sent.is_some();
        if !self.is_key_given && has_room && self.wants_key() && !is_resumed {
            let longest = self.key_terms().longest();
            identity.key = match &self.overrides().key_seed {
                Some(seed) => ids::key_from(seed.0, longest),
                None => ids::new_key(longest),
            };
            identity.generated_in = Some(self.key_terms().header_name().clone());
        }
        identity.refusal = self.check_key(identity.key.as_ref()).err().map(Into::into);
        identity
    }

    fn check_key(&self, key: Option<&Key>) -> Result<(), String> {
        let overrides = self.overrides();
        if overrides.first_sent.is_some_and(|time| date::is_future(time, SystemTime::now())) {
            return Err("the first-sent time is in the future".into());
        }
        // A server that cut the key short could take two writes for one. A look-up sends no write.
        let longest = self.key_terms().longest();
        let is_too_long = key.is_some_and(|key| key.bare().len() > longest);
        if is_too_long && self.wants_key() && overrides.look_up.is_none() {
            return Err(format!(
                "the key is longer than the {longest} characters that the endpoint takes"
            ));
        }
        Ok(())
    }

    /// Treats a keyed write as unprotected, because its key will not reach the server as it should.
    pub(crate) fn distrust_key(&mut self) {
        if self.safety == Safety::Key {
            self.safety = Safety::Never;
        }
    }

    /// When a call that began at `began` must end.
    pub(crate) fn deadline(&self, began: Instant) -> Instant {
        let Overrides { deadline_at, no_later_than, .. } = self.overrides();
        let deadline = deadline_at.unwrap_or_else(|| later(began, self.policy().deadline));
        no_later_than.map_or(deadline, |at| at.min(deadline))
    }

    #[inline]
    pub(crate) fn params(&self) -> CallParams<'_> {
        CallParams {
            safety: self.safety,
            key: self.key_terms(),
            not_applied: self.not_applied,
            retrying_hop: self.retrying_hop,
            is_key_given: self.is_key_given,
            policy: self.policy(),
        }
    }

    /// The permit for a first attempt at `now`, if the call can do without its state machine until
    /// that attempt fails.
    #[inline]
    pub(crate) fn first_permit(
        &self,
        upstream: &UpstreamState,
        now: Instant,
    ) -> Option<AttemptPermit<'static>> {
        if self.check_kind.is_some() || self.began.is_some() {
            return None;
        }
        let time_left = match &self.overrides {
            None => self.policy().deadline,
            Some(overrides) if overrides.first_sent.is_some() => return None,
            Some(_) => self.deadline(now).saturating_duration_since(now),
        };
        AttemptPermit::first(self.policy(), upstream, now, time_left)
    }

    /// The state machine for a call that starts at `now`.
    pub(crate) fn start<'a>(&'a self, upstream: &'a UpstreamState, now: Instant) -> Call<'a> {
        let mut call = Call::new(self.params(), upstream, now, self.deadline(now));
        if let Some(first_sent) = self.overrides().first_sent {
            call.resume(first_sent.elapsed().unwrap_or_default());
        }
        if let Some(kind) = self.check_kind {
            call.check_with(kind);
        }
        if let Some(known) = &self.overrides().known {
            call.continue_with(known);
        }
        if let Some(look_up) = self.overrides().look_up {
            call.only_look_up(look_up.cancels);
        }
        call
    }
}
