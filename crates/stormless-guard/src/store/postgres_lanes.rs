//! Connections for the two steps of every write. sqlx pings a connection each time that it returns to
//! the pool, which would double the round trips.

use std::{
    sync::{Mutex, MutexGuard, PoisonError},
    time::{Duration, Instant},
};

use sqlx::{PgConnection, PgPool};
use tokio::sync::{Semaphore, SemaphorePermit};

use super::StoreError;

/// A firewall may have forgotten a connection that was idle for longer.
const MAX_IDLE: Duration = Duration::from_secs(60);

pub(super) struct Lanes {
    turns: Semaphore,
    /// The most recently used is last.
    idle: Mutex<Vec<(PgConnection, Instant)>>,
}

/// A connection that is closed unless it is [kept](Self::keep), since an operation that failed or was
/// dropped leaves it in no known state.
pub(super) struct Lane<'a> {
    pub connection: PgConnection,
    lanes: &'a Lanes,
    _turn: SemaphorePermit<'a>,
}

impl Lanes {
    pub(super) fn new(count: u32) -> Self {
        Self { turns: Semaphore::new(count as usize), idle: Mutex::default() }
    }

    /// An idle connection, or else a new one that is taken out of `pool` for good.
    pub(super) async fn take(&self, pool: &PgPool) -> Result<Lane<'_>, StoreError> {
        let turn = self.turns.acquire().await.map_err(StoreError::new)?;
        let idle = {
            let mut idle = self.idle();
            idle.retain(|(_, since)| since.elapsed() < MAX_IDLE);
            idle.pop()
        };
        let connection = match idle {
            Some((connection, _)) => connection,
            None => pool.acquire().await?.detach(),
        };
        Ok(Lane { connection, lanes: self, _turn: turn })
    }

    fn idle(&self) -> MutexGuard<'_, Vec<(PgConnection, Instant)>> {
        self.idle.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl Lane<'_> {
    pub(super) fn keep(self) {
        self.lanes.idle().push((self.connection, Instant::now()));
    }
}
