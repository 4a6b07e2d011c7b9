//! The service behind the sidecars, which counts the requests for each key.

use std::{
    collections::HashMap,
    net::SocketAddr,
    sync::{Arc, Mutex, MutexGuard, PoisonError},
    time::Duration,
};

use axum::{
    Router,
    body::Body,
    extract::{Path, State},
    response::{IntoResponse, Response},
    routing::{any, post},
    serve::ListenerExt,
};
use bytes::Bytes;
use http::{HeaderMap, HeaderValue, StatusCode};
use tokio::{net::TcpSocket, time::sleep};

use crate::{Result, pattern, pattern::Pattern};

/// Longer than it takes to make all the calls of the backoff benchmark.
const BUSY_SECONDS: &str = "20";

#[derive(Clone)]
pub struct Service {
    pub addr: SocketAddr,
    key_log: Arc<Mutex<KeyLog>>,
}

#[derive(Default)]
struct KeyLog {
    sizes: HashMap<Option<HeaderValue>, usize>,
    repeats: usize,
}

impl Service {
    pub fn start() -> Result<Self> {
        let socket = TcpSocket::new_v4()?;
        socket.bind(([127, 0, 0, 1], 0).into())?;
        let service = Self { addr: socket.local_addr()?, key_log: Arc::default() };
        let routes = Router::new()
            .route("/orders", post(order))
            .route("/slow", post(async |_: Bytes| sleep(Duration::from_secs(1)).await))
            .route("/busy", post(busy))
            .route("/up/{pace}", any(upload))
            .route("/down/{size}", any(download));
        let listener = socket.listen(4096)?.tap_io(|stream| drop(stream.set_nodelay(true)));
        tokio::spawn(axum::serve(listener, routes.with_state(service.clone())).into_future());
        Ok(service)
    }

    pub fn keys(&self) -> usize {
        self.key_log().sizes.len()
    }

    /// The requests whose key had been seen before.
    pub fn repeats(&self) -> usize {
        self.key_log().repeats
    }

    /// The size of the body that this key had before, if it has been seen.
    fn note(&self, headers: &HeaderMap, body: &[u8]) -> Option<usize> {
        // A copy, since the original pins its connection's buffer.
        let key = headers.get("idempotency-key").and_then(|key| key.as_bytes().try_into().ok());
        let mut key_log = self.key_log();
        key_log.sizes.insert(key, body.len()).inspect(|_| key_log.repeats += 1)
    }

    fn key_log(&self) -> MutexGuard<'_, KeyLog> {
        self.key_log.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

async fn order(State(service): State<Service>, headers: HeaderMap, body: Bytes) -> &'static str {
    service.note(&headers, &body);
    "{\"id\":17}"
}

/// Responds with 503 to the first request for each key.
async fn busy(State(service): State<Service>, headers: HeaderMap, body: Bytes) -> Response {
    match service.note(&headers, &body) {
        None => (StatusCode::SERVICE_UNAVAILABLE, [("retry-after", BUSY_SECONDS)], "busy")
            .into_response(),
        Some(size) if size == body.len() => StatusCode::OK.into_response(),
        Some(_) => StatusCode::UNPROCESSABLE_ENTITY.into_response(),
    }
}

async fn upload(Path(pace): Path<String>, body: Body) -> String {
    let read = pattern::read(body, pace == "slow").await;
    read.map_or_else(|error| error.to_string(), |size| size.to_string())
}

async fn download(Path(size): Path<u64>) -> Body {
    Body::new(Pattern { left: size, states_length: true })
}
