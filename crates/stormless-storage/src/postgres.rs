//! Connects to PostgreSQL, directly or through a pooler, and frames each operation.
//!
//! Every operation needs READ COMMITTED, and a time limit at the server: a backend that waits for a
//! lock stays, though its client has left. A direct connection gets both when it starts. A pooler
//! such as PgBouncer gives each transaction another backend, so there they are set in a transaction
//! around each operation, and no statement is prepared under a name.
//!
//! Sequential scans are turned off in the same way. A statement's plan is kept, and one made while
//! the table was small would go on reading all of it. JIT is off because a scan that cannot be
//! avoided then looks costly enough to be compiled.

use std::sync::{
    Arc, OnceLock,
    atomic::{AtomicBool, Ordering::Relaxed},
};

use sqlx::{
    ConnectOptions, Connection as _, Executor, PgConnection, PgPool, Postgres,
    pool::PoolConnection, postgres::PgConnectOptions,
};
use tokio::{runtime::Handle, sync::oneshot};

use crate::{
    Kind, Opening, StoreError,
    pool::{Connector, InUse, Pool},
};

/// A pooler does not notice that its client has gone silent. Without the limit on idle time, the
/// transaction would keep one of the pooler's backends for good.
const BEGIN: &str = "BEGIN ISOLATION LEVEL READ COMMITTED; SET LOCAL statement_timeout = '4s';
    SET LOCAL idle_in_transaction_session_timeout = '5s'; SET LOCAL enable_seqscan = off; SET LOCAL jit = off";
/// An operator's tool may have to read the whole table.
const BEGIN_UNLIMITED: &str = "BEGIN ISOLATION LEVEL READ COMMITTED;
    SET LOCAL idle_in_transaction_session_timeout = '5s'";

/// Starts the transaction that makes or checks tables. Whatever the default is, each of its statements
/// must see what the process before it has committed.
pub const SET_UP_BEGIN: &str = "BEGIN ISOLATION LEVEL READ COMMITTED;
    SET LOCAL lock_timeout = '4s'; SET LOCAL statement_timeout = '30s';
    SET LOCAL idle_in_transaction_session_timeout = '5s'";

/// Where connections come from.
#[allow(missing_debug_implementations)]
pub enum Source {
    /// Connections of our own.
    Url {
        /// What the URL says.
        options: Box<PgConnectOptions>,
        /// Whether a pooler has been found in between.
        has_pooler: AtomicBool,
    },
    /// A pool of the user's own, whose limits and settings must hold.
    Pool(PgPool),
}

impl Source {
    /// The server that `url` names.
    pub fn at(url: &str) -> Result<Self, StoreError> {
        let options: PgConnectOptions =
            url.parse().map_err(|_| StoreError::new("the PostgreSQL URL is not valid"))?;
        Ok(Self::Url { options: options.into(), has_pooler: AtomicBool::new(false) })
    }
}

/// Checks that a new connection leads to the right database.
pub trait ConnectionCheck: Send + Sync + 'static {
    /// The inner error refuses the connection, after what the check wrote has been committed.
    fn check(
        &self,
        db: &mut PgConnection,
    ) -> impl Future<Output = Result<Result<(), StoreError>, StoreError>> + Send;
}

impl ConnectionCheck for () {
    async fn check(&self, _: &mut PgConnection) -> Result<Result<(), StoreError>, StoreError> {
        Ok(Ok(()))
    }
}

/// A PostgreSQL server.
#[allow(missing_debug_implementations)]
pub struct Server<C = ()> {
    /// Where its connections come from.
    pub source: Source,
    /// Who uses it.
    pub opening: Opening,
    /// Set once the tables that it reads are there.
    pub watch: OnceLock<C>,
}

/// One connection, by how it was made.
#[allow(missing_docs, missing_debug_implementations)]
pub enum Connection {
    Direct(PgConnection),
    ThroughPooler(PgConnection),
    Borrowed(Borrowed),
}

/// A connection of the user's pool. It is closed unless it is given back, as that pool would wait
/// for a silent one for good.
#[allow(missing_debug_implementations)]
pub struct Borrowed {
    connection: PoolConnection<Postgres>,
    is_sound: bool,
}

impl Drop for Borrowed {
    fn drop(&mut self) {
        if !self.is_sound {
            self.connection.close_on_drop();
        }
    }
}

impl Connection {
    /// The driver's connection.
    pub fn db(&mut self) -> &mut PgConnection {
        match self {
            Self::Direct(db) | Self::ThroughPooler(db) => db,
            Self::Borrowed(borrowed) => &mut borrowed.connection,
        }
    }

    async fn begin(&mut self, opening: Opening) -> Result<(), StoreError> {
        if !matches!(self, Self::Direct(_)) {
            let begin = if opening == Opening::Existing { BEGIN_UNLIMITED } else { BEGIN };
            self.db().execute(begin).await?;
        }
        Ok(())
    }

    async fn end<T>(&mut self, result: Result<T, StoreError>) -> Result<T, StoreError> {
        if matches!(self, Self::Direct(_))
            || result.as_ref().is_err_and(StoreError::spoils_connection)
        {
            return result;
        }
        // After a failure here, the connection may still be in its transaction.
        let ended = self.db().execute(if result.is_ok() { "COMMIT" } else { "ROLLBACK" }).await;
        ended.map_err(|error| StoreError::disconnected(StoreError::from(error))).and(result)
    }
}

/// `options` as a pooler takes them with its default settings.
pub fn for_pooler(options: &PgConnectOptions) -> PgConnectOptions {
    options.clone().extra_float_digits(None).statement_cache_capacity(0)
}

/// Opens a connection, on a thread of its own.
///
/// While it hashes the password, the driver yields to the runtime some 800 times. On a busy runtime each
/// of those turns takes milliseconds, so a login would time out just when the load calls for one.
async fn log_in(options: PgConnectOptions) -> Result<PgConnection, sqlx::Error> {
    let (runtime, (mut sender, connected)) = (Handle::current(), oneshot::channel());
    tokio::task::spawn_blocking(move || {
        runtime.block_on(async {
            tokio::select! {
                connection = options.connect() => drop(sender.send(connection)),
                () = sender.closed() => {}
            }
        });
    });
    connected.await.unwrap_or(Err(sqlx::Error::WorkerCrashed))
}

/// Whether commits have been waiting for a synchronous standby for seconds.
///
/// No time limit ends that wait, and neither does closing the connection. So while it lasts, a new
/// connection must not be used: it would get stuck too, and in the end the server would have none
/// left. Ending those backends is no way out, as their commits would then show without being replicated.
pub async fn has_stuck_commits(db: &mut PgConnection) -> Result<bool, sqlx::Error> {
    let stuck = "SELECT FROM pg_stat_activity
        WHERE wait_event = 'SyncRep' AND query_start < clock_timestamp() - interval '3s'
            AND current_setting('synchronous_commit') NOT IN ('off', 'local')
        LIMIT 1";
    Ok(db.execute(stuck).await?.rows_affected() == 1)
}

impl<C: ConnectionCheck> Server<C> {
    /// The server that `url` names.
    pub fn at(url: &str, opening: Opening) -> Result<Self, StoreError> {
        Ok(Self { source: Source::at(url)?, opening, watch: OnceLock::new() })
    }

    /// A connection whose session has our settings, unless a pooler refuses or drops them.
    async fn direct(&self, options: &PgConnectOptions) -> Result<Option<PgConnection>, StoreError> {
        let limit = if self.opening == Opening::Existing { "0" } else { "4s" };
        let options = options.clone().options([
            ("default_transaction_isolation", "read committed"),
            ("statement_timeout", limit),
            ("enable_seqscan", "off"),
            ("jit", "off"),
            ("stormless.direct", "on"),
        ]);
        let mut db = match log_in(options).await {
            // A protocol violation, or a feature that is not supported.
            Err(sqlx::Error::Database(error))
                if error.code().is_some_and(|code| code == "08P01" || code == "0A000") =>
            {
                return Ok(None);
            }
            connected => connected?,
        };
        // A simple query, which is safe through a pooler.
        let rows = db.execute("SELECT WHERE current_setting('stormless.direct', true) = 'on'");
        Ok((rows.await?.rows_affected() == 1).then_some(db))
    }

    async fn open(&self) -> Result<Connection, StoreError> {
        let (options, has_pooler) = match &self.source {
            Source::Url { options, has_pooler } => (options, has_pooler),
            Source::Pool(pool) => {
                let connection = pool.acquire().await?;
                return Ok(Connection::Borrowed(Borrowed { connection, is_sound: false }));
            }
        };
        let direct = if has_pooler.load(Relaxed) { None } else { self.direct(options).await? };
        let mut connection = match direct {
            Some(db) => Connection::Direct(db),
            None => {
                let db = log_in(for_pooler(options)).await?;
                has_pooler.store(true, Relaxed);
                Connection::ThroughPooler(db)
            }
        };
        if self.opening == Opening::OrCreate && has_stuck_commits(connection.db()).await? {
            let problem = "its commits are waiting for a synchronous standby";
            return Err(StoreError::of(Kind::Unavailable, problem));
        }
        if let Some(watch) = self.watch.get() {
            connection.begin(self.opening).await?;
            let verdict = watch.check(connection.db()).await;
            connection.end(verdict).await??;
        }
        Ok(connection)
    }
}

impl<C: ConnectionCheck> Connector for Server<C> {
    type Connection = Connection;

    async fn connect(&self) -> Result<Connection, StoreError> {
        self.open().await.map_err(StoreError::connecting)
    }

    async fn wait_for_server(connection: &mut Connection) {
        let _ = connection.db().ping().await;
    }

    fn keep(mut connection: Connection) -> Option<Connection> {
        if let Connection::Borrowed(borrowed) = &mut connection {
            borrowed.is_sound = true;
            return None;
        }
        Some(connection)
    }
}

/// One operation on the store.
#[allow(missing_debug_implementations)]
pub struct Operation<C: ConnectionCheck = ()>(InUse<Server<C>>);

impl<C: ConnectionCheck> Operation<C> {
    /// Takes a connection. After an error, nothing has been changed.
    pub async fn begin(pool: &Arc<Pool<Server<C>>>) -> Result<Self, StoreError> {
        let mut in_use = pool.take().await?;
        match in_use.connection().begin(pool.connector().opening).await {
            Ok(()) => Ok(Self(in_use)),
            Err(error) => in_use.finish(Err(StoreError::disconnected(error))),
        }
    }

    /// The driver's connection.
    pub fn db(&mut self) -> &mut PgConnection {
        self.0.connection().db()
    }

    /// Returns `result` once it is committed.
    pub async fn end<T>(self, result: Result<T, StoreError>) -> Result<T, StoreError> {
        self.end_with_verdict(result.map(Ok)).await
    }

    /// As [`end`](Self::end), for statements that can succeed and yet show that this is the wrong
    /// server.
    pub async fn end_with_verdict<T>(
        mut self,
        result: Result<Result<T, StoreError>, StoreError>,
    ) -> Result<T, StoreError> {
        let result = self.0.connection().end(result).await;
        self.0.finish(result.and_then(|verdict| verdict))
    }
}

impl From<sqlx::Error> for StoreError {
    fn from(error: sqlx::Error) -> Self {
        match error {
            // PgBouncer gives this the same code as a lost connection.
            sqlx::Error::Database(error) if error.message().contains("authentication failed") => {
                Self::new(error.message())
            }
            // The message alone: the detail can quote a row.
            sqlx::Error::Database(error) => {
                Self::of(kind_of(&error.code().unwrap_or_default()), error.message())
            }
            other => Self::of_connection(other),
        }
    }
}

/// The codes are in appendix A of PostgreSQL's manual.
fn kind_of(code: &str) -> Kind {
    match code {
        // The server is shutting down, or a pooler has lost its connection to it.
        _ if code.starts_with("57P") || code.starts_with("08") => Kind::Disconnect,
        // It has become read-only, and the address may lead to the new primary by now.
        "25006" => Kind::Disconnect,
        // The tables are gone. A new connection checks whatever takes their place.
        "42P01" => Kind::Disconnect,
        "40001" | "40P01" => Kind::Conflict,
        // A time limit, a lock, or a lack of disk, memory or connections.
        _ if matches!(code, "57014" | "55P03") || code.starts_with("53") => Kind::Unavailable,
        _ => Kind::Other,
    }
}
