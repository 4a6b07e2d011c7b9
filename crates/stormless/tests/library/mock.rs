//! An inner service with no socket, for tests on a paused clock.

use std::{
    convert::Infallible,
    sync::{Arc, Mutex},
    time::Duration,
};

use bytes::Bytes;
use http::{HeaderMap, Request, Response};
use http_body_util::{BodyExt, Full, combinators::BoxBody};
use stormless::{
    Config, Engine, Error, Policy, Report, RequestBody, ResponseBody, ResponseExt, tower::Retry,
};
use tokio::time::Instant;
use tower::{BoxError, Layer, ServiceExt, service_fn, util::BoxCloneSyncService};

pub type Body = BoxBody<Bytes, Infallible>;
pub type Reply = Response<ResponseBody<Body>>;
pub type Inner = BoxCloneSyncService<Request<RequestBody>, Response<Body>, BoxError>;

pub const fn ms(millis: u64) -> Duration {
    Duration::from_millis(millis)
}

pub fn full(body: impl Into<Bytes>) -> Body {
    Full::new(body.into()).boxed()
}

pub fn reply(status: u16, headers: &[(&str, &str)]) -> Result<Response<Body>, BoxError> {
    let head = headers
        .iter()
        .fold(Response::builder().status(status), |head, (name, value)| head.header(*name, *value));
    Ok(head.body(full(""))?)
}

pub fn request(method: &str) -> http::request::Builder {
    Request::builder().method(method).uri("http://orders.example/orders")
}

pub fn engine(policy: Policy) -> Engine {
    crate::log::start();
    Engine::builder(Config::new().policy(policy)).seed(1).build().unwrap()
}

#[derive(Clone)]
pub struct Mock {
    pub retry: Retry<Inner>,
    /// When each request came, counted from the mock's creation, and its headers.
    log: Arc<Mutex<Vec<(Duration, HeaderMap)>>>,
}

impl Mock {
    /// `answer` gets each request with its number, from 0.
    pub fn new<F>(
        engine: &Engine,
        answer: impl Fn(usize, Request<RequestBody>) -> F + Clone + Send + Sync + 'static,
    ) -> Self
    where
        F: Future<Output = Result<Response<Body>, BoxError>> + Send + 'static,
    {
        crate::log::start();
        let (log, started) = (Arc::new(Mutex::new(Vec::new())), Instant::now());
        let written = log.clone();
        let inner = service_fn(move |request: Request<RequestBody>| {
            let mut log = written.lock().unwrap();
            log.push((started.elapsed(), request.headers().clone()));
            answer(log.len() - 1, request)
        });
        Self { retry: engine.layer().layer(Inner::new(inner)), log }
    }

    pub async fn call(&self, request: http::request::Builder) -> Result<Reply, Error<Reply>> {
        self.retry.clone().oneshot(request.body(full("")).unwrap()).await
    }

    pub async fn report(&self, request: http::request::Builder) -> Report {
        report_of(self.call(request).await)
    }

    pub fn times(&self) -> Vec<u128> {
        self.log.lock().unwrap().iter().map(|(at, _)| at.as_millis()).collect()
    }

    pub fn headers(&self, name: &str) -> Vec<String> {
        self.log
            .lock()
            .unwrap()
            .iter()
            .map(|(_, headers)| headers[name].to_str().unwrap().to_owned())
            .collect()
    }
}

pub fn report_of<B>(result: Result<Response<B>, Error<Response<B>>>) -> Report {
    result
        .map_or_else(|error| error.report().clone(), |response| response.report().unwrap().clone())
}

/// The outcome, the stop reason and the number of attempts.
pub fn summary(report: &Report) -> String {
    format!(
        "{} {} x{}",
        report.outcome(),
        report.stop_reason().map_or("-", |stop| stop.as_str()),
        report.attempts().len()
    )
}
