//! Callers that misbehave, and the proxy's shutdown.

use rustix::process::Signal;
use stormless_faults::Step;
use tokio::{io::AsyncWriteExt, net::TcpStream};

use crate::support::{Proxy, Sandbox, ms, noise, server, until};

const GET: &str = "GET / HTTP/1.1\r\n\r\n";
const HTTP2_PREFACE: &[u8] = b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n\0\0\0\x04\0\0\0\0\0";

#[tokio::test]
async fn bad_requests_get_a_4xx_and_never_stop_the_proxy() {
    let server = server([]);
    let proxy = Proxy::to(&server, &[]).await;
    for (request, status) in [
        (format!("GET / HTTP/1.1\r\nx: {}\r\n\r\n", "a".repeat(140_000)), "431"),
        (format!("GET / HTTP/1.1\r\n{}\r\n", "x: a\r\n".repeat(101)), "431"),
        (format!("GET /{} HTTP/1.1\r\n\r\n", "a".repeat(140_000)), "4"),
        ("GET\r\n\r\n".into(), "400"),
        ("GET / HTTP/9.9\r\n\r\n".into(), "400"),
        ("GET / HTTP/1.1\r\nno colon\r\n\r\n".into(), "400"),
        ("POST / HTTP/1.1\r\ncontent-length: 1\r\ncontent-length: 2\r\n\r\nab".into(), "400"),
        ("POST / HTTP/1.1\r\ncontent-length: -1\r\n\r\n".into(), "400"),
        ("POST / HTTP/1.1\r\ntransfer-encoding: gzip, chunked\r\n\r\n0\r\n\r\n".into(), "400"),
        ("POST / HTTP/1.1\r\ntransfer-encoding: chunked\r\n\r\nzz\r\n".into(), "400"),
        ("POST / HTTP/1.1\r\nstormless-first-sent: yesterday\r\n\r\n".into(), "400"),
    ] {
        let mut raw = proxy.raw(&request).await;
        assert!(
            raw.read_through("\r\n").await.starts_with(&format!("HTTP/1.1 {status}")),
            "{request:.60}"
        );
    }
    for junk in [noise(5000), [HTTP2_PREFACE, &noise(5000)].concat()] {
        let mut raw = proxy.raw(junk).await;
        let _ = raw.0.shutdown().await;
        let _ = raw.read_rest().await;
    }
    assert_eq!(server.request_count(), 0);
    assert_eq!(proxy.get("/").await.status, 200);
    let ran = proxy.stop().await;
    assert!(ran.code == 0 && !ran.stderr.contains("panicked"), "{}", ran.stderr);
}

#[tokio::test]
async fn a_request_with_two_framings_reaches_the_upstream_with_one() {
    let server = server([]);
    let proxy = Proxy::to(&server, &[]).await;
    let request = "POST / HTTP/1.1\r\ncontent-length: 2\r\ntransfer-encoding: chunked\r\n\r\n5\r\nhello\r\n0\r\n\r\n";
    assert!(proxy.raw(request).await.read_through("\r\n").await.starts_with("HTTP/1.1 200"));
    let [request] = &server.requests()[..] else { panic!("not one request") };
    assert!(request.body() == b"hello" && request.header("content-length") != Some("2"));
}

#[tokio::test]
async fn a_head_that_does_not_arrive_in_time_loses_its_connection() {
    let server = server([]);
    let proxy = Proxy::to(&server, &["--header-timeout", "300ms"]).await;
    for start in [&b""[..], b"GET / HTTP/1.1\r\nx: ", b"PRI * HT", HTTP2_PREFACE] {
        let closed = tokio::time::timeout(ms(6000), proxy.raw(start).await.read_rest()).await;
        assert!(closed.is_ok(), "{start:?}");
    }

    let mut raw = proxy.raw(GET).await;
    raw.read_through("\r\n\r\n").await;
    tokio::time::sleep(ms(900)).await;
    raw.write("GET / HTTP/1.1\r\nx: ").await;
    let mut trickled = 0;
    while raw.0.write_all(b"a").await.is_ok() {
        trickled += 1;
        assert!(trickled < 120, "a trickle keeps it open");
        tokio::time::sleep(ms(50)).await;
    }
    assert!(trickled > 3, "it was closed while it was merely idle");
}

#[tokio::test]
async fn an_idle_caller_is_closed_but_one_that_waits_for_its_answer_is_not() {
    let server = server([Step::status(200).after(ms(1200))]);
    let proxy = Proxy::to(&server, &["--caller-idle-timeout", "300ms"]).await;
    let (text, ended) = proxy.raw(GET).await.read_rest().await;
    assert!(text.starts_with("HTTP/1.1 200") && ended.is_ok(), "{text}");
}

#[tokio::test]
async fn a_caller_that_stops_reading_loses_its_connection_and_frees_the_upstreams() {
    let server = server([Step::status(200).chunks([noise(1 << 16)], ms(0)).endless()]);
    let proxy = Proxy::to(&server, &["--caller-idle-timeout", "500ms"]).await;
    let mut raw = proxy.raw(GET).await;
    raw.read_through("\r\n\r\n").await;
    until("the upstream is let go", || server.open_connections() == 0).await;
}

#[tokio::test]
async fn an_upload_that_stalls_gets_a_408_at_the_deadline() {
    let server = server([]);
    let proxy = Proxy::to(&server, &["--deadline", "500ms"]).await;
    let (text, _) =
        proxy.raw("POST / HTTP/1.1\r\ncontent-length: 9\r\n\r\nhalf").await.read_rest().await;
    assert!(
        text.starts_with("HTTP/1.1 408") && text.contains("stormless-outcome: unknown"),
        "{text}"
    );
}

#[tokio::test]
async fn connections_past_the_limit_are_closed_until_there_is_room() {
    let server = server([]);
    let proxy = Proxy::to(&server, &["--max-connections", "1"]).await;
    let mut first = proxy.raw("GET / HTTP/1.1\r\n").await;
    assert_eq!(proxy.raw(GET).await.read_rest().await.0, "");
    first.write("connection: close\r\n\r\n").await;
    assert!(first.read_rest().await.0.starts_with("HTTP/1.1 200"));
    tokio::time::sleep(ms(200)).await;
    assert_eq!(proxy.get("/").await.status, 200);
}

#[tokio::test]
async fn a_log_that_nobody_reads_does_not_stall_calls() {
    let (server, sandbox) = (server([Step::status(500)]), Sandbox::new());
    let mut child = sandbox
        .command(&["proxy", "--upstream", &server.url(""), "--listen", "0"])
        .spawn()
        .unwrap();
    let mut log = tokio::io::BufReader::new(child.stderr.take().unwrap());
    let mut line = String::new();
    tokio::io::AsyncBufReadExt::read_line(&mut log, &mut line).await.unwrap();
    let addr = line.split("http://").nth(1).unwrap().split(' ').next().unwrap();
    let mut raw = crate::support::Raw(TcpStream::connect(addr).await.unwrap());
    // A pipe holds 64 KiB, and each call logs some 500 bytes.
    for _ in 0..500 {
        raw.write(GET).await;
        assert!(raw.read_through("\r\n\r\n").await.starts_with("HTTP/1.1 500"));
    }
}

#[tokio::test]
async fn sigterm_closes_the_port_and_lets_running_calls_finish_with_their_retries() {
    for is_http2_caller in [false, true] {
        let server =
            server([Step::status(503).header("retry-after", "1"), Step::status(200).body("done")]);
        let proxy = Proxy::to(&server, &[]).await;
        let proxy = if is_http2_caller { proxy.over_http2() } else { proxy };
        let idle = proxy.raw("").await;
        let (answer, ()) = tokio::join!(proxy.get("/"), async {
            proxy.process.until_logged("retrying").await;
            proxy.process.signal(Signal::TERM);
            let _ = idle.read_rest().await;
            until("the port is closed", || std::net::TcpStream::connect(proxy.addr).is_err()).await;
        });
        assert_eq!(
            (answer.summary().as_str(), &answer.body[..]),
            ("200 answered - x2", &b"done"[..])
        );
        let ran = proxy.process.end().await;
        assert!(ran.code == 0 && ran.stderr.contains("drained"), "{}", ran.stderr);
    }
}

#[tokio::test]
async fn the_drain_waits_for_a_tunnel_until_its_timeout_or_a_second_signal() {
    for (timeout, words) in [("1s", "--drain-timeout has passed"), ("1h", "told again")] {
        let server = server([Step::upgrade()]);
        let proxy = Proxy::to(&server, &["--drain-timeout", timeout]).await;
        let mut raw =
            proxy.raw("GET / HTTP/1.1\r\nconnection: upgrade\r\nupgrade: websocket\r\n\r\n").await;
        raw.read_through("\r\n\r\n").await;
        proxy.process.signal(Signal::TERM);
        proxy.process.until_logged("draining").await;
        raw.write("still here").await;
        raw.read_through("still here").await;
        let ran = if timeout == "1h" { proxy.stop().await } else { proxy.process.end().await };
        assert!(ran.code == 0 && ran.stderr.contains(words), "{}", ran.stderr);
    }
}
