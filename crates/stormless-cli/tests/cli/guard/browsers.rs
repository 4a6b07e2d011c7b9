//! `--cors-origin`: what a page in a browser may read.

use stormless_faults::Step;

use super::setup::{Keys, Kind};
use crate::support::{Answer, Sandbox, server};

const SHOP: &str = "https://shop.example";

/// The origin that may read the response, if it may also read the guard's headers.
fn reader(answer: &Answer) -> Option<&str> {
    let exposed = answer.header("access-control-expose-headers").unwrap_or_default();
    answer.header("access-control-allow-origin").filter(|_| exposed.contains("stormless-outcome"))
}

#[tokio::test]
async fn only_a_listed_origin_reads_refusals_and_replays() {
    let (keys, service) = (Keys::new(Kind::Memory).await, server([Step::status(201)]));
    let flags =
        ["--cors-origin", "http://localhost:3000", "--cors-origin", "HTTPS://Shop.example:443/"];
    let guard = keys.guard(&service, &flags).await;
    let send = async |origin, body: &'static str| {
        guard.call(keys.request(&guard, "a").header("origin", origin), body).await
    };
    assert_eq!(reader(&send(SHOP, "sku").await), None, "the service's own policy stands");
    for (body, status) in [("sku", 201), ("other", 422)] {
        let answer = send(SHOP, body).await;
        assert_eq!((answer.status, reader(&answer)), (status, Some(SHOP)));
        assert_eq!(answer.header("access-control-allow-credentials"), Some("true"));
        assert_eq!(answer.header("vary"), Some("origin"));
        for stranger in ["https://shop.example.org", "null"] {
            assert_eq!(send(stranger, body).await.header("access-control-allow-origin"), None);
        }
    }
}

#[tokio::test]
async fn any_origin_gets_no_credentials() {
    let service = server([Step::status(201).header("access-control-allow-origin", "*")]);
    let keys = Keys::new(Kind::Memory).await;
    let guard = keys.guard(&service, &["--cors-origin", "*"]).await;
    for body in ["sku", "sku", "other"] {
        let answer = guard.call(keys.request(&guard, "a").header("origin", SHOP), body).await;
        assert_eq!(reader(&answer), Some("*"));
        assert_eq!(answer.header("access-control-allow-credentials"), None);
    }
}

#[tokio::test]
async fn a_replay_has_the_headers_for_the_origin_that_asks_now() {
    let stored = Step::status(201).header("access-control-allow-origin", SHOP);
    let service = server([stored.header("access-control-allow-credentials", "true")]);
    let keys = Keys::new(Kind::Memory).await;
    let guard = keys.guard(&service, &["--cors-origin", "*"]).await;
    for (origin, allowed, credentials) in
        [(SHOP, SHOP, Some("true")), (SHOP, SHOP, Some("true")), ("https://b.example", "*", None)]
    {
        let answer = guard.call(keys.request(&guard, "a").header("origin", origin), "sku").await;
        assert_eq!(reader(&answer), Some(allowed));
        assert_eq!(answer.header("access-control-allow-credentials"), credentials);
    }
}

#[tokio::test]
async fn the_guard_answers_only_the_preflights_of_its_own_routes() {
    let (keys, service) = (Keys::new(Kind::Memory).await, server([Step::status(403)]));
    let guard = keys.guard(&service, &["--cors-origin", SHOP]).await;
    let preflight = async |path| {
        let request = guard.request("OPTIONS", path).header("origin", SHOP);
        let request = request.header("access-control-request-method", "DELETE");
        guard.call(request.header("access-control-request-headers", "authorization"), "").await
    };
    let own = preflight("/.stormless/keys/a").await;
    assert_eq!((own.status, reader(&own)), (204, Some(SHOP)));
    assert_eq!(own.header("access-control-allow-headers"), Some("authorization"));
    let passed = preflight("/orders").await;
    assert_eq!((passed.status, reader(&passed)), (403, None));
}

#[tokio::test]
async fn what_is_not_an_origin_is_refused() {
    for text in
        ["null", "shop.example", "https://shop.example/cart", "https://*.example", "file:///"]
    {
        let args = ["guard", "--print-schema", "--cors-origin", text];
        let ran = Sandbox::new().run(&args).await;
        assert_eq!(ran.code, 2, "{text}");
        assert!(ran.stderr.contains("expected an origin"), "{}", ran.stderr);
    }
}
