//! The engine around a closure, for SDKs and transports other than HTTP.

mod checked;

use std::{
    fmt,
    future::{Ready, ready},
    marker::PhantomData,
    pin::pin,
    task::{Context, Poll, Waker},
    time::{Duration, Instant},
};

use http::{HeaderMap, Method, StatusCode};
use stormless_core::{
    call::{Ask, Call, CheckResult, Found, Turn},
    config::{CheckKind, dialect::Dialect},
    routing::Route,
    time::FOREVER,
};

pub use self::checked::{CheckAnswer, CheckedOperation};
use crate::{
    ConfigError, Engine, Error, Fault, Key, Outcome, Overrides, Report, ResponseHead, Safety,
    Signal, StopReason,
    clock::{Blocking, Clock, Tokio, within},
    drive::{Checked, Ended, Face, Tried, drive},
    engine::Shared,
    observe::Names,
    overrides::NO_OVERRIDES,
    plan::Plan,
};

impl Engine {
    /// An operation on `upstream` whose safety you state.
    ///
    /// If the configuration has an upstream of that name, its policy and its storm control apply.
    /// Any other name gets the defaults, and a budget of its own.
    pub fn operation<'a>(&'a self, upstream: &'a str, safety: Safety) -> Operation<'a> {
        let route = self.0.routes.upstream_named(upstream).unlisted_route(safety);
        Operation { engine: &self.0, upstream, route, unlisted: None, overrides: None }
    }

    /// An operation under the contract that a request for `method` and `path` would get. The path
    /// is below the upstream's URL, and a query on it is ignored.
    ///
    /// # Errors
    ///
    /// If the configuration has no upstream of that name.
    pub fn operation_for<'a>(
        &'a self,
        upstream: &'a str,
        method: &'a Method,
        path: &'a str,
    ) -> Result<Operation<'a>, ConfigError> {
        let path = path.split(['?', '#']).next().unwrap_or(path);
        let route = self.0.routes.listed_upstream(upstream)?.route(method, path);
        Ok(Operation {
            engine: &self.0,
            upstream,
            route,
            unlisted: Some((method, path)),
            overrides: None,
        })
    }
}

/// A call whose attempts your own closure makes. Made by [`Engine::operation`] or
/// [`Engine::operation_for`].
///
/// You give two closures. The first makes one attempt, and must not retry by itself. The second
/// says what its result means, as a [`Signal`].
///
/// ```
/// use stormless::{Engine, Fault, Safety, Signal};
///
/// # #[derive(Debug)]
/// # enum QueueError { Refused, Full, Broken }
/// # async fn publish(attempt: u32) -> Result<u64, QueueError> {
/// #     if attempt == 1 { Err(QueueError::Refused) } else { Ok(17) }
/// # }
/// # #[tokio::main(flavor = "current_thread")]
/// # async fn main() -> Result<(), Box<dyn std::error::Error>> {
/// let engine = Engine::default();
/// let published = engine
///     .operation("queue", Safety::Never)
///     .run(
///         |attempt| publish(attempt.number()),
///         |result, _| match result {
///             Ok(_) => Signal::success(),
///             Err(QueueError::Full) => Signal::rejection(),
///             Err(QueueError::Refused) => Signal::from_fault(Fault::Connect).not_applied(),
///             Err(QueueError::Broken) => Signal::from_fault(Fault::ConnectionLost),
///         },
///     )
///     .await?;
/// assert_eq!((*published.value(), published.report().attempts().len()), (17, 2));
/// # Ok(())
/// # }
/// ```
#[must_use = "an operation does nothing until it is run"]
pub struct Operation<'a> {
    engine: &'a Shared,
    upstream: &'a str,
    route: Route<'a>,
    /// What tells this endpoint from others that have no contract.
    unlisted: Option<(&'a Method, &'a str)>,
    overrides: Option<Box<Overrides>>,
}

impl<'a> Operation<'a> {
    /// Sets this call's own key, policy, deadline or tenant.
    pub fn overrides(self, overrides: Overrides) -> Self {
        Self { overrides: Some(Box::new(overrides)), ..self }
    }

    /// Makes the call. An attempt that passes its time limit is dropped, and counts as a timeout.
    ///
    /// # Errors
    ///
    /// If the outcome is `unknown`, if the last result is an `Err`, or if there is none. The error
    /// holds that result.
    pub fn run<T, E, F>(
        self,
        attempt: impl FnMut(Attempt<'a>) -> F,
        classify: impl FnMut(&Result<T, E>, &Attempt<'a>) -> Signal,
    ) -> impl Future<Output = Result<Reported<T>, Error<Result<T, E>>>>
    where
        F: Future<Output = Result<T, E>>,
    {
        self.run_on::<Tokio, _, _, _, _>(attempt, classify, None, no_check)
    }

    /// Makes the call on this thread, which sleeps through the pauses. It needs no async runtime.
    ///
    /// Nothing can interrupt a blocking attempt, so it is up to the closure to keep to
    /// [`Attempt::time_limit`].
    ///
    /// # Errors
    ///
    /// As [`run`](Self::run).
    pub fn run_blocking<T, E>(
        self,
        mut attempt: impl FnMut(Attempt<'a>) -> Result<T, E>,
        classify: impl FnMut(&Result<T, E>, &Attempt<'a>) -> Signal,
    ) -> Result<Reported<T>, Error<Result<T, E>>> {
        at_once(self.run_on::<Blocking, _, _, _, _>(
            |given| ready(attempt(given)),
            classify,
            None,
            no_check,
        ))
    }

    /// `check` is used only with a `settle`.
    async fn run_on<C: Clock, T, E, F, G>(
        self,
        attempt: impl FnMut(Attempt<'a>) -> F,
        classify: impl FnMut(&Result<T, E>, &Attempt<'a>) -> Signal,
        settle: Option<Duration>,
        check: impl FnMut(Attempt<'a>) -> G,
    ) -> Result<Reported<T>, Error<Result<T, E>>>
    where
        F: Future<Output = Result<T, E>>,
        G: Future<Output = CheckAnswer<T>>,
    {
        let overrides = self.overrides.as_deref().unwrap_or(&NO_OVERRIDES);
        let mut plan = Plan::new(self.engine, self.route, overrides);
        plan.checking = settle
            .filter(|_| plan.route.safety.is_write())
            .map(|settle| CheckKind::Status { settle: settle.min(FOREVER) });
        let mut identity = plan.prepare_key(overrides.key.clone(), true);
        if identity.key.is_none() {
            plan.distrust_key();
        }
        let storm = self.engine.storm(self.route.upstream, self.upstream);
        let mut face = Closures::<C, _, F, G> {
            operation: &self,
            plan: &plan,
            key: identity.key.clone(),
            closures: (attempt, classify, check),
            attempt: |(attempt, _, _), given| attempt(given),
            classify: |(_, classify, _), result, given| classify(result, given),
            check: |(_, _, check), given| check(given),
            confirm: CheckAnswer::into_result,
            clock: PhantomData,
        };
        let mut reply = None;
        let Ended { report, cause } =
            drive(&plan, &storm, &mut identity, &mut face, &mut reply).await;
        match reply {
            Some(Ok(value)) if report.outcome() != Outcome::Unknown => {
                Ok(Reported { value, report })
            }
            reply => Err(Error::new(report, reply, cause)),
        }
    }
}

fn no_check<T>(_: Attempt<'_>) -> Ready<CheckAnswer<T>> {
    ready(CheckAnswer::Nothing)
}

/// Runs a call on the blocking clock.
fn at_once<T>(call: impl Future<Output = T>) -> T {
    match pin!(call).poll(&mut Context::from_waker(Waker::noop())) {
        Poll::Ready(result) => result,
        Poll::Pending => {
            unreachable!("the blocking clock waits in place, and each attempt is ready at once")
        }
    }
}

impl fmt::Debug for Operation<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Operation").field("upstream", &self.upstream).finish_non_exhaustive()
    }
}

/// The user's `closures`, as a face.
///
/// They are called through function pointers, so that the impl below needs no `FnMut` bounds. When
/// the compiler checks that a future is `Send`, it forgets which lifetimes are equal, and could not
/// prove such bounds. A call could then not be spawned.
struct Closures<'a, 'p, C, U, F: Future, G: Future> {
    operation: &'p Operation<'a>,
    plan: &'p Plan<'p>,
    key: Option<Key>,
    closures: U,
    attempt: fn(&mut U, Attempt<'a>) -> F,
    classify: fn(&mut U, &F::Output, &Attempt<'a>) -> Signal,
    check: fn(&mut U, Attempt<'a>) -> G,
    confirm: fn(G::Output) -> CheckAnswer<F::Output>,
    clock: PhantomData<C>,
}

impl<'a, C, U, F: Future, G: Future> Closures<'a, '_, C, U, F, G> {
    fn given(&self, number: u32, time_limit: Duration) -> Attempt<'a> {
        let Operation { engine, route, .. } = self.operation;
        Attempt {
            number,
            time_limit,
            key: self.key.clone(),
            engine,
            names: Names::of(route),
            dialect: &route.upstream.dialect,
        }
    }
}

impl<C: Clock, U, F: Future, G: Future> Face for Closures<'_, '_, C, U, F, G> {
    type Clock = C;
    type Reply = F::Output;

    async fn attempt(
        &mut self,
        turn: Turn,
        now: Instant,
        _: &Call<'_>,
        slot: &mut Option<F::Output>,
    ) -> Result<Tried, StopReason> {
        let given = self.given(turn.number, turn.until - now);
        let reply = within(turn.until, (self.attempt)(&mut self.closures, given.clone())).await;
        let signal = match &reply {
            Some(result) => (self.classify)(&mut self.closures, result, &given),
            None => Signal::from_fault(Fault::Timeout),
        };
        let has_reply = reply.map(|reply| *slot = Some(reply)).is_some();
        Ok(Tried { signal, status: signal.status(), has_reply, error: None, cause: None })
    }

    async fn check(&mut self, ask: Ask, now: Instant) -> Checked<F::Output> {
        let given = self.given(ask.number, ask.until - now);
        let answer = within(ask.until, (self.check)(&mut self.closures, given)).await;
        match answer.map(self.confirm) {
            Some(CheckAnswer::Applied(result)) => Checked {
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

    fn scope(&self, with_endpoint: bool) -> u64 {
        self.plan.scope(with_endpoint, self.operation.unlisted, &Default::default())
    }
}

/// One attempt of an [`Operation`], or one of its status checks.
#[derive(Clone)]
pub struct Attempt<'a> {
    number: u32,
    time_limit: Duration,
    key: Option<Key>,
    engine: &'a Shared,
    names: Names<'a>,
    dialect: &'a Dialect,
}

impl Attempt<'_> {
    /// Its number, from 1.
    pub fn number(&self) -> u32 {
        self.number
    }

    /// How long it may take, from its start. Pass that on to the transport.
    pub fn time_limit(&self) -> Duration {
        self.time_limit
    }

    /// The key to send, which is the same for every attempt. Under [`Safety::Key`] there is always
    /// one, and a repeat is safe only if you send it.
    pub fn key(&self) -> Option<&Key> {
        self.key.as_ref()
    }

    /// The signal for an HTTP response that an SDK shows you, with its hints and the engine's
    /// classifier applied.
    pub fn read_head(&self, status: StatusCode, headers: &HeaderMap) -> Signal {
        self.engine
            .hooks
            .read(&ResponseHead { names: self.names, dialect: self.dialect, status, headers }, None)
    }
}

impl fmt::Debug for Attempt<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Attempt")
            .field("number", &self.number)
            .field("time_limit", &self.time_limit)
            .finish_non_exhaustive()
    }
}

/// An [`Operation`]'s last value, and the report of its call.
#[derive(Clone, Debug)]
pub struct Reported<T> {
    value: T,
    report: Report,
}

impl<T> Reported<T> {
    /// The value. If you classified an `Ok` as a failure, the outcome may be `failed`.
    pub fn value(&self) -> &T {
        &self.value
    }

    /// The account of the call.
    pub fn report(&self) -> &Report {
        &self.report
    }

    /// The value alone.
    pub fn into_value(self) -> T {
        self.value
    }

    /// The report and the value.
    pub fn into_parts(self) -> (Report, T) {
        (self.report, self.value)
    }
}
