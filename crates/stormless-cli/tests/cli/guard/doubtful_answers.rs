//! Stored answers that do not say whether their write happened, and retries with other credentials.

use stormless_faults::Step;

use super::{
    setup::{Keys, Kind, on_stores, verdict},
    status_checks::{ask, json, operate},
};
use crate::support::server;

on_stores!(a_stored_5xx_is_logged_counted_listed_and_resolved, durable);
async fn a_stored_5xx_is_logged_counted_listed_and_resolved(keys: Keys) {
    let keys = keys.apart(9);
    let statuses = [503, 500, 408, 402, 302, 201];
    let service = server(statuses.map(Step::status));
    let guard = keys.guard(&service, &["--admin", "0"]).await;
    for name in ["happened", "never", "late", "declined", "form", "fine"] {
        keys.post(&guard, name).await;
    }
    guard.process.until_logged("the service answered 503").await;
    assert_eq!(
        guard.metric(r#"stormless_guard_requests_total{result="unknown"}"#).await,
        Some(3.0)
    );
    // A short retention makes this second guard count often.
    let counting = keys.guard(&service, &["--admin", "0", "--retention", "200ms"]).await;
    counting.until_metric("stormless_guard_unknown_keys", 3.0).await;
    let listed = async || {
        let list = json(&keys, &["list", "--state", "unknown"]).await;
        let statuses =
            list.as_array().unwrap().iter().map(|entry| entry["status"].as_u64().unwrap());
        let mut statuses: Vec<_> = statuses.collect();
        statuses.sort_unstable();
        statuses
    };
    assert_eq!(listed().await, [408, 500, 503]);
    assert_eq!(keys.post(&guard, "happened").await, "503  replayed final");

    let resolve = async |name, how: &[&str]| {
        operate(&keys, &[&["resolve", "--key", &keys.key(name)], how].concat()).await.code
    };
    assert_eq!(resolve("happened", &["--applied", "201", "-d", "found"]).await, 0);
    assert_eq!(resolve("never", &["--not-applied"]).await, 0);
    for name in ["happened", "declined", "fine"] {
        assert_eq!(resolve(name, &["--not-applied"]).await, 1, "{name}");
    }
    assert_eq!(listed().await, [408]);
    counting.until_metric("stormless_guard_unknown_keys", 1.0).await;
    assert_eq!(keys.post(&guard, "happened").await, "201 found replayed");
    assert_eq!(service.request_count(), statuses.len());
    assert_eq!(keys.post(&guard, "never").await, "201 ");
}

#[tokio::test]
async fn a_look_up_gives_no_verdict_on_an_answer_that_may_follow_a_write() {
    let relayed = |status, outcome| Step::status(status).header("stormless-outcome", outcome);
    for (step, status) in [
        (Step::status(301), 301),
        (Step::status(302), 302),
        (Step::status(403), 403),
        (Step::status(429), 429),
        (relayed(400, "failed"), 400),
        (relayed(200, "unknown"), 200),
    ] {
        let (keys, service) = (Keys::new(Kind::Memory).await, server([step]));
        let guard = keys.guard(&service, &["--release-on"]).await;
        keys.post(&guard, "k").await;
        let expected = format!(r#"409 {{"state":"unknown","status":{status}}}"#);
        assert_eq!(ask(&keys, &guard, "GET", "k").await, expected);
    }
}

#[tokio::test]
async fn a_changed_cookie_leaves_the_write_unknown_unless_another_is_named_as_the_credential() {
    for (flags, with_other_theme) in [
        (&[][..], "422 key-reused unknown final"),
        (&["--credential-cookie", "session"], "201  replayed"),
    ] {
        let (keys, service) = (Keys::new(Kind::Memory).await, server([Step::status(201)]));
        let guard = keys.guard(&service, flags).await;
        let post = async |cookies: &str| {
            let request = guard.request("POST", "/orders").header("idempotency-key", "k");
            guard.call(request.header("cookie", cookies), "sku").await
        };
        assert_eq!(verdict(&post("theme=a; session=ann").await), "201 ");
        assert_eq!(verdict(&post("session=ann; theme=b").await), with_other_theme);
        let other = post("theme=a; session=bob; xsession=ann").await;
        assert_eq!(verdict(&other), "422 key-reused unknown final");
        assert!(other.body.escape_ascii().to_string().contains("do not use a new key"));
        assert_eq!(service.request_count(), 1);
    }
}
