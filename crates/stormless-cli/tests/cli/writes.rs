//! No write is duplicated, and none that may have happened is reported as failed.

use std::time::{Instant, SystemTime};

use stormless_core::http::date;
use stormless_faults::{Server, Step};

use crate::support::{Proxy, Sandbox, closed, contract, keyed, lines_of, ms, send, server, until};

#[tokio::test]
async fn a_post_that_may_have_arrived_is_sent_once_and_is_unknown() {
    for (step, status) in [
        (Step::close(), 502),
        (Step::reset(), 502),
        (Step::stall(), 504),
        (Step::raw("not http\r\n\r\n"), 502),
        (Step::status(201).body("{\"id\":").then_cut(), 502),
        (Step::status(429), 429),
        (Step::status(500), 500),
        (Step::status(502), 502),
        (Step::status(503).header("retry-after", "1"), 503),
        (Step::status(504), 504),
    ] {
        let server = server([step.clone()]);
        let ran = send(&["--attempt-timeout", "1s", "-d", "a=1", &server.url("/orders")]).await;
        assert_eq!(ran.summary(), "exit 3 unknown unknown-result x1", "{step:?}");
        assert!(ran.stderr.contains("the write may have happened"), "{}", ran.stderr);

        let answer = Proxy::to(&server, &["--attempt-timeout", "1s"]).await.post("/orders").await;
        assert_eq!(answer.summary(), format!("{status} unknown unknown-result x1"), "{step:?}");
        assert_eq!(answer.header("x-should-retry"), Some("false"));
        assert_eq!(server.request_count(), 2, "{step:?}");
    }
}

#[tokio::test]
async fn rejections_are_sent_once() {
    for status in [400, 401, 403] {
        let server = server([Step::status(status).header("retry-after", "1").body("no")]);
        for flags in [&[][..], &["-d", "a=1"], &["-d", "a=1", "--idempotency-key", "auto"]] {
            let ran = send(&[flags, &[&server.url("/")]].concat()).await;
            assert_eq!((ran.summary().as_str(), ran.text()), ("exit 1 answered - x1", "no"));
        }
        assert_eq!(
            Proxy::to(&server, &[]).await.get("/").await.summary(),
            format!("{status} - - x-")
        );
        assert_eq!(server.request_count(), 4);
    }
}

#[tokio::test]
async fn a_keyed_post_whose_answer_is_lost_is_sent_again_with_the_same_key_and_bytes() {
    let server = server([Step::close(), Step::status(201).body("made")]);
    let ran =
        send(&["--json", "{\"sku\": 1}\n", "--idempotency-key", "auto", &server.url("/orders")])
            .await;
    assert_eq!((ran.summary().as_str(), ran.text()), ("exit 0 answered - x2", "made"));

    let requests = server.requests();
    let key = ran.report["key"].as_str().unwrap();
    assert_eq!(lines_of(&requests, "idempotency-key"), [[key], [key]]);
    assert!(requests.iter().all(|request| request.body() == b"{\"sku\": 1}\n"));
    let id = ran.report["correlation_id"].as_str().unwrap();
    assert_eq!(lines_of(&requests, "x-request-id"), [[id], [id]]);
    assert_ne!(
        requests[0].header("stormless-attempt-id").unwrap(),
        requests[1].header("stormless-attempt-id").unwrap()
    );
}

#[tokio::test]
async fn a_key_that_no_contract_vouches_for_permits_nothing() {
    let server = server([Step::close()]);
    let ran = send(&[
        "-d",
        "a=1",
        "-H",
        "Idempotency-Key: k1",
        "-H",
        "X-Request-Id: r1",
        &server.url("/"),
    ])
    .await;
    assert_eq!(ran.summary(), "exit 3 unknown unknown-result x1");
    assert_eq!(ran.report["key"], "k1");
}

#[tokio::test]
async fn a_plain_post_to_a_port_that_opens_late_is_delivered_once() {
    let (server, sandbox) = (closed(), Sandbox::new());
    let running = sandbox.start_send(&["--max-attempts", "30", "-d", "a=1", &server.url("/")]);
    running.until_logged("attempt 1 failed: could not connect").await;
    server.open().unwrap();
    assert_eq!(running.end().await.code, 0);
    assert_eq!((server.request_count(), server.requests()[0].body()), (1, &b"a=1"[..]));

    let server = closed();
    let proxy = Proxy::to(&server, &["--max-attempts", "30"]).await;
    let (answer, ()) = tokio::join!(proxy.post("/"), async {
        proxy.process.until_logged("attempt 1 failed").await;
        server.open().unwrap();
    });
    assert_eq!((answer.status, answer.header("stormless-outcome")), (201, Some("answered")));
    assert_eq!((server.request_count(), server.requests()[0].body()), (1, &b"{\"sku\":1}"[..]));
}

#[tokio::test]
async fn a_post_to_a_port_that_never_opens_has_failed_with_proof() {
    let server = closed();
    assert_eq!(
        send(&["-d", "a=1", &server.url("/")]).await.summary(),
        "exit 1 failed max-attempts x4"
    );

    let proxy = Proxy::to(&server, &[]).await;
    let answer =
        proxy.call(proxy.request("POST", "/").header("stormless-attempt-id", "a7"), "x").await;
    assert_eq!(answer.summary(), "502 failed max-attempts x4");
    assert_eq!(answer.header("stormless-not-applied"), Some("a7"));
    assert_eq!(answer.header("content-type"), Some("application/problem+json"));
    let problem: serde_json::Value = serde_json::from_slice(&answer.body).unwrap();
    assert_eq!(
        (&problem["type"], &problem["status"]),
        (&"urn:stormless:upstream-failed".into(), &502.into())
    );
}

/// An HTTP/2 GOAWAY frame with no error.
fn go_away(last_stream: u8) -> Step {
    Step::raw(vec![0, 0, 8, 7, 0, 0, 0, 0, 0, 0, 0, 0, last_stream, 0, 0, 0, 0]).after(ms(100))
}

#[tokio::test]
async fn http2_proves_that_a_post_was_not_processed_only_by_refusing_its_stream() {
    for (step, expected) in [
        (Step::refuse_stream(), "exit 0 answered - x2"),
        (go_away(0), "exit 0 answered - x2"),
        (go_away(1), "exit 3 unknown unknown-result x1"),
        (Step::close(), "exit 3 unknown unknown-result x1"),
    ] {
        let server = server([step.clone(), Step::status(201)]);
        let ran = send(&["--protocol", "http2", "-d", "a=1", &server.url("/")]).await;
        assert_eq!(ran.summary(), expected, "{step:?}: {}", ran.stderr);
        assert!(server.requests().iter().all(|request| request.body() == b"a=1"));
    }
}

#[tokio::test]
async fn a_refused_stream_is_never_passed_on_as_the_proxys_own() {
    let server = server([Step::close(), Step::refuse_stream()]);
    let proxy = Proxy::to(&server, &["--protocol", "http2"]).await.over_http2();
    assert_eq!(
        proxy.call(proxy.request("PUT", "/"), "x").await.summary(),
        "502 unknown max-attempts x4"
    );
}

#[tokio::test]
async fn pooled_connections_that_close_as_they_are_reused_cost_one_attempt() {
    for (method, path, expected) in [
        ("GET", "/orders", "200 answered - x2"),
        ("POST", "/orders", "200 answered - x2"),
        ("POST", "/plain", "502 unknown unknown-result x1"),
    ] {
        let mut used = Vec::new();
        let server = Server::builder().start_with(move |request| {
            let is_reused = used.contains(&request.connection());
            used.push(request.connection());
            if is_reused { Step::close() } else { Step::status(200).after(ms(200)) }
        });
        let server = server.unwrap();
        let proxy = Proxy::with_config(&keyed(&server), &[]).await;
        let warm = || proxy.get("/");
        tokio::join!(warm(), warm(), warm(), warm(), warm());
        assert_eq!(
            proxy.call(proxy.request(method, path), "").await.summary(),
            expected,
            "{method} {path}"
        );
    }
}

#[tokio::test]
async fn a_write_avoids_a_connection_that_has_been_idle_for_a_second() {
    let server = server([]);
    let proxy = Proxy::to(&server, &["--threads", "1"]).await;
    proxy.get("/").await;
    tokio::time::sleep(ms(1100)).await;
    proxy.get("/").await;
    assert_eq!(server.connection_count(), 1);
    tokio::time::sleep(ms(1100)).await;
    proxy.post("/").await;
    assert_eq!(server.connection_count(), 2);
    until("the old one has made way", || server.open_connections() == 1).await;
}

#[tokio::test]
async fn a_lost_put_stays_unknown_whatever_the_retry_meets() {
    for status in [409, 412] {
        let server = server([Step::close(), Step::status(status).body("stale")]);
        let ran =
            send(&["-X", "PUT", "-H", "If-Match: \"1\"", "-d", "a=1", &server.url("/")]).await;
        assert_eq!(
            (ran.summary().as_str(), ran.text()),
            ("exit 3 unknown not-transient x2", "stale")
        );
        assert_eq!(ran.report["status"], status);
    }

    let (server, sandbox) =
        (server([Step::status(503).header("retry-after", "1").body("busy")]), Sandbox::new());
    let running = sandbox.start_send(&["-X", "PUT", "-d", "a=1", &server.url("/")]);
    running.until_logged("attempt 1 failed").await;
    tokio::time::sleep(ms(150)).await;
    drop(server);
    let ran = running.end().await;
    assert_eq!((ran.summary().as_str(), ran.text()), ("exit 3 unknown max-attempts x4", "busy"));
}

#[tokio::test]
async fn an_answer_from_before_an_attempt_that_may_have_been_the_write_is_not_handed_back() {
    for (lines, expected) in [
        ("not_applied = [429]", "502 unknown unknown-result x2"),
        ("safety = 'key'", "502 unknown max-attempts x4"),
    ] {
        let server = server([Step::status(429), Step::close()]);
        let proxy = Proxy::with_config(&contract(&server, "POST", "/orders", lines), &[]).await;
        assert_eq!(proxy.post("/orders").await.summary(), expected);
    }
}

#[tokio::test]
async fn the_callers_key_is_sent_once_on_every_attempt() {
    let server = server([Step::status(503), Step::status(503), Step::status(201)]);
    let proxy = Proxy::with_config(&keyed(&server), &[]).await;
    let mut raw = proxy
        .raw("POST /orders HTTP/1.1\r\nIDEMPOTENCY-key: mine\r\nidempotency-KEY: mine\r\n\r\n")
        .await;
    assert!(raw.read_through("\r\n\r\n").await.starts_with("HTTP/1.1 201"));
    assert_eq!(lines_of(&server.requests(), "idempotency-key"), [["mine"]; 3]);
}

#[tokio::test]
async fn each_call_gets_a_key_of_its_own_and_is_told_it() {
    let server = server([]);
    let proxy = Proxy::with_config(&keyed(&server), &[]).await;
    let mut told = Vec::new();
    for _ in 0..50 {
        told.push(vec![proxy.post("/orders").await.header("idempotency-key").unwrap().to_owned()]);
    }
    assert_eq!(told, lines_of(&server.requests(), "idempotency-key"));
    told.sort();
    told.dedup();
    assert_eq!(told.len(), 50);
}

#[tokio::test]
async fn two_different_keys_protect_nothing() {
    let server = server([Step::status(503)]);
    let proxy = Proxy::with_config(&keyed(&server), &[]).await;
    let request = proxy
        .request("POST", "/orders")
        .header("idempotency-key", "a")
        .header("idempotency-key", "b");
    assert_eq!(proxy.call(request, "x").await.summary(), "503 unknown unknown-result x1");
}

#[tokio::test]
async fn a_keyed_retry_that_meets_its_first_attempt_waits_for_the_stored_answer() {
    let mut first = None;
    let server =
        Server::builder().start_with(move |request| match first.get_or_insert(request.at()) {
            began if *began == request.at() => Step::status(201).after(ms(2000)),
            began if began.elapsed() < ms(2000) => Step::status(409).header("retry-after", "1"),
            _ => Step::status(201).header("idempotent-replayed", "true").body("stored"),
        });
    let server = server.unwrap();
    let ran = send(&[
        "--attempt-timeout",
        "700ms",
        "--idempotency-key",
        "k",
        "-d",
        "a=1",
        &server.url("/"),
    ])
    .await;
    assert_eq!((ran.code, ran.text()), (0, "stored"), "{}", ran.stderr);
    assert_eq!(ran.report["attempts"][1]["status"], 409);
}

#[tokio::test]
async fn a_conflict_on_the_first_attempt_is_final() {
    let server = server([Step::status(409)]);
    assert_eq!(
        send(&["--idempotency-key", "k", "-d", "a=1", &server.url("/")]).await.summary(),
        "exit 1 answered - x1"
    );
}

#[tokio::test]
async fn a_wait_that_outlasts_the_key_ends_the_call() {
    let server = server([Step::status(503).header("retry-after", "3")]);
    let config = contract(
        &server,
        "POST",
        "/orders",
        "safety = 'key'\nkey = { header = 'Pay-Id', retention = '2s' }",
    );
    let ran = Sandbox::with_config(&config).send(&["-d", "a=1", &server.url("/orders")]).await;
    assert_eq!(ran.summary(), "exit 3 unknown key-expired x1");
    assert_eq!(lines_of(&server.requests(), "pay-id"), [[ran.report["key"].as_str().unwrap()]]);
}

#[tokio::test]
async fn safety_is_decided_on_the_key_that_is_really_sent() {
    let server = server([Step::status(503), Step::status(201), Step::status(503)]);
    let proxy = Proxy::with_config(&keyed(&server), &[]).await;
    let request = proxy
        .request("POST", "/orders")
        .header("idempotency-key", "hop")
        .header("connection", "Idempotency-Key");
    let answer = proxy.call(request, "x").await;
    let made = answer.header("idempotency-key").unwrap();
    assert_ne!(made, "hop");
    assert_eq!(lines_of(&server.requests(), "idempotency-key"), [[made], [made]]);

    let flags = [
        "--idempotency-key",
        "k",
        "-H",
        "Connection: idempotency-key",
        "-d",
        "a=1",
        &server.url("/"),
    ];
    assert_eq!(send(&flags).await.summary(), "exit 3 unknown unknown-result x1");
}

#[tokio::test]
async fn proof_that_a_service_relays_from_an_inner_call_is_no_proof() {
    let dead = closed();
    let inner = Proxy::to(&dead, &[]).await;
    let failure =
        inner.call(inner.request("POST", "/").header("stormless-attempt-id", "inner"), "x").await;
    assert!(failure.headers.contains_key("stormless-not-applied"));

    // The service has committed, and passes that failure on. Dropping the advice not to retry
    // leaves only the proof to decide.
    for dropped in ["", "x-should-retry"] {
        let headers = failure.headers.iter().filter(|(name, _)| name.as_str() != dropped);
        let relayed = headers.fold(Step::status(failure.status), |step, (name, value)| {
            step.header(name.as_str(), value)
        });
        let service = server([relayed.body(failure.body.clone())]);
        let outer = Proxy::to(&service, &[]).await;
        let answer = outer
            .call(outer.request("POST", "/").header("stormless-attempt-id", "inner"), "x")
            .await;
        assert_eq!(
            (answer.summary().as_str(), service.request_count()),
            ("502 unknown unknown-result x1", 1)
        );
        assert_eq!(answer.header("stormless-not-applied"), None);
    }
}

#[tokio::test]
async fn proof_for_this_attempt_lets_a_plain_post_be_retried() {
    let mut is_first = true;
    let server = Server::builder().start_with(move |request| match std::mem::take(&mut is_first) {
        true => Step::status(503)
            .header("stormless-not-applied", request.header("stormless-attempt-id").unwrap()),
        false => Step::status(201),
    });
    let server = server.unwrap();
    assert_eq!(send(&["-d", "a=1", &server.url("/")]).await.summary(), "exit 0 answered - x2");
}

#[tokio::test]
async fn a_read_that_arrived_gives_no_proof_to_a_caller_who_holds_it_to_be_a_write() {
    let server = server([Step::status(500)]);
    let proxy = Proxy::to(&server, &[]).await;
    assert_eq!(
        send(&["--safety", "never", &proxy.url("/")]).await.summary(),
        "exit 3 unknown unknown-result x1"
    );
}

#[tokio::test]
async fn a_write_that_is_taken_up_stays_unknown_until_it_is_answered() {
    let lost = server([Step::close()]);
    let first = send(&["--idempotency-key", "auto", "-d", "a=1", &lost.url("/orders")]).await;
    assert_eq!(first.summary(), "exit 3 unknown max-attempts x4");
    let (key, time) =
        (first.report["key"].as_str().unwrap(), first.report["first_sent"].as_str().unwrap());
    assert!(first.stderr.contains(&format!("--first-sent {time}")), "{}", first.stderr);

    let server = closed();
    let flags =
        ["--idempotency-key", key, "--first-sent", time, "-d", "a=1", &server.url("/orders")];
    let again = send(&flags).await;
    assert_eq!(
        (again.summary().as_str(), &again.report["first_sent"]),
        ("exit 3 unknown max-attempts x4", &time.into())
    );

    let proxy = Proxy::with_config(&keyed(&server), &[]).await;
    let request = || {
        proxy
            .request("POST", "/orders")
            .header("stormless-first-sent", time)
            .header("stormless-attempt-id", "a")
    };
    let answer = proxy.call(request().header("idempotency-key", key), "a=1").await;
    assert_eq!(answer.summary(), "502 unknown max-attempts x4");
    assert_eq!(
        (answer.header("stormless-first-sent"), answer.header("stormless-not-applied")),
        (Some(time), None)
    );

    server.open().unwrap();
    assert_eq!(proxy.call(request(), "a=1").await.summary(), "503 unknown unknown-result x0");
    assert_eq!(send(&flags).await.summary(), "exit 0 answered - x1");
    assert_eq!(lines_of(&server.requests(), "idempotency-key"), [[key]]);
}

#[tokio::test]
async fn retention_counts_from_the_first_send() {
    let server = server([]);
    let hour_ago = date::format(SystemTime::now() - ms(3_600_000));
    let flags =
        ["--idempotency-key", "k", "--first-sent", &hour_ago, "-d", "a=1", &server.url("/")];
    assert_eq!(send(&flags).await.summary(), "exit 3 unknown key-expired x0");
    assert_eq!(
        send(&[&flags[..], &["--key-retention", "2h"]].concat()).await.summary(),
        "exit 0 answered - x1"
    );
}

#[tokio::test]
async fn the_deadline_ends_the_loop_and_no_attempt_outlives_it() {
    let server = server([Step::stall()]);
    let flags = [
        "--deadline",
        "2s",
        "--attempt-timeout",
        "700ms",
        "--max-attempts",
        "100",
        "--cap",
        "10ms",
    ];
    let proxy = Proxy::to(&server, &flags).await;
    let started = Instant::now();
    let answer = proxy.get("/").await;
    assert_eq!((answer.status, answer.header("stormless-stop")), (504, Some("deadline-exhausted")));
    assert!((ms(1900)..ms(6000)).contains(&started.elapsed()));
    until("every attempt has lost its connection", || server.open_connections() == 0).await;
    let limits = server
        .requests()
        .into_iter()
        .map(|request| request.header("stormless-timeout-ms").unwrap().parse().unwrap());
    let limits: Vec<u64> = limits.collect();
    assert!(
        limits.len() >= 2
            && limits.iter().all(|limit| *limit <= 700)
            && limits.iter().sum::<u64>() <= 2000,
        "{limits:?}"
    );

    let ran = send(&["--deadline", "500ms", &server.url("/")]).await;
    assert_eq!(ran.summary(), "exit 1 failed deadline-exhausted x1");
    assert!(ran.took < ms(5000));
}

#[tokio::test]
async fn a_get_with_side_effects_and_an_unchecked_status_check_are_not_repeated() {
    let server = server([Step::status(503)]);
    for (method, lines) in [("GET", "safety = 'never'"), ("POST", "safety = 'status-check'")] {
        let config =
            contract(&server, method, "/pay/{id}", &format!("{lines}\non_unknown = 'ask finance'"));
        let ran = Sandbox::with_config(&config).send(&["-X", method, &server.url("/pay/1")]).await;
        assert_eq!(ran.summary(), "exit 3 unknown unknown-result x1");
        assert!(
            ran.stderr.contains("using stormless.toml") && ran.stderr.contains("ask finance"),
            "{}",
            ran.stderr
        );
    }
}
