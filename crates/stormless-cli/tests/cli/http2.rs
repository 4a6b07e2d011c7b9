//! HTTP/2 connections to the upstream, which calls share.

use stormless_faults::{Server, Step};

use crate::support::{Proxy, server};

#[tokio::test]
async fn a_connection_that_has_gone_silent_is_replaced_though_no_call_retries() {
    let mut is_first = true;
    let server = Server::builder().start_with(move |request| {
        match std::mem::take(&mut is_first) || request.connection() > 0 {
            true => Step::status(201),
            false => Step::stall(),
        }
    });
    let server = server.unwrap();
    let proxy = Proxy::to(&server, &["--protocol", "http2", "--deadline", "1200ms"]).await;
    assert_eq!(
        [proxy.post("/").await.status, proxy.post("/").await.status, proxy.post("/").await.status],
        [201, 504, 201]
    );
}

#[tokio::test]
async fn a_connection_that_is_full_of_streams_does_not_hold_a_write_up() {
    // hyper's server, below the scripted one, allows 200 streams on a connection.
    let open = Step::status(200).chunks(["event"], Default::default()).then_stall();
    let server = server(std::iter::repeat_n(open, 200).chain([Step::status(201)]));
    let proxy = Proxy::to(&server, &["--protocol", "http2", "--deadline", "5s"]).await;
    let mut streams = Vec::new();
    for _ in 0..200 {
        streams.push(proxy.open(proxy.request("GET", "/"), Default::default()).await);
    }
    assert_eq!(server.connection_count(), 1);
    assert_eq!((proxy.post("/").await.status, server.connection_count()), (201, 2));
}

#[tokio::test]
async fn an_upload_that_outlives_its_response_still_counts_as_a_stream() {
    let listener = tokio::net::TcpListener::bind("127.0.0.1:0").await.unwrap();
    let url = format!("http://{}", listener.local_addr().unwrap());
    // It allows one stream, answers at once, and then neither reads the body nor resets the stream.
    tokio::spawn(async move {
        while let Ok((socket, _)) = listener.accept().await {
            tokio::spawn(async move {
                let mut settings = h2::server::Builder::new();
                let handshake = settings.max_concurrent_streams(1).handshake::<_, &[u8]>(socket);
                let (mut connection, mut unread) = (handshake.await.unwrap(), Vec::new());
                while let Some(Ok((request, mut sender))) = connection.accept().await {
                    let refusal = http::Response::builder().status(401).body(()).unwrap();
                    unread.push((request, sender.send_response(refusal, true)));
                }
            });
        }
    });
    let proxy = Proxy::to_url(&url, &["--protocol", "http2", "--deadline", "3s"]).await;
    for _ in 0..3 {
        let head = "POST / HTTP/1.1\r\ncontent-length: 100000\r\n\r\n";
        let mut caller = proxy.raw(format!("{head}{}", "x".repeat(100_000))).await;
        assert_eq!(caller.read_through("\r\n").await.trim(), "HTTP/1.1 401 Unauthorized");
    }
}
