//! `stormless guard`, on every store.

mod cases;
mod crashes;
mod doubtful_answers;
mod hops;
mod reconciling;
mod redirects;
mod rig;
mod settling;
mod sidecar;
