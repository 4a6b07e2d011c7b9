//! The real binary, against scripted servers on real sockets.
//!
//! These tests count requests and allow generous time. Exact timing is tested on a virtual clock,
//! in the library and the core.

#![cfg(unix)]
#![allow(clippy::unwrap_used, reason = "a failed test panics")]
#![allow(clippy::print_stdout, clippy::print_stderr, reason = "some tests print what they measure")]

mod adapters;
mod bodies;
mod by_url;
mod callers;
mod check;
mod check_large;
mod docs;
mod drill;
mod faults;
mod forwarding;
mod grpc;
mod guard;
mod header_case;
mod hints;
mod http2;
mod init;
mod journal;
mod key_forms;
mod limits;
mod links;
mod monitoring;
mod operations;
mod plan;
mod presets;
mod proofs;
mod replicas;
mod restarts;
mod rules;
mod secrets;
mod send;
mod simulate;
mod status_checks;
mod storm_control;
mod storms;
mod support;
mod tls;
mod tutorial;
mod usage;
mod writes;
