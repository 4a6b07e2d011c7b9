//! The wait that a server asks for is a floor.

use std::time::{SystemTime, UNIX_EPOCH};

use rustix::process::Signal;
use stormless_faults::{Server, Step};

use crate::support::{Proxy, Sandbox, ms, send, server, until};

fn throttled(headers: &[(&str, &str)]) -> Server {
    let step =
        headers.iter().fold(Step::status(429), |step, (name, value)| step.header(name, value));
    server([step, Step::status(200)])
}

/// The wait that `send` reads from these headers, which is too long for it to sleep.
async fn wait_read_from(headers: &[(&str, &str)]) -> u64 {
    let server = throttled(headers);
    let ran =
        Sandbox::new().env("TZ", "NZST-12").send(&["--deadline", "1900ms", &server.url("/")]).await;
    assert_eq!(ran.summary(), "exit 1 failed deadline-exhausted x1", "{headers:?}");
    ran.report["retry_after_ms"].as_u64().unwrap()
}

#[tokio::test]
async fn a_429_waits_out_retry_after() {
    for (value, floor) in [("1", 1000), ("0.503", 503)] {
        let gap = |server: Server| server.requests()[1].at() - server.requests()[0].at();
        let server = throttled(&[("retry-after", value)]);
        assert_eq!(send(&[&server.url("/")]).await.summary(), "exit 0 answered - x2");
        assert!(gap(server) >= ms(floor));

        let server = throttled(&[("retry-after", value)]);
        assert_eq!(Proxy::to(&server, &[]).await.get("/").await.summary(), "200 answered - x2");
        assert!(gap(server) >= ms(floor));
    }
}

#[tokio::test]
async fn units_lists_and_other_headers_are_read_as_meant() {
    for (headers, millis) in [
        (&[("retry-after", "2s")][..], 2000),
        (&[("retry-after", "1m0s")], 60_000),
        (&[("retry-after", "0,2")], 2000),
        (&[("retry-after", "7"), ("retry-after", "1")], 7000),
        (&[("retry-after-ms", "2500")], 2500),
        (&[("ratelimit", "default;a=0;w=30")], 30_000),
    ] {
        assert_eq!(wait_read_from(headers).await, millis);
    }
}

#[tokio::test]
async fn an_epoch_time_is_that_instant() {
    let then = SystemTime::now().duration_since(UNIX_EPOCH).unwrap().as_secs() + 100;
    for value in [then, then * 1000] {
        assert!(
            (80_000..=101_000)
                .contains(&wait_read_from(&[("retry-after", &value.to_string())]).await)
        );
    }
}

#[tokio::test]
async fn a_date_counts_from_the_servers_clock_in_any_form_and_zone() {
    for value in [
        "Sun, 06 Nov 1994 08:49:42 GMT",
        "Sunday, 06-Nov-94 08:49:42 GMT",
        "Sun Nov  6 08:49:42 1994",
    ] {
        assert_eq!(
            wait_read_from(&[("date", "Sun, 06 Nov 1994 08:49:37 GMT"), ("retry-after", value)])
                .await,
            5000
        );
    }
}

#[tokio::test]
async fn an_absurd_wait_stops_the_call_at_once() {
    for value in ["9999999999", &"9".repeat(40), "Fri, 31 Dec 9999 23:59:59 GMT"] {
        assert!(wait_read_from(&[("retry-after", value)]).await > 365 * 86_400_000);
    }
}

#[tokio::test]
async fn a_useless_wait_leaves_ordinary_growing_backoff() {
    for value in ["0", "-3", "", "NaN", "Sun, 06 Nov 1994 08:49:37 GMT"] {
        let server = server([Step::status(503).header("retry-after", value)]);
        let ran = send(&["--jitter", "none", "--base", "20ms", &server.url("/")]).await;
        assert_eq!(ran.summary(), "exit 1 failed max-attempts x4");
        assert_eq!([0, 1, 2].map(|attempt| ran.pause_ms(attempt)), [20, 40, 80], "{value}");
    }
}

#[tokio::test]
async fn extreme_policies_do_not_overflow() {
    for flags in [["--base", "0", "--cap", "99999d"], ["--base", "1ms", "--cap", "2ms"]] {
        let server = server([Step::status(503)]);
        let sandbox = Sandbox::with_config(&format!(
            "[[upstream]]\nurl = '{}'\nbudget = false",
            server.url("")
        ));
        let ran = sandbox
            .send(
                &[&flags[..], &["--max-attempts", "200", "--deadline", "99999d", &server.url("/")]]
                    .concat(),
            )
            .await;
        assert_eq!(ran.summary(), "exit 1 failed max-attempts x200");
        assert!((0..199).all(|attempt| ran.pause_ms(attempt) <= 2));
    }
}

#[tokio::test]
async fn a_caller_that_hangs_up_during_a_pause_ends_the_call() {
    let server = throttled(&[("retry-after", "1")]);
    let proxy = Proxy::to(&server, &[]).await;
    let raw = proxy.raw("GET / HTTP/1.1\r\n\r\n").await;
    proxy.process.until_logged("retrying in").await;
    drop(raw);
    tokio::time::sleep(ms(2000)).await;
    assert_eq!(server.request_count(), 1);
}

#[tokio::test]
async fn an_interrupted_send_ends_promptly_and_still_tells_the_truth() {
    for (flags, expected) in [
        (&[][..], "exit 1 failed - x1"),
        (&["-d", "a=1", "--idempotency-key", "auto"], "exit 3 unknown - x1"),
    ] {
        let (server, sandbox) = (throttled(&[("retry-after", "25")]), Sandbox::new());
        let running = sandbox.start_send(&[flags, &[&server.url("/")]].concat());
        until("it pauses", || running.stderr().contains("retrying in")).await;
        running.signal(Signal::INT);
        let ran = running.end().await;
        assert_eq!((ran.summary().as_str(), server.request_count()), (expected, 1));
        assert_eq!(ran.report["key"].as_str(), server.requests()[0].header("idempotency-key"));
    }
}

#[tokio::test]
async fn a_callers_timeout_shortens_the_deadline_and_never_lengthens_it() {
    let server = server([]);
    let proxy = Proxy::to(&server, &["--deadline", "20s"]).await;
    for (name, value, most) in [
        ("stormless-timeout-ms", "9000", 9000),
        ("grpc-timeout", "8S", 8000),
        ("x-envoy-expected-rq-timeout-ms", "7000", 7000),
        ("stormless-timeout-ms", "999999999999999", 20_000),
        ("stormless-timeout-ms", "soon", 20_000),
    ] {
        proxy.call(proxy.request("GET", "/").header(name, value), "").await;
        let told: u64 = server
            .requests()
            .pop()
            .unwrap()
            .header("stormless-timeout-ms")
            .unwrap()
            .parse()
            .unwrap();
        assert!((most - 1000..=most).contains(&told), "{name}: {told}");
    }
    let late =
        proxy.call(proxy.request("POST", "/").header("stormless-timeout-ms", "0"), "x").await;
    assert_eq!(
        (late.summary().as_str(), server.request_count()),
        ("504 failed deadline-exhausted x0", 5)
    );
}
