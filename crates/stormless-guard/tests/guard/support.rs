//! A guarded service with no socket, and real stores.

use std::{
    convert::Infallible,
    io::Write,
    sync::{
        Arc,
        atomic::{AtomicUsize, Ordering::SeqCst},
    },
    time::Duration,
};

use axum::body::Body;
use bytes::Bytes;
use http::{HeaderMap, Request, Response, request::Parts};
use http_body_util::BodyExt;
use sqlx::{AssertSqlSafe, Connection, PgConnection};
use stormless_guard::{Guard, GuardBuilder, scope::Scope, store::MemoryStore};
use tower::{Layer, ServiceExt, service_fn, util::BoxCloneSyncService};

pub type Given = Request<stormless_guard::Body<Body>>;

pub const fn ms(millis: u64) -> Duration {
    Duration::from_millis(millis)
}

pub fn anyone(_: &Parts) -> Option<Scope> {
    Some(Scope::identity("ann"))
}

pub fn in_memory() -> GuardBuilder {
    Guard::builder(MemoryStore::new(1000), anyone)
}

pub fn server_url(variable: &str) -> String {
    std::env::var(variable).expect("run this test through .ci/with-stores")
}

/// The URL of a new, empty schema.
pub async fn postgres_url() -> String {
    let (url, schema) =
        (server_url("STORMLESS_TEST_POSTGRES"), format!("test_{}", fastrand::u64(..)));
    sql(&url, &format!("CREATE SCHEMA {schema}")).await;
    format!("{url}?options[search_path]={schema}")
}

pub async fn sql(url: &str, statements: &str) {
    let mut connection = PgConnection::connect(url).await.unwrap();
    sqlx::raw_sql(AssertSqlSafe(statements)).execute(&mut connection).await.unwrap();
}

pub fn reply(status: u16, body: &str) -> Response<Body> {
    Response::builder().status(status).body(body.to_owned().into()).unwrap()
}

/// The header's time changes the bytes, but not what they hold.
pub fn gzip(content: &[u8], time: u32) -> Vec<u8> {
    let mut encoder = flate2::GzBuilder::new().mtime(time).write(Vec::new(), Default::default());
    encoder.write_all(content).unwrap();
    encoder.finish().unwrap()
}

pub fn post(key: &str) -> http::request::Builder {
    let request = Request::post("/orders").header("stormless-attempt-id", "mine");
    if key.is_empty() { request } else { request.header("idempotency-key", key) }
}

#[derive(Clone)]
pub struct Setup {
    pub guard: Guard,
    service: BoxCloneSyncService<Request<Body>, Response<stormless_guard::Body<Body>>, Infallible>,
    runs: Arc<AtomicUsize>,
}

#[derive(Debug)]
pub struct Answer {
    pub status: u16,
    pub headers: HeaderMap,
    pub body: Bytes,
}

impl Setup {
    /// `handler` gets each request with its run's number, from 0.
    pub fn new<F>(
        guard: GuardBuilder,
        handler: impl Fn(usize, Given) -> F + Clone + Send + Sync + 'static,
    ) -> Self
    where
        F: Future<Output = Response<Body>> + Send + 'static,
    {
        let (guard, runs) = (guard.build(), Arc::new(AtomicUsize::new(0)));
        let counted = runs.clone();
        let inner = service_fn(move |request| {
            let run = handler(counted.fetch_add(1, SeqCst), request);
            async { Ok::<_, Infallible>(run.await) }
        });
        Self { service: BoxCloneSyncService::new(guard.layer(inner)), guard, runs }
    }

    pub fn runs(&self) -> usize {
        self.runs.load(SeqCst)
    }

    pub fn send(
        &self,
        request: http::request::Builder,
        body: impl Into<Body>,
    ) -> impl Future<Output = Answer> + Send + 'static {
        let sent = self.service.clone().oneshot(request.body(body.into()).unwrap());
        async {
            let (head, body) = sent.await.unwrap().into_parts();
            Answer {
                status: head.status.as_u16(),
                headers: head.headers,
                body: body.collect().await.unwrap().to_bytes(),
            }
        }
    }

    /// Sends a request, and leaves its response unread.
    pub async fn open(
        &self,
        request: http::request::Builder,
    ) -> Response<stormless_guard::Body<Body>> {
        self.service.clone().oneshot(request.body("sku".into()).unwrap()).await.unwrap()
    }

    pub async fn post(&self, key: &str) -> String {
        self.send(post(key), "sku").await.summary()
    }
}

impl Answer {
    /// The status, the problem's code or else the body, and the marks that it carries.
    pub fn summary(&self) -> String {
        let problem = serde_json::from_slice::<serde_json::Value>(&self.body).unwrap_or_default();
        let what = problem["type"].as_str().map_or(String::from_utf8_lossy(&self.body), |code| {
            code.replace("urn:stormless:", "").into()
        });
        let marks = [
            ("idempotent-replayed", "true", " replayed"),
            ("stormless-not-applied", "mine", " proof"),
            ("stormless-outcome", "unknown", " unknown"),
        ];
        let marks = marks
            .into_iter()
            .filter(|(name, value, _)| self.headers.get(*name).is_some_and(|found| found == value));
        format!("{} {what}{}", self.status, marks.map(|(_, _, mark)| mark).collect::<String>())
    }
}
