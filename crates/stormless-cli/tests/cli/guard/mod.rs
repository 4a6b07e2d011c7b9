//! `stormless guard`, on every store.

mod cases;
mod crashes;
mod rig;
mod settling;
mod sidecar;
