//! The core as its drivers see it, on a virtual clock.

#![allow(clippy::unwrap_used, reason = "a failed test panics")]

#[cfg(feature = "config")]
mod config;
mod decisions;
mod histories;
mod rig;
mod storm;
