//! How a key is held while its request runs: under a lease, or by a transaction.

pub(crate) mod lease;
#[cfg(feature = "postgres")]
pub(crate) mod transaction;
mod withdrawals;

use std::{convert::Infallible, sync::Arc};

use async_trait::async_trait;
use bytes::Bytes;
use http::{Extensions, StatusCode};

use crate::{
    builder::Shared,
    redirect::Followed,
    store::{Claim, KeyId, Record, StoreError, Supervisor},
};

#[async_trait]
pub(crate) trait Keeper: Send + Sync {
    fn supervisor(&self) -> &Arc<Supervisor>;

    /// Whether a store that loses a record loses its write too, so that absence is still proof.
    fn shares_fate_with_writes(&self) -> bool {
        false
    }

    /// Takes a key that is absent, or else takes it over from the redirect that is `followed`.
    async fn claim(
        &self,
        guard: &Arc<Shared>,
        claim: Claim,
        followed: Option<Followed>,
    ) -> Result<Claimed, StoreError>;

    /// How far a key has come, after `cancellation` has been stored if the key was absent.
    async fn look(
        &self,
        guard: &Shared,
        id: &KeyId,
        cancellation: Option<&Claim>,
    ) -> Result<Seen, StoreError>;

    /// What a request with no key runs under, if anything.
    async fn without_key(&self, _guard: &Shared) -> Result<Option<Box<dyn Hold>>, StoreError> {
        Ok(None)
    }
}

pub(crate) enum Seen {
    Absent,
    Record(Record),
    /// As [`Claimed::Busy`].
    Busy,
}

pub(crate) enum Claimed {
    Ours(Box<dyn Hold>),
    Taken(Record),
    /// Someone has the key, and its record cannot be seen.
    Busy,
}

#[async_trait]
pub(crate) trait Hold: Send + Sync {
    /// Gives the handler what it needs.
    fn lend(&self, _request: &mut Extensions) {}

    /// Whether an answer with this status is stored.
    fn keeps(&self, _status: StatusCode) -> bool {
        true
    }

    /// Keeps the hold for as long as it is polled.
    async fn keep_alive(&self) -> Infallible {
        std::future::pending().await
    }

    async fn settle(self: Box<Self>, settlement: Settlement) -> Settled;
}

/// What a run asks for.
pub(crate) enum Settlement {
    Keep(Bytes),
    /// Nothing changed.
    Release,
    /// Something may have changed.
    Abandon,
}

/// What it got.
#[derive(Clone, Copy)]
#[cfg_attr(not(feature = "postgres"), allow(dead_code))]
pub(crate) enum Settled {
    Kept,
    Released,
    Unknown,
    /// The effect and its answer are either both stored or both gone.
    Uncertain,
}
