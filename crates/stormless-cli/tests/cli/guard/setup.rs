//! Real stores, which a test can take down, and guards on them.

use std::{net::SocketAddr, sync::Arc};

use http::request::Builder;
use sqlx::{AssertSqlSafe, Connection, PgConnection};
use stormless_faults::Server;
use stormless_guard::store::{PostgresStore, RedisStore, SqliteStore, Store};
use tokio::{
    net::{TcpListener, TcpStream},
    sync::watch,
};

use crate::support::{Answer, Proxy, Sandbox};

/// Makes a module with one test for each store, from an `async fn(Keys)` of the same name.
macro_rules! on_stores {
    ($case:ident) => {
        on_stores!($case, memory: Memory);
    };
    ($case:ident, durable) => {
        on_stores!($case,);
    };
    ($case:ident, $($name:ident: $kind:ident)?) => {
        mod $case {
            use crate::guard::setup::Keys;
            use crate::guard::setup::Kind;

            $(#[tokio::test]
            async fn $name() {
                super::$case(Keys::new(Kind::$kind).await).await;
            })?

            #[tokio::test]
            async fn sqlite() {
                super::$case(Keys::new(Kind::Sqlite).await).await;
            }

            #[tokio::test]
            #[ignore = "needs PostgreSQL: run .ci/with-stores"]
            async fn postgres() {
                super::$case(Keys::new(Kind::Postgres).await).await;
            }

            #[tokio::test]
            #[ignore = "needs Redis: run .ci/with-stores"]
            async fn redis() {
                super::$case(Keys::new(Kind::Redis).await).await;
            }
        }
    };
}
pub(super) use on_stores;

/// As `on_stores`, for an `async fn(StoreServer)` that needs a server of its own.
macro_rules! on_servers {
    ($case:ident) => {
        mod $case {
            use crate::support::store_server::{Engine, StoreServer};

            #[tokio::test]
            #[ignore = "needs PostgreSQL: run .ci/with-stores"]
            async fn postgres() {
                super::$case(StoreServer::start(Engine::Postgres).await).await;
            }

            #[tokio::test]
            #[ignore = "needs Redis: run .ci/with-stores"]
            async fn redis() {
                super::$case(StoreServer::start(Engine::Redis).await).await;
            }
        }
    };
}
pub(super) use on_servers;

#[derive(Clone, Copy, PartialEq)]
pub enum Kind {
    Memory,
    Sqlite,
    Postgres,
    Redis,
}

/// One test's store.
pub struct Keys {
    pub kind: Kind,
    pub url: String,
    /// Tests share one Redis, so each has keys of its own.
    prefix: u64,
    pub folder: Sandbox,
    is_up: watch::Sender<bool>,
}

/// The store is out of reach until this is dropped.
pub struct Outage<'a>(
    &'a Keys,
    #[expect(dead_code, reason = "it holds SQLite's lock")] Option<rusqlite::Connection>,
);

impl Drop for Outage<'_> {
    fn drop(&mut self) {
        self.0.is_up.send_replace(true);
    }
}

pub fn server_url(variable: &str) -> String {
    std::env::var(variable).expect("run this test through .ci/with-stores")
}

impl Keys {
    pub async fn new(kind: Kind) -> Self {
        let (folder, prefix) = (Sandbox::new(), fastrand::u64(..));
        let url = match kind {
            Kind::Memory => "memory".into(),
            Kind::Sqlite => format!("sqlite:{}", folder.path("keys.db").display()),
            Kind::Redis => server_url("STORMLESS_TEST_REDIS"),
            Kind::Postgres => {
                let url = server_url("STORMLESS_TEST_POSTGRES");
                let create = sqlx::raw_sql(AssertSqlSafe(format!("CREATE SCHEMA test_{prefix}")));
                create.execute(&mut PgConnection::connect(&url).await.unwrap()).await.unwrap();
                format!("{url}?options[search_path]=test_{prefix}")
            }
        };
        Self { kind, url, prefix, folder, is_up: watch::Sender::new(true) }
    }

    /// The keys in a store that the test has made itself.
    pub fn at(url: &str) -> Self {
        let kind = match url.split(':').next() {
            Some("sqlite") => Kind::Sqlite,
            Some("postgres") => Kind::Postgres,
            _ => Kind::Redis,
        };
        let (folder, is_up) = (Sandbox::new(), watch::Sender::new(true));
        Self { kind, url: url.into(), prefix: fastrand::u64(..), folder, is_up }
    }

    /// The same keys, in another store.
    pub fn moved_to(self, url: &str) -> Self {
        Self { url: url.into(), ..self }
    }

    /// Moves to a Redis database that no other test uses, for a test that lists every key.
    pub fn apart(mut self, database: u8) -> Self {
        if self.kind == Kind::Redis {
            self.url += &format!("/{database}");
        }
        self
    }

    /// Puts a relay before the server, which an outage cuts.
    pub async fn behind_relay(mut self) -> Self {
        let Some((_, rest)) = self.url.split_once('@') else { return self };
        let server: SocketAddr = rest.split('/').next().unwrap().parse().unwrap();
        let (listener, is_up) =
            (TcpListener::bind("127.0.0.1:0").await.unwrap(), self.is_up.subscribe());
        self.url =
            self.url.replace(&server.to_string(), &listener.local_addr().unwrap().to_string());
        tokio::spawn(async move {
            while let Ok((mut near, _)) = listener.accept().await {
                let mut is_up = is_up.clone();
                tokio::spawn(async move {
                    let mut far = TcpStream::connect(server).await.unwrap();
                    tokio::select! {
                        biased;
                        _ = is_up.wait_for(|is_up| !is_up) => {}
                        _ = tokio::io::copy_bidirectional(&mut near, &mut far) => {}
                    }
                });
            }
        });
        self
    }

    pub fn take_down(&self) -> Outage<'_> {
        self.is_up.send_replace(false);
        let lock = (self.kind == Kind::Sqlite)
            .then(|| rusqlite::Connection::open(self.folder.path("keys.db")).unwrap());
        lock.as_ref().inspect(|lock| lock.execute_batch("BEGIN IMMEDIATE").unwrap());
        Outage(self, lock)
    }

    /// The store as an operator's tool opens it, while guards are running.
    pub async fn open(&self) -> Arc<dyn Store> {
        match self.kind {
            Kind::Memory => panic!("it is in the guard's process"),
            Kind::Sqlite => Arc::new(SqliteStore::open(self.folder.path("keys.db")).await.unwrap()),
            Kind::Postgres => Arc::new(PostgresStore::connect(&self.url).await.unwrap()),
            Kind::Redis => Arc::new(RedisStore::connect(&self.url).await.unwrap()),
        }
    }

    pub fn key(&self, name: &str) -> String {
        format!("{}-{name}", self.prefix)
    }

    pub async fn guard(&self, service: &Server, flags: &[&str]) -> Proxy {
        let listen: &[&str] = if flags.contains(&"--listen") { &[] } else { &["--listen", "0"] };
        let sandbox = Sandbox::new().env("STORMLESS_STORE", &self.url);
        Proxy::launch(
            sandbox,
            &[&["guard", "--upstream", &service.url("")], listen, flags].concat(),
        )
        .await
    }

    /// Ann's POST with her key `name`.
    pub fn request(&self, guard: &Proxy, name: &str) -> Builder {
        let request = guard.request("POST", "/orders").header("authorization", "ann");
        request.header("idempotency-key", self.key(name)).header("stormless-attempt-id", "mine")
    }

    pub async fn post(&self, guard: &Proxy, name: &str) -> String {
        verdict(&guard.call(self.request(guard, name), "sku").await)
    }

    /// The same request, as bytes.
    pub fn raw(&self, name: &str) -> String {
        format!(
            "POST /orders HTTP/1.1\r\nauthorization: ann\r\nidempotency-key: {}\r\ncontent-length: 3\r\n\r\nsku",
            self.key(name)
        )
    }
}

/// The status, the problem's code or else the body, and the marks that the response carries.
pub fn verdict(answer: &Answer) -> String {
    let problem = serde_json::from_slice::<serde_json::Value>(&answer.body).unwrap_or_default();
    let what = problem["type"].as_str().map_or(String::from_utf8_lossy(&answer.body), |code| {
        code.replace("urn:stormless:", "").into()
    });
    let marks = [
        ("idempotent-replayed", "true", " replayed"),
        ("stormless-not-applied", "mine", " proof"),
        ("stormless-outcome", "unknown", " unknown"),
        ("x-should-retry", "false", " final"),
        ("retry-after", "1", " later"),
    ];
    let marks = marks
        .into_iter()
        .filter(|(name, value, _)| answer.header(name) == Some(value))
        .map(|(_, _, mark)| mark);
    format!("{} {what}{}", answer.status, marks.collect::<String>())
}
