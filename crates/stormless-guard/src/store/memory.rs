//! Keys in memory, for tests.

use std::{
    collections::HashMap,
    fmt,
    sync::{Arc, Mutex, MutexGuard, PoisonError},
    time::Duration,
};

use stormless_core::time::FOREVER;
use tokio::time::Instant;

use super::{Claim, KeyId, Page, Record, Store, StoreError, Token, async_trait, row};
use crate::record::{StoredResponse, is_doubtful};

/// Keys in this process's memory, for tests. **A restart forgets them**, which brings duplicates
/// back. When it is full it refuses new claims; it never evicts a live key. Clones share the keys.
#[derive(Clone)]
pub struct MemoryStore {
    capacity: usize,
    entries: Arc<Mutex<HashMap<KeyId, Entry>>>,
}

struct Entry {
    token: Token,
    request: String,
    claimed_at: i64,
    state: &'static str,
    answer: Option<Vec<u8>>,
    ends: Instant,
}

impl Entry {
    fn of(claim: &Claim) -> Self {
        Self {
            token: claim.token,
            request: claim.request.clone(),
            claimed_at: row::now(),
            state: claim.state(),
            answer: None,
            ends: after(claim.lasts),
        }
    }

    fn is_expired(&self) -> bool {
        self.state != "running" && self.ends <= Instant::now()
    }
}

fn after(time: Duration) -> Instant {
    Instant::now() + time.min(FOREVER)
}

impl MemoryStore {
    /// A store with room for `keys` keys.
    pub fn new(keys: usize) -> Self {
        Self { capacity: keys, entries: Arc::default() }
    }

    fn entries(&self) -> MutexGuard<'_, HashMap<KeyId, Entry>> {
        self.entries.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Replaces the record by what `change` makes of it, if it is claimed with `token`.
    fn if_claimed(
        &self,
        id: &KeyId,
        token: &Token,
        change: impl FnOnce(Entry) -> Option<Entry>,
    ) -> Result<bool, StoreError> {
        let mut entries = self.entries();
        let is_claimed =
            entries.get(id).is_some_and(|entry| entry.state == "running" && entry.token == *token);
        if is_claimed && let Some(changed) = entries.remove(id).and_then(change) {
            entries.insert(*id, changed);
        }
        Ok(is_claimed)
    }
}

#[async_trait]
impl Store for MemoryStore {
    async fn claim(&self, claim: &Claim) -> Result<bool, StoreError> {
        let mut entries = self.entries();
        if entries.get(&claim.id).is_some_and(|entry| !entry.is_expired()) {
            return Ok(false);
        }
        if entries.len() >= self.capacity {
            entries.retain(|_, entry| !entry.is_expired());
        }
        if entries.len() >= self.capacity {
            return Err(StoreError::new("it is full"));
        }
        entries.insert(claim.id, Entry::of(claim));
        Ok(true)
    }

    async fn replace(&self, token: &Token, claim: &Claim) -> Result<bool, StoreError> {
        let mut entries = self.entries();
        let is_replaced = entries.get(&claim.id).is_some_and(|entry| {
            entry.state == "done" && entry.token == *token && !entry.is_expired()
        });
        if is_replaced {
            entries.insert(claim.id, Entry::of(claim));
        }
        Ok(is_replaced)
    }

    async fn get(&self, id: &KeyId) -> Result<Option<Record>, StoreError> {
        row::record(self.entries().get(id).map(
            |Entry { token, request, claimed_at, state, answer, ends }| {
                (
                    token.as_bytes().to_vec(),
                    request.clone(),
                    *claimed_at,
                    (*state).to_owned(),
                    answer.clone(),
                    row::now() + row::millis(*ends - Instant::now()),
                    *ends <= Instant::now(),
                )
            },
        ))
    }

    async fn renew(&self, id: &KeyId, token: &Token, lease: Duration) -> Result<bool, StoreError> {
        self.if_claimed(id, token, |entry| Some(Entry { ends: after(lease), ..entry }))
    }

    async fn finish(
        &self,
        id: &KeyId,
        token: &Token,
        answer: &[u8],
        retention: Duration,
    ) -> Result<bool, StoreError> {
        self.if_claimed(id, token, |entry| {
            Some(Entry {
                state: "done",
                answer: Some(answer.to_vec()),
                ends: after(retention),
                ..entry
            })
        })
    }

    async fn release(&self, id: &KeyId, token: &Token) -> Result<bool, StoreError> {
        self.if_claimed(id, token, |_| None)
    }

    async fn list(&self, only_claimed: bool, _cursor: Option<&str>) -> Result<Page, StoreError> {
        let entries = self.entries();
        let listed = entries.iter().filter(|(_, entry)| !only_claimed || entry.state == "running");
        Ok(Page::new(listed.map(|(id, _)| *id).collect(), None))
    }

    async fn list_doubtful(&self, _cursor: Option<&str>) -> Result<Page, StoreError> {
        let entries = self.entries();
        let listed = entries.iter().filter(|(_, entry)| {
            entry.answer.as_deref().and_then(StoredResponse::status_of).is_some_and(is_doubtful)
        });
        Ok(Page::new(listed.map(|(id, _)| *id).collect(), None))
    }

    async fn purge(&self, limit: u32) -> Result<u32, StoreError> {
        Ok(self.entries().extract_if(|_, entry| entry.is_expired()).take(limit as usize).count()
            as u32)
    }
}

impl fmt::Debug for MemoryStore {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("MemoryStore").field("capacity", &self.capacity).finish_non_exhaustive()
    }
}
