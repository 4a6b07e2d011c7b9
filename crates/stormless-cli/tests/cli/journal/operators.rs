//! `stormless journal`, and what `stormless check` says of a journal.

use stormless_faults::Step;

use super::*;
use crate::support::{closed, server};

async fn assert_refused(journal: &Journal, args: &[&str], words: &str) {
    let ran = journal.command(args).await;
    assert!(ran.code == 1 && ran.stderr.contains(words), "{args:?}: {ran:?}");
}

on_journals!(unknown_writes_are_shown_and_resolved_with_who_and_why);
async fn unknown_writes_are_shown_and_resolved_with_who_and_why(journal: Journal) {
    let service = server([Step::close(), Step::close(), Step::status(201)]);
    let proxy = journal.proxy(&service, "", "on_unknown = 'ask the warehouse'").await;
    let [a, b, done] = [post(&proxy, "a").await, post(&proxy, "b").await, post(&proxy, "c").await]
        .map(|it| id_of(&it));
    let unknown = journal.json(&["list", "--state", "unknown"]).await;
    assert_eq!(
        (unknown.as_array().unwrap().len(), &unknown[0]["attempts"], &unknown[0]["path"]),
        (2, &1.into(), &"/orders".into())
    );
    let story = journal.command(&["show", &a]).await;
    for words in [
        "attempt 1: ",
        "it may have been applied",
        "The contract says: ask the warehouse.",
        &format!("resolve {a} --applied"),
    ] {
        assert!(story.text().contains(words), "{}", story.text());
    }

    assert_refused(&journal, &["cancel", &a], "only a pending entry").await;
    assert_refused(
        &journal,
        &["resolve", &a, &done, "--applied", "--why", "in the\nledger"],
        "this one is answered",
    )
    .await;
    assert_refused(&journal, &["show", &"0".repeat(44)], "no such entry").await;
    assert_eq!(
        journal.json(&["resolve", &b, "--not-applied", "--by", "ann"]).await["state"],
        "failed"
    );
    let shown = journal.json(&["show", &a, &b]).await;
    let last = |entry: &Value| entry["history"].as_array().unwrap().last().unwrap().clone();
    assert_eq!(
        (&last(&shown[0])["by"], &last(&shown[0])["what"]),
        (&"bob".into(), &"resolved as applied: in the\nledger".into())
    );
    assert_eq!(last(&shown[1])["by"], "ann");
    assert_eq!(
        [told(&post(&proxy, "a").await), told(&post(&proxy, "b").await)],
        ["200 applied replayed", "201"]
    );
}

on_journals!(
    a_write_that_may_have_been_applied_is_retried_only_with_the_flag_and_never_called_failed
);
async fn a_write_that_may_have_been_applied_is_retried_only_with_the_flag_and_never_called_failed(
    journal: Journal,
) {
    let service = Server::builder()
        .closed()
        .start([Step::status(201), Step::close(), Step::status(409), Step::status(201)])
        .unwrap();
    let proxy = journal.proxy(&service, "", "policy.max_attempts = 1").await;
    let failed = id_of(&post(&proxy, "a").await);
    service.open().unwrap();
    assert_eq!(
        journal.json(&["retry", "--state", "failed", "--dry-run"]).await[0]["state"],
        "failed"
    );
    assert_eq!(journal.json(&["retry", "--state", "failed"]).await[0]["state"], "pending");
    assert_eq!(end_of(&proxy, &failed).await, "answered");
    assert_refused(&journal, &["retry", &failed], "its request has been erased").await;

    let unknown = id_of(&post(&proxy, "b").await);
    assert_refused(&journal, &["retry", &unknown], "--accept-duplicate").await;
    for (state, requests) in [("unknown", 3), ("answered", 4)] {
        assert_eq!(
            journal.json(&["retry", &unknown, "--accept-duplicate"]).await["state"],
            "in-doubt"
        );
        assert_eq!((&*end_of(&proxy, &unknown).await, service.request_count()), (state, requests));
    }
}

on_journals!(a_cancelled_write_is_never_sent_and_a_sent_one_is_never_cancelled);
async fn a_cancelled_write_is_never_sent_and_a_sent_one_is_never_cancelled(journal: Journal) {
    let service = closed();
    let proxy = journal.proxy(&service, LATER, "").await;
    let mut ids = Vec::new();
    for number in 0..150 {
        ids.push(accept(&proxy, &number.to_string()).await);
    }
    proxy.stop().await;
    service.open().unwrap();
    let proxy = journal.proxy(&service, LATER, "").await;
    until("the deliveries begin", || service.request_count() > 0).await;
    let results = journal
        .json(
            &[&["cancel"][..], &ids.iter().rev().map(String::as_str).collect::<Vec<_>>()].concat(),
        )
        .await;
    let mut states = Vec::new();
    for id in &ids {
        states.push(end_of(&proxy, id).await);
    }
    let sent = crate::support::lines_of(&service.requests(), "idempotency-key").concat();
    for (number, (state, result)) in
        states.iter().zip(results.as_array().unwrap().iter().rev()).enumerate()
    {
        let is_cancelled = result["state"] == "failed";
        assert_eq!(
            (state == "failed", sent.contains(&number.to_string())),
            (is_cancelled, !is_cancelled),
            "{result}"
        );
    }
}

on_journals!(final_entries_are_purged_and_unknown_ones_never);
async fn final_entries_are_purged_and_unknown_ones_never(journal: Journal) {
    let service = server([Step::close(), Step::status(201)]);
    let proxy = journal.proxy(&service, "", "").await;
    let unknown = id_of(&post(&proxy, "a").await);
    post(&proxy, "b").await;
    assert_eq!(journal.json(&["purge"]).await["purged"], 0);
    assert_eq!(journal.json(&["purge", "--older-than", "0s"]).await["purged"], 1);
    let proxy = journal
        .proxy_with(&config(&service.url(""), "", ""), &["--journal-retention", "200ms"])
        .await;
    until_status(&proxy, &id_of(&post(&proxy, "c").await), |status| status["status"] == 404).await;
    assert_eq!(journal.ids().await, [unknown]);
}

on_journals!(after_a_restore_a_pending_write_is_in_doubt);
async fn after_a_restore_a_pending_write_is_in_doubt(journal: Journal) {
    let service = closed();
    let proxy = journal.proxy(&service, LATER, KEYED).await;
    let keyed = accept(&proxy, "a").await;
    let plain = id_of(
        &proxy.call(proxy.request("POST", "/other").header("prefer", "respond-async"), "").await,
    );
    proxy.stop().await;
    assert_eq!(journal.json(&["restored"]).await["in_doubt"], 2);
    service.open().unwrap();
    let proxy = journal.proxy(&service, LATER, KEYED).await;
    assert_eq!(
        [end_of(&proxy, &keyed).await, end_of(&proxy, &plain).await],
        ["answered", "unknown"]
    );
    // With this, a guard can tell whether its own store has lost the key.
    assert!(
        service.request_count() == 1
            && service.requests()[0].header("stormless-first-sent").is_some()
    );
}

#[tokio::test]
async fn check_warns_where_a_contract_leaves_the_journal_nothing_safe_to_do() {
    let (journal, day) =
        ("journal = 'sqlite:writes.db'\n", "safety = 'key'\nkey.retention = '24h'");
    for (top, upstream, endpoint, expected) in [
        ("", "", "", ""),
        (journal, "", "", "no-safe-step"),
        (journal, "", day, "no-safe-step"),
        (journal, "", CHECKED, ""),
        (journal, LATER, day, ""),
        (journal, LATER, KEYED, "delivery-outlasts-key"),
        ("", LATER, day, "missing-journal"),
        ("journal = 'postgres://a:hunter2@db/x'\n", LATER, day, "credentials-in-url"),
    ] {
        let upstream = format!("{upstream}\npolicy.attempt_timeout = '5s'");
        let file = format!("{top}{}", config("http://127.0.0.1:1", &upstream, endpoint));
        let ran = Sandbox::with_config(&file).run(&["check"]).await;
        let warnings: Vec<_> = ran
            .text()
            .split("warning[")
            .skip(1)
            .filter_map(|rest| rest.split(']').next())
            .collect();
        assert_eq!(warnings.join(" "), expected, "{file}");
        assert!(!ran.text().contains("hunter2"));
    }
}
