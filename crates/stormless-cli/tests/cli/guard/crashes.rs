//! Keyed writes from many clients, through the proxy, while the guard is killed at random.
//!
//! `STORMLESS_TEST_KILLS` sets how often.

use std::{
    collections::HashMap,
    process::Stdio,
    sync::{
        Arc,
        atomic::{AtomicUsize, Ordering::SeqCst},
    },
};

use axum::{Extension, Router, http::StatusCode, routing::post};
use stormless_faults::{Server, Step};
use stormless_guard::{Guard, Transaction, scope, store::PostgresStore};
use tokio::{
    io::{AsyncBufReadExt, BufReader},
    task::JoinSet,
};

use super::setup::{Keys, Kind, on_stores};
use crate::support::{Answer, Proxy, ms, until};

const CLIENTS: usize = 16;
/// Bounds the traffic. A run that reached it would fail, having stopped early.
const MAX_OPERATIONS_PER_KILL: usize = 1000;

fn kills() -> usize {
    std::env::var("STORMLESS_TEST_KILLS").map_or(12, |kills| kills.parse().unwrap())
}

/// A free port on a loopback address that no other socket of the tests uses, so that it is still
/// free after each kill.
fn own_address() -> String {
    let host = if cfg!(target_os = "linux") {
        format!("127.{}.{}.2", fastrand::u8(1..), fastrand::u8(..))
    } else {
        "127.0.0.1".into()
    };
    std::net::TcpListener::bind((host, 0)).unwrap().local_addr().unwrap().to_string()
}

/// The proxy, and the clients that write through it.
struct Load {
    keys: Keys,
    proxy: Proxy,
    issued: AtomicUsize,
    acknowledged: AtomicUsize,
    /// Clients take no operation from this number on.
    end: AtomicUsize,
}

impl Load {
    async fn new(keys: Keys, guard: &str) -> Arc<Self> {
        // The deadline is below the guard's hint, so no client sits out a second on a dead run.
        let config = format!(
            "[[upstream]]\nurl = 'http://{guard}'\nlisten = 0\nbudget = false\n\
             policy = {{ deadline = '900ms', max_attempts = 50, base = '10ms', cap = '50ms' }}\n\
             [[upstream.endpoint]]\nmethod = 'POST'\npath = '/orders'\nsafety = 'key'"
        );
        let proxy = Proxy::with_config(&config, &[]).await;
        Arc::new(Self {
            keys,
            proxy,
            issued: AtomicUsize::new(0),
            acknowledged: AtomicUsize::new(0),
            end: AtomicUsize::new(kills() * MAX_OPERATIONS_PER_KILL),
        })
    }

    async fn write(&self, operation: usize) -> Answer {
        self.proxy
            .call(self.keys.request(&self.proxy, &operation.to_string()), operation.to_string())
            .await
    }

    /// Each client writes one operation after another, up to `tries` times until it gets a 201.
    fn clients(self: &Arc<Self>, tries: usize) -> JoinSet<Vec<(usize, Answer)>> {
        let client = |load: Arc<Self>| async move {
            let mut answers = Vec::new();
            while let Ok(operation) = load.issued.fetch_update(SeqCst, SeqCst, |next| {
                (next < load.end.load(SeqCst)).then_some(next + 1)
            }) {
                let mut answer = load.write(operation).await;
                for _ in 1..tries {
                    if answer.status != 201 {
                        tokio::time::sleep(ms(20)).await;
                        answer = load.write(operation).await;
                    }
                }
                load.acknowledged.fetch_add(usize::from(answer.status == 201), SeqCst);
                answers.push((operation, answer));
            }
            answers
        };
        (0..CLIENTS).map(|_| client(self.clone())).collect()
    }

    /// Runs the clients while `restart` kills the guard and starts it again, at seeded moments.
    async fn under_kills(
        self: &Arc<Self>,
        tries: usize,
        mut restart: impl AsyncFnMut(),
    ) -> HashMap<usize, Answer> {
        let (clients, mut rng) = (self.clients(tries), fastrand::Rng::with_seed(9));
        for _ in 0..kills() {
            // On a busy machine a guard needs a while before it runs anything.
            let acknowledged = self.acknowledged.load(SeqCst);
            until("a write is acknowledged", || self.acknowledged.load(SeqCst) > acknowledged)
                .await;
            tokio::time::sleep(ms(rng.u64(20..160))).await;
            restart().await;
        }
        tokio::time::sleep(ms(200)).await;
        assert!(self.issued.load(SeqCst) < self.end.swap(0, SeqCst));
        clients.join_all().await.into_iter().flatten().collect()
    }

    /// Sends every operation once more, and checks that each acknowledged answer replays exactly.
    async fn repeat_all(
        self: &Arc<Self>,
        first: &HashMap<usize, Answer>,
    ) -> HashMap<usize, Answer> {
        self.end.store(self.issued.swap(0, SeqCst), SeqCst);
        let again: HashMap<_, _> = self.clients(1).join_all().await.into_iter().flatten().collect();
        for (operation, answer) in first.iter().filter(|(_, answer)| answer.status == 201) {
            let mut replay = &again[operation];
            // On a busy machine a call can run out of its short deadline.
            let retried;
            if replay.status != 201 {
                retried = self.write(*operation).await;
                replay = &retried;
            }
            assert_eq!(
                (replay.status, &replay.body, replay.header("idempotent-replayed")),
                (201, &answer.body, Some("true"))
            );
            assert_eq!(replay.header("location"), answer.header("location"));
        }
        again
    }
}

on_stores!(no_operation_runs_twice_and_every_acknowledged_answer_replays, durable);
async fn no_operation_runs_twice_and_every_acknowledged_answer_replays(keys: Keys) {
    let mut rng = fastrand::Rng::with_seed(4);
    let service = Server::builder().start_with(move |_| {
        let order = rng.u64(..).to_string();
        Step::status(201).header("location", &order).body(order).after(ms(rng.u64(..30)))
    });
    let (service, address) = (service.unwrap(), own_address());
    let ledger = || {
        let mut runs = HashMap::new();
        service.requests().iter().for_each(|request| {
            *runs.entry(request.header("idempotency-key").unwrap().to_owned()).or_insert(0) += 1
        });
        runs
    };
    let (load, flags) =
        (Load::new(keys, &address).await, ["--listen", &address, "--lease", "300ms"]);
    let mut guard = Some(load.keys.guard(&service, &flags).await);
    let restart = async || {
        guard.take().unwrap().kill().await;
        guard = Some(load.keys.guard(&service, &flags).await);
    };
    let first = load.under_kills(1, restart).await;

    let runs = ledger();
    for (operation, answer) in &first {
        let runs = runs.get(&load.keys.key(&operation.to_string()));
        assert!(answer.status != 201 || runs == Some(&1));
        assert!(answer.header("stormless-outcome") != Some("failed") || runs.is_none());
    }
    let again = load.repeat_all(&first).await;
    assert!(ledger().values().all(|runs| *runs == 1));

    let acknowledged = first.values().filter(|answer| answer.status == 201).count();
    let unknown = again.values().filter(|answer| answer.status == 409).count();
    println!(
        "{} kills, {} operations, {acknowledged} acknowledged, {unknown} unknown, none run twice",
        kills(),
        first.len()
    );
    assert!(acknowledged > 0 && unknown > 0, "the kills missed the runs");
}

/// Tells a copy of this test program to be the service, at this address.
const SERVE: &str = "STORMLESS_TEST_SERVE";

async fn serve_orders(address: &str, url: &str) {
    async fn create(
        Extension(transaction): Extension<Transaction>,
        operation: String,
    ) -> (StatusCode, String) {
        let insert = sqlx::query_scalar("INSERT INTO orders (operation) VALUES ($1) RETURNING id")
            .bind(operation);
        let id: i64 = insert.fetch_one(&mut *transaction.lock().await.unwrap()).await.unwrap();
        tokio::time::sleep(ms(id as u64 % 20)).await;
        (StatusCode::CREATED, id.to_string())
    }

    let guard = Guard::in_transaction(
        PostgresStore::connect(url).await.unwrap(),
        scope::header(http::header::AUTHORIZATION),
    )
    .build();
    let listener = tokio::net::TcpListener::bind(address).await.unwrap();
    eprintln!("serving");
    axum::serve(listener, Router::new().route("/orders", post(create)).layer(guard)).await.unwrap();
}

#[tokio::test]
#[ignore = "needs PostgreSQL: run .ci/with-stores"]
async fn in_one_transaction_every_operation_is_applied_exactly_once() {
    if let Ok(place) = std::env::var(SERVE) {
        let (address, url) = place.split_once(' ').unwrap();
        return serve_orders(address, url).await;
    }
    let (keys, address) = (Keys::new(Kind::Postgres).await, own_address());
    let store = PostgresStore::connect(&keys.url).await.unwrap();
    sqlx::query("CREATE TABLE orders (id bigserial, operation text)")
        .execute(store.pool())
        .await
        .unwrap();
    let place = format!("{address} {}", keys.url);
    let start = async || {
        let mut command = tokio::process::Command::new(std::env::current_exe().unwrap());
        command
            .args(["--ignored", "--nocapture", "in_one_transaction_every_operation"])
            .env(SERVE, &place);
        let mut child = command
            .stdout(Stdio::null())
            .stderr(Stdio::piped())
            .kill_on_drop(true)
            .spawn()
            .unwrap();
        assert_eq!(
            BufReader::new(child.stderr.as_mut().unwrap())
                .lines()
                .next_line()
                .await
                .unwrap()
                .as_deref(),
            Some("serving")
        );
        child
    };
    let (load, mut service) = (Load::new(keys, &address).await, start().await);
    let restart = async || {
        service.kill().await.unwrap();
        service = start().await;
    };
    let first = load.under_kills(200, restart).await;
    assert!(first.values().all(|answer| answer.status == 201));
    load.repeat_all(&first).await;

    let orders: Vec<(i64, String)> =
        sqlx::query_as("SELECT id, operation FROM orders").fetch_all(store.pool()).await.unwrap();
    assert_eq!(orders.len(), first.len());
    assert!(
        orders
            .iter()
            .all(|(id, operation)| first[&operation.parse().unwrap()].body == id.to_string())
    );
    let not_done =
        sqlx::query_scalar::<_, i64>("SELECT count(*) FROM stormless_keys WHERE state <> 'done'");
    assert_eq!(not_done.fetch_one(store.pool()).await.unwrap(), 0);
    let skipped = orders.iter().map(|(id, _)| *id).max().unwrap() - orders.len() as i64;
    println!("{} kills, {} operations, each applied once, no key unknown", kills(), first.len());
    assert!(skipped > 0, "no kill rolled a run back");
}
