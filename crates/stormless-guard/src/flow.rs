//! A request's way through the guard, up to its run.

use std::{sync::Arc, time::SystemTime};

use bytes::Bytes;
use http::{HeaderValue, Request, Response, request::Parts};
use stormless_core::{Key, http::wire, time::FOREVER};
use tokio::time::{Instant, timeout};

use crate::{
    Body, CallerDeadline, NotApplied, RetryingHop,
    admission::{Reserved, Turn},
    answer::{Answer, Summary},
    body::{InnerBody, Unread},
    builder::Shared,
    hold::{Claimed, Settlement},
    key,
    keyed::Keyed,
    layer::InnerService,
    loss, observe,
    observe::TARGET,
    redirect,
    redirect::Followed,
    refusal::Refusal,
    run,
    run::Run,
    status,
    store::{Claim, Kind, Record, State, Token},
};

type Handled<R> = Result<Response<Body<R>>, Refusal>;

pub(crate) async fn handle<S: InnerService<B>, B: InnerBody>(
    guard: Arc<Shared>,
    inner: S,
    mut request: Request<B>,
) -> Response<Body<S::Body>> {
    guard.start_upkeep();
    let attempt_id = request.headers().get(wire::ATTEMPT_ID).cloned();
    let is_read = request.method().is_safe();
    if let Some(limit) = wire::caller_timeout(request.headers()) {
        request.extensions_mut().insert(CallerDeadline(Instant::now() + limit.min(FOREVER)));
    }
    let mut response =
        route(&guard, inner, request).await.unwrap_or_else(|refusal| refuse(&guard, refusal));
    let (hop, is_not_applied) =
        (guard.settings.retrying_hop, response.extensions_mut().remove::<NotApplied>().is_some());
    let headers = response.headers_mut();
    if hop.is_some() {
        // The service's own proof, for a request that was passed on, is about one copy too.
        wire::take(headers, &wire::NOT_APPLIED);
    }
    if is_not_applied && hop.is_some_and(RetryingHop::is_in_front) {
        // Another copy of this attempt may be running at another guard.
        if attempt_id.is_some() || !is_read {
            headers.insert(wire::OUTCOME, HeaderValue::from_static("unknown"));
        }
    } else if let Some(id) = attempt_id.filter(|_| is_not_applied) {
        headers.insert(wire::NOT_APPLIED, id);
        // Lets a guard further out tell this proof from its own service's, should it be relayed.
        headers.entry(wire::OUTCOME).or_insert(HeaderValue::from_static("failed"));
    }
    response
}

fn refuse<R>(guard: &Shared, refusal: Refusal) -> Response<Body<R>> {
    observe::request(refusal.code());
    match (&guard.settings.scope_advice, refusal) {
        (Some(advice), Refusal::ScopeMissing) => {
            refusal.problem().with("detail", advice.as_str()).into_response().map(Body::of_bytes)
        }
        _ => refusal.into_response(),
    }
}

async fn route<S: InnerService<B>, B: InnerBody>(
    guard: &Arc<Shared>,
    inner: S,
    request: Request<B>,
) -> Handled<S::Body> {
    if status::segment(request.uri().path()).is_some() {
        let head = request.into_parts().0;
        return status::answer(guard, &head, status::segment(head.uri.path()).unwrap_or_default())
            .await;
    }
    let (settings, deadline) =
        (&guard.settings, request.extensions().get::<CallerDeadline>().copied());
    let is_covered = settings.methods.contains(request.method());
    let key = if is_covered {
        key::read(request.headers(), &settings.key_header).map_err(|_| Refusal::KeyMalformed)?
    } else {
        None
    };
    let Some(key) = key else {
        if is_covered && settings.require_key {
            return Err(Refusal::KeyMissing);
        }
        // A server does not notice a hang-up behind a body that is unread, and a stalled upload
        // would hold its turn. One of unknown length may be a conversation, and is left to stream.
        let (head, body) = request.into_parts();
        let is_read_first = settings.max_in_flight.is_some() && body.size_hint().exact().is_some();
        let (body, _memory) = if is_read_first {
            receive(guard, body).await?
        } else {
            (Body::passed(body), Reserved::default())
        };
        let turn = guard.turns.wait(deadline).await?;
        return pass_on(guard, inner, Request::from_parts(head, body), turn, is_covered).await;
    };

    let (head, body) = request.into_parts();
    let (keyed, body) = take_in(guard, &head, &key, body).await?;
    let turn = match guard.turns.take() {
        Some(turn) => turn,
        None => {
            // A key that is already taken needs no turn.
            let supervisor = guard.keeper.supervisor();
            let look = || supervisor.store().get(&keyed.id);
            if let Ok(Some(record)) = supervisor.run("look a key up", look).await
                && redirect::followed_by(&keyed.summary, &record).is_none()
            {
                if let Some(first_sent) = loss::first_sent(&head.headers) {
                    unless_lost(guard, &keyed, Claimed::Taken(record.clone()), first_sent).await?;
                }
                return answer_from(guard, &keyed, record);
            }
            guard.turns.wait(deadline).await?
        }
    };
    // From the claim to the record, nothing may depend on the caller still being there.
    let task = guard.spawn(claim_and_run(
        guard.clone(),
        inner,
        Request::from_parts(head, body),
        keyed,
        turn,
    ));
    task.await.unwrap_or(Err(Refusal::KeyUnknown))
}

/// Reads a request's body, unless it is over the limit.
async fn receive<B: InnerBody>(guard: &Shared, body: B) -> Result<(Body<B>, Reserved), Refusal> {
    let mut memory = Reserved::default();
    let read =
        Body::read(body, guard.settings.max_body, |bytes| guard.memory.reserve(&mut memory, bytes));
    match timeout(guard.settings.upload_timeout, read).await {
        Ok(Ok(body)) => Ok((body, memory)),
        Ok(Err(Unread::Broken)) => Err(Refusal::BodyBroken),
        Ok(Err(Unread::NoMemory)) => Err(Refusal::Overloaded),
        Err(_) => Err(Refusal::BodyTooSlow),
    }
}

/// Reads and fingerprints a keyed request. Nothing is claimed unless all of it arrives.
async fn take_in<B: InnerBody>(
    guard: &Shared,
    head: &Parts,
    key: &Key,
    body: B,
) -> Result<(Keyed, Body<B>), Refusal> {
    let scope = (guard.scope)(head).ok_or(Refusal::ScopeMissing)?;
    guard.memory.check()?;
    let (body, memory) = receive(guard, body).await?;
    let data = body.whole_in_pieces().ok_or(Refusal::BodyTooLarge)?;
    Ok((Keyed::new(guard, head, (key, &scope), (data, memory)).await?, body))
}

async fn claim_and_run<S: InnerService<B>, B: InnerBody>(
    guard: Arc<Shared>,
    inner: S,
    mut request: Request<Body<B>>,
    mut keyed: Keyed,
    turn: Turn,
) -> Handled<S::Body> {
    if run::is_too_late(&request) {
        return Err(Refusal::CallerGone);
    }
    let mut claimed = claim(&guard, &keyed, None).await?;
    if let Claimed::Taken(record) = &claimed
        && let Some((followed, redirects)) = redirect::followed_by(&keyed.summary, record)
    {
        keyed.summary.redirects = redirects;
        claimed = claim(&guard, &keyed, Some(followed)).await?;
    }
    if let Some(first_sent) = loss::first_sent(request.headers()) {
        // A service that passed it on to a proxy of its own would take up a write that it never sent.
        request.headers_mut().remove(wire::FIRST_SENT);
        claimed = unless_lost(&guard, &keyed, claimed, first_sent).await?;
    }
    match claimed {
        Claimed::Ours(hold) => Ok(Run { guard: &guard, keyed: Some(&keyed), hold, turn }
            .complete(inner, request)
            .await),
        Claimed::Taken(record) => answer_from(&guard, &keyed, record),
        Claimed::Busy => Err(Refusal::KeyInUse),
    }
}

/// Refuses a resend whose key seems never to have run, if the store may have lost that run.
async fn unless_lost(
    guard: &Shared,
    keyed: &Keyed,
    claimed: Claimed,
    first_sent: SystemTime,
) -> Result<Claimed, Refusal> {
    match &claimed {
        Claimed::Ours(_) => {}
        Claimed::Taken(record) if record.state == State::Cancelled => {}
        _ => return Ok(claimed),
    }
    let (settlement, refusal) = match loss::may_hide(guard, Some(first_sent)).await {
        Ok(false) => return Ok(claimed),
        Ok(true) => {
            run::log_unknown(keyed, "a caller resent a write that the key store may have lost");
            // The claim stays, so that an operator sees it and no other copy runs.
            (Settlement::Abandon, Refusal::KeyUnknown)
        }
        Err(refusal) => (Settlement::Release, refusal),
    };
    if let Claimed::Ours(hold) = claimed {
        hold.settle(settlement).await;
    }
    Err(refusal)
}

async fn claim(
    guard: &Arc<Shared>,
    keyed: &Keyed,
    followed: Option<Followed>,
) -> Result<Claimed, Refusal> {
    let token = Token::random().ok_or(Refusal::StoreUnavailable)?;
    let claim = Claim::running(keyed.id, token, keyed.summary.encode(), guard.settings.lease);
    guard.keeper.claim(guard, claim, followed).await.map_err(|error| {
        // In a store that cannot replace a record, the key stays with its first request.
        if error.kind() == Kind::Unsupported {
            Refusal::KeyReused
        } else {
            Refusal::StoreUnavailable
        }
    })
}

/// The answer to a request whose key has a record. Nothing about that record shows unless the
/// request is the same one.
fn answer_from<R>(guard: &Shared, keyed: &Keyed, record: Record) -> Handled<R> {
    let damaged = || {
        tracing::error!(target: TARGET, id = %keyed.id, "a key's record cannot be read");
        Refusal::RecordDamaged
    };
    let replay = |answer: Bytes| {
        guard.memory.check()?;
        let mut memory = Reserved::default();
        guard.memory.overdraw(&mut memory, answer.len());
        let answer = Answer::decode(answer).ok_or_else(damaged)?;
        observe::request("replayed");
        let replay = answer.replay(&guard.settings.key_header, &keyed.key_line);
        Ok(replay.map(|body| body.counted(memory)))
    };
    // A cancellation has never seen the request.
    if record.state != State::Cancelled {
        let stored = Summary::decode(&record.request).ok_or_else(damaged)?;
        // This comes first, so that another caller cannot learn whether its request matches.
        if stored.binding != keyed.summary.binding {
            return Err(Refusal::OtherCredentials);
        }
        if let Some(earlier) = stored.redirect_of(&keyed.summary.fingerprint) {
            return replay(earlier.answer().ok_or_else(damaged)?);
        }
        // Another copy of this follow-up took the key first, and has given it back since.
        if redirect::followed_by(&keyed.summary, &record).is_some() {
            return Err(Refusal::KeyInUse);
        }
        if stored.fingerprint != keyed.summary.fingerprint {
            return Err(Refusal::KeyReused);
        }
    }
    match record.state {
        State::Running => Err(Refusal::KeyInUse),
        State::Cancelled => Err(Refusal::KeyCancelled),
        State::Unknown => {
            run::log_unknown(keyed, "a caller retried a key whose first run's fate is unknown");
            Err(Refusal::KeyUnknown)
        }
        State::Done(answer) => replay(answer),
    }
}

/// Runs a request that has no key to honour.
async fn pass_on<S: InnerService<B>, B: InnerBody>(
    guard: &Arc<Shared>,
    inner: S,
    request: Request<Body<B>>,
    turn: Turn,
    is_covered: bool,
) -> Handled<S::Body> {
    if run::is_too_late(&request) {
        return Err(Refusal::CallerGone);
    }
    let (owner, holds_turn) = (guard.clone(), turn.is_some());
    let work = async move {
        let hold = if is_covered {
            owner.keeper.without_key(&owner).await.map_err(|_| Refusal::StoreUnavailable)?
        } else {
            None
        };
        Ok(match hold {
            Some(hold) => {
                Run { guard: &owner, keyed: None, hold, turn }.complete(inner, request).await
            }
            None => run::unguarded(&owner, inner, request, turn).await,
        })
    };
    // A service goes on working for a caller who has left. Freeing the turn then would let the
    // service's own queue grow without bound.
    if holds_turn { guard.spawn(work).await.unwrap_or(Err(Refusal::RunFailed)) } else { work.await }
}
