//! Calls that settle themselves with the guard, and `reconcile`.

use std::{collections::HashMap, sync::Arc};

use stormless::{Config, Engine, Outcome, UnknownWrite};
use stormless_faults::{Fault, Proxy as Network, Server, Step};
use tokio::task::JoinSet;

use super::setup::{Keys, Kind, on_stores};
use crate::support::{Proxy, Ran, Sandbox, ms, server, until};

fn config(url: &str, lines: &str) -> String {
    format!(
        "[[upstream]]\nname = 'orders'\nurl = '{url}/v1'\nlisten = 0\n{lines}\n[[upstream.endpoint]]\nmethod = 'POST'\npath = '/orders'\nsafety = 'key'\nkey = {{ retention = '1h' }}\nstatus_check = 'guard'"
    )
}

async fn order(url: &str, key: &str, flags: &[&str]) -> Ran {
    let args = [
        "-d",
        "sku",
        "-H",
        "Authorization: ann",
        "--idempotency-key",
        key,
        "--base",
        "5ms",
        &format!("{url}/v1/orders"),
    ];
    Sandbox::with_config(&config(url, "")).send(&[&args, flags].concat()).await
}

async fn reconcile(url: &str, key: &str, first_sent: &str, flags: &[&str]) -> Ran {
    let args = [
        "reconcile",
        "-H",
        "Authorization: ann",
        "--key",
        key,
        "--first-sent",
        first_sent,
        &format!("{url}/v1/orders"),
    ];
    Sandbox::with_config(&config(url, "")).run(&[&args, flags].concat()).await
}

fn now() -> String {
    stormless_core::http::date::format(std::time::SystemTime::now())
}

on_stores!(a_call_that_would_stop_in_doubt_ends_with_the_real_answer_or_a_certain_failure);
async fn a_call_that_would_stop_in_doubt_ends_with_the_real_answer_or_a_certain_failure(
    keys: Keys,
) {
    for (number, (answer, faults, expected, body, runs)) in [
        (Step::status(402).body("declined"), "drop", "exit 1 answered - x2", "declined", 1),
        (Step::status(201).body("made"), "reset", "exit 0 answered - x2", "made", 1),
        (
            Step::status(402).body("declined"),
            "drop,pass,drop",
            "exit 1 failed not-transient x2",
            "",
            1,
        ),
        (
            Step::status(201),
            "drop,pass,drop",
            "exit 0 applied - x2",
            "{\"state\":\"done\",\"status\":201}\n",
            1,
        ),
        (Step::status(201), "drop:before", "exit 1 failed max-attempts x1", "", 0),
        (Step::status(500), "drop", "exit 3 unknown max-attempts x1", "", 1),
        (Step::close(), "drop", "exit 3 unknown max-attempts x1", "", 1),
        (Step::status(201), "drop,drop:before", "exit 3 unknown max-attempts x1", "", 1),
    ]
    .into_iter()
    .enumerate()
    {
        let service = server([answer]);
        let guard = keys.guard(&service, &[]).await;
        let network =
            Network::start(&guard.url(""), faults.split(',').map(|fault| fault.parse().unwrap()))
                .unwrap();
        let ran = order(
            &network.url(""),
            &keys.key(&format!("{number}/../?%41")),
            &["--max-attempts", "1"],
        )
        .await;
        assert_eq!(
            (ran.summary().as_str(), ran.text(), service.request_count()),
            (expected, body, runs),
            "{}",
            ran.stderr
        );
    }
}

#[tokio::test]
async fn a_cancelled_write_that_arrives_late_never_runs() {
    let (keys, service) = (Keys::new(Kind::Memory).await, server([Step::status(201)]));
    let guard = keys.guard(&service, &[]).await;
    let network = Network::start(&guard.url(""), [Fault::delay(ms(2500))]).unwrap();
    let ran =
        order(&network.url(""), "k", &["--max-attempts", "1", "--attempt-timeout", "700ms"]).await;
    assert_eq!(ran.summary(), "exit 1 failed max-attempts x1");
    until("the original arrives", || network.delivery_count() == 2).await;
    assert_eq!(
        (reconcile(&guard.url(""), "k", &now(), &[]).await.code, service.request_count()),
        (1, 0)
    );
}

#[tokio::test]
async fn a_service_with_no_guard_proves_nothing() {
    for status in [404, 200, 410] {
        let service = server([Step::close(), Step::status(status).body("{}")]);
        assert_eq!(order(&service.url(""), "k", &["--max-attempts", "1"]).await.code, 3);
        assert_eq!(
            reconcile(&service.url(""), "k", &now(), &["--cancel", "--base", "5ms"]).await.code,
            3
        );
    }
}

on_stores!(reconcile_cancels_only_when_asked_and_proves_nothing_once_the_record_is_purged);
async fn reconcile_cancels_only_when_asked_and_proves_nothing_once_the_record_is_purged(
    keys: Keys,
) {
    let service = server([Step::status(201), Step::status(402), Step::status(201)]);
    let (guard, first_sent) = (keys.guard(&service, &[]).await, now());
    let code = async |guard: &Proxy, name: &str, flags: &[&str]| {
        reconcile(&guard.url(""), &keys.key(name), &first_sent, flags).await.code
    };
    for (name, expected) in [("made", 0), ("declined", 1)] {
        order(&guard.url(""), &keys.key(name), &[]).await;
        assert_eq!(code(&guard, name, &["--cancel"]).await, expected);
    }
    assert_eq!(
        [
            code(&guard, "new", &[]).await,
            code(&guard, "new", &["--cancel"]).await,
            code(&guard, "new", &[]).await
        ],
        [3, 1, 1]
    );

    let forgetful = keys.guard(&service, &["--retention", "200ms"]).await;
    keys.post(&forgetful, "purged").await;
    tokio::time::sleep(ms(400)).await;
    assert_eq!(code(&forgetful, "purged", &["--cancel", "--key-retention", "200ms"]).await, 3);
    assert_eq!(service.request_count(), 3);
}

#[tokio::test]
async fn the_flag_stands_for_a_contract() {
    let (keys, service) = (Keys::new(Kind::Memory).await, server([Step::status(201)]));
    let guard = keys.guard(&service, &["--anonymous"]).await;
    let network =
        Network::start(&guard.url(""), [Fault::drop_answer(), Fault::status(502)]).unwrap();
    let ran = Sandbox::new()
        .send(&["--guard", "--max-attempts", "1", "-d", "sku", &network.url("/orders")])
        .await;
    let line = ran.stderr.split("  stormless ").nth(1).expect(&ran.stderr);
    assert_eq!(
        Sandbox::new().run(&line.split_whitespace().collect::<Vec<_>>()).await.text(),
        "applied\n"
    );
}

#[tokio::test]
async fn the_guard_speaks_neither_of_a_write_that_it_does_not_cover_nor_of_another_with_the_key() {
    let (keys, service) = (Keys::new(Kind::Memory).await, server([Step::status(201)]));
    let guard = keys.guard(&service, &[]).await;
    order(&guard.url(""), "used", &[]).await;
    for (method, key, path) in [
        ("PUT", "new", "/v1/orders"),
        ("POST", "used", "/v1/refunds"),
        ("PATCH", "used", "/v1/orders"),
    ] {
        let network = Network::start(&guard.url(""), [Fault::drop_answer()]).unwrap();
        let flags = [
            "--guard",
            "--max-attempts",
            "1",
            "-H",
            "Authorization: ann",
            "-X",
            method,
            "--idempotency-key",
            key,
        ];
        let ran = Sandbox::new().send(&[&flags[..], &[&network.url(path)]].concat()).await;
        assert_eq!(ran.summary(), "exit 3 unknown max-attempts x1", "{method} {path}");
    }
}

/// The ledger is the service's own record of what ran.
#[tokio::test(flavor = "multi_thread")]
async fn every_outcome_of_ten_thousand_writes_agrees_with_the_ledger() {
    const CALLERS: u32 = 50;
    let is_declined = |key: &str| key.ends_with('7');
    let service = Server::builder().start_with(move |request| {
        Step::status(if is_declined(request.header("idempotency-key").unwrap()) {
            402
        } else {
            201
        })
    });
    let (service, keys) = (service.unwrap(), Keys::new(Kind::Sqlite).await);
    let guard = keys.guard(&service, &[]).await;
    let faults = [
        (0.08, "drop:before"),
        (0.08, "drop"),
        (0.04, "reset:before"),
        (0.04, "reset"),
        (0.02, "delay:100ms"),
        (0.02, "delay:1200ms"),
    ];
    let network =
        Network::builder().random(5, faults.map(|(share, fault)| (share, fault.parse().unwrap())));
    let network = network.start(&guard.url("")).unwrap();
    let policy = "budget = false\npolicy = { max_attempts = 2, attempt_timeout = '1s', deadline = '6s', base = '5ms' }";
    let proxy = Arc::new(Proxy::with_config(&config(&network.url(""), policy), &[]).await);

    let mut callers = JoinSet::new();
    for caller in 0..CALLERS {
        let proxy = proxy.clone();
        callers.spawn(async move {
            let mut answers = Vec::new();
            for key in (0..10_000 / CALLERS).map(|write| format!("{caller}-{write}")) {
                let request = proxy.request("POST", "/orders").header("authorization", "ann");
                answers
                    .push((proxy.call(request.header("idempotency-key", &key), "sku").await, key));
            }
            answers
        });
    }
    let answers: Vec<_> = callers.join_all().await.into_iter().flatten().collect();

    let engine = Engine::new(Config::from_toml(&config(&guard.url(""), "")).unwrap()).unwrap();
    let client = engine.reqwest(reqwest::Client::builder().no_proxy()).unwrap().build();
    let (mut claims, mut tally) = (Vec::new(), std::collections::BTreeMap::<_, u32>::new());
    for (answer, key) in &answers {
        let outcome = answer.header("stormless-outcome").unwrap_or("answered");
        *tally.entry(outcome).or_default() += 1;
        let is_written = match (outcome, answer.status) {
            ("answered", 201) | ("applied", 200) => true,
            ("answered", 402) | ("failed", _) => false,
            ("unknown", _) => {
                let first_sent = answer.header("stormless-first-sent").unwrap();
                let code = reconcile(&guard.url(""), key, first_sent, &["--cancel"]).await.code;
                let write =
                    UnknownWrite::new(std::time::SystemTime::now()).key(key.parse().unwrap());
                let request = client.post(guard.url("/v1/orders")).header("authorization", "ann");
                let again = stormless::reqwest::reconcile(request, write).await.unwrap().outcome();
                assert!(
                    matches!((code, again), (0, Outcome::Applied) | (1, Outcome::Failed)),
                    "{key}: {code} {again}"
                );
                code == 0
            }
            other => panic!("{key}: {other:?}"),
        };
        claims.push((key.as_str(), is_written));
    }
    // What is still delayed gets its chance to run.
    tokio::time::sleep(ms(1500)).await;
    let (ledger, mut runs) = (service.requests(), HashMap::<_, u32>::new());
    ledger.iter().for_each(|request| {
        *runs.entry(request.header("idempotency-key").unwrap()).or_default() += 1
    });
    assert!(runs.values().all(|runs| *runs == 1));
    for (key, is_written) in claims {
        assert_eq!(runs.contains_key(key) && !is_declined(key), is_written, "{key}");
    }
    eprintln!("{tally:?}");
    assert!(answers.len() == 10_000 && tally.len() == 4, "{tally:?}");
}
