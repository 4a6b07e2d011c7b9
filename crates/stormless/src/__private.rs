//! What only the other stormless crates may use. Nothing here is public API, and any release may
//! change it.

use http::HeaderName;
use stormless_core::routing::Routes;

#[cfg(feature = "tower")]
pub use crate::adapters::tower::recorded::{Declared, Earlier, RecordedCall, Terms};
use crate::{Engine, Key, Overrides, Report, overrides::KeySeed};
pub use crate::{
    adapters::transport::{LentRequest, Transport, TransportCall},
    driver::recorder::Recorder,
    http::body::Reservation,
    ids::new_key,
};

/// The engine's upstreams and contracts.
pub fn routes(engine: &Engine) -> &Routes {
    &engine.0.routes
}

/// Whether some attempt without a final response may have been applied, even if it was a read.
pub fn may_have_arrived(report: &Report) -> bool {
    report.may_have_arrived
}

/// The key and its header, if the engine generated the key.
pub fn generated_key(report: &Report) -> Option<(&HeaderName, &Key)> {
    Some((report.details.as_ref()?.identity.generated_in.as_ref()?, report.key()?))
}

/// A reservation of no bytes yet, within the engine's `max_buffered`.
pub fn reservation(engine: &Engine) -> Reservation {
    engine.0.buffers.empty_reservation()
}

/// Has a generated key made from `seed`, so that the caller can learn it again after a crash.
pub fn with_key_seed(overrides: Overrides, seed: [u8; 32]) -> Overrides {
    Overrides { key_seed: Some(Box::new(KeySeed(seed))), ..overrides }
}

/// Whether [`with_key_seed`] has given it a seed.
pub fn has_key_seed(overrides: &Overrides) -> bool {
    overrides.key_seed.is_some()
}
