//! The adapters agree on which keys and first-sent times they take.

use std::time::{Duration, SystemTime};

use http::Method;
use stormless::{
    Config, Endpoint, Engine, Key, KeyTerms, Overrides, Policy, Report, Safety, Signal, Upstream,
};

use crate::mock::{Mock, reply, request, summary};

fn engine(upstream: impl FnOnce(Upstream, Endpoint) -> Upstream) -> Engine {
    let orders = Endpoint::new(Method::POST, "/orders").safety(Safety::Key);
    let orders = orders.key(KeyTerms::new().max_length(16));
    let upstream = upstream(Upstream::new("orders", "http://orders.example"), orders);
    Engine::new(Config::new().upstream(upstream)).unwrap()
}

/// The reports of one call over HTTP and of one through a closure, each answered with `status`.
async fn reports(engine: &Engine, overrides: Overrides, status: u16) -> [Report; 2] {
    let mock = Mock::new(engine, move |_, _| async move { reply(status, &[]) });
    let operation = engine.operation_for("orders", &Method::POST, "/orders").unwrap();
    let ended = operation
        .overrides(overrides.clone())
        .run(|_| async { Ok::<_, ()>(()) }, |_, _| Signal::from_status(status.try_into().unwrap()));
    let closures = ended.await.map_or_else(|error| error.into_parts().0, |it| it.into_parts().0);
    [mock.report(request("POST").extension(overrides)).await, closures]
}

#[tokio::test(start_paused = true)]
async fn each_adapter_refuses_a_long_key_and_a_first_sent_time_in_the_future() {
    let (engine, hour) = (engine(Upstream::endpoint), Duration::from_secs(3600));
    let key = |length| Overrides::new().key("k".repeat(length).parse().unwrap());
    for (overrides, expected, why) in [
        (Overrides::new(), "answered - x1", ""),
        (key(16), "answered - x1", ""),
        (key(17), "failed not-transient x0", "longer than the 16"),
        (key(16).first_sent(SystemTime::now() + hour / 120), "answered - x1", ""),
        (key(16).first_sent(SystemTime::now() + hour), "unknown not-transient x0", "future"),
    ] {
        for report in reports(&engine, overrides, 201).await {
            assert_eq!(summary(&report), expected);
            assert!(report.why_unfit().unwrap_or_default().contains(why), "{report}");
            assert!(report.why_unfit().is_some() || report.key().unwrap().expose().len() == 16);
        }
    }
}

#[tokio::test(start_paused = true)]
async fn any_reported_key_parses_back() {
    let mock = Mock::new(&Engine::default(), |_, _| async { reply(500, &[]) });
    for given in ["order 17", "\"order 17\"", &"k".repeat(300)] {
        let report = mock.report(request("POST").header("idempotency-key", given)).await;
        assert_eq!(report.key().unwrap().expose(), given);
        assert_eq!(given.parse::<Key>().as_ref().ok(), report.key());
    }
}

#[tokio::test(start_paused = true)]
async fn a_second_policy_adds_to_an_upstreams_and_replaces_an_endpoints() {
    let (twice, other) = (|| Policy::new().max_attempts(2), || Policy::new().cap(Duration::ZERO));
    for (engine, attempts) in [
        (engine(|upstream, orders| upstream.policy(twice()).policy(other()).endpoint(orders)), 2),
        (engine(|upstream, orders| upstream.endpoint(orders.policy(twice()).policy(other()))), 4),
    ] {
        for report in reports(&engine, Overrides::new(), 503).await {
            assert_eq!(report.attempts().len(), attempts);
        }
    }
}
