//! Drills, the storm simulator, and their reports.
//!
//! **This crate is internal.** Use it through `stormless drill` and `stormless simulate`.

pub mod drill;
pub mod simulate;
