//! The admin port, and reloading.

use std::{collections::BTreeSet, sync::Arc};

use rustix::process::Signal;
use stormless_faults::{Server, Step};

use crate::{
    storms::crowd,
    support::{Proxy, Sandbox, contract, keyed, ms, server, until},
};

const TOKENS: &str = r#"stormless_budget_tokens{upstream="orders"}"#;

#[tokio::test]
async fn metrics_count_calls_attempts_pauses_and_tokens() {
    let throttled = Step::status(429).header("retry-after", "0.05");
    let server = server([Step::close(), throttled, Step::status(201), Step::status(503)]);
    let proxy = Proxy::with_config(&keyed(&server), &["--admin", "0"]).await;
    let unknown = r#"stormless_unknown_total{upstream="orders"}"#;
    assert_eq!((proxy.metric(TOKENS).await, proxy.metric(unknown).await), (Some(50.0), Some(0.0)));
    proxy.post("/orders").await;
    proxy.post("/refunds").await;

    let (listed, unlisted) = (
        r#"upstream="orders",endpoint="POST /orders""#,
        r#"upstream="orders",endpoint="unlisted""#,
    );
    for (series, value) in [
        (format!(r#"stormless_calls_total{{{listed},outcome="answered",stop="none"}}"#), 1.0),
        (
            format!(
                r#"stormless_calls_total{{{unlisted},outcome="unknown",stop="unknown-result"}}"#
            ),
            1.0,
        ),
        (format!(r#"stormless_attempts_total{{{listed},signal="connection-lost"}}"#), 1.0),
        (format!(r#"stormless_attempts_total{{{listed},signal="201"}}"#), 1.0),
        (format!(r#"stormless_pause_seconds_count{{{listed},cause="backoff"}}"#), 1.0),
        (format!(r#"stormless_pause_seconds_count{{{listed},cause="hint"}}"#), 1.0),
        (format!(r#"stormless_call_duration_seconds_bucket{{{listed},le="0.025"}}"#), 0.0),
        (format!(r#"stormless_call_duration_seconds_bucket{{{listed},le="30"}}"#), 1.0),
        (unknown.into(), 1.0),
        (TOKENS.into(), 49.1),
    ] {
        assert_eq!(proxy.metric(&series).await, Some(value), "{series}");
    }
    assert!(proxy.admin("/metrics").await.1.contains("# HELP stormless_calls_total"));
}

#[tokio::test]
async fn nothing_that_a_caller_or_a_server_makes_up_becomes_a_label() {
    let mut status = 699;
    let server = Server::builder().start_with(move |_| {
        status += 1;
        Step::status(status)
    });
    let server = server.unwrap();
    let proxy =
        Proxy::with_config(&contract(&server, "GET", "/orders/{id}", ""), &["--admin", "0"]).await;
    let mut series = Vec::new();
    for round in 0..2 {
        for call in 0..20 {
            let secret = format!("hunter2-{round}-{call}");
            proxy.get(&format!("/orders/{secret}?token={secret}")).await;
            proxy
                .call(
                    proxy.request(&secret, &format!("/{secret}")).header("authorization", &secret),
                    secret,
                )
                .await;
        }
        let text = proxy.admin("/metrics").await.1;
        assert!(!text.contains("hunter2"), "{text}");
        series.push(
            text.lines()
                .filter_map(|line| Some(line.rsplit_once(' ')?.0.to_owned()))
                .collect::<BTreeSet<_>>(),
        );
    }
    assert_eq!(series[0], series[1]);
}

#[tokio::test]
async fn healthz_is_ok_until_the_drain_begins() {
    let server = server([Step::stall()]);
    let proxy = Proxy::to(&server, &["--admin", "0"]).await;
    assert_eq!(
        (proxy.admin("/healthz").await, proxy.admin("/").await.0),
        ((200, "ok\n".into()), 404)
    );
    let _running = proxy.raw("GET / HTTP/1.1\r\n\r\n").await;
    until("the call is running", || server.request_count() == 1).await;
    proxy.process.signal(Signal::TERM);
    proxy.process.until_logged("draining").await;
    assert_eq!(proxy.admin("/healthz").await, (503, "draining\n".into()));
}

#[tokio::test]
async fn a_reload_applies_to_new_calls_on_old_connections_and_lets_running_ones_finish() {
    let old = server([
        Step::status(200),
        Step::status(503).header("retry-after", "1"),
        Step::status(200).body("old"),
    ]);
    let new = server([Step::status(503), Step::status(201).body("new")]);
    let proxy = Proxy::with_config(&contract(&old, "GET", "/", ""), &[]).await;
    let mut kept = proxy.raw("GET / HTTP/1.1\r\n\r\n").await;
    kept.read_through("\r\n\r\n").await;

    let (running, ()) = tokio::join!(proxy.get("/"), async {
        proxy.process.until_logged("retrying").await;
        proxy.reload(&keyed(&new), "reloaded").await;
        kept.write("POST /orders HTTP/1.1\r\n\r\n").await;
        assert!(kept.read_through("\r\n\r\nnew").await.contains("stormless-attempts: 2"));
    });
    assert_eq!((running.summary().as_str(), &running.body[..]), ("200 answered - x2", &b"old"[..]));
}

#[tokio::test]
async fn reloads_under_load_drop_no_call() {
    let server = server([Step::status(200).after(ms(2))]);
    let proxy = Arc::new(Proxy::with_config(&keyed(&server), &[]).await);
    let (answers, ()) = tokio::join!(crowd(&proxy, 2000, 10), async {
        for round in 1..=10 {
            until("more calls have passed", || server.request_count() >= round * 100).await;
            proxy.reload(&keyed(&server), "reloaded").await;
        }
    });
    assert!(answers.len() == 2000 && answers.iter().all(|answer| answer.summary() == "200 - - x-"));
}

#[tokio::test]
async fn a_bad_file_leaves_the_old_one_in_force() {
    let (server, other) = (server([Step::status(503)]), server([]));
    let proxy = Proxy::with_config(&keyed(&server), &["--admin", "0", "--cap", "1ms"]).await;
    let moved = keyed(&other);
    for (config, words) in [
        (format!("{moved}deadlin = 5"), "stormless.toml:9:1"),
        (
            format!("{moved}[[upstream]]\nurl = 'http://127.0.0.1:1'\nlisten = '{}'", other.addr()),
            "cannot listen on",
        ),
        (moved.replace("listen = 0", "listen = 0\nca_file = 'missing.pem'"), "missing.pem"),
        (String::new(), "nothing to serve"),
    ] {
        proxy.reload(&config, words).await;
        assert_eq!(proxy.post("/orders").await.summary(), "503 unknown max-attempts x4");
    }
    assert_eq!(
        proxy.metric(r#"stormless_config_reloads_total{result="refused"}"#).await,
        Some(4.0)
    );
    assert_eq!(other.connection_count(), 0);
}

#[tokio::test]
async fn a_file_that_has_vanished_does_not_take_its_contracts_with_it() {
    let server = server([Step::status(503)]);
    let sandbox = Sandbox::with_config(&contract(&server, "GET", "/pay", "safety = 'never'"));
    let file = sandbox.path("stormless.toml");
    let proxy = Proxy::start(sandbox, &["--upstream", &server.url("")]).await;
    std::fs::remove_file(file).unwrap();
    proxy.process.signal(Signal::HUP);
    proxy.process.until_logged("stays in force").await;
    assert_eq!(proxy.get("/pay").await.summary(), "503 unknown unknown-result x1");
}

#[tokio::test]
async fn a_reload_keeps_the_budget_and_the_pauses() {
    let server = server([Step::status(503), Step::status(429).header("retry-after", "50")]);
    let proxy = Proxy::with_config(&keyed(&server), &["--admin", "0"]).await;
    proxy.post("/orders").await;
    proxy.reload(&format!("{}policy = {{ max_attempts = 2 }}", keyed(&server)), "reloaded").await;
    assert_eq!(proxy.metric(TOKENS).await, Some(49.0));
    assert_eq!(proxy.post("/orders").await.summary(), "503 failed deadline-exhausted x0");
}

#[tokio::test]
async fn a_reload_opens_new_ports_and_drains_the_ones_that_are_gone() {
    let (old, new) = (server([Step::status(200).after(ms(1000))]), server([Step::status(204)]));
    let mut proxy = Proxy::with_config(&keyed(&old), &[]).await;
    let (running, ()) = tokio::join!(proxy.get("/"), async {
        until("the call is running", || old.request_count() == 1).await;
        proxy.reload(&keyed(&new).replace("'orders'", "'billing'"), "reloaded").await;
    });
    assert_eq!(running.status, 200);
    until("the old port is closed", || std::net::TcpStream::connect(proxy.addr).is_err()).await;
    proxy.addr = proxy.addresses()[1];
    assert_eq!(proxy.get("/").await.status, 204);
}

#[tokio::test]
async fn a_gauge_goes_away_with_what_it_measured() {
    let server = server([]);
    let proxy = Proxy::with_config(&keyed(&server), &["--admin", "0"]).await;
    tokio::time::sleep(ms(1500)).await;
    assert_eq!(proxy.metric(TOKENS).await, Some(50.0));
    proxy
        .reload(&keyed(&server).replace("listen = 0", "listen = 0\nbudget = false"), "reloaded")
        .await;
    proxy.metric(TOKENS).await;
    tokio::time::sleep(ms(1500)).await;
    assert_eq!(proxy.metric(TOKENS).await, None);
}

#[tokio::test]
async fn a_reload_does_not_cut_an_upload_that_was_answered_early() {
    let server = server([Step::status(202).before_body().after(ms(700))]);
    let proxy = Proxy::with_config(&keyed(&server), &[]).await;
    let mut raw =
        proxy.raw("POST /a HTTP/1.1\r\ntransfer-encoding: chunked\r\n\r\n1\r\na\r\n").await;
    until("the call is running", || server.request_count() == 1).await;
    proxy.reload(&keyed(&server), "reloaded").await;
    raw.read_through("\r\n\r\n").await;
    tokio::time::sleep(ms(100)).await;
    raw.write("1\r\nb\r\n0\r\n\r\n").await;
    until("the upload has arrived", || server.requests()[0].body() == b"ab").await;
}
