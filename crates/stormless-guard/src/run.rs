//! Runs the service, and settles the key by what came of it.

use std::{
    future::poll_fn,
    panic::{AssertUnwindSafe, catch_unwind},
    pin::pin,
    task::Poll,
    time::Duration,
};

use http::{HeaderMap, HeaderValue, Request, Response, StatusCode, header};
use stormless_core::http::wire;
use tokio::time::{Instant, timeout};

use crate::{
    Body, CallerDeadline, InDoubt, NotApplied, RetryingHop,
    admission::{Reserved, Turn},
    answer::Answer,
    body::InnerBody,
    builder::Shared,
    hash::hex,
    hold::{Hold, Settled, Settlement},
    keyed::Keyed,
    layer::InnerService,
    observe,
    observe::TARGET,
    redirect,
    refusal::{Refusal, mark_final, mark_unknown},
    store::Token,
};

/// What came of a run, with the answer that its caller is to get.
enum Ran<R> {
    Answered(Response<Body<R>>),
    NotApplied(Response<Body<R>>),
    Lost(Response<Body<R>>),
}

impl<R> From<Refusal> for Ran<R> {
    fn from(refusal: Refusal) -> Self {
        let response = refusal.into_response();
        if response.extensions().get::<NotApplied>().is_some() {
            Self::NotApplied(response)
        } else {
            Self::Lost(response)
        }
    }
}

/// A request that holds its key, or its transaction.
pub(crate) struct Run<'a> {
    pub guard: &'a Shared,
    pub keyed: Option<&'a Keyed>,
    pub hold: Box<dyn Hold>,
    pub turn: Turn,
}

impl Run<'_> {
    /// Runs the request, and returns its answer once the key is settled.
    pub(crate) async fn complete<S: InnerService<B>, B: InnerBody>(
        self,
        inner: S,
        mut request: Request<Body<B>>,
    ) -> Response<Body<S::Body>> {
        let Self { guard, keyed, hold, turn } = self;
        let (settings, started) = (&guard.settings, Instant::now());
        hold.lend(request.extensions_mut());
        let ran = tokio::select! {
            biased;
            ran = contained(settings.run_timeout, capture(guard, &*hold, inner, request)) => ran.unwrap_or_else(Ran::from),
            never = hold.keep_alive() => match never {},
        };
        observe::ran(started.elapsed());
        drop(turn);

        let mut is_answer_doubtful = false;
        let (settlement, mut response) = match ran {
            Ran::Answered(response) => {
                let (mut head, body) = response.into_parts();
                if head.status.as_u16() >= 500 {
                    mark_final(&mut head.headers);
                }
                let mut answer = Answer::new(&head, body.whole(), &settings.key_header);
                if let Some(keyed) = keyed {
                    answer.follow_up =
                        redirect::next_fingerprint(guard, keyed, head.status, &head.headers).await;
                }
                // A redirect needs nobody's attention while its follow-up is on the way.
                is_answer_doubtful = answer.leaves_key_unknown() && answer.follow_up.is_none();
                (Settlement::Keep(answer.encode()), Response::from_parts(head, body))
            }
            Ran::NotApplied(response) => (Settlement::Release, response),
            Ran::Lost(response) => (Settlement::Abandon, response),
        };
        let settled = hold.settle(settlement).await;
        observe::request(match settled {
            Settled::Kept if is_answer_doubtful => "unknown",
            Settled::Kept => "ran",
            Settled::Released => "released",
            Settled::Unknown => "unknown",
            Settled::Uncertain => Refusal::CommitUncertain.code(),
        });
        match settled {
            Settled::Kept => {
                if let Some(keyed) = keyed.filter(|_| is_answer_doubtful) {
                    let status = response.status().as_u16();
                    let what = format!(
                        "the service answered {status}, which does not say whether it wrote, so the key is unknown"
                    );
                    log_unknown(keyed, &what);
                }
            }
            // What was rolled back must not pass for a success.
            Settled::Released
                if response.status().as_u16() < 400
                    && response.extensions().get::<NotApplied>().is_none() =>
            {
                return Refusal::RolledBack.into_response();
            }
            Settled::Released => {
                // A replay that the service relayed from an inner call is none of this key's.
                response.headers_mut().remove(wire::REPLAYED);
                response.extensions_mut().insert(NotApplied);
            }
            Settled::Unknown => {
                keyed.inspect(|keyed| log_unknown(keyed, "a run broke off, so its key is unknown"));
                if response.status().as_u16() < 400 {
                    response = Refusal::RunFailed.into_response();
                }
                response.extensions_mut().remove::<NotApplied>();
                mark_unknown(response.headers_mut());
            }
            Settled::Uncertain => return Refusal::CommitUncertain.into_response(),
        }
        response
    }
}

/// Calls the service, and reads as much of its answer as can be stored.
async fn capture<S: InnerService<B>, B: InnerBody>(
    guard: &Shared,
    hold: &dyn Hold,
    inner: S,
    mut request: Request<Body<B>>,
) -> Result<Ran<S::Body>, Refusal> {
    // The service gets an id of the guard's own to echo, whether or not the caller sent one.
    let attempt_id = Token::random().and_then(|id| HeaderValue::try_from(hex(id.as_bytes())).ok());
    let headers = request.headers_mut();
    headers.remove(wire::ATTEMPT_ID);
    headers.extend(attempt_id.clone().map(|id| (wire::ATTEMPT_ID, id)));
    // A retry may not accept what the first request did, and anyone can read this.
    if headers.contains_key(header::ACCEPT_ENCODING) {
        headers.insert(header::ACCEPT_ENCODING, HeaderValue::from_static("identity"));
    }

    let (mut head, body) = call(inner, request).await?.into_parts();
    let echo = head.headers.remove(wire::NOT_APPLIED);
    if head.extensions.get::<InDoubt>().is_some() {
        return Ok(Ran::Lost(Response::from_parts(head, Body::passed(body))));
    }
    let may_have_copies = guard.settings.retrying_hop.is_some_and(RetryingHop::is_behind);
    let gives_proof = echo.is_some() && echo == attempt_id && head.status.as_u16() >= 400;
    let is_refusal = gives_proof || guard.settings.release_on.contains(&head.status.as_u16());
    // A refusal must be the service's own, and be about the only copy of this run.
    if (is_refusal && !is_relayed(&head.headers) && !may_have_copies) || !hold.keeps(head.status) {
        head.extensions.insert(NotApplied);
    }
    if head.extensions.get::<NotApplied>().is_some() {
        return Ok(Ran::NotApplied(Response::from_parts(head, Body::passed(body))));
    }
    if may_have_copies && !shows_a_write(head.status) {
        mark_unknown(&mut head.headers);
    }
    let mut memory = Reserved::default();
    let count = |bytes| {
        guard.memory.overdraw(&mut memory, bytes);
        true
    };
    let body = Body::read(body, guard.settings.max_stored_body, count)
        .await
        .map_err(|_| Refusal::RunFailed)?;
    Ok(Ran::Answered(Response::from_parts(head, body.joined().counted(memory))))
}

/// Whether an answer holds whatever became of other copies of its request.
fn shows_a_write(status: StatusCode) -> bool {
    status.is_informational() || status.is_success() || status == StatusCode::SEE_OTHER
}

/// An outcome comes from a stormless proxy or guard that the service has called. That answer speaks
/// only of the inner call, even if it is a 429, or echoes an id that the service handed on.
fn is_relayed(headers: &HeaderMap) -> bool {
    headers.contains_key(wire::OUTCOME)
}

/// Runs a request that holds neither a key nor a transaction.
pub(crate) async fn unguarded<S: InnerService<B>, B: InnerBody>(
    guard: &Shared,
    inner: S,
    request: Request<Body<B>>,
    _turn: Turn,
) -> Response<Body<S::Body>> {
    observe::request("passed");
    // With no key to hold them back, the copies from a hop on either side all run.
    let may_have_copies =
        guard.settings.retrying_hop.is_some() && !request.method().is_idempotent();
    match contained(guard.settings.run_timeout, call(inner, request)).await {
        Ok(mut response) => {
            if is_relayed(response.headers()) {
                response.headers_mut().remove(wire::NOT_APPLIED);
            }
            let is_unsent = response.extensions().get::<NotApplied>().is_some();
            if may_have_copies && !is_unsent && !shows_a_write(response.status()) {
                mark_unknown(response.headers_mut());
            }
            response.map(Body::passed)
        }
        Err(refusal) => refusal.into_response(),
    }
}

async fn call<S: InnerService<B>, B: InnerBody>(
    mut inner: S,
    mut request: Request<Body<B>>,
) -> Result<Response<S::Body>, Refusal> {
    poll_fn(|cx| inner.poll_ready(cx).map_err(|_| Refusal::ServiceUnready)).await?;
    if is_too_late(&request) {
        return Err(Refusal::CallerGone);
    }
    if let Some(left) = request.extensions().get().map(CallerDeadline::remaining) {
        wire::set_timeout(request.headers_mut(), left);
    }
    inner.call(request).await.map_err(|_| Refusal::RunFailed)
}

/// Runs the service's code under a time limit, and survives its panics.
async fn contained<T>(
    limit: Duration,
    work: impl Future<Output = Result<T, Refusal>>,
) -> Result<T, Refusal> {
    let mut work = pin!(work);
    let caught = poll_fn(|cx| {
        catch_unwind(AssertUnwindSafe(|| work.as_mut().poll(cx)))
            .unwrap_or(Poll::Ready(Err(Refusal::RunFailed)))
    });
    timeout(limit, caught).await.unwrap_or(Err(Refusal::RunTimeout))
}

pub(crate) fn is_too_late<B>(request: &Request<B>) -> bool {
    request.extensions().get().map(CallerDeadline::remaining).is_some_and(|left| left.is_zero())
}

pub(crate) fn log_unknown(keyed: &Keyed, what: &str) {
    let summary = &keyed.summary;
    tracing::error!(target: TARGET, id = %keyed.id, method = summary.method, correlation_id = summary.correlation_id, "{what}");
}
