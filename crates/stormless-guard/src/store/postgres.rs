//! Keys in PostgreSQL.

use std::{fmt, sync::Arc, time::Duration};

use sqlx::{
    AssertSqlSafe, ConnectOptions, Connection, PgConnection, PgPool,
    postgres::{PgConnectOptions, PgPoolOptions},
};

use super::{
    Claim, KeyId, Opening, Page, Record, Store, StoreError, Token, async_trait,
    postgres_lanes::Lanes,
    row::{self, check_format, millis},
};
use crate::{hold::STORE_TIMEOUT, observe::TARGET};

/// The advisory lock under which the schema is made: "stormles".
const SETUP_LOCK: i64 = 0x7374_6f72_6d6c_6573;
const POOL_SIZE: u32 = 16;
/// The records whose answer starts with the status 307, 308, 408, 429, or any from 500. The schema's
/// index has the same condition.
const IS_DOUBTFUL: &str = r"(substr(answer, 1, 2) >= '\x01f4' OR substr(answer, 1, 2) IN ('\x0133', '\x0134', '\x0198', '\x01ad'))";
/// A table up to this size gets a missing index at start. Writes wait while that is built.
const MAX_BYTES_TO_INDEX: u32 = 64 << 20;

type Statement<'q> = sqlx::query::Query<'q, sqlx::Postgres, sqlx::postgres::PgArguments>;

/// Keys in PostgreSQL, for any number of guards. Leases use the database's clock.
///
/// The tables go in the first schema of the `search_path`. Clones share the pool.
#[derive(Clone)]
pub struct PostgresStore {
    pool: PgPool,
    /// None with a pool of the user's own, whose limits must hold.
    lanes: Option<Arc<Lanes>>,
    /// Without their index, only an operator's tool reads the whole table for the doubtful answers.
    lists_doubtful: bool,
}

impl PostgresStore {
    /// The SQL that makes the tables, for teams that run their own migrations.
    pub const SCHEMA: &'static str = include_str!("postgres.sql");

    /// Connects to a `postgres://` URL with a pool of its own, and goes on as
    /// [`with_pool`](Self::with_pool). For TLS that checks the server, add `sslmode=verify-full`, and
    /// `sslrootcert=FILE` for a private authority.
    ///
    /// # Errors
    ///
    /// If the URL is not valid or the server cannot be reached, or as `with_pool`.
    pub async fn connect(url: &str) -> Result<Self, StoreError> {
        Self::open(url, Opening::OrCreate).await
    }

    /// As [`connect`](Self::connect), for an operator's tool. It makes no tables, so a mistyped
    /// database does not look like one with no keys.
    ///
    /// # Errors
    ///
    /// As `connect`, or if the tables are not there.
    pub async fn connect_existing(url: &str) -> Result<Self, StoreError> {
        Self::open(url, Opening::Existing).await
    }

    async fn open(url: &str, opening: Opening) -> Result<Self, StoreError> {
        let options: PgConnectOptions =
            url.parse().map_err(|_| StoreError::new("the PostgreSQL URL is not valid"))?;
        // A pool would only say that it had timed out.
        let first = tokio::time::timeout(STORE_TIMEOUT, options.connect()).await;
        let first = first
            .map_err(|_| StoreError::new("it did not answer in time"))
            .and_then(|first| Ok(first?));
        first.map_err(unusable)?.close().await?;
        // Testing a connection would cost a round trip. The guard tries again after a lost one instead.
        let pool = PgPoolOptions::new()
            .max_connections(POOL_SIZE)
            .acquire_timeout(STORE_TIMEOUT)
            .test_before_acquire(false);
        let pool = pool.connect_lazy_with(options);
        let lists_doubtful = set_up(&pool, opening).await.map_err(unusable)?;
        Ok(Self { pool, lanes: Some(Arc::new(Lanes::new(POOL_SIZE))), lists_doubtful })
    }

    /// Uses your own pool, and makes the tables unless they are there. Any number of guards may do
    /// so at once.
    ///
    /// # Errors
    ///
    /// If the tables cannot be made, or are of a newer format or another program's.
    pub async fn with_pool(pool: PgPool) -> Result<Self, StoreError> {
        let lists_doubtful = set_up(&pool, Opening::OrCreate).await.map_err(unusable)?;
        Ok(Self { pool, lanes: None, lists_doubtful })
    }

    /// The pool, for the service's own queries.
    pub fn pool(&self) -> &PgPool {
        &self.pool
    }

    /// A page of the ids whose records meet `condition`.
    async fn list_where(&self, condition: &str, cursor: Option<&str>) -> Result<Page, StoreError> {
        let select = sqlx::query_scalar(AssertSqlSafe(format!(
            "SELECT id FROM stormless_keys WHERE {condition} AND id > $1 ORDER BY id LIMIT $2"
        )));
        row::page(
            select.bind(row::after(cursor)?).bind(row::PAGE_SIZE).fetch_all(&self.pool).await?,
        )
    }
}

fn unusable(error: StoreError) -> StoreError {
    StoreError::new(format!("cannot use PostgreSQL as a key store: {error}"))
}

/// Returns whether the doubtful answers are to be listed.
async fn set_up(pool: &PgPool, opening: Opening) -> Result<bool, StoreError> {
    // Whatever the default is, each statement must see what the guard before it has committed.
    let mut setup = pool.begin_with("BEGIN ISOLATION LEVEL READ COMMITTED").await?;
    sqlx::query("SELECT pg_advisory_xact_lock($1)").bind(SETUP_LOCK).execute(&mut *setup).await?;
    let (tables, is_durable): (i64, bool) = sqlx::query_as(
        "SELECT count(*), current_setting('fsync') = 'on' AND current_setting('synchronous_commit') <> 'off'
         FROM pg_class JOIN pg_namespace ON relnamespace = pg_namespace.oid
         WHERE relname = 'stormless_format' AND nspname = ANY (current_schemas(false))",
    )
    .fetch_one(&mut *setup)
    .await?;
    if tables == 0 {
        opening.may_create()?;
        sqlx::raw_sql(PostgresStore::SCHEMA).execute(&mut *setup).await?;
    }
    let format: Option<i64> = sqlx::query_scalar("SELECT max(version) FROM stormless_format")
        .fetch_one(&mut *setup)
        .await?;
    check_format(format.unwrap_or_default())?;
    get(&mut setup, &KeyId::from_bytes([0; 32])).await?;
    let lists_doubtful = match opening {
        Opening::OrCreate => index_doubtful(&mut setup).await?,
        Opening::Existing => true,
    };
    setup.commit().await?;
    if !is_durable {
        tracing::warn!(target: TARGET, "PostgreSQL has fsync or synchronous_commit off, so a crash can lose keys and bring duplicates back");
    }
    Ok(lists_doubtful)
}

/// Adds the index of doubtful answers to tables that an older version made, if that is quick and the
/// role may do it. Returns whether the index is there.
async fn index_doubtful(db: &mut PgConnection) -> Result<bool, StoreError> {
    let index = format!("stormless_keys_doubtful ON stormless_keys (id) WHERE {IS_DOUBTFUL}");
    let add = format!(
        "DO $$ BEGIN
             IF to_regclass('stormless_keys_doubtful') IS NULL
                 AND pg_total_relation_size('stormless_keys') <= {MAX_BYTES_TO_INDEX} THEN
                 SET LOCAL lock_timeout = '1s';
                 CREATE INDEX {index};
             END IF;
         EXCEPTION WHEN insufficient_privilege OR lock_not_available THEN NULL;
         END $$"
    );
    sqlx::raw_sql(AssertSqlSafe(add)).execute(&mut *db).await?;
    let exists = sqlx::query_scalar("SELECT to_regclass('stormless_keys_doubtful') IS NOT NULL");
    let exists: bool = exists.fetch_one(db).await?;
    if !exists {
        tracing::warn!(target: TARGET, "stored 5xx answers are not counted among the unknown keys until you run this and restart the guard: CREATE INDEX CONCURRENTLY {index}");
    }
    Ok(exists)
}

impl From<sqlx::Error> for StoreError {
    fn from(error: sqlx::Error) -> Self {
        match error {
            // Its text can repeat a part of the URL.
            sqlx::Error::Configuration(_) => Self::new("its connection settings are not valid"),
            // Class 57 is how a server says goodbye, as at a restart.
            sqlx::Error::Database(error)
                if error.code().is_some_and(|code| code.starts_with("57P")) =>
            {
                Self::disconnected(error.message())
            }
            sqlx::Error::Io(error) => Self::disconnected(error),
            // The message alone: the detail can quote a row.
            sqlx::Error::Database(error) => Self::new(error.message()),
            other => Self::new(other),
        }
    }
}

/// The advisory lock that stands for a key while a transaction holds it.
pub(crate) fn lock_number(id: &KeyId) -> i64 {
    i64::from_be_bytes(std::array::from_fn(|at| id.as_bytes()[at]))
}

// `now()` stands still within a transaction, so these use `clock_timestamp()`.

pub(crate) async fn claim(db: &mut PgConnection, claim: &Claim) -> Result<bool, StoreError> {
    let insert = sqlx::query(
        "INSERT INTO stormless_keys AS old (id, token, state, request, claimed_at, ends_at)
         VALUES ($1, $2, $3, $4, clock_timestamp(), clock_timestamp() + $5 * interval '1 ms')
         ON CONFLICT (id) DO UPDATE SET token = $2, state = $3, request = $4, answer = NULL,
             claimed_at = excluded.claimed_at, ends_at = excluded.ends_at
         WHERE old.state <> 'running' AND old.ends_at <= clock_timestamp()",
    );
    Ok(bind_claim(insert, claim).execute(db).await?.rows_affected() == 1)
}

pub(crate) async fn replace(
    db: &mut PgConnection,
    token: &Token,
    claim: &Claim,
) -> Result<bool, StoreError> {
    let update = sqlx::query(
        "UPDATE stormless_keys SET token = $2, state = $3, request = $4, answer = NULL,
             claimed_at = clock_timestamp(), ends_at = clock_timestamp() + $5 * interval '1 ms'
         WHERE id = $1 AND token = $6 AND state = 'done' AND ends_at > clock_timestamp()",
    );
    Ok(bind_claim(update, claim).bind(token.as_bytes()).execute(db).await?.rows_affected() == 1)
}

/// Binds `$1` to `$5`.
fn bind_claim<'q>(query: Statement<'q>, claim: &Claim) -> Statement<'q> {
    query
        .bind(claim.id.as_bytes())
        .bind(claim.token.as_bytes())
        .bind(claim.state())
        .bind(&claim.request)
        .bind(millis(claim.lasts))
}

pub(crate) async fn get(db: &mut PgConnection, id: &KeyId) -> Result<Option<Record>, StoreError> {
    let select = sqlx::query_as(
        "SELECT token, request, (extract(epoch FROM claimed_at) * 1000)::bigint, state, answer,
             (extract(epoch FROM ends_at) * 1000)::bigint, ends_at <= clock_timestamp()
         FROM stormless_keys WHERE id = $1",
    );
    row::record(select.bind(id.as_bytes()).fetch_optional(db).await?)
}

pub(crate) async fn finish(
    db: &mut PgConnection,
    id: &KeyId,
    token: &Token,
    answer: &[u8],
    retention: Duration,
) -> Result<bool, StoreError> {
    let update = sqlx::query(
        "UPDATE stormless_keys SET state = 'done', answer = $3, ends_at = clock_timestamp() + $4 * interval '1 ms'
         WHERE id = $1 AND token = $2 AND state = 'running'",
    );
    Ok(update
        .bind(id.as_bytes())
        .bind(token.as_bytes())
        .bind(answer)
        .bind(millis(retention))
        .execute(db)
        .await?
        .rows_affected()
        == 1)
}

#[async_trait]
impl Store for PostgresStore {
    async fn claim(&self, new: &Claim) -> Result<bool, StoreError> {
        let Some(lanes) = &self.lanes else {
            return claim(&mut *self.pool.acquire().await?, new).await;
        };
        let mut lane = lanes.take(&self.pool).await?;
        claim(&mut lane.connection, new).await.inspect(|_| lane.keep())
    }

    async fn get(&self, id: &KeyId) -> Result<Option<Record>, StoreError> {
        get(&mut *self.pool.acquire().await?, id).await
    }

    async fn renew(&self, id: &KeyId, token: &Token, lease: Duration) -> Result<bool, StoreError> {
        let update = sqlx::query(
            "UPDATE stormless_keys SET ends_at = clock_timestamp() + $3 * interval '1 ms'
             WHERE id = $1 AND token = $2 AND state = 'running'",
        );
        Ok(update
            .bind(id.as_bytes())
            .bind(token.as_bytes())
            .bind(millis(lease))
            .execute(&self.pool)
            .await?
            .rows_affected()
            == 1)
    }

    async fn finish(
        &self,
        id: &KeyId,
        token: &Token,
        answer: &[u8],
        retention: Duration,
    ) -> Result<bool, StoreError> {
        let Some(lanes) = &self.lanes else {
            return finish(&mut *self.pool.acquire().await?, id, token, answer, retention).await;
        };
        let mut lane = lanes.take(&self.pool).await?;
        finish(&mut lane.connection, id, token, answer, retention).await.inspect(|_| lane.keep())
    }

    async fn release(&self, id: &KeyId, token: &Token) -> Result<bool, StoreError> {
        let delete = sqlx::query(
            "DELETE FROM stormless_keys WHERE id = $1 AND token = $2 AND state = 'running'",
        );
        Ok(delete
            .bind(id.as_bytes())
            .bind(token.as_bytes())
            .execute(&self.pool)
            .await?
            .rows_affected()
            == 1)
    }

    async fn list(&self, only_claimed: bool, cursor: Option<&str>) -> Result<Page, StoreError> {
        self.list_where(if only_claimed { "state = 'running'" } else { "TRUE" }, cursor).await
    }

    async fn list_doubtful(&self, cursor: Option<&str>) -> Result<Page, StoreError> {
        if !self.lists_doubtful {
            return Ok(Page::new(Vec::new(), None));
        }
        self.list_where(IS_DOUBTFUL, cursor).await
    }

    async fn replace(&self, token: &Token, claim: &Claim) -> Result<bool, StoreError> {
        replace(&mut *self.pool.acquire().await?, token, claim).await
    }

    async fn purge(&self, limit: u32) -> Result<u32, StoreError> {
        // Locking a row checks it again, so one that has just been claimed anew is spared.
        let delete = sqlx::query(
            "DELETE FROM stormless_keys WHERE id = ANY (ARRAY(
                 SELECT id FROM stormless_keys WHERE state <> 'running' AND ends_at <= now()
                 ORDER BY ends_at LIMIT $1 FOR UPDATE SKIP LOCKED))",
        );
        Ok(delete.bind(i64::from(limit)).execute(&self.pool).await?.rows_affected() as u32)
    }
}

impl fmt::Debug for PostgresStore {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("PostgresStore").finish_non_exhaustive()
    }
}
