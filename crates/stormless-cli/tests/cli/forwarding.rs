//! The proxy as a gateway.

use std::sync::Arc;

use bytes::Bytes;
use http::{HeaderMap, Version};
use http_body_util::BodyExt;
use stormless_faults::Step;

use crate::{
    storms::crowd,
    support::{Answer, Proxy, Sandbox, contract, lines_of, ms, server, stream, until},
};

#[tokio::test]
async fn every_pair_of_http_versions_carries_bodies_and_trailers() {
    for (protocol, version) in [("http1", Version::HTTP_11), ("http2", Version::HTTP_2)] {
        for is_http2_caller in [false, true] {
            let reply = Step::status(200).body("pong").trailer("x-sum", "2");
            let server = server([Step::status(503), reply]);
            let proxy = Proxy::to(&server, &["--protocol", protocol]).await;
            let proxy = if is_http2_caller { proxy.over_http2() } else { proxy };
            let (mut sender, body) = stream();
            sender.send_data("ping".into()).await.unwrap();
            sender
                .send_trailers(HeaderMap::from_iter([("x-sum".parse().unwrap(), 1.into())]))
                .await
                .unwrap();
            drop(sender);
            let request = proxy
                .request("PUT", "/a?b=%2F")
                .header("te", "trailers")
                .header("trailer", "x-sum");
            let answer = Answer::read(proxy.open(request, body).await).await;

            assert_eq!(
                (&answer.body[..], answer.trailers["x-sum"].as_bytes()),
                (&b"pong"[..], &b"2"[..])
            );
            assert_eq!(server.request_count(), 2);
            for request in server.requests() {
                assert_eq!(
                    (request.version(), request.uri().path_and_query().unwrap().as_str()),
                    (version, "/a?b=%2F")
                );
                assert_eq!(
                    (request.body(), request.trailers()["x-sum"].as_bytes()),
                    (&b"ping"[..], &b"1"[..])
                );
                assert_eq!(
                    request.header("via"),
                    Some(if is_http2_caller { "2 stormless" } else { "1.1 stormless" })
                );
                assert_eq!(request.header("te"), Some("trailers"));
                let host =
                    request.header("host").or(request.uri().authority().map(|host| host.as_str()));
                assert_eq!(host, Some(server.addr().to_string().as_str()));
            }
        }
    }
}

#[tokio::test]
async fn bodies_stream_both_ways_at_once() {
    let server = server([Step::echo()]);
    let proxy = Proxy::to(&server, &[]).await;
    let (mut sender, body) = stream();
    sender.send_data("one".into()).await.unwrap();
    let mut echoed = proxy.open(proxy.request("POST", "/"), body).await.into_body();
    assert_eq!(echoed.frame().await.unwrap().unwrap().into_data().unwrap(), "one");
    sender.send_data("two".into()).await.unwrap();
    assert_eq!(echoed.frame().await.unwrap().unwrap().into_data().unwrap(), "two");
}

#[tokio::test]
async fn hop_by_hop_fields_stop_here_in_both_directions() {
    let reply = Step::status(200)
        .header("connection", "x-there")
        .header("x-there", "1")
        .header("keep-alive", "timeout=5");
    let reply = reply
        .header("proxy-authenticate", "Basic")
        .header("set-cookie", "a=1")
        .header("set-cookie", "b=2");
    let server =
        server([reply.header("stormless-outcome", "failed").header("stormless-attempts", "9")]);
    let proxy = Proxy::to(&server, &[]).await;
    let mut raw = proxy
        .raw(
            "POST / HTTP/1.1\r\nhost: caller\r\nconnection: X-Here, upgrade\r\nx-here: 1\r\nupgrade: h2c\r\nte: gzip\r\n\
             keep-alive: 5\r\nproxy-authorization: p\r\nproxy-connection: p\r\nvia: 1.0 edge\r\nx-kept: 1\r\n\
             transfer-encoding: chunked\r\ntrailer: x-here, x-kept\r\n\r\n1\r\na\r\n0\r\nx-here: 2\r\nx-kept: 2\r\n\r\n",
        )
        .await;
    let head = raw.read_through("\r\n\r\n").await;
    for gone in ["x-there", "keep-alive", "proxy-authenticate", "stormless-"] {
        assert!(!head.contains(gone), "{head}");
    }
    for kept in ["set-cookie: a=1\r\n", "set-cookie: b=2\r\n", "via: 1.1 stormless\r\n"] {
        assert!(head.contains(kept), "{head}");
    }
    let requests = server.requests();
    for gone in [
        "connection",
        "x-here",
        "upgrade",
        "te",
        "keep-alive",
        "proxy-authorization",
        "proxy-connection",
    ] {
        assert_eq!(requests[0].header(gone), None, "{gone}");
    }
    assert_eq!(lines_of(&requests, "via"), [["1.0 edge", "1.1 stormless"]]);
    assert_eq!(requests[0].header("x-kept"), Some("1"));
    assert_eq!(requests[0].trailers().keys().collect::<Vec<_>>(), ["x-kept"]);
}

#[tokio::test]
async fn a_get_keeps_a_body_of_unknown_length_and_split_cookies_are_joined() {
    let server = server([]);
    let proxy = Proxy::to(&server, &[]).await.over_http2();
    let (mut sender, body) = stream();
    let request = proxy.request("GET", "/").header("cookie", "a=1").header("cookie", "b=2");
    tokio::join!(proxy.open(request, body), async move {
        tokio::time::sleep(ms(100)).await;
        sender.send_data(Bytes::from("query")).await.unwrap();
    });
    assert_eq!(server.requests()[0].body(), b"query");
    assert_eq!(lines_of(&server.requests(), "cookie"), [["a=1; b=2"]]);
}

#[tokio::test]
async fn requests_reach_only_the_upstream_and_stay_below_its_base_path() {
    let (upstream, other) = (server([]), server([]));
    let proxy = Proxy::to_url(&upstream.url("/v1/"), &[]).await;
    let elsewhere = other.addr();
    for (line, status, reached) in [
        ("GET /a?b".to_owned(), 200, Some("/v1/a?b".to_owned())),
        (format!("POST http://{elsewhere}/v1/a"), 421, None),
        (format!("GET http://{elsewhere}"), 421, None),
        (format!("GET http://{}/v1/a?b", upstream.addr()), 200, Some("/v1/a?b".into())),
        (format!("GET https://{}/v1/a", upstream.addr()), 421, None),
        (format!("GET http://{}/v1x", upstream.addr()), 421, None),
        (format!("GET http://{}/v1/../admin", upstream.addr()), 421, None),
        (format!("GET http://{}/a", proxy.addr), 200, Some("/v1/a".into())),
        (format!("GET http://LOCALHOST:{}", proxy.addr.port()), 200, Some("/v1/".into())),
        (format!("GET http://orders.example:{}/a", proxy.addr.port()), 421, None),
        (format!("GET //{elsewhere}/a"), 200, Some(format!("/v1//{elsewhere}/a"))),
        (format!("GET @{elsewhere}"), 400, None),
        (format!("CONNECT {elsewhere}"), 405, None),
        ("OPTIONS *".into(), 400, None),
        ("GET /a/../../admin".into(), 400, None),
        ("GET /%2e%2e/admin".into(), 400, None),
    ] {
        let before = upstream.request_count();
        let head = proxy
            .raw(format!("{line} HTTP/1.1\r\nhost: {elsewhere}\r\n\r\n"))
            .await
            .read_through("\r\n")
            .await;
        assert!(head.starts_with(&format!("HTTP/1.1 {status}")), "{line}: {head}");
        assert_eq!(
            upstream.requests().get(before).map(|request| request.uri().to_string()),
            reached,
            "{line}"
        );
    }
    assert_eq!(other.connection_count(), 0);
}

#[tokio::test]
async fn redirects_are_passed_on() {
    let other = server([]);
    let server = server([Step::status(307).header("location", other.url("/x"))]);
    let answer = Proxy::to(&server, &[]).await.get("/").await;
    assert_eq!(
        (answer.status, answer.header("location"), other.connection_count()),
        (307, Some(other.url("/x").as_str()), 0)
    );
}

#[tokio::test]
async fn a_request_that_goes_round_in_a_circle_is_refused() {
    let server = server([]);
    let proxy = Proxy::to(&server, &[]).await;
    let request = proxy.request("GET", "/").header("via", ["1.1 stormless"; 8].join(", "));
    assert_eq!((proxy.call(request, "").await.status, server.request_count()), (508, 0));
}

#[tokio::test]
async fn connections_are_pooled() {
    for (protocol, at_once, most) in [("http1", 1, 1), ("http1", 8, 8), ("http2", 30, 1)] {
        let server =
            server([Step::status(200).body("x"), Step::status(200).chunks(["a", "b"], ms(0))]);
        let proxy = Arc::new(Proxy::to(&server, &["--protocol", protocol, "--threads", "1"]).await);
        assert!(
            crowd(&proxy, 200, at_once).await.iter().all(|answer| answer.summary() == "200 - - x-")
        );
        assert!(server.connection_count() <= most, "{protocol}: {}", server.connection_count());
    }
}

#[tokio::test]
async fn a_connection_that_closed_in_the_pool_costs_a_write_nothing() {
    let server = server([Step::raw("HTTP/1.1 200 OK\r\ncontent-length: 0\r\n\r\n")]);
    let proxy = Proxy::to(&server, &[]).await;
    for _ in 0..3 {
        assert_eq!(proxy.post("/").await.summary(), "200 - - x-");
        until("the proxy has seen the close", || server.open_connections() == 0).await;
    }
}

#[tokio::test]
async fn a_websocket_is_tunnelled_past_the_deadline_after_a_retried_handshake() {
    let server = server([Step::status(503), Step::upgrade().header("sec-websocket-accept", "ok")]);
    let proxy = Proxy::to(&server, &["--deadline", "1s", "--protocol", "http2"]).await;
    let mut raw = proxy.raw("GET /chat HTTP/1.1\r\nconnection: keep-alive, Upgrade\r\nupgrade: WebSocket\r\nsec-websocket-key: k\r\n\r\n").await;
    let head = raw.read_through("\r\n\r\n").await;
    for line in
        ["HTTP/1.1 101", "upgrade: websocket", "connection: upgrade", "sec-websocket-accept: ok"]
    {
        assert!(head.contains(line), "{head}");
    }
    assert_eq!(server.requests()[1].header("sec-websocket-key"), Some("k"));
    for message in ["early", "late"] {
        raw.write(message).await;
        assert_eq!(raw.read_through(message).await, message);
        tokio::time::sleep(ms(1100)).await;
    }
}

#[tokio::test]
async fn a_switch_of_protocols_that_nobody_asked_for_is_a_bad_gateway() {
    let server = server([Step::raw(
        "HTTP/1.1 101 Switching Protocols\r\nconnection: upgrade\r\nupgrade: x\r\n\r\n",
    )]);
    assert_eq!(
        Proxy::to(&server, &[]).await.post("/").await.summary(),
        "502 unknown unknown-result x1"
    );
}

#[tokio::test]
async fn each_upstream_of_a_file_has_its_port_and_the_layers_apply_in_order() {
    let (first, second) = (server([Step::status(503)]), server([Step::status(503)]));
    let config = format!(
        "[policy]\nmax_attempts = 9\ncap = '1ms'\n{}[[upstream]]\nurl = '{}'\nlisten = 0\npolicy = {{ max_attempts = 8 }}\n\
         [[upstream]]\nurl = 'http://127.0.0.1:1'",
        contract(&first, "GET", "/own", "policy = { max_attempts = 3 }"),
        second.url(""),
    );
    for (flags, expected) in
        [(&[][..], ["9", "3", "8"]), (&["--max-attempts", "2"], ["2", "3", "2"])]
    {
        let mut proxy = Proxy::with_config(&config, flags).await;
        until("both ports are open", || proxy.addresses().len() == 2).await;
        let (other, own) = (proxy.get("/other").await, proxy.get("/own").await);
        proxy.addr = proxy.addresses()[1];
        let answers = [other, own, proxy.get("/own").await];
        assert_eq!(
            answers.each_ref().map(|answer| answer.header("stormless-attempts").unwrap()),
            expected
        );
    }
    let ran =
        Sandbox::with_config(&config).send(&["--max-attempts", "2", &first.url("/own")]).await;
    assert_eq!(ran.summary(), "exit 1 failed max-attempts x2");
}

#[tokio::test]
async fn a_files_contracts_hold_for_an_upstream_flag_above_or_below_its_url() {
    let server = server([Step::status(503)]);
    let config = format!(
        "[[upstream]]\nurl = '{}'\n[[upstream.endpoint]]\nmethod = 'GET'\npath = '/a/pay'\nsafety = 'never'",
        server.url("/v1")
    );
    for (base, path) in [("", "/v1/a/pay"), ("/v1", "/a/pay"), ("/v1/a", "/pay")] {
        let proxy =
            Proxy::with_config(&config, &["--upstream", &server.url(base), "--listen", "0"]).await;
        assert_eq!(proxy.get(path).await.summary(), "503 unknown unknown-result x1", "{base}");
    }
}
