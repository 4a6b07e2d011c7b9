//! Concurrent writes, which PostgreSQL and Redis get in batches.

use std::time::Duration;

use stormless_guard::store::{
    Claim, KeyId, PostgresStore, RedisStore, State, Store, StoreError, Token,
};
use tokio::task::JoinSet;

use crate::support::{ms, postgres_url, server_url};

const LONG: Duration = Duration::from_secs(600);

fn new_token() -> Token {
    Token::from_bytes(fastrand::u128(..).to_be_bytes())
}

fn new_claims(count: usize) -> Vec<Claim> {
    let id = || KeyId::from_bytes(std::array::from_fn(|_| fastrand::u8(..)));
    (0..count).map(|_| Claim::running(id(), new_token(), "{}".into(), LONG)).collect()
}

/// Starts a write for every claim before any is sent, and returns the results in order.
async fn at_once<S: Clone, F>(
    store: &S,
    claims: &[Claim],
    write: impl Fn(S, Claim) -> F,
) -> Vec<Result<bool, StoreError>>
where
    F: Future<Output = Result<bool, StoreError>> + Send + 'static,
{
    let tasks: Vec<_> =
        claims.iter().map(|claim| tokio::spawn(write(store.clone(), claim.clone()))).collect();
    let mut results = Vec::new();
    for task in tasks {
        results.push(task.await.unwrap());
    }
    results
}

async fn claim(store: impl Store, claim: Claim) -> Result<bool, StoreError> {
    store.claim(&claim).await
}

/// Stores the key's own id as its response.
async fn finish(store: impl Store, claim: Claim) -> Result<bool, StoreError> {
    store.finish(&claim.id, &claim.token, claim.id.as_bytes(), LONG).await
}

/// `T` for a write that changed its record, `f` for one that did not, and `!` for an error.
fn letters(results: Vec<Result<bool, StoreError>>) -> String {
    results
        .into_iter()
        .map(|result| result.map_or('!', |changed| if changed { 'T' } else { 'f' }))
        .collect()
}

async fn each_write_of_a_batch_gets_its_own_result(store: impl Store + Clone) {
    let mut claims = new_claims(6);
    // The first key is running, the second is done, and the third has expired.
    assert_eq!(letters(at_once(&store, &claims[..3], claim).await), "TTT");
    assert!(finish(store.clone(), claims[1].clone()).await.unwrap());
    assert!(store.finish(&claims[2].id, &claims[2].token, b"old", ms(1)).await.unwrap());
    tokio::time::sleep(ms(20)).await;
    claims[..3].iter_mut().for_each(|claim| claim.token = new_token());
    assert_eq!(letters(at_once(&store, &claims, claim).await), "ffTTTT");

    claims[4].token = new_token();
    claims.extend(new_claims(1));
    assert_eq!(letters(at_once(&store, &claims, finish).await), "ffTTfTf");
    for (index, claim) in claims[..6].iter().enumerate() {
        let done = State::Done(claim.id.as_bytes().to_vec().into());
        let expected = if matches!(index, 0 | 4) { State::Running } else { done };
        assert_eq!(store.get(&claim.id).await.unwrap().unwrap().state, expected, "{index}");
    }
}

/// Both guards claim every key twice, in opposite orders, and store the responses of those they get.
async fn guards_that_contend_give_each_key_to_one_claim<S: Store + Clone>(guards: [S; 2]) {
    let (mut claims, mut tasks) = (new_claims(500), JoinSet::new());
    for store in guards {
        for mut rival in claims.iter().flat_map(|claim| [claim.clone(), claim.clone()]) {
            let store = store.clone();
            rival.token = new_token();
            tasks.spawn(async move {
                let is_ours = store.claim(&rival).await.unwrap();
                assert_eq!(finish(store, rival.clone()).await.unwrap(), is_ours);
                is_ours.then_some(rival.id.to_string())
            });
        }
        claims.reverse();
    }
    let mut winners: Vec<_> = tasks.join_all().await.into_iter().flatten().collect();
    let mut ids: Vec<_> = claims.iter().map(|claim| claim.id.to_string()).collect();
    winners.sort();
    ids.sort();
    assert_eq!(winners, ids);
}

#[tokio::test]
#[ignore = "needs PostgreSQL: run .ci/with-stores"]
async fn postgres_keeps_the_writes_of_a_batch_apart() {
    let url = postgres_url().await;
    let store = PostgresStore::connect(&url).await.unwrap();
    each_write_of_a_batch_gets_its_own_result(store.clone()).await;
    let on_own_pool = PostgresStore::with_pool(store.pool().clone()).await.unwrap();
    each_write_of_a_batch_gets_its_own_result(on_own_pool).await;
    guards_that_contend_give_each_key_to_one_claim([
        store,
        PostgresStore::connect(&url).await.unwrap(),
    ])
    .await;
}

#[tokio::test]
#[ignore = "needs Redis: run .ci/with-stores"]
async fn redis_keeps_the_writes_of_a_batch_apart() {
    let url = format!("{}/12", server_url("STORMLESS_TEST_REDIS"));
    let store = RedisStore::connect(&url).await.unwrap();
    each_write_of_a_batch_gets_its_own_result(store.clone()).await;
    guards_that_contend_give_each_key_to_one_claim([
        store.clone(),
        RedisStore::connect(&url).await.unwrap(),
    ])
    .await;

    let claims = new_claims(3);
    let mut redis =
        redis::Client::open(url).unwrap().get_multiplexed_async_connection().await.unwrap();
    let mut wrong_type = redis::cmd("SET");
    wrong_type.arg(format!("stormless:key:{}", claims[1].id)).arg("text");
    wrong_type.exec_async(&mut redis).await.unwrap();
    assert_eq!(letters(at_once(&store, &claims, claim).await), "T!T");

    redis::cmd("SET").arg("stormless:claimed").arg("text").exec_async(&mut redis).await.unwrap();
    assert_eq!(letters(at_once(&store, &new_claims(3), claim).await), "!!!");
}

#[tokio::test]
#[ignore = "needs PostgreSQL: run .ci/with-stores"]
async fn concurrent_writes_share_a_commit_and_a_bad_one_fails_alone() {
    let store = PostgresStore::connect(&postgres_url().await).await.unwrap();
    let claims = new_claims(50);
    assert_eq!(letters(at_once(&store, &claims, claim).await), "T".repeat(50));
    let commits = sqlx::query_scalar("SELECT count(DISTINCT xmin::text) FROM stormless_keys");
    let commits: i64 = commits.fetch_one(store.pool()).await.unwrap();
    assert!(commits <= 2, "{commits} commits");

    // PostgreSQL's text cannot hold a zero byte.
    let mut others = new_claims(3);
    others[1].request = "\0".into();
    assert_eq!(letters(at_once(&store, &others, claim).await), "T!T");

    // The write to the locked row waits until the server's time limit.
    let mut lock = store.pool().begin().await.unwrap();
    let locking = sqlx::query("SELECT FROM stormless_keys WHERE id = $1 FOR UPDATE");
    locking.bind(claims[1].id.as_bytes()).execute(&mut *lock).await.unwrap();
    assert_eq!(letters(at_once(&store, &claims[..3], finish).await), "T!T");
}
