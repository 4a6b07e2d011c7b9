//! The server's limits, and its drain.

use std::{convert::Infallible, sync::Arc, time::Duration};

use http::Response;
use stormless_sidecar::server::{Limits, Port, Server};
use tokio::{io::AsyncWriteExt, net::TcpStream, sync::Notify};

use crate::support::{LIMITS, any_port, assert_has, read_to_end, start_post};

/// A server that says when a request has arrived, and responds when it is told to.
fn server(limits: Limits) -> (Server, Arc<Notify>, Arc<Notify>) {
    let (arrived, respond) = (Arc::new(Notify::new()), Arc::new(Notify::new()));
    let signals = (arrived.clone(), respond.clone());
    let service = tower::service_fn(move |_| {
        let (arrived, respond) = signals.clone();
        Box::pin(async move {
            arrived.notify_one();
            respond.notified().await;
            Ok::<_, Infallible>(Response::new("done".to_owned()))
        })
    });
    (Port::bind(any_port()).unwrap().serve(service, limits), arrived, respond)
}

#[tokio::test]
async fn a_drain_waits_for_a_running_request() {
    let (server, arrived, respond) = server(LIMITS);
    let caller = start_post(server.addr(), "").await;
    arrived.notified().await;
    server.start_drain();
    assert!(tokio::time::timeout(Duration::from_millis(100), server.drained()).await.is_err());

    respond.notify_one();
    assert_has(&read_to_end(caller).await, &["200 OK", "done"]);
    server.drained().await;
}

#[tokio::test]
async fn a_connection_over_the_limit_is_closed_and_the_others_are_served() {
    let (server, arrived, respond) = server(Limits { max_connections: 1, ..LIMITS });
    let first = start_post(server.addr(), "").await;
    arrived.notified().await;
    assert_eq!(read_to_end(TcpStream::connect(server.addr()).await.unwrap()).await, "");
    respond.notify_one();
    assert_has(&read_to_end(first).await, &["200 OK"]);
}

#[tokio::test]
async fn a_caller_that_never_finishes_its_head_is_disconnected() {
    let (server, ..) = server(Limits { header_timeout: Duration::from_millis(50), ..LIMITS });
    let mut caller = TcpStream::connect(server.addr()).await.unwrap();
    caller.write_all(b"POST /orders HTTP/1.1\r\n").await.unwrap();
    assert_eq!(read_to_end(caller).await, "");
}
