//! A keyed request: it is read whole, its key is claimed, and only then does it run.

use std::{sync::Arc, time::SystemTime};

use http::{Request, Response, request::Parts};
use stormless_core::{Key, http::wire};

use super::{loss, receive::receive, replay::respond_from_record};
use crate::{
    Body, CallerDeadline, InnerService,
    admission::RunPermit,
    body::InnerBody,
    claims::{ClaimResult, RunResult},
    execution::{Run, keyed_request::KeyedRequest, service::caller_has_given_up},
    record::redirect::{self, Followed},
    refusal::Refusal,
    state::GuardState,
    store::{Claim, Kind, State, Token},
};

pub(super) async fn handle<S: InnerService<B>, B: InnerBody>(
    guard: &Arc<GuardState>,
    inner: S,
    request: Request<B>,
    key: Key,
) -> Result<Response<Body<S::Body>>, Refusal> {
    let (head, body) = request.into_parts();
    let (keyed, body) = read_keyed(guard, &head, &key, body).await?;
    let permit = match guard.limiter.try_acquire() {
        Some(permit) => permit,
        None => {
            // A key that already has a record will not run, so it need not wait in the queue.
            let supervisor = guard.strategy.supervisor();
            let get = || supervisor.store().get(&keyed.id);
            if let Ok(Some(record)) = supervisor.run("look a key up", get).await
                && redirect::followed_by(&keyed.summary, &record).is_none()
            {
                if let Some(first_sent) = loss::first_sent(&head.headers) {
                    let existing = ClaimResult::Existing(record.clone());
                    Box::pin(refuse_if_lost(guard, &keyed, existing, first_sent)).await?;
                }
                return Box::pin(respond_from_record(guard, &keyed, &head.headers, record)).await;
            }
            guard.limiter.acquire(head.extensions.get::<CallerDeadline>().copied()).await?
        }
    };
    // The rest runs in a task of its own. If a caller's hang-up could cancel it between the claim
    // and the record, the key would be left unknown.
    let request = Request::from_parts(head, body);
    let task = guard.tasks.spawn(claim_and_run(guard.clone(), inner, request, keyed, permit));
    task.await.unwrap_or(Err(Refusal::KeyUnknown))
}

/// Reads and fingerprints a keyed request. Nothing is claimed unless all of it arrives.
async fn read_keyed<B: InnerBody>(
    guard: &GuardState,
    head: &Parts,
    key: &Key,
    body: B,
) -> Result<(KeyedRequest, Body<B>), Refusal> {
    let scope = (guard.scope)(head).ok_or(Refusal::ScopeMissing)?;
    if guard.memory.is_overdrawn() {
        return Err(Refusal::Overloaded);
    }
    let (body, memory) = receive(guard, body).await?;
    let data = body.whole_in_pieces().ok_or(Refusal::BodyTooLarge)?;
    Ok((KeyedRequest::new(guard, head, (key, &scope), (data, memory)).await?, body))
}

async fn claim_and_run<S: InnerService<B>, B: InnerBody>(
    guard: Arc<GuardState>,
    inner: S,
    mut request: Request<Body<B>>,
    mut keyed: KeyedRequest,
    permit: RunPermit,
) -> Result<Response<Body<S::Body>>, Refusal> {
    if caller_has_given_up(&request) {
        return Err(Refusal::CallerGone);
    }
    let mut claimed = claim(&guard, &keyed, None).await?;
    if let ClaimResult::Existing(record) = &claimed
        && let Some((followed, redirects)) = redirect::followed_by(&keyed.summary, record)
    {
        keyed.summary.redirects = redirects;
        claimed = claim(&guard, &keyed, Some(followed)).await?;
    }
    if let Some(first_sent) = loss::first_sent(request.headers()) {
        // A service that passed it on to a proxy of its own would resume a write that it never sent.
        request.headers_mut().remove(wire::FIRST_SENT);
        claimed = Box::pin(refuse_if_lost(&guard, &keyed, claimed, first_sent)).await?;
    }
    match claimed {
        ClaimResult::Acquired(active) => {
            Ok(Run { guard, keyed: Some(keyed), active, permit }.complete(inner, request).await)
        }
        ClaimResult::Existing(record) => {
            let head = request.into_parts().0;
            drop(permit);
            Box::pin(respond_from_record(&guard, &keyed, &head.headers, record)).await
        }
        ClaimResult::Busy => Err(Refusal::KeyInUse),
    }
}

/// Refuses a resend whose key seems never to have run, if the store may have lost that run.
async fn refuse_if_lost(
    guard: &GuardState,
    keyed: &KeyedRequest,
    claimed: ClaimResult,
    first_sent: SystemTime,
) -> Result<ClaimResult, Refusal> {
    match &claimed {
        ClaimResult::Acquired(_) => {}
        ClaimResult::Existing(record) if record.state == State::Cancelled => {}
        _ => return Ok(claimed),
    }
    let (result, refusal) = match loss::may_have_lost(guard, Some(first_sent)).await {
        Ok(false) => return Ok(claimed),
        Ok(true) => {
            keyed.log_unknown("a caller resent a write that the key store may have lost");
            // The claim stays, so that an operator sees it and no other copy runs.
            (RunResult::Abandon, Refusal::KeyUnknown)
        }
        Err(refusal) => (RunResult::Release, refusal),
    };
    if let ClaimResult::Acquired(active) = claimed {
        active.finish(result).await;
    }
    Err(refusal)
}

async fn claim(
    guard: &Arc<GuardState>,
    keyed: &KeyedRequest,
    followed: Option<Followed>,
) -> Result<ClaimResult, Refusal> {
    let token = Token::random().ok_or(Refusal::StoreUnavailable)?;
    let claim = Claim::running(keyed.id, token, keyed.summary.encode(), guard.settings.lease);
    guard.strategy.claim(&guard.claim_context, claim, followed).await.map_err(|error| {
        // In a store that cannot replace a record, the key stays with its first request.
        if error.kind() == Kind::Unsupported {
            Refusal::KeyReused
        } else {
            Refusal::StoreUnavailable
        }
    })
}
