//! One attempt over HTTP, for every face that speaks it.

mod identity;

use std::{
    pin::pin,
    time::{Instant, SystemTime},
};

use http::{HeaderMap, Response, StatusCode};
use http_body::Body;
use stormless_core::{
    call::{Call, Turn},
    signal,
    storm::Storm,
    time::later,
    wire,
};

use crate::{
    BoxError, Fault, Probe, RequestBody, ResponseBody, Signal, TransportError,
    body::Replay,
    clock::{Clock, Tokio, within},
    drive::{Ended, Face, Plan, Tried, drive},
    ids,
    report::Identity,
};

/// The most of a discarded response that is read to keep its connection.
const DRAIN_LIMIT: u64 = 256 << 10;

/// The client below a face. It holds the parts of the request that the engine leaves alone.
pub(crate) trait Client {
    type Body: Body<Error: Into<BoxError>> + Unpin;

    /// Waits until `send` may be called. Nothing is sent.
    async fn ready(&mut self) -> Result<(), BoxError>;

    async fn send(
        &mut self,
        headers: HeaderMap,
        body: RequestBody,
        probe: &Probe,
    ) -> Result<Response<Self::Body>, Failure>;
}

/// Why an attempt brought no response.
pub(crate) struct Failure {
    pub error: TransportError,
    pub cause: Option<BoxError>,
}

impl From<TransportError> for Failure {
    fn from(error: TransportError) -> Self {
        Self { error, cause: None }
    }
}

type Reply<C> = Response<ResponseBody<<C as Client>::Body>>;

/// A request, apart from what its client holds.
pub(crate) struct Message<B> {
    pub headers: HeaderMap,
    pub body: B,
    /// A final response of known length up to this is read inside the attempt.
    pub buffer_limit: u64,
}

/// Makes a call over `client`.
pub(crate) async fn call<C, B>(
    mut plan: Plan<'_>,
    storm: &Storm,
    client: C,
    message: Message<B>,
) -> Ended<Reply<C>>
where
    C: Client,
    B: Body<Error: Into<BoxError>> + Send + Unpin + 'static,
{
    let Message { mut headers, body, buffer_limit } = message;
    let identity = identity::settle(&mut plan, &mut headers);
    let body = Replay::new(body, plan.limits.replay_limit);
    let mut exchange =
        Exchange { plan: &plan, client, headers, body, buffer_limit, identity, after_fault: false };
    drive(&plan, storm, &mut exchange).await
}

struct Exchange<'a, C> {
    plan: &'a Plan<'a>,
    client: C,
    headers: HeaderMap,
    body: Replay,
    buffer_limit: u64,
    identity: Identity,
    after_fault: bool,
}

impl<C: Client> Face for Exchange<'_, C> {
    type Clock = Tokio;
    type Reply = Reply<C>;

    async fn attempt(&mut self, turn: Turn, _now: Instant, call: &Call<'_>) -> Tried<Reply<C>> {
        let now = match self.prepare(turn).await {
            Ok(now) => now,
            Err(failure) => return failure.into_tried(Signal::not_applied),
        };
        let is_write = self.plan.route.safety.is_write();
        let mut headers = self.headers.clone();
        wire::set_timeout(&mut headers, turn.until - now);
        // An id that the caller passed on belongs to another request, and so does its proof.
        let attempt_id = is_write.then(ids::new_id);
        match &attempt_id {
            Some(id) => headers.insert(wire::ATTEMPT_ID, id.clone()),
            None => headers.remove(wire::ATTEMPT_ID),
        };

        let probe = Probe::new(is_write, self.after_fault, self.plan.limits.idle_timeout);
        let connect_by = later(now, self.plan.limits.connect_timeout);
        let sent = self.client.send(headers, self.body.reader(), &probe);
        let response = match in_time(sent, &probe, connect_by, turn.until).await {
            Ok(response) => response,
            Err(failure) => {
                self.after_fault = true;
                let unsent = probe.revoke();
                return self
                    .blame_body(failure)
                    .into_tried(|signal| if unsent { signal.not_applied() } else { signal });
            }
        };
        self.after_fault = false;

        let (head, body) = response.into_parts();
        let signal =
            signal::read_head(head.status, &head.headers, attempt_id.as_ref(), SystemTime::now);
        let mut body = ResponseBody::new(body, self.plan.limits.idle_timeout);
        // A response that may be discarded is not waited for: its head says enough.
        let is_small =
            body.size_hint().exact().is_some_and(|size| (1..=self.buffer_limit).contains(&size));
        if is_small && call.is_final(&signal) {
            let read = within(turn.until, body.read_ahead(u64::MAX)).await;
            if let Err(error) = read.unwrap_or_else(|| Err(TransportError::new(Fault::Timeout))) {
                return cut(head.status, signal, error);
            }
        }
        Tried {
            signal,
            status: Some(head.status),
            reply: Some(Response::from_parts(head, body)),
            error: None,
            cause: None,
        }
    }

    async fn set_aside(mut reply: Reply<C>, until: Instant) -> Option<Reply<C>> {
        let read = within(until, reply.body_mut().read_ahead(DRAIN_LIMIT)).await;
        matches!(read, Some(Ok(true))).then_some(reply)
    }

    fn is_replayable(&self) -> bool {
        self.body.is_replayable()
    }

    fn rewind(&mut self) -> bool {
        self.body.rewind()
    }

    fn identity(&mut self) -> &mut Identity {
        &mut self.identity
    }
}

impl<C: Client> Exchange<'_, C> {
    /// Does all that comes before sending, and returns the time, which is before `turn.until`.
    async fn prepare(&mut self, turn: Turn) -> Result<Instant, Failure> {
        if let Some(cause) = self.body.take_failure() {
            return Err(Failure::of_body(cause));
        }
        let ready = within(turn.until, self.client.ready()).await;
        let now = Tokio::now();
        match ready {
            Some(Ok(())) if now < turn.until => Ok(now),
            Some(Err(cause)) => Err(Failure {
                error: TransportError::caused_by(Fault::Other, &*cause).permanent(),
                cause: Some(cause),
            }),
            _ => Err(TransportError::new(Fault::Timeout).detail("the client was not ready").into()),
        }
    }

    /// Puts a failure down to the caller's own body, if that is what held the attempt up.
    fn blame_body(&self, failure: Failure) -> Failure {
        match self.body.take_failure() {
            Some(cause) => Failure::of_body(cause),
            None if failure.error.fault() == Fault::Timeout && self.body.is_stalled() => {
                TransportError::new(Fault::RequestStalled).into()
            }
            None => failure,
        }
    }
}

/// Runs `sent` until `until`, or until `connect_by` if it has then provably not left.
async fn in_time<T>(
    sent: impl Future<Output = Result<T, Failure>>,
    probe: &Probe,
    connect_by: Instant,
    until: Instant,
) -> Result<T, Failure> {
    let mut sent = pin!(sent);
    for limit in [connect_by.min(until), until] {
        match within(limit, &mut sent).await {
            Some(result) => return result,
            None if probe.revoke() => return Err(TransportError::new(Fault::ConnectTimeout).into()),
            None => {}
        }
    }
    if probe.is_downloading() {
        sent.await
    } else {
        Err(TransportError::new(Fault::Timeout).into())
    }
}

fn cut<R>(status: StatusCode, head: Signal, error: TransportError) -> Tried<R> {
    let signal = signal::cut_short(head, error.fault());
    Tried { signal, status: Some(status), reply: None, error: Some(error), cause: None }
}

impl Failure {
    /// Describes an error that came from the client.
    pub(crate) fn of_client(cause: BoxError) -> Self {
        let described =
            TransportError::causes(&*cause).find_map(|error| error.downcast_ref().cloned());
        let error = described.unwrap_or_else(|| TransportError::caused_by(Fault::Other, &*cause));
        Self { error, cause: Some(cause) }
    }

    fn of_body(cause: BoxError) -> Self {
        Self {
            error: TransportError::new(Fault::Request).detail("its body broke off"),
            cause: Some(cause),
        }
    }

    fn into_tried<R>(self, qualify: impl FnOnce(Signal) -> Signal) -> Tried<R> {
        let Self { error, cause } = self;
        Tried {
            signal: qualify(error.signal()),
            status: None,
            reply: None,
            error: Some(error),
            cause,
        }
    }
}
