//! What the background does about a write whose caller was told `unknown`, or nothing.

use std::sync::{
    Arc,
    atomic::{AtomicU16, Ordering::SeqCst},
};

use rustix::process::Signal;
use stormless_faults::Step;

use super::*;
use crate::support::server;

/// A service whose writes get `write`, and whose status check answers with the status in the cell.
pub fn checked(
    write: impl Fn() -> Step + Send + Sync + 'static,
    check: u16,
) -> (Server, Arc<AtomicU16>) {
    let cell = Arc::new(AtomicU16::new(check));
    let status = cell.clone();
    let step = move |request: &stormless_faults::Received| match request.method().as_str() {
        "GET" => Step::status(status.load(SeqCst)).body("found"),
        _ => write(),
    };
    (Server::builder().start_with(step).unwrap(), cell)
}

on_journals!(the_status_check_settles_it_later_and_it_is_never_sent_again);
async fn the_status_check_settles_it_later_and_it_is_never_sent_again(journal: Journal) {
    let (service, check) = checked(Step::close, 503);
    // The deadline also covers a login and the entry's commit.
    let proxy = journal.proxy(&service, LATER, &format!("{CHECKED}\npolicy.deadline = '2s'")).await;
    for (key, found, state) in [("a", 200, "applied"), ("b", 404, "failed")] {
        check.store(503, SeqCst);
        let answer = post(&proxy, key).await;
        assert_eq!(answer.header("stormless-outcome"), Some("unknown"));
        assert_eq!(status(&proxy, &id_of(&answer)).await["state"], "in-doubt");
        check.store(found, SeqCst);
        assert_eq!(end_of(&proxy, &id_of(&answer)).await, state);
    }
    let repeat = post(&proxy, "a").await;
    assert_eq!(
        (&*told(&repeat), &repeat.body[..], count(&service, "POST")),
        ("200 applied replayed", &b"found"[..], 2)
    );
}

on_journals!(absence_settles_a_killed_attempt_only_if_its_process_is_known_to_be_dead);
async fn absence_settles_a_killed_attempt_only_if_its_process_is_known_to_be_dead(
    journal: Journal,
) {
    let (service, _) = checked(Step::stall, 404);
    let endpoint = format!("{CHECKED}\npolicy.deadline = '2s'");
    let id = journal.kill_during(journal.proxy(&service, "", &endpoint).await, &service, "").await;
    let proxy = journal.proxy(&service, "", &endpoint).await;
    assert_eq!(end_of(&proxy, &id).await, if journal.is_sqlite() { "failed" } else { "unknown" });
    assert_eq!(count(&service, "POST"), 1);
}

on_journals!(a_frozen_proxys_attempt_is_not_sent_again_and_its_late_result_counts);
async fn a_frozen_proxys_attempt_is_not_sent_again_and_its_late_result_counts(journal: Journal) {
    let (service, check) = checked(|| Step::status(201).after(ms(400)), 404);
    let (late, endpoint) = (format!("{LATER}\npolicy.deadline = '2s'"), CHECKED);
    let frozen = journal.proxy(&service, &late, endpoint).await;
    let other = journal.proxy(&service, &late, endpoint).await;
    let id = accept(&frozen, "a").await;
    until("the service has the write", || service.request_count() == 1).await;
    frozen.process.signal(Signal::STOP);
    assert_eq!(end_of(&other, &id).await, "unknown");
    assert!(count(&service, "GET") > 0);
    assert!(
        journal.command(&["show", &id]).await.text().contains("a frozen one may still send it")
    );
    // On waking, the attempt either reads its answer or times out and asks the check.
    check.store(200, SeqCst);
    frozen.process.signal(Signal::CONT);
    until_status(&other, &id, |status| {
        status["state"] == "answered" || status["state"] == "applied"
    })
    .await;
    assert_eq!(count(&service, "POST"), 1);
}

on_journals!(a_caller_that_was_told_unknown_gets_a_repeat_only_with_its_key_and_deliver_for);
async fn a_caller_that_was_told_unknown_gets_a_repeat_only_with_its_key_and_deliver_for(
    journal: Journal,
) {
    for (upstream, safety, state, requests) in [
        ("", "key", "unknown", 1),
        (LATER, "idempotent", "unknown", 1),
        (LATER, "key", "answered", 2),
    ] {
        let service = server([Step::close(), Step::status(201)]);
        let proxy = journal
            .proxy(&service, upstream, &format!("safety = '{safety}'\npolicy.max_attempts = 1"))
            .await;
        let answer = proxy.post("/orders").await;
        assert_eq!(answer.header("stormless-outcome"), Some("unknown"));
        assert_eq!(
            (&*end_of(&proxy, &id_of(&answer)).await, service.request_count()),
            (state, requests)
        );
        let keys = crate::support::lines_of(&service.requests(), "idempotency-key");
        assert!(keys.iter().all(|key| *key == keys[0]), "{keys:?}");
    }
}

#[tokio::test]
async fn a_later_step_needs_both_the_pinned_and_the_current_contract() {
    let other_header = "safety = 'key'\nkey.header = 'X-Key'";
    let short = "safety = 'key'\nkey.retention = '1ms'";
    for (pinned, current, state) in [
        (KEYED, "", "unknown"),
        ("", KEYED, "unknown"),
        (KEYED, other_header, "unknown"),
        (KEYED, short, "unknown"),
        (short, KEYED, "unknown"),
        (CHECKED, &CHECKED.replace("orders/1", "other"), "unknown"),
        (KEYED, KEYED, "answered"),
    ] {
        let (journal, service) = (Journal::sqlite(), server([Step::stall(), Step::status(201)]));
        let proxy = journal.proxy(&service, LATER, pinned).await;
        let id = journal
            .kill_during(proxy, &service, "prefer: respond-async\r\nidempotency-key: a\r\n")
            .await;
        let proxy = journal.proxy(&service, LATER, current).await;
        let requests = if state == "answered" { 2 } else { 1 };
        assert_eq!(
            (&*end_of(&proxy, &id).await, service.request_count()),
            (state, requests),
            "{pinned}, then {current}"
        );
    }
}

#[tokio::test]
async fn an_entry_never_follows_its_upstream_to_another_url() {
    let (journal, old, new) =
        (Journal::sqlite(), crate::support::closed(), server([Step::status(201)]));
    let proxy = journal.proxy(&old, "deliver_for = '1500ms'", "").await;
    let id = accept(&proxy, "a").await;
    proxy.reload(&config(&new.url(""), LATER, ""), "reloaded").await;
    assert_eq!((&*end_of(&proxy, &id).await, new.request_count()), ("failed", 0));
}
