//! Drills of our own engine and guard.

use serde_json::json;

use super::drill;
use crate::support::{Sandbox, contract, server};

#[tokio::test]
async fn the_engine_and_the_guard_pass_everything() {
    let sandbox = Sandbox::new();
    let drilled = drill(&sandbox, &["--html", "page.html"]).await;
    drilled.assert_fails("");
    assert_eq!(drilled.with("pass").split(' ').count(), 19, "{}", drilled.with("pass"));
    assert_eq!(drilled.line(0, "outage"), "pass 150 0 0");
    assert_eq!(drilled.finding(0, "retry-after-long")["stops"], json!({"deadline-exhausted": 1}));
    assert_eq!(drilled.finding(1, "lost-answer")["stops"], json!({"unknown-result": 1}));
    assert_eq!(
        [1, 2].map(|section| drilled.line(section, "lost-answer")),
        ["pass 1 1 0", "pass 2 1 0"]
    );
    assert_eq!(drilled.line(3, "concurrent"), "pass 24 3 0");
    let page = std::fs::read_to_string(sandbox.path("page.html")).unwrap();
    assert!(page.contains("goodput") && page.contains("budget-exhausted"));
}

#[tokio::test]
async fn a_bad_policy_fails_and_the_real_upstream_gets_nothing() {
    let real = server([]);
    let lines = "policy = { jitter = 'none', base = '1s', cap = '1s', retry_on = [401, 503] }\n\
                 [[upstream.endpoint]]\nmethod = 'GET'\npath = '/list'\n\
                 policy = { base = '1ms', cap = '1ms', max_attempts = 6 }";
    let config =
        contract(&real, "GET", "/orders/{id}", lines).replace("listen = 0", "budget = false");
    let sandbox = Sandbox::with_config(&config);
    let drilled =
        drill(&sandbox, &["--only", "spread,client-errors", "--deadline", "2500ms"]).await;
    assert_eq!(drilled.report["sections"][0]["subject"], "orders: GET /orders/{id}, safety read");
    assert_eq!(
        ["spread", "client-errors"].map(|check| drilled.line(0, check)[..4].to_owned()),
        ["fail"; 2]
    );
    assert_eq!(drilled.line(1, "client-errors"), "pass 3 0 0");
    let drilled = drill(&sandbox, &["--only", "outage", "--deadline", "2500ms"]).await;
    assert_eq!(drilled.line(1, "outage"), "fail 600 0 0");
    assert_eq!(real.connection_count(), 0);
}

#[tokio::test]
async fn a_stand_in_keeps_its_endpoints_contract() {
    let real = server([]);
    const LOOKED_UP: &str = "safety = 'status-check'\n\
        status_check = { path = '/refunds/{json:/a/b}', settle = '0s', applied = [204], absent = [200] }";
    let endpoints = [
        ("PUT", "", "pass 2 2 0"),
        ("POST", "", "pass 1 1 0"),
        ("POST", "not_applied = [503]", "pass 1 1 0"),
        ("GET", "safety = 'never'", "pass 1 1 0"),
        ("PATCH", "safety = 'key'\nkey = { header = 'X-Once' }", "pass 2 1 0"),
        ("POST", "safety = 'key'\nkey = { json = '/meta/key' }", "pass 2 1 0"),
        ("POST", LOOKED_UP, "pass 2 1 0"),
        (
            "POST",
            "safety = 'key'\nstatus_check = 'guard'\npolicy = { max_attempts = 1 }",
            "pass 3 1 0",
        ),
    ];
    let mut config = format!("[[upstream]]\nname = 'a'\nurl = '{}'\n", real.url("/v1"));
    for (index, (method, lines, _)) in endpoints.iter().enumerate() {
        config += &format!(
            "[[upstream.endpoint]]\nmethod = '{method}'\npath = '/{index}/{{id}}'\n{lines}\n"
        );
    }
    let drilled =
        drill(&Sandbox::with_config(&config), &["--only", "lost-answer,error-after-write"]).await;
    for (index, (_, lines, expected)) in endpoints.into_iter().enumerate() {
        assert_eq!(drilled.line(index, "lost-answer"), expected, "{lines}");
        assert_eq!(drilled.line(index, "error-after-write"), expected, "{lines}");
    }
    assert_eq!(real.connection_count(), 0);
}

#[tokio::test]
async fn a_stand_in_cancels_a_write_that_never_ran() {
    let real = server([]);
    for (method, key) in [("POST", ""), ("PUT", "key = { header = 'X-Once' }")] {
        let lines = format!(
            "safety = 'key'\nstatus_check = 'guard'\npolicy = {{ max_attempts = 1 }}\n{key}"
        );
        let sandbox = Sandbox::with_config(&contract(&real, method, "/orders", &lines));
        let drilled = drill(&sandbox, &["--only", "spread"]).await;
        let call = &drilled.finding(0, "spread")["calls"][0];
        assert_eq!(call["attempts"][1]["status"], 410, "{call}");
        assert_eq!(call["outcome"], "failed", "{call}");
    }
}

#[tokio::test]
async fn a_path_that_a_url_cannot_hold_is_encoded() {
    let real = server([]);
    let sandbox = Sandbox::with_config(&contract(&real, "POST", "/a/<img>`", "safety = 'key'"));
    let drilled = drill(&sandbox, &["--only", "lost-answer"]).await;
    assert_eq!(drilled.report["sections"][0]["subject"], "orders: POST /a/<img>`, safety key");
    assert_eq!(drilled.line(0, "lost-answer"), "pass 2 1 0");
}
