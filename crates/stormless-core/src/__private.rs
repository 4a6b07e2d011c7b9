//! Methods of public types that only the other stormless crates may call. Nothing here is public
//! API, and any release may change it.

#[cfg(feature = "config")]
pub use crate::config::presets::PresetInternals;
pub use crate::{
    config::{
        key_terms::KeyTermsInternals, root::ConfigInternals, status_check::StatusCheckInternals,
        upstream::UpstreamInternals,
    },
    http::key::KeyInternals,
    transport::{error::TransportErrorInternals, probe::ProbeInternals, signal::SignalInternals},
};
