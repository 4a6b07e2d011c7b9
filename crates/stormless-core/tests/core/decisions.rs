//! The decision matrix, case by case.

use std::time::UNIX_EPOCH;

use http::{HeaderMap, HeaderValue, StatusCode};
use stormless_core::{
    Budget, Concurrent, Fault, Jitter, KeyTerms, Policy, Safety,
    Safety::{Idempotent, Key, Never, Read, StatusCheck},
    Signal,
    control::{Settings, UpstreamState},
    transport,
};

use crate::support::{Setup, ms, status};

const LOST: Signal = Signal::from_fault(Fault::ConnectionLost);
const REFUSED: Signal = Signal::from_fault(Fault::Connect).not_applied();

/// A head as the engine reads it, for an attempt whose id was `mine`.
fn head(code: u16, lines: &[(&'static str, &'static str)]) -> Signal {
    let headers: HeaderMap =
        lines.iter().map(|(n, v)| (n.parse().unwrap(), v.parse().unwrap())).collect();
    let id = HeaderValue::from_static("mine");
    transport::read_head(StatusCode::from_u16(code).unwrap(), &headers, Some(&id), || UNIX_EPOCH)
}

#[track_caller]
fn expect(safety: Safety, signals: &[Signal], expected: &str) {
    assert_eq!(Setup::new(safety).run(signals).summary(), expected, "{safety}: {signals:?}");
}

#[test]
fn a_write_in_doubt_is_repeated_only_under_protection() {
    for doubt in [LOST, status(408), status(429), status(502), status(503), status(504)] {
        for safety in [Read, Idempotent, Key] {
            expect(safety, &[doubt, status(200)], "2 answered -");
        }
        for safety in [StatusCheck, Never] {
            expect(safety, &[doubt, status(200)], "1 unknown unknown-result");
        }
    }
}

#[test]
fn what_was_not_applied_is_retried_under_any_safety() {
    for safety in [Read, Idempotent, Key, StatusCheck, Never] {
        expect(safety, &[REFUSED, status(201)], "2 answered -");
        expect(safety, &[REFUSED], "4 failed max-attempts");
        expect(
            safety,
            &[Signal::from_fault(Fault::Certificate).not_applied()],
            "1 failed not-transient",
        );
    }
}

#[test]
fn a_fault_without_proof_is_doubt_even_if_it_is_a_refused_connection() {
    expect(Never, &[Signal::from_fault(Fault::Connect)], "1 unknown unknown-result");
}

#[test]
fn rejections_and_redirects_are_final() {
    for code in [301, 304, 400, 401, 403, 404, 409, 412] {
        for safety in [Read, Key, Never] {
            expect(safety, &[status(code)], "1 answered -");
        }
    }
}

#[test]
fn a_500_fails_a_read_and_leaves_a_write_unknown() {
    expect(Read, &[status(500)], "1 failed not-transient");
    expect(Key, &[status(500)], "1 unknown not-transient");
    expect(Never, &[status(500)], "1 unknown unknown-result");
}

#[test]
fn doubt_outlasts_a_rejection_or_a_refused_connection() {
    expect(Idempotent, &[LOST, status(412)], "2 unknown not-transient");
    expect(Idempotent, &[LOST, status(409)], "2 unknown not-transient");
    expect(Idempotent, &[LOST, REFUSED], "4 unknown max-attempts");
    expect(Read, &[LOST, status(404)], "2 answered -");
}

#[test]
fn only_a_keyed_replay_of_a_non_5xx_answer_clears_doubt() {
    let replay = |code| head(code, &[("idempotent-replayed", "true")]);
    expect(Key, &[LOST, replay(402)], "2 answered -");
    expect(Key, &[LOST, replay(409)], "2 answered -");
    expect(Key, &[LOST, replay(500)], "2 unknown not-transient");
    expect(Idempotent, &[LOST, replay(402)], "2 unknown not-transient");
}

#[test]
fn a_keyed_conflict_is_transient_with_a_hint_or_after_doubt() {
    expect(Key, &[LOST, status(409), status(201)], "3 answered -");
    expect(Key, &[status(409).retry_after(ms(10)), status(201)], "2 answered -");
    expect(Key, &[status(409).retry_after(ms(10)), status(400)], "2 unknown not-transient");
    expect(Never, &[status(409).retry_after(ms(10))], "1 answered -");
}

#[test]
fn a_not_applied_status_is_proof_and_transient() {
    let setup = Setup { not_applied: vec![423, 503], ..Setup::new(Never) };
    assert_eq!(setup.run(&[status(423), status(201)]).summary(), "2 answered -");
    assert_eq!(setup.run(&[status(503)]).summary(), "4 failed max-attempts");
    let doubted = head(503, &[("stormless-outcome", "unknown")]);
    assert_eq!(setup.run(&[doubted]).summary(), "1 unknown unknown-result");
}

#[test]
fn proof_must_echo_this_attempts_id() {
    let proof = ("stormless-not-applied", "mine");
    expect(Never, &[head(503, &[proof]), status(201)], "2 answered -");
    expect(Never, &[head(500, &[proof])], "1 failed not-transient");
    expect(Never, &[head(503, &[("stormless-not-applied", "theirs")])], "1 unknown unknown-result");
    expect(Never, &[head(503, &[("stormless-outcome", "failed")])], "1 unknown unknown-result");
    expect(
        Never,
        &[head(503, &[proof, ("stormless-outcome", "unknown")])],
        "1 unknown unknown-result",
    );
}

#[test]
fn an_answer_that_says_unknown_is_in_doubt_whatever_its_status() {
    for code in [200, 400, 409] {
        for safety in [Read, Key] {
            expect(
                safety,
                &[head(code, &[("stormless-outcome", "unknown")])],
                "1 unknown not-transient",
            );
        }
    }
}

#[test]
fn the_server_may_refuse_or_invite_a_retry_but_not_make_it_safe() {
    for name in ["x-should-retry", "stripe-should-retry"] {
        expect(Read, &[head(503, &[(name, "false")])], "1 failed server-refused");
        expect(Read, &[head(400, &[(name, "false")])], "1 answered -");
        expect(Read, &[head(400, &[(name, "true")]), status(200)], "2 answered -");
        expect(Never, &[head(400, &[(name, "true")])], "1 unknown unknown-result");
        expect(Key, &[head(200, &[(name, "true")])], "1 answered -");
    }
}

#[test]
fn a_key_protects_only_on_its_terms() {
    let with = |key| Setup { key, ..Setup::new(Key) };
    let short = with(KeyTerms::new().retention(ms(2000)));
    let run = short.run(&[status(503).retry_after(ms(3000))]);
    assert_eq!((run.summary().as_str(), run.ended), ("1 unknown key-expired", ms(1)));
    assert_eq!(short.run(&[LOST, status(200)]).sent[1].limit, ms(2000));
    let unsent = status(503).not_applied().retry_after(ms(3000));
    assert_eq!(short.run(&[unsent, status(200)]).summary(), "2 answered -");
    let may_run = with(KeyTerms::new().concurrent(Concurrent::MayRun));
    assert_eq!(may_run.run(&[LOST]).summary(), "1 unknown unknown-result");
}

#[test]
fn a_call_that_takes_up_a_write_starts_in_doubt() {
    let after = |safety, secs: u64, signal| {
        Setup { resumed_after: Some(ms(secs * 1000)), ..Setup::new(safety) }
            .run(&[signal])
            .summary()
    };
    assert_eq!(after(Key, 60, REFUSED), "4 unknown max-attempts");
    assert_eq!(after(Key, 60, status(201)), "1 answered -");
    assert_eq!(after(Key, 301, status(201)), "0 unknown key-expired");
    assert_eq!(after(Never, 1, status(201)), "0 unknown unknown-result");
}

#[test]
fn a_body_that_is_gone_stops_a_retry_without_spending_a_token() {
    let upstream = UpstreamState::new(&Settings::default());
    let run =
        Setup { replayable: false, ..Setup::new(Idempotent) }.run_in(&upstream, &[status(503)]);
    assert_eq!(run.summary(), "1 unknown body-not-replayable");
    assert_eq!(upstream.budget.tokens(), Some(50.0));
}

#[test]
fn an_empty_budget_stops_retries_but_not_first_attempts() {
    let upstream =
        UpstreamState::new(&Settings { budget: Budget::new().tokens(1), ..Settings::default() });
    let setup = Setup::new(Read);
    assert_eq!(setup.run_in(&upstream, &[status(503)]).summary(), "2 failed budget-exhausted");
    assert_eq!(setup.run_in(&upstream, &[status(503)]).summary(), "1 failed budget-exhausted");
    assert_eq!(setup.run_in(&upstream, &[status(200)]).summary(), "1 answered -");
    assert_eq!(upstream.budget.tokens(), Some(0.1));
}

#[test]
fn a_pause_that_cannot_fit_is_not_slept() {
    let setup = Setup { policy: Policy::new().deadline(ms(1000)), ..Setup::new(Read) };
    let run = setup.run(&[status(429).retry_after(ms(985))]);
    assert_eq!((run.summary().as_str(), run.ended), ("1 failed deadline-exhausted", ms(1)));
    assert_eq!(run.ending.retry_after, Some(ms(985)));
}

#[test]
fn a_hint_that_fits_is_kept_though_the_backoff_would_not_fit() {
    let policy = Policy::new().deadline(ms(1100)).base(ms(9000)).jitter(Jitter::None);
    for seed in 0..50 {
        let setup = Setup { policy: policy.clone(), seed, ..Setup::new(Read) };
        let run = setup.run(&[status(429).retry_after(ms(1000)), status(200)]);
        assert!((ms(1001)..ms(1080)).contains(&run.sent[1].start), "{run:?}");
    }
}

#[test]
fn a_503_does_not_synchronise_clients_with_or_without_a_hint() {
    for (signal, floor, width) in
        [(status(503), 1, 100), (status(503).retry_after(ms(4000)), 4001, 1000)]
    {
        let mut tenths = [0; 10];
        for seed in 0..1000 {
            let run = Setup { seed, ..Setup::new(Read) }.run(&[signal, status(200)]);
            tenths[((run.sent[1].start - ms(floor)).as_millis() * 10 / width) as usize] += 1;
        }
        assert!(tenths.iter().all(|clients| (60..140).contains(clients)), "{tenths:?}");
    }
}

#[test]
fn a_useless_hint_leaves_the_backoff_growing() {
    let setup =
        Setup { policy: Policy::new().jitter(Jitter::None), latency: ms(0), ..Setup::new(Read) };
    let run = setup.run(&[head(503, &[("retry-after", "0")])]);
    let starts: Vec<_> = run.sent.iter().map(|sent| sent.start).collect();
    assert_eq!((starts, run.ended), (vec![ms(0), ms(100), ms(300), ms(700)], ms(700)));
}

#[test]
fn results_without_a_status_are_judged_like_their_http_kin() {
    expect(Never, &[Signal::success()], "1 answered -");
    expect(Never, &[Signal::rejection()], "1 answered -");
    expect(Key, &[LOST, Signal::rejection()], "2 unknown not-transient");
    expect(Key, &[LOST, Signal::rejection().replayed()], "2 answered -");
    expect(Never, &[Signal::success().in_doubt()], "1 unknown unknown-result");
}

#[test]
fn a_redirect_clears_no_doubt_unless_it_is_the_keys_stored_answer() {
    for code in [301, 302, 307, 308] {
        expect(Never, &[head(code, &[])], "1 answered -");
        expect(Read, &[LOST, head(code, &[])], "2 answered -");
        expect(Idempotent, &[LOST, head(code, &[])], "2 unknown not-transient");
        expect(Key, &[LOST, head(code, &[])], "2 unknown not-transient");
        expect(Key, &[LOST, head(code, &[("idempotent-replayed", "true")])], "2 answered -");
    }
    expect(Key, &[LOST, head(303, &[])], "2 answered -");
}

#[test]
fn behind_a_retrying_hop_no_response_proves_that_a_write_was_not_applied() {
    let proof = head(503, &[("stormless-not-applied", "mine")]);
    let replay = head(402, &[("idempotent-replayed", "true")]);
    for (safety, signals, expected) in [
        (Never, &[proof][..], "1 unknown unknown-result"),
        (Never, &[status(429)], "1 unknown unknown-result"),
        (Never, &[status(409)], "1 unknown unknown-result"),
        (Never, &[status(307)], "1 unknown unknown-result"),
        (Idempotent, &[status(412)], "1 unknown not-transient"),
        (Key, &[proof], "4 unknown max-attempts"),
        (Key, &[status(402)], "2 unknown not-transient"),
        (Key, &[status(402), replay], "2 answered -"),
        (Key, &[status(409), status(409), status(201)], "3 answered -"),
        (Never, &[REFUSED], "4 failed max-attempts"),
        (Never, &[REFUSED, status(201)], "2 answered -"),
        (Read, &[status(404)], "1 answered -"),
    ] {
        let setup = Setup { retrying_hop: true, not_applied: vec![429], ..Setup::new(safety) };
        assert_eq!(setup.run(signals).summary(), expected, "{safety}: {signals:?}");
    }
}
