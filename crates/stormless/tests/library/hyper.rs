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

/// hyper fails a request with the connection's GOAWAY, and never polls its body, when the GOAWAY
/// comes just after it has sent the head. That race cannot be staged, so this hides the body.
#[tokio::test]
async fn a_go_away_proves_nothing_unless_hyper_has_polled_the_body() {
    use tokio::io::{AsyncReadExt, AsyncWriteExt};

    let listener = tokio::net::TcpListener::bind("127.0.0.1:0").await.unwrap();
    let url = format!("http://{}/", listener.local_addr().unwrap());
    tokio::spawn(async move {
        while let Ok((mut socket, _)) = listener.accept().await {
            tokio::time::sleep(ms(200)).await;
            let settings_and_go_away =
                b"\0\0\0\x04\0\0\0\0\0\0\0\x08\x07\0\0\0\0\0\0\0\0\0\0\0\0\0";
            socket.write_all(settings_and_go_away).await.unwrap();
            let _ = socket.read_to_end(&mut Vec::new()).await;
        }
    });
    let layer = engine(Policy::new().max_attempts(1)).layer();
    let seen = layer.layer(HyperClient::new(client(true))).oneshot(post(url.clone())).await;
    assert_eq!(summary(&report_of(seen)), "failed max-attempts x1");
    let hiding =
        HyperClient::new(client(true)).map_request(|request: Request<stormless::RequestBody>| {
            request.map(|_| Default::default())
        });
    let hidden = layer.layer(hiding).oneshot(post(url)).await;
    assert_eq!(summary(&report_of(hidden)), "unknown unknown-result x1");
}
