//! Holding a key under a lease, in any store.

use std::{convert::Infallible, sync::Arc, time::Duration};

use async_trait::async_trait;
use bytes::Bytes;
use tokio::time::{Instant, sleep};

use super::{Claimed, Hold, Keeper, Seen, Settled, Settlement, insisting};
use crate::{
    admission::Reserved,
    builder::Shared,
    observe::TARGET,
    redirect::Followed,
    store::{Claim, KeyId, Store, StoreError, Token},
};

/// How long a settlement that the store did not take is offered again.
const PERSISTENCE: Duration = Duration::from_secs(15 * 60);
/// How long a store that answers again is watched for a claim that lands late.
const WATCH_TIME: Duration = Duration::from_secs(30);
const MAX_PAUSE: Duration = Duration::from_secs(2);

pub(crate) struct Leases(pub Box<dyn Store>);

#[async_trait]
impl Keeper for Leases {
    fn store(&self) -> &dyn Store {
        &*self.0
    }

    async fn look(&self, id: &KeyId, cancellation: Option<&Claim>) -> Result<Seen, StoreError> {
        insisting("look a key up", || async {
            if let Some(cancellation) = cancellation {
                self.0.claim(cancellation).await?;
            }
            // A claim that kept the cancellation out has since been released. The key can still
            // run, so the caller must ask again.
            let missing = if cancellation.is_some() { Seen::Busy } else { Seen::Absent };
            Ok(self.0.get(id).await?.map_or(missing, Seen::Record))
        })
        .await
    }

    async fn claim(
        &self,
        guard: &Arc<Shared>,
        claim: Claim,
        followed: Option<Followed>,
    ) -> Result<Claimed, StoreError> {
        let lease = || Lease {
            guard: guard.clone(),
            id: claim.id,
            token: claim.token,
            redirect: followed.as_ref().map(|followed| followed.answer.clone()),
        };
        let contend = || async {
            // A record can be released, or expire, between the two steps.
            for _ in 0..3 {
                let is_ours = match &followed {
                    Some(followed) => self.0.replace(&followed.token, &claim).await?,
                    None => self.0.claim(&claim).await?,
                };
                if is_ours {
                    return Ok(Claimed::Ours(Box::new(lease())));
                }
                match self.0.get(&claim.id).await? {
                    // An earlier try got through after all.
                    Some(record) if record.token == claim.token => {
                        return Ok(Claimed::Ours(Box::new(lease())));
                    }
                    Some(record) => return Ok(Claimed::Taken(record)),
                    None => {}
                }
            }
            Ok(Claimed::Busy)
        };
        insisting("take a claim", contend).await.inspect_err(|error| {
            // The claim may be stored though nothing will run, and would turn unknown.
            if !error.is_unsupported()
                && let Ok(place) = guard.cleanups.clone().try_acquire_owned()
            {
                tokio::spawn(lease().withdraw(place));
            }
        })
    }
}

struct Lease {
    guard: Arc<Shared>,
    id: KeyId,
    token: Token,
    /// The stored redirect that this claim has replaced. That run did happen, so a release puts it
    /// back and does not free the key.
    redirect: Option<Bytes>,
}

impl Lease {
    /// Returns whether the claim was still ours.
    async fn write(&self, settlement: &Settlement) -> Result<bool, StoreError> {
        let (store, id, token) = (self.guard.keeper.store(), &self.id, &self.token);
        match (settlement, &self.redirect) {
            (Settlement::Keep(answer), _) | (Settlement::Release, Some(answer)) => {
                insisting("record an answer", || {
                    store.finish(id, token, answer, self.guard.settings.retention)
                })
                .await
            }
            (Settlement::Release, None) => {
                insisting("release a key", || store.release(id, token)).await
            }
            (Settlement::Abandon, _) => {
                insisting("end a lease", || store.renew(id, token, Duration::ZERO)).await
            }
        }
    }

    /// Releases a claim that may be stored, or may yet be: one that a stalled store has not
    /// answered can land after the store has said that it holds none.
    async fn withdraw(self, _place: impl Send) {
        let started = Instant::now();
        let mut watched_since = None;
        while started.elapsed() < PERSISTENCE
            && watched_since.is_none_or(|since: Instant| since.elapsed() < WATCH_TIME)
        {
            match self.write(&Settlement::Release).await {
                Ok(true) => return,
                Ok(false) => watched_since = watched_since.or(Some(Instant::now())),
                Err(_) => watched_since = None,
            }
            sleep(Duration::from_millis(500)).await;
        }
    }

    /// Offers `settlement` again until the store takes it. `_share` bounds how many do so.
    async fn persist(self, settlement: Settlement, _share: impl Send) -> bool {
        let (started, mut pause) = (Instant::now(), Duration::from_millis(50));
        while started.elapsed() < PERSISTENCE {
            sleep(pause).await;
            if self.write(&settlement).await.is_ok() {
                return true;
            }
            pause = MAX_PAUSE.min(pause * 2);
        }
        false
    }
}

#[async_trait]
impl Hold for Lease {
    async fn keep_alive(&self) -> Infallible {
        let lease = self.guard.settings.lease;
        loop {
            sleep((lease / 3).max(Duration::from_millis(1))).await;
            // A lease that lapses leaves the key unknown, which is safe, so the run goes on.
            let _ = insisting("renew a lease", || {
                self.guard.keeper.store().renew(&self.id, &self.token, lease)
            })
            .await;
        }
    }

    async fn settle(self: Box<Self>, settlement: Settlement) -> Settled {
        let (settled, size) = match &settlement {
            Settlement::Keep(answer) => (Settled::Kept, answer.len()),
            Settlement::Release => (Settled::Released, 0),
            Settlement::Abandon => (Settled::Unknown, 0),
        };
        let (guard, id) = (self.guard.clone(), self.id);
        match self.write(&settlement).await {
            Ok(true) => {}
            Ok(false) => {
                tracing::warn!(target: TARGET, %id, "a run ended to find its key already settled, so its result may not be the recorded one")
            }
            // Its lease lapses by itself.
            Err(_) if matches!(settlement, Settlement::Abandon) => {}
            // The caller gets the real answer now. Until it is recorded the key stays claimed, so
            // nothing runs twice.
            Err(_) => {
                let mut memory = Reserved::default();
                let has_room = guard.unrecorded.reserve(&mut memory, size.max(1024));
                guard.spawn(async move {
                    if !(has_room && self.persist(settlement, memory).await) {
                        tracing::error!(target: TARGET, %id, "a run's result could not be recorded, so its key may be unknown");
                    }
                });
            }
        }
        settled
    }
}
