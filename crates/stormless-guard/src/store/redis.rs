//! Keys in Redis or Valkey.

use std::{collections::HashMap, fmt, sync::LazyLock, time::Duration};

use ::redis::{
    Client, FromRedisValue, InfoDict, RedisError, Script, ToRedisArgs,
    aio::{ConnectionManager, ConnectionManagerConfig},
    cmd,
};

use super::{
    Claim, KeyId, Opening, Page, Record, Store, StoreError, Token, async_trait,
    row::{self, FORMAT, check_format, millis},
};
use crate::{hold::STORE_TIMEOUT, observe::TARGET};

const FORMAT_KEY: &str = "stormless:format";
/// The set of the names of the claimed records.
const CLAIMED_KEY: &str = "stormless:claimed";
/// The names of the records whose answer leaves a write in doubt, sorted by when they expire.
const DOUBTFUL_KEY: &str = "stormless:doubtful";
const RECORD_PREFIX: &str = "stormless:key:";

static SCRIPT: LazyLock<Script> = LazyLock::new(|| Script::new(include_str!("redis.lua")));

/// Keys in one Redis or Valkey server, for any number of guards. Leases use the server's clock.
///
/// It is only as durable as the server: see [`risks`](Self::risks). Replication is asynchronous, so
/// a failover can lose keys. Clones share the connection.
#[derive(Clone)]
pub struct RedisStore(ConnectionManager);

impl RedisStore {
    /// Connects to a `redis://` or `rediss://` URL, and logs a warning for each of the server's
    /// [`risks`](Self::risks).
    ///
    /// # Errors
    ///
    /// If the URL is not valid, the server cannot be reached, or its keys are of a newer format.
    pub async fn connect(url: &str) -> Result<Self, StoreError> {
        Self::open(url, Opening::OrCreate).await
    }

    /// As [`connect`](Self::connect), for an operator's tool. It writes nothing, so a guard whose
    /// server has lost its keys goes on refusing to run.
    ///
    /// # Errors
    ///
    /// As `connect`, or if no guard has set the database up.
    pub async fn connect_existing(url: &str) -> Result<Self, StoreError> {
        Self::open(url, Opening::Existing).await
    }

    async fn open(url: &str, opening: Opening) -> Result<Self, StoreError> {
        let client =
            Client::open(url).map_err(|_| StoreError::new("the Redis URL is not valid"))?;
        let store = Self::set_up(client, opening).await.map_err(|error| {
            StoreError::new(format!("cannot use Redis as a key store: {error}"))
        })?;
        for risk in store.risks().await {
            tracing::warn!(target: TARGET, "{risk}");
        }
        Ok(store)
    }

    async fn set_up(client: Client, opening: Opening) -> Result<Self, StoreError> {
        // The guard does its own retrying, and must not be kept waiting for the client's.
        let config = ConnectionManagerConfig::new()
            .set_number_of_retries(0)
            .set_connection_timeout(Some(STORE_TIMEOUT));
        let mut connection = ConnectionManager::new_with_config(
            client,
            config.set_response_timeout(Some(STORE_TIMEOUT)),
        )
        .await
        .map_err(failed)?;
        let mut read = async |command: &::redis::Cmd| {
            command.query_async::<Option<String>>(&mut connection).await.map_err(failed)
        };
        if read(cmd("GET").arg(FORMAT_KEY)).await?.is_none() {
            opening.may_create()?;
            read(cmd("SET").arg(FORMAT_KEY).arg(FORMAT).arg("NX")).await?;
        }
        check_format(
            read(cmd("GET").arg(FORMAT_KEY))
                .await?
                .and_then(|format| format.parse().ok())
                .unwrap_or_default(),
        )?;
        let store = Self(connection);
        store.get(&KeyId::from_bytes([0; 32])).await?;
        Ok(store)
    }

    /// The ways in which the server, as it is set now, may forget a key and so bring a duplicate
    /// back. There is none with `maxmemory-policy noeviction`, `appendonly yes` and
    /// `appendfsync always`.
    pub async fn risks(&self) -> Vec<String> {
        let mut connection = self.0.clone();
        // Hosted servers often refuse CONFIG.
        let info: Option<InfoDict> = cmd("INFO").query_async(&mut connection).await.ok();
        let config: Option<HashMap<String, String>> =
            cmd("CONFIG").arg("GET").arg("appendfsync").query_async(&mut connection).await.ok();
        let told = |name| info.as_ref().and_then(|info| info.get::<String>(name));
        [
            (
                told("maxmemory_policy"),
                "noeviction",
                "may evict keys",
                "maxmemory-policy noeviction",
            ),
            (told("aof_enabled"), "1", "may lose keys when it restarts", "appendonly yes"),
            (
                config.and_then(|mut config| config.remove("appendfsync")),
                "always",
                "may lose its newest keys in a crash",
                "appendfsync always",
            ),
        ]
        .into_iter()
        .filter_map(|(found, safe, risk, setting)| match found {
            Some(found) if found == safe => None,
            Some(_) => Some(format!("Redis {risk}, which brings duplicates back; set `{setting}`")),
            None => Some(format!("Redis does not say whether it {risk}; make sure of `{setting}`")),
        })
        .collect()
    }

    async fn run<T: FromRedisValue>(
        &self,
        id: &KeyId,
        arguments: impl ToRedisArgs + Send,
    ) -> Result<T, StoreError> {
        let mut invocation = SCRIPT.key(format!("{RECORD_PREFIX}{id}"));
        invocation
            .key(FORMAT_KEY)
            .key(CLAIMED_KEY)
            .key(DOUBTFUL_KEY)
            .arg(arguments)
            .invoke_async(&mut self.0.clone())
            .await
            .map_err(failed)
    }
}

fn arguments(claim: &Claim) -> (&[u8], i64, &str, &str) {
    (claim.token.as_bytes(), millis(claim.lasts), claim.state(), &claim.request)
}

/// The page of a scan that found these `names` of records, and goes on at `next`.
fn page<'a>(next: String, names: impl Iterator<Item = &'a String>) -> Result<Page, StoreError> {
    let ids = names.map(|name| name.trim_start_matches(RECORD_PREFIX).parse());
    Ok(Page::new(ids.collect::<Result<_, _>>()?, (next != "0").then_some(next)))
}

/// A reply of the wrong type is quoted in its error, and may be a stored answer.
fn failed(error: RedisError) -> StoreError {
    if error.kind() == ::redis::ErrorKind::Parse
        || error.kind() == ::redis::ErrorKind::UnexpectedReturnType
    {
        StoreError::new("a record is damaged")
    } else if error.is_connection_dropped() && !error.is_connection_refusal() {
        StoreError::disconnected(error)
    } else {
        StoreError::new(error)
    }
}

#[async_trait]
impl Store for RedisStore {
    async fn claim(&self, claim: &Claim) -> Result<bool, StoreError> {
        self.run(&claim.id, ("claim", arguments(claim))).await
    }

    async fn replace(&self, token: &Token, claim: &Claim) -> Result<bool, StoreError> {
        self.run(&claim.id, ("replace", arguments(claim), &token.as_bytes()[..])).await
    }

    async fn get(&self, id: &KeyId) -> Result<Option<Record>, StoreError> {
        row::record(self.run(id, "get").await?)
    }

    async fn renew(&self, id: &KeyId, token: &Token, lease: Duration) -> Result<bool, StoreError> {
        self.run(id, ("renew", &token.as_bytes()[..], millis(lease))).await
    }

    async fn finish(
        &self,
        id: &KeyId,
        token: &Token,
        answer: &[u8],
        retention: Duration,
    ) -> Result<bool, StoreError> {
        self.run(id, ("finish", &token.as_bytes()[..], millis(retention), answer)).await
    }

    async fn release(&self, id: &KeyId, token: &Token) -> Result<bool, StoreError> {
        self.run(id, ("release", &token.as_bytes()[..])).await
    }

    async fn list(&self, only_claimed: bool, cursor: Option<&str>) -> Result<Page, StoreError> {
        let mut scan = cmd(if only_claimed { "SSCAN" } else { "SCAN" });
        scan.arg(only_claimed.then_some(CLAIMED_KEY)).arg(cursor.unwrap_or("0"));
        scan.arg("MATCH").arg(format!("{RECORD_PREFIX}*")).arg("COUNT").arg(row::PAGE_SIZE);
        let (next, names): (String, Vec<String>) =
            scan.query_async(&mut self.0.clone()).await.map_err(failed)?;
        page(next, names.iter())
    }

    async fn list_doubtful(&self, cursor: Option<&str>) -> Result<Page, StoreError> {
        let mut scan = cmd("ZSCAN");
        scan.arg(DOUBTFUL_KEY).arg(cursor.unwrap_or("0")).arg("COUNT").arg(row::PAGE_SIZE);
        let (next, names_and_scores): (String, Vec<String>) =
            scan.query_async(&mut self.0.clone()).await.map_err(failed)?;
        page(next, names_and_scores.iter().step_by(2))
    }

    /// The server expires records by itself. Only their names in the doubtful set are left to remove.
    async fn purge(&self, _limit: u32) -> Result<u32, StoreError> {
        self.run::<u64>(&KeyId::from_bytes([0; 32]), "trim").await.map(|_| 0)
    }
}

impl fmt::Debug for RedisStore {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("RedisStore").finish_non_exhaustive()
    }
}
