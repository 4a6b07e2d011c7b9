//! Many calls together: retries stay spread out, bounded, and worth their cost.

use std::{
    collections::HashMap,
    sync::{
        Arc,
        atomic::{AtomicUsize, Ordering::Relaxed},
    },
};

use stormless_faults::{Server, Step};
use tokio::task::JoinSet;

use crate::support::{Answer, Proxy, closed, ms, send, server};

/// Makes `calls` GETs, `at_once` at a time, each to a path of its own.
pub async fn crowd(proxy: &Arc<Proxy>, calls: usize, at_once: usize) -> Vec<Answer> {
    let (next, mut callers) = (Arc::new(AtomicUsize::new(0)), JoinSet::new());
    for _ in 0..at_once {
        let (proxy, next) = (proxy.clone(), next.clone());
        callers.spawn(async move {
            let mut answers = Vec::new();
            while let Some(call) = Some(next.fetch_add(1, Relaxed)).filter(|call| *call < calls) {
                answers.push(proxy.get(&format!("/{call}")).await);
            }
            answers
        });
    }
    callers.join_all().await.into_iter().flatten().collect()
}

#[tokio::test]
async fn a_503_does_not_synchronise_the_calls_of_a_proxy() {
    for (hint, floor) in [("0", 0), ("1", 1000)] {
        let mut seen = Vec::new();
        let server = Server::builder().start_with(move |request| {
            let is_retry = seen.contains(request.uri());
            seen.push(request.uri().clone());
            if is_retry { Step::status(200) } else { Step::status(503).header("retry-after", hint) }
        });
        let server = server.unwrap();
        crowd(&Arc::new(Proxy::to(&server, &["--base", "2s"]).await), 48, 48).await;

        let mut first = HashMap::new();
        let gaps = server.requests().into_iter().filter_map(|request| {
            first.insert(request.uri().clone(), request.at()).map(|earlier| request.at() - earlier)
        });
        let mut gaps: Vec<_> = gaps.collect();
        gaps.sort();
        assert!(gaps.len() == 48 && gaps[0] >= ms(floor), "{gaps:?}");
        // Drawn over two seconds, half of them fall within a fifth of one less than once in 10^9.
        assert!(gaps.windows(24).all(|half| half[23] - half[0] > ms(200)), "{gaps:?}");
    }
}

#[tokio::test]
async fn a_503_does_not_synchronise_separate_processes() {
    for hint in ["0", "1"] {
        let mut processes = JoinSet::new();
        for _ in 0..8 {
            processes.spawn(async move {
                let server =
                    server([Step::status(503).header("retry-after", hint), Step::status(200)]);
                send(&["--base", "1s", &server.url("/")]).await.pause_ms(0)
            });
        }
        let pauses = processes.join_all().await;
        assert!(pauses.iter().max().unwrap() - pauses.iter().min().unwrap() > 50, "{pauses:?}");
    }
}

#[tokio::test]
async fn a_dead_service_draws_at_most_a_fifth_more_requests_than_calls() {
    let attempts = |answers: &[Answer]| {
        answers
            .iter()
            .map(|answer| answer.header("stormless-attempts").unwrap().parse::<usize>().unwrap())
            .sum::<usize>()
    };
    let server = server([Step::status(503)]);
    let answers = crowd(&Arc::new(Proxy::to(&server, &[]).await), 300, 300).await;
    println!("300 calls to a dead service: {} requests", server.request_count());
    assert!((301..=360).contains(&server.request_count()));
    assert_eq!(attempts(&answers), server.request_count());
    assert!(
        answers.iter().any(|answer| answer.header("stormless-stop") == Some("budget-exhausted"))
    );

    let refusing = closed();
    assert!(
        (301..=360).contains(&attempts(
            &crowd(&Arc::new(Proxy::to(&refusing, &[]).await), 300, 300).await
        ))
    );
}

#[tokio::test]
async fn a_service_that_fails_a_fifth_of_requests_still_answers_nearly_every_call() {
    let mut rng = fastrand::Rng::with_seed(20);
    let server = Server::builder()
        .start_with(move |_| Step::status(if rng.f64() < 0.2 { 503 } else { 200 }))
        .unwrap();
    let answers = crowd(&Arc::new(Proxy::to(&server, &[]).await), 10_000, 20).await;
    let successes = answers.iter().filter(|answer| answer.status == 200).count();
    println!(
        "10,000 calls to a flaky service: {successes} successes, {} requests",
        server.request_count()
    );
    assert!(successes >= 9950);
}

#[tokio::test]
async fn two_layers_do_not_multiply_their_attempts() {
    for step in
        [Step::status(503), Step::close(), Step::status(503).header("stripe-should-retry", "true")]
    {
        let server = server([step]);
        let inner = Proxy::to(&server, &[]).await;
        let outer = Proxy::to_url(&inner.url(""), &[]).await;
        let answer = outer.get("/").await;
        assert!(answer.summary().ends_with("failed server-refused x1"), "{}", answer.summary());
        assert_ne!(answer.header("stripe-should-retry"), Some("true"));
        assert_eq!(server.request_count(), 4);
    }
}

#[tokio::test]
async fn an_inner_layers_outcome_reaches_the_outer_one() {
    let (dead, losing) = (closed(), server([Step::close()]));
    for (server, expected) in
        [(&dead, "exit 1 failed server-refused x1"), (&losing, "exit 3 unknown unknown-result x1")]
    {
        let inner = Proxy::to(server, &[]).await;
        assert_eq!(send(&["-d", "a=1", &inner.url("/")]).await.summary(), expected);
    }
}

#[tokio::test]
async fn an_inner_layers_unknown_stays_unknown_for_a_caller_who_took_it_for_a_read() {
    let server = server([Step::close()]);
    let inner = Proxy::with_config(
        &crate::support::contract(&server, "GET", "/pay", "safety = 'never'"),
        &[],
    )
    .await;
    assert_eq!(send(&[&inner.url("/pay")]).await.summary(), "exit 3 unknown server-refused x1");
}
