//! The server's side of the `Idempotency-Key` contract: a tower layer that runs a keyed request
//! **at most once**, whatever crashes, and replays its answer.
//!
//! ```
//! use axum::{Router, routing::post};
//! use stormless_guard::{Guard, scope, store::SqliteStore};
//!
//! # #[tokio::main(flavor = "current_thread")]
//! # async fn main() -> Result<(), Box<dyn std::error::Error>> {
//! # let folder = tempfile::tempdir()?;
//! # let path = folder.path().join("keys.db");
//! let store = SqliteStore::open(path).await?;
//! let guard = Guard::builder(store, scope::header("x-account-id".parse()?)).build();
//! let app: Router = Router::new().route("/orders", post(async || "created")).layer(guard.clone());
//! // Serve `app`. When the server has stopped, let the runs whose callers have left finish:
//! guard.drained().await;
//! # Ok(())
//! # }
//! ```
//!
//! A new key is claimed durably before the handler runs, and the answer is stored durably before
//! the caller gets it. If the process dies in between, the key is *unknown* and is never run again
//! by itself. With PostgreSQL, `Guard::in_transaction` closes that window too.
//!
//! The guard also answers `GET` and `DELETE /.stormless/keys/{key}`, below any prefix, with which a
//! caller looks a key up or cancels it. [`keys`] is for operators.
//!
//! Put the guard inside your authentication, so that a replay is authenticated too, and outside
//! any router that strips a prefix, so that it sees the whole path.
//!
//! | Feature | Adds |
//! |---|---|
//! | `sqlite` (default), `postgres`, `redis`, `memory` | That [`store`] |
//! | `conformance` | The checks that every store must pass, to run on your own |
//! | `metrics` | Metrics through the `metrics` facade |
//!
//! With `postgres`, sqlx 0.9 is part of this crate's API, since a pool and a transaction are shared
//! with your code. No other store's driver is.

mod admission;
mod answer;
mod body;
mod builder;
#[cfg(feature = "conformance")]
pub mod conformance;
mod fingerprint;
mod flow;
mod handler;
mod hash;
mod hold;
mod key;
mod keyed;
pub mod keys;
mod layer;
mod loss;
mod observe;
mod redirect;
mod refusal;
mod run;
pub mod scope;
mod status;
pub mod store;
mod upkeep;

pub use body::{Body, InnerBody};
pub use builder::{Guard, GuardBuilder, RetryingHop};
pub use handler::{CallerDeadline, InDoubt, NotApplied};
#[cfg(feature = "postgres")]
pub use hold::transaction::{Transaction, TransactionEnded, TransactionLock};
pub use layer::{Guarded, InnerService, ResponseFuture};

type BoxError = Box<dyn std::error::Error + Send + Sync>;
