//! Makes attempts and status checks by calling the user's closures.

use std::{
    marker::PhantomData,
    time::{Duration, Instant},
};

use http::Method;
use stormless_core::{
    call::{AttemptPermit, Call, CheckPermit, CheckResult, Found},
    routing::Route,
};

use super::attempt::{Attempt, CheckAnswer};
use crate::{
    Fault, Key, Signal, StopReason,
    driver::{
        adapter::{Adapter, AttemptResult, CheckResponse},
        clock::{Clock, timeout_at},
        plan::Plan,
    },
    engine::shared::Shared,
    observe::names::Names,
};

/// The user's `closures`, as an adapter.
///
/// They are called through function pointers, so that the impl below needs no `FnMut` bounds. When
/// the compiler checks that a future is `Send`, it forgets which lifetimes are equal, and could not
/// prove such bounds. A call could then not be spawned.
pub(super) struct ClosureAdapter<'a, 'p, C, U, F: Future, G: Future> {
    pub engine: &'a Shared,
    pub route: Route<'a>,
    /// What tells this endpoint from others that have no contract.
    pub unlisted: Option<(&'a Method, &'a str)>,
    pub plan: &'p Plan,
    pub key: Option<Key>,
    pub closures: U,
    pub attempt: fn(&mut U, Attempt<'a>) -> F,
    pub classify: fn(&mut U, &F::Output, &Attempt<'a>) -> Signal,
    pub check: fn(&mut U, Attempt<'a>) -> G,
    pub confirm: fn(G::Output) -> CheckAnswer<F::Output>,
    pub clock: PhantomData<C>,
}

impl<'a, C, U, F: Future, G: Future> ClosureAdapter<'a, '_, C, U, F, G> {
    fn describe(&self, number: u32, time_limit: Duration) -> Attempt<'a> {
        let route = self.route;
        Attempt {
            number,
            time_limit,
            key: self.key.clone(),
            hooks: &self.engine.hooks,
            names: Names::of(route.upstream, route.contract),
            dialect: &route.upstream.dialect,
        }
    }
}

impl<C: Clock, U, F: Future, G: Future> Adapter for ClosureAdapter<'_, '_, C, U, F, G> {
    type Clock = C;
    type Response = F::Output;

    async fn attempt(
        &mut self,
        permit: &AttemptPermit<'_>,
        now: Instant,
        _: &Call<'_>,
        slot: &mut Option<F::Output>,
    ) -> Result<AttemptResult, StopReason> {
        let given = self.describe(permit.number, permit.until - now);
        let last =
            timeout_at(permit.until, (self.attempt)(&mut self.closures, given.clone())).await;
        let signal = match &last {
            Some(result) => (self.classify)(&mut self.closures, result, &given),
            None => Signal::from_fault(Fault::Timeout),
        };
        let has_response = last.is_some();
        if has_response {
            *slot = last;
        }
        Ok(AttemptResult {
            signal,
            status: signal.status(),
            has_response,
            error: None,
            cause: None,
        })
    }

    async fn check(&mut self, permit: &CheckPermit<'_>, now: Instant) -> CheckResponse<F::Output> {
        let given = self.describe(permit.number, permit.until - now);
        let answer = timeout_at(permit.until, (self.check)(&mut self.closures, given)).await;
        match answer.map(self.confirm) {
            Some(CheckAnswer::Applied(result)) => CheckResponse {
                confirmation: Some(Box::new(result)),
                ..CheckResult::from(Found::Applied).into()
            },
            Some(CheckAnswer::Absent) => CheckResult::from(Found::Absent).into(),
            Some(CheckAnswer::RetryAfter(wait)) => {
                CheckResult::nothing(&Signal::from_fault(Fault::Other).retry_after(wait)).into()
            }
            Some(CheckAnswer::Nothing) | None => CheckResult::from(Found::Nothing).into(),
        }
    }

    fn pause_scope(&self, with_endpoint: bool) -> u64 {
        self.plan.pause_scope(
            &self.engine.hasher,
            with_endpoint,
            self.unlisted,
            &Default::default(),
        )
    }
}
