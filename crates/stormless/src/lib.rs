//! HTTP calls that survive failures **without duplicate writes and without retry storms**.
//!
//! A client has two decisions to make: *may* this operation be repeated, and *when*. stormless
//! answers the first from the endpoint's contract ([`Safety`]) and from what is known about the
//! last attempt. When it cannot know whether a write happened, the call ends as
//! [`Outcome::Unknown`], and never with a second POST. Where the endpoint has a [`StatusCheck`],
//! it first tries to find out.
//!
//! An [`Engine`] holds the contracts and each upstream's storm control. Make one and share it. It
//! has three adapters, which all run the same loop:
//!
//! | For | Start at | Feature |
//! |---|---|---|
//! | reqwest | `Engine::reqwest` | `reqwest` |
//! | Any client that speaks `http` types | `Engine::layer` | `tower` (default), and `hyper` for hyper-util's client |
//! | SDKs and other transports, async or blocking | [`Engine::operation`] | none |
//!
//! The feature `config` reads `stormless.toml`, and `metrics` records through the `metrics` facade.
//! With `reqwest` on, the `recipes` module shows how to move from reqwest-retry, and what to do
//! with `unknown`.
//!
//! Async calls need a tokio runtime with its timer on. Their futures are `Send`, and dropping one
//! ends its call.

// What the HTTP adapters share is built in any case, and each of them uses most of it.
#![cfg_attr(not(all(feature = "tower", feature = "reqwest")), allow(dead_code))]

#[doc(hidden)]
pub mod __private;
mod adapters;
mod driver;
mod engine;
mod error;
#[cfg(feature = "config")]
mod file;
mod hooks;
mod http;
mod ids;
mod observe;
mod overrides;
#[cfg(feature = "reqwest")]
pub mod recipes;
mod reconcile;
mod report;

pub use adapters::closure::{Attempt, CheckAnswer, CheckedOperation, Operation, Reported};
#[cfg(feature = "hyper")]
pub use adapters::hyper;
#[cfg(feature = "reqwest")]
pub use adapters::reqwest;
#[cfg(feature = "tower")]
pub use adapters::tower;
pub use engine::{Engine, EngineBuilder};
pub use error::Error;
#[cfg(feature = "config")]
pub use file::read_config;
pub use hooks::{Outgoing, ResponseHead};
pub use overrides::Overrides;
pub use reconcile::UnknownWrite;
pub use report::{AttemptRecord, CheckRecord, Report, ResponseExt};
#[cfg(feature = "config")]
#[doc(inline)]
pub use stormless_core::Preset;
#[doc(inline)]
pub use stormless_core::call::Found;
#[doc(inline)]
pub use stormless_core::{
    Breaker, Budget, Concurrent, Config, ConfigError, Endpoint, Fault, InFlightLimit, InvalidKey,
    Jitter, Key, KeyScope, KeyTerms, Outcome, Policy, Probe, Safety, SharedPause, Signal,
    StatusCheck, StopReason, TransportError, Upstream,
};

pub use self::http::body::{RequestBody, ResponseBody};

type BoxError = Box<dyn std::error::Error + Send + Sync>;

/// Locks a mutex whose data no panic can leave half changed.
fn lock<T>(mutex: &std::sync::Mutex<T>) -> std::sync::MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(std::sync::PoisonError::into_inner)
}
