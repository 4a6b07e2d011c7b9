//! Calls that share an upstream's storm control.

use std::{
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
    task::{Wake, Waker},
};

use stormless_core::{
    Breaker, Budget, Fault, InFlightLimit, Policy,
    Safety::{Idempotent, Never, Read},
    SharedPause, Signal, StopReason,
    call::{Call, Step},
    control::{CircuitState, Settings, UpstreamState},
};

use crate::support::{Run, Setup, TestDriver, ms, permit_in, status};

/// An upstream, and calls to it at times counted from one origin.
struct Scene {
    upstream: UpstreamState,
    base: Setup,
}

impl Scene {
    fn new(settings: Settings) -> Self {
        Self {
            upstream: UpstreamState::new(&settings),
            base: Setup { latency: ms(0), ..Setup::new(Never) },
        }
    }

    fn at(&self, millis: u64) -> Setup {
        Setup { origin: self.base.origin + ms(millis), ..self.base.clone() }
    }

    /// A plain POST at `millis`.
    fn call(&self, millis: u64, signal: Signal) -> Run {
        self.at(millis).run_in(&self.upstream, &[signal])
    }

    fn circuit(&self) -> CircuitState {
        self.upstream.circuit.as_ref().unwrap().state()
    }
}

fn throttled(secs: u64) -> Signal {
    status(429).retry_after(ms(secs * 1000))
}

#[test]
fn a_429s_hint_holds_other_calls_and_releases_them_spread_out() {
    let mut fifths = [0; 5];
    for seed in 0..500 {
        let scene = Scene::new(Settings::default());
        scene.call(0, throttled(8));
        let run = Setup { seed, ..scene.at(1000) }.run_in(&scene.upstream, &[status(201)]);
        assert_eq!(run.summary(), "1 answered -");
        fifths[((run.sent[0].start - ms(7000)).as_millis() / 400) as usize] += 1;
        assert_eq!(scene.upstream.budget.tokens(), Some(50.0));
    }
    assert!(fifths.iter().all(|calls| (65..135).contains(calls)), "{fifths:?}");
}

#[test]
fn only_a_fresh_429_with_a_hint_pauses_and_only_its_scope() {
    for (sharing, signal, scope, is_held) in [
        (SharedPause::Endpoint, throttled(8), 0, true),
        (SharedPause::Endpoint, throttled(8), 1, false),
        (SharedPause::Upstream, throttled(8), 1, true),
        (SharedPause::Off, throttled(8), 0, false),
        (SharedPause::Endpoint, status(429), 0, false),
        (SharedPause::Endpoint, throttled(8).replayed(), 0, false),
        (SharedPause::Endpoint, status(503).retry_after(ms(8000)), 0, false),
    ] {
        let scene = Scene::new(Settings { shared_pause: sharing, ..Settings::default() });
        scene.call(0, signal);
        let run = Setup { scope, ..scene.at(1) }.run_in(&scene.upstream, &[status(201)]);
        assert_eq!(!run.sent[0].start.is_zero(), is_held, "{sharing:?} {signal:?}");
    }
}

#[test]
fn a_call_whose_deadline_comes_sooner_ends_at_once_with_the_wait_that_is_left() {
    let scene = Scene::new(Settings::default());
    scene.call(0, throttled(8));
    for (age, expected) in
        [(None, "0 failed deadline-exhausted"), (Some(ms(1)), "0 unknown deadline-exhausted")]
    {
        let setup = Setup {
            safety: Idempotent,
            policy: Policy::new().deadline(ms(5000)),
            resumed_after: age,
            ..scene.at(1000)
        };
        let run = setup.run_in(&scene.upstream, &[status(201)]);
        assert_eq!(
            (run.summary().as_str(), run.ended, run.ending.retry_after),
            (expected, ms(0), Some(ms(7000)))
        );
    }
}

#[test]
fn an_absurd_hint_blocks_others_for_a_minute_and_a_shorter_one_does_not_end_it() {
    let scene = Scene::new(Settings::default());
    let policy = scene.base.resolved_policy();
    let mut driver = TestDriver { rng: fastrand::Rng::with_seed(1), replayable: true, scope: 0 };
    let origin = scene.base.origin;
    let mut in_flight =
        Call::new(scene.base.params(&policy), &scene.upstream, origin, origin + ms(9000));
    let permit = permit_in(in_flight.next(origin, &mut driver));

    assert_eq!(scene.call(0, throttled(999_999)).ending.retry_after, Some(ms(999_999_000)));
    in_flight.record(permit, origin, &throttled(1), &mut driver);
    assert_eq!(scene.call(2000, status(201)).ending.retry_after, Some(ms(58_000)));
    assert_eq!(scene.call(60_000, status(201)).sent[0].start, ms(0));
}

fn with_breaker() -> Scene {
    Scene::new(Settings { breaker: Some(Breaker::new().min_calls(4)), ..Settings::default() })
}

#[test]
fn a_breaker_opens_refuses_and_closes_after_a_good_trial() {
    let scene = with_breaker();
    for code in [500, 201, 404] {
        scene.call(0, status(code));
    }
    assert_eq!(scene.circuit(), CircuitState::Closed);
    scene.call(0, Signal::from_fault(Fault::Timeout));
    let refused = scene.call(1000, status(201));
    assert_eq!(
        (refused.summary().as_str(), refused.ending.retry_after),
        ("0 failed circuit-open", Some(ms(4000)))
    );

    assert_eq!(scene.call(5000, status(503)).summary(), "1 unknown unknown-result");
    assert_eq!(scene.call(9999, status(201)).summary(), "0 failed circuit-open");
    assert_eq!(scene.call(10_000, status(201)).summary(), "1 answered -");
    assert_eq!(scene.call(10_000, status(500)).sent.len(), 1);
    assert_eq!(scene.circuit(), CircuitState::Closed);
}

#[test]
fn throttling_and_a_callers_own_faults_do_not_open_a_breaker() {
    let scene = with_breaker();
    for signal in
        [status(429), Signal::from_fault(Fault::Request), Signal::from_fault(Fault::RequestStalled)]
    {
        (0..10).for_each(|_| drop(scene.call(0, signal)));
    }
    assert_eq!(scene.circuit(), CircuitState::Closed);
}

#[test]
fn a_caller_in_a_hurry_does_not_open_a_breaker_for_the_others() {
    for (time, state) in [(5, CircuitState::Closed), (1000, CircuitState::Open)] {
        let scene = with_breaker();
        let (policy, now) = (scene.base.resolved_policy(), scene.base.origin);
        let mut driver =
            TestDriver { rng: fastrand::Rng::with_seed(1), replayable: true, scope: 0 };
        for _ in 0..4 {
            let mut call =
                Call::new(scene.base.params(&policy), &scene.upstream, now, now + ms(time));
            let permit = permit_in(call.next(now, &mut driver));
            call.record(permit, now + ms(time), &Signal::from_fault(Fault::Timeout), &mut driver);
        }
        assert_eq!(scene.circuit(), state);
    }
}

#[test]
fn a_breaker_forgets_all_but_the_last_hundred_attempts() {
    let scene = with_breaker();
    (0..1000).for_each(|_| drop(scene.call(0, status(201))));
    assert_eq!((0..99).filter(|_| scene.call(0, status(500)).sent.len() == 1).count(), 50);
}

#[test]
fn a_retry_that_the_breaker_would_refuse_is_not_waited_for_or_paid_for_and_keeps_its_doubt() {
    let scene = with_breaker();
    (0..3).for_each(|_| drop(scene.call(0, status(500))));
    let run = Setup { safety: Idempotent, ..scene.at(0) }.run_in(&scene.upstream, &[status(503)]);
    assert_eq!((run.summary().as_str(), run.ended), ("1 unknown circuit-open", ms(0)));
    assert_eq!(scene.upstream.budget.tokens(), Some(50.0));
}

#[test]
fn there_is_one_trial_at_a_time_and_a_lost_one_is_replaced() {
    let scene = with_breaker();
    (0..4).for_each(|_| drop(scene.call(0, status(500))));
    let (policy, now) = (scene.base.resolved_policy(), scene.base.origin + ms(5000));
    let mut driver = TestDriver { rng: fastrand::Rng::with_seed(1), replayable: true, scope: 0 };
    let trial = Call::new(scene.base.params(&policy), &scene.upstream, now, now + ms(9000))
        .next(now, &mut driver);
    assert!(matches!(trial, Step::Send(_)) && scene.circuit() == CircuitState::HalfOpen);
    assert_eq!(scene.call(5001, status(201)).summary(), "0 failed circuit-open");
    assert_eq!(scene.call(10_000, status(201)).summary(), "1 answered -");
}

#[derive(Default)]
struct Bell(AtomicBool);

impl Wake for Bell {
    fn wake(self: Arc<Self>) {
        self.0.store(true, Relaxed);
    }
}

#[test]
fn slots_pass_in_order_through_a_bounded_queue_and_survive_dropped_calls() {
    let scene = Scene::new(Settings {
        in_flight: Some(InFlightLimit::new(1).max_queued(3)),
        ..Settings::default()
    });
    let (policy, now) = (scene.base.resolved_policy(), scene.base.origin);
    let mut driver = TestDriver { rng: fastrand::Rng::with_seed(1), replayable: true, scope: 0 };
    let mut calls = [(); 5]
        .map(|()| Call::new(scene.base.params(&policy), &scene.upstream, now, now + ms(1000)));
    let [sent, queued @ .., refused] = calls.each_mut().map(|call| call.next(now, &mut driver));
    let permit = permit_in(sent);
    assert!(
        queued.iter().all(|step| matches!(step, Step::Queue(until) if *until == now + ms(980)))
    );
    assert!(
        matches!(refused, Step::End(ending) if ending.stop == Some(StopReason::TooManyInFlight))
    );

    let [mut first, second, third, mut fourth, _] = calls;
    let bell = Arc::new(Bell::default());
    assert!(!fourth.poll_slot(&Waker::from(bell.clone())));
    drop(third);
    first.record(permit, now, &status(201), &mut driver);
    assert!(second.poll_slot(Waker::noop()) && !bell.0.load(Relaxed));
    drop(second);
    assert!(bell.0.load(Relaxed));
    let permit = permit_in(fourth.next(now, &mut driver));

    let late = Setup { safety: Read, policy: Policy::new().deadline(ms(500)), ..scene.at(0) }
        .run_in(&scene.upstream, &[status(200)]);
    assert_eq!((late.summary().as_str(), late.ended), ("0 failed too-many-in-flight", ms(480)));
    drop(permit);
    assert_eq!(scene.upstream.limiter.as_ref().unwrap().load(), (0, 0));
}

#[test]
fn new_settings_keep_the_state_of_each_part_that_is_unchanged() {
    let mut scene = Scene::new(Settings::default());
    Setup { safety: Read, ..scene.at(0) }.run_in(&scene.upstream, &[status(503), throttled(50)]);
    scene.upstream = scene
        .upstream
        .reconfigured(&Settings { breaker: Some(Breaker::new()), ..Settings::default() });
    assert_eq!(scene.upstream.budget.tokens(), Some(49.0));
    scene.upstream = scene
        .upstream
        .reconfigured(&Settings { budget: Budget::new().tokens(7), ..Settings::default() });
    assert_eq!(scene.upstream.budget.tokens(), Some(7.0));
    assert_eq!(scene.call(1000, status(201)).summary(), "0 failed deadline-exhausted");
}
