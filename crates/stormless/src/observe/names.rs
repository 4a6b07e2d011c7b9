//! The names under which a call is logged.

use stormless_core::routing::{Contract, ResolvedUpstream, UNLISTED};

#[derive(Clone, Copy, Debug)]
pub(crate) struct Names<'a> {
    pub upstream: &'a str,
    pub endpoint: &'a str,
}

impl<'a> Names<'a> {
    /// An unlisted endpoint's path is left out: it would make labels unbounded, and may be a secret.
    #[inline]
    pub(crate) fn of(upstream: &'a ResolvedUpstream, contract: &'a Contract) -> Self {
        Self { upstream: &upstream.name, endpoint: contract.label.as_deref().unwrap_or(UNLISTED) }
    }
}
