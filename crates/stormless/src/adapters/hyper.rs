//! Lets hyper-util's client prove that a request was not sent.
//!
//! The bare client works under the [tower layer](crate::tower) too, but then a write is `unknown`
//! even after a refused connection, and `connect_timeout` does not apply.
//!
//! ```
//! use hyper_util::{client::legacy::Client, rt::TokioExecutor};
//! use stormless::{Engine, Outcome, hyper::HyperClient};
//! use tower::{ServiceBuilder, ServiceExt};
//!
//! # #[tokio::main(flavor = "current_thread")]
//! # async fn main() -> Result<(), Box<dyn std::error::Error>> {
//! # let down = stormless_faults::Server::builder().closed().start([])?;
//! # let url = down.url("/orders");
//! let hyper = Client::builder(TokioExecutor::new()).build_http();
//! let client = ServiceBuilder::new().layer(Engine::default().layer()).service(HyperClient::new(hyper));
//!
//! // Nothing listens at this URL, so the POST is retried, and provably changes nothing.
//! let request = http::Request::post(url).body("sku=A1".to_owned())?;
//! let error = client.oneshot(request).await.unwrap_err();
//! assert_eq!((error.outcome(), error.report().attempts().len()), (Outcome::Failed, 4));
//! # Ok(())
//! # }
//! ```

use std::{
    fmt,
    future::poll_fn,
    pin::Pin,
    task::{Context, Poll},
};

use ::hyper::body::Incoming;
use http::{Request, Response};
use http_body::Body;
use hyper_util::client::legacy::{
    Client,
    connect::{Connect, capture_connection},
};
use stormless_core::__private::ProbeInternals;
use tower_service::Service;

use crate::{BoxError, Probe, RequestBody, TransportError, http::hyper_error::diagnose};

/// hyper-util's client, reporting to the engine whether each request has left. Other layers may
/// stand between the two.
pub struct HyperClient<C, B = RequestBody>(Client<C, B>);

impl<C, B> HyperClient<C, B> {
    /// Wraps `client`.
    pub fn new(client: Client<C, B>) -> Self {
        Self(client)
    }
}

impl<C, B> Service<Request<B>> for HyperClient<C, B>
where
    C: Connect + Clone + Send + Sync + 'static,
    B: Body<Data: Send, Error: Into<BoxError>> + Send + Unpin + 'static,
{
    type Response = Response<Incoming>;
    type Error = TransportError;
    type Future = Pin<Box<dyn Future<Output = Result<Response<Incoming>, TransportError>> + Send>>;

    fn poll_ready(&mut self, _: &mut Context<'_>) -> Poll<Result<(), TransportError>> {
        Poll::Ready(Ok(()))
    }

    fn call(&mut self, mut request: Request<B>) -> Self::Future {
        let probe = request.extensions_mut().remove::<Probe>().unwrap_or_else(Probe::unwatched);
        probe.watch_body();
        let connection = capture_connection(&mut request);
        let mut sent = self.0.request(request);
        probe.hold();
        Box::pin(async move {
            let mut is_released = false;
            // The client hands a request over within the poll in which it finds a connection, and
            // says so only afterwards. So each poll until then is counted as a send beforehand, and
            // taken back if it found no connection.
            let result = poll_fn(|cx| {
                if !is_released {
                    probe.release()?;
                }
                let polled = Pin::new(&mut sent).poll(cx);
                is_released = connection.connection_metadata().is_some();
                if !is_released {
                    probe.take_back();
                }
                polled.map(Ok::<_, TransportError>)
            });
            let response = result.await?.map_err(|error| {
                let diagnosis = diagnose(&error, probe.was_body_polled());
                if is_released && diagnosis.is_unprocessed {
                    probe.take_back();
                }
                diagnosis.error
            })?;
            if response.status().is_redirection() {
                probe.note_redirect();
            }
            Ok(response)
        })
    }
}

impl<C: Clone, B> Clone for HyperClient<C, B> {
    fn clone(&self) -> Self {
        Self(self.0.clone())
    }
}

impl<C, B> fmt::Debug for HyperClient<C, B> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("HyperClient").finish_non_exhaustive()
    }
}
