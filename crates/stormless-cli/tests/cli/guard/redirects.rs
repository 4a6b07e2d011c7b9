//! A keyed write that gets a 307 or a 308, and its follow-up.

use stormless_faults::Step;
use stormless_guard::scope::Scope;

use super::{
    setup::{Keys, Kind, on_stores, verdict},
    status_checks::{ask, json, operate},
};
use crate::support::{Proxy, Sandbox, server};

async fn post(keys: &Keys, guard: &Proxy, path: &str, body: &str) -> String {
    let request = keys.request(guard, "k").uri(guard.url(path));
    verdict(&guard.call(request, body.to_owned()).await)
}

fn moved(status: u16, to: &str) -> Step {
    Step::status(status).header("location", to).body("moved")
}

/// What `reconcile --cancel` prints for the write at `path`.
async fn reconcile(keys: &Keys, guard: &Proxy, path: &str) -> String {
    let now = stormless_core::http::date::format(std::time::SystemTime::now());
    let args =
        ["reconcile", "--guard", "--cancel", "-H", "Authorization: ann", "--first-sent", &now];
    let ran = Sandbox::new()
        .run(&[&args[..], &["--key", &keys.key("k"), &guard.url(path)]].concat())
        .await;
    ran.text().trim().to_owned()
}

on_stores!(a_follow_up_runs_once_at_the_location_and_a_look_up_follows_it);
async fn a_follow_up_runs_once_at_the_location_and_a_look_up_follows_it(keys: Keys) {
    let service = server([
        moved(307, "http://shop.example/orders/?a=1"),
        moved(308, "../v2/orders"),
        Step::status(429),
        Step::status(201).body("new"),
    ]);
    let guard = keys.guard(&service, &[]).await;
    let post = async |path, body| post(&keys, &guard, path, body).await;
    assert_eq!(post("/orders?a=1", "sku").await, "307 moved");
    assert_eq!(ask(&keys, &guard, "DELETE", "k").await, r#"409 {"state":"unknown","status":307}"#);
    assert_eq!(reconcile(&keys, &guard, "/orders").await, "unknown");
    for (path, body) in [("/orders/", "sku"), ("/orders/?a=1", "other"), ("/v2/orders", "sku")] {
        assert_eq!(post(path, body).await, "422 key-reused", "{path}");
    }
    assert_eq!(post("/orders/?a=1", "sku").await, "308 moved");

    // A follow-up that changes nothing leaves the key with its redirect, and not free.
    assert_eq!(post("/v2/orders", "sku").await, "429  proof");
    assert_eq!(reconcile(&keys, &guard, "/orders").await, "unknown");
    assert_eq!(post("/orders/?a=1", "sku").await, "308 moved replayed");

    assert_eq!(post("/v2/orders", "sku").await, "201 new");
    for (path, replay) in
        [("/orders?a=1", "307 moved"), ("/orders/?a=1", "308 moved"), ("/v2/orders", "201 new")]
    {
        assert_eq!(post(path, "sku").await, format!("{replay} replayed"));
        assert_eq!(reconcile(&keys, &guard, path).await, "applied");
    }
    assert_eq!(service.request_count(), 4);
}

on_stores!(of_many_follow_ups_at_once_one_runs, durable);
async fn of_many_follow_ups_at_once_one_runs(keys: Keys) {
    let service = server([moved(307, "/orders/"), Step::status(201)]);
    let guards = [keys.guard(&service, &[]).await, keys.guard(&service, &[]).await];
    let replay = guards[0].call(keys.request(&guards[0], "k"), "sku").await;
    assert_eq!(replay.header("stormless-follow-up"), None);
    let raw = keys.raw("k").replace("/orders", "/orders/");
    let mut callers = Vec::new();
    for guard in guards.iter().cycle().take(40) {
        callers.push(guard.raw(&raw).await);
    }
    for mut caller in callers {
        let line = caller.read_through("\r\n").await;
        assert!(line.contains(" 201 ") || line.contains(" 409 "), "{line}");
    }
    assert_eq!(service.request_count(), 2);
}

#[tokio::test]
async fn a_loop_of_redirects_runs_once_at_each_url_and_only_for_the_keys_owner() {
    let service = server([moved(307, "/b"), moved(307, "/orders")]);
    let keys = Keys::new(Kind::Memory).await;
    let guard = keys.guard(&service, &[]).await;
    post(&keys, &guard, "/orders", "sku").await;
    let bobs = keys.request(&guard, "k").uri(guard.url("/b")).header("cookie", "bob");
    assert_eq!(verdict(&guard.call(bobs, "sku").await), "422 key-reused unknown final");
    for path in ["/b", "/orders", "/b", "/orders"] {
        assert!(post(&keys, &guard, path, "sku").await.starts_with("307"));
    }
    assert_eq!(service.request_count(), 2);
}

#[tokio::test]
async fn a_refused_follow_up_does_not_show_that_the_first_request_wrote_nothing() {
    let service = server([moved(307, "/orders/17"), Step::status(405)]);
    let keys = Keys::new(Kind::Memory).await;
    let guard = keys.guard(&service, &[]).await;
    post(&keys, &guard, "/orders", "sku").await;
    assert_eq!(post(&keys, &guard, "/orders/17", "sku").await, "405 ");
    assert_eq!(reconcile(&keys, &guard, "/orders").await, "unknown");
}

#[tokio::test]
async fn a_follow_up_that_is_resolved_as_not_applied_goes_back_to_its_redirect() {
    let service = server([moved(307, "/orders/17"), Step::status(503), Step::status(201)]);
    let keys = Keys::new(Kind::Sqlite).await;
    let guard = keys.guard(&service, &[]).await;
    post(&keys, &guard, "/orders", "sku").await;
    post(&keys, &guard, "/orders/17", "sku").await;
    operate(&keys, &["resolve", "--key", &keys.key("k"), "--not-applied"]).await;
    assert_eq!(post(&keys, &guard, "/orders", "sku").await, "307 moved replayed");
    assert_eq!(post(&keys, &guard, "/orders/17", "sku").await, "201 ");

    // A guard that knows no redirects reads only the binding, and so answers `unknown`.
    let id = Scope::anonymous().id_of(&keys.key("k").parse().unwrap());
    let record = keys.open().await.get(&id).await.unwrap().unwrap();
    assert!(record.request.contains(r#""binding":"followed:"#), "{}", record.request);
}

#[tokio::test]
async fn a_redirect_frees_its_key_only_if_release_on_names_it() {
    let service = server([moved(307, "/orders/"), Step::status(201)]);
    let keys = Keys::new(Kind::Memory).await;
    let guard = keys.guard(&service, &["--release-on", "307,429"]).await;
    assert_eq!(post(&keys, &guard, "/orders", "sku").await, "307 moved proof");
    assert_eq!(ask(&keys, &guard, "GET", "k").await, r#"404 {"state":"absent"}"#);
    assert_eq!(post(&keys, &guard, "/orders/", "sku").await, "201 ");
}

#[tokio::test]
async fn a_redirect_that_nobody_followed_is_listed_and_can_be_resolved() {
    let (keys, service) = (Keys::new(Kind::Sqlite).await, server([moved(308, "/orders/")]));
    let guard = keys.guard(&service, &[]).await;
    keys.post(&guard, "k").await;
    assert_eq!(json(&keys, &["list", "--state", "unknown"]).await[0]["status"], 308);
    assert_eq!(
        operate(&keys, &["resolve", "--key", &keys.key("k"), "--not-applied"]).await.code,
        0
    );
    assert_eq!(reconcile(&keys, &guard, "/orders").await, "not applied");
}
