//! The library as its users call it.

#![allow(clippy::unwrap_used, reason = "a failed test panics")]

mod bodies;
mod log;
mod mock;
mod secrets;
mod timing;
