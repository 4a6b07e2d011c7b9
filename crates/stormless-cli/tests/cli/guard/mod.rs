//! `stormless guard`, on every store.

mod cases;
mod crashes;
mod reconciling;
mod rig;
mod settling;
mod sidecar;
