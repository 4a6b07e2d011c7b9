//! A store that may be down when the guard starts. The guard serves all the same, and refuses keyed
//! requests until the store has been opened.

use std::{
    sync::{Arc, OnceLock},
    time::{Duration, Instant},
};

use stormless_guard::store::{
    Claim, History, KeyId, Page, Record, Store, StoreError, Token, async_trait,
};

use super::store_name::StoreName;

const PAUSE: Duration = Duration::from_secs(1);

pub(super) struct LazyStore {
    store: OnceLock<Arc<dyn Store>>,
    started: Instant,
    /// How long it is tried for, unless there is no limit.
    wait_limit: Option<Duration>,
}

impl LazyStore {
    /// Tries once, so that a mistake ends the guard before it serves anything.
    pub(super) async fn open(
        name: &StoreName<'_>,
        wait_limit: Option<Duration>,
    ) -> Result<Self, StoreError> {
        let store = Self { store: OnceLock::new(), started: Instant::now(), wait_limit };
        store.try_once(name).await?;
        Ok(store)
    }

    /// Ends when the store is open, or with an error that waiting will not mend.
    pub(super) async fn keep_trying(&self, name: &StoreName<'_>) -> Result<(), StoreError> {
        while self.store.get().is_none() {
            tokio::time::sleep(PAUSE).await;
            self.try_once(name).await?;
            if self.store.get().is_some() {
                tracing::info!("the key store is open");
            }
        }
        Ok(())
    }

    async fn try_once(&self, name: &StoreName<'_>) -> Result<(), StoreError> {
        let may_wait = || self.wait_limit.is_none_or(|limit| self.started.elapsed() < limit);
        match name.open().await {
            Ok(store) => _ = self.store.get_or_init(|| store),
            Err(error) if error.is_temporary() && may_wait() => {
                tracing::error!("{error}; keyed requests are refused while the guard keeps trying");
            }
            Err(error) => return Err(error),
        }
        Ok(())
    }

    fn opened(&self) -> Result<&Arc<dyn Store>, StoreError> {
        self.store.get().ok_or_else(|| StoreError::new("it has not been reached since the start"))
    }
}

#[async_trait]
impl Store for LazyStore {
    async fn claim(&self, claim: &Claim) -> Result<bool, StoreError> {
        self.opened()?.claim(claim).await
    }

    async fn replace(&self, token: &Token, claim: &Claim) -> Result<bool, StoreError> {
        self.opened()?.replace(token, claim).await
    }

    async fn get(&self, id: &KeyId) -> Result<Option<Record>, StoreError> {
        self.opened()?.get(id).await
    }

    async fn renew(&self, id: &KeyId, token: &Token, held: Duration) -> Result<bool, StoreError> {
        self.opened()?.renew(id, token, held).await
    }

    async fn finish(
        &self,
        id: &KeyId,
        token: &Token,
        answer: &[u8],
        retention: Duration,
    ) -> Result<bool, StoreError> {
        self.opened()?.finish(id, token, answer, retention).await
    }

    async fn release(&self, id: &KeyId, token: &Token) -> Result<bool, StoreError> {
        self.opened()?.release(id, token).await
    }

    async fn list(&self, only_claimed: bool, cursor: Option<&str>) -> Result<Page, StoreError> {
        self.opened()?.list(only_claimed, cursor).await
    }

    async fn list_doubtful(&self, cursor: Option<&str>) -> Result<Page, StoreError> {
        self.opened()?.list_doubtful(cursor).await
    }

    async fn purge(&self, limit: u32) -> Result<u32, StoreError> {
        self.opened()?.purge(limit).await
    }

    async fn history(&self) -> Result<History, StoreError> {
        self.opened()?.history().await
    }
}
