//! A request with no key to honour. It is passed to the service, within the in-flight limit.

use std::sync::Arc;

use http::{Request, Response};

use super::receive::receive;
use crate::{
    Body, CallerDeadline, InnerService,
    admission::RunPermit,
    body::InnerBody,
    buffers::Reservation,
    execution::{self, Run, service::caller_has_given_up},
    refusal::Refusal,
    state::GuardState,
};

/// `is_covered` says whether the request's method is one whose keys are honoured.
pub(super) async fn handle<S: InnerService<B>, B: InnerBody>(
    guard: &Arc<GuardState>,
    inner: S,
    request: Request<B>,
    is_covered: bool,
) -> Result<Response<Body<S::Body>>, Refusal> {
    let (head, body) = request.into_parts();
    // The body is read before queueing. A server does not notice a hang-up behind an unread body,
    // and a stalled upload would hold a permit. A body of unknown length may be a two-way stream,
    // so it is left unread.
    let is_read_first =
        guard.settings.max_in_flight.is_some() && body.size_hint().exact().is_some();
    let (body, _memory) = if is_read_first {
        receive(guard, body).await?
    } else {
        (Body::passed(body), Reservation::default())
    };
    let permit = guard.limiter.acquire(head.extensions.get::<CallerDeadline>().copied()).await?;
    pass_through(guard, inner, Request::from_parts(head, body), permit, is_covered).await
}

async fn pass_through<S: InnerService<B>, B: InnerBody>(
    guard: &Arc<GuardState>,
    inner: S,
    request: Request<Body<B>>,
    permit: RunPermit,
    is_covered: bool,
) -> Result<Response<Body<S::Body>>, Refusal> {
    if caller_has_given_up(&request) {
        return Err(Refusal::CallerGone);
    }
    let (owner, holds_permit) = (guard.clone(), permit.is_some());
    let work = async move {
        let active = if is_covered {
            owner
                .strategy
                .without_key(&owner.claim_context)
                .await
                .map_err(|_| Refusal::StoreUnavailable)?
        } else {
            None
        };
        Ok(match active {
            Some(active) => {
                Box::pin(Run { guard: owner, keyed: None, active, permit }.complete(inner, request))
                    .await
            }
            None => execution::unguarded(&owner, inner, request, permit).await,
        })
    };
    // A service goes on working for a caller who has left. Freeing the permit then would let the
    // service's own queue grow without bound.
    if holds_permit {
        guard.tasks.spawn(work).await.unwrap_or(Err(Refusal::RunFailed))
    } else {
        work.await
    }
}
