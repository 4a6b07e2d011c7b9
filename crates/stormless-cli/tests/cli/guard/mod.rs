//! `stormless guard`, on every store.

mod cases;
mod crashes;
mod doubtful_answers;
mod hops;
mod keepalive;
mod lost_keys;
mod reconciling;
mod redirects;
mod released_stores;
mod rig;
mod settling;
mod sidecar;
mod store_faults;
