//! The in-flight limit, on a paused clock.

use tokio::{
    task::JoinSet,
    time::{Instant, sleep, timeout},
};

use crate::support::{Setup, in_memory, ms, post, reply};

/// A service that runs one request at a time, for a second.
fn slow(max_queued: u32) -> Setup {
    Setup::new(in_memory().max_in_flight(1).max_queued(max_queued), |run, _| async move {
        sleep(ms(1000)).await;
        reply(200, &run.to_string())
    })
}

#[tokio::test(start_paused = true)]
async fn requests_take_turns_in_order_and_a_full_queue_refuses_with_proof() {
    let setup = slow(2);
    let answers = tokio::join!(biased; setup.post(""), setup.post(""), setup.post(""), setup.post(""), setup.post("k"));
    assert_eq!(
        <[String; 5]>::from(answers),
        ["200 0", "200 1", "200 2", "503 overloaded proof", "503 overloaded proof"]
    );
}

#[tokio::test(start_paused = true)]
async fn a_request_whose_caller_has_given_up_is_dropped_unrun_keyed_or_not() {
    for key in ["", "k"] {
        let setup = slow(10);
        let out_of_time = setup.send(post(key).header("stormless-timeout-ms", 500), "sku");
        let (_, late, hung_up) = tokio::join!(biased; setup.post("first"), out_of_time, timeout(ms(500), setup.post(key)));
        sleep(ms(5000)).await;
        assert_eq!(
            (late.summary().as_str(), hung_up.is_err(), setup.runs()),
            ("504 caller-timeout proof", true, 1)
        );
        assert_eq!(setup.post(key).await, "200 1", "the key was not claimed");
        assert_eq!(
            setup.send(post("new").header("stormless-timeout-ms", 0), "").await.summary(),
            "504 caller-timeout proof"
        );
    }
}

#[tokio::test(start_paused = true)]
async fn a_key_that_is_taken_is_answered_without_a_turn() {
    let setup = slow(0);
    setup.post("done").await;
    let (_, others) = tokio::join!(setup.post("running"), async {
        sleep(ms(1)).await;
        [setup.post("done").await, setup.post("running").await]
    });
    assert_eq!(others, ["200 0 replayed", "409 key-in-use"]);
}

#[tokio::test(start_paused = true)]
async fn a_caller_that_leaves_does_not_free_the_turn_while_the_service_still_works() {
    let (setup, started) = (slow(1), Instant::now());
    assert!(timeout(ms(10), setup.post("")).await.is_err());
    setup.post("").await;
    assert_eq!(started.elapsed(), ms(2000));
}

#[tokio::test(start_paused = true)]
async fn a_backlog_of_expired_work_does_not_delay_fresh_work() {
    let setup = slow(1000);
    let backlog: JoinSet<_> =
        (0..500).map(|_| setup.send(post("").header("stormless-timeout-ms", 2500), "")).collect();
    sleep(ms(3000)).await;
    assert_eq!(timeout(ms(1100), setup.post("fresh")).await.unwrap(), "200 3");
    assert_eq!(backlog.join_all().await.iter().filter(|answer| answer.status == 504).count(), 497);
}

#[tokio::test(start_paused = true)]
async fn answers_that_are_not_yet_sent_count_against_max_buffered() {
    let guard = in_memory().max_body(10).max_buffered(1000);
    let setup = Setup::new(guard, |_, _| async { reply(200, &"x".repeat(600)) });
    // A run, and then a replay that takes it past the limit.
    let unsent = [setup.open(post("a")).await, setup.open(post("a")).await];
    for key in ["a", "b"] {
        assert_eq!(setup.post(key).await, "503 overloaded proof");
    }
    assert_eq!(setup.runs(), 1);
    drop(unsent);
    assert!(
        setup.post("a").await.ends_with("x replayed") && setup.post("b").await.starts_with("200 x")
    );
}
