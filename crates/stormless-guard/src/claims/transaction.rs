//! Claiming a key with the PostgreSQL transaction that the handler writes in.

use std::{
    fmt,
    ops::{Deref, DerefMut},
    sync::Arc,
    time::Duration,
};

use async_trait::async_trait;
use http::{Extensions, StatusCode};
use sqlx::{PgConnection, Postgres};
use tokio::sync::{Mutex, OwnedMappedMutexGuard, OwnedMutexGuard};

use super::{
    ActiveClaim, ClaimContext, ClaimOutcome, ClaimResult, ClaimStrategy, KeyStatus, RunResult,
};
use crate::{
    record::redirect::Followed,
    store::{
        Claim, KeyId, Kind, PostgresStore, StoreError, Supervisor, TIMEOUT, Token,
        postgres::records, with_timeout,
    },
};

type PgTransaction = sqlx::Transaction<'static, Postgres>;

/// The setting lasts only as long as the transaction, so it shows whether a handler has ended that.
const BEGIN: &str = "BEGIN; SET LOCAL stormless.open = 'yes'";
/// The same, for a transaction that goes on to [`try_lock`], which sets its final limit on idle time.
const BEGIN_KEYED: &str =
    "BEGIN; SET LOCAL stormless.open = 'yes'; SET LOCAL idle_in_transaction_session_timeout = '5s'";
/// A look-up must see a run that committed just before it took the lock.
const BEGIN_LOOKUP: &str =
    "BEGIN ISOLATION LEVEL READ COMMITTED; SET LOCAL idle_in_transaction_session_timeout = '5s'";
const IS_OPEN: &str = "SELECT coalesce(current_setting('stormless.open', true) = 'yes', false)";

/// A request extension under [`Guard::in_transaction`](crate::Guard::in_transaction): the transaction to write in. Every request
/// of a covered method has one, keyed or not.
///
/// The guard commits it or rolls it back. A handler must not do either; if it has, its caller is
/// told that the outcome is unknown.
#[derive(Clone)]
pub struct Transaction(Arc<Mutex<Option<PgTransaction>>>);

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
pub struct TransactionLock(OwnedMappedMutexGuard<Option<PgTransaction>, PgConnection>);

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

pub(crate) struct TransactionStrategy {
    store: PostgresStore,
    supervisor: Arc<Supervisor>,
}

impl TransactionStrategy {
    pub(crate) fn new(store: PostgresStore) -> Self {
        Self { supervisor: Supervisor::new(Arc::new(store.clone())), store }
    }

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
impl ClaimStrategy for TransactionStrategy {
    fn supervisor(&self) -> &Arc<Supervisor> {
        &self.supervisor
    }

    fn shares_fate_with_writes(&self) -> bool {
        true
    }

    async fn claim(
        &self,
        context: &Arc<ClaimContext>,
        claim: Claim,
        followed: Option<Followed>,
    ) -> Result<ClaimResult, StoreError> {
        self.run("take a claim", || async {
            let mut transaction = self.store.pool().begin_with(BEGIN_KEYED).await?;
            let is_locked = try_lock(&mut transaction, &claim.id, context.run_timeout).await?;
            let is_ours = match &followed {
                _ if !is_locked => false,
                Some(followed) => {
                    records::replace(&mut transaction, &followed.token, &claim).await?
                }
                None => records::claim(&mut transaction, &claim).await?,
            };
            if is_ours {
                return Ok(ClaimResult::Acquired(active_claim(
                    context,
                    transaction,
                    Some((claim.id, claim.token)),
                )));
            }
            let record = records::get(&mut transaction, &claim.id).await?;
            transaction.rollback().await?;
            Ok(record.map_or(ClaimResult::Busy, ClaimResult::Existing))
        })
        .await
    }

    async fn look_up(
        &self,
        _context: &ClaimContext,
        id: &KeyId,
        cancellation: Option<&Claim>,
    ) -> Result<KeyStatus, StoreError> {
        self.run("look a key up", || async {
            let mut transaction = self.store.pool().begin_with(BEGIN_LOOKUP).await?;
            let is_locked = try_lock(&mut transaction, id, Duration::ZERO).await?;
            if is_locked && let Some(cancellation) = cancellation {
                records::claim(&mut transaction, cancellation).await?;
            }
            let record = records::get(&mut transaction, id).await?;
            transaction.commit().await?;
            Ok(record.map_or(
                if is_locked { KeyStatus::Absent } else { KeyStatus::Busy },
                KeyStatus::Record,
            ))
        })
        .await
    }

    async fn without_key(
        &self,
        context: &ClaimContext,
    ) -> Result<Option<Box<dyn ActiveClaim>>, StoreError> {
        self.run("begin a transaction", || async {
            Ok(Some(active_claim(context, self.store.pool().begin_with(BEGIN).await?, None)))
        })
        .await
    }
}

/// Takes the lock that stands for a key, unless a run holds it.
///
/// Until it commits, a claim cannot be seen, and would make a second one wait. The lock can be seen.
/// It is mixed with the table, as schemas share a database's locks. The timeout frees it soon after
/// `run_time` if this machine vanishes without closing.
async fn try_lock(
    transaction: &mut PgTransaction,
    id: &KeyId,
    run_time: Duration,
) -> Result<bool, StoreError> {
    let lock = sqlx::query_scalar(
        "SELECT pg_try_advisory_xact_lock($1 # 'stormless_keys'::regclass::oid::bigint),
                set_config('idle_in_transaction_session_timeout', $2, true)",
    );
    let timeout = (run_time + TIMEOUT * 2).as_millis().min(i32::MAX as u128).to_string();
    Ok(lock.bind(records::lock_number(id)).bind(timeout).fetch_one(&mut **transaction).await?)
}

fn active_claim(
    context: &ClaimContext,
    transaction: PgTransaction,
    key: Option<(KeyId, Token)>,
) -> Box<dyn ActiveClaim> {
    Box::new(TransactionClaim {
        transaction: Transaction(Arc::new(Mutex::new(Some(transaction)))),
        key,
        retention: context.retention,
    })
}

struct TransactionClaim {
    transaction: Transaction,
    key: Option<(KeyId, Token)>,
    retention: Duration,
}

impl TransactionClaim {
    /// Takes the transaction back from the handler and adds the response to it, or else says what
    /// has become of it.
    async fn prepare(
        &self,
        result: RunResult,
    ) -> Result<Result<PgTransaction, ClaimOutcome>, StoreError> {
        let Some(mut transaction) = self.transaction.0.lock().await.take() else {
            return Ok(Err(ClaimOutcome::Released));
        };
        // After a failed statement PostgreSQL turns COMMIT into ROLLBACK without an error. Any
        // other statement does fail, so one runs in every case.
        let is_intact = match (&result, &self.key) {
            (RunResult::Store(answer), Some((id, token))) => {
                records::finish(&mut transaction, id, token, answer, self.retention).await
            }
            _ => sqlx::query_scalar(IS_OPEN).fetch_one(&mut *transaction).await.map_err(Into::into),
        };
        let outcome = match (is_intact, result) {
            (Ok(true), RunResult::Store(_)) => return Ok(Ok(transaction)),
            // What the handler wrote after ending the transaction has been committed.
            (Ok(false), _) => ClaimOutcome::Unknown,
            _ => ClaimOutcome::Released,
        };
        // Waited for, so that the retry does not meet this run's lock.
        let _ = transaction.rollback().await;
        Ok(Err(outcome))
    }
}

#[async_trait]
impl ActiveClaim for TransactionClaim {
    fn extend_request(&self, request: &mut Extensions) {
        request.insert(self.transaction.clone());
    }

    fn stores_status(&self, status: StatusCode) -> bool {
        status.as_u16() < 500
    }

    fn may_roll_back(&self) -> bool {
        true
    }

    async fn finish(self: Box<Self>, result: RunResult) -> ClaimOutcome {
        // Whatever goes wrong before the COMMIT, none will ever be sent.
        let transaction = match with_timeout("record an answer", self.prepare(result))
            .await
            .unwrap_or(Err(ClaimOutcome::Released))
        {
            Ok(transaction) => transaction,
            Err(outcome) => return outcome,
        };
        // A deferred constraint, a serialization failure or a deadlock is a certain rollback.
        let is_rollback = |code: &str| code.starts_with("23") || matches!(code, "40001" | "40P01");
        let commit = async {
            match transaction.commit().await {
                Err(sqlx::Error::Database(error))
                    if error.code().is_some_and(|code| is_rollback(&code)) =>
                {
                    Ok(ClaimOutcome::Released)
                }
                committed => Ok(committed.map(|()| ClaimOutcome::Stored)?),
            }
        };
        with_timeout("commit", commit).await.unwrap_or(ClaimOutcome::Uncertain)
    }
}
