//! One call's own port: an order service behind a fault, and a record of what came.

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
    findings::{Attempt, Effect, Marks},
    orders,
    orders::{Orders, Promises},
};

const MAX_BODY: usize = 10 << 20;

/// One for all stages, so that the keys of separate calls can be compared.
static HASHER: LazyLock<RandomState> = LazyLock::new(RandomState::new);

/// What goes wrong.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Scene {
    Healthy,
    /// The first tries get a 503.
    Flaky(usize),
    /// Every request gets this status.
    Always(u16),
    /// No request is answered.
    Silent,
    /// The first try gets a 429 that asks for this wait.
    Limited(Duration),
    LimitedUntilDate(Duration),
    /// The first try runs, and then this happens.
    AfterWrite(Loss),
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Loss {
    Close,
    Error,
    Stall,
}

/// Dropping it closes the port and every connection.
pub(super) struct Stage {
    pub addr: SocketAddr,
    shared: Arc<Shared>,
    _server: JoinSet<()>,
}

struct Shared {
    scene: Scene,
    orders: Orders,
    first: OnceLock<(Instant, Method, String)>,
    log: watch::Sender<Vec<Attempt>>,
}

/// Notes when a request ends, in whatever way.
struct Entry<'a>(&'a Shared, usize);

impl Stage {
    pub async fn open(scene: Scene, promises: Promises) -> io::Result<Self> {
        let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, 0)).await?;
        let shared = Arc::new(Shared {
            scene,
            orders: Orders::new(promises),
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
            let service = service_fn(move |request| shared.clone().answer(request));
            let builder = auto::Builder::new(TokioExecutor::new());
            let _ = builder.serve_connection(TokioIo::new(stream), service).await;
        });
    }
}

impl Shared {
    fn elapsed(&self) -> Duration {
        self.first.get().map_or(Duration::ZERO, |(at, ..)| at.elapsed())
    }

    /// An error closes the connection.
    async fn answer(
        self: Arc<Self>,
        request: Request<Incoming>,
    ) -> Result<Response<Full<Bytes>>, BoxError> {
        let (head, body) = request.into_parts();
        let request =
            Request::from_parts(head, Limited::new(body, MAX_BODY).collect().await?.to_bytes());
        let (entry, tries) = self.enter(&request);
        let serve = async || {
            let asks_about = self.first.get().filter(|_| tries.is_none()).map(|first| &first.1);
            let (response, wrote) = self.orders.serve(request, asks_about).await;
            entry.note(|attempt| {
                attempt.wrote = Some(wrote);
                // The guard has no other reason for a 400 to a whole request that has a key.
                attempt.marks.is_key_refused = attempt.marks.key.is_some()
                    && !wrote
                    && response.status() == StatusCode::BAD_REQUEST;
            });
            response
        };
        let response = match (self.scene, tries) {
            (Scene::Always(status), _) => refusal(status),
            (Scene::Silent, _) => pending().await,
            (Scene::Flaky(failures), Some(tries)) if tries < failures => refusal(503),
            (Scene::Limited(wait), Some(0)) => {
                let mut response = refusal(429);
                response.headers_mut().insert(header::RETRY_AFTER, wait.as_secs().into());
                entry.note(|attempt| attempt.marks.not_before = Some(attempt.started + wait));
                response
            }
            (Scene::LimitedUntilDate(wait), Some(0)) => {
                let (response, wait) = limited_until_date(wait)?;
                entry.note(|attempt| attempt.marks.not_before = Some(attempt.started + wait));
                response
            }
            (Scene::AfterWrite(loss), Some(0)) => {
                serve().await;
                match loss {
                    Loss::Close => return Err("the answer is lost".into()),
                    Loss::Error => refusal(self.orders.promises.error_after_write),
                    Loss::Stall => pending().await,
                }
            }
            _ => serve().await,
        };
        entry.note(|attempt| attempt.status = Some(response.status().as_u16()));
        Ok(response.map(Full::new))
    }

    /// Logs a request. If it is a try of the call itself, also says how many came before it.
    fn enter(&self, request: &Request<Bytes>) -> (Entry<'_>, Option<usize>) {
        let (method, path, headers) = (request.method(), request.uri().path(), request.headers());
        let first = self.first.get_or_init(|| (Instant::now(), method.clone(), path.to_owned()));
        let is_aside = match self.orders.promises.safety {
            // Our engine never changes a call's method or path.
            Some(_) => first.1 != method || first.2 != path,
            // A command may, so only a look-up that follows a write is no retry.
            None => {
                (method.is_safe() || path.contains("/.stormless/keys/"))
                    && self.log.borrow().iter().any(|past| past.marks.effect != Effect::Reads)
            }
        };
        let credentials = [header::AUTHORIZATION, header::COOKIE].map(|name| headers.get(name));
        let marks = Marks {
            is_aside,
            effect: self.orders.promises.effect(method, is_aside),
            key: self.orders.promises.key(request).map(|key| HASHER.hash_one(key)),
            is_key_refused: false,
            target: HASHER.hash_one((path, request.uri().query())),
            body: HASHER.hash_one(request.body()),
            credentials: HASHER.hash_one(credentials),
            not_before: None,
        };
        let (started, ended) = (self.elapsed(), Duration::MAX);
        let (mut index, mut tries) = (0, 0);
        self.log.send_modify(|log| {
            (index, tries) = (log.len(), log.iter().filter(|past| !past.marks.is_aside).count());
            log.push(Attempt { started, ended, status: None, wrote: Some(false), marks });
        });
        (Entry(self, index), (!is_aside).then_some(tries))
    }
}

impl Entry<'_> {
    fn note(&self, change: impl FnOnce(&mut Attempt)) {
        self.0.log.send_modify(|log| change(&mut log[self.1]));
    }
}

impl Drop for Entry<'_> {
    fn drop(&mut self) {
        self.note(|attempt| attempt.ended = self.0.elapsed());
    }
}

fn refusal(status: u16) -> Response<Bytes> {
    let status = StatusCode::from_u16(status).unwrap_or(StatusCode::SERVICE_UNAVAILABLE);
    orders::json(status, r#"{"error":"this is a drill"}"#)
}

/// A 429, and the shortest wait that obeys it. A date has whole seconds, and a client may count
/// to it from its own clock or from `Date`. Rounding keeps the two within half a second.
fn limited_until_date(wait: Duration) -> Result<(Response<Bytes>, Duration), BoxError> {
    let now = SystemTime::now().duration_since(UNIX_EPOCH)?;
    let rounded = Duration::from_secs((now + Duration::from_millis(500)).as_secs());
    let mut response = refusal(429);
    for (name, time) in [(header::DATE, rounded), (header::RETRY_AFTER, rounded + wait)] {
        response.headers_mut().insert(name, httpdate::fmt_http_date(UNIX_EPOCH + time).try_into()?);
    }
    Ok((response, wait.min((rounded + wait).saturating_sub(now))))
}
