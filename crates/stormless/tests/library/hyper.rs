//! What hyper-util's client can prove, on real sockets.

use http::Request;
use hyper_util::{
    client::legacy::{Client, connect::HttpConnector},
    rt::{TokioExecutor, TokioIo},
};
use stormless::{Config, Engine, Policy, Upstream, hyper::HyperClient};
use stormless_faults::{Server, Step};
use tower::{Layer, ServiceExt};
use tower_http::follow_redirect::FollowRedirect;

use crate::mock::{engine, ms, report_of, summary};

fn client(is_http2: bool) -> Client<HttpConnector, stormless::RequestBody> {
    Client::builder(TokioExecutor::new()).http2_only(is_http2).build_http()
}

fn post(url: String) -> Request<String> {
    Request::post(url).body("a=1".into()).unwrap()
}

#[tokio::test]
async fn only_the_adapter_turns_a_refused_connection_into_proof() {
    let (dead, layer) =
        (Server::builder().closed().start([]).unwrap(), engine(Policy::new().base(ms(2))).layer());
    let bare = layer.layer(client(false)).oneshot(post(dead.url("/"))).await;
    assert_eq!(summary(&report_of(bare)), "unknown unknown-result x1");
    let adapted = layer.layer(HyperClient::new(client(false))).oneshot(post(dead.url("/"))).await;
    assert_eq!(summary(&report_of(adapted)), "failed max-attempts x4");
}

#[tokio::test]
async fn a_refused_stream_is_proof_and_a_closed_connection_is_not() {
    for (step, expected) in
        [(Step::refuse_stream(), "answered - x2"), (Step::close(), "unknown unknown-result x1")]
    {
        let server = Server::start([step, Step::status(201)]).unwrap();
        let retry = engine(Policy::new()).layer().layer(HyperClient::new(client(true)));
        assert_eq!(summary(&report_of(retry.oneshot(post(server.url("/"))).await)), expected);
    }
}

#[tokio::test(start_paused = true)]
async fn a_connector_that_hangs_meets_the_connect_timeout() {
    let hanging = tower::service_fn(|_| {
        std::future::pending::<std::io::Result<TokioIo<tokio::net::TcpStream>>>()
    });
    let client = HyperClient::new(Client::builder(TokioExecutor::new()).build(hanging));
    let report = report_of(
        engine(Policy::new()).layer().layer(client).oneshot(post("http://localhost/".into())).await,
    );
    assert_eq!(
        (summary(&report).as_str(), report.attempts()[0].duration()),
        ("failed max-attempts x4", ms(3000))
    );
}

#[tokio::test]
async fn a_layer_that_follows_a_posts_redirect_cannot_make_it_look_unsent() {
    crate::log::start();
    let dead = Server::builder().closed().start([]).unwrap();
    for location in [dead.url("/done"), "/".into()] {
        let server =
            Server::start([Step::status(303).header("location", &location), Step::status(429)])
                .unwrap();
        let engine = Engine::new(
            Config::new().upstream(Upstream::new("orders", &server.url("")).not_applied([429])),
        )
        .unwrap();
        let retry = engine.layer().layer(FollowRedirect::new(HyperClient::new(client(false))));
        assert_eq!(
            summary(&report_of(retry.oneshot(post(server.url("/"))).await)),
            "unknown unknown-result x1",
            "{location}"
        );
    }
}
