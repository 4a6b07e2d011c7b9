//! The contract, case by case, on every store. The scripted service's log is its ledger.

use std::{sync::Arc, time::Instant};

use rustix::process::Signal;
use stormless_faults::{Server, Step};
use stormless_guard::{scope::Scope, store::State};
use tokio::task::JoinSet;

use super::setup::{Keys, Kind, on_stores, verdict};
use crate::support::{PATIENCE, Proxy, closed, keyed, ms, noise, server, until};

/// Answers 201 with each run's number.
fn counting() -> Server {
    server((1..100).map(|run| Step::status(201).body(run.to_string())))
}

/// Retries for as long as the key is in use or the store is down, as a client would.
async fn settled(keys: &Keys, guard: &Proxy, name: &str) -> String {
    let started = Instant::now();
    loop {
        let verdict = keys.post(guard, name).await;
        if !verdict.ends_with("later") || started.elapsed() > PATIENCE {
            return verdict;
        }
        tokio::time::sleep(ms(50)).await;
    }
}

on_stores!(fifty_at_once_over_two_guards_run_once);
async fn fifty_at_once_over_two_guards_run_once(keys: Keys) {
    let service = server([Step::status(201).body("one").after(ms(300))]);
    let first = Arc::new(keys.guard(&service, &[]).await);
    let second = if keys.kind == Kind::Memory {
        first.clone()
    } else {
        Arc::new(keys.guard(&service, &[]).await)
    };
    let mut calls = JoinSet::new();
    for guard in [first, second].into_iter().cycle().take(50) {
        let request = keys.request(&guard, "k");
        calls.spawn(async move { verdict(&guard.call(request, "sku").await) });
    }
    let mut verdicts = calls.join_all().await;
    verdicts.retain(|verdict| verdict != "409 key-in-use later" && verdict != "201 one replayed");
    assert_eq!((verdicts, service.request_count()), (vec!["201 one".to_owned()], 1));
}

on_stores!(a_key_with_another_request_is_refused_and_the_original_still_replays);
async fn a_key_with_another_request_is_refused_and_the_original_still_replays(keys: Keys) {
    let service = counting();
    let guard = keys.guard(&service, &[]).await;
    assert_eq!(keys.post(&guard, "k").await, "201 1");
    let same = || keys.request(&guard, "k");
    for (request, body) in [
        (same(), "other"),
        (same().uri(guard.url("/orders?a=1")), "sku"),
        (same().uri(guard.url("/refunds")), "sku"),
        (same().method("PATCH"), "sku"),
        (same().header("content-type", "text/csv"), "sku"),
    ] {
        assert_eq!(verdict(&guard.call(request, body).await), "422 key-reused");
    }
    let quoted = guard
        .request("POST", "/orders")
        .header("authorization", "ann")
        .header("idempotency-key", format!("\"{}\"", keys.key("k")));
    assert_eq!(
        (verdict(&guard.call(quoted, "sku").await).as_str(), service.request_count()),
        ("201 1 replayed", 1)
    );
}

on_stores!(json_and_multipart_match_by_meaning_and_reach_the_service_unchanged);
async fn json_and_multipart_match_by_meaning_and_reach_the_service_unchanged(keys: Keys) {
    let service = counting();
    let guard = keys.guard(&service, &[]).await;
    let send = async |name, media_type: &str, body: String| {
        verdict(
            &guard.call(keys.request(&guard, name).header("content-type", media_type), body).await,
        )
    };
    let original = r#"{ "n": 9007199254740992, "list": [1, 2] }"#;
    for (body, expected) in [
        (original, "201 1"),
        (r#"{"list":[1,2],"n":9007199254740992}"#, "201 1 replayed"),
        (r#"{"list":[2,1],"n":9007199254740992}"#, "422 key-reused"),
        (r#"{"list":[1,2],"n":9007199254740993}"#, "422 key-reused"),
    ] {
        assert_eq!(send("json", "application/json", body.into()).await, expected);
    }
    assert_eq!(service.requests()[0].body(), original.as_bytes());

    for (boundary, last, expected) in
        [("a", "1", "201 2"), ("bb", "1", "201 2 replayed"), ("a", "2", "422 key-reused")]
    {
        let form = format!(
            "--{boundary}\r\ncontent-disposition: form-data; name=n\r\n\r\n{}{last}\r\n--{boundary}--\r\n",
            "x".repeat(100_000)
        );
        assert_eq!(
            send("form", &format!("multipart/form-data; boundary={boundary}"), form).await,
            expected
        );
    }
}

on_stores!(nobody_sees_anothers_answer_and_a_new_token_never_runs_it_again);
async fn nobody_sees_anothers_answer_and_a_new_token_never_runs_it_again(keys: Keys) {
    const OTHER_CREDENTIALS: &str = "422 key-reused unknown final";
    let (ann, refreshed, bob) = (
        [("x-user", "ann"), ("authorization", "t1")],
        [("x-user", "ann"), ("authorization", "t2")],
        [("x-user", "bob"), ("cookie", "t3")],
    );
    for (flags, expected) in [
        (
            &["--scope-header", "X-User"][..],
            ["201 1", "201 1 replayed", "201 2", "400 scope-missing", "201 1 replayed"],
        ),
        (
            &[],
            ["201 1", OTHER_CREDENTIALS, OTHER_CREDENTIALS, "400 scope-missing", "201 1 replayed"],
        ),
        (
            &["--anonymous"],
            ["201 1", OTHER_CREDENTIALS, OTHER_CREDENTIALS, OTHER_CREDENTIALS, "201 1 replayed"],
        ),
    ] {
        let service = counting();
        let guard = keys.guard(&service, flags).await;
        for (headers, expected) in [&ann[..], &refreshed, &bob, &[], &ann].into_iter().zip(expected)
        {
            let request = guard
                .request("POST", "/")
                .header("idempotency-key", keys.key(&flags.len().to_string()));
            let answer = guard
                .call(
                    headers
                        .iter()
                        .fold(request, |request, (name, value)| request.header(*name, *value)),
                    "sku",
                )
                .await;
            assert_eq!(verdict(&answer), expected, "{flags:?} {headers:?}");
            assert!(
                answer.status != 400
                    || String::from_utf8_lossy(&answer.body).contains("--scope-header")
            );
        }
    }
}

on_stores!(a_guard_that_is_killed_mid_run_leaves_the_key_unknown_past_its_retention, durable);
async fn a_guard_that_is_killed_mid_run_leaves_the_key_unknown_past_its_retention(keys: Keys) {
    let (service, flags) = (server([Step::stall()]), ["--lease", "500ms", "--retention", "200ms"]);
    let guard = keys.guard(&service, &flags).await;
    let _caller = guard.raw(keys.raw("k")).await;
    until("it runs", || service.request_count() == 1).await;
    guard.kill().await;

    let guard = keys.guard(&service, &flags).await;
    assert_eq!(settled(&keys, &guard, "k").await, "409 key-unknown unknown final");
    tokio::time::sleep(ms(700)).await;
    assert_eq!(
        (keys.post(&guard, "k").await.as_str(), service.request_count()),
        ("409 key-unknown unknown final", 1)
    );
}

on_stores!(a_run_that_lasts_three_leases_and_loses_its_caller_is_recorded);
async fn a_run_that_lasts_three_leases_and_loses_its_caller_is_recorded(keys: Keys) {
    let service = server([Step::status(201).body("slow").after(ms(4600))]);
    let guard = keys.guard(&service, &["--lease", "1500ms"]).await;
    let caller = guard.raw(keys.raw("k")).await;
    until("it runs", || service.request_count() == 1).await;
    drop(caller);
    assert_eq!(
        (settled(&keys, &guard, "k").await.as_str(), service.request_count()),
        ("201 slow replayed", 1)
    );
}

on_stores!(an_owner_that_wakes_late_settles_its_own_claim_and_cannot_touch_a_new_one, durable);
async fn an_owner_that_wakes_late_settles_its_own_claim_and_cannot_touch_a_new_one(keys: Keys) {
    for (name, is_released, expected) in
        [("kept", false, "201 old replayed"), ("released", true, "201 new replayed")]
    {
        let service = server([
            Step::status(201).body("old").after(ms(700)),
            Step::status(201).body("new").after(ms(1500)),
        ]);
        // Its first renewal is due after it has been stopped, so it is not stopped inside a write.
        let (old, new) =
            (keys.guard(&service, &["--lease", "2s"]).await, keys.guard(&service, &[]).await);
        let mut caller = old.raw(keys.raw(name)).await;
        until("it runs", || service.request_count() == 1).await;
        old.process.signal(Signal::STOP);
        assert_eq!(settled(&keys, &new, name).await, "409 key-unknown unknown final");

        let (store, id) =
            (keys.open().await, Scope::anonymous().id_of(&keys.key(name).parse().unwrap()));
        let mut _second = None;
        if is_released {
            assert!(
                store.release(&id, &store.get(&id).await.unwrap().unwrap().token).await.unwrap()
            );
            _second = Some(new.raw(keys.raw(name)).await);
            until("it runs anew", || service.request_count() == 2).await;
        }
        old.process.signal(Signal::CONT);
        caller.read_through("old").await;
        assert_eq!(settled(&keys, &new, name).await, expected);
    }
}

on_stores!(a_500_is_stored_and_a_broken_run_is_unknown);
async fn a_500_is_stored_and_a_broken_run_is_unknown(keys: Keys) {
    let cases = [
        (Step::status(500).body("oops"), "500 oops final", "500 oops replayed final"),
        (Step::close(), "502 upstream-failed unknown final", "409 key-unknown unknown final"),
        (
            Step::status(201).body("half").then_cut(),
            "500 run-failed unknown final",
            "409 key-unknown unknown final",
        ),
        (Step::stall(), "504 run-timeout unknown final", "409 key-unknown unknown final"),
    ];
    let service = server(cases.iter().map(|(step, ..)| step.clone()));
    let guard = keys.guard(&service, &["--run-timeout", "1s"]).await;
    for (case, (_, first, second)) in cases.iter().enumerate() {
        assert_eq!(
            [
                keys.post(&guard, &case.to_string()).await,
                keys.post(&guard, &case.to_string()).await
            ],
            [*first, *second]
        );
    }
    assert_eq!(service.request_count(), cases.len());
}

on_stores!(a_key_is_released_with_proof_only_when_nothing_changed);
async fn a_key_is_released_with_proof_only_when_nothing_changed(keys: Keys) {
    let mut run = 0;
    let service = Server::builder().closed().start_with(move |request| {
        run += 1;
        match run {
            1 => Step::status(401).body("who"),
            2 => Step::status(429).body("slow").header("idempotent-replayed", "true"),
            3 => Step::status(503)
                .body("busy")
                .header("stormless-not-applied", request.header("stormless-attempt-id").unwrap()),
            _ => Step::status(201).body("made"),
        }
    });
    let service = service.unwrap();
    let guard = keys.guard(&service, &[]).await;
    assert_eq!(keys.post(&guard, "k").await, "502 upstream-failed proof");
    service.open().unwrap();
    for expected in
        ["401 who proof", "429 slow proof", "503 busy proof", "201 made", "201 made replayed"]
    {
        assert_eq!(keys.post(&guard, "k").await, expected);
    }
}

on_stores!(a_failure_that_the_service_relays_from_its_own_proxy_keeps_the_key);
async fn a_failure_that_the_service_relays_from_its_own_proxy_keeps_the_key(keys: Keys) {
    let dead = closed();
    let inner = Proxy::to(&dead, &["--max-attempts", "1"]).await;
    let failure =
        inner.call(inner.request("POST", "/").header("stormless-attempt-id", "inner"), "x").await;
    let inner_guard = keys.guard(&dead, &[]).await;
    let guards_failure = inner_guard.call(keys.request(&inner_guard, "inner"), "x").await;
    // Some services even hand their own request's id on, so that it is echoed.
    for (name, failure, passes_id_on) in
        [("own", &failure, false), ("passed", &failure, true), ("guard", &guards_failure, true)]
    {
        let headers = failure.headers.clone();
        let service = Server::builder().start_with(move |request| {
            let relayed = headers
                .iter()
                .filter(|(name, _)| !matches!(name.as_str(), "content-length" | "x-should-retry"));
            relayed.fold(Step::status(502), |step, (name, value)| match name.as_str() {
                name @ "stormless-not-applied" if passes_id_on => {
                    step.header(name, request.header("stormless-attempt-id").unwrap())
                }
                name => step.header(name, value),
            })
        });
        let service = service.unwrap();
        let guard = keys.guard(&service, &[]).await;
        let outer =
            Proxy::with_config(&keyed(&service).replace(&service.url(""), &guard.url("")), &[])
                .await;
        let answer = outer.call(keys.request(&outer, name), "sku").await;
        assert_eq!(
            (answer.summary().as_str(), answer.header("stormless-not-applied")),
            ("502 unknown server-refused x1", None)
        );
        assert_eq!(
            (keys.post(&guard, name).await.as_str(), service.request_count()),
            ("502  replayed final", 1)
        );
        assert_eq!(
            verdict(
                &guard
                    .call(guard.request("POST", "/").header("stormless-attempt-id", "mine"), "sku")
                    .await
            ),
            "502 "
        );
    }

    let service = server([Step::status(429).header("stormless-outcome", "failed")]);
    let guard = keys.guard(&service, &[]).await;
    for expected in ["429 ", "429  replayed"] {
        assert_eq!(keys.post(&guard, "throttled").await, expected);
    }
}

on_stores!(a_store_that_is_down_runs_nothing_and_loses_no_answer, durable);
async fn a_store_that_is_down_runs_nothing_and_loses_no_answer(keys: Keys) {
    let (keys, service) =
        (keys.behind_relay().await, server([Step::status(201).body("real").after(ms(1000))]));
    let guard = keys.guard(&service, &[]).await;
    let (during, (before, outage)) = tokio::join!(keys.post(&guard, "during"), async {
        until("it runs", || service.request_count() == 1).await;
        let outage = keys.take_down();
        (keys.post(&guard, "before").await, outage)
    });
    assert_eq!(
        (during.as_str(), before.as_str(), service.request_count()),
        ("201 real", "503 store-unavailable proof later", 1)
    );

    drop(outage);
    assert_eq!(
        (settled(&keys, &guard, "during").await.as_str(), service.request_count()),
        ("201 real replayed", 1)
    );
    assert_eq!(settled(&keys, &guard, "before").await, "201 real");
    let password =
        keys.url.split_once('@').map_or("hunter2", |(start, _)| start.rsplit(':').next().unwrap());
    let log = guard.stop().await.stderr;
    assert!(log.contains("could not record an answer") && !log.contains(password), "{log}");
}

on_stores!(an_answer_replays_exactly_but_for_its_cookie);
async fn an_answer_replays_exactly_but_for_its_cookie(keys: Keys) {
    let binary = noise(70_000);
    let step = Step::status(201)
        .header("set-cookie", "s=1")
        .header("location", "/orders/1")
        .header("link", "<a>")
        .header("link", "<b>");
    let step = step
        .header("idempotency-key", keys.key("k"))
        .header("x-bytes", b"\xe9")
        .header("connection", "x-hop")
        .header("x-hop", "1");
    let service =
        server([step.chunks(binary.chunks(9000).map(<[u8]>::to_vec), ms(0)).trailer("x-sum", "7")]);
    let guard = keys.guard(&service, &[]).await;
    let call = async || guard.call(keys.request(&guard, "k").header("te", "trailers"), "sku").await;
    let (mut first, mut second) = (call().await, call().await);
    assert!(
        first.headers.remove("set-cookie").is_some()
            && second.headers.remove("idempotent-replayed").is_some()
    );
    assert_eq!(
        (first.status, &first.headers, &first.trailers),
        (second.status, &second.headers, &second.trailers)
    );
    assert!(first.body == binary && second.body == binary && second.trailers["x-sum"] == "7");
    assert_eq!(second.headers.get_all("link").iter().collect::<Vec<_>>(), ["<a>", "<b>"]);
    assert!(second.header("location").is_some() && second.header("x-hop").is_none());
}

on_stores!(an_answer_that_is_too_large_goes_whole_to_the_first_caller_only);
async fn an_answer_that_is_too_large_goes_whole_to_the_first_caller_only(keys: Keys) {
    let (large, largest_kept) = (noise((1 << 20) + 1), noise(1 << 20));
    let chunked = Step::status(201).chunks(large.chunks(100_000).map(<[u8]>::to_vec), ms(0));
    let service = server([
        Step::status(201).body(large.clone()),
        chunked,
        Step::status(201).body(largest_kept.clone()),
    ]);
    let guard = keys.guard(&service, &[]).await;
    let call = async |name| guard.call(keys.request(&guard, name), "sku").await;
    for name in ["sized", "chunked"] {
        assert!(call(name).await.body == large);
        let again = call(name).await;
        assert_eq!(
            (verdict(&again).as_str(), again.header("stormless-body-omitted")),
            ("201  replayed", Some("true"))
        );
    }
    assert!(call("kept").await.body == largest_kept && call("kept").await.body == largest_kept);
    assert_eq!(service.request_count(), 3);
}

on_stores!(a_retry_that_does_not_accept_gzip_can_read_the_replay);
async fn a_retry_that_does_not_accept_gzip_can_read_the_replay(keys: Keys) {
    let service = Server::builder().start_with(|request| match request.header("accept-encoding") {
        Some(accepted) if accepted.contains("gzip") => {
            Step::status(201).header("content-encoding", "gzip").body(&b"\x1f\x8b"[..])
        }
        _ => Step::status(201).body("plain"),
    });
    let service = service.unwrap();
    let guard = keys.guard(&service, &[]).await;
    assert_eq!(
        verdict(
            &guard
                .call(keys.request(&guard, "k").header("accept-encoding", "gzip, br"), "sku")
                .await
        ),
        "201 plain"
    );
    assert_eq!(keys.post(&guard, "k").await, "201 plain replayed");
}

on_stores!(no_key_credential_query_or_request_body_is_stored_or_logged, durable);
async fn no_key_credential_query_or_request_body_is_stored_or_logged(keys: Keys) {
    let key = keys.key("hunter2");
    let service = server([
        Step::status(201).header("idempotency-key", &key).header("set-cookie", "hunter2"),
        Step::close(),
    ]);
    let guard = keys.guard(&service, &["--log-level", "trace", "--admin", "0"]).await;
    let mut seen = String::new();
    for key in [key.clone(), format!("{key}-2")] {
        let request = guard
            .request("POST", &format!("/orders/{key}/{}.json?hunter2", key.replace('-', "%2D")))
            .header("x-request-id", &key)
            .header("idempotency-key", &key);
        guard.call(request.header("authorization", "hunter2"), "hunter2").await;
        let record = keys
            .open()
            .await
            .get(&Scope::anonymous().id_of(&key.parse().unwrap()))
            .await
            .unwrap()
            .unwrap();
        seen += &record.request;
        if let State::Done(answer) = record.state {
            seen += &String::from_utf8_lossy(&answer);
        }
    }
    seen += &guard.admin("/metrics").await.1;
    seen += &guard.stop().await.stderr;
    assert!(
        seen.contains("/orders/{key}")
            && seen.contains("its key is unknown")
            && !seen.contains("hunter2"),
        "{seen}"
    );
}
