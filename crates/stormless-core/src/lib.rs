//! Every decision that stormless makes, with no I/O, clock or global RNG: time and randomness are
//! arguments.
//!
//! **This crate is internal.** Depend on `stormless`, which re-exports the types that are kept
//! stable. Everything else here may change in any release.

pub mod backoff;
pub mod call;
pub mod contract;
pub mod date;
pub mod dialect;
#[cfg(feature = "config")]
pub mod file;
pub mod hint;
pub mod json;
mod key;
mod key_terms;
mod outcome;
pub mod path;
pub mod policy;
#[cfg(feature = "config")]
mod presets;
#[cfg(feature = "problem")]
pub mod problem;
pub mod routes;
pub mod rule;
pub mod signal;
pub mod status;
pub mod storm;
pub mod terms;
pub mod time;
mod transport;
pub mod upstream;
pub mod wire;

mod config;
mod config_error;

pub use backoff::Jitter;
pub use config::Config;
pub use config_error::ConfigError;
pub use contract::{Endpoint, Safety};
pub use key::{InvalidKey, Key};
pub use key_terms::{Concurrent, KeyScope, KeyTerms};
pub use outcome::{Outcome, StopReason};
pub use policy::Policy;
#[cfg(feature = "config")]
pub use presets::Preset;
pub use signal::{Fault, Signal};
pub use status::StatusCheck;
pub use storm::{Breaker, Budget, InFlightLimit, SharedPause};
pub use transport::{Probe, Purpose, TransportError};
pub use upstream::Upstream;
