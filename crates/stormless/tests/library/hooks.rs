//! The hook before each attempt, and the classifier.

use std::future::pending;

use http::{Method, StatusCode};
use stormless::{
    Config, Endpoint, Engine, EngineBuilder, KeyScope, KeyTerms, Overrides, Safety, Signal,
    Upstream,
};
use tower::ServiceExt;

use crate::mock::{Mock, full, ms, reply, report_of, request, summary};

fn keyed(scope: KeyScope) -> EngineBuilder {
    let endpoint = Endpoint::new(Method::POST, "/orders")
        .safety(Safety::Key)
        .key(KeyTerms::new().scope(scope))
        .not_applied([429]);
    Engine::builder(
        Config::new().upstream(Upstream::new("orders", "http://orders.example").endpoint(endpoint)),
    )
}

fn with_new_token(builder: EngineBuilder) -> Engine {
    let signing = builder.before_attempt(|mut request| async move {
        let body = String::from_utf8_lossy(request.body().unwrap_or_default());
        let token =
            format!("{} {} {} {body}", request.number(), request.method(), request.uri().path());
        request.headers_mut().append("authorization", token.parse()?);
        request.headers_mut().insert("idempotency-key", "the hook's".parse()?);
        Ok(request)
    });
    signing.build().unwrap()
}

#[tokio::test(start_paused = true)]
async fn each_attempt_is_signed_afresh_and_keeps_its_key() {
    let mock = Mock::new(&with_new_token(keyed(KeyScope::Account)), |n, _| async move {
        reply([503, 201][n], &[])
    });
    let request = request("POST")
        .extension(Overrides::new().key("mine".parse().unwrap()))
        .body(full("sku"))
        .unwrap();
    assert_eq!(summary(&report_of(mock.retry.clone().oneshot(request).await)), "answered - x2");
    assert_eq!(mock.headers("authorization"), ["1 POST /orders sku", "2 POST /orders sku"]);
    assert_eq!(mock.headers("idempotency-key"), ["mine", "mine"]);
}

#[tokio::test(start_paused = true)]
async fn a_key_that_holds_for_one_credential_does_not_protect_a_repeat_under_another() {
    let steady = keyed(KeyScope::Credential).build().unwrap();
    let changing = with_new_token(keyed(KeyScope::Credential));
    for (engine, statuses, expected) in [
        (&changing, [503, 201, 0], "unknown unknown-result x1"),
        (&changing, [429, 201, 0], "answered - x2"),
        (&changing, [429, 503, 201], "unknown unknown-result x2"),
        (&steady, [503, 503, 201], "answered - x3"),
    ] {
        let mock = Mock::new(engine, move |n, _| async move { reply(statuses[n], &[]) });
        let report = mock.report(request("POST").header("authorization", "caller")).await;
        assert_eq!(
            (summary(&report).as_str(), report.attempts().len()),
            (expected, mock.times().len())
        );
    }
}

#[tokio::test(start_paused = true)]
async fn a_hook_that_fails_or_hangs_sends_nothing_and_keeps_any_doubt() {
    for (from, hangs, expected) in [
        (1, false, "failed not-transient x1"),
        (2, false, "unknown not-transient x2"),
        (1, true, "failed deadline-exhausted x1"),
    ] {
        let engine = keyed(KeyScope::Account).before_attempt(move |request| async move {
            match request.number() >= from {
                true if hangs => pending().await,
                true => Err("no token for hunter2".into()),
                false => Ok(request),
            }
        });
        let mock = Mock::new(&engine.build().unwrap(), |_, _| async { reply(503, &[]) });
        let error = mock.call(request("POST")).await.unwrap_err();
        assert_eq!(
            (summary(error.report()).as_str(), mock.times().len() as u32),
            (expected, from - 1)
        );
        assert!(!crate::secrets::printed(&error).contains("hunter2"));
        assert_eq!(error.inner_error().is_some(), !hangs);
    }
}

#[tokio::test(start_paused = true)]
async fn the_classifier_corrects_a_signal_but_cannot_make_a_write_safe_by_calling_it_transient() {
    let engine = keyed(KeyScope::Account).classifier(|head, signal| {
        assert_eq!((head.upstream(), head.endpoint()), ("orders", "unlisted"));
        match head.headers().get("x-state").map(|state| state.as_bytes()) {
            Some(b"busy") => {
                Signal::from_status(StatusCode::SERVICE_UNAVAILABLE).retry_after(ms(5000))
            }
            Some(b"queued") => signal.transient(true).not_applied(),
            _ => signal,
        }
    });
    let engine = engine.build().unwrap();
    for (method, status, state, expected) in [
        ("GET", 200, "busy", "answered - x2"),
        ("PATCH", 200, "busy", "unknown unknown-result x1"),
        ("PATCH", 403, "queued", "answered - x2"),
        ("PATCH", 200, "queued", "answered - x1"),
    ] {
        let mock = Mock::new(&engine, move |n, _| async move {
            if n == 0 { reply(status, &[("x-state", state)]) } else { reply(200, &[]) }
        });
        let report = mock.report(request(method)).await;
        assert_eq!(
            (summary(&report).as_str(), report.attempts()[0].status().unwrap().as_u16()),
            (expected, status)
        );
        assert!(method != "GET" || mock.times()[1] >= 5000);
    }
}

#[tokio::test(start_paused = true)]
async fn a_second_hook_or_classifier_follows_the_first() {
    let builder = keyed(KeyScope::Account)
        .classifier(|_, signal| signal.transient(true))
        .classifier(|_, signal| signal.not_applied());
    let builder = builder.before_attempt(|mut request| async move {
        request.headers_mut().insert("x-first", 1.into());
        Ok(request)
    });
    let mock = Mock::new(&with_new_token(builder), |n, _| async move { reply([400, 201][n], &[]) });
    assert_eq!(summary(&mock.report(request("PATCH")).await), "answered - x2");
    assert_eq!((mock.headers("x-first").len(), mock.headers("authorization").len()), (2, 2));
}
