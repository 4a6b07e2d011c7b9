//! The reqwest adapter, on real sockets.

use std::{io, time::Instant};

use ::reqwest::{Body, Client, multipart::Form, redirect};
use futures_util::stream;
use http::Method;
use reqwest_middleware::{ClientBuilder, ClientWithMiddleware, Next, RequestBuilder};
use stormless::{
    Config, Endpoint, Engine, Fault, Overrides, Policy, Report, ResponseExt, Safety, Upstream,
    reqwest::ErrorExt,
};
use stormless_faults::{Server, Step};

use crate::{
    log,
    mock::{engine, ms, summary},
    secrets::printed,
};

fn builder() -> ::reqwest::ClientBuilder {
    log::start();
    Client::builder().no_proxy()
}

fn ours(engine: &Engine) -> ClientWithMiddleware {
    engine.reqwest(builder()).unwrap().build()
}

fn theirs(engine: &Engine) -> ClientWithMiddleware {
    ClientBuilder::new(builder().build().unwrap()).with(engine.middleware()).build()
}

fn quick() -> Engine {
    engine(Policy::new().base(ms(2)))
}

fn closed() -> Server {
    Server::builder().closed().start([]).unwrap()
}

async fn report(request: RequestBuilder) -> Report {
    match request.send().await {
        Ok(response) => response.report().unwrap().clone(),
        Err(error) => error.as_stormless().unwrap().report().clone(),
    }
}

#[tokio::test]
async fn a_post_whose_303_leads_to_a_dead_port_is_never_taken_for_unsent() {
    let dead = closed();
    for (client, expected) in
        [(ours(&quick()), "answered - x1"), (theirs(&quick()), "unknown unknown-result x1")]
    {
        let server =
            Server::start([Step::status(303).header("location", dead.url("/done"))]).unwrap();
        assert_eq!(summary(&report(client.post(server.url("/")).body("a=1")).await), expected);
        assert_eq!(server.request_count(), 1);
    }
}

#[tokio::test]
async fn an_answer_from_where_a_post_was_redirected_to_proves_nothing_about_it() {
    for (location, status) in [("/orders", 429), ("/done", 429), ("/done", 404)] {
        let server =
            Server::start([Step::status(303).header("location", location), Step::status(status)])
                .unwrap();
        let orders = Upstream::new("orders", &server.url(""))
            .endpoint(Endpoint::new(Method::POST, "/orders").not_applied([429]));
        let engine = Engine::builder(Config::new().upstream(orders)).classifier(|head, signal| {
            match head.status().as_u16() {
                429 => signal.not_applied(),
                _ => signal,
            }
        });
        let post = theirs(&engine.build().unwrap()).post(server.url("/orders"));
        assert_eq!(
            summary(&report(post).await),
            "unknown unknown-result x1",
            "{location} {status}"
        );
    }
}

#[tokio::test]
async fn a_client_that_is_vouched_for_gives_proof() {
    let (dead, client) = (closed(), builder().redirect(redirect::Policy::none()).build().unwrap());
    let client =
        ClientBuilder::new(client).with(quick().middleware().assume_no_redirects()).build();
    assert_eq!(summary(&report(client.post(dead.url("/"))).await), "failed max-attempts x4");
}

#[tokio::test]
async fn a_read_follows_redirects_and_its_response_is_an_ordinary_one() {
    let server = Server::start([
        Step::status(302).header("location", "/b"),
        Step::status(200).body("there"),
        Step::status(302).header("location", "/"),
    ]);
    let server = server.unwrap();
    let response = ours(&quick()).get(server.url("/a")).send().await.unwrap();
    assert_eq!(
        (response.url().path(), response.content_length(), response.remote_addr()),
        ("/b", Some(5), Some(server.addr()))
    );
    assert_eq!(response.text().await.unwrap(), "there");
    assert_eq!(
        summary(&report(ours(&quick()).get(server.url("/"))).await),
        "failed not-transient x1"
    );
}

#[tokio::test]
async fn a_refused_stream_is_retried_by_the_engine_and_not_behind_its_back() {
    let server = Server::start([Step::refuse_stream(), Step::status(201)]).unwrap();
    let client = quick().reqwest(builder().http2_prior_knowledge()).unwrap().build();
    assert_eq!(summary(&report(client.post(server.url("/")).body("a=1")).await), "answered - x2");
    assert_eq!(server.request_count(), 2);
}

#[tokio::test]
async fn a_post_that_runs_out_of_time_while_connecting_has_failed() {
    struct Silent;

    impl ::reqwest::dns::Resolve for Silent {
        fn resolve(&self, _: ::reqwest::dns::Name) -> ::reqwest::dns::Resolving {
            Box::pin(std::future::pending())
        }
    }

    for (policy, expected) in [
        (Policy::new().connect_timeout(ms(50)), "failed max-attempts x4"),
        (Policy::new().deadline(ms(200)), "failed deadline-exhausted x1"),
    ] {
        let client = quick().reqwest(builder().dns_resolver(Silent)).unwrap().build();
        let report = report(
            client.post("http://localhost/").with_extension(Overrides::new().policy(policy)),
        )
        .await;
        assert_eq!(
            (summary(&report).as_str(), report.attempts()[0].signal().fault()),
            (expected, Some(Fault::ConnectTimeout))
        );
    }
}

#[tokio::test]
async fn a_connect_error_of_some_other_request_is_no_proof() {
    /// Sends the request, and then fails to reach an audit log.
    struct Audit(String);

    #[async_trait::async_trait]
    impl reqwest_middleware::Middleware for Audit {
        async fn handle(
            &self,
            request: ::reqwest::Request,
            extensions: &mut http::Extensions,
            next: Next<'_>,
        ) -> reqwest_middleware::Result<::reqwest::Response> {
            next.run(request, extensions).await?;
            Ok(builder().build()?.post(&self.0).send().await?)
        }
    }

    let (server, dead) = (Server::start([]).unwrap(), closed());
    let client = quick().reqwest(builder()).unwrap().with(Audit(dead.url("/"))).build();
    assert_eq!(summary(&report(client.post(server.url("/"))).await), "unknown unknown-result x1");
}

#[tokio::test]
async fn streamed_and_multipart_bodies_replay_under_the_limit() {
    let streamed = || Body::wrap_stream(stream::iter(["one ", "two"].map(Ok::<_, io::Error>)));
    let form =
        || Form::new().text("a", "1").part("file", ::reqwest::multipart::Part::stream(streamed()));
    for is_form in [false, true] {
        for (limit, expected, requests) in
            [(4096, "answered - x3", 3), (5, "unknown body-not-replayable x1", 1)]
        {
            let server =
                Server::start([Step::close(), Step::status(503), Step::status(200)]).unwrap();
            let put =
                ours(&engine(Policy::new().base(ms(2)).replay_limit(limit))).put(server.url("/"));
            assert_eq!(
                summary(
                    &report(if is_form { put.multipart(form()) } else { put.body(streamed()) })
                        .await
                ),
                expected
            );
            let sent = server.requests();
            assert!(
                sent.len() == requests
                    && String::from_utf8_lossy(sent[0].body()).contains("one two")
            );
            assert!(sent.iter().all(|request| (request.body(), request.header("content-type"))
                == (sent[0].body(), sent[0].header("content-type"))));
        }
    }
}

#[tokio::test]
async fn unknown_cannot_be_lost_to_error_for_status_and_holds_the_key_and_the_response() {
    let server = Server::start([Step::status(500).body("oops")]).unwrap();
    let post =
        ours(&quick()).post(server.url("/")).with_extension(Overrides::new().safety(Safety::Key));
    let error =
        async { Ok::<_, reqwest_middleware::Error>(post.send().await?.error_for_status()?) }
            .await
            .unwrap_err();
    assert!(error.is_unknown());
    let error = error.into_stormless().unwrap();
    assert_eq!(error.key().map(|key| key.expose()), server.requests()[0].header("idempotency-key"));
    assert_eq!(error.into_response().unwrap().text().await.unwrap(), "oops");
}

#[tokio::test]
async fn a_streamed_response_outlives_the_deadline_but_not_the_idle_timeout() {
    let server =
        Server::start([Step::status(200).chunks(["a", "b"], ms(1200)).then_stall()]).unwrap();
    let client = ours(&engine(Policy::new().deadline(ms(1000)).idle_timeout(ms(2000))));
    let mut response = client.get(server.url("/")).send().await.unwrap();
    for chunk in ["a", "b"] {
        assert_eq!(response.chunk().await.unwrap().unwrap(), chunk);
    }
    let error = printed(&response.chunk().await.unwrap_err());
    assert!(error.contains("idle_timeout"), "{error}");
}

#[tokio::test]
async fn cancelling_during_a_pause_sends_nothing_more() {
    let server = Server::start([Step::status(503).header("retry-after", "1")]).unwrap();
    let call = tokio::spawn(ours(&quick()).get(server.url("/")).send());
    let started = Instant::now();
    while !log::text().contains("retrying") {
        assert!(started.elapsed() < ms(20_000));
        tokio::time::sleep(ms(2)).await;
    }
    call.abort();
    assert!(call.await.unwrap_err().is_cancelled());
    tokio::time::sleep(ms(1600)).await;
    assert_eq!(server.request_count(), 1);
}

#[tokio::test]
async fn a_signature_that_expires_during_the_pause_is_made_afresh() {
    let server =
        Server::start([Step::status(503).header("retry-after", "0.3"), Step::status(201)]).unwrap();
    let started = Instant::now();
    let engine = Engine::builder(Config::new()).before_attempt(move |mut request| async move {
        let signed = (request.extensions().get::<&str>(), request.uri().query(), request.body());
        assert_eq!(signed, (Some(&"tenant"), Some("q=1"), Some(&b"a=1"[..])));
        request.headers_mut().append("x-signed-at", (started.elapsed().as_millis() as u64).into());
        Ok(request)
    });
    let post = ours(&engine.build().unwrap())
        .post(server.url("/?q=1"))
        .body("a=1")
        .with_extension("tenant");
    assert_eq!(
        summary(&report(post.with_extension(Overrides::new().safety(Safety::Key))).await),
        "answered - x2"
    );

    let [first, second] = &server.requests()[..] else { panic!("not two requests") };
    let [before, after] = [first, second]
        .map(|request| request.header("x-signed-at").unwrap().parse::<u64>().unwrap());
    assert!(after >= before + 300);
    assert_eq!(
        (first.header("idempotency-key").unwrap(), first.body()),
        (second.header("idempotency-key").unwrap(), second.body())
    );
}

#[tokio::test]
async fn no_secret_reaches_an_event_a_span_or_an_error() {
    let busy = Step::status(503).header("set-cookie", "hunter2").body("hunter2");
    let redirecting = Step::status(302).header("location", "/?again=hunter2");
    for (server, safety) in [
        (Server::start([busy, Step::close()]).unwrap(), Safety::Key),
        (closed(), Safety::Key),
        (Server::start([redirecting]).unwrap(), Safety::Read),
    ] {
        for client in [ours(&quick()), theirs(&quick())] {
            let url = server.url("/?token=hunter2").replace("://", "://ann:hunter2@");
            let overrides = Overrides::new().safety(safety).key("hunter2".parse().unwrap());
            let request = client
                .post(url)
                .header("cookie", "hunter2")
                .body("hunter2")
                .with_extension(overrides);
            let error = request.send().await.unwrap_err();
            let inner = error.as_stormless().unwrap().inner_error().unwrap();
            assert!(inner.is::<reqwest_middleware::reqwest::Error>());
            let all = format!("{} {} {}", printed(&error), printed(inner), log::text());
            assert!(
                all.contains("attempt 1 failed")
                    && !all.contains("hunter2")
                    && !all.contains("YW5uOmh1bnRlcjI"),
                "{all}"
            );
        }
    }
}

#[tokio::test]
async fn a_read_does_not_follow_a_redirect_to_a_get_with_side_effects() {
    let server =
        Server::start([Step::status(302).header("location", "/pay"), Step::status(503)]).unwrap();
    let pay = Endpoint::new(Method::GET, "/pay").safety(Safety::Never);
    let engine =
        Engine::new(Config::new().upstream(Upstream::new("shop", &server.url("")).endpoint(pay)))
            .unwrap();
    assert_eq!(ours(&engine).get(server.url("/")).send().await.unwrap().status(), 302);
    assert_eq!(server.request_count(), 1);
}

#[tokio::test]
async fn a_slow_redirect_leaves_the_next_connection_its_own_connect_timeout() {
    let far = Server::start([]).unwrap();
    let near = Server::start([Step::status(302).header("location", far.url("/")).after(ms(1200))])
        .unwrap();
    let client = ours(&engine(Policy::new().connect_timeout(ms(1000))));
    assert_eq!(summary(&report(client.get(near.url("/"))).await), "answered - x1");
}

#[tokio::test]
async fn a_fragment_is_no_redirect() {
    let server = Server::start([Step::status(400)]).unwrap();
    assert_eq!(summary(&report(theirs(&quick()).post(server.url("/#top"))).await), "answered - x1");
}
