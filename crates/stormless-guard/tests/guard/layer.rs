//! What a Rust handler and the guard do with each other, on a paused clock.

use std::{future::pending, io, task::Poll};

use axum::body::Body;
use bytes::Bytes;
use http::{Method, Request, Response};
use http_body_util::{BodyExt, Channel};
use stormless_guard::{CallerDeadline, Guard, NotApplied, store::MemoryStore};
use tokio::time::{sleep, timeout};
use tower::{Layer, ServiceExt};

use crate::support::{Given, Setup, anyone, in_memory, ms, post, reply};

#[tokio::test(start_paused = true)]
async fn a_run_that_hangs_or_whose_answer_breaks_is_unknown_and_never_runs_again() {
    for (hangs, expected) in [(true, "504 run-timeout unknown"), (false, "500 run-failed unknown")]
    {
        let setup = Setup::new(in_memory().retention(ms(1000)), move |_, _| async move {
            if hangs {
                pending::<()>().await;
            }
            let (sender, body) = Channel::<Bytes, io::Error>::new(1);
            sender.abort(io::Error::other("cut"));
            Response::new(Body::new(body))
        });
        assert_eq!(setup.post("k").await, expected);
        sleep(ms(60_000)).await;
        assert_eq!((setup.post("k").await.as_str(), setup.runs()), ("409 key-unknown unknown", 1));
    }
}

#[tokio::test(start_paused = true)]
async fn an_inner_error_is_unknown_unless_the_service_was_never_called() {
    #[derive(Clone)]
    struct Failing(bool);

    impl tower::Service<Given> for Failing {
        type Response = Response<Body>;
        type Error = io::Error;
        type Future = std::future::Ready<io::Result<Response<Body>>>;

        fn poll_ready(&mut self, _: &mut std::task::Context<'_>) -> Poll<io::Result<()>> {
            Poll::Ready(if self.0 { Ok(()) } else { Err(io::Error::other("closed")) })
        }

        fn call(&mut self, _: Given) -> Self::Future {
            std::future::ready(Err(io::Error::other("failed")))
        }
    }

    let guard = in_memory().build();
    let status = async |is_ready| {
        guard
            .layer(Failing(is_ready))
            .oneshot(post("k").body(Body::empty()).unwrap())
            .await
            .unwrap()
            .status()
    };
    assert_eq!([status(false).await, status(true).await, status(true).await], [503, 500, 409]);
}

#[tokio::test(start_paused = true)]
async fn a_handler_that_changed_nothing_frees_the_key_and_gives_proof() {
    let setup = Setup::new(in_memory(), |run, _| async move {
        let mut response = reply([503, 503, 201][run], "x");
        if run < 2 {
            response.extensions_mut().insert(NotApplied);
        }
        response
    });
    assert_eq!(
        [setup.post("").await, setup.post("k").await, setup.post("k").await, setup.post("k").await],
        ["503 x proof", "503 x proof", "201 x", "201 x replayed"]
    );
}

#[tokio::test(start_paused = true)]
async fn the_handler_is_told_what_is_left_of_the_callers_time_and_may_outlast_it() {
    let setup = Setup::new(in_memory().max_in_flight(1), |_, request| async move {
        let left = request.extensions().get().map(CallerDeadline::remaining);
        let told = format!("{left:?} {:?}", request.headers().get("stormless-timeout-ms"));
        sleep(ms(3000)).await;
        reply(200, &told)
    });
    let (first, second) = tokio::join!(
        setup.post("a"),
        setup.send(post("b").header("stormless-timeout-ms", 5000), "sku")
    );
    assert_eq!(
        (first.as_str(), second.summary().as_str()),
        ("200 None None", "200 Some(2s) Some(\"2000\")")
    );
}

#[tokio::test(start_paused = true)]
async fn a_shutdown_waits_for_a_run_whose_caller_has_left() {
    let setup = Setup::new(in_memory(), |_, _| async {
        sleep(ms(100_000)).await;
        reply(201, "late")
    });
    assert!(timeout(ms(10), setup.post("k")).await.is_err());
    assert!(timeout(ms(99_000), setup.guard.drained()).await.is_err());
    assert_eq!(setup.post("k").await, "409 key-in-use", "the lease was renewed");
    setup.guard.drained().await;
    assert_eq!((setup.post("k").await.as_str(), setup.runs()), ("201 late replayed", 1));
}

#[tokio::test(start_paused = true)]
async fn a_key_runs_anew_only_after_its_retention() {
    let setup = Setup::new(in_memory(), |run, _| async move { reply(201, &run.to_string()) });
    setup.post("k").await;
    sleep(ms(86_399_000)).await;
    assert_eq!(setup.post("k").await, "201 0 replayed");
    sleep(ms(2000)).await;
    assert_eq!(setup.post("k").await, "201 1");
}

#[tokio::test(start_paused = true)]
async fn only_the_covered_methods_and_the_named_header_count() {
    let guard =
        in_memory().methods([Method::PUT]).key_header("pay-id".parse().unwrap()).require_key(true);
    let setup = Setup::new(guard, |run, _| async move { reply(200, &run.to_string()) });
    let send = async |method, name| {
        setup.send(Request::builder().method(method).header(name, "k"), "").await.summary()
    };
    assert_eq!([send("POST", "pay-id").await, send("POST", "pay-id").await], ["200 0", "200 1"]);
    assert_eq!(
        [send("PUT", "pay-id").await, send("PUT", "pay-id").await],
        ["200 2", "200 2 replayed"]
    );
    assert_eq!(send("PUT", "idempotency-key").await, "400 key-missing");
}

#[tokio::test(start_paused = true)]
async fn a_full_memory_store_refuses_and_keeps_every_live_key() {
    let setup =
        Setup::new(Guard::builder(MemoryStore::new(2), anyone).retention(ms(5000)), |_, _| async {
            reply(201, "x")
        });
    assert_eq!(
        [setup.post("a").await, setup.post("b").await, setup.post("c").await],
        ["201 x", "201 x", "503 store-unavailable proof"]
    );
    assert_eq!([setup.post("a").await, setup.post("b").await], ["201 x replayed"; 2]);
    sleep(ms(5001)).await;
    assert_eq!((setup.post("c").await.as_str(), setup.runs()), ("201 x", 3));
}

#[tokio::test(start_paused = true)]
async fn uploads_are_bounded_in_size_time_and_total_memory_and_claim_nothing() {
    let setup = Setup::new(in_memory().max_body(10).max_buffered(15), |_, request: Given| async {
        reply(
            201,
            str::from_utf8(&request.into_body().collect().await.unwrap().to_bytes()).unwrap(),
        )
    });
    let begun = async |key, bytes: &'static str| {
        let (mut sender, body) = Channel::<Bytes>::new(1);
        sender.send_data(bytes.into()).await.unwrap();
        let answer = tokio::spawn(setup.send(post(key), Body::new(body)));
        sleep(ms(1)).await;
        (sender, answer)
    };
    assert_eq!(setup.send(post("a"), "12345678901").await.summary(), "413 body-too-large");
    assert_eq!(begun("a", "12345678901").await.1.await.unwrap().summary(), "413 body-too-large");

    let (_open, stalled) = begun("a", "12345678").await;
    assert_eq!(setup.send(post("b"), "12345678").await.summary(), "503 overloaded proof");
    assert_eq!(
        (stalled.await.unwrap().summary().as_str(), setup.runs()),
        ("408 request-stalled proof", 0)
    );
    for key in ["a", "b"] {
        assert_eq!(setup.send(post(key), "1234567890").await.summary(), "201 1234567890");
    }
    assert_eq!(
        setup.send(post(""), "no key, so no limit").await.summary(),
        "201 no key, so no limit"
    );
}

#[tokio::test]
async fn a_handler_runs_within_its_callers_span() {
    use tracing::Instrument;

    let _subscriber = tracing::subscriber::set_default(tracing_subscriber::registry());
    let setup = Setup::new(in_memory().max_in_flight(1), |_, _| async {
        reply(200, tracing::Span::current().metadata().map_or("none", |span| span.name()))
    });
    for key in ["k", ""] {
        assert_eq!(setup.post(key).instrument(tracing::info_span!("caller")).await, "200 caller");
    }
}

#[tokio::test]
async fn the_operators_futures_can_be_spawned() {
    use stormless_guard::{
        keys,
        store::{KeyId, MemoryStore},
    };

    let (store, guard) = (MemoryStore::new(1), in_memory().build());
    let found = tokio::spawn(async move {
        let id = KeyId::from_bytes([0; 32]);
        keys::list(&store, true, |_| true).await.unwrap();
        keys::resolve(&store, id, keys::Resolution::NotApplied).await.unwrap_err();
        keys::purge(&store).await.unwrap();
        guard.drained().await;
        keys::show(&store, id).await.unwrap()
    });
    assert!(found.await.unwrap().is_none());
}
