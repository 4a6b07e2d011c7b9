//! The server for one call of a client drill: the order service behind one fault, with a log of the
//! requests.

use std::{
    future::pending,
    hash::{BuildHasher, RandomState},
    io,
    net::{Ipv4Addr, SocketAddr},
    sync::{Arc, LazyLock, OnceLock},
    time::{Duration, Instant, SystemTime, UNIX_EPOCH},
};

use bytes::Bytes;
use http::{Method, Request, Response, StatusCode, header};
use http_body_util::{BodyExt, Full, Limited};
use hyper::{body::Incoming, service::service_fn};
use hyper_util::{
    rt::{TokioExecutor, TokioIo},
    server::conn::auto,
};
use stormless_sidecar::BoxError;
use tokio::{net::TcpListener, sync::watch, task::JoinSet};

use super::{
    orders,
    orders::{OrderService, ServiceContract},
    report::{Attempt, Effect, RequestFacts},
};

const MAX_BODY: usize = 10 << 20;

/// Shared by all fault servers, so that the keys of separate calls can be compared.
static HASHER: LazyLock<RandomState> = LazyLock::new(RandomState::new);

/// The fault that the server injects.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Scenario {
    Healthy,
    /// This many attempts get a 503.
    Flaky(usize),
    /// Every request gets this status.
    Always(u16),
    /// No request is answered.
    Silent,
    /// The first try gets a 429 that asks for this wait.
    Limited(Duration),
    /// The same, with the wait given as an HTTP date.
    LimitedUntilDate(Duration),
    /// The first try runs, and then this happens.
    AfterWrite(AfterWriteFault),
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum AfterWriteFault {
    Close,
    Error,
    Stall,
}

/// Dropping it closes the port and every connection.
pub(super) struct FaultServer {
    pub addr: SocketAddr,
    shared: Arc<Shared>,
    _server: JoinSet<()>,
}

struct Shared {
    scenario: Scenario,
    orders: OrderService,
    /// The time, method and path of the first request.
    first: OnceLock<(Instant, Method, String)>,
    log: watch::Sender<Vec<Attempt>>,
}

/// A request's index in the log. Dropping it records the request's end, even if the client hung up.
struct LogEntry<'a>(&'a Shared, usize);

impl FaultServer {
    pub async fn open(scenario: Scenario, contract: ServiceContract) -> io::Result<Self> {
        let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, 0)).await?;
        let shared = Arc::new(Shared {
            scenario,
            orders: OrderService::new(contract),
            first: OnceLock::new(),
            log: watch::Sender::default(),
        });
        let (addr, mut _server) = (listener.local_addr()?, JoinSet::new());
        _server.spawn(accept_all(listener, shared.clone()));
        Ok(Self { addr, shared, _server })
    }

    pub async fn until_requests(&self, count: usize) {
        let _ = self.shared.log.subscribe().wait_for(|log| log.len() >= count).await;
    }

    /// The time since the first request.
    pub fn elapsed(&self) -> Duration {
        self.shared.elapsed()
    }

    /// The requests so far. One that is still open ends now.
    pub fn attempts(&self) -> Vec<Attempt> {
        let (mut log, now) = (self.shared.log.borrow().clone(), self.elapsed());
        log.iter_mut().for_each(|attempt| attempt.ended = attempt.ended.min(now));
        log
    }
}

async fn accept_all(listener: TcpListener, shared: Arc<Shared>) {
    let mut connections = JoinSet::new();
    loop {
        let Ok((stream, _)) = listener.accept().await else {
            tokio::time::sleep(Duration::from_millis(10)).await;
            continue;
        };
        let _ = stream.set_nodelay(true);
        let shared = shared.clone();
        connections.spawn(async move {
            let service = service_fn(move |request| shared.clone().respond(request));
            let builder = auto::Builder::new(TokioExecutor::new());
            let _ = builder.serve_connection(TokioIo::new(stream), service).await;
        });
    }
}

impl Shared {
    fn elapsed(&self) -> Duration {
        self.first.get().map_or(Duration::ZERO, |(at, ..)| at.elapsed())
    }

    /// Handles one request. Returning an error makes hyper close the connection.
    async fn respond(
        self: Arc<Self>,
        request: Request<Incoming>,
    ) -> Result<Response<Full<Bytes>>, BoxError> {
        let (head, body) = request.into_parts();
        let request =
            Request::from_parts(head, Limited::new(body, MAX_BODY).collect().await?.to_bytes());
        let (entry, tries) = self.log_request(&request);
        let serve = async || {
            let checked_method =
                if tries.is_none() { self.first.get().map(|(_, method, _)| method) } else { None };
            let (response, wrote) = self.orders.serve(request, checked_method).await;
            entry.update(|attempt| {
                attempt.wrote = Some(wrote);
                // The guard has no other reason for a 400 to a whole request that has a key.
                attempt.facts.is_key_refused = attempt.facts.key.is_some()
                    && !wrote
                    && response.status() == StatusCode::BAD_REQUEST;
            });
            response
        };
        let response = match (self.scenario, tries) {
            (Scenario::Always(status), _) => error_response(status),
            (Scenario::Silent, _) => pending().await,
            (Scenario::Flaky(failures), Some(tries)) if tries < failures => error_response(503),
            (Scenario::Limited(wait), Some(0)) => {
                let mut response = error_response(429);
                response.headers_mut().insert(header::RETRY_AFTER, wait.as_secs().into());
                entry.update(|attempt| attempt.facts.not_before = Some(attempt.started + wait));
                response
            }
            (Scenario::LimitedUntilDate(wait), Some(0)) => {
                let (response, wait) = limited_until_date(wait)?;
                entry.update(|attempt| attempt.facts.not_before = Some(attempt.started + wait));
                response
            }
            (Scenario::AfterWrite(fault), Some(0)) => {
                serve().await;
                match fault {
                    AfterWriteFault::Close => return Err("the response is lost".into()),
                    AfterWriteFault::Error => {
                        error_response(self.orders.contract.error_after_write)
                    }
                    AfterWriteFault::Stall => pending().await,
                }
            }
            _ => serve().await,
        };
        entry.update(|attempt| attempt.status = Some(response.status().as_u16()));
        Ok(response.map(Full::new))
    }

    /// Logs a request. Also returns the number of earlier attempts, or `None` if this is a status
    /// check.
    fn log_request(&self, request: &Request<Bytes>) -> (LogEntry<'_>, Option<usize>) {
        let (method, path, headers) = (request.method(), request.uri().path(), request.headers());
        let first = self.first.get_or_init(|| (Instant::now(), method.clone(), path.to_owned()));
        let is_status_check = match self.orders.contract.safety {
            // Our engine never changes a call's method or path.
            Some(_) => first.1 != method || first.2 != path,
            // A command may change them in a retry, so only a read that follows a write counts as a
            // status check.
            None => {
                (method.is_safe() || path.contains("/.stormless/keys/"))
                    && self.log.borrow().iter().any(|past| past.facts.effect != Effect::Reads)
            }
        };
        let credentials = [header::AUTHORIZATION, header::COOKIE].map(|name| headers.get(name));
        let facts = RequestFacts {
            is_status_check,
            effect: self.orders.contract.effect(method, is_status_check),
            key: self.orders.contract.key(request).map(|key| HASHER.hash_one(key)),
            is_key_refused: false,
            target: HASHER.hash_one((path, request.uri().query())),
            body: HASHER.hash_one(request.body()),
            credentials: HASHER.hash_one(credentials),
            not_before: None,
        };
        let (started, ended) = (self.elapsed(), Duration::MAX);
        let (mut index, mut tries) = (0, 0);
        self.log.send_modify(|log| {
            (index, tries) =
                (log.len(), log.iter().filter(|past| !past.facts.is_status_check).count());
            log.push(Attempt { started, ended, status: None, wrote: Some(false), facts });
        });
        (LogEntry(self, index), if is_status_check { None } else { Some(tries) })
    }
}

impl LogEntry<'_> {
    fn update(&self, change: impl FnOnce(&mut Attempt)) {
        self.0.log.send_modify(|log| change(&mut log[self.1]));
    }
}

impl Drop for LogEntry<'_> {
    fn drop(&mut self) {
        self.update(|attempt| attempt.ended = self.0.elapsed());
    }
}

fn error_response(status: u16) -> Response<Bytes> {
    let status = StatusCode::from_u16(status).unwrap_or(StatusCode::SERVICE_UNAVAILABLE);
    orders::json(status, r#"{"error":"this is a drill"}"#)
}

/// Returns a 429 with a date in `Retry-After`, and the shortest wait that obeys it. A date has
/// whole seconds, and a client may measure the wait from its own clock or from `Date`. Rounding
/// keeps the two within half a second.
fn limited_until_date(wait: Duration) -> Result<(Response<Bytes>, Duration), BoxError> {
    let now = SystemTime::now().duration_since(UNIX_EPOCH)?;
    let rounded = Duration::from_secs((now + Duration::from_millis(500)).as_secs());
    let mut response = error_response(429);
    for (name, time) in [(header::DATE, rounded), (header::RETRY_AFTER, rounded + wait)] {
        response.headers_mut().insert(name, httpdate::fmt_http_date(UNIX_EPOCH + time).try_into()?);
    }
    Ok((response, wait.min((rounded + wait).saturating_sub(now))))
}
