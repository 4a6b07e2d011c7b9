//! `stormless proxy --by-url`.

use std::{os::unix::fs::PermissionsExt, time::Instant};

use http::request::Builder;
use http_body_util::Full;
use hyper_util::rt::TokioIo;
use serde_json::{Value, json};
use stormless_faults::{Server, Step};
use tokio::net::UnixStream;

use crate::support::{
    Answer, Authority, PATIENCE, Proxy, Running, Sandbox, closed, contract, keyed, lines_of,
    server, until,
};

const SEED: &str = "000102030405060708090a0b0c0d0e0f101112131415161718191a1b1c1d1e1f";
const SEEDS_KEY: &str = "00010203-0405-4607-8809-0a0b0c0d0e0f";

/// A proxy on a unix socket.
struct OnSocket {
    process: Running,
    sandbox: Sandbox,
}

impl OnSocket {
    async fn start(sandbox: Sandbox, flags: &[&str]) -> Self {
        let process = sandbox.spawn(&[&["proxy", "--by-url", "unix:s"], flags].concat());
        process.until_logged("forwarding unix:s").await;
        Self { process, sandbox }
    }

    async fn call(&self, request: Builder, body: &'static str) -> Answer {
        let socket = TokioIo::new(UnixStream::connect(self.sandbox.path("s")).await.unwrap());
        let (mut sender, connection) = hyper::client::conn::http1::handshake(socket).await.unwrap();
        tokio::spawn(connection);
        let request = request.body(Full::new(body.as_bytes())).unwrap();
        Answer::read(sender.send_request(request).await.unwrap()).await
    }

    async fn describe(&self, request: Builder, body: &'static str) -> Value {
        let method = request.method_ref().unwrap().to_string();
        let question = request.method("OPTIONS").header("stormless-describe", method);
        serde_json::from_slice(&self.call(question, body).await.body).unwrap()
    }
}

fn request(method: &str, url: &str) -> Builder {
    Builder::new().method(method).uri(url)
}

fn upstream(name: &str, url: &str, lines: &str) -> String {
    format!("[[upstream]]\nname = '{name}'\nurl = '{url}'\n{lines}\n")
}

fn lost_once() -> Server {
    server([Step::close(), Step::status(201)])
}

#[tokio::test]
async fn a_client_with_http_proxy_reaches_each_upstream_under_its_own_contract() {
    let (orders, mail, other) = (lost_once(), lost_once(), lost_once());
    let config = keyed(&orders) + &upstream("mail", &mail.url("/v1"), "headers.x-token = 'm'");
    let proxy = Proxy::with_config(&config, &["--by-url", "0"]).await;
    let client = reqwest::Client::builder().proxy(reqwest::Proxy::http(proxy.url("")).unwrap());
    let client = client.build().unwrap();
    for (url, status) in
        [(orders.url("/orders"), 201), (mail.url("/v1/send?a=1"), 502), (other.url("/"), 421)]
    {
        assert_eq!(client.post(url).send().await.unwrap().status(), status);
    }
    assert_eq!([&orders, &mail, &other].map(Server::request_count), [2, 1, 0]);
    assert_eq!(mail.requests()[0].uri(), "/v1/send?a=1");
    assert_eq!(lines_of(&mail.requests(), "x-token"), [["m"]]);
    assert!(lines_of(&orders.requests(), "x-token").concat().is_empty());

    proxy.reload(&keyed(&other), "reloaded").await;
    assert_eq!(client.post(other.url("/orders")).send().await.unwrap().status(), 201);
    assert_eq!(client.post(orders.url("/orders")).send().await.unwrap().status(), 421);
}

#[tokio::test]
async fn a_url_that_is_not_clearly_one_upstreams_is_refused() {
    let service = server([Step::status(200)]);
    let config = [("a", "/v1"), ("b", "/twin"), ("c", "/twin")]
        .map(|(name, path)| upstream(name, &service.url(path), "headers.x-token = 't'"));
    let proxy = OnSocket::start(Sandbox::with_config(&config.concat()), &[]).await;
    let [ftp, https] = ["ftp", "https"].map(|it| service.url("/v1/a").replace("http", it));
    let paths = ["/v2", "/v1/../admin", "/V1/a", "/twin/a"].map(|path| service.url(path));
    for url in paths.iter().chain([&ftp, &https, &"/v1/a".into()]) {
        let answer = proxy.call(request("POST", url), "").await;
        assert_eq!(answer.summary(), "421 failed - x-", "{url}");
        assert_eq!(answer.header("stormless-error"), Some("misdirected"));
    }
    assert_eq!(proxy.call(request("CONNECT", "a.example:443"), "").await.status, 405);
    assert_eq!(service.request_count(), 0);
}

#[tokio::test]
async fn an_https_url_goes_over_tls_and_its_redirect_is_left_alone() {
    let authority = Authority::new();
    let moved = Step::status(302).header("location", "/v1/b").header("stormless-error", "theirs");
    let service = Server::builder().tls(authority.server(&["h2"])).start([moved]).unwrap();
    let config = upstream("a", &service.url("/v1"), "ca_file = 'ca.pem'\nrewrite_urls = true");
    let sandbox = Sandbox::with_config(&config).file("ca.pem", authority.pem());
    let proxy = OnSocket::start(sandbox, &[]).await;
    let answer = proxy.call(request("GET", &service.url("/v1/a")), "").await;
    assert_eq!(
        (answer.header("location"), answer.header("stormless-error")),
        (Some("/v1/b"), None)
    );
}

#[tokio::test]
async fn any_origin_is_only_for_an_owner_only_socket() {
    let ran = Sandbox::new().run(&["proxy", "--by-url", "0", "--any-origin"]).await;
    assert!(ran.code == 2 && ran.stderr.contains("unix:PATH"), "{}", ran.stderr);

    let (service, sandbox) = (lost_once(), Sandbox::new().after_shell("umask 0"));
    let proxy = OnSocket::start(sandbox, &["--any-origin"]).await;
    assert_eq!(proxy.sandbox.path("s").metadata().unwrap().permissions().mode() & 0o777, 0o600);
    let answer = proxy.call(request("POST", &service.url("/orders")), "a").await;
    assert_eq!(answer.summary(), "502 unknown unknown-result x1");
    assert_eq!(service.request_count(), 1);
    assert_eq!(proxy.call(request("GET", "http://127.0.0.1:99999/"), "").await.status, 400);
}

#[tokio::test]
async fn a_socket_is_taken_over_only_from_a_dead_proxy_and_is_removed_at_the_end() {
    let first = OnSocket::start(Sandbox::new().file("data", "x"), &["--any-origin"]).await;
    for taken in ["unix:s", "unix:data"] {
        let ran = first.sandbox.run(&["proxy", "--by-url", taken, "--any-origin"]).await;
        assert!(ran.stderr.contains(&format!("cannot listen on {taken}")), "{}", ran.stderr);
    }
    first.process.signal(rustix::process::Signal::KILL);
    let socket = first.sandbox.path("s");
    until("it has died", || std::os::unix::net::UnixStream::connect(&socket).is_err()).await;
    let second = OnSocket::start(first.sandbox, &["--any-origin"]).await;
    second.process.signal(rustix::process::Signal::TERM);
    assert_eq!(second.process.end().await.code, 0);
    assert!(!socket.exists() && second.sandbox.path("data").exists());
}

#[tokio::test]
async fn the_preset_is_for_unlisted_origins_only_and_each_has_its_own_budget() {
    let (listed, unlisted, down) = (lost_once(), lost_once(), closed());
    let sandbox = Sandbox::with_config(&upstream("a", &listed.url(""), ""));
    let proxy =
        OnSocket::start(sandbox, &["--any-origin", "--preset", "stripe", "--no-pauses"]).await;
    let mut stop = None;
    for _ in 0..20 {
        let answer = proxy.call(request("GET", &down.url("/")), "").await;
        stop = answer.header("stormless-stop").map(String::from);
    }
    assert_eq!(stop.as_deref(), Some("budget-exhausted"));
    assert_eq!(proxy.call(request("POST", &listed.url("/a")), "").await.status, 502);
    assert_eq!(proxy.call(request("POST", &unlisted.url("/a")), "").await.status, 201);
}

#[tokio::test]
async fn without_pauses_a_hint_is_not_waited_for_but_must_still_fit_the_deadline() {
    let throttled = |seconds| Step::status(429).header("retry-after", seconds);
    let service = server([throttled("25"), Step::status(200), throttled("3600")]);
    let proxy = Proxy::to(&service, &["--no-pauses"]).await;
    let began = Instant::now();
    assert_eq!(proxy.get("/").await.summary(), "200 answered - x2");
    assert_eq!(proxy.get("/").await.summary(), "429 failed deadline-exhausted x1");
    assert!(began.elapsed() < PATIENCE);
}

#[tokio::test]
async fn a_description_has_the_key_and_the_entry_of_the_call_and_sends_nothing() {
    let service = server([Step::close()]);
    let pop = "[[upstream.endpoint]]\nmethod = 'GET'\npath = '/pop'\nsafety = 'never'\n";
    let flags = ["--journal", "sqlite:writes.db", "--max-attempts", "1"];
    let proxy = OnSocket::start(Sandbox::with_config(&(keyed(&service) + pop)), &flags).await;
    let order = |token| {
        let order = request("POST", &service.url("/orders")).header("authorization", token);
        order.header("stormless-key-seed", SEED)
    };
    let answer = proxy.call(order("ann"), "a").await;
    assert_eq!(lines_of(&service.requests(), "idempotency-key"), [[SEEDS_KEY]]);
    assert!(lines_of(&service.requests(), "stormless-key-seed").concat().is_empty());

    let described = proxy.describe(order("ann"), "a").await;
    assert_eq!(described["key"], SEEDS_KEY);
    assert_eq!(described["journal_id"], answer.header("stormless-journal-id").unwrap());
    assert!(described["first_sent"].is_string());
    assert_eq!(proxy.describe(order("bob"), "a").await["journal_id"], Value::Null);
    assert_eq!(proxy.describe(order("ann"), "b").await["journal_id"], Value::Null);
    for (method, path, is_write) in
        [("GET", "/", false), ("GET", "/pop", true), ("POST", "/orders", true)]
    {
        assert_eq!(
            proxy.describe(request(method, &service.url(path)), "").await,
            json!({ "is_write": is_write, "key": null, "first_sent": null, "journal_id": null })
        );
    }
    assert_eq!(service.request_count(), 1);
}

#[tokio::test]
async fn a_seed_gives_no_key_to_a_resumed_or_an_unkeyed_write_and_bad_headers_are_refused() {
    let service = server([Step::status(201)]);
    let config = contract(&service, "POST", "/orders", "safety = 'key'");
    let proxy = OnSocket::start(Sandbox::with_config(&config), &[]).await;
    let post = |path| request("POST", &service.url(path));
    let seeded = |path| post(path).header("stormless-key-seed", SEED);
    let just_now = stormless_core::http::date::format(std::time::SystemTime::now());
    let resumed = seeded("/orders").header("stormless-first-sent", just_now);
    assert_eq!(proxy.call(resumed, "").await.header("stormless-outcome"), Some("unknown"));
    assert_eq!(proxy.describe(seeded("/other"), "").await["key"], Value::Null);
    for name in ["stormless-key-seed", "stormless-connect-timeout-ms", "stormless-describe"] {
        assert_eq!(proxy.call(post("/orders").header(name, "x"), "").await.status, 400, "{name}");
    }
    assert_eq!(service.request_count(), 0);
}
