//! HTTP calls that survive failures **without duplicate writes and without retry storms**.
//!
//! A client has two decisions to make: *may* this operation be repeated, and *when*. stormless
//! answers the first from the endpoint's contract ([`Safety`]) and from what is known about the
//! last attempt. When it cannot know whether a write happened, the call ends as
//! [`Outcome::Unknown`], and never with a second POST.
//!
//! An [`Engine`] holds the contracts and each upstream's retry budget. Make one and share it.

#![cfg_attr(not(feature = "tower"), allow(dead_code))]

mod body;
mod clock;
mod drive;
mod engine;
mod error;
mod events;
mod exchange;
#[cfg(feature = "config")]
mod file;
mod ids;
mod overrides;
mod report;
#[cfg(feature = "tower")]
pub mod tower;

pub use body::{RequestBody, ResponseBody};
pub use engine::{Engine, EngineBuilder};
pub use error::Error;
#[cfg(feature = "config")]
pub use file::read_config;
pub use overrides::Overrides;
pub use report::{AttemptRecord, Report, ResponseExt};
#[doc(inline)]
pub use stormless_core::{
    Budget, Concurrent, Config, ConfigError, Endpoint, Fault, InvalidKey, Jitter, Key, KeyScope,
    KeyTerms, Outcome, Policy, Probe, Safety, Signal, StopReason, TransportError, Upstream,
};

type BoxError = Box<dyn std::error::Error + Send + Sync>;

/// Locks a mutex whose data no panic can leave half changed.
fn lock<T>(mutex: &std::sync::Mutex<T>) -> std::sync::MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(std::sync::PoisonError::into_inner)
}
