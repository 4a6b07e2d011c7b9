//! The library as its users call it.

#![allow(clippy::unwrap_used, reason = "a failed test panics")]

mod bodies;
mod hooks;
mod hyper;
mod keys;
mod log;
mod mock;
mod operations;
mod reqwest;
mod secrets;
mod spawning;
mod telemetry;
mod timing;
