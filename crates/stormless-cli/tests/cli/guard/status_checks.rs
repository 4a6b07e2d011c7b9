//! The status routes, and `stormless keys`.

use std::sync::Arc;

use serde_json::Value;
use stormless_faults::Step;
use tokio::task::JoinSet;

use super::setup::{Keys, Kind, on_stores, verdict};
use crate::support::{Proxy, Ran, Sandbox, ms, server, until};

pub async fn ask(keys: &Keys, guard: &Proxy, method: &str, name: &str) -> String {
    let request = guard.request(method, &format!("/v1/.stormless/keys/{}", keys.key(name)));
    verdict(&guard.call(request.header("authorization", "ann"), "").await).trim().to_owned()
}

pub async fn operate(keys: &Keys, args: &[&str]) -> Ran {
    Sandbox::new().env("STORMLESS_STORE", &keys.url).run(&[&["keys"], args].concat()).await
}

pub async fn json(keys: &Keys, args: &[&str]) -> Value {
    let ran = operate(keys, &[args, &["--json"]].concat()).await;
    serde_json::from_slice(&ran.stdout).expect(&ran.stderr)
}

on_stores!(each_state_has_its_status_and_only_an_absent_key_is_cancelled);
async fn each_state_has_its_status_and_only_an_absent_key_is_cancelled(keys: Keys) {
    let service = server([
        Step::status(303),
        Step::status(402),
        Step::status(500),
        Step::close(),
        Step::stall(),
    ]);
    let guard = keys.guard(&service, &["--max-in-flight", "1"]).await;
    for name in ["applied", "declined", "failed", "lost"] {
        keys.post(&guard, name).await;
    }
    let _caller = guard.raw(keys.raw("running")).await;
    until("it runs", || service.request_count() == 5).await;
    for (name, expected) in [
        ("applied", r#"200 {"state":"done","status":303}"#),
        ("declined", r#"410 {"state":"done","status":402}"#),
        ("failed", r#"409 {"state":"done","status":500}"#),
        ("lost", r#"409 {"state":"unknown"}"#),
        ("running", r#"202 {"state":"running"}"#),
    ] {
        for method in ["GET", "DELETE", "GET"] {
            assert_eq!(ask(&keys, &guard, method, name).await, expected);
        }
    }
    assert_eq!(ask(&keys, &guard, "GET", "new").await, r#"404 {"state":"absent"}"#);
    for method in ["DELETE", "DELETE", "GET"] {
        assert_eq!(ask(&keys, &guard, method, "new").await, r#"410 {"state":"cancelled"}"#);
    }
    assert_eq!(
        (keys.post(&guard, "new").await.as_str(), service.request_count()),
        ("410 key-cancelled final", 5)
    );
}

/// On a busy machine a store can miss its time limit, and the guard then asks for a retry.
async fn insisting<F: Future<Output = String>>(request: impl Fn() -> F) -> String {
    for _ in 0..5 {
        let answer = request().await;
        if !answer.starts_with("503 store-unavailable") {
            return answer;
        }
    }
    panic!("the store stays unavailable");
}

on_stores!(a_cancel_that_races_the_original_leaves_one_truth);
async fn a_cancel_that_races_the_original_leaves_one_truth(keys: Keys) {
    let service = server([Step::status(201)]);
    let guard = keys.guard(&service, &[]).await;
    let (shared, mut racers) = (Arc::new((keys, guard)), JoinSet::new());
    for racer in 0..10 {
        let shared = shared.clone();
        racers.spawn(async move {
            let ((keys, guard), mut rng, mut races) =
                (&*shared, fastrand::Rng::with_seed(racer), Vec::new());
            for race in 0..100 {
                let (name, [first, second]) = (
                    format!("{racer}-{race}"),
                    [(); 2].map(|()| tokio::time::sleep(ms(rng.u64(..3)))),
                );
                let (posted, cancelled) = tokio::join!(
                    async {
                        first.await;
                        insisting(|| keys.post(guard, &name)).await
                    },
                    async {
                        second.await;
                        insisting(|| ask(keys, guard, "DELETE", &name)).await
                    }
                );
                races.push((
                    keys.key(&name),
                    posted,
                    cancelled,
                    insisting(|| ask(keys, guard, "GET", &name)).await,
                ));
            }
            races
        });
    }
    let races: Vec<_> = racers.join_all().await.concat();
    let ledger = service.requests();
    for (key, posted, cancelled, after) in &races {
        let runs =
            ledger.iter().filter(|request| request.header("idempotency-key") == Some(key)).count();
        let expected = if cancelled.contains("cancelled") {
            (0, "410 key-cancelled final", cancelled.as_str())
        } else {
            (1, "201 ", r#"200 {"state":"done","status":201}"#)
        };
        assert_eq!((runs, posted.as_str(), after.as_str()), expected, "{cancelled}");
    }
    assert!(races.len() == 1000 && (1..1000).contains(&ledger.len()), "one side always won");
}

#[tokio::test]
async fn one_caller_cannot_read_anothers_key_nor_cancel_it_where_keys_have_identities() {
    for (flags, bobs_view) in [
        (&["--scope-header", "Authorization"][..], r#"404 {"state":"absent"}"#),
        (&[], "422 key-reused unknown final"),
    ] {
        let (keys, service) = (Keys::new(Kind::Memory).await, server([Step::status(201)]));
        let guard = keys.guard(&service, flags).await;
        let route =
            |method, name| guard.request(method, &format!("/.stormless/keys/{}", keys.key(name)));
        keys.post(&guard, "k").await;
        assert_eq!(
            verdict(&guard.call(route("GET", "k").header("authorization", "bob"), "").await).trim(),
            bobs_view
        );
        assert_eq!(verdict(&guard.call(route("DELETE", "k"), "").await), "400 scope-missing");
        for name in ["k", "later"] {
            guard.call(route("DELETE", name).header("authorization", "bob"), "").await;
        }
        assert_eq!(keys.post(&guard, "k").await, "201  replayed");
        assert_eq!(
            keys.post(&guard, "later").await,
            if flags.is_empty() { "410 key-cancelled final" } else { "201 " }
        );
    }
}

#[tokio::test]
async fn a_key_with_slashes_and_marks_is_one_encoded_segment_and_a_refusal_is_never_a_404() {
    let (keys, service) = (Keys::new(Kind::Memory).await, server([Step::status(201)]));
    let guard = keys.guard(&service, &[]).await;
    keys.post(&guard, "/../?%41").await;
    assert_eq!(
        ask(&keys, &guard, "GET", "%2F..%2F%3F%2541").await,
        r#"200 {"state":"done","status":201}"#
    );
    for (method, name, expected) in [
        ("GET", "a%20b", "400 key-malformed"),
        ("GET", "%ff", "400 key-malformed"),
        ("POST", "k", "405 method-not-allowed"),
    ] {
        assert_eq!(ask(&keys, &guard, method, name).await, expected);
    }
    let quoted = guard.request("DELETE", "/.stormless/keys/%22k%22").header("authorization", "ann");
    assert_eq!(verdict(&guard.call(quoted, "").await), "400 key-malformed");
    assert_eq!(service.request_count(), 1);
}

on_stores!(an_operator_finds_unknown_keys_and_resolves_them_while_the_guard_runs, durable);
async fn an_operator_finds_unknown_keys_and_resolves_them_while_the_guard_runs(keys: Keys) {
    let keys = keys.apart(5);
    let service = server([
        Step::close(),
        Step::close(),
        Step::status(201).body("new"),
        Step::status(201).body("again"),
        Step::stall(),
    ]);
    let guard = keys.guard(&service, &["--scope-header", "Authorization"]).await;
    for name in ["happened", "never", "fine"] {
        guard
            .call(keys.request(&guard, name).header("x-request-id", format!("r-{name}")), "sku")
            .await;
    }
    let unknown = json(&keys, &["list", "--state", "unknown"]).await;
    let column = |list: &Value, name: &str| {
        list.as_array().unwrap().iter().map(|entry| entry[name].clone()).collect::<Vec<_>>()
    };
    assert_eq!(column(&unknown, "correlation_id"), ["r-happened", "r-never"]);
    assert_eq!([&unknown[0]["method"], &unknown[0]["path"]], ["POST", "/orders"]);
    assert_eq!(
        column(&json(&keys, &["list"]).await, "status"),
        [Value::Null, Value::Null, 201.into()]
    );
    assert_eq!(json(&keys, &["list", "--older-than", "1h"]).await, Value::Array(Vec::new()));
    let cut = operate(&keys, &["list", "--limit", "1"]).await;
    assert!(cut.text().lines().count() == 2 && cut.stderr.contains("--limit"), "{cut:?}");

    let (id, never) = (unknown[0]["id"].as_str().unwrap(), keys.key("never"));
    assert_eq!(json(&keys, &["show", "--key", &never, "--scope", "ann"]).await, unknown[1]);
    assert!(operate(&keys, &["show", id]).await.text().contains("r-happened"));
    assert_eq!(operate(&keys, &["show", "--key", &never, "--scope", "bob"]).await.code, 1);
    assert_eq!(
        json(
            &keys,
            &["resolve", id, "--applied", "201", "-H", "Location: /orders/7", "-d", "found"]
        )
        .await["state"],
        "done"
    );
    assert_eq!(
        operate(&keys, &["resolve", "--key", &never, "--scope", "ann", "--not-applied"]).await.code,
        0
    );
    let replay = guard.call(keys.request(&guard, "happened"), "sku").await;
    assert_eq!(
        (verdict(&replay).as_str(), replay.header("location")),
        ("201 found replayed", Some("/orders/7"))
    );
    assert_eq!(keys.post(&guard, "never").await, "201 again");

    let _caller = guard.raw(keys.raw("running")).await;
    until("it runs", || service.request_count() == 5).await;
    for (name, state) in [("happened", "done"), ("running", "running"), ("other", "absent")] {
        let ran = operate(
            &keys,
            &["resolve", "--key", &keys.key(name), "--scope", "ann", "--not-applied"],
        )
        .await;
        assert!(ran.code == 1 && ran.stderr.contains(&format!("is {state}")), "{}", ran.stderr);
    }
    assert_eq!(json(&keys, &["list", "--state", "unknown"]).await, Value::Array(Vec::new()));
}

on_stores!(a_dead_guards_keys_show_in_the_metric_and_outlast_a_purge, durable);
async fn a_dead_guards_keys_show_in_the_metric_and_outlast_a_purge(keys: Keys) {
    let (keys, service) = (keys.apart(6), server([Step::status(201), Step::stall()]));
    let guard = keys.guard(&service, &["--lease", "300ms", "--retention", "2s"]).await;
    keys.post(&guard, "expires").await;
    let _caller = guard.raw(keys.raw("k")).await;
    until("it runs", || service.request_count() == 2).await;
    guard.kill().await;
    tokio::time::sleep(ms(2100)).await;
    assert!(json(&keys, &["purge"]).await["purged"].as_u64().unwrap() <= 1);
    assert_eq!(json(&keys, &["list"]).await.as_array().unwrap().len(), 1);

    let guard = keys.guard(&service, &["--retention", "200ms", "--admin", "0"]).await;
    guard.until_metric("stormless_guard_unknown_keys", 1.0).await;
    assert_eq!(
        operate(&keys, &["resolve", "--key", &keys.key("k"), "--not-applied"]).await.code,
        0
    );
    guard.until_metric("stormless_guard_unknown_keys", 0.0).await;
}

#[tokio::test]
async fn keys_refuses_bad_usage_and_makes_no_store() {
    let sandbox = Sandbox::new();
    let id = "0".repeat(64);
    for (args, words) in [
        (&["list"][..], "does not exist"),
        (&["list", "--store", "memory"], "its guard's own process"),
        (&["show", "hunter2"], "64 hex digits"),
        (&["show", "--key", "\"hunter2\""], "without the header's quotes"),
        (&["resolve", &id], "--applied"),
        (&["resolve", &id, "--applied", "101"], "200"),
        (&["resolve", &id, "--not-applied", "-d", "x"], "cannot be used with"),
    ] {
        let ran = sandbox.run(&[&["keys"], args].concat()).await;
        assert!(
            ran.code == 2 && ran.stderr.contains(words) && !ran.stderr.contains("hunter2"),
            "{args:?}: {}",
            ran.stderr
        );
    }
    assert!(!sandbox.path("stormless-keys.db").exists());
}

on_stores!(keys_sets_up_no_store_that_a_guard_would_then_trust, durable);
async fn keys_sets_up_no_store_that_a_guard_would_then_trust(keys: Keys) {
    let keys = keys.apart(15);
    // The second would succeed if the first had left a store behind.
    for _ in 0..2 {
        let ran = operate(&keys, &["list"]).await;
        let is_missing =
            ["does not exist", "no guard has set"].map(|words| ran.stderr.contains(words));
        assert!(ran.code == 2 && is_missing.contains(&true), "{}", ran.stderr);
    }
}
