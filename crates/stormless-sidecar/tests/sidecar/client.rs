//! What the client knows about whether a request was sent.

use http::Request;
use http_body_util::BodyExt;
use stormless_core::{
    __private::ProbeInternals,
    Fault, Probe,
    config::network::{Network, Protocol},
};
use stormless_faults::{Server, Step};
use stormless_sidecar::client::{Client, OwnConnection};
use tower::ServiceExt;

use crate::support::url_of;

fn client(server: &Server, protocol: Protocol) -> Client {
    Client::local(&url_of(server), &Network { protocol: Some(protocol), ..Network::default() })
        .unwrap()
}

fn order() -> Request<String> {
    Request::post("/orders").body("A1".to_owned()).unwrap()
}

/// The fault of a POST that gets no response, and whether it is proved not to have been processed.
async fn failure(server: &Server, protocol: Protocol) -> (Fault, bool) {
    let (mut request, probe) = (order(), Probe::unwatched());
    request.extensions_mut().insert(probe.clone());
    let error = client(server, protocol).oneshot(request).await.unwrap_err();
    (error.fault(), probe.revoke())
}

#[tokio::test]
async fn a_refused_connection_or_stream_proves_that_nothing_was_processed() {
    let closed = Server::builder().closed().start([]).unwrap();
    assert_eq!(failure(&closed, Protocol::Http1).await, (Fault::Connect, true));
    let refusing = Server::start([Step::refuse_stream()]).unwrap();
    assert_eq!(failure(&refusing, Protocol::Http2).await, (Fault::StreamRefused, true));
}

#[tokio::test]
async fn a_connection_that_is_lost_after_sending_proves_nothing_and_is_not_retried() {
    for protocol in [Protocol::Http1, Protocol::Http2] {
        for step in [Step::close(), Step::reset()] {
            let server = Server::start([step, Step::status(201)]).unwrap();
            assert_eq!(failure(&server, protocol).await, (Fault::ConnectionLost, false));
            assert_eq!(server.request_count(), 1);
        }
    }
}

#[tokio::test]
async fn a_request_whose_probe_was_revoked_is_never_sent() {
    let server = Server::start([Step::status(201)]).unwrap();
    let (mut request, probe) = (order(), Probe::unwatched());
    request.extensions_mut().insert(probe.clone());
    probe.hold();
    assert!(probe.revoke());
    assert!(client(&server, Protocol::Http1).oneshot(request).await.is_err());
    assert_eq!(server.request_count(), 0);
}

#[tokio::test]
async fn http2_shares_one_connection_and_http1_gives_its_own_to_a_request_that_asks() {
    for (protocol, connections) in [(Protocol::Http2, 1), (Protocol::Http1, 3)] {
        let server = Server::start([Step::status(201)]).unwrap();
        let client = client(&server, protocol);
        for _ in 0..3 {
            let mut request = order();
            request.extensions_mut().insert(OwnConnection);
            client.clone().oneshot(request).await.unwrap().into_body().collect().await.unwrap();
        }
        assert_eq!(server.connection_count(), connections);
    }
}
