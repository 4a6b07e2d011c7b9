//! The engine as a `reqwest-middleware` middleware.
//!
//! ```
//! use stormless::{Engine, Outcome, ResponseExt};
//!
//! # #[tokio::main(flavor = "current_thread")]
//! # async fn main() -> Result<(), Box<dyn std::error::Error>> {
//! # use stormless_faults::{Server, Step};
//! # let service = Server::start([Step::status(503), Step::status(200).body("order 17")])?;
//! # let url = service.url("/orders/17");
//! let client = Engine::default().reqwest(reqwest::Client::builder())?.build();
//!
//! let response = client.get(url).send().await?;
//! assert_eq!(response.outcome(), Some(Outcome::Answered));
//! assert_eq!(response.error_for_status()?.text().await?, "order 17");
//! # Ok(())
//! # }
//! ```
//!
//! A call that has a response and is not `unknown` is `Ok`, whatever its status, as in reqwest.
//! `unknown` is always an `Err`, which [`ErrorExt`] opens. Give [`Overrides`] with
//! `RequestBuilder::with_extension`.
//!
//! The errors that reqwest itself makes from a response, in `error_for_status`, `bytes`, `text` and
//! `json`, hold its whole URL. Call `without_url` on them before you log them.
//!
//! Middleware that is added after this one runs once for each attempt, and must not retry.

mod send;
mod setup;

use ::reqwest::{Body, Request, Response};
use http::{Extensions, Method};
use reqwest_middleware::{ClientBuilder, Middleware, Next, RequestBuilder};

use crate::{
    Engine, Outcome, Overrides, Report, ResponseExt, UnknownWrite,
    http::prepared::{CallerRequest, PreparedRequest},
    report::sealed::Sealed,
};

/// The error of a call through reqwest, which holds the last response.
pub type Error = crate::Error<Response>;

impl Engine {
    /// Builds `client` for this engine, and puts the middleware on it. Add your own, or call
    /// `build`.
    ///
    /// This replaces some of the client's settings, so that a connect error really proves that a
    /// write was not sent, and a response is not lost to a slip in its head:
    ///
    /// - reqwest's own retries are off;
    /// - only a read follows redirects, up to ten and only to other reads, so a write's 3xx is its
    ///   final response;
    /// - connecting ends with the policy's `connect_timeout`, or with the attempt;
    /// - a response may have a space before a header's colon, or a folded header.
    ///
    /// # Errors
    ///
    /// If reqwest cannot build the client.
    pub fn reqwest(&self, client: ::reqwest::ClientBuilder) -> ::reqwest::Result<ClientBuilder> {
        Ok(ClientBuilder::new(setup::apply(client, self.clone()).build()?)
            .with(self.middleware().assume_no_redirects()))
    }

    /// The middleware for a client that you have built yourself. Prefer [`Engine::reqwest`].
    ///
    /// Such a client may follow a POST's redirect and then fail, which looks the same as a POST
    /// that never left. So nothing counts as proof that a write was not applied: not a connect
    /// error, nor the contract's `not_applied`. Reads and protected writes are retried as usual.
    ///
    /// **Build the client with `retry(reqwest::retry::never())`.** By default reqwest resends a
    /// request after an HTTP/2 GOAWAY, though its head may have arrived, and the engine cannot see
    /// that. Nor can it see that a write was redirected to its own URL: a 4xx from that second
    /// request passes for the write's final response.
    pub fn middleware(&self) -> RetryMiddleware {
        RetryMiddleware { engine: self.clone(), may_redirect_writes: true }
    }
}

/// Makes each request a call through the engine.
#[derive(Clone, Debug)]
#[must_use]
pub struct RetryMiddleware {
    engine: Engine,
    may_redirect_writes: bool,
}

impl RetryMiddleware {
    /// Vouches that the client was built with `redirect::Policy::none()` and `retry::never()`, so
    /// that connect errors and `not_applied` count as proof. If it was not, writes can be duplicated.
    pub fn assume_no_redirects(self) -> Self {
        Self { may_redirect_writes: false, ..self }
    }
}

#[async_trait::async_trait]
impl Middleware for RetryMiddleware {
    async fn handle(
        &self,
        mut request: Request,
        extensions: &mut Extensions,
        next: Next<'_>,
    ) -> reqwest_middleware::Result<Response> {
        let mut overrides = extensions.get::<Overrides>().cloned().map(Box::new);
        let mut method = request.method().clone();
        if let Some(Reconciling(written_with, write)) = extensions.remove() {
            (method, overrides) =
                (written_with, Some(Box::new(write.apply_to(*overrides.unwrap_or_default()))));
        }
        let body = request.body_mut().take();
        let has_body = body.is_some();
        let (engine, may_redirect_writes) = (&*self.engine.0, self.may_redirect_writes);
        let headers = std::mem::take(request.headers_mut());
        let caller = CallerRequest { method, headers, body, overrides, may_redirect_writes };
        let target = setup::target(request.url());
        let mut prepared = PreparedRequest::new(engine, &target, caller);
        let mut client = send::NextMiddleware {
            request: &request,
            has_body,
            extensions,
            next,
            may_redirect_writes,
        };
        let mut response = None;
        let ended =
            crate::http::send(engine, &mut prepared, &target, &mut client, 0, &mut response).await;
        ended
            .into_result(response, |response| Response::from(response.map(Body::wrap)))
            .map_err(reqwest_middleware::Error::middleware)
    }
}

/// Finds out what became of `write`, which was made with `request`. That request is not sent: it
/// gives the contract, the credentials, and the values for the status check's path.
///
/// ```no_run
/// # async fn settle(client: reqwest_middleware::ClientWithMiddleware, report: stormless::Report) -> Result<(), Box<dyn std::error::Error>> {
/// if let Some(write) = report.unknown_write() {
///     let request = client.post("https://orders.example/v1/orders").bearer_auth("…");
///     let outcome = stormless::reqwest::reconcile(request, write.cancel(true)).await?.outcome();
/// }
/// # Ok(())
/// # }
/// ```
///
/// # Errors
///
/// If the request cannot be built, or does not reach an engine's middleware.
pub async fn reconcile(
    mut request: RequestBuilder,
    write: UnknownWrite,
) -> reqwest_middleware::Result<Report> {
    let mut extensions = std::mem::take(request.extensions());
    let (client, request) = request.build_split();
    let mut request = request?;
    // A client that lacks the middleware then sends a read, and not the write once more.
    let method = std::mem::replace(request.method_mut(), Method::OPTIONS);
    extensions.insert(Reconciling(method, write));
    match client.execute_with_extensions(request, &mut extensions).await {
        Ok(response) => response.report().cloned().ok_or_else(|| {
            reqwest_middleware::Error::middleware(std::io::Error::other(
                "the client has no stormless middleware",
            ))
        }),
        Err(error) => Ok(error
            .into_stormless()
            .map_err(reqwest_middleware::Error::without_url)?
            .into_parts()
            .0),
    }
}

/// Tells the middleware to look a write up. It carries the write's real method.
#[derive(Clone)]
struct Reconciling(Method, UnknownWrite);

impl Sealed for Response {}

impl ResponseExt for Response {
    fn report(&self) -> Option<&Report> {
        self.extensions().get()
    }
}

/// Reaches the engine's [`Error`] inside reqwest-middleware's.
pub trait ErrorExt: Sealed + Sized {
    /// The engine's error, unless this one came from somewhere else, such as a bad URL.
    fn as_stormless(&self) -> Option<&Error>;

    /// The engine's error by value, to take the last response out of it.
    ///
    /// # Errors
    ///
    /// This error itself, if it is not the engine's.
    fn into_stormless(self) -> Result<Error, Self>;

    /// Whether a write may have happened.
    fn is_unknown(&self) -> bool {
        self.as_stormless().is_some_and(|error| error.outcome() == Outcome::Unknown)
    }
}

impl Sealed for reqwest_middleware::Error {}

impl ErrorExt for reqwest_middleware::Error {
    fn as_stormless(&self) -> Option<&Error> {
        match self {
            Self::Middleware(error) => error.downcast_ref(),
            Self::Reqwest(_) => None,
        }
    }

    fn into_stormless(self) -> Result<Error, Self> {
        match self {
            Self::Middleware(error) => error.downcast().map_err(Self::Middleware),
            other => Err(other),
        }
    }
}
