//! The loop's timing, exactly, on a paused clock.

use std::{future::pending, task::Poll};

use http::{Request, Response};
use stormless::{Budget, Config, Engine, Jitter, Overrides, Policy, Probe, RequestBody, Upstream};
use tokio::time::{Instant, sleep, timeout};
use tower::{BoxError, Layer, Service, ServiceExt};

use crate::mock::{Body, Mock, engine, full, ms, reply, report_of, request, summary};

fn steady() -> Policy {
    Policy::new().jitter(Jitter::None)
}

#[tokio::test(start_paused = true)]
async fn attempts_share_one_deadline_and_tell_the_server_their_part() {
    let mock =
        Mock::new(&engine(steady().deadline(ms(2500)).attempt_timeout(ms(1000))), |_, _| pending());
    let report = mock.report(request("GET")).await;
    assert_eq!(
        (summary(&report).as_str(), report.elapsed()),
        ("failed deadline-exhausted x3", ms(2500))
    );
    assert_eq!(mock.times(), [0, 1100, 2300]);
    assert_eq!(mock.headers("stormless-timeout-ms"), ["1000", "1000", "200"]);
}

#[tokio::test(start_paused = true)]
async fn there_is_no_sleep_after_the_last_attempt() {
    let mock = Mock::new(&engine(steady()), |_, _| async { reply(503, &[]) });
    assert_eq!(mock.report(request("GET")).await.elapsed(), ms(700));
    assert_eq!(mock.times(), [0, 100, 300, 700]);
}

#[tokio::test(start_paused = true)]
async fn a_hint_is_a_floor_even_above_the_cap() {
    let mock = Mock::new(&engine(steady()), |n, _| async move {
        reply([429, 200][n], &[("retry-after", "8")])
    });
    mock.report(request("GET")).await;
    assert!((8000..=10_000).contains(&mock.times()[1]));
}

#[tokio::test(start_paused = true)]
async fn a_seed_makes_the_pauses_repeatable_but_not_the_keys() {
    let run = async |seed| {
        let mock =
            Mock::new(&Engine::builder(Config::new()).seed(seed).build().unwrap(), |_, _| async {
                reply(503, &[])
            });
        mock.report(request("POST").extension(Overrides::new().safety(stormless::Safety::Key)))
            .await;
        (mock.times(), mock.headers("idempotency-key"))
    };
    let (first, same, other) = (run(1).await, run(1).await, run(2).await);
    assert!(first.0 == same.0 && first.0 != other.0 && first.1[0] != same.1[0]);
}

#[tokio::test(start_paused = true)]
async fn dropping_the_future_during_a_pause_sends_nothing_more() {
    let mock = Mock::new(&engine(steady()), |_, _| async { reply(503, &[]) });
    assert!(timeout(ms(50), mock.call(request("GET"))).await.is_err());
    sleep(ms(60_000)).await;
    assert_eq!(mock.times(), [0]);
}

#[tokio::test(start_paused = true)]
async fn an_absolute_deadline_replaces_the_policys_and_a_bound_only_shortens_it() {
    let mock = Mock::new(&engine(steady().deadline(ms(1000))), |_, _| pending());
    let after = |millis| (Instant::now() + ms(millis)).into_std();
    let took = async |overrides| mock.report(request("GET").extension(overrides)).await.elapsed();
    assert_eq!(took(Overrides::new().deadline_at(after(5000))).await, ms(5000));
    assert_eq!(took(Overrides::new().no_later_than(after(5000))).await, ms(1000));
    assert_eq!(took(Overrides::new().no_later_than(after(300))).await, ms(300));
    assert_eq!(took(Overrides::new().policy(Policy::new().deadline(ms(2000)))).await, ms(2000));
}

#[tokio::test(start_paused = true)]
async fn only_a_transport_that_holds_the_request_gets_the_connect_timeout() {
    for (is_held, is_released, expected, took) in [
        (false, false, "unknown unknown-result x1", 30_000),
        (true, true, "unknown unknown-result x1", 30_000),
        (true, false, "failed max-attempts x4", 12_700),
    ] {
        let mock = Mock::new(&engine(steady()), move |_, request| async move {
            let probe = request.extensions().get::<Probe>().unwrap();
            is_held.then(|| probe.hold());
            is_released.then(|| probe.release()).transpose()?;
            pending().await
        });
        let report = mock.report(request("POST")).await;
        assert_eq!((summary(&report).as_str(), report.elapsed()), (expected, ms(took)));
    }
}

#[tokio::test(start_paused = true)]
async fn the_deadline_covers_an_inner_service_that_is_never_ready() {
    #[derive(Clone)]
    struct Busy;

    impl Service<Request<RequestBody>> for Busy {
        type Response = Response<Body>;
        type Error = BoxError;
        type Future = std::future::Pending<Result<Response<Body>, BoxError>>;

        fn poll_ready(&mut self, _: &mut std::task::Context<'_>) -> Poll<Result<(), BoxError>> {
            Poll::Pending
        }

        fn call(&mut self, _: Request<RequestBody>) -> Self::Future {
            panic!("called before it was ready")
        }
    }

    crate::log::start();
    let call =
        Engine::default().layer().layer(Busy).oneshot(request("POST").body(full("")).unwrap());
    assert_eq!(summary(&report_of(call.await)), "failed deadline-exhausted x1");
}

#[tokio::test(start_paused = true)]
async fn each_origin_has_its_own_budget_and_keeps_it_among_thousands() {
    let listed = Upstream::new("listed", "http://listed.example").budget(Budget::new().tokens(1));
    let engine = Engine::new(Config::new().upstream(listed)).unwrap();
    let mock = Mock::new(&engine, |_, request| async move {
        reply(if request.uri().path() == "/ok" { 200 } else { 503 }, &[])
    });
    let get = async |url: &str| summary(&mock.report(request("GET").uri(url)).await);
    assert_eq!(get("http://listed.example/").await, "failed budget-exhausted x2");
    for _ in 0..17 {
        get("http://down.example/").await;
    }
    for host in 0..3000 {
        get(&format!("http://h{host}.example/ok")).await;
    }
    assert_eq!(get("http://down.example/").await, "failed budget-exhausted x1");
    assert_eq!(get("http://down.example:81/").await, "failed max-attempts x4");
}
