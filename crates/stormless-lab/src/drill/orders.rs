//! The order service that clients are drilled against. The real guard honours its keys.

use std::{
    convert::Infallible,
    sync::{
        Arc,
        atomic::{AtomicBool, AtomicUsize, Ordering::SeqCst},
    },
    time::Duration,
};

use bytes::Bytes;
use http::{
    HeaderName, HeaderValue, Method, Request, Response, StatusCode, header, request::Parts,
};
use http_body_util::{BodyExt, Full};
use stormless_core::{
    Safety,
    http::{
        json::{Pointer, Value},
        wire,
    },
};
use stormless_guard::{Guard, scope::Scope, store::MemoryStore};
use tower::{Layer, ServiceExt, service_fn};

use super::findings::Effect;

/// Answers with the number of writes.
pub(super) const COUNT_PATH: &str = "/.drill/count";
const MAX_KEYS: usize = 1000;

/// The contract that the service keeps.
#[derive(Clone, Debug)]
pub(super) struct Promises {
    /// Absent where the request's method decides.
    pub safety: Option<Safety>,
    pub key_header: HeaderName,
    /// Where the body has the key, in place of that header.
    pub key_pointer: Option<Pointer>,
    /// The answers to a look-up of a write that was applied, and of one that was not.
    pub applied: StatusCode,
    pub absent: StatusCode,
    /// The status that may follow a write. An endpoint may promise that a 503 does not.
    pub error_after_write: u16,
    /// How long a write takes.
    pub work_time: Duration,
}

impl Default for Promises {
    fn default() -> Self {
        Self {
            safety: None,
            key_header: wire::IDEMPOTENCY_KEY,
            key_pointer: None,
            applied: StatusCode::OK,
            absent: StatusCode::NOT_FOUND,
            error_after_write: 503,
            work_time: Duration::ZERO,
        }
    }
}

impl Promises {
    pub fn key(&self, request: &Request<Bytes>) -> Option<HeaderValue> {
        match self.key_pointer.as_ref().map(|pointer| pointer.read(request.body())) {
            None => request.headers().get(&self.key_header).cloned(),
            Some(Value::Text(key) | Value::Number(key)) => key.try_into().ok(),
            Some(_) => None,
        }
    }

    pub fn effect(&self, method: &Method, is_aside: bool) -> Effect {
        match self.safety.filter(|_| !is_aside).unwrap_or_else(|| Safety::of_method(method)) {
            Safety::Read => Effect::Reads,
            Safety::Idempotent => Effect::Overwrites,
            _ => Effect::Creates,
        }
    }
}

pub(super) struct Orders {
    pub promises: Promises,
    store: MemoryStore,
    /// The number of writes.
    ledger: Arc<AtomicUsize>,
}

impl Orders {
    pub fn new(promises: Promises) -> Self {
        Self { promises, store: MemoryStore::new(MAX_KEYS), ledger: Arc::default() }
    }

    /// The answer, and whether this request wrote. An aside `asks_about` a write of that method.
    pub async fn serve(
        &self,
        mut request: Request<Bytes>,
        asks_about: Option<&Method>,
    ) -> (Response<Bytes>, bool) {
        let (is_aside, key_header) = (asks_about.is_some(), &self.promises.key_header);
        if self.promises.key_pointer.is_some() {
            match self.promises.key(&request) {
                Some(key) => request.headers_mut().insert(key_header, key),
                None => request.headers_mut().remove(key_header),
            };
        }
        let effect = self.promises.effect(request.method(), is_aside);
        let Promises { work_time, applied, absent, .. } = self.promises;
        let wrote = Arc::new(AtomicBool::new(false));
        let state = (self.ledger.clone(), wrote.clone());
        let service = service_fn(move |request: Request<_>| {
            let ((ledger, wrote), is_count) = (state.clone(), request.uri().path() == COUNT_PATH);
            async move {
                let count = ledger.load(SeqCst);
                let (status, body) = match effect {
                    Effect::Reads if is_count => (StatusCode::OK, count.to_string()),
                    Effect::Reads if is_aside => {
                        (if count > 0 { applied } else { absent }, "{}".into())
                    }
                    Effect::Reads => (StatusCode::OK, format!("{{\"orders\":{count}}}")),
                    Effect::Overwrites | Effect::Creates => {
                        let id = ledger.fetch_add(1, SeqCst) + 1;
                        wrote.store(true, SeqCst);
                        tokio::time::sleep(work_time).await;
                        (StatusCode::CREATED, format!("{{\"id\":{id}}}"))
                    }
                };
                Ok::<_, Infallible>(json(status, body).map(Full::new))
            }
        });
        // The guard speaks only of a write whose method and key header it covers.
        let covered = asks_about.or((effect != Effect::Reads).then(|| request.method()));
        let guard = Guard::builder(self.store.clone(), |_: &Parts| Some(Scope::anonymous()))
            .methods(covered.cloned())
            .key_header(key_header.clone())
            .build();
        let Ok(response) = guard.layer(service).oneshot(request.map(Full::new)).await;
        let (head, body) = response.into_parts();
        let body = body.collect().await.map(|body| body.to_bytes()).unwrap_or_default();
        (Response::from_parts(head, body), wrote.load(SeqCst))
    }
}

pub(super) fn json(status: StatusCode, body: impl Into<Bytes>) -> Response<Bytes> {
    let mut response = Response::new(body.into());
    *response.status_mut() = status;
    response
        .headers_mut()
        .insert(header::CONTENT_TYPE, HeaderValue::from_static("application/json"));
    response
}
