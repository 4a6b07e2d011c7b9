//! What holds on every store, and what each one checks when it is opened.

use std::{
    fs,
    path::Path,
    sync::{
        Arc,
        atomic::{AtomicU32, Ordering::SeqCst},
    },
    time::{Duration, Instant},
};

use stormless_guard::{
    Guard, conformance,
    scope::Scope,
    store::{
        Claim, KeyId, MemoryStore, Page, PostgresStore, Record, RedisStore, SqliteStore, Store,
        StoreError, Token, async_trait,
    },
};
use tokio::task::JoinSet;

use crate::support::{Setup, anyone, ms, postgres_url, reply, server_url, sql};

/// Two handles to the same keys.
async fn check_store<S: Store + Clone>(first: S, second: S) {
    conformance::check(first.clone(), second).await.unwrap();
    let setup = Setup::new(Guard::builder(first, anyone), |_, _| async {
        std::panic::resume_unwind(Box::new("after the write"))
    });
    let key = fastrand::u64(..).to_string();
    assert_eq!(
        [setup.post(&key).await, setup.post(&key).await],
        ["500 run-failed unknown", "409 key-unknown unknown"]
    );
    assert_eq!(setup.runs(), 1);
}

async fn redis(database: u8) -> (String, redis::aio::MultiplexedConnection) {
    let url = format!("{}/{database}", server_url("STORMLESS_TEST_REDIS"));
    let connection = redis::Client::open(url.as_str())
        .unwrap()
        .get_multiplexed_async_connection()
        .await
        .unwrap();
    (url, connection)
}

#[tokio::test]
async fn memory_conforms_and_survives_a_panic() {
    let store = MemoryStore::new(2000);
    check_store(store.clone(), store).await;
}

#[tokio::test]
async fn sqlite_conforms_and_survives_a_panic() {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("keys.db");
    let (first, second) =
        tokio::try_join!(SqliteStore::open(&path), SqliteStore::open(&path)).unwrap();
    check_store(first, second).await;
}

#[tokio::test]
#[ignore = "needs PostgreSQL: run .ci/with-stores"]
async fn postgres_conforms_and_survives_a_panic() {
    let url = postgres_url().await;
    check_store(
        PostgresStore::connect(&url).await.unwrap(),
        PostgresStore::connect(&url).await.unwrap(),
    )
    .await;
}

#[tokio::test]
#[ignore = "needs Redis: run .ci/with-stores"]
async fn redis_conforms_and_survives_a_panic() {
    let (url, _) = redis(1).await;
    check_store(RedisStore::connect(&url).await.unwrap(), RedisStore::connect(&url).await.unwrap())
        .await;
}

#[derive(Clone, Copy, PartialEq)]
enum Flaw {
    IgnoresTokens,
    ChecksThenClaims,
    ReclaimsUnknownKeys,
    /// Not a flaw that conformance forbids: the first claims are stored, and their replies lost.
    LosesReplies(u32),
    /// Nor this: the first claims fail, and are stored ten minutes later.
    StoresLate(u32),
}

#[derive(Clone)]
struct Flawed(MemoryStore, Flaw, Arc<AtomicU32>);

#[async_trait]
impl Store for Flawed {
    async fn claim(&self, claim: &Claim) -> Result<bool, StoreError> {
        let found = self.0.get(&claim.id).await?;
        match (self.1, found) {
            (Flaw::ChecksThenClaims, None) => {
                tokio::task::yield_now().await;
                self.0.claim(claim).await.map(|_| true)
            }
            (Flaw::ReclaimsUnknownKeys, Some(old))
                if old.state == stormless_guard::store::State::Unknown =>
            {
                self.0.release(&claim.id, &old.token).await?;
                self.0.claim(claim).await
            }
            (Flaw::LosesReplies(count), _) if self.2.fetch_add(1, SeqCst) < count => {
                self.0.claim(claim).await.and(Err(StoreError::disconnected("lost")))
            }
            (Flaw::StoresLate(count), _) if self.2.fetch_add(1, SeqCst) < count => {
                let (store, claim) = (self.0.clone(), claim.clone());
                tokio::spawn(async move {
                    tokio::time::sleep(ms(600_000)).await;
                    store.claim(&claim).await
                });
                Err(StoreError::new("it is busy"))
            }
            _ => self.0.claim(claim).await,
        }
    }

    async fn get(&self, id: &KeyId) -> Result<Option<Record>, StoreError> {
        self.0.get(id).await
    }

    async fn renew(&self, id: &KeyId, token: &Token, lease: Duration) -> Result<bool, StoreError> {
        self.0.renew(id, token, lease).await
    }

    async fn finish(
        &self,
        id: &KeyId,
        token: &Token,
        answer: &[u8],
        retention: Duration,
    ) -> Result<bool, StoreError> {
        let current = self.0.get(id).await?.filter(|_| self.1 == Flaw::IgnoresTokens);
        self.0.finish(id, &current.map_or(*token, |record| record.token), answer, retention).await
    }

    async fn release(&self, id: &KeyId, token: &Token) -> Result<bool, StoreError> {
        self.0.release(id, token).await
    }

    async fn list(&self, only_claimed: bool, cursor: Option<&str>) -> Result<Page, StoreError> {
        self.0.list(only_claimed, cursor).await
    }

    async fn purge(&self, limit: u32) -> Result<u32, StoreError> {
        self.0.purge(limit).await
    }
}

fn flawed(flaw: Flaw) -> Flawed {
    Flawed(MemoryStore::new(2000), flaw, Arc::default())
}

#[tokio::test(start_paused = true)]
async fn the_conformance_checks_catch_a_flawed_store() {
    for (flaw, words) in [
        (Flaw::IgnoresTokens, "another token"),
        (Flaw::ChecksThenClaims, "exactly one"),
        (Flaw::ReclaimsUnknownKeys, "an unknown key"),
    ] {
        let store = flawed(flaw);
        assert!(
            conformance::check(store.clone(), store).await.unwrap_err().to_string().contains(words)
        );
    }
}

#[tokio::test(start_paused = true)]
async fn a_claim_whose_reply_was_lost_runs_once_or_is_released() {
    for (lost, expected) in
        [(20, ["201 x", "201 x replayed"]), (32, ["503 store-unavailable proof", "201 x"])]
    {
        let setup =
            Setup::new(Guard::builder(flawed(Flaw::LosesReplies(lost)), anyone), |_, _| async {
                reply(201, "x")
            });
        let first = setup.post("k").await;
        tokio::time::sleep(ms(1000)).await;
        assert_eq!(([first, setup.post("k").await], setup.runs()), (expected.map(String::from), 1));
    }
}

#[tokio::test(start_paused = true)]
async fn claims_that_are_stored_long_after_they_failed_are_withdrawn() {
    let store = flawed(Flaw::StoresLate(1000));
    let setup = Setup::new(Guard::builder(store.clone(), anyone), |_, _| async { reply(201, "x") });
    for key in 0..1000 {
        assert_eq!(setup.post(&key.to_string()).await, "503 store-unavailable proof");
    }
    tokio::time::sleep(ms(600_001)).await;
    assert_eq!(store.list(true, None).await.unwrap().ids.len(), 1000);
    // A retry does not have to wait for the sweep.
    assert_eq!(setup.post("7").await, "201 x");
    tokio::time::sleep(ms(6000)).await;
    assert_eq!((store.list(true, None).await.unwrap().ids.len(), setup.runs()), (0, 1));
}

/// Writes `STORMLESS_TEST_KEYS` keys through a guard, and waits in silence until `count` finds none.
async fn expired_keys_go_away(store: impl Store, count: impl AsyncFn() -> i64) {
    let keys: usize =
        std::env::var("STORMLESS_TEST_KEYS").map_or(3000, |keys| keys.parse().unwrap());
    let retention = ms(1000.max(keys as u64 / 10));
    let setup = Setup::new(Guard::builder(store, anyone).retention(retention), |_, _| async {
        reply(201, "x")
    });
    let resident = || {
        fs::read_to_string("/proc/self/statm")
            .map_or(0, |pages| pages.split(' ').nth(1).unwrap().parse::<usize>().unwrap() * 4)
    };
    let (started, mut memory) = (Instant::now(), Vec::new());
    for tenth in 0..10 {
        let mut writers = JoinSet::new();
        for writer in 0..50 {
            let setup = setup.clone();
            writers.spawn(async move {
                for key in 0..keys / 500 {
                    assert_eq!(setup.post(&format!("{tenth}-{writer}-{key}")).await, "201 x");
                }
            });
        }
        writers.join_all().await;
        memory.push(resident());
    }
    let stored = count().await;
    println!(
        "{keys} keys in {:.0?}, {stored} still stored; resident KiB by tenths: {memory:?}",
        started.elapsed()
    );
    assert!(stored > 0);
    let quiet = Instant::now();
    while count().await > 0 {
        assert!(quiet.elapsed() < retention * 2 + ms(60_000), "they are not purged");
        tokio::time::sleep(ms(200)).await;
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn sqlite_purges_expired_keys_with_no_traffic() {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("keys.db");
    let store = SqliteStore::open(&path).await.unwrap();
    let beside = rusqlite::Connection::open(&path).unwrap();
    expired_keys_go_away(store, async || {
        beside.query_row("SELECT count(*) FROM keys", [], |row| row.get(0)).unwrap()
    })
    .await;
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs PostgreSQL: run .ci/with-stores"]
async fn postgres_purges_expired_keys_with_no_traffic() {
    let store = PostgresStore::connect(&postgres_url().await).await.unwrap();
    expired_keys_go_away(store.clone(), async || {
        sqlx::query_scalar("SELECT count(*) FROM stormless_keys")
            .fetch_one(store.pool())
            .await
            .unwrap()
    })
    .await;
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs Redis: run .ci/with-stores"]
async fn redis_purges_expired_keys_with_no_traffic() {
    let (url, connection) = redis(2).await;
    // The format and the history stay.
    let count = async || {
        redis::cmd("DBSIZE").query_async::<i64>(&mut connection.clone()).await.unwrap() - 2
    };
    expired_keys_go_away(RedisStore::connect(&url).await.unwrap(), count).await;
}

#[tokio::test(start_paused = true)]
async fn memory_purges_expired_keys_with_no_traffic() {
    let store = MemoryStore::new(10);
    let setup =
        Setup::new(Guard::builder(store.clone(), anyone).retention(ms(1000)), |_, _| async {
            reply(201, "x")
        });
    setup.post("k").await;
    assert!(
        store.get(&Scope::identity("ann").id_of(&"k".parse().unwrap())).await.unwrap().is_some()
    );
    tokio::time::sleep(ms(3000)).await;
    assert_eq!(store.purge(10).await.unwrap(), 0, "it was left for this purge");
}

async fn filled(path: &Path) {
    let setup =
        Setup::new(Guard::builder(SqliteStore::open(path).await.unwrap(), anyone), |_, _| async {
            reply(201, &"x".repeat(3000))
        });
    for key in 0..20 {
        setup.post(&key.to_string()).await;
    }
    rusqlite::Connection::open(path)
        .unwrap()
        .execute_batch("PRAGMA wal_checkpoint(TRUNCATE)")
        .unwrap();
}

#[tokio::test]
async fn a_corrupt_foreign_or_newer_file_is_refused_and_left_untouched() {
    let folder = tempfile::tempdir().unwrap();
    let at = |name| folder.path().join(name);
    filled(&at("good")).await;
    let good = fs::read(at("good")).unwrap();
    let edit =
        |name, sql| rusqlite::Connection::open(at(name)).unwrap().execute_batch(sql).unwrap();
    fs::write(at("text"), "orders, and more than a header's worth of them\n".repeat(9)).unwrap();
    edit("foreign", "CREATE TABLE keys (id)");
    fs::write(at("newer"), &good).unwrap();
    edit("newer", "PRAGMA user_version = 2");
    fs::write(at("cut"), &good[..good.len() / 2]).unwrap();
    fs::write(at("scrambled"), [&good[..8192], &[0xa5; 8192], &good[16_384..]].concat()).unwrap();

    let mut unindexed = good.clone();
    // Page 3 is the index of ids, and its last cell lies at its end.
    unindexed[3 * 4096 - 9] ^= 1;
    fs::write(at("unindexed"), unindexed).unwrap();

    for (name, words) in [
        ("text", "not a SQLite database"),
        ("foreign", "another program's"),
        ("newer", "upgrade stormless"),
        ("cut", "corrupt"),
        ("scrambled", "corrupt"),
        ("unindexed", "corrupt"),
    ] {
        let state = || (fs::read(at(name)).unwrap(), fs::metadata(at(name)).unwrap().permissions());
        let (before, message) =
            (state(), SqliteStore::open(at(name)).await.unwrap_err().to_string());
        assert!(message.contains(name) && message.contains(words), "{message}");
        assert!(state() == before, "{name} was changed");
    }
}

#[cfg(unix)]
#[tokio::test]
async fn the_file_is_in_wal_mode_and_only_its_owner_can_read_it() {
    use std::os::unix::fs::PermissionsExt;

    let folder = tempfile::tempdir().unwrap();
    fs::write(folder.path().join("touched"), "").unwrap();
    for name in ["new", "touched"] {
        let store = SqliteStore::open(folder.path().join(name)).await.unwrap();
        store.purge(1).await.unwrap();
        for suffix in ["", "-wal", "-shm"] {
            assert_eq!(
                fs::metadata(folder.path().join(format!("{name}{suffix}")))
                    .unwrap()
                    .permissions()
                    .mode()
                    & 0o777,
                0o600
            );
        }
    }
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs PostgreSQL: run .ci/with-stores"]
async fn postgres_guards_can_start_together() {
    for _ in 0..3 {
        let url = postgres_url().await;
        let starts: JoinSet<_> = (0..10)
            .map(|_| url.clone())
            .map(|url| async move { PostgresStore::connect(&url).await })
            .collect();
        starts.join_all().await.into_iter().for_each(|started| drop(started.unwrap()));
    }
}

#[tokio::test]
#[ignore = "needs PostgreSQL: run .ci/with-stores"]
async fn postgres_works_on_the_printed_schema_with_only_the_rights_that_it_names() {
    let url = postgres_url().await;
    let name = url.rsplit('=').next().unwrap();
    let rights = format!(
        "CREATE ROLE {name}; GRANT USAGE ON SCHEMA {name} TO {name}; GRANT SELECT ON stormless_format TO {name};
         GRANT SELECT, INSERT, UPDATE, DELETE ON stormless_keys TO {name}"
    );
    sql(&url, &format!("{}{rights}", PostgresStore::SCHEMA)).await;
    let store = PostgresStore::connect(&format!("{url}&options[role]={name}")).await.unwrap();
    conformance::check(store.clone(), store).await.unwrap();
}

#[tokio::test]
#[ignore = "needs PostgreSQL: run .ci/with-stores"]
async fn postgres_refuses_newer_and_foreign_tables() {
    let newer = format!("{} UPDATE stormless_format SET version = 2", PostgresStore::SCHEMA);
    for (tables, words) in [
        (newer.as_str(), "upgrade stormless"),
        ("CREATE TABLE stormless_keys (a int)", "already exists"),
    ] {
        let url = postgres_url().await;
        sql(&url, tables).await;
        assert!(PostgresStore::connect(&url).await.unwrap_err().to_string().contains(words));
    }
}

#[tokio::test]
#[ignore = "needs PostgreSQL: run .ci/with-stores"]
async fn postgres_is_reached_over_tls_and_its_certificate_is_checked() {
    let url = format!("{}&sslmode=verify-full", postgres_url().await);
    assert!(PostgresStore::connect(&url).await.unwrap_err().to_string().contains("certificate"));
    let store = PostgresStore::connect(&format!(
        "{url}&sslrootcert={}",
        server_url("STORMLESS_TEST_POSTGRES_CA")
    ))
    .await
    .unwrap();
    let is_tls =
        sqlx::query_scalar::<_, bool>("SELECT ssl FROM pg_stat_ssl WHERE pid = pg_backend_pid()");
    assert!(is_tls.fetch_one(store.pool()).await.unwrap());
}

#[tokio::test]
#[ignore = "needs Redis: run .ci/with-stores"]
async fn redis_refuses_a_newer_format() {
    let (url, mut connection) = redis(3).await;
    redis::cmd("SET").arg("stormless:format").arg(2).exec_async(&mut connection).await.unwrap();
    assert!(RedisStore::connect(&url).await.unwrap_err().to_string().contains("upgrade stormless"));
}

#[cfg(unix)]
#[tokio::test]
async fn a_sqlite_file_that_is_deleted_under_the_guard_runs_nothing_more() {
    for name in ["keys.db", "keys.db-wal"] {
        let folder = tempfile::tempdir().unwrap();
        let setup = Setup::new(
            Guard::builder(SqliteStore::open(folder.path().join("keys.db")).await.unwrap(), anyone),
            |_, _| async { reply(201, "x") },
        );
        assert_eq!(setup.post("a").await, "201 x");
        fs::remove_file(folder.path().join(name)).unwrap();
        assert_eq!(
            (setup.post("b").await.as_str(), setup.runs()),
            ("503 store-unavailable proof", 1)
        );
    }
}

#[tokio::test]
#[ignore = "needs Redis: run .ci/with-stores"]
async fn a_redis_that_is_emptied_under_the_guard_runs_nothing_more() {
    let (url, mut connection) = redis(4).await;
    let setup = Setup::new(
        Guard::builder(RedisStore::connect(&url).await.unwrap(), anyone),
        |_, _| async { reply(201, "x") },
    );
    setup.post("k").await;
    redis::cmd("FLUSHDB").exec_async(&mut connection).await.unwrap();
    assert_eq!((setup.post("k").await.as_str(), setup.runs()), ("503 store-unavailable proof", 1));
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs PostgreSQL: run .ci/with-stores"]
async fn a_postgres_pool_that_dies_during_a_run_still_records_it_before_the_answer() {
    let (url, name) = (postgres_url().await, fastrand::u64(..));
    let store = PostgresStore::connect(&format!("{url}&application_name={name}")).await.unwrap();
    let warm: JoinSet<_> = (0..12).map(|_| store.pool().acquire()).collect();
    drop(warm.join_all().await);
    let kill = format!(
        "SELECT pg_terminate_backend(pid, 2000) FROM pg_stat_activity WHERE application_name = '{name}'"
    );
    let setup = Setup::new(Guard::builder(store, anyone), move |_, _| {
        let (url, kill) = (url.clone(), kill.clone());
        async move {
            sql(&url, &kill).await;
            reply(201, "x")
        }
    });
    assert_eq!([setup.post("k").await, setup.post("k").await], ["201 x", "201 x replayed"]);
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs PostgreSQL: run .ci/with-stores"]
async fn claims_that_land_after_a_postgres_stall_are_withdrawn() {
    let store = PostgresStore::connect(&postgres_url().await).await.unwrap();
    let setup = Setup::new(Guard::builder(store.clone(), anyone), |_, _| async { reply(201, "x") });
    let mut stall = store.pool().begin().await.unwrap();
    sqlx::query("LOCK TABLE stormless_keys").execute(&mut *stall).await.unwrap();
    let four = async || {
        tokio::join!(setup.post("a"), setup.post("b"), setup.post("c"), setup.post("d")).into()
    };
    let refused: [String; 4] = four().await;
    assert_eq!(refused, ["503 store-unavailable proof"; 4]);
    tokio::time::sleep(ms(500)).await;
    stall.rollback().await.unwrap();
    tokio::time::sleep(ms(3000)).await;
    assert_eq!(four().await, ["201 x"; 4]);
}
