//! Stores that commit e4d0c01 wrote, in format 1. `fixtures/README.md` says what is in them.

use stormless_faults::Step;

use super::{
    setup::{Keys, on_servers, verdict},
    status_checks::json,
};
use crate::support::{
    Proxy, server,
    store_server::{Engine, StoreServer},
};

const FIXTURES: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/cli/guard/fixtures");

async fn post(guard: &Proxy, key: &str, body: String) -> String {
    let request = guard.request("POST", "/orders?a=1").header("authorization", "Bearer ann");
    let request = request.header("idempotency-key", key).header("content-type", "application/json");
    verdict(&guard.call(request, body).await)
}

async fn check_whole(url: &str) {
    let (keys, service) = (Keys::at(url), server([Step::status(201).body("new")]));
    assert_eq!(json(&keys, &["list"]).await.as_array().unwrap().len(), 5);
    let guard = keys.guard(&service, &[]).await;
    let note = "x".repeat(300);
    let body = |sku| {
        format!(r#"{{"z": {{"y": "{note}", "b": [2, {{"d": 1, "c": 2}}]}}, "sku": "{sku}"}}"#)
    };
    for (key, expected) in [
        ("applied", "201 answer 201 replayed"),
        ("declined", "402 answer 402 replayed"),
        ("failed", "500 answer 500 replayed final"),
        ("lost", "409 key-unknown unknown final"),
        ("cancelled", "410 key-cancelled final"),
    ] {
        assert_eq!(post(&guard, key, body("A1")).await, expected);
    }
    assert_eq!(post(&guard, "applied", body("B2")).await, "422 key-reused");
    assert_eq!(service.request_count(), 0);

    // The upgrade itself is no loss of history.
    let resend = keys.request(&guard, "new").header("stormless-first-sent", "2020-01-01T00:00:00Z");
    assert_eq!(verdict(&guard.call(resend, "sku").await), "201 new");
}

#[tokio::test]
async fn a_released_sqlite_file_opens_whole() {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("keys.db");
    std::fs::copy(format!("{FIXTURES}/format-1.db"), &path).unwrap();
    check_whole(&format!("sqlite:{}", path.display())).await;
}

on_servers!(a_released_server_opens_whole);
async fn a_released_server_opens_whole(store: StoreServer) {
    if store.engine == Engine::Redis {
        let snapshot = store.primary.as_ref().unwrap().folder.join("dump.rdb");
        std::fs::copy(format!("{FIXTURES}/format-1.rdb"), snapshot).unwrap();
        assert_eq!(store.ask("DEBUG RELOAD NOSAVE").await, "OK");
    } else {
        store.ask(&format!("\\i {FIXTURES}/format-1.sql")).await;
    }
    check_whole(&store.url()).await;
}
