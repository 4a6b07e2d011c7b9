//! The handler's rows and the stored response commit together, or not at all.

use std::time::Duration;

use stormless_guard::{Guard, GuardBuilder, Transaction, store::PostgresStore};
use tokio::task::JoinSet;

use crate::support::{Given, Setup, anyone, ms, post, postgres_url, reply, sql};

struct Shop(PostgresStore);

impl Shop {
    async fn open() -> Self {
        let url = postgres_url().await;
        sql(&url, "CREATE TABLE orders (n int UNIQUE DEFERRABLE INITIALLY DEFERRED)").await;
        Self(PostgresStore::connect(&url).await.unwrap())
    }

    fn guard(&self) -> GuardBuilder {
        Guard::in_transaction(self.0.clone(), anyone)
    }

    /// The orders, and the keys.
    async fn counts(&self) -> (i64, i64) {
        sqlx::query_as(
            "SELECT (SELECT count(*) FROM orders), (SELECT count(*) FROM stormless_keys)",
        )
        .fetch_one(self.0.pool())
        .await
        .unwrap()
    }
}

/// Runs `statements` in the request's transaction, and ignores their failure as a careless handler
/// would.
async fn write(request: Given, statements: &'static str) -> Transaction {
    let transaction = request.extensions().get::<Transaction>().unwrap().clone();
    let _ = sqlx::raw_sql(statements).execute(&mut *transaction.lock().await.unwrap()).await;
    transaction
}

const INSERT: &str = "INSERT INTO orders VALUES (NULL)";

#[tokio::test]
#[ignore = "needs PostgreSQL: run .ci/with-stores"]
async fn answers_commit_with_their_rows_except_a_5xx_or_a_refusal() {
    for (status, first, second, counts) in [
        (201, "201 x", "201 x replayed", (1, 1)),
        (402, "402 x", "402 x replayed", (1, 1)),
        (429, "429 x proof", "429 x proof", (0, 0)),
        (500, "500 x proof", "500 x proof", (0, 0)),
    ] {
        let shop = Shop::open().await;
        let setup = Setup::new(shop.guard(), move |_, request| async move {
            write(request, INSERT).await;
            reply(status, "x")
        });
        assert_eq!([setup.post("k").await, setup.post("k").await], [first, second]);
        assert_eq!(shop.counts().await, counts);
        assert_eq!(setup.post("").await, first, "a request with no key has a transaction too");
        assert_eq!(shop.counts().await, (counts.0 * 2, counts.1));
    }
}

#[tokio::test]
#[ignore = "needs PostgreSQL: run .ci/with-stores"]
async fn a_panic_a_hang_or_a_lost_connection_rolls_back_and_the_retry_runs() {
    for (trouble, expected) in [
        ("panic", "500 run-failed proof"),
        ("hang", "504 run-timeout proof"),
        ("lose", "503 rolled-back proof"),
    ] {
        let shop = Shop::open().await;
        let setup =
            Setup::new(shop.guard().run_timeout(ms(2000)), move |run, request| async move {
                let is_lost = run == 0 && trouble == "lose";
                let transaction = write(
                request,
                if is_lost {
                    "INSERT INTO orders VALUES (1); SELECT pg_terminate_backend(pg_backend_pid())"
                } else {
                    INSERT
                },
            )
            .await;
                let _held = transaction.lock().await;
                match trouble {
                    "panic" if run == 0 => std::panic::resume_unwind(Box::new(())),
                    "hang" if run == 0 => std::future::pending().await,
                    _ => reply(201, "x"),
                }
            });
        assert_eq!((setup.post("k").await.as_str(), shop.counts().await), (expected, (0, 0)));
        tokio::time::sleep(ms(200)).await;
        assert_eq!((setup.post("k").await.as_str(), shop.counts().await), ("201 x", (1, 1)));
    }
}

#[tokio::test]
#[ignore = "needs PostgreSQL: run .ci/with-stores"]
async fn a_success_is_never_given_for_rows_that_did_not_commit() {
    for (statements, status, expected) in [
        ("INSERT INTO orders VALUES (1); SELECT 1 / 0", 201, "503 rolled-back proof"),
        ("INSERT INTO orders VALUES (1); SELECT 1 / 0", 409, "409 x proof"),
        ("INSERT INTO orders VALUES (1), (1)", 201, "503 rolled-back proof"),
    ] {
        let shop = Shop::open().await;
        let setup = Setup::new(shop.guard(), move |_, request| async move {
            write(request, statements).await;
            reply(status, "x")
        });
        assert_eq!([setup.post("k").await, setup.post("").await], [expected; 2]);
        assert_eq!(shop.counts().await, (0, 0));
    }
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs PostgreSQL: run .ci/with-stores"]
async fn fifty_at_once_over_two_guards_run_once_and_none_waits_for_the_first() {
    let shop = Shop::open().await;
    let (finish, may_finish) = tokio::sync::watch::channel(false);
    let rigs = [(); 2].map(|()| {
        let may_finish = may_finish.clone();
        Setup::new(shop.guard(), move |_, request| {
            let mut may_finish = may_finish.clone();
            async move {
                write(request, INSERT).await;
                may_finish.wait_for(|may| *may).await.unwrap();
                reply(201, "x")
            }
        })
    });
    let fifty =
        || (0..50).map(|call| rigs[call % 2].send(post("k"), "sku")).collect::<JoinSet<_>>();
    let mut calls = fifty();
    for _ in 0..49 {
        assert_eq!(calls.join_next().await.unwrap().unwrap().summary(), "409 key-in-use");
    }
    let ask = async |method, key| {
        rigs[1]
            .send(post("").method(method).uri(format!("/.stormless/keys/{key}")), "")
            .await
            .status
    };
    assert_eq!(
        [
            ask("GET", "k").await,
            ask("DELETE", "k").await,
            ask("GET", "new").await,
            ask("DELETE", "new").await
        ],
        [202, 202, 404, 410]
    );
    assert_eq!(rigs[0].post("new").await, "410 key-cancelled");
    finish.send_replace(true);
    assert_eq!(calls.join_next().await.unwrap().unwrap().summary(), "201 x");
    assert!(fifty().join_all().await.iter().all(|answer| answer.summary() == "201 x replayed"));
    assert_eq!(rigs[0].send(post("k"), "other").await.summary(), "422 key-reused");
    assert_eq!((ask("DELETE", "k").await, shop.counts().await), (200, (1, 2)));
}

#[tokio::test]
#[ignore = "needs PostgreSQL: run .ci/with-stores"]
async fn a_caller_who_hangs_up_does_not_roll_back_and_a_late_writer_is_refused() {
    let shop = Shop::open().await;
    let (hand_out, mut handed) = tokio::sync::mpsc::unbounded_channel();
    let setup = Setup::new(shop.guard(), move |_, request| {
        let hand_out = hand_out.clone();
        async move {
            hand_out.send(write(request, INSERT).await).unwrap();
            tokio::time::sleep(Duration::from_millis(200)).await;
            reply(201, "x")
        }
    });
    let transaction = tokio::select! {
        _ = setup.post("k") => panic!("it answered before it ran"),
        transaction = handed.recv() => transaction.unwrap(),
    };
    setup.guard.drained().await;
    assert_eq!((setup.post("k").await.as_str(), shop.counts().await), ("201 x replayed", (1, 1)));
    assert!(transaction.lock().await.is_err());
}

#[tokio::test]
#[ignore = "needs PostgreSQL: run .ci/with-stores"]
async fn a_handler_that_ends_the_transaction_itself_gets_no_proof_and_no_success() {
    for (status, expected) in [(201, "500 run-failed unknown"), (500, "500 x unknown")] {
        let shop = Shop::open().await;
        let setup = Setup::new(shop.guard(), move |_, request| async move {
            write(request, "ROLLBACK; INSERT INTO orders VALUES (NULL)").await;
            reply(status, "x")
        });
        assert_eq!([setup.post("k").await, setup.post("").await], [expected; 2]);
        assert_eq!(shop.counts().await.0, 2);
    }
}

#[tokio::test]
#[ignore = "needs PostgreSQL: run .ci/with-stores"]
async fn a_commit_whose_fate_is_not_known_gives_no_proof() {
    let shop = Shop::open().await;
    let die_at_commit = "CREATE FUNCTION die() RETURNS trigger LANGUAGE plpgsql AS
            'BEGIN PERFORM pg_terminate_backend(pg_backend_pid()), pg_sleep(1); RETURN NULL; END';
        CREATE CONSTRAINT TRIGGER die AFTER INSERT ON orders INITIALLY DEFERRED FOR EACH ROW EXECUTE FUNCTION die()";
    sqlx::raw_sql(die_at_commit).execute(shop.0.pool()).await.unwrap();
    let setup = Setup::new(shop.guard(), |_, request| async {
        write(request, INSERT).await;
        reply(201, "x")
    });
    assert_eq!(setup.post("k").await, "503 commit-uncertain");
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs PostgreSQL: run .ci/with-stores"]
async fn a_cancel_that_races_the_original_leaves_one_truth() {
    let shop = Shop::open().await;
    let setup = Setup::new(shop.guard(), |_, request| async {
        write(request, INSERT).await;
        reply(201, "x")
    });
    let mut applied = 0;
    for key in (0..1000).map(|key| key.to_string()) {
        let ask =
            |method| setup.send(post("").method(method).uri(format!("/.stormless/keys/{key}")), "");
        let (posted, cancelled) =
            (tokio::spawn(setup.send(post(&key), "sku")), tokio::spawn(ask("DELETE")));
        let (posted, cancelled, after) = (
            posted.await.unwrap().status,
            cancelled.await.unwrap().status,
            ask("GET").await.status,
        );
        // A 409 is the original meeting the cancel's own lock.
        assert!(
            matches!((posted, cancelled, after), (201, 200 | 202, 200) | (409 | 410, 410, 410)),
            "{posted} {cancelled} {after}"
        );
        applied += i64::from(posted == 201);
    }
    assert_eq!(shop.counts().await, (applied, 1000));
}

#[tokio::test]
#[ignore = "needs PostgreSQL: run .ci/with-stores"]
async fn a_follow_up_that_rolls_back_leaves_its_redirect_stored() {
    let shop = Shop::open().await;
    let setup = Setup::new(shop.guard(), |run, request| async move {
        write(request, INSERT).await;
        let mut response = reply([307, 500, 201][run], "x");
        response.headers_mut().insert("location", "/orders/".try_into().unwrap());
        response
    });
    let follow_up = async || setup.send(post("k").uri("/orders/"), "sku").await.summary();
    assert_eq!([setup.post("k").await, follow_up().await], ["307 x", "500 x proof"]);
    assert_eq!([setup.post("k").await, follow_up().await], ["307 x replayed", "201 x"]);
    assert_eq!([setup.post("k").await, follow_up().await], ["307 x replayed", "201 x replayed"]);
    assert_eq!(shop.counts().await, (2, 1));
}
