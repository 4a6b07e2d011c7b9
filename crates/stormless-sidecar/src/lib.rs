//! Serving HTTP, and forwarding it to an upstream.
//!
//! **This crate is internal** to the `stormless` command, and may change in any release.

pub mod admin;
pub mod client;
pub mod forward;

pub mod server;
pub mod signals;

pub use stormless_core::http::problem::Problem;

/// Any error.
pub type BoxError = Box<dyn std::error::Error + Send + Sync>;

const TARGET: &str = "stormless::net";

/// Locks a mutex whose data no panic can leave half changed.
fn lock<T>(mutex: &std::sync::Mutex<T>) -> std::sync::MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(std::sync::PoisonError::into_inner)
}
