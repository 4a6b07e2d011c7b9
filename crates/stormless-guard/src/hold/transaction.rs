//! Holding a key by the PostgreSQL transaction that the handler writes in.

use std::{
    fmt,
    ops::{Deref, DerefMut},
    sync::Arc,
    time::Duration,
};

use async_trait::async_trait;
use http::{Extensions, StatusCode, request::Parts};
use sqlx::{PgConnection, Postgres};
use tokio::sync::{Mutex, OwnedMappedMutexGuard, OwnedMutexGuard};

use super::{Claimed, Hold, Keeper, Seen, Settled, Settlement};
use crate::{
    Guard, GuardBuilder,
    builder::Shared,
    redirect::Followed,
    scope::Scope,
    store::{
        Claim, KeyId, Kind, PostgresStore, StoreError, Supervisor, TIMEOUT, Token,
        postgres::records, timed,
    },
};

type Open = sqlx::Transaction<'static, Postgres>;

/// The mark ends with the transaction, which shows if a handler has ended that.
const BEGIN: &str = "BEGIN; SET LOCAL stormless.open = 'yes'";
/// The same, for a transaction that goes on to [`try_lock`], which sets its final limit on idle time.
const BEGIN_KEYED: &str =
    "BEGIN; SET LOCAL stormless.open = 'yes'; SET LOCAL idle_in_transaction_session_timeout = '5s'";
/// A look-up must see a run that committed just before it took the lock.
const BEGIN_LOOKUP: &str =
    "BEGIN ISOLATION LEVEL READ COMMITTED; SET LOCAL idle_in_transaction_session_timeout = '5s'";
const IS_OPEN: &str = "SELECT coalesce(current_setting('stormless.open', true) = 'yes', false)";

impl Guard {
    /// Starts a guard whose handlers write in the transaction that holds their key, so that their
    /// rows and the stored answer commit together.
    ///
    /// A crash leaves no key unknown: it rolls both back, and the retry runs. A 5xx, a status in
    /// `release_on`, a panic or the run's time limit rolls back too, and tells the caller that
    /// nothing changed. **So a handler must have no effect outside its [`Transaction`]**; for mail or
    /// a payment, write an outbox row.
    ///
    /// Each run takes a connection of the store's pool.
    ///
    /// ```no_run
    /// use axum::{Extension, Router, http::StatusCode, routing::post};
    /// use stormless_guard::{Guard, Transaction, scope, store::PostgresStore};
    ///
    /// async fn create(Extension(transaction): Extension<Transaction>, sku: String) -> Result<StatusCode, StatusCode> {
    ///     let mut connection = transaction.lock().await.map_err(|_| StatusCode::INTERNAL_SERVER_ERROR)?;
    ///     let insert = sqlx::query("INSERT INTO orders (sku) VALUES ($1)").bind(sku);
    ///     insert.execute(&mut *connection).await.map_err(|_| StatusCode::INTERNAL_SERVER_ERROR)?;
    ///     Ok(StatusCode::CREATED)
    /// }
    ///
    /// # async fn app(pool: sqlx::PgPool) -> Result<Router, Box<dyn std::error::Error>> {
    /// let store = PostgresStore::with_pool(pool).await?;
    /// let guard = Guard::in_transaction(store, scope::header("x-account-id".parse()?)).build();
    /// Ok(Router::new().route("/orders", post(create)).layer(guard))
    /// # }
    /// ```
    pub fn in_transaction(
        store: PostgresStore,
        scope: impl Fn(&Parts) -> Option<Scope> + Send + Sync + 'static,
    ) -> GuardBuilder {
        let supervisor = Supervisor::new(Arc::new(store.clone()));
        GuardBuilder::new(Box::new(Transactions { store, supervisor }), Box::new(scope))
    }
}

/// A request extension under [`Guard::in_transaction`]: the transaction to write in. Every request
/// of a covered method has one, keyed or not.
///
/// The guard commits it or rolls it back. A handler must not do either; if it has, its caller is
/// told that the outcome is unknown.
#[derive(Clone)]
pub struct Transaction(Arc<Mutex<Option<Open>>>);

impl Transaction {
    /// The transaction's connection. Drop it before the handler returns.
    ///
    /// # Errors
    ///
    /// If the request has been answered, and the transaction has ended.
    pub async fn lock(&self) -> Result<TransactionLock, TransactionEnded> {
        let slot = self.0.clone().lock_owned().await;
        OwnedMutexGuard::try_map(slot, Option::as_deref_mut)
            .map(TransactionLock)
            .map_err(|_| TransactionEnded(()))
    }
}

impl fmt::Debug for Transaction {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Transaction").finish_non_exhaustive()
    }
}

/// The connection of a [`Transaction`]. Give sqlx `&mut *lock`.
#[derive(Debug)]
pub struct TransactionLock(OwnedMappedMutexGuard<Option<Open>, PgConnection>);

impl Deref for TransactionLock {
    type Target = PgConnection;

    fn deref(&self) -> &PgConnection {
        &self.0
    }
}

impl DerefMut for TransactionLock {
    fn deref_mut(&mut self) -> &mut PgConnection {
        &mut self.0
    }
}

/// The [`Transaction`] was used after its request had been answered.
#[derive(Debug)]
pub struct TransactionEnded(());

impl fmt::Display for TransactionEnded {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("the request has been answered, and its transaction has ended")
    }
}

impl std::error::Error for TransactionEnded {}

struct Transactions {
    store: PostgresStore,
    supervisor: Arc<Supervisor>,
}

impl Transactions {
    /// Runs an operation that takes a connection of the store's pool.
    async fn run<T, F>(&self, operation: &str, work: impl Fn() -> F) -> Result<T, StoreError>
    where
        F: Future<Output = Result<T, StoreError>>,
    {
        let result = self.supervisor.run(operation, work).await;
        if result.as_ref().is_err_and(|error| error.kind() == Kind::Timeout) {
            self.store.note_silence();
        }
        result
    }
}

#[async_trait]
impl Keeper for Transactions {
    fn supervisor(&self) -> &Arc<Supervisor> {
        &self.supervisor
    }

    fn shares_fate_with_writes(&self) -> bool {
        true
    }

    async fn claim(
        &self,
        guard: &Arc<Shared>,
        claim: Claim,
        followed: Option<Followed>,
    ) -> Result<Claimed, StoreError> {
        self.run("take a claim", || async {
            let mut open = self.store.pool().begin_with(BEGIN_KEYED).await?;
            let is_locked = try_lock(&mut open, &claim.id, guard.settings.run_timeout).await?;
            let is_ours = match &followed {
                _ if !is_locked => false,
                Some(followed) => records::replace(&mut open, &followed.token, &claim).await?,
                None => records::claim(&mut open, &claim).await?,
            };
            if is_ours {
                return Ok(Claimed::Ours(held(guard, open, Some((claim.id, claim.token)))));
            }
            let record = records::get(&mut open, &claim.id).await?;
            open.rollback().await?;
            Ok(record.map_or(Claimed::Busy, Claimed::Taken))
        })
        .await
    }

    async fn look(
        &self,
        _guard: &Shared,
        id: &KeyId,
        cancellation: Option<&Claim>,
    ) -> Result<Seen, StoreError> {
        self.run("look a key up", || async {
            let mut open = self.store.pool().begin_with(BEGIN_LOOKUP).await?;
            let is_locked = try_lock(&mut open, id, Duration::ZERO).await?;
            if let Some(cancellation) = cancellation.filter(|_| is_locked) {
                records::claim(&mut open, cancellation).await?;
            }
            let record = records::get(&mut open, id).await?;
            open.commit().await?;
            Ok(record.map_or(if is_locked { Seen::Absent } else { Seen::Busy }, Seen::Record))
        })
        .await
    }

    async fn without_key(&self, guard: &Shared) -> Result<Option<Box<dyn Hold>>, StoreError> {
        self.run("begin a transaction", || async {
            Ok(Some(held(guard, self.store.pool().begin_with(BEGIN).await?, None)))
        })
        .await
    }
}

/// Takes the lock that stands for a key, unless a run holds it.
///
/// Until it commits, a claim cannot be seen, and would make a second one wait. The lock can be seen.
/// It is mixed with the table, as schemas share a database's locks. The timeout frees it soon after
/// `run_time` if this machine vanishes without closing.
async fn try_lock(open: &mut Open, id: &KeyId, run_time: Duration) -> Result<bool, StoreError> {
    let lock = sqlx::query_scalar(
        "SELECT pg_try_advisory_xact_lock($1 # 'stormless_keys'::regclass::oid::bigint),
                set_config('idle_in_transaction_session_timeout', $2, true)",
    );
    let timeout = (run_time + TIMEOUT * 2).as_millis().min(i32::MAX as u128).to_string();
    Ok(lock.bind(records::lock_number(id)).bind(timeout).fetch_one(&mut **open).await?)
}

fn held(guard: &Shared, open: Open, key: Option<(KeyId, Token)>) -> Box<dyn Hold> {
    Box::new(Held {
        transaction: Transaction(Arc::new(Mutex::new(Some(open)))),
        key,
        retention: guard.settings.retention,
    })
}

struct Held {
    transaction: Transaction,
    key: Option<(KeyId, Token)>,
    retention: Duration,
}

impl Held {
    /// Takes the transaction back from the handler and adds the answer to it, or else says what
    /// has become of it.
    async fn prepare(&self, settlement: Settlement) -> Result<Result<Open, Settled>, StoreError> {
        let Some(mut open) = self.transaction.0.lock().await.take() else {
            return Ok(Err(Settled::Released));
        };
        // After a failed statement PostgreSQL turns COMMIT into ROLLBACK without an error. Any
        // other statement does fail, so one runs in every case.
        let is_intact = match (&settlement, &self.key) {
            (Settlement::Keep(answer), Some((id, token))) => {
                records::finish(&mut open, id, token, answer, self.retention).await
            }
            _ => sqlx::query_scalar(IS_OPEN).fetch_one(&mut *open).await.map_err(Into::into),
        };
        let settled = match (is_intact, settlement) {
            (Ok(true), Settlement::Keep(_)) => return Ok(Ok(open)),
            // What the handler wrote after ending the transaction has been committed.
            (Ok(false), _) => Settled::Unknown,
            _ => Settled::Released,
        };
        // Waited for, so that the retry does not meet this run's lock.
        let _ = open.rollback().await;
        Ok(Err(settled))
    }
}

#[async_trait]
impl Hold for Held {
    fn lend(&self, request: &mut Extensions) {
        request.insert(self.transaction.clone());
    }

    fn keeps(&self, status: StatusCode) -> bool {
        status.as_u16() < 500
    }

    async fn settle(self: Box<Self>, settlement: Settlement) -> Settled {
        // Whatever goes wrong before the COMMIT, none will ever be sent.
        let open = match timed("record an answer", self.prepare(settlement))
            .await
            .unwrap_or(Err(Settled::Released))
        {
            Ok(open) => open,
            Err(settled) => return settled,
        };
        // A deferred constraint, a serialization failure or a deadlock is a certain rollback.
        let is_rollback = |code: &str| code.starts_with("23") || matches!(code, "40001" | "40P01");
        let commit = async {
            match open.commit().await {
                Err(sqlx::Error::Database(error))
                    if error.code().is_some_and(|code| is_rollback(&code)) =>
                {
                    Ok(Settled::Released)
                }
                committed => Ok(committed.map(|()| Settled::Kept)?),
            }
        };
        timed("commit", commit).await.unwrap_or(Settled::Uncertain)
    }
}
