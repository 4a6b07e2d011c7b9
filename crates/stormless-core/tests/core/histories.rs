//! Properties of the state machine over random histories.
//!
//! The generator knows what really happened in each attempt, and the properties are judged from
//! that alone, not from what the machine concluded.

use std::time::Duration;

use proptest::{
    prelude::*,
    sample::select,
    test_runner::{Config, RngSeed},
};
use stormless_core::{
    Breaker, Budget, Concurrent, Fault, InFlightLimit, Jitter, KeyTerms, Outcome, Policy, Safety,
    Signal,
    control::{Settings, UpstreamState},
};

use crate::support::{Run, Setup, ms, status};

#[derive(Clone, Copy, Debug, PartialEq)]
enum Truth {
    Succeeded,
    /// The stored response to an earlier attempt, and not a 5xx.
    Replayed,
    Rejected,
    Untouched,
    Perhaps,
}

#[derive(Clone, Debug)]
struct History {
    setup: Setup,
    may_run: bool,
    retention: Duration,
    events: Vec<(Signal, Truth)>,
}

fn event() -> impl Strategy<Value = (Signal, Truth)> {
    let fault = Signal::from_fault;
    let happenings = prop_oneof![
        1 => select(vec![
            (status(201), Truth::Succeeded),
            (status(402).replayed(), Truth::Replayed),
            (status(400), Truth::Rejected),
            (status(412), Truth::Rejected),
            (fault(Fault::Certificate).not_applied(), Truth::Untouched),
            (status(500), Truth::Perhaps),
            (status(500).replayed(), Truth::Perhaps),
            (status(200).in_doubt(), Truth::Perhaps),
        ]),
        4 => select(vec![
            (fault(Fault::Connect).not_applied(), Truth::Untouched),
            (fault(Fault::StreamRefused).not_applied(), Truth::Untouched),
            (status(503).not_applied(), Truth::Untouched),
            (status(429), Truth::Untouched),
            (status(429).in_doubt(), Truth::Perhaps),
            (status(400).transient(true), Truth::Perhaps),
            (status(503), Truth::Perhaps),
            (fault(Fault::Connect), Truth::Perhaps),
            (fault(Fault::Timeout), Truth::Perhaps),
            (fault(Fault::ResponseCut), Truth::Perhaps),
        ]),
    ];
    let hint = prop_oneof![6 => Just(0), 3 => 1..1500u64, 1 => any::<u64>()];
    (happenings, hint).prop_map(|((signal, truth), hint)| (signal.retry_after(ms(hint)), truth))
}

fn policy() -> impl Strategy<Value = Policy> {
    let jitters =
        vec![Jitter::Full, Jitter::Equal, Jitter::Additive, Jitter::Decorrelated, Jitter::None];
    (1..6000u64, 1..6000u64, 0..50u64, 1..12u32, 0..400u64, 0..3000u64, select(jitters)).prop_map(
        |(deadline, attempt, least, attempts, base, cap, jitter)| {
            Policy::new()
                .deadline(ms(deadline))
                .attempt_timeout(ms(attempt))
                .min_attempt_time(ms(least))
                .max_attempts(attempts)
                .base(ms(base))
                .cap(ms(cap))
                .jitter(jitter)
        },
    )
}

prop_compose! {
    fn history()(
        safety in select(vec![Safety::Read, Safety::Idempotent, Safety::Key, Safety::StatusCheck, Safety::Never]),
        (may_run, retention) in (prop::bool::weighted(0.2), 1..8000u64),
        policy in policy(),
        age in prop::option::weighted(0.15, 0..8000u64),
        (replayable, seed) in (prop::bool::weighted(0.9), any::<u64>()),
        (latency, lateness) in (0..300u64, 0..200u64),
        events in prop::collection::vec(event(), 12),
    ) -> History {
        let concurrent = if may_run { Concurrent::MayRun } else { Concurrent::Excluded };
        let setup = Setup {
            safety,
            key: KeyTerms::new().retention(ms(retention)).concurrent(concurrent),
            not_applied: vec![429],
            policy,
            resumed_after: age.map(ms),
            replayable,
            seed,
            latency: ms(latency),
            lateness: ms(lateness), ..Setup::new(safety) };
        History { setup, may_run, retention: ms(retention), events }
    }
}

impl History {
    fn run(&self) -> Run {
        self.run_in(&UpstreamState::new(&Settings::default()))
    }

    fn run_in(&self, upstream: &UpstreamState) -> Run {
        self.setup
            .run_in(upstream, &self.events.iter().map(|(signal, _)| *signal).collect::<Vec<_>>())
    }

    fn assert_no_unprotected_repeat(&self, run: &Run) {
        for (before, sent) in run.sent.iter().enumerate() {
            let age = self.setup.resumed_after.unwrap_or_default() + sent.limit;
            let protected = match self.setup.safety {
                Safety::Idempotent => true,
                Safety::Key => !self.may_run && age <= self.retention,
                _ => false,
            };
            assert!(protected || !self.in_doubt_after(before));
        }
    }

    fn assert_outcome_is_exact(&self, run: &Run) {
        let expected = match run.sent.len().checked_sub(1).map(|last| self.events[last].1) {
            Some(Truth::Succeeded) => Outcome::Answered,
            Some(Truth::Replayed) if self.setup.safety == Safety::Key => Outcome::Answered,
            _ if self.in_doubt_after(run.sent.len()) => Outcome::Unknown,
            Some(Truth::Rejected | Truth::Replayed) => Outcome::Answered,
            _ => Outcome::Failed,
        };
        assert_eq!(run.ending.outcome, expected);
        assert_eq!(run.ending.stop.is_none(), expected == Outcome::Answered);
    }

    /// Whether a write may have happened once `attempts` have been made.
    fn in_doubt_after(&self, attempts: usize) -> bool {
        let doubted = self.events[..attempts].iter().any(|(_, truth)| *truth == Truth::Perhaps);
        self.setup.safety != Safety::Read && (doubted || self.setup.resumed_after.is_some())
    }
}

proptest! {
    #![proptest_config(Config {
        cases: 4000,
        rng_seed: RngSeed::Fixed(2),
        failure_persistence: None,
        ..Config::default()
    })]

    #[test]
    fn no_unprotected_write_is_sent_again_after_doubt(history in history()) {
        history.assert_no_unprotected_repeat(&history.run());
    }

    #[test]
    fn nothing_starts_before_a_hint_or_lasts_past_the_deadline(history in history()) {
        let (run, policy) = (history.run(), history.setup.resolved_policy());
        prop_assert!(run.sent.len() <= policy.max_attempts as usize);
        prop_assert!(history.setup.replayable || run.sent.len() <= 1);
        prop_assert!(run.ended <= policy.deadline + history.setup.lateness);
        for sent in &run.sent {
            prop_assert!(sent.start < policy.deadline && sent.limit <= policy.deadline);
            prop_assert!(sent.limit - sent.start <= policy.attempt_timeout.unwrap());
        }
        for (pair, (signal, _)) in run.sent.windows(2).zip(&history.events) {
            prop_assert!(pair[1].start >= pair[0].end + signal.hint().unwrap_or_default());
        }
    }

    #[test]
    fn the_outcome_claims_exactly_what_is_known(history in history()) {
        history.assert_outcome_is_exact(&history.run());
    }

    #[test]
    fn storm_control_only_ever_delays_or_refuses(earlier in history(), mut history in history(), min_calls in 1..4u32) {
        let upstream = UpstreamState::new(&Settings {
            budget: Budget::new().tokens(3),
            breaker: Some(Breaker::new().min_calls(min_calls).open_for(ms(300))),
            in_flight: Some(InFlightLimit::new(1)),
            ..Settings::default()
        });
        history.setup.origin = earlier.setup.origin + earlier.run_in(&upstream).ended;
        let run = history.run_in(&upstream);
        history.assert_no_unprotected_repeat(&run);
        history.assert_outcome_is_exact(&run);
        prop_assert_eq!(upstream.limiter.as_ref().unwrap().load(), (0, 0));
    }

    #[test]
    fn no_header_makes_the_reader_panic(
        values in prop::collection::vec("[ -~]{0,40}|[0-9.,:eEhms -]{0,30}|Fri, 3[0-9] Dec [0-9]{1,6} 2[0-9]:59:6[01] GMT", 4),
    ) {
        let names = ["retry-after", "date", "ratelimit", "retry-after-ms"];
        let headers = names.iter().zip(&values).map(|(n, v)| (n.parse().unwrap(), v.parse().unwrap()));
        let wait = stormless_core::http::hint::read(&headers.collect(), std::time::UNIX_EPOCH + ms(1 << 41));
        prop_assert!(wait.is_none_or(|wait| !wait.is_zero() && wait <= stormless_core::time::FOREVER));
    }
}
