//! A call that is saved while a request is in flight, as before a crash.

use stormless_core::{
    Fault, Outcome, Safety, Signal, StopReason,
    call::{Call, Found, Next, Step},
    config::CheckKind,
    control::{Settings, UpstreamState},
};

use crate::support::{Setup, TestDriver, ms, permit_in};

fn driver() -> TestDriver {
    TestDriver { rng: fastrand::Rng::with_seed(1), replayable: true, scope: 0 }
}

/// The first step of `call` that is not a wait.
fn after_waits<'a>(call: &mut Call<'a>) -> Step<'a> {
    call.next(call.progress().next_at, &mut driver())
}

#[test]
fn an_attempt_that_was_in_flight_puts_its_write_in_doubt() {
    for (safety, check, expected) in [
        (Safety::Never, None, "unknown"),
        (Safety::Key, None, "attempt 2, in doubt"),
        (Safety::Read, None, "attempt 2"),
        (Safety::StatusCheck, Some(CheckKind::Status { settle: ms(1) }), "check 1"),
    ] {
        let (setup, upstream) = (Setup::new(safety), UpstreamState::new(&Settings::default()));
        let (policy, now) = (setup.resolved_policy(), setup.origin);
        let mut call = Call::new(setup.params(&policy), &upstream, now, now + policy.deadline);
        check.inspect(|kind| call.check_with(*kind));
        let _permit = permit_in(call.next(now, &mut driver()));

        let saved = call.progress().clone();
        let mut call = Call::restore(setup.params(&policy), &upstream, saved, now, &mut driver());
        let step = match after_waits(&mut call) {
            Step::Send(permit) if permit.in_doubt => format!("attempt {}, in doubt", permit.number),
            Step::Send(permit) => format!("attempt {}", permit.number),
            Step::Check(permit) => format!("check {}", permit.number),
            Step::End(ending) => ending.outcome.to_string(),
            other => format!("{other:?}"),
        };
        assert_eq!(step, expected, "{safety}");
    }
}

#[test]
fn checks_that_were_in_flight_count_against_the_limit() {
    let setup = Setup::new(Safety::StatusCheck);
    let (policy, now) = (setup.resolved_policy(), setup.origin);
    let upstream = UpstreamState::new(&Settings::default());
    let mut call = Call::new(setup.params(&policy), &upstream, now, now + policy.deadline);
    call.check_with(CheckKind::Status { settle: ms(1) });
    let permit = permit_in(call.next(now, &mut driver()));
    call.record(permit, now, &Signal::from_fault(Fault::Timeout), &mut driver());
    for number in 1..=policy.max_attempts {
        assert!(matches!(after_waits(&mut call), Step::Check(permit) if permit.number == number));
        let saved = call.progress().clone();
        call = Call::restore(setup.params(&policy), &upstream, saved, now, &mut driver());
    }
    assert!(matches!(after_waits(&mut call), Step::End(end) if end.outcome == Outcome::Unknown));
}

#[test]
fn a_write_whose_attempt_was_never_recorded_is_not_sent_again_or_called_failed() {
    let (setup, upstream) = (Setup::new(Safety::Never), UpstreamState::new(&Settings::default()));
    let (policy, now) = (setup.resolved_policy(), setup.origin);
    let mut call = Call::new(setup.params(&policy), &upstream, now, now + policy.deadline);
    drop(permit_in(call.next(now, &mut driver())));
    assert!(matches!(call.next(now, &mut driver()), Step::Wait(_)));
    assert_eq!(call.give_up(now, StopReason::DeadlineExhausted).outcome, Outcome::Unknown);
}

#[test]
fn a_call_that_has_ended_with_a_request_in_flight_stays_ended() {
    let setup = Setup::new(Safety::StatusCheck);
    let (policy, now) = (setup.resolved_policy(), setup.origin);
    let upstream = UpstreamState::new(&Settings::default());
    let lost = Signal::from_fault(Fault::ConnectionLost);
    let start = || {
        let mut call = Call::new(setup.params(&policy), &upstream, now, now + policy.deadline);
        call.check_with(CheckKind::Status { settle: ms(0) });
        let permit = permit_in(call.next(now, &mut driver()));
        (call, permit)
    };

    let (mut call, permit) = start();
    let stopped = call.stop(now, StopReason::DeadlineExhausted);
    assert!(matches!(stopped, Next::End(ending) if ending.outcome == Outcome::Unknown));
    assert_eq!(call.record(permit, now, &Signal::success(), &mut driver()), stopped);

    let (mut call, permit) = start();
    call.record(permit, now, &lost, &mut driver());
    let Step::Check(permit) = after_waits(&mut call) else { panic!("expected a status check") };
    let ending = call.give_up(now, StopReason::DeadlineExhausted);
    assert_eq!(
        call.record_check(permit, now, &Found::Absent.into(), &mut driver()),
        Next::End(ending)
    );
}
