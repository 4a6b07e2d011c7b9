//! The port for operators: `/healthz` and `/metrics`.

use std::{
    convert::Infallible,
    fmt,
    future::{Ready, ready},
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
    task::{Context, Poll},
};

use http::{HeaderValue, Method, Request, Response, StatusCode, header};
use tower_service::Service;

/// The service behind the admin port.
#[derive(Clone)]
pub struct Admin {
    metrics: Arc<dyn Fn() -> String + Send + Sync>,
    is_draining: Arc<AtomicBool>,
}

impl Admin {
    /// `metrics` renders them in Prometheus's text format.
    pub fn new(metrics: impl Fn() -> String + Send + Sync + 'static) -> Self {
        Self { metrics: Arc::new(metrics), is_draining: Arc::default() }
    }

    /// Makes `/healthz` fail, so that no new work is sent here.
    pub fn set_draining(&self) {
        self.is_draining.store(true, Relaxed);
    }
}

impl<B> Service<Request<B>> for Admin {
    type Response = Response<String>;
    type Error = Infallible;
    type Future = Ready<Result<Response<String>, Infallible>>;

    fn poll_ready(&mut self, _: &mut Context<'_>) -> Poll<Result<(), Infallible>> {
        Poll::Ready(Ok(()))
    }

    fn call(&mut self, request: Request<B>) -> Self::Future {
        let is_read = matches!(*request.method(), Method::GET | Method::HEAD);
        let (status, text) = match request.uri().path() {
            "/healthz" | "/metrics" if !is_read => {
                (StatusCode::METHOD_NOT_ALLOWED, "use GET\n".into())
            }
            // The upstreams' health does not count: restarting a sidecar would not mend them.
            "/healthz" if self.is_draining.load(Relaxed) => {
                (StatusCode::SERVICE_UNAVAILABLE, "draining\n".into())
            }
            "/healthz" => (StatusCode::OK, "ok\n".into()),
            "/metrics" => (StatusCode::OK, (self.metrics)()),
            _ => (StatusCode::NOT_FOUND, "this port has /healthz and /metrics\n".into()),
        };
        let mut response = Response::new(text);
        *response.status_mut() = status;
        let headers = response.headers_mut();
        headers.insert(
            header::CONTENT_TYPE,
            HeaderValue::from_static("text/plain; version=0.0.4; charset=utf-8"),
        );
        headers.insert(header::ALLOW, HeaderValue::from_static("GET, HEAD"));
        ready(Ok(response))
    }
}

impl fmt::Debug for Admin {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Admin").finish_non_exhaustive()
    }
}
