//! A request's way through the guard, up to its run.

use std::sync::Arc;

use http::{HeaderValue, Request, Response, request::Parts};
use stormless_core::{Key, time::FOREVER, wire};
use tokio::time::{Instant, timeout};

use crate::{
    Body, CallerDeadline, NotApplied,
    admission::{Reserved, Turn},
    answer::{Answer, Summary},
    body::{InnerBody, Unread},
    builder::Shared,
    fingerprint::Subject,
    hold::{Claimed, timed},
    key,
    layer::InnerService,
    observe::{self, TARGET},
    refusal::Refusal,
    run::{self, Run},
    status,
    store::{Claim, KeyId, Record, State, Token},
};

/// A larger body is hashed off the runtime's threads.
const INLINE_HASH_LIMIT: usize = 64 << 10;

type Handled<R> = Result<Response<Body<R>>, Refusal>;

/// A keyed request, once its body has been read.
pub(crate) struct Keyed {
    pub id: KeyId,
    pub summary: Summary,
    key_line: HeaderValue,
    _memory: Reserved,
}

pub(crate) async fn handle<S: InnerService<B>, B: InnerBody>(
    guard: Arc<Shared>,
    inner: S,
    mut request: Request<B>,
) -> Response<Body<S::Body>> {
    guard.start_purging();
    let attempt_id = request.headers().get(wire::ATTEMPT_ID).cloned();
    if let Some(limit) = wire::caller_timeout(request.headers()) {
        request.extensions_mut().insert(CallerDeadline(Instant::now() + limit.min(FOREVER)));
    }
    let mut response =
        route(&guard, inner, request).await.unwrap_or_else(|refusal| refuse(&guard, refusal));
    if let Some((NotApplied, id)) = response.extensions_mut().remove().zip(attempt_id) {
        response.headers_mut().insert(wire::NOT_APPLIED, id);
        // Lets a guard further out tell this proof from its own service's, should it be relayed.
        response.headers_mut().entry(wire::OUTCOME).or_insert(HeaderValue::from_static("failed"));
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
            if let Ok(Some(record)) = timed("look up", guard.keeper.store().get(&keyed.id)).await {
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
    let settings = &guard.settings;
    let scope = (guard.scope)(head).ok_or(Refusal::ScopeMissing)?;
    guard.memory.check()?;
    let (body, memory) = receive(guard, body).await?;
    let (subject, data) = (Subject::of(head), body.whole().ok_or(Refusal::BodyTooLarge)?.0.clone());
    let (fingerprint, memory) = if data.len() <= INLINE_HASH_LIMIT {
        (subject.fingerprint(&data), memory)
    } else {
        // Both stay taken until the hash is done, even if the caller leaves.
        let place = guard.hashers.clone().acquire_owned().await;
        let hash = move || {
            let _place = place;
            (subject.fingerprint(&data), memory)
        };
        tokio::task::spawn_blocking(hash).await.map_err(|_| Refusal::Overloaded)?
    };
    let keyed = Keyed {
        id: scope.id_of(key),
        summary: Summary::new(head, key, &scope, fingerprint),
        key_line: head.headers.get(&settings.key_header).unwrap_or(key.header_value()).clone(),
        _memory: memory,
    };
    Ok((keyed, body))
}

async fn claim_and_run<S: InnerService<B>, B: InnerBody>(
    guard: Arc<Shared>,
    inner: S,
    request: Request<Body<B>>,
    keyed: Keyed,
    turn: Turn,
) -> Handled<S::Body> {
    if run::is_too_late(&request) {
        return Err(Refusal::CallerGone);
    }
    let token = Token::random().ok_or(Refusal::StoreUnavailable)?;
    let claim = Claim::running(keyed.id, token, keyed.summary.encode(), guard.settings.lease);
    match guard.keeper.claim(&guard, claim).await.map_err(|_| Refusal::StoreUnavailable)? {
        Claimed::Ours(hold) => Ok(Run { guard: &guard, keyed: Some(&keyed), hold, turn }
            .complete(inner, request)
            .await),
        Claimed::Taken(record) => answer_from(&guard, &keyed, record),
        Claimed::Busy => Err(Refusal::KeyInUse),
    }
}

/// The answer to a request whose key has a record. Nothing about that record shows unless the
/// request is the same one.
fn answer_from<R>(guard: &Shared, keyed: &Keyed, record: Record) -> Handled<R> {
    let damaged = || {
        tracing::error!(target: TARGET, id = %keyed.id, "a key's record cannot be read");
        Refusal::RecordDamaged
    };
    // A cancellation has never seen the request.
    if record.state != State::Cancelled
        && !Summary::decode(&record.request).ok_or_else(damaged)?.is_same_request(&keyed.summary)
    {
        return Err(Refusal::KeyReused);
    }
    match record.state {
        State::Running => Err(Refusal::KeyInUse),
        State::Cancelled => Err(Refusal::KeyCancelled),
        State::Unknown => {
            run::log_unknown(keyed, "a caller retried a key whose first run's fate is unknown");
            Err(Refusal::KeyUnknown)
        }
        State::Done(answer) => {
            guard.memory.check()?;
            let mut memory = Reserved::default();
            guard.memory.overdraw(&mut memory, answer.len());
            let answer = Answer::decode(answer).ok_or_else(damaged)?;
            observe::request("replayed");
            let replay = answer.replay(&guard.settings.key_header, &keyed.key_line);
            Ok(replay.map(|body| body.counted(memory)))
        }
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
