//! Nothing secret reaches a log or an error, at any level. Every secret here holds `hunter2`.

use stormless_faults::{Server, Step};

use crate::support::{Proxy, Sandbox, closed, contract, send, server};

/// `ann:hunter2` as Basic credentials.
const BASIC: &str = "YW5uOmh1bnRlcjI=";

const HEADERS: [(&str, &str); 5] = [
    ("cookie", "s=hunter2"),
    ("x-api-key", "hunter2"),
    ("idempotency-key", "key-hunter2"),
    ("x-request-id", "for-key-hunter2"),
    ("x-other", "hunter2"),
];

fn misbehaving() -> Server {
    let busy = Step::status(503)
        .header("set-cookie", "hunter2")
        .header("retry-after", "hunter2")
        .body("hunter2");
    server([
        busy,
        Step::raw("hunter2\r\n\r\n"),
        Step::status(200).body("hunter2").then_cut(),
        Step::reset(),
    ])
}

fn with_password(url: &str) -> String {
    url.replace("://", "://ann:hunter2@")
}

#[track_caller]
fn assert_clean(text: &str) {
    assert!(!text.contains("hunter2") && !text.contains(BASIC), "{text}");
}

#[tokio::test]
async fn send_logs_no_secret() {
    let headers = HEADERS.map(|(name, value)| format!("-H{name}: {value}"));
    for (level, format, protocol) in
        [("info", "text", "http1"), ("trace", "text", "http2"), ("trace", "json", "http1")]
    {
        for server in [misbehaving(), closed()] {
            // A path is logged only in the spans of the verbose levels.
            let url = with_password(&server.url(if level == "info" {
                "/hook/hunter2?hunter2"
            } else {
                "/hook?hunter2"
            }));
            let mut flags = vec![
                "--log-level",
                level,
                "--log-format",
                format,
                "--protocol",
                protocol,
                "--cap",
                "1ms",
            ];
            flags.extend(["--idempotency-key", "auto", "-d", "hunter2", &url]);
            flags.extend(headers.iter().map(String::as_str));
            let ran = Sandbox::new().env("RUST_LOG", "trace").send(&flags).await;
            assert!(ran.stderr.contains("attempt 4 failed"), "{}", ran.stderr);
            assert_clean(&ran.stderr);
            assert!(
                server
                    .requests()
                    .iter()
                    .all(|request| request.header("authorization")
                        == Some(&format!("Basic {BASIC}")))
            );
        }
    }
}

#[tokio::test]
async fn the_proxy_logs_each_failure_and_no_secret() {
    let server = misbehaving();
    let config = with_password(&contract(&server, "POST", "/hook/{id}", "safety = 'key'"));
    let proxy =
        Proxy::with_config(&config, &["--log-level", "trace", "--log-format", "json"]).await;
    let request = HEADERS
        .iter()
        .fold(proxy.request("POST", "/hook/17?token=hunter2"), |request, (name, value)| {
            request.header(*name, *value)
        });
    proxy.call(request, "hunter2").await;
    let unanswered = proxy
        .call(
            proxy.request("POST", "/hook/17?token=hunter2").header("x-request-id", "r-17"),
            "hunter2",
        )
        .await;
    let log = proxy.stop().await.stderr;

    assert_clean(&log);
    assert_clean(str::from_utf8(&unanswered.body).unwrap());
    assert!(!log.contains(unanswered.header("idempotency-key").unwrap()));
    assert_eq!(
        server.requests()[0].header("authorization"),
        Some(format!("Basic {BASIC}").as_str())
    );

    let events = log.lines().map(|line| serde_json::from_str::<serde_json::Value>(line).unwrap());
    let events: Vec<_> = events.filter(|event| event["correlation_id"] == "r-17").collect();
    assert_eq!(
        events.iter().map(|event| event["attempt"].as_u64().unwrap()).collect::<Vec<_>>(),
        [1, 2, 3, 4, 4]
    );
    for event in &events {
        assert_eq!(
            (&event["upstream"], &event["endpoint"]),
            (&"orders".into(), &"POST /hook/{id}".into())
        );
        assert!(event["signal"] == "connection-lost" && event["left_ms"].is_u64(), "{event}");
    }
    assert!(events[0]["pause_ms"].is_u64() && events[3]["pause_ms"].is_null());
    assert_eq!(
        [&events[4]["level"], &events[4]["outcome"], &events[4]["stop"]],
        ["ERROR", "unknown", "max-attempts"]
    );
}

#[tokio::test]
async fn a_made_key_is_shown_only_if_the_write_is_unknown_and_no_report_holds_it() {
    let server = server([Step::status(500)]);
    let flags = ["--idempotency-key", "auto", "-d", "a=1", &server.url("/")];
    let bare = Sandbox::new().run(&[&["send", "-s"], &flags[..]].concat()).await;
    assert!(bare.stderr.contains(server.requests()[0].header("idempotency-key").unwrap()));
    let blank =
        Sandbox::new().run(&[&["send", "-H", "Idempotency-Key;"], &flags[..]].concat()).await;
    assert!(blank.stderr.contains(server.requests()[1].header("idempotency-key").unwrap()));
    let reported = send(&flags).await;
    assert!(!reported.stderr.contains(reported.report["key"].as_str().unwrap()));
}

#[tokio::test]
async fn usage_errors_repeat_no_secret() {
    let server = closed();
    let url = server.url("/");
    for args in [
        &["send", "ftp://ann:hunter2@localhost/?hunter2"][..],
        &["send", "http://ann:hunter2@localhost:99999/?hunter2"],
        &["send", "-H", "Authorization Bearer hunter2", &url],
        &["send", "-H", "Authorization: hunter2\r\nx: y", &url],
        &["send", &url, "-H", "Authorization:", "hunter2"],
        &["send", "--idempotency-key", "hunter2 hunter2", &url],
        &["send", "--token=hunter2", &url],
        &["send", "--deadline", "http://localhost/?hunter2"],
        &["send", "-X", "Authorization: hunter2", &url],
        &["send", "-o", "http://ann:hunter2@localhost/?hunter2", &url],
        &["proxy", "--upstream", "http://ann:hunter2@localhost/?hunter2"],
        &["http://ann:hunter2@localhost/"],
    ] {
        let ran = Sandbox::new().run(args).await;
        assert_eq!(ran.code, 2, "{args:?}");
        assert_clean(&ran.stderr);
    }
}
