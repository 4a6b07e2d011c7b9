//! A request, made ready once for all of its attempts.

use bytes::Bytes;
use http::{HeaderMap, Method};
use http_body::Body;
use stormless_core::{
    __private::{KeyTermsInternals, StatusCheckInternals},
    config::Template,
    routing::Target,
};

use super::{
    body::ReplayableBody,
    identity::{self, KeyCarriers},
    lookup::Lookup,
};
use crate::{
    BoxError, Overrides, StopReason,
    driver::{
        clock::{Clock, Tokio, timeout_at},
        plan::Plan,
    },
    engine::shared::Shared,
    report::Identity,
};

/// Everything that stays the same from one attempt to the next, apart from the URL, which the
/// client holds in its own type. It borrows nothing.
pub(crate) struct PreparedRequest {
    /// The contract and the policy.
    pub plan: Plan,
    /// The key and the correlation id, or why the request must not be sent.
    pub identity: Identity,
    pub message: Message,
}

/// What is sent.
pub(crate) struct Message {
    pub method: Method,
    /// The caller's headers, with the key and the correlation id.
    pub headers: HeaderMap,
    pub body: ReplayableBody,
    /// Where the write can be looked up, if it has a status check.
    pub lookup: Option<Box<Lookup>>,
    /// Whether it is a write whose client may follow a redirect. A response may then belong to
    /// another request, and proves nothing about the write.
    pub may_be_redirected: bool,
}

/// A request as its adapter received it.
pub(crate) struct CallerRequest<B> {
    pub method: Method,
    pub headers: HeaderMap,
    pub body: Option<B>,
    pub overrides: Option<Box<Overrides>>,
    /// Whether the client may follow a write's redirect by itself.
    pub may_redirect_writes: bool,
}

impl PreparedRequest {
    /// Finds the contract for a request to `target`, and gives the request its key.
    ///
    /// It waits only if the key, or a value for the status check, is in a body that has not arrived
    /// yet. A request that does not fit its contract gets a [refusal](Identity::refusal), with which
    /// its call ends before the first attempt.
    pub(crate) async fn new<B>(
        engine: &Shared,
        target: &Target<'_>,
        request: CallerRequest<B>,
    ) -> Self
    where
        B: Body<Error: Into<BoxError>> + Send + Unpin + 'static,
    {
        let CallerRequest { method, mut headers, body, overrides, may_redirect_writes } = request;
        let mut plan = Plan::new(engine.routes.route(&method, *target), overrides);
        let may_be_redirected = plan.safety.is_write() && may_redirect_writes;
        if may_be_redirected {
            // If the client follows a POST's 303, a 429 may come from the second request, even at
            // the same URL. So no status proves that the POST was not applied.
            plan.not_applied = Default::default();
        }
        let mut body = match body {
            Some(body) => ReplayableBody::new(body, plan.policy().replay_limit, &engine.buffers),
            None => ReplayableBody::Whole(Bytes::new()),
        };

        let (mut whole, mut unreadable) = (None, None);
        if needs_body(&plan) && !body.is_oversized() {
            // Boxed, so that the calls which read no body carry no room for it.
            match Box::pin(read_body(&mut plan, &mut body)).await {
                Ok(bytes) => whole = Some(bytes),
                Err(why) => unreadable = Some(why.into()),
            }
        }
        let carriers = KeyCarriers { headers: &mut headers, body: &mut body, whole: &mut whole };
        let (mut identity, has_key) =
            identity::assign(&mut plan, carriers, engine.sends_own_headers);
        identity.refusal = unreadable.or(identity.refusal);

        let mut lookup = None;
        plan.check_kind = plan.status_check().map(StatusCheckInternals::kind);
        if let Some(check) = plan.status_check() {
            let key = if has_key { identity.key.as_ref() } else { None };
            match Lookup::new(check, &plan, (&method, *target), key, whole.as_ref()) {
                Ok(ready) => lookup = Some(Box::new(ready)),
                Err(problem) => _ = identity.refusal.get_or_insert(problem.into()),
            }
        }
        Self {
            plan,
            identity,
            message: Message { method, headers, body, lookup, may_be_redirected },
        }
    }
}

/// Whether the body holds the key, or a value for the status check.
fn needs_body(plan: &Plan) -> bool {
    (plan.key_terms().pointer().is_some() && plan.wants_key())
        || plan.status_check().is_some_and(|check| check.template().is_ok_and(Template::needs_body))
}

/// Reads the whole body. The time that this takes counts against the call's deadline.
async fn read_body(plan: &mut Plan, body: &mut ReplayableBody) -> Result<Bytes, &'static str> {
    let began = *plan.began.insert(Tokio::now());
    let read = timeout_at(plan.deadline(began), body.read_whole()).await;
    let whole = read.ok_or("the body did not arrive in time")?;
    if body.ran_out_of_buffers() {
        plan.refusal_stop = StopReason::TooManyInFlight;
        return Err("the body must be read before it is sent, and other calls fill max_buffered");
    }
    whole.ok_or("the body must be read before it is sent, and it broke off or is over replay_limit")
}
