//! How a key is held while its request runs: under a lease, or by a transaction.

pub(crate) mod lease;
#[cfg(feature = "postgres")]
pub(crate) mod transaction;

use std::{convert::Infallible, sync::Arc, time::Duration};

use async_trait::async_trait;
use bytes::Bytes;
use http::{Extensions, StatusCode};

use crate::{
    builder::Shared,
    observe::{self, TARGET},
    redirect::Followed,
    store::{Claim, KeyId, Record, Store, StoreError},
};

/// A store that takes longer than this counts as unavailable.
pub(crate) const STORE_TIMEOUT: Duration = Duration::from_secs(5);
const MAX_TRIES: u32 = 32;

#[async_trait]
pub(crate) trait Keeper: Send + Sync {
    fn store(&self) -> &dyn Store;

    /// Takes a key that is absent, or else takes it over from the redirect that is `followed`.
    async fn claim(
        &self,
        guard: &Arc<Shared>,
        claim: Claim,
        followed: Option<Followed>,
    ) -> Result<Claimed, StoreError>;

    /// How far a key has come, after `cancellation` has been stored if the key was absent.
    async fn look(&self, id: &KeyId, cancellation: Option<&Claim>) -> Result<Seen, StoreError>;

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

/// Runs one operation of a store under its time limit, and reports a failure.
pub(crate) async fn timed<T>(
    operation: &str,
    work: impl Future<Output = Result<T, StoreError>>,
) -> Result<T, StoreError> {
    let result = tokio::time::timeout(STORE_TIMEOUT, work)
        .await
        .unwrap_or_else(|_| Err(StoreError::new("it did not answer in time")));
    result.inspect_err(|error| {
        observe::store_error();
        tracing::warn!(target: TARGET, "the key store could not {operation}: {error}");
    })
}

/// As [`timed`], but `work` is done again after a lost connection. A whole pool can have died while
/// its server is well.
pub(crate) async fn insisting<T, F>(operation: &str, work: impl Fn() -> F) -> Result<T, StoreError>
where
    F: Future<Output = Result<T, StoreError>>,
{
    let tries = async {
        for _ in 1..MAX_TRIES {
            match work().await {
                Err(error) if error.is_disconnect() => {}
                result => return result,
            }
        }
        work().await
    };
    timed(operation, tries).await
}
