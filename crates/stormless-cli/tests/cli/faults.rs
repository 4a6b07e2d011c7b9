//! `stormless faults`, and the proxy of `stormless-faults` that it is built on.

use std::{
    io::ErrorKind,
    net::SocketAddr,
    time::{Instant, SystemTime},
};

use stormless_faults::{Fault, Server, Step};
use tokio::net::TcpStream;

use crate::support::{Proxy, Raw, Sandbox, closed, ms, server, until};

const POST: &str =
    "POST /orders?a=1 HTTP/1.1\r\nhost: a\r\nconnection: close\r\ncontent-length: 2\r\n\r\n{}";

fn service() -> Server {
    server([Step::status(201).body("0123456789")])
}

async fn faults(service: &Server, flags: &[&str]) -> Proxy {
    let url = service.url("/v1");
    let args = [&["faults", "--listen", "0", "--upstream", &url], flags].concat();
    Proxy::launch(Sandbox::new(), &args).await
}

async fn post(addr: SocketAddr) -> Raw {
    let mut raw = Raw(TcpStream::connect(addr).await.unwrap());
    raw.write(POST).await;
    raw
}

/// The status and the body that a POST gets, or how its connection ends.
async fn seen(addr: SocketAddr) -> String {
    match post(addr).await.read_rest().await {
        (_, Err(error)) => format!("{:?}", error.kind()),
        (text, _) if text.is_empty() => "closed".into(),
        (text, _) => format!("{} {}", &text[9..12], text.split_once("\r\n\r\n").unwrap().1.trim()),
    }
}

#[tokio::test]
async fn each_fault_strikes_on_its_side_of_the_service_in_the_command_and_the_crate() {
    let table = [
        ("503", "503 stormless faults: this response is injected", 0),
        ("500:after", "500 stormless faults: this response is injected", 1),
        ("drop", "closed", 1),
        ("drop:before", "closed", 0),
        ("reset", "ConnectionReset", 1),
        ("reset:before", "ConnectionReset", 0),
        ("cut", "201 01234", 1),
        ("stall:50ms", "201 0123456789", 1),
        ("delay:50ms", "201 0123456789", 1),
        ("pass", "201 0123456789", 1),
    ];
    let (service, script) = (service(), table.map(|row| row.0));
    let command = faults(&service, &["--script", &script.join(",")]).await;
    let script = script.map(|fault| fault.parse().unwrap());
    let library = stormless_faults::Proxy::start(&service.url("/v1/"), script).unwrap();
    for addr in [command.addr, library.addr()] {
        let after_the_script = ("", "201 0123456789", 1);
        for (fault, expected, deliveries) in table.into_iter().chain([after_the_script]) {
            let (before, started) = (service.request_count(), Instant::now());
            assert_eq!(seen(addr).await, expected, "{fault}");
            assert_eq!(service.request_count() - before, deliveries, "{fault}");
            assert!(!fault.ends_with("50ms") || started.elapsed() >= ms(50), "{fault}");
        }
    }
    assert_eq!((library.request_count(), library.delivery_count()), (11, 8));
    for request in service.requests() {
        assert_eq!(
            (request.uri().to_string(), request.body()),
            ("/v1/orders?a=1".into(), &b"{}"[..])
        );
        assert_eq!(request.header("host").unwrap(), service.addr().to_string());
    }
    let log = command.stop().await.stderr;
    assert!(log.contains("fault=500:after") && log.contains("requests=11 delivered=8"), "{log}");
    assert!(!log.contains("a=1"), "{log}");
}

#[tokio::test]
async fn retry_after_comes_in_seconds_or_as_a_date() {
    let service = service();
    let script =
        "429:retry-after=1500ms,503:retry-after-date=1h,503:retry-after-date=9999999999999,503";
    let proxy = faults(&service, &["--script", script]).await;
    assert_eq!(proxy.get("/").await.header("retry-after"), Some("2"));
    let now = SystemTime::now();
    let date =
        stormless_core::http::date::parse(proxy.get("/").await.header("retry-after").unwrap(), now);
    assert!((3600..3630).contains(&date.unwrap().duration_since(now).unwrap().as_secs()));
    assert!(proxy.get("/").await.header("retry-after").unwrap().contains("9999"));
    assert_eq!(proxy.get("/").await.header("retry-after"), None);
}

#[tokio::test]
async fn a_refusal_closes_the_port_and_idle_connections_and_then_ends() {
    let service = service();
    let proxy = faults(&service, &["--script", "pass,503,refuse:1500ms,502"]).await;
    let mut idle = proxy.raw("GET / HTTP/1.1\r\n\r\n").await;
    idle.read_through("0123456789").await;
    let started = Instant::now();
    assert_eq!(proxy.get("/").await.header("connection"), Some("close"));
    let refused = TcpStream::connect(proxy.addr).await.unwrap_err();
    assert_eq!(refused.kind(), ErrorKind::ConnectionRefused);
    assert_eq!(idle.read_rest().await.0, "");
    until("it opens", || std::net::TcpStream::connect(proxy.addr).is_ok()).await;
    assert!(started.elapsed() >= ms(1500));
    assert_eq!(proxy.get("/").await.status, 502);
}

#[tokio::test]
async fn a_script_may_start_with_a_refusal_and_the_port_closes_with_the_proxy() {
    let service = service();
    let proxy =
        stormless_faults::Proxy::start(&service.url(""), [Fault::refuse(ms(1000))]).unwrap();
    let addr = proxy.addr();
    assert!(TcpStream::connect(addr).await.is_err());
    until("it opens", || std::net::TcpStream::connect(addr).is_ok()).await;
    assert_eq!(seen(addr).await, "201 0123456789");
    drop(proxy);
    until("it closes", || std::net::TcpStream::connect(addr).is_err()).await;
}

#[tokio::test]
async fn a_delayed_request_arrives_after_its_client_has_left() {
    let service = service();
    let proxy = faults(&service, &["--script", "delay:1s,stall"]).await;
    let (started, client) = (Instant::now(), post(proxy.addr).await);
    proxy.process.until_logged("fault=delay").await;
    drop(client);
    until("it is delivered", || service.request_count() == 1).await;
    assert!(started.elapsed() >= ms(1000));

    let stalled = post(proxy.addr).await;
    until("it is delivered", || service.request_count() == 2).await;
    assert!(tokio::time::timeout(ms(200), stalled.read_rest()).await.is_err());
}

#[tokio::test]
async fn a_seed_repeats_the_random_faults() {
    let service = service();
    let mut orders = Vec::new();
    for seed in ["7", "7", "8"] {
        let proxy = faults(&service, &["--random", "30%=503,30%=429", "--seed", seed]).await;
        let mut statuses = Vec::new();
        for _ in 0..30 {
            statuses.push(proxy.get("/").await.status);
        }
        assert!([201, 429, 503].iter().all(|status| statuses.contains(status)));
        orders.push(statuses);
    }
    assert!(orders[0] == orders[1] && orders[0] != orders[2]);
}

#[tokio::test]
async fn other_requests_take_nothing_from_a_repeating_script() {
    let service = service();
    let flags = ["--script", "2x503,pass", "--repeat", "--methods", "post", "--path", "/orders"];
    let proxy = faults(&service, &flags).await.over_http2();
    for expected in [503, 503, 201, 503] {
        assert_eq!(proxy.get("/orders").await.status, 201);
        assert_eq!(proxy.post("/orders-old").await.status, 201);
        assert_eq!(proxy.post("/orders/1").await.status, expected);
    }
}

#[tokio::test]
async fn a_dead_service_is_not_hidden_by_a_fault() {
    let service = closed();
    let proxy = faults(&service, &["--script", "drop"]).await;
    assert_eq!(seen(proxy.addr).await, "502 stormless faults: the service sent no response");
}

#[tokio::test]
async fn each_mistake_is_explained() {
    let service = service();
    let (url, taken) = (service.url(""), service.addr().to_string());
    for (flags, words) in [
        (&["--script", "503,dorp"][..], "--script, fault 2: expected a status"),
        (&["--script", "refuse"], "say for how long"),
        (&["--script", "9999999x503"], "up to a million"),
        (&["--random", "503"], "as in 10%=503"),
        (&["--random", "60%=503,60%=drop"], "--random: the chances add up to more than 100%"),
        (&["--script", "503", "--path", "orders"], "--path: expected a path"),
        (&["--script", "503", "--listen", &taken], "cannot listen on"),
        (&[], "--script"),
    ] {
        let ran = Sandbox::new().run(&[&["faults", "--upstream", &url], flags].concat()).await;
        assert!(ran.code == 2 && ran.stderr.contains(words), "{flags:?}: {}", ran.stderr);
    }
    for url in
        ["https://127.0.0.1:1", "127.0.0.1:1", "http://a:b@127.0.0.1:1", "http://127.0.0.1:x"]
    {
        let error = stormless_faults::Proxy::start(url, []).unwrap_err();
        assert_eq!(error.kind(), ErrorKind::InvalidInput, "{url}");
    }
}
