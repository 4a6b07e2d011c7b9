//! The ways to make a call through the engine. Each one turns its caller's request into a
//! [`Plan`](crate::driver::plan::Plan), supplies a way to make one attempt, and runs the one loop
//! in [`driver`](crate::driver).
//!
//! The adapters for HTTP clients share [`http`](mod@crate::http), and only implement its `Client`.

pub(crate) mod closure;
#[cfg(feature = "hyper")]
pub mod hyper;
#[cfg(feature = "reqwest")]
pub mod reqwest;
#[cfg(feature = "tower")]
pub mod tower;
pub(crate) mod transport;
