//! A store that has lost keys must not pass their writes off as new.

use std::time::SystemTime;

use stormless_core::http::date;
use stormless_faults::{Server, Step};
use stormless_guard::store::PostgresStore;
use tokio::time::sleep;

use super::{
    setup::{Keys, Kind, on_servers, verdict},
    status_checks::{ask, json, operate},
    store_faults::{created, until_serving},
};
use crate::support::{
    Proxy, Sandbox, contract, ms, server,
    store_server::{Engine, StoreServer},
    until,
};

const UNKNOWN: &str = "409 key-unknown unknown final";

/// The time, once it differs from all that the store has noted.
async fn now() -> String {
    sleep(ms(5)).await;
    date::format(SystemTime::now())
}

async fn resend(keys: &Keys, guard: &Proxy, name: &str, first_sent: &str) -> String {
    let request = keys.request(guard, name).header("stormless-first-sent", first_sent);
    verdict(&guard.call(request, "sku").await)
}

async fn reconcile(keys: &Keys, guard: &Proxy, name: &str, first_sent: &str) -> String {
    let (key, url) = (keys.key(name), guard.url("/orders"));
    let args = ["reconcile", "--guard", "--cancel", "-H", "Authorization: ann", "--key", &key];
    let ran = Sandbox::new().run(&[&args[..], &["--first-sent", first_sent, &url]].concat()).await;
    ran.text().trim().to_owned()
}

/// Runs the writes `a` and `b`, and says when they were first sent.
async fn write_two(keys: &Keys, guard: &Proxy) -> String {
    let first_sent = now().await;
    assert_eq!([keys.post(guard, "a").await, keys.post(guard, "b").await], ["201 "; 2]);
    first_sent
}

/// The store has lost `a` and `b`. Neither may run again or pass for absent, and newer writes are
/// handled as ever.
async fn check_after_loss(keys: &Keys, guard: &Proxy, service: &Server, first_sent: &str) {
    until_serving(keys, guard).await;
    let runs = service.request_count();
    assert_eq!(resend(keys, guard, "a", first_sent).await, UNKNOWN);
    assert_eq!(keys.post(guard, "a").await, UNKNOWN);
    assert_eq!(reconcile(keys, guard, "b", first_sent).await, "unknown");
    assert_eq!(resend(keys, guard, "b", first_sent).await, UNKNOWN);
    // The look-up has not left `b` marked as a write that never ran.
    assert_eq!(keys.post(guard, "b").await, UNKNOWN);
    assert_eq!(resend(keys, guard, "c", "yesterday").await, UNKNOWN);
    assert_eq!(service.request_count(), runs);
    assert_eq!(json(keys, &["list", "--state", "unknown"]).await.as_array().unwrap().len(), 3);

    let later = now().await;
    assert_eq!(resend(keys, guard, "d", &later).await, "201 ");
    assert_eq!(service.requests()[runs].header("stormless-first-sent"), None);
    assert_eq!(reconcile(keys, guard, "e", &later).await, "not applied");
}

/// The guard has seen the loss for itself.
async fn check_reported(keys: &Keys, guard: &Proxy) {
    assert_eq!(ask(keys, guard, "GET", "of-no-known-age").await, r#"409 {"state":"unknown"}"#);
    until("it is logged", || guard.process.stderr().contains("may have lost keys")).await;
    assert!(guard.metric("stormless_guard_store_loss_timestamp_seconds").await.unwrap() > 1e9);
}

on_servers!(a_replica_that_lagged_takes_over);
async fn a_replica_that_lagged_takes_over(mut store: StoreServer) {
    let (keys, service) = (Keys::at(&store.url()), created());
    let guard = keys.guard(&service, &["--admin", "0"]).await;
    let mut replica = store.replica().await;
    replica.process.kill().await;
    let first_sent = write_two(&keys, &guard).await;
    store.node().process.kill().await;
    replica.process.restart_if_ended().await;
    store.promote(replica).await;
    check_after_loss(&keys, &guard, &service, &first_sent).await;
    check_reported(&keys, &guard).await;
}

#[tokio::test]
#[ignore = "needs Redis: run .ci/with-stores"]
async fn redis_restarts_from_a_snapshot_while_no_guard_is_running() {
    let mut store = StoreServer::start_with(Engine::Redis, "64m", &["--appendonly", "no"]).await;
    let (keys, service) = (Keys::at(&store.url()), created());
    let guard = keys.guard(&service, &[]).await;
    store.ask("SAVE").await;
    let first_sent = write_two(&keys, &guard).await;
    guard.kill().await;
    store.node().process.kill().await;
    store.revive().await;
    let guard = keys.guard(&service, &["--admin", "0"]).await;
    check_after_loss(&keys, &guard, &service, &first_sent).await;
    check_reported(&keys, &guard).await;
}

#[tokio::test]
#[ignore = "needs Redis: run .ci/with-stores"]
async fn redis_evicts_keys() {
    let flags = ["--maxmemory-policy", "volatile-random"];
    let store = StoreServer::start_with(Engine::Redis, "64m", &flags).await;
    let (keys, service) = (Keys::at(&store.url()), created());
    let guard = keys.guard(&service, &[]).await;
    let first_sent = write_two(&keys, &guard).await;
    for command in ["CONFIG SET maxmemory 1", "SET x x", "CONFIG SET maxmemory 0"] {
        store.ask(command).await;
    }
    check_after_loss(&keys, &guard, &service, &first_sent).await;
}

on_servers!(a_new_guard_on_an_emptied_store_lifts_no_other_guards_refusal);
async fn a_new_guard_on_an_emptied_store_lifts_no_other_guards_refusal(store: StoreServer) {
    let (keys, service) = (Keys::at(&store.url()), created());
    let old = keys.guard(&service, &[]).await;
    let first_sent = write_two(&keys, &old).await;
    let drop_all = "DROP TABLE stormless_format, stormless_keys, stormless_history";
    store.ask(if store.engine == Engine::Redis { "FLUSHALL" } else { drop_all }).await;
    assert_eq!(keys.post(&old, "a").await, "503 store-unavailable proof later");
    let new = keys.guard(&service, &["--admin", "0"]).await;
    assert_eq!(keys.post(&old, "a").await, "503 store-unavailable proof later");
    until("it says why", || old.process.stderr().contains("emptied or replaced")).await;
    check_after_loss(&keys, &new, &service, &first_sent).await;
    check_reported(&keys, &new).await;
}

#[tokio::test]
#[ignore = "needs PostgreSQL: run .ci/with-stores"]
async fn the_postgres_table_is_truncated() {
    let store = StoreServer::start(Engine::Postgres).await;
    let (keys, service) = (Keys::at(&store.url()), created());
    let guard = keys.guard(&service, &[]).await;
    let first_sent = write_two(&keys, &guard).await;
    store.ask("TRUNCATE stormless_keys").await;
    check_after_loss(&keys, &guard, &service, &first_sent).await;
}

#[tokio::test]
#[ignore = "needs PostgreSQL: run .ci/with-stores"]
async fn postgres_tables_that_are_replaced_under_an_open_connection_take_no_claim() {
    let store = StoreServer::start(Engine::Postgres).await;
    let (keys, service) = (Keys::at(&store.url()), created());
    let guard = keys.guard(&service, &[]).await;
    write_two(&keys, &guard).await;
    let drop_all = "DROP TABLE stormless_format, stormless_keys, stormless_history";
    store.ask(&format!("{drop_all};\n{}", PostgresStore::SCHEMA)).await;
    assert_eq!(keys.post(&guard, "a").await, "503 store-unavailable proof later");
    assert_eq!(service.request_count(), 2);
}

/// Two new clusters give a table the same file and timeline.
#[tokio::test]
#[ignore = "needs PostgreSQL: run .ci/with-stores"]
async fn postgres_is_restored_from_a_dump_into_a_new_cluster() {
    let (old, new) =
        tokio::join!(StoreServer::start(Engine::Postgres), StoreServer::start(Engine::Postgres));
    old.ask(PostgresStore::SCHEMA).await;
    let (keys, service) = (Keys::at(&old.url()), created());
    let first_sent = write_two(&keys, &keys.guard(&service, &[]).await).await;
    let row = old.ask("SELECT format('store_id = %L, location = %L', store_id, location) FROM stormless_history").await;
    new.ask(PostgresStore::SCHEMA).await;
    assert_eq!(new.ask(&format!("UPDATE stormless_history SET {row}")).await, "UPDATE 1");

    let keys = keys.moved_to(&new.url());
    check_after_loss(&keys, &keys.guard(&service, &[]).await, &service, &first_sent).await;
}

#[tokio::test]
#[ignore = "needs PostgreSQL: run .ci/with-stores"]
async fn the_history_works_under_a_publication_and_for_a_role_with_its_own_schema() {
    let store = StoreServer::start(Engine::Postgres).await;
    store.ask(PostgresStore::SCHEMA).await;
    let keys = Keys::at(&store.url());
    store.ask("ALTER TABLE stormless_history RENAME TO later").await;
    assert!(operate(&keys, &["restored"]).await.stderr.contains("--print-schema"));
    let set_up = "ALTER TABLE later RENAME TO stormless_history; CREATE ROLE app LOGIN;
        GRANT ALL ON ALL TABLES IN SCHEMA public TO app; CREATE SCHEMA AUTHORIZATION app;
        CREATE PUBLICATION everything FOR ALL TABLES";
    assert!(store.ask(set_up).await.contains("CREATE PUBLICATION"));
    let service = created();
    let as_app = Keys::at(&store.url().replace("guard@", "app@"));
    let guard = as_app.guard(&service, &[]).await;
    let first_sent = now().await;
    assert_eq!(operate(&keys, &["restored"]).await.code, 0);
    check_after_loss(&keys, &guard, &service, &first_sent).await;
}

#[tokio::test]
async fn an_operator_says_that_a_sqlite_file_was_restored() {
    let (keys, service) = (Keys::new(Kind::Sqlite).await, created());
    keys.guard(&service, &[]).await.stop().await;
    let backup = Keys::new(Kind::Sqlite).await;
    let file = rusqlite::Connection::open(keys.folder.path("keys.db")).unwrap();
    file.execute("VACUUM INTO ?1", [backup.folder.path("keys.db").to_str()]).unwrap();
    let first_sent = write_two(&keys, &keys.guard(&service, &[]).await).await;

    let keys = keys.moved_to(&backup.url);
    assert_eq!(operate(&keys, &["restored"]).await.code, 0);
    let guard = keys.guard(&service, &["--admin", "0"]).await;
    check_after_loss(&keys, &guard, &service, &first_sent).await;
    check_reported(&keys, &guard).await;
}

on_servers!(an_operator_says_that_a_server_was_restored);
async fn an_operator_says_that_a_server_was_restored(store: StoreServer) {
    let (keys, service) = (Keys::at(&store.url()), created());
    let guard = keys.guard(&service, &[]).await;
    let first_sent = now().await;
    assert_eq!(operate(&keys, &["restored"]).await.code, 0);
    check_after_loss(&keys, &guard, &service, &first_sent).await;
}

#[tokio::test]
async fn only_a_resend_that_is_in_doubt_says_when_it_was_first_sent() {
    let started = SystemTime::now() - ms(1);
    let service = server([Step::status(429), Step::close(), Step::close(), Step::status(201)]);
    let lines = "safety = 'key'\nnot_applied = [429]\npolicy = { base = '5ms' }";
    let config = contract(&service, "POST", "/orders", lines);
    Sandbox::with_config(&config).send(&["-d", "sku", &service.url("/orders")]).await;
    let requests = service.requests();
    let marks: Vec<_> = requests.iter().map(|sent| sent.header("stormless-first-sent")).collect();
    assert_eq!(marks, [None, None, marks[2], marks[2]]);
    let first_sent = date::parse(marks[2].unwrap(), started).unwrap();
    assert!(
        started <= first_sent
            && first_sent <= SystemTime::now() - requests[1].at().elapsed() + ms(1)
    );
}
