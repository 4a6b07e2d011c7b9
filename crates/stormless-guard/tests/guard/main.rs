//! The guard as a layer, and its stores. The cases that need a process and sockets are with the
//! `stormless` command's tests.

#![allow(clippy::unwrap_used, reason = "a failed test panics")]
#![allow(clippy::print_stdout, clippy::print_stderr, reason = "some tests print what they measure")]

mod admission;
mod batches;
mod compression;
mod event_streams;
mod formats;
mod layer;
mod listings;
mod same_request;
mod stores;
mod support;
mod transaction;
