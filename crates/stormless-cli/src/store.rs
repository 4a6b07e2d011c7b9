//! The store that `--store` names.

use std::{fmt, net::SocketAddr, sync::Arc};

use stormless_guard::store::{
    MemoryStore, PostgresStore, RedisStore, SqliteStore, Store, StoreError,
};

use crate::exit::Usage;

const DEFAULT_FILE: &str = "stormless-keys.db";
const MEMORY_KEYS: usize = 100_000;

/// It displays without its URL, which may hold a password.
pub enum StoreName<'a> {
    Sqlite(&'a str),
    Postgres(&'a str),
    Redis(&'a str),
    Memory,
}

impl<'a> StoreName<'a> {
    /// The store that `text` names, or the default for a guard that listens on `listen`.
    pub fn new(text: Option<&'a str>, listen: SocketAddr) -> Result<Self, Usage> {
        let Some(text) = text.map(str::trim) else {
            let problem = "a guard that listens beyond loopback must be told its store, since replicas that do not share one would \
                           run a write twice; for a single guard, give sqlite:PATH";
            return listen
                .ip()
                .is_loopback()
                .then_some(Self::Sqlite(DEFAULT_FILE))
                .ok_or_else(|| Usage::of("--store", problem));
        };
        Self::parse(text)
    }

    /// A store that a guard has already made. A mistyped path must not look like one with no keys.
    pub fn existing(text: Option<&'a str>) -> Result<Self, Usage> {
        match text.map_or(Ok(Self::Sqlite(DEFAULT_FILE)), |text| Self::parse(text.trim()))? {
            Self::Memory => Err(Usage::of(
                "--store",
                "a memory store can be reached only by its guard's own process",
            )),
            Self::Sqlite(path) if !std::path::Path::new(path).exists() => {
                Err(Usage::of("--store", format_args!("{path} does not exist")))
            }
            store => Ok(store),
        }
    }

    fn parse(text: &'a str) -> Result<Self, Usage> {
        match text
            .split_once(':')
            .map_or((text, ""), |(scheme, rest)| (scheme, rest.strip_prefix("//").unwrap_or(rest)))
        {
            ("memory", "") => Ok(Self::Memory),
            ("sqlite", path) if !matches!(path, "" | ":memory:") && !path.contains('?') => {
                Ok(Self::Sqlite(path))
            }
            ("postgres" | "postgresql", _) => Ok(Self::Postgres(text)),
            ("redis" | "rediss" | "valkey" | "valkeys" | "redis+unix", _) => Ok(Self::Redis(text)),
            _ => Err(Usage::of(
                "--store",
                "expected sqlite:PATH, a postgres or redis URL, or memory",
            )),
        }
    }

    /// Opens a store from [`existing`](Self::existing), and sets up nothing on a server.
    pub async fn open_existing(&self) -> Result<Arc<dyn Store>, StoreError> {
        Ok(match *self {
            Self::Postgres(url) => Arc::new(PostgresStore::connect_existing(url).await?),
            Self::Redis(url) => Arc::new(RedisStore::connect_existing(url).await?),
            Self::Sqlite(_) | Self::Memory => self.open().await?,
        })
    }

    pub async fn open(&self) -> Result<Arc<dyn Store>, StoreError> {
        Ok(match *self {
            Self::Sqlite(path) => Arc::new(SqliteStore::open(path).await?),
            Self::Postgres(url) => Arc::new(PostgresStore::connect(url).await?),
            Self::Redis(url) => Arc::new(RedisStore::connect(url).await?),
            Self::Memory => {
                tracing::warn!(
                    "keys in memory are lost when the guard stops, which brings duplicates back; use it for tests only"
                );
                Arc::new(MemoryStore::new(MEMORY_KEYS))
            }
        })
    }
}

impl fmt::Display for StoreName<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Sqlite(path) => path,
            Self::Postgres(_) => "PostgreSQL",
            Self::Redis(_) => "Redis",
            Self::Memory => "memory",
        })
    }
}
