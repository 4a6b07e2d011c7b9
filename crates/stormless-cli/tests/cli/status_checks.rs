//! Status checks in each adapter, and `reconcile`, against a service's own status endpoint.

use std::time::SystemTime;

use hyper_util::{client::legacy::Client, rt::TokioExecutor};
use stormless::{
    CheckAnswer, Config, Engine, Outcome, Report, ResponseExt, Safety, Signal, UnknownWrite,
    hyper::HyperClient, reqwest::ErrorExt,
};
use stormless_faults::{Fault, Server, Step};
use tower::{Layer, ServiceExt};

use crate::support::{Proxy, Sandbox, contract, ms, server};

const BODY: &str = r#"{"reference":"r&1="}"#;
const CHECKED: &str = "safety = 'status-check'
status_check = { path = '/shops/{shop}/refunds/{json:/reference}', settle = '300ms' }
policy = { base = '5ms', deadline = '10s' }";

fn config(server: &Server) -> String {
    contract(server, "POST", "/shops/{shop}/refunds", CHECKED)
}

fn engine(config: &str) -> Engine {
    Engine::new(Config::from_toml(config).unwrap()).unwrap()
}

fn methods(server: &Server) -> String {
    server.requests().iter().map(|request| &request.method().as_str()[..1]).collect()
}

/// An adapter makes the call with a configuration and a URL, and tells the outcome, status and body.
async fn run_table(adapter: impl AsyncFn(&str, String) -> String) {
    let (status, lost) = (Step::status, Step::close);
    let found = || status(200).body("found");
    for (script, requests, expected) in [
        (vec![status(201).body("new")], "P", "answered 201 new"),
        (vec![lost(), found()], "PG", "applied 200 found"),
        (vec![status(503), status(404), found()], "PGG", "applied 200 found"),
        (
            vec![lost(), status(404), status(404), status(201).body("new")],
            "PGGP",
            "answered 201 new",
        ),
        (vec![status(500).body("sorry"), status(404)], "PGG", "failed 500 sorry"),
        (
            vec![status(502).body("sorry"), status(500), lost(), status(401), status(503)],
            "PGGGG",
            "unknown 502 sorry",
        ),
        (
            vec![status(502).body("sorry"), status(404).header("age", "9")],
            "PGGGG",
            "unknown 502 sorry",
        ),
        (
            vec![status(502).body("sorry"), status(302).header("location", "/login")],
            "PGGGG",
            "unknown 502 sorry",
        ),
    ] {
        let server = server(script);
        let ended = adapter(&config(&server), server.url("/shops/7/refunds?draft=no")).await;
        assert_eq!((methods(&server).as_str(), ended.as_str()), (requests, expected));
        let seen = server.requests();
        for check in seen.iter().filter(|request| request.method() == "GET") {
            assert_eq!(check.uri(), "/shops/7/refunds/r%261%3D");
            let headers =
                ["authorization", "cache-control", "content-type", "stormless-attempt-id"];
            assert_eq!(
                headers.map(|name| check.header(name)),
                [Some("ann"), Some("no-cache"), None, None]
            );
            assert!(
                check.body().is_empty()
                    && check.header("x-request-id") == seen[0].header("x-request-id")
            );
        }
        if requests == "PGGP" {
            assert!(seen[2].at() - seen[0].at() >= ms(300) && seen[3].body() == BODY.as_bytes());
        }
    }
}

fn request(url: &str) -> http::request::Builder {
    http::Request::post(url)
        .header("authorization", "ann")
        .header("content-type", "application/json")
}

#[tokio::test]
async fn the_tower_layer_checks() {
    run_table(async |config, url| {
        let client = engine(config)
            .layer()
            .layer(HyperClient::new(Client::builder(TokioExecutor::new()).build_http()));
        let ended = tokio::spawn(client.oneshot(request(&url).body(BODY.to_owned()).unwrap()))
            .await
            .unwrap();
        let response = ended.unwrap_or_else(|error| error.into_response().unwrap());
        let (outcome, status) = (response.outcome().unwrap(), response.status().as_u16());
        let body = http_body_util::BodyExt::collect(response).await.unwrap().to_bytes();
        format!("{outcome} {status} {}", body.escape_ascii())
    })
    .await;
}

fn through_reqwest(config: &str, url: &str) -> reqwest_middleware::RequestBuilder {
    let client = engine(config).reqwest(reqwest::Client::builder().no_proxy()).unwrap().build();
    client
        .post(url)
        .header("authorization", "ann")
        .header("content-type", "application/json")
        .body(BODY)
}

#[tokio::test]
async fn the_reqwest_middleware_checks() {
    run_table(async |config, url| {
        let ended = through_reqwest(config, &url).send().await;
        let response =
            ended.unwrap_or_else(|error| error.into_stormless().unwrap().into_response().unwrap());
        format!(
            "{} {} {}",
            response.outcome().unwrap(),
            response.status().as_u16(),
            response.text().await.unwrap()
        )
    })
    .await;
}

#[tokio::test]
async fn send_checks() {
    run_table(async |config, url| {
        let ran = Sandbox::with_config(config)
            .send(&["--json", BODY, "-H", "Authorization: ann", &url])
            .await;
        let outcome = ran.report["outcome"].as_str().unwrap();
        assert_eq!(
            ran.code,
            match outcome {
                "unknown" => 3,
                "failed" => 1,
                _ => 0,
            }
        );
        format!("{outcome} {} {}", ran.report["status"], ran.text())
    })
    .await;
}

#[tokio::test]
async fn the_proxy_checks_and_gives_proof_of_a_write_that_it_found_absent() {
    run_table(async |config, _| {
        let proxy = Proxy::with_config(config, &[]).await;
        let request =
            request(&proxy.url("/shops/7/refunds?draft=no")).header("stormless-attempt-id", "mine");
        let answer = proxy.call(request, BODY).await;
        let outcome = answer.header("stormless-outcome").unwrap_or("answered");
        assert_eq!(answer.header("stormless-not-applied").is_some(), outcome == "failed");
        format!("{outcome} {} {}", answer.status, answer.body.escape_ascii())
    })
    .await;
}

#[tokio::test]
async fn a_write_that_is_delayed_and_lands_within_settle_is_made_once() {
    let mut has_landed = false;
    let service = Server::builder().start_with(move |request| {
        has_landed |= request.method() == "POST";
        Step::status(if has_landed { 200 } else { 404 })
    });
    let service = service.unwrap();
    let network =
        stormless_faults::Proxy::start(&service.url(""), [Fault::delay(ms(1500))]).unwrap();
    let config =
        config(&service).replace(&service.url(""), &network.url("")).replace("300ms", "3s");
    let ran = Sandbox::with_config(&config)
        .send(&["--json", BODY, "--attempt-timeout", "500ms", &network.url("/shops/7/refunds")])
        .await;
    assert_eq!(
        (ran.summary().as_str(), methods(&service).as_str()),
        ("exit 0 applied - x1", "GPG")
    );
    assert_eq!([0, 1].map(|at| ran.report["checks"][at]["found"].clone()), ["absent", "applied"]);
}

#[tokio::test]
async fn a_write_whose_body_lacks_the_value_is_not_sent() {
    let server = server([Step::status(201)]);
    let large = format!(r#"{{"reference":"a","hunter2":"{}"}}"#, "x".repeat(2000));
    let proxy = Proxy::with_config(&config(&server), &["--replay-limit", "1KiB"]).await;
    for body in [r#"{"other":"hunter2"}"#, r#"{"reference":".."}"#, "reference=hunter2", &large] {
        let ran = Sandbox::with_config(&config(&server))
            .send(&["--json", body, "--replay-limit", "1KiB", &server.url("/shops/7/refunds")])
            .await;
        assert_eq!(ran.summary(), "exit 2 failed not-transient x0");
        assert!(
            ran.stderr.contains("status check") && !ran.stderr.contains("hunter2"),
            "{}",
            ran.stderr
        );
        let answer = proxy.call(proxy.request("POST", "/shops/7/refunds"), body.to_owned()).await;
        assert_eq!(answer.summary(), "400 failed not-transient x0");
    }
    assert_eq!(server.request_count(), 0);
}

#[tokio::test]
async fn a_path_that_may_be_another_endpoints_is_not_looked_up() {
    let server = server([Step::close(), Step::status(404)]);
    let ran = Sandbox::with_config(&config(&server))
        .send(&["--json", BODY, &server.url("/shops/7/refunds/")])
        .await;
    assert_eq!(
        (ran.summary().as_str(), methods(&server).as_str()),
        ("exit 3 unknown unknown-result x1", "P")
    );
    assert!(ran.stderr.contains("offers no way to find out"));
}

#[tokio::test]
async fn send_prints_the_command_that_settles_its_write_without_the_credentials() {
    for (then, code, word) in
        [(200, 0, "applied\n"), (404, 1, "not applied\n"), (500, 3, "unknown\n")]
    {
        let server = server([
            Step::close(),
            Step::status(503).header("x-should-retry", "false"),
            Step::status(then),
        ]);
        let sandbox = Sandbox::new().file("our api.toml", config(&server));
        let secrets = ["--json", BODY, "-H", "Authorization: hunter2"];
        let url = server.url("/shops/7/refunds?token=hunter2");
        let ran = sandbox.send(&[&secrets[..], &["--config", "our api.toml", &url]].concat()).await;
        assert!(
            ran.code == 3
                && !ran.stderr.contains("hunter2")
                && ran.stderr.contains("the same body"),
            "{}",
            ran.stderr
        );

        let line = ran.stderr.split("stormless reconcile ").nth(1).unwrap().trim();
        let line = line.replace("'our api.toml'", "FILE");
        let words: Vec<_> = line
            .split(' ')
            .map(|word| if word == "FILE" { "our api.toml" } else { word })
            .collect();
        assert_eq!(sandbox.run(&[&["reconcile"], &words[..]].concat()).await.code, 2);
        let settled = sandbox.run(&[&["reconcile"], &words[..], &secrets].concat()).await;
        assert_eq!((settled.code, settled.text()), (code, word), "{}", settled.stderr);
        assert!(
            settled.took >= ms(if then == 404 { 300 } else { 0 })
                && methods(&server).matches('P').count() == 1
        );
    }
}

#[tokio::test]
async fn reconcile_refuses_an_endpoint_with_no_status_check() {
    let server = server([Step::status(200)]);
    let ran = Sandbox::new()
        .run(&[
            "reconcile",
            "--key",
            "k",
            "--first-sent",
            "2026-01-01T00:00:00Z",
            &server.url("/a"),
        ])
        .await;
    assert!(
        ran.code == 2 && ran.stderr.contains("--guard") && server.request_count() == 0,
        "{}",
        ran.stderr
    );
}

#[tokio::test]
async fn the_library_reconciles_and_never_sends_the_write() {
    let server = server([Step::status(200)]);
    let (url, write) = (server.url("/shops/7/refunds"), UnknownWrite::new(SystemTime::now()));
    let tower = engine(&config(&server))
        .layer()
        .layer(HyperClient::new(Client::builder(TokioExecutor::new()).build_http()));
    let by_tower = async |url: &str| {
        tokio::spawn(tower.reconcile(request(url).body(BODY.to_owned()).unwrap(), write.clone()))
            .await
            .unwrap()
    };
    let reports = [
        by_tower(&url).await,
        stormless::reqwest::reconcile(through_reqwest(&config(&server), &url), write.clone())
            .await
            .unwrap(),
        by_tower(&server.url("/unlisted")).await,
        stormless::reqwest::reconcile(through_reqwest("", &url), write.clone()).await.unwrap(),
    ];
    assert_eq!(
        reports.each_ref().map(Report::outcome),
        [Outcome::Applied, Outcome::Applied, Outcome::Unknown, Outcome::Unknown]
    );

    let bare = reqwest_middleware::ClientBuilder::new(
        reqwest::Client::builder().no_proxy().build().unwrap(),
    )
    .build();
    assert!(stormless::reqwest::reconcile(bare.post(&url).body(BODY), write).await.is_err());
    assert_eq!(methods(&server), "GGO");
}

#[tokio::test]
async fn the_hook_signs_each_check_as_what_it_is() {
    let server = server([Step::close(), Step::status(200)]);
    let engine = Engine::builder(Config::from_toml(&config(&server)).unwrap()).before_attempt(
        |mut request| async move {
            let signed = format!(
                "{} {} {}",
                request.is_status_check(),
                request.method(),
                request.uri().path()
            );
            request.headers_mut().insert("signature", signed.parse()?);
            Ok(request)
        },
    );
    let client =
        engine.build().unwrap().reqwest(reqwest::Client::builder().no_proxy()).unwrap().build();
    client.post(server.url("/shops/7/refunds")).body(BODY).send().await.unwrap();
    assert_eq!(
        server.requests()[1].header("signature"),
        Some("true GET /shops/7/refunds/r%261%3D")
    );
}

#[tokio::test]
async fn a_closure_takes_its_own_check() {
    for (findings, expected) in [
        (vec![CheckAnswer::Nothing, CheckAnswer::Applied(7)], (Outcome::Applied, Some(7), 1)),
        (vec![CheckAnswer::Absent, CheckAnswer::Absent], (Outcome::Answered, Some(2), 2)),
        (vec![CheckAnswer::RetryAfter(ms(60_000))], (Outcome::Unknown, None, 1)),
    ] {
        let engine = Engine::default();
        let ended = engine
            .operation("bank", Safety::StatusCheck)
            .status_check(ms(200), |check| {
                std::future::ready(findings[check.number() as usize - 1].clone())
            })
            .run(
                |attempt| {
                    std::future::ready(
                        Some(attempt.number()).filter(|number| *number > 1).ok_or(()),
                    )
                },
                |result, _| {
                    result.map_or(Signal::from_fault(stormless::Fault::Timeout), |_| {
                        Signal::success()
                    })
                },
            )
            .await;
        let (report, value) = ended.map_or_else(
            |error| (error.into_parts().0, None),
            |done| (done.report().clone(), Some(done.into_value())),
        );
        assert_eq!((report.outcome(), value, report.attempts().len()), expected);
    }
}

#[tokio::test]
async fn a_key_for_the_status_path_does_not_make_the_write_repeatable() {
    for (terms, flags, path) in [
        ("quoted = true", ["--idempotency-key", "k1", "-d", "a"], "/r/k1"),
        ("", ["-H", "Idempotency-Key: \"k1\"", "-d", "a"], "/r/k1"),
        ("json = '/k'", ["-X", "POST", "--json", r#"{"k":"\"k1\" "}"#], "/r/%22k1%22%20"),
    ] {
        let server = server([Step::close(), Step::status(200)]);
        let lines = format!(
            "safety = 'status-check'\nkey = {{ {terms} }}\nstatus_check = {{ path = '/r/{{key}}', settle = '1s' }}"
        );
        let ran = Sandbox::with_config(&contract(&server, "POST", "/r", &lines))
            .send(&[&flags[..], &[&server.url("/r")]].concat())
            .await;
        assert_eq!(
            (ran.summary().as_str(), server.requests()[1].uri().path()),
            ("exit 0 applied - x1", path)
        );
    }
}

#[tokio::test]
async fn a_success_that_was_cut_is_never_absent_and_its_confirmation_goes_to_the_file() {
    for (check, expected, file) in
        [(404, "exit 3 unknown unknown-result x1", "old"), (200, "exit 0 applied - x1", "found")]
    {
        let server =
            server([Step::status(201).body("ne").then_cut(), Step::status(check).body("found")]);
        let sandbox = Sandbox::with_config(&config(&server)).file("out", "old");
        let ran = sandbox
            .send(&[
                "--json",
                BODY,
                "-o",
                "out",
                "--deadline",
                "4s",
                &server.url("/shops/7/refunds"),
            ])
            .await;
        assert_eq!(
            (ran.summary().as_str(), &*std::fs::read_to_string(sandbox.path("out")).unwrap()),
            (expected, file)
        );
    }
}

#[tokio::test]
async fn a_rejection_whose_body_is_slow_or_large_is_whole_once_a_check_has_cleared_the_doubt() {
    let large = "x".repeat(400_000);
    for pieces in [["no ", "such sku"], ["", &large]] {
        let rejection = Step::status(400).chunks(pieces.map(str::to_owned), ms(300));
        let script = || [Step::close(), rejection.clone(), Step::status(404)];
        let lines = "safety = 'key'\nstatus_check = { path = '/orders/{key}', settle = '1ms' }";
        let service = server(script());
        let proxy = Proxy::with_config(&contract(&service, "POST", "/orders", lines), &[]).await;
        let answer = proxy.post("/orders").await;
        assert_eq!(answer.summary(), "400 answered - x2");
        assert_eq!(answer.body, pieces.concat());

        let service = server(script());
        let config = contract(&service, "POST", "/orders", lines);
        let response = through_reqwest(&config, &service.url("/orders")).send().await.unwrap();
        assert_eq!(response.outcome(), Some(Outcome::Answered));
        assert_eq!(response.text().await.unwrap(), pieces.concat());
    }
}

#[tokio::test]
async fn the_proxys_document_has_all_that_reconcile_needs_at_the_proxys_url() {
    let service = server([Step::close(), Step::status(500), Step::status(200)]);
    let lines = "safety = 'status-check'\nstatus_check = { path = '/orders/{key}', settle = '1ms' }
        policy = { max_attempts = 1 }";
    let config = contract(&service, "POST", "/orders", lines)
        .replace(&service.url(""), &format!("http://ann:pw@{}/v1", service.addr()));
    let proxy = Proxy::with_config(&config, &[]).await;
    let answer = proxy.post("/orders").await;
    let document: serde_json::Value = serde_json::from_slice(&answer.body).unwrap();
    let [key, first_sent] = ["key", "first_sent"].map(|name| document[name].as_str().unwrap());
    assert_eq!(Some(key), service.requests()[0].header("idempotency-key"));
    assert_eq!(Some(first_sent), answer.header("stormless-first-sent"));

    let (url, listen) = (proxy.url("/orders"), format!("listen = {}", proxy.addr.port()));
    proxy.kill().await;
    let sandbox = Sandbox::with_config(&config.replace("listen = 0", &listen));
    let ran = sandbox.run(&["reconcile", "--key", key, "--first-sent", first_sent, &url]).await;
    assert_eq!(ran.text(), "applied\n", "{}", ran.stderr);
    let check = &service.requests()[2];
    assert_eq!(check.uri().path(), format!("/v1/orders/{key}"));
    assert_eq!(check.header("authorization"), Some("Basic YW5uOnB3"));
}
