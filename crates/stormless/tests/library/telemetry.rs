//! Spans and metrics, as a library user's own subscriber and recorder get them.

use std::io;

use http::Method;
use metrics_exporter_prometheus::PrometheusBuilder;
use stormless::{Config, Endpoint, Engine, Safety, Signal, Upstream};

use crate::{
    log,
    mock::{Mock, reply, request},
};

fn orders() -> Config {
    Config::new().upstream(
        Upstream::new("orders", "https://orders.example/v1")
            .endpoint(Endpoint::new(Method::GET, "/orders/{id}")),
    )
}

fn closed_spans() -> Vec<String> {
    let spans = |line: &str| {
        Some(
            line.split_once("HTTP request{")?
                .1
                .split_once("}: stormless::http: close")?
                .0
                .to_owned(),
        )
    };
    log::text().lines().filter_map(spans).collect()
}

#[tokio::test(start_paused = true)]
async fn each_attempt_has_a_span_with_opentelemetrys_fields() {
    let mock = Mock::new(&Engine::new(orders()).unwrap(), |n, _| async move {
        if n == 0 {
            Err(io::Error::other("lost").into())
        } else {
            reply(if n == 1 { 503 } else { 200 }, &[])
        }
    });
    log::text();
    mock.report(request("GET").uri("https://ann:pw@orders.example/v1/orders/17?sig=1")).await;
    let common = r#"otel.name=GET /v1/orders/{id} otel.kind="client" http.request.method="GET""#;
    let place = r#"server.address="orders.example" server.port=443 url.full=https://orders.example/v1/orders/17 url.template="/v1/orders/{id}""#;
    let answered =
        |status| format!(r#"http.response.status_code={status} network.protocol.version="1.1""#);
    assert_eq!(
        closed_spans(),
        [
            format!(r#"{common} {place} error.type="other" otel.status_code="ERROR""#),
            format!(
                r#"{common} http.request.resend_count=1 {place} {} error.type="503" otel.status_code="ERROR""#,
                answered(503)
            ),
            format!("{common} http.request.resend_count=2 {place} {}", answered(200)),
        ]
    );

    mock.report(request("PURGE").uri("http://cache.example:81/a")).await;
    let start = r#"otel.name=HTTP otel.kind="client" http.request.method="_OTHER" http.request.method_original="PURGE""#;
    assert!(closed_spans()[0].starts_with(start));
}

#[test]
fn the_library_records_through_the_facade_unless_told_not_to() {
    log::start();
    for is_on in [true, false] {
        let recorder = PrometheusBuilder::new().build_recorder();
        metrics::with_local_recorder(&recorder, || {
            let engine = Engine::builder(orders()).metrics(is_on).build().unwrap();
            for upstream in ["orders", "one", "another"] {
                engine
                    .operation(upstream, Safety::Read)
                    .run_blocking(|_| Ok::<_, ()>(()), |_, _| Signal::success())
                    .unwrap();
            }
        });
        let text = recorder.handle().render();
        for line in [
            r#"stormless_calls_total{upstream="orders",endpoint="unlisted",outcome="answered",stop="none"} 1"#,
            r#"stormless_attempts_total{upstream="unlisted",endpoint="unlisted",signal="success"} 2"#,
            r#"stormless_budget_tokens{upstream="orders"} 50"#,
        ] {
            assert_eq!(text.contains(line), is_on, "{text}");
        }
    }
}
