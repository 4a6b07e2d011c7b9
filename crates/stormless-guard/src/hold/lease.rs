//! Holding a key under a lease, in any store.

use std::{convert::Infallible, sync::Arc, time::Duration};

use async_trait::async_trait;
use bytes::Bytes;
use tokio::time::{Instant, sleep};

use super::{Claimed, Hold, Keeper, Seen, Settled, Settlement, withdrawals::Withdrawals};
use crate::{
    admission::Reserved,
    builder::Shared,
    observe::TARGET,
    redirect::Followed,
    store::{Claim, KeyId, Kind, Record, Store, StoreError, Supervisor, Token},
};

/// How long an answer that the store did not take is offered again.
const PERSISTENCE: Duration = Duration::from_secs(15 * 60);
const MAX_PAUSE: Duration = Duration::from_secs(2);

pub(crate) struct Leases {
    supervisor: Arc<Supervisor>,
    withdrawals: Arc<Withdrawals>,
}

impl Leases {
    pub(crate) fn new(store: Arc<dyn Store>) -> Self {
        let supervisor = Supervisor::new(store);
        Self { withdrawals: Withdrawals::new(supervisor.clone()), supervisor }
    }

    /// The record of `id`, once a claim of this guard's that never ran is out of the way.
    async fn get(&self, guard: &Shared, id: &KeyId) -> Result<Option<Record>, StoreError> {
        let (store, retention) = (self.supervisor.store(), guard.settings.retention);
        match store.get(id).await? {
            Some(record) if self.withdrawals.withdraw(id, &record, retention).await? => {
                store.get(id).await
            }
            found => Ok(found),
        }
    }
}

#[async_trait]
impl Keeper for Leases {
    fn supervisor(&self) -> &Arc<Supervisor> {
        &self.supervisor
    }

    async fn look(
        &self,
        guard: &Shared,
        id: &KeyId,
        cancellation: Option<&Claim>,
    ) -> Result<Seen, StoreError> {
        let look = || async {
            if let Some(cancellation) = cancellation {
                self.supervisor.store().claim(cancellation).await?;
            }
            // A claim that kept the cancellation out has since been released. The key can still
            // run, so the caller must ask again.
            let missing = if cancellation.is_some() { Seen::Busy } else { Seen::Absent };
            Ok(self.get(guard, id).await?.map_or(missing, Seen::Record))
        };
        self.supervisor.run("look a key up", look).await
    }

    async fn claim(
        &self,
        guard: &Arc<Shared>,
        claim: Claim,
        followed: Option<Followed>,
    ) -> Result<Claimed, StoreError> {
        // A claim that is refused here has not been sent, and leaves nothing to withdraw.
        self.supervisor.admit().and_then(|()| self.withdrawals.admit())?;
        let store = self.supervisor.store();
        let lease = || Lease {
            guard: guard.clone(),
            withdrawals: self.withdrawals.clone(),
            id: claim.id,
            token: claim.token,
            redirect: followed.as_ref().map(|followed| followed.answer.clone()),
        };
        let contend = || async {
            // A record can be released, or expire, between the two steps.
            for _ in 0..3 {
                let is_ours = match &followed {
                    Some(followed) => store.replace(&followed.token, &claim).await?,
                    None => store.claim(&claim).await?,
                };
                if is_ours {
                    return Ok(Claimed::Ours(Box::new(lease())));
                }
                match self.get(guard, &claim.id).await? {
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
        self.supervisor.run("take a claim", contend).await.inspect_err(|error| {
            if error.kind() != Kind::Unsupported {
                self.withdrawals.add(claim.id, claim.token, guard.settings.retention);
            }
        })
    }
}

struct Lease {
    guard: Arc<Shared>,
    withdrawals: Arc<Withdrawals>,
    id: KeyId,
    token: Token,
    /// The stored redirect that this claim has replaced. That run did happen, so a release puts it
    /// back and does not free the key.
    redirect: Option<Bytes>,
}

impl Lease {
    /// Returns whether the claim was still ours.
    async fn write(&self, settlement: &Settlement) -> Result<bool, StoreError> {
        let supervisor = self.guard.keeper.supervisor();
        let (store, id, token) = (supervisor.store(), &self.id, &self.token);
        match (settlement, &self.redirect) {
            (Settlement::Keep(answer), _) | (Settlement::Release, Some(answer)) => {
                let finish = || store.finish(id, token, answer, self.guard.settings.retention);
                supervisor.run("record an answer", finish).await
            }
            (Settlement::Release, None) => {
                supervisor.run("release a key", || store.release(id, token)).await
            }
            (Settlement::Abandon, _) => {
                supervisor.run("end a lease", || store.renew(id, token, Duration::ZERO)).await
            }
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
        let (supervisor, lease) = (self.guard.keeper.supervisor(), self.guard.settings.lease);
        loop {
            sleep((lease / 3).max(Duration::from_millis(1))).await;
            // A lease that lapses leaves the key unknown, which is safe, so the run goes on.
            let renew = || supervisor.store().renew(&self.id, &self.token, lease);
            let _ = supervisor.run("renew a lease", renew).await;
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
            Err(_) if matches!(settlement, Settlement::Release) => {
                self.withdrawals.add(id, self.token, guard.settings.retention);
            }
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
