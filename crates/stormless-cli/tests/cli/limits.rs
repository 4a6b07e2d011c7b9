//! The sidecars at their limits: what is refused, and that they recover.

use std::io::ErrorKind;

use bytes::Bytes;
use stormless_faults::{Server, Step};
use tokio::time::{sleep, timeout};

use crate::support::{
    Answer, PATIENCE, Proxy, Raw, Sandbox, contract, ms, noise, server, stream, until,
};

const BUFFERED: &str = "stormless_buffered_bytes";
const CAP: usize = 100_000;
const ORDER: &str = "POST /orders HTTP/1.1\r\nidempotency-key: KEY\r\nconnection: close\r\n\r\n";

/// A proxy whose buffers hold `CAP` bytes, for one keyed endpoint.
async fn capped(server: &Server, lines: &str) -> Proxy {
    let config = contract(server, "POST", "/orders", &format!("safety = 'key'\n{lines}"));
    Proxy::with_config(&config, &["--max-buffered", "100000B", "--admin", "0"]).await
}

/// Fills the buffers with an upload that stalls before its last byte.
async fn fill(proxy: &Proxy) -> Raw {
    let head = format!("PUT /large HTTP/1.1\r\ncontent-length: {CAP}\r\n\r\n");
    let upload = proxy.raw([head.as_bytes(), &noise(CAP - 1)].concat()).await;
    let is_full = async {
        while proxy.metric(BUFFERED).await < Some(CAP as f64 - 1.0) {
            sleep(ms(10)).await;
        }
    };
    timeout(PATIENCE, is_full).await.expect("the upload is not counted");
    upload
}

async fn order_in_chunks(proxy: &Proxy) -> Answer {
    let (mut sender, body) = stream();
    for chunk in ["{\"sku\":", "1}"] {
        sender.send_data(Bytes::from(chunk)).await.unwrap();
    }
    drop(sender);
    Answer::read(proxy.open(proxy.request("POST", "/orders"), body).await).await
}

fn orders(server: &Server) -> Vec<Vec<u8>> {
    let orders = server.requests().into_iter().filter(|request| request.method() == "POST");
    orders.map(|request| request.body().to_vec()).collect()
}

#[tokio::test]
async fn past_max_buffered_a_write_is_sent_once_and_whole_until_there_is_room() {
    let server = server([Step::status(503)]);
    let proxy = capped(&server, "policy = { base = '1ms' }").await;
    let upload = fill(&proxy).await;
    // A reload must not hand out the same bytes again.
    let config = contract(&server, "POST", "/orders", "safety = 'key'\npolicy = { base = '2ms' }");
    proxy.reload(&config, "reloaded").await;
    assert_eq!(order_in_chunks(&proxy).await.summary(), "503 unknown body-not-replayable x1");
    assert_eq!(orders(&server), [b"{\"sku\":1}"]);

    drop(upload);
    proxy.until_metric(BUFFERED, 0.0).await;
    assert_eq!(order_in_chunks(&proxy).await.summary(), "503 unknown max-attempts x4");
    assert_eq!(orders(&server), [b"{\"sku\":1}"; 5]);
    proxy.until_metric(BUFFERED, 0.0).await;
}

#[tokio::test]
async fn past_max_buffered_a_write_whose_key_goes_in_its_body_is_refused_unsent() {
    let server = server([Step::status(201)]);
    let proxy = capped(&server, "key = { json = '/key' }").await;
    let upload = fill(&proxy).await;
    assert_eq!(order_in_chunks(&proxy).await.summary(), "503 failed too-many-in-flight x0");
    assert_eq!(orders(&server).len(), 0);

    drop(upload);
    proxy.until_metric(BUFFERED, 0.0).await;
    assert_eq!(order_in_chunks(&proxy).await.status, 201);
    assert!(orders(&server)[0].starts_with(b"{\"key\":\""));
    proxy.until_metric(BUFFERED, 0.0).await;
}

#[tokio::test]
async fn a_response_with_no_room_streams() {
    for (size, is_retried) in [(CAP, true), (CAP + 1, false)] {
        let cut = Step::raw(format!("HTTP/1.1 200 OK\r\ncontent-length: {size}\r\n\r\nstart"));
        let server = server([cut, Step::status(200).body(noise(size))]);
        let proxy = capped(&server, "").await;
        let caller = proxy.raw("GET / HTTP/1.1\r\nconnection: close\r\n\r\n").await;
        let text = caller.read_rest().await.0;
        assert_eq!(text.ends_with("\r\n\r\nstart"), !is_retried);
        assert_eq!(server.request_count(), 1 + usize::from(is_retried));
        assert_eq!(proxy.get("/").await.body, noise(size));
        proxy.until_metric(BUFFERED, 0.0).await;
    }
}

#[tokio::test]
async fn a_response_that_is_kept_through_a_pause_counts_until_its_caller_leaves() {
    let server = server([Step::status(503).header("retry-after", "20").body(noise(20_000))]);
    let proxy = capped(&server, "").await;
    let caller = proxy.raw("GET / HTTP/1.1\r\n\r\n").await;
    proxy.until_metric(BUFFERED, 20_000.0).await;
    drop(caller);
    proxy.until_metric(BUFFERED, 0.0).await;
}

/// The proxy and the guard, each after `script`.
async fn both(server: &Server, script: &'static str) -> [Proxy; 2] {
    let url = server.url("");
    let launch = async |command: &[&str]| {
        let flags = ["--upstream", &url, "--listen", "0", "--header-timeout", "60s"];
        Proxy::launch(Sandbox::new().after_shell(script), &[command, &flags].concat()).await
    };
    [launch(&["proxy"]).await, launch(&["guard", "--anonymous"]).await]
}

async fn silent_callers(sidecar: &Proxy, count: usize) -> Vec<Raw> {
    let mut callers = Vec::new();
    for _ in 0..count {
        callers.push(sidecar.raw("").await);
    }
    callers
}

/// The status line of a keyed write. It is empty if the connection is closed.
async fn order(mut caller: Raw, key: &str) -> String {
    use tokio::io::AsyncWriteExt;

    let _ = caller.0.write_all(ORDER.replace("KEY", key).as_bytes()).await;
    caller.read_rest().await.0.lines().next().unwrap_or_default().to_owned()
}

async fn until_served(sidecar: &Proxy) {
    let served = async {
        while order(sidecar.raw("").await, "again").await != "HTTP/1.1 200 OK" {
            sleep(ms(50)).await;
        }
    };
    timeout(PATIENCE, served).await.expect("it does not recover");
}

#[tokio::test]
async fn the_soft_limit_on_files_is_raised() {
    let server = server([]);
    for sidecar in both(&server, "ulimit -S -n 40").await {
        let _callers = silent_callers(&sidecar, 60).await;
        assert_eq!(order(sidecar.raw("").await, "k").await, "HTTP/1.1 200 OK");
    }
}

#[tokio::test]
async fn callers_leave_enough_files_to_serve_those_who_got_in() {
    let server = server([]);
    for sidecar in both(&server, "ulimit -n 100").await {
        let mut callers = silent_callers(&sidecar, 110).await;
        assert_eq!(order(callers.pop().unwrap(), "last").await, "");
        assert_eq!(order(callers.remove(0), "first").await, "HTTP/1.1 200 OK");
        drop(callers);
        until_served(&sidecar).await;
    }
}

#[tokio::test]
async fn with_no_file_left_callers_are_refused_and_do_not_hang() {
    let server = Server::builder()
        .start_with(|request| match request.headers()["idempotency-key"].as_bytes() {
            [b'0'..=b'9', ..] => Step::status(200).after(ms(2000)),
            _ => Step::status(200),
        })
        .unwrap();
    let run = async |sidecar: Proxy, name: usize| {
        // Each of these takes two files, and then the silent ones take the rest.
        let mut running = Vec::new();
        for key in 0..10 {
            running.push(sidecar.raw(ORDER.replace("KEY", &format!("{name}{key}"))).await);
        }
        until("all are running", || server.request_count() >= 20).await;
        let mut silent = silent_callers(&sidecar, 40).await;
        let (said, ended) = silent.pop().unwrap().read_rest().await;
        assert!(
            said.is_empty() && !ended.is_err_and(|end| end.kind() != ErrorKind::ConnectionReset)
        );
        sidecar.process.until_logged("refusing connections: Too many open files").await;
        for caller in running {
            assert!(caller.read_rest().await.0.starts_with("HTTP/1.1 200"));
        }
        drop(silent);
        until_served(&sidecar).await;
    };
    let [proxy, guard] = both(&server, "ulimit -n 48").await;
    tokio::join!(run(proxy, 1), run(guard, 2));
}
