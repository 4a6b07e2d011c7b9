//! A hop between a caller and its guard, or a guard and its service, that rewrites or resends.

use stormless_faults::{Server, Step};

use super::{
    setup::{Keys, Kind, verdict},
    status_checks::ask,
};
use crate::support::{Sandbox, closed, contract, server};

const GUARDED: &str = "safety = 'key'\nstatus_check = 'guard'\npolicy = { base = '5ms' }";

/// The summary of a keyed write to a stand-in for a guard. `lines` go in the upstream's table.
async fn send(guard: &Server, key: &str, lines: &str) -> String {
    let config = contract(guard, "POST", "/orders", GUARDED).replace("listen = 0", lines);
    let args = ["-d", "sku", "--idempotency-key", key, &guard.url("/orders")];
    Sandbox::with_config(&config).send(&args).await.summary()
}

fn cancelled() -> Step {
    Step::status(410).body(r#"{"state":"cancelled"}"#)
}

#[tokio::test]
async fn the_key_in_the_header_wins_over_the_path_and_the_answer_names_it() {
    let (keys, service) = (Keys::new(Kind::Memory).await, server([Step::status(201)]));
    let guard = keys.guard(&service, &[]).await;
    keys.post(&guard, "/k").await;
    for segment in [keys.key("other"), String::new()] {
        let request = guard.request("DELETE", &format!("/.stormless/keys/{segment}"));
        let request =
            request.header("authorization", "ann").header("stormless-key", keys.key("/k"));
        let answer = guard.call(request, "").await;
        assert_eq!(verdict(&answer).trim(), r#"200 {"state":"done","status":201}"#);
        assert_eq!(answer.header("stormless-key").unwrap(), format!("\"{}\"", keys.key("/k")));
    }
    assert_eq!(ask(&keys, &guard, "GET", "other").await, r#"404 {"state":"absent"}"#);
}

#[tokio::test]
async fn a_guard_that_names_no_key_is_believed_only_for_keys_that_no_hop_rewrites() {
    for (key, named, path, outcome) in [
        ("a+b==", None, "a%2Bb%3D%3D", "failed"),
        ("k", Some("\"other\""), "k", "unknown"),
        ("/k", Some("\"/k\""), "", "failed"),
        ("/k", None, "", "unknown"),
        ("a/b", None, "", "unknown"),
        ("%6B", None, "", "unknown"),
        ("k?a", None, "", "unknown"),
        ("..", None, "", "unknown"),
    ] {
        let answer = named.map_or(cancelled(), |named| cancelled().header("stormless-key", named));
        let guard = server([Step::status(500), answer]);
        let ended = send(&guard, key, "").await;
        let check = &guard.requests()[1];
        assert!(ended.contains(outcome), "{key}: {ended}");
        assert_eq!(check.uri().path(), format!("/.stormless/keys/{path}"));
        assert_eq!(check.header("stormless-key").unwrap(), format!("\"{key}\""));
    }
}

#[tokio::test]
async fn a_services_own_status_endpoint_cannot_call_absent_a_key_that_a_hop_may_rewrite() {
    for (path, key, found, expected) in [
        ("/r/{key}", "k", 404, "failed"),
        ("/r/{key}", "a/b", 404, "unknown"),
        ("/r/{key}", "a/b", 200, "applied"),
        ("/r/{key}", "/k", 200, "unknown"),
        ("/r?key={key}", "/k", 404, "failed"),
        ("/r/{json:/id}", "INV-1", 404, "failed"),
        ("/r/{json:/id}", "INV/2026/1", 404, "unknown"),
    ] {
        let service = server([Step::status(500), Step::status(found)]);
        let lines = format!(
            "safety = 'status-check'\nstatus_check = {{ path = '{path}', settle = '1ms' }}\npolicy = {{ base = '5ms' }}"
        );
        let body = serde_json::json!({ "id": key }).to_string();
        let args = ["-d", &body, "--idempotency-key", key, &service.url("/orders")];
        let ran =
            Sandbox::with_config(&contract(&service, "POST", "/orders", &lines)).send(&args).await;
        assert_eq!(ran.report["outcome"], expected, "{path} with {key}");
    }
}

#[tokio::test]
async fn behind_a_retrying_hop_one_copys_proof_does_not_fail_a_write() {
    for (lines, expected) in [
        ("", "exit 1 failed max-attempts x4"),
        ("retrying_hop = true", "exit 3 unknown max-attempts x4"),
    ] {
        let without_store = Server::builder().start_with(|request| {
            let id = request.header("stormless-attempt-id").unwrap_or_default();
            Step::status(503).header("stormless-not-applied", id)
        });
        assert_eq!(send(&without_store.unwrap(), "k", lines).await, expected);
    }
    assert_eq!(send(&closed(), "k", "retrying_hop = true").await, "exit 1 failed max-attempts x4");
}

#[tokio::test]
async fn behind_a_retrying_hop_a_4xx_is_answered_once_the_guard_has_confirmed_it() {
    for (status, runs) in [(402, 1), (401, 2)] {
        let (keys, service) =
            (Keys::new(Kind::Memory).await, server([Step::status(status).body("no")]));
        let guard = keys.guard(&service, &["--anonymous"]).await;
        let config = contract(&service, "POST", "/orders", GUARDED)
            .replace(&service.url(""), &guard.url(""))
            .replace("listen = 0", "retrying_hop = true");
        let ran = Sandbox::with_config(&config).send(&["-d", "sku", &guard.url("/orders")]).await;
        assert_eq!((ran.summary().as_str(), ran.text()), ("exit 1 answered - x2", "no"));
        assert_eq!(service.request_count(), runs);
    }
}

#[tokio::test]
async fn a_guard_beside_a_retrying_hop_gives_no_proof_that_the_hop_could_void() {
    const KEPT: [&str; 2] = ["429  unknown final", "429  replayed unknown final"];
    for (flag, throttled, unreachable) in [
        ("--retrying-hop=front", ["429  unknown", "201 "], "502 upstream-failed unknown"),
        ("--retrying-hop=behind", KEPT, "502 upstream-failed proof"),
        ("--retrying-hop", KEPT, "502 upstream-failed unknown"),
    ] {
        let keys = Keys::new(Kind::Memory).await;
        let service = server([Step::status(429), Step::status(201)]);
        let guard = keys.guard(&service, &[flag]).await;
        assert_eq!([keys.post(&guard, "k").await, keys.post(&guard, "k").await], throttled);
        let dead = closed();
        assert_eq!(keys.post(&keys.guard(&dead, &[flag]).await, "k").await, unreachable);
    }
}

#[tokio::test]
async fn beside_a_retrying_hop_only_a_success_speaks_for_every_copy_of_a_write() {
    for status in [201, 302, 303, 409, 429, 503] {
        let (keys, service) = (Keys::new(Kind::Memory).await, server([Step::status(status)]));
        let guard = keys.guard(&service, &["--retrying-hop"]).await;
        let keyless = verdict(&guard.call(guard.request("POST", "/orders"), "sku").await);
        for answer in [keys.post(&guard, "k").await, keyless] {
            assert_eq!(answer.contains("unknown"), ![201, 303].contains(&status), "{answer}");
        }
        assert!(!verdict(&guard.get("/").await).contains("unknown"));
    }
}

#[tokio::test]
async fn a_retrying_hop_may_refuse_a_stream_that_it_has_passed_on() {
    let refusing = || server([Step::refuse_stream()]);
    for (lines, outcome) in [("", "failed"), ("retrying_hop = true", "unknown")] {
        let ended = send(&refusing(), "k", &format!("protocol = 'http2'\n{lines}")).await;
        assert!(ended.contains(outcome), "{ended}");
    }
    for (flag, marks) in [("--anonymous", "proof"), ("--retrying-hop=behind", "unknown final")] {
        let (keys, hop) = (Keys::new(Kind::Memory).await, refusing());
        let guard = keys.guard(&hop, &["--protocol", "http2", flag]).await;
        assert_eq!(keys.post(&guard, "k").await, format!("502 upstream-failed {marks}"));
    }
}
