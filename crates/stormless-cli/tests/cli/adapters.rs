//! One table of scenarios, run against every adapter of the engine on real sockets.

use std::{
    io,
    io::{Read, Write},
    net::{SocketAddr, TcpStream},
};

use http::{HeaderMap, Method, StatusCode};
use hyper_util::{client::legacy::Client, rt::TokioExecutor};
use stormless::{
    Attempt, Config, Engine, Error, Fault, Report, ResponseExt, Signal, hyper::HyperClient,
    reqwest::ErrorExt,
};
use stormless_faults::{Server, Step};
use tower::{Layer, ServiceExt};

use crate::support::{Proxy, Sandbox, closed, lines_of, server};

const BODY: &str = "sku=A1";

const CONFIG: &str = "
[policy]
deadline = '10s'
attempt_timeout = '1s'
base = '5ms'

[[upstream]]
name = 'orders'
url = 'URL'
listen = 0

[[upstream.endpoint]]
method = 'POST'
path = '/keyed'
safety = 'key'
key = { retention = '5s' }

[[upstream.endpoint]]
method = 'POST'
path = '/throttles-first'
not_applied = [429]

[[upstream.endpoint]]
method = 'GET'
path = '/pay'
safety = 'never'
";

struct Scenario {
    request: &'static str,
    /// None for a port that refuses connections.
    script: Option<Vec<Step>>,
    /// The outcome, the stop reason, the attempts and the last status.
    expected: &'static str,
    /// The same for a reqwest client that the user built, where the docs say that it differs.
    without_proof: Option<&'static str>,
}

fn scenarios() -> Vec<Scenario> {
    let row = |request, script: &[Step], expected| Scenario {
        request,
        script: (!script.is_empty()).then(|| script.to_vec()),
        expected,
        without_proof: None,
    };
    let (status, lost) = (Step::status, Step::close);
    let wait = |code, secs| status(code).header("retry-after", secs);
    vec![
        row("GET /a", &[status(200)], "answered - x1 200"),
        row("GET /a", &[status(503), lost(), Step::stall(), status(200)], "answered - x4 200"),
        row("GET /a", &[wait(429, "0.1"), status(200)], "answered - x2 200"),
        row("GET /a", &[wait(429, "3600")], "failed deadline-exhausted x1 429"),
        row("GET /a", &[status(503)], "failed max-attempts x4 503"),
        row("GET /a", &[status(500)], "failed not-transient x1 500"),
        row(
            "GET /a",
            &[status(503).header("x-should-retry", "false")],
            "failed server-refused x1 503",
        ),
        row("GET /a", &[status(401)], "answered - x1 401"),
        row("GET /a", &[], "failed max-attempts x4 -"),
        row("GET /pay", &[status(503)], "unknown unknown-result x1 503"),
        row("POST /a", &[status(400)], "answered - x1 400"),
        row("POST /a", &[lost()], "unknown unknown-result x1 -"),
        row("POST /a", &[Step::stall()], "unknown unknown-result x1 -"),
        row("POST /a", &[status(503)], "unknown unknown-result x1 503"),
        row(
            "POST /a",
            &[status(200).header("stormless-outcome", "unknown")],
            "unknown unknown-result x1 200",
        ),
        row("PUT /a", &[lost(), status(204)], "answered - x2 204"),
        row("PUT /a", &[lost(), status(412)], "unknown not-transient x2 412"),
        row("POST /keyed", &[lost(), status(409), status(201)], "answered - x3 201"),
        row(
            "POST /keyed",
            &[lost(), status(402).header("idempotent-replayed", "true")],
            "answered - x2 402",
        ),
        row("POST /keyed", &[status(409)], "answered - x1 409"),
        row("POST /keyed", &[wait(503, "6")], "unknown key-expired x1 503"),
        Scenario {
            without_proof: Some("unknown unknown-result x1 -"),
            ..row("POST /a", &[], "failed max-attempts x4 -")
        },
        Scenario {
            without_proof: Some("unknown unknown-result x1 429"),
            ..row("POST /throttles-first", &[status(429), status(201)], "answered - x2 201")
        },
    ]
}

/// One scenario's call, as an adapter is to make it.
struct Call {
    config: String,
    method: Method,
    path: &'static str,
    addr: SocketAddr,
}

impl Call {
    fn engine(&self) -> Engine {
        Engine::new(Config::from_toml(&self.config).unwrap()).unwrap()
    }

    fn url(&self) -> String {
        format!("http://{}{}", self.addr, self.path)
    }
}

async fn run_table(has_proof: bool, adapter: impl AsyncFn(Call) -> String) {
    for Scenario { request, script, expected, without_proof } in scenarios() {
        let server: Server = script.clone().map_or_else(closed, server);
        let (method, path) = request.split_once(' ').unwrap();
        let config = CONFIG.replace("URL", &server.url(""));
        let found =
            adapter(Call { config, method: method.parse().unwrap(), path, addr: server.addr() })
                .await;
        assert_eq!(
            found,
            without_proof.filter(|_| !has_proof).unwrap_or(expected),
            "{request}: {script:?}"
        );

        let requests = server.requests();
        assert!(
            script.is_none() || found.contains(&format!("x{} ", requests.len())),
            "{request}: {}",
            requests.len()
        );
        assert!(requests.iter().all(|request| request.body() == BODY.as_bytes()));
        let keys = lines_of(&requests, "idempotency-key");
        assert!(
            keys.iter().all(|key| *key == keys[0] && key.len() == usize::from(path == "/keyed")),
            "{keys:?}"
        );
    }
}

fn line(outcome: &str, stop: Option<&str>, attempts: usize, status: Option<u16>) -> String {
    format!(
        "{outcome} {} x{attempts} {}",
        stop.unwrap_or("-"),
        status.map_or("-".into(), |status| status.to_string())
    )
}

/// Also checks that `unknown` is an error, and that a response with any other outcome is not.
fn ended<R>(
    result: Result<(Report, R), Error<R>>,
    status: impl Fn(R) -> Option<StatusCode>,
) -> String {
    let is_error = result.is_err();
    let (report, last) =
        result.map_or_else(Error::into_parts, |(report, last)| (report, Some(last)));
    let (status, is_unknown) =
        (last.and_then(status), report.outcome() == stormless::Outcome::Unknown);
    assert_eq!(
        (is_error, report.first_sent().is_some()),
        (is_unknown || status.is_none(), is_unknown)
    );
    line(
        report.outcome().as_str(),
        report.stop_reason().map(|stop| stop.as_str()),
        report.attempts().len(),
        status.map(Into::into),
    )
}

#[tokio::test]
async fn the_tower_layer() {
    run_table(true, async |call| {
        let client = call
            .engine()
            .layer()
            .layer(HyperClient::new(Client::builder(TokioExecutor::new()).build_http()));
        let request = http::Request::builder()
            .uri(call.url())
            .method(call.method)
            .body(BODY.to_owned())
            .unwrap();
        let result = tokio::spawn(client.oneshot(request)).await.unwrap();
        ended(result.map(|response| (response.report().unwrap().clone(), response)), |response| {
            Some(response.status())
        })
    })
    .await;
}

async fn through_reqwest(call: Call, client: reqwest_middleware::ClientBuilder) -> String {
    let result =
        tokio::spawn(client.build().request(call.method.clone(), call.url()).body(BODY).send())
            .await
            .unwrap();
    let result = result.map(|response| (response.report().unwrap().clone(), response));
    ended(result.map_err(|error| error.into_stormless().unwrap()), |response| {
        Some(response.status())
    })
}

#[tokio::test]
async fn reqwest_as_the_engine_builds_it() {
    run_table(true, async |call| {
        let client = call.engine().reqwest(reqwest::Client::builder().no_proxy()).unwrap();
        through_reqwest(call, client).await
    })
    .await;
}

#[tokio::test]
async fn reqwest_as_the_user_built_it() {
    run_table(false, async |call| {
        let client = reqwest::Client::builder().no_proxy().build().unwrap();
        let client =
            reqwest_middleware::ClientBuilder::new(client).with(call.engine().middleware());
        through_reqwest(call, client).await
    })
    .await;
}

type Head = (StatusCode, HeaderMap);

/// An SDK of sorts, which blocks.
fn sdk(call: &Call, key: Option<&str>, limit: std::time::Duration) -> Result<Head, Signal> {
    let mut socket = TcpStream::connect(call.addr)
        .map_err(|_| Signal::from_fault(Fault::Connect).not_applied())?;
    let key = key.map(|key| format!("idempotency-key: {key}\r\n")).unwrap_or_default();
    let request = format!(
        "{} {} HTTP/1.0\r\n{key}content-length: {}\r\n\r\n{BODY}",
        call.method,
        call.path,
        BODY.len()
    );
    let mut answer = Vec::new();
    let mut exchange = || -> io::Result<usize> {
        socket.set_read_timeout(Some(limit))?;
        socket.write_all(request.as_bytes())?;
        socket.read_to_end(&mut answer)
    };
    exchange()
        .ok()
        .filter(|length| *length > 0)
        .ok_or(Signal::from_fault(Fault::ConnectionLost))?;
    let mut lines = [httparse::EMPTY_HEADER; 16];
    let mut head = httparse::Response::new(&mut lines);
    head.parse(&answer).unwrap();
    let headers = head
        .headers
        .iter()
        .map(|line| (line.name.parse().unwrap(), line.value.try_into().unwrap()));
    Ok((head.code.unwrap().try_into().unwrap(), headers.collect()))
}

fn classify(result: &Result<Head, Signal>, attempt: &Attempt<'_>) -> Signal {
    result
        .as_ref()
        .map_or_else(|signal| *signal, |(status, headers)| attempt.read_head(*status, headers))
}

fn operation_ended(
    result: Result<stormless::Reported<Head>, Error<Result<Head, Signal>>>,
) -> String {
    let result =
        result.map(stormless::Reported::into_parts).map(|(report, head)| (report, Ok(head)));
    ended(result, |last| last.ok().map(|(status, _)| status))
}

#[tokio::test]
async fn an_async_closure() {
    run_table(true, async |call| {
        let call = std::sync::Arc::new(call);
        let running = tokio::spawn(async move {
            let attempt = |attempt: Attempt<'_>| {
                // The engine's own timer is to end a stalled attempt.
                let (call, key, limit) =
                    (call.clone(), attempt.key().cloned(), attempt.time_limit() * 2);
                async move {
                    tokio::task::spawn_blocking(move || {
                        sdk(&call, key.as_ref().map(|key| key.expose()), limit)
                    })
                    .await
                    .unwrap()
                }
            };
            operation_ended(
                call.engine()
                    .operation_for("orders", &call.method, call.path)
                    .unwrap()
                    .run(attempt, classify)
                    .await,
            )
        });
        running.await.unwrap()
    })
    .await;
}

#[tokio::test]
async fn a_blocking_closure() {
    run_table(true, async |call| {
        // A thread of its own has no runtime.
        let running = std::thread::spawn(move || {
            let attempt = |attempt: Attempt<'_>| {
                sdk(&call, attempt.key().map(|key| key.expose()), attempt.time_limit())
            };
            operation_ended(
                call.engine()
                    .operation_for("orders", &call.method, call.path)
                    .unwrap()
                    .run_blocking(attempt, classify),
            )
        });
        running.join().unwrap()
    })
    .await;
}

#[tokio::test]
async fn the_send_command() {
    run_table(true, async |call| {
        let report = Sandbox::with_config(&call.config)
            .send(&["-X", call.method.as_str(), "-d", BODY, &call.url()])
            .await
            .report;
        let status = report["status"].as_u64().map(|status| status as u16);
        line(
            report["outcome"].as_str().unwrap(),
            report["stop"].as_str(),
            report["attempts"].as_array().unwrap().len(),
            status,
        )
    })
    .await;
}

#[tokio::test]
async fn the_proxy() {
    run_table(true, async |call| {
        let proxy = Proxy::with_config(&call.config, &[]).await;
        let answer = proxy.call(proxy.request(call.method.as_str(), call.path), BODY).await;
        let status = Some(answer.status)
            .filter(|_| answer.header("content-type") != Some("application/problem+json"));
        let attempts =
            answer.header("stormless-attempts").map_or(1, |count| count.parse().unwrap());
        line(
            answer.header("stormless-outcome").unwrap_or("answered"),
            answer.header("stormless-stop"),
            attempts,
            status,
        )
    })
    .await;
}
