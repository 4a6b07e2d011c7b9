//! Keys in Redis or Valkey.

mod connect;

use std::{
    fmt,
    sync::{Arc, LazyLock},
    time::Duration,
};

use ::redis::{Client, Cmd, FromRedisValue, InfoDict, Script, ToRedisArgs, cmd};

use self::connect::{DOUBTFUL_KEY, FORMAT_KEY, HISTORY_KEY, Server, failed};
use super::{
    Claim, History, KeyId, Opening, Page, Record, Store, StoreError, Token, async_trait,
    pool::Pool, row, row::millis,
};
use crate::observe::TARGET;

/// The set of the names of the claimed records.
const CLAIMED_KEY: &str = "stormless:claimed";
const RECORD_PREFIX: &str = "stormless:key:";

static SCRIPT: LazyLock<Script> = LazyLock::new(|| Script::new(include_str!("records.lua")));

/// Keys in one Redis or Valkey server, for any number of guards. Leases use the server's clock.
///
/// It is only as durable as the server: see [`risks`](Self::risks). Replication is asynchronous, so
/// a failover can lose keys. Clones share the connection.
#[derive(Clone)]
pub struct RedisStore(Arc<Pool<Server>>);

impl RedisStore {
    /// Connects to a `redis://` or `rediss://` URL, and logs a warning for each of the server's
    /// [`risks`](Self::risks).
    ///
    /// # Errors
    ///
    /// If the URL is not valid, the server cannot be reached or is a replica, or its keys are of a newer format.
    pub async fn connect(url: &str) -> Result<Self, StoreError> {
        Self::open(url, Opening::OrCreate).await
    }

    /// As [`connect`](Self::connect), for an operator's tool. It sets nothing up, so a mistyped
    /// database does not look like one with no keys.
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
        let store = Self(Pool::new(Server::new(client, opening), 1));
        store.get(&KeyId::from_bytes([0; 32])).await.map_err(|error| error.opening("Redis"))?;
        for risk in store.risks().await {
            tracing::warn!(target: TARGET, "{risk}");
        }
        Ok(store)
    }

    /// The ways in which the server, as it is set now, may forget a key and so bring a duplicate
    /// back. There is none with `maxmemory-policy noeviction`, `appendonly yes` and
    /// `appendfsync always`.
    pub async fn risks(&self) -> Vec<String> {
        let info: Option<InfoDict> = self.query(&cmd("INFO")).await.ok();
        let append_fsync = self.0.take().await.and_then(|mut in_use| {
            let setting = in_use.connection().append_fsync.clone();
            in_use.finish(Ok(setting))
        });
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
                append_fsync.unwrap_or_default(),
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
        let mut in_use = self.0.take().await?;
        let mut script = SCRIPT.key(format!("{RECORD_PREFIX}{id}"));
        script.key(FORMAT_KEY).key(CLAIMED_KEY);
        if !self.0.connector().is_restricted() {
            script.key(DOUBTFUL_KEY).key(HISTORY_KEY);
        }
        script.arg(arguments).arg(self.0.connector().store_id());
        let result = script.invoke_async(&mut in_use.connection().redis).await;
        in_use.finish(result.map_err(failed))
    }

    async fn query<T: FromRedisValue>(&self, command: &Cmd) -> Result<T, StoreError> {
        let mut in_use = self.0.take().await?;
        let result = command.query_async(&mut in_use.connection().redis).await;
        in_use.finish(result.map_err(failed))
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
        let (next, names): (String, Vec<String>) = self.query(&scan).await?;
        page(next, names.iter())
    }

    async fn list_doubtful(&self, cursor: Option<&str>) -> Result<Page, StoreError> {
        if self.0.connector().is_restricted() {
            return Ok(Page::new(Vec::new(), None));
        }
        let mut scan = cmd("ZSCAN");
        scan.arg(DOUBTFUL_KEY).arg(cursor.unwrap_or("0")).arg("COUNT").arg(row::PAGE_SIZE);
        let (next, names_and_scores): (String, Vec<String>) = self.query(&scan).await?;
        page(next, names_and_scores.iter().step_by(2))
    }

    /// The server expires records by itself. Only their names in the doubtful set are left to remove.
    async fn purge(&self, _limit: u32) -> Result<u32, StoreError> {
        self.run::<u64>(&KeyId::from_bytes([0; 32]), "trim").await.map(|_| 0)
    }

    async fn history(&self) -> Result<History, StoreError> {
        let mut in_use = self.0.take().await?;
        let result = self.0.connector().history(in_use.connection()).await;
        in_use.finish(result)
    }

    async fn record_loss(&self) -> Result<(), StoreError> {
        let mut in_use = self.0.take().await?;
        let result = connect::record_loss(in_use.connection()).await;
        in_use.finish(result)
    }
}

impl fmt::Debug for RedisStore {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("RedisStore").finish_non_exhaustive()
    }
}
