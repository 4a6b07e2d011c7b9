//! What is special to the sidecar: forwarding, flags, its admin port and its shutdown.

use rustix::process::Signal;
use stormless_faults::{Server, Step};

use super::setup::{Keys, Kind, server_url, verdict};
use crate::support::{Authority, Proxy, Sandbox, closed, keyed, ms, noise, server, until};

#[tokio::test]
async fn requests_without_a_key_to_honour_are_passed_on_with_their_host() {
    let (keys, service) = (Keys::new(Kind::Memory).await, server([]));
    let guard = keys.guard(&service, &[]).await;
    for request in [
        guard.request("POST", "/"),
        guard.request("GET", "/").header("idempotency-key", "a b"),
        keys.request(&guard, "k"),
    ] {
        let request = request.header("host", "shop.example").header("x-forwarded-for", "192.0.2.1");
        assert_eq!(guard.call(request, "").await.status, 200);
    }
    assert!(service.requests().iter().all(|request| (
        request.header("host"),
        request.header("x-forwarded-for")
    ) == (
        Some("shop.example"),
        Some("192.0.2.1")
    )));
    let guard = guard.over_http2();
    guard.get("/").await;
    assert_eq!(service.requests()[3].header("host"), Some(guard.addr.to_string().as_str()));
}

#[tokio::test]
async fn bad_keys_and_bodies_run_nothing_and_claim_nothing() {
    let (keys, service) = (Keys::new(Kind::Sqlite).await, server([Step::status(201).body("made")]));
    let guard = keys.guard(&service, &["--require-key"]).await;
    let bare = || guard.request("POST", "/orders").header("authorization", "ann");
    for (request, expected) in [
        (bare(), "400 key-missing"),
        (bare().header("idempotency-key", ""), "400 key-malformed"),
        (bare().header("idempotency-key", "k".repeat(256)), "400 key-malformed"),
        (keys.request(&guard, "k").header("idempotency-key", "second"), "400 key-malformed"),
    ] {
        let answer = guard.call(request, "sku").await;
        assert_eq!(
            (verdict(&answer).as_str(), answer.header("content-type")),
            (expected, Some("application/problem+json"))
        );
    }
    let too_large = keys.raw("k").replace("content-length: 3", "content-length: 10485761");
    assert!(guard.raw(too_large).await.read_through("\r\n").await.starts_with("HTTP/1.1 413"));
    let broken = guard.raw(keys.raw("k").replace("content-length: 3", "content-length: 9")).await;
    tokio::time::sleep(ms(200)).await;
    drop(broken);

    assert_eq!((service.request_count(), keys.post(&guard, "k").await.as_str()), (0, "201 made"));
    let largest = noise(10 << 20);
    let json = keys.request(&guard, "largest").header("content-type", "application/json");
    assert!(
        guard.call(json, largest.clone()).await.status == 201
            && service.requests()[1].body() == largest
    );
}

#[tokio::test]
async fn a_lost_answer_is_replayed_to_the_proxys_retry() {
    let (keys, service) =
        (Keys::new(Kind::Sqlite).await, server([Step::status(201).body("once").after(ms(1500))]));
    let guard = keys.guard(&service, &[]).await;
    let proxy = Proxy::with_config(
        &keyed(&service).replace(&service.url(""), &guard.url("")),
        &["--attempt-timeout", "1s"],
    )
    .await;
    let answer =
        proxy.call(proxy.request("POST", "/orders").header("x-api-key", "ann"), "sku").await;
    assert_eq!(
        (verdict(&answer).as_str(), answer.header("stormless-outcome"), service.request_count()),
        ("201 once replayed", Some("answered"), 1)
    );
}

#[tokio::test]
async fn queued_requests_whose_callers_have_left_are_never_forwarded() {
    let (keys, service) = (
        Keys::new(Kind::Memory).await,
        server([Step::status(200).after(ms(3000)), Step::status(200)]),
    );
    let guard = keys.guard(&service, &["--max-in-flight", "1", "--admin", "0"]).await;
    let _stalled = guard.raw("POST / HTTP/1.1\r\ncontent-length: 9\r\n\r\nx").await;
    let mut running = guard.raw("GET / HTTP/1.1\r\n\r\n").await;
    until("it runs", || service.request_count() == 1).await;
    let waiting = (
        guard.raw(keys.raw("k")).await,
        guard
            .raw(
                [&b"POST / HTTP/1.1\r\ncontent-length: 300000\r\n\r\n"[..], &noise(300_000)]
                    .concat(),
            )
            .await,
    );
    guard.until_metric("stormless_guard_queued", 2.0).await;
    drop(waiting);
    let hurried =
        guard.call(keys.request(&guard, "k").header("stormless-timeout-ms", 100), "sku").await;
    assert_eq!(verdict(&hurried), "504 caller-timeout proof");

    running.read_through("\r\n\r\n").await;
    guard.call(keys.request(&guard, "k").header("stormless-timeout-ms", 9000), "sku").await;
    let requests = service.requests();
    assert!(
        requests.len() == 2
            && (1..9000)
                .contains(&requests[1].header("stormless-timeout-ms").unwrap().parse().unwrap())
    );
    assert_eq!(guard.metric("stormless_guard_queued").await, Some(0.0));
}

#[tokio::test]
async fn idle_connections_to_the_service_are_dropped_and_proxy_variables_are_ignored() {
    let (authority, tunnel) = (Authority::new(), closed());
    let service = Server::builder().tls(authority.server(&[])).start([]).unwrap();
    let sandbox = Sandbox::new().file("ca.pem", authority.pem()).env("HTTPS_PROXY", tunnel.url(""));
    let guard = Proxy::launch(
        sandbox,
        &["guard", "--upstream", &service.url(""), "--listen", "0", "--ca-file", "ca.pem"],
    )
    .await;
    assert_eq!(guard.get("/").await.status, 200);
    tokio::time::timeout(
        ms(8000),
        until("the connection is dropped", || service.open_connections() == 0),
    )
    .await
    .unwrap();
}

#[tokio::test]
async fn metrics_count_what_became_of_each_request() {
    let (keys, service) = (
        Keys::new(Kind::Memory).await,
        server([Step::status(201), Step::status(401), Step::close(), Step::status(200)]),
    );
    let guard = keys.guard(&service, &["--admin", "0"]).await;
    let count = async |result| {
        guard.metric(&format!("stormless_guard_requests_total{{result=\"{result}\"}}")).await
    };
    assert_eq!((count("unknown").await, guard.admin("/healthz").await.0), (Some(0.0), 200));
    for name in ["a", "a", "b", "c", "c"] {
        keys.post(&guard, name).await;
    }
    guard.get("/").await;
    for result in ["ran", "replayed", "released", "unknown", "key-unknown", "passed"] {
        assert_eq!(count(result).await, Some(1.0), "{result}");
    }
}

#[tokio::test]
async fn sigterm_waits_for_a_run_whose_caller_has_left() {
    let (keys, service) =
        (Keys::new(Kind::Sqlite).await, server([Step::status(201).body("late").after(ms(1500))]));
    let guard = keys.guard(&service, &[]).await;
    let caller = guard.raw(keys.raw("k")).await;
    until("it runs", || service.request_count() == 1).await;
    drop(caller);
    guard.process.signal(Signal::HUP);
    let ran = guard.stop().await;
    assert!(ran.code == 0 && ran.stderr.contains("drained"), "{}", ran.stderr);
    assert_eq!(keys.post(&keys.guard(&service, &[]).await, "k").await, "201 late replayed");
}

#[tokio::test]
async fn a_full_disk_gives_503_and_never_an_unprotected_run() {
    let (keys, service) = (Keys::new(Kind::Sqlite).await, server([Step::status(201)]));
    // A write past this limit fails as one to a full disk does.
    let sandbox =
        Sandbox::new().env("STORMLESS_STORE", &keys.url).after_shell("trap '' XFSZ; ulimit -f 400");
    let guard =
        Proxy::launch(sandbox, &["guard", "--upstream", &service.url(""), "--listen", "0"]).await;
    let mut verdicts = Vec::new();
    for name in 0..40 {
        verdicts.push(keys.post(&guard, &name.to_string()).await);
    }
    let ran = service.request_count();
    assert!(
        (1..30).contains(&ran) && verdicts[..ran].iter().all(|verdict| verdict == "201 "),
        "{verdicts:?}"
    );
    assert!(
        verdicts[ran..].iter().all(|verdict| verdict == "503 store-unavailable proof later"),
        "{verdicts:?}"
    );
    guard.kill().await;

    let guard = keys.guard(&service, &[]).await;
    for name in 0..ran {
        keys.post(&guard, &name.to_string()).await;
    }
    assert_eq!(service.request_count(), ran);
}

#[tokio::test]
async fn the_default_store_is_a_file_and_only_on_loopback() {
    let (service, sandbox) = (server([]), Sandbox::new());
    let (url, file) = (service.url(""), sandbox.path("stormless-keys.db"));
    let refused = sandbox.run(&["guard", "--upstream", &url, "--listen", "0.0.0.0:0"]).await;
    assert!(
        refused.code == 2 && refused.stderr.contains("--store") && !file.exists(),
        "{}",
        refused.stderr
    );
    let _guard = Proxy::launch(sandbox, &["guard", "--upstream", &url, "--listen", "0"]).await;
    assert!(file.exists());
}

#[tokio::test]
async fn a_store_that_cannot_be_used_is_refused_without_showing_its_password() {
    let (dead, sandbox) = (
        closed(),
        Sandbox::new()
            .file("text.db", "not a database, though it is long enough for one\n".repeat(5)),
    );
    let (addr, url) = (dead.addr(), dead.url(""));
    for (store, words) in [
        (format!("postgres://ann:hunter2@{addr}/keys?x=hunter2"), "refused"),
        (format!("postgres://ann:hunter2@{addr}/keys?sslmode=hunter2"), "not valid"),
        (format!("redis://:hunter2@{addr}"), "refused"),
        (format!("redis://:hunter2@{addr}/hunter2"), "not valid"),
        (format!("mysql://ann:hunter2@{addr}"), "expected sqlite:PATH"),
        ("sqlite::memory:".into(), "expected sqlite:PATH"),
        ("sqlite:text.db".into(), "not a SQLite database"),
        ("sqlite:missing/keys.db".into(), "missing/keys.db"),
    ] {
        let ran = sandbox
            .run(&[
                "guard",
                "--upstream",
                &url,
                "--listen",
                "0",
                "--store-wait",
                "0s",
                "--log-level",
                "trace",
                "--store",
                &store,
            ])
            .await;
        assert!(
            ran.code == 2 && ran.stderr.contains(words) && !ran.stderr.contains("hunter2"),
            "{}",
            ran.stderr
        );
    }
    let help = Sandbox::new()
        .env("STORMLESS_STORE", "redis://:hunter2@localhost")
        .run(&["guard", "--help"])
        .await;
    assert!(help.text().contains("STORMLESS_STORE") && !help.text().contains("hunter2"));
}

#[tokio::test]
async fn the_schema_is_printed() {
    let ran = Sandbox::new().run(&["guard", "--print-schema"]).await;
    assert_eq!((ran.code, ran.text()), (0, stormless_guard::store::PostgresStore::SCHEMA));
}

#[tokio::test]
#[ignore = "needs Redis: run .ci/with-stores"]
async fn a_redis_that_may_forget_keys_draws_a_warning() {
    let (keys, service) = (Keys::new(Kind::Redis).await, server([]));
    assert!(!keys.guard(&service, &[]).await.stop().await.stderr.contains("WARN"));

    let socket = keys.folder.path("redis.sock");
    let mut careless = tokio::process::Command::new("redis-server");
    careless
        .args(["--port", "0", "--save", "", "--maxmemory-policy", "allkeys-lru", "--unixsocket"])
        .arg(&socket);
    let _careless =
        careless.stdout(std::process::Stdio::null()).kill_on_drop(true).spawn().unwrap();
    until("it listens", || std::os::unix::net::UnixStream::connect(&socket).is_ok()).await;
    let store = format!("redis+unix://{}", socket.display());
    let log = keys.guard(&service, &["--store", &store]).await.stop().await.stderr;
    assert!(
        ["maxmemory-policy noeviction", "appendonly yes", "appendfsync always"]
            .iter()
            .all(|setting| log.contains(setting)),
        "{log}"
    );
}

#[tokio::test]
#[ignore = "needs PostgreSQL and Redis: run .ci/with-stores"]
async fn a_wrong_password_is_refused_without_being_shown() {
    for variable in ["STORMLESS_TEST_POSTGRES", "STORMLESS_TEST_REDIS"] {
        let store = server_url(variable).replace('@', "hunter2@");
        let ran = Sandbox::new()
            .run(&["guard", "--upstream", &closed().url(""), "--listen", "0", "--store", &store])
            .await;
        assert!(
            ran.code == 2 && ran.stderr.contains("password") && !ran.stderr.contains("hunter2"),
            "{}",
            ran.stderr
        );
    }
}
