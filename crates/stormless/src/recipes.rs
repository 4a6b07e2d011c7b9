//! Recipes. Each one runs as a test.
//!
//! # Coming from reqwest-retry
//!
//! Where you had this, which sends a POST again when its response is lost and ignores `Retry-After`:
//!
//! ```text
//! let policy = ExponentialBackoff::builder().build_with_max_retries(3);
//! let client = ClientBuilder::new(reqwest::Client::new())
//!     .with(RetryTransientMiddleware::new_with_policy(policy))
//!     .build();
//! ```
//!
//! write this. The client has the same type, so the code that uses it stays as it is.
//!
//! ```
//! # fn main() -> Result<(), Box<dyn std::error::Error>> {
//! let engine = stormless::Engine::default();
//! let client: reqwest_middleware::ClientWithMiddleware = engine.reqwest(reqwest::Client::builder())?.build();
//! # Ok(())
//! # }
//! ```
//!
//! | reqwest-retry | stormless |
//! |---|---|
//! | `build_with_max_retries(3)` | The default. [`Policy::max_attempts`] counts the first request too. |
//! | `retry_bounds(min, max)` | [`Policy::base`] and [`Policy::cap`] |
//! | `build_with_total_retry_duration` | [`Policy::deadline`]. **It is 30 s by default**, and ends a running attempt too. |
//! | `RetryableStrategy` | [`Policy::retry_on`], or [`EngineBuilder::classifier`] |
//! | Retries every 5xx | 500 is not transient unless you list it. |
//! | Retries every method | A POST or PATCH needs a contract, or proof that it was not applied. |
//! | Refuses a streamed or multipart body | Replays it, up to [`Policy::replay_limit`]. |
//!
//! Two more things change. A write's redirect is no longer followed. And a call that gives up with
//! no response is an `Error::Middleware`, so `is_timeout()` and `is_connect()` are false for it; ask
//! its [`Report`] instead.
//!
//! # What to do with `unknown`
//!
//! The write may have happened. Do not report it as failed, and do not send it as a new one. Store
//! its key and its first-sent time beside the operation. Then look the write up, or take it up: a
//! call with that key, those bytes and that time cannot duplicate it, and sends nothing once the
//! key has expired. If the server keeps keys for each credential, use the same credentials too.
//!
//! ```
//! use stormless::{Engine, Overrides, Safety, reqwest::ErrorExt};
//!
//! # #[tokio::main(flavor = "current_thread")]
//! # async fn main() -> Result<(), Box<dyn std::error::Error>> {
//! # use stormless_faults::{Server, Step};
//! # let service = Server::start([Step::status(500), Step::status(201)])?;
//! # let url = service.url("/payments");
//! let client = Engine::default().reqwest(reqwest::Client::builder())?.build();
//! let pay = |overrides| client.post(&url).body("cents=1999").with_extension(overrides).send();
//! let keyed = Overrides::new().safety(Safety::Key);
//!
//! let (key, first_sent) = match pay(keyed.clone()).await {
//!     Err(error) if error.is_unknown() => {
//!         let report = error.as_stormless().unwrap().report();
//!         (report.key().unwrap().clone(), report.first_sent().unwrap())
//!     }
//!     other => panic!("in this example the service answers 500: {other:?}"),
//! };
//!
//! // Later, perhaps in another process:
//! let response = pay(keyed.key(key).first_sent(first_sent)).await?;
//! assert_eq!(response.status(), 201);
//! # let keys: Vec<_> = service.requests().iter().map(|r| r.header("idempotency-key").unwrap().to_owned()).collect();
//! # assert_eq!(keys[0], keys[1]);
//! # Ok(())
//! # }
//! ```
//!
//! A key that the engine made is lost if your process dies, or drops the call's future. Where that
//! matters, make the key yourself and store it before the call. Without any key, an `unknown` write
//! can only be looked up.
//!
//! # Signing each attempt
//!
//! A signature or a token can expire during a pause, so make it in the hook.
//!
//! ```
//! use stormless::{Config, Engine, Upstream};
//!
//! # async fn fresh_token() -> std::io::Result<String> { Ok("t".into()) }
//! let config = Config::new().upstream(Upstream::new("orders", "https://orders.example"));
//! let engine = Engine::builder(config)
//!     .before_attempt(|mut request| async move {
//!         if request.upstream() == "orders" {
//!             let bearer = format!("Bearer {}", fresh_token().await?);
//!             request.headers_mut().insert("authorization", bearer.parse()?);
//!         }
//!         Ok(request)
//!     })
//!     .build()?;
//! # Ok::<(), stormless::ConfigError>(())
//! ```
//!
//! # Reading a vendor's own signals
//!
//! This vendor throttles with a 403, and documents that it does so before doing anything.
//!
//! ```
//! use stormless::{Config, Engine};
//!
//! # #[tokio::main(flavor = "current_thread")]
//! # async fn main() -> Result<(), Box<dyn std::error::Error>> {
//! # use stormless_faults::{Server, Step};
//! # let service = Server::start([Step::status(403).header("x-throttled", "1"), Step::status(201)])?;
//! # let url = service.url("/orders");
//! let engine = Engine::builder(Config::new())
//!     .classifier(|head, signal| match head.headers().contains_key("x-throttled") {
//!         true => signal.transient(true).not_applied(),
//!         false => signal,
//!     })
//!     .build()?;
//!
//! let client = engine.reqwest(reqwest::Client::builder())?.build();
//! assert_eq!(client.post(url).send().await?.status(), 201);
//! # Ok(())
//! # }
//! ```
//!
//! # Passing on your own deadline
//!
//! Work for a caller who has already given up only adds load.
//!
//! ```
//! use std::time::{Duration, Instant};
//! use stormless::{Engine, Overrides, StopReason, reqwest::ErrorExt};
//!
//! # #[tokio::main(flavor = "current_thread")]
//! # async fn main() -> Result<(), Box<dyn std::error::Error>> {
//! # let service = stormless_faults::Server::start([stormless_faults::Step::stall()])?;
//! # let url = service.url("/orders/17");
//! let client = Engine::default().reqwest(reqwest::Client::builder())?.build();
//! let my_deadline = Instant::now() + Duration::from_millis(200);
//!
//! let sent = client.get(url).with_extension(Overrides::new().no_later_than(my_deadline)).send();
//! let error = sent.await.unwrap_err().into_stormless()?;
//! assert_eq!(error.report().stop_reason(), Some(StopReason::DeadlineExhausted));
//! # Ok(())
//! # }
//! ```

#[cfg(doc)]
use crate::{EngineBuilder, Policy, Report};
