//! The library as its users call it.

#![allow(clippy::unwrap_used, reason = "a failed test panics")]

mod bodies;
mod hooks;
mod hyper;
mod log;
mod mock;
mod operations;
mod reqwest;
mod secrets;
mod telemetry;
mod timing;
