//! The sidecars and their parts, in this process and on real loopback sockets. The `stormless`
//! command's own tests cover flags, signals and real stores.

#![allow(clippy::unwrap_used, reason = "a failed test panics")]

mod client;
mod direct;
mod forward;
mod guard;
mod proxy;
mod server;
mod support;
