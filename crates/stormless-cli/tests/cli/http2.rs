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
