//! Status checks against a model of a service, which knows what really ran.

use std::time::{Duration, Instant};

use stormless_core::{
    Budget, Fault, InFlightLimit, KeyTerms, Outcome, Policy, Safety, Signal, StopReason,
    call::{Call, CheckResult, Ending, Found, Step},
    config::CheckKind,
    control::{Settings, UpstreamState},
    transport,
};

use crate::support::{Setup, TestDriver, ms, status};

const SETTLE: Duration = ms(400);
const BY_PATH: CheckKind = CheckKind::Status { settle: SETTLE };

trait Service {
    fn attempt(&mut self, now: Duration) -> Signal;
    fn check(&mut self, now: Duration, cancels: bool) -> CheckResult;
}

#[derive(Debug, PartialEq)]
struct Run {
    /// `A` for an attempt or `c` for a check, and when it began.
    steps: Vec<(char, Duration)>,
    ending: Ending,
    ended: Duration,
}

impl Run {
    fn summary(&self) -> String {
        let steps: String = self.steps.iter().map(|(kind, _)| kind).collect();
        format!(
            "{steps} {} {}",
            self.ending.outcome,
            self.ending.stop.map_or("-", StopReason::as_str)
        )
    }
}

/// `look` makes it a reconciliation, and says whether that cancels.
fn run(
    setup: &Setup,
    how: CheckKind,
    look: Option<bool>,
    upstream: &UpstreamState,
    service: &mut impl Service,
) -> Run {
    let (policy, origin) = (setup.resolved_policy(), setup.origin);
    let mut driver = TestDriver {
        rng: fastrand::Rng::with_seed(setup.seed),
        replayable: setup.replayable,
        scope: 0,
    };
    let mut call = Call::new(setup.params(&policy), upstream, origin, origin + policy.deadline);
    setup.resumed_after.inspect(|age| call.resume(*age));
    call.check_with(how);
    look.inspect(|cancels| call.only_look_up(*cancels));
    let (mut now, mut steps): (Instant, _) = (origin, Vec::new());
    loop {
        if setup.is_restored_at_each_step {
            // The times go through a form that could be stored.
            let saved = call.progress().map_times(|time| time - origin);
            let progress = saved.map_times(|offset| origin + offset);
            call = Call::restore(setup.params(&policy), upstream, progress, now, &mut driver);
        }
        match call.next(now, &mut driver) {
            Step::Wait(until) if driver.rng.bool() => now += (until - now) / 2,
            Step::Wait(until) | Step::SharedPause(until) | Step::Queue(until) => now = until,
            Step::End(ending) => return Run { steps, ending, ended: now - origin },
            Step::Send(permit) => {
                steps.push(('A', now - origin));
                let signal = service.attempt(now - origin);
                let is_stalled = signal.fault() == Some(Fault::Timeout);
                now = if is_stalled { permit.until } else { permit.until.min(now + setup.latency) };
                call.record(permit, now, &signal, &mut driver);
            }
            Step::Check(permit) => {
                steps.push(('c', now - origin));
                let seen = service.check(now - origin, permit.cancels);
                now = permit.until.min(now + setup.latency);
                call.record_check(permit, now, &seen, &mut driver);
            }
        }
    }
}

/// Each list repeats its last.
struct Script(Vec<Signal>, Vec<CheckResult>);

fn next_of<T: Copy>(list: &mut Vec<T>) -> T {
    if list.len() > 1 { list.remove(0) } else { list[0] }
}

impl Service for Script {
    fn attempt(&mut self, _: Duration) -> Signal {
        next_of(&mut self.0)
    }

    fn check(&mut self, _: Duration, _: bool) -> CheckResult {
        next_of(&mut self.1)
    }
}

fn scripted(
    setup: &Setup,
    how: CheckKind,
    look: Option<bool>,
    signals: &[Signal],
    found: &[Found],
) -> Run {
    let mut script = Script(signals.to_vec(), found.iter().map(|found| (*found).into()).collect());
    run(setup, how, look, &UpstreamState::new(&Settings::default()), &mut script)
}

const fn lost() -> Signal {
    Signal::from_fault(Fault::ConnectionLost)
}

#[test]
fn what_a_status_endpoint_shows_decides_the_call() {
    use Found::{Absent, Applied, Nothing, Running};
    let cut_success = transport::cut_short(status(201), Fault::ResponseCut);
    for (safety, signals, found, expected) in [
        (Safety::StatusCheck, &[status(201)][..], &[Absent][..], "A answered -"),
        (Safety::StatusCheck, &[lost()], &[Applied], "Ac applied -"),
        (Safety::StatusCheck, &[lost()], &[Absent, Applied], "Acc applied -"),
        (Safety::StatusCheck, &[lost(), status(201)], &[Absent], "AccA answered -"),
        (Safety::StatusCheck, &[lost()], &[Absent], "AccAcAc failed max-attempts"),
        (Safety::StatusCheck, &[status(500)], &[Absent], "Acc failed not-transient"),
        (Safety::StatusCheck, &[lost()], &[Nothing], "Acccc unknown unknown-result"),
        (Safety::StatusCheck, &[lost()], &[Running, Running, Applied], "Accc applied -"),
        (
            Safety::StatusCheck,
            &[lost(), status(201)],
            &[Nothing, Nothing, Nothing, Absent],
            "AccccA answered -",
        ),
        (Safety::StatusCheck, &[cut_success], &[Absent], "Acccc unknown unknown-result"),
        (Safety::StatusCheck, &[lost().not_applied()], &[Applied], "AAAA failed max-attempts"),
        (Safety::Never, &[lost()], &[Absent], "Acc failed not-transient"),
        (Safety::Key, &[lost()], &[Applied], "AAAAc applied -"),
        (Safety::Key, &[lost()], &[Absent], "AAAAcc failed max-attempts"),
        (Safety::Idempotent, &[lost(), status(412)], &[Absent], "AAcc answered -"),
    ] {
        let run = scripted(&Setup::new(safety), BY_PATH, None, signals, found);
        assert_eq!(run.summary(), expected, "{safety} {signals:?} {found:?}");
    }
}

#[test]
fn what_the_guard_shows_decides_the_call() {
    use Found::{Absent, Applied, Cancelled, Refused, Running, Unknown};
    let setup = Setup { policy: Policy::new().max_attempts(2), ..Setup::new(Safety::Key) };
    let declined = status(402).replayed();
    for (signals, found, expected) in [
        (&[lost()][..], &[Cancelled][..], "AAc failed max-attempts"),
        (&[lost(), lost(), declined], &[Refused], "AAcA answered -"),
        (&[lost(), lost(), lost(), declined], &[Refused], "AAcAA answered -"),
        (&[lost()], &[Refused], "AAcAA failed not-transient"),
        (&[lost()], &[Applied], "AAcAA applied -"),
        (&[lost(), status(422)], &[Applied], "AAcA unknown not-transient"),
        (&[lost(), status(422), lost()], &[Applied], "AAcAA unknown not-transient"),
        (&[lost(), status(401)], &[Cancelled], "AAc answered -"),
        (&[lost()], &[Running], "AAcc unknown max-attempts"),
        (&[lost()], &[Unknown], "AAc unknown max-attempts"),
        (&[lost()], &[Absent], "AAc unknown max-attempts"),
    ] {
        assert_eq!(
            scripted(&setup, CheckKind::Guard, None, signals, found).summary(),
            expected,
            "{found:?}"
        );
    }
    let once = Setup { replayable: false, ..setup };
    assert_eq!(
        scripted(&once, CheckKind::Guard, None, &[lost()], &[Applied]).summary(),
        "Ac applied -"
    );
}

#[test]
fn a_stalled_attempt_leaves_time_to_ask() {
    let stalled = [Signal::from_fault(Fault::Timeout)];
    for (policy, asked_at) in
        [(Policy::new(), 1000), (Policy::new().attempt_timeout(ms(9000)), 1600)]
    {
        let setup = Setup { policy: policy.deadline(ms(2000)), ..Setup::new(Safety::StatusCheck) };
        let run = scripted(&setup, BY_PATH, None, &stalled, &[Found::Applied]);
        assert_eq!(run.steps[1], ('c', ms(asked_at)));
    }
    let keyed = Setup {
        policy: Policy::new().deadline(ms(2000)).attempt_timeout(ms(900)),
        ..Setup::new(Safety::Key)
    };
    let run = scripted(&keyed, CheckKind::Guard, None, &stalled, &[Found::Cancelled]);
    assert_eq!(run.summary(), "AAc failed deadline-exhausted");
}

#[test]
fn checks_obey_hints_and_all_but_the_first_are_paid_for() {
    let (setup, later) = (Setup::new(Safety::StatusCheck), status(503).retry_after(ms(700)));
    let upstream =
        UpstreamState::new(&Settings { budget: Budget::new().tokens(2), ..Settings::default() });
    let mut script = Script(vec![later], vec![CheckResult::nothing(&later)]);
    let first = run(&setup, BY_PATH, None, &upstream, &mut script);
    assert_eq!(first.summary(), "Accc unknown unknown-result");
    assert!(first.steps.windows(2).all(|pair| pair[1].1 - pair[0].1 > ms(700)));
    assert_eq!(
        run(&setup, BY_PATH, None, &upstream, &mut script).summary(),
        "Ac unknown unknown-result"
    );
}

#[test]
fn with_an_empty_budget_the_free_check_waits_until_absence_counts() {
    let upstream =
        UpstreamState::new(&Settings { budget: Budget::new().tokens(0), ..Settings::default() });
    let mut script = Script(vec![lost()], vec![Found::Absent.into()]);
    let run = run(&Setup::new(Safety::StatusCheck), BY_PATH, None, &upstream, &mut script);
    assert_eq!(run.summary(), "Ac failed budget-exhausted");
}

#[test]
fn a_reconciliation_sends_nothing_and_trusts_absence_only_between_settle_and_retention() {
    use Found::{Absent, Applied, Cancelled, Refused};
    let long = CheckKind::Status { settle: ms(60_000) };
    for (safety, how, age, found, expected) in [
        (Safety::StatusCheck, BY_PATH, 0, Absent, "cc failed -"),
        (Safety::StatusCheck, long, 99_000, Absent, "c unknown unknown-result"),
        (Safety::Read, long, 0, Absent, "c unknown unknown-result"),
        (Safety::StatusCheck, BY_PATH, 100_001, Absent, "c unknown key-expired"),
        (Safety::Key, CheckKind::Guard, 99_000, Cancelled, "c failed -"),
        (Safety::Key, CheckKind::Guard, 100_001, Cancelled, "c unknown key-expired"),
        (Safety::Key, CheckKind::Guard, 99_000, Absent, "c unknown unknown-result"),
        (Safety::Key, CheckKind::Guard, 900_000, Applied, "c applied -"),
        (Safety::Key, CheckKind::Guard, 0, Refused, "c failed -"),
    ] {
        let key = KeyTerms::new().retention(ms(100_000));
        let setup = Setup { key, resumed_after: Some(ms(age)), ..Setup::new(safety) };
        assert_eq!(
            scripted(&setup, how, Some(true), &[], &[found]).summary(),
            expected,
            "{safety} {age}"
        );
    }
}

#[test]
fn a_long_deadline_does_not_make_an_old_key_last() {
    let policy = Policy::new().deadline(ms(7_200_000));
    let setup = Setup { policy, resumed_after: Some(ms(3_600_000)), ..Setup::new(Safety::Key) };
    for look in [None, Some(true)] {
        assert_eq!(
            scripted(&setup, CheckKind::Guard, look, &[], &[Found::Cancelled]).summary(),
            "c unknown key-expired"
        );
    }
}

/// A service behind a network that loses and delays. With `is_guarded`, a key runs once.
#[derive(Clone)]
struct World {
    rng: fastrand::Rng,
    is_guarded: bool,
    /// When each request that was not lost gets there.
    landings: Vec<Duration>,
    cancelled_at: Option<Duration>,
}

impl World {
    fn writes_by(&self, time: Duration) -> usize {
        let time = self.cancelled_at.map_or(time, |cancelled| cancelled.min(time));
        let landed = self.landings.iter().filter(|at| **at <= time).count();
        if self.is_guarded { landed.min(1) } else { landed }
    }
}

impl Service for World {
    fn attempt(&mut self, now: Duration) -> Signal {
        let (landing, signal) = match self.rng.u8(..7) {
            0 => (Some(now), status(201)),
            1 => (Some(now), lost()),
            2 => (Some(now + SETTLE.mul_f64(self.rng.f64())), lost()),
            3 => (None, status(503).retry_after(ms(self.rng.u64(..900)))),
            4 => (None, Signal::from_fault(Fault::Timeout)),
            5 => (None, lost().not_applied()),
            _ => (None, lost()),
        };
        self.landings.extend(landing);
        signal
    }

    fn check(&mut self, now: Duration, cancels: bool) -> CheckResult {
        if cancels && self.writes_by(now) == 0 && self.rng.u8(..5) > 0 {
            self.cancelled_at.get_or_insert(now);
        }
        CheckResult::from(match self.writes_by(now) {
            _ if self.rng.u8(..4) == 0 => Found::Nothing,
            0 if self.cancelled_at.is_some() => Found::Cancelled,
            0 => Found::Absent,
            _ => Found::Applied,
        })
    }
}

#[test]
fn every_outcome_agrees_with_what_ran_and_stays_within_its_limits() {
    let mut outcomes = std::collections::HashSet::new();
    for seed in 0..40_000 {
        let mut rng = fastrand::Rng::with_seed(seed);
        let (safety, how) = [
            (Safety::StatusCheck, BY_PATH),
            (Safety::Key, BY_PATH),
            (Safety::Key, CheckKind::Guard),
        ][seed as usize % 3];
        let (attempts, deadline) = (rng.u32(1..7), ms(rng.u64(1..6000)));
        let policy = Policy::new().deadline(deadline).max_attempts(attempts);
        let policy = if rng.bool() { policy.attempt_timeout(ms(rng.u64(1..2000))) } else { policy };
        let setup = Setup {
            policy,
            seed,
            latency: ms(rng.u64(..80)),
            replayable: rng.u8(..9) > 0,
            ..Setup::new(safety)
        };
        let settings = Settings {
            budget: Budget::new().tokens(rng.u32(..9)),
            in_flight: Some(InFlightLimit::new(1)),
            ..Settings::default()
        };
        let upstream = UpstreamState::new(&settings);
        let mut world = World {
            rng,
            is_guarded: safety == Safety::Key,
            landings: Vec::new(),
            cancelled_at: None,
        };
        let restored = Setup { is_restored_at_each_step: true, ..setup.clone() };
        let restored =
            run(&restored, how, None, &UpstreamState::new(&settings), &mut world.clone());
        let run = run(&setup, how, None, &upstream, &mut world);
        assert_eq!(run, restored, "{seed}: saving and restoring changed the call");

        let possible = match run.ending.outcome {
            Outcome::Answered | Outcome::Applied => 1..=1,
            Outcome::Failed => 0..=0,
            Outcome::Unknown => 0..=1,
        };
        assert!(possible.contains(&world.writes_by(Duration::MAX)), "{seed}: {run:?}");
        let count = |kind| run.steps.iter().filter(|step| step.0 == kind).count() as u32;
        assert!(
            count('c') <= attempts && count('A') + count('c') <= 2 * attempts + 1,
            "{seed}: {run:?}"
        );
        assert!(
            run.ended <= deadline && upstream.limiter.as_ref().unwrap().load() == (0, 0),
            "{seed}: {run:?}"
        );
        outcomes.insert((seed % 3, run.ending.outcome));
    }
    assert_eq!(outcomes.len(), 12);
}
