//! Server-sent events in the response to a request with a key.

use std::io;

use axum::body::Body;
use bytes::Bytes;
use http::Response;
use http_body_util::{
    BodyExt,
    channel::{Channel, Sender},
};
use stormless_guard::{Guard, GuardBuilder, store::PostgresStore};
use tokio::time::{sleep, timeout};

use crate::support::{Setup, anyone, in_memory, ms, post, postgres_url};

/// A service whose one run streams what the test sends.
fn streaming(guard: GuardBuilder) -> (Setup, Sender<Bytes, io::Error>) {
    let (events, body) = Channel::new(4);
    let body = std::sync::Arc::new(std::sync::Mutex::new(Some(body)));
    let setup = Setup::new(guard, move |_, _| {
        let body = Body::new(body.lock().unwrap().take().unwrap());
        let head = Response::builder().header("content-type", "text/event-stream; charset=utf-8");
        async { head.body(body).unwrap() }
    });
    (setup, events)
}

/// Sends an event, and returns the first caller's body once the event has come through it.
async fn begin(
    setup: &Setup,
    events: &mut Sender<Bytes, io::Error>,
) -> stormless_guard::Body<Body> {
    events.send_data("data: 1\n\n".into()).await.unwrap();
    let mut body = timeout(ms(5000), setup.open(post("k"))).await.unwrap().into_body();
    assert_eq!(body.frame().await.unwrap().unwrap().into_data().unwrap(), "data: 1\n\n");
    body
}

#[tokio::test(start_paused = true)]
async fn events_come_at_once_and_the_stream_ends_after_the_record() {
    let (setup, mut events) = streaming(in_memory());
    let body = begin(&setup, &mut events).await;
    // The lease is renewed for as long as the stream lasts.
    sleep(ms(120_000)).await;
    assert_eq!(setup.post("k").await, "409 key-in-use");
    events.send_data("data: 2\n\n".into()).await.unwrap();
    drop(events);
    assert_eq!(body.collect().await.unwrap().to_bytes(), "data: 2\n\n");
    assert_eq!(setup.post("k").await, "200 data: 1\n\ndata: 2\n\n replayed");
}

#[tokio::test(start_paused = true)]
async fn the_whole_stream_is_stored_after_its_caller_has_left() {
    let (setup, mut events) = streaming(in_memory());
    drop(begin(&setup, &mut events).await);
    events.send_data("data: 2\n\n".into()).await.unwrap();
    drop(events);
    setup.guard.drained().await;
    assert_eq!(setup.post("k").await, "200 data: 1\n\ndata: 2\n\n replayed");
}

#[tokio::test(start_paused = true)]
async fn a_stream_that_breaks_or_times_out_breaks_for_its_caller_and_leaves_the_key_unknown() {
    for breaks in [true, false] {
        let (setup, mut events) = streaming(in_memory().run_timeout(ms(1000)));
        let body = begin(&setup, &mut events).await;
        if breaks {
            events.abort(io::ErrorKind::ConnectionReset.into());
        }
        assert!(body.collect().await.is_err());
        assert_eq!(setup.post("k").await, "409 key-unknown unknown");
    }
}

#[tokio::test(start_paused = true)]
async fn a_stream_past_the_stored_size_still_reaches_its_caller_whole() {
    let (setup, mut events) = streaming(in_memory().max_stored_body(12));
    let body = begin(&setup, &mut events).await;
    for event in ["data: 2\n\n", "data: 3\n\n"] {
        events.send_data(event.into()).await.unwrap();
    }
    drop(events);
    assert_eq!(body.collect().await.unwrap().to_bytes(), "data: 2\n\ndata: 3\n\n");
    assert_eq!(setup.post("k").await, "200  replayed");
}

#[tokio::test(start_paused = true)]
async fn events_are_held_back_over_http_1_0() {
    let (setup, mut events) = streaming(in_memory());
    events.send_data("data: 1\n\n".into()).await.unwrap();
    let mut response = std::pin::pin!(setup.open(post("k").version(http::Version::HTTP_10)));
    assert!(timeout(ms(5000), &mut response).await.is_err());
    drop(events);
    assert_eq!(response.await.into_body().collect().await.unwrap().to_bytes(), "data: 1\n\n");
}

#[tokio::test]
#[ignore = "needs PostgreSQL: run .ci/with-stores"]
async fn nothing_is_shown_of_a_run_that_may_still_roll_back() {
    let store = PostgresStore::connect(&postgres_url().await).await.unwrap();
    let (setup, mut events) = streaming(Guard::in_transaction(store, anyone));
    events.send_data("data: 1\n\n".into()).await.unwrap();
    let mut response = std::pin::pin!(setup.open(post("k")));
    assert!(timeout(ms(500), &mut response).await.is_err());
    events.abort(io::ErrorKind::ConnectionReset.into());
    assert_eq!(response.await.headers()["stormless-not-applied"], "mine");
}
