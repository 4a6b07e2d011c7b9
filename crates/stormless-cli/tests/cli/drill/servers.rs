//! Drills of a server's keys.

use std::{
    collections::HashMap,
    sync::{Arc, Mutex},
};

use axum::{
    Router,
    extract::State,
    routing::{get, post},
};
use http::{HeaderMap, StatusCode};
use stormless_faults::Step;

use super::{Drilled, drill};
use crate::support::{Proxy, Sandbox, closed, ms, server};

#[derive(Clone, Copy, PartialEq)]
enum Flaw {
    None,
    IgnoresKeys,
    IgnoresBody,
    /// It records a key only after the work.
    ClaimsLate,
    /// Its handler ends when the caller hangs up, and leaves the key claimed.
    StopsWithCaller,
    /// The same, but the key is freed, after the write.
    ForgetsWithCaller,
    /// It ignores keys, and its responses have no id.
    SaysNothing,
    /// It ignores keys, and its responses have only a clock that ticks after its first write.
    SaysTheTime,
    /// A twin writes too, and its response is lost at a gateway.
    LosesTwins,
}

#[derive(Default)]
struct Books {
    writes: usize,
    /// The body, and the response once there is one.
    keys: HashMap<String, (String, Option<String>)>,
}

type Shop = (Flaw, Arc<Mutex<Books>>);

struct Claim(Shop, String);

impl Drop for Claim {
    fn drop(&mut self) {
        let mut books = self.0.1.lock().unwrap();
        if self.0.0 == Flaw::ForgetsWithCaller && books.keys[&self.1].1.is_none() {
            books.keys.remove(&self.1);
        }
    }
}

async fn order(
    State((flaw, books)): State<Shop>,
    headers: HeaderMap,
    body: String,
) -> (StatusCode, String) {
    let key = headers["idempotency-key"].to_str().unwrap().to_owned();
    let id = {
        let mut books = books.lock().unwrap();
        match books.keys.get(&key) {
            _ if matches!(flaw, Flaw::IgnoresKeys | Flaw::SaysNothing | Flaw::SaysTheTime) => {}
            Some((first, _)) if *first != body && flaw != Flaw::IgnoresBody => {
                return (StatusCode::UNPROCESSABLE_ENTITY, String::new());
            }
            Some((_, Some(answer))) => return (StatusCode::CREATED, answer.clone()),
            Some(_) if flaw == Flaw::LosesTwins => {
                books.writes += 1;
                return (StatusCode::BAD_GATEWAY, String::new());
            }
            Some(_) if flaw != Flaw::ClaimsLate => return (StatusCode::CONFLICT, String::new()),
            _ => drop(books.keys.insert(key.clone(), (body.clone(), None))),
        }
        books.writes += 1;
        books.writes
    };
    let work = async move {
        let claim = Claim((flaw, books), key);
        tokio::time::sleep(ms(300)).await;
        let answer = match flaw {
            Flaw::SaysNothing => "ok".into(),
            Flaw::SaysTheTime => format!("{{\"at\":{}}}", id.min(2)),
            _ => format!("{{\"id\":{id}}}"),
        };
        claim.0.1.lock().unwrap().keys.insert(claim.1.clone(), (body, Some(answer.clone())));
        (StatusCode::CREATED, answer)
    };
    match flaw {
        Flaw::StopsWithCaller | Flaw::ForgetsWithCaller => work.await,
        _ => tokio::spawn(work).await.unwrap(),
    }
}

async fn shop(flaw: Flaw) -> String {
    let count = async |State((_, books)): State<Shop>| books.lock().unwrap().writes.to_string();
    let page =
        async |State((_, books)): State<Shop>| books.lock().unwrap().writes.min(2).to_string();
    let app = Router::new()
        .route("/orders", post(order).get(count))
        .route("/first-page", get(page))
        .with_state((flaw, Arc::default()));
    let listener = tokio::net::TcpListener::bind("127.0.0.1:0").await.unwrap();
    let url = format!("http://{}", listener.local_addr().unwrap());
    tokio::spawn(axum::serve(listener, app).into_future());
    url
}

async fn drill_at(url: &str, flags: &[&str]) -> Drilled {
    let args =
        ["--server", &format!("{url}/orders"), "-d", "{\"sku\":1}", "--deadline", "3s", "--yes"];
    drill(&Sandbox::new(), &[&args, flags].concat()).await
}

async fn flawed(flaw: Flaw, flags: &[&str]) -> Drilled {
    drill_at(&shop(flaw).await, flags).await
}

#[tokio::test]
async fn each_flaw_fails_its_checks() {
    let (sound, no_keys, no_body, late, stops) = tokio::join!(
        flawed(Flaw::None, &["--count", "/orders"]),
        flawed(Flaw::IgnoresKeys, &[]),
        flawed(Flaw::IgnoresBody, &[]),
        flawed(Flaw::ClaimsLate, &["--only", "replay,other-payload,concurrent"]),
        flawed(Flaw::StopsWithCaller, &[]),
    );
    sound.assert_fails("");
    no_keys.assert_fails("replay other-payload concurrent hang-up");
    assert_eq!(no_keys.line(0, "concurrent"), "fail 24 24 21");
    let wrote = |drilled: &Drilled| {
        drilled.finding(0, "replay")["calls"][0]["attempts"][1]["wrote"].as_bool()
    };
    assert_eq!([wrote(&sound), wrote(&no_keys)], [Some(false), Some(true)]);
    no_body.assert_fails("other-payload");
    late.assert_fails("concurrent");
    stops.assert_fails("hang-up");
}

#[tokio::test]
async fn what_the_answers_hide_is_said_and_a_count_reveals_it() {
    let (blind, counted, forgets, forgets_counted) = tokio::join!(
        flawed(Flaw::SaysNothing, &["--only", "replay"]),
        flawed(Flaw::SaysNothing, &["--only", "replay", "--count", "/orders"]),
        flawed(Flaw::ForgetsWithCaller, &["--only", "hang-up"]),
        flawed(Flaw::ForgetsWithCaller, &["--only", "hang-up", "--count", "/orders"]),
    );
    assert_eq!((blind.code, blind.line(0, "replay")), (3, "unknown 2 null null".into()));
    assert_eq!(counted.line(0, "replay"), "fail 2 2 1");
    assert!(forgets.detail(0, "hang-up").contains("cannot be known"));
    assert_eq!((forgets.code, forgets.with("unknown")), (3, "hang-up".into()));
    assert!(forgets.finding(0, "hang-up")["duplicates"].is_null());
    forgets_counted.assert_fails("hang-up");
}

#[tokio::test]
async fn a_count_that_misses_writes_passes_nothing() {
    let flags = ["--only", "replay", "--count", "/first-page"];
    let (no_keys, blind) =
        tokio::join!(flawed(Flaw::IgnoresKeys, &flags), flawed(Flaw::SaysNothing, &flags));
    assert_eq!(no_keys.line(0, "replay"), "fail 2 2 1");
    assert_eq!(blind.line(0, "replay"), "unknown 2 null null");
    assert!(blind.detail(0, "replay").contains("--count rose by 0"));
}

#[tokio::test]
async fn twins_whose_writes_no_answer_shows_do_not_pass() {
    let (lost, counted, clock) = tokio::join!(
        flawed(Flaw::LosesTwins, &["--only", "concurrent"]),
        flawed(Flaw::LosesTwins, &["--only", "concurrent", "--count", "/orders"]),
        flawed(Flaw::SaysTheTime, &["--only", "replay,concurrent"]),
    );
    assert_eq!(lost.line(0, "concurrent"), "unknown 24 null null");
    counted.assert_fails("concurrent");
    assert_eq!(clock.with("unknown"), "replay concurrent");
}

#[tokio::test]
async fn an_answer_that_beats_the_hang_up_proves_nothing() {
    let slow = || Step::status(201).after(ms(2000));
    let real = server([slow(), slow(), Step::status(201), Step::status(201)]);
    let drilled = drill_at(&real.url(""), &["--only", "hang-up"]).await;
    assert_eq!(drilled.line(0, "hang-up"), "unknown 2 null null");
    assert!(drilled.detail(0, "hang-up").contains("before the drill could hang up"));
}

#[tokio::test]
async fn the_guard_mends_a_server_that_ignores_keys_and_the_warning_has_the_writes() {
    let url = shop(Flaw::IgnoresKeys).await;
    let args = ["guard", "--upstream", &url, "--listen", "0", "--store", "memory"];
    let guard = Proxy::launch(Sandbox::new(), &args).await;
    let flags = ["-H", "Authorization: hunter2", "--count", "/orders?hunter2", "--quote-key"];
    let drilled = drill_at(&guard.url(""), &flags).await;
    drilled.assert_fails("");
    assert!(!drilled.report.to_string().contains("hunter2"));
    // Answers with ids need no second pair of writes, and a slow write no second hang-up.
    let writes = stormless_lab::drill::server::WRITES - 3;
    assert_eq!(guard.get("/orders").await.body, writes.to_string());
}

#[tokio::test]
async fn nothing_is_sent_without_yes_or_with_a_mistake() {
    let real = server([]);
    let url = real.url("/orders?hunter2");
    for (flags, words) in [
        (&[][..], "sends real writes to POST http://127.0.0.1"),
        (&["--yes", "-X", "GET"], "keys are for writes"),
        (&["--yes", "-H", "Idempotency-Key: hunter2"], "makes its own"),
        (&["--yes", "--other-data", "a=1"], "must differ"),
        (&["--yes", "--count", "http://127.0.0.1:1/"], "--count: expected a path"),
        (&["--yes", "--html", "missing/page.html"], "--html"),
    ] {
        let ran =
            Sandbox::new().run(&[&["drill", "--server", &url, "-d", "a=1"], flags].concat()).await;
        assert!(ran.code == 2 && ran.stderr.contains(words), "{flags:?}: {}", ran.stderr);
        assert!(!ran.stderr.contains("hunter2"), "{}", ran.stderr);
    }
    assert_eq!(real.connection_count(), 0);
}

#[tokio::test]
async fn a_server_that_does_not_take_the_write_gets_no_more() {
    for (real, code, words, requests) in [
        (closed(), 2, "was not sent", 0),
        (server([Step::status(401)]), 2, "got a 401; check the URL", 1),
        (server([Step::status(201), Step::status(409)]), 2, "put {key} in the body", 2),
        (server([Step::close()]), 3, "the write may have happened", 1),
    ] {
        let ran =
            Sandbox::new().run(&["drill", "--server", &real.url("/"), "-d", "a=1", "--yes"]).await;
        assert!(ran.code == code && ran.stderr.contains(words), "{}", ran.stderr);
        assert_eq!(real.request_count(), requests);
    }
}
