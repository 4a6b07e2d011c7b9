//! Encryption, its keys, and an upstream's own `headers`.

use stormless_faults::Step;

use super::*;
use crate::support::{closed, server};

const NEW_KEY: &str = "another-key-of-at-least-thirty-two-characters";
const HEADERS: &str =
    "deliver_for = '1h'\nheaders = { Authorization = 'Bearer ${TOKEN}', X-Team = '${TEAM:-}' }";

#[tokio::test]
async fn no_secret_is_in_a_file_a_log_or_a_story_unless_it_is_asked_for() {
    let (sandbox, service) =
        (Sandbox::new(), server([Step::status(201).body("hunter2-answer"), Step::close()]));
    let url = format!("sqlite:{}", sandbox.path("writes.db").display());
    let with_file_key = || {
        Sandbox::with_config(&config(&service.url(""), HEADERS, "")).env("STORMLESS_JOURNAL", &url)
    };
    let proxy =
        start(with_file_key().env("TOKEN", "hunter2-token"), &["--log-level", "debug"]).await;
    let mut ids = Vec::new();
    for key in ["hunter2-a", "hunter2-b"] {
        let request = order(&proxy, key)
            .uri(proxy.url("/orders?hunter2-query"))
            .header("cookie", "hunter2-cookie");
        ids.push(id_of(&proxy.call(request, "hunter2-body").await));
    }
    let mut seen = proxy.admin("/metrics").await.1 + &proxy.process.stderr();
    for name in ["writes.db", "writes.db-wal"] {
        seen += &String::from_utf8_lossy(&std::fs::read(sandbox.path(name)).unwrap());
    }
    let show = async |id: &str, flags: &[&str]| {
        with_file_key().run(&[&["journal", "show", id], flags].concat()).await.text().to_owned()
    };
    seen += &(show(&ids[0], &[]).await + &show(&ids[1], &["--json"]).await);
    assert!(seen.contains("POST /orders at orders is answered") && !seen.contains("hunter2"));

    let (answered, unknown) =
        (show(&ids[0], &["--reveal"]).await, show(&ids[1], &["--reveal"]).await);
    assert!(
        answered.contains("hunter2-answer") && !answered.contains("hunter2-body"),
        "{answered}"
    );
    assert!(
        unknown.contains("hunter2-cookie")
            && unknown.contains("hunter2-body")
            && !unknown.contains("hunter2-token"),
        "{unknown}"
    );
    for name in ["writes.db", "writes.db.key"] {
        assert_eq!(
            std::os::unix::fs::MetadataExt::mode(&sandbox.path(name).metadata().unwrap()) & 0o077,
            0
        );
    }
}

on_journals!(an_entry_waits_for_its_key_and_is_recognised_after_a_rotation);
async fn an_entry_waits_for_its_key_and_is_recognised_after_a_rotation(journal: Journal) {
    let service = closed();
    let with_keys = async |keys: &str| {
        start(
            journal
                .sandbox(&config(&service.url(""), LATER, ""))
                .env("STORMLESS_JOURNAL_KEY", keys),
            &[],
        )
        .await
    };
    let proxy = with_keys(KEY).await;
    let id = accept(&proxy, "a").await;
    proxy.stop().await;
    service.open().unwrap();

    let proxy = with_keys(NEW_KEY).await;
    assert_eq!(
        until_status(&proxy, &id, |status| status["needs"] == "journal-key").await["state"],
        "pending"
    );
    assert_eq!(
        (&*told(&post(&proxy, "a").await), service.request_count()),
        ("503 unknown journal-key-missing", 0)
    );
    proxy.stop().await;

    let proxy = with_keys(&format!("{NEW_KEY},{KEY}")).await;
    assert_eq!(end_of(&proxy, &id).await, "answered");
    assert_eq!((&*told(&post(&proxy, "a").await), service.request_count()), ("201 replayed", 1));
}

#[tokio::test]
async fn headers_are_added_where_the_caller_has_none() {
    let service = server([Step::status(200)]);
    let sandbox = || Sandbox::with_config(&config(&service.url(""), HEADERS, ""));
    let proxy = Proxy::start(sandbox().env("TOKEN", "t\n"), &[]).await;
    proxy.process.until_logged("since there is no journal").await;
    proxy.get("/").await;
    proxy.call(proxy.request("GET", "/").header("authorization", "mine"), "").await;
    sandbox().env("TOKEN", "t").env("TEAM", "pay").send(&[&service.url("/")]).await;
    let sent: Vec<_> = service
        .requests()
        .iter()
        .map(|it| format!("{} {:?}", it.header("authorization").unwrap(), it.header("x-team")))
        .collect();
    assert_eq!(sent, ["Bearer t None", "mine None", "Bearer t Some(\"pay\")"]);

    for (lines, words) in [
        (HEADERS, "variable TOKEN is not set"),
        ("headers.Idempotency-Key = 'hunter2'", "each request has its own"),
        ("headers.Host = 'hunter2'", "each request has its own"),
        ("headers = { a = 'hunter2', A = 'hunter2' }", "given twice"),
        ("headers.a = \"hunter2\\nb: c\"", "one line of text"),
        ("notify = 'https://a:hunter2@b/'", "cannot have a user"),
    ] {
        let ran =
            Sandbox::with_config(&config("http://127.0.0.1:1", lines, "")).run(&["proxy"]).await;
        assert!(
            ran.code == 2 && ran.stderr.contains(words) && !ran.stderr.contains("hunter2"),
            "{ran:?}"
        );
    }
}

on_journals!(a_refused_token_settles_nothing_and_a_new_one_is_used);
async fn a_refused_token_settles_nothing_and_a_new_one_is_used(journal: Journal) {
    let service = Server::builder().start_with(|request| {
        Step::status(if request.header("authorization") == Some("Bearer new") { 201 } else { 401 })
    });
    let service = service.unwrap();
    let with_token = async |token| {
        start(journal.sandbox(&config(&service.url(""), HEADERS, "")).env("TOKEN", token), &[])
            .await
    };
    let proxy = with_token("old").await;
    let id = accept(&proxy, "a").await;
    until_status(&proxy, &id, |status| {
        status["needs"] == "credentials" && status["state"] == "pending"
    })
    .await;
    proxy.stop().await;
    assert!(journal.command(&["show", &id]).await.text().contains("refuses its credentials"));
    let proxy = with_token("new").await;
    assert_eq!(
        (&*end_of(&proxy, &id).await, &status(&proxy, &id).await["needs"]),
        ("answered", &Value::Null)
    );
}

#[tokio::test]
async fn a_new_token_stops_a_repeat_unless_the_key_holds_for_the_account() {
    for (scope, state, requests) in [("credential", "unknown", 1), ("account", "answered", 2)] {
        let (journal, service) = (Journal::sqlite(), server([Step::stall(), Step::status(201)]));
        let file =
            config(&service.url(""), HEADERS, &format!("safety = 'key'\nkey.scope = '{scope}'"));
        let id = journal
            .kill_during(start(journal.sandbox(&file).env("TOKEN", "old"), &[]).await, &service, "")
            .await;
        let proxy = start(journal.sandbox(&file).env("TOKEN", "new"), &[]).await;
        assert_eq!((&*end_of(&proxy, &id).await, service.request_count()), (state, requests));
    }
}

#[tokio::test]
async fn a_base_path_from_the_environment_is_in_no_log_and_no_report() {
    let (journal, service) = (Journal::sqlite(), crate::support::closed());
    let sandbox = || {
        journal
            .sandbox(&super::config("${HOOK}", super::LATER, ""))
            .env("HOOK", service.url("/hunter2"))
    };
    let proxy = super::start(sandbox(), &[]).await;
    super::accept(&proxy, "a").await;
    let mut said = proxy.stop().await.stderr;
    let other = journal.proxy(&service, "", "").await;
    other.process.until_logged("does not serve").await;
    said += &other.stop().await.stderr;
    for flags in [&["check", "--json"][..], &["check", "--explain", "POST", "/orders"]] {
        said += sandbox().run(flags).await.text();
    }
    assert!(said.contains("/…") && !said.contains("hunter2"), "{said}");
}
