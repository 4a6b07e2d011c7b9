//! The listings from which a guard counts its unknown keys. Each store keeps an index for them.

use std::time::Duration;

use stormless_guard::store::{Claim, KeyId, PostgresStore, RedisStore, SqliteStore, Store, Token};
use tokio::task::JoinSet;

use crate::support::{postgres_url, server_url};

const LONG: Duration = Duration::from_secs(600);

fn id_for(status: u16) -> KeyId {
    KeyId::from_bytes(std::array::from_fn(|at| status.to_be_bytes()[at % 2]))
}

/// The statuses whose keys are listed as doubtful, or else as claimed.
async fn listed(store: &impl Store, as_doubtful: bool) -> Vec<u16> {
    let (mut statuses, mut cursor) = (Vec::new(), None::<String>);
    loop {
        let page = if as_doubtful {
            store.list_doubtful(cursor.as_deref()).await.unwrap()
        } else {
            store.list(true, cursor.as_deref()).await.unwrap()
        };
        let status = |id: &KeyId| u16::from_be_bytes([id.as_bytes()[0], id.as_bytes()[1]]);
        statuses.extend(page.ids.iter().map(status));
        cursor = page.next;
        if cursor.is_none() {
            statuses.sort_unstable();
            statuses.dedup();
            return statuses;
        }
    }
}

/// All the writes start at once, so that they share batches. The keys of 1xx stay claimed.
async fn check_listings(store: impl Store + Clone) {
    let mut writes = JoinSet::new();
    for status in 100..600_u16 {
        let (store, id, token) = (store.clone(), id_for(status), Token::from_bytes([1; 16]));
        writes.spawn(async move {
            assert!(store.claim(&Claim::running(id, token, "{}".into(), LONG)).await.unwrap());
            if status >= 200 {
                let response = [&status.to_be_bytes()[..], b"\xffrest"].concat();
                assert!(store.finish(&id, &token, &response, LONG).await.unwrap());
            }
        });
    }
    writes.join_all().await;
    assert_eq!(listed(&store, false).await, Vec::from_iter(100..200));
    let doubtful = [307, 308, 408, 429].into_iter().chain(500..600);
    assert_eq!(listed(&store, true).await, Vec::from_iter(doubtful));
}

#[tokio::test]
async fn sqlite_lists_exactly_the_claimed_and_the_doubtful_keys() {
    let folder = tempfile::tempdir().unwrap();
    check_listings(SqliteStore::open(folder.path().join("keys.db")).await.unwrap()).await;
}

#[tokio::test]
#[ignore = "needs PostgreSQL: run .ci/with-stores"]
async fn postgres_lists_exactly_the_claimed_and_the_doubtful_keys() {
    check_listings(PostgresStore::connect(&postgres_url().await).await.unwrap()).await;
}

#[tokio::test]
#[ignore = "needs Redis: run .ci/with-stores"]
async fn redis_lists_exactly_the_claimed_and_the_doubtful_keys() {
    let url = format!("{}/13", server_url("STORMLESS_TEST_REDIS"));
    check_listings(RedisStore::connect(&url).await.unwrap()).await;
}
