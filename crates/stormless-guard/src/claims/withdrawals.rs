//! Takes back the claims whose run never began.
//!
//! A claim that failed may have been stored all the same, or may yet be: a stalled store runs what
//! it was sent once it wakes. Left alone, such a claim would turn into an unknown key. So the guard
//! remembers each of them, and looks for them among the store's claimed keys.

use std::{
    collections::{HashSet, VecDeque},
    sync::{Arc, Mutex, MutexGuard, PoisonError, Weak},
    time::Duration,
};

use tokio::{
    sync::Notify,
    task::JoinSet,
    time::{Instant, sleep, timeout},
};

use crate::{
    record::RequestSummary,
    store::{KeyId, Record, State, StoreError, Supervisor, Token},
};

/// How many claims are remembered, in 4 MiB. Once that many have yet to be looked for, no new claim
/// is made.
const CAPACITY: usize = 65_536;
/// How long a store that responds is watched for a claim that lands late.
const WATCH_TIME: Duration = Duration::from_secs(3600);
const MIN_PAUSE: Duration = Duration::from_millis(200);
const MAX_PAUSE: Duration = Duration::from_secs(5);
const AT_ONCE: usize = 16;

pub(crate) struct Withdrawals {
    supervisor: Arc<Supervisor>,
    claims: Mutex<Claims>,
    added: Arc<Notify>,
}

#[derive(Default)]
struct Claims {
    /// Those that no sweep has looked for yet.
    new: Vec<(KeyId, Token)>,
    /// The others, with the time of their first sweep. The oldest is first.
    watched: VecDeque<(KeyId, Token, Instant)>,
    has_sweeper: bool,
}

impl Claims {
    fn all(&self) -> impl Iterator<Item = (&KeyId, &Token)> {
        let watched = self.watched.iter().map(|(id, token, _)| (id, token));
        self.new.iter().map(|(id, token)| (id, token)).chain(watched)
    }
}

impl Withdrawals {
    pub(crate) fn new(supervisor: Arc<Supervisor>) -> Arc<Self> {
        Arc::new(Self { supervisor, claims: Mutex::default(), added: Arc::default() })
    }

    /// Fails if a claim that is made now could not be remembered.
    pub(crate) fn admit(&self) -> Result<(), StoreError> {
        if self.claims().new.len() >= CAPACITY {
            return Err(StoreError::new("too many claims have failed"));
        }
        Ok(())
    }

    /// Remembers a claim under which nothing has been applied, and nothing ever will be.
    /// `retention` is for a redirect that has to be put back.
    pub(crate) fn add(self: &Arc<Self>, id: KeyId, token: Token, retention: Duration) {
        let mut claims = self.claims();
        if claims.new.len() + claims.watched.len() >= CAPACITY {
            claims.watched.pop_front();
        }
        claims.new.push((id, token));
        if !std::mem::replace(&mut claims.has_sweeper, true) {
            tokio::spawn(sweep_often(Arc::downgrade(self), self.added.clone(), retention));
        }
        self.added.notify_one();
    }

    /// Takes `record` back if it is one of these claims, and says whether it was.
    pub(crate) async fn withdraw(
        &self,
        id: &KeyId,
        record: &Record,
        retention: Duration,
    ) -> Result<bool, StoreError> {
        let is_claimed = matches!(record.state, State::Running | State::Unknown);
        if !(is_claimed && self.claims().all().any(|(_, token)| *token == record.token)) {
            return Ok(false);
        }
        // The follow-up to a redirect took that redirect's record over, and its run did happen.
        let store = self.supervisor.store();
        match RequestSummary::decode(&record.request).and_then(|summary| summary.last_redirect()) {
            Some(redirect) => store.finish(id, &record.token, &redirect, retention).await?,
            None => store.release(id, &record.token).await?,
        };
        Ok(true)
    }

    /// Withdraws those of the claims that the store holds now.
    async fn sweep(self: &Arc<Self>, retention: Duration) -> Result<(), StoreError> {
        let (count, wanted): (usize, HashSet<KeyId>) = {
            let claims = self.claims();
            (claims.new.len(), claims.all().map(|(id, _)| *id).collect())
        };
        let (store, mut cursor) = (self.supervisor.store(), None);
        loop {
            let list = || store.list(true, cursor.as_deref());
            let mut page = self.supervisor.run_maintenance("list the claimed keys", list).await?;
            page.ids.retain(|id| wanted.contains(id));
            for ids in page.ids.chunks(AT_ONCE) {
                let tasks: JoinSet<_> =
                    ids.iter().map(|id| self.clone().read_and_withdraw(*id, retention)).collect();
                tasks.join_all().await.into_iter().collect::<Result<(), _>>()?;
            }
            cursor = page.next;
            if cursor.is_none() {
                break;
            }
        }
        let (Claims { new, watched, .. }, now) = (&mut *self.claims(), Instant::now());
        watched.retain(|(_, _, since)| now - *since < WATCH_TIME);
        watched.extend(new.drain(..count).map(|(id, token)| (id, token, now)));
        Ok(())
    }

    async fn read_and_withdraw(
        self: Arc<Self>,
        id: KeyId,
        retention: Duration,
    ) -> Result<(), StoreError> {
        let work = || async {
            match self.supervisor.store().get(&id).await? {
                Some(record) => self.withdraw(&id, &record, retention).await.map(drop),
                None => Ok(()),
            }
        };
        self.supervisor.run_maintenance("withdraw a claim", work).await
    }

    /// Whether there is nothing left to look for. The next claim then starts another sweeper.
    fn retire_sweeper(&self) -> bool {
        let mut claims = self.claims();
        let is_done = claims.all().next().is_none();
        claims.has_sweeper = !is_done;
        is_done
    }

    fn claims(&self) -> MutexGuard<'_, Claims> {
        self.claims.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

/// Sweeps soon after a failure, and then ever less often.
async fn sweep_often(withdrawals: Weak<Withdrawals>, added: Arc<Notify>, retention: Duration) {
    let mut pause = Duration::ZERO;
    loop {
        sleep(MIN_PAUSE).await;
        let is_woken = timeout(pause, added.notified()).await.is_ok();
        let Some(withdrawals) = withdrawals.upgrade() else { return };
        pause = match withdrawals.sweep(retention).await {
            Ok(()) if withdrawals.retire_sweeper() => return,
            Ok(()) if !is_woken => MAX_PAUSE.min(pause * 2),
            _ => MIN_PAUSE,
        };
    }
}
